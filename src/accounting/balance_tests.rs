//! Checks that the totals are right for given hook events, answers from Slurm, and readings.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult};

use super::inventory::{Inventory, tests::cards};
use super::mapping::GpuMap;
use super::reading_buffer::{MetricReading, ReadingBuffer};
use super::reconciler::RunReconciler;
use super::reconciler::tests::{Fact, apply_fact};
use super::run_evidence::RunEvidence;
use super::tenancy::{Tenancy, Tenant};
use super::totals::{HoldSpan, NodeFacts, NodeTotals, compute};
use crate::model::*;

const END: i64 = 2000;

fn seconds(start: i64, end: i64) -> Span {
    Span::new(UnixMs::from_seconds(start), UnixMs::from_seconds(end))
}

/// Two whole cards (devices 0 and 1), and one (2) split into two MIG instances (3 and 4).
fn inventory() -> Inventory {
    let mut inventory = Inventory::default();
    inventory.observe(
        &cards(&[("a", 0, 0), ("b", 1, 0), ("c", 2, 2)]),
        CardsRead::All,
        &GresConf::default(),
        UnixMs::EPOCH,
    );
    inventory
}

fn hold_span(record: i64, device: Option<i64>, share: Option<f64>, span: Span) -> HoldSpan {
    let share = share.map(|share| Share((share * 1e6) as i64));
    let hold = Hold { device: device.map(DeviceId), share, ..Hold::default() };
    HoldSpan {
        record: RecordId(record),
        slot: 0,
        job: RawJobId(record as u32),
        span,
        confirmed: span.start,
        hold,
    }
}

/// Each mean is a device, a span and a percentage. Every card draws 100 W, and the process of
/// job N uses 10 N percent of device 0.
fn node(hold_spans: Vec<HoldSpan>, means: &[(i64, Span, f64)]) -> NodeFacts {
    let inventory = inventory();
    let mut buffer = ReadingBuffer::new(UnixMs::EPOCH, Millis::seconds(10));
    let mut reading = cards(&[("a", 0, 0)]).remove(0).card;
    reading.process_use = Some(vec![(Pid(1), 100.0), (Pid(2), 200.0)]);
    for &(device, span, percent) in means {
        let (device, card) = (DeviceId(device), inventory.devices[device as usize].card());
        buffer.add(
            device,
            Metric::Utilization,
            MetricReading { span, value: percent * 10.0, gauge: false },
        );
        buffer.add(card, Metric::Power, MetricReading { span, value: 1000.0, gauge: false });
        buffer.add_poll(
            device,
            span,
            Peaks::default(),
            Tenancy::of(&reading, |pid| Tenant::Job(RawJobId(pid.0))),
        );
    }
    NodeFacts {
        known: seconds(0, END),
        series: buffer.cut(seconds(0, END), &hold_spans, &inventory),
        devices: inventory.devices,
        hold_spans,
        uptime: vec![Uptime { span: seconds(0, END), available: true, reason: None }],
        processes: Vec::new(),
    }
}

/// Allocated, measured and busy seconds, and joules.
fn figures(totals: &NodeTotals, record: i64) -> (f64, f64, f64, Option<f64>) {
    let usage: Usage = totals
        .held
        .iter()
        .filter(|(key, _)| key.record.0 == record)
        .map(|(_, row)| row.usage)
        .sum();
    (
        usage.allocated.as_seconds(),
        usage.measured().as_seconds(),
        usage.busy().as_seconds(),
        usage.joules(),
    )
}

fn overall(totals: &NodeTotals) -> (Usage, Capacity) {
    let mut capacity = Capacity::default();
    totals.capacity.values().for_each(|model| capacity += *model);
    (totals.held.values().map(|row| row.usage).sum(), capacity)
}

#[test]
fn readings_are_cut_at_the_boundaries_of_holds() {
    let hold_spans = vec![
        hold_span(1, Some(0), Some(1.0), seconds(1, 4)),
        hold_span(2, Some(0), Some(1.0), seconds(4, 8)),
    ];
    let totals = compute(
        &node(hold_spans, &[(0, seconds(0, 4), 100.0), (0, seconds(4, 6), 0.0)]),
        seconds(0, 900),
    );
    assert_eq!(figures(&totals, 1), (3.0, 3.0, 3.0, Some(300.0)));
    assert_eq!(figures(&totals, 2), (4.0, 2.0, 0.0, Some(200.0)));
}

#[test]
fn a_shared_card_is_split_by_share_and_by_process() {
    let hold_spans = [(1, 0.5), (2, 0.125), (3, 0.25)]
        .map(|(job, share)| hold_span(job, Some(0), Some(share), seconds(0, 100)));
    let totals =
        compute(&node(hold_spans.to_vec(), &[(0, seconds(0, 100), 30.0)]), seconds(0, 900));
    assert_eq!(figures(&totals, 1), (50.0, 50.0, 10.0, Some(5000.0)));
    assert_eq!(
        figures(&totals, 2),
        (12.5, 12.5, 12.5, Some(1250.0)),
        "never busier than its share"
    );
    assert_eq!(figures(&totals, 3), (25.0, 25.0, 0.0, Some(2500.0)));
}

#[test]
fn overlapping_holds_never_count_a_second_twice() {
    let old = hold_span(1, Some(0), Some(1.0), seconds(0, 60));
    let new = hold_span(2, Some(0), Some(1.0), seconds(50, 100));
    let waited = HoldSpan { confirmed: UnixMs::from_seconds(60), ..new.clone() };
    let unknown = |job| hold_span(job, Some(0), None, seconds(0, 100));
    for (case, hold_spans, expected) in [
        ("a late Epilog", vec![old.clone(), new], (50.0, 50.0)),
        ("a Prolog that waited for the Epilog", vec![old, waited], (60.0, 40.0)),
        ("shares not known yet", vec![unknown(1), unknown(2)], (50.0, 50.0)),
    ] {
        let totals = compute(&node(hold_spans, &[]), seconds(0, 900));
        assert_eq!((figures(&totals, 1).0, figures(&totals, 2).0), expected, "{case}");
    }
}

#[test]
fn unheld_time_is_unavailable_unallocated_or_used_outside_slurm() {
    let mut node = node(
        vec![hold_span(1, Some(0), Some(1.0), seconds(0, 300))],
        &[(1, seconds(200, 210), 50.0)],
    );
    // Up, then drained, then silent.
    node.uptime = vec![
        Uptime { span: seconds(0, 100), available: true, reason: None },
        Uptime { span: seconds(100, 250), available: false, reason: None },
    ];
    node.processes = vec![RecordedProcess {
        device: DeviceId(1),
        pid: Pid(9),
        seen: seconds(90, 120),
        uid: Some(Uid(5)),
        user: None,
        name: None,
        job: None,
        memory_peak: None,
    }];
    let totals = compute(&node, seconds(0, 300));
    let (usage, capacity) = overall(&totals);
    let all = [capacity.total, usage.allocated, capacity.unavailable, capacity.outside]
        .map(Millis::as_seconds);
    assert_eq!(all, [900.0, 300.0, 2.0 * 200.0 - 20.0 - 10.0, 30.0 + 10.0]);
    let users: Vec<_> = totals
        .outside
        .iter()
        .map(|(user, usage)| (user.uid, usage.allocated.as_seconds()))
        .collect();
    assert_eq!(users, [(None, 10.0), (Some(Uid(5)), 30.0)]);
}

#[test]
fn a_jobs_process_is_outside_slurm_only_if_it_outlasts_the_job_by_more_than_a_moment() {
    for (overhang, expected) in [(Millis(13), Millis::ZERO), (Millis(5000), Millis(5013))] {
        let held = seconds(100, 200);
        let mut node = node(vec![hold_span(1, Some(0), Some(1.0), held)], &[]);
        node.processes = vec![RecordedProcess {
            device: DeviceId(0),
            pid: Pid(9),
            seen: Span::new(held.start - Millis(13), held.end + overhang),
            uid: Some(Uid(5)),
            user: None,
            name: None,
            job: Some(RawJobId(1)),
            memory_peak: None,
        }];
        let (_, capacity) = overall(&compute(&node, seconds(0, 300)));
        assert_eq!(capacity.outside, expected);
    }
}

fn span() -> impl Strategy<Value = Span> {
    (0..END * 1000, 0..END * 400)
        .prop_map(|(start, length)| Span::new(UnixMs(start), UnixMs(start + length)))
}

#[derive(Clone, Debug)]
struct TestJob {
    gpus: Vec<u32>,
    portion: Option<Portion>,
    facts: Vec<Fact>,
}

/// Generates a job with the facts about it, each of which may be lost or repeated.
fn job() -> impl Strategy<Value = TestJob> {
    let portion = prop::sample::select(vec![
        None,
        None,
        Some(Portion::MpsPercent(30)),
        Some(Portion::Shards(3)),
    ]);
    let gpus = prop::sample::subsequence(vec![0, 1, 2, 3, 4], 1..4);
    (gpus, portion, 0..END / 2, 5..END / 3, 0.0..4.0, prop::array::uniform4(0..3usize)).prop_map(
        |(gpus, portion, start, length, late, times)| {
            let end = start + length;
            let facts = [
                Fact::Prolog(start as f64 + late, 0),
                Fact::Running(start as f64 + 4.5, 0, start),
                Fact::Epilog(end as f64 + late),
                Fact::Ended(end as f64 + 5.0, 0, start, JobState::Completed, end),
            ];
            let mut delivered: Vec<Fact> =
                facts.iter().zip(times).flat_map(|(fact, times)| vec![*fact; times]).collect();
            delivered.push(facts[3]);
            TestJob { gpus, portion, facts: delivered }
        },
    )
}

/// Generates jobs, and all their facts in any order, each with the number of its job.
fn jobs_and_fact_order() -> impl Strategy<Value = (Vec<TestJob>, Vec<(usize, Fact)>)> {
    prop::collection::vec(job(), 0..8).prop_flat_map(|jobs| {
        let order: Vec<_> = jobs
            .iter()
            .enumerate()
            .flat_map(|(n, job)| job.facts.iter().map(move |fact| (n, *fact)))
            .collect();
        (Just(jobs), Just(order).prop_shuffle())
    })
}

fn mean() -> impl Strategy<Value = (i64, Span, f64)> {
    (0..5i64, span(), prop::sample::select(vec![0.0, 37.0, 100.0]))
}

proptest! {
    #![proptest_config(Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_totals_balance_for_any_order_of_events_and_any_window(
        (jobs, order) in jobs_and_fact_order(),
        means in prop::collection::vec(mean(), 0..12),
        uptime in prop::collection::vec((span(), any::<bool>()), 0..4),
        foreign_processes in prop::collection::vec((0..5i64, span(), 0..3u32), 0..4),
        window in span(),
        cut in 0..END * 1000,
    ) {
        let jobs: Vec<TestJob> = jobs;
        let records = reconcile(&jobs, order);
        check_each_run_is_recorded_once(&records, &jobs)?;
        let node = node_with(&records, means, uptime, foreign_processes);
        check_totals_balance(&node, window, cut)?;
    }
}

fn reconcile(jobs: &[TestJob], order: Vec<(usize, Fact)>) -> Vec<Record> {
    let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::EPOCH);
    for (n, fact) in order {
        apply_fact(&mut reconciler, RawJobId(n as u32), &jobs[n].gpus, fact);
    }
    // The daemon asks again after the last hook.
    for (n, job) in jobs.iter().enumerate() {
        apply_fact(&mut reconciler, RawJobId(n as u32), &job.gpus, *job.facts.last().unwrap());
    }
    let inventory = inventory();
    let setting = ["GPU-a", "GPU-b", "MIG-c0", "MIG-c1"].map(String::from);
    let conf = GresConf {
        gpus: vec![SlurmGpu::default(); 4],
        shards: GresPool::Spread(28),
        ..GresConf::default()
    };
    let map =
        GpuMap { inventory: &inventory, conf: &conf, setting: &setting, mig_interleaved: false };
    for run in reconciler.runs_mut() {
        run.portion = jobs[run.job.raw_id.0 as usize].portion;
        map.resolve(run);
    }
    reconciler.runs().filter_map(RunEvidence::record).collect()
}

fn check_each_run_is_recorded_once(records: &[Record], jobs: &[TestJob]) -> TestCaseResult {
    prop_assert_eq!(records.len(), jobs.len(), "each run once");
    for (record, job) in records.iter().zip(jobs) {
        let Some(Fact::Ended(_, _, start, _, end)) = job.facts.last() else { unreachable!() };
        prop_assert!(
            (record.span().len() - Millis::seconds(end - start)).0.abs() <= 2000,
            "{record:?}"
        );
    }
    Ok(())
}

fn node_with(
    records: &[Record],
    mut means: Vec<(i64, Span, f64)>,
    uptime: Vec<(Span, bool)>,
    foreign_processes: Vec<(i64, Span, u32)>,
) -> NodeFacts {
    means.sort_by_key(|(_, span, _)| span.start);
    let mut node = node(records.iter().flat_map(HoldSpan::all_of).collect(), &means);
    node.uptime = uptime
        .into_iter()
        .map(|(span, available)| Uptime { span, available, reason: None })
        .collect();
    node.processes = foreign_processes
        .into_iter()
        .map(|(device, seen, uid)| RecordedProcess {
            device: DeviceId(device),
            pid: Pid(1),
            seen,
            uid: Some(Uid(uid)),
            user: None,
            name: None,
            job: None,
            memory_peak: None,
        })
        .collect();
    node
}

fn check_totals_balance(node: &NodeFacts, window: Span, cut: i64) -> TestCaseResult {
    let totals = compute(node, window);
    let (usage, capacity) = overall(&totals);
    let passed = window.within(node.known).len();
    prop_assert_eq!(capacity.total.0, 3 * passed.0);
    prop_assert!(capacity.unavailable >= Millis::ZERO && capacity.outside >= Millis::ZERO);
    prop_assert!(capacity.unallocated(usage.allocated) >= capacity.outside);
    for usage in totals.held.values().map(|row| &row.usage).chain(totals.outside.values()) {
        prop_assert!(
            [usage.busy(), usage.idle(), usage.unmeasured(), usage.zero]
                .iter()
                .all(|part| part.0 >= 0)
        );
        prop_assert!(usage.zero <= usage.idle());
    }
    for device in 0..2 {
        let on_it = |key: &&super::totals::HoldKey| {
            node.hold_spans.iter().any(|hold_span| {
                (hold_span.record, hold_span.slot, hold_span.hold.device)
                    == (key.record, key.slot, Some(DeviceId(device)))
            })
        };
        let held: i64 =
            totals.held.keys().filter(on_it).map(|key| totals.held[key].usage.allocated.0).sum();
        prop_assert!(held <= passed.0, "more than the time that passed");
    }

    // Two windows add up to their union, but for a millisecond of rounding in each row.
    let cut = UnixMs(cut).clamp(window.start, window.end);
    let parts = [Span::new(window.start, cut), Span::new(cut, window.end)]
        .map(|part| overall(&compute(node, part)).0);
    let rounding = 2 * totals.held.len() as i64;
    for figure in [|usage: &Usage| usage.allocated, Usage::measured, Usage::busy] {
        prop_assert!((figure(&parts[0]) + figure(&parts[1]) - figure(&usage)).0.abs() <= rounding);
    }
    Ok(())
}
