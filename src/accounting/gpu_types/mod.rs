//! The type of a GPU, which is its name in Slurm's GRES, such as `h100` or `1g.10gb`.
//!
//! A node gives each of its devices a type ([`assign()`]), and books time to it. Some time is stored
//! without a type: that of the first release, and imported runs for which sacct names none.
//! [`GpuTypes`] finds the type of such time where the evidence allows only one.

mod assign;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use assign::assign;

use super::totals::ModelName;
use crate::model::import::ImportedGpus;
use crate::model::{Device, DeviceId, EpochId, Span};

/// The devices that one epoch of a node has had.
pub struct NodeDevices {
    pub epoch: EpochId,
    pub cluster: String,
    pub node: String,
    /// The time that the epoch covers.
    pub known: Span,
    pub devices: Vec<Device>,
}

/// The types that imported runs had on each node, by cluster and node.
pub type ImportedTypes = BTreeMap<(String, String), BTreeSet<String>>;

/// A type, or an empty string if the GPU has none or it is unknown.
type TypeName = String;

/// The types of the devices in a store. Every method returns None for a type that is unknown.
#[derive(Debug, Default)]
pub struct GpuTypes {
    of_device: BTreeMap<(EpochId, DeviceId), TypeName>,
    clusters: BTreeMap<EpochId, String>,
    /// For each cluster and model of card: its types, each from its first use to its last.
    of_model: BTreeMap<String, BTreeMap<ModelName, BTreeMap<TypeName, Span>>>,
    /// For each cluster and node: all the types that it has had.
    of_node: BTreeMap<String, BTreeMap<String, BTreeSet<TypeName>>>,
}

impl GpuTypes {
    pub fn new(nodes: &[NodeDevices], imported: &ImportedTypes) -> Self {
        let mut told: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
        for node in nodes {
            for device in &node.devices {
                if let (Some(model), Some(gpu_type)) = (&device.model, &device.gpu_type) {
                    told.entry((&node.cluster, model)).or_default().insert(gpu_type);
                }
            }
        }

        let mut types = Self::default();
        for node in nodes {
            types.clusters.insert(node.epoch, node.cluster.clone());
            let type_in_imports = type_in_imports(node, imported);
            // Slurm has no type for a card that it does not give to jobs.
            let is_in_slurm = |device: &&Device| device.managed || device.gpu_type.is_some();
            for device in node.devices.iter().filter(is_in_slurm) {
                let type_of_same_model =
                    || only(told.get(&(node.cluster.as_str(), device.model.as_deref()?))?).copied();
                // The model of a card that the driver has never shown is Slurm's type for it.
                let listed_as = device.model.as_deref().filter(|_| device.uuid.is_none());
                let own = device.gpu_type.as_deref().or(listed_as);
                let gpu_type = own.or(type_in_imports).or_else(type_of_same_model);
                types.add(node, device, gpu_type.unwrap_or_default().to_lowercase());
            }
        }
        types
    }

    fn add(&mut self, node: &NodeDevices, device: &Device, gpu_type: TypeName) {
        self.of_device.insert((node.epoch, device.id), gpu_type.clone());
        let present = device.present.within(node.known);
        if present.is_empty() {
            return;
        }
        let card = node.devices.iter().find(|card| card.id == device.card());
        let model = card.and_then(|card| card.model.clone()).unwrap_or_default();
        let of_model = self.of_model.entry(node.cluster.clone()).or_default().entry(model);
        let in_use = of_model.or_default().entry(gpu_type.clone()).or_insert(present);
        *in_use = Span::new(in_use.start.min(present.start), in_use.end.max(present.end));
        let of_node = self.of_node.entry(node.cluster.clone()).or_default();
        of_node.entry(node.node.clone()).or_default().insert(gpu_type);
    }

    pub fn of_device(&self, epoch: EpochId, device: DeviceId) -> Option<&str> {
        known(self.of_device.get(&(epoch, device))?)
    }

    /// Returns the type of a hold in a span, where the ledger has booked it to cards of a model.
    pub fn of_hold(
        &self,
        epoch: EpochId,
        device: Option<DeviceId>,
        model: &str,
        span: Span,
    ) -> Option<&str> {
        match device {
            Some(device) => self.of_device(epoch, device),
            None => known(only(self.of_model(self.clusters.get(&epoch)?, model, span))?),
        }
    }

    /// Returns every type that a cluster's cards of one model, and their MIG instances, may have
    /// had in a span. An empty string stands for an unknown type.
    pub fn of_model(&self, cluster: &str, model: &str, span: Span) -> Vec<&str> {
        let types = self.of_model.get(cluster).and_then(|models| models.get(model));
        let in_span = types.into_iter().flatten().filter(|(_, used)| !used.within(span).is_empty());
        in_span.map(|(gpu_type, _)| gpu_type.as_str()).collect()
    }

    /// If sacct names no type, the GPUs have that of their node, provided that it has only one.
    pub fn of_imported<'a>(&'a self, cluster: &str, gpus: &'a ImportedGpus) -> Option<&'a str> {
        known(&gpus.model).or_else(|| known(only(self.of_node.get(cluster)?.get(&gpus.node)?)?))
    }

    /// Returns the type of each recorded device that has one.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.of_device.values().filter_map(|gpu_type| known(gpu_type))
    }
}

/// Returns the type that imported runs had on a node, if it must be that of all its devices.
fn type_in_imports<'a>(node: &NodeDevices, imported: &'a ImportedTypes) -> Option<&'a str> {
    let managed = node.devices.iter().filter(|device| device.managed);
    only(managed.map(|device| &device.model).collect::<BTreeSet<_>>())?;
    only(imported.get(&(node.cluster.clone(), node.node.clone()))?).map(String::as_str)
}

/// Returns the item of a collection that has exactly one.
pub fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}

fn known(gpu_type: &str) -> Option<&str> {
    (!gpu_type.is_empty()).then_some(gpu_type)
}
