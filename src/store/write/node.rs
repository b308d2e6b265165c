//! Writes and reads what is stored of a node apart from its runs: its epochs, devices, uptime,
//! processes and hardware events.

use anyhow::Result;

use crate::model::{Device, EpochId, HardwareEvent, Millis, RecordedProcess, Span, UnixMs, Uptime};
use crate::store::Store;
use crate::store::replication::journal::Change;
use crate::store::sql::row::{columns, params};

pub(in crate::store) const EPOCH_COLUMNS: &str =
    "id, token, cluster, node, created_ms, start_ms, end_ms, samples_from_ms";
pub(in crate::store) const DEVICE: &str = "id, uuid, parent, gpu_instance, compute_instance, gpu_index, vendor, minor, \
    model, gpu_type, memory_mib, share_ppm, shared_power, managed, start_ms, end_ms";
const PROCESS: &str = "device, pid, start_ms, end_ms, uid, user_name, name, job, memory_peak_mib";
pub(in crate::store) const UPTIME: &str = "start_ms, end_ms, available, reason";
pub(in crate::store) const EVENT: &str = "device, start_ms, end_ms, kind, value, count";

/// One incarnation of a node's database. A node that is wiped, restored or renamed
/// begins a new one.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeEpoch {
    pub id: EpochId,
    /// Identifies the epoch to the collector, which gives it an `id` of its own.
    pub token: String,
    pub cluster: String,
    pub node: String,
    pub created: UnixMs,
    /// The time from the node's first record to the end of what has been accounted.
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

    /// Makes a node's first epoch, for a new database.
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
        self.db.all(&format!("SELECT {EPOCH_COLUMNS} FROM stream ORDER BY id"), &[])
    }

    /// Stores an epoch under a new id, and returns it with that id.
    pub(in crate::store) fn add_epoch(&self, epoch: NodeEpoch) -> Result<NodeEpoch> {
        // The id is the first column. It is left out, so that the database chooses it.
        let id = self.db.insert(
            "stream",
            EPOCH_COLUMNS.trim_start_matches("id, "),
            &params![epoch][1..],
        )?;
        Ok(NodeEpoch { id, ..epoch })
    }

    pub fn put_epoch(&self, epoch: &NodeEpoch) -> Result<()> {
        self.db.upsert("stream", "id", EPOCH_COLUMNS, &params![epoch])
    }

    pub fn devices(&self, epoch: EpochId) -> Result<Vec<Device>> {
        self.db.all(
            &format!("SELECT {DEVICE} FROM device WHERE stream = ? ORDER BY id"),
            &params![epoch],
        )
    }

    pub fn put_device(&self, epoch: EpochId, device: &Device) -> Result<()> {
        self.note_change(Change::Device, device.id)?;
        self.db.upsert(
            "device",
            "stream, id",
            &format!("stream, {DEVICE}"),
            &params![epoch, device],
        )
    }

    pub fn uptime(&self, epoch: EpochId, span: Span) -> Result<Vec<Uptime>> {
        let sql = format!(
            "SELECT {UPTIME} FROM uptime WHERE stream = ? AND end_ms >= ? AND start_ms < ? \
             ORDER BY start_ms"
        );
        self.db.all(&sql, &params![epoch, span])
    }

    pub fn put_uptime(&self, epoch: EpochId, uptime: &Uptime) -> Result<()> {
        self.note_change(Change::Uptime, uptime.span.start)?;
        self.db.upsert(
            "uptime",
            "stream, start_ms",
            &format!("stream, {UPTIME}"),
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
            self.note_change(Change::Processes, process.seen.start)?;
            rows.extend(params![epoch, process]);
        }
        self.db.upsert(
            "process",
            "stream, start_ms, device, pid",
            &format!("stream, {PROCESS}"),
            &rows,
        )
    }

    /// Returns the events that count for a hold which lasted for this span.
    pub(in crate::store) fn events(
        &self,
        epoch: EpochId,
        span: Span,
    ) -> Result<Vec<HardwareEvent>> {
        let sql = format!(
            "SELECT {EVENT} FROM event WHERE stream = ? AND end_ms >= ? AND start_ms >= ? \
             AND start_ms < ? ORDER BY end_ms"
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
        self.note_change(Change::Events, event.between.end)?;
        self.db.upsert(
            "event",
            "stream, end_ms, device, kind, value",
            &format!("stream, {EVENT}"),
            &params![epoch, event],
        )
    }
}
