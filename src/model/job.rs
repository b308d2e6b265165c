use super::{
    ContainerName, DeviceId, JobId, Mib, Millis, RawJobId, RecordId, Share, SlurmIndex, Span, Uid,
    UnixMs, words,
};

words! {
    /// The states in which Slurm leaves a run, and those that lead there.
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
        /// It has its nodes, which are not ready yet.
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
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Suspended)
    }

    pub fn is_final(self) -> bool {
        use JobState::{BootFail, Completed, Failed, NodeFail, OutOfMemory};
        self.is_killed() || matches!(self, Completed | Failed | NodeFail | BootFail | OutOfMemory)
    }

    /// True where Slurm signals the processes at its EndTime and they may take a while to go.
    pub fn is_killed(self) -> bool {
        use JobState::{Cancelled, Deadline, Preempted, Requeued, Timeout};
        matches!(self, Cancelled | Timeout | Preempted | Deadline | Requeued)
    }
}

/// What is known of a run as a whole, from its hooks or from Slurm.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub raw_id: RawJobId,
    pub id: Option<JobId>,
    pub restart: Option<u32>,
    pub name: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub state: Option<JobState>,
    /// `STATUS:SIGNAL`, as sacct prints it.
    pub exit_code: Option<String>,
    pub submit: Option<UnixMs>,
    pub eligible: Option<UnixMs>,
    /// Slurm's StartTime. With the cluster and the raw id, it is the run's key.
    pub slurm_start: Option<UnixMs>,
    pub slurm_end: Option<UnixMs>,
    pub time_limit: Option<Millis>,
    /// A hostlist.
    pub nodes: Option<String>,
    pub cpus: Option<u32>,
    pub memory: Option<Mib>,
    pub gpus: Option<u32>,
}

/// Takes each field of `$from` that is known.
macro_rules! take_known {
    ($to:ident, $from:ident: $($field:ident),*) => {
        $(if $from.$field.is_some() {
            $to.$field.clone_from(&$from.$field);
        })*
    };
}

impl Job {
    pub fn shown_id(&self) -> JobId {
        self.id.unwrap_or(JobId::Plain(self.raw_id))
    }

    pub fn goes_by(&self, id: JobId) -> bool {
        id.names(self.shown_id(), self.raw_id)
    }

    /// From when it could have started until it did.
    pub fn wait(&self) -> Option<Millis> {
        Some(Span::new(self.eligible.or(self.submit)?, self.slurm_start?).len())
    }

    /// Takes what all the runs of one job have in common.
    pub fn learn_name(&mut self, from: &Self) {
        take_known!(self, from: id, name, uid, user, qos, time_limit);
    }

    /// Takes all that a later account of the same run knows. A final state is never undone.
    pub fn learn(&mut self, from: &Self) {
        self.learn_name(from);
        take_known!(self, from: restart, account, partition, submit, eligible, slurm_start);
        take_known!(self, from: nodes, cpus, memory, gpus);
        if !self.state.is_some_and(JobState::is_final) || from.state.is_some_and(JobState::is_final)
        {
            take_known!(self, from: state, exit_code, slurm_end);
        }
    }

    /// False if the two differ in something that never changes within a run.
    pub fn may_be(&self, other: &Self) -> bool {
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

/// One GPU of a job on one node, as Slurm names it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub index: Option<SlurmIndex>,
    /// Its entry in the hook's `CUDA_VISIBLE_DEVICES`: a UUID, or the index again.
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
    HookKind {
        Prolog = "prolog",
        Epilog = "epilog",
    }
}

/// What a Prolog or an Epilog was told.
#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub kind: HookKind,
    pub job: Job,
    pub grants: Vec<Grant>,
    pub portion: Option<Portion>,
    /// The name of the job's cgroup, from Slurm 26.05.
    pub sluid: Option<String>,
}

/// A run in the collector's listing for a node: its id, its StartTime and its state.
pub type ListedRun = (RawJobId, Option<UnixMs>, Option<JobState>);

/// What Slurm says of a job when one node asks.
#[derive(Clone, Debug, PartialEq)]
pub struct SlurmJobReport {
    pub job: Job,
    /// This node is among the job's.
    pub here: bool,
    /// Its GPUs on this node, without indices where only their number is known.
    pub grants: Vec<Grant>,
    pub portion: Portion,
    /// The name of the job's cgroup, from Slurm 26.05.
    pub sluid: Option<String>,
}

words! {
    /// How the start or the end of a hold is known.
    KnownBy {
        Hook = "hook",
        Slurm = "slurm",
        LastSeen = "last_seen",
    }
}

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

/// A run's claim on a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hold {
    pub grant: Grant,
    pub device: Option<DeviceId>,
    pub mapped_by: Option<MappedBy>,
    /// Unknown on a GPU with shards, until Slurm says what the job asked for.
    pub share: Option<Share>,
}

/// One node's record of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub id: RecordId,
    pub job: Job,
    pub start: Boundary,
    pub end: Option<Boundary>,
    /// When the node first had evidence of the run. Before that, the start is Slurm's word.
    pub confirmed: UnixMs,
    pub holds: Vec<Hold>,
    /// The holds that Slurm counts as GPUs: a shard is none.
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

/// What a job's processes on one node have used, as read at one poll.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostUse {
    /// The CPU time of each live step so far.
    pub steps: std::collections::BTreeMap<String, Millis>,
    /// The CPU time of the whole job, where it has a cgroup that counts it.
    pub cgroup_cpu: Option<Millis>,
    pub ram: Mib,
    /// How long before the poll this was read. It is not zero for a job whose last step has exited.
    pub age: Millis,
}
