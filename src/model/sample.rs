//! Samples, which are the stored measurements from which all sums are computed.

use serde::{Deserialize, Serialize};

use super::{Celsius, DeviceId, Mib, Millis, PerMetric, RawJobId, Span};

/// A metric's mean over the part of a sample for which it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mean {
    pub over: Millis,
    pub value: i64,
}

/// The highest values among some instant readings.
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

/// What was measured over one sampling interval. If a hold starts or ends within the interval, each
/// side of that boundary has its own sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub span: Span,
    pub means: PerMetric<Option<Mean>>,
    /// The part of the measured time in which utilization was 0%.
    pub zero: Millis,
    /// The part of the measured time that comes from instant readings, because the driver's sample
    /// ring was missing or wrong.
    pub gauge: Millis,
    /// The time whose energy comes from power readings, because the counter was missing or wrong.
    pub energy_gauge: Millis,
    pub peaks: Peaks,
    /// True if the node also ran a job that has no GPU. It is set only beside the node's metrics.
    pub has_job_without_gpus: bool,
}

/// The subject of a series of samples: a whole device, or one job's processes on a shared device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesKey {
    pub device: DeviceId,
    pub job: Option<RawJobId>,
}

impl From<DeviceId> for SeriesKey {
    fn from(device: DeviceId) -> Self {
        Self { device, job: None }
    }
}

/// The samples of each series, in time order.
pub type Series = std::collections::BTreeMap<SeriesKey, Vec<Sample>>;
