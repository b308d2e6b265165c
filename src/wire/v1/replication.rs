//! What a node sends to the collector, and what it hears back.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::encode;
use crate::model::fault::Fault;
use crate::model::health::ProblemId;
use crate::model::replication::{
    Ack, Batch, BatchVersion, Changes, Chunk, Cursor, LedgerEntry, NodeSlurmState, Owner,
    QuarterHour, ReplicatedRow,
};
use crate::model::{
    Capacity, Device, GpuUuid, HardwareEvent, ListedRun, Millis, Peaks, Record, RecordId,
    RecordedProcess, SeriesKey, SlurmSettings, Span, Uid, UnixMs, Uptime, Usage,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Cursor")]
struct CursorV1 {
    #[serde(rename = "life")]
    daemon_start_id: String,
    seq: i64,
}
encode!(Cursor as CursorV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Batch")]
struct BatchV1 {
    #[serde(default = "first_version")]
    version: BatchVersion,
    token: String,
    cluster: String,
    node: String,
    boot_id: Option<String>,
    #[serde(default)]
    cards: Vec<GpuUuid>,
    start: UnixMs,
    samples_from: UnixMs,
    interval: Millis,
    private: Option<bool>,
    changes: Option<Changes>,
    status: Box<RawValue>,
    #[serde(default)]
    is_former_name: bool,
}
encode!(Batch as BatchV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Changes")]
struct ChangesV1 {
    from: Cursor,
    to: Cursor,
    more: bool,
    rows: Vec<Box<RawValue>>,
}
encode!(Changes as ChangesV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReplicatedRow", rename_all = "snake_case")]
enum ReplicatedRowV1 {
    Device(Device),
    Uptime(Uptime),
    Processes(Vec<RecordedProcess>),
    Event(HardwareEvent),
    Fault(Box<Fault>),
    Record {
        record: Box<Record>,
        #[serde(deserialize_with = "read_hold_sums", rename = "booked")]
        hold_sums: Vec<(Peaks, Usage)>,
    },
    NoRecord(RecordId),
    Withdrawn(UnixMs),
    Quarter(QuarterHour),
    Samples {
        span: Span,
        chunks: Vec<Chunk>,
    },
}
encode!(ReplicatedRow as ReplicatedRowV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Owner")]
struct OwnerV1 {
    uid: Option<Uid>,
    user: String,
    account: String,
    partition: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    qos: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    gpu_type: String,
}
encode!(Owner as OwnerV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QuarterHour")]
struct QuarterHourV1 {
    span: Span,
    held: Vec<LedgerEntry>,
    capacity: Vec<(String, Capacity)>,
    #[serde(deserialize_with = "read_outside_sums")]
    outside: Vec<(String, Owner, Usage)>,
}
encode!(QuarterHour as QuarterHourV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "LedgerEntry")]
struct LedgerEntryV1 {
    record: RecordId,
    slot: u32,
    model: String,
    owner: Owner,
    peaks: Peaks,
    #[serde(deserialize_with = "read_sums")]
    usage: Usage,
}
encode!(LedgerEntry as LedgerEntryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Chunk")]
struct ChunkV1 {
    series: SeriesKey,
    start: UnixMs,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    samples: Vec<u8>,
}
encode!(Chunk as ChunkV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ack")]
struct AckV1 {
    #[serde(default = "first_version")]
    version: BatchVersion,
    cursor: Option<Cursor>,
    floor: UnixMs,
    rejected: Vec<String>,
    collector_time: UnixMs,
    #[serde(default)]
    boot_id: Option<String>,
    listing: Option<NodeSlurmState>,
    #[serde(default)]
    report_again_soon: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    acknowledged_faults: Vec<(ProblemId, i64)>,
}
encode!(Ack as AckV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "NodeSlurmState")]
struct NodeSlurmStateV1 {
    available: bool,
    reason_since: Option<UnixMs>,
    #[serde(default)]
    reason: Option<String>,
    runs: Vec<ListedRun>,
    #[serde(default)]
    ended: Option<Vec<ListedRun>>,
    site: Option<SlurmSettings>,
}
encode!(NodeSlurmState as NodeSlurmStateV1);

fn to_base64<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// The first release sent no version.
fn first_version() -> BatchVersion {
    BatchVersion::FIRST
}

/// Sums that are about to be stored. If the list has more of them than this release knows, the row
/// cannot be read, and so the collector keeps it whole for later.
#[derive(Deserialize)]
#[serde(try_from = "Vec<i64>")]
struct StorableSums(Usage);

impl TryFrom<Vec<i64>> for StorableSums {
    type Error = &'static str;

    fn try_from(sums: Vec<i64>) -> Result<Self, Self::Error> {
        if sums.iter().skip(Usage::FIELDS).any(|sum| *sum != 0) {
            return Err("it has a metric that this release does not know: upgrade the collector");
        }
        Ok(Self(Usage::from(sums)))
    }
}

fn read_sums<'de, D: Deserializer<'de>>(input: D) -> Result<Usage, D::Error> {
    Ok(StorableSums::deserialize(input)?.0)
}

fn read_hold_sums<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(Peaks, Usage)>, D::Error> {
    let holds = Vec::<(Peaks, StorableSums)>::deserialize(input)?;
    Ok(holds.into_iter().map(|(peaks, sums)| (peaks, sums.0)).collect())
}

fn read_outside_sums<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<(String, Owner, Usage)>, D::Error> {
    let rows = Vec::<(String, Owner, StorableSums)>::deserialize(input)?;
    Ok(rows.into_iter().map(|(model, owner, sums)| (model, owner, sums.0)).collect())
}
