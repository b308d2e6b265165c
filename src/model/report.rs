//! Imported runs, what a report adds to the books, and the record of the idle policy.

use serde::{Deserialize, Serialize};

use super::{
    Device, Group, GroupBy, Job, JobId, Mib, Millis, Minor, Run, Share, Span, UnixMs, Usage,
    UsageTotals, words,
};

/// A run as `sacct` told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Import {
    /// None for the one that the store already has.
    pub cluster: Option<String>,
    /// Its raw id is 0 where only an array task's own is known.
    pub job: Job,
    pub span: Span,
    pub gpus: Vec<ImportedGpus>,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

/// Some GPUs of an imported run that are alike in all that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImportedGpus {
    pub node: String,
    pub model: String,
    pub count: u32,
    /// Of each.
    pub share: Share,
    pub held: Millis,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minor: Option<Minor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_peak: Option<Mib>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_total: Option<Mib>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Imported {
    pub new: u64,
    /// They had been imported before, and have taken what this import adds.
    pub again: u64,
    /// A daemon has recorded them, and its figures stand.
    pub recorded: u64,
    /// Of those imported again, the ones that had been read in another time zone.
    #[serde(default)]
    pub retimed: u64,
}

/// The sums by quarter-hour have expired for part of a window.
#[derive(Debug, thiserror::Error)]
#[error("that far back, nodes and users are no longer recorded together: ask for one or the other")]
pub struct DetailExpired;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReportData {
    pub books: UsageTotals,
    /// None if the records do not reach that far back.
    pub before: Option<UsageTotals>,
    /// The other ways to group the same time.
    pub splits: Vec<(GroupBy, Vec<Group>)>,
    /// The runs with most idle time, with their usage clipped to the window.
    pub waste: Vec<Run>,
    pub waits: Vec<Waits>,
    pub memory: Vec<MemoryBand>,
    pub sick: Vec<FaultyGpu>,
    pub chart: Option<Chart>,
}

/// Of the runs that started in a window, in one partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waits {
    pub partition: Option<String>,
    pub runs: u32,
    pub median: Millis,
    pub ninth_decile: Millis,
    pub longest: Millis,
}

/// The runs whose fullest GPU peaked above the band before, and at most here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryBand {
    pub up_to: Option<Mib>,
    pub runs: u32,
    pub of: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultyGpu {
    pub node: String,
    pub device: Device,
    pub xids: Vec<u32>,
    pub ecc_corrected: i64,
    pub ecc_uncorrected: i64,
    #[serde(default)]
    pub was_lost: bool,
    /// Some of the jobs that held it then.
    pub jobs: Vec<JobId>,
}

/// A window in steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chart {
    pub steps: Vec<(Span, Load)>,
    /// A row for each GPU or, on a large cluster, each node. Empty for a long window.
    pub map: Vec<(String, Vec<Load>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub allocated: Millis,
    pub measured: Millis,
    pub busy: Millis,
}

impl From<Usage> for Load {
    fn from(usage: Usage) -> Self {
        Self { allocated: usage.allocated, measured: usage.measured(), busy: usage.busy() }
    }
}

impl std::ops::AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.allocated += other.allocated;
        self.measured += other.measured;
        self.busy += other.busy;
    }
}

/// A whole mail, to one address.
#[derive(Clone, Debug, PartialEq)]
pub struct Email {
    pub to: String,
    pub content: Vec<u8>,
}

impl Email {
    /// No mail begins like this, since a header's name has no spaces.
    const QUEUED_ON: &str = "queued on ";

    /// What the outbox keeps in place of a mail that a host's sendmail has accepted.
    pub fn receipt(host: &str) -> Vec<u8> {
        format!("{}{host}", Self::QUEUED_ON).into_bytes()
    }

    /// The host, if the content is such a receipt.
    pub fn queued_on(&self) -> Option<String> {
        let host = self.content.strip_prefix(Self::QUEUED_ON.as_bytes())?;
        Some(String::from_utf8_lossy(host).into_owned())
    }
}

words! {
    ActionKind {
        Warning = "warning",
        Cancellation = "cancellation",
        /// A warning or a cancellation was due, but there was doubt.
        Spared = "spared",
    }
}

/// A stored [`PolicyAction`].
#[derive(Clone, Copy, Debug)]
pub struct ActionId(pub i64);

/// What the idle policy did, or in a replay would have done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyAction {
    pub at: UnixMs,
    pub kind: ActionKind,
    pub cluster: String,
    pub job: Job,
    /// All its GPUs had been at 0% since then.
    pub since: UnixMs,
    /// The readings and the rule that it rested on.
    pub evidence: String,
    /// The time that the rule leaves between a warning and the cancellation.
    #[serde(default)]
    pub grace: Option<Millis>,
    /// The code of the doubt for which the job was spared. The outcome has it in words.
    #[serde(default)]
    pub reason: Option<String>,
    pub outcome: Option<String>,
}
