//! Containers and their owners.

use super::{GpuIndex, JobId, Mib, Pid, RawJobId, Uid, UnixMs, words};

words! {
    /// The program that runs a container.
    ContainerEngine {
        Docker = "docker",
        Podman = "podman",
        Enroot = "enroot",
        Apptainer = "apptainer",
    }
}

words! {
    /// How sgpu decided who owns a container. The most reliable kind of evidence comes first.
    OwnerEvidence {
        Process = "process",
        Rootless = "rootless_engine",
        Job = "job",
        Use = "gpu_in_use",
        ComposeFolder = "compose_folder",
        Mount = "mount",
        ContainerUser = "container_user",
        Variable = "variable",
        Conflict = "hints_disagree",
    }
}

/// A user who is known by uid, by name or by both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Person {
    pub uid: Option<Uid>,
    pub name: Option<String>,
}

impl Person {
    /// Returns true for the same user. It compares the uids if both are known, and else the names.
    pub fn is(&self, other: &Self) -> bool {
        if self.uid.is_some() && other.uid.is_some() {
            self.uid == other.uid
        } else {
            self.name == other.name
        }
    }
}

/// The identity of a container, which is the part of it that a run's record keeps.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerName {
    pub id: String,
    pub engine: ContainerEngine,
    pub name: Option<String>,
    pub image: Option<String>,
    /// True if the container was still running after its job had ended.
    pub outlived_job: bool,
}

/// Lists the containers' images without duplicates. Enroot does not know a container's image, so
/// the container's name is used in its place.
pub fn images(containers: &[ContainerName]) -> Vec<String> {
    let images = containers
        .iter()
        .filter_map(|container| container.image.clone().or(container.name.clone()));
    images.collect::<std::collections::BTreeSet<String>>().into_iter().collect()
}

/// How a GPU or a MIG instance is named to users.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuName {
    /// The card's index. It is None if the host does not have this GPU, or cannot be asked.
    pub index: Option<GpuIndex>,
    /// The text of [`super::GpuStatus::label`], or for an unknown GPU the name that the user wrote.
    pub label: String,
}

/// A running container, with its owner and its use of GPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub identity: ContainerName,
    pub started: UnixMs,
    pub owner: Person,
    pub evidence: Option<OwnerEvidence>,
    pub job: Option<JobId>,
    pub raw_id: Option<RawJobId>,
    pub account: Option<String>,
    /// The CPUs on which the container may run. It is None if there is no limit.
    pub cpuset: Option<String>,
    /// The container's CPU quota, as a number of CPUs. It is None if there is no limit.
    pub cpus: Option<f64>,
    /// The GPUs to which the container has access. It is None if that is unknown.
    pub given: Option<Vec<GpuName>>,
    /// The GPUs on which the container has a process. It is None if that is unknown.
    pub used: Option<Vec<GpuName>>,
    /// The GPUs that the container uses although its job does not hold them.
    pub not_held: Vec<GpuName>,
    /// The GPU memory that the container's processes use.
    pub memory: Option<Mib>,
    pub utilization_percent: Option<f64>,
}

/// The facts about a process that show which container it is in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessOrigin {
    /// The short container id in the path of the process's cgroup.
    pub cgroup_id: Option<String>,
    /// The user in whose systemd slice the cgroup lies. That user can give the cgroup any name.
    pub slice_of: Option<Uid>,
    pub mount_namespace: Option<u64>,
    /// The process itself and then its ancestors, each with its owner.
    pub lineage: Vec<(Pid, Uid)>,
}
