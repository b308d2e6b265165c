//! Jobs as Slurm and its hooks describe them, and a node's record of a run.

use super::{
    ContainerName, DeviceId, JobId, Mib, Millis, RawJobId, RecordId, Share, SlurmIndex, Span, Uid,
    UnixMs, words,
};

words! {
    /// The state of a job in Slurm.
    JobState {
        Pending = "PENDING",
        Running = "RUNNING",
        Suspended = "SUSPENDED",
        Completing = "COMPLETING",
        Completed = "COMPLETED",
        Cancelled = "CANCELLED",
        Failed = "FAILED",
        Timeout = "TIMEOUT",
        NodeFail = "NODE_FAIL",
        Preempted = "PREEMPTED",
        BootFail = "BOOT_FAIL",
        Deadline = "DEADLINE",
        OutOfMemory = "OUT_OF_MEMORY",
        Requeued = "REQUEUED",
        /// The job has its nodes, but they are not ready yet.
        Configuring = "CONFIGURING",
        // Slurm shows the rest in place of one of the states above, and a job is stored under
        // that one. They are here so that users can filter the queue by them.
        Resizing = "RESIZING",
        Signaling = "SIGNALING",
        Stopped = "STOPPED",
        StageOut = "STAGE_OUT",
        RequeueHold = "REQUEUE_HOLD",
        RequeueFed = "REQUEUE_FED",
        SpecialExit = "SPECIAL_EXIT",
        ReservationDeleted = "RESV_DEL_HOLD",
        Expediting = "EXPEDITING",
    }
}

impl JobState {
    /// Returns true if the job has started and has not ended.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Suspended)
    }

    /// Returns true if the run has ended.
    pub fn is_final(self) -> bool {
        use JobState::{BootFail, Completed, Failed, NodeFail, OutOfMemory};
        self.is_killed() || matches!(self, Completed | Failed | NodeFail | BootFail | OutOfMemory)
    }

    /// Returns true for the states in which Slurm signals the job's processes at its EndTime. The
    /// processes may take a while to exit after that.
    pub fn is_killed(self) -> bool {
        use JobState::{Cancelled, Deadline, Preempted, Requeued, Timeout};
        matches!(self, Cancelled | Timeout | Preempted | Deadline | Requeued)
    }
}

/// What is known about a run as a whole, from its hooks or from Slurm. None means unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub raw_id: RawJobId,
    /// The id as users see it, such as `123_4`.
    pub id: Option<JobId>,
    /// How many times the job had been requeued before this run.
    pub restart: Option<u32>,
    pub name: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub state: Option<JobState>,
    /// The exit code in the form `STATUS:SIGNAL`, as sacct prints it.
    pub exit_code: Option<String>,
    pub submit: Option<UnixMs>,
    /// The time from which the job was allowed to start.
    pub eligible: Option<UnixMs>,
    /// Slurm's StartTime. The cluster, the raw id and this time together identify a run.
    pub slurm_start: Option<UnixMs>,
    pub slurm_end: Option<UnixMs>,
    pub time_limit: Option<Millis>,
    /// The job's nodes, as a hostlist such as `gpu[01-04]`.
    pub nodes: Option<String>,
    pub cpus: Option<u32>,
    /// The RAM that Slurm gave to the job.
    pub memory: Option<Mib>,
    pub gpus: Option<u32>,
}

/// Copies each listed field from `$from` to `$to`, unless it is None in `$from`.
macro_rules! take_known {
    ($to:ident, $from:ident: $($field:ident),*) => {
        $(if $from.$field.is_some() {
            $to.$field.clone_from(&$from.$field);
        })*
    };
}

impl Job {
    /// Returns the id that users see, or the raw id if that is unknown.
    pub fn shown_id(&self) -> JobId {
        self.id.unwrap_or(JobId::Plain(self.raw_id))
    }

    /// Returns true if a user who types `id` means this job.
    pub fn has_id(&self, id: JobId) -> bool {
        id.names(self.shown_id(), self.raw_id)
    }

    /// Returns the time in the queue, from when the job was allowed to start until it started.
    pub fn wait(&self) -> Option<Millis> {
        Some(Span::new(self.eligible.or(self.submit)?, self.slurm_start?).len())
    }

    /// Counts the names in the job's hostlist. Returns None if that is unknown or malformed.
    pub fn node_count(&self) -> Option<usize> {
        let range_length = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
        };
        let mut earlier_names = 0_usize;
        let mut names_of_entry = 1_usize;
        for piece in self.nodes.as_ref()?.split(']') {
            let (text, ranges) = piece.split_once('[').unwrap_or((piece, "0"));
            for _ in text.matches(',') {
                earlier_names = earlier_names.checked_add(names_of_entry)?;
                names_of_entry = 1;
            }
            let numbers = (ranges.split(','))
                .try_fold(0_usize, |sum, range| sum.checked_add(range_length(range)?))?;
            names_of_entry = names_of_entry.checked_mul(numbers)?;
        }
        earlier_names.checked_add(names_of_entry)
    }

    /// Copies the known fields that all the runs of one job have in common.
    pub fn merge_job_fields(&mut self, from: &Self) {
        take_known!(self, from: id, name, uid, user, qos, time_limit);
    }

    /// Copies every known field from a later report of the same run. A final state is replaced only
    /// by another final state.
    pub fn merge_from(&mut self, from: &Self) {
        self.merge_job_fields(from);
        take_known!(self, from: restart, account, partition, submit, eligible, slurm_start);
        take_known!(self, from: nodes, cpus, memory, gpus);
        if !self.state.is_some_and(JobState::is_final) || from.state.is_some_and(JobState::is_final)
        {
            take_known!(self, from: state, exit_code, slurm_end);
        }
    }

    /// Returns false if the two differ in something that never changes within a run.
    pub fn may_be_same_run(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
            a.zip(b).is_none_or(|(a, b)| a == b)
        }
        self.raw_id == other.raw_id
            && agree(self.slurm_start, other.slurm_start)
            && agree(self.restart, other.restart)
            && agree(self.uid, other.uid)
    }
}

/// How much of each of its GPUs a job was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    Whole,
    Shards(u64),
    MpsUnits(u64),
    MpsPercent(u64),
}

/// One GPU that a job was given on one node, as Slurm names it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub index: Option<SlurmIndex>,
    /// The GPU's entry in the hook's `CUDA_VISIBLE_DEVICES`, which is a UUID or the index again.
    pub visible_as: Option<String>,
}

impl Grant {
    pub fn uuid(&self) -> Option<&str> {
        self.visible_as
            .as_deref()
            .filter(|name| name.starts_with("GPU-") || name.starts_with("MIG-"))
    }
}

words! {
    /// Whether a hook ran at the start of a job or at its end.
    HookKind {
        Prolog = "prolog",
        Epilog = "epilog",
    }
}

/// What Slurm passed to one Prolog or Epilog.
#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub kind: HookKind,
    pub job: Job,
    pub grants: Vec<Grant>,
    pub portion: Option<Portion>,
    /// The name of the job's cgroup. Slurm has it from release 26.05.
    pub sluid: Option<String>,
}

/// A run that the collector lists for a node, as its raw id, its StartTime and its state.
pub type ListedRun = (RawJobId, Option<UnixMs>, Option<JobState>);

/// What Slurm says about a job when one node asks.
#[derive(Clone, Debug, PartialEq)]
pub struct SlurmJobReport {
    pub job: Job,
    /// True if the node that asked is one of the job's nodes.
    pub here: bool,
    /// The job's GPUs on this node. They have no indices if only their number is known.
    pub grants: Vec<Grant>,
    pub portion: Portion,
    /// The name of the job's cgroup. Slurm has it from release 26.05.
    pub sluid: Option<String>,
}

words! {
    /// The source from which the start or the end of a hold is known.
    KnownBy {
        Hook = "hook",
        Slurm = "slurm",
        LastSeen = "last_seen",
    }
}

/// The start or the end of a run, with the source of that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    pub at: UnixMs,
    pub by: KnownBy,
}

words! {
    /// How a Slurm index was matched with a device.
    MappedBy {
        Hook = "hook",
        Setting = "setting",
        GresConf = "gres.conf",
        Assumed = "assumed",
    }
}

/// One GPU that a run holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hold {
    pub grant: Grant,
    /// The device that the grant stands for. It is None while sgpu has not identified it.
    pub device: Option<DeviceId>,
    pub mapped_by: Option<MappedBy>,
    /// The part of the GPU that the run holds. On a GPU with shards it is None until Slurm says
    /// what the job asked for.
    pub share: Option<Share>,
}

/// One node's record of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub id: RecordId,
    pub job: Job,
    pub start: Boundary,
    pub end: Option<Boundary>,
    /// The time at which the node first had evidence of the run. For the time before that, sgpu
    /// relies on the start that Slurm reports.
    pub confirmed: UnixMs,
    pub holds: Vec<Hold>,
    /// The number of holds that Slurm counts as GPUs. A shard does not count.
    pub gpus: u32,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
    pub containers: Vec<ContainerName>,
}

impl Record {
    pub fn span(&self) -> Span {
        Span::new(self.start.at, self.end.map_or(UnixMs::NEVER, |end| end.at))
    }
}

/// The CPU time and RAM that a job's processes have used on one node, as read at one poll.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostUse {
    /// The CPU time so far of each step that is still running.
    pub steps: std::collections::BTreeMap<String, Millis>,
    /// The CPU time of the whole job, where it has a cgroup that counts it.
    pub cgroup_cpu: Option<Millis>,
    pub ram: Mib,
    /// How long before the poll this was read. It is not zero for a job whose last step has exited.
    pub age: Millis,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostlist_is_counted_without_listing_its_names() {
        for (nodes, count) in [
            ("gpu-1", Some(1)),
            ("a,b,c", Some(3)),
            ("gpu[01-04,07],dgx1", Some(6)),
            ("dgx1,r[1-2]n[1-3]-ib,x[9]", Some(8)),
            ("gpu[4-1]", None),
        ] {
            let job = Job { nodes: Some(nodes.to_owned()), ..Job::default() };
            assert_eq!(job.node_count(), count, "{nodes}");
        }
    }
}
