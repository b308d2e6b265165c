//! Matches containers to the processes on the GPUs and to the jobs that hold them. This module does
//! no I/O and reads no clock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ContainerScan, FoundContainer, gpus};
use crate::model::{
    Container, ContainerName, GpuName, GpuStatus, Holder, JobId, LiveProcess, Mib, Millis,
    OwnerEvidence, Person, ProcessOrigin, Span, UnixMs, devices,
};

/// Slurm gives a job's start only to the second, and its hook may come later than that.
const START_TOLERANCE: Millis = Millis::seconds(1);

/// How long a job's containers get to stop.
pub const STOP_GRACE_PERIOD: Millis = Millis::seconds(5);

/// A run that is on this node, or recently was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalJob {
    pub holder: Holder,
    pub span: Span,
    pub gpus: Vec<GpuName>,
}

/// A container's job. It is remembered, because it cannot be worked out long after the job has
/// ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobBinding {
    pub job: LocalJob,
    #[serde(rename = "called")]
    pub identity: ContainerName,
    started: UnixMs,
    evidence: OwnerEvidence,
}

#[derive(Debug, Default)]
pub struct ContainerRegistry {
    found: Vec<FoundContainer>,
    /// The key is the container's id.
    pub bindings: BTreeMap<String, JobBinding>,
}

/// A container's processes on one device.
struct DeviceUse<'a> {
    gpu: &'a GpuStatus,
    processes: Vec<&'a LiveProcess>,
    /// True if no process from outside the container is on the device.
    is_alone: bool,
}

impl DeviceUse<'_> {
    fn utilization_percent(&self) -> Option<f64> {
        if self.is_alone {
            return self.gpu.utilization_percent;
        }
        let sum: Option<f64> =
            self.processes.iter().map(|process| process.utilization_percent).sum();
        sum.map(|sum| sum.min(100.0))
    }
}

impl LocalJob {
    fn owner(&self) -> Person {
        Person { uid: self.holder.uid, name: self.holder.user.clone() }
    }

    /// True if the job was running at this time.
    pub fn was_running_at(&self, at: UnixMs) -> bool {
        self.span.start <= at + START_TOLERANCE && at <= self.span.end
    }
}

impl FoundContainer {
    fn contains_process(&self, process: &ProcessOrigin) -> bool {
        let is_descendant = process.lineage.iter().any(|(pid, _)| *pid == self.pid);
        let is_in_cgroup = process.cgroup_id.as_ref() == Some(&self.identity.id);
        match &self.owner {
            // A rootless engine can report anything, so it is believed only about its owner's
            // processes.
            Some((OwnerEvidence::Rootless, person)) => {
                let is_theirs = process.slice_of == person.uid
                    || process.lineage.iter().any(|(_, uid)| Some(*uid) == person.uid);
                is_theirs && (is_descendant || is_in_cgroup)
            }
            Some(_) => self
                .mount_namespace
                .map_or(is_descendant, |namespace| process.mount_namespace == Some(namespace)),
            None => is_descendant || (is_in_cgroup && process.slice_of.is_none()),
        }
    }

    /// Lists the devices on which the container has a process.
    fn device_uses<'a>(&self, cards: &'a [GpuStatus]) -> Vec<DeviceUse<'a>> {
        let mut device_uses = Vec::new();
        for card in cards {
            for gpu in devices(std::slice::from_ref(card)) {
                let on_device = card
                    .processes
                    .iter()
                    .flatten()
                    .filter(|process| process.instance == gpu.instance);
                let (processes, others): (Vec<_>, Vec<_>) =
                    on_device.partition(|process| self.contains_process(&process.origin));
                if !processes.is_empty() {
                    device_uses.push(DeviceUse { gpu, processes, is_alone: others.is_empty() });
                }
            }
        }
        device_uses
    }

    /// Gives the certain owner, or else the person whom all the hints name.
    fn likely_owner(&self) -> Option<(OwnerEvidence, Person)> {
        let (evidence, first) = self.owner.as_ref().or(self.hints.first())?;
        let agrees = self.hints.iter().all(|(_, other)| other.is(first));
        Some(if agrees {
            (*evidence, first.clone())
        } else {
            (OwnerEvidence::Conflict, Person::default())
        })
    }

    fn find_job<'a>(
        &self,
        cards: &[GpuStatus],
        jobs: &'a [LocalJob],
    ) -> Option<(OwnerEvidence, &'a LocalJob)> {
        let is_candidate = |job: &&LocalJob| {
            job.was_running_at(self.started)
                && self.owner.as_ref().is_none_or(|(_, person)| person.is(&job.owner()))
        };
        let jobs = || jobs.iter().filter(is_candidate);
        if let Some(job) = jobs().find(|job| Some(job.holder.raw_id) == self.job) {
            return Some((OwnerEvidence::Process, job));
        }
        // A container without an engine never leaves the job that started it.
        let gpu_requests = self.gpu_requests.as_ref()?;
        let given = gpus::resolve(gpu_requests, cards).unwrap_or_default();
        let used: Vec<GpuName> =
            self.device_uses(cards).iter().map(|used| used.gpu.name()).collect();
        let hints_agree =
            |job: &LocalJob| self.hints.iter().all(|(_, person)| person.is(&job.owner()));
        let only_job = |test: &dyn Fn(&LocalJob) -> bool| {
            let mut matches: Vec<&LocalJob> = jobs().filter(|job| test(job)).collect();
            // The hints decide between jobs that share a GPU.
            if matches.len() > 1 {
                matches.retain(|job| hints_agree(job));
            }
            if let [job] = matches[..] { Some(job) } else { None }
        };
        let named =
            jobs().find(|job| hints_agree(job) && Some(job.holder.raw_id) == self.named_job);
        let holds_all_given =
            |job: &LocalJob| !given.is_empty() && given.iter().all(|gpu| job.gpus.contains(gpu));
        // `--gpus 1` always means GPU 0, whichever job holds that. So the holder loses if the
        // container's SLURM_JOB_ID and all its hints name another job.
        if let Some(holder) = only_job(&holds_all_given)
            && (named.is_none() || hints_agree(holder))
        {
            return Some((OwnerEvidence::Job, holder));
        }
        if let Some(job) = named {
            return Some((OwnerEvidence::Variable, job));
        }
        let holds_a_used_gpu = |job: &LocalJob| used.iter().any(|gpu| job.gpus.contains(gpu));
        let job = only_job(&|job| holds_a_used_gpu(job) && hints_agree(job))?;
        Some((OwnerEvidence::Use, job))
    }
}

impl ContainerRegistry {
    pub fn update(
        &mut self,
        scan: ContainerScan,
        scan_started: UnixMs,
        cards: &[GpuStatus],
        jobs: &[LocalJob],
    ) {
        self.found = scan.found;
        // If an engine did not answer, its containers may still be running.
        let is_complete = scan.problems.is_empty();
        self.bindings.retain(|id, binding| {
            // Enroot and Apptainer containers have no `gpu_requests`. Their start is counted from
            // the boot and moves a little between scans, so it is not compared.
            let found = self.found.iter().find(|found| found.identity.id == *id);
            found.map_or(!is_complete, |found| {
                found.gpu_requests.is_none() || found.started == binding.started
            })
        });
        for found in &self.found {
            let new_binding = || {
                let (evidence, job) = found.find_job(cards, jobs)?;
                Some(JobBinding {
                    job: job.clone(),
                    identity: found.identity.clone(),
                    started: found.started,
                    evidence,
                })
            };
            let Some(mut binding) = self.bindings.remove(&found.identity.id).or_else(new_binding)
            else {
                continue;
            };
            let job = jobs.iter().find(|job| {
                job.holder.raw_id == binding.job.holder.raw_id
                    && job.was_running_at(binding.started)
            });
            binding.identity.outlived_job =
                job.is_none_or(|job| job.span.end + STOP_GRACE_PERIOD <= scan_started);
            if let Some(job) = job {
                binding.job = job.clone();
                // These durations grow at every scan, and must not make the binding look changed.
                binding.job.holder.held_for = Millis::ZERO;
                binding.job.holder.running_for = Millis::ZERO;
            }
            self.bindings.insert(found.identity.id.clone(), binding);
        }
    }

    fn identify(&self, found: &FoundContainer) -> Container {
        let binding = self.bindings.get(&found.identity.id);
        // A rootless engine could name a process in anyone's job, so that job is ignored.
        let is_rootless = matches!(found.owner, Some((OwnerEvidence::Rootless, _)));
        let process_job = if is_rootless { None } else { found.job };
        let (evidence, owner) = found
            .owner
            .clone()
            .or(binding.map(|binding| (binding.evidence, binding.job.owner())))
            .or_else(|| found.likely_owner())
            .unzip();
        Container {
            identity: binding.map_or(&found.identity, |binding| &binding.identity).clone(),
            started: found.started,
            owner: owner.unwrap_or_default(),
            evidence,
            job: binding.map(|binding| binding.job.holder.id).or(process_job.map(JobId::Plain)),
            raw_id: binding.map(|binding| binding.job.holder.raw_id).or(process_job),
            account: binding.and_then(|binding| binding.job.holder.account.clone()),
            cpuset: found.cpuset.clone(),
            cpus: found.cpus,
            given: None,
            used: None,
            not_held: Vec::new(),
            memory: None,
            utilization_percent: None,
        }
    }

    /// The container that a process is in, without its GPUs.
    pub fn container_of(&self, process: &ProcessOrigin) -> Option<Container> {
        self.found
            .iter()
            .find(|found| found.contains_process(process))
            .map(|found| self.identify(found))
    }

    /// Gives each container with its GPUs as they are now.
    pub fn measure(&self, cards: &[GpuStatus]) -> Vec<Container> {
        self.found.iter().map(|found| self.measured(found, cards)).collect()
    }

    fn measured(&self, found: &FoundContainer, cards: &[GpuStatus]) -> Container {
        let job = self
            .bindings
            .get(&found.identity.id)
            .filter(|binding| !binding.identity.outlived_job)
            .map(|binding| &binding.job);
        let given = found.gpu_requests.as_ref().map_or_else(
            || job.map(|job| job.gpus.clone()),
            |gpu_requests| gpus::resolve(gpu_requests, cards),
        );
        let device_uses = found.device_uses(cards);
        let has_process_list = |name: &GpuName| {
            cards.iter().any(|card| Some(card.index) == name.index && card.processes.is_some())
        };
        let are_processes_known = !cards.is_empty() && given.iter().flatten().all(has_process_list);
        let has_gpus =
            !device_uses.is_empty() || given.as_ref().is_some_and(|given| !given.is_empty());

        let mut container = self.identify(found);
        container.given = given;
        let used: Vec<GpuName> = device_uses.iter().map(|used| used.gpu.name()).collect();
        if let Some(job) = job {
            container.not_held =
                used.iter().filter(|gpu| !job.gpus.contains(gpu)).cloned().collect();
        }
        if are_processes_known || !used.is_empty() {
            container.used = Some(used);
        }
        if are_processes_known && has_gpus {
            let processes = device_uses.iter().flat_map(|used| &used.processes);
            let memory: Option<i64> =
                processes.map(|process| process.memory.map(|mib| mib.0)).sum();
            container.memory = memory.map(Mib);
            let sum: Option<f64> = device_uses.iter().map(DeviceUse::utilization_percent).sum();
            // The sum of no floats is -0.0, which `max` replaces with 0.
            container.utilization_percent =
                sum.map(|sum| sum.max(0.0) / device_uses.len().max(1) as f64);
        }
        container
    }
}
