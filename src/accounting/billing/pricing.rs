//! The cost of the rows of a breakdown, as a report shows it. Costs are added up and never computed
//! from a sum, so the cost of a total is that of its groups.

use std::ops::AddAssign;

use rust_decimal::Decimal;

use super::{Purchase, Rates};
use crate::config::Config;
use crate::model::breakdown::{BreakdownQuery, BreakdownRow, Labels};
use crate::model::report::GroupKey;
use crate::model::{Metric, Millis, Money, Price, Usage};

/// The store sums energy in tenths of a joule.
const ENERGY_UNITS_PER_KWH: i64 = 36_000_000;

/// The prices of GPU time and of energy.
pub struct Pricing {
    rates: Rates,
    per_kwh: Option<Decimal>,
}

/// Some usage, with what it cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CostedUsage {
    pub usage: Usage,
    /// The cost of the GPU time that has a rate, and of the energy that was measured. It is None if
    /// there is neither.
    pub cost: Option<Money>,
    /// The GPU time that no rate covers. It is 0 if the settings have no rates.
    pub unpriced: Millis,
}

impl AddAssign for CostedUsage {
    fn add_assign(&mut self, other: Self) {
        self.usage += other.usage;
        self.cost = add(self.cost, other.cost);
        self.unpriced += other.unpriced;
    }
}

impl std::iter::Sum for CostedUsage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

fn add(a: Option<Money>, b: Option<Money>) -> Option<Money> {
    a.or(b).map(|_| a.into_iter().chain(b).sum())
}

impl<'a> From<&'a Labels> for Purchase<'a> {
    fn from(labels: &'a Labels) -> Self {
        Self {
            gpu_type: labels.gpu_type.name(),
            partition: labels.partition.name(),
            qos: labels.qos.name(),
            account: labels.account.name(),
        }
    }
}

impl Pricing {
    pub fn new(config: &Config) -> Self {
        let per_kwh = config.report.cost_per_kwh.and_then(|rate| Decimal::try_from(rate).ok());
        Self { rates: Rates::new(config), per_kwh }
    }

    /// Makes a query's rows so fine that each has one price.
    pub fn refine(&self, query: &mut BreakdownQuery) {
        for dimension in self.rates.dimensions() {
            if !query.by.contains(&dimension) {
                query.by.push(dimension);
            }
        }
        query.cuts.extend(self.rates.changes());
    }

    /// False if all GPU time has the same price, so that no query needs to be refined.
    pub fn varies(&self) -> bool {
        self.rates.dimensions().next().is_some() || self.rates.changes().next().is_some()
    }

    pub fn has_energy_price(&self) -> bool {
        self.per_kwh.is_some()
    }

    /// The row must come from a query that has been refined.
    pub fn price(&self, row: &BreakdownRow) -> Option<Price> {
        let BreakdownRow { period, labels, .. } = row;
        // The rate of a job whose account or QOS is hidden cannot be known, if it depends on those.
        let is_hidden = self.rates.dimensions().any(|by| *labels.get(by) == GroupKey::Others);
        self.rates.price(labels.into(), period.start).filter(|_| !is_hidden)
    }

    /// The row must come from a query that has been refined.
    pub fn cost(&self, row: &BreakdownRow) -> CostedUsage {
        let usage = &row.usage;
        let price = self.price(row);
        let energy = usage.metrics[Metric::Power];
        let energy_cost = self.per_kwh.filter(|_| energy.over > Millis::ZERO).map(|rate| {
            Money(rate.saturating_mul(energy.amount.into()) / Decimal::from(ENERGY_UNITS_PER_KWH))
        });
        let is_unpriced = price.is_none() && !self.rates.is_empty();
        CostedUsage {
            usage: *usage,
            cost: add(price.map(|price| price.cost(usage.allocated)), energy_cost),
            unpriced: if is_unpriced { usage.allocated } else { Millis::ZERO },
        }
    }
}
