//! The jobs that wait for GPUs in Slurm's queue, and why they wait.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use super::{BootMs, Millis, Share, Uid};

/// What some waiting jobs have in common. An empty name is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitKey {
    pub uid: Option<Uid>,
    pub user: String,
    pub account: String,
    /// A waiting job may name several partitions, with commas between them.
    pub partitions: String,
    /// The type of GPU that the jobs ask for. It is empty if any type will do.
    pub gpu_type: String,
    /// Slurm's reason, without details such as the names of nodes.
    pub reason: String,
}

/// How many jobs wait at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitingJobs {
    pub jobs: i64,
    /// The GPUs that they ask for together. Shards are left out, since their size is unknown.
    pub gpus: Share,
}

/// The jobs that waited when the whole queue was listed.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueListing {
    pub at: BootMs,
    pub waiting: BTreeMap<WaitKey, WaitingJobs>,
}

/// Sums of waiting. One hour of a job that asks for 8 GPUs is 1 job-hour and 8 GPU-hours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitTime {
    pub job_time: Millis,
    pub gpu_time: Millis,
}

impl AddAssign for WaitTime {
    fn add_assign(&mut self, other: Self) {
        self.job_time += other.job_time;
        self.gpu_time += other.gpu_time;
    }
}
