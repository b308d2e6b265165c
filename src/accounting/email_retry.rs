//! When to try again to send an email or a notification that has failed.

use crate::model::{Millis, UnixMs};

const MIN_DELAY: Millis = Millis::seconds(5);
const MAX_DELAY: Millis = Millis::HOUR;
pub const GIVE_UP_AFTER: Millis = Millis(7 * Millis::DAY.0);

/// A message waits as long again as it has already waited, so the delay doubles each time.
pub fn delay(waited: Millis) -> Millis {
    waited.clamp(MIN_DELAY, MAX_DELAY)
}

/// Returns `None` once it is time to give up.
pub fn next_attempt(posted: UnixMs, now: UnixMs) -> Option<UnixMs> {
    let age = now - posted;
    (age <= GIVE_UP_AFTER).then(|| now + delay(age))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_an_hour_for_a_week() {
        let now = UnixMs(1_800_000_000_000);
        let week = 7 * 86_400;
        for (age, delay) in
            [(-60, Some(5)), (0, Some(5)), (40, Some(40)), (week, Some(3600)), (week + 1, None)]
        {
            let expected = delay.map(|delay| now + Millis::seconds(delay));
            assert_eq!(next_attempt(now - Millis::seconds(age), now), expected, "{age} s old");
        }
    }
}
