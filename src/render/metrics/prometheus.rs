//! Prometheus's text format.
//!
//! It is written by hand because the client libraries add `_total` to the name of a counter, and
//! DCGM's names do not have it.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use serde_json::Value;

use super::amd_fields::AMD_FIELDS;
use super::{Entity, FIELDS, JobLabels, entities, labels, links};
use crate::model::{DaemonCounters, NodeStatus, ReadingSource, Share, Vendor};

#[derive(Clone, Copy)]
pub(super) enum MetricType {
    Counter,
    Gauge,
}

/// An entity, after the labels of its series.
pub(super) type Labelled<'a> = (String, Entity<'a>);

#[derive(Default)]
pub(super) struct Exposition(String);

impl Exposition {
    /// A family with no series is left out.
    pub(super) fn family(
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

    pub(super) fn gauge(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.family(name, MetricType::Gauge, help, series);
    }
}

pub fn exposition(status: &NodeStatus, counters: &DaemonCounters, jobs: JobLabels) -> String {
    let entities: Vec<Labelled> = entities(&status.gpus)
        .into_iter()
        .map(|entity| (labels::of_entity(&entity, counters, jobs), entity))
        .collect();
    let mut text = Exposition::default();
    dcgm_fields(&mut text, &entities);
    amd_fields(&mut text, &entities);
    allocation(&mut text, &entities);
    faults(&mut text, &entities);
    throttling(&mut text, &entities);
    links::write(&mut text, &entities, &status.infiniband, counters);
    source_agreement(&mut text, &entities);
    if jobs == JobLabels::Shown {
        job_gpus(&mut text, counters);
    }
    node(&mut text, status, counters);
    text.0
}

fn dcgm_fields(text: &mut Exposition, entities: &[Labelled]) {
    for field in &FIELDS {
        let Some(metric) = &field.metric else { continue };
        let series = known_values(entities, Vendor::Nvidia, |entity| field.value(entity));
        text.family(&format!("DCGM_FI_{}", metric.name), metric.kind, metric.help, series);
    }
}

fn amd_fields(text: &mut Exposition, entities: &[Labelled]) {
    for field in &AMD_FIELDS {
        let series = known_values(entities, Vendor::Amd, |entity| field.value(entity));
        text.family(field.name, field.kind, field.help, series);
    }
}

/// Gives one field of every entity of a make, with its labels, wherever the field is known.
fn known_values<'a>(
    entities: &'a [Labelled],
    vendor: Vendor,
    read: impl Fn(&Entity) -> Value,
) -> impl Iterator<Item = (&'a String, Value)> {
    entities
        .iter()
        .filter(move |(_, entity)| entity.is_made_by(vendor))
        .map(move |(labels, entity)| (labels, read(entity)))
        .filter(|(_, value)| !value.is_null())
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

fn throttling(text: &mut Exposition, entities: &[Labelled]) {
    let mut series = Vec::new();
    for (labels, entity) in entities.iter().filter(|(_, entity)| entity.gpu.instance.is_none()) {
        let [power, heat] = entity.card.details.throttled_nanoseconds;
        for (cause, nanoseconds) in [("power", power), ("heat", heat)] {
            if let Some(nanoseconds) = nanoseconds {
                series.push((format!("{labels},cause=\"{cause}\""), nanoseconds as f64 / 1e9));
            }
        }
    }
    text.family(
        "sgpu_gpu_throttled_seconds_total",
        MetricType::Counter,
        "Time in which the card was slowed by its power cap or by heat",
        series,
    );
}

/// Returns the sources that a make's driver has. No verdict is given on any other.
fn sources_of(vendor: Option<Vendor>) -> &'static [ReadingSource] {
    use ReadingSource::{BusyCounter, EnergyCounter, Gauge, Gpm, Ring};

    match vendor {
        Some(Vendor::Nvidia) => &[Ring, Gauge, Gpm, EnergyCounter],
        Some(Vendor::Amd) => &[BusyCounter, Gauge, EnergyCounter],
        None => &[],
    }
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
        let gauge_points =
            agreement.ring_minus_gauge_points.or(agreement.counter_minus_gauge_points);
        for (witness, points) in [("gpm", agreement.ring_minus_gpm_points), ("gauge", gauge_points)]
        {
            if let Some(points) = points {
                differences.push((format!("{labels},witness=\"{witness}\""), points));
            }
        }
        if let Some(ratio) = agreement.counter_to_power_ratio {
            energy_ratios.push((labels, ratio));
        }
        for source in sources_of(entity.card.vendor) {
            let is_wrong = u8::from(agreement.wrong.contains(source));
            wrong_sources.push((format!("{labels},source=\"{}\"", source.word()), is_wrong));
        }
    }
    text.gauge(
        "sgpu_gpu_utilization_difference_percent",
        "Utilization by the driver's samples or busy counter, minus that by another source, over \
         the latest work",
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

fn job_gpus(text: &mut Exposition, counters: &DaemonCounters) {
    let mut shares: BTreeMap<String, i64> = BTreeMap::new();
    for (holder, share) in &counters.holdings {
        *shares.entry(labels::of_job(holder, counters)).or_default() += share.0;
    }
    text.gauge(
        "sgpu_job_gpus",
        "The GPUs that a job holds on this node, in whole cards",
        shares.into_iter().map(|(labels, share)| (labels, Share(share).fraction())),
    );
}

fn node(text: &mut Exposition, status: &NodeStatus, counters: &DaemonCounters) {
    let host = labels::host(counters);
    let node = labels::join([host.clone()]);
    let node_and = |name, value: &str| labels::join([host.clone(), (name, Some(value.to_owned()))]);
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
