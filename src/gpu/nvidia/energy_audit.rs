//! Compares the energy counter with power that is read about ten times a second, for a short while.

use crate::model::{BootMs, Millis};

const LENGTH: Millis = Millis::seconds(12);
/// A longer pause between readings could hide a whole burst.
const MAX_PAUSE: Millis = Millis::SECOND;
/// Power is a mean of up to a second, and the counter moves in steps, so both lag by up to this.
const LAG_SECONDS: f64 = 1.0;
const PLAINLY_WRONG: f64 = 0.10;
const PLAINLY_WRONG_MILLIWATTS: f64 = 20_000.0;
const CLOSE: f64 = 0.05;

#[derive(Debug)]
pub struct Audit {
    began: BootMs,
    first_total: u64,
    /// In milliwatts.
    readings: Vec<(BootMs, f64)>,
}

pub struct Outcome {
    /// The counter's energy over the integrated power.
    pub ratio: f64,
    /// They differ by more than bursts and lag can explain.
    pub disagrees: bool,
    pub agrees_closely: bool,
}

impl Audit {
    pub fn begin(total: u64, now: BootMs, milliwatts: f64) -> Self {
        Self { began: now, first_total: total, readings: vec![(now, milliwatts)] }
    }

    pub fn add(&mut self, now: BootMs, milliwatts: f64) {
        self.readings.push((now, milliwatts));
    }

    pub fn is_complete(&self, now: BootMs) -> bool {
        now - self.began >= LENGTH
    }

    /// None if the readings have a gap, or the counter was reset.
    pub fn finish(self, total: u64, now: BootMs) -> Option<Outcome> {
        let moments: Vec<BootMs> = self.readings.iter().map(|(at, _)| *at).chain([now]).collect();
        if moments.windows(2).any(|pair| pair[1] - pair[0] > MAX_PAUSE) {
            return None;
        }
        let seconds = (now - self.began).as_seconds();
        let by_counter = total.checked_sub(self.first_total)? as f64 / seconds;
        // Each pair of readings, as its part of the time and its mean.
        let parts = || {
            let pairs = self.readings.windows(2);
            pairs.map(|pair| {
                ((pair[1].0 - pair[0].0).as_seconds() / seconds, (pair[0].1 + pair[1].1) / 2.0)
            })
        };
        let by_power: f64 = parts().map(|(part, mean)| part * mean).sum();
        let milliwatts = || self.readings.iter().map(|(_, milliwatts)| *milliwatts);
        let count = self.readings.len() as f64;
        let variance = milliwatts().map(|each| (each - by_power).powi(2)).sum::<f64>() / count;
        let range = milliwatts().reduce(f64::max)? - milliwatts().reduce(f64::min)?;
        let tolerated = (PLAINLY_WRONG * by_power).max(PLAINLY_WRONG_MILLIWATTS)
            + 3.0 * (variance / count).sqrt()
            + range * LAG_SECONDS / seconds;
        let difference = (by_counter - by_power).abs();
        (by_power > 0.0).then(|| Outcome {
            ratio: by_counter / by_power,
            disagrees: difference > tolerated,
            agrees_closely: difference <= CLOSE * by_power,
        })
    }
}
