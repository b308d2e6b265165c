//! The lines and the columns of `sgpu report --by`.

use rust_decimal::prelude::ToPrimitive;

use crate::accounting::billing::CostedUsage;
use crate::model::breakdown::{CalendarUnit, Dimension, Grouping, GroupingKey};
use crate::model::{Capacity, Metric, Millis, Span, Usage};
use crate::render::views::usage::{self, HasUsage};
use crate::render::{Cell, Column, column, keys_where};

/// A group, or the sum of several.
#[derive(Clone, Default)]
pub struct Line {
    /// The value of each key of the grouping, in its order. None is unknown.
    pub keys: Vec<(GroupingKey, Option<String>)>,
    /// The time that a group by time covers.
    pub period: Option<Span>,
    pub sums: CostedUsage,
    /// The usage in the previous period, if there are records of that.
    pub before: Option<Usage>,
    pub capacity: Option<Capacity>,
    pub co2_kg_per_kwh: Option<f64>,
}

impl HasUsage for Line {
    fn usage(&self) -> &Usage {
        &self.sums.usage
    }
}

impl Line {
    fn key(&self, wanted: GroupingKey) -> Option<Cell> {
        match self.keys.iter().find(|(key, _)| *key == wanted) {
            Some((_, value)) => Cell::text(value),
            // A sum of groups has its name in the first key's column, and nothing in the others.
            None => Some(Cell::Text(String::new())),
        }
    }

    /// The values of all keys in one text. With a single key, that is its value.
    fn joined_keys(&self) -> Option<Cell> {
        if let [(_, value)] = &self.keys[..] {
            return Cell::text(value);
        }
        let values = self.keys.iter().map(|(_, value)| value.as_deref().unwrap_or_default());
        Some(Cell::Text(values.collect::<Vec<&str>>().join(",")))
    }

    fn kwh(&self) -> Option<f64> {
        self.usage().joules().map(|joules| joules / 3.6e6)
    }

    pub fn cost(&self) -> Option<Cell> {
        self.sums.cost?.0.to_f64().map(Cell::Money)
    }

    fn co2(&self) -> Option<Cell> {
        Some(Cell::Fraction(self.kwh()? * self.co2_kg_per_kwh?))
    }
}

fn key_column(key: GroupingKey) -> Column<Line> {
    use CalendarUnit::{Day, Month, Week};
    use Dimension::{Account, Cluster, Model, Node, Partition, Qos, Type, User};
    use GroupingKey::{Name, Time};
    let name = key.word();
    match key {
        Name(User) => column(name, "USER", |line| line.key(Name(User))),
        Name(Account) => column(name, "ACCOUNT", |line| line.key(Name(Account))),
        Name(Partition) => column(name, "PARTITION", |line| line.key(Name(Partition))),
        Name(Qos) => column(name, "QOS", |line| line.key(Name(Qos))),
        Name(Type) => column(name, "TYPE", |line| line.key(Name(Type))),
        Name(Model) => column(name, "MODEL", |line| line.key(Name(Model))),
        Name(Node) => column(name, "NODE", |line| line.key(Name(Node))),
        Name(Cluster) => column(name, "CLUSTER", |line| line.key(Name(Cluster))),
        Time(Day) => column(name, "DAY", |line| line.key(Time(Day))),
        Time(Week) => column(name, "WEEK", |line| line.key(Time(Week))),
        Time(Month) => column(name, "MONTH", |line| line.key(Time(Month))),
    }
}

const JOINED_KEYS: Column<Line> = column("key", "KEY", Line::joined_keys);

const COST: [Column<Line>; 3] = [
    column("energy_kwh", "KWH", |line| line.kwh().map(Cell::Fraction)),
    column("cost", "COST", Line::cost),
    column("co2_kg", "CO2-KG", Line::co2),
];

const BEFORE: [Column<Line>; 2] = [
    column("before_gpu_seconds", "PREVIOUS", |line| Some(Cell::GpuTime(line.before?.allocated))),
    column("before_utilization_percent", "PREV-UTIL", |line| {
        line.before?.percent(Metric::Utilization).map(Cell::Percent)
    }),
];

const UNPRICED: Column<Line> =
    column("unpriced_gpu_seconds", "UNPRICED", |line| Some(Cell::GpuTime(line.sums.unpriced)));

const PERIOD: [Column<Line>; 2] = [
    column("from", "FROM", |line| Some(Cell::Instant(line.period?.start))),
    column("to", "TO", |line| Some(Cell::Instant(line.period?.end))),
];

const CAPACITY: [Column<Line>; 4] = [
    column("capacity_gpu_seconds", "CAPACITY", |line| Some(Cell::GpuTime(line.capacity?.total))),
    column("unavailable_gpu_seconds", "UNAVAILABLE", |line| {
        Some(Cell::GpuTime(line.capacity?.unavailable))
    }),
    column("unallocated_gpu_seconds", "UNALLOCATED", |line| {
        Some(Cell::GpuTime(line.capacity?.unallocated(line.usage().allocated)))
    }),
    column("outside_slurm_gpu_seconds", "OUTSIDE", |line| {
        Some(Cell::GpuTime(line.capacity?.outside))
    }),
];

const COVERAGE: Column<Line> = column("coverage_percent", "COVERAGE", |line| {
    let usage = line.usage();
    let percent = 100.0 * usage.measured().as_seconds() / usage.allocated.as_seconds();
    (usage.allocated > Millis::ZERO).then_some(Cell::Percent(percent))
});

/// With one key, the columns begin as those of the first release. With several, the keys are first.
pub fn of_groups(grouping: &Grouping) -> Vec<Column<Line>> {
    let keys: Vec<Column<Line>> = grouping.keys().iter().copied().map(key_column).collect();
    let (first, last) =
        if keys.len() == 1 { (vec![JOINED_KEYS], keys) } else { (keys, vec![JOINED_KEYS]) };
    let mut columns =
        [&first[..], &usage::columns(), &COST, &BEFORE, &usage::later_columns(), &[UNPRICED]]
            .concat();
    columns.extend(last);
    if grouping.calendar_unit().is_some() {
        columns.extend(PERIOD);
    }
    if grouping.dimensions().is_empty() {
        columns.extend(CAPACITY);
    }
    columns
}

pub fn of_sum() -> Vec<Column<Line>> {
    [&usage::columns()[..], &COST, &[COVERAGE], &CAPACITY, &usage::later_columns(), &[UNPRICED]]
        .concat()
}

/// The columns of the table for people. Those with nothing to show are left out.
pub fn layout(grouping: &Grouping, total: &Line) -> String {
    let usage = total.usage();
    let is_by_time_alone = grouping.dimensions().is_empty();
    let figures = keys_where(&[
        ("capacity_gpu_seconds?3", is_by_time_alone && total.capacity.is_some()),
        ("gpu_seconds", true),
        ("before_gpu_seconds?2", total.before.is_some()),
        ("busy_gpu_seconds?3", true),
        ("stalled_gpu_seconds?2", usage.stalled > Millis::ZERO),
        ("idle_gpu_seconds", true),
        ("unmeasured_gpu_seconds?1", usage.unmeasured() >= Millis::SECOND),
        ("utilization_percent", true),
        ("before_utilization_percent?7", total.before.is_some()),
        ("sm_percent?5", usage.percent(Metric::Sm).is_some()),
        ("energy_joules?4", usage.joules().is_some()),
        ("cost", total.sums.cost.is_some()),
        ("unpriced_gpu_seconds?1", total.sums.unpriced > Millis::ZERO),
        ("co2_kg?6", total.co2().is_some()),
    ]);
    format!("{} {figures}", grouping.to_text(" "))
}
