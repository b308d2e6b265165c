//! What a report's periods, groups and waste cost.

use std::collections::BTreeMap;

use rust_decimal::Decimal;

use crate::accounting::billing::{CostedUsage, Pricing};
use crate::config::Config;
use crate::model::breakdown::{BreakdownRow, Labels};
use crate::model::query::GroupBy;
use crate::model::report::{BillableTime, Group, GroupKey, UsageTotals};
use crate::model::{Metric, Millis, Money, Usage};
use crate::policy::report::{Concern, covers_all, owner};

pub struct Costs {
    pricing: Pricing,
    /// This is needed only if the price of GPU time varies. An older service does not give it.
    billable: Option<BillableTime>,
    co2_kg_per_kwh: Option<f64>,
}

pub fn kwh(usage: &Usage) -> Option<f64> {
    usage.joules().map(|joules| joules / 3.6e6)
}

/// A row for usage of any owner and time, which is enough if there is only one price.
fn unlabelled(usage: Usage) -> BreakdownRow {
    BreakdownRow {
        period: Default::default(),
        labels: Labels::default(),
        rolled_up_account: None,
        usage,
    }
}

impl Costs {
    pub fn new(config: &Config, billable: Option<BillableTime>) -> Self {
        Self {
            pricing: Pricing::new(config),
            billable,
            co2_kg_per_kwh: config.report.co2_kg_per_kwh,
        }
    }

    pub fn has_energy_price(&self) -> bool {
        self.pricing.has_energy_price()
    }

    pub fn lacks_data(&self) -> bool {
        self.pricing.varies() && self.billable.is_none()
    }

    pub fn co2_kg(&self, usage: &Usage) -> Option<f64> {
        self.co2_kg_per_kwh.zip(kwh(usage)).map(|(rate, kwh)| rate * kwh)
    }

    /// False if the cost leaves out GPU time or energy.
    pub fn is_whole(&self, costed: &CostedUsage) -> bool {
        let CostedUsage { usage, unpriced, .. } = costed;
        let has_energy = covers_all(usage.metrics[Metric::Power].over, usage);
        *unpriced == Millis::ZERO && (has_energy || !self.has_energy_price())
    }

    /// The report's own period has the age 0, and the one before it 1.
    fn rows_of_period(&self, age: usize) -> Option<&Vec<BreakdownRow>> {
        self.billable.as_ref()?.periods.get(age)
    }

    /// The cost of some usage. If the price varies, `of_rows` has the cost of its rows.
    fn of(&self, usage: Usage, of_rows: Option<CostedUsage>) -> CostedUsage {
        if !self.pricing.varies() {
            return self.pricing.cost(&unlabelled(usage));
        }
        CostedUsage {
            usage,
            ..of_rows.unwrap_or(CostedUsage { unpriced: usage.allocated, ..CostedUsage::default() })
        }
    }

    pub fn total(&self, age: usize, totals: &UsageTotals) -> CostedUsage {
        let of_rows = self
            .rows_of_period(age)
            .map(|rows| rows.iter().map(|row| self.pricing.cost(row)).sum());
        self.of(totals.usage, of_rows)
    }

    /// The cost of each group of the report's own period, in the order of the groups. `by` is None
    /// for the use outside Slurm, which has no rows.
    pub fn of_groups(&self, by: Option<GroupBy>, groups: &[Group]) -> Vec<CostedUsage> {
        let mut of_rows: BTreeMap<&GroupKey, CostedUsage> = BTreeMap::new();
        if let Some((billable, by)) = self.billable.as_ref().zip(by) {
            let rows = if by == GroupBy::Node {
                billable.by_node.as_ref()
            } else {
                billable.periods.first()
            };
            for row in rows.into_iter().flatten() {
                *of_rows.entry(row.labels.get(by.into())).or_default() += self.pricing.cost(row);
            }
        }
        groups.iter().map(|group| self.of(group.usage, of_rows.get(&group.key).copied())).collect()
    }

    /// What some wasted GPU time is worth, without its energy. Time that no job held has the mean
    /// price of the time that jobs held.
    pub fn at_stake(&self, concern: &Concern, time: Millis) -> Option<Money> {
        match concern {
            Concern::IdleUser { user, .. } => {
                self.at_mean_price(time, Usage::idle, |labels| labels.user.name() == Some(user))
            }
            Concern::StalledJobs { user } => self.at_mean_price(
                time,
                |usage| usage.stalled,
                |labels| labels.user.name() == Some(user),
            ),
            Concern::IdleJob(run) => {
                let user = owner(run);
                self.at_mean_price(time, Usage::idle, |labels| {
                    labels.user.name() == user.as_deref()
                        && labels.account.name() == run.job.account.as_deref()
                        && labels.partition.name() == run.job.partition.as_deref()
                })
            }
            Concern::Unmeasured { .. } => self.at_mean_price(time, Usage::unmeasured, |_| true),
            Concern::Unavailable { .. } | Concern::OutsideSlurm { .. } => {
                self.at_mean_price(time, |usage| usage.allocated, |_| true)
            }
            Concern::Hardware(_) => None,
        }
    }

    /// Prices `time` at the mean price of one part of the usage in some rows. Gives None if any of
    /// that has no price.
    fn at_mean_price(
        &self,
        time: Millis,
        part: fn(&Usage) -> Millis,
        picks: impl Fn(&Labels) -> bool,
    ) -> Option<Money> {
        if !self.pricing.varies() {
            return Some(self.pricing.price(&unlabelled(Usage::default()))?.cost(time));
        }
        let mut cost = Decimal::ZERO;
        let mut priced_time = Millis::ZERO;
        for row in self.rows_of_period(0)? {
            let time = part(&row.usage);
            if time > Millis::ZERO && picks(&row.labels) {
                cost = cost.checked_add(self.pricing.price(row)?.cost(time).0)?;
                priced_time += time;
            }
        }
        cost.checked_mul(time.0.into())?.checked_div(priced_time.0.into()).map(Money)
    }
}
