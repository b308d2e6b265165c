//! Rates from running totals.

use crate::model::{BootMs, Millis};

/// A difference over a longer time would be spread across holds that had no part in it.
pub const MAX_LENGTH: Millis = Millis::seconds(30);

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

    /// Its growth in a second since it was last read, unless that was too recent to tell.
    pub fn rate_until(&self, at: BootMs, total: u64) -> Option<f64> {
        let (since, before) = self.last.filter(|(since, _)| at - *since >= Millis(400))?;
        Some(total.checked_sub(before)? as f64 / (at - since).as_seconds())
    }

    /// When it would have reached a total, at so much a second since it was last read.
    pub fn time_of(&self, total: u64, rate: f64) -> Option<BootMs> {
        let (since, before) = self.last?;
        let millis = 1000.0 * total.checked_sub(before)? as f64 / rate;
        (millis <= MAX_LENGTH.0 as f64).then(|| since + Millis(millis.round() as i64))
    }

    /// When it was last read, and its growth since. A total that fell was reset, and gives none.
    pub fn advance(&mut self, now: BootMs, total: u64) -> Option<(BootMs, u64)> {
        let (since, before) = self.last.replace((now, total))?;
        (since < now && now - since <= MAX_LENGTH).then_some((since, total.checked_sub(before)?))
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
