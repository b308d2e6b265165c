//! Works out each job's CPU time and RAM, from its cgroup where that counts them, and else from
//! its processes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use procfs::process::{Process, Stat};

use super::cgroup::JobName;
use super::counters::{Counters, Memory};
use super::exits::{ExitReading, Exits, Task};
use super::table::{CGROUPS, Step, children_time, from_ticks, job_cgroup, own_time};
use crate::model::{HostUse, Mib, Millis, Pid, RawJobId};
use crate::sys::clock;

/// A younger process has hardly started, and a reading of it says nothing about the job.
const LEAST_AGE: Millis = Millis::SECOND;
/// The extern step only sleeps, and is there before and after the steps of even the shortest job.
const LEAST_EXTERN_AGE: Millis = Millis::seconds(10);
/// In a job that is older when it is first seen, nothing tells how much of its peak was cache.
const NEW_JOB_AGE: Millis = Millis::seconds(10);
/// An older reading was left while no job was recorded, and may be of an earlier run of the job.
const OLDEST_EXIT_READING: Duration = Duration::from_secs(10);

/// What one scan finds of a job.
#[derive(Default)]
pub struct Census {
    step_cpu: BTreeMap<Step, Millis>,
    /// A child of each slurmstepd.
    tasks: BTreeMap<Step, Pid>,
    /// Without the slurmstepds.
    pids: Vec<Pid>,
    resident_bytes: u64,
    /// The job's cgroup, if any of its processes is in it.
    folder: Option<String>,
    has_run_for_a_while: bool,
}

fn age(start_ticks: u64) -> Millis {
    Millis(clock::boot().0) - from_ticks(start_ticks)
}

impl Census {
    pub fn add(&mut self, step: Step, process: &Process, stat: &Stat) {
        let pid = Pid(stat.pid.cast_unsigned());
        // A parent is credited with the children that it has waited for.
        let cpu = self.step_cpu.entry(step).or_default();
        *cpu += children_time(stat);
        if pid == step.pid {
            return;
        }
        *cpu += own_time(stat);
        if stat.ppid.cast_unsigned() == step.pid.0 {
            self.tasks.entry(step).or_insert(pid);
        }
        self.pids.push(pid);
        self.resident_bytes += stat.rss * procfs::page_size();
        if self.folder.is_none() {
            self.folder = match job_cgroup(process) {
                Some((JobName::Id(other), _)) if other != step.job => None,
                found => found.map(|(_, folder)| folder),
            };
        }
        let least_age = if step.is_extern { LEAST_EXTERN_AGE } else { LEAST_AGE };
        self.has_run_for_a_while |= stat.comm != "slurmstepd" && age(stat.starttime) >= least_age;
    }

    /// Without a cgroup: the processes' sum now, or the most that any one of them has ever had.
    fn ram_of_processes(&self) -> Mib {
        let high_water_kib =
            |pid: &Pid| Process::new(pid.0.cast_signed()).ok()?.status().ok()?.vmhwm;
        let highest = self.pids.iter().filter_map(high_water_kib).max().unwrap_or_default();
        Mib::from_bytes(self.resident_bytes.max(highest << 10))
    }
}

/// What is remembered of a job from one scan to the next.
#[derive(Default)]
struct JobMeter {
    steps: HashSet<Step>,
    folder: Option<String>,
    /// The last reading of its cgroup.
    memory: Option<Memory>,
    /// Whether its cgroup's high-water mark can be taken from the job's start.
    is_seen_from_start: bool,
    ram_peak: Mib,
    /// False while the figures would be only those of its first instant.
    is_measured: bool,
}

impl JobMeter {
    fn new(census: &Census) -> Self {
        let is_seen_from_start = census.step_cpu.keys().all(|step| age(step.started) < NEW_JOB_AGE);
        Self { is_seen_from_start, ..Self::default() }
    }

    fn take_memory(&mut self, memory: Memory) {
        let earlier = self.memory.or(self.is_seen_from_start.then(Memory::default));
        let highest = earlier.map_or(memory.used(), |earlier| memory.highest_since(&earlier));
        self.ram_peak = self.ram_peak.max(highest);
        self.memory = Some(memory);
    }

    fn take_exit(&mut self, reading: &ExitReading) {
        if let Some(memory) = reading.counters.memory {
            self.take_memory(memory);
            // The kernel has counted all of it, however short the job was.
            self.is_measured |= memory.has_peak() && reading.counters.cpu.is_some();
        }
    }

    /// Gives the CPU time of the job's cgroup.
    fn take_census(&mut self, census: &Census) -> Option<Millis> {
        self.steps = census.step_cpu.keys().copied().collect();
        self.is_measured |= census.has_run_for_a_while;
        self.folder = census.folder.clone().or(self.folder.take());
        let counters =
            self.folder.as_ref().map(|folder| Counters::read(Path::new(CGROUPS), folder));
        let counters = counters.unwrap_or_default();
        match counters.memory {
            Some(memory) => self.take_memory(memory),
            // A sum of processes counts shared pages many times, so it never replaces a cgroup.
            None if self.memory.is_some() => {}
            None => self.ram_peak = self.ram_peak.max(census.ram_of_processes()),
        }
        counters.cpu
    }

    /// Adds one step's figures to the job's, unless nothing is known of the job yet.
    fn report(&self, uses: &mut BTreeMap<RawJobId, HostUse>, reading: StepReading) {
        if !self.is_measured || self.ram_peak == Mib(0) {
            return;
        }
        let StepReading { step, cpu, cgroup_cpu, age } = reading;
        let used = uses.entry(step.job).or_insert_with(|| HostUse { age, ..HostUse::default() });
        let step_cpu = used.steps.entry(format!("{}@{}", step.pid, step.started)).or_default();
        *step_cpu = cpu.max(*step_cpu);
        used.cgroup_cpu = used.cgroup_cpu.max(cgroup_cpu);
        used.ram = used.ram.max(self.ram_peak);
        used.age = used.age.min(age);
    }
}

struct StepReading {
    step: Step,
    cpu: Millis,
    cgroup_cpu: Option<Millis>,
    age: Millis,
}

#[derive(Default)]
pub struct Meter {
    jobs: BTreeMap<RawJobId, JobMeter>,
    exits: Exits,
}

impl Meter {
    /// Takes a scan of `/proc` that has just ended. Leaves out the jobs that are too new to tell.
    pub fn measure(&mut self, found: &BTreeMap<RawJobId, Census>) -> BTreeMap<RawJobId, HostUse> {
        let mut uses = BTreeMap::new();
        let mut exits = Vec::from_iter(self.exits.take_readings());
        exits.retain(|(_, reading)| reading.at.elapsed() < OLDEST_EXIT_READING);
        exits.sort_by_key(|(_, reading)| reading.at);
        for (step, reading) in exits {
            let Some(meter) = self.jobs.get_mut(&step.job) else { continue };
            meter.take_exit(&reading);
            let age = Millis(reading.at.elapsed().as_millis() as i64);
            let cgroup_cpu = reading.counters.cpu;
            meter.report(&mut uses, StepReading { step, cpu: reading.step_cpu, cgroup_cpu, age });
        }

        // A job with none of its earlier steps has a new cgroup, and may be a new run.
        self.jobs.retain(|job, meter| {
            let census = found.get(job);
            census.is_some_and(|now| now.step_cpu.keys().any(|step| meter.steps.contains(step)))
        });
        for (job, census) in found {
            let meter = self.jobs.entry(*job).or_insert_with(|| JobMeter::new(census));
            let cgroup_cpu = meter.take_census(census);
            for (&step, &cpu) in &census.step_cpu {
                meter.report(&mut uses, StepReading { step, cpu, cgroup_cpu, age: Millis::ZERO });
            }
            for (&step, &pid) in &census.tasks {
                self.exits.watch(Task { step, pid, folder: meter.folder.clone() });
            }
        }
        uses
    }
}
