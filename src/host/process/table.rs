//! Finds the job of each process, from its cgroup or from the slurmstepd that it descends from.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use procfs::process::{Process, Stat};

use super::cgroup::{self, CgroupJob};
use super::meter::{HostUseMeter, JobScan};
use crate::model::{HostUse, Millis, Pid, RawJobId, Uid};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";
pub const MAX_ANCESTORS: u32 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessOwner {
    pub uid: Uid,
    pub name: String,
    pub job: Option<RawJobId>,
}

/// A step's own slurmstepd, with its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobStep {
    pub job: RawJobId,
    pub pid: Pid,
    /// The slurmstepd's start, in clock ticks since the boot.
    pub started: u64,
    pub is_extern: bool,
}

#[derive(Clone, Copy, Debug)]
struct KnownProcess {
    step: Option<JobStep>,
    started: u64,
    /// A new process is looked at twice, since it may be about to become a slurmstepd.
    is_final: bool,
}

/// Remembers each process that it has seen. A scan therefore reads only new processes and those of
/// jobs, and an orphaned process stays with its job.
pub struct ProcessTable {
    known: HashMap<Pid, KnownProcess>,
    /// The UTS namespaces of this process and of init. A slurmstepd in any other belongs to another
    /// node.
    uts_namespaces: Vec<PathBuf>,
    meter: HostUseMeter,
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

fn uts_namespace(pid: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/uts")).ok()
}

pub fn job_cgroup(process: &Process) -> Option<(CgroupJob, String)> {
    process.cgroups().ok()?.0.iter().find_map(|group| cgroup::job_in(&group.pathname))
}

impl ProcessTable {
    pub fn new() -> Self {
        Self {
            known: HashMap::new(),
            uts_namespaces: ["self", "1"].into_iter().filter_map(uts_namespace).collect(),
            meter: HostUseMeter::default(),
        }
    }

    /// Gives None if the process is gone, or is in a namespace that sgpu cannot see into.
    pub fn owner(
        &mut self,
        pid: Pid,
        job_of_sluid: impl Fn(&str) -> Option<RawJobId>,
    ) -> Option<ProcessOwner> {
        let (process, stat) = open(pid)?;
        let by_cgroup = job_cgroup(&process).and_then(|(name, _)| match name {
            CgroupJob::Id(id) => Some(id),
            CgroupJob::Sluid(sluid) => job_of_sluid(&sluid),
        });
        let job = by_cgroup.or_else(|| self.step(&process, &stat, 0).map(|step| step.job));
        Some(ProcessOwner { uid: Uid(process.status().ok()?.ruid), name: stat.comm, job })
    }

    fn step(&mut self, process: &Process, stat: &Stat, depth: u32) -> Option<JobStep> {
        let pid = Pid(stat.pid.try_into().ok()?);
        let earlier = self.known.get(&pid).copied().filter(|known| known.started == stat.starttime);
        if let Some(known) = earlier.filter(|known| known.is_final || known.step.is_some()) {
            return known.step;
        }
        // Pid 1 is init and pid 2 is kthreadd, and neither belongs to a job.
        let parent = if depth < MAX_ANCESTORS && stat.ppid > 2 {
            open(Pid(stat.ppid.cast_unsigned()))
        } else {
            None
        };
        let step = parent.and_then(|(parent, stat)| self.step(&parent, &stat, depth + 1));
        let step = step.or_else(|| self.step_of_stepd(process, stat));
        let is_final = earlier.is_some() && depth == 0 && stat.comm != "slurmstepd";
        self.known.insert(pid, KnownProcess { step, started: stat.starttime, is_final });
        step
    }

    /// A slurmstepd's title is `slurmstepd: [JOB.STEP]`. Any user can set that title, so only
    /// root's processes count.
    fn step_of_stepd(&self, process: &Process, stat: &Stat) -> Option<JobStep> {
        if stat.comm != "slurmstepd"
            || process.status().ok()?.suid != 0
            || uts_namespace(&stat.pid.to_string())
                .is_some_and(|namespace| !self.uts_namespaces.contains(&namespace))
        {
            return None;
        }
        let title = process.cmdline().ok()?.join(" ");
        let job = title.strip_prefix("slurmstepd: [")?.split('.').next()?.parse().ok()?;
        let pid = Pid(stat.pid.cast_unsigned());
        Some(JobStep { job, pid, started: stat.starttime, is_extern: title.contains(".extern") })
    }

    /// Gives the use of each job that has a step on this node, or had one until just now.
    pub fn scan(&mut self) -> BTreeMap<RawJobId, HostUse> {
        let entries = fs::read_dir("/proc")
            .inspect_err(|error| tracing::debug!("cannot list /proc: {error}"))
            .into_iter()
            .flatten()
            .filter_map(Result::ok);
        let pids: HashSet<Pid> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.known.retain(|pid, _| pids.contains(pid));

        let mut jobs: BTreeMap<RawJobId, JobScan> = BTreeMap::new();
        for pid in &pids {
            if self.known.get(pid).is_some_and(|known| known.is_final && known.step.is_none()) {
                continue;
            }
            let Some((process, stat)) = open(*pid) else { continue };
            let is_dead_step = stat.state == 'Z' && stat.comm == "slurmstepd";
            let Some(step) = self.step(&process, &stat, 0) else { continue };
            if is_dead_step || !pids.contains(&step.pid) {
                continue;
            }
            jobs.entry(step.job).or_default().add(step, &process, &stat);
        }
        self.meter.measure(&jobs)
    }
}
