//! A seeded test of the recording loop, its store and replication, against a made-up node whose
//! true history is known. `SGPU_SIMULATION_SEEDS=0..500` makes it a long run.

mod node;
mod world;

use std::time::Duration;

use fastrand::Rng;

use crate::model::query::{GroupBy, RunFilter, Scope, TotalsQuery};
use crate::model::report::UsageTotals;
use crate::model::{JobState, Millis, Span, UnixMs, Visibility};
use crate::store::Store;
use node::{NetworkQuality, SimulatedNode};
use world::{GPUS, World};

const TICK: Millis = Millis(250);
const FAULT_PHASE: Millis = Millis::seconds(600);
const RECOVERY_PHASE: Millis = Millis::seconds(90);
/// A hook that is late or lost leaves the start or end to Slurm, whose times are whole seconds.
const MAX_BOUNDARY_ERROR: Millis = Millis(2500);
/// In seconds: 2 hours, 30 days and 800 days ahead; 2 hours, 400 days and 26 years behind.
const WRONG_CLOCKS: [i64; 6] = [7200, 2_592_000, 69_120_000, -7200, -34_560_000, -820_000_000];

fn seconds(random: &mut Rng, range: std::ops::Range<i64>) -> Millis {
    Millis(random.i64(range.start * 1000..range.end * 1000))
}

/// Returns true about once in so many seconds.
fn happens(random: &mut Rng, every_seconds: i64) -> bool {
    random.i64(0..every_seconds * 1000 / TICK.0) == 0
}

/// Sets the wall clock wrong, and returns when it is to be set right: after a moment, or minutes.
fn break_clock(world: &mut World, random: &mut Rng) -> UnixMs {
    world.clock_error = Millis::seconds(WRONG_CLOCKS[random.usize(..WRONG_CLOCKS.len())]);
    world.now + if random.bool() { seconds(random, 2..15) } else { seconds(random, 30..120) }
}

fn simulate(seed: u64) {
    // This seeds the jitter inside the daemon.
    fastrand::seed(seed);
    let random = &mut Rng::with_seed(seed);
    // The simulated time crosses the end of an hour.
    let began = UnixMs(1_800_000_000_000) - seconds(random, 0..600);
    let mut world = World::new(began, seed.is_multiple_of(2));
    let mut clock_fixed_at =
        if random.u8(..3) == 0 { break_clock(&mut world, random) } else { began };
    let mut node = SimulatedNode::new(world);
    node.start_daemon();
    let mut daemon_starts_at = began;

    while node.now() < began + FAULT_PHASE + RECOVERY_PHASE {
        let now = node.now() + TICK;
        let is_fault_phase = now < began + FAULT_PHASE;
        let mut world = node.world.lock().unwrap();
        world.now = now;
        if now >= clock_fixed_at || !is_fault_phase {
            world.clock_error = Millis::ZERO;
        }
        let has_settled = now > clock_fixed_at + Millis::seconds(30) && node.is_running();
        if is_fault_phase && happens(random, 15) {
            world.submit(random, began + FAULT_PHASE);
        }
        if is_fault_phase && has_settled && happens(random, 120) {
            clock_fixed_at = break_clock(&mut world, random);
        }
        // With no reference clock, a clock that is wrong both before and after a reboot hides how
        // long the reboot took.
        let reboots =
            is_fault_phase && (has_settled || world.has_reference_clock) && happens(random, 400);
        if reboots {
            world.reboot(seconds(random, 20..60));
            if random.bool() {
                clock_fixed_at = break_clock(&mut world, random);
            }
            daemon_starts_at = world.now;
        }
        drop(world);

        if reboots {
            node.kill_daemon();
        } else if is_fault_phase && node.is_running() && happens(random, 150) {
            if random.bool() {
                node.kill_daemon()
            } else {
                node.stop_daemon()
            }
            daemon_starts_at = now + seconds(random, 0..25);
        }
        node.run_hooks();
        if !node.is_running() && node.now() >= daemon_starts_at {
            node.start_daemon();
        }
        let quality = if is_fault_phase { NetworkQuality::Bad } else { NetworkQuality::Good };
        node.turn(random, quality);
    }
    node.catch_up(random);

    let world = node.world.lock().unwrap();
    let on_node = check(&node.node_store(), &world, began, &format!("seed {seed}, the node"));
    let on_collector =
        check(&node.collector, &world, began, &format!("seed {seed}, the collector"));
    assert_eq!(
        (on_node.usage, on_node.capacity),
        (on_collector.usage, on_collector.capacity),
        "seed {seed}"
    );
}

fn check(store: &Store, world: &World, began: UnixMs, label: &str) -> UsageTotals {
    let read = || {
        let query =
            TotalsQuery { window: Span::ALWAYS, by: GroupBy::User, scope: Scope::default() };
        let runs = store.runs(&RunFilter::default(), &Visibility::All)?;
        let damage = store.clock_damage(world.now)?;
        assert!(damage.is_empty(), "{label}: {damage:?}");
        assert_eq!(store.check()?, [""; 0], "{label}");
        Ok((runs, store.totals(&query, &Visibility::All)?))
    };
    let (runs, totals) = store.read(Duration::from_secs(60), Some(world.now), read).unwrap();

    assert!(
        runs.iter().all(|run| world.jobs.iter().any(|job| job.id == run.job.raw_id)),
        "{label}"
    );
    for job in &world.jobs {
        let recorded: Vec<_> = runs.iter().filter(|run| run.job.raw_id == job.id).collect();
        let context = format!("{label}: {job:?} is recorded as {recorded:?}");
        let [run] = recorded[..] else { panic!("{context}") };
        assert!((run.start.at - job.held.start).abs() <= MAX_BOUNDARY_ERROR, "{context}");
        assert!(
            (run.end.expect(&context).at - job.held.end).abs() <= MAX_BOUNDARY_ERROR,
            "{context}"
        );
        assert!(
            (run.usage.allocated - job.held.len()).abs() <= MAX_BOUNDARY_ERROR + MAX_BOUNDARY_ERROR,
            "{context}"
        );
        assert_eq!(run.job.state, Some(JobState::Completed), "{context}");
    }
    let allocated = runs.iter().fold(Millis::ZERO, |sum, run| sum + run.usage.allocated);
    assert_eq!(totals.usage.allocated, allocated, "{label}");
    let capacity = totals.capacity.expect(label);
    let expected = Millis(i64::from(GPUS) * (world.now - began).0);
    assert!(
        (capacity.total - expected).abs() <= Millis::seconds(10),
        "{label}: {capacity:?} in {expected}"
    );
    assert!(capacity.unallocated(allocated) >= Millis::ZERO, "{label}");
    // Every GPU runs at 50%, and the daemon is up most of the time.
    let (busy, measured) = (totals.usage.busy(), totals.usage.measured());
    assert!((busy + busy - measured).abs() <= Millis::SECOND, "{label}: {busy} of {measured}");
    assert!(measured + measured >= allocated, "{label}: {measured} of {allocated} is measured");
    totals
}

#[test]
fn every_job_is_recorded_once_through_lost_hooks_wrong_clocks_restarts_and_resent_batches() {
    let seeds = std::env::var("SGPU_SIMULATION_SEEDS").unwrap_or("24..30".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let failed = |seed: &u64| std::panic::catch_unwind(|| simulate(*seed)).is_err();
    assert_eq!(seeds.filter(failed).collect::<Vec<u64>>(), [0; 0], "these seeds fail");
}
