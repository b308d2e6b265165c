//! Passes the service's requests on to the daemon's threads.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::Result;

use super::engine::{self, Event};
use super::workers::container_scanner;
use super::workers::pusher::Nudge;
use crate::query::service::DaemonControl;

/// A query waits this long for the collector to take the node's newest records.
const QUERY_PUSH_TIMEOUT: Duration = Duration::from_millis(300);
/// A daemon that stops waits this long for the same.
const EXIT_PUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A send fails only if its thread has ended, and then there is nothing to wait for.
pub struct Control {
    pub engine: Sender<Event>,
    pub pusher: Sender<Nudge>,
    pub container_scanner: Sender<container_scanner::Nudge>,
}

impl Control {
    pub fn push_before_exit(&self) {
        self.push(Nudge::Last, EXIT_PUSH_TIMEOUT);
    }

    fn push(&self, request: fn(Sender<()>) -> Nudge, timeout: Duration) {
        let (done, pushed) = mpsc::channel();
        let _ = self.pusher.send(request(done));
        let _ = pushed.recv_timeout(timeout);
    }
}

impl DaemonControl for Control {
    fn refresh_readings(&self) {
        engine::freshen(&self.engine, false);
    }

    fn refresh_records(&self) {
        engine::freshen(&self.engine, true);
        self.push(Nudge::Freshen, QUERY_PUSH_TIMEOUT);
    }

    fn refresh_containers(&self) {
        container_scanner::freshen(&self.container_scanner);
    }

    fn set_gpus_released(&self, is_released: bool) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        let _ = self.engine.send(Event::Release(is_released, done));
        outcome.recv()?
    }

    fn report_damage(&self) {
        let _ = self.engine.send(Event::Damaged);
    }
}
