//! The finding that tells a failed job of a hardware fault on one of its nodes just before.

use super::{finding_with_flag, gpu_name};
use crate::config::HealthSettings;
use crate::model::fault::{FaultKind, NodeFault};
use crate::model::{
    Device, Finding, HardwareEvent, HardwareEventKind, JobState, Millis, Run, RunDetail, Span,
};
use crate::policy::health::{DOUBLE_BIT_XID, wording, xids};

/// A job whose GPU has failed can hang this long before a timeout of its own or of Slurm ends it.
const MAX_DELAY: Millis = Millis::seconds(900);
/// Links are read this often, so one can be found down this long after it has stopped a job.
pub const LINK_READING_DELAY: Millis = Millis::seconds(60);

/// What happened to the hardware of a run's nodes in [`time_before_failure`].
#[derive(Default)]
pub struct Signs {
    /// The events of all the cards, each with its node and its device.
    pub events: Vec<(String, Device, HardwareEvent)>,
    pub faults: Vec<NodeFault>,
}

/// Returns the time in which a fault may have caused the run to fail, or None if it did not fail.
pub fn time_before_failure(run: &Run) -> Option<Span> {
    let end = run.end?.at;
    let has_failed =
        matches!(run.job.state?, JobState::Failed | JobState::NodeFail | JobState::Requeued);
    has_failed.then(|| Span::new((end - MAX_DELAY).max(run.start.at), end))
}

pub fn of(detail: &RunDetail, signs: &Signs, settings: &HealthSettings) -> Option<Finding> {
    of_cards(detail, &signs.events, settings)
        .or_else(|| of_broken_cards(detail, &signs.faults, settings))
        .or_else(|| of_links(detail, &signs.faults))
}

fn node_fault(message: String, advice: &str, node: &str) -> Finding {
    finding_with_flag("node_fault", message, advice, &format!("--exclude={node}"))
}

fn holds_card(detail: &RunDetail, found: &NodeFault) -> bool {
    let holds_here = detail.holds.iter().filter(|hold| hold.node == found.node);
    let mut held = holds_here.filter_map(|hold| hold.device.as_ref()?.index);
    held.any(|index| Some(index) == found.fault.site.index)
}

/// Finds a card that was already broken when the job got it. A job that ran on it for long was not
/// stopped by that.
fn of_broken_cards(
    detail: &RunDetail,
    faults: &[NodeFault],
    settings: &HealthSettings,
) -> Option<Finding> {
    use FaultKind::{NeedsReboot, NeedsReset, RemapFailed};

    let start = detail.run.start.at;
    if time_before_failure(&detail.run)?.start > start {
        return None;
    }
    let NodeFault { node, fault, .. } = faults.iter().find(|found| {
        let fault = &found.fault;
        let breaks_card = match fault.xid {
            // A double-bit error may have been contained.
            Some(code) => code != DOUBLE_BIT_XID && xids::is_critical(code, settings),
            None => matches!(fault.kind, RemapFailed | NeedsReset | NeedsReboot),
        };
        breaks_card && fault.span.contains(start) && holds_card(detail, found)
    })?;
    let message =
        format!("The job started on a faulty GPU of {node}: {}.", wording::summary(fault));
    let advice = "Before you look for a bug, run the job again and avoid that node:";
    Some(node_fault(message, advice, node))
}

/// A link that was down long before did not keep the job from running.
fn of_links(detail: &RunDetail, faults: &[NodeFault]) -> Option<Finding> {
    let before = time_before_failure(&detail.run)?;
    let mut new_faults = faults.iter().filter(|found| found.fault.span.start >= before.start);
    new_faults.find_map(|found| {
        let NodeFault { node, fault, .. } = found;
        let link = match fault.kind {
            FaultKind::InfinibandDown => format!("InfiniBand {}", fault.site.port.as_ref()?),
            FaultKind::NvLinkDown if detail.holds.len() > 1 && holds_card(detail, found) => {
                format!("An NVLink of GPU {}", fault.site.index?)
            }
            _ => return None,
        };
        let message = format!("{link} of {node} went down at about the time that the job ended.");
        let advice = "That stops a job which uses the link. \
             Before you look for a bug, run the job again and avoid that node:";
        Some(node_fault(message, advice, node))
    })
}

fn of_cards(
    detail: &RunDetail,
    events: &[(String, Device, HardwareEvent)],
    settings: &HealthSettings,
) -> Option<Finding> {
    let end = detail.run.end?.at;
    let causes = events.iter().filter_map(|(node, device, event)| {
        let is_held = detail.holds.iter().any(|hold| {
            let held = hold.device.as_ref().filter(|_| hold.node == *node);
            held.is_some_and(|held| [held.id, held.card()].contains(&device.id))
        });
        Some((is_held, node, device, event, describe(event, is_held, settings)?))
    });
    // The job's own GPU is the likelier cause, and later faults often only follow the first.
    let (is_held, node, device, event, fault) =
        causes.min_by_key(|(is_held, _, _, event, _)| (!is_held, event.between.start))?;
    let gpu = gpu_name(node, Some(device));
    let whose = if is_held { "" } else { ", which the job did not hold," };
    let before = (end - event.between.start).max(Millis::SECOND).to_text();
    let message = format!("{gpu}{whose} {fault} about {before} before the job ended.");
    let advice = if is_held {
        "The hardware probably caused the failure, and not your program. \
         Run the job again, and avoid that node:"
    } else {
        "Such a fault can stop the other GPUs of a node too. \
         Before you look for a bug, run the job again and avoid that node:"
    };
    Some(node_fault(message, advice, node))
}

/// Returns None for an event that cannot have stopped the job, or is not known to be of hardware.
fn describe(event: &HardwareEvent, is_held: bool, settings: &HealthSettings) -> Option<String> {
    match event.kind {
        // A loss with no length only says that another job was given a card that was lost earlier.
        HardwareEventKind::GpuLost if is_held || !event.between.is_empty() => {
            Some("was lost".to_owned())
        }
        HardwareEventKind::EccUncorrected if is_held => {
            Some("had an uncorrected ECC error".to_owned())
        }
        HardwareEventKind::Xid => {
            let code = event.value;
            let is_known_fault =
                xids::class(code, settings).is_some() && xids::may_be_hardware(code, settings);
            let is_cause = xids::is_critical(code, settings) || (is_held && is_known_fault);
            is_cause.then(|| format!("reported {}", xids::in_words(code)))
        }
        _ => None,
    }
}
