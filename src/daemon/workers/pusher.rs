//! The thread that decides when the node's changes go to the collector.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use super::replicator::{Parties, Replicator};
use crate::api::client::CollectorClient;
use crate::config::Config;
use crate::daemon::engine::{self, Event};
use crate::model::Millis;
use crate::model::replication::{Ack, Batch};
use crate::query::service::DaemonState;
use crate::store::{DbLocation, Store};
use crate::sys::clock::SystemClock;
use crate::sys::exec;
use crate::wire::v1::routes::PUSH;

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
    replicator: Replicator,
    interval: Millis,
    connections: Connections,
}

struct Connections {
    collector: Arc<CollectorClient>,
    health: watch::Receiver<DaemonState>,
    engine: Sender<Event>,
    is_hurried: bool,
}

impl Pusher {
    pub fn new(
        config: &Config,
        collector: Arc<CollectorClient>,
        health: watch::Receiver<DaemonState>,
        engine: Sender<Event>,
    ) -> Result<Self> {
        let store = Store::open_read_only(&DbLocation::of_node(config))?;
        let interval = config.collector.interval;
        Ok(Self {
            replicator: Replicator::new(store, Box::new(SystemClock), interval),
            interval,
            connections: Connections { collector, health, engine, is_hurried: false },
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
                None => engine::freshen(&self.connections.engine, true),
                Some(Nudge::Last(_)) => {}
                Some(_) if failed => continue,
                Some(Nudge::Freshen(_)) if last.elapsed() < FRESH_ENOUGH => continue,
                Some(_) => std::thread::sleep(LEAST_GAP.saturating_sub(last.elapsed())),
            }
            let answered: Vec<Nudge> = nudge.into_iter().chain(nudges.try_iter()).collect();
            let is_node = self.connections.health.borrow().is_node;
            let pushed =
                if is_node { self.replicator.send_all(&mut self.connections) } else { Ok(()) };
            (last, failed) = (Instant::now(), pushed.is_err());
            let regular = self.interval.to_duration().mul_f64(0.8 + 0.2 * fastrand::f64());
            due = last
                + if failed {
                    Duration::from_millis(fastrand::u64(RETRY_MS)).min(regular)
                } else if self.connections.is_hurried {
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
                self.connections.tell_engine(Event::Pushed(Err(format!("{error:#}"))));
            }
        }
    }
}

impl Parties for Connections {
    fn health(&self) -> DaemonState {
        self.health.borrow().clone()
    }

    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack> {
        let ack: Ack = exec::wait(self.collector.post(PUSH, batch, None, DEADLINE))?;
        self.is_hurried = ack.report_again_soon;
        Ok(ack)
    }

    fn tell_engine(&mut self, signal: Event) {
        let _ = self.engine.send(signal);
    }
}
