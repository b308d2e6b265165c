//! The queries that a daemon or a collector answers, and their answers.

use super::breakdown::BreakdownQuery;
use super::{
    Coverage, Finding, Job, JobId, JobState, Millis, NodeReport, RecentUsage, Run, RunDetail,
    RunId, Span, TimelineMetrics, UnixMs, Zone, words,
};

/// The filters that most queries share. Each list that is not empty must match.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// Each user is given by name or by uid.
    pub users: Vec<String>,
    pub accounts: Vec<String>,
    pub partitions: Vec<String>,
    pub clusters: Vec<String>,
    pub nodes: Vec<String>,
}

impl Scope {
    /// Returns true if the job's user, account and partition match. A waiting job may name several
    /// partitions, and one match is enough.
    pub fn has_job(&self, job: &Job) -> bool {
        let allows = |list: &[String], name: Option<&str>| {
            list.is_empty() || list.iter().any(|listed| Some(listed.as_str()) == name)
        };
        let has_user = allows(&self.users, job.user.as_deref())
            || allows(&self.users, job.uid.map(|uid| uid.to_string()).as_deref());
        let mut partitions = job.partition.as_deref().unwrap_or_default().split(',');
        has_user
            && allows(&self.accounts, job.account.as_deref())
            && partitions.any(|name| allows(&self.partitions, Some(name)))
    }

    pub fn has_node(&self, cluster: &String, node: &String) -> bool {
        (self.clusters.is_empty() || self.clusters.contains(cluster))
            && (self.nodes.is_empty() || self.nodes.contains(node))
    }

    /// Returns true if the scope selects only some of the runs on a node. Capacity has no meaning
    /// for such a query.
    pub fn filters_jobs(&self) -> bool {
        !(self.users.is_empty() && self.accounts.is_empty() && self.partitions.is_empty())
    }
}

/// The query for a list of runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunFilter {
    pub scope: Scope,
    pub jobs: Vec<JobId>,
    pub names: Vec<String>,
    pub qos: Vec<String>,
    pub states: Vec<JobState>,
    /// Only runs that overlap this span match.
    pub window: Option<Span>,
    /// If true, only runs that have not ended match.
    pub open_only: bool,
    /// If true, only runs that were at 0% for some of the time match.
    pub with_zero: bool,
    /// The maximum number of runs. The newest are kept.
    pub limit: Option<u32>,
    /// Only the runs that come after this one in a list match.
    pub older_than: Option<RunCursor>,
}

/// A run's place in a list of runs, which has the greatest of these first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunCursor {
    pub start: UnixMs,
    pub id: RunId,
}

words! {
    /// The ways in which a report can group GPU time.
    GroupBy {
        User = "user",
        Account = "account",
        Partition = "partition",
        Model = "model",
        Node = "node",
    }
}

/// The query for the sums of GPU time in a window.
#[derive(Clone, Debug, PartialEq)]
pub struct TotalsQuery {
    pub window: Span,
    pub by: GroupBy,
    pub scope: Scope,
}

/// The answer to a query, with notes on how complete it is.
#[derive(Clone, Debug)]
pub struct Reply<T> {
    pub answer: T,
    /// Each warning says what is missing from the answer, and why.
    pub warnings: Vec<String>,
    pub coverage: Coverage,
}

/// One run in the answer to a [`JobQuery`].
#[derive(Clone, Debug)]
pub struct JobRun {
    pub detail: RunDetail,
    pub findings: Vec<Finding>,
}

/// The query for all the details of some jobs.
#[derive(Clone, Debug, Default)]
pub struct JobQuery {
    pub jobs: Vec<JobId>,
    pub clusters: Vec<String>,
    pub metrics: TimelineMetrics,
    /// These two select a page of the runs, as in a [`RunFilter`].
    pub limit: Option<u32>,
    pub older_than: Option<RunCursor>,
}

/// The query for the current state of nodes and of their running jobs.
#[derive(Clone, Debug)]
pub struct LiveQuery {
    /// Only the clusters and nodes of this scope are used.
    pub scope: Scope,
}

/// The answer to a [`LiveQuery`].
#[derive(Clone, Debug, Default)]
pub struct Live {
    pub nodes: Vec<NodeReport>,
    pub runs: Vec<LiveRun>,
}

/// A running job with its latest readings.
#[derive(Clone, Debug)]
pub struct LiveRun {
    pub run: Run,
    /// The run's recent usage on each of its nodes that is in contact.
    pub recent: Vec<RecentUsage>,
}

/// The query for the latest readings of each GPU.
#[derive(Clone, Debug)]
pub struct GpusQuery {
    /// The nodes to show. None means the daemon's own node.
    pub scope: Option<Scope>,
}

/// The query for the running containers.
#[derive(Clone, Debug)]
pub struct ContainersQuery {
    /// The nodes to show. None means the daemon's own node.
    pub scope: Option<Scope>,
}

/// The GPUs for which timelines are wanted.
#[derive(Clone, Debug)]
pub enum TimelineSubject {
    /// The GPUs of the daemon's own node are wanted.
    Here,
    Nodes(Scope),
    /// The GPUs of the job's running runs are wanted, or those of its newest run if none is
    /// running.
    Job(JobId),
}

/// The query for readings over time.
#[derive(Clone, Debug)]
pub struct TimelineQuery {
    pub subject: TimelineSubject,
    pub clusters: Vec<String>,
    pub window: Span,
    pub steps: u32,
    pub metrics: TimelineMetrics,
}

impl TimelineQuery {
    pub const MAX_LENGTH: Millis = Millis(2 * Millis::DAY.0);
}

/// The query for what the idle policy has done.
#[derive(Clone, Debug)]
pub struct ActionsQuery {
    pub window: Span,
    /// If true, the answer includes the jobs that were spared. An older client cannot read those.
    pub with_spared: bool,
    /// If true, the answer includes stalls and the actions of a dry run. An older client cannot
    /// read the former, and would take the latter for real.
    pub with_stalls_and_dry_runs: bool,
}

/// The query for what the idle policy would have done.
#[derive(Clone, Debug)]
pub struct ReplayQuery {
    pub scope: Scope,
    pub window: Span,
    /// If set, this time replaces the configured one. The same holds for `cancel_after`.
    pub warn_after: Option<Millis>,
    pub cancel_after: Option<Millis>,
    pub with_spared: bool,
}

/// The query for the data of a report.
#[derive(Clone, Debug)]
pub struct ReportQuery {
    pub totals: TotalsQuery,
    /// The earlier period with which the report is compared.
    pub before: Span,
    /// If false, the answer has only the totals of the two periods.
    pub with_details: bool,
    pub with_chart: bool,
    /// The periods that precede `before`, the newest first.
    pub earlier: Vec<Span>,
    /// The keys and the cuts by which the price of GPU time varies, if it does.
    pub by_price: Option<BreakdownQuery>,
}

/// How much of a report's data is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportDetail {
    TotalsOnly,
    Sections,
    SectionsAndChart,
}

impl ReportQuery {
    /// The most periods that `earlier` may have.
    pub const EARLIER_PERIODS: usize = 2;
    /// A longer report is compared with one period only, since more would slow it down much.
    const MAX_LENGTH_WITH_EARLIER: Millis = Millis(32 * Millis::DAY.0);

    pub fn new(totals: TotalsQuery, detail: ReportDetail, now: UnixMs, zone: Zone) -> Self {
        let end = if totals.window.end == UnixMs::NEVER { now } else { totals.window.end };
        let before = zone.period_before(Span::new(totals.window.start, end));
        // Whole days are quick to add up, as they come from the day caches.
        let is_whole_days =
            [before.start, before.end].iter().all(|at| zone.days(zone.date(*at), 1).start == *at);
        let mut earlier = Vec::new();
        if is_whole_days && before.len() <= Self::MAX_LENGTH_WITH_EARLIER {
            let periods =
                std::iter::successors(Some(before), |span| Some(zone.period_before(*span)));
            earlier.extend(periods.skip(1).take(Self::EARLIER_PERIODS));
        }
        Self {
            before,
            earlier,
            by_price: None,
            totals,
            with_details: detail != ReportDetail::TotalsOnly,
            with_chart: detail == ReportDetail::SectionsAndChart,
        }
    }
}
