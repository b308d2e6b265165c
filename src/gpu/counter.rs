//! Rates from running totals.

use crate::model::{BootMs, Millis};

/// A difference over a longer time would be spread across holds that had no part in it.
pub const MAX_INTERVAL: Millis = Millis::seconds(30);

/// The driver moves its counters in steps, so a shorter time gives no useful rate.
const MIN_RATE_INTERVAL: Millis = Millis(400);

#[derive(Clone, Copy, Debug, Default)]
pub struct Counter {
    last: Option<(BootMs, u64)>,
}

impl Counter {
    pub fn is_at(&self, total: u64) -> bool {
        self.last.is_some_and(|(_, last)| last == total)
    }

    pub fn read_at(&self) -> Option<BootMs> {
        self.last.map(|(at, _)| at)
    }

    /// The counter's growth per second since it was last read. None if that was too recent.
    pub fn rate_until(&self, at: BootMs, total: u64) -> Option<f64> {
        let (since, before) = self.last.filter(|(since, _)| at - *since >= MIN_RATE_INTERVAL)?;
        Some(total.checked_sub(before)? as f64 / (at - since).as_seconds())
    }

    /// When the counter would have reached `total`, had it grown by `rate` per second.
    pub fn time_of(&self, total: u64, rate: f64) -> Option<BootMs> {
        let (since, before) = self.last?;
        let millis = 1000.0 * total.checked_sub(before)? as f64 / rate;
        (millis <= MAX_INTERVAL.0 as f64).then(|| since + Millis(millis.round() as i64))
    }

    /// Stores a total. Gives when the counter was last read, and its growth since then. A total
    /// that fell was reset, and gives None.
    pub fn advance(&mut self, now: BootMs, total: u64) -> Option<(BootMs, u64)> {
        let (since, before) = self.last.replace((now, total))?;
        if now <= since || now - since > MAX_INTERVAL {
            return None;
        }
        Some((since, total.checked_sub(before)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_or_a_long_silence_gives_no_rate() {
        let mut counter = Counter::default();
        let growth = [(0, 100), (5000, 150), (10_000, 20), (15_000, 30), (60_000, 90)]
            .map(|(at, total)| counter.advance(BootMs(at), total).map(|(_, growth)| growth));
        assert_eq!(growth, [None, Some(50), None, Some(10), None]);
    }
}
