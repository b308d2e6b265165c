use super::*;
use crate::model::{Grant, KnownBy, SlurmIndex, Uid};

const JOB: RawJobId = RawJobId(7);

/// Times are in seconds. Slurm's are whole.
#[derive(Clone, Copy, Debug)]
pub enum Fact {
    /// The Prolog's time, and the restart count.
    Prolog(f64, u32),
    Epilog(f64),
    /// When asked, the restart count, and StartTime.
    Running(f64, u32, i64),
    /// The fields of `Running`, and then the state and EndTime.
    Ended(f64, u32, i64, JobState, i64),
    /// When asked, the restart count, and when it was requeued.
    Pending(f64, u32, i64),
    /// When asked, and StartTime. The job is running, but no longer on this node.
    Shrunk(f64, i64),
    /// When asked, the restart count and StartTime, in a state that we do not know.
    Unknown(f64, u32, i64),
    /// When asked, the restart count and StartTime, while the job's nodes boot.
    Configuring(f64, u32, i64),
    Forgotten(f64),
    /// slurmdbd's row: StartTime, state and EndTime.
    Archived(i64, JobState, i64),
}
use Fact::*;

pub fn apply_fact(reconciler: &mut RunReconciler, raw_id: RawJobId, gpus: &[u32], fact: Fact) {
    let stamp = |seconds: f64| {
        let at = UnixMs((seconds * 1000.0).round() as i64);
        Stamp { at, wall: at }
    };
    let grants =
        gpus.iter().map(|index| Grant { index: Some(SlurmIndex(*index)), visible_as: None });
    let grants: Vec<_> = grants.collect();
    let job = Job { raw_id, uid: Some(Uid(1000)), ..Job::default() };
    let hook = |kind, restart| Hook {
        kind,
        job: Job { restart, ..job.clone() },
        grants: grants.clone(),
        portion: None,
        sluid: None,
    };
    let report = |state, restart, start: Option<i64>, end: Option<i64>| SlurmJobReport {
        job: Job {
            state: Some(state),
            restart,
            slurm_start: start.map(UnixMs::from_seconds),
            slurm_end: end.map(UnixMs::from_seconds),
            ..job.clone()
        },
        here: start.is_some(),
        grants: if end.is_some() { vec![Grant::default(); gpus.len()] } else { grants.clone() },
        portion: Portion::Whole,
        sluid: None,
    };
    let mut answer = |at, reports: &[SlurmJobReport]| {
        reconciler.apply_controller_answer(&[raw_id], reports, stamp(at))
    };
    match fact {
        Running(at, restart, start) => {
            answer(at, &[report(JobState::Running, Some(restart), Some(start), None)])
        }
        Ended(at, restart, start, state, end) => {
            answer(at, &[report(state, Some(restart), Some(start), Some(end))])
        }
        Pending(at, restart, submit) => {
            let mut report = report(JobState::Pending, Some(restart), None, None);
            report.job.submit = Some(UnixMs::from_seconds(submit));
            answer(at, &[report]);
        }
        Shrunk(at, start) => answer(
            at,
            &[SlurmJobReport {
                here: false,
                ..report(JobState::Running, Some(0), Some(start), None)
            }],
        ),
        Unknown(at, restart, start) => {
            let mut report = report(JobState::Running, Some(restart), Some(start), None);
            report.job.state = None;
            answer(at, &[report]);
        }
        Configuring(at, restart, start) => {
            answer(at, &[report(JobState::Configuring, Some(restart), Some(start), None)])
        }
        Forgotten(at) => answer(at, &[]),
        Prolog(at, restart) => {
            assert!(reconciler.hook(&hook(HookKind::Prolog, Some(restart)), stamp(at)))
        }
        Epilog(at) => assert!(reconciler.hook(&hook(HookKind::Epilog, None), stamp(at))),
        Archived(start, state, end) => {
            reconciler.apply_slurmdbd_answer(
                &[raw_id],
                Some(&[report(state, None, Some(start), Some(end))]),
                stamp(9999.0),
            );
        }
    }
}

fn runs(facts: &[Fact]) -> Vec<String> {
    let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::from_seconds(50));
    for fact in facts {
        apply_fact(&mut reconciler, JOB, &[2], *fact);
    }
    reconciler.apply_slurmdbd_answer(
        &[JOB],
        None,
        Stamp { at: UnixMs::NEVER, wall: UnixMs::NEVER },
    );
    let boundary = |boundary: crate::model::Boundary| {
        let mark = match boundary.by {
            KnownBy::Hook => "",
            KnownBy::Slurm => "s",
            KnownBy::LastSeen => "?",
        };
        format!("{}{mark}", boundary.at.0 as f64 / 1000.0)
    };
    let records = reconciler.runs().filter_map(RunEvidence::record);
    records
        .map(|run| {
            let state = run.job.state.map_or("unknown", JobState::word);
            format!(
                "{}..{} {state}",
                boundary(run.start),
                run.end.map(boundary).unwrap_or_default()
            )
        })
        .collect()
}

/// A start or end is marked `s` if it is Slurm's time, and `?` if it is when the run was last seen.
#[test]
fn each_run_is_recorded_once_with_its_best_known_start_and_end() {
    use JobState::{Cancelled, Completed, NodeFail, Preempted};
    let done = Ended(125.0, 0, 100, Completed, 120);
    let cases: &[(&str, &[Fact], &[&str])] = &[
        (
            "plain",
            &[Prolog(100.4, 0), Running(102.0, 0, 100), Epilog(120.5), done],
            &["100.4..120.5 COMPLETED"],
        ),
        ("no Slurm", &[Prolog(100.4, 0), Epilog(120.5)], &["100.4..120.5 unknown"]),
        ("still running", &[Prolog(100.4, 0)], &["100.4.. RUNNING"]),
        (
            "hooks twice",
            &[Prolog(100.4, 0), Prolog(100.5, 0), Epilog(120.5), Epilog(120.6), done],
            &["100.4..120.5 COMPLETED"],
        ),
        (
            "hooks twice, no Slurm",
            &[Prolog(100.4, 0), Prolog(100.5, 0), Epilog(120.5), Epilog(120.6), Prolog(130.0, 0)],
            &["100.4..120.5 unknown"],
        ),
        (
            "hooks twice, and the second Prolog read again after a crash",
            &[Prolog(100.4, 0), Prolog(100.5, 0), Epilog(120.5), Epilog(120.6), Prolog(100.5, 0)],
            &["100.4..120.5 unknown"],
        ),
        (
            "both hooks again after the end",
            &[Prolog(100.4, 0), Epilog(120.5), Prolog(122.0, 0), Epilog(123.0), done],
            &["100.4..120.5 COMPLETED"],
        ),
        ("late Prolog", &[Prolog(110.0, 0), Epilog(120.5), done], &["100s..120.5 COMPLETED"]),
        (
            "adopted, then the Prolog",
            &[Running(105.0, 0, 100), Prolog(110.0, 0)],
            &["100s.. RUNNING"],
        ),
        ("an unknown state starts no run", &[Unknown(102.0, 0, 100)], &[]),
        (
            "an unknown state keeps no run open",
            &[Prolog(100.4, 0), Running(110.0, 0, 100), Unknown(120.0, 0, 100)],
            &["100.4..110? unknown"],
        ),
        (
            "running again after an unknown state",
            &[Prolog(100.4, 0), Unknown(110.0, 0, 100), Running(115.0, 0, 100)],
            &["100.4.. RUNNING"],
        ),
        (
            "ended after an unknown state",
            &[Prolog(100.4, 0), Unknown(110.0, 0, 100), Epilog(120.5), done],
            &["100.4..120.5 COMPLETED"],
        ),
        (
            "its nodes still boot",
            &[Prolog(100.4, 0), Configuring(102.0, 0, 90)],
            &["100.4.. RUNNING"],
        ),
        (
            "the next run's nodes boot",
            &[Prolog(100.4, 0), Running(110.0, 0, 100), Configuring(300.0, 2, 290)],
            &["100.4..110? REQUEUED"],
        ),
        ("no Prolog", &[Epilog(120.5), done], &["100s..120.5 COMPLETED"]),
        ("no Epilog", &[Prolog(100.4, 0), done], &["100.4..120s COMPLETED"]),
        ("no hook at all", &[done], &["100s..120s COMPLETED"]),
        ("ended before the first record", &[Ended(60.0, 0, 10, Completed, 20)], &[]),
        ("late Epilog", &[Prolog(100.4, 0), Epilog(124.0), done], &["100.4..120s COMPLETED"]),
        (
            "a killed job keeps its GPUs until its Epilog",
            &[Prolog(100.4, 0), Epilog(150.0), Ended(151.0, 0, 100, Cancelled, 120)],
            &["100.4..150 CANCELLED"],
        ),
        (
            "Epilog when a failed node returns",
            &[
                Prolog(100.4, 0),
                Ended(125.0, 0, 100, NodeFail, 120),
                Epilog(4000.0),
                Forgotten(4001.0),
            ],
            &["100.4..120s NODE_FAIL"],
        ),
        (
            "requeued",
            &[
                Prolog(100.4, 0),
                Epilog(120.5),
                Pending(122.0, 1, 120),
                Prolog(240.3, 1),
                Running(242.0, 1, 240),
            ],
            &["100.4..120.5 REQUEUED", "240.3.. RUNNING"],
        ),
        (
            "requeued with no Epilog",
            &[Prolog(100.4, 0), Running(102.0, 0, 100), Pending(129.0, 1, 120)],
            &["100.4..120s REQUEUED"],
        ),
        (
            "restarted in the same second, with no Prolog",
            &[Prolog(100.4, 0), Epilog(120.2), Running(122.0, 1, 120)],
            &["100.4..120.2 REQUEUED", "120s.. RUNNING"],
        ),
        (
            "the first run's Epilog again, during the second",
            &[
                Prolog(100.4, 0),
                Epilog(120.5),
                Prolog(130.3, 1),
                Epilog(135.0),
                Running(136.0, 1, 130),
            ],
            &["100.4..120.5 REQUEUED", "130.3.. RUNNING"],
        ),
        (
            "slurmdbd tells a preemption from a requeue",
            &[
                Prolog(100.4, 0),
                Epilog(120.5),
                Pending(122.0, 1, 120),
                Archived(100, Preempted, 120),
            ],
            &["100.4..120.5 PREEMPTED"],
        ),
        (
            "slurmdbd knows what the controller forgot, and an older use of the id",
            &[
                Prolog(900.4, 0),
                Forgotten(2000.0),
                Archived(100, Cancelled, 120),
                Archived(900, Completed, 950),
            ],
            &["900.4..950s COMPLETED"],
        ),
        (
            "forgotten",
            &[Prolog(100.4, 0), Running(110.0, 0, 100), Forgotten(900.0)],
            &["100.4..110? unknown"],
        ),
        ("a lone Epilog", &[Epilog(120.5), Forgotten(900.0)], &["120.5?..120.5 unknown"]),
        (
            "the id is used again",
            &[Prolog(100.4, 0), Epilog(120.5), done, Prolog(200.2, 0), Running(201.0, 0, 200)],
            &["100.4..120.5 COMPLETED", "200.2.. RUNNING"],
        ),
        (
            "shrunk",
            &[Prolog(100.4, 0), Epilog(110.0), Shrunk(111.0, 100), done],
            &["100.4..110 COMPLETED"],
        ),
        (
            "an answer older than the Epilog does not reopen the run",
            &[Prolog(100.4, 0), Epilog(120.5), Running(120.1, 0, 100)],
            &["100.4..120.5 unknown"],
        ),
        (
            "an answer older than the Prolog does not close it",
            &[Prolog(100.4, 0), Forgotten(100.1)],
            &["100.4.. RUNNING"],
        ),
        (
            "the controller's clock is a minute ahead",
            &[Prolog(40.4, 0), Epilog(60.5), Ended(61.0, 0, 100, Completed, 120)],
            &["40.4..60.5 COMPLETED"],
        ),
    ];
    for (case, facts, expected) in cases {
        assert_eq!(runs(facts), *expected, "{case}");
    }
}

#[test]
fn cpu_time_adds_up_over_steps_that_come_and_go() {
    let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::EPOCH);
    apply_fact(&mut reconciler, JOB, &[0], Prolog(1.0, 0));
    assert_eq!(reconciler.runs().next().unwrap().record().unwrap().cpu_time, None);
    for (steps, ram) in
        [(vec![("batch", 5), ("0", 100)], 900), (vec![("batch", 3), ("1", 40)], 300)]
    {
        let steps = steps.into_iter().map(|(name, ms)| (name.to_owned(), Millis(ms))).collect();
        let used = HostUse { steps, ram: crate::model::Mib(ram), ..HostUse::default() };
        reconciler.host_use(&[(JOB, used)].into(), UnixMs(2000));
    }
    let record = reconciler.runs().next().unwrap().record().unwrap();
    assert_eq!(
        (record.cpu_time, record.ram_peak),
        (Some(Millis(145)), Some(crate::model::Mib(900)))
    );
}

#[test]
fn slurm_gets_its_chance_however_long_ago_a_run_ended() {
    let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::EPOCH);
    apply_fact(&mut reconciler, JOB, &[0], Prolog(1.0, 0));
    apply_fact(&mut reconciler, JOB, &[0], Epilog(2.0));
    let week = UnixMs(7 * Millis::DAY.0);
    for (now, awaited) in [(week, true), (week + Millis::DAY, false)] {
        reconciler.expire(now, |_| false);
        assert_eq!(reconciler.runs().next().unwrap().is_awaited(), awaited);
    }
}
