use super::*;
use crate::model::*;

const HOUR: Millis = Millis::HOUR;

fn set_percent(usage: &mut Usage, metric: Metric, percent: i64) {
    usage.metrics[metric] = Integral { over: HOUR, amount: HOUR.0 * percent / 100 };
}

/// An hour on two GPUs at 90%, with half their memory and a quarter of its CPUs in use.
fn healthy_run() -> RunDetail {
    let span = Span::new(UnixMs(0), UnixMs(HOUR.0));
    let device = |index| Device {
        id: DeviceId(0),
        uuid: None,
        parent: None,
        instance: None,
        index: Some(GpuIndex(index)),
        vendor: None,
        minor: None,
        model: None,
        memory: Some(Mib(80_000)),
        share: Share::WHOLE,
        gpu_type: None,
        has_shared_power: false,
        managed: true,
        present: span,
    };
    let mut usage = Usage { allocated: HOUR, ..Usage::default() };
    set_percent(&mut usage, Metric::Utilization, 90);
    set_percent(&mut usage, Metric::Sm, 70);
    set_percent(&mut usage, Metric::ThermalThrottle, 1);
    let hold = |index| HoldDetail {
        node: "n".into(),
        hold: Hold { share: Some(Share::WHOLE), ..Hold::default() },
        device: Some(device(index)),
        usage,
        peaks: Peaks { memory: Some(Mib(40_000)), temperature: None },
        events: vec![],
        losses: Vec::new(),
        processes: vec![],
    };
    let timeline = |index| Timeline {
        steps: vec![],
        node: "n".into(),
        device: device(index),
        window: span,
        utilization: vec![Some(90.0); 10],
        memory: vec![],
    };
    let job = Job {
        state: Some(JobState::Completed),
        cpus: Some(4),
        time_limit: Some(HOUR + HOUR),
        ..Job::default()
    };
    let boundary = |at| Boundary { at, by: KnownBy::Hook };
    let run = Run {
        id: RunId(1),
        cluster: "c".into(),
        job,
        start: boundary(span.start),
        end: Some(boundary(span.end)),
        elapsed: HOUR,
        recorded_nodes: vec!["n".into()],
        usage,
        peaks: Peaks::default(),
        cpu_time: Some(HOUR),
        ram_peak: None,
        containers: vec![],
        stalls: vec![],
    };
    RunDetail {
        run,
        holds: [0, 1].map(hold).into(),
        timelines: [0, 1].map(timeline).into(),
        strays: vec![],
        hosts: vec![],
    }
}

fn set_utilization(detail: &mut RunDetail, percents: &[i64]) {
    detail.holds.truncate(percents.len());
    for (hold, percent) in detail.holds.iter_mut().zip(percents) {
        set_percent(&mut hold.usage, Metric::Utilization, *percent);
    }
}

fn codes_and_flags(mut detail: RunDetail) -> Vec<String> {
    detail.run.usage = detail.holds.iter().map(|hold| hold.usage).sum();
    of(&detail, &Config::default())
        .iter()
        .map(|finding| {
            format!("{} {}", finding.code, finding.sbatch.as_ref().unwrap().replace("#SBATCH ", ""))
        })
        .collect()
}

#[test]
fn each_finding_fires_on_its_cause_and_not_on_unmeasured_time() {
    type Case = (&'static [&'static str], fn(&mut RunDetail));
    let on_utilization: [Case; 9] = [
        (&[], |_| {}),
        (&["gpu_unused --gres=gpu:1"], |job| set_utilization(job, &[90, 0])),
        (&["low_utilization --gres=gpu:1"], |job| set_utilization(job, &[15, 20])),
        (&["lagging_gpu --exclude=n"], |job| set_utilization(job, &[90, 50])),
        (&["went_idle --time=0:40:00"], |job| {
            job.timelines.iter_mut().for_each(|timeline| timeline.utilization[4..].fill(Some(0.0)))
        }),
        // The job is running, and its last readings have not reached the collector yet.
        (&["went_idle --time=0:40:00"], |job| {
            job.timelines.iter_mut().for_each(|timeline| timeline.utilization[4..].fill(Some(0.0)));
            job.run.end = None;
            job.run.elapsed = HOUR + Millis::seconds(20);
        }),
        (&["cpu_starved --cpus-per-gpu=4"], |job| {
            set_utilization(job, &[40, 40]);
            job.run.cpu_time = Some(Millis(4 * HOUR.0));
        }),
        (&["low_utilization --cpus-per-gpu=8", "smaller_gpu --gres=gpu:MODEL:1"], |job| {
            set_utilization(job, &[10]);
            job.holds[0].peaks.memory = Some(Mib(3000));
        }),
        (&["idle_sms --gres=gpu:MODEL:1"], |job| {
            job.holds.iter_mut().for_each(|hold| set_percent(&mut hold.usage, Metric::Sm, 2))
        }),
    ];
    for (expected, alter) in on_utilization {
        let mut detail = healthy_run();
        alter(&mut detail);
        assert_eq!(codes_and_flags(detail.clone()), expected);
        detail.holds.iter_mut().for_each(|hold| hold.usage.allocated = HOUR + HOUR);
        assert_eq!(codes_and_flags(detail), [""; 0], "half measured: {expected:?}");
    }
    let others: [Case; 4] = [
        (&["memory_nearly_full --gres=gpu:3"], |job| job.holds[1].peaks.memory = Some(Mib(79_000))),
        (&["throttled --exclude=n"], |job| {
            set_percent(&mut job.holds[0].usage, Metric::ThermalThrottle, 30)
        }),
        (&["gpu_fault --exclude=n"], |job| {
            job.holds[0].events.push(HardwareEvent {
                device: DeviceId(0),
                between: Span::default(),
                kind: HardwareEventKind::Xid,
                value: 79,
                count: 1,
            })
        }),
        (&["time_limit_too_long --time=1:35:00"], |job| job.run.job.time_limit = Some(Millis::DAY)),
    ];
    for (expected, alter) in others {
        let mut detail = healthy_run();
        alter(&mut detail);
        assert_eq!(codes_and_flags(detail), expected);
    }
}

#[test]
fn a_stall_is_told_with_its_start_and_its_suspect_and_explains_the_means() {
    let mut detail = healthy_run();
    set_utilization(&mut detail, &[90, 50]);
    let suspect = StallSuspect {
        node: "n".into(),
        gpu_index: Some(GpuIndex(1)),
        utilization_percent: 0,
        watts: 60,
    };
    detail.run.stalls.push(Stall {
        span: Span::new(UnixMs(HOUR.0 / 2), UnixMs(HOUR.0)),
        is_ongoing: false,
        gpu_time: Millis(HOUR.0 / 2),
        watts: 90,
        earlier_watts: 400,
        suspect: Some(suspect),
    });
    let timezone = Zone::named("Asia/Kolkata").unwrap();
    let findings = of(&detail, &Config { timezone, ..Config::default() });
    let [Finding { code, message, .. }] = &findings[..] else { panic!("{findings:?}") };
    assert_eq!(code, "stalled");
    for words in ["30 min, from 1970-01-01 06:00:00", "400 W to a flat 90 W", "GPU 1 of n differed"]
    {
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_failed_job_is_told_of_a_fault_that_can_have_stopped_it() {
    use crate::model::fault::{Fault, FaultKind, FaultSite, NodeFault};
    use HardwareEventKind::{EccCorrected, EccUncorrected, GpuLost, Xid};

    let mut detail = healthy_run();
    assert_eq!(node_fault::time_before_failure(&detail.run), None);
    detail.run.job.state = Some(JobState::Failed);
    let before = node_fault::time_before_failure(&detail.run).unwrap();
    let between = Span::new(before.end - Millis::seconds(40), before.end);
    let settings = Config::default().health;
    let own = detail.holds[0].device.clone().unwrap();
    let other = Device { id: DeviceId(5), ..own.clone() };
    for (kind, value, expected_on_own_and_other) in [
        (GpuLost, 1, [true, true]),
        (Xid, 79, [true, true]),
        (Xid, 94, [true, false]),
        (EccUncorrected, 1, [true, false]),
        (EccCorrected, 9, [false, false]),
        (Xid, 31, [false, false]),
        (Xid, 999, [false, false]),
    ] {
        let is_told = [&own, &other].map(|device| {
            let event = HardwareEvent { device: device.id, between, kind, value, count: 1 };
            let events = vec![("n".to_owned(), device.clone(), event)];
            let signs = node_fault::Signs { events, faults: Vec::new() };
            node_fault::of(&detail, &signs, &settings).is_some()
        });
        assert_eq!(is_told, expected_on_own_and_other, "{kind:?} {value}");
    }

    for (since, is_told) in [(between.start, true), (before.start - Millis::SECOND, false)] {
        let site = FaultSite { port: Some("mlx5_0 port 1".into()), ..FaultSite::default() };
        let fault = Fault::new(Default::default(), FaultKind::InfinibandDown, site, since);
        let found = NodeFault { epoch: EpochId(1), cluster: "c".into(), node: "n".into(), fault };
        let signs = node_fault::Signs { events: Vec::new(), faults: vec![found] };
        assert_eq!(node_fault::of(&detail, &signs, &settings).is_some(), is_told);
    }

    for (case, index, xid, started, is_told) in [
        ("it failed at once on a broken card", 0, 95, between.start, true),
        ("it ran on that card for an hour", 0, 95, detail.run.start.at, false),
        ("the card is another job's", 7, 95, between.start, false),
        ("the card still works", 0, 94, between.start, false),
    ] {
        let mut detail = detail.clone();
        detail.run.start.at = started;
        let site = FaultSite { index: Some(GpuIndex(index)), ..FaultSite::default() };
        let fault = Fault::new(Default::default(), FaultKind::Xid, site, started - HOUR);
        let fault = Fault { xid: Some(xid), ..fault };
        let found = NodeFault { epoch: EpochId(1), cluster: "c".into(), node: "n".into(), fault };
        let signs = node_fault::Signs { events: Vec::new(), faults: vec![found] };
        assert_eq!(node_fault::of(&detail, &signs, &settings).is_some(), is_told, "{case}");
    }
}
