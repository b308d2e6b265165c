//! Questions to the store, and its answers.

use super::{
    Coverage, Finding, Job, JobId, JobState, Millis, NodeReport, RecentUsage, Run, RunDetail, Span,
    UnixMs, Zone, words,
};

/// Each list that is not empty must match.
#[derive(Clone, Debug, Default, PartialEq)]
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

#[derive(Clone, Debug, Default, PartialEq)]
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

words! {
    GroupBy {
        User = "user",
        Account = "account",
        Partition = "partition",
        Model = "model",
        Node = "node",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TotalsQuery {
    pub window: Span,
    pub by: GroupBy,
    pub scope: Scope,
}

#[derive(Clone, Debug)]
pub struct Reply<T> {
    pub answer: T,
    /// What is missing from the answer, and why.
    pub warnings: Vec<String>,
    pub coverage: Coverage,
}

#[derive(Clone, Debug)]
pub struct JobRun {
    pub detail: RunDetail,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub struct JobQuery {
    pub jobs: Vec<JobId>,
    pub clusters: Vec<String>,
    /// The timelines have every metric.
    pub in_full: bool,
}

#[derive(Clone, Debug)]
pub struct LiveQuery {
    /// Only its clusters and nodes count.
    pub scope: Scope,
}

#[derive(Clone, Debug, Default)]
pub struct Live {
    pub nodes: Vec<NodeReport>,
    pub runs: Vec<LiveRun>,
}

#[derive(Clone, Debug)]
pub struct LiveRun {
    pub run: Run,
    /// On each of its nodes that is in contact.
    pub recent: Vec<RecentUsage>,
}

#[derive(Clone, Debug)]
pub struct GpusQuery {
    /// None for the daemon's own node.
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug)]
pub struct ContainersQuery {
    /// None for the daemon's own node.
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug)]
pub enum TimelineSubject {
    /// The daemon's own node.
    Here,
    Nodes(Scope),
    /// Its running runs or, if it has none, its newest.
    Job(JobId),
}

#[derive(Clone, Debug)]
pub struct TimelineQuery {
    pub subject: TimelineSubject,
    pub clusters: Vec<String>,
    pub window: Span,
    pub steps: u32,
    /// With every metric.
    pub in_full: bool,
}

impl TimelineQuery {
    pub const MAX_LENGTH: Millis = Millis(2 * Millis::DAY.0);
}

/// What the idle policy has done.
#[derive(Clone, Debug)]
pub struct ActionsQuery {
    pub window: Span,
    /// Also the jobs that it spared. An older client cannot read those.
    pub with_spared: bool,
}

/// What it would have done.
#[derive(Clone, Debug)]
pub struct ReplayQuery {
    pub scope: Scope,
    pub window: Span,
    /// In place of the configured times.
    pub warn_after: Option<Millis>,
    pub cancel_after: Option<Millis>,
    pub with_spared: bool,
}

#[derive(Clone, Debug)]
pub struct ReportQuery {
    pub books: TotalsQuery,
    /// The period to compare with.
    pub before: Span,
    /// False for only the books of the two periods.
    pub in_full: bool,
    pub with_chart: bool,
}

impl ReportQuery {
    pub fn new(
        books: TotalsQuery,
        (in_full, with_chart): (bool, bool),
        now: UnixMs,
        zone: Zone,
    ) -> Self {
        let end = if books.window.end == UnixMs::NEVER { now } else { books.window.end };
        Self {
            before: zone.period_before(Span::new(books.window.start, end)),
            books,
            in_full,
            with_chart,
        }
    }
}
