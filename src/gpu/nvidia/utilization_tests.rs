//! The meter on made-up drivers, with a clock of its own. Times are milliseconds since the boot.

use super::*;
use crate::model::{Clocks, UnixMs};

const WALL: i64 = 1_800_000_000_000;
const JOB: (i64, i64) = (70_130, 90_130);

#[derive(Clone, Copy)]
struct Driver {
    /// The true percentage in each millisecond.
    load: fn(i64) -> f64,
    /// A sample's timestamp, in milliseconds.
    timestamp: fn(i64) -> i64,
    ring_scale: f64,
    gauge_scale: f64,
    gpm_scale: Option<f64>,
    sleeps: bool,
    /// The ring takes no samples between these two moments.
    frozen: (i64, i64),
}

const AWKWARD: Driver = Driver {
    load: |_| 0.0,
    timestamp: |at| WALL + at + 7000,
    ring_scale: 1.0,
    gauge_scale: 1.0,
    gpm_scale: Some(1.0),
    sleeps: true,
    frozen: (0, 0),
};

impl Driver {
    fn mean(&self, from: i64, to: i64) -> f64 {
        (from..to).map(self.load).sum::<f64>() / (to - from) as f64
    }

    /// Polls as the daemon does: every 5 s, and just after the job's hooks.
    fn run(&self) -> (Vec<IntervalMean>, Vec<Agreement>) {
        let ticks: Vec<i64> =
            (0..600).map(|position| position * 200 + position * 7919 % 61).collect();
        let samples: Vec<(i64, f64)> = (ticks.windows(2))
            .map(|pair| (pair[1], self.mean(pair[0], pair[1])))
            .filter(|(at, percent)| {
                !(self.frozen.0..self.frozen.1).contains(at) && (*percent > 0.0 || !self.sleeps)
            })
            .collect();
        let mut polls: Vec<i64> = (2..23).map(|position| position * 5000 + 500).collect();
        polls.extend([JOB.0 + 10, JOB.0 + 500, JOB.1 + 10, JOB.1 + 500]);
        polls.sort_unstable();

        let mut meter = UtilizationMeter::new(Metric::Utilization, BootMs(polls[0]));
        let mut means = Vec::new();
        let mut agreements = Vec::new();
        let mut gpm_read = None;
        for now in polls {
            let taken = samples.iter().filter(|(at, _)| *at <= now).rev().take(72);
            let ring = RingReading {
                samples: taken
                    .map(|(at, percent)| {
                        ((self.timestamp)(*at) as u64 * 1000, percent * self.ring_scale)
                    })
                    .collect(),
                asked: BootMs(now),
                answered: Clocks { wall: UnixMs(WALL + now), boot: BootMs(now) },
            };
            let gpm = match (self.gpm_scale, gpm_read) {
                (Some(_), Some(last)) if now - last < 150 => GpmReading::Later,
                (Some(scale), Some(last)) => GpmReading::Graphics(meter.exact(
                    BootMs(last),
                    BootMs(now),
                    scale * self.mean(last, now),
                )),
                _ => GpmReading::Absent,
            };
            if !matches!(gpm, GpmReading::Later) {
                gpm_read = Some(now);
            }
            let gauge = Some((self.gauge_scale * self.mean(now - 200, now)).round());
            means.extend(meter.means(&UtilizationSources {
                now: BootMs(now),
                ring: Some(ring),
                gauge,
                gpm,
            }));
            agreements.push(meter.agreement());
        }
        (means, agreements)
    }
}

struct JobFigures {
    percent: f64,
    measured: i64,
    marked: i64,
}

fn job_figures(means: &[IntervalMean]) -> JobFigures {
    assert!(means.windows(2).all(|pair| pair[0].to <= pair[1].from), "{means:?}");
    let time = |mean: &IntervalMean| (mean.to.0.min(JOB.1) - mean.from.0.max(JOB.0)).max(0);
    let measured: i64 = means.iter().map(time).sum();
    let sum: f64 = means.iter().map(|mean| time(mean) as f64 * mean.value / 10.0).sum();
    let marked = means.iter().filter(|mean| mean.gauge).map(time).sum();
    JobFigures { percent: sum / measured as f64, measured, marked }
}

fn between_busy_jobs(at: i64, job_percent: f64) -> f64 {
    if (JOB.0..JOB.1).contains(&at) { job_percent } else { 100.0 }
}

const LOADS: [fn(i64) -> f64; 6] = [
    |at| between_busy_jobs(at, 25.0),
    |at| between_busy_jobs(at, 0.0),
    |at| if (JOB.0..JOB.1).contains(&at) { 100.0 } else { 0.0 },
    |at| if at % 10_000 < 3000 { 100.0 } else { 0.0 },
    |at| if at % 5000 > 4000 { 100.0 } else { 0.0 },
    |at| if at % 100 < 30 { 100.0 } else { 0.0 },
];

#[test]
fn a_job_is_within_two_points_and_raises_no_alarm_whatever_the_rings_clock() {
    let clocks: [fn(i64) -> i64; 7] = [
        |at| WALL + at,
        |at| WALL + at + 7000,
        |at| WALL + at - 40_000,
        |at| at,
        |at| WALL + at + at * 10 / 86_400,
        |at| WALL + at - at * 10 / 86_400,
        |at| WALL + at - if at < 30_000 { 0 } else { 3_600_000 },
    ];
    for (nth_clock, timestamp) in clocks.into_iter().enumerate() {
        for (nth_load, load) in LOADS.into_iter().enumerate() {
            for (sleeps, gpm_scale) in [(true, Some(1.0)), (true, None), (false, None)] {
                let driver = Driver { load, timestamp, sleeps, gpm_scale, ..AWKWARD };
                let (means, agreements) = driver.run();
                let JobFigures { percent, measured, marked } = job_figures(&means);
                let case = format!("clock {nth_clock}, load {nth_load}, {sleeps}, {gpm_scale:?}");
                assert!((percent - driver.mean(JOB.0, JOB.1)).abs() <= 2.0, "{case}: {percent}");
                assert_eq!(measured, JOB.1 - JOB.0, "{case}");
                assert!(marked == 0 || (sleeps && gpm_scale.is_none()), "{case}: {marked}");
                assert!(
                    agreements.iter().all(|agreement| agreement.wrong.is_empty()),
                    "{case}: {agreements:?}"
                );
            }
        }
    }
}

#[test]
fn a_source_that_is_plainly_wrong_is_named_and_not_used() {
    let steady = Driver { load: |_| 80.0, ..AWKWARD };
    let bursty = Driver { load: LOADS[3], ..AWKWARD };
    for (case, driver, wrong) in [
        ("half", Driver { ring_scale: 0.5, ..steady }, ReadingSource::Ring),
        (
            "half, with no GPM",
            Driver { ring_scale: 0.5, gpm_scale: None, ..steady },
            ReadingSource::Ring,
        ),
        ("out of range", Driver { ring_scale: 2.0, ..steady }, ReadingSource::Ring),
        (
            "frozen",
            Driver { frozen: (20_000, i64::MAX), gpm_scale: None, ..steady },
            ReadingSource::Ring,
        ),
        ("frozen, in bursts", Driver { frozen: (12_000, i64::MAX), ..bursty }, ReadingSource::Ring),
        ("GPM from 0 to 1", Driver { gpm_scale: Some(0.01), ..steady }, ReadingSource::Gpm),
        ("the gauge", Driver { gauge_scale: 0.5, ..steady }, ReadingSource::Gauge),
    ] {
        let (means, agreements) = driver.run();
        let JobFigures { percent, measured, marked } = job_figures(&means);
        assert!((percent - driver.mean(JOB.0, JOB.1)).abs() <= 2.0, "{case}: {percent}");
        assert_eq!(marked, if wrong == ReadingSource::Ring { measured } else { 0 }, "{case}");
        assert_eq!(agreements.last().unwrap().wrong, [wrong], "{case}");
    }
}

#[test]
fn with_no_ring_the_gauge_stands_for_at_most_ten_seconds() {
    let mut meter = UtilizationMeter::new(Metric::Utilization, BootMs(0));
    let mut poll = |now: i64| {
        let sources = UtilizationSources {
            now: BootMs(now),
            ring: None,
            gauge: Some(40.0),
            gpm: GpmReading::Absent,
        };
        let [mean] = meter.means(&sources)[..] else { panic!() };
        (mean.from.0, mean.to.0, mean.value, mean.gauge)
    };
    assert_eq!(poll(5000), (0, 5000, 400.0, true));
    assert_eq!(poll(65_000), (55_000, 65_000, 400.0, true));
}

#[test]
fn short_bursts_that_only_gpm_sees_are_not_recorded_as_idle() {
    let load = |at| if (2000..2300).contains(&(at % 5000)) { 100.0 } else { 0.0 };
    let (means, _) = Driver { load, frozen: (0, i64::MAX), ..AWKWARD }.run();
    let JobFigures { percent, measured, marked } = job_figures(&means);
    assert!((percent - 6.0).abs() <= 0.2, "{percent}");
    assert_eq!(measured, JOB.1 - JOB.0);
    assert!(marked > 19_000, "{marked}");
}

#[test]
fn a_gap_in_a_sleeping_ring_gets_the_work_that_gpm_saw() {
    let load = |at| if (76_000..80_000).contains(&at) { 100.0 } else { 0.0 };
    let (means, _) = Driver { load, frozen: (77_000, 79_000), ..AWKWARD }.run();
    let JobFigures { percent, marked, .. } = job_figures(&means);
    assert!((percent - 20.0).abs() <= 0.5, "{percent}");
    assert!(marked >= 2000, "{marked}");
}
