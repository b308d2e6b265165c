//! The current state of nodes and GPUs, as opposed to the accounted past.

use super::hardware::{HardwareState, InfinibandPort};
use super::{
    CardDetails, Celsius, Container, Device, DeviceFile, GpuIndex, GpuName, GpuUuid, JobId, Metric,
    Mib, MigInstance, Millis, Minor, Peaks, Pid, ProcessOrigin, RawJobId, Share, SlurmIndex, Span,
    Uid, UnixMs, Usage, Vendor, Visibility,
};

/// The settings of the running slurmctld and slurmdbd that matter to sgpu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlurmSettings {
    /// True if users may not see each other's jobs. It is None while slurmdbd does not answer.
    pub private: Option<bool>,
    /// True if Slurm keeps an accounting database that sacct can read.
    pub has_archive: bool,
    /// True if the Prolog runs on every node of a job when the job starts.
    pub prolog_at_start: bool,
    /// The year and month of the controller's release. No node has a newer release.
    pub release: Option<(u32, u32)>,
}

/// The latest state that a node's daemon has seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeStatus {
    pub gpus: Vec<GpuStatus>,
    pub runs: Vec<RecentUsage>,
    /// Each entry says why something is not being recorded.
    pub problems: Vec<String>,
    /// The problems and some lesser faults, each as the name of the component and a message. `sgpu
    /// doctor` shows them. Only the node's own daemon reports them.
    pub faults: Vec<(String, String)>,
    pub containers: Vec<Container>,
    /// Each entry says why some containers are missing from the list.
    pub engine_problems: Vec<String>,
    /// It is empty if the node has no InfiniBand ports, or if they cannot be read.
    pub infiniband: Vec<InfinibandPort>,
}

/// Returns the devices that a job can hold: the MIG instances, and the cards that have none.
pub fn devices(cards: &[GpuStatus]) -> impl Iterator<Item = &GpuStatus> + Clone {
    cards.iter().flat_map(|card| {
        if card.instances.is_empty() { std::slice::from_ref(card) } else { &card.instances }
    })
}

impl NodeStatus {
    pub fn devices(&self) -> impl Iterator<Item = &GpuStatus> + Clone {
        devices(&self.gpus)
    }

    /// Returns how long all of a run's GPUs on this node have been measured at 0%. It returns None
    /// unless every one of them is being measured.
    pub fn zero_for(&self, job: RawJobId) -> Option<Millis> {
        let held = || {
            self.devices().filter_map(|gpu| {
                Some((gpu, gpu.holders.iter().find(|holder| holder.raw_id == job)?))
            })
        };
        let held_count = held().count();
        let zero_time = |(gpu, holder): (&GpuStatus, &Holder)| {
            if held_count != holder.devices as usize {
                return None;
            }
            Some(gpu.zero_for?.min(holder.running_for))
        };
        // None sorts before every Some, so one unmeasured GPU makes the result None.
        held().map(zero_time).min()?
    }

    /// Removes the jobs, containers and processes that a caller may not see.
    pub fn hide(&mut self, visible: &Visibility) {
        let hide = |gpu: &mut GpuStatus| {
            gpu.holders.retain(|holder| visible.shows(holder.uid, holder.account.as_deref()))
        };
        self.containers
            .retain(|container| visible.shows(container.owner.uid, container.account.as_deref()));
        for card in &mut self.gpus {
            hide(card);
            card.instances.iter_mut().for_each(hide);
            if let Some(processes) = &mut card.processes {
                processes.retain(|process| visible.shows(process.uid, None));
            }
        }
    }
}

/// The latest readings of a card or of a MIG instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuStatus {
    pub index: GpuIndex,
    pub instance: Option<MigInstance>,
    pub uuid: Option<GpuUuid>,
    pub vendor: Option<Vendor>,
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
    /// The memory that the compute instances of one GPU instance use together.
    pub shared_memory_used: Option<Mib>,
    pub share: Option<Share>,
    /// True if the driver can no longer reach the card, which then has no readings.
    pub is_lost: bool,
    pub activity: Activity,
    pub details: CardDetails,
    /// It is known only for a whole card that can be reached.
    pub hardware: HardwareState,
    /// The processes on the device. A card's list includes those of its MIG instances. It is None
    /// if they could not be listed.
    pub processes: Option<Vec<LiveProcess>>,
    pub instances: Vec<GpuStatus>,
    /// Slurm's index for the device. Only a daemon knows this field and the ones below it.
    pub slurm_index: Option<SlurmIndex>,
    /// True if a job holds the device, even if the caller may not see that job.
    pub is_held: bool,
    pub holders: Vec<Holder>,
    /// True if no run holds the device and yet something is using it.
    pub in_other_use: bool,
    /// How long the device has been measured at 0% without a gap. It is None if the device is not
    /// being measured.
    pub zero_for: Option<Millis>,
    /// The latest unbroken span in which polls could list the device's processes.
    pub processes_listed: Option<Span>,
}

/// How active each part of a GPU is, in percent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub memory: Option<f64>,
    pub graphics: Option<f64>,
    pub sm: Option<f64>,
    pub tensor: Option<f64>,
    pub flops: Option<f64>,
}

impl Activity {
    pub fn of(percent: impl Fn(Metric) -> Option<f64>) -> Self {
        let [memory, graphics, sm, tensor] =
            [Metric::MemoryActivity, Metric::Graphics, Metric::Sm, Metric::Tensor].map(&percent);
        Self { memory, graphics, sm, tensor, flops: percent(Metric::Flops) }
    }
}

impl GpuStatus {
    /// Returns `7` for card 7, or `7.2` for GPU instance 2 of that card.
    pub fn label(&self) -> String {
        self.instance
            .map_or(self.index.to_string(), |instance| format!("{}.{}", self.index, instance.gpu))
    }

    pub fn file(&self) -> Option<DeviceFile> {
        DeviceFile::of(self.vendor, self.minor)
    }

    pub fn is_amd(&self) -> bool {
        self.vendor == Some(Vendor::Amd)
    }

    pub fn name(&self) -> GpuName {
        GpuName { index: Some(self.index), label: self.label() }
    }

    /// Returns a few words that say who holds the device, and whether it is lost.
    pub fn holder(&self) -> Option<String> {
        match (self.is_lost, self.holder_names()) {
            (true, Some(names)) => Some(format!("LOST, held by {names}")),
            (true, None) => Some("LOST".to_owned()),
            (false, names) => names,
        }
    }

    fn holder_names(&self) -> Option<String> {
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

    /// Copies the holders from a daemon's status of the same device.
    pub fn take_holders(&mut self, known: &Self) {
        self.is_held = known.is_held;
        self.holders = known.holders.clone();
        self.in_other_use = known.in_other_use;
        self.is_lost |= known.is_lost;
    }

    /// Takes the jobs that have a process on the device as its holders. Without a daemon, nothing
    /// else is known.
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
                    partition: None,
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
            vendor: device.vendor,
            name: device.model.clone(),
            memory_total: device.memory,
            ..Self::default()
        }
    }
}

/// A running job that holds a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub id: JobId,
    pub raw_id: RawJobId,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub account: Option<String>,
    /// The job's partition in Slurm. Only the node's own daemon knows it.
    pub partition: Option<String>,
    pub held_for: Millis,
    /// The number of devices that the job holds on this node.
    pub devices: u32,
    /// The time since the job started or was last suspended.
    pub running_for: Millis,
    /// True if the job may be working on other GPUs than those that sgpu has matched to it.
    pub is_in_doubt: bool,
}

impl Holder {
    /// Returns true if a user who types `id` means this job.
    pub fn has_id(&self, id: JobId) -> bool {
        id.names(self.id, self.raw_id)
    }
}

/// A process that is on a GPU now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveProcess {
    pub pid: Pid,
    /// The type of the process as nvidia-smi shows it: `C`, `G`, `C+G` or `M+C`.
    pub kind: Option<String>,
    pub name: Option<String>,
    pub memory: Option<Mib>,
    pub instance: Option<MigInstance>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub job: Option<JobId>,
    /// The short id of the process's container.
    pub container: Option<String>,
    pub container_name: Option<String>,
    pub image: Option<String>,
    pub utilization_percent: Option<f64>,
    pub origin: ProcessOrigin,
}

impl LiveProcess {
    /// Gives the process the name, the owner and the job of its container. Without this, Docker's
    /// processes would appear to belong to root and to lie outside their job.
    pub fn enter(&mut self, container: &Container) {
        self.container = Some(container.identity.id.clone());
        self.container_name = container.identity.name.clone();
        self.image = container.identity.image.clone();
        self.uid = container.owner.uid;
        self.user = container.owner.name.clone();
        self.job = container.job.or(self.job);
    }
}

/// A run's usage on one node in the last few seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct RecentUsage {
    pub raw_id: RawJobId,
    pub gpus: Vec<GpuIndex>,
    pub usage: Usage,
    pub peaks: Peaks,
    /// See [`NodeStatus::zero_for`].
    pub zero_for: Option<Millis>,
}

/// The latest status that a node has reported.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub cluster: String,
    pub node: String,
    /// The time since the node reported.
    pub age: Millis,
    /// The status, which is None if the node has stopped reporting.
    pub status: Option<NodeStatus>,
}

/// How fresh and how complete an answer is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    /// The age of the oldest readings, among the nodes that are in contact.
    pub age: Option<Millis>,
    /// The nodes whose records are missing or still on their way.
    pub missing_nodes: Vec<MissingNode>,
}

/// A node whose records the collector does not have in full.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingNode {
    pub cluster: String,
    pub node: String,
    /// Records may be missing from this time on.
    pub since: UnixMs,
}

/// What a daemon knows about itself and its node, even if the GPUs cannot be read.
#[derive(Clone, Debug, Default)]
pub struct DaemonCounters {
    pub cluster: String,
    pub node: String,
    pub cards: u32,
    /// Each running job, with its share of the node's cards.
    pub holdings: Vec<(Holder, Share)>,
    /// The name of each component of the daemon, and whether it works.
    pub parts: Vec<(&'static str, bool)>,
}
