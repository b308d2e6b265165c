//! The JSON form of jobs, of their records on a node, and of runs as a query returns them.

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::{
    Boundary, ContainerName, Device, DeviceId, Finding, GpuIndex, Grant, HardwareEvent, Hold,
    HoldDetail, HostDetail, Job, JobId, JobState, KnownBy, MappedBy, Mib, Millis, Peaks, Portion,
    RawJobId, Record, RecordId, RecordedProcess, Run, RunDetail, RunId, Share, SlurmIndex, Span,
    Stall, StallSuspect, StrayProcess, Timeline, Uid, UnixMs, Usage,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "JobId")]
enum JobIdV1 {
    Plain(RawJobId),
    Task(RawJobId, u32),
    Component(RawJobId, u32),
}
encode!(JobId as JobIdV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Job", default = "Job::default")]
struct JobV1 {
    raw_id: RawJobId,
    id: Option<JobId>,
    restart: Option<u32>,
    name: Option<String>,
    uid: Option<Uid>,
    user: Option<String>,
    account: Option<String>,
    partition: Option<String>,
    qos: Option<String>,
    state: Option<JobState>,
    exit_code: Option<String>,
    submit: Option<UnixMs>,
    eligible: Option<UnixMs>,
    slurm_start: Option<UnixMs>,
    slurm_end: Option<UnixMs>,
    time_limit: Option<Millis>,
    nodes: Option<String>,
    cpus: Option<u32>,
    memory: Option<Mib>,
    gpus: Option<u32>,
}
encode!(Job as JobV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Portion")]
enum PortionV1 {
    Whole,
    Shards(u64),
    MpsUnits(u64),
    MpsPercent(u64),
}
encode!(Portion as PortionV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Grant")]
struct GrantV1 {
    index: Option<SlurmIndex>,
    visible_as: Option<String>,
}
encode!(Grant as GrantV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Boundary")]
struct BoundaryV1 {
    at: UnixMs,
    by: KnownBy,
}
encode!(Boundary as BoundaryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Hold")]
struct HoldV1 {
    grant: Grant,
    device: Option<DeviceId>,
    mapped_by: Option<MappedBy>,
    share: Option<Share>,
}
encode!(Hold as HoldV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record")]
struct RecordV1 {
    id: RecordId,
    job: Job,
    start: Boundary,
    end: Option<Boundary>,
    confirmed: UnixMs,
    holds: Vec<Hold>,
    gpus: u32,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
    #[serde(default)]
    containers: Vec<ContainerName>,
}
encode!(Record as RecordV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Run")]
struct RunV1 {
    id: RunId,
    cluster: String,
    job: Job,
    start: Boundary,
    end: Option<Boundary>,
    elapsed: Millis,
    recorded_nodes: Vec<String>,
    usage: Usage,
    peaks: Peaks,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
    #[serde(default)]
    containers: Vec<ContainerName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stalls: Vec<Stall>,
}
encode!(Run as RunV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Stall")]
struct StallV1 {
    span: Span,
    is_ongoing: bool,
    gpu_time: Millis,
    watts: i64,
    earlier_watts: i64,
    suspect: Option<StallSuspect>,
}
encode!(Stall as StallV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "StallSuspect")]
struct StallSuspectV1 {
    node: String,
    gpu_index: Option<GpuIndex>,
    utilization_percent: i64,
    watts: i64,
}
encode!(StallSuspect as StallSuspectV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "HoldDetail")]
struct HoldDetailV1 {
    node: String,
    hold: Hold,
    device: Option<Device>,
    usage: Usage,
    peaks: Peaks,
    events: Vec<HardwareEvent>,
    #[serde(default)]
    losses: Vec<HardwareEvent>,
    processes: Vec<RecordedProcess>,
}
encode!(HoldDetail as HoldDetailV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "HostDetail")]
struct HostDetailV1 {
    node: String,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
}
encode!(HostDetail as HostDetailV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "StrayProcess")]
struct StrayProcessV1 {
    node: String,
    device: Device,
    process: RecordedProcess,
}
encode!(StrayProcess as StrayProcessV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RunDetail")]
struct RunDetailV1 {
    run: Run,
    holds: Vec<HoldDetail>,
    strays: Vec<StrayProcess>,
    hosts: Vec<HostDetail>,
    timelines: Vec<Timeline>,
}
encode!(RunDetail as RunDetailV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Finding")]
struct FindingV1 {
    code: String,
    message: String,
    advice: String,
    sbatch: Option<String>,
}
encode!(Finding as FindingV1);
