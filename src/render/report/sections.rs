//! Which tables a report has, and those of them that are not tables of groups.

use std::io;

use super::Report;
use super::group_tables::{self, Rows};
use super::layout::Length;
use crate::model::query::GroupBy;
use crate::model::report::{FaultyGpu, MemoryBand, ReportData, UsageTotals, Waits};
use crate::model::{Millis, Usage};
use crate::policy::report::percent;
use crate::render::views::history::{self, HistoryLine};
use crate::render::{Cell, Column, column};

const SHORT_ROWS: usize = 5;
const PAGE_ROWS: usize = 10;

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
        percent(self.time, self.total).map(Cell::Percent)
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
fn balance(totals: &UsageTotals, before: Option<&UsageTotals>) -> Vec<BalanceLine> {
    /// Busy and idle time are unknown if GPUs were held and none was measured.
    fn if_measured(usage: &Usage, time: Millis) -> Option<Millis> {
        (usage.measured() > Millis::ZERO || usage.allocated == Millis::ZERO).then_some(time)
    }
    let line = |label, time: fn(&UsageTotals) -> Option<Millis>| {
        let part = |totals: &UsageTotals| {
            let total = totals.capacity.map_or(totals.usage.allocated, |capacity| capacity.total);
            Some(PartOfTotal { time: time(totals)?, total })
        };
        BalanceLine { label, current: part(totals), previous: before.and_then(part) }
    };
    let mut lines = vec![
        line("  Allocated", |totals| Some(totals.usage.allocated)),
        line("    Busy", |totals| if_measured(&totals.usage, totals.usage.busy())),
    ];
    let mut periods = std::iter::once(totals).chain(before);
    if periods.any(|totals| totals.usage.stalled > Millis::ZERO) {
        lines.push(line("      Stalled", |totals| totals.usage.stalled_time()));
    }
    lines.extend([
        line("    Idle", |totals| if_measured(&totals.usage, totals.usage.idle())),
        line("    Unmeasured", |totals| Some(totals.usage.unmeasured())),
    ]);
    if totals.capacity.is_some() {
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

/// Gives the tables that people read to the sink, in order.
pub fn all(report: &Report, length: Length, sink: &mut impl Sink) -> io::Result<()> {
    balance_table(report, sink)?;
    let max_rows = match length {
        Length::Short => SHORT_ROWS,
        Length::Page => PAGE_ROWS,
        Length::Full => usize::MAX,
    };
    // A group's leader wants to see every member, and a grouping that was asked for is whole too.
    let is_main_whole = report.by != GroupBy::User || !report.scope.accounts.is_empty();
    let main_rows = if is_main_whole { usize::MAX } else { max_rows };
    if length != Length::Short {
        group_tables::grouping(report, report.by, Rows::Top(main_rows), sink)?;
        return other_tables(report, Rows::Top(max_rows), max_rows, sink);
    }
    group_tables::grouping(report, report.by, Rows::Brief(main_rows), sink)?;
    if report.by != GroupBy::Account {
        group_tables::grouping(report, GroupBy::Account, Rows::Brief(max_rows), sink)?;
    }
    if !report.scope.accounts.is_empty() || !report.scope.users.is_empty() {
        most_idle_jobs(&report.data, max_rows, sink)?;
    }
    Ok(())
}

pub fn for_programs(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    group_tables::grouping(report, report.by, Rows::ForPrograms, sink)?;
    other_tables(report, Rows::ForPrograms, usize::MAX, sink)
}

fn other_tables(
    report: &Report,
    rows: Rows,
    max_rows: usize,
    sink: &mut impl Sink,
) -> io::Result<()> {
    let data = &report.data;
    for (by, _) in &data.other_groupings {
        group_tables::grouping(report, *by, rows, sink)?;
    }
    group_tables::most_idle_users(report, rows, sink)?;
    most_idle_jobs(data, max_rows, sink)?;
    sink.table(Table {
        json_key: Some("waits"),
        title: "Time spent waiting in the queue",
        columns: &WAIT_COLUMNS,
        layout: "partition runs median_seconds p90_seconds longest_seconds",
        rows: &data.waits,
        max_rows,
    })?;
    sink.table(Table {
        json_key: Some("memory_peaks"),
        title: "Runs by the most memory that they used on one GPU",
        columns: &MEMORY_COLUMNS,
        layout: "band runs runs_percent",
        rows: &data.memory,
        max_rows,
    })?;
    group_tables::outside_slurm(report, rows, sink)?;
    faulty_gpus(&data.faulty_gpus, max_rows, sink)
}

fn balance_table(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    let totals = &report.data.totals;
    let before = report.data.before.as_ref().filter(|before| report.is_recorded(before));
    let mut title = "Totals".to_owned();
    let mut layout = "line time part";
    if let Some(previous) = before {
        title = format!("Totals, compared with {}", report.period(previous.window));
        layout = "line time part time_before part_before";
    }
    // With no capacity and no measurements, the table would only repeat the summary.
    let has_parts = totals.capacity.is_some() || totals.usage.measured() > Millis::ZERO;
    sink.table(Table {
        json_key: None,
        title: &title,
        columns: &BALANCE_COLUMNS,
        layout,
        rows: &balance(totals, before),
        max_rows: if has_parts { usize::MAX } else { 0 },
    })
}

fn most_idle_jobs(data: &ReportData, max_rows: usize, sink: &mut impl Sink) -> io::Result<()> {
    let runs: Vec<HistoryLine> =
        data.most_idle_runs.iter().take(max_rows).cloned().map(HistoryLine::from).collect();
    sink.table(Table {
        json_key: Some("waste"),
        title: "Jobs with the most idle GPU time",
        columns: &history::columns(),
        layout: "job_id name?2 user account?3 gpus idle_gpu_seconds gpu_seconds?1 \
            utilization_percent",
        rows: &runs,
        max_rows,
    })
}

pub fn faulty_gpus(gpus: &[FaultyGpu], max_rows: usize, sink: &mut impl Sink) -> io::Result<()> {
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
        max_rows,
    })
}
