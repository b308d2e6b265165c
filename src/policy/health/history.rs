//! The entries of a node's or a GPU's history.

use std::collections::BTreeMap;

use super::{bad_nodes, code, wording, xids};
use crate::config::HealthSettings;
use crate::model::fault::NodeFault;
use crate::model::health::{Acknowledgement, HistoryEntry, ProblemId, XidClass};
use crate::model::{Device, Span, UnixMs, Uptime};
use crate::policy::node_comparison::{NodeName, Symptom};

pub fn of_fault(
    NodeFault { cluster, node, fault, .. }: &NodeFault,
    acknowledgement: Option<&Acknowledgement>,
    settings: &HealthSettings,
) -> HistoryEntry {
    let mut sentences = vec![wording::evidence(fault)];
    let mut span = fault.span;
    if super::needs_attention(fault, fault.occurrences, settings) {
        sentences.extend(fault.ending.map(|ending| wording::ending(ending).to_owned()));
    } else {
        // What was never a problem does not last until it clears.
        span.end = fault.last_occurred;
    }
    if fault.xid.and_then(|code| xids::class(code, settings)) == Some(XidClass::Program) {
        sentences.push("The program usually causes this.".to_owned());
    }
    if acknowledgement.is_some() || fault.acknowledged > 0 {
        sentences.push(acknowledged(acknowledgement.and_then(|known| known.note.as_deref())));
    }
    HistoryEntry {
        cluster: cluster.clone(),
        node: node.clone(),
        gpu_index: fault.site.index,
        gpu_uuid: fault.site.uuid.clone(),
        span,
        event: code(fault.kind).word().to_owned(),
        message: sentences.join(" "),
    }
}

fn acknowledged(note: Option<&str>) -> String {
    match note {
        Some(note) => format!("An admin acknowledged it: {note}"),
        None => "An admin acknowledged it.".to_owned(),
    }
}

/// A bad node is found anew by each query, so only its acknowledgements are history.
pub fn of_bad_node(
    name: &NodeName,
    acknowledgements: &BTreeMap<ProblemId, Acknowledgement>,
) -> Vec<HistoryEntry> {
    let entry = |symptom: Symptom| {
        let known = acknowledgements.get(&bad_nodes::problem_id(name, symptom))?;
        let acknowledged = acknowledged(known.note.as_deref());
        Some(HistoryEntry {
            cluster: name.cluster.clone(),
            node: name.node.clone(),
            gpu_index: None,
            gpu_uuid: None,
            span: Span::new(known.at, known.at),
            event: symptom.code().word().to_owned(),
            message: format!("Jobs did worse here than on other nodes. {acknowledged}"),
        })
    };
    Symptom::ALL.into_iter().filter_map(entry).collect()
}

/// Returns the times in which Slurm kept jobs off a node. `uptime` is in time order. A drain goes
/// on while the daemon is down, as it is in a reboot, and the last one has not ended.
pub fn of_drains(cluster: &str, node: &str, uptime: &[Uptime]) -> Vec<HistoryEntry> {
    let is_same = |a: &Uptime, b: &Uptime| a.available == b.available && a.reason == b.reason;
    let periods: Vec<&Uptime> = uptime.chunk_by(is_same).filter_map(<[Uptime]>::first).collect();
    let ends = periods.iter().skip(1).map(|next| next.span.start).chain([UnixMs::NEVER]);
    let entry = |(period, end): (&&Uptime, UnixMs)| {
        let (event, message) = match &period.reason {
            Some(reason) => ("drain", format!("Slurm's reason: {reason}")),
            None => ("unavailable", "Slurm could not give the node to jobs.".to_owned()),
        };
        HistoryEntry {
            cluster: cluster.to_owned(),
            node: node.to_owned(),
            gpu_index: None,
            gpu_uuid: None,
            span: Span::new(period.span.start, end),
            event: event.to_owned(),
            message,
        }
    };
    periods.iter().zip(ends).filter(|(period, _)| !period.available).map(entry).collect()
}

/// Says that a card was in a node during `span`.
pub fn of_card(cluster: &str, node: &str, card: &Device, span: Span) -> HistoryEntry {
    let model = card.model.as_deref().unwrap_or("A card");
    let uuid = card.uuid.as_ref().map_or("with no UUID", |uuid| &uuid.0);
    HistoryEntry {
        cluster: cluster.to_owned(),
        node: node.to_owned(),
        gpu_index: card.index,
        gpu_uuid: card.uuid.clone(),
        span,
        event: "in_node".to_owned(),
        message: format!("{model} {uuid} was in this node."),
    }
}
