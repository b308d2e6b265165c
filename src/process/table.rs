//! Which job each process belongs to: by its cgroup, or by the slurmstepd it descends from.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::{Process, Stat};

use super::cgroup::{self, JobName};
use crate::model::{HostUse, Mib, Millis, Pid, RawJobId, Uid};

const CGROUPS: &str = "/sys/fs/cgroup";
pub const MAX_ANCESTORS: u32 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: Uid,
    pub name: String,
    pub job: Option<RawJobId>,
}

/// A step's own slurmstepd, with its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Step {
    job: RawJobId,
    pid: Pid,
    started: u64,
}

#[derive(Clone, Copy, Debug)]
struct Known {
    step: Option<Step>,
    started: u64,
    /// A new process is looked at twice, since it may be about to become a slurmstepd.
    settled: bool,
}

/// Remembers what it has seen, so that a scan reads only new processes and jobs' own, and so
/// that an orphan stays with its job.
pub struct Table {
    known: HashMap<Pid, Known>,
    /// Ours and init's. A slurmstepd under another host name is another node's.
    hosts: Vec<PathBuf>,
}

pub fn open(pid: Pid) -> Option<(Process, Stat)> {
    let process = Process::new(pid.0.try_into().ok()?).ok()?;
    let stat = process.stat().ok()?;
    Some((process, stat))
}

fn host_of(pid: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/uts")).ok()
}

fn job_cgroup(process: &Process) -> Option<(JobName, String)> {
    process.cgroups().ok()?.0.iter().find_map(|group| cgroup::job_in(&group.pathname))
}

impl Table {
    pub fn new() -> Self {
        Self {
            known: HashMap::new(),
            hosts: ["self", "1"].into_iter().filter_map(host_of).collect(),
        }
    }

    /// `None` if the process is gone, or in a namespace that we cannot see into.
    pub fn owner(
        &mut self,
        pid: Pid,
        job_of_sluid: impl Fn(&str) -> Option<RawJobId>,
    ) -> Option<Owner> {
        let (process, stat) = open(pid)?;
        let by_cgroup = job_cgroup(&process).and_then(|(name, _)| match name {
            JobName::Id(id) => Some(id),
            JobName::Sluid(sluid) => job_of_sluid(&sluid),
        });
        let job = by_cgroup.or_else(|| self.step(&process, &stat, 0).map(|step| step.job));
        Some(Owner { uid: Uid(process.status().ok()?.ruid), name: stat.comm, job })
    }

    fn step(&mut self, process: &Process, stat: &Stat, depth: u32) -> Option<Step> {
        let pid = Pid(stat.pid.try_into().ok()?);
        let before = self.known.get(&pid).copied().filter(|known| known.started == stat.starttime);
        if let Some(known) = before.filter(|known| known.settled || known.step.is_some()) {
            return known.step;
        }
        let inherited = (depth < MAX_ANCESTORS && stat.ppid > 2)
            .then(|| open(Pid(stat.ppid.cast_unsigned())))
            .flatten();
        let step = inherited.and_then(|(parent, stat)| self.step(&parent, &stat, depth + 1));
        let step = step.or_else(|| {
            Some(Step { job: self.job_of_stepd(process, stat)?, pid, started: stat.starttime })
        });
        let settled = before.is_some() && depth == 0 && stat.comm != "slurmstepd";
        self.known.insert(pid, Known { step, started: stat.starttime, settled });
        step
    }

    /// Its title is `slurmstepd: [JOB.STEP]`. Anyone can take that title, but not as root.
    fn job_of_stepd(&self, process: &Process, stat: &Stat) -> Option<RawJobId> {
        if stat.comm != "slurmstepd"
            || process.status().ok()?.suid != 0
            || host_of(&stat.pid.to_string()).is_some_and(|host| !self.hosts.contains(&host))
        {
            return None;
        }
        let title = process.cmdline().ok()?.join(" ");
        title.strip_prefix("slurmstepd: [")?.split('.').next()?.parse().ok()
    }

    /// What each job that has a step here is using.
    pub fn scan(&mut self) -> BTreeMap<RawJobId, HostUse> {
        let entries = fs::read_dir("/proc").into_iter().flatten().filter_map(Result::ok);
        let pids: HashSet<Pid> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.known.retain(|pid, _| pids.contains(pid));

        let mut jobs: BTreeMap<RawJobId, HostUse> = BTreeMap::new();
        let mut folders: BTreeMap<RawJobId, Option<String>> = BTreeMap::new();
        for pid in &pids {
            if self.known.get(pid).is_some_and(|known| known.settled && known.step.is_none()) {
                continue;
            }
            let Some((process, stat)) = open(*pid) else { continue };
            let is_dead_step = stat.state == 'Z' && stat.comm == "slurmstepd";
            let Some(step) = self
                .step(&process, &stat, 0)
                .filter(|step| !is_dead_step && pids.contains(&step.pid))
            else {
                continue;
            };
            let used = jobs.entry(step.job).or_default();
            // A parent is credited with the children that it has waited for.
            let mut ticks = (stat.cutime + stat.cstime).unsigned_abs();
            if *pid != step.pid {
                ticks += stat.utime + stat.stime;
                used.ram.0 += Mib::from_bytes(stat.rss * procfs::page_size()).0;
                folders
                    .entry(step.job)
                    .or_insert_with(|| job_cgroup(&process).map(|(_, folder)| folder));
            }
            let time = Millis((ticks * 1000 / procfs::ticks_per_second()).cast_signed());
            *used.steps.entry(format!("{}@{}", step.pid, step.started)).or_default() += time;
        }
        for (job, used) in &mut jobs {
            if let Some(Some(folder)) = folders.get(job) {
                let (cpu, ram) = cgroup::counters(Path::new(CGROUPS), folder);
                (used.cgroup_cpu, used.ram) = (cpu, ram.unwrap_or(used.ram));
            }
        }
        jobs
    }
}
