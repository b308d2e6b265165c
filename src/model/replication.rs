//! What a node sends to the collector, and what it hears back. Each row is a whole state, never an
//! increment, so that sending it again does no harm. Readers ignore fields that they do not know.

use serde_json::value::RawValue;

use super::{
    Capacity, Device, GpuUuid, HardwareEvent, Job, ListedRun, Millis, Peaks, Record, RecordId,
    RecordedProcess, SeriesKey, SlurmSettings, Span, Uid, UnixMs, Uptime, Usage, number,
};

number! {
    /// Says which sums and kinds of row a batch may hold.
    BatchVersion(u32)
}

impl BatchVersion {
    pub const FIRST: Self = Self(1);
    /// Raise this in each release that adds a sum, a field or a kind of row or event. A collector
    /// refuses a higher version, so the node keeps those records until the collector is upgraded.
    pub const CURRENT: Self = Self(2);
}

/// How far the collector has a node's numbered changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The start of the daemon that sent it. A node restored from a backup uses numbers again,
    /// but not this.
    pub life: String,
    pub seq: i64,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub version: BatchVersion,
    pub token: String,
    pub cluster: String,
    pub node: String,
    pub boot_id: Option<String>,
    /// Its cards, by which a node that was wiped is told from another machine of its name.
    pub cards: Vec<GpuUuid>,
    /// The node's first record, and its oldest sample.
    pub start: UnixMs,
    pub samples_from: UnixMs,
    /// The longest that the node will wait before its next batch.
    pub interval: Millis,
    /// What its Slurm says of `PrivateData`.
    pub private: Option<bool>,
    /// None in a daemon's first batch, which asks where to begin.
    pub changes: Option<Changes>,
    /// A [`super::NodeStatus`].
    pub status: Box<RawValue>,
    /// The node has been renamed, and this is what it recorded before. The stream ends with it.
    pub is_former_name: bool,
}

#[derive(Clone, Debug)]
pub struct Changes {
    pub from: Cursor,
    pub to: Cursor,
    /// More are waiting.
    pub more: bool,
    /// Each is a [`ReplicatedRow`], read on its own so that a bad one spoils no other.
    pub rows: Vec<Box<RawValue>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReplicatedRow {
    Device(Device),
    Uptime(Uptime),
    Processes(Vec<RecordedProcess>),
    Event(HardwareEvent),
    /// With what is booked to each of its holds.
    Record {
        record: Box<Record>,
        booked: Vec<(Peaks, Usage)>,
    },
    NoRecord(RecordId),
    /// A wrong clock misdated the node's ledger, samples, uptime, processes and events from this
    /// moment on. The collector forgets them, and later rows bring them again.
    Withdrawn(UnixMs),
    Quarter(QuarterHour),
    /// All the samples of a span.
    Samples {
        span: Span,
        chunks: Vec<Chunk>,
    },
}

/// Whom time is booked to. An empty name is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    pub uid: Option<Uid>,
    pub user: String,
    pub account: String,
    pub partition: String,
}

impl From<&Job> for Owner {
    fn from(job: &Job) -> Self {
        let [user, account, partition] =
            [&job.user, &job.account, &job.partition].map(|name| name.clone().unwrap_or_default());
        Self { uid: job.uid, user, account, partition }
    }
}

/// One node's page of the ledger. The sums are by model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuarterHour {
    /// The quarter-hour, as far as it is booked.
    pub span: Span,
    pub held: Vec<LedgerEntry>,
    pub capacity: Vec<(String, Capacity)>,
    pub outside: Vec<(String, Owner, Usage)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LedgerEntry {
    pub record: RecordId,
    pub slot: u32,
    pub model: String,
    pub owner: Owner,
    pub peaks: Peaks,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub series: SeriesKey,
    pub start: UnixMs,
    pub samples: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ack {
    /// The highest version that the collector can store in full.
    pub version: BatchVersion,
    /// Where the next batch must begin. None if the node must start a new stream.
    pub cursor: Option<Cursor>,
    /// Earlier time is in an earlier stream of this node, and must not be sent.
    pub floor: UnixMs,
    /// Why rows were set aside.
    pub rejected: Vec<String>,
    pub collector_time: UnixMs,
    /// Of the collector's host, by which a node knows whether they share a clock.
    pub boot_id: Option<String>,
    /// None if the collector cannot ask this node's Slurm.
    pub listing: Option<NodeSlurmState>,
    /// The idle policy waits for fresh readings from this node.
    pub report_again_soon: bool,
}

/// What Slurm says of one node, as the collector asks it once for all of them.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSlurmState {
    pub available: bool,
    /// When it was drained or set down.
    pub reason_since: Option<UnixMs>,
    /// The runs that may hold its GPUs, with their StartTime, in order.
    pub runs: Vec<ListedRun>,
    /// Those that have ended and that Slurm still lists. An older collector does not send them.
    pub ended: Option<Vec<ListedRun>>,
    pub site: Option<SlurmSettings>,
}
