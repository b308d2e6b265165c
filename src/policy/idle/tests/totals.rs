//! The totals of a replay.

use super::{Case, Flaw, idle_gpu, minute, minutes};
use crate::model::action::PolicyAction;
use crate::model::query::{ReplayQuery, Scope};
use crate::model::{
    Boundary, Job, KnownBy, Millis, Peaks, RawJobId, Run, RunId, Span, UnixMs, Usage,
};
use crate::policy::idle::{AffectedJobs, RecordedRun, ReplayTotals};

/// Replays a run of 100 minutes on two devices, which is warned at minute 10 and cancelled at 20.
/// `flaw` is in the first sample of minute 50.
fn replayed(id: u32, user: &str, gpu_minutes: i64, flaw: Option<Flaw>) -> Vec<PolicyAction> {
    replayed_until(minute(100), id, user, gpu_minutes, flaw)
}

fn replayed_until(
    readings_end: UnixMs,
    id: u32,
    user: &str,
    gpu_minutes: i64,
    flaw: Option<Flaw>,
) -> Vec<PolicyAction> {
    let mut case = Case::idle(2, minutes(10), minutes(20));
    case.gpus = ["n0", "n1"].map(|node| idle_gpu(node, readings_end)).into();
    if let Some(flaw) = flaw {
        flaw.apply(&mut case, 1, 50 * 6);
    }
    let run = Run {
        id: RunId(1),
        cluster: "lab".to_owned(),
        job: Job { raw_id: RawJobId(id), user: Some(user.to_owned()), ..case.job },
        start: Boundary { at: minute(0), by: KnownBy::Hook },
        end: None,
        elapsed: minutes(100),
        recorded_nodes: vec!["n0".to_owned(), "n1".to_owned()],
        usage: Usage { allocated: minutes(gpu_minutes), ..Usage::default() },
        peaks: Peaks::default(),
        cpu_time: None,
        ram_peak: None,
        stalls: Vec::new(),
        containers: Vec::new(),
    };
    let recorded = RecordedRun { run: &run, nodes: run.recorded_nodes.clone(), gpus: case.gpus };
    recorded.actions(&case.rules, &[], gpu_minutes as f64 / 100.0)
}

fn totals(actions: &[PolicyAction]) -> ReplayTotals {
    let query = ReplayQuery {
        scope: Scope::default(),
        window: Span::ALWAYS,
        warn_after: None,
        cancel_after: None,
        with_spared: false,
    };
    ReplayTotals::of(&query, actions)
}

#[test]
fn a_cancellation_saves_the_measured_idle_time_until_the_job_works_or_ends() {
    for (case, gpu_minutes, flaw, saved_seconds, back_to_work) in [
        ("idle to the end", 200, None, 2 * 80 * 60, 0),
        ("two quarters of a GPU", 50, None, 40 * 60, 0),
        ("one GPU works again", 200, Some(Flaw::Busy(1)), 2 * 30 * 60, 1),
        ("ten seconds are not measured", 200, Some(Flaw::NoSample), 2 * (80 * 60 - 10), 0),
    ] {
        let totals = totals(&replayed(1, "alice", gpu_minutes, flaw));
        assert_eq!(totals.saved_gpu_time, Some(Millis::seconds(saved_seconds)), "{case}");
        assert_eq!(totals.cancelled.back_to_work, Some(back_to_work), "{case}");
    }
}

#[test]
fn a_job_whose_readings_end_early_is_not_said_to_have_stayed_idle() {
    let totals = totals(&replayed_until(minute(40), 1, "alice", 200, None));
    assert_eq!((totals.cancelled.back_to_work, totals.cancelled.unmeasured), (Some(0), Some(1)));
    assert_eq!(totals.saved_gpu_time, Some(minutes(2 * 20)));
}

#[test]
fn each_job_and_each_user_is_counted_once() {
    let only_warned = replayed(4, "carol", 200, None)[..1].to_vec();
    let actions = [
        replayed(1, "alice", 200, None),
        replayed(2, "alice", 200, Some(Flaw::Busy(1))),
        replayed(3, "bob", 200, None),
        only_warned.clone(),
        only_warned,
    ];
    let totals = totals(&actions.concat());
    assert_eq!(
        totals.warned,
        AffectedJobs { jobs: 4, users: Some(3), back_to_work: Some(1), unmeasured: Some(0) }
    );
    assert_eq!(
        totals.cancelled,
        AffectedJobs { jobs: 3, users: Some(2), back_to_work: Some(1), unmeasured: Some(0) }
    );
    assert_eq!(totals.saved_gpu_time, Some(minutes(160 + 60 + 160)));
}

#[test]
fn what_an_older_service_or_an_import_does_not_say_stays_unknown() {
    let mut actions = replayed(1, "alice", 200, None);
    for action in &mut actions {
        action.aftermath = None;
        action.job.user = None;
    }
    let totals = totals(&actions);
    assert_eq!(
        totals.cancelled,
        AffectedJobs { jobs: 1, users: None, back_to_work: None, unmeasured: None }
    );
    assert_eq!(totals.saved_gpu_time, None);
}
