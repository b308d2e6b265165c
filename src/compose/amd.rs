//! Which AMD GPUs a container is given, and which of them ROCm shows to its server.

use anyhow::{Result, bail, ensure};

use super::devices::{GivenGpus, describe_count, pick};
use super::host::{GpuId, MAX_GPUS, TargetHost};
use super::shell::UNKNOWN;
use super::variables::EnvironmentVariables;
use super::yaml::YamlPosition;
use super::{Remarks, quoted};
use crate::model::Vendor;
use crate::model::amd_access::{AmdAccess, AmdSelection, amd_uuid};

const ROCR_VISIBLE: &str = "ROCR_VISIBLE_DEVICES";
/// HIP obeys the first of these that is not empty.
const HIP_VISIBLE: [&str; 2] = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

/// Gives the service's AMD GPUs. If they are unknown, the error says why and what to do.
pub fn given(
    access: &AmdAccess,
    position: &YamlPosition,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<GivenGpus, &'static str> {
    let mut access = access.clone();
    // A plan for another host reads the ids of a request as that host's indexes, for either make.
    if !host.is_measured() && !access.requests.is_empty() {
        access.runtime_list.get_or_insert_default();
    }
    let mut all = Vec::new();
    for selection in access.selections(&host.amd_aliases) {
        let gpus = if host.is_measured() {
            on_this_host(selection, host)?
        } else {
            on_another_host(selection, host)?
        };
        let count = gpus.ids(host).len();
        let missing = match selection {
            AmdSelection::Numbers { first, last } if count <= (last - first) as usize => {
                Some(format!("AMD GPU {last}"))
            }
            AmdSelection::RenderNode(minor) if count == 0 => Some(format!("renderD{minor}")),
            _ => None,
        };
        remarks.warnings.extend(missing.map(|name| {
            position.locate(format!("it asks for {name}, which is not among the host's GPUs"))
        }));
        all.push(gpus);
    }
    Ok(GivenGpus::union(all))
}

fn on_this_host(selection: AmdSelection, host: &TargetHost) -> Result<GivenGpus, &'static str> {
    let gpus = selection.devices(host.cards()).ok_or(match selection {
        _ if !host.has_amd() => {
            "it asks for AMD GPUs and this host shows none, so it is left out: \
             plan for another host with --host-gpus N"
        }
        AmdSelection::Unknown => {
            "no CDI spec in /etc/cdi or /var/run/cdi and no link in /dev/dri names its GPUs, so \
             it is left out: run `amd-ctk cdi generate`, or list its render nodes"
        }
        AmdSelection::UniqueId(_) => {
            "one of its ids names no whole card of this host, so it is left out: \
             use the numbers from `amd-ctk gpu list`"
        }
        _ => "its GPUs are unknown while a card cannot be read, so it is left out: see `sgpu gpus`",
    })?;
    Ok(GivenGpus::of(gpus.into_iter().map(GpuId::of_amd).collect()))
}

fn on_another_host(selection: AmdSelection, host: &TargetHost) -> Result<GivenGpus, &'static str> {
    Ok(match selection {
        AmdSelection::All => GivenGpus::all_of(Vendor::Amd, host),
        AmdSelection::Numbers { first, last } => {
            let on_host = (first..host.count.unwrap_or(MAX_GPUS)).take_while(|gpu| *gpu <= last);
            GivenGpus::of(on_host.map(GpuId::card).collect())
        }
        AmdSelection::UniqueId(id) => GivenGpus::of(vec![GpuId::Uuid(amd_uuid(id).0)]),
        AmdSelection::RenderNode(_) | AmdSelection::Unknown => {
            return Err("only its host knows which GPUs its render nodes or CDI names mean, so \
                 it is left out: run `sgpu compose` on that host");
        }
    })
}

/// Gives the variables that narrow the container's GPUs, in the order in which they apply.
pub fn filters(environment: &EnvironmentVariables) -> Vec<(&'static str, &str)> {
    let variable = |name: &'static str| Some((name, environment.get(name)?.as_str()));
    let hip = HIP_VISIBLE.into_iter().filter_map(variable).find(|(_, list)| !list.is_empty());
    variable(ROCR_VISIBLE).into_iter().chain(hip).collect()
}

/// Gives a warning if it is unknown what one of the variables selects, with that variable's name.
pub fn unknown_filter(
    given: &GivenGpus,
    filters: &[(&'static str, &str)],
    host: &TargetHost,
) -> Option<(&'static str, String)> {
    let ids = given.ids(host);
    let whole_cards: Vec<GpuId> = ids.iter().filter(|id| !id.is_mig_instance()).cloned().collect();
    // The driver's release decides which UUID ROCm has for a partition, so it is not sgpu's.
    let may_be_partition = |entry: &str| {
        entry.starts_with("GPU-")
            && whole_cards.len() < ids.len()
            && pick(entry, &whole_cards, host).is_none()
    };
    filters.iter().find_map(|&(name, list)| {
        let cause = if list.contains(UNKNOWN) {
            "is known only in the container"
        } else if list.split(',').map(str::trim).any(may_be_partition) {
            "has a UUID that may be that of any partition"
        } else {
            return None;
        };
        Some((name, format!("{name} {cause}, so it is left out")))
    })
}

/// Gives the first `needed` GPUs that ROCm shows.
pub fn used(
    given: &GivenGpus,
    filters: &[(&str, &str)],
    needed: usize,
    host: &TargetHost,
) -> Result<Vec<GpuId>> {
    let mut shown = given.ids(host);
    ensure!(
        !shown.is_empty(),
        "it is given no GPU: list /dev/kfd and /dev/dri or a render node under `devices`, \
         or use `runtime: amd` with AMD_VISIBLE_DEVICES"
    );
    ensure!(
        shown.len() >= needed,
        "it needs {needed} GPUs, and the container has {}: \
         give it more, or lower its parallel sizes",
        describe_count(shown.len())
    );
    shown.sort_by_key(|id| host.rocm_position(id));
    for (name, list) in filters {
        let available = match shown.len() {
            count if count == MAX_GPUS as usize => "the host's GPUs".to_owned(),
            count => describe_count(count),
        };
        shown = apply_filter(name, list, &shown, host);
        if shown.len() < needed {
            bail!(
                "it needs {needed} of its GPUs, and {name}={} selects {} from {available}: \
                 use those numbers, or remove the variable",
                quoted(list),
                shown.len()
            );
        }
    }
    shown.truncate(needed);
    Ok(shown)
}

/// Each variable ends at the first entry that names no GPU. `ROCR_VISIBLE_DEVICES` also ends at a
/// GPU that is named twice, which HIP only skips.
fn apply_filter(name: &str, list: &str, shown: &[GpuId], host: &TargetHost) -> Vec<GpuId> {
    let is_rocr = name == ROCR_VISIBLE;
    let entries = list.split(',').map(|entry| if is_rocr { entry.trim() } else { entry });
    let mut picks = Vec::new();
    for entry in entries.take(MAX_GPUS as usize) {
        match pick(entry, shown, host) {
            Some(gpu) if !picks.contains(&gpu) => picks.push(gpu),
            Some(_) if !is_rocr => {}
            _ => break,
        }
    }
    picks
}

/// Gives a warning if the server takes only some of its GPUs, and ROCm's order of them is unknown.
pub fn order_warning(
    given: &GivenGpus,
    filters: &[(&str, &str)],
    used: &[GpuId],
    host: &TargetHost,
) -> Option<&'static str> {
    // With `all` on another host, the plan simply has ROCm's numbers.
    let GivenGpus::These(ids) = given else { return None };
    let picks_by_uuid = filters.iter().any(|(_, list)| list.starts_with("GPU-"));
    let is_order_known = ids.iter().all(|id| host.rocm_position(id).is_some());
    (used.len() < ids.len() && !picks_by_uuid && !is_order_known).then_some(
        "which of its GPUs it takes depends on ROCm's order, which may not be that of the \
         indexes: give it only the GPUs that it needs, or run `sgpu compose` on its host",
    )
}
