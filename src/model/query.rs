//! Questions to the store, and its answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Boundary, Capacity, ContainerName, Device, HardwareEvent, HardwareEventKind, Hold, Job, JobId,
    JobState, Mib, Millis, Peaks, RecordedProcess, RunId, Span, Timeline, Uid, UnixMs, Usage,
    words,
};

/// A mistake in what was typed, which shows only once it is looked into.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadArgument(pub String);

/// Each list that is not empty must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    /// Names or uids.
    pub users: Vec<String>,
    pub accounts: Vec<String>,
    pub partitions: Vec<String>,
    pub clusters: Vec<String>,
    pub nodes: Vec<String>,
}

impl Scope {
    /// By its user, account and partition. A waiting job may name several partitions.
    pub fn has_job(&self, job: &Job) -> bool {
        let among = |list: &[String], name: Option<&str>| {
            list.is_empty() || list.iter().any(|each| Some(each.as_str()) == name)
        };
        (among(&self.users, job.user.as_deref())
            || among(&self.users, job.uid.map(|uid| uid.to_string()).as_deref()))
            && among(&self.accounts, job.account.as_deref())
            && job
                .partition
                .as_deref()
                .unwrap_or_default()
                .split(',')
                .any(|name| among(&self.partitions, Some(name)))
    }

    pub fn has_node(&self, cluster: &String, node: &String) -> bool {
        (self.clusters.is_empty() || self.clusters.contains(cluster))
            && (self.nodes.is_empty() || self.nodes.contains(node))
    }

    /// True if it picks some of the runs on a node, so that capacity does not apply.
    pub fn picks_runs(&self) -> bool {
        !(self.users.is_empty() && self.accounts.is_empty() && self.partitions.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunFilter {
    pub scope: Scope,
    pub jobs: Vec<JobId>,
    pub names: Vec<String>,
    pub qos: Vec<String>,
    pub states: Vec<JobState>,
    /// Runs that overlap it.
    pub window: Option<Span>,
    pub open_only: bool,
    /// Only runs that were at 0% for some of the time.
    pub with_zero: bool,
    /// The newest so many.
    pub limit: Option<u32>,
}

/// Whose runs a caller may see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Visibility {
    All,
    /// Their own, and those of the accounts that they coordinate.
    Only(Uid, Vec<String>),
}

impl Visibility {
    pub fn shows(&self, owner: Option<Uid>, account: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::Only(uid, accounts) => {
                owner == Some(*uid) || accounts.iter().any(|own| Some(own.as_str()) == account)
            }
        }
    }
}

/// One attempt of a job, over all the nodes that recorded it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    #[serde(default)]
    pub containers: Vec<ContainerName>,
}

/// A hold with what was booked to it, and what else happened on its device meanwhile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldDetail {
    pub node: String,
    pub hold: Hold,
    pub device: Option<Device>,
    pub usage: Usage,
    pub peaks: Peaks,
    pub events: Vec<HardwareEvent>,
    /// The events of the kind `GpuLost`. They are apart, since an older client cannot read that kind.
    #[serde(default)]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostDetail {
    pub node: String,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

/// A process of the run on a device that the run does not hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StrayProcess {
    pub node: String,
    pub device: Device,
    pub process: RecordedProcess,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunDetail {
    pub run: Run,
    pub holds: Vec<HoldDetail>,
    pub strays: Vec<StrayProcess>,
    pub hosts: Vec<HostDetail>,
    /// Of its identified devices. Empty where they were not asked for.
    pub timelines: Vec<Timeline>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

words! {
    GroupBy {
        User = "user",
        Account = "account",
        Partition = "partition",
        Model = "model",
        Node = "node",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TotalsQuery {
    pub window: Span,
    pub by: GroupBy,
    #[serde(default)]
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GroupKey {
    Named(String),
    /// Slurm did not say.
    Unknown,
    /// Everyone whom the caller may not see.
    Others,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub key: GroupKey,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageTotals {
    /// What the figures cover: the window asked for, up to now, and wider where it was rounded.
    pub window: Span,
    pub rounded: bool,
    pub usage: Usage,
    /// Unknown when only some users' runs were asked for.
    pub capacity: Option<Capacity>,
    pub groups: Vec<Group>,
    /// Use outside Slurm, by user.
    pub outside: Vec<Group>,
    /// Those that have records here.
    pub nodes: Vec<String>,
    /// When the oldest record begins.
    pub first_record: Option<UnixMs>,
}
