//! The series of FLOP utilization, of traffic, and of the present state of memory and links.

use super::labels;
use super::prometheus::{Exposition, Labelled, MetricType};
use crate::model::hardware::{ErrorCount, InfinibandPort, RecoveryAction, Traffic};
use crate::model::{DaemonCounters, GpuStatus};

const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;

pub fn write(
    text: &mut Exposition,
    entities: &[Labelled],
    ports: &[InfinibandPort],
    counters: &DaemonCounters,
) {
    text.gauge(
        "sgpu_gpu_flop_utilization_ratio",
        "The part of the tensor cores' peak rate that is used, from 0 to 1",
        entities.iter().filter_map(|(labels, entity)| {
            Some((labels, (entity.gpu.activity.flops? * 100.0).round() / 10_000.0))
        }),
    );
    let cards: Vec<(&str, &GpuStatus)> = entities
        .iter()
        .filter(|(_, entity)| entity.gpu.instance.is_none())
        .map(|(labels, entity)| (labels.as_str(), entity.card))
        .collect();
    card_traffic(text, &cards);
    card_states(text, &cards);

    let port_labels: Vec<String> = ports.iter().map(|port| of_port(port, counters)).collect();
    let ports: Vec<(&str, &InfinibandPort)> =
        port_labels.iter().map(String::as_str).zip(ports).collect();
    infiniband(text, &ports);
}

fn of_port(port: &InfinibandPort, counters: &DaemonCounters) -> String {
    labels::join([
        labels::host(counters),
        ("device", Some(port.adapter.clone())),
        ("port", Some(port.number.to_string())),
    ])
}

/// Gives a series for each card or port whose value is known.
fn known<'a, S, V>(
    subjects: &[(&'a str, &S)],
    read: impl Fn(&S) -> Option<V>,
) -> Vec<(&'a str, V)> {
    subjects.iter().filter_map(|(labels, subject)| Some((*labels, read(subject)?))).collect()
}

fn by_direction(links: Vec<(&str, Traffic)>) -> impl Iterator<Item = (String, f64)> {
    links.into_iter().flat_map(|(labels, traffic)| {
        [("sent", traffic.sent), ("received", traffic.received)].map(|(direction, rate)| {
            (format!("{labels},direction=\"{direction}\""), (rate * BYTES_PER_MIB).round())
        })
    })
}

fn error_total(text: &mut Exposition, name: &str, help: &str, counts: Vec<(&str, ErrorCount)>) {
    let totals = counts.into_iter().map(|(labels, count)| (labels, count.total));
    text.family(name, MetricType::Counter, help, totals);
}

fn card_traffic(text: &mut Exposition, cards: &[(&str, &GpuStatus)]) {
    text.gauge(
        "sgpu_gpu_peer_bytes_per_second",
        "The card's traffic with other GPUs, over NVLink or xGMI",
        by_direction(known(cards, |card| card.details.peer_traffic)),
    );
    text.gauge(
        "sgpu_gpu_pcie_bytes_per_second",
        "The card's traffic over PCIe",
        by_direction(known(cards, |card| card.details.pcie_traffic)),
    );
}

fn card_states(text: &mut Exposition, cards: &[(&str, &GpuStatus)]) {
    text.gauge(
        "sgpu_gpu_row_remap_pending",
        "1 while a bad row of memory waits for a reset of the GPU",
        known(cards, |card| card.hardware.is_remap_pending.map(u8::from)),
    );
    text.gauge(
        "sgpu_gpu_row_remap_failed",
        "1 if a bad row of memory could not be replaced",
        known(cards, |card| card.hardware.has_remap_failed.map(u8::from)),
    );
    text.gauge(
        "sgpu_gpu_recovery_action",
        "What the driver needs: 0 nothing, 1 a reset of the GPU, 2 a reboot, 3 an end to traffic \
         between GPUs, 4 a reset once running work has ended",
        known(cards, |card| card.hardware.recovery_action.map(RecoveryAction::number)),
    );
    text.gauge(
        "sgpu_gpu_nvlinks_up",
        "The card's NVLinks that are up",
        known(cards, |card| Some(card.hardware.nvlinks.as_ref()?.up)),
    );
    text.gauge(
        "sgpu_gpu_nvlinks_down",
        "The card's NVLinks that the daemon has seen up, and that are down now",
        known(cards, |card| Some(card.hardware.nvlinks.as_ref()?.went_down.len())),
    );
    error_total(
        text,
        "sgpu_gpu_pcie_replays_total",
        "Packets that had to be sent again over PCIe",
        known(cards, |card| card.hardware.pcie_replays),
    );
}

fn infiniband(text: &mut Exposition, ports: &[(&str, &InfinibandPort)]) {
    text.gauge(
        "sgpu_infiniband_port_active",
        "1 while the port is active",
        known(ports, |port| port.is_active.map(u8::from)),
    );
    text.gauge(
        "sgpu_infiniband_port_down",
        "1 if the daemon has seen the port active, and it is not active now",
        known(ports, |port| port.is_active.map(|_| u8::from(port.went_down()))),
    );
    error_total(
        text,
        "sgpu_infiniband_link_downed_total",
        "How often the port's link has failed and gone down",
        known(ports, |port| port.link_downed),
    );
    error_total(
        text,
        "sgpu_infiniband_symbol_errors_total",
        "Minor errors on the port's link",
        known(ports, |port| port.symbol_errors),
    );
    text.gauge(
        "sgpu_infiniband_bytes_per_second",
        "The port's traffic",
        by_direction(known(ports, |port| port.traffic)),
    );
}
