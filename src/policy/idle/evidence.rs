//! What is known about one run when the policy judges it. Times are on the clocks of the run's
//! nodes. Anything that another clock timed is given as an age.

use crate::model::{Device, Job, Millis, Sample, Span, UnixMs};

#[derive(Clone, Debug)]
pub struct IdleEvidence<'a> {
    /// The job as its nodes recorded it.
    pub job: &'a Job,
    /// There is one entry for each node that Slurm gave the job.
    pub nodes: Vec<NodeEvidence>,
    pub gpus: &'a [GpuHistory],
    pub other_work: &'a [OtherWork],
    /// The GPUs seem to have been at 0% since this time. That alone only makes the job a suspect.
    pub zero_since: UnixMs,
    /// The readings must cover the time up to this moment.
    pub at: UnixMs,
    /// Anything that was read before this counts against cancelling, even if it is after `at`.
    pub until: UnixMs,
    pub warning: Option<LastWarning>,
    /// This is None until Slurm has been asked.
    pub slurm: Option<SlurmView>,
    /// This is None until a first call of `decide` has found that the job should be cancelled.
    pub decision: Option<Decision>,
}

#[derive(Clone, Debug)]
pub struct NodeEvidence {
    pub name: String,
    /// The end of the node's stored readings. It is None if the node is silent, or is behind with
    /// sending them.
    pub read_until: Option<UnixMs>,
    /// The unbroken time in which the node could list the processes of all its GPUs. An older node
    /// does not report this.
    pub processes_listed: Option<Span>,
}

/// One GPU or MIG instance that the run holds. The samples are of the whole device, even where the
/// run holds only shards of it.
#[derive(Clone, Debug)]
pub struct GpuHistory {
    pub node: String,
    /// This is None if the node cannot tell for certain which device Slurm meant.
    pub device: Option<Device>,
    pub power_limit_watts: Option<f64>,
    /// The samples are in time order.
    pub samples: Vec<Sample>,
}

/// Work that may be the run's, on a GPU of its nodes that it does not hold.
#[derive(Clone, Debug)]
pub struct OtherWork {
    /// The GPU's name, such as `dgx1 GPU 7`.
    pub gpu: String,
    pub span: Span,
    /// False if no job held that GPU, and no process was seen that explains the work.
    pub is_own_process: bool,
}

/// The run's last warning under the present rules.
#[derive(Clone, Copy, Debug)]
pub struct LastWarning {
    pub age: Millis,
    /// The time since the email was sent. It is None while the email does not count as sent.
    pub sent_age: Option<Millis>,
}

/// What Slurm's controller has just reported about the job.
#[derive(Clone, Debug)]
pub struct SlurmView {
    /// This is None if Slurm no longer lists the job.
    pub job: Option<Job>,
    /// The state as squeue spells it. `Job::state` is not exact enough, since it also treats
    /// STOPPED and some other states as running.
    pub state: String,
    /// The job was given shards or an MPS share, which Slurm does not count as GPUs.
    pub has_part_of_gpu: bool,
    pub age: Millis,
}

/// The first decision to cancel, which fresh readings must then confirm.
#[derive(Clone, Copy, Debug)]
pub struct Decision {
    /// Each node must have read its GPUs after this.
    pub at: UnixMs,
    pub now: UnixMs,
}

/// Returns a name such as `dgx1 GPU 7`.
pub fn gpu_name(node: &str, device: &Device) -> String {
    match device.index {
        Some(_) => format!("{node} GPU {}", device.label()),
        None => format!("a GPU of {node}"),
    }
}
