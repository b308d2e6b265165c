//! The last readings under DCGM's names: for Prometheus, as a stream, and as a map of jobs.

mod fields;
mod prometheus;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

pub use fields::{FIELDS, Field};
pub use prometheus::exposition;

use crate::model::{GpuStatus, Holder};

/// What has series of its own: a card, or one of its GPU instances.
pub struct Entity<'a> {
    card: &'a GpuStatus,
    gpu: &'a GpuStatus,
    holders: Vec<&'a Holder>,
}

/// The compute instances of one GPU instance have its memory and activity in common, and are one.
pub fn entities(cards: &[GpuStatus]) -> Vec<Entity<'_>> {
    let mut all: Vec<Entity> = Vec::new();
    for (card, gpu) in cards
        .iter()
        .flat_map(|card| [card].into_iter().chain(&card.instances).map(move |gpu| (card, gpu)))
    {
        match all
            .last_mut()
            .filter(|last| last.card.uuid == card.uuid && last.gpu.label() == gpu.label())
        {
            Some(last) => last.holders.extend(&gpu.holders),
            None => all.push(Entity { card, gpu, holders: gpu.holders.iter().collect() }),
        }
    }
    all
}

impl Entity<'_> {
    /// Each different one, with commas between them.
    fn list(&self, of: impl Fn(&Holder) -> Option<String>) -> Option<String> {
        let mut all: Vec<String> = self.holders.iter().filter_map(|holder| of(holder)).collect();
        all.sort_unstable();
        all.dedup();
        (!all.is_empty()).then(|| all.join(","))
    }

    fn jobs(&self) -> Option<String> {
        self.list(|holder| Some(holder.id.to_string()))
    }

    /// One flat object, as DCGM's Python clients send, with the job added.
    pub fn object(&self, fields: &[&Field], host: &str, time: Value) -> Map<String, Value> {
        let own = [
            ("time", time),
            ("hostname", json!(host)),
            ("gpu", json!(self.card.index)),
            ("gpu_instance", json!(self.gpu.instance.map(|place| place.gpu))),
            ("gpu_uuid", json!(self.gpu.uuid)),
            ("job_id", json!(self.jobs())),
            ("user", json!(self.list(|holder| holder.user.clone()))),
            ("account", json!(self.list(|holder| holder.account.clone()))),
            ("lost", json!(self.gpu.is_lost)),
        ];
        let read = fields.iter().map(|field| (field.tag, field.of(self)));
        own.into_iter().chain(read).map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

/// The files that dcgm-exporter reads its `hpc_job` from, by name.
pub fn job_map(cards: &[GpuStatus]) -> BTreeMap<String, String> {
    let file =
        |entity: &Entity| Some((entity.gpu.label(), entity.jobs()?.replace(',', "\n") + "\n"));
    entities(cards).iter().filter_map(file).collect()
}
