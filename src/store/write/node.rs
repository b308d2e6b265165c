//! What is stored of a node apart from its runs: its stream, devices, uptime, processes and faults.

use anyhow::Result;

use crate::model::{Device, EpochId, HardwareEvent, Millis, RecordedProcess, Span, UnixMs, Uptime};
use crate::store::Store;
use crate::store::replication::journal::Change;
use crate::store::sql::row::{columns, params};

pub(in crate::store) const STREAM: &str =
    "id, token, cluster, node, created_ms, start_ms, end_ms, samples_from_ms";
const DEVICE: &str = "id, uuid, parent, gpu_instance, compute_instance, gpu_index, minor, model, memory_mib, share_ppm, managed, start_ms, end_ms";
const PROCESS: &str = "device, pid, start_ms, end_ms, uid, user_name, name, job, memory_peak_mib";
const EVENT: &str = "device, start_ms, end_ms, kind, value, count";

/// One life of one node's database.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeEpoch {
    pub id: EpochId,
    pub token: String,
    pub cluster: String,
    pub node: String,
    pub created: UnixMs,
    /// From the node's first record to the end of what is booked.
    pub known: Span,
    /// Earlier samples have expired.
    pub samples_from: UnixMs,
}
columns!(NodeEpoch {
    id: EpochId,
    token: String,
    cluster: String,
    node: String,
    created: UnixMs,
    known: Span,
    samples_from: UnixMs
});

impl NodeEpoch {
    /// An adopted job that began before this has a wrong StartTime.
    pub fn earliest_adoption(&self) -> UnixMs {
        self.created - Millis(400 * Millis::DAY.0)
    }

    pub fn new_token() -> String {
        uuid::Uuid::new_v4().to_string()
    }

    /// A node's own stream, in a new database.
    pub fn new(cluster: String, node: String, now: UnixMs) -> Self {
        let token = Self::new_token();
        Self {
            id: EpochId(1),
            token,
            cluster,
            node,
            created: now,
            known: Span::new(now, now),
            samples_from: UnixMs::EPOCH,
        }
    }
}

impl Store {
    pub fn epochs(&self) -> Result<Vec<NodeEpoch>> {
        self.db.all(&format!("SELECT {STREAM} FROM stream ORDER BY id"), &[])
    }

    /// Gives the stream a new id.
    pub(in crate::store) fn add_epoch(&self, epoch: NodeEpoch) -> Result<NodeEpoch> {
        let id =
            self.db.insert("stream", STREAM.trim_start_matches("id, "), &params![epoch][1..])?;
        Ok(NodeEpoch { id, ..epoch })
    }

    pub fn put_epoch(&self, epoch: &NodeEpoch) -> Result<()> {
        self.db.upsert("stream", "id", STREAM, &params![epoch])
    }

    pub fn devices(&self, epoch: EpochId) -> Result<Vec<Device>> {
        self.db.all(
            &format!("SELECT {DEVICE} FROM device WHERE stream = ? ORDER BY id"),
            &params![epoch],
        )
    }

    pub fn put_device(&self, epoch: EpochId, device: &Device) -> Result<()> {
        self.note(Change::Device, device.id)?;
        self.db.upsert(
            "device",
            "stream, id",
            &format!("stream, {DEVICE}"),
            &params![epoch, device],
        )
    }

    pub fn uptime(&self, epoch: EpochId, span: Span) -> Result<Vec<Uptime>> {
        let sql = "SELECT start_ms, end_ms, available FROM uptime WHERE stream = ? AND end_ms >= ? AND start_ms < ? ORDER BY start_ms";
        self.db.all(sql, &params![epoch, span])
    }

    pub fn put_uptime(&self, epoch: EpochId, uptime: &Uptime) -> Result<()> {
        self.note(Change::Uptime, uptime.span.start)?;
        self.db.upsert(
            "uptime",
            "stream, start_ms",
            "stream, start_ms, end_ms, available",
            &params![epoch, uptime],
        )
    }

    pub(in crate::store) fn processes(
        &self,
        epoch: EpochId,
        span: Span,
    ) -> Result<Vec<RecordedProcess>> {
        // The `+ 0` keeps the planner on the index of end times, since most spans are recent.
        let sql = format!(
            "SELECT {PROCESS} FROM process WHERE stream = ? AND end_ms >= ? AND start_ms + 0 < ?"
        );
        self.db.all(&sql, &params![epoch, span])
    }

    pub(in crate::store) fn processes_from(
        &self,
        epoch: EpochId,
        start: UnixMs,
    ) -> Result<Vec<RecordedProcess>> {
        self.db.all(
            &format!("SELECT {PROCESS} FROM process WHERE stream = ? AND start_ms = ?"),
            &params![epoch, start],
        )
    }

    pub fn put_processes<'a>(
        &self,
        epoch: EpochId,
        processes: impl IntoIterator<Item = &'a RecordedProcess>,
    ) -> Result<()> {
        let mut rows = Vec::new();
        for process in processes {
            self.note(Change::Processes, process.seen.start)?;
            rows.extend(params![epoch, process]);
        }
        self.db.upsert(
            "process",
            "stream, start_ms, device, pid",
            &format!("stream, {PROCESS}"),
            &rows,
        )
    }

    /// The events of a hold that lasted for a span.
    pub(in crate::store) fn events(
        &self,
        epoch: EpochId,
        span: Span,
    ) -> Result<Vec<HardwareEvent>> {
        let sql = format!(
            "SELECT {EVENT} FROM event WHERE stream = ? AND end_ms >= ? AND start_ms >= ? AND start_ms < ? ORDER BY end_ms"
        );
        self.db.all(&sql, &params![epoch, span.start, span])
    }

    pub(in crate::store) fn events_after(
        &self,
        epoch: EpochId,
        from: UnixMs,
    ) -> Result<Vec<HardwareEvent>> {
        let sql = format!("SELECT {EVENT} FROM event WHERE stream = ? AND end_ms >= ?");
        self.db.all(&sql, &params![epoch, from])
    }

    pub(in crate::store) fn events_until(
        &self,
        epoch: EpochId,
        end: UnixMs,
    ) -> Result<Vec<HardwareEvent>> {
        self.db.all(
            &format!("SELECT {EVENT} FROM event WHERE stream = ? AND end_ms = ?"),
            &params![epoch, end],
        )
    }

    pub fn put_event(&self, epoch: EpochId, event: &HardwareEvent) -> Result<()> {
        self.note(Change::Events, event.between.end)?;
        self.db.upsert(
            "event",
            "stream, end_ms, device, kind, value",
            &format!("stream, {EVENT}"),
            &params![epoch, event],
        )
    }
}
