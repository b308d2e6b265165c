//! Containers, and whose they are.

use super::{GpuIndex, JobId, Mib, Pid, RawJobId, Uid, UnixMs, words};

words! {
    ContainerEngine {
        Docker = "docker",
        Podman = "podman",
        Enroot = "enroot",
        Apptainer = "apptainer",
    }
}

words! {
    /// Why a container is taken to be someone's, the surest first.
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Person {
    pub uid: Option<Uid>,
    pub name: Option<String>,
}

impl Person {
    pub fn is(&self, other: &Self) -> bool {
        if self.uid.is_some() && other.uid.is_some() {
            self.uid == other.uid
        } else {
            self.name == other.name
        }
    }
}

/// What a run's record keeps of a container.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerName {
    pub id: String,
    pub engine: ContainerEngine,
    pub name: Option<String>,
    pub image: Option<String>,
    pub outlived_job: bool,
}

/// Each image once. Enroot knows only its containers' names.
pub fn images(containers: &[ContainerName]) -> Vec<String> {
    let images = containers.iter().filter_map(|each| each.image.clone().or(each.name.clone()));
    images.collect::<std::collections::BTreeSet<String>>().into_iter().collect()
}

/// A GPU, or one of its MIG instances.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuName {
    /// Unknown if the host does not have it, or cannot be asked.
    pub index: Option<GpuIndex>,
    /// As [`super::GpuStatus::label`], or else as it was written.
    pub label: String,
}

/// A running container.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub called: ContainerName,
    pub started: UnixMs,
    pub owner: Person,
    pub evidence: Option<OwnerEvidence>,
    pub job: Option<JobId>,
    pub raw_id: Option<RawJobId>,
    pub account: Option<String>,
    /// None where there is no limit.
    pub cpuset: Option<String>,
    pub cpus: Option<f64>,
    pub given: Option<Vec<GpuName>>,
    pub used: Option<Vec<GpuName>>,
    /// Those that it uses, and its job does not hold.
    pub not_held: Vec<GpuName>,
    pub memory: Option<Mib>,
    pub utilization_percent: Option<f64>,
}

/// What tells which container a process is in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessOrigin {
    /// The short id in its cgroup's path.
    pub cgroup_id: Option<String>,
    /// The user who can name that cgroup as they please.
    pub slice_of: Option<Uid>,
    pub mount_namespace: Option<u64>,
    /// Itself, then its ancestors.
    pub lineage: Vec<(Pid, Uid)>,
}
