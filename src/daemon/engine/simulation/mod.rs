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
use node::Node;
use world::{GPUS, World};

const TICK: Millis = Millis(250);
const TROUBLE: Millis = Millis::seconds(600);
const CALM: Millis = Millis::seconds(90);
/// A hook that is late or lost leaves an edge to Slurm, whose times are whole seconds.
const EDGE_ERROR: Millis = Millis(2500);
/// In seconds: 2 hours, 30 days and 800 days ahead; 2 hours, 400 days and 26 years behind.
const WRONG_CLOCKS: [i64; 6] = [7200, 2_592_000, 69_120_000, -7200, -34_560_000, -820_000_000];

fn seconds(random: &mut Rng, range: std::ops::Range<i64>) -> Millis {
    Millis(random.i64(range.start * 1000..range.end * 1000))
}

/// True about once in so many seconds.
fn happens(random: &mut Rng, every_seconds: i64) -> bool {
    random.i64(0..every_seconds * 1000 / TICK.0) == 0
}

/// Sets the wall clock wrong, and gives when it is to be set right: after a moment, or minutes.
fn break_clock(world: &mut World, random: &mut Rng) -> UnixMs {
    world.clock_error = Millis::seconds(WRONG_CLOCKS[random.usize(..WRONG_CLOCKS.len())]);
    world.now + if random.bool() { seconds(random, 2..15) } else { seconds(random, 30..120) }
}

fn run_story(seed: u64) {
    // The daemon's own jitter.
    fastrand::seed(seed);
    let random = &mut Rng::with_seed(seed);
    // The story crosses the end of an hour.
    let began = UnixMs(1_800_000_000_000) - seconds(random, 0..600);
    let mut world = World::new(began, seed.is_multiple_of(2));
    let mut clock_is_set =
        if random.u8(..3) == 0 { break_clock(&mut world, random) } else { began };
    let mut node = Node::new(world);
    node.start_daemon();
    let mut daemon_returns = began;

    while node.now() < began + TROUBLE + CALM {
        let now = node.now() + TICK;
        let is_trouble = now < began + TROUBLE;
        let mut world = node.world.lock().unwrap();
        world.now = now;
        if now >= clock_is_set || !is_trouble {
            world.clock_error = Millis::ZERO;
        }
        let has_settled = now > clock_is_set + Millis::seconds(30) && node.is_running();
        if is_trouble && happens(random, 15) {
            world.submit(random, began + TROUBLE);
        }
        if is_trouble && has_settled && happens(random, 120) {
            clock_is_set = break_clock(&mut world, random);
        }
        // With no witness, a clock that is wrong on both sides of a reboot hides how long that took.
        let reboots = is_trouble && (has_settled || world.has_witnesses) && happens(random, 400);
        if reboots {
            world.reboot(seconds(random, 20..60));
            if random.bool() {
                clock_is_set = break_clock(&mut world, random);
            }
            daemon_returns = world.now;
        }
        drop(world);

        if reboots {
            node.kill_daemon();
        } else if is_trouble && node.is_running() && happens(random, 150) {
            if random.bool() {
                node.kill_daemon()
            } else {
                node.stop_daemon()
            }
            daemon_returns = now + seconds(random, 0..25);
        }
        node.run_hooks();
        if !node.is_running() && node.now() >= daemon_returns {
            node.start_daemon();
        }
        node.turn(random, is_trouble);
    }
    node.catch_up(random);

    let world = node.world.lock().unwrap();
    let own = check(&node.own_store(), &world, began, &format!("seed {seed}, the node"));
    let central = check(&node.collector, &world, began, &format!("seed {seed}, the collector"));
    assert_eq!((own.usage, own.capacity), (central.usage, central.capacity), "seed {seed}");
}

fn check(store: &Store, world: &World, began: UnixMs, whose: &str) -> UsageTotals {
    let read = || {
        let query =
            TotalsQuery { window: Span::ALWAYS, by: GroupBy::User, scope: Scope::default() };
        let runs = store.runs(&RunFilter::default(), &Visibility::All)?;
        let damage = store.clock_damage(world.now)?;
        assert!(damage.is_empty(), "{whose}: {damage:?}");
        assert_eq!(store.check()?, [""; 0], "{whose}");
        Ok((runs, store.books(&query, &Visibility::All)?))
    };
    let (runs, books) = store.read(Duration::from_secs(60), Some(world.now), read).unwrap();

    assert!(
        runs.iter().all(|run| world.jobs.iter().any(|job| job.id == run.job.raw_id)),
        "{whose}"
    );
    for job in &world.jobs {
        let recorded: Vec<_> = runs.iter().filter(|run| run.job.raw_id == job.id).collect();
        let about = format!("{whose}: {job:?} is recorded as {recorded:?}");
        let [run] = recorded[..] else { panic!("{about}") };
        assert!((run.start.at - job.held.start).abs() <= EDGE_ERROR, "{about}");
        assert!((run.end.expect(&about).at - job.held.end).abs() <= EDGE_ERROR, "{about}");
        assert!((run.usage.allocated - job.held.len()).abs() <= EDGE_ERROR + EDGE_ERROR, "{about}");
        assert_eq!(run.job.state, Some(JobState::Completed), "{about}");
    }
    let allocated = runs.iter().fold(Millis::ZERO, |sum, run| sum + run.usage.allocated);
    assert_eq!(books.usage.allocated, allocated, "{whose}");
    let capacity = books.capacity.expect(whose);
    let lived = Millis(i64::from(GPUS) * (world.now - began).0);
    assert!(
        (capacity.total - lived).abs() <= Millis::seconds(10),
        "{whose}: {capacity:?} in {lived}"
    );
    assert!(capacity.unallocated(allocated) >= Millis::ZERO, "{whose}");
    // Every GPU runs at 50%, and the daemon is up most of the time.
    let (busy, measured) = (books.usage.busy(), books.usage.measured());
    assert!((busy + busy - measured).abs() <= Millis::SECOND, "{whose}: {busy} of {measured}");
    assert!(measured + measured >= allocated, "{whose}: {measured} of {allocated} is measured");
    books
}

#[test]
fn every_job_is_recorded_once_through_lost_hooks_wrong_clocks_restarts_and_resent_batches() {
    let seeds = std::env::var("SGPU_SIMULATION_SEEDS").unwrap_or("24..30".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let failed = |seed: &u64| std::panic::catch_unwind(|| run_story(*seed)).is_err();
    assert_eq!(seeds.filter(failed).collect::<Vec<u64>>(), [0; 0], "these seeds fail");
}
