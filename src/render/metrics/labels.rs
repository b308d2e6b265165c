//! The labels of Prometheus series.
//!
//! All series of one GPU have the same labels, so that a query can join them without `on (...)`.
//! Some labels are on every make, so that one query covers a mixed cluster. The others are those
//! of the maker's own exporter.

use super::Entity;
use crate::model::{DaemonCounters, GpuStatus, Holder, Vendor};

/// A label's name and value. One with no value is left out.
pub(super) type Label = (&'static str, Option<String>);

/// Whether series say which job holds a GPU. Under PrivateData they must not.
#[derive(Clone, Copy, PartialEq)]
pub enum JobLabels {
    Shown,
    Hidden,
}

/// Returns the text that goes between a series' braces.
pub(super) fn join(pairs: impl IntoIterator<Item = Label>) -> String {
    let quote = |(name, value): Label| {
        let value = value?.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("{name}=\"{value}\""))
    };
    pairs.into_iter().filter_map(quote).collect::<Vec<String>>().join(",")
}

pub(super) fn host(counters: &DaemonCounters) -> Label {
    ("Hostname", Some(counters.node.clone()))
}

pub(super) fn of_job(holder: &Holder, counters: &DaemonCounters) -> String {
    let job = Some(holder.id.to_string());
    join([host(counters), ("hpc_job", job.clone()), ("namespace", namespace(holder)), ("pod", job)])
}

pub(super) fn of_entity(entity: &Entity, counters: &DaemonCounters, jobs: JobLabels) -> String {
    let Entity { card, gpu, .. } = entity;
    let mut pairs = vec![
        ("gpu", Some(card.index.to_string())),
        ("UUID", uuid(card)),
        ("pci_bus_id", card.details.pci_bus_id.clone()),
        ("modelName", card.name.clone()),
        host(counters),
    ];
    pairs.extend(match card.vendor {
        Some(Vendor::Nvidia) => dcgm_device(entity),
        Some(Vendor::Amd) => amd_device(entity, counters),
        None => Vec::new(),
    });
    pairs.push(("GPU_I_ID", gpu.instance.map(|instance| instance.gpu.to_string())));
    if jobs == JobLabels::Shown {
        pairs.extend([("hpc_job", entity.jobs()), ("namespace", entity.list(namespace))]);
        pairs.extend(match card.vendor {
            Some(Vendor::Amd) => amd_jobs(entity),
            Some(Vendor::Nvidia) | None => vec![("pod", entity.jobs())],
        });
    }
    join(pairs)
}

fn dcgm_device(Entity { card, gpu, .. }: &Entity) -> Vec<Label> {
    vec![
        ("device", Some(format!("nvidia{}", card.index))),
        ("DCGM_FI_DRIVER_VERSION", card.details.driver.clone()),
        ("GPU_I_PROFILE", profile(gpu).map(str::to_owned)),
    ]
}

fn amd_device(Entity { card, gpu, .. }: &Entity, counters: &DaemonCounters) -> Vec<Label> {
    // AMD's exporter puts the figures of a whole card on partition 0.
    let partition = gpu.instance.map_or(0, |instance| instance.gpu);
    let mode = card.instances.first().and_then(profile);
    vec![
        ("gpu_id", Some(card.index.to_string())),
        ("gpu_uuid", uuid(gpu)),
        ("gpu_partition_id", Some(partition.to_string())),
        ("gpu_compute_partition_type", mode.map(str::to_lowercase)),
        ("card_model", card.name.clone()),
        ("driver_version", card.details.driver.clone()),
        ("hostname", Some(counters.node.clone())),
        ("cluster_name", Some(counters.cluster.clone())),
    ]
}

/// There is no `pod`, because AMD's dashboards would show the job again as a Kubernetes pod.
fn amd_jobs(entity: &Entity) -> Vec<Label> {
    vec![
        ("job_id", entity.jobs()),
        ("job_user", entity.list(|holder| holder.user.clone())),
        ("job_partition", entity.list(|holder| holder.partition.clone())),
    ]
}

fn uuid(gpu: &GpuStatus) -> Option<String> {
    gpu.uuid.as_ref().map(|uuid| uuid.0.clone())
}

/// Returns a MIG instance's profile, such as `1g.10gb`, or a partition's mode, such as `CPX`. Each
/// is the last word of the device's name.
fn profile(gpu: &GpuStatus) -> Option<&str> {
    gpu.instance.and(gpu.name.as_deref())?.rsplit(' ').next()
}

fn namespace(holder: &Holder) -> Option<String> {
    holder.account.clone().or(holder.user.clone()).or(holder.uid.map(|uid| uid.to_string()))
}
