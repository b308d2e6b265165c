//! The thread that decides when the node's changes go to the collector.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use super::replicator::{Peers, Replicator};
use crate::api::client::CollectorClient;
use crate::config::Config;
use crate::daemon::engine::{self, Event, RefreshScope};
use crate::model::Millis;
use crate::model::replication::{Ack, Batch};
use crate::query::service::DaemonState;
use crate::store::{DbLocation, Store};
use crate::sys::clock::SystemClock;
use crate::sys::exec;
use crate::wire::v1::routes::PUSH;

const TIMEOUT: Duration = Duration::from_secs(15);
/// Pushes are at least this far apart, so that a burst of hooks or queries causes only one.
const MIN_GAP: Duration = Duration::from_millis(250);
/// A query causes no push if the last one is more recent than this.
const FRESH_ENOUGH: Duration = Duration::from_secs(1);
const RETRY_MS: std::ops::Range<u64> = 2000..8000;
/// Pushes are this far apart while the collector asks for fresh readings.
const FAST_INTERVAL: Duration = Duration::from_secs(1);

/// A request that causes no push is dropped, which also ends the wait on its `done`.
pub enum PushRequest {
    /// Something has changed, such as a run that has started or ended.
    Changed,
    /// A query waits for the collector to have what this node has.
    ForQuery {
        done: Sender<()>,
    },
    BeforeExit {
        done: Sender<()>,
    },
}

pub struct Pusher {
    replicator: Replicator,
    interval: Millis,
    connections: Connections,
}

struct Connections {
    collector: Arc<CollectorClient>,
    state: watch::Receiver<DaemonState>,
    engine: Sender<Event>,
    wants_fresh_readings: bool,
}

impl Pusher {
    pub fn new(
        config: &Config,
        collector: Arc<CollectorClient>,
        state: watch::Receiver<DaemonState>,
        engine: Sender<Event>,
    ) -> Result<Self> {
        let store = Store::open_read_only(&DbLocation::of_node(config))?;
        let interval = config.collector.interval;
        Ok(Self {
            replicator: Replicator::new(store, Box::new(SystemClock), interval),
            interval,
            connections: Connections { collector, state, engine, wants_fresh_readings: false },
        })
    }

    pub fn run(mut self, requests: &Receiver<PushRequest>) {
        let mut next_push = Instant::now();
        let mut last_push = Instant::now();
        let mut has_failed = false;
        loop {
            let wait = next_push.saturating_duration_since(Instant::now());
            let first = match requests.recv_timeout(wait) {
                Ok(request) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            match first {
                None => engine::refresh(&self.connections.engine, RefreshScope::ReadingsAndLedger),
                Some(PushRequest::BeforeExit { .. }) => {}
                // After a failure, the next attempt waits for its time.
                Some(_) if has_failed => continue,
                Some(PushRequest::ForQuery { .. }) if last_push.elapsed() < FRESH_ENOUGH => {
                    continue;
                }
                Some(_) => std::thread::sleep(MIN_GAP.saturating_sub(last_push.elapsed())),
            }
            let answered: Vec<PushRequest> = first.into_iter().chain(requests.try_iter()).collect();
            let result = self.push();
            last_push = Instant::now();
            has_failed = result.is_err();
            next_push = last_push + self.delay_after(&result);
            for request in answered {
                if let PushRequest::ForQuery { done } | PushRequest::BeforeExit { done } = request {
                    let _ = done.send(());
                }
            }
            if let Err(error) = result {
                self.connections.send_to_engine(Event::PushFailed { reason: format!("{error:#}") });
            }
        }
    }

    fn push(&mut self) -> Result<()> {
        // A login host has nothing to send.
        let is_node = self.connections.state.borrow().is_node;
        if is_node { self.replicator.send_all(&mut self.connections) } else { Ok(()) }
    }

    /// The jitter keeps the nodes from all pushing at the same moment.
    fn delay_after(&self, result: &Result<()>) -> Duration {
        let regular = self.interval.to_duration().mul_f64(0.8 + 0.2 * fastrand::f64());
        if result.is_err() {
            Duration::from_millis(fastrand::u64(RETRY_MS)).min(regular)
        } else if self.connections.wants_fresh_readings {
            FAST_INTERVAL.min(regular)
        } else {
            regular
        }
    }
}

impl Peers for Connections {
    fn state(&self) -> DaemonState {
        self.state.borrow().clone()
    }

    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack> {
        let ack: Ack = exec::block_on(self.collector.post(PUSH, batch, None, TIMEOUT))?;
        self.wants_fresh_readings = ack.report_again_soon;
        Ok(ack)
    }

    fn send_to_engine(&mut self, event: Event) {
        let _ = self.engine.send(event);
    }
}
