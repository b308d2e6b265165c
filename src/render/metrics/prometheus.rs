//! Prometheus's text format.
//!
//! It is written by hand because the client libraries add `_total` to the name of a counter, and
//! DCGM's names do not have it.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use super::{Entity, FIELDS, entities};
use crate::model::{DaemonCounters, Holder, NodeStatus, ReadingSource, Share};

/// A label's name and value. One with no value is left out.
type Label = (&'static str, Option<String>);

#[derive(Clone, Copy)]
pub(super) enum MetricType {
    Counter,
    Gauge,
}

/// Whether series say which job holds a GPU. Under PrivateData they must not.
#[derive(Clone, Copy, PartialEq)]
pub enum JobLabels {
    Shown,
    Hidden,
}

fn labels(pairs: impl IntoIterator<Item = Label>) -> String {
    let quote = |(name, value): Label| {
        let value = value?.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("{name}=\"{value}\""))
    };
    pairs.into_iter().filter_map(quote).collect::<Vec<String>>().join(",")
}

fn namespace(holder: &Holder) -> Option<String> {
    holder.account.clone().or(holder.user.clone()).or(holder.uid.map(|uid| uid.to_string()))
}

fn job_labels(namespace: Option<String>, jobs: Option<String>) -> [Label; 3] {
    [("hpc_job", jobs.clone()), ("namespace", namespace), ("pod", jobs)]
}

fn entity_labels(entity: &Entity, host: &Label, jobs: JobLabels) -> String {
    let Entity { card, gpu, .. } = entity;
    let profile = gpu.instance.and(gpu.name.as_deref()).and_then(|name| name.rsplit(' ').next());
    let mut pairs = vec![
        ("gpu", Some(card.index.to_string())),
        ("UUID", card.uuid.as_ref().map(|uuid| uuid.0.clone())),
        ("pci_bus_id", card.details.pci_bus_id.clone()),
        ("device", Some(format!("nvidia{}", card.index))),
        ("modelName", card.name.clone()),
        ("GPU_I_PROFILE", profile.map(str::to_owned)),
        ("GPU_I_ID", gpu.instance.map(|instance| instance.gpu.to_string())),
        host.clone(),
        ("DCGM_FI_DRIVER_VERSION", card.details.driver.clone()),
    ];
    if jobs == JobLabels::Shown {
        pairs.extend(job_labels(entity.list(namespace), entity.jobs()));
    }
    labels(pairs)
}

/// An entity, after the labels of its series.
type Labelled<'a> = (String, Entity<'a>);

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// A family with no series is left out.
    fn family(
        &mut self,
        name: &str,
        kind: MetricType,
        help: &str,
        series: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        let kind = match kind {
            MetricType::Counter => "counter",
            MetricType::Gauge => "gauge",
        };
        for (index, (labels, value)) in series.into_iter().enumerate() {
            if index == 0 {
                let _ = writeln!(self.0, "# HELP {name} {help}.\n# TYPE {name} {kind}");
            }
            let _ = writeln!(self.0, "{name}{{{labels}}} {value}");
        }
    }

    fn gauge(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.family(name, MetricType::Gauge, help, series);
    }
}

pub fn exposition(status: &NodeStatus, counters: &DaemonCounters, jobs: JobLabels) -> String {
    let host: Label = ("Hostname", Some(counters.node.clone()));
    let entities: Vec<Labelled> = entities(&status.gpus)
        .into_iter()
        .map(|entity| (entity_labels(&entity, &host, jobs), entity))
        .collect();
    let mut text = Exposition::default();
    dcgm_fields(&mut text, &entities);
    allocation(&mut text, &entities);
    faults(&mut text, &entities);
    source_agreement(&mut text, &entities);
    if jobs == JobLabels::Shown {
        job_gpus(&mut text, counters, &host);
    }
    node(&mut text, status, counters, &host);
    text.0
}

fn dcgm_fields(text: &mut Exposition, entities: &[Labelled]) {
    for field in &FIELDS {
        let Some(metric) = &field.metric else { continue };
        let series = entities
            .iter()
            .map(|(labels, entity)| (labels, field.value(entity)))
            .filter(|(_, value)| !value.is_null());
        text.family(&format!("DCGM_FI_{}", metric.name), metric.kind, metric.help, series);
    }
}

/// Writes who uses each device. A card that is split is represented by its instances.
fn allocation(text: &mut Exposition, entities: &[Labelled]) {
    let series = |read: fn(&Entity) -> Option<f64>| {
        entities
            .iter()
            .filter(|(_, entity)| entity.gpu.instances.is_empty())
            .filter_map(move |(labels, entity)| Some((labels, read(entity)?)))
    };
    text.gauge(
        "sgpu_gpu_share",
        "The fraction of a whole card that this device is",
        series(|entity| Some(entity.gpu.share?.fraction())),
    );
    text.gauge(
        "sgpu_gpu_held",
        "1 while a job holds the GPU",
        series(|entity| Some((!entity.holders.is_empty()).into())),
    );
    text.gauge(
        "sgpu_gpu_used_outside_slurm",
        "1 while the GPU is in use and no job holds it",
        series(|entity| Some(entity.gpu.in_other_use.into())),
    );
    text.gauge(
        "sgpu_gpu_held_idle_seconds",
        "For how long a job has held the GPU at 0% utilization",
        series(|entity| {
            let held_for = entity.holders.iter().map(|holder| holder.running_for).max()?;
            Some(entity.gpu.zero_for?.min(held_for).as_seconds())
        }),
    );
}

fn faults(text: &mut Exposition, entities: &[Labelled]) {
    // Each XID code has its own series, since the clean-up after a fault has an XID of its own.
    let last_xids = entities.iter().flat_map(|(labels, entity)| {
        let xids = entity.gpu.details.xids.iter();
        xids.map(move |(code, at)| (format!("{labels},xid=\"{code}\""), at.0 / 1000))
    });
    text.gauge(
        "sgpu_gpu_last_xid_timestamp_seconds",
        "When the GPU last reported this XID",
        last_xids,
    );

    let cards = entities.iter().filter(|(_, entity)| entity.gpu.instance.is_none());
    text.gauge(
        "sgpu_gpu_lost",
        "1 while the driver cannot reach the card",
        cards.clone().map(|(labels, entity)| (labels, u8::from(entity.card.is_lost))),
    );
    let xid_counts = cards.flat_map(|(labels, entity)| {
        let counts = entity.card.details.xid_counts.iter();
        counts.map(move |(code, count)| (format!("{labels},xid=\"{code}\""), count))
    });
    text.family(
        "sgpu_gpu_xids_total",
        MetricType::Counter,
        "How often the GPU has reported this XID since the daemon started",
        xid_counts,
    );
}

/// Writes how well the driver's different sources of readings agree with each other.
fn source_agreement(text: &mut Exposition, entities: &[Labelled]) {
    let mut differences = Vec::new();
    let mut energy_ratios = Vec::new();
    let mut wrong_sources = Vec::new();
    for (labels, entity) in entities {
        if entity.gpu.instance.is_some() || entity.card.is_lost {
            continue;
        }
        let agreement = &entity.card.details.agreement;
        for (witness, points) in
            [("gpm", agreement.ring_minus_gpm_points), ("gauge", agreement.ring_minus_gauge_points)]
        {
            if let Some(points) = points {
                differences.push((format!("{labels},witness=\"{witness}\""), points));
            }
        }
        if let Some(ratio) = agreement.counter_to_power_ratio {
            energy_ratios.push((labels, ratio));
        }
        for source in ReadingSource::ALL {
            let is_wrong = u8::from(agreement.wrong.contains(source));
            wrong_sources.push((format!("{labels},source=\"{}\"", source.word()), is_wrong));
        }
    }
    text.gauge(
        "sgpu_gpu_utilization_difference_percent",
        "Utilization by the driver's samples minus that by another source, over the last 30 s \
         of work",
        differences,
    );
    text.gauge(
        "sgpu_gpu_energy_agreement_ratio",
        "Energy by the GPU's counter divided by energy from its power readings, at the last check",
        energy_ratios,
    );
    text.gauge(
        "sgpu_gpu_source_wrong",
        "1 while this source of readings is clearly wrong, and is not used",
        wrong_sources,
    );
}

fn job_gpus(text: &mut Exposition, counters: &DaemonCounters, host: &Label) {
    let mut shares: BTreeMap<String, i64> = BTreeMap::new();
    for (holder, share) in &counters.holdings {
        let job = job_labels(namespace(holder), Some(holder.id.to_string()));
        *shares.entry(labels([host.clone()].into_iter().chain(job))).or_default() += share.0;
    }
    text.gauge(
        "sgpu_job_gpus",
        "The GPUs that a job holds on this node, in whole cards",
        shares.into_iter().map(|(labels, share)| (labels, Share(share).fraction())),
    );
}

fn node(text: &mut Exposition, status: &NodeStatus, counters: &DaemonCounters, host: &Label) {
    let node = labels([host.clone()]);
    let node_and = |name, value: &str| labels([host.clone(), (name, Some(value.to_owned()))]);
    let cards_read = status.gpus.iter().filter(|gpu| !gpu.is_lost).count();
    let held = Share(counters.holdings.iter().map(|(_, share)| share.0).sum());
    let cards_held = held.fraction().min(counters.cards.into());
    let parts =
        counters.parts.iter().map(|(part, works)| (node_and("part", part), u8::from(*works)));
    let version = node_and("version", env!("CARGO_PKG_VERSION"));

    text.gauge("sgpu_gpus", "The cards that this node has", [(&node, counters.cards)]);
    text.gauge("sgpu_gpus_read", "The cards that answered the last poll", [(&node, cards_read)]);
    text.gauge(
        "sgpu_gpus_allocated",
        "The GPUs that jobs hold, in whole cards",
        [(&node, cards_held)],
    );
    text.gauge("sgpu_part_up", "1 while this part of the daemon works", parts);
    text.gauge("sgpu_build_info", "The release of sgpu", [(version, 1)]);
}
