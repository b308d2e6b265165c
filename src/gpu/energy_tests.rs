//! The meter on made-up drivers, with a clock of its own. Times are milliseconds since the boot.

use std::cell::Cell;

use super::*;

const END: i64 = 100_000;

struct Driver {
    /// The true millijoules up to each millisecond.
    energy: Vec<f64>,
    /// What the counter makes of the time and the true energy.
    counter: fn(i64, f64) -> Option<f64>,
    now: Cell<i64>,
}

impl Sensors for Driver {
    fn millijoules(&self) -> Option<u64> {
        let stepped = self.now.get() / 250 * 250;
        Some((self.counter)(stepped, self.energy[stepped as usize])? as u64)
    }

    fn milliwatts(&self) -> Option<f64> {
        let now = self.now.get() as usize;
        Some(1000.0 * (self.energy[now + 1] - self.energy[now]))
    }

    fn now(&self) -> BootMs {
        BootMs(self.now.get())
    }

    fn sleep(&self, time: Millis) {
        self.now.set(self.now.get() + time.0);
    }
}

struct Measured {
    /// The job's energy over its true energy.
    ratio: f64,
    is_marked: bool,
    is_counter_wrong: bool,
}

/// Polls as the daemon does: every 5 s, and at the hooks of a job of 20 s.
fn measure(
    model: &str,
    start: i64,
    watts: impl Fn(i64) -> f64,
    counter: fn(i64, f64) -> Option<f64>,
) -> Measured {
    fastrand::seed(start as u64);
    let mut energy = vec![0.0];
    for at in 0..END + 2000 {
        energy.push(energy[at as usize] + watts(at));
    }
    let driver = Driver { energy, counter, now: Cell::new(0) };
    let end = start + 20_000;
    let mut polls: Vec<i64> = (0..END).step_by(5000).chain([start, end]).collect();
    polls.sort_unstable();

    let mut meter = EnergyMeter::new(model, Some(700_000.0), BootMs(0));
    let mut means = Vec::new();
    let mut is_counter_wrong = false;
    for at in polls {
        while let Some(pause) = meter.pause().filter(|pause| driver.now.get() + pause.0 < at) {
            driver.sleep(pause);
            meter.between_polls(&driver);
        }
        driver.now.set(driver.now.get().max(at));
        let is_boundary = at == start || at == end;
        let reason = if is_boundary { PollReason::HoldBoundary } else { PollReason::Routine };
        means.extend(meter.means(&driver, reason));
        is_counter_wrong |= meter.is_counter_wrong();
    }
    let time = |mean: &IntervalMean| (mean.to.0.min(end) - mean.from.0.max(start)).max(0);
    assert_eq!(means.iter().map(time).sum::<i64>(), end - start);
    let measured: f64 = means.iter().map(|mean| time(mean) as f64 * mean.value / 10.0).sum();
    Measured {
        ratio: measured / (driver.energy[end as usize] - driver.energy[start as usize]),
        is_marked: means.iter().any(|mean| mean.gauge && time(mean) > 0),
        is_counter_wrong,
    }
}

#[test]
fn a_coarse_counter_gives_a_job_within_two_percent_and_bursts_raise_no_alarm() {
    for start in (61_010..61_260).step_by(40) {
        let is_job = move |at: i64| (start..start + 20_000).contains(&at);
        let loads: [&dyn Fn(i64) -> bool; 5] =
            [&is_job, &|at| !is_job(at), &|at| at % 10_000 < 3000, &|at| at % 5000 < 1000, &|at| {
                at % 100 < 30
            }];
        for (nth, is_busy) in loads.into_iter().enumerate() {
            let found = measure(
                "H100",
                start,
                |at| if is_busy(at) { 600.0 } else { 100.0 },
                |_, energy| Some(energy),
            );
            assert!((found.ratio - 1.0).abs() <= 0.02, "load {nth} from {start}: {}", found.ratio);
            assert!(!found.is_marked && !found.is_counter_wrong, "load {nth} from {start}");
        }
    }
}

#[test]
fn a_job_that_starts_before_the_step_has_been_measured_gets_only_its_own_energy() {
    for start in (20..1500).step_by(70) {
        let found = measure("H100", start, |_| 280.0, |_, energy| Some(energy));
        assert!((found.ratio - 1.0).abs() <= 0.001, "from {start}: {}", found.ratio);
    }
}

#[test]
fn power_stands_in_for_a_counter_that_is_missing_stuck_or_wrong() {
    type Counts = fn(i64, f64) -> Option<f64>;
    let with_cpu: Counts = |at, energy| Some(energy + 150.0 * at as f64);
    let cases: [(&str, &str, Counts, bool); 5] = [
        ("missing", "P100", |_, _| None, false),
        ("stuck", "H100", |_, _| Some(5.0), true),
        ("a thousand times too fast", "H100", |_, energy| Some(1000.0 * energy), true),
        ("with the CPU, as is known", "NVIDIA GH200 480GB", with_cpu, false),
        ("with the CPU, on another card", "H100", with_cpu, true),
    ];
    for (case, model, counter, is_wrong) in cases {
        let found =
            measure(model, 61_010, |at| if at % 10_000 < 5000 { 400.0 } else { 300.0 }, counter);
        assert!((found.ratio - 1.0).abs() <= 0.02, "{case}: {}", found.ratio);
        assert!(found.is_marked, "{case}");
        assert_eq!(found.is_counter_wrong, is_wrong, "{case}");
    }
}
