//! Sends the collector what it lacks, batch by batch. It reads only what is committed, so the
//! recording never waits for it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::accounting::timekeeper::MAX_SKEW;
use crate::daemon::engine::Event;
use crate::daemon::job_log;
use crate::model::replication::{Ack, Batch, BatchVersion, Cursor};
use crate::model::{Millis, NodeStatus, UnixMs};
use crate::query::service::DaemonState;
use crate::store::{NameTaken, NodeEpoch, Store};
use crate::sys::clock::Clock;

const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// The replicator's connections to the rest of the daemon and to the collector.
pub trait Peers {
    fn state(&self) -> DaemonState;
    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack>;
    fn send_to_engine(&mut self, event: Event);
}

/// Where the collector wants the next batch to begin.
#[derive(Clone)]
struct ResumePoint {
    cursor: Cursor,
    /// The collector has the time before this from an earlier epoch.
    floor: UnixMs,
}

pub struct Replicator {
    store: Store,
    clock: Box<dyn Clock>,
    interval: Millis,
    /// This is `None` at the start and after a failure. The next batch then only asks for it.
    resume_point: Option<ResumePoint>,
    /// The tokens of the epochs under earlier names that need no more sending.
    finished: BTreeSet<String>,
    /// An older collector would take a batch under an earlier name to mean that a node of that
    /// name is back in service.
    collector_knows_former_names: bool,
}

impl Replicator {
    pub fn new(store: Store, clock: Box<dyn Clock>, interval: Millis) -> Self {
        Self {
            store,
            clock,
            interval,
            resume_point: None,
            finished: BTreeSet::new(),
            collector_knows_former_names: false,
        }
    }

    pub fn send_all(&mut self, peers: &mut impl Peers) -> Result<()> {
        let mut sent = self.send_current_epoch(peers);
        if sent.is_ok() && self.collector_knows_former_names {
            sent = self.send_former_epochs(peers);
        }
        if sent.is_err() {
            self.resume_point = None;
            // The collector may be restored from a backup before it answers again.
            self.finished.clear();
        }
        sent
    }

    fn send_current_epoch(&mut self, peers: &mut impl Peers) -> Result<()> {
        loop {
            let batch =
                self.store.read(READ_TIMEOUT, None, || self.current_batch(&peers.state()))?;
            let ack = send(&batch, peers)?;
            self.resume_point = self.resume_point_in(&ack)?;
            self.collector_knows_former_names = ack.version > BatchVersion::FIRST;
            let Some(ResumePoint { cursor, .. }) = &self.resume_point else {
                peers.send_to_engine(Event::EpochDiverged { token: batch.token });
                return Ok(());
            };
            let now = self.clock.both();
            let lead = peers.state().time.timebase.at(now.boot) - ack.collector_time;
            peers.send_to_engine(Event::BatchAcknowledged {
                ack: Box::new(ack),
                received_at: now.boot,
            });
            ensure!(
                lead.abs() <= MAX_SKEW,
                "the time in its records is {} the collector's. Run `sgpu doctor` on both",
                lead.to_lead_text()
            );
            if is_caught_up(&batch, cursor) {
                return Ok(());
            }
        }
    }

    /// A renamed node still owes the collector what it recorded under its old name.
    fn send_former_epochs(&mut self, peers: &mut impl Peers) -> Result<()> {
        let mut epochs = self.store.read(READ_TIMEOUT, None, || self.store.epochs())?;
        // The last epoch is the current one.
        epochs.pop();
        for epoch in epochs {
            if self.finished.contains(&epoch.token) {
                continue;
            }
            match self.send_former_epoch(&epoch, peers) {
                Err(error) if NameTaken::matches_message(&format!("{error:#}")) => tracing::warn!(
                    "what this machine recorded as {} stays here, since another machine has that \
                     name",
                    epoch.node
                ),
                sent => sent?,
            }
            self.finished.insert(epoch.token);
        }
        Ok(())
    }

    fn send_former_epoch(&self, epoch: &NodeEpoch, peers: &mut impl Peers) -> Result<()> {
        let mut resume_point = None;
        loop {
            let read = || self.batch(epoch, resume_point.as_ref(), &NodeStatus::default());
            let batch =
                Batch { is_former_name: true, ..self.store.read(READ_TIMEOUT, None, read)? };
            resume_point = self.resume_point_in(&send(&batch, peers)?)?;
            // If there is no resume point, another copy of this disk has continued that epoch.
            if resume_point
                .as_ref()
                .is_none_or(|resume_point| is_caught_up(&batch, &resume_point.cursor))
            {
                return Ok(());
            }
        }
    }

    /// Returns `None` if the collector has a history of this epoch that is not this node's.
    fn resume_point_in(&self, ack: &Ack) -> Result<Option<ResumePoint>> {
        let Some(cursor) = ack.cursor.clone() else { return Ok(None) };
        let is_ours =
            self.store.read(READ_TIMEOUT, None, || self.store.has_issued_cursor(&cursor))?;
        Ok(is_ours.then_some(ResumePoint { cursor, floor: ack.floor }))
    }

    fn current_batch(&self, state: &DaemonState) -> Result<Batch> {
        let epoch = self.store.epochs()?.pop().context("nothing is recorded yet")?;
        let mut status = state.status();
        status.runs = self.store.recent(&epoch)?;
        status.faults = Vec::new();
        for gpu in &mut status.gpus {
            gpu.details = Default::default();
        }
        Ok(Batch {
            private: state.private,
            ..self.batch(&epoch, self.resume_point.as_ref(), &status)?
        })
    }

    fn batch(
        &self,
        epoch: &NodeEpoch,
        from: Option<&ResumePoint>,
        status: &NodeStatus,
    ) -> Result<Batch> {
        let changes = from.map(|from| self.store.changes(epoch, from.cursor.clone(), from.floor));
        Ok(Batch {
            version: BatchVersion::CURRENT,
            changes: changes.transpose()?,
            status: serde_json::value::to_raw_value(status)?,
            boot_id: self.clock.boot_id(),
            cards: status.gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect(),
            start: epoch.known.start,
            samples_from: epoch.samples_from,
            interval: self.interval,
            token: epoch.token.clone(),
            cluster: epoch.cluster.clone(),
            node: epoch.node.clone(),
            private: None,
            is_former_name: false,
        })
    }
}

fn send(batch: &Batch, peers: &mut impl Peers) -> Result<Ack> {
    let jobs = job_log::sending(batch);
    let result = peers.send_to_collector(batch);
    let end = batch.changes.as_ref().map(|changes| &changes.to);
    match &result {
        Ok(ack) if ack.cursor.as_ref() == end => jobs.acknowledged(),
        Ok(_) => jobs.not_acknowledged(&"it expects the batch to begin at another change"),
        Err(error) => jobs.not_acknowledged(error),
    }
    result
}

/// Returns true if the collector has taken this batch, and no more are waiting.
fn is_caught_up(batch: &Batch, acknowledged: &Cursor) -> bool {
    batch.changes.as_ref().is_some_and(|changes| !changes.more && changes.to == *acknowledged)
}
