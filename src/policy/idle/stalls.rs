//! What is done about a stalled job. Some real work looks like a stall, so its owner is at most
//! warned, and nothing here leads to a cancellation.

use super::IdleRules;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::{Job, Millis, UnixMs};

/// Whether the owner of a stalled job is emailed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StallNotice {
    Off,
    Exempt,
    DryRun,
    Email,
}

pub fn stall_notice(rules: &IdleRules, job: &Job, nodes: &[String]) -> StallNotice {
    if !rules.settings.warn_stalled {
        StallNotice::Off
    } else if rules.exempts(job, nodes.iter()) {
        StallNotice::Exempt
    } else if rules.settings.dry_run {
        StallNotice::DryRun
    } else {
        StallNotice::Email
    }
}

/// True if a run's actions have the stall that began at `start`. Late readings can move a stall's
/// start, but the next stall cannot begin until the last has lasted for `shortest_stall`.
pub fn is_stall_recorded<'a>(
    mut actions: impl Iterator<Item = &'a PolicyAction>,
    start: UnixMs,
    shortest_stall: Millis,
) -> bool {
    actions.any(|action| action.kind == ActionKind::Stall && start - action.since < shortest_stall)
}
