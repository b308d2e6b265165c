//! The JSON form of faults, of problems, and of the requests about them.

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::fault::{Fault, FaultDoubt, FaultEnding, FaultKind, FaultSite, RepairWitnesses};
use crate::model::health::{
    AcknowledgeRequest, Health, HealthDetail, HealthQuery, HistoryEntry, JobsHit, Problem,
    ProblemCode, ProblemId, Severity, UnmeasuredNode,
};
use crate::model::query::Scope;
use crate::model::{GpuIndex, GpuUuid, JobId, Millis, Span, UnixMs, Vendor};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fault")]
struct FaultV1 {
    id: ProblemId,
    kind: FaultKind,
    xid: Option<i64>,
    #[serde(with = "FaultSiteV1")]
    site: FaultSite,
    span: Span,
    last_occurred: UnixMs,
    occurrences: i64,
    acknowledged: i64,
    detail: Option<String>,
    doubt: Option<FaultDoubt>,
    ending: Option<FaultEnding>,
    #[serde(with = "RepairWitnessesV1")]
    witnesses: RepairWitnesses,
}
encode!(Fault as FaultV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "FaultSite", default = "FaultSite::default")]
struct FaultSiteV1 {
    uuid: Option<GpuUuid>,
    index: Option<GpuIndex>,
    vendor: Option<Vendor>,
    is_outside_slurm: bool,
    port: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "RepairWitnesses", default = "RepairWitnesses::default")]
struct RepairWitnessesV1 {
    boot_id: String,
    ecc_errors: [Option<u64>; 2],
    energy_millijoules: Option<u64>,
    has_needed_recovery: bool,
    nvlinks_up: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Problem")]
struct ProblemV1 {
    id: ProblemId,
    subject: ProblemId,
    cluster: String,
    node: String,
    gpu_index: Option<GpuIndex>,
    gpu_uuid: Option<GpuUuid>,
    code: ProblemCode,
    severity: Severity,
    since: UnixMs,
    occurrences: i64,
    message: String,
    action: String,
    command: Option<String>,
    jobs: Option<JobsHit>,
}
encode!(Problem as ProblemV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "JobsHit")]
struct JobsHitV1 {
    count: u32,
    gpu_time: Millis,
    newest: Vec<JobId>,
}
encode!(JobsHit as JobsHitV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "HealthQuery")]
struct HealthQueryV1 {
    scope: Scope,
    window: Span,
    gpu: Option<GpuUuid>,
    detail: HealthDetail,
}
encode!(HealthQuery as HealthQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Health", default = "Health::default")]
struct HealthV1 {
    problems: Vec<Problem>,
    acknowledged: Vec<Problem>,
    measured_nodes: u32,
    unmeasured_nodes: Vec<UnmeasuredNode>,
    uncompared_nodes: Vec<String>,
    history: Vec<HistoryEntry>,
}
encode!(Health as HealthV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "UnmeasuredNode")]
struct UnmeasuredNodeV1 {
    cluster: String,
    node: String,
    is_silent: bool,
}
encode!(UnmeasuredNode as UnmeasuredNodeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "HistoryEntry")]
struct HistoryEntryV1 {
    cluster: String,
    node: String,
    gpu_index: Option<GpuIndex>,
    gpu_uuid: Option<GpuUuid>,
    span: Span,
    event: String,
    message: String,
}
encode!(HistoryEntry as HistoryEntryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "AcknowledgeRequest")]
struct AcknowledgeRequestV1 {
    ids: Vec<ProblemId>,
    note: Option<String>,
    window: Span,
}
encode!(AcknowledgeRequest as AcknowledgeRequestV1);
