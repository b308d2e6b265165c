//! Passes the query service's requests on to the daemon's threads.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::Result;

use super::engine::{self, Event, RefreshScope};
use super::workers::container_scanner::{self, ScanRequest};
use super::workers::pusher::PushRequest;
use crate::model::health::ProblemId;
use crate::query::service::DaemonControl;

/// A query waits this long for the collector to take the node's newest records.
const QUERY_PUSH_TIMEOUT: Duration = Duration::from_millis(300);
/// A daemon that is stopping waits this long for the collector to take its last records.
const EXIT_PUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A send fails only if its thread has ended, and then there is nothing to wait for.
pub struct Control {
    pub engine: Sender<Event>,
    pub pusher: Sender<PushRequest>,
    pub container_scanner: Sender<ScanRequest>,
}

impl Control {
    pub fn push_before_exit(&self) {
        self.push(|done| PushRequest::BeforeExit { done }, EXIT_PUSH_TIMEOUT);
    }

    fn push(&self, request: fn(Sender<()>) -> PushRequest, timeout: Duration) {
        let (done, pushed) = mpsc::channel();
        let _ = self.pusher.send(request(done));
        let _ = pushed.recv_timeout(timeout);
    }
}

impl DaemonControl for Control {
    fn refresh_readings(&self) {
        engine::refresh(&self.engine, RefreshScope::Readings);
    }

    fn refresh_records(&self) {
        engine::refresh(&self.engine, RefreshScope::ReadingsAndLedger);
        self.push(|done| PushRequest::ForQuery { done }, QUERY_PUSH_TIMEOUT);
    }

    fn refresh_containers(&self) {
        container_scanner::refresh(&self.container_scanner);
    }

    fn set_gpus_released(&self, is_released: bool) -> Result<()> {
        let (done, result) = mpsc::channel();
        let event =
            if is_released { Event::ReleaseGpus { done } } else { Event::ResumeGpus { done } };
        let _ = self.engine.send(event);
        result.recv()?
    }

    fn acknowledge_faults(&self, faults: Vec<(ProblemId, i64)>) -> Result<()> {
        let (done, finished) = mpsc::channel();
        let _ = self.engine.send(Event::AcknowledgeFaults { faults, done });
        Ok(finished.recv()?)
    }

    fn report_damage(&self) {
        let _ = self.engine.send(Event::DatabaseDamaged);
    }
}
