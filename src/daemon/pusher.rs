//! The thread that sends the node's changes to the collector. It reads only what is committed, so
//! the recording never waits for it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::engine::{self, Signal};
use crate::api::PUSH;
use crate::api::client::Collector;
use crate::api::service::Health;
use crate::clock;
use crate::config::Config;
use crate::exec;
use crate::model::{Ack, Batch, Cursor, Millis, UnixMs};
use crate::store::{Place, Store};

const DEADLINE: Duration = Duration::from_secs(15);
/// A burst of hooks, or of users' questions, is one batch.
const LEAST_GAP: Duration = Duration::from_millis(250);
const FRESH_ENOUGH: Duration = Duration::from_secs(1);
const RETRY_MS: std::ops::Range<u64> = 2000..8000;
/// Between batches, while the collector asks for fresh readings.
const HURRIED: Duration = Duration::from_secs(1);

pub enum Nudge {
    /// A run has started or ended.
    News,
    /// A question waits for the collector to have what this node has.
    Freshen(Sender<()>),
    /// The daemon is stopping.
    Last(Sender<()>),
}

pub struct Pusher {
    collector: Arc<Collector>,
    store: Store,
    interval: Millis,
    health: watch::Receiver<Health>,
    engine: Sender<Signal>,
    /// Where the collector wants the next batch to begin, and its floor.
    place: Option<(Cursor, UnixMs)>,
    is_hurried: bool,
}

impl Pusher {
    pub fn new(
        config: &Config,
        collector: Arc<Collector>,
        health: watch::Receiver<Health>,
        engine: Sender<Signal>,
    ) -> Result<Self> {
        let store = Store::open_read_only(&Place::of_node(config))?;
        Ok(Self {
            collector,
            store,
            interval: config.collector.interval,
            health,
            engine,
            place: None,
            is_hurried: false,
        })
    }

    pub fn run(mut self, nudges: &Receiver<Nudge>) {
        let (mut due, mut last, mut failed) = (Instant::now(), Instant::now(), false);
        loop {
            let nudge = match nudges.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return,
                nudge => nudge.ok(),
            };
            match nudge {
                None => engine::freshen(&self.engine, true),
                Some(Nudge::Last(_)) => {}
                Some(_) if failed => continue,
                Some(Nudge::Freshen(_)) if last.elapsed() < FRESH_ENOUGH => continue,
                Some(_) => std::thread::sleep(LEAST_GAP.saturating_sub(last.elapsed())),
            }
            let answered: Vec<Nudge> = nudge.into_iter().chain(nudges.try_iter()).collect();
            let is_node = self.health.borrow().is_node;
            let pushed = if is_node { self.push_all() } else { Ok(()) };
            (last, failed) = (Instant::now(), pushed.is_err());
            let regular = self.interval.to_duration().mul_f64(0.8 + 0.2 * fastrand::f64());
            due = last
                + if failed {
                    Duration::from_millis(fastrand::u64(RETRY_MS)).min(regular)
                } else if self.is_hurried {
                    HURRIED.min(regular)
                } else {
                    regular
                };
            for nudge in answered {
                if let Nudge::Freshen(done) | Nudge::Last(done) = nudge {
                    let _ = done.send(());
                }
            }
            if let Err(error) = pushed {
                let _ = self.engine.send(Signal::Pushed(Err(format!("{error:#}"))));
            }
        }
    }

    fn push_all(&mut self) -> Result<()> {
        loop {
            let batch = self.store.read(DEADLINE, None, || self.batch())?;
            let ack: Ack = exec::wait(self.collector.post(PUSH, &batch, None, DEADLINE))?;
            self.is_hurried = ack.report_again_soon;
            let mut cursor = ack.cursor.clone();
            if let Some(theirs) = &cursor
                && !self.store.has_made(theirs)?
            {
                cursor = None;
            }
            self.place = cursor.clone().map(|cursor| (cursor, ack.floor));
            let Some(cursor) = cursor else {
                let _ = self.engine.send(Signal::NewStream(batch.token));
                return Ok(());
            };
            let _ = self.engine.send(Signal::Pushed(Ok((Box::new(ack), clock::wall()))));
            if batch.changes.is_some_and(|changes| !changes.more && changes.to == cursor) {
                return Ok(());
            }
        }
    }

    fn batch(&self) -> Result<Batch> {
        let stream = self.store.streams()?.pop().context("nothing is recorded yet")?;
        let health = self.health.borrow().clone();
        let (private, mut status) = (health.private, health.status());
        (status.runs, status.faults) = (self.store.recent(&stream)?, Vec::new());
        status.gpus.iter_mut().for_each(|gpu| gpu.details = Default::default());
        let changes =
            self.place.clone().map(|(cursor, floor)| self.store.changes(&stream, cursor, floor));
        Ok(Batch {
            changes: changes.transpose()?,
            status: serde_json::value::to_raw_value(&status)?,
            boot_id: clock::boot_id(),
            cards: status.gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect(),
            start: stream.known.start,
            samples_from: stream.samples_from,
            interval: self.interval,
            token: stream.token,
            cluster: stream.cluster,
            node: stream.node,
            private,
        })
    }
}
