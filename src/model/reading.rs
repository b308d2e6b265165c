//! What one poll of one card gives, in no vendor's terms.

use serde::{Deserialize, Serialize};

use super::{
    BootMs, EventKind, GpuIndex, GpuUuid, Instance, Metric, Mib, Minor, Peaks, Pid, Share,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardReading {
    /// When the card was read before, and now.
    pub since: BootMs,
    pub at: BootMs,
    pub index: GpuIndex,
    pub minor: Option<Minor>,
    pub card: DeviceReading,
    pub gauges: Gauges,
    /// Present in MIG mode, if the layout could be read.
    pub instances: Option<Vec<DeviceReading>>,
    /// What happened between `since` and `at`, with its XID code or count.
    pub events: Vec<(EventKind, i64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceReading {
    pub identity: Identity,
    pub levels: Vec<Level>,
    pub instant: Peaks,
    pub processes: Option<Vec<GpuProcess>>,
    /// Each active process's part of the device since the last poll, in thousandths.
    pub process_use: Option<Vec<(Pid, f64)>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub uuid: GpuUuid,
    pub model: Option<String>,
    pub memory: Option<Mib>,
    pub instance: Option<Instance>,
    pub share: Share,
}

/// A metric's mean between two moments, in the metric's unit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub metric: Metric,
    pub from: BootMs,
    pub to: BootMs,
    pub value: f64,
    /// An instant reading stands in for the mean.
    pub gauge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: Pid,
    pub memory: Option<Mib>,
    pub kind: ProcessKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessKind {
    Compute,
    Mps,
    Graphics,
    Both,
}

impl ProcessKind {
    pub fn letters(self) -> &'static str {
        match self {
            Self::Compute => "C",
            Self::Mps => "M+C",
            Self::Graphics => "G",
            Self::Both => "C+G",
        }
    }
}

/// A card's instant readings, which are shown and never booked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gauges {
    pub utilization_percent: Option<f64>,
    pub fan_percent: Option<f64>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
}
