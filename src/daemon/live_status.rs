//! Adds to the latest readings who holds each device and who owns each process, for the live views.

use super::gpu_processes::GpuProcesses;
use crate::accounting::mapping::GpuMap;
use crate::accounting::reading_buffer::ReadingBuffer;
use crate::accounting::reconciler::RunReconciler;
use crate::accounting::run_evidence::RunEvidence;
use crate::host::container::ContainerRegistry;
use crate::model::{
    Activity, Device, DeviceId, GpuStatus, Holder, JobId, LiveProcess, Metric, Millis, UnixMs,
};

/// Work on a device this soon after a run has left it may still be that run's.
const GRACE_AFTER_RUN: Millis = Millis::seconds(10);
/// A device with no process counts as being in use from this utilization on.
const MIN_USE_PERCENT: f64 = 5.0;

pub struct LiveStatus<'a> {
    pub map: GpuMap<'a>,
    pub reconciler: &'a RunReconciler,
    pub processes: &'a GpuProcesses,
    pub registry: &'a ContainerRegistry,
    pub readings: &'a ReadingBuffer,
    pub now: UnixMs,
}

impl LiveStatus<'_> {
    pub fn complete(&self, card: &mut GpuStatus) {
        let devices_by_instance: Vec<_> = std::iter::once(&*card)
            .chain(&card.instances)
            .map(|gpu| (gpu.instance, self.device_of(gpu)))
            .collect();
        for process in card.processes.iter_mut().flatten() {
            let found =
                devices_by_instance.iter().find(|(instance, _)| *instance == process.instance);
            if let Some((_, Some(device))) = found {
                self.add_owner(process, device.id);
            }
        }
        if card.instances.is_empty() {
            self.add_holders_and_use(card);
        }
        for instance in &mut card.instances {
            self.add_holders_and_use(instance);
        }
    }

    fn device_of(&self, gpu: &GpuStatus) -> Option<&Device> {
        self.map.inventory.find(&gpu.uuid.as_ref()?.0)
    }

    fn add_owner(&self, process: &mut LiveProcess, device: DeviceId) {
        let Some((known, origin)) = self.processes.process(device, process.pid) else { return };
        let run = self.reconciler.runs().filter(|run| Some(run.job.raw_id) == known.job).last();
        process.job = run.map(|run| run.job.shown_id()).or(known.job.map(JobId::Plain));
        process.name.clone_from(&known.name);
        process.uid = known.uid;
        process.user.clone_from(&known.user);
        process.container.clone_from(&origin.cgroup_id);
        process.origin = origin.clone();
        if let Some(container) = self.registry.container_of(origin) {
            process.enter(&container);
        }
    }

    fn add_holders_and_use(&self, gpu: &mut GpuStatus) {
        let Some(device) = self.device_of(gpu).map(|device| device.id) else { return };
        gpu.holders = self.holders(device);
        gpu.is_held = !gpu.holders.is_empty();
        gpu.slurm_index = self.map.index_of(device);
        gpu.zero_for = self.readings.zero_for(device, self.now);
        gpu.processes_listed = self.processes.listed_during(device);
        if gpu.is_lost {
            return;
        }
        // A poll that closely follows another has no new means, so these come from the buffer.
        let latest = |metric: Metric| self.readings.latest(device, metric, self.now);
        gpu.activity = Activity::of(latest);
        gpu.utilization_percent = gpu.utilization_percent.or(latest(Metric::Utilization));
        let is_used =
            self.processes.is_used(device) || gpu.utilization_percent >= Some(MIN_USE_PERCENT);
        gpu.in_other_use = is_used && !self.may_be_used_by_run(device);
    }

    fn holders(&self, device: DeviceId) -> Vec<Holder> {
        let mut holders = Vec::new();
        for run in self.reconciler.runs() {
            if run.is_open() && run.holds.iter().any(|hold| hold.device == Some(device)) {
                let mut holder = run.holder(self.now);
                holder.is_in_doubt |= self.processes.has_process_on_unheld_device(run);
                holders.push(holder);
            }
        }
        holders
    }

    fn may_be_used_by_run(&self, device: DeviceId) -> bool {
        let is_recent = |run: &RunEvidence| {
            !run.is_duplicate && run.end().is_none_or(|end| self.now - end.at < GRACE_AFTER_RUN)
        };
        // A hold whose device is not identified may be on this one.
        let may_hold = |run: &RunEvidence| {
            run.holds.iter().any(|hold| hold.device.is_none_or(|id| id == device))
        };
        self.reconciler.runs().any(|run| is_recent(run) && may_hold(run))
    }
}
