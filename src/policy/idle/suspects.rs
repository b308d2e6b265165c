//! Finds the runs that the idle policy should look at, from the nodes' last status.

use std::collections::BTreeMap;

use crate::config::Idle;
use crate::model::query::Live;
use crate::model::{GpuStatus, Job, Millis, NodeStatus, RawJobId, Run};

/// The job's GPUs on one node that are being measured, each with its time at 0% under this job.
pub fn measured_gpus(
    status: &NodeStatus,
    job: RawJobId,
) -> impl Iterator<Item = (&GpuStatus, Millis)> {
    status.devices().filter_map(move |gpu| {
        let holder = gpu.holders.iter().find(|holder| holder.raw_id == job)?;
        Some((gpu, gpu.zero_for?.min(holder.running_for)))
    })
}

/// Returns each run that has a measured GPU, with the time for which all its measured GPUs have
/// been at 0%. The run that has been idle longest comes first.
pub fn suspects(live: &Live) -> Vec<(Millis, &Run)> {
    let mut statuses = BTreeMap::new();
    for report in &live.nodes {
        if let Some(status) = &report.status {
            statuses.insert((&report.cluster, &report.node), status);
        }
    }
    let mut suspects = Vec::new();
    for run in live.runs.iter().map(|live_run| &live_run.run) {
        let nodes =
            run.recorded_nodes.iter().filter_map(|node| statuses.get(&(&run.cluster, node)));
        let gpus = nodes.flat_map(|status| measured_gpus(status, run.job.raw_id));
        if let Some(zero_for) = gpus.map(|(_, zero_for)| zero_for).min() {
            suspects.push((zero_for, run));
        }
    }
    suspects.sort_by_key(|(zero_for, _)| std::cmp::Reverse(*zero_for));
    suspects
}

/// False if no action can be due for this job, whatever its samples and past actions show.
pub fn may_be_due(settings: &Idle, job: &Job, zero_for: Millis) -> bool {
    // Without Slurm's StartTime a run has no key under which an action could be stored.
    settings.warn_after.is_some_and(|after| zero_for >= after) && job.slurm_start.is_some()
}
