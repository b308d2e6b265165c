//! The data of a report: the totals of a window, and the figures for each section.

use super::breakdown::BreakdownRow;
use super::health::Problem;
use super::query::GroupBy;
use super::{Capacity, Device, JobId, Mib, Millis, Run, Span, UnixMs, Usage};

/// The error for a query that needs quarter-hour sums which have expired for part of its window.
#[derive(Debug, thiserror::Error)]
#[error(
    "part of this period is older than `quarter_hours` under [retention], and for such days sgpu \
     has sums by node and sums by user, account and partition, but not by both. Give a later \
     --since, or leave out --nodelist and --by node"
)]
pub struct DetailExpired;

/// All the data from which a report is written.
#[derive(Clone, Debug, PartialEq)]
pub struct ReportData {
    /// The totals of the report's window.
    pub totals: UsageTotals,
    /// The totals of the period before. They are None if the records do not reach that far back.
    pub before: Option<UsageTotals>,
    /// The same GPU time, grouped in the other ways.
    pub other_groupings: Vec<(GroupBy, Vec<Group>)>,
    /// The runs with the most idle time, with their usage clipped to the window.
    pub most_idle_runs: Vec<Run>,
    pub waits: Vec<Waits>,
    pub memory: Vec<MemoryBand>,
    pub faulty_gpus: Vec<FaultyGpu>,
    pub chart: Option<Chart>,
    /// This is None if only the totals were asked for, or if an older release answered.
    pub overview: Option<Overview>,
    /// This is None unless the query asked for it, and a release that has rates answered.
    pub billable: Option<BillableTime>,
}

impl ReportData {
    /// The report's own period, and then those before it, the newest first.
    pub fn periods(&self) -> impl Iterator<Item = &UsageTotals> {
        let earlier = self.overview.iter().flat_map(|overview| &overview.earlier);
        [&self.totals].into_iter().chain(&self.before).chain(earlier)
    }

    /// `main` is the grouping of the query. Gives None if the grouping `by` was not computed.
    pub fn grouped_by(&self, main: GroupBy, by: GroupBy) -> Option<&[Group]> {
        if by == main {
            return Some(&self.totals.groups);
        }
        let (_, groups) = self.other_groupings.iter().find(|(grouping, _)| *grouping == by)?;
        Some(groups)
    }

    /// The same for the period before.
    pub fn grouped_before_by(&self, main: GroupBy, by: GroupBy) -> Option<&[Group]> {
        match by {
            _ if by == main => Some(&self.before.as_ref()?.groups),
            GroupBy::Account => self.overview.as_ref()?.accounts_before.as_deref(),
            _ => None,
        }
    }
}

/// What the first screen of a report needs beside the totals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overview {
    /// The periods that precede the period before, the newest first, without their groups.
    pub earlier: Vec<UsageTotals>,
    /// The accounts of the period before.
    pub accounts_before: Option<Vec<Group>>,
    /// The hardware problems that were open at the end of the window, the worst first.
    pub problems: Vec<Problem>,
    pub unavailable_by_node: Vec<(String, Millis)>,
    /// In a report on some jobs, the periods that have no records of any job or node.
    pub unrecorded: Vec<Span>,
}

/// A report's GPU time, split by all that a rate can depend on. The client applies its own rates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BillableTime {
    /// The rows of each of [`ReportData::periods`]. Only the first's have the groups' names too.
    pub periods: Vec<Vec<BreakdownRow>>,
    /// The first period's rows with their nodes, if the report is grouped by node.
    pub by_node: Option<Vec<BreakdownRow>>,
}

/// The totals of a window, and the same GPU time grouped in other ways.
pub struct GroupedTotals {
    pub totals: UsageTotals,
    pub other_groupings: Vec<(GroupBy, Vec<Group>)>,
}

/// The figures of a report that come from single runs, and not from sums by day.
#[derive(Default)]
pub struct RunStatistics {
    /// The runs with the most idle time, with their usage clipped to the window.
    pub most_idle_runs: Vec<Run>,
    pub waits: Vec<Waits>,
    pub memory: Vec<MemoryBand>,
}

/// The queue times of the runs that started in a window, in one partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Waits {
    pub partition: Option<String>,
    pub runs: u32,
    pub median: Millis,
    /// The 90th percentile of the queue times.
    pub p90: Millis,
    pub longest: Millis,
}

/// One bar of the histogram of peak GPU memory. A run is counted by its fullest GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryBand {
    /// The band's upper limit, inclusive. It is None for the last band. The lower limit is
    /// that of the band before, exclusive.
    pub up_to: Option<Mib>,
    pub runs: u32,
    /// The number of runs in all the bands together.
    pub total_runs: u32,
}

/// A GPU that had hardware errors in a window.
#[derive(Clone, Debug, PartialEq)]
pub struct FaultyGpu {
    pub node: String,
    pub device: Device,
    pub xids: Vec<u32>,
    pub ecc_corrected: i64,
    pub ecc_uncorrected: i64,
    pub was_lost: bool,
    /// Some of the jobs that held the GPU when the errors occurred.
    pub jobs: Vec<JobId>,
}

/// The data for the charts of a window, which is divided into steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chart {
    pub steps: Vec<(Span, ChartUsage)>,
    /// The rows of the heat map. There is one for each GPU, or on a large cluster for each node. A
    /// long window has none.
    pub map: Vec<(String, Vec<ChartUsage>)>,
}

/// The sums of GPU time that a chart shows for one step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChartUsage {
    pub allocated: Millis,
    pub measured: Millis,
    pub busy: Millis,
}

impl From<Usage> for ChartUsage {
    fn from(usage: Usage) -> Self {
        Self { allocated: usage.allocated, measured: usage.measured(), busy: usage.busy() }
    }
}

impl std::ops::AddAssign for ChartUsage {
    fn add_assign(&mut self, other: Self) {
        self.allocated += other.allocated;
        self.measured += other.measured;
        self.busy += other.busy;
    }
}

/// The name of one group in a report, such as a user or an account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKey {
    Named(String),
    /// Slurm did not say which group the time belongs to.
    Unknown,
    /// The time belongs to users whom the caller may not see.
    Others,
}

/// The usage of one group in a report.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub key: GroupKey,
    pub usage: Usage,
}

/// The sums of GPU time in a window, in total and by group.
#[derive(Clone, Debug, PartialEq)]
pub struct UsageTotals {
    /// The span that the figures cover. It is the window of the query, cut off at the present, and
    /// wider if it was rounded.
    pub window: Span,
    /// True if the window was widened, because the detail that is needed to cut it has expired.
    pub rounded: bool,
    pub usage: Usage,
    /// The GPU time that existed. It is None if the query selects only some jobs.
    pub capacity: Option<Capacity>,
    pub groups: Vec<Group>,
    /// The use outside Slurm, by user.
    pub outside: Vec<Group>,
    /// The nodes that have records in this store.
    pub nodes: Vec<String>,
    /// The time at which the oldest record begins.
    pub first_record: Option<UnixMs>,
}

impl UsageTotals {
    /// True if a job held a GPU, or a daemon reported one.
    pub fn has_gpus(&self) -> bool {
        self.usage.allocated > Millis::ZERO
            || self.capacity.is_some_and(|capacity| capacity.total > Millis::ZERO)
    }
}
