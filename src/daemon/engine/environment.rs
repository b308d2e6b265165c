//! Everything outside the recording loop that the loop depends on. The daemon passes in the
//! real clock, GPUs and threads, and the simulation passes in its own.

use std::sync::mpsc::Sender;

use tokio::sync::watch;

use crate::daemon::identity::Machine;
use crate::daemon::workers::container_scanner::ScanRequest;
use crate::daemon::workers::pusher::PushRequest;
use crate::daemon::workers::slurm_poller::PollRequest;
use crate::gpu::{GpuReader, PollReason, Round};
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
    pub slurm_polls: Sender<PollRequest>,
    /// Each message asks for one reading of the controller's clock.
    pub slurm_clock: Sender<()>,
    pub pusher: Sender<PushRequest>,
    pub container_scanner: Sender<ScanRequest>,
    pub state_publisher: watch::Sender<DaemonState>,
}

/// Where readings come from. [`GpuReader`] describes each method.
pub trait GpuSource: Send {
    fn poll(&mut self, reason: PollReason) -> Round;
    fn has_tried(&self) -> bool;
    fn problems(&self) -> Vec<String>;
    fn stop(&mut self) -> bool;
}

impl GpuSource for GpuReader {
    fn poll(&mut self, reason: PollReason) -> Round {
        Self::poll(self, reason)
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
