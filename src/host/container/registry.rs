//! Joins containers with the GPUs' processes and holders. Pure: no I/O and no clock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ContainerScan, FoundContainer, gpus};
use crate::model::{
    Container, ContainerName, GpuName, GpuStatus, Holder, JobId, LiveProcess, Mib, Millis,
    OwnerEvidence, Person, ProcessOrigin, Span, UnixMs, devices,
};

/// Slurm gives a job's start only to the second, and its hook may come later than that.
const SLACK: Millis = Millis::seconds(1);

/// How long a job's containers get to stop.
pub const GRACE: Millis = Millis::seconds(5);

/// A run that is on this node, or lately was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobHere {
    pub holder: Holder,
    pub span: Span,
    pub gpus: Vec<GpuName>,
}

/// A container's job, which is remembered, since it cannot be told long after the job has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobBinding {
    pub job: JobHere,
    pub called: ContainerName,
    started: UnixMs,
    evidence: OwnerEvidence,
}

#[derive(Debug, Default)]
pub struct ContainerRegistry {
    found: Vec<FoundContainer>,
    /// By the container's id.
    pub belongings: BTreeMap<String, JobBinding>,
}

impl JobHere {
    fn owner(&self) -> Person {
        Person { uid: self.holder.uid, name: self.holder.user.clone() }
    }

    pub fn saw_start(&self, at: UnixMs) -> bool {
        self.span.start <= at + SLACK && at <= self.span.end
    }
}

impl FoundContainer {
    fn has(&self, process: &ProcessOrigin) -> bool {
        let is_below = process.lineage.iter().any(|(pid, _)| *pid == self.pid);
        let is_in_cgroup = process.cgroup_id.as_ref() == Some(&self.called.id);
        match &self.owner {
            // Its owner's engine can say anything, but only of its owner's processes.
            Some((OwnerEvidence::Rootless, person)) => {
                let is_theirs = process.slice_of == person.uid
                    || process.lineage.iter().any(|(_, uid)| Some(*uid) == person.uid);
                is_theirs && (is_below || is_in_cgroup)
            }
            Some(_) => {
                self.mount_namespace.map_or(is_below, |own| process.mount_namespace == Some(own))
            }
            None => is_below || (is_in_cgroup && process.slice_of.is_none()),
        }
    }

    /// Each device on which it has a process, with all the device's processes and its own.
    fn uses<'a>(
        &self,
        cards: &'a [GpuStatus],
    ) -> Vec<(&'a GpuStatus, usize, Vec<&'a LiveProcess>)> {
        let on = |card: &'a GpuStatus, gpu: &'a GpuStatus| {
            let all =
                card.processes.iter().flatten().filter(|process| process.instance == gpu.instance);
            let own: Vec<&LiveProcess> =
                all.clone().filter(|process| self.has(&process.origin)).collect();
            (!own.is_empty()).then(|| (gpu, all.count(), own))
        };
        cards
            .iter()
            .flat_map(|card| {
                devices(std::slice::from_ref(card)).filter_map(move |gpu| on(card, gpu))
            })
            .collect()
    }

    /// Whoever owns it for certain, or is named by all its hints.
    fn person(&self) -> Option<(OwnerEvidence, Person)> {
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
        jobs: &'a [JobHere],
    ) -> Option<(OwnerEvidence, &'a JobHere)> {
        let could_be = |job: &&JobHere| {
            job.saw_start(self.started)
                && self.owner.as_ref().is_none_or(|(_, person)| person.is(&job.owner()))
        };
        let jobs = || jobs.iter().filter(could_be);
        if let Some(job) = jobs().find(|job| Some(job.holder.raw_id) == self.job) {
            return Some((OwnerEvidence::Process, job));
        }
        // What has no engine stays in the job that started it.
        let given = gpus::resolve(self.grants.as_ref()?, cards).unwrap_or_default();
        let used: Vec<GpuName> = self.uses(cards).into_iter().map(|(gpu, ..)| gpu.name()).collect();
        let is_unopposed =
            |job: &&JobHere| self.hints.iter().all(|(_, person)| person.is(&job.owner()));
        let only = |test: &dyn Fn(&JobHere) -> bool| {
            let mut all: Vec<&JobHere> = jobs().filter(|job| test(job)).collect();
            // Jobs that share a GPU are told apart by the hints.
            if all.len() > 1 {
                all.retain(is_unopposed);
            }
            all.pop().filter(|_| all.is_empty())
        };
        let named =
            jobs().filter(is_unopposed).find(|job| Some(job.holder.raw_id) == self.named_job);
        // `--gpus 1` is GPU 0, whoever holds that: then its variable and its hints all name another.
        let is_denied = |job: &&JobHere| named.is_some() && !is_unopposed(job);
        only(&|job| !given.is_empty() && given.iter().all(|gpu| job.gpus.contains(gpu)))
            .filter(|job| !is_denied(job))
            .map(|job| (OwnerEvidence::Job, job))
            .or(named.map(|job| (OwnerEvidence::Variable, job)))
            .or_else(|| {
                only(&|job| used.iter().any(|gpu| job.gpus.contains(gpu)) && is_unopposed(&job))
                    .map(|job| (OwnerEvidence::Use, job))
            })
    }
}

impl ContainerRegistry {
    pub fn update(
        &mut self,
        survey: ContainerScan,
        began: UnixMs,
        cards: &[GpuStatus],
        jobs: &[JobHere],
    ) {
        self.found = survey.found;
        // An engine that did not answer may still run them.
        let is_whole = survey.problems.is_empty();
        self.belongings.retain(|id, known| {
            // A start that is counted from the boot moves a little from one survey to the next.
            let found = self.found.iter().find(|found| found.called.id == *id);
            found
                .map_or(!is_whole, |found| found.grants.is_none() || found.started == known.started)
        });
        for found in &self.found {
            let new = || {
                let (evidence, job) = found.find_job(cards, jobs)?;
                Some(JobBinding {
                    job: job.clone(),
                    called: found.called.clone(),
                    started: found.started,
                    evidence,
                })
            };
            let Some(mut known) = self.belongings.remove(&found.called.id).or_else(new) else {
                continue;
            };
            let job = jobs.iter().find(|job| {
                job.holder.raw_id == known.job.holder.raw_id && job.saw_start(known.started)
            });
            known.called.outlived_job = job.is_none_or(|job| job.span.end + GRACE <= began);
            // How long it has been held is no news.
            job.into_iter().for_each(|job| {
                known.job = JobHere {
                    holder: Holder {
                        held_for: Millis::ZERO,
                        running_for: Millis::ZERO,
                        ..job.holder.clone()
                    },
                    ..job.clone()
                }
            });
            self.belongings.insert(found.called.id.clone(), known);
        }
    }

    fn identify(&self, found: &FoundContainer) -> Container {
        let known = self.belongings.get(&found.called.id);
        // A rootless engine could name anyone's job.
        let inside =
            found.job.filter(|_| !matches!(found.owner, Some((OwnerEvidence::Rootless, _))));
        let (evidence, owner) = found
            .owner
            .clone()
            .or(known.map(|known| (known.evidence, known.job.owner())))
            .or_else(|| found.person())
            .unzip();
        Container {
            called: known.map_or(&found.called, |known| &known.called).clone(),
            started: found.started,
            owner: owner.unwrap_or_default(),
            evidence,
            job: known.map(|known| known.job.holder.id).or(inside.map(JobId::Plain)),
            raw_id: known.map(|known| known.job.holder.raw_id).or(inside),
            account: known.and_then(|known| known.job.holder.account.clone()),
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
    pub fn around(&self, process: &ProcessOrigin) -> Option<Container> {
        self.found.iter().find(|found| found.has(process)).map(|found| self.identify(found))
    }

    /// Each container with its GPUs as they are now.
    pub fn measure(&self, cards: &[GpuStatus]) -> Vec<Container> {
        self.found.iter().map(|found| self.measured(found, cards)).collect()
    }

    fn measured(&self, found: &FoundContainer, cards: &[GpuStatus]) -> Container {
        let job = self
            .belongings
            .get(&found.called.id)
            .filter(|known| !known.called.outlived_job)
            .map(|known| &known.job);
        let given = found
            .grants
            .as_ref()
            .map_or_else(|| job.map(|job| job.gpus.clone()), |grants| gpus::resolve(grants, cards));
        let uses = found.uses(cards);
        let is_listed = |name: &GpuName| {
            cards.iter().any(|card| Some(card.index) == name.index && card.processes.is_some())
        };
        let is_seen = !cards.is_empty() && given.iter().flatten().all(is_listed);
        let has_gpus = !uses.is_empty() || given.as_ref().is_some_and(|given| !given.is_empty());

        let processes = || uses.iter().flat_map(|(.., own)| own);
        let memory: Option<i64> = processes().map(|process| process.memory.map(|mib| mib.0)).sum();
        let busy = uses.iter().map(|(gpu, all, own)| {
            if own.len() == *all {
                gpu.utilization_percent
            } else {
                own.iter()
                    .map(|process| process.utilization_percent)
                    .sum::<Option<f64>>()
                    .map(|sum| sum.min(100.0))
            }
        });
        let names = |wanted: &dyn Fn(&GpuStatus) -> bool| {
            uses.iter()
                .map(|(gpu, ..)| *gpu)
                .filter(|gpu| wanted(gpu))
                .map(GpuStatus::name)
                .collect()
        };
        Container {
            used: (is_seen || !uses.is_empty()).then(|| names(&|_| true)),
            not_held: names(&|gpu| job.is_some_and(|job| !job.gpus.contains(&gpu.name()))),
            memory: memory.map(Mib).filter(|_| is_seen && has_gpus),
            utilization_percent: busy
                .sum::<Option<f64>>()
                .map(|sum| sum.max(0.0) / uses.len().max(1) as f64)
                .filter(|_| is_seen && has_gpus),
            given,
            ..self.identify(found)
        }
    }
}
