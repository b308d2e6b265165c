//! Gives a node's devices their types from slurm.conf and gres.conf, as slurmd does.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::only;
use crate::model::{Device, GresConf, Share, SlurmGpu, Vendor};

/// Sets the type of each present device that an entry of the config stands for. Any other device
/// keeps the type that it has, since the config may be missing for a while, or a card may be lost.
pub fn assign(devices: &mut [Device], conf: &GresConf) {
    let present = || devices.iter().filter(|device| device.is_present());
    let split_cards: BTreeSet<_> = present().filter_map(|device| device.parent).collect();
    let mut unmatched: Vec<&mut Device> = devices
        .iter_mut()
        .filter(|device| device.is_present() && device.managed && !split_cards.contains(&device.id))
        .collect();
    unmatched.sort_by_key(|device| (device.minor, device.id));

    // The most specific entries choose first, so that `a100` does not take an `a100_80gb`.
    let mut entries: Vec<&SlurmGpu> = conf.gpus.iter().collect();
    entries.sort_by_cached_key(|entry| {
        (Reverse((entry.file.is_some(), type_of(entry).len())), type_of(entry))
    });
    let mut spare_types = BTreeSet::new();
    for entry in entries {
        let gpu_type = type_of(entry);
        // The name of a card is also a part of the names of its MIG instances.
        let candidates = (0..unmatched.len()).filter(|at| stands_for(entry, unmatched[*at]));
        if let Some(best) = candidates.min_by_key(|at| !suits(&gpu_type, unmatched[*at])) {
            unmatched.remove(best).gpu_type = Some(gpu_type);
        } else {
            spare_types.insert(gpu_type);
        }
    }

    // An admin may choose a type that is no part of the model's name.
    let Some(gpu_type) = only(spare_types) else { return };
    for device in unmatched {
        if suits(&gpu_type, device) {
            device.gpu_type = Some(gpu_type.clone());
        }
    }
}

/// Types are kept in lower case, as those of imported runs are.
fn type_of(entry: &SlurmGpu) -> String {
    entry.kind.as_deref().unwrap_or_default().to_lowercase()
}

/// True if the type names a MIG profile and the device is a MIG instance, or if neither holds.
fn suits(gpu_type: &str, device: &Device) -> bool {
    let is_mig_instance = device.parent.is_some() && device.vendor != Some(Vendor::Amd);
    is_mig_instance == Share::of_mig_type(gpu_type).is_some()
}

fn stands_for(entry: &SlurmGpu, device: &Device) -> bool {
    if let Some(file) = entry.file {
        // The MIG instances of a card share its file, and AMD's partitions do not.
        let is_same_part = file.vendor == Vendor::Amd || device.instance == entry.instance;
        return device.file() == Some(file) && is_same_part;
    }
    // slurmd calls a detected MIG instance by its card's name and its profile, without `MIG`.
    let model = device.model.as_deref().unwrap_or_default().to_lowercase();
    model.replace(" mig ", " ").replace(' ', "_").contains(&type_of(entry))
}
