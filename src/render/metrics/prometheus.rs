//! Prometheus's text format. The client libraries add `_total` to a counter, which DCGM's names lack.

use std::fmt::Write;

use std::collections::BTreeMap;
use std::fmt::Display;

use super::{Entity, FIELDS, entities};
use crate::model::{DaemonCounters, Holder, NodeStatus, ReadingSource, Share};

type Label = (&'static str, Option<String>);

fn labels(pairs: impl IntoIterator<Item = Label>) -> String {
    let quote = |(name, value): Label| {
        Some(format!(
            "{name}=\"{}\"",
            value?.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
        ))
    };
    pairs.into_iter().filter_map(quote).collect::<Vec<String>>().join(",")
}

fn namespace(holder: &Holder) -> Option<String> {
    holder.account.clone().or(holder.user.clone()).or(holder.uid.map(|uid| uid.to_string()))
}

fn job_labels(namespace: Option<String>, jobs: Option<String>) -> [Label; 3] {
    [("hpc_job", jobs.clone()), ("namespace", namespace), ("pod", jobs)]
}

fn entity_labels(entity: &Entity, host: &Label, names_jobs: bool) -> String {
    let (card, gpu) = (entity.card, entity.gpu);
    let profile = gpu.instance.and(gpu.name.as_deref()).and_then(|name| name.rsplit(' ').next());
    let own = [
        ("gpu", Some(card.index.to_string())),
        ("UUID", card.uuid.as_ref().map(|uuid| uuid.0.clone())),
        ("pci_bus_id", card.details.pci_bus_id.clone()),
        ("device", Some(format!("nvidia{}", card.index))),
        ("modelName", card.name.clone()),
        ("GPU_I_PROFILE", profile.map(str::to_owned)),
        ("GPU_I_ID", gpu.instance.map(|place| place.gpu.to_string())),
        host.clone(),
        ("DCGM_FI_DRIVER_VERSION", card.details.driver.clone()),
    ];
    labels(own.into_iter().chain(
        job_labels(entity.list(namespace), entity.jobs()).into_iter().filter(|_| names_jobs),
    ))
}

#[derive(Default)]
struct Text(String);

impl Text {
    /// A family with no series is left out.
    fn family(
        &mut self,
        name: &str,
        is_counter: bool,
        help: &str,
        series: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        for (nth, (labels, value)) in series.into_iter().enumerate() {
            if nth == 0 {
                let kind = if is_counter { "counter" } else { "gauge" };
                let _ = writeln!(self.0, "# HELP {name} {help}.\n# TYPE {name} {kind}");
            }
            let _ = writeln!(self.0, "{name}{{{labels}}} {value}");
        }
    }
}

/// Whether each card is there, what it has reported, and how well its sources agree.
fn hardware(text: &mut Text, all: &[(String, Entity)]) {
    let cards = || {
        all.iter()
            .filter(|(_, entity)| entity.gpu.instance.is_none())
            .map(|(labels, entity)| (labels, entity.card))
    };
    text.family(
        "sgpu_gpu_lost",
        false,
        "1 while the driver cannot reach the card",
        cards().map(|(labels, card)| (labels, u8::from(card.is_lost))),
    );
    let xids = cards().flat_map(|(labels, card)| {
        card.details
            .xid_counts
            .iter()
            .map(move |(code, count)| (format!("{labels},xid=\"{code}\""), count))
    });
    text.family(
        "sgpu_gpu_xids_total",
        true,
        "How often it has reported this XID since the daemon started",
        xids,
    );

    let agreements = || {
        cards()
            .filter(|(_, card)| !card.is_lost)
            .map(|(labels, card)| (labels, &card.details.agreement))
    };
    let differences = agreements().flat_map(|(labels, agreement)| {
        let witnesses = [
            ("gpm", agreement.ring_minus_gpm_points),
            ("gauge", agreement.ring_minus_gauge_points),
        ];
        witnesses.into_iter().filter_map(move |(name, points)| {
            Some((format!("{labels},witness=\"{name}\""), points?))
        })
    });
    text.family(
        "sgpu_gpu_utilization_difference_percent",
        false,
        "The sample ring's utilization minus a witness's, over the last 30 s of work",
        differences,
    );
    text.family(
        "sgpu_gpu_energy_agreement_ratio",
        false,
        "The energy counter's growth over the integrated power, when they were last compared",
        agreements()
            .filter_map(|(labels, agreement)| Some((labels, agreement.counter_to_power_ratio?))),
    );
    let verdicts = agreements().flat_map(|(labels, agreement)| {
        ReadingSource::ALL.iter().map(move |source| {
            (
                format!("{labels},source=\"{}\"", source.word()),
                u8::from(agreement.wrong.contains(source)),
            )
        })
    });
    text.family(
        "sgpu_gpu_source_wrong",
        false,
        "1 while this source of readings is plainly wrong, and is not used",
        verdicts,
    );
}

pub fn exposition(status: &NodeStatus, vitals: &DaemonCounters, names_jobs: bool) -> String {
    let (mut text, host): (Text, Label) =
        (Text::default(), ("Hostname", Some(vitals.node.clone())));
    let all: Vec<(String, Entity)> = entities(&status.gpus)
        .into_iter()
        .map(|entity| (entity_labels(&entity, &host, names_jobs), entity))
        .collect();
    for field in FIELDS.iter().filter(|field| !field.name.is_empty()) {
        let series = all
            .iter()
            .map(|(labels, entity)| (labels, field.of(entity)))
            .filter(|(_, value)| !value.is_null());
        text.family(&format!("DCGM_FI_{}", field.name), field.is_counter(), field.help, series);
    }

    let each = |read: fn(&Entity) -> Option<f64>| {
        all.iter()
            .filter(|(_, entity)| entity.gpu.instances.is_empty())
            .filter_map(move |(labels, entity)| Some((labels, read(entity)?)))
    };
    text.family(
        "sgpu_gpu_share",
        false,
        "Its part of a whole card",
        each(|entity| Some(entity.gpu.share?.fraction())),
    );
    text.family(
        "sgpu_gpu_held",
        false,
        "1 while a job holds it",
        each(|entity| Some((!entity.holders.is_empty()).into())),
    );
    text.family(
        "sgpu_gpu_used_outside_slurm",
        false,
        "1 while it is in use and no job holds it",
        each(|entity| Some(entity.gpu.in_other_use.into())),
    );
    text.family(
        "sgpu_gpu_held_idle_seconds",
        false,
        "For how long it has been held at 0%",
        each(|entity| {
            Some(
                entity
                    .gpu
                    .zero_for?
                    .min(entity.holders.iter().map(|holder| holder.running_for).max()?)
                    .as_seconds(),
            )
        }),
    );
    // By code, since the clean-up after a fault has an XID of its own.
    let xids = all.iter().flat_map(|(labels, entity)| {
        let seen = entity.gpu.details.xids.iter();
        seen.map(move |(code, at)| (format!("{labels},xid=\"{code}\""), at.0 / 1000))
    });
    text.family(
        "sgpu_gpu_last_xid_timestamp_seconds",
        false,
        "When it last reported this XID",
        xids,
    );
    hardware(&mut text, &all);

    let (node, with) =
        (labels([host.clone()]), |more: &[Label]| labels([&host].into_iter().chain(more).cloned()));
    let mut jobs: BTreeMap<String, i64> = BTreeMap::new();
    for (holder, share) in vitals.holdings.iter().filter(|_| names_jobs) {
        *jobs
            .entry(with(&job_labels(namespace(holder), Some(holder.id.to_string()))))
            .or_default() += share.0;
    }
    let held = Share(vitals.holdings.iter().map(|(_, share)| share.0).sum())
        .fraction()
        .min(vitals.cards.into());
    text.family(
        "sgpu_job_gpus",
        false,
        "The GPUs that a job holds here, in whole cards",
        jobs.into_iter().map(|(labels, share)| (labels, Share(share).fraction())),
    );
    text.family("sgpu_gpus", false, "The cards that this node has", [(&node, vitals.cards)]);
    text.family(
        "sgpu_gpus_read",
        false,
        "The cards that answered the last poll",
        [(&node, status.gpus.iter().filter(|gpu| !gpu.is_lost).count())],
    );
    text.family(
        "sgpu_gpus_allocated",
        false,
        "The GPUs that jobs hold, in whole cards",
        [(&node, held)],
    );
    let parts = vitals
        .parts
        .iter()
        .map(|(part, works)| (with(&[("part", Some((*part).to_owned()))]), u8::from(*works)));
    text.family("sgpu_part_up", false, "1 while a part of the recording works", parts);
    text.family(
        "sgpu_build_info",
        false,
        "The release of sgpu",
        [(with(&[("version", Some(env!("CARGO_PKG_VERSION").to_owned()))]), 1)],
    );
    text.0
}
