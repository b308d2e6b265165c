//! What is known of one run when the policy judges it. Moments are on the clocks of its nodes.
//! What was timed by another clock is given as an age.

use crate::model::{Device, Job, Millis, Sample, Span, UnixMs};

#[derive(Clone, Debug)]
pub struct IdleEvidence<'a> {
    /// As the nodes recorded it.
    pub job: &'a Job,
    /// One for each node that Slurm gave the job.
    pub nodes: Vec<NodeEvidence>,
    pub gpus: &'a [GpuHistory],
    pub other_work: &'a [OtherWork],
    /// Since when its GPUs seem to be at 0%. This only makes the job a suspect.
    pub zero_since: UnixMs,
    /// The readings must cover the time up to this moment.
    pub at: UnixMs,
    /// Anything that was read before this counts against cancelling, even if it is after `at`.
    pub until: UnixMs,
    pub warning: Option<Warning>,
    /// None until Slurm has been asked.
    pub slurm: Option<SlurmView>,
    /// None until a first judgement has found that the job should be cancelled.
    pub decision: Option<Decision>,
}

#[derive(Clone, Debug)]
pub struct NodeEvidence {
    pub name: String,
    /// The end of its stored readings. None if the node is silent, or behind with sending them.
    pub read_until: Option<UnixMs>,
    /// The unbroken time in which it could list the processes of all its GPUs. An older node
    /// does not report this.
    pub processes_listed: Option<Span>,
}

/// One GPU or MIG instance that the run holds. The samples are of the whole device, even where the
/// run holds only shards of it.
#[derive(Clone, Debug)]
pub struct GpuHistory {
    pub node: String,
    /// None if the node cannot tell for certain which device Slurm meant.
    pub device: Option<Device>,
    pub power_limit_watts: Option<f64>,
    /// In time order.
    pub samples: Vec<Sample>,
}

/// Work that may be the run's, on a GPU of its nodes that it does not hold.
#[derive(Clone, Debug)]
pub struct OtherWork {
    /// Such as `dgx1 GPU 7`.
    pub gpu: String,
    pub span: Span,
    /// False if no job held that GPU, and no process was seen that explains the work.
    pub is_own_process: bool,
}

/// The run's last warning under the present rules.
#[derive(Clone, Copy, Debug)]
pub struct Warning {
    pub age: Millis,
    /// None while its mail does not count as sent.
    pub sent_age: Option<Millis>,
}

/// What Slurm's controller has just said of the job.
#[derive(Clone, Debug)]
pub struct SlurmView {
    /// None if Slurm no longer lists it.
    pub job: Option<Job>,
    /// As squeue spells it. `Job::state` also takes STOPPED and others for running.
    pub state: String,
    /// It was given shards or an MPS share, which Slurm does not count as GPUs.
    pub has_part_of_gpu: bool,
    pub age: Millis,
}

#[derive(Clone, Copy, Debug)]
pub struct Decision {
    /// Each node must have read its GPUs after this.
    pub at: UnixMs,
    pub now: UnixMs,
}

/// Such as `dgx1 GPU 7`.
pub fn gpu_name(node: &str, device: &Device) -> String {
    match device.index {
        Some(_) => format!("{node} GPU {}", device.label()),
        None => format!("a GPU of {node}"),
    }
}
