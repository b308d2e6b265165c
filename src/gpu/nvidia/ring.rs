//! Turns the driver's ring of recent samples into stretches of our own time.

use super::ring_clock::RingClock;
use crate::model::{BootMs, Clocks, Millis};

/// The ring is sure to hold this much of the past. An instant reading is used for no longer.
pub const MAX_LOOKBACK: Millis = Millis::seconds(10);
/// No card is known to sample more slowly.
const MAX_SPACING: Millis = Millis(1000);

/// One long gap may be idle time, so the spacing is learned only from this many similar gaps.
const MIN_GAPS: usize = 3;

/// What one call for the whole ring gave.
pub struct RingReading {
    /// Each sample's timestamp in microseconds, and its percentage.
    pub samples: Vec<(u64, f64)>,
    pub asked: BootMs,
    pub answered: Clocks,
}

/// The time that one sample stands for, or a gap between samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub from: BootMs,
    pub to: BootMs,
    /// None where the ring took no sample.
    pub percent: Option<f64>,
}

impl Stretch {
    pub fn millis(&self) -> f64 {
        (self.to - self.from).0 as f64
    }

    pub fn is_impossible(&self) -> bool {
        self.percent.is_some_and(|percent| !(0.0..=100.0).contains(&percent))
    }

    /// The busy time, in milliseconds.
    pub fn work(&self) -> f64 {
        self.percent.map_or(0.0, |percent| self.millis() * percent / 100.0)
    }
}

#[derive(Debug)]
pub struct Ring {
    pub clock: RingClock,
    pub spacing: Millis,
    /// Stretches have been given out up to this moment.
    covered: BootMs,
    newest: Option<BootMs>,
}

impl Ring {
    pub fn new(now: BootMs) -> Self {
        Self { clock: RingClock::default(), spacing: Millis(200), covered: now, newest: None }
    }

    /// Gives the stretches that are new, up to the newest sample. Each sample is the mean since
    /// the one before it.
    pub fn take(&mut self, reading: &RingReading) -> Vec<Stretch> {
        // A slot that was never filled has the time 0. The upper limit prevents overflows.
        let is_valid = |timestamp: u64| (1..u64::MAX / 4).contains(&timestamp);
        let mut samples: Vec<(i64, f64)> = (reading.samples.iter())
            .filter(|(timestamp, _)| is_valid(*timestamp))
            .map(|(timestamp, percent)| (timestamp.cast_signed(), *percent))
            .collect();
        samples.sort_by_key(|(timestamp, _)| *timestamp);
        let timestamps: Vec<i64> = samples.iter().map(|(timestamp, _)| *timestamp).collect();
        self.learn_spacing(&timestamps);
        self.clock.observe(&timestamps, reading.asked, reading.answered, self.spacing);

        let now = reading.answered.boot;
        let mut stretches = Vec::new();
        self.newest = None;
        for (timestamp, percent) in samples {
            // After a step back of its clock, a ring still has samples with later timestamps.
            let Some(at) = self.clock.our_time(timestamp).filter(|at| *at <= now + Millis(2))
            else {
                continue;
            };
            let before = self.newest.replace(at).filter(|before| self.is_normal_gap(at - *before));
            let from = before.unwrap_or(at - self.spacing);
            stretches.extend(self.cover(now - MAX_LOOKBACK, from, None));
            stretches.extend(self.cover(from, at, Some(percent)));
        }
        stretches
    }

    /// Gives the time since the newest sample, once that is too long for a ring that is running.
    /// Work in the last moments may not have made a sample yet, so those are left for later.
    pub fn silence_until(&self, now: BootMs) -> Option<Stretch> {
        let is_running = self.newest.is_some_and(|newest| self.is_normal_gap(now - newest));
        let from = self.covered.max(now - MAX_LOOKBACK);
        let to = now - self.spacing;
        (!is_running && from < to).then_some(Stretch { from, to, percent: None })
    }

    /// Nothing before this moment will be given out.
    pub fn skip_to(&mut self, at: BootMs) {
        self.covered = self.covered.max(at);
    }

    fn is_normal_gap(&self, gap: Millis) -> bool {
        gap.0 <= 2 * self.spacing.0
    }

    fn learn_spacing(&mut self, timestamps: &[i64]) {
        let mut gaps: Vec<i64> =
            timestamps.windows(2).map(|pair| (pair[1] - pair[0]) / 1000).collect();
        gaps.sort_unstable();
        // A ring that stops while the GPU is idle has long gaps too, and at first nothing else.
        let Some(&short) = gaps.get(gaps.len() / 3).filter(|gap| **gap <= MAX_SPACING.0 * 5 / 4)
        else {
            return;
        };
        gaps.retain(|gap| *gap < 2 * short.max(1));
        if gaps.len() < MIN_GAPS {
            return;
        }
        let mean = gaps.iter().sum::<i64>() / gaps.len() as i64;
        self.spacing = Millis(mean).clamp(Millis(1), MAX_SPACING);
    }

    /// Gives a stretch, without any part of it that has been given out before.
    fn cover(&mut self, from: BootMs, to: BootMs, percent: Option<f64>) -> Option<Stretch> {
        // Two polls can place one sample a millisecond apart, which is no gap.
        let from = if (from - self.covered).0 <= 2 { self.covered } else { from };
        let min = if percent.is_some() { Millis(1) } else { Millis(3) };
        if to - from < min {
            return None;
        }
        self.covered = to;
        Some(Stretch { from, to, percent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_between_samples_is_not_taken_for_the_spacing() {
        for (millis, spacing) in [
            (&[0, 900][..], 200),
            (&[0, 1500, 3000, 4500], 200),
            (&[0, 1500, 1600, 1700, 1800], 100),
            (&[0, 1000, 2000, 3000], 1000),
        ] {
            let mut ring = Ring::new(BootMs(0));
            ring.learn_spacing(&millis.iter().map(|at| at * 1000).collect::<Vec<i64>>());
            assert_eq!(ring.spacing, Millis(spacing), "{millis:?}");
        }
    }
}
