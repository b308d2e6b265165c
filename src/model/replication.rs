//! The messages between a node and the collector. Each row is a whole state, never an increment, so
//! sending it again does no harm. Readers ignore fields that they do not know.

use serde_json::value::RawValue;

use super::fault::Fault;
use super::health::ProblemId;
use super::{
    Capacity, Device, GpuUuid, HardwareEvent, Job, ListedRun, Millis, Peaks, Record, RecordId,
    RecordedProcess, SeriesKey, SlurmSettings, Span, Uid, UnixMs, Uptime, Usage, number,
};

number! {
    /// The version of a batch, which says which sums and kinds of row the batch may hold.
    BatchVersion(u32)
}

impl BatchVersion {
    pub const FIRST: Self = Self(1);
    /// Raise this in each release that adds a sum, a field or a kind of row or event. A collector
    /// refuses a higher version, so the node keeps those records until the collector is upgraded.
    pub const CURRENT: Self = Self(2);
}

/// A position in a node's numbered changes. The collector has every change up to that position.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// An id for the start of the daemon that sent the changes. A node that is restored from a
    /// backup uses the same sequence numbers again, but never the same id.
    pub daemon_start_id: String,
    /// The sequence number of the last change.
    pub seq: i64,
}

/// One message from a node to the collector, with the node's new changes and its current status.
#[derive(Clone, Debug)]
pub struct Batch {
    pub version: BatchVersion,
    /// The id of the node's epoch, which is one incarnation of its database.
    pub token: String,
    pub cluster: String,
    pub node: String,
    pub boot_id: Option<String>,
    /// The UUIDs of the node's cards. They let the collector tell a node whose database was wiped
    /// from another machine with the same name.
    pub cards: Vec<GpuUuid>,
    /// The time of the node's first record.
    pub start: UnixMs,
    /// The time of the oldest sample that the node still has.
    pub samples_from: UnixMs,
    /// The longest time that the node will wait before it sends its next batch.
    pub interval: Millis,
    /// Whether the node's Slurm makes jobs private with `PrivateData`. It is None until Slurm has
    /// answered.
    pub private: Option<bool>,
    /// The new rows. A daemon's first batch has None here, and only asks where to begin.
    pub changes: Option<Changes>,
    /// The node's current [`super::NodeStatus`], as JSON.
    pub status: Box<RawValue>,
    /// True if the node has been renamed and this batch holds what it recorded under its old name.
    /// The epoch of the old name ends with these changes.
    pub is_former_name: bool,
}

/// The rows that changed on a node between two cursors.
#[derive(Clone, Debug)]
pub struct Changes {
    pub from: Cursor,
    pub to: Cursor,
    /// True if the node has more changes that did not fit in this batch.
    pub more: bool,
    /// Each row is a [`ReplicatedRow`] as JSON. They are parsed one by one, so that a bad row does
    /// not spoil the others.
    pub rows: Vec<Box<RawValue>>,
}

/// One item of a node's data, in the form in which the collector receives it.
#[derive(Clone, Debug, PartialEq)]
pub enum ReplicatedRow {
    Device(Device),
    Uptime(Uptime),
    Processes(Vec<RecordedProcess>),
    Event(HardwareEvent),
    Fault(Box<Fault>),
    /// A node's record of a run, with the peaks and sums of each of its holds.
    Record {
        record: Box<Record>,
        hold_sums: Vec<(Peaks, Usage)>,
    },
    /// The node has deleted this record.
    NoRecord(RecordId),
    /// A wrong clock misdated the node's ledger, samples, uptime, processes and events from this
    /// moment on. The collector forgets them, and later rows bring them again.
    Withdrawn(UnixMs),
    Quarter(QuarterHour),
    /// All the samples that the node has for a span of time.
    Samples {
        span: Span,
        chunks: Vec<Chunk>,
    },
}

/// The names to which GPU time is booked. An empty name means unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    pub uid: Option<Uid>,
    pub user: String,
    pub account: String,
    pub partition: String,
    /// Only the ledger's owners have a QOS and a type. Those of the first release have neither.
    pub qos: String,
    pub gpu_type: String,
}

impl From<&Job> for Owner {
    fn from(job: &Job) -> Self {
        let [user, account, partition] =
            [&job.user, &job.account, &job.partition].map(|name| name.clone().unwrap_or_default());
        Self { uid: job.uid, user, account, partition, ..Self::default() }
    }
}

/// One node's ledger for one quarter-hour. The sums are split by GPU model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuarterHour {
    /// The part of the quarter-hour that has been accounted so far.
    pub span: Span,
    pub held: Vec<LedgerEntry>,
    /// The capacity of each GPU model.
    pub capacity: Vec<(String, Capacity)>,
    /// The use outside Slurm, by GPU model and owner.
    pub outside: Vec<(String, Owner, Usage)>,
}

/// The sums of one hold in one quarter-hour.
#[derive(Clone, Debug, PartialEq)]
pub struct LedgerEntry {
    pub record: RecordId,
    /// The position of the hold in its record's list of holds.
    pub slot: u32,
    pub model: String,
    pub owner: Owner,
    pub peaks: Peaks,
    pub usage: Usage,
}

/// Consecutive samples of one series, encoded as the store keeps them.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub series: SeriesKey,
    pub start: UnixMs,
    pub samples: Vec<u8>,
}

/// The collector's reply to a [`Batch`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ack {
    /// The highest version that the collector can store in full.
    pub version: BatchVersion,
    /// Where the next batch must begin. It is None if the node must start a new epoch.
    pub cursor: Option<Cursor>,
    /// The node must not send anything from before this time, because an earlier epoch of the node
    /// covers it.
    pub floor: UnixMs,
    /// The reasons for which the collector set rows of the batch aside.
    pub rejected: Vec<String>,
    pub collector_time: UnixMs,
    /// The boot id of the collector's host. It tells the node whether the two share a clock.
    pub boot_id: Option<String>,
    /// What Slurm says about this node. It is None if the collector cannot ask this node's Slurm.
    pub listing: Option<NodeSlurmState>,
    /// True if the idle policy is waiting for fresh readings from this node.
    pub report_again_soon: bool,
    /// The node's open faults that an admin has acknowledged, and how many occurrences of each.
    pub acknowledged_faults: Vec<(ProblemId, i64)>,
}

/// What Slurm says about one node. The collector asks Slurm once for all the nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSlurmState {
    /// True if Slurm can give the node to jobs.
    pub available: bool,
    /// The time at which the node was drained or set down.
    pub reason_since: Option<UnixMs>,
    /// Why it was. An older collector does not send this.
    pub reason: Option<String>,
    /// The runs that may hold the node's GPUs, with their StartTime, in sorted order.
    pub runs: Vec<ListedRun>,
    /// The runs that have ended and that Slurm still lists. An older collector does not send them.
    pub ended: Option<Vec<ListedRun>>,
    /// The cluster's Slurm settings, if the collector has read them.
    pub site: Option<SlurmSettings>,
}
