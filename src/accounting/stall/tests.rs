use super::*;
use crate::model::Mean;

const INTERVAL: Millis = Millis::seconds(10);
const SHORTEST: Millis = Millis::seconds(600);

/// Utilization and memory activity in percent, and power in watts. A negative value is unknown.
type Load = [i64; 3];
const WORK: Load = [98, 40, 400];
const SPIN: Load = [100, 0, 90];
const IDLE: Load = [0, 0, 60];
const IN_CACHE: Load = [100, 1, 380];
const GAP: Load = [-1, -1, -1];

/// One load after another, each for some seconds.
type Story<'a> = &'a [(i64, Load)];

fn sample(start: UnixMs, load: Load) -> Sample {
    let mut sample = Sample { span: Span::new(start, start + INTERVAL), ..Sample::default() };
    for (metric, value) in
        [Metric::Utilization, Metric::MemoryActivity, Metric::Power].into_iter().zip(load)
    {
        sample.means[metric] = (value >= 0).then_some(Mean { over: INTERVAL, value: value * 10 });
    }
    sample
}

fn gpu(node: &str, index: u32, story: Story) -> GpuReadings {
    let loads = story.iter().flat_map(|(seconds, load)| vec![*load; *seconds as usize / 10]);
    let samples = loads.zip(0..).map(|(load, nth)| sample(UnixMs(nth * INTERVAL.0), load));
    GpuReadings {
        node: node.to_owned(),
        index: Some(GpuIndex(index)),
        earlier_power: Vec::new(),
        readings: samples.filter_map(|sample| Reading::of(&sample)).collect(),
    }
}

fn evidence(gpus: &[GpuReadings]) -> StallEvidence<'_> {
    let end = gpus.iter().flat_map(|gpu| &gpu.readings).map(|reading| reading.span.end).max();
    StallEvidence {
        window: Span::new(UnixMs(0), end.unwrap_or_default()),
        gpus,
        shortest_stall: SHORTEST,
        continued: None,
        known_earlier_watts: None,
        found_when_shorter: &[],
    }
}

/// The start, the end and the GPU time of each stall, in seconds.
fn seconds(evidence: &StallEvidence) -> Vec<[i64; 3]> {
    let stalls = find(evidence).into_iter().map(|found| found.stall);
    stalls.map(|s| [s.span.start.0, s.span.end.0, s.gpu_time.0].map(|ms| ms / 1000)).collect()
}

#[test]
fn a_stall_is_a_long_spin_at_low_flat_power_after_work() {
    let cases: [(&str, Story, &[[i64; 3]]); 20] = [
        ("a hang", &[(300, WORK), (700, SPIN)], &[[300, 1000, 700]]),
        (
            "begun within a sample",
            &[(300, WORK), (10, [99, 12, 183]), (600, SPIN)],
            &[[303, 910, 606]],
        ),
        (
            "begun after a pause",
            &[(300, WORK), (10, [40, 9, 183]), (600, SPIN)],
            &[[310, 910, 600]],
        ),
        (
            "back to work within a sample",
            &[(300, WORK), (600, SPIN), (10, [100, 12, 183]), (300, WORK)],
            &[[300, 907, 607]],
        ),
        ("just long enough", &[(300, WORK), (600, SPIN), (10, WORK)], &[[300, 900, 600]]),
        ("a checkpoint that spins", &[(300, WORK), (590, SPIN), (300, WORK)], &[]),
        ("a long idle checkpoint", &[(300, WORK), (900, IDLE), (300, WORK)], &[]),
        ("compute-bound", &[(60, IDLE), (900, IN_CACHE)], &[]),
        ("compute-bound after other work", &[(300, WORK), (900, IN_CACHE)], &[]),
        ("a hang after compute-bound work", &[(900, IN_CACHE), (600, SPIN)], &[[900, 1500, 600]]),
        ("no earlier work", &[(60, IDLE), (900, SPIN)], &[]),
        ("only a burst of earlier work", &[(50, WORK), (900, SPIN)], &[]),
        ("memory in use", &[(300, WORK), (900, [100, 2, 90])], &[]),
        ("not quite busy", &[(300, WORK), (900, [94, 0, 90])], &[]),
        ("power that varies", &[(300, WORK), (400, SPIN), (400, [100, 0, 150]), (400, SPIN)], &[]),
        ("unknown memory activity", &[(300, WORK), (900, [100, -1, 90])], &[]),
        ("unknown power", &[(300, WORK), (900, [100, 0, -1])], &[]),
        ("a restart", &[(300, WORK), (300, SPIN), (60, GAP), (300, SPIN)], &[[300, 960, 600]]),
        ("a long gap", &[(300, WORK), (500, SPIN), (610, GAP), (500, SPIN)], &[]),
        (
            "killed within a sample",
            &[(300, WORK), (600, SPIN), (10, [40, 0, 70])],
            &[[300, 904, 604]],
        ),
    ];
    for (case, story, expected) in cases {
        assert_eq!(seconds(&evidence(&[gpu("n1", 0, story)])), expected, "{case}");
    }
}

#[test]
fn a_stall_stays_one_when_the_setting_is_raised() {
    let gpus = [gpu("n1", 0, &[(300, WORK), (200, SPIN), (300, WORK), (200, SPIN), (10, WORK)])];
    let found_when_shorter = &[Span::new(UnixMs(300_000), UnixMs(500_000))];
    let evidence = StallEvidence { found_when_shorter, ..evidence(&gpus) };
    assert_eq!(seconds(&evidence), [[300, 500, 200]]);
}

#[test]
fn work_on_the_tensor_cores_is_no_spin() {
    for (tensor, is_spinning) in [(None, true), (Some(10), true), (Some(11), false)] {
        let mut sample = sample(UnixMs(0), SPIN);
        sample.means[Metric::Tensor] = tensor.map(|value| Mean { over: INTERVAL, value });
        assert_eq!(Reading::of(&sample).unwrap().is_spinning(), is_spinning, "{tensor:?}");
    }
}

#[test]
fn every_gpu_of_the_run_must_be_quiet() {
    let cases: [(&str, Story, &[[i64; 3]]); 6] = [
        ("both spin", &[(300, WORK), (900, SPIN)], &[[300, 1200, 1800]]),
        ("the other is idle", &[(300, WORK), (900, IDLE)], &[[300, 1200, 900]]),
        ("the other stops later", &[(500, WORK), (700, SPIN)], &[[500, 1200, 1400]]),
        ("the other works", &[(1200, WORK)], &[]),
        ("the other computes in its cache", &[(300, WORK), (900, IN_CACHE)], &[]),
        ("the other is not measured", &[(300, WORK), (900, GAP)], &[]),
    ];
    for (case, other, expected) in cases {
        let gpus = [gpu("n1", 0, &[(300, WORK), (900, SPIN)]), gpu("n2", 0, other)];
        assert_eq!(seconds(&evidence(&gpus)), expected, "{case}");
    }
}

#[test]
fn a_stall_is_ongoing_until_the_run_works_again() {
    for (last, is_ongoing) in [(SPIN, true), (WORK, false), (IDLE, false)] {
        let gpus = [gpu("n1", 0, &[(300, WORK), (900, SPIN), (10, last)])];
        let stall = find(&evidence(&gpus)).remove(0).stall;
        assert_eq!((stall.is_ongoing, stall.watts, stall.earlier_watts), (is_ongoing, 90, 400));
    }
}

#[test]
fn a_window_continues_the_stall_that_reaches_into_it() {
    let earlier = Stall {
        span: Span::new(UnixMs(-900_000), UnixMs(10_000)),
        is_ongoing: true,
        gpu_time: Millis::ZERO,
        watts: 90,
        earlier_watts: 400,
        suspect: None,
    };
    let gpus =
        [gpu("n1", 0, &[(100, SPIN), (10, [50, 20, 100]), (100, SPIN), (10, IDLE), (600, SPIN)])];
    let evidence = StallEvidence {
        continued: Some(&earlier),
        known_earlier_watts: Some(400),
        ..evidence(&gpus)
    };
    assert_eq!(seconds(&evidence), [[-900, 100, 100], [220, 820, 600]]);
}

#[test]
fn the_suspect_is_the_gpu_that_differs() {
    const HOT: Load = [100, 0, 140];
    // There are two GPUs on each node.
    let cases: [(&[Load], Option<&str>); 8] = [
        (&[SPIN], None),
        (&[SPIN, HOT], None),
        (&[SPIN, IDLE], Some("GPU 1 of n0")),
        (&[SPIN, SPIN, IDLE, SPIN], Some("GPU 0 of n1")),
        (&[IDLE, SPIN, IDLE, IDLE], Some("GPU 1 of n0")),
        (&[SPIN, SPIN, SPIN, HOT], Some("GPU 1 of n1")),
        (&[SPIN, SPIN, IDLE, IDLE], Some("Node n1")),
        (&[SPIN, IDLE, SPIN, IDLE], None),
    ];
    for (loads, expected) in cases {
        let gpus: Vec<GpuReadings> = (loads.iter().zip(0..))
            .map(|(load, nth)| gpu(&format!("n{}", nth / 2), nth % 2, &[(300, WORK), (600, *load)]))
            .collect();
        let suspect = find(&evidence(&gpus)).remove(0).stall.suspect;
        assert_eq!(suspect.map(|suspect| suspect.name()).as_deref(), expected, "{loads:?}");
    }
}
