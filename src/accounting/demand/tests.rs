use std::collections::BTreeMap;
use std::rc::Rc;

use super::*;
use crate::model::demand::*;
use crate::model::waiting::{WaitKey, WaitTime};
use crate::model::{EpochId, Mib, Millis, Share, Span, UnixMs};

fn hours(count: i64) -> Millis {
    Millis(count * Millis::HOUR.0)
}

fn span(start: i64, end: i64) -> Span {
    Span::new(UnixMs::EPOCH + hours(start), UnixMs::EPOCH + hours(end))
}

fn h100() -> Option<String> {
    Some("h100".to_owned())
}

/// A whole H100 of a node, at 5% and with 1 GiB in use.
fn gpu(node: i64, held: Span) -> HeldGpus {
    let model = "NVIDIA H100 80GB HBM3".to_owned();
    HeldGpus {
        kind: Rc::new(GpuKind { gpu_type: h100(), model, memory: Some(Mib(81_559)) }),
        placement: Placement::Node(EpochId(node)),
        span: held,
        share: Some(Share::WHOLE),
        in_window: held.len(),
        allocated: held.len(),
        measured: held.len(),
        busy: Millis(held.len().0 / 20),
        memory_peak: Some(Mib(1024)),
    }
}

fn run(held: Vec<HeldGpus>) -> RunDemand {
    RunDemand { start: held[0].span.start, gpus: held.len() as u32, held, ..RunDemand::default() }
}

fn node(id: i64, gpus: usize, available: Span) -> NodeSupply {
    let gpu = SuppliedGpu { gpu_type: h100(), share: Share::WHOLE, span: Span::ALWAYS };
    NodeSupply {
        epoch: EpochId(id),
        known: Span::ALWAYS,
        available: vec![available],
        gpus: vec![gpu; gpus],
    }
}

fn occupancy(nodes: &[NodeSupply], held: Vec<HeldGpus>, window: Span) -> Option<Occupancy> {
    let mut tally = OccupancyTally::default();
    held.into_iter().for_each(|gpu| tally.add(&run(vec![gpu])));
    tally.finish(nodes, window).remove(&h100())
}

#[test]
fn a_type_is_full_while_nearly_all_of_its_gpus_in_service_are_held() {
    let up = Span::ALWAYS;
    let imported = |held| HeldGpus { placement: Placement::Imported, ..gpu(1, held) };
    let somewhere =
        |held| HeldGpus { placement: Placement::SomewhereOn(EpochId(1)), ..gpu(1, held) };
    for (case, nodes, held, observed_and_full) in [
        ("idle", vec![node(1, 2, up)], vec![], Some((10, 0))),
        (
            "both are held for 2 h",
            vec![node(1, 2, up)],
            vec![gpu(1, span(-5, 6)), gpu(1, span(4, 20))],
            Some((10, 2)),
        ),
        ("19 of 20", vec![node(1, 20, up)], vec![gpu(1, span(0, 3)); 19], Some((10, 3))),
        ("18 of 20", vec![node(1, 20, up)], vec![gpu(1, span(0, 3)); 18], Some((10, 0))),
        (
            "the free GPUs are drained from 6 h on",
            vec![node(1, 1, up), node(2, 8, span(0, 6))],
            vec![gpu(1, span(0, 10))],
            Some((10, 4)),
        ),
        (
            "a job runs on in a drained node, which then has nothing in service",
            vec![node(1, 2, span(0, 2))],
            vec![gpu(1, span(0, 5))],
            Some((5, 3)),
        ),
        (
            "two holds on one GPU do not fill another node",
            vec![node(1, 1, up), node(2, 1, up)],
            vec![gpu(1, span(0, 10)); 2],
            Some((10, 0)),
        ),
        (
            "imported runs, and the time between them",
            vec![node(1, 1, up)],
            vec![imported(span(0, 1)), imported(span(5, 6)), gpu(1, span(4, 8))],
            Some((4, 2)),
        ),
        ("only imported runs", vec![], vec![imported(span(0, 10))], None),
        ("a GPU of unknown type", vec![node(1, 1, up)], vec![somewhere(span(0, 3))], Some((7, 0))),
    ] {
        let found = occupancy(&nodes, held, span(0, 10)).map(|found| (found.observed, found.full));
        assert_eq!(found, observed_and_full.map(|(a, b)| (hours(a), hours(b))), "{case}");
    }
}

#[test]
fn occupancy_agrees_with_a_count_hour_by_hour() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut any_span = || {
            let start = random.i64(0..20);
            span(start, start + random.i64(1..16))
        };
        let nodes: Vec<NodeSupply> = (0..3).map(|id| node(id, 2, any_span())).collect();
        let held: Vec<HeldGpus> = (0..9).map(|index| gpu(index % 3, any_span())).collect();

        let mut expected = Occupancy::default();
        for hour in 3..24 {
            let at = span(hour, hour).start;
            let [mut all_held, mut in_service] = [0, 0];
            for node in &nodes {
                let is_here = |gpu: &&HeldGpus| gpu.placement == Placement::Node(node.epoch);
                let count = held.iter().filter(is_here).filter(|gpu| gpu.span.contains(at)).count();
                let count = count.min(2) as i64;
                all_held += count;
                in_service += if node.available[0].contains(at) { 2 } else { count };
            }
            if in_service > 0 {
                expected.observed += hours(1);
                expected.full += hours((all_held == in_service).into());
                expected.installed += hours(6);
                expected.in_service += hours(in_service);
                expected.held += hours(all_held);
                expected.most_held = expected.most_held.max(Share(all_held * Share::WHOLE.0));
            }
        }
        assert_eq!(occupancy(&nodes, held, span(3, 24)), Some(expected), "seed {seed}");
    }
}

#[test]
fn waits_are_weighted_by_gpu_time_and_belong_to_the_window_of_the_start() {
    let waited = |wait: i64, held: Vec<HeldGpus>| {
        let start = held[0].span.start;
        RunDemand { queued: Some(Span::new(start - hours(wait), start)), ..run(held) }
    };
    let watched = BTreeMap::from([(String::new(), vec![span(0, 4), span(8, 9)])]);
    let mut tally = WaitTally::new(span(2, 100), &watched);
    // Nine short runs start at once. The long ones, with 80 of the 89 known hours, do not.
    (0..9).for_each(|_| tally.add(&waited(0, vec![gpu(1, span(10, 11))])));
    tally.add(&waited(2, vec![gpu(1, span(10, 50))]));
    tally.add(&waited(10, vec![gpu(1, span(10, 20)); 4]));
    tally.add(&waited(50, vec![gpu(1, span(1, 90))]));
    tally.add(&run(vec![gpu(1, span(10, 17))]));

    let quantiles = |[median, p90, longest]: [i64; 3]| {
        Some(WaitQuantiles { median: hours(median), p90: hours(p90), longest: hours(longest) })
    };
    assert_eq!(tally.of_type(&h100()), quantiles([2, 10, 10]));
    assert_eq!((tally.waited, tally.seen), (hours(2 + 4 * 8), hours(1 + 4 * 3)));
    let rows = tally.finish();
    let row = |row: &SizeWaits| (row.size, row.runs, row.gpu_time, row.unknown, row.waits);
    assert_eq!(
        Vec::from_iter(rows.iter().map(row)),
        [
            (JobSize::One, 11, hours(56), hours(7), quantiles([2, 2, 2])),
            (JobSize::UpToFour, 1, hours(40), hours(0), quantiles([10, 10, 10])),
        ]
    );
}

#[test]
fn a_run_fits_a_size_by_its_fullest_and_its_busiest_gpu() {
    let using = |mib: i64, percent: i64| HeldGpus {
        memory_peak: Some(Mib(mib)),
        busy: Millis(hours(10).0 * percent / 100),
        ..gpu(1, span(0, 10))
    };
    let light = || using(1, 1);
    const ALL: &str = "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 16gb 24gb 48gb";
    for (case, held, sizes, unknown_hours) in [
        ("at both limits of 1g.10gb", vec![using(8192, 11)], ALL, 0),
        ("1 MiB more", vec![using(8193, 11)], &ALL[8..], 0),
        ("1% more", vec![using(8192, 12)], &ALL[16..], 0),
        ("small but busy", vec![using(100, 45)], "4g.40gb 48gb", 0),
        ("idle but large", vec![using(40_000, 0)], "", 0),
        ("two GPUs", vec![light(), using(13_200, 1)], "24gb 48gb", 0),
        ("no peak", vec![light(), HeldGpus { memory_peak: None, ..light() }], "", 20),
        ("half measured", vec![HeldGpus { measured: hours(5), ..light() }], "", 10),
        ("already on MIG", vec![HeldGpus { share: Some(Share(142_857)), ..light() }], "", 0),
    ] {
        let mut tally = FitTally::new(20, 90.0);
        tally.add(&run(held));
        assert_eq!(tally.unknown(&h100()), hours(unknown_hours), "{case}");
        let fits = tally.finish();
        let fitting = fits.iter().filter(|fit| fit.fits > Millis::ZERO);
        assert_eq!(Vec::from_iter(fitting.map(|fit| fit.size.as_str())).join(" "), sizes, "{case}");
    }
}

#[test]
fn only_the_time_inside_the_window_fits_and_is_freed() {
    let mut tally = FitTally::new(20, 90.0);
    tally.add(&run(vec![HeldGpus { in_window: hours(7), ..gpu(1, span(0, 100)) }]));
    tally.add(&run(vec![HeldGpus { busy: Millis::ZERO, ..gpu(1, span(0, 7)) }]));
    tally.add(&run(vec![HeldGpus { busy: hours(3), ..gpu(1, span(0, 3)) }]));
    let fits = tally.finish();
    let Fit { judged, fits_memory, unused, .. } = fits[0];
    assert_eq!([judged, fits_memory, fits[0].fits, unused], [17, 17, 14, 7].map(hours));
    let freed = |size: &str| fits.iter().find(|fit| fit.size == size).unwrap().freed;
    assert_eq!(
        ["1g.10gb", "3g.40gb", "4g.40gb", "24gb"].map(freed),
        [Some(hours(12)), Some(hours(7)), Some(hours(6)), None]
    );
}

#[test]
fn a_quota_or_a_hold_is_never_taken_for_a_lack_of_gpus() {
    use WaitCause::*;
    for (cause, reasons) in [
        (Capacity, &["Resources", "Priority"][..]),
        (Limit, &["QOSMaxGRESPerUser", "AssocGrpGRESMinutes", "MaxGRESPerAccount"]),
        (Limit, &["AssociationJobLimit", "PartitionTimeLimit", "AccountingPolicy"]),
        (User, &["JobHeldUser", "DependencyNeverSatisfied", "BeginTime", "JobArrayTaskLimit"]),
        (Unavailable, &["ReqNodeNotAvail, Reserved for maintenance", "Reservation"]),
        (Unavailable, &["Nodes_required_for_job_are_DOWN,_DRAINED_or_reserved"]),
        (Blocked, &["QOSNotAllowed", "ReservationDeleted", "launch failed requeued held"]),
        (Other, &["None", "Licenses", "BurstBufferResources", "AReasonOfTheFuture", ""]),
    ] {
        for reason in reasons {
            assert_eq!(cause_of(reason), cause, "{reason}");
        }
    }
}

#[test]
fn a_job_that_names_no_type_waits_for_the_only_type_of_its_partitions() {
    let mut types = PartitionTypes::default();
    for (partition, gpu_type) in [("a", "a100"), ("b", "a100"), ("mixed", "a100"), ("mixed", "l4")]
    {
        types.add("lab", partition, Some(gpu_type));
    }
    for (partitions, requested, expected) in [
        ("a", "", Some("a100")),
        ("a,b", "", Some("a100")),
        ("a,mixed", "", None),
        ("a,unused", "", None),
        ("mixed", "l4", Some("l4")),
    ] {
        let key = WaitKey {
            partitions: partitions.to_owned(),
            gpu_type: requested.to_owned(),
            ..WaitKey::default()
        };
        let rows = vec![("lab".to_owned(), key, WaitTime::default())];
        let found = waits_by_reason(&StoredWaits { rows, ..StoredWaits::default() }, &types);
        assert_eq!(found[0].gpu_type.as_deref(), expected, "{partitions}");
    }
}

#[test]
fn reasons_from_outside_the_window_are_announced() {
    let watched = BTreeMap::from([("lab".to_owned(), vec![span(1, 5), span(7, 9)])]);
    let stored = StoredWaits { watched, rows: Vec::new() };
    for (window, hours_watched, wider) in [
        (span(0, 24), 6, None),
        (span(4, 24), 3, Some(span(1, 24))),
        (span(0, 8), 5, Some(span(0, 9))),
    ] {
        let coverage = coverage_of(&stored, window, window);
        assert_eq!((coverage.watched["lab"], coverage.wider_span), (hours(hours_watched), wider));
    }
}
