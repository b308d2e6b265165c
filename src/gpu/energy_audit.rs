//! Compares the energy counter with power, which is read ten times a second for a short while.

use crate::model::{BootMs, Millis};

const LENGTH: Millis = Millis::seconds(12);
/// A longer pause between readings could hide a whole burst.
const MAX_PAUSE: Millis = Millis::SECOND;
/// Power is a mean of up to a second, and the counter moves in steps, so both lag by up to this.
const LAG_SECONDS: f64 = 1.0;
/// The counter is wrong if it differs by more than both of these, beyond what bursts explain.
const MAX_ERROR_FRACTION: f64 = 0.10;
const MAX_ERROR_MILLIWATTS: f64 = 20_000.0;
/// A counter that was found wrong is trusted again only if it comes this close.
const CLOSE_FRACTION: f64 = 0.05;

#[derive(Debug)]
pub struct EnergyAudit {
    began: BootMs,
    first_total: u64,
    /// Each power reading, in milliwatts.
    readings: Vec<(BootMs, f64)>,
}

pub struct AuditResult {
    /// The counter's energy over the integrated power, without the part of their difference that
    /// bursts and lag can explain.
    pub ratio: f64,
    /// They differ by more than bursts and lag can explain.
    pub disagrees: bool,
    pub agrees_closely: bool,
}

impl EnergyAudit {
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
    pub fn finish(self, total: u64, now: BootMs) -> Option<AuditResult> {
        let moments: Vec<BootMs> = self.readings.iter().map(|(at, _)| *at).chain([now]).collect();
        if moments.windows(2).any(|pair| pair[1] - pair[0] > MAX_PAUSE) {
            return None;
        }
        let seconds = (now - self.began).as_seconds();
        let by_counter = total.checked_sub(self.first_total)? as f64 / seconds;
        let mut by_power = 0.0;
        for (&(from, before), &(to, after)) in self.readings.iter().zip(&self.readings[1..]) {
            by_power += (to - from).as_seconds() / seconds * ((before + after) / 2.0);
        }
        let milliwatts = || self.readings.iter().map(|(_, milliwatts)| *milliwatts);
        let count = self.readings.len() as f64;
        let variance =
            milliwatts().map(|reading| (reading - by_power).powi(2)).sum::<f64>() / count;
        let range = milliwatts().reduce(f64::max)? - milliwatts().reduce(f64::min)?;
        let explained = 3.0 * (variance / count).sqrt() + range * LAG_SECONDS / seconds;
        let tolerated = (MAX_ERROR_FRACTION * by_power).max(MAX_ERROR_MILLIWATTS) + explained;
        let difference = (by_counter - by_power).abs();
        (by_power > 0.0).then(|| AuditResult {
            ratio: 1.0
                + (difference - explained).max(0.0).copysign(by_counter - by_power) / by_power,
            disagrees: difference > tolerated,
            agrees_closely: difference <= CLOSE_FRACTION * by_power,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Audits 12 s in which power reads 100 W, and 600 W from a moment on.
    fn ratio(rises_at: i64, counted_joules: u64) -> f64 {
        let mut audit = EnergyAudit::begin(0, BootMs(0), 100_000.0);
        for at in (100..=12_000).step_by(100) {
            audit.add(BootMs(at), if at < rises_at { 100_000.0 } else { 600_000.0 });
        }
        audit.finish(1000 * counted_joules, BootMs(12_000)).unwrap().ratio
    }

    #[test]
    fn the_lag_of_power_readings_is_not_held_against_the_counter() {
        // The work began at 9.5 s, and the readings show it half a second late.
        assert_eq!(ratio(10_000, 950 + 1500), 1.0);
        assert!((ratio(i64::MAX, 1800) - 1.5).abs() < 0.001);
    }
}
