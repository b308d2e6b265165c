//! Chooses the source of an AMD card's utilization: the busy counter, and where that is missing or
//! wrong, the gauge, which is the driver's instant figure. Each is the other's witness, and the
//! card's power decides between them.

use std::collections::VecDeque;

use super::counters::CounterOutcome;
use crate::gpu::counter::MAX_INTERVAL;
use crate::model::{Agreement, BootMs, IntervalMean, Metric, Millis, ReadingSource};

/// Sources that differ by more percentage points than this cannot both be right.
const MAX_DIFFERENCE_POINTS: f64 = 15.0;
const BUSY_PERCENT: f64 = 2.0;
/// A mean under this many thousandths is stored as time at 0%.
pub const ROUNDS_TO_ZERO: f64 = 0.5;
/// An idle card draws less than this part of its power limit. An MI300X draws about a quarter.
const MAX_IDLE_POWER: f64 = 0.35;
/// The counter is wrong if it has given no usable mean for this long.
const WRONG_AFTER: Millis = Millis::seconds(10);
/// This is long enough for a first verdict on the gauge.
const PROVED_AFTER: Millis = Millis::seconds(20);
/// One poll adds at most this to those times, so that a single odd reading raises no alarm.
const MAX_POLL: Millis = Millis::seconds(5);
/// A verdict on the gauge rests on this many of its newest readings.
const MIN_COMPARISONS: usize = 15;
const MAX_COMPARISONS: usize = 60;

/// The integral of a gauge's readings since the last mean that was given out.
#[derive(Debug)]
pub struct GaugeSum {
    metric: Metric,
    since: BootMs,
    last: Option<(BootMs, f64)>,
    percent_millis: f64,
}

impl GaugeSum {
    pub fn new(metric: Metric) -> Self {
        Self { metric, since: BootMs::default(), last: None, percent_millis: 0.0 }
    }

    /// After a reading that failed, the sum starts again, and the time before it stays unknown.
    pub fn add(&mut self, now: BootMs, percent: Option<f64>) {
        let last = self.last.filter(|(at, _)| now - *at <= MAX_INTERVAL);
        if let Some(((at, before), after)) = last.zip(percent) {
            self.percent_millis += (now - at).0 as f64 * (before + after) / 2.0;
        } else {
            self.since = now;
            self.percent_millis = 0.0;
        }
        self.last = percent.map(|percent| (now, percent));
    }

    pub fn take_mean(&mut self) -> Option<IntervalMean> {
        let (to, _) = self.last.filter(|(at, _)| *at > self.since)?;
        let from = std::mem::replace(&mut self.since, to);
        let value = 10.0 * std::mem::take(&mut self.percent_millis) / (to - from).0 as f64;
        Some(IntervalMean { metric: self.metric, from, to, value, gauge: true })
    }
}

/// One reading of the gauge, and the counter's mean over the time around it, in percent.
#[derive(Clone, Copy, Debug)]
struct GaugeComparison {
    counter: f64,
    gauge: f64,
}

#[derive(Debug)]
pub struct BusyMeter {
    gauge: GaugeSum,
    /// The gauge's readings since the last poll. They are taken at random moments, so that work
    /// with a regular rhythm cannot bias them.
    random_readings: Vec<f64>,
    comparisons: VecDeque<GaugeComparison>,
    last_poll: BootMs,
    gauge_at_last_poll: Option<f64>,
    /// How long the counter has given no usable mean.
    failing_for: Millis,
    /// How long it has given means that nothing disputed.
    trusted_for: Millis,
}

impl BusyMeter {
    pub fn new(now: BootMs) -> Self {
        Self {
            gauge: GaugeSum::new(Metric::Utilization),
            random_readings: Vec::new(),
            comparisons: VecDeque::new(),
            last_poll: now,
            gauge_at_last_poll: None,
            failing_for: Millis::ZERO,
            trusted_for: Millis::ZERO,
        }
    }

    /// Returns a random time to wait before the gauge is read again: about a second, or five once
    /// the gauge is only the witness of a counter that has proved itself.
    pub fn gauge_pause(&self) -> Millis {
        let mean = if self.trusted_for >= PROVED_AFTER { 5000 } else { 1000 };
        Millis(fastrand::i64(mean / 2..mean * 3 / 2))
    }

    pub fn between_polls(&mut self, now: BootMs, gauge: Option<f64>) {
        self.gauge.add(now, gauge);
        if self.random_readings.len() < MAX_COMPARISONS {
            self.random_readings.extend(gauge);
        }
    }

    /// Gives the mean since the last poll. `power` is the card's mean power in that time, divided
    /// by its limit.
    pub fn mean(
        &mut self,
        now: BootMs,
        counters: &CounterOutcome,
        gauge: Option<f64>,
        power: Option<f64>,
    ) -> Option<IntervalMean> {
        self.gauge.add(now, gauge);
        if matches!(counters, CounterOutcome::TooSoon) {
            return None;
        }
        let by_gauge = self.gauge.take_mean();
        let readings = std::mem::take(&mut self.random_readings);
        // A poll reads the gauge after the counter, so that reading belongs to the next interval.
        let first_reading = std::mem::replace(&mut self.gauge_at_last_poll, gauge);
        let passed = now - std::mem::replace(&mut self.last_poll, now);
        let trusted_before = std::mem::take(&mut self.trusted_for);
        let by_counter = match counters {
            CounterOutcome::Grown(growth) => growth.utilization(),
            CounterOutcome::WrongClock => None,
            _ => return by_gauge,
        };
        let gauge_percent = by_gauge.map(|mean| mean.value / 10.0);
        let Some(by_counter) =
            by_counter.filter(|mean| self.is_credible(mean.value / 10.0, gauge_percent, power))
        else {
            self.failing_for += passed.min(MAX_POLL);
            return by_gauge;
        };
        self.failing_for = Millis::ZERO;
        self.compare(by_counter.value / 10.0, &readings);
        // Work that draws little power cannot tell a stuck counter from a gauge that lies. The
        // counter's 0% is kept, but marked, so that no job is cancelled for it.
        let gauge_saw_work = readings.iter().chain(&first_reading).any(|percent| *percent > 0.0);
        let is_disputed = by_counter.value < ROUNDS_TO_ZERO && gauge_saw_work;
        if !is_disputed {
            self.trusted_for = trusted_before + passed.min(MAX_POLL);
        }
        Some(IntervalMean { gauge: is_disputed, ..by_counter })
    }

    fn is_credible(&self, counter: f64, gauge: Option<f64>, power: Option<f64>) -> bool {
        let gauge_shows_more = gauge.is_some_and(|gauge| gauge - counter > MAX_DIFFERENCE_POINTS);
        if self.is_counter_wrong() {
            // A stuck counter agrees with the gauge of an idle card, so only work can clear it.
            return counter >= BUSY_PERCENT && !gauge_shows_more;
        }
        // A card cannot draw more than its idle power, and its limit for the time that it is busy.
        let power_shows_more = power.is_some_and(|power| power > MAX_IDLE_POWER + counter / 100.0);
        !(gauge_shows_more && power_shows_more)
    }

    /// Only times at which something was busy are compared, so a verdict stands through idle time.
    fn compare(&mut self, counter: f64, readings: &[f64]) {
        let busy = readings.iter().filter(|gauge| gauge.max(counter) >= BUSY_PERCENT);
        self.comparisons.extend(busy.map(|&gauge| GaugeComparison { counter, gauge }));
        let surplus = self.comparisons.len().saturating_sub(MAX_COMPARISONS);
        self.comparisons.drain(..surplus);
    }

    /// The counter's mean minus the gauge's, without the part that bursts can explain.
    fn difference(&self) -> Option<f64> {
        if self.comparisons.len() < MIN_COMPARISONS {
            return None;
        }
        let count = self.comparisons.len() as f64;
        let mean = |value: fn(&GaugeComparison) -> f64| {
            self.comparisons.iter().map(value).sum::<f64>() / count
        };
        let difference = mean(|pair| pair.counter - pair.gauge);
        // An instant reading varies most if the card is always either fully busy or idle.
        let variance = mean(|pair| pair.counter * (100.0 - pair.counter));
        let explained = 3.0 * (variance / count).sqrt();
        Some(difference - difference.clamp(-explained, explained))
    }

    pub fn is_counter_wrong(&self) -> bool {
        self.failing_for >= WRONG_AFTER
    }

    pub fn agreement(&self) -> Agreement {
        let difference = self.difference();
        let mut wrong = Vec::new();
        if self.is_counter_wrong() {
            wrong.push(ReadingSource::BusyCounter);
        } else if difference.is_some_and(|points| points.abs() > MAX_DIFFERENCE_POINTS) {
            wrong.push(ReadingSource::Gauge);
        }
        Agreement { counter_minus_gauge_points: difference, wrong, ..Agreement::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::amd::counters::Counters;
    use crate::gpu::amd::counters::tests::reading;

    struct Outcome {
        percent: f64,
        is_marked: bool,
        wrong: Vec<ReadingSource>,
    }

    /// Measures two minutes of a load, which gives the true percentage at each millisecond. The
    /// other two functions say what the counter and the gauge make of a true percentage.
    fn measure(
        seed: u64,
        load: impl Fn(i64) -> u64,
        counter: fn(u64) -> u64,
        gauge: fn(u64) -> u64,
    ) -> Outcome {
        fastrand::seed(seed);
        let mut meter = BusyMeter::new(BootMs(0));
        let mut counters = Counters::default();
        let mut means = Vec::new();
        let mut wrong = Vec::new();
        let mut total = 0;
        let mut next_reading = 0;
        for now in (0..=120_000).step_by(10) {
            let instant = Some(gauge(load(now)) as f64);
            if now % 5000 == 0 {
                let work: u64 = (now - 5000..now).step_by(10).map(|at| load(at.max(0))).sum();
                let power = 0.2 + 0.7 * work as f64 / 50_000.0;
                let outcome = counters.advance(reading(now, now as u64, total));
                means.extend(meter.mean(BootMs(now), &outcome, instant, Some(power)));
                wrong.extend(meter.agreement().wrong);
            } else if now >= next_reading {
                meter.between_polls(BootMs(now), instant);
                next_reading = now + meter.gauge_pause().0;
            }
            total += 10 * counter(load(now));
        }
        wrong.dedup();
        assert_eq!(means.len(), 24);
        Outcome {
            percent: means.iter().map(|mean| mean.value / 240.0).sum(),
            is_marked: means.iter().any(|mean| mean.gauge),
            wrong,
        }
    }

    fn bursts(busy: i64, period: i64) -> impl Fn(i64) -> u64 {
        move |at| if at % period < busy { 100 } else { 0 }
    }

    #[test]
    fn bursts_alone_raise_no_alarm() {
        for seed in 0..8 {
            for (busy, period) in [(30, 100), (200, 1000), (1000, 5000), (3000, 10_000), (0, 10)] {
                let outcome = measure(seed, bursts(busy, period), |truth| truth, |truth| truth);
                assert!((outcome.percent - 100.0 * busy as f64 / period as f64).abs() < 0.01);
                assert!(!outcome.is_marked && outcome.wrong.is_empty(), "{seed} {period}");
            }
        }
    }

    #[test]
    fn a_gauge_that_lies_is_named_and_changes_no_figure() {
        for busy in [0, 3000] {
            let outcome = measure(1, bursts(busy, 10_000), |truth| truth, |_| 100);
            assert!((outcome.percent - busy as f64 / 100.0).abs() < 0.01);
            assert_eq!(outcome.wrong, [ReadingSource::Gauge]);
        }
    }

    #[test]
    fn a_zero_that_the_gauge_contradicts_is_marked_however_light_the_work() {
        for percent in [1, 12] {
            assert!(measure(1, |_| percent, |_| 0, |truth| truth).is_marked, "{percent}");
        }
        assert!(!measure(1, |_| 30, |truth| truth, |_| 100).is_marked);
    }

    #[test]
    fn a_counter_that_is_stuck_or_impossible_gives_way_to_the_gauge() {
        let faults: [fn(u64) -> u64; 3] = [|_| 0, |truth| truth / 10, |truth| truth * 10];
        for counter in faults {
            let outcome = measure(1, |_| 80, counter, |truth| truth);
            assert!((outcome.percent - 80.0).abs() < 0.01 && outcome.is_marked);
            assert_eq!(outcome.wrong, [ReadingSource::BusyCounter]);
        }
    }
}
