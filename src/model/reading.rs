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
    /// False for a process that only draws.
    pub computes: bool,
}
