//! Follows a hardware counter of errors, whose total says little without its recent growth.

use std::collections::VecDeque;

use crate::model::hardware::ErrorCount;
use crate::model::{BootMs, Millis};

#[derive(Debug, Default)]
pub struct ErrorCounter {
    last_total: Option<u64>,
    /// Each growth in the last hour, with the time at which it was seen.
    growths: VecDeque<(BootMs, u64)>,
}

impl ErrorCounter {
    /// A total that fell was reset, and adds no errors.
    pub fn observe(&mut self, now: BootMs, total: Option<u64>) -> Option<ErrorCount> {
        let total = total?;
        if let Some(last) = self.last_total.replace(total)
            && total > last
        {
            self.growths.push_back((now, total - last));
        }
        self.growths.retain(|(at, _)| now - *at < Millis::HOUR);
        let last_hour = self.growths.iter().map(|(_, growth)| *growth).fold(0, u64::saturating_add);
        Some(ErrorCount { total, last_hour })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_growth_that_was_seen_in_the_last_hour_counts() {
        let mut counter = ErrorCounter::default();
        for (case, minute, total, last_hour) in [
            ("errors from before the first reading", 0, Some(500), Some(0)),
            ("growth", 1, Some(503), Some(3)),
            ("a failed reading", 2, None, None),
            ("growth across it", 3, Some(504), Some(4)),
            ("a reset", 4, Some(0), Some(4)),
            ("an hour after the first growth", 61, Some(0), Some(1)),
        ] {
            let count = counter.observe(BootMs(minute * 60_000), total);
            assert_eq!(count.map(|count| count.last_hour), last_hour, "{case}");
        }
    }
}
