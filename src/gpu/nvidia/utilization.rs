//! Chooses the source of a card's utilization: the sample ring, and where that is missing, silent
//! or wrong, GPM or the gauge. A level that the ring did not give or GPM confirm is marked.

use super::cross_check::CrossCheck;
use super::ring::{REACH, Ring, RingReading, Stretch};
use crate::model::{Agreement, BootMs, IntervalMean, Metric, Millis, ReadingSource};

/// A ring that is silent for this long while the gauge shows work has stopped.
const STOPPED_AFTER: Millis = Millis::seconds(10);
/// One poll counts for no more than this towards that, so a single odd reading raises no alarm.
const MAX_POLL: Millis = Millis::seconds(5);

/// What GPM says of the time since it was last read.
#[derive(Clone, Copy, Debug)]
pub enum GpmWitness {
    Absent,
    /// It was read a moment ago, and will tell of this time at the next poll.
    Later,
    Graphics(IntervalMean),
}

pub struct Sources {
    pub now: BootMs,
    /// None if the card has no ring, or the call failed.
    pub ring: Option<RingReading>,
    /// In percent. It must be read before the ring, so that work which it shows has its sample.
    pub gauge: Option<f64>,
    pub gpm: GpmWitness,
}

/// It serves for memory activity too, which has a ring and a gauge of its own.
#[derive(Debug)]
pub struct UtilizationMeter {
    metric: Metric,
    pub ring: Ring,
    pub cross_check: CrossCheck,
    covered: BootMs,
    last_gauge: (BootMs, Option<f64>),
    /// The ring has been seen to take no samples while the GPU idles, as on GB10.
    sleeps: bool,
    /// For how much of the GPU's working time the ring has given nothing usable, since it last did.
    failing_for: Millis,
}

impl UtilizationMeter {
    pub fn new(metric: Metric, now: BootMs) -> Self {
        Self {
            metric,
            ring: Ring::new(now),
            cross_check: CrossCheck::default(),
            covered: now,
            last_gauge: (now, None),
            sleeps: false,
            failing_for: Millis::ZERO,
        }
    }

    pub fn levels(&mut self, sources: &Sources) -> Vec<IntervalMean> {
        let Sources { now, gauge, gpm, .. } = *sources;
        let (last_poll, last_gauge) = std::mem::replace(&mut self.last_gauge, (now, gauge));
        let since_last_poll = (now - last_poll).min(MAX_POLL);
        let Some(reading) = &sources.ring else { return self.without_ring(sources) };
        let mut stretches = self.ring.take(reading);
        let mut percents = stretches.iter().filter_map(|stretch| stretch.percent);
        if percents.any(|percent| !(0.0..=100.0).contains(&percent)) {
            self.failing_for += since_last_poll;
            return self.without_ring(sources);
        }

        let ring_work: f64 = stretches.iter().map(Stretch::work).sum();
        if ring_work > 0.0 {
            self.failing_for = Millis::ZERO;
        }
        // The two differ by the work at the ends of their times.
        let missed_work = self.trusted_graphics(gpm).map(|level| {
            (level.to - level.from).0 as f64 * level.value / 1000.0 - ring_work
                > 2.0 * self.ring.spacing.0 as f64
        });
        let silence = self.ring.silence_until(now).filter(|_| !matches!(gpm, GpmWitness::Later));
        let is_idle = gauge == Some(0.0) && (missed_work != Some(true) || ring_work > 0.0);
        // A ring that is just waking may be a sample behind the gauge.
        let is_waking = self.sleeps && last_gauge == Some(0.0) && missed_work != Some(true);
        let is_idle = is_idle || (is_waking && missed_work == Some(false));
        let has_stopped = silence.is_some() && !is_idle && !is_waking;
        if let Some(silence) = silence.filter(|_| is_idle) {
            self.sleeps = true;
            self.ring.skip_to(silence.to);
            stretches.push(silence);
        }

        let is_confirmed = missed_work == Some(false);
        let mut levels = Vec::new();
        let is_wrong = self.agreement().wrong.contains(&ReadingSource::Ring);
        for stretch in &mut stretches {
            let is_marked = stretch.percent.is_none() && !is_confirmed;
            if self.sleeps || is_confirmed {
                stretch.percent.get_or_insert(0.0);
            }
            if let Some(percent) = stretch.percent.filter(|_| !is_wrong) {
                self.push(&mut levels, (stretch.from, stretch.to), percent, is_marked);
            }
        }
        let graphics = if let GpmWitness::Graphics(level) = gpm { Some(level) } else { None };
        let gauge_level =
            gauge.map(|percent| self.level((last_poll.max(now - REACH), now), percent, true));
        self.cross_check.observe(&stretches, graphics, gauge_level, now);

        if has_stopped {
            self.failing_for += since_last_poll;
            self.ring.skip_to(now);
        }
        if has_stopped || is_wrong {
            levels.extend(self.without_ring(sources));
        }
        levels
    }

    /// The cross-check's, and that the ring is wrong if it has stopped or is out of range.
    pub fn agreement(&self) -> Agreement {
        let mut agreement = self.cross_check.agreement();
        if self.failing_for >= STOPPED_AFTER && !agreement.wrong.contains(&ReadingSource::Ring) {
            agreement.wrong.push(ReadingSource::Ring);
        }
        agreement
    }

    fn trusted_graphics(&self, gpm: GpmWitness) -> Option<IntervalMean> {
        let GpmWitness::Graphics(level) = gpm else { return None };
        let is_wrong = self.cross_check.wrong_source() == Some(ReadingSource::Gpm);
        (!is_wrong && !self.cross_check.lacks_graphics()).then_some(level)
    }

    fn without_ring(&mut self, sources: &Sources) -> Vec<IntervalMean> {
        let mut levels = Vec::new();
        let graphics = self.trusted_graphics(sources.gpm);
        // A GPM that shows no work at all, against a gauge that does, may lack that metric.
        let graphics = graphics.filter(|level| level.value > 0.0 || sources.gauge <= Some(0.0));
        match (graphics, sources.gauge, sources.gpm) {
            (_, _, GpmWitness::Later) | (None, None, _) => {}
            (Some(level), ..) => {
                self.push(&mut levels, (level.from, level.to), level.value / 10.0, true)
            }
            (None, Some(percent), _) => {
                self.push(&mut levels, (sources.now - REACH, sources.now), percent, true)
            }
        }
        levels
    }

    fn level(&self, (from, to): (BootMs, BootMs), percent: f64, is_marked: bool) -> IntervalMean {
        IntervalMean { metric: self.metric, from, to, value: percent * 10.0, gauge: is_marked }
    }

    fn push(
        &mut self,
        levels: &mut Vec<IntervalMean>,
        (from, to): (BootMs, BootMs),
        percent: f64,
        is_marked: bool,
    ) {
        let new = self.level((from.max(self.covered), to), percent, is_marked);
        if new.from >= new.to {
            return;
        }
        self.covered = to;
        match levels.last_mut() {
            Some(last) if (last.to, last.value, last.gauge) == (new.from, new.value, new.gauge) => {
                last.to = to
            }
            _ => levels.push(new),
        }
    }
}

#[cfg(test)]
#[path = "utilization_tests.rs"]
mod tests;
