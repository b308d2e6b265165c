use super::*;
use crate::model::*;

const HOUR: Millis = Millis::HOUR;

fn set(usage: &mut Usage, metric: Metric, percent: i64) {
    usage.metrics[metric] = Integral { over: HOUR, amount: HOUR.0 * percent / 100 };
}

/// An hour on two GPUs at 90%, with half their memory and a quarter of its CPUs in use.
fn healthy() -> RunDetail {
    let span = Span::new(UnixMs(0), UnixMs(HOUR.0));
    let device = |index| Device {
        id: DeviceId(0),
        uuid: None,
        parent: None,
        instance: None,
        index: Some(GpuIndex(index)),
        minor: None,
        model: None,
        memory: Some(Mib(80_000)),
        share: Share::WHOLE,
        managed: true,
        present: span,
    };
    let mut usage = Usage { allocated: HOUR, ..Usage::default() };
    [(Metric::Utilization, 90), (Metric::Sm, 70), (Metric::ThermalThrottle, 1)]
        .into_iter()
        .for_each(|(metric, percent)| set(&mut usage, metric, percent));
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
    let line = |index| Timeline {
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
    let edge = |at| Boundary { at, by: KnownBy::Hook };
    let run = Run {
        id: RunId(1),
        cluster: "c".into(),
        job,
        start: edge(span.start),
        end: Some(edge(span.end)),
        elapsed: HOUR,
        recorded_nodes: vec!["n".into()],
        usage,
        peaks: Peaks::default(),
        cpu_time: Some(HOUR),
        ram_peak: None,
        containers: vec![],
    };
    RunDetail {
        run,
        holds: [0, 1].map(hold).into(),
        timelines: [0, 1].map(line).into(),
        strays: vec![],
        hosts: vec![],
    }
}

fn utilize(detail: &mut RunDetail, percents: &[i64]) {
    detail.holds.truncate(percents.len());
    detail
        .holds
        .iter_mut()
        .zip(percents)
        .for_each(|(hold, percent)| set(&mut hold.usage, Metric::Utilization, *percent));
}

fn found(mut detail: RunDetail) -> Vec<String> {
    detail.run.usage = detail.holds.iter().map(|hold| hold.usage).sum();
    of(&detail, &Thresholds::default())
        .iter()
        .map(|each| {
            format!("{} {}", each.code, each.sbatch.as_ref().unwrap().replace("#SBATCH ", ""))
        })
        .collect()
}

#[test]
fn each_finding_fires_on_its_cause_and_not_on_unmeasured_time() {
    type Case = (&'static [&'static str], fn(&mut RunDetail));
    let on_utilization: [Case; 8] = [
        (&[], |_| {}),
        (&["gpu_unused --gres=gpu:1"], |job| utilize(job, &[90, 0])),
        (&["low_utilization --gres=gpu:1"], |job| utilize(job, &[15, 20])),
        (&["lagging_gpu --exclude=n"], |job| utilize(job, &[90, 50])),
        (&["went_idle --time=0:40:00"], |job| {
            job.timelines.iter_mut().for_each(|line| line.utilization[4..].fill(Some(0.0)))
        }),
        (&["cpu_starved --cpus-per-gpu=4"], |job| {
            utilize(job, &[40, 40]);
            job.run.cpu_time = Some(Millis(4 * HOUR.0));
        }),
        (&["low_utilization --cpus-per-gpu=8", "smaller_gpu --gres=gpu:MODEL:1"], |job| {
            utilize(job, &[10]);
            job.holds[0].peaks.memory = Some(Mib(3000));
        }),
        (&["idle_sms --gres=gpu:MODEL:1"], |job| {
            job.holds.iter_mut().for_each(|hold| set(&mut hold.usage, Metric::Sm, 2))
        }),
    ];
    for (expected, alter) in on_utilization {
        let mut detail = healthy();
        alter(&mut detail);
        assert_eq!(found(detail.clone()), expected);
        detail.holds.iter_mut().for_each(|hold| hold.usage.allocated = HOUR + HOUR);
        assert_eq!(found(detail), [""; 0], "half measured: {expected:?}");
    }
    let others: [Case; 4] = [
        (&["memory_nearly_full --gres=gpu:3"], |job| job.holds[1].peaks.memory = Some(Mib(79_000))),
        (&["throttled --exclude=n"], |job| {
            set(&mut job.holds[0].usage, Metric::ThermalThrottle, 30)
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
        let mut detail = healthy();
        alter(&mut detail);
        assert_eq!(found(detail), expected);
    }
}
