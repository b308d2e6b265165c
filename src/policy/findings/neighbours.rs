//! The findings on processes that were where they should not be.

use std::collections::BTreeSet;

use super::{finding, place};
use crate::model::{
    ContainerEngine, Finding, HoldDetail, Millis, RecordedProcess, Run, RunDetail, Span, UnixMs,
};

/// Less may be a neighbour's last moment, since Slurm's times are whole seconds.
const LEAST_OVERLAP: Millis = Millis::seconds(2);

pub fn of(detail: &RunDetail) -> Vec<Finding> {
    let strays: BTreeSet<String> =
        detail.strays.iter().map(|stray| place(&stray.node, Some(&stray.device))).collect();
    let strays = strays.into_iter().map(|gpu| {
let message = format!("The job ran a process on {gpu}, which it does not hold. That work is not in its figures.");
let advice = "Leave CUDA_VISIBLE_DEVICES as Slurm sets it, and give a container only those GPUs. If the job does, sgpu's map of this node's GPUs is wrong, and an admin should set `gpu_map`.";
finding("gpu_not_held", message, advice, None)
});
    let outlived = detail.run.containers.iter().filter(|called| called.outlived_job).map(|called| {
 let message = format!("Container {} went on running after the job had ended.", called.name.as_ref().unwrap_or(&called.id));
 let advice = format!("Stop it with `{} stop {}`. In a job, run a container in the foreground, or stop it on exit with `trap`.", called.engine.word(), called.id);
 finding("container_outlived_job", message, if called.engine <= ContainerEngine::Podman { &advice } else { "End its processes." }, None)
 });
    strays
        .chain(outlived)
        .chain(detail.holds.iter().filter_map(|hold| foreign_process(&detail.run, hold)))
        .collect()
}

fn foreign_process(run: &Run, held: &HoldDetail) -> Option<Finding> {
    let shared = held.hold.share != held.device.as_ref().map(|device| device.share);
    let span = Span::new(run.start.at, run.end.map_or(UnixMs::NEVER, |end| end.at));
    let is_foreign = |process: &&RecordedProcess| match process.job {
        Some(job) => job != run.job.raw_id && !shared,
        None => process.name.is_some() && process.uid != run.job.uid,
    };
    let times =
        held.processes.iter().filter(is_foreign).map(|process| process.seen.within(span).len());
    let longest = times.max().filter(|time| *time >= LEAST_OVERLAP)?;
    let message = format!(
        "A process from outside this job was on {} for {}. It may have slowed the job, and raised its figures.",
        place(&held.node, held.device.as_ref()),
        longest.words()
    );
    Some(finding(
        "stranger_on_gpu",
        message,
        "Tell an admin. ConstrainDevices=yes in cgroup.conf keeps other jobs off a GPU.",
        None,
    ))
}
