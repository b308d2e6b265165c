//! Which rows are one run, and what they add up to.

use super::*;

/// A run that has ended. Its times are in minutes.
fn run(id: u32, start: i64, end: i64) -> Import {
    let span = Span::new(UnixMs(start * 60_000), UnixMs(end * 60_000));
    let job = Job {
        raw_id: RawJobId(id),
        slurm_start: Some(span.start),
        slurm_end: Some(span.end),
        ..Job::default()
    };
    let gpus = vec![ImportedGpus { held: span.len(), ..ImportedGpus::default() }];
    Import { cluster: None, job, span, gpus, cpu_time: None, ram_peak: None }
}

fn imported(run: Import) -> ExistingRun {
    ExistingRun {
        id: RunId(run.job.raw_id.0.into()),
        cluster: "lab".to_owned(),
        job: run.job,
        span: run.span,
        imported_gpus: Some(run.gpus),
        cpu_time: None,
        ram_peak: None,
    }
}

fn recorded(run: Import) -> ExistingRun {
    ExistingRun { imported_gpus: None, ..imported(run) }
}

#[test]
fn each_row_is_new_or_matches_a_stored_run() {
    let new = Imported { new: 1, ..Imported::default() };
    let again = Imported { again: 1, ..Imported::default() };
    let kept = Imported { recorded: 1, ..Imported::default() };
    let first = || run(1, 0, 20);
    let elsewhere = |run| Import { cluster: Some("other".to_owned()), ..run };
    for (case, stored, row, counts, steps) in [
        ("another job", imported(first()), run(2, 0, 20), new, 1),
        ("the same row", imported(first()), first(), again, 0),
        ("a later end", imported(first()), run(1, 0, 30), again, 1),
        ("a requeue", imported(first()), run(1, 60, 80), new, 1),
        ("a renamed cluster", imported(first()), elsewhere(first()), again, 1),
        ("another cluster", imported(first()), elsewhere(run(1, 1, 20)), new, 1),
        ("a recorded run", recorded(first()), first(), kept, 1),
        ("a requeue during the Epilog", recorded(first()), run(1, 19, 40), new, 1),
    ] {
        let rows = [row];
        let stored = [stored];
        let plan = plan(&rows, &stored, "lab", oslo());
        assert_eq!((plan.counts, plan.steps.len()), (counts, steps), "{case}");
    }
}

#[test]
fn a_zone_shift_needs_two_runs_and_a_majority() {
    let stored: Vec<ExistingRun> = (1..=4).map(|id| imported(run(id, 0, 20))).collect();
    for (minutes, expected) in [
        (&[60, 60][..], Some(Millis::HOUR)),
        (&[60, 60, 7], Some(Millis::HOUR)),
        (&[0, 0], Some(Millis::ZERO)),
        (&[60], None),
        (&[60, 60, 7, 120], None),
        (&[7, 7], None),
        (&[27 * 60, 27 * 60], None),
    ] {
        let rows: Vec<Import> =
            minutes.iter().zip(1..).map(|(by, id)| run(id, *by, by + 20)).collect();
        assert_eq!(detect_zone_shift(&rows, &RunsByJobId::new(&stored)), expected, "{minutes:?}");
    }
}

#[test]
fn a_dump_from_while_the_job_ran_does_not_undo_its_end() {
    let mut running = run(1, 0, 10);
    running.job.slurm_end = None;
    let ended = run(1, 0, 20);
    assert_eq!(merging::merge(ended.clone(), running.clone()), ended);
    assert_eq!(merging::merge(running, ended.clone()), ended);
}

fn oslo() -> Zone {
    Zone::named("Europe/Oslo").unwrap()
}

/// Imports each dump in turn, and returns what is then stored, oldest first.
fn stored_after(dumps: &[Vec<Import>]) -> Vec<Import> {
    let mut stored: Vec<ExistingRun> = Vec::new();
    let mut ids = (1..).map(RunId);
    for dump in dumps {
        let before = stored.clone();
        for step in plan(dump, &before, "lab", oslo()).steps {
            let ImportStep::Store { run, replaces, .. } = step else { continue };
            stored.retain(|old| !replaces.contains(&old));
            stored.push(ExistingRun { id: ids.next().unwrap(), ..imported(run.into_owned()) });
        }
    }
    stored.sort_by_key(|run| (run.job.raw_id, run.span.start));
    stored.iter().map(ExistingRun::to_import).collect()
}

fn with(mut run: Import, change: impl FnOnce(&mut Import)) -> Import {
    change(&mut run);
    run
}

fn still_running(run: Import) -> Import {
    with(run, |run| (run.job.slurm_end, run.job.state) = (None, Some(JobState::Running)))
}

#[test]
fn two_rows_give_the_same_runs_in_either_order_and_in_one_dump() {
    let state = |run, state| with(run, |run| run.job.state = Some(state));
    let submit = |run, at| with(run, |run| run.job.submit = Some(UnixMs(at)));
    let held = |run, minutes: i64| with(run, |run| run.gpus[0].held = Millis(minutes * 60_000));
    let typed = |run| with(run, |run| run.gpus[0].model = "1g.10gb".to_owned());
    let until_23_59_59 = with(run(1, 0, 60), |run| {
        run.span.end = run.span.end - Millis::SECOND;
        run.gpus[0].held = run.span.len();
    });
    let with_seconds = with(run(1, 0, 60), |run| {
        run.span = Span::new(UnixMs(40_000), run.span.end + Millis::seconds(20));
        (run.job.slurm_start, run.job.slurm_end) = (Some(run.span.start), Some(run.span.end));
        run.gpus[0].held = run.span.len();
    });
    // 2026-10-25T00:10Z is 02:10 in Oslo, and so is the hour after it.
    let autumn = 29_881_450;
    let requeue =
        [state(run(1, 0, 60), JobState::Requeued), state(run(1, 60, 90), JobState::Failed)];
    let resubmit = [submit(run(1, 0, 60), 0), submit(run(1, 60, 90), 9)];
    let apart = [run(1, 0, 60), run(1, 62, 90)];
    let late = run(1, autumn + 60, autumn + 70);
    for (case, [a, b], expected) in [
        ("a piece", [run(1, 0, 90), run(1, 30, 60)], vec![run(1, 0, 90)]),
        ("adjoining windows", [run(1, 0, 60), run(1, 60, 120)], vec![run(1, 0, 120)]),
        ("a second apart", [until_23_59_59, run(1, 60, 90)], vec![run(1, 0, 90)]),
        ("no seconds", [with_seconds.clone(), run(1, 0, 60)], vec![with_seconds]),
        ("an empty piece", [run(1, 0, 60), run(1, 60, 60)], vec![run(1, 0, 60)]),
        (
            "windows that overlap",
            [submit(run(1, 0, 60), 0), submit(run(1, 30, 90), 0)],
            vec![submit(run(1, 0, 90), 0)],
        ),
        ("ended since", [still_running(run(1, 0, 60)), run(1, 60, 90)], vec![run(1, 0, 90)]),
        ("an early window", [still_running(run(1, 0, 99)), run(1, 0, 60)], vec![run(1, 0, 99)]),
        ("a runaway job", [still_running(run(1, 0, 99)), run(1, 0, 7)], vec![run(1, 0, 7)]),
        ("no Elapsed", [held(run(1, 0, 60), 50), run(1, 0, 60)], vec![held(run(1, 0, 60), 50)]),
        (
            "suspended in both",
            [held(run(1, 0, 60), 50), held(run(1, 60, 90), 25)],
            vec![held(run(1, 0, 90), 75)],
        ),
        ("no types", [typed(run(1, 0, 60)), run(1, 0, 60)], vec![typed(run(1, 0, 60))]),
        ("the repeated hour", [run(1, autumn, autumn + 10), late.clone()], vec![late.clone()]),
        ("a requeue", requeue.clone(), requeue.to_vec()),
        ("a new Submit", resubmit.clone(), resubmit.to_vec()),
        ("a gap", apart.clone(), apart.to_vec()),
    ] {
        for rows in [[a.clone(), b.clone()], [b, a]] {
            assert_eq!(stored_after(&[rows.to_vec()]), expected, "{case}, in one dump");
            assert_eq!(stored_after(&rows.map(|row| vec![row])), expected, "{case}");
        }
    }
}

#[test]
fn dumps_of_every_day_add_up_to_the_whole_runs_in_any_order() {
    const DAY: i64 = 1440;
    for seed in 0..200 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let minutes: Vec<(u32, i64, i64)> =
            (1..6).map(|id| (id, dice.i64(0..2 * DAY), dice.i64(2 * DAY..6 * DAY))).collect();
        let window = |from: i64, until: i64| -> Vec<Import> {
            let inside = minutes.iter().filter(|(_, start, end)| *start < until && *end >= from);
            inside.map(|(id, start, end)| run(*id, from.max(*start), until.min(*end))).collect()
        };
        let whole = window(0, 6 * DAY);
        let mut dumps: Vec<Vec<Import>> =
            (0..6).map(|day| window(day * DAY, (day + 1) * DAY)).collect();
        if dice.bool() {
            dumps.push(whole.clone());
        }
        dice.shuffle(&mut dumps);
        // Someone may have joined the files.
        let joined: Vec<Vec<Import>> = dumps.chunks(dice.usize(1..4)).map(<[_]>::concat).collect();
        assert_eq!(stored_after(&joined), whole, "seed {seed}");
    }
}

#[test]
fn a_later_dump_in_the_right_zone_also_moves_a_job_that_was_running() {
    // The longer shift leaves no overlap between the two rows of job 4.
    for shift in [60, 300] {
        let ended = |shift: i64| (1..4).map(move |id| run(id, shift, shift + 20));
        let wrong: Vec<Import> = ended(0).chain([still_running(run(4, 0, 100))]).collect();
        let right: Vec<Import> = ended(shift).chain([run(4, shift, shift + 130)]).collect();
        assert_eq!(stored_after(&[wrong, right.clone()]), right, "{shift}");
    }
}
