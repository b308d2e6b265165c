//! One node's performance and health.

use anyhow::Result;

use super::PageRequest;
use crate::config::BadArgument;
use crate::config::time_parse::{self, WindowBounds};
use crate::model::query::{
    GpusQuery, GroupBy, ReportDetail, ReportQuery, Scope, TimelineQuery, TimelineSubject,
    TotalsQuery,
};
use crate::model::{Metric, Millis, Span, Timeline, TimelineMetrics};
use crate::render::report::page::{Page, Part};
use crate::render::report::{self, charts};
use crate::render::views::gpus;
use crate::sys::clock;

const STEPS: u32 = 180;
const MAX_LEGEND_ENTRIES: usize = 16;
const GPU_LAYOUT: &str = "gpu name utilization_percent memory_used_mib memory_total_mib \
    power_watts temperature_celsius holder";

type ValueAtStep = fn(&Timeline, usize) -> Option<f64>;

/// Each chart's title, its unit, and how to read its value.
const PANELS: &[(&str, &str, ValueAtStep)] = &[
    ("Utilization", "%", |line, step| line.utilization[step]),
    ("SM activity", "%", |line, step| line.mean(step, Metric::Sm)),
    ("Tensor activity", "%", |line, step| line.mean(step, Metric::Tensor)),
    ("FLOP utilization", "%", |line, step| line.mean(step, Metric::Flops)),
    ("Graphics engine activity", "%", |line, step| line.mean(step, Metric::Graphics)),
    ("Memory copy utilization", "%", |line, step| line.mean(step, Metric::MemoryActivity)),
    ("Memory used", "G", |line, step| Some(line.memory.get(step).copied()??.0 as f64 / 1024.0)),
    ("Memory not used", "G", |line, step| {
        Some((line.device.memory?.0 - line.memory.get(step).copied()??.0) as f64 / 1024.0)
    }),
    ("Power", "W", |line, step| line.mean(step, Metric::Power)),
    ("Temperature", "C", |line, step| Some(line.steps.get(step)?.temperature?.0 as f64)),
    ("Slowed by the power cap", "%", |line, step| line.mean(step, Metric::PowerThrottle)),
    ("Slowed by heat", "%", |line, step| line.mean(step, Metric::ThermalThrottle)),
    ("Hardware slowdown", "%", |line, step| line.mean(step, Metric::HardwareSlowdown)),
    ("Traffic with other GPUs", "G/s", |line, step| gib(line, step, Metric::PeerTraffic)),
    ("PCIe traffic", "G/s", |line, step| gib(line, step, Metric::PcieTraffic)),
    ("InfiniBand traffic of the node", "G/s", |line, step| {
        gib(line, step, Metric::InfinibandTraffic)
    }),
    ("InfiniBand errors of the node", "/h", |line, step| line.mean(step, Metric::InfinibandErrors)),
];

fn gib(line: &Timeline, step: usize, metric: Metric) -> Option<f64> {
    Some(line.mean(step, metric)? / 1024.0)
}

/// Adds a chart for each reading that was measured, and names the readings that were not.
pub fn add_panels(page: &mut Page, timelines: &[Timeline]) {
    let mut pictures = Vec::new();
    let mut unmeasured = Vec::new();
    for &(title, unit, value) in PANELS {
        match charts::panel(title, unit, timelines, value, page.zone) {
            Some(picture) => pictures.push(picture),
            None => unmeasured.push(title),
        }
    }
    page.parts.push(Part::Heading("Over time".to_owned()));
    if timelines.len() <= MAX_LEGEND_ENTRIES {
        page.parts.push(Part::Key(charts::line_legend(timelines)));
    }
    page.parts.push(Part::Panels(pictures));
    if !unmeasured.is_empty() {
        page.note(format!("Not measured: {}.", unmeasured.join(", ")));
    }
}

pub fn fill(request: &mut PageRequest) -> Result<()> {
    let now = clock::wall();
    let zone = request.page.zone;
    request.page.title = format!("Node {}", request.get("name").unwrap_or_default());
    request.form(&[("name", "gpu01"), ("since", "now-1hour"), ("until", "now")]);
    let name =
        request.get("name").ok_or(BadArgument("give the node's name".to_owned()))?.to_owned();
    let WindowBounds { since, until } =
        time_parse::window_bounds(request.get("since"), request.get("until"), now, zone)?;
    let until = until.unwrap_or(now);
    let window = Span::new(since.unwrap_or(until - Millis::HOUR), until);
    let scope = Scope { nodes: vec![name.clone()], ..Scope::default() };

    let (reports, _) = request.ask(&GpusQuery { scope: Some(scope.clone()) })?;
    let charted = window.within(Span::new(window.end - TimelineQuery::MAX_LENGTH, window.end));
    if charted != window {
        request.warn(["the charts show only the last two days of this period".to_owned()]);
    }
    let (timelines, _) = request.ask(&TimelineQuery {
        subject: TimelineSubject::Nodes(scope.clone()),
        clusters: Vec::new(),
        window: charted,
        steps: STEPS,
        metrics: TimelineMetrics::All,
    })?;
    anyhow::ensure!(
        !timelines.is_empty(),
        BadArgument(format!("no daemon reports for a node named {name:?}: check the name"))
    );
    let totals = TotalsQuery { window, by: GroupBy::Node, scope };
    let (data, _) = request.ask(&ReportQuery::new(totals, ReportDetail::Sections, now, zone))?;

    let cards =
        reports.iter().filter_map(|report| report.status.as_ref()).flat_map(|status| &status.gpus);
    let rows: Vec<gpus::GpuLine> = cards
        .flat_map(|card| [card].into_iter().chain(&card.instances))
        .map(|gpu| gpus::GpuLine { node: None, gpu })
        .collect();
    request.table("Now", &gpus::table_columns(), GPU_LAYOUT, &rows, usize::MAX)?;
    add_panels(&mut request.page, &timelines);
    report::faulty_gpus(&data.faulty_gpus, usize::MAX, &mut request.page)?;
    if data.faulty_gpus.is_empty() {
        request.page.note("No hardware error was recorded in this period.");
    }
    Ok(())
}
