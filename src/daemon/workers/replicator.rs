//! Sends the collector what it lacks, batch by batch. It reads only what is committed, so the
//! recording never waits for it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::accounting::timekeeper::MAX_SKEW;
use crate::daemon::engine::Event;
use crate::model::replication::{Ack, Batch, BatchVersion, Cursor};
use crate::model::{Millis, NodeStatus, UnixMs};
use crate::query::service::DaemonState;
use crate::store::{NameTaken, NodeEpoch, Store};
use crate::sys::clock::Clock;

const READ_DEADLINE: Duration = Duration::from_secs(15);

/// The two parties between which the replicator stands.
pub trait Parties {
    fn health(&self) -> DaemonState;
    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack>;
    fn tell_engine(&mut self, signal: Event);
}

/// Where the collector wants the next batch to begin.
#[derive(Clone)]
struct Position {
    cursor: Cursor,
    /// The collector has the time before this from an earlier stream.
    floor: UnixMs,
}

pub struct Replicator {
    store: Store,
    clock: Box<dyn Clock>,
    interval: Millis,
    /// Unknown at the start and after a failure. The next batch then only asks for it.
    position: Option<Position>,
    /// The tokens of the streams under earlier names that need no more sending.
    finished: BTreeSet<String>,
    /// An older collector would take a batch under an earlier name for a node that is back in service.
    collector_knows_former_names: bool,
}

impl Replicator {
    pub fn new(store: Store, clock: Box<dyn Clock>, interval: Millis) -> Self {
        Self {
            store,
            clock,
            interval,
            position: None,
            finished: BTreeSet::new(),
            collector_knows_former_names: false,
        }
    }

    pub fn send_all(&mut self, parties: &mut impl Parties) -> Result<()> {
        let mut sent = self.send_current_epoch(parties);
        if sent.is_ok() && self.collector_knows_former_names {
            sent = self.send_former_epochs(parties);
        }
        if sent.is_err() {
            self.position = None;
            // The collector may be restored from a backup before it answers again.
            self.finished.clear();
        }
        sent
    }

    fn send_current_epoch(&mut self, parties: &mut impl Parties) -> Result<()> {
        loop {
            let batch =
                self.store.read(READ_DEADLINE, None, || self.current_batch(&parties.health()))?;
            let ack = parties.send_to_collector(&batch)?;
            self.position = self.position_in(&ack)?;
            self.collector_knows_former_names = ack.version > BatchVersion::FIRST;
            let Some(Position { cursor, .. }) = &self.position else {
                parties.tell_engine(Event::NewStream(batch.token));
                return Ok(());
            };
            let now = self.clock.both();
            let lead = parties.health().time.timebase.at(now.boot) - ack.collector_time;
            parties.tell_engine(Event::Pushed(Ok((Box::new(ack), now.wall))));
            ensure!(
                lead.abs() <= MAX_SKEW,
                "its records are dated {:+.0} s off the collector's time. See `sgpu doctor` on both",
                lead.as_seconds()
            );
            if is_last(&batch, cursor) {
                return Ok(());
            }
        }
    }

    /// A renamed node still owes the collector what it recorded under its old name.
    fn send_former_epochs(&mut self, parties: &mut impl Parties) -> Result<()> {
        let mut epochs = self.store.read(READ_DEADLINE, None, || self.store.epochs())?;
        epochs.pop();
        for epoch in epochs {
            if self.finished.contains(&epoch.token) {
                continue;
            }
            match self.send_former_epoch(&epoch, parties) {
                Err(error) if NameTaken::is_told_in(&format!("{error:#}")) => tracing::warn!(
                    "what this machine recorded as {} stays here, since another machine has that name",
                    epoch.node
                ),
                sent => sent?,
            }
            self.finished.insert(epoch.token);
        }
        Ok(())
    }

    fn send_former_epoch(&self, epoch: &NodeEpoch, parties: &mut impl Parties) -> Result<()> {
        let mut position = None;
        loop {
            let read = || self.batch(epoch, position.as_ref(), &NodeStatus::default());
            let batch =
                Batch { is_former_name: true, ..self.store.read(READ_DEADLINE, None, read)? };
            position = self.position_in(&parties.send_to_collector(&batch)?)?;
            // With no position, another copy of this disk has carried that stream on.
            if position.as_ref().is_none_or(|position| is_last(&batch, &position.cursor)) {
                return Ok(());
            }
        }
    }

    /// None if the collector has a history of this stream that is not ours.
    fn position_in(&self, ack: &Ack) -> Result<Option<Position>> {
        let Some(cursor) = ack.cursor.clone() else { return Ok(None) };
        let is_ours = self.store.read(READ_DEADLINE, None, || self.store.has_made(&cursor))?;
        Ok(is_ours.then_some(Position { cursor, floor: ack.floor }))
    }

    fn current_batch(&self, health: &DaemonState) -> Result<Batch> {
        let epoch = self.store.epochs()?.pop().context("nothing is recorded yet")?;
        let mut status = health.status();
        status.runs = self.store.recent(&epoch)?;
        status.faults = Vec::new();
        status.gpus.iter_mut().for_each(|gpu| gpu.details = Default::default());
        Ok(Batch {
            private: health.private,
            ..self.batch(&epoch, self.position.as_ref(), &status)?
        })
    }

    fn batch(
        &self,
        epoch: &NodeEpoch,
        from: Option<&Position>,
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

/// True if the collector has taken this batch, and no more are waiting.
fn is_last(batch: &Batch, acknowledged: &Cursor) -> bool {
    batch.changes.as_ref().is_some_and(|changes| !changes.more && changes.to == *acknowledged)
}
