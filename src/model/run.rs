//! A run as a query gives it back: joined over its nodes, with what was measured.

use std::collections::BTreeMap;

use super::{
    Boundary, ContainerName, Device, HardwareEvent, HardwareEventKind, Hold, Job, Mib, Millis,
    Peaks, RecordedProcess, RunId, Timeline, Usage,
};

/// One attempt of a job, over all the nodes that recorded it.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub id: RunId,
    pub cluster: String,
    pub job: Job,
    pub start: Boundary,
    pub end: Option<Boundary>,
    pub elapsed: Millis,
    /// Those whose records are here, and as new as the run.
    pub recorded_nodes: Vec<String>,
    pub usage: Usage,
    pub peaks: Peaks,
    pub cpu_time: Option<Millis>,
    /// On its fullest node.
    pub ram_peak: Option<Mib>,
    pub containers: Vec<ContainerName>,
}

/// A hold with what was booked to it, and what else happened on its device meanwhile.
#[derive(Clone, Debug, PartialEq)]
pub struct HoldDetail {
    pub node: String,
    pub hold: Hold,
    pub device: Option<Device>,
    pub usage: Usage,
    pub peaks: Peaks,
    pub events: Vec<HardwareEvent>,
    /// The events of the kind `GpuLost`. They are apart, since an older client cannot read that kind.
    pub losses: Vec<HardwareEvent>,
    pub processes: Vec<RecordedProcess>,
}

impl HoldDetail {
    pub fn all_events(&self) -> impl Iterator<Item = &HardwareEvent> {
        self.events.iter().chain(&self.losses)
    }

    /// Each XID's code, and how often it came.
    pub fn xids(&self) -> BTreeMap<i64, u64> {
        let mut counts = BTreeMap::new();
        for event in self.events.iter().filter(|event| event.kind == HardwareEventKind::Xid) {
            *counts.entry(event.value).or_default() += u64::from(event.count);
        }
        counts
    }

    pub fn errors(&self, kind: HardwareEventKind) -> i64 {
        self.events
            .iter()
            .filter(|event| event.kind == kind)
            .fold(0, |sum, event| sum.saturating_add(event.value))
    }
}

/// What a run's processes used on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct HostDetail {
    pub node: String,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

/// A process of the run on a device that the run does not hold.
#[derive(Clone, Debug, PartialEq)]
pub struct StrayProcess {
    pub node: String,
    pub device: Device,
    pub process: RecordedProcess,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunDetail {
    pub run: Run,
    pub holds: Vec<HoldDetail>,
    pub strays: Vec<StrayProcess>,
    pub hosts: Vec<HostDetail>,
    /// Of its identified devices. Empty where they were not asked for.
    pub timelines: Vec<Timeline>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub code: String,
    pub message: String,
    pub advice: String,
    /// The line to change, which also ends the advice.
    pub sbatch: Option<String>,
}

impl Finding {
    /// The message and the advice, without the line to change.
    pub fn prose(&self) -> String {
        format!(
            "{} {}",
            self.message,
            self.advice.trim_end_matches(self.sbatch.as_deref().unwrap_or_default()).trim_end()
        )
    }
}
