//! Imported runs, what a report adds to the books, and the record of the idle policy.

use super::query::GroupBy;
use super::{Capacity, Device, JobId, Mib, Millis, Run, Span, UnixMs, Usage};

/// The sums by quarter-hour have expired for part of a window.
#[derive(Debug, thiserror::Error)]
#[error("that far back, nodes and users are no longer recorded together: ask for one or the other")]
pub struct DetailExpired;

#[derive(Clone, Debug, PartialEq)]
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
#[derive(Clone, Debug, PartialEq)]
pub struct Waits {
    pub partition: Option<String>,
    pub runs: u32,
    pub median: Millis,
    pub ninth_decile: Millis,
    pub longest: Millis,
}

/// The runs whose fullest GPU peaked above the band before, and at most here.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryBand {
    pub up_to: Option<Mib>,
    pub runs: u32,
    pub of: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FaultyGpu {
    pub node: String,
    pub device: Device,
    pub xids: Vec<u32>,
    pub ecc_corrected: i64,
    pub ecc_uncorrected: i64,
    pub was_lost: bool,
    /// Some of the jobs that held it then.
    pub jobs: Vec<JobId>,
}

/// A window in steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chart {
    pub steps: Vec<(Span, Load)>,
    /// A row for each GPU or, on a large cluster, each node. Empty for a long window.
    pub map: Vec<(String, Vec<Load>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKey {
    Named(String),
    /// Slurm did not say.
    Unknown,
    /// Everyone whom the caller may not see.
    Others,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub key: GroupKey,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq)]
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
