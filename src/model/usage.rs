//! Sums of GPU time: what runs used, and what the nodes had to offer.

use std::ops::{AddAssign, Neg};

use super::{Metric, MetricUnit, Mib, Millis, PerMetric};

/// A metric that is summed over the GPU time for which it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Integral {
    /// The GPU time for which the metric is known.
    pub over: Millis,
    /// The sum, in GPU-milliseconds of activity. [`MetricUnit`] gives the other units.
    pub amount: i64,
}

/// Sums of GPU time, already weighted by share. They are merged by adding, never by averaging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The time for which GPUs were held, whether or not it was measured.
    pub allocated: Millis,
    /// The part of the measured time in which utilization was 0%.
    pub zero: Millis,
    /// The part of the measured time that comes from instant readings, because the driver's sample
    /// ring was missing or wrong.
    pub gauge: Millis,
    /// The time whose energy comes from power readings, not from the energy counter.
    pub energy_gauge: Millis,
    /// The time on a part of a card, where the card's figures are split among its holders, or on a
    /// card whose power sensor covers more than that card.
    pub estimated: Millis,
    pub metrics: PerMetric<Integral>,
    /// The time that was imported from sacct, not recorded by a daemon.
    pub imported: Millis,
    /// The time that has the readings which the rule for stalls needs, and the part of it in which
    /// a GPU was at full utilization with almost no memory activity.
    pub spin: Integral,
    /// The busy time in which the whole run was stalled. No single node can tell that, so it is not
    /// stored with the other sums, and a query adds it from the table of stalls.
    pub stalled: Millis,
}

impl Usage {
    /// The number of sums in a `Usage`.
    pub const FIELDS: usize = 9 + 2 * Metric::ALL.len();
    /// The number of sums that have a column in the store, which are all but `stalled`.
    pub const STORED_FIELDS: usize = Self::FIELDS - 1;
    /// The position of `stalled` in [`Self::sums_mut`].
    const STALLED_POSITION: usize = 8 + 2 * Metric::FIRST_RELEASED;

    pub fn measured(&self) -> Millis {
        self.metrics[Metric::Utilization].over
    }

    pub fn busy(&self) -> Millis {
        Millis(self.metrics[Metric::Utilization].amount)
    }

    pub fn idle(&self) -> Millis {
        self.measured() - self.busy()
    }

    pub fn unmeasured(&self) -> Millis {
        self.allocated - self.measured()
    }

    pub fn has_spun(&self) -> bool {
        self.spin.amount > 0
    }

    /// Returns the part of busy that was stalled, or None if none of the time could be judged.
    pub fn stalled_time(&self) -> Option<Millis> {
        let is_judged = self.spin.over > Millis::ZERO || self.stalled > Millis::ZERO;
        is_judged.then(|| self.stalled.min(self.busy()))
    }

    fn known(&self, metric: Metric) -> Option<Integral> {
        Some(self.metrics[metric]).filter(|sum| sum.over > Millis::ZERO)
    }

    /// Returns the mean of an activity over the time for which it is known.
    pub fn percent(&self, metric: Metric) -> Option<f64> {
        self.known(metric).map(|sum| 100.0 * sum.amount as f64 / sum.over.0 as f64)
    }

    /// Returns the GPU time that was spent in an activity.
    pub fn time(&self, metric: Metric) -> Option<Millis> {
        self.known(metric).map(|sum| Millis(sum.amount))
    }

    /// Returns the data that was sent and received over some links.
    pub fn data(&self, metric: Metric) -> Option<Mib> {
        self.known(metric).map(|sum| Mib(sum.amount))
    }

    pub fn infiniband_errors(&self) -> Option<i64> {
        let sum = self.known(Metric::InfinibandErrors)?;
        Some((sum.amount as f64 / MetricUnit::ONE_EVENT).round() as i64)
    }

    pub fn joules(&self) -> Option<f64> {
        self.known(Metric::Power).map(|sum| sum.amount as f64 / 10.0)
    }

    /// Returns the mean power draw of a whole card.
    pub fn watts(&self) -> Option<f64> {
        self.mean(Metric::Power)
    }

    /// Returns a metric's mean over the time for which it is known, in the unit of
    /// [`MetricUnit::to_shown`].
    pub fn mean(&self, metric: Metric) -> Option<f64> {
        match metric.spec().unit {
            MetricUnit::Activity => self.percent(metric),
            unit => self
                .known(metric)
                .map(|sum| unit.to_shown(sum.amount as f64) / sum.over.as_seconds()),
        }
    }

    /// Returns the column name of every stored sum, in the order of [`Self::stored_sums_mut`].
    pub fn sum_names() -> impl Iterator<Item = &'static str> {
        let names =
            |metrics: &'static [Metric]| metrics.iter().flat_map(|metric| metric.spec().columns);
        let (first_metrics, later_metrics) = Metric::ALL.split_at(Metric::FIRST_RELEASED);
        ["allocated_ms", "zero_ms", "gauge_ms", "estimated_ms", "imported_ms"]
            .into_iter()
            .chain(names(first_metrics))
            .chain(["energy_gauge_ms", "spin_known_ms", "spin_ms"])
            .chain(names(later_metrics))
    }

    pub fn stored_sums_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        let sums = self.sums_mut().enumerate();
        sums.filter(|(position, _)| *position != Self::STALLED_POSITION).map(|(_, sum)| sum)
    }

    /// Returns every sum, in the order in which messages carry them. New sums go at the end.
    pub fn sums_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        fn sums(metrics: &mut [Integral]) -> impl Iterator<Item = &mut i64> {
            metrics.iter_mut().flat_map(|sum| [&mut sum.over.0, &mut sum.amount])
        }
        let (first_metrics, later_metrics) = self.metrics.0.split_at_mut(Metric::FIRST_RELEASED);
        [
            &mut self.allocated,
            &mut self.zero,
            &mut self.gauge,
            &mut self.estimated,
            &mut self.imported,
        ]
        .into_iter()
        .map(|time| &mut time.0)
        .chain(sums(first_metrics))
        .chain([
            &mut self.energy_gauge.0,
            &mut self.spin.over.0,
            &mut self.spin.amount,
            &mut self.stalled.0,
        ])
        .chain(sums(later_metrics))
    }
}

/// Messages carry a `Usage` as a list of numbers, which a later release may make longer.
impl From<Vec<i64>> for Usage {
    fn from(sums: Vec<i64>) -> Self {
        let mut usage = Self::default();
        for (field, sum) in usage.sums_mut().zip(sums) {
            *field = sum;
        }
        usage
    }
}

impl From<Usage> for Vec<i64> {
    fn from(mut usage: Usage) -> Self {
        usage.sums_mut().map(|sum| *sum).collect()
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, mut other: Self) {
        // A year's report makes millions of these additions. The compiler unrolls these two
        // `for_each` calls, which it does not do for a `zip`.
        let mut more = [0; Self::FIELDS];
        other.sums_mut().enumerate().for_each(|(at, sum)| more[at] = *sum);
        self.sums_mut().enumerate().for_each(|(at, sum)| *sum = sum.saturating_add(more[at]));
    }
}

impl Neg for Usage {
    type Output = Self;

    fn neg(mut self) -> Self {
        self.sums_mut().for_each(|sum| *sum = sum.saturating_neg());
        self
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

/// The GPU time that existed, and the parts of it that no run held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total: Millis,
    /// The time in which Slurm could not give the GPUs to jobs.
    pub unavailable: Millis,
    /// The time in which the GPUs were used outside Slurm. It is a part of the unallocated time.
    pub outside: Millis,
}

impl Capacity {
    pub fn unallocated(&self, allocated: Millis) -> Millis {
        self.total - self.unavailable - allocated
    }
}

impl AddAssign for Capacity {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.unavailable += other.unavailable;
        self.outside += other.outside;
    }
}

impl Neg for Capacity {
    type Output = Self;

    fn neg(self) -> Self {
        Self {
            total: Millis::ZERO - self.total,
            unavailable: Millis::ZERO - self.unavailable,
            outside: Millis::ZERO - self.outside,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sum_has_its_own_name() {
        let mut usage = Usage::default();
        usage.stored_sums_mut().zip(0..).for_each(|(sum, position)| *sum = position);
        assert_eq!(usage.stalled, Millis::ZERO);
        let names: Vec<&str> = Usage::sum_names().collect();
        assert_eq!(names.len(), Usage::STORED_FIELDS);
        for (sum, name) in [
            (usage.allocated, "allocated_ms"),
            (usage.zero, "zero_ms"),
            (usage.gauge, "gauge_ms"),
            (usage.estimated, "estimated_ms"),
            (usage.imported, "imported_ms"),
            (usage.energy_gauge, "energy_gauge_ms"),
            (usage.spin.over, "spin_known_ms"),
            (Millis(usage.spin.amount), "spin_ms"),
        ] {
            assert_eq!(names[sum.0 as usize], name);
        }
        for metric in Metric::ALL {
            let Integral { over, amount } = usage.metrics[*metric];
            assert_eq!([names[over.0 as usize], names[amount as usize]], metric.spec().columns);
        }
    }
}
