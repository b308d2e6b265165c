//! The last readings under DCGM's names: for Prometheus, as a stream, and as a map of jobs.

mod fields;
mod prometheus;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

pub use fields::{FIELDS, Field};
pub use prometheus::{JobLabels, exposition};

use crate::model::{GpuStatus, Holder};

/// A card or one of its MIG GPU instances. Each has its own time series.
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
        ];
        let readings = fields.iter().map(|field| (field.tag, field.value(self)));
        identity.into_iter().chain(readings).map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

/// The files that dcgm-exporter reads its `hpc_job` from, by name.
pub fn job_map(cards: &[GpuStatus]) -> BTreeMap<String, String> {
    let file =
        |entity: &Entity| Some((entity.gpu.label(), entity.jobs()?.replace(',', "\n") + "\n"));
    entities(cards).iter().filter_map(file).collect()
}
