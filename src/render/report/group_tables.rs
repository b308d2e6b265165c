//! The report's tables of users, accounts and other groups, with what each group cost.

use std::collections::BTreeMap;
use std::io;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::costs::kwh;
use super::{Report, Sink, Table};
use crate::accounting::billing::CostedUsage;
use crate::model::query::GroupBy;
use crate::model::report::{Group, GroupKey, UsageTotals};
use crate::model::{Capacity, Metric, Millis, Money, Usage};
use crate::policy::report::{covers_all, percent};
use crate::render::views::usage::{self, HasUsage};
use crate::render::{Cell, Column, column, keys_where};

/// The usage of a group, or the total, with what it cost.
pub struct PricedUsage {
    key: GroupKey,
    usage: Usage,
    cost: Option<Money>,
    /// The GPU time that is not in the cost.
    unpriced: Millis,
    /// The group's usage in the previous period.
    before: Option<Usage>,
    capacity: Option<Capacity>,
    co2_kg: Option<f64>,
}

impl HasUsage for PricedUsage {
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

/// How a table of groups is written.
#[derive(Clone, Copy)]
pub enum Rows {
    /// All rows, with their costs unrounded.
    ForPrograms,
    /// This many rows, and the sum of the others.
    Top(usize),
    /// The same with only the main columns, which fit in an email.
    Brief(usize),
}

pub fn money_cell(amount: Option<Money>) -> Option<Cell> {
    amount?.0.to_f64().map(Cell::Money)
}

fn priced(report: &Report, key: GroupKey, costed: CostedUsage) -> PricedUsage {
    let CostedUsage { usage, cost, unpriced } = costed;
    PricedUsage {
        key,
        usage,
        cost,
        unpriced,
        before: None,
        capacity: None,
        co2_kg: report.costs.co2_kg(&usage),
    }
}

fn lines(report: &Report, by: Option<GroupBy>, groups: &[Group]) -> Vec<PricedUsage> {
    let with_costs = groups.iter().zip(report.costs.of_groups(by, groups));
    with_costs.map(|(group, cost)| priced(report, group.key.clone(), cost)).collect()
}

/// The lines of one grouping, each with its usage in the previous period if that is known.
fn compared_lines(report: &Report, by: GroupBy) -> Vec<PricedUsage> {
    let data = &report.data;
    let mut lines = lines(report, Some(by), data.grouped_by(report.by, by).unwrap_or_default());
    let has_previous = data.before.as_ref().is_some_and(|before| report.is_recorded(before));
    if let Some(previous) = data.grouped_before_by(report.by, by).filter(|_| has_previous) {
        let previous: BTreeMap<&GroupKey, Usage> =
            previous.iter().map(|group| (&group.key, group.usage)).collect();
        for line in &mut lines {
            // A group that the previous period does not list held no GPU in it.
            line.before = Some(previous.get(&line.key).copied().unwrap_or_default());
        }
    }
    lines
}

/// The lines of the grouping that was asked for.
pub fn main_lines(report: &Report) -> Vec<PricedUsage> {
    compared_lines(report, report.by)
}

pub fn total(report: &Report, age: usize, totals: &UsageTotals) -> PricedUsage {
    let total = priced(report, GroupKey::Unknown, report.costs.total(age, totals));
    PricedUsage { capacity: totals.capacity, ..total }
}

/// Sums the lines after the top ones in one line, and rounds the costs.
fn cut(report: &Report, mut lines: Vec<PricedUsage>, rows: Rows) -> Vec<PricedUsage> {
    let (Rows::Top(count) | Rows::Brief(count)) = rows else { return lines };
    // One more row takes no more room than the sum of it would.
    if lines.len() > count.saturating_add(1) {
        let others = lines.split_off(count);
        let costed = |line: &PricedUsage| CostedUsage {
            usage: line.usage,
            cost: line.cost,
            unpriced: line.unpriced,
        };
        let key = GroupKey::Named(format!("({} more)", others.len()));
        lines.push(PricedUsage {
            before: others.iter().map(|line| line.before).sum(),
            ..priced(report, key, others.iter().map(costed).sum())
        });
    }
    // Rounding the running sum makes the cents in the table add up to the rounded total.
    let mut running_sum = Decimal::ZERO;
    for amount in lines.iter_mut().filter_map(|line| line.cost.as_mut()) {
        let cents_so_far = Money(running_sum).to_cents();
        running_sum += amount.0;
        *amount = Money(Money(running_sum).to_cents().0 - cents_so_far.0);
    }
    lines
}

const COST_COLUMNS: [Column<PricedUsage>; 3] = [
    column("energy_kwh", "KWH", |line| kwh(&line.usage).map(Cell::Fraction)),
    column("cost", "COST", |line| money_cell(line.cost)),
    column("co2_kg", "CO2-KG", |line| line.co2_kg.map(Cell::Fraction)),
];

const UNPRICED_COLUMN: Column<PricedUsage> =
    column("unpriced_gpu_seconds", "UNPRICED", |line| Some(Cell::GpuTime(line.unpriced)));

fn key_column(key: &'static str, by: GroupBy) -> Column<PricedUsage> {
    let title = match by {
        GroupBy::User => "USER",
        GroupBy::Account => "ACCOUNT",
        GroupBy::Partition => "PARTITION",
        GroupBy::Model => "MODEL",
        GroupBy::Node => "NODE",
    };
    column(key, title, |line| match &line.key {
        GroupKey::Named(name) => Cell::word(Some(name)),
        GroupKey::Others => Cell::word(Some("(others)")),
        GroupKey::Unknown => None,
    })
}

/// The group's name is there twice: as `key`, and under the name of the grouping.
pub fn columns(by: GroupBy) -> Vec<Column<PricedUsage>> {
    let before: [Column<PricedUsage>; 2] = [
        column("before_gpu_seconds", "PREVIOUS", |line| {
            Some(Cell::GpuTime(line.before?.allocated))
        }),
        column("before_utilization_percent", "PREV-UTIL", |line| {
            line.before?.percent(Metric::Utilization).map(Cell::Percent)
        }),
    ];
    [
        vec![key_column("key", by)],
        usage::columns(),
        COST_COLUMNS.to_vec(),
        before.to_vec(),
        usage::later_columns(),
        vec![UNPRICED_COLUMN, key_column(by.word(), by)],
    ]
    .concat()
}

pub fn total_columns() -> Vec<Column<PricedUsage>> {
    let capacity: [Column<PricedUsage>; _] = [
        column("coverage_percent", "COVERAGE", |line| {
            percent(line.usage.measured(), line.usage.allocated).map(Cell::Percent)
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
    let later = [usage::later_columns(), vec![UNPRICED_COLUMN]].concat();
    [usage::columns(), COST_COLUMNS.to_vec(), capacity.to_vec(), later].concat()
}

/// Columns with nothing to show are left out, and so are energy and CO2 if they are no totals.
pub fn layout(report: &Report, lines: &[PricedUsage], rows: Rows) -> String {
    let is_detailed = !matches!(rows, Rows::Brief(_));
    let total = &report.data.totals.usage;
    let any = |has: fn(&PricedUsage) -> bool| lines.iter().any(has);
    let is_compared = any(|line| line.before.is_some());
    let has_cost = any(|line| line.cost.is_some());
    let is_measured = total.measured() > Millis::ZERO;
    let has_energy =
        total.joules().is_some() && covers_all(total.metrics[Metric::Power].over, total);
    keys_where(&[
        ("key gpu_seconds", true),
        ("before_gpu_seconds?2", is_compared),
        ("busy_gpu_seconds?3", is_detailed && is_measured),
        ("stalled_gpu_seconds", total.stalled > Millis::ZERO),
        ("idle_gpu_seconds", is_measured),
        ("unmeasured_gpu_seconds", is_measured && total.unmeasured() >= Millis::SECOND),
        ("utilization_percent", is_measured),
        ("before_utilization_percent?7", is_detailed && is_measured && is_compared),
        ("sm_percent?5", is_detailed && total.percent(Metric::Sm).is_some()),
        ("energy_joules?4", is_detailed && has_energy),
        ("cost?1", has_cost),
        ("unpriced_gpu_seconds?1", has_cost && any(|line| line.unpriced > Millis::ZERO)),
        ("co2_kg?6", is_detailed && has_energy && any(|line| line.co2_kg.is_some())),
    ])
}

/// A table with a single group says no more than the total, so people get it only if it is the
/// main one, and not the one user whom the title names.
pub fn grouping(report: &Report, by: GroupBy, rows: Rows, sink: &mut impl Sink) -> io::Result<()> {
    let lines = cut(report, compared_lines(report, by), rows);
    let is_main = by == report.by;
    let json_key = if is_main { "groups".to_owned() } else { format!("by_{}", by.word()) };
    let is_wanted = is_main && !(by == GroupBy::User && report.scope.users.len() == 1);
    sink.table(Table {
        json_key: Some(&json_key),
        title: &format!("By {}", by.word()),
        columns: &columns(by),
        layout: &layout(report, &lines, rows),
        rows: &lines,
        max_rows: if is_wanted || lines.len() > 1 { usize::MAX } else { 0 },
    })
}

pub fn most_idle_users(report: &Report, rows: Rows, sink: &mut impl Sink) -> io::Result<()> {
    /// The released JSON has this many.
    const MAX_FOR_PROGRAMS: usize = 10;
    // Without a grouping by user the table is empty, so that its JSON key is always there.
    let users = report.data.grouped_by(report.by, GroupBy::User).unwrap_or_default();
    let mut users = lines(report, Some(GroupBy::User), users);
    users.retain(|line| line.usage.idle() > Millis::ZERO);
    users.sort_by_key(|line| std::cmp::Reverse(line.usage.idle()));
    if let Rows::ForPrograms = rows {
        users.truncate(MAX_FOR_PROGRAMS);
    }
    let users = cut(report, users, rows);
    sink.table(Table {
        json_key: Some("waste_by_user"),
        title: "Users with the most idle GPU time",
        columns: &columns(GroupBy::User),
        layout: "key idle_gpu_seconds zero_gpu_seconds gpu_seconds utilization_percent",
        rows: &users,
        max_rows: if users.len() > 1 { usize::MAX } else { 0 },
    })
}

pub fn outside_slurm(report: &Report, rows: Rows, sink: &mut impl Sink) -> io::Result<()> {
    sink.table(Table {
        json_key: Some("outside_slurm"),
        title: "Use outside Slurm",
        columns: &columns(GroupBy::User),
        layout: "key gpu_seconds utilization_percent energy_joules",
        rows: &cut(report, lines(report, None, &report.data.totals.outside), rows),
        max_rows: usize::MAX,
    })
}
