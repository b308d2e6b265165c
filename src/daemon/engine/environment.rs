//! Everything outside the recording loop that the loop reads or asks. The daemon passes in the
//! machine's own, and tests pass in theirs.

use std::sync::mpsc::Sender;

use tokio::sync::watch;

use crate::daemon::identity::Machine;
use crate::daemon::workers::slurm_poller::Question;
use crate::daemon::workers::{container_scanner, pusher};
use crate::gpu::{Reader, Round};
use crate::query::service::Health;
use crate::slurm::conf::Conf;
use crate::sys::clock::Clock;

pub struct Surroundings {
    pub clock: Box<dyn Clock>,
    pub gpus: Box<dyn GpuSource>,
    pub machine: Machine,
    pub conf: Conf,
    /// The year and month of Slurm's release.
    pub slurm_version: Option<(u32, u32)>,
    pub questions: Sender<Question>,
    /// Asks for a reading of the controller's clock.
    pub slurm_clock: Sender<()>,
    pub pusher: Sender<pusher::Nudge>,
    pub container_scanner: Sender<container_scanner::Nudge>,
    pub health: watch::Sender<Health>,
}

/// Where readings come from. [`Reader`] describes each method.
pub trait GpuSource: Send {
    fn poll(&mut self, edge: bool) -> Round;
    fn has_tried(&self) -> bool;
    fn problems(&self) -> Vec<String>;
    fn stop(&mut self) -> bool;
}

impl GpuSource for Reader {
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
