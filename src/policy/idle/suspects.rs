//! Finds the runs that the idle policy should look at, from the nodes' last status.

use std::collections::BTreeMap;

use crate::model::query::Live;
use crate::model::{GpuStatus, Millis, NodeStatus, RawJobId, Run};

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

/// Each run that has a measured GPU, with the time for which all such have been at 0%.
pub fn suspects(live: &Live) -> Vec<(Millis, &Run)> {
    let mut statuses = BTreeMap::new();
    for report in &live.nodes {
        statuses
            .extend(report.status.iter().map(|status| ((&report.cluster, &report.node), status)));
    }
    let mut suspects = Vec::new();
    for run in live.runs.iter().map(|each| &each.run) {
        let own = run.recorded_nodes.iter().filter_map(|node| statuses.get(&(&run.cluster, node)));
        let gpus = own.flat_map(|status| measured_gpus(status, run.job.raw_id));
        suspects.extend(gpus.map(|(_, zero_for)| (zero_for, run)).min_by_key(|each| each.0));
    }
    suspects
}
