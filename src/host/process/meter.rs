//! Works out each job's CPU time and RAM, from its cgroup where that counts them, and else from
//! its processes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use procfs::process::{Process, Stat};

use super::cgroup::CgroupJob;
use super::counters::{CgroupMemory, Counters};
use super::exits::{ExitReading, ExitWatcher, WatchedTask};
use super::table::{CGROUP_ROOT, JobStep, children_time, from_ticks, job_cgroup, own_time};
use crate::model::{HostUse, Mib, Millis, Pid, RawJobId};
use crate::sys::clock;

/// A younger process has hardly started, and a reading of it says nothing about the job.
const MIN_AGE: Millis = Millis::SECOND;
/// The extern step only sleeps, and is there before and after the steps of even the shortest job.
const MIN_EXTERN_AGE: Millis = Millis::seconds(10);
/// If a job is older than this when it is first seen, nothing shows how much of its peak was cache.
const NEW_JOB_AGE: Millis = Millis::seconds(10);
/// An older exit reading was taken while no job was recorded, and may be of an earlier run of the
/// job.
const MAX_EXIT_READING_AGE: Duration = Duration::from_secs(10);

/// What one scan finds of a job.
#[derive(Default)]
pub struct JobScan {
    step_cpu: BTreeMap<JobStep, Millis>,
    /// A child of each slurmstepd.
    tasks: BTreeMap<JobStep, Pid>,
    /// The job's processes, except its slurmstepds.
    pids: Vec<Pid>,
    resident_bytes: u64,
    /// The job's cgroup, if any of its processes is in it.
    cgroup_folder: Option<String>,
    is_old_enough: bool,
}

fn age(start_ticks: u64) -> Millis {
    Millis(clock::boot().0) - from_ticks(start_ticks)
}

impl JobScan {
    pub fn add(&mut self, step: JobStep, process: &Process, stat: &Stat) {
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
        if self.cgroup_folder.is_none() {
            self.cgroup_folder = match job_cgroup(process) {
                Some((CgroupJob::Id(other), _)) if other != step.job => None,
                found => found.map(|(_, cgroup_folder)| cgroup_folder),
            };
        }
        let min_age = if step.is_extern { MIN_EXTERN_AGE } else { MIN_AGE };
        self.is_old_enough |= stat.comm != "slurmstepd" && age(stat.starttime) >= min_age;
    }

    /// Estimates the RAM of a job that has no cgroup. It is the sum of the processes now, or the
    /// highest peak of any one process if that is more.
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
    steps: HashSet<JobStep>,
    cgroup_folder: Option<String>,
    /// The last reading of its cgroup.
    memory: Option<CgroupMemory>,
    /// Whether its cgroup's high-water mark can be taken from the job's start.
    is_seen_from_start: bool,
    ram_peak: Mib,
    /// This is false while the figures would cover only the job's first instant.
    is_measured: bool,
}

impl JobMeter {
    fn new(scan: &JobScan) -> Self {
        let is_seen_from_start = scan.step_cpu.keys().all(|step| age(step.started) < NEW_JOB_AGE);
        Self { is_seen_from_start, ..Self::default() }
    }

    fn record_memory(&mut self, memory: CgroupMemory) {
        let highest = match self.memory {
            Some(earlier) => memory.highest_since(&earlier),
            None if self.is_seen_from_start => memory.highest_since(&CgroupMemory::default()),
            None => memory.used(),
        };
        self.ram_peak = self.ram_peak.max(highest);
        self.memory = Some(memory);
    }

    fn record_exit(&mut self, reading: &ExitReading) {
        if let Some(memory) = reading.counters.memory {
            self.record_memory(memory);
            // The cgroup has counted all of the job's use, however short the job was.
            self.is_measured |= memory.has_peak() && reading.counters.cpu.is_some();
        }
    }

    /// Records a scan of the job, and gives the CPU time of the job's cgroup.
    fn record_scan(&mut self, scan: &JobScan) -> Option<Millis> {
        self.steps = scan.step_cpu.keys().copied().collect();
        self.is_measured |= scan.is_old_enough;
        self.cgroup_folder = scan.cgroup_folder.clone().or(self.cgroup_folder.take());
        let counters = self
            .cgroup_folder
            .as_ref()
            .map(|cgroup_folder| Counters::read(Path::new(CGROUP_ROOT), cgroup_folder));
        let counters = counters.unwrap_or_default();
        match counters.memory {
            Some(memory) => self.record_memory(memory),
            // A sum of processes counts shared pages many times, so it never replaces a cgroup.
            None if self.memory.is_some() => {}
            None => self.ram_peak = self.ram_peak.max(scan.ram_of_processes()),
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
    step: JobStep,
    cpu: Millis,
    cgroup_cpu: Option<Millis>,
    age: Millis,
}

#[derive(Default)]
pub struct HostUseMeter {
    jobs: BTreeMap<RawJobId, JobMeter>,
    exits: ExitWatcher,
}

impl HostUseMeter {
    /// Gives each job's use from a scan of `/proc` that has just ended. A job that is too new to
    /// measure is left out.
    pub fn measure(&mut self, found: &BTreeMap<RawJobId, JobScan>) -> BTreeMap<RawJobId, HostUse> {
        let mut uses = BTreeMap::new();
        let mut exits = Vec::from_iter(self.exits.take_readings());
        exits.retain(|(_, reading)| reading.at.elapsed() < MAX_EXIT_READING_AGE);
        exits.sort_by_key(|(_, reading)| reading.at);
        for (step, reading) in exits {
            let Some(meter) = self.jobs.get_mut(&step.job) else { continue };
            meter.record_exit(&reading);
            let age = Millis(reading.at.elapsed().as_millis() as i64);
            let cgroup_cpu = reading.counters.cpu;
            meter.report(&mut uses, StepReading { step, cpu: reading.step_cpu, cgroup_cpu, age });
        }

        // A job with none of its earlier steps has a new cgroup, and may be a new run.
        self.jobs.retain(|job, meter| {
            let scan = found.get(job);
            scan.is_some_and(|now| now.step_cpu.keys().any(|step| meter.steps.contains(step)))
        });
        for (job, scan) in found {
            let meter = self.jobs.entry(*job).or_insert_with(|| JobMeter::new(scan));
            let cgroup_cpu = meter.record_scan(scan);
            for (&step, &cpu) in &scan.step_cpu {
                meter.report(&mut uses, StepReading { step, cpu, cgroup_cpu, age: Millis::ZERO });
            }
            for (&step, &pid) in &scan.tasks {
                self.exits.watch(WatchedTask {
                    step,
                    pid,
                    cgroup_folder: meter.cgroup_folder.clone(),
                });
            }
        }
        uses
    }
}
