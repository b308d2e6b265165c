//! One poll's readings, as the live views show them.

use std::collections::BTreeMap;

use super::{LostCard, Round};
use crate::model::{
    Activity, CardReading, DeviceReading, GpuIndex, GpuStatus, LiveProcess, Metric,
};

/// The GPUs of one machine, and warnings that say why any are missing.
pub struct GpuListing {
    pub gpus: Vec<GpuStatus>,
    pub warnings: Vec<String>,
}

/// Each card's newest reading, by index. The processes do not have their owners yet.
pub fn statuses(round: &Round) -> Vec<GpuStatus> {
    let read = round.cards.iter().map(|card| {
        let hardware = round.hardware.get(&card.card.identity.uuid).cloned().unwrap_or_default();
        (card.index, GpuStatus { hardware, ..card_status(card) })
    });
    let lost = round.lost.iter().map(|card| {
        let LostCard { index, vendor, uuid, .. } = card.clone();
        let known = uuid.as_ref().and_then(|uuid| round.known_details.get(uuid));
        let details = known.cloned().unwrap_or_default();
        let vendor = Some(vendor);
        (index, GpuStatus { index, uuid, vendor, details, is_lost: true, ..GpuStatus::default() })
    });
    let newest: BTreeMap<GpuIndex, GpuStatus> = read.chain(lost).collect();
    newest.into_values().collect()
}

fn card_status(card: &CardReading) -> GpuStatus {
    let instances = card.instances.as_deref().unwrap_or_default();
    // A card in MIG mode lists its processes only by instance.
    let lists: Vec<Vec<LiveProcess>> =
        [&card.card].into_iter().chain(instances).filter_map(processes).collect();
    let whole_card = device_status(card, &card.card);
    GpuStatus {
        minor: card.minor,
        details: card.details.clone(),
        utilization_percent: card.gauges.utilization_percent.or(whole_card.utilization_percent),
        fan_percent: card.gauges.fan_percent,
        power_watts: card.gauges.power_watts,
        power_limit_watts: card.gauges.power_limit_watts,
        processes: if lists.is_empty() { None } else { Some(lists.concat()) },
        instances: instances.iter().map(|instance| device_status(card, instance)).collect(),
        ..whole_card
    }
}

fn device_status(card: &CardReading, reading: &DeviceReading) -> GpuStatus {
    let percent = |metric: Metric| {
        let newest =
            reading.means.iter().filter(|mean| mean.metric == metric).max_by_key(|mean| mean.to);
        newest.map(|mean| mean.value.round() / 10.0)
    };
    GpuStatus {
        index: card.index,
        instance: reading.identity.instance,
        uuid: Some(reading.identity.uuid.clone()),
        vendor: Some(card.vendor),
        minor: reading.identity.own_minor,
        name: reading.identity.model.clone(),
        utilization_percent: percent(Metric::Utilization),
        activity: Activity::of(percent),
        memory_free: reading.memory_free,
        shared_memory_used: reading.shared_memory_used,
        share: Some(reading.identity.share),
        memory_used: reading.instant.memory,
        memory_total: reading.identity.memory,
        temperature: reading.instant.temperature,
        ..GpuStatus::default()
    }
}

fn processes(reading: &DeviceReading) -> Option<Vec<LiveProcess>> {
    let live = reading.processes.as_ref()?.iter().map(|process| LiveProcess {
        pid: process.pid,
        kind: Some(process.kind.letters().to_owned()),
        memory: process.memory,
        instance: reading.identity.instance,
        utilization_percent: reading.process_use.as_ref().map(|active| {
            active
                .iter()
                .find(|(pid, _)| *pid == process.pid)
                .map_or(0.0, |(_, thousandths)| thousandths / 10.0)
        }),
        ..LiveProcess::default()
    });
    Some(live.collect())
}
