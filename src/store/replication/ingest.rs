//! The collector's side of replication. A batch is taken only if it begins where the last ended,
//! so one that is repeated, late or early changes nothing.

use anyhow::Result;

use super::contacts::Contact;
use super::validate::parse_row;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::model::replication::{Ack, Batch, BatchVersion, Changes, QuarterHour, ReplicatedRow};
use crate::model::{GpuUuid, RawJobId, Span, UnixMs};
use crate::store::sql::db::BadValue;
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};

/// Nodes of every release recognise this error by the words that `matches_message` looks for.
#[derive(Debug, thiserror::Error)]
#[error(
    "another machine already reports as node {node} of cluster {cluster}: give this one its own \
     `cluster` or `node`, or run `sgpu admin retire {node}` if it replaces that one"
)]
pub struct NameTaken {
    node: String,
    cluster: String,
}

impl NameTaken {
    /// True if a collector's refusal, which reaches a node as text, is this one.
    pub fn matches_message(refusal: &str) -> bool {
        refusal.contains("another machine already reports as node")
    }
}

/// What to do with a row that cannot be stored because of its values.
#[derive(Clone, Copy, PartialEq)]
enum OnBadRow {
    /// Fail the whole transaction. This is the fast way, since it needs no savepoint for each row.
    Fail,
    /// Keep the row in the `rejected` table, and go on.
    SetAside,
}

/// A batch that has been written, but whose transaction may yet fail.
struct WrittenBatch {
    ack: Ack,
    /// The jobs whose records were stored. They are collected only while debug logging is on.
    jobs: Vec<RawJobId>,
}

impl WrittenBatch {
    /// Call it once the transaction has been committed.
    fn log_commit(self, batch: &Batch) -> Ack {
        for job in self.jobs {
            tracing::debug!("job {job}: committed from node {}", batch.node.escape_debug());
        }
        self.ack
    }
}

impl Store {
    /// Stores several batches in one commit. If one of them is at fault, each gets a commit of its
    /// own, and bad rows are set aside. Returns one result for each batch.
    pub fn ingest(&self, batches: &[Batch], now: UnixMs) -> Result<Vec<Result<Ack>>> {
        let write = |batch: &Batch, on_bad_row: OnBadRow| -> Result<WrittenBatch> {
            let mut jobs = Vec::new();
            let ack = self.write_batch(batch, now, on_bad_row, &mut jobs)?;
            Ok(WrittenBatch { ack, jobs })
        };
        let all_together: Result<Vec<WrittenBatch>> =
            self.write(|| batches.iter().map(|batch| write(batch, OnBadRow::Fail)).collect());
        let mut acks = Vec::new();
        match all_together {
            Ok(written) => {
                for (written, batch) in written.into_iter().zip(batches) {
                    acks.push(Ok(written.log_commit(batch)));
                }
            }
            Err(error) if error.is::<BadValue>() || error.is::<NameTaken>() => {
                tracing::debug!("storing each batch on its own, since one has failed: {error:#}");
                for batch in batches {
                    let written = self.write(|| write(batch, OnBadRow::SetAside));
                    acks.push(written.map(|written| written.log_commit(batch)));
                }
            }
            Err(error) => return Err(error),
        }
        Ok(acks)
    }

    fn write_batch(
        &self,
        batch: &Batch,
        now: UnixMs,
        on_bad_row: OnBadRow,
        jobs: &mut Vec<RawJobId>,
    ) -> Result<Ack> {
        let (mut epoch, mut contact) = match self.contact(&batch.token)? {
            Some(known) => known,
            None => self.register(batch, now)?,
        };
        let mut ack = Ack {
            version: BatchVersion::CURRENT,
            floor: contact.floor,
            collector_time: now,
            ..Ack::default()
        };
        if contact.replaced {
            return Ok(ack);
        }
        ack.acknowledged_faults = self.acknowledged_faults(epoch.id)?;
        let changes = batch.changes.as_ref().filter(|changes| changes.from == contact.cursor);
        if changes.is_some() && (epoch.cluster != batch.cluster || epoch.node != batch.node) {
            // The node has corrected a name that it had guessed.
            let floor = self.take_over_name(batch, now)?;
            epoch.cluster.clone_from(&batch.cluster);
            epoch.node.clone_from(&batch.node);
            if floor > contact.floor {
                // These rows were made for the old floor, so the node must make them again.
                contact.floor = floor;
                self.put_epoch(&epoch)?;
                self.put_contact(epoch.id, &contact)?;
                return Ok(Ack { floor, cursor: Some(contact.cursor), ..ack });
            }
        }
        if let Some(changes) = changes {
            if batch.samples_from > epoch.known.end || epoch.known.is_empty() {
                epoch.samples_from = epoch.samples_from.max(batch.samples_from);
            }
            let start = batch.start.max(contact.floor);
            let end = if epoch.known.is_empty() { start } else { epoch.known.end.max(start) };
            epoch.known = Span::new(start, end);
            ack.rejected = self.write_rows(&mut epoch, changes, now, on_bad_row, jobs)?;
            self.put_epoch(&epoch)?;
            contact.cursor.clone_from(&changes.to);
        }
        // A batch that does not begin at the cursor may be an old one, whose readings are stale.
        if changes.is_some() || (batch.changes.is_none() && !batch.is_former_name) {
            contact.note_batch(batch, now);
            self.put_contact(epoch.id, &contact)?;
            self.db.upsert(
                "status",
                "stream",
                "stream, readings",
                &params![epoch.id, batch.status.get()],
            )?;
        }
        if batch.is_former_name && changes.is_some_and(|changes| !changes.more) {
            contact.closed = epoch.known.end;
            self.close_epoch(&epoch, &contact)?;
        }
        Ok(Ack { cursor: Some(contact.cursor), ..ack })
    }

    /// A node that was wiped or restored starts a new epoch, which counts from where the last ends.
    fn register(&self, batch: &Batch, now: UnixMs) -> Result<(NodeEpoch, Contact)> {
        let contact = Contact { floor: self.take_over_name(batch, now)?, ..Contact::default() };
        let start = batch.start.max(contact.floor);
        let epoch = NodeEpoch {
            token: batch.token.clone(),
            ..NodeEpoch::new(batch.cluster.clone(), batch.node.clone(), start)
        };
        let epoch = self.add_epoch(epoch)?;
        self.put_contact(epoch.id, &contact)?;
        Ok((epoch, contact))
    }

    /// Closes the epoch that has had the batch's node and cluster name so far, and returns the end
    /// of its time. Fails if that epoch seems to belong to another machine that is still in use.
    fn take_over_name(&self, batch: &Batch, now: UnixMs) -> Result<UnixMs> {
        let mut floor = UnixMs::EPOCH;
        for (old, mut last) in self.contacts_of(&batch.node, Some(&batch.cluster))? {
            let cards: Vec<GpuUuid> =
                self.devices(old.id)?.into_iter().filter_map(|device| device.uuid).collect();
            let has_other_cards = !cards.is_empty()
                && !batch.cards.is_empty()
                && !batch.cards.iter().any(|card| cards.contains(card));
            let is_another_host_reporting = last.is_reporting(now) && last.boot_id != batch.boot_id;
            let is_in_service = last.closed == UnixMs::NEVER;
            if is_another_host_reporting
                || (is_in_service && (has_other_cards || batch.is_former_name))
            {
                return Err(
                    NameTaken { node: batch.node.clone(), cluster: batch.cluster.clone() }.into()
                );
            }
            let end = if old.known.is_empty() { last.floor } else { old.known.end };
            // The node accounts for the time since then itself, unless it was retired.
            let end = if last.closed < UnixMs::NEVER { last.closed.max(end) } else { end };
            // Records that a wrong clock dated in the future must not hide what happens until then.
            let end = if end > now + MAX_SKEW { now } else { end };
            floor = floor.max(end);
            last.closed = end;
            last.replaced = true;
            self.close_epoch(&old, &last)?;
        }
        Ok(floor)
    }

    /// Returns the reason for each row that was set aside.
    fn write_rows(
        &self,
        epoch: &mut NodeEpoch,
        changes: &Changes,
        now: UnixMs,
        on_bad_row: OnBadRow,
        jobs: &mut Vec<RawJobId>,
    ) -> Result<Vec<String>> {
        let received_until = epoch.known.end;
        let quarters_from = self.quarters_from()?;
        // The earlier version of such a quarter-hour has expired, so it cannot be subtracted from
        // the sums by day. Storing the new version would count that time twice.
        let is_final = |quarter: &QuarterHour| {
            quarter.span.start < quarters_from && quarter.span.end <= received_until
        };
        let logs_jobs = tracing::enabled!(tracing::Level::DEBUG);
        let mut reasons = Vec::new();
        for text in &changes.rows {
            let mut write = || -> Result<Option<RawJobId>> {
                let row = parse_row(text).map_err(|error| BadValue(format!("{error:#}")))?;
                let job = match &row {
                    ReplicatedRow::Quarter(quarter) if is_final(quarter) => return Ok(None),
                    ReplicatedRow::Record { record, .. } => Some(record.job.raw_id),
                    _ => None,
                };
                self.write_row(epoch, row)?;
                Ok(job)
            };
            let written = match on_bad_row {
                OnBadRow::Fail => write(),
                OnBadRow::SetAside => self.db.attempt(write),
            };
            match written {
                Ok(Some(job)) if logs_jobs => jobs.push(job),
                Ok(_) => {}
                Err(error) if on_bad_row == OnBadRow::SetAside && error.is::<BadValue>() => {
                    self.clear_cache();
                    let row = params![epoch.id, now, error.to_string(), text.get()];
                    self.db.append("rejected", "stream, seen_ms, reason, content", &row)?;
                    reasons.push(error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
        Ok(reasons)
    }

    pub(in crate::store) fn write_row(
        &self,
        epoch: &mut NodeEpoch,
        row: ReplicatedRow,
    ) -> Result<()> {
        match row {
            ReplicatedRow::Device(device) => self.put_device(epoch.id, &device),
            ReplicatedRow::Uptime(uptime) => self.put_uptime(epoch.id, &uptime),
            ReplicatedRow::Processes(processes) => self.put_processes(epoch.id, &processes),
            ReplicatedRow::Event(event) => self.put_event(epoch.id, &event),
            ReplicatedRow::Fault(fault) => self.put_fault(epoch.id, &fault),
            ReplicatedRow::Record { record, hold_sums } => {
                self.put_record(epoch, &record, Some(&hold_sums))
            }
            ReplicatedRow::Withdrawn(from) => {
                epoch.known.end = epoch.known.end.min(from).max(epoch.known.start);
                self.withdraw(epoch, from)
            }
            ReplicatedRow::NoRecord(id) => self.remove_record(epoch.id, id),
            ReplicatedRow::Samples { span, chunks } => self.put_chunks(epoch.id, span, &chunks),
            ReplicatedRow::Quarter(quarter) => {
                self.put_quarter(epoch, &quarter)?;
                epoch.known.end = epoch.known.end.max(quarter.span.end);
                Ok(())
            }
        }
    }
}
