//! The comparison on seeded pasts of four weeks.

use fastrand::Rng;

use super::*;
use crate::model::{JobState, Span};

const NODES: usize = 32;
const USERS: usize = 40;
const RUNS_PER_NODE: usize = 200;
const DAYS: i64 = 28;
const BAD: usize = 7;

#[derive(Clone)]
struct PastRun {
    user: usize,
    name: &'static str,
    nodes: Vec<usize>,
    end: UnixMs,
    has_failed: bool,
    utilization: f64,
}

fn day(number: i64) -> UnixMs {
    UnixMs(Millis::DAY.0 * number)
}

/// Users differ in how much they run, how often they fail and how busy they are, and each favours
/// some nodes. Runs come in sweeps, which stay together and may be broken as a whole.
fn healthy_past(dice: &mut Rng, runs_per_node: usize) -> Vec<PastRun> {
    let habits: Vec<(f64, f64)> =
        (0..USERS).map(|_| (0.3 * dice.f64().powi(2), 0.35 + 0.55 * dice.f64())).collect();
    let mut runs = Vec::new();
    while runs.len() < NODES * runs_per_node {
        let user = (USERS as f64).powf(dice.f64()) as usize - 1;
        let (failure_rate, level) = habits[user];
        let first =
            if dice.f64() < 0.3 { (user + dice.usize(..4)) % NODES } else { dice.usize(..NODES) };
        let end = UnixMs(dice.i64(0..day(DAYS).0));
        let size = if dice.f64() < 0.05 { dice.usize(2..24) } else { 1 };
        let is_broken = size > 1 && dice.f64() < 0.15;
        for task in 0..size {
            let node = (first + task / 8) % NODES;
            let is_wide = size == 1 && dice.f64() < 0.1;
            runs.push(PastRun {
                user,
                name: ["train-1", "train-2", "eval"][dice.usize(..3)],
                nodes: if is_wide { vec![node / 2 * 2, node / 2 * 2 + 1] } else { vec![node] },
                end: end + Millis::seconds(60 * task as i64),
                has_failed: is_broken || dice.f64() < failure_rate,
                utilization: (level * (0.6 + 0.8 * dice.f64())).min(1.0),
            });
        }
    }
    runs
}

fn on_bad_node(runs: &mut [PastRun]) -> impl Iterator<Item = &mut PastRun> {
    runs.iter_mut().filter(|run| run.nodes.contains(&BAD))
}

fn add_failures(runs: &mut [PastRun], dice: &mut Rng, points: f64, during: Span) {
    let count = on_bad_node(runs).count() as f64;
    let passing = on_bad_node(runs).filter(|run| !run.has_failed).count() as f64;
    for run in on_bad_node(runs).filter(|run| during.contains(run.end)) {
        run.has_failed |= dice.f64() < points / 100.0 * count / passing;
    }
}

fn slow_down(runs: &mut [PastRun], percent: f64) {
    on_bad_node(runs).for_each(|run| run.utilization *= percent / 100.0);
}

fn always() -> Span {
    Span::new(day(0), UnixMs::NEVER)
}

/// One user's sweep fails for days on one node, and every user's notebooks go to another.
fn add_decoys(runs: &mut Vec<PastRun>, dice: &mut Rng) {
    let user = dice.usize(..5);
    for _ in 0..300 {
        let end = day(10) + Millis(dice.i64(0..day(6).0));
        let nodes = vec![3];
        runs.push(PastRun {
            user,
            name: "train-9",
            nodes,
            end,
            has_failed: true,
            utilization: 0.2,
        });
    }
    for _ in 0..400 {
        runs.push(PastRun {
            user: dice.usize(..USERS),
            name: "jupyter",
            nodes: vec![if dice.f64() < 0.9 { 12 } else { dice.usize(..NODES) }],
            end: UnixMs(dice.i64(0..day(DAYS).0)),
            has_failed: dice.f64() < 0.4,
            utilization: 0.3 * dice.f64(),
        });
    }
}

fn outcomes(runs: &[PastRun]) -> RunOutcomes {
    let mut outcomes = RunOutcomes::default();
    for run in runs {
        let nodes: Vec<String> = run.nodes.iter().map(|node| format!("n{node}")).collect();
        outcomes.add(&EndedRun {
            cluster: "lab",
            user: &run.user.to_string(),
            partition: "main",
            name: run.name,
            gpu_type: if run.nodes[0] < NODES / 2 { "a100" } else { "h100" },
            nodes: &nodes.join(","),
            state: if run.has_failed { JobState::Failed } else { JobState::Completed },
            span: Span::new(run.end - Millis::HOUR, run.end),
            allocated: Millis::HOUR,
            measured: Millis::HOUR,
            busy: Millis((run.utilization * Millis::HOUR.0 as f64) as i64),
        });
    }
    outcomes
}

fn bad_nodes(runs: &[PastRun]) -> Vec<BadNode> {
    compare(&outcomes(runs), |_, _| None).bad_nodes
}

/// Counts the pasts, of 20, in which the bad node is flagged for the symptom, and nothing else is.
fn times_found(
    symptom: Symptom,
    runs_per_node: usize,
    spoil: impl Fn(&mut [PastRun], &mut Rng),
) -> usize {
    let is_found = |seed: &u64| {
        let mut dice = Rng::with_seed(*seed);
        let mut runs = healthy_past(&mut dice, runs_per_node);
        spoil(&mut runs, &mut dice);
        matches!(&bad_nodes(&runs)[..], [bad] if bad.name.node == "n7" && bad.symptom == symptom)
    };
    (0..20).filter(is_found).count()
}

#[test]
fn of_200_pasts_with_no_bad_node_at_most_two_raise_an_alarm() {
    let raises_alarm = |seed: &u64| {
        let mut dice = Rng::with_seed(1000 + seed);
        let mut runs = healthy_past(&mut dice, RUNS_PER_NODE);
        if seed.is_multiple_of(2) {
            add_decoys(&mut runs, &mut dice);
        }
        !bad_nodes(&runs).is_empty()
    };
    let alarms: Vec<u64> = (0..200).filter(raises_alarm).collect();
    println!("{} of 200 pasts raise an alarm", alarms.len());
    assert!(alarms.len() <= 2, "{alarms:?}");
}

/// docs/bad-nodes.md publishes this table.
#[test]
fn the_published_effects_are_found_in_18_of_20_pasts() {
    for (runs_per_node, points, speed) in [(50, 50.0, 80.0), (100, 30.0, 85.0), (200, 20.0, 85.0)] {
        let failing = times_found(Symptom::Failures, runs_per_node, |runs, dice| {
            add_failures(runs, dice, points, always());
        });
        let slow = times_found(Symptom::Slowness, runs_per_node, |runs, _| slow_down(runs, speed));
        assert!(failing >= 18 && slow >= 18, "{runs_per_node} runs: {failing} and {slow} of 20");
    }
}

#[test]
fn a_failing_and_a_slow_node_are_found_among_decoys_with_their_comparison() {
    let mut dice = Rng::with_seed(1);
    let mut runs = healthy_past(&mut dice, RUNS_PER_NODE);
    add_failures(&mut runs, &mut dice, 30.0, always());
    for run in runs.iter_mut().filter(|run| run.nodes.contains(&20)) {
        run.utilization *= 0.6;
    }
    add_decoys(&mut runs, &mut dice);
    let [failing, slow] = &bad_nodes(&runs)[..] else { panic!("{:?}", bad_nodes(&runs)) };
    assert_eq!([&failing.name.node, &slow.name.node], ["n7", "n20"]);
    assert!((failing.percent_here - failing.percent_elsewhere - 30.0).abs() < 10.0, "{failing:?}");
    assert!((slow.percent_here / slow.percent_elsewhere - 0.6).abs() < 0.05, "{slow:?}");
    let failed = on_bad_node(&mut runs).filter(|run| run.has_failed).count() as u32;
    assert!((failed * 8 / 10..=failed).contains(&failing.runs_hit), "{failing:?}");
    assert_eq!(failing.gpu_time_hit.0, Millis::HOUR.0 * i64::from(failing.runs_hit));
}

#[test]
fn a_problem_begins_with_the_failures_and_ends_with_them_or_when_it_is_acknowledged() {
    let failing_during = |first: i64, last: i64| {
        let mut dice = Rng::with_seed(2);
        let mut runs = healthy_past(&mut dice, 2 * RUNS_PER_NODE);
        add_failures(&mut runs, &mut dice, 60.0, Span::new(day(first), day(last)));
        runs
    };
    let still_failing = failing_during(16, 29);
    let since = bad_nodes(&still_failing)[0].since;
    assert!((since - day(16)).abs() < Millis(2 * Millis::DAY.0), "{since:?}");
    assert_eq!(bad_nodes(&failing_during(0, 22)), []);

    let acknowledged_on = |number: i64| {
        let time = |name: &NodeName, _| (name.node == "n7").then_some(day(number));
        compare(&outcomes(&still_failing), time).bad_nodes.len()
    };
    assert_eq!([acknowledged_on(29), acknowledged_on(20)], [0, 1]);
}

#[test]
fn a_node_with_few_runs_or_one_user_is_not_judged() {
    let mut dice = Rng::with_seed(3);
    let mut runs = healthy_past(&mut dice, RUNS_PER_NODE);
    for run in on_bad_node(&mut runs) {
        run.user = 0;
        run.has_failed = true;
    }
    let comparison = compare(&outcomes(&runs), |_, _| None);
    assert_eq!(comparison.bad_nodes, []);
    let unjudged: Vec<&str> = comparison.unjudged_nodes.iter().map(|name| &*name.node).collect();
    assert_eq!(unjudged, ["n7"]);
}
