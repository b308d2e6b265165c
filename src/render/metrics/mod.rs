//! The last readings for other tools: for Prometheus, as a stream, and as a map of jobs.

mod amd_fields;
mod fields;
mod labels;
mod links;
mod prometheus;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

pub use fields::{FIELDS, Field};
pub use labels::JobLabels;
pub use prometheus::exposition;

use crate::model::{GpuStatus, Holder, Vendor};

#[derive(Clone, Copy)]
enum AppliesTo {
    /// The field is not repeated on a card's instances, where a sum would count it again.
    Card,
    /// The field is on a whole card, or on the instances of a card that is split.
    Device,
}

/// A card, a MIG GPU instance or an AMD partition. Each has its own time series.
pub struct Entity<'a> {
    card: &'a GpuStatus,
    gpu: &'a GpuStatus,
    holders: Vec<&'a Holder>,
}

/// The compute instances of one GPU instance share its memory and activity, so they are one entity.
pub fn entities(cards: &[GpuStatus]) -> Vec<Entity<'_>> {
    let mut entities: Vec<Entity> = Vec::new();
    for card in cards {
        for gpu in std::iter::once(card).chain(&card.instances) {
            match entities.last_mut() {
                Some(last) if last.card.uuid == card.uuid && last.gpu.label() == gpu.label() => {
                    last.holders.extend(&gpu.holders);
                }
                _ => entities.push(Entity { card, gpu, holders: gpu.holders.iter().collect() }),
            }
        }
    }
    entities
}

impl Entity<'_> {
    fn is_made_by(&self, vendor: Vendor) -> bool {
        self.card.vendor == Some(vendor)
    }

    /// Returns null if the field does not apply to this entity, or is unknown.
    fn value(&self, applies_to: AppliesTo, read: fn(&GpuStatus) -> Value) -> Value {
        let applies = match applies_to {
            AppliesTo::Card => self.gpu.instance.is_none(),
            AppliesTo::Device => self.gpu.instances.is_empty(),
        };
        if applies { read(self.gpu) } else { Value::Null }
    }

    /// Joins the distinct values that the holders have, with commas between them.
    fn list(&self, value: impl Fn(&Holder) -> Option<String>) -> Option<String> {
        let values: BTreeSet<String> = self.holders.iter().copied().filter_map(value).collect();
        (!values.is_empty()).then(|| Vec::from_iter(values).join(","))
    }

    fn jobs(&self) -> Option<String> {
        self.list(|holder| Some(holder.id.to_string()))
    }

    /// One flat object, as DCGM's Python clients send, with the job added.
    pub fn object(&self, fields: &[&Field], host: &str, time: Value) -> Map<String, Value> {
        let identity = [
            ("time", time),
            ("hostname", json!(host)),
            ("gpu", json!(self.card.index)),
            ("gpu_instance", json!(self.gpu.instance.map(|instance| instance.gpu))),
            ("gpu_uuid", json!(self.gpu.uuid)),
            ("job_id", json!(self.jobs())),
            ("user", json!(self.list(|holder| holder.user.clone()))),
            ("account", json!(self.list(|holder| holder.account.clone()))),
            ("lost", json!(self.gpu.is_lost)),
            ("vendor", json!(self.card.vendor)),
        ];
        let readings = fields.iter().map(|field| (field.tag, field.value(self)));
        identity.into_iter().chain(readings).map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

/// The files that dcgm-exporter reads its `hpc_job` from, by name. It knows only NVIDIA's cards.
pub fn job_map(cards: &[GpuStatus]) -> BTreeMap<String, String> {
    let file =
        |entity: &Entity| Some((entity.gpu.label(), entity.jobs()?.replace(',', "\n") + "\n"));
    entities(cards)
        .iter()
        .filter(|entity| entity.is_made_by(Vendor::Nvidia))
        .filter_map(file)
        .collect()
}
