//! The requests of the query routes, and the answers that have no file of their own.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::encode;
use crate::model::action::{ActionKind, Aftermath, PolicyAction};
use crate::model::breakdown::BreakdownQuery;
use crate::model::import::{Import, Imported, ImportedGpus};
use crate::model::query::{
    ActionsQuery, ContainersQuery, GpusQuery, GroupBy, JobQuery, JobRun, Live, LiveQuery, LiveRun,
    ReplayQuery, Reply, ReportQuery, RunCursor, RunFilter, Scope, TimelineQuery, TimelineSubject,
    TotalsQuery,
};
use crate::model::{
    Coverage, Finding, Job, JobId, JobState, Mib, Millis, Minor, NodeReport, RecentUsage, Run,
    RunDetail, RunId, Share, Span, TimelineMetrics, UnixMs,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Scope", default = "Scope::default")]
struct ScopeV1 {
    users: Vec<String>,
    accounts: Vec<String>,
    partitions: Vec<String>,
    clusters: Vec<String>,
    nodes: Vec<String>,
}
encode!(Scope as ScopeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RunFilter", default = "RunFilter::default")]
struct RunFilterV1 {
    scope: Scope,
    jobs: Vec<JobId>,
    names: Vec<String>,
    qos: Vec<String>,
    states: Vec<JobState>,
    window: Option<Span>,
    open_only: bool,
    with_zero: bool,
    limit: Option<u32>,
    older_than: Option<RunCursor>,
}
encode!(RunFilter as RunFilterV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RunCursor")]
struct RunCursorV1 {
    start: UnixMs,
    id: RunId,
}
encode!(RunCursor as RunCursorV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TotalsQuery")]
struct TotalsQueryV1 {
    window: Span,
    by: GroupBy,
    #[serde(default)]
    scope: Scope,
}
encode!(TotalsQuery as TotalsQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "JobRun")]
struct JobRunV1 {
    detail: RunDetail,
    findings: Vec<Finding>,
}
encode!(JobRun as JobRunV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "JobQuery")]
struct JobQueryV1 {
    jobs: Vec<JobId>,
    #[serde(default)]
    clusters: Vec<String>,
    #[serde(default, rename = "in_full", with = "all_metrics_flag")]
    metrics: TimelineMetrics,
    #[serde(default)]
    limit: Option<u32>,
    #[serde(default)]
    older_than: Option<RunCursor>,
}
encode!(JobQuery as JobQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "LiveQuery")]
struct LiveQueryV1 {
    #[serde(default)]
    scope: Scope,
}
encode!(LiveQuery as LiveQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Live")]
struct LiveV1 {
    nodes: Vec<NodeReport>,
    runs: Vec<LiveRun>,
}
encode!(Live as LiveV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "LiveRun")]
struct LiveRunV1 {
    run: Run,
    recent: Vec<RecentUsage>,
}
encode!(LiveRun as LiveRunV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "GpusQuery")]
struct GpusQueryV1 {
    scope: Option<Scope>,
}
encode!(GpusQuery as GpusQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ContainersQuery")]
struct ContainersQueryV1 {
    scope: Option<Scope>,
}
encode!(ContainersQuery as ContainersQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TimelineSubject", rename_all = "snake_case")]
enum TimelineSubjectV1 {
    Here,
    Nodes(Scope),
    Job(JobId),
}
encode!(TimelineSubject as TimelineSubjectV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TimelineQuery")]
struct TimelineQueryV1 {
    subject: TimelineSubject,
    #[serde(default)]
    clusters: Vec<String>,
    window: Span,
    steps: u32,
    #[serde(default, rename = "in_full", with = "all_metrics_flag")]
    metrics: TimelineMetrics,
}
encode!(TimelineQuery as TimelineQueryV1);

/// [`TimelineMetrics`] is sent as a boolean, which is true for all metrics.
mod all_metrics_flag {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::model::TimelineMetrics;

    pub fn serialize<S: Serializer>(metrics: &TimelineMetrics, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bool(*metrics == TimelineMetrics::All)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<TimelineMetrics, D::Error> {
        let has_all = bool::deserialize(input)?;
        Ok(if has_all { TimelineMetrics::All } else { TimelineMetrics::UtilizationAndMemory })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ActionsQuery")]
struct ActionsQueryV1 {
    window: Span,
    #[serde(default)]
    with_spared: bool,
    #[serde(default)]
    with_stalls_and_dry_runs: bool,
}
encode!(ActionsQuery as ActionsQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReplayQuery")]
struct ReplayQueryV1 {
    scope: Scope,
    window: Span,
    warn_after: Option<Millis>,
    cancel_after: Option<Millis>,
    #[serde(default)]
    with_spared: bool,
}
encode!(ReplayQuery as ReplayQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReportQuery")]
struct ReportQueryV1 {
    #[serde(rename = "books")]
    totals: TotalsQuery,
    before: Span,
    #[serde(rename = "in_full")]
    with_details: bool,
    with_chart: bool,
    #[serde(default)]
    earlier: Vec<Span>,
    #[serde(default)]
    by_price: Option<BreakdownQuery>,
}
encode!(ReportQuery as ReportQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Import")]
struct ImportV1 {
    cluster: Option<String>,
    job: Job,
    span: Span,
    gpus: Vec<ImportedGpus>,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
}
encode!(Import as ImportV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ImportedGpus")]
struct ImportedGpusV1 {
    node: String,
    model: String,
    count: u32,
    share: Share,
    held: Millis,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    minor: Option<Minor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    utilization_percent: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    memory_peak: Option<Mib>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    memory_total: Option<Mib>,
}
encode!(ImportedGpus as ImportedGpusV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Imported")]
struct ImportedV1 {
    new: u64,
    again: u64,
    recorded: u64,
    #[serde(default)]
    retimed: u64,
}
encode!(Imported as ImportedV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "PolicyAction")]
struct PolicyActionV1 {
    at: UnixMs,
    kind: ActionKind,
    cluster: String,
    job: Job,
    since: UnixMs,
    evidence: String,
    #[serde(default)]
    grace: Option<Millis>,
    #[serde(default)]
    reason: Option<String>,
    outcome: Option<String>,
    #[serde(default)]
    is_dry_run: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    aftermath: Option<Aftermath>,
}
encode!(PolicyAction as PolicyActionV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Aftermath")]
struct AftermathV1 {
    idle_gpu_time: Millis,
    went_back_to_work: Option<bool>,
}
encode!(Aftermath as AftermathV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Reply")]
struct ReplyV1<T> {
    answer: T,
    #[serde(default)]
    warnings: Vec<String>,
    #[serde(default)]
    coverage: Coverage,
}

impl<T: Serialize> Serialize for Reply<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        ReplyV1::serialize(self, out)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Reply<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        ReplyV1::deserialize(input)
    }
}
