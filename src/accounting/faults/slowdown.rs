//! Finds the cards that heat, or the hardware's own protection, keeps slowing down.

use super::{FaultTracker, Poll};
use crate::model::fault::{FaultEnding, FaultKind, FaultSite};
use crate::model::{CardReading, Celsius, IntervalMean, Metric, Millis};

/// An idle card is cool whatever is wrong with it. So the fault ends only after this many periods
/// of work without a slowdown.
const PERIODS_TO_RECOVER: u32 = 12;
/// A card is at work from this utilization on, in thousandths.
const MIN_WORK: f64 = 500.0;
const CAUSES: [(Metric, &str); 2] =
    [(Metric::ThermalThrottle, "heat"), (Metric::HardwareSlowdown, "a hardware slowdown")];

/// A card has a fault if it is slowed for `percent` of one `period`.
#[derive(Clone, Copy)]
pub struct SlowdownLimits {
    pub period: Millis,
    pub percent: f64,
}

#[derive(Debug, Default)]
pub(super) struct SlowdownMeter {
    period: Period,
    /// The periods of work since the card was last slowed.
    good_periods: u32,
}

/// The sums of one period, in seconds.
#[derive(Debug, Default)]
struct Period {
    length: Millis,
    /// The time in which the card was slowed by each of [`CAUSES`], where that was measured.
    slowed: [Option<f64>; 2],
    at_work: f64,
    hottest: Option<Celsius>,
}

impl Period {
    fn add(&mut self, reading: &CardReading) {
        let length = reading.at - reading.since;
        self.length += length;
        self.hottest = self.hottest.max(reading.card.instant.temperature);
        for (slowed, (metric, _)) in self.slowed.iter_mut().zip(CAUSES) {
            for mean in reading.card.means.iter().filter(|mean| mean.metric == metric) {
                let seconds = (mean.to - mean.from).as_seconds() * mean.value / 1000.0;
                *slowed.get_or_insert_default() += seconds;
            }
        }
        let shows_work =
            |mean: &IntervalMean| mean.metric == Metric::Utilization && mean.value >= MIN_WORK;
        let mut devices = std::iter::once(&reading.card).chain(reading.instances.iter().flatten());
        if devices.any(|device| device.means.iter().any(shows_work)) {
            self.at_work += length.as_seconds();
        }
    }

    /// Returns the cause that slowed the card the longest, and for what percentage of the period.
    fn worst_cause(&self) -> Option<(&'static str, f64)> {
        let measured = CAUSES.iter().zip(self.slowed).filter_map(|((_, cause), slowed)| {
            Some((*cause, (100.0 * slowed? / self.length.as_seconds()).min(100.0)))
        });
        measured.reduce(|worst, other| if other.1 > worst.1 { other } else { worst })
    }
}

impl FaultTracker {
    pub(super) fn follow_slowdowns(&mut self, poll: &Poll) {
        let limits = poll.slowdown_limits;
        for (card, reading) in poll.read_cards() {
            let meter = self.slowdowns.entry(reading.card.identity.uuid.clone()).or_default();
            meter.period.add(reading);
            if meter.period.length < limits.period.max(Millis::SECOND) {
                continue;
            }
            let period = std::mem::take(&mut meter.period);
            let Some((cause, percent)) = period.worst_cause() else { continue };
            let site = FaultSite::from(card);
            if percent > 0.0 && percent >= limits.percent {
                meter.good_periods = 0;
                let length = period.length.to_text();
                let heat = period.hottest.map(|degrees| format!(", at up to {degrees} C"));
                let fault = self.confirm(FaultKind::Slowed, None, &site, poll.now - period.length);
                fault.occurrences += 1;
                fault.last_occurred = poll.now;
                fault.detail = Some(format!(
                    "{cause} for {percent:.0}% of {length}{}",
                    heat.unwrap_or_default()
                ));
            } else if 2.0 * period.at_work >= period.length.as_seconds() {
                meter.good_periods = meter.good_periods.saturating_add(1);
                if meter.good_periods >= PERIODS_TO_RECOVER {
                    self.end(FaultKind::Slowed, &site, FaultEnding::Recovered, poll.now);
                }
            }
        }
    }
}
