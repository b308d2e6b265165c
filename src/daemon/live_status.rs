//! The last readings, with who holds each device and whose its processes are, for the live views.

use super::gpu_processes::GpuProcesses;
use crate::accounting::mapping::GpuMap;
use crate::accounting::reading_buffer::ReadingBuffer;
use crate::accounting::reconciler::RunReconciler;
use crate::accounting::run_evidence::RunEvidence;
use crate::host::container::ContainerRegistry;
use crate::model::{Activity, Device, GpuStatus, Holder, JobId, Metric, Millis, UnixMs};

/// Work on a device this soon after a run has left it may still be that run's.
const AFTERMATH: Millis = Millis::seconds(10);
/// With no process to show for it, less is no sign of use.
const NOTABLE_PERCENT: f64 = 5.0;

pub struct LiveStatus<'a> {
    pub map: GpuMap<'a>,
    pub reconciler: &'a RunReconciler,
    pub watch: &'a GpuProcesses,
    pub registry: &'a ContainerRegistry,
    pub trace: &'a ReadingBuffer,
    pub now: UnixMs,
}

impl LiveStatus<'_> {
    pub fn complete(&self, card: &mut GpuStatus) {
        let device = |gpu: &GpuStatus| self.map.inventory.find(&gpu.uuid.as_ref()?.0);
        let places: Vec<_> = [&*card]
            .into_iter()
            .chain(&card.instances)
            .map(|gpu| (gpu.instance, device(gpu)))
            .collect();
        for process in card.processes.iter_mut().flatten() {
            let device = places
                .iter()
                .find(|(instance, _)| *instance == process.instance)
                .and_then(|(_, device)| *device);
            if let Some((known, origin)) =
                device.and_then(|device| self.watch.process(device.id, process.pid))
            {
                let run = self
                    .reconciler
                    .tracks()
                    .filter(|track| Some(track.job.raw_id) == known.job)
                    .last();
                process.job = run.map(|track| track.job.shown_id()).or(known.job.map(JobId::Plain));
                (process.name, process.uid, process.user) =
                    (known.name.clone(), known.uid, known.user.clone());
                (process.container, process.origin) = (origin.cgroup_id.clone(), origin.clone());
                self.registry
                    .container_of(origin)
                    .iter()
                    .for_each(|container| process.enter(container));
            }
        }
        if card.instances.is_empty() {
            device(card).into_iter().for_each(|device| self.place(card, device));
        }
        for instance in &mut card.instances {
            device(instance).into_iter().for_each(|device| self.place(instance, device));
        }
    }

    fn place(&self, gpu: &mut GpuStatus, device: &Device) {
        // A hold on an unidentified device may be here.
        let claims = |track: &RunEvidence, unsure: bool| {
            track.holds.iter().any(|hold| hold.device.map_or(unsure, |id| id == device.id))
        };
        let holders = self
            .reconciler
            .tracks()
            .filter(|track| track.is_open() && claims(track, false))
            .map(|track| {
                let holder = track.holder(self.now);
                Holder { is_in_doubt: holder.is_in_doubt || self.watch.has_stray(track), ..holder }
            });
        gpu.holders = holders.collect();
        gpu.is_held = !gpu.holders.is_empty();
        gpu.slurm_index = self.map.index_of(device.id);
        gpu.zero_for = self.trace.zero_for(device.id, self.now);
        gpu.processes_listed = self.watch.listed_during(device.id);
        // A poll that follows another closely has no new means.
        let latest = |metric: Metric| self.trace.latest(device.id, metric, self.now);
        (gpu.activity, gpu.utilization_percent) =
            (Activity::of(latest), gpu.utilization_percent.or(latest(Metric::Utilization)));

        let is_recent = |track: &RunEvidence| {
            !track.void && track.end().is_none_or(|end| self.now - end.at < AFTERMATH)
        };
        let is_claimed =
            self.reconciler.tracks().any(|track| is_recent(track) && claims(track, true));
        gpu.in_other_use = !is_claimed
            && (self.watch.is_used(device.id) || gpu.utilization_percent >= Some(NOTABLE_PERCENT));
    }
}
