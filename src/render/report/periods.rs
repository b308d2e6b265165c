//! The few figures at the top of a report, for its own period and those before it.

use std::io;

use super::wording::{co2_cell, share};
use super::{Report, Sink, Table};
use crate::model::report::UsageTotals;
use crate::model::{Capacity, Metric, Millis, Money, Span, Usage};
use crate::policy::report::{covers_all, percent};
use crate::render::{Cell, Column, column, keys_where};

/// A figure that is known for only a part of the GPU time is None here, since it is no total.
struct PeriodLine {
    name: String,
    window: Span,
    usage: Usage,
    capacity: Option<Capacity>,
    joules: Option<f64>,
    co2_kg: Option<f64>,
    cost: Option<Money>,
}

const COLUMNS: [Column<PeriodLine>; 12] = [
    column("name", "PERIOD", |line| Cell::word(Some(&line.name))),
    column("from", "FROM", |line| Some(Cell::Instant(line.window.start))),
    column("to", "TO", |line| Some(Cell::Instant(line.window.end))),
    column("gpu_seconds", "GPU-TIME", |line| Some(Cell::GpuTime(line.usage.allocated))),
    column("allocated_percent", "OF-CAPACITY", |line| {
        percent(line.usage.allocated, line.capacity?.total).map(Cell::Percent)
    }),
    column("unavailable_percent", "UNAVAILABLE", |line| {
        percent(line.capacity?.unavailable, line.capacity?.total).map(Cell::Percent)
    }),
    column("measured_percent", "MEASURED", |line| {
        percent(line.usage.measured(), line.usage.allocated).map(Cell::Percent)
    }),
    column("utilization_percent", "UTIL", |line| {
        line.usage.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("idle_gpu_seconds", "IDLE", |line| {
        (line.usage.measured() > Millis::ZERO).then(|| Cell::GpuTime(line.usage.idle()))
    }),
    column("energy_joules", "ENERGY", |line| line.joules.map(Cell::Joules)),
    column("co2_kg", "CO2-KG", |line| co2_cell(line.co2_kg?)),
    column("cost", "COST", |line| Some(Cell::Exact(line.cost?.to_cents().0))),
];

fn line(report: &Report, age: usize, totals: &UsageTotals) -> PeriodLine {
    let usage = totals.usage;
    let has_all_energy = covers_all(usage.metrics[Metric::Power].over, &usage);
    let costed = report.costs.total(age, totals);
    PeriodLine {
        name: name(report, totals),
        window: totals.window,
        usage,
        capacity: totals.capacity,
        joules: usage.joules().filter(|_| has_all_energy),
        co2_kg: report.costs.co2_kg(&usage).filter(|_| has_all_energy),
        cost: costed.cost.filter(|_| report.costs.is_whole(&costed)),
    }
}

/// Names a period by its start, and marks it if the records cover only a part of it.
fn name(report: &Report, totals: &UsageTotals) -> String {
    let zone = report.zone;
    let Span { start, end } = totals.window;
    let is_midnight = zone.days(zone.date(start), 1).start == start;
    let is_by_day = is_midnight && report.requested.len() > Millis(Millis::DAY.0 / 2);
    let start_text =
        if is_by_day { zone.date(start).to_string() } else { Cell::Instant(start).human(zone) };
    let begins_late = totals.first_record > Some(start);
    let ends_early = totals.window == report.data.totals.window && report.ends_after(end);
    if begins_late || ends_early { format!("{start_text} (part)") } else { start_text }
}

/// A single period says no more than the summary, so then only JSON has the table.
pub fn table(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    let lines: Vec<PeriodLine> =
        report.periods().into_iter().map(|(age, totals)| line(report, age, totals)).collect();
    let any = |has: fn(&PeriodLine) -> bool| lines.iter().any(has);
    let is_measured = any(|line| line.usage.measured() > Millis::ZERO);
    let layout = keys_where(&[
        ("name gpu_seconds", true),
        ("allocated_percent", any(|line| line.capacity.is_some())),
        ("measured_percent", any(|line| !covers_all(line.usage.measured(), &line.usage))),
        ("utilization_percent idle_gpu_seconds?1", is_measured),
        ("energy_joules?2", any(|line| line.joules.is_some())),
        ("co2_kg?3", any(|line| line.co2_kg.is_some())),
        ("cost", any(|line| line.cost.is_some())),
    ]);
    sink.table(Table {
        json_key: Some("periods"),
        title: "",
        columns: &COLUMNS,
        layout: &layout,
        rows: &lines,
        max_rows: if lines.len() > 1 { usize::MAX } else { 0 },
    })
}

/// The large figures at the top of the page, each with its label. Unknown ones are left out.
pub fn headlines(report: &Report) -> Vec<(String, &'static str)> {
    let totals = &report.data.totals;
    let PeriodLine { usage, capacity, joules, co2_kg, cost, .. } = line(report, 0, totals);
    let is_measured = covers_all(usage.measured(), &usage);
    let show = |cell: Option<Cell>| cell.map(|cell| cell.human(report.zone));
    let figures = [
        (Some(Cell::gpu_hours(usage.allocated)), "of GPU time held"),
        (capacity.map(|capacity| share(usage.allocated, capacity.total)), "of the capacity"),
        ((!is_measured).then(|| share(usage.measured(), usage.allocated)), "of the time measured"),
        (
            show(usage.percent(Metric::Utilization).map(Cell::Percent)),
            if is_measured { "utilized" } else { "utilized where measured" },
        ),
        (show(joules.map(Cell::Joules)), "of energy"),
        (co2_kg.map(|kg| report.kilograms(kg)), "of CO2"),
        (
            report.costs.total(0, totals).cost.map(|amount| report.round_money(amount)),
            if cost.is_some() { "in cost" } else { "or more in cost" },
        ),
    ];
    figures.into_iter().filter_map(|(figure, label)| Some((figure?, label))).collect()
}
