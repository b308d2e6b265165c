//! The findings on processes that were where they should not be.

use std::collections::BTreeMap;

use super::{finding, gpu_name, is_amd};
use crate::model::{
    ContainerEngine, ContainerName, Device, Finding, HoldDetail, Millis, RecordedProcess, Run,
    RunDetail, Span, UnixMs,
};

/// A shorter overlap may be the end of the previous job, since Slurm's times are whole seconds.
const MIN_OVERLAP: Millis = Millis::seconds(2);

pub fn of(detail: &RunDetail) -> Vec<Finding> {
    let mut gpus_not_held: BTreeMap<String, &Device> = BTreeMap::new();
    for stray in &detail.strays {
        gpus_not_held.insert(gpu_name(&stray.node, Some(&stray.device)), &stray.device);
    }
    let mut findings: Vec<Finding> =
        gpus_not_held.iter().map(|(name, device)| gpu_not_held(name, device)).collect();
    for container in &detail.run.containers {
        if container.outlived_job {
            findings.push(container_outlived_job(container));
        }
    }
    findings.extend(detail.holds.iter().filter_map(|hold| foreign_process(&detail.run, hold)));
    findings
}

fn gpu_not_held(gpu: &str, device: &Device) -> Finding {
    let message = format!(
        "The job ran a process on {gpu}, which it does not hold. That work is not counted in the \
         job's figures."
    );
    let variable =
        if is_amd(Some(device)) { "ROCR_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" };
    let advice = format!(
        "Leave {variable} as Slurm sets it, and give a container only those GPUs. If the job \
         already does this, sgpu has this node's GPUs in the wrong order. Please ask your \
         cluster's admins to set `gpu_map`."
    );
    finding("gpu_not_held", message, &advice)
}

fn container_outlived_job(container: &ContainerName) -> Finding {
    let name = container.name.as_ref().unwrap_or(&container.id);
    let message = format!("Container {name} went on running after the job had ended.");
    let has_stop_command = container.engine <= ContainerEngine::Podman;
    let advice = if has_stop_command {
        format!(
            "Stop it with `{} stop {}`. In a job, run a container in the foreground, or use \
             `trap` to stop it when the job's script exits.",
            container.engine.word(),
            container.id
        )
    } else {
        "End the container's processes.".to_owned()
    };
    finding("container_outlived_job", message, &advice)
}

fn foreign_process(run: &Run, held: &HoldDetail) -> Option<Finding> {
    let is_shared = held.hold.share != held.device.as_ref().map(|device| device.share);
    let span = Span::new(run.start.at, run.end.map_or(UnixMs::NEVER, |end| end.at));
    let is_foreign = |process: &&RecordedProcess| match process.job {
        Some(job) => job != run.job.raw_id && !is_shared,
        None => process.name.is_some() && process.uid != run.job.uid,
    };
    let overlaps =
        held.processes.iter().filter(is_foreign).map(|process| process.seen.within(span).len());
    let max_overlap = overlaps.max().filter(|time| *time >= MIN_OVERLAP)?;
    let message = format!(
        "A process from outside this job was on {} for {}. It may have slowed the job, and \
         its work may be counted in the job's figures.",
        gpu_name(&held.node, held.device.as_ref()),
        max_overlap.to_text()
    );
    let advice = "Please tell your cluster's admins. They can keep other jobs off a GPU with \
                  ConstrainDevices=yes in cgroup.conf.";
    Some(finding("stranger_on_gpu", message, advice))
}
