//! Decides whether a job is warned or cancelled. Cancelling cannot be undone, so every signal must
//! agree, and any missing evidence counts in the job's favour.

use super::sample_checks::{self, Objection};
use super::{Doubt, IdleEvidence, IdleRules, LastWarning, SlurmView};
use crate::config::Idle;
use crate::model::action::ActionKind;
use crate::model::{Job, JobId, JobState, Millis, Span};

/// A warning is not repeated within this time, even if the job has worked in between.
const WARNING_LASTS: Millis = Millis::DAY;
/// At a cancellation, neither the nodes' readings nor Slurm's answer is older than this.
const MAX_READING_AGE: Millis = Millis::seconds(5);
/// `zero_since` can be wrong by this much. An objection this close to it belongs to the time
/// before the job went idle.
const ZERO_SINCE_TOLERANCE: Millis = Millis::seconds(3);

#[derive(Clone, Debug, PartialEq)]
pub enum IdleVerdict {
    /// Nothing is due.
    Leave,
    /// Something is due, but must not be done.
    Spare(Doubt),
    /// Decide again with a new answer from Slurm.
    AskSlurm,
    /// Everything agrees so far. Decide again with readings taken after this decision.
    ReadAgain,
    Warn,
    Cancel,
}

/// Returns the action that is due by time alone, and how long the job must have been idle for it.
pub fn next_action(
    settings: &Idle,
    zero_for: Millis,
    warning: Option<LastWarning>,
) -> Option<(ActionKind, Millis)> {
    let warn_after = settings.warn_after.filter(|after| zero_for >= *after)?;
    let Some(warning) = warning.filter(|warning| warning.age <= zero_for.max(WARNING_LASTS)) else {
        return Some((ActionKind::Warning, warn_after));
    };
    let cancel_after = settings.cancel_after.filter(|after| zero_for >= *after)?;
    let waited = warning.sent_age.unwrap_or(warning.age);
    if waited < cancel_after - warn_after {
        return None;
    }
    Some((ActionKind::Cancellation, cancel_after))
}

pub fn decide(rules: &IdleRules, evidence: &IdleEvidence) -> IdleVerdict {
    let zero_for = evidence.at - evidence.zero_since;
    let Some((action, idle_time)) = next_action(&rules.settings, zero_for, evidence.warning) else {
        return IdleVerdict::Leave;
    };
    if rules.exempts(evidence.job, evidence.nodes.iter().map(|node| &node.name)) {
        return IdleVerdict::Leave;
    }
    if let Some(doubt) = missing_evidence(evidence) {
        return IdleVerdict::Spare(doubt);
    }
    let window = Span::new(evidence.at - idle_time, evidence.at);
    let objections = objections(&rules.settings, evidence, action, window);
    if let Some(objection) = objections.into_iter().max_by_key(|objection| objection.at) {
        let is_from_before = objection.at <= evidence.zero_since + ZERO_SINCE_TOLERANCE;
        return if is_from_before {
            IdleVerdict::Leave
        } else {
            IdleVerdict::Spare(objection.doubt)
        };
    }
    if action == ActionKind::Cancellation {
        if matches!(evidence.job.id, Some(JobId::Component(..))) {
            return IdleVerdict::Spare(Doubt::Heterogeneous);
        }
        if evidence.warning.is_none_or(|warning| warning.sent_age.is_none()) {
            return IdleVerdict::Spare(Doubt::WarningNotSent);
        }
    }
    let Some(slurm) = &evidence.slurm else { return IdleVerdict::AskSlurm };
    if let Some(verdict) = slurm_disagrees(evidence, slurm) {
        return verdict;
    }
    if action == ActionKind::Warning {
        IdleVerdict::Warn
    } else if !is_confirmed(evidence) {
        IdleVerdict::ReadAgain
    } else if slurm.age > MAX_READING_AGE {
        IdleVerdict::AskSlurm
    } else {
        IdleVerdict::Cancel
    }
}

/// The evidence must cover every node and every GPU of the job.
fn missing_evidence(evidence: &IdleEvidence) -> Option<Doubt> {
    if let Some(node) = evidence.nodes.iter().find(|node| node.read_until.is_none()) {
        return Some(Doubt::SilentNode { node: node.name.clone() });
    }
    let has_gpu = |name: &String| evidence.gpus.iter().any(|gpu| gpu.node == *name);
    let is_complete = !evidence.nodes.is_empty()
        && evidence.nodes.iter().all(|node| has_gpu(&node.name))
        && covers_all_gpus(evidence, evidence.job);
    if is_complete { None } else { Some(Doubt::UnknownGpus) }
}

fn covers_all_gpus(evidence: &IdleEvidence, job: &Job) -> bool {
    job.gpus.is_none_or(|count| count as usize <= evidence.gpus.len())
}

fn objections(
    settings: &Idle,
    evidence: &IdleEvidence,
    action: ActionKind,
    window: Span,
) -> Vec<Objection> {
    let mut objections = Vec::new();
    for gpu in evidence.gpus {
        if let Some(objection) =
            sample_checks::last_objection(gpu, window, evidence.until, settings)
        {
            objections.push(objection);
        }
    }
    let in_window = evidence
        .other_work
        .iter()
        .filter(|work| work.span.end >= window.start && work.span.start < evidence.until);
    // If there is both unexplained work and a process of the job, the process is the better reason.
    if let Some(work) = in_window.max_by_key(|work| (work.is_own_process, work.span.end)) {
        let gpu = work.gpu.clone();
        let doubt = if work.is_own_process {
            Doubt::OwnProcess { gpu }
        } else {
            Doubt::UnexplainedWork { gpu }
        };
        objections.push(Objection { doubt, at: work.span.end });
    }
    // A warning does no harm, so a job on a node with an older sgpu still gets one.
    if action == ActionKind::Cancellation {
        for node in &evidence.nodes {
            let unlisted_until = match node.processes_listed {
                Some(listed) if listed.end >= window.end => listed.start,
                _ => evidence.until,
            };
            if unlisted_until > window.start {
                let doubt = Doubt::ProcessesNotListed { node: node.name.clone() };
                objections.push(Objection { doubt, at: unlisted_until });
            }
        }
    }
    objections
}

fn slurm_disagrees(evidence: &IdleEvidence, slurm: &SlurmView) -> Option<IdleVerdict> {
    // A run that has ended or changed is judged again once the nodes have recorded that.
    let Some(listed) = slurm.job.as_ref().filter(|listed| is_same_run(listed, evidence.job)) else {
        return Some(IdleVerdict::Leave);
    };
    if listed.state.is_some_and(|state| !state.is_active()) {
        return Some(IdleVerdict::Leave);
    }
    let doubt = if slurm.state != JobState::Running.word() {
        Doubt::NotRunning { state: slurm.state.clone() }
    } else if listed.gpus.is_none_or(|count| count == 0) && !slurm.has_part_of_gpu {
        Doubt::NoGpuInSlurm
    } else if !covers_all_gpus(evidence, listed) {
        Doubt::UnknownGpus
    } else {
        return None;
    };
    Some(IdleVerdict::Spare(doubt))
}

/// Also compares every field that an exemption can depend on.
fn is_same_run(listed: &Job, recorded: &Job) -> bool {
    listed.raw_id == recorded.raw_id
        && listed.slurm_start == recorded.slurm_start
        && listed.uid == recorded.uid
        && listed.nodes == recorded.nodes
        && listed.partition == recorded.partition
        && listed.qos == recorded.qos
        && listed.account == recorded.account
}

/// True if every node has read its GPUs since the decision, and only a moment ago. A node whose
/// clock is off cannot show that.
fn is_confirmed(evidence: &IdleEvidence) -> bool {
    let Some(decision) = evidence.decision else { return false };
    let earliest = decision.at.max(decision.now - MAX_READING_AGE);
    let latest = decision.now + MAX_READING_AGE;
    let mut ends = evidence.nodes.iter().map(|node| node.read_until);
    ends.all(|end| end.is_some_and(|end| (earliest..=latest).contains(&end)))
}
