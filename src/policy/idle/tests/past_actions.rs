//! Which recorded actions may lead to a cancellation.

use super::{Case, minute, minutes};
use crate::model::action::ActionKind::{self, Cancellation, Spared, Stall, Warning};
use crate::model::action::PolicyAction;
use crate::model::{Job, UnixMs};
use crate::policy::idle::{Doubt, IdleVerdict, PastActions, is_stall_recorded};

const REAL: bool = false;
const DRY_RUN: bool = true;

fn action(kind: ActionKind, is_dry_run: bool) -> PolicyAction {
    PolicyAction {
        at: minute(10),
        kind,
        cluster: "lab".to_owned(),
        job: Job::default(),
        since: UnixMs::EPOCH,
        evidence: String::new(),
        grace: Some(minutes(10)),
        reason: (kind == Spared).then(|| Doubt::NOT_RUNNING.to_owned()),
        outcome: None,
        is_dry_run,
        aftermath: None,
    }
}

/// Every action is given a sent email, so that only its kind or its mark keeps it from counting.
fn past(actions: &[(ActionKind, bool)]) -> PastActions {
    let sent =
        actions.iter().map(|&(kind, is_dry_run)| (action(kind, is_dry_run), Some(minute(10))));
    PastActions::new(sent.collect())
}

#[test]
fn only_a_real_warning_about_idle_gpus_permits_a_real_cancellation() {
    type Actions = &'static [(ActionKind, bool)];
    let cases: [(&str, Actions, IdleVerdict); 8] = [
        ("really warned", &[(Warning, REAL)], IdleVerdict::Cancel),
        ("warned in a dry run", &[(Warning, DRY_RUN)], IdleVerdict::Warn),
        ("a whole dry run", &[(Warning, DRY_RUN), (Cancellation, DRY_RUN)], IdleVerdict::Warn),
        ("warned before a dry run", &[(Warning, REAL), (Warning, DRY_RUN)], IdleVerdict::Warn),
        ("warned again", &[(Warning, DRY_RUN), (Warning, REAL)], IdleVerdict::Cancel),
        ("found stopped in a dry run", &[(Warning, REAL), (Spared, DRY_RUN)], IdleVerdict::Warn),
        ("warned of a stall", &[(Stall, REAL)], IdleVerdict::Warn),
        ("a stall after its warning", &[(Warning, REAL), (Stall, REAL)], IdleVerdict::Cancel),
    ];
    for (name, actions, expected) in cases {
        let mut case = Case::idle(1, minutes(10), minutes(20));
        case.warning = past(actions).warning(&case.rules.settings, case.now);
        assert_eq!(case.verdict(), expected, "{name}");
    }
}

#[test]
fn a_dry_run_goes_from_its_own_warning_to_one_cancellation() {
    let mut case = Case::idle(1, minutes(10), minutes(20));
    case.rules.settings.dry_run = true;
    let warned = past(&[(Warning, DRY_RUN)]);
    case.warning = warned.warning(&case.rules.settings, case.now);
    assert_eq!(case.verdict(), IdleVerdict::Cancel);
    assert!(!warned.has_ended_in_dry_run(&case.rules.settings));

    let cancelled = past(&[(Warning, DRY_RUN), (Cancellation, DRY_RUN)]);
    assert!(cancelled.has_ended_in_dry_run(&case.rules.settings));
    case.rules.settings.dry_run = false;
    assert!(!cancelled.has_ended_in_dry_run(&case.rules.settings));
    assert!(!cancelled.has_recent_cancellation(case.now));
}

#[test]
fn a_stall_whose_start_has_moved_is_still_the_same_stall() {
    let actions =
        [action(Stall, REAL), PolicyAction { since: minute(60), ..action(Warning, REAL) }];
    for (start, is_recorded) in [(0, true), (-1, true), (9, true), (10, false), (60, false)] {
        let found = is_stall_recorded(actions.iter(), minute(start), minutes(10));
        assert_eq!(found, is_recorded, "from minute {start}");
    }
}
