//! The report's tables.

use std::collections::BTreeMap;
use std::io;

use super::Report;
use crate::model::query::GroupBy;
use crate::model::report::{FaultyGpu, Group, GroupKey, MemoryBand, UsageTotals, Waits};
use crate::model::{Capacity, Metric, Millis, Usage};
use crate::render::views::history::{self, HistoryLine};
use crate::render::views::usage::{self, HasUsage};
use crate::render::{Cell, Column, column, those_needed};

/// How many lines a table for people has, unless it is the one that was asked for.
const MAX_COUNT: usize = 10;

pub struct Table<'a, R> {
    /// In JSON. A table with none is only for people.
    pub key: &'a str,
    pub title: &'a str,
    pub columns: &'a [Column<R>],
    pub layout: &'a str,
    pub rows: &'a [R],
    pub most: usize,
}

pub trait Sink {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()>;
}

pub struct Priced {
    key: GroupKey,
    usage: Usage,
    /// In the period before.
    before: Option<Usage>,
    capacity: Option<Capacity>,
    cost: Option<f64>,
    co2_kg: Option<f64>,
}

impl HasUsage for Priced {
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

/// A cost that needs energy is unknown where that is.
fn priced(report: &Report, key: GroupKey, usage: Usage) -> Priced {
    let (rates, kwh) = (&report.rates, usage.joules().map(|joules| joules / 3.6e6));
    let parts = [
        rates.cost_per_gpu_hour.map(|rate| Some(rate * usage.allocated.as_seconds() / 3600.0)),
        rates.cost_per_kwh.map(|rate| Some(rate * kwh?)),
    ];
    let cost = parts.into_iter().flatten().reduce(|a, b| Some(a? + b?)).flatten();
    Priced {
        key,
        usage,
        before: None,
        capacity: None,
        cost,
        co2_kg: rates.co2_kg_per_kwh.zip(kwh).map(|(rate, kwh)| rate * kwh),
    }
}

fn lines(report: &Report, groups: &[Group]) -> Vec<Priced> {
    groups.iter().map(|group| priced(report, group.key.clone(), group.usage)).collect()
}

pub fn groups(report: &Report) -> Vec<Priced> {
    let mut all = lines(report, &report.review.books.groups);
    let before: Option<BTreeMap<&GroupKey, Usage>> = report
        .review
        .before
        .as_ref()
        .map(|books| books.groups.iter().map(|group| (&group.key, group.usage)).collect());
    for line in &mut all {
        line.before =
            before.as_ref().map(|before| before.get(&line.key).copied().unwrap_or_default());
    }
    all
}

pub fn total(report: &Report, books: &UsageTotals) -> Priced {
    Priced { capacity: books.capacity, ..priced(report, GroupKey::Unknown, books.usage) }
}

const PRICES: [Column<Priced>; 3] = [
    column("energy_kwh", "KWH", |line| {
        line.usage.joules().map(|joules| Cell::Fraction(joules / 3.6e6))
    }),
    column("cost", "COST", |line| line.cost.map(Cell::Money)),
    column("co2_kg", "CO2-KG", |line| line.co2_kg.map(Cell::Fraction)),
];

fn name(by: GroupBy) -> &'static str {
    match by {
        GroupBy::User => "USER",
        GroupBy::Account => "ACCOUNT",
        GroupBy::Partition => "PARTITION",
        GroupBy::Model => "MODEL",
        GroupBy::Node => "NODE",
    }
}

pub fn group_columns(by: GroupBy) -> Vec<Column<Priced>> {
    let key: Column<Priced> = column("key", name(by), |line| match &line.key {
        GroupKey::Named(name) => Cell::word(Some(name)),
        GroupKey::Others => Cell::word(Some("(others)")),
        GroupKey::Unknown => None,
    });
    let before: [Column<Priced>; 2] = [
        column("before_gpu_seconds", "BEFORE", |line| Some(Cell::GpuTime(line.before?.allocated))),
        column("before_utilization_percent", "UTIL-BEFORE", |line| {
            line.before?.percent(Metric::Utilization).map(Cell::Percent)
        }),
    ];
    [vec![key], usage::columns(), PRICES.to_vec(), before.to_vec(), usage::later_columns()].concat()
}

fn layout(report: &Report, with_before: bool) -> String {
    let (total, has_before) =
        (total(report, &report.review.books), with_before && report.review.before.is_some());
    let optional = [
        ("before_gpu_seconds?2", has_before),
        ("busy_gpu_seconds idle_gpu_seconds", true),
        ("unmeasured_gpu_seconds", total.usage.unmeasured() >= Millis::SECOND),
        ("utilization_percent", true),
        ("before_utilization_percent?6", has_before),
        ("sm_percent?4", total.usage.percent(Metric::Sm).is_some()),
        ("energy_joules?3", total.usage.joules().is_some()),
        ("cost?1", total.cost.is_some()),
        ("co2_kg?5", total.co2_kg.is_some()),
    ];
    format!("key gpu_seconds {}", those_needed(&optional))
}

pub fn group_layout(report: &Report) -> String {
    layout(report, true)
}

pub fn total_columns() -> Vec<Column<Priced>> {
    let capacity: [Column<Priced>; _] = [
        column("coverage_percent", "COVERAGE", |line| {
            part(line.usage.measured(), line.usage.allocated)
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
    [usage::columns(), PRICES.to_vec(), capacity.to_vec(), usage::later_columns()].concat()
}

fn part(time: Millis, whole: Millis) -> Option<Cell> {
    (whole > Millis::ZERO).then(|| Cell::Percent(100.0 * time.as_seconds() / whole.as_seconds()))
}

/// The figures that lead the report, each with what it is.
pub fn headlines(report: &Report) -> Vec<(String, &'static str)> {
    let (line, currency) =
        (total(report, &report.review.books), report.rates.currency.as_deref().unwrap_or_default());
    let (usage, show) = (line.usage, |cell: Option<Cell>| cell.map(|cell| cell.human(report.zone)));
    let all = [
        (show(Some(Cell::GpuTime(usage.allocated))), "of GPU time held"),
        (show(part(usage.measured(), usage.allocated)), "measured"),
        (show(usage.percent(Metric::Utilization).map(Cell::Percent)), "utilized"),
        (show(usage.joules().map(Cell::Joules)), "used"),
        (
            show(line.cost.map(Cell::Money))
                .map(|cost| format!("{cost} {currency}").trim_end().to_owned()),
            "in cost",
        ),
        (show(line.co2_kg.map(Cell::Fraction)).map(|kg| format!("{kg} kg")), "of CO2"),
    ];
    all.into_iter().filter_map(|(figure, what)| Some((figure?, what))).collect()
}

pub fn summary(report: &Report) -> String {
    headlines(report)
        .iter()
        .map(|(figure, what)| format!("{figure} {what}"))
        .collect::<Vec<String>>()
        .join(", ")
}

/// A line of the balance, for this period and the one before: its time, and the whole.
struct Balance(&'static str, [Option<(Millis, Millis)>; 2]);

const BALANCE: [Column<Balance>; 5] = [
    column("line", "", |line| Cell::word(Some(line.0))),
    column("time", "GPU-TIME", |line| Some(Cell::GpuTime(line.1[0]?.0))),
    column("part", "SHARE", |line| line.1[0].and_then(|(time, whole)| part(time, whole))),
    column("time_before", "BEFORE", |line| Some(Cell::GpuTime(line.1[1]?.0))),
    column("part_before", "SHARE", |line| line.1[1].and_then(|(time, whole)| part(time, whole))),
];

/// Each line is the sum of those indented under it, apart from use outside Slurm.
fn balance(report: &Report) -> Vec<Balance> {
    fn measured(books: &UsageTotals, time: Millis) -> Option<Millis> {
        Some(time).filter(|_| {
            books.usage.measured() > Millis::ZERO || books.usage.allocated == Millis::ZERO
        })
    }
    type Figure = fn(&UsageTotals) -> Option<Millis>;
    let lines: [(&str, Figure); 8] = [
        ("Capacity", |books| Some(books.capacity?.total)),
        ("  Allocated", |books| Some(books.usage.allocated)),
        ("    Busy", |books| measured(books, books.usage.busy())),
        ("    Idle", |books| measured(books, books.usage.idle())),
        ("    Unmeasured", |books| Some(books.usage.unmeasured())),
        ("  Unallocated", |books| Some(books.capacity?.unallocated(books.usage.allocated))),
        ("    Outside Slurm", |books| Some(books.capacity?.outside)),
        ("  Unavailable", |books| Some(books.capacity?.unavailable)),
    ];
    let periods = [Some(&report.review.books), report.review.before.as_ref()];
    let with_whole = |figure: Figure, books: &UsageTotals| {
        Some((
            figure(books)?,
            books.capacity.map_or(books.usage.allocated, |capacity| capacity.total),
        ))
    };
    let all = lines
        .into_iter()
        .map(|(label, figure)| Balance(label, periods.map(|books| with_whole(figure, books?))));
    let has_capacity = report.review.books.capacity.is_some();
    all.zip(0..)
        .filter(|(_, nth)| has_capacity || (1..5).contains(nth))
        .map(|(line, _)| line)
        .collect()
}

const WAITS: [Column<Waits>; 5] = [
    column("partition", "PARTITION", |waits| Cell::text(&waits.partition)),
    column("runs", "RUNS", |waits| Cell::count(Some(waits.runs))),
    column("median_seconds", "MEDIAN", |waits| Some(Cell::Duration(waits.median))),
    column("p90_seconds", "9-IN-10", |waits| Some(Cell::Duration(waits.ninth_decile))),
    column("longest_seconds", "LONGEST", |waits| Some(Cell::Duration(waits.longest))),
];

const MEMORY: [Column<MemoryBand>; 4] = [
    column("up_to_mib", "UP-TO", |band| band.up_to.map(Cell::Memory)),
    column("runs", "RUNS", |band| Cell::count(Some(band.runs))),
    column("runs_percent", "SHARE", |band| {
        Some(Cell::Percent(100.0 * f64::from(band.runs) / f64::from(band.of)))
    }),
    column("band", "PEAK", |band| {
        Some(Cell::Text(
            band.up_to.map_or("more".to_owned(), |mib| format!("up to {}G", mib.0 >> 10)),
        ))
    }),
];

const SICK: [Column<FaultyGpu>; 8] = [
    column("node", "NODE", |gpu| Cell::word(Some(&gpu.node))),
    column("index", "GPU", |gpu| Cell::count(gpu.device.index.map(|index| index.0))),
    column("uuid", "UUID", |gpu| Cell::word(gpu.device.uuid.as_ref().map(|uuid| uuid.0.as_str()))),
    column("xids", "XIDS", |gpu| Some(Cell::Indexes(gpu.xids.clone()))),
    column("ecc_corrected", "ECC-CORRECTED", |gpu| Some(Cell::Count(gpu.ecc_corrected))),
    column("ecc_uncorrected", "UNCORRECTED", |gpu| Some(Cell::Count(gpu.ecc_uncorrected))),
    column("job_ids", "JOBS-HIT", |gpu| {
        Some(Cell::Names(gpu.jobs.iter().map(ToString::to_string).collect()))
    }),
    column("lost", "LOST", |gpu| Some(Cell::Flag(gpu.was_lost))),
];

pub fn all(report: &Report, sink: &mut impl Sink) -> io::Result<()> {
    let review = &report.review;
    let against = review
        .before
        .as_ref()
        .map(|books| format!("Against {}", report.period(books)))
        .unwrap_or("The books".to_owned());
    let keys = if review.before.is_some() {
        "line time part time_before part_before"
    } else {
        "line time part"
    };
    sink.table(Table {
        key: "",
        title: &against,
        columns: &BALANCE,
        layout: keys,
        rows: &balance(report),
        most: usize::MAX,
    })?;

    let title = |by: GroupBy| format!("By {}", by.word());
    let (columns, keys) = (group_columns(report.by), layout(report, false));
    sink.table(Table {
        key: "groups",
        title: &title(report.by),
        columns: &columns,
        layout: &group_layout(report),
        rows: &groups(report),
        most: usize::MAX,
    })?;
    for (by, groups) in &review.splits {
        // A single group says no more than the total.
        let (key, most) =
            (format!("by_{}", by.word()), if groups.len() > 1 { MAX_COUNT } else { 0 });
        sink.table(Table {
            key: &key,
            title: &title(*by),
            columns: &group_columns(*by),
            layout: &keys,
            rows: &lines(report, groups),
            most,
        })?;
    }

    let by_user = review
        .splits
        .iter()
        .find(|(by, _)| *by == GroupBy::User)
        .map_or(&review.books.groups, |(_, groups)| groups);
    let mut users = lines(report, by_user);
    users.retain(|line| line.usage.idle() > Millis::ZERO);
    users.sort_by_key(|line| std::cmp::Reverse(line.usage.idle()));
    users.truncate(MAX_COUNT);
    let (columns, most) =
        (group_columns(GroupBy::User), if users.len() > 1 { MAX_COUNT } else { 0 });
    let layout = "key idle_gpu_seconds zero_gpu_seconds gpu_seconds utilization_percent";
    sink.table(Table {
        key: "waste_by_user",
        title: "Most idle GPU time, by user",
        columns: &columns,
        layout,
        rows: &users,
        most,
    })?;
    let runs: Vec<HistoryLine> = review.waste.iter().cloned().map(HistoryLine::from).collect();
    let layout =
        "job_id name?2 user account?3 gpus idle_gpu_seconds gpu_seconds?1 utilization_percent";
    sink.table(Table {
        key: "waste",
        title: "Most idle GPU time, by job",
        columns: &history::columns(),
        layout,
        rows: &runs,
        most: MAX_COUNT,
    })?;

    let layout = "partition runs median_seconds p90_seconds longest_seconds";
    sink.table(Table {
        key: "waits",
        title: "Waits in the queue",
        columns: &WAITS,
        layout,
        rows: &review.waits,
        most: MAX_COUNT,
    })?;
    sink.table(Table {
        key: "memory_peaks",
        title: "Runs by the peak memory of their fullest GPU",
        columns: &MEMORY,
        layout: "band runs runs_percent",
        rows: &review.memory,
        most: MAX_COUNT,
    })?;
    let (layout, outside) =
        ("key gpu_seconds utilization_percent energy_joules", lines(report, &review.books.outside));
    sink.table(Table {
        key: "outside_slurm",
        title: "Use outside Slurm",
        columns: &columns,
        layout,
        rows: &outside,
        most: MAX_COUNT,
    })?;
    faulty_gpus(&review.sick, sink)
}

pub fn faulty_gpus(sick: &[FaultyGpu], sink: &mut impl Sink) -> io::Result<()> {
    let layout = "node index lost xids ecc_corrected ecc_uncorrected job_ids uuid?1";
    sink.table(Table {
        key: "sick_gpus",
        title: "GPUs that reported faults",
        columns: &SICK,
        layout,
        rows: sick,
        most: 3 * MAX_COUNT,
    })
}
