//! How things stand now, as against what is booked.

use serde::{Deserialize, Serialize};

use super::{Celsius, Device, GpuIndex, Mib, Millis, Peaks, Process, RawJobId, UnixMs, Usage};

/// The settings of the running controller and slurmdbd that bear on sgpu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// Whether users may not see each other's jobs. Unknown while slurmdbd does not answer.
    pub private: Option<bool>,
    pub has_archive: bool,
    /// The Prolog runs on every node as a job starts.
    pub prolog_at_start: bool,
}

/// What a node's daemon saw last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub gpus: Vec<GpuStatus>,
    pub runs: Vec<Recent>,
    /// Why something is not being recorded.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuStatus {
    pub device: Device,
    pub utilization_percent: Option<f64>,
    pub power_watts: Option<f64>,
    pub memory_used: Option<Mib>,
    pub temperature: Option<Celsius>,
    pub processes: Option<Vec<Process>>,
}

/// How a run did on one node in the last few seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recent {
    pub raw_id: RawJobId,
    pub gpus: Vec<GpuIndex>,
    pub usage: Usage,
    pub peaks: Peaks,
}

/// A node's last word.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub cluster: String,
    pub node: String,
    pub age: Millis,
    /// None if the node is silent.
    pub status: Option<NodeStatus>,
}

/// How fresh and how whole an answer is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// Of the oldest readings, among the nodes that are in contact.
    pub age: Option<Millis>,
    /// The nodes whose records are missing or still on their way.
    pub lacking: Vec<Lack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lack {
    pub cluster: String,
    pub node: String,
    pub since: UnixMs,
}
