use std::ops::{AddAssign, Neg};

use super::{Metric, MetricUnit, Millis, PerMetric};

/// A metric summed over the GPU time for which it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Integral {
    pub over: Millis,
    /// GPU-milliseconds of activity; for power, tenths of a joule.
    pub amount: i64,
}

/// Sums of GPU time, already weighted by share. They merge by addition, never by averaging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub allocated: Millis,
    /// The measured time at 0%.
    pub zero: Millis,
    /// The measured time for which the sample ring was missing or wrong.
    pub gauge: Millis,
    /// The time whose energy comes from power readings.
    pub energy_gauge: Millis,
    /// The time on part of a card, where figures are split among its holders.
    pub estimated: Millis,
    pub metrics: PerMetric<Integral>,
    /// The time that rests on sacct's word.
    pub imported: Millis,
}

impl Usage {
    pub const FIELDS: usize = 6 + 2 * Metric::ALL.len();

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

    fn known(&self, metric: Metric) -> Option<Integral> {
        Some(self.metrics[metric]).filter(|sum| sum.over > Millis::ZERO)
    }

    /// The mean of an activity over the time for which it is known.
    pub fn percent(&self, metric: Metric) -> Option<f64> {
        self.known(metric).map(|sum| 100.0 * sum.amount as f64 / sum.over.0 as f64)
    }

    /// The GPU time spent in an activity.
    pub fn time(&self, metric: Metric) -> Option<Millis> {
        self.known(metric).map(|sum| Millis(sum.amount))
    }

    pub fn joules(&self) -> Option<f64> {
        self.known(Metric::Power).map(|sum| sum.amount as f64 / 10.0)
    }

    /// The mean draw of a whole card.
    pub fn watts(&self) -> Option<f64> {
        self.mean(Metric::Power)
    }

    /// A metric's mean over the time for which it is known, in percent or in watts.
    pub fn mean(&self, metric: Metric) -> Option<f64> {
        match metric.spec().unit {
            MetricUnit::Activity => self.percent(metric),
            MetricUnit::Power => {
                self.known(metric).map(|sum| sum.amount as f64 / 10.0 / sum.over.as_seconds())
            }
        }
    }

    /// The stored name of every sum, in the order of [`Self::sums_mut`].
    pub fn sum_names() -> impl Iterator<Item = &'static str> {
        let names =
            |metrics: &'static [Metric]| metrics.iter().flat_map(|metric| metric.spec().columns);
        let (first_metrics, later_metrics) = Metric::ALL.split_at(Metric::FIRST_RELEASED);
        ["allocated_ms", "zero_ms", "gauge_ms", "estimated_ms", "imported_ms"]
            .into_iter()
            .chain(names(first_metrics))
            .chain(["energy_gauge_ms"])
            .chain(names(later_metrics))
    }

    /// Every sum, in the order that messages have them in. New ones go at the end.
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
        .chain([&mut self.energy_gauge.0])
        .chain(sums(later_metrics))
    }
}

/// In messages it is a list, which a later release may lengthen.
impl From<Vec<i64>> for Usage {
    fn from(sums: Vec<i64>) -> Self {
        let mut usage = Self::default();
        usage.sums_mut().zip(sums).for_each(|(field, sum)| *field = sum);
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
        // Unlike a zip, these unroll, and a year's report adds millions.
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

/// GPU time that existed, and the parts of it that no run held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total: Millis,
    pub unavailable: Millis,
    /// A part of unallocated.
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
        let usage = Usage::from((0..Usage::FIELDS as i64).collect::<Vec<i64>>());
        let names: Vec<&str> = Usage::sum_names().collect();
        assert_eq!(names.len(), Usage::FIELDS);
        for (sum, name) in [
            (usage.allocated, "allocated_ms"),
            (usage.zero, "zero_ms"),
            (usage.gauge, "gauge_ms"),
            (usage.estimated, "estimated_ms"),
            (usage.imported, "imported_ms"),
            (usage.energy_gauge, "energy_gauge_ms"),
        ] {
            assert_eq!(names[sum.0 as usize], name);
        }
        for metric in Metric::ALL {
            let Integral { over, amount } = usage.metrics[*metric];
            assert_eq!([names[over.0 as usize], names[amount as usize]], metric.spec().columns);
        }
    }
}
