//! The report's tables.

use std::collections::BTreeMap;
use std::io;

use super::Report;
use crate::config;
use crate::model::query::GroupBy;
use crate::model::report::{
    FaultyGpu, Group, GroupKey, MemoryBand, ReportData, UsageTotals, Waits,
};
use crate::model::{Capacity, Metric, Millis, Usage};
use crate::render::views::history::{self, HistoryLine};
use crate::render::views::usage::{self, HasUsage};
use crate::render::{Cell, Column, column, keys_where};

/// A table shows this many rows, unless it is the grouping that the user asked for.
const MAX_ROWS: usize = 10;

pub struct Table<'a, R> {
    /// A table with no key is left out of JSON.
    pub json_key: Option<&'a str>,
    pub title: &'a str,
    pub columns: &'a [Column<R>],
    pub layout: &'a str,
    pub rows: &'a [R],
    /// The limit for text and HTML. JSON has every row.
    pub max_rows: usize,
}

impl<'a, R> Table<'a, R> {
    pub(super) fn shown_rows(&self) -> &'a [R] {
        &self.rows[..self.rows.len().min(self.max_rows)]
    }
}

/// Takes the report's tables, and writes them as text, JSON or HTML.
pub trait Sink {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()>;
}

/// The usage of a group, or the total, with what it cost.
pub struct PricedUsage {
    key: GroupKey,
    usage: Usage,
    /// The group's usage in the previous period.
    before: Option<Usage>,
    capacity: Option<Capacity>,
    cost: Option<f64>,
    co2_kg: Option<f64>,
}

impl HasUsage for PricedUsage {
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

/// If energy has a price and was not measured, the whole cost is unknown.
fn cost(rates: &config::ReportSettings, usage: &Usage) -> Option<f64> {
    let time_cost =
        rates.cost_per_gpu_hour.map(|rate| rate * usage.allocated.as_seconds() / 3600.0);
    match rates.cost_per_kwh {
        Some(rate) => Some(time_cost.unwrap_or(0.0) + rate * kwh(usage)?),
        None => time_cost,
    }
}

fn kwh(usage: &Usage) -> Option<f64> {
    usage.joules().map(|joules| joules / 3.6e6)
}

fn priced(report: &Report, key: GroupKey, usage: Usage) -> PricedUsage {
    let cost = cost(&report.rates, &usage);
    let co2_kg = report.rates.co2_kg_per_kwh.zip(kwh(&usage)).map(|(rate, kwh)| rate * kwh);
    PricedUsage { key, usage, before: None, capacity: None, cost, co2_kg }
}

fn price_groups(report: &Report, groups: &[Group]) -> Vec<PricedUsage> {
    groups.iter().map(|group| priced(report, group.key.clone(), group.usage)).collect()
}

pub fn groups(report: &Report) -> Vec<PricedUsage> {
    let mut lines = price_groups(report, &report.data.totals.groups);
    if let Some(previous) = &report.data.before {
        let previous: BTreeMap<&GroupKey, Usage> =
            previous.groups.iter().map(|group| (&group.key, group.usage)).collect();
        for line in &mut lines {
            // A group that the previous period does not list held no GPU in it.
            line.before = Some(previous.get(&line.key).copied().unwrap_or_default());
        }
    }
    lines
}

pub fn total(report: &Report, totals: &UsageTotals) -> PricedUsage {
    PricedUsage { capacity: totals.capacity, ..priced(report, GroupKey::Unknown, totals.usage) }
}

const COST_COLUMNS: [Column<PricedUsage>; 3] = [
    column("energy_kwh", "KWH", |line| kwh(&line.usage).map(Cell::Fraction)),
    column("cost", "COST", |line| line.cost.map(Cell::Money)),
    column("co2_kg", "CO2-KG", |line| line.co2_kg.map(Cell::Fraction)),
];

fn key_title(by: GroupBy) -> &'static str {
    match by {
        GroupBy::User => "USER",
        GroupBy::Account => "ACCOUNT",
        GroupBy::Partition => "PARTITION",
        GroupBy::Model => "MODEL",
        GroupBy::Node => "NODE",
    }
}

pub fn group_columns(by: GroupBy) -> Vec<Column<PricedUsage>> {
    let key: Column<PricedUsage> = column("key", key_title(by), |line| match &line.key {
        GroupKey::Named(name) => Cell::word(Some(name)),
        GroupKey::Others => Cell::word(Some("(others)")),
        GroupKey::Unknown => None,
    });
    let before: [Column<PricedUsage>; 2] = [
        column("before_gpu_seconds", "PREVIOUS", |line| {
            Some(Cell::GpuTime(line.before?.allocated))
        }),
        column("before_utilization_percent", "PREV-UTIL", |line| {
            line.before?.percent(Metric::Utilization).map(Cell::Percent)
        }),
    ];
    [vec![key], usage::columns(), COST_COLUMNS.to_vec(), before.to_vec(), usage::later_columns()]
        .concat()
}

/// The layout of the main table, which compares each group with the previous period.
pub fn group_layout(report: &Report) -> String {
    if report.data.before.is_none() {
        return layout_without_previous(report);
    }
    let [time, extras] = optional_group_keys(report);
    format!(
        "key gpu_seconds before_gpu_seconds?2 {time} utilization_percent \
         before_utilization_percent?6 {extras}"
    )
}

fn layout_without_previous(report: &Report) -> String {
    let [time, extras] = optional_group_keys(report);
    format!("key gpu_seconds {time} utilization_percent {extras}")
}

/// The keys that go before and after the utilization. Columns with nothing to show are left out.
fn optional_group_keys(report: &Report) -> [String; 2] {
    let total = total(report, &report.data.totals);
    let time = keys_where(&[
        ("busy_gpu_seconds", true),
        ("stalled_gpu_seconds", total.usage.stalled > Millis::ZERO),
        ("idle_gpu_seconds", true),
        ("unmeasured_gpu_seconds", total.usage.unmeasured() >= Millis::SECOND),
    ]);
    let extras = keys_where(&[
        ("sm_percent?4", total.usage.percent(Metric::Sm).is_some()),
        ("energy_joules?3", total.usage.joules().is_some()),
        ("cost?1", total.cost.is_some()),
        ("co2_kg?5", total.co2_kg.is_some()),
    ]);
    [time, extras]
}

pub fn total_columns() -> Vec<Column<PricedUsage>> {
    let capacity: [Column<PricedUsage>; _] = [
        column("coverage_percent", "COVERAGE", |line| {
            percent_of(line.usage.measured(), line.usage.allocated)
        }),
        column("capacity_gpu_seconds", "CAPACITY", |line| {
            Some(Cell::GpuTime(line.capacity?.total))
        }),
        column("unavailable_gpu_seconds", "UNAVAILABLE", |line| {
            Some(Cell::GpuTime(line.capacity?.unavailable))
        }),
        column("unallocated_gpu_seconds", "UNALLOCATED", |line| {
            Some(Cell::GpuTime(line.capacity?.unallocated(line.usage.allocated)))
        }),
        column("outside_slurm_gpu_seconds", "OUTSIDE", |line| {
            Some(Cell::GpuTime(line.capacity?.outside))
        }),
    ];
    [usage::columns(), COST_COLUMNS.to_vec(), capacity.to_vec(), usage::later_columns()].concat()
}

fn percent_of(time: Millis, whole: Millis) -> Option<Cell> {
    (whole > Millis::ZERO).then(|| Cell::Percent(100.0 * time.as_seconds() / whole.as_seconds()))
}

/// The figures at the top of the report, each with its label. Unknown ones are left out.
pub fn headlines(report: &Report) -> Vec<(String, &'static str)> {
    let total = total(report, &report.data.totals);
    let usage = total.usage;
    let currency = report.rates.currency.as_deref().unwrap_or_default();
    let show = |cell: Option<Cell>| cell.map(|cell| cell.human(report.zone));
    let cost = show(total.cost.map(Cell::Money));
    let figures = [
        (Some(Cell::gpu_hours(usage.allocated)), "of GPU time held"),
        (show(percent_of(usage.measured(), usage.allocated)), "of it measured"),
        (show(usage.percent(Metric::Utilization).map(Cell::Percent)), "utilized"),
        (show(usage.joules().map(Cell::Joules)), "of energy"),
        (cost.map(|cost| format!("{cost} {currency}").trim_end().to_owned()), "in cost"),
        (show(total.co2_kg.map(Cell::Fraction)).map(|kg| format!("{kg} kg")), "of CO2"),
    ];
    figures.into_iter().filter_map(|(figure, label)| Some((figure?, label))).collect()
}

pub fn summary(report: &Report) -> String {
    headlines(report)
        .iter()
        .map(|(figure, label)| format!("{figure} {label}"))
        .collect::<Vec<String>>()
        .join(", ")
}

#[derive(Clone, Copy)]
struct PartOfTotal {
    time: Millis,
    /// The capacity, or the allocated time if the capacity is unknown.
    total: Millis,
}

/// A line of the table that shows where the GPU time went.
struct BalanceLine {
    label: &'static str,
    current: Option<PartOfTotal>,
    previous: Option<PartOfTotal>,
}

impl PartOfTotal {
    fn percent(self) -> Option<Cell> {
        percent_of(self.time, self.total)
    }
}

const BALANCE_COLUMNS: [Column<BalanceLine>; 5] = [
    column("line", "", |line| Cell::word(Some(line.label))),
    column("time", "GPU-TIME", |line| Some(Cell::GpuTime(line.current?.time))),
    column("part", "SHARE", |line| line.current?.percent()),
    column("time_before", "PREVIOUS", |line| Some(Cell::GpuTime(line.previous?.time))),
    column("part_before", "PREV-SHARE", |line| line.previous?.percent()),
];

/// Each line is the sum of those indented under it, apart from stalled time and use outside
/// Slurm, which are only parts.
fn balance(data: &ReportData) -> Vec<BalanceLine> {
    /// Busy and idle time are unknown if GPUs were held and none was measured.
    fn if_measured(usage: &Usage, time: Millis) -> Option<Millis> {
        (usage.measured() > Millis::ZERO || usage.allocated == Millis::ZERO).then_some(time)
    }
    let line = |label, time: fn(&UsageTotals) -> Option<Millis>| {
        let part = |totals: &UsageTotals| {
            let total = totals.capacity.map_or(totals.usage.allocated, |capacity| capacity.total);
            Some(PartOfTotal { time: time(totals)?, total })
        };
        BalanceLine {
            label,
            current: part(&data.totals),
            previous: data.before.as_ref().and_then(part),
        }
    };
    let mut lines = vec![
        line("  Allocated", |totals| Some(totals.usage.allocated)),
        line("    Busy", |totals| if_measured(&totals.usage, totals.usage.busy())),
    ];
    let mut periods = std::iter::once(&data.totals).chain(&data.before);
    if periods.any(|totals| totals.usage.stalled > Millis::ZERO) {
        lines.push(line("      Stalled", |totals| totals.usage.stalled_time()));
    }
    lines.extend([
        line("    Idle", |totals| if_measured(&totals.usage, totals.usage.idle())),
        line("    Unmeasured", |totals| Some(totals.usage.unmeasured())),
    ]);
    if data.totals.capacity.is_some() {
        lines.insert(0, line("Capacity", |totals| Some(totals.capacity?.total)));
        lines.extend([
            line("  Unallocated", |totals| {
                Some(totals.capacity?.unallocated(totals.usage.allocated))
            }),
            line("    Outside Slurm", |totals| Some(totals.capacity?.outside)),
            line("  Unavailable", |totals| Some(totals.capacity?.unavailable)),
        ]);
    }
    lines
}

const WAIT_COLUMNS: [Column<Waits>; 5] = [
    column("partition", "PARTITION", |waits| Cell::text(&waits.partition)),
    column("runs", "RUNS", |waits| Cell::count(Some(waits.runs))),
    column("median_seconds", "MEDIAN", |waits| Some(Cell::Duration(waits.median))),
    column("p90_seconds", "P90", |waits| Some(Cell::Duration(waits.p90))),
    column("longest_seconds", "LONGEST", |waits| Some(Cell::Duration(waits.longest))),
];

const MEMORY_COLUMNS: [Column<MemoryBand>; 4] = [
    column("up_to_mib", "UP-TO", |band| band.up_to.map(Cell::Memory)),
    column("runs", "RUNS", |band| Cell::count(Some(band.runs))),
    column("runs_percent", "SHARE", |band| {
        Some(Cell::Percent(100.0 * f64::from(band.runs) / f64::from(band.total_runs)))
    }),
    column("band", "PEAK-MEMORY", |band| {
        Some(Cell::Text(
            band.up_to.map_or("more".to_owned(), |mib| format!("up to {}G", mib.0 >> 10)),
        ))
    }),
];

const FAULTY_GPU_COLUMNS: [Column<FaultyGpu>; 8] = [
    column("node", "NODE", |gpu| Cell::word(Some(&gpu.node))),
    column("index", "GPU", |gpu| Cell::count(gpu.device.index.map(|index| index.0))),
    column("uuid", "UUID", |gpu| Cell::word(gpu.device.uuid.as_ref().map(|uuid| uuid.0.as_str()))),
    column("xids", "XIDS", |gpu| Some(Cell::Indexes(gpu.xids.clone()))),
    column("ecc_corrected", "ECC-CORRECTED", |gpu| Some(Cell::Count(gpu.ecc_corrected))),
    column("ecc_uncorrected", "UNCORRECTED", |gpu| Some(Cell::Count(gpu.ecc_uncorrected))),
    column("job_ids", "JOBS", |gpu| {
        Some(Cell::Names(gpu.jobs.iter().map(ToString::to_string).collect()))
    }),
    column("lost", "LOST", |gpu| Some(Cell::Flag(gpu.was_lost))),
];

/// Gives every table of the report to the sink, in order.
pub fn all(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    balance_table(report, sink)?;
    group_tables(report, sink)?;
    // Without a grouping by user the table is empty, so that its JSON key is always there.
    most_idle_users(report, report.grouped_by(GroupBy::User).unwrap_or_default(), sink)?;
    run_tables(&report.data, sink)?;
    sink.table(Table {
        json_key: Some("outside_slurm"),
        title: "Use outside Slurm",
        columns: &group_columns(GroupBy::User),
        layout: "key gpu_seconds utilization_percent energy_joules",
        rows: &price_groups(report, &report.data.totals.outside),
        max_rows: MAX_ROWS,
    })?;
    faulty_gpus(&report.data.faulty_gpus, sink)
}

fn balance_table(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    let mut title = "Totals".to_owned();
    let mut layout = "line time part";
    if let Some(previous) = &report.data.before {
        title = format!("Totals, compared with {}", report.period(previous));
        layout = "line time part time_before part_before";
    }
    sink.table(Table {
        json_key: None,
        title: &title,
        columns: &BALANCE_COLUMNS,
        layout,
        rows: &balance(&report.data),
        max_rows: usize::MAX,
    })
}

/// A table with a single group says no more than the total, so only JSON has it.
fn max_rows_for(group_count: usize) -> usize {
    if group_count > 1 { MAX_ROWS } else { 0 }
}

fn group_tables(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    let title = |by: GroupBy| format!("By {}", by.word());
    sink.table(Table {
        json_key: Some("groups"),
        title: &title(report.by),
        columns: &group_columns(report.by),
        layout: &group_layout(report),
        rows: &groups(report),
        max_rows: usize::MAX,
    })?;
    for (by, groups) in &report.data.other_groupings {
        sink.table(Table {
            json_key: Some(&format!("by_{}", by.word())),
            title: &title(*by),
            columns: &group_columns(*by),
            layout: &layout_without_previous(report),
            rows: &price_groups(report, groups),
            max_rows: max_rows_for(groups.len()),
        })?;
    }
    Ok(())
}

fn most_idle_users(report: &Report, users: &[Group], sink: &mut impl Sink) -> io::Result<()> {
    let mut users = price_groups(report, users);
    users.retain(|line| line.usage.idle() > Millis::ZERO);
    users.sort_by_key(|line| std::cmp::Reverse(line.usage.idle()));
    users.truncate(MAX_ROWS);
    sink.table(Table {
        json_key: Some("waste_by_user"),
        title: "Users with the most idle GPU time",
        columns: &group_columns(GroupBy::User),
        layout: "key idle_gpu_seconds zero_gpu_seconds gpu_seconds utilization_percent",
        rows: &users,
        max_rows: max_rows_for(users.len()),
    })
}

fn run_tables(data: &ReportData, sink: &mut impl Sink) -> io::Result<()> {
    let runs: Vec<HistoryLine> =
        data.most_idle_runs.iter().cloned().map(HistoryLine::from).collect();
    sink.table(Table {
        json_key: Some("waste"),
        title: "Jobs with the most idle GPU time",
        columns: &history::columns(),
        layout: "job_id name?2 user account?3 gpus idle_gpu_seconds gpu_seconds?1 \
            utilization_percent",
        rows: &runs,
        max_rows: MAX_ROWS,
    })?;
    sink.table(Table {
        json_key: Some("waits"),
        title: "Time spent waiting in the queue",
        columns: &WAIT_COLUMNS,
        layout: "partition runs median_seconds p90_seconds longest_seconds",
        rows: &data.waits,
        max_rows: MAX_ROWS,
    })?;
    sink.table(Table {
        json_key: Some("memory_peaks"),
        title: "Runs by the most memory that they used on one GPU",
        columns: &MEMORY_COLUMNS,
        layout: "band runs runs_percent",
        rows: &data.memory,
        max_rows: MAX_ROWS,
    })
}

pub fn faulty_gpus(gpus: &[FaultyGpu], sink: &mut impl Sink) -> io::Result<()> {
    // Only NVIDIA's cards have XIDs.
    let layout = if gpus.iter().all(|gpu| gpu.xids.is_empty()) {
        "node index lost ecc_corrected ecc_uncorrected job_ids uuid?1"
    } else {
        "node index lost xids ecc_corrected ecc_uncorrected job_ids uuid?1"
    };
    sink.table(Table {
        json_key: Some("sick_gpus"),
        title: "GPUs that reported faults",
        columns: &FAULTY_GPU_COLUMNS,
        layout,
        rows: gpus,
        max_rows: 3 * MAX_ROWS,
    })
}
