//! How things stand now, as against what is booked.

use super::{
    CardDetails, Celsius, Container, Device, GpuIndex, GpuName, GpuUuid, JobId, Metric, Mib,
    MigInstance, Millis, Minor, Peaks, Pid, ProcessOrigin, RawJobId, Share, SlurmIndex, Span, Uid,
    UnixMs, Usage, Visibility,
};

/// The settings of the running controller and slurmdbd that bear on sgpu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlurmSettings {
    /// Whether users may not see each other's jobs. Unknown while slurmdbd does not answer.
    pub private: Option<bool>,
    pub has_archive: bool,
    /// The Prolog runs on every node as a job starts.
    pub prolog_at_start: bool,
    /// The year and month of the controller's release. No node's is newer.
    pub release: Option<(u32, u32)>,
}

/// What a node's daemon saw last.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeStatus {
    pub gpus: Vec<GpuStatus>,
    pub runs: Vec<RecentUsage>,
    /// Why something is not being recorded.
    pub problems: Vec<String>,
    /// The same and more, each with its part of the chain. Only the node's own daemon tells these.
    pub faults: Vec<(String, String)>,
    pub containers: Vec<Container>,
    /// Why some containers are missing.
    pub engine_problems: Vec<String>,
}

/// What a job can hold: the MIG instances, and the cards that have none.
pub fn devices(cards: &[GpuStatus]) -> impl Iterator<Item = &GpuStatus> + Clone {
    cards.iter().flat_map(|card| {
        if card.instances.is_empty() { std::slice::from_ref(card) } else { &card.instances }
    })
}

impl NodeStatus {
    pub fn devices(&self) -> impl Iterator<Item = &GpuStatus> + Clone {
        devices(&self.gpus)
    }

    /// For how long all of a run's GPUs here have been measured at 0%. None unless each is being measured.
    pub fn zero_for(&self, job: RawJobId) -> Option<Millis> {
        let held = || {
            self.devices().filter_map(|gpu| {
                Some((gpu, gpu.holders.iter().find(|holder| holder.raw_id == job)?))
            })
        };
        let is_whole = |holder: &Holder| held().count() == holder.devices as usize;
        held()
            .map(|(gpu, holder)| {
                Some(gpu.zero_for.filter(|_| is_whole(holder))?.min(holder.running_for))
            })
            .min()?
    }

    /// Takes out the jobs and processes that a caller may not see.
    pub fn hide(&mut self, visible: &Visibility) {
        let hide = |gpu: &mut GpuStatus| {
            gpu.holders.retain(|holder| visible.shows(holder.uid, holder.account.as_deref()))
        };
        self.containers.retain(|each| visible.shows(each.owner.uid, each.account.as_deref()));
        for card in &mut self.gpus {
            hide(card);
            card.instances.iter_mut().for_each(hide);
            card.processes
                .iter_mut()
                .for_each(|all| all.retain(|process| visible.shows(process.uid, None)));
        }
    }
}

/// A card or a MIG instance, as last read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuStatus {
    pub index: GpuIndex,
    pub instance: Option<MigInstance>,
    pub uuid: Option<GpuUuid>,
    pub minor: Option<Minor>,
    pub name: Option<String>,
    pub utilization_percent: Option<f64>,
    pub fan_percent: Option<f64>,
    pub temperature: Option<Celsius>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    pub memory_used: Option<Mib>,
    pub memory_total: Option<Mib>,
    pub memory_free: Option<Mib>,
    /// What the compute instances of one GPU instance use together.
    pub shared_memory_used: Option<Mib>,
    pub share: Option<Share>,
    /// The driver can no longer reach it, so it has no readings.
    pub is_lost: bool,
    pub activity: Activity,
    pub details: CardDetails,
    /// A card has those of its instances too.
    pub processes: Option<Vec<LiveProcess>>,
    pub instances: Vec<GpuStatus>,
    /// From here on, only a daemon knows.
    pub slurm_index: Option<SlurmIndex>,
    /// True also where its holders are private.
    pub is_held: bool,
    pub holders: Vec<Holder>,
    /// No run holds it, and something is using it.
    pub in_other_use: bool,
    /// For how long it has been measured at 0% without a gap. None if it is not being measured.
    pub zero_for: Option<Millis>,
    /// The newest unbroken time in which polls could list its processes.
    pub processes_listed: Option<Span>,
}

/// In percent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub memory: Option<f64>,
    pub graphics: Option<f64>,
    pub sm: Option<f64>,
    pub tensor: Option<f64>,
}

impl Activity {
    pub fn of(percent: impl Fn(Metric) -> Option<f64>) -> Self {
        let [memory, graphics, sm, tensor] =
            [Metric::MemoryActivity, Metric::Graphics, Metric::Sm, Metric::Tensor].map(percent);
        Self { memory, graphics, sm, tensor }
    }
}

impl GpuStatus {
    /// `7`, or `7.2` for GPU instance 2 of that card.
    pub fn label(&self) -> String {
        self.instance
            .map_or(self.index.to_string(), |place| format!("{}.{}", self.index, place.gpu))
    }

    pub fn name(&self) -> GpuName {
        GpuName { index: Some(self.index), label: self.label() }
    }

    /// Who has it, and whether it is lost, in a few words.
    pub fn holder(&self) -> Option<String> {
        match (self.is_lost, self.user_in_words()) {
            (true, Some(names)) => Some(format!("LOST, held by {names}")),
            (true, None) => Some("LOST".to_owned()),
            (false, names) => names,
        }
    }

    fn user_in_words(&self) -> Option<String> {
        let named = self
            .holders
            .iter()
            .map(|holder| format!("{} {}", holder.id, holder.user.as_deref().unwrap_or_default()));
        match named.collect::<Vec<String>>().join(", ") {
            names if !names.is_empty() => Some(names.trim_end().to_owned()),
            _ if self.is_held => Some("(private)".to_owned()),
            _ => self.in_other_use.then(|| "outside Slurm".to_owned()),
        }
    }

    pub fn take_holders(&mut self, known: &Self) {
        (self.is_held, self.holders, self.in_other_use) =
            (known.is_held, known.holders.clone(), known.in_other_use);
        self.is_lost |= known.is_lost;
    }

    /// With no daemon, the jobs that have a process on it are all that is known.
    pub fn guess_holders(&mut self, node: &NodeStatus) {
        let on_card = node
            .gpus
            .iter()
            .filter(|card| card.index == self.index)
            .flat_map(|card| card.processes.iter().flatten());
        let holders =
            on_card.filter(|process| process.instance == self.instance).filter_map(|process| {
                let id = process.job?;
                Some(Holder {
                    id,
                    raw_id: id.leader(),
                    uid: process.uid,
                    user: process.user.clone(),
                    account: None,
                    held_for: Millis::ZERO,
                    devices: 1,
                    running_for: Millis::ZERO,
                    is_in_doubt: true,
                })
            });
        self.holders = holders.collect();
        self.holders.dedup();
    }
}

impl From<&Device> for GpuStatus {
    fn from(device: &Device) -> Self {
        Self {
            index: device.index.unwrap_or_default(),
            instance: device.instance,
            uuid: device.uuid.clone(),
            name: device.model.clone(),
            memory_total: device.memory,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub id: JobId,
    pub raw_id: RawJobId,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub held_for: Millis,
    /// How many it holds on this node.
    pub devices: u32,
    /// Since it began, or was last suspended.
    pub running_for: Millis,
    /// It may be at work on other GPUs than those that sgpu takes for its own.
    pub is_in_doubt: bool,
}

impl Holder {
    pub fn goes_by(&self, id: JobId) -> bool {
        id.names(self.id, self.raw_id)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveProcess {
    pub pid: Pid,
    /// As nvidia-smi has it: `C`, `G`, `C+G` or `M+C`.
    pub kind: Option<String>,
    pub name: Option<String>,
    pub memory: Option<Mib>,
    pub instance: Option<MigInstance>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub job: Option<JobId>,
    /// The short id.
    pub container: Option<String>,
    pub container_name: Option<String>,
    pub image: Option<String>,
    pub utilization_percent: Option<f64>,
    pub origin: ProcessOrigin,
}

impl LiveProcess {
    /// Docker's processes look like root's, and lie outside their job.
    pub fn enter(&mut self, container: &Container) {
        let called = container.called.clone();
        (self.container, self.container_name, self.image) =
            (Some(called.id), called.name, called.image);
        (self.uid, self.user, self.job) =
            (container.owner.uid, container.owner.name.clone(), container.job.or(self.job));
    }
}

/// How a run did on one node in the last few seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct RecentUsage {
    pub raw_id: RawJobId,
    pub gpus: Vec<GpuIndex>,
    pub usage: Usage,
    pub peaks: Peaks,
    /// See [`NodeStatus::zero_for`].
    pub zero_for: Option<Millis>,
}

/// A node's last word.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub cluster: String,
    pub node: String,
    pub age: Millis,
    /// None if the node is silent.
    pub status: Option<NodeStatus>,
}

/// How fresh and how whole an answer is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    /// Of the oldest readings, among the nodes that are in contact.
    pub age: Option<Millis>,
    /// The nodes whose records are missing or still on their way.
    pub lacking: Vec<MissingNode>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MissingNode {
    pub cluster: String,
    pub node: String,
    pub since: UnixMs,
}

/// What a daemon knows of itself and its node, whether or not its GPUs can be read.
#[derive(Clone, Debug, Default)]
pub struct DaemonCounters {
    pub node: String,
    pub cards: u32,
    /// Each running job, with its part of the node's cards.
    pub holdings: Vec<(Holder, Share)>,
    /// Whether each part of the chain works.
    pub parts: Vec<(&'static str, bool)>,
}
