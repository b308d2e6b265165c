//! One node's performance and health.

use anyhow::Result;

use super::PageRequest;
use crate::config::{BadArgument, time_parse};
use crate::model::query::{
    GpusQuery, GroupBy, ReportQuery, Scope, TimelineQuery, TimelineSubject, TotalsQuery,
};
use crate::model::{Metric, Millis, Span, Timeline};
use crate::render::report::page::{Page, Part};
use crate::render::report::{self, charts};
use crate::render::views::gpus;
use crate::sys::clock;

const STEPS: u32 = 180;

type Reading = fn(&Timeline, usize) -> Option<f64>;

const PANELS: [(&str, &str, Reading); 12] = [
    ("Utilization", "%", |line, step| line.utilization[step]),
    ("SM activity", "%", |line, step| mean(line, step, Metric::Sm)),
    ("Tensor activity", "%", |line, step| mean(line, step, Metric::Tensor)),
    ("Graphics engine activity", "%", |line, step| mean(line, step, Metric::Graphics)),
    ("Memory copy utilization", "%", |line, step| mean(line, step, Metric::MemoryActivity)),
    ("Memory used", "G", |line, step| Some(line.memory.get(step).copied()??.0 as f64 / 1024.0)),
    ("Memory not used", "G", |line, step| {
        Some((line.device.memory?.0 - line.memory.get(step).copied()??.0) as f64 / 1024.0)
    }),
    ("Power", "W", |line, step| mean(line, step, Metric::Power)),
    ("Temperature", "C", |line, step| Some(line.steps.get(step)?.temperature?.0 as f64)),
    ("Slowed by the power cap", "%", |line, step| mean(line, step, Metric::PowerThrottle)),
    ("Slowed by heat", "%", |line, step| mean(line, step, Metric::ThermalThrottle)),
    ("Hardware slowdown", "%", |line, step| mean(line, step, Metric::HardwareSlowdown)),
];

fn mean(line: &Timeline, step: usize, metric: Metric) -> Option<f64> {
    line.steps.get(step)?.means[metric]
}

pub fn panels(page: &mut Page, lines: &[Timeline]) {
    let drawn = PANELS.map(|(title, suffix, value)| {
        charts::panel(title, suffix, lines, value, page.zone).ok_or(title)
    });
    let unknown: Vec<&str> =
        drawn.iter().filter_map(|panel| panel.as_ref().err().copied()).collect();
    page.parts.push(Part::Heading("Over time".to_owned()));
    page.parts.extend((lines.len() <= 16).then(|| Part::Key(charts::strokes(lines))));
    page.parts.push(Part::Panels(drawn.into_iter().flatten().collect()));
    page.parts.extend(
        (!unknown.is_empty()).then(|| Part::Note(format!("Not measured: {}.", unknown.join(", ")))),
    );
}

pub fn fill(request: &mut PageRequest) -> Result<()> {
    let (now, zone) = (clock::wall(), request.page.zone);
    request.page.title = format!("Node {}", request.get("name").unwrap_or_default());
    request.form(&[("name", "gpu01"), ("since", "now-1hour"), ("until", "now")]);
    let name =
        request.get("name").ok_or(BadArgument("give the node's name".to_owned()))?.to_owned();
    let (since, until) = time_parse::edges(request.get("since"), request.get("until"), now, zone)?;
    let window =
        Span::new(since.unwrap_or(until.unwrap_or(now) - Millis::HOUR), until.unwrap_or(now));
    let scope = Scope { nodes: vec![name], ..Scope::default() };

    let (reports, _) = request.ask(&GpusQuery { scope: Some(scope.clone()) })?;
    let drawn = window.within(Span::new(window.end - TimelineQuery::MAX_LENGTH, window.end));
    request.warn(
        (drawn != window).then(|| "the charts show the last two days of this time".to_owned()),
    );
    let question = TimelineQuery {
        subject: TimelineSubject::Nodes(scope.clone()),
        clusters: Vec::new(),
        window: drawn,
        steps: STEPS,
        in_full: true,
    };
    let (lines, _) = request.ask(&question)?;
    anyhow::ensure!(
        !lines.is_empty(),
        BadArgument("no daemon reports here for that node".to_owned())
    );
    let books = TotalsQuery { window, by: GroupBy::Node, scope };
    let (review, _) = request.ask(&ReportQuery::new(books, (true, false), now, zone))?;

    let cards =
        reports.iter().filter_map(|report| report.status.as_ref()).flat_map(|status| &status.gpus);
    let rows: Vec<gpus::GpuLine> = cards
        .flat_map(|card| [card].into_iter().chain(&card.instances))
        .map(|gpu| gpus::GpuLine { node: None, gpu })
        .collect();
    request.table("Now", &gpus::gpu_columns(), "gpu name utilization_percent memory_used_mib memory_total_mib power_watts temperature_celsius holder", &rows, usize::MAX)?;
    panels(&mut request.page, &lines);
    report::faulty_gpus(&review.sick, &mut request.page)?;
    request.page.parts.extend(
        review
            .sick
            .is_empty()
            .then(|| Part::Note("No XID and no ECC error is on record for this time.".to_owned())),
    );
    Ok(())
}
