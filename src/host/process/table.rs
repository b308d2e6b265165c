//! Which job each process belongs to: by its cgroup, or by the slurmstepd it descends from.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use procfs::process::{Process, Stat};

use super::cgroup::{self, JobName};
use super::meter::{Census, Meter};
use crate::model::{HostUse, Millis, Pid, RawJobId, Uid};

pub const CGROUPS: &str = "/sys/fs/cgroup";
pub const MAX_ANCESTORS: u32 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessOwner {
    pub uid: Uid,
    pub name: String,
    pub job: Option<RawJobId>,
}

/// A step's own slurmstepd, with its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Step {
    pub job: RawJobId,
    pub pid: Pid,
    /// In clock ticks since the boot.
    pub started: u64,
    pub is_extern: bool,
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
pub struct ProcessTable {
    known: HashMap<Pid, Known>,
    /// Ours and init's. A slurmstepd under another host name is another node's.
    hosts: Vec<PathBuf>,
    meter: Meter,
}

pub fn open(pid: Pid) -> Option<(Process, Stat)> {
    let process = Process::new(pid.0.try_into().ok()?).ok()?;
    let stat = process.stat().ok()?;
    Some((process, stat))
}

pub fn from_ticks(ticks: u64) -> Millis {
    Millis((ticks * 1000 / procfs::ticks_per_second()).cast_signed())
}

pub fn own_time(stat: &Stat) -> Millis {
    from_ticks(stat.utime + stat.stime)
}

/// The CPU time of the children that a process has waited for.
pub fn children_time(stat: &Stat) -> Millis {
    from_ticks((stat.cutime + stat.cstime).unsigned_abs())
}

fn host_of(pid: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/uts")).ok()
}

pub fn job_cgroup(process: &Process) -> Option<(JobName, String)> {
    process.cgroups().ok()?.0.iter().find_map(|group| cgroup::job_in(&group.pathname))
}

impl ProcessTable {
    pub fn new() -> Self {
        Self {
            known: HashMap::new(),
            hosts: ["self", "1"].into_iter().filter_map(host_of).collect(),
            meter: Meter::default(),
        }
    }

    /// `None` if the process is gone, or in a namespace that we cannot see into.
    pub fn owner(
        &mut self,
        pid: Pid,
        job_of_sluid: impl Fn(&str) -> Option<RawJobId>,
    ) -> Option<ProcessOwner> {
        let (process, stat) = open(pid)?;
        let by_cgroup = job_cgroup(&process).and_then(|(name, _)| match name {
            JobName::Id(id) => Some(id),
            JobName::Sluid(sluid) => job_of_sluid(&sluid),
        });
        let job = by_cgroup.or_else(|| self.step(&process, &stat, 0).map(|step| step.job));
        Some(ProcessOwner { uid: Uid(process.status().ok()?.ruid), name: stat.comm, job })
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
        let step = step.or_else(|| self.step_of_stepd(process, stat));
        let settled = before.is_some() && depth == 0 && stat.comm != "slurmstepd";
        self.known.insert(pid, Known { step, started: stat.starttime, settled });
        step
    }

    /// Its title is `slurmstepd: [JOB.STEP]`. Anyone can take that title, but not as root.
    fn step_of_stepd(&self, process: &Process, stat: &Stat) -> Option<Step> {
        if stat.comm != "slurmstepd"
            || process.status().ok()?.suid != 0
            || host_of(&stat.pid.to_string()).is_some_and(|host| !self.hosts.contains(&host))
        {
            return None;
        }
        let title = process.cmdline().ok()?.join(" ");
        let job = title.strip_prefix("slurmstepd: [")?.split('.').next()?.parse().ok()?;
        let pid = Pid(stat.pid.cast_unsigned());
        Some(Step { job, pid, started: stat.starttime, is_extern: title.contains(".extern") })
    }

    /// What each job that has a step here, or had one until just now, has used.
    pub fn scan(&mut self) -> BTreeMap<RawJobId, HostUse> {
        let entries = fs::read_dir("/proc").into_iter().flatten().filter_map(Result::ok);
        let pids: HashSet<Pid> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.known.retain(|pid, _| pids.contains(pid));

        let mut jobs: BTreeMap<RawJobId, Census> = BTreeMap::new();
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
            jobs.entry(step.job).or_default().add(step, &process, &stat);
        }
        self.meter.measure(&jobs)
    }
}
