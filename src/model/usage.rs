use std::ops::{AddAssign, Neg};

use serde::{Deserialize, Serialize};

use super::{Metric, Millis, PerMetric};

/// A metric summed over the GPU time for which it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Integral {
    pub over: Millis,
    /// GPU-milliseconds of activity; for power, tenths of a joule.
    pub amount: i64,
}

/// Sums of GPU time, already weighted by share. They merge by addition, never by averaging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<i64>", into = "Vec<i64>")]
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
        Some(self.joules()? / self.metrics[Metric::Power].over.as_seconds())
    }

    /// Every sum, in the order of the store's columns. New ones go at the end.
    pub fn fields_mut(&mut self) -> impl Iterator<Item = &mut i64> {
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
        usage.fields_mut().zip(sums).for_each(|(field, sum)| *field = sum);
        usage
    }
}

impl From<Usage> for Vec<i64> {
    fn from(mut usage: Usage) -> Self {
        usage.fields_mut().map(|sum| *sum).collect()
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, mut other: Self) {
        // Unlike a zip, these unroll, and a year's report adds millions.
        let mut more = [0; Self::FIELDS];
        other.fields_mut().enumerate().for_each(|(at, sum)| more[at] = *sum);
        self.fields_mut().enumerate().for_each(|(at, sum)| *sum = sum.saturating_add(more[at]));
    }
}

impl Neg for Usage {
    type Output = Self;

    fn neg(mut self) -> Self {
        self.fields_mut().for_each(|sum| *sum = sum.saturating_neg());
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
