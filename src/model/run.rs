//! A run as a query returns it: joined over its nodes, with what was measured.

use std::collections::BTreeMap;

use super::{
    Boundary, ContainerName, Device, HardwareEvent, HardwareEventKind, Hold, Job, Mib, Millis,
    Peaks, RecordedProcess, RunId, Stall, Timeline, Usage,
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
    /// The nodes whose records are in this store and are up to date for this run.
    pub recorded_nodes: Vec<String>,
    pub usage: Usage,
    pub peaks: Peaks,
    pub cpu_time: Option<Millis>,
    /// The peak RAM on the node where the run used the most.
    pub ram_peak: Option<Mib>,
    pub containers: Vec<ContainerName>,
    /// The times in which the run was stalled, oldest first.
    pub stalls: Vec<Stall>,
}

impl Run {
    /// Returns the stall that the run is in now.
    pub fn ongoing_stall(&self) -> Option<&Stall> {
        self.stalls.last().filter(|stall| stall.is_ongoing)
    }
}

/// A hold with its sums, and with what else happened on its device while it lasted.
#[derive(Clone, Debug, PartialEq)]
pub struct HoldDetail {
    pub node: String,
    pub hold: Hold,
    pub device: Option<Device>,
    pub usage: Usage,
    pub peaks: Peaks,
    pub events: Vec<HardwareEvent>,
    /// The events of the kind `GpuLost`. They are kept apart from `events`, because an older client
    /// cannot read that kind.
    pub losses: Vec<HardwareEvent>,
    pub processes: Vec<RecordedProcess>,
}

impl HoldDetail {
    pub fn all_events(&self) -> impl Iterator<Item = &HardwareEvent> {
        self.events.iter().chain(&self.losses)
    }

    /// Returns each XID code with the number of times that it occurred.
    pub fn xids(&self) -> BTreeMap<i64, u64> {
        let mut counts = BTreeMap::new();
        for event in self.events.iter().filter(|event| event.kind == HardwareEventKind::Xid) {
            *counts.entry(event.value).or_default() += u64::from(event.count);
        }
        counts
    }

    /// Returns the total number of errors of one kind.
    pub fn errors(&self, kind: HardwareEventKind) -> i64 {
        self.events
            .iter()
            .filter(|event| event.kind == kind)
            .fold(0, |sum, event| sum.saturating_add(event.value))
    }
}

/// The CPU time and RAM that a run's processes used on one node.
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

/// A run with everything that `sgpu job` shows about it.
#[derive(Clone, Debug, PartialEq)]
pub struct RunDetail {
    pub run: Run,
    pub holds: Vec<HoldDetail>,
    pub strays: Vec<StrayProcess>,
    pub hosts: Vec<HostDetail>,
    /// The timelines of the run's identified devices. The list is empty if the query did not ask
    /// for them.
    pub timelines: Vec<Timeline>,
}

/// A problem that sgpu found in a run, with advice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The stable name of the rule that produced the finding.
    pub code: String,
    pub message: String,
    pub advice: String,
    /// The line to change in the batch script. `advice` also ends with this line.
    pub sbatch: Option<String>,
}

impl Finding {
    /// Returns the message and the advice, without the `sbatch` line.
    pub fn prose(&self) -> String {
        format!(
            "{} {}",
            self.message,
            self.advice.trim_end_matches(self.sbatch.as_deref().unwrap_or_default()).trim_end()
        )
    }
}
