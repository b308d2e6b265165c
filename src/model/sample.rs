use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use super::{Celsius, DeviceId, Mib, Millis, RawJobId, Span};

/// What is integrated over time. Power is in tenths of a watt, and the rest in thousandths
/// of the time. The order is part of the chunk format: only append.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Utilization,
    Power,
    MemoryActivity,
    Graphics,
    Sm,
    Tensor,
    PowerThrottle,
    ThermalThrottle,
    /// By the hardware's own protection against heat, or by a power brake.
    HardwareSlowdown,
}

impl Metric {
    pub const ALL: &[Self] = &[
        Self::Utilization,
        Self::Power,
        Self::MemoryActivity,
        Self::Graphics,
        Self::Sm,
        Self::Tensor,
        Self::PowerThrottle,
        Self::ThermalThrottle,
        Self::HardwareSlowdown,
    ];
    /// So many were in the first release, whose messages have lists of that length.
    pub const FIRST_RELEASED: usize = 8;

    /// True of what exists only for a whole card, however it is divided.
    pub fn is_of_card(self) -> bool {
        matches!(
            self,
            Self::Power | Self::PowerThrottle | Self::ThermalThrottle | Self::HardwareSlowdown
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerMetric<T>(pub [T; Metric::ALL.len()]);

impl<T> Index<Metric> for PerMetric<T> {
    type Output = T;

    fn index(&self, metric: Metric) -> &T {
        &self.0[metric as usize]
    }
}

impl<T> IndexMut<Metric> for PerMetric<T> {
    fn index_mut(&mut self, metric: Metric) -> &mut T {
        &mut self.0[metric as usize]
    }
}

/// A metric's mean over the part of a sample for which it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mean {
    pub over: Millis,
    pub value: i64,
}

/// The highest of some instant readings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peaks {
    pub memory: Option<Mib>,
    pub temperature: Option<Celsius>,
}

impl Peaks {
    pub fn max(self, other: Self) -> Self {
        Self {
            memory: self.memory.max(other.memory),
            temperature: self.temperature.max(other.temperature),
        }
    }
}

/// What was measured over one interval, or over the part of it on one side of a hold's edge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub span: Span,
    pub means: PerMetric<Option<Mean>>,
    /// The measured time at 0%.
    pub zero: Millis,
    /// The measured time for which the sample ring was missing or wrong.
    pub gauge: Millis,
    /// The time whose energy comes from power readings, because the counter was missing or wrong.
    pub energy_gauge: Millis,
    pub peaks: Peaks,
}

/// Whose samples these are: a device's, or one job's processes' on a shared device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeriesKey {
    pub device: DeviceId,
    pub job: Option<RawJobId>,
}

impl From<DeviceId> for SeriesKey {
    fn from(device: DeviceId) -> Self {
        Self { device, job: None }
    }
}

/// Samples in time order, by series.
pub type Series = std::collections::BTreeMap<SeriesKey, Vec<Sample>>;
