//! Everything outside the recording loop that the loop reads or asks. The daemon passes in the
//! machine's own, and tests pass in theirs.

use std::sync::mpsc::Sender;

use tokio::sync::watch;

use crate::daemon::identity::Machine;
use crate::daemon::workers::slurm_poller::PollRequest;
use crate::daemon::workers::{container_scanner, pusher};
use crate::gpu::{GpuReader, Round};
use crate::query::service::DaemonState;
use crate::slurm::conf::SlurmConf;
use crate::sys::clock::Clock;

pub struct Environment {
    pub clock: Box<dyn Clock>,
    pub gpus: Box<dyn GpuSource>,
    pub machine: Machine,
    pub conf: SlurmConf,
    /// The year and month of Slurm's release.
    pub slurm_version: Option<(u32, u32)>,
    pub questions: Sender<PollRequest>,
    /// Asks for a reading of the controller's clock.
    pub slurm_clock: Sender<()>,
    pub pusher: Sender<pusher::Nudge>,
    pub container_scanner: Sender<container_scanner::Nudge>,
    pub health: watch::Sender<DaemonState>,
}

/// Where readings come from. [`GpuReader`] describes each method.
pub trait GpuSource: Send {
    fn poll(&mut self, edge: bool) -> Round;
    fn has_tried(&self) -> bool;
    fn problems(&self) -> Vec<String>;
    fn stop(&mut self) -> bool;
}

impl GpuSource for GpuReader {
    fn poll(&mut self, edge: bool) -> Round {
        Self::poll(self, edge)
    }

    fn has_tried(&self) -> bool {
        Self::has_tried(self)
    }

    fn problems(&self) -> Vec<String> {
        Self::problems(self)
    }

    fn stop(&mut self) -> bool {
        Self::stop(self)
    }
}
