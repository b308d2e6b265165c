//! The JSON form of devices, containers and the current status of a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::hardware::{HardwareState, InfinibandPort, Traffic};
use crate::model::{
    Activity, Agreement, CardDetails, Celsius, Container, ContainerEngine, ContainerName, Coverage,
    Device, DeviceId, GpuIndex, GpuName, GpuStatus, GpuUuid, HardwareEvent, HardwareEventKind,
    Holder, JobId, LiveProcess, Mib, MigInstance, Millis, Minor, MissingNode, NodeReport,
    NodeStatus, OwnerEvidence, Peaks, Person, Pid, ProcessOrigin, RawJobId, ReadingSource,
    RecentUsage, RecordedProcess, Share, SlurmIndex, SlurmSettings, Span, Uid, UnixMs, Uptime,
    Usage, Vendor,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Device")]
struct DeviceV1 {
    id: DeviceId,
    uuid: Option<GpuUuid>,
    parent: Option<DeviceId>,
    instance: Option<MigInstance>,
    index: Option<GpuIndex>,
    #[serde(default = "first_vendor", skip_serializing_if = "is_first_vendor")]
    vendor: Option<Vendor>,
    minor: Option<Minor>,
    model: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    gpu_type: Option<String>,
    memory: Option<Mib>,
    share: Share,
    #[serde(default, skip_serializing_if = "is_default")]
    has_shared_power: bool,
    managed: bool,
    present: Span,
}
encode!(Device as DeviceV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Uptime")]
struct UptimeV1 {
    span: Span,
    available: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    reason: Option<String>,
}
encode!(Uptime as UptimeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RecordedProcess")]
struct RecordedProcessV1 {
    device: DeviceId,
    pid: Pid,
    seen: Span,
    uid: Option<Uid>,
    user: Option<String>,
    name: Option<String>,
    job: Option<RawJobId>,
    memory_peak: Option<Mib>,
}
encode!(RecordedProcess as RecordedProcessV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "HardwareEvent")]
struct HardwareEventV1 {
    device: DeviceId,
    between: Span,
    kind: HardwareEventKind,
    value: i64,
    #[serde(default = "default_event_count")]
    count: u32,
}
encode!(HardwareEvent as HardwareEventV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Person")]
struct PersonV1 {
    uid: Option<Uid>,
    name: Option<String>,
}
encode!(Person as PersonV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ContainerName")]
struct ContainerNameV1 {
    id: String,
    engine: ContainerEngine,
    name: Option<String>,
    image: Option<String>,
    #[serde(default)]
    outlived_job: bool,
}
encode!(ContainerName as ContainerNameV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "GpuName")]
struct GpuNameV1 {
    index: Option<GpuIndex>,
    label: String,
}
encode!(GpuName as GpuNameV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Container")]
struct ContainerV1 {
    #[serde(rename = "called")]
    identity: ContainerName,
    started: UnixMs,
    owner: Person,
    evidence: Option<OwnerEvidence>,
    job: Option<JobId>,
    raw_id: Option<RawJobId>,
    account: Option<String>,
    cpuset: Option<String>,
    cpus: Option<f64>,
    given: Option<Vec<GpuName>>,
    used: Option<Vec<GpuName>>,
    not_held: Vec<GpuName>,
    memory: Option<Mib>,
    utilization_percent: Option<f64>,
}
encode!(Container as ContainerV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SlurmSettings")]
struct SlurmSettingsV1 {
    private: Option<bool>,
    has_archive: bool,
    prolog_at_start: bool,
    #[serde(default)]
    release: Option<(u32, u32)>,
}
encode!(SlurmSettings as SlurmSettingsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "NodeStatus", default = "NodeStatus::default")]
struct NodeStatusV1 {
    gpus: Vec<GpuStatus>,
    runs: Vec<RecentUsage>,
    problems: Vec<String>,
    faults: Vec<(String, String)>,
    containers: Vec<Container>,
    engine_problems: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    infiniband: Vec<InfinibandPort>,
}
encode!(NodeStatus as NodeStatusV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "GpuStatus", default = "GpuStatus::default")]
struct GpuStatusV1 {
    index: GpuIndex,
    instance: Option<MigInstance>,
    uuid: Option<GpuUuid>,
    #[serde(default = "first_vendor", skip_serializing_if = "is_first_vendor")]
    vendor: Option<Vendor>,
    minor: Option<Minor>,
    name: Option<String>,
    utilization_percent: Option<f64>,
    fan_percent: Option<f64>,
    temperature: Option<Celsius>,
    power_watts: Option<f64>,
    power_limit_watts: Option<f64>,
    memory_used: Option<Mib>,
    memory_total: Option<Mib>,
    memory_free: Option<Mib>,
    #[serde(skip_serializing_if = "is_default")]
    shared_memory_used: Option<Mib>,
    share: Option<Share>,
    #[serde(skip_serializing_if = "is_default")]
    is_lost: bool,
    #[serde(skip_serializing_if = "is_default")]
    activity: Activity,
    #[serde(skip_serializing_if = "is_default", with = "CardDetailsV1")]
    details: CardDetails,
    #[serde(skip_serializing_if = "is_default")]
    hardware: HardwareState,
    processes: Option<Vec<LiveProcess>>,
    instances: Vec<GpuStatus>,
    slurm_index: Option<SlurmIndex>,
    is_held: bool,
    holders: Vec<Holder>,
    in_other_use: bool,
    zero_for: Option<Millis>,
    processes_listed: Option<Span>,
}
encode!(GpuStatus as GpuStatusV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Activity", default = "Activity::default")]
struct ActivityV1 {
    memory: Option<f64>,
    graphics: Option<f64>,
    sm: Option<f64>,
    tensor: Option<f64>,
    #[serde(skip)]
    flops: Option<f64>,
}
encode!(Activity as ActivityV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Holder")]
struct HolderV1 {
    id: JobId,
    raw_id: RawJobId,
    uid: Option<Uid>,
    user: Option<String>,
    account: Option<String>,
    #[serde(skip)]
    partition: Option<String>,
    held_for: Millis,
    devices: u32,
    #[serde(default)]
    running_for: Millis,
    #[serde(default)]
    is_in_doubt: bool,
}
encode!(Holder as HolderV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "LiveProcess", default = "LiveProcess::default")]
struct LiveProcessV1 {
    pid: Pid,
    kind: Option<String>,
    name: Option<String>,
    memory: Option<Mib>,
    instance: Option<MigInstance>,
    uid: Option<Uid>,
    user: Option<String>,
    job: Option<JobId>,
    container: Option<String>,
    container_name: Option<String>,
    image: Option<String>,
    utilization_percent: Option<f64>,
    #[serde(skip)]
    origin: ProcessOrigin,
}
encode!(LiveProcess as LiveProcessV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RecentUsage")]
struct RecentUsageV1 {
    raw_id: RawJobId,
    gpus: Vec<GpuIndex>,
    usage: Usage,
    peaks: Peaks,
    zero_for: Option<Millis>,
}
encode!(RecentUsage as RecentUsageV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "NodeReport")]
struct NodeReportV1 {
    cluster: String,
    node: String,
    age: Millis,
    status: Option<NodeStatus>,
}
encode!(NodeReport as NodeReportV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Coverage", default = "Coverage::default")]
struct CoverageV1 {
    age: Option<Millis>,
    #[serde(rename = "lacking")]
    missing_nodes: Vec<MissingNode>,
}
encode!(Coverage as CoverageV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "MissingNode")]
struct MissingNodeV1 {
    cluster: String,
    node: String,
    since: UnixMs,
}
encode!(MissingNode as MissingNodeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "CardDetails", default = "CardDetails::default")]
struct CardDetailsV1 {
    pci_bus_id: Option<String>,
    driver: Option<String>,
    sm_clock_mhz: Option<u32>,
    memory_clock_mhz: Option<u32>,
    energy_millijoules: Option<u64>,
    throttled_nanoseconds: [Option<u64>; 2],
    ecc_errors: [Option<u64>; 2],
    last_xid: Option<i64>,
    xids: BTreeMap<i64, UnixMs>,
    xid_counts: BTreeMap<i64, u64>,
    #[serde(with = "AgreementV1")]
    agreement: Agreement,
    #[serde(skip)]
    peer_traffic: Option<Traffic>,
    #[serde(skip)]
    pcie_traffic: Option<Traffic>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Agreement", default = "Agreement::default")]
struct AgreementV1 {
    ring_minus_gpm_points: Option<f64>,
    ring_minus_gauge_points: Option<f64>,
    counter_minus_gauge_points: Option<f64>,
    counter_to_power_ratio: Option<f64>,
    wrong: Vec<ReadingSource>,
}

/// The first release sent no count, so each of its events counts once.
fn default_event_count() -> u32 {
    1
}

/// The first release knew only NVIDIA's GPUs, and sent no make.
fn first_vendor() -> Option<Vendor> {
    Some(Vendor::Nvidia)
}

fn is_first_vendor(vendor: &Option<Vendor>) -> bool {
    *vendor == first_vendor()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
