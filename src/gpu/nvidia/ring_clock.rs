//! Places the sample ring's timestamps on our own clock.
//!
//! They may count from 1970 or from the boot, be seconds off, and drift. Two facts hold whatever
//! they count from: no sample is from the future, and a sample that is new was taken after the
//! poll before. Each poll so gives two bounds on the offset, and the polls together narrow them.

use crate::model::{BootMs, Clocks, Millis};

/// A timer that is never corrected drifts by less than one part in this many: 17 s a day.
const MAX_DRIFT_ONE_IN: i64 = 5000;
/// A sample can appear this long after its timestamp.
const MAX_PUBLISH_DELAY: Micros = 5000;

type Micros = i64;

fn micros(at: BootMs) -> Micros {
    at.0 * 1000
}

/// Our clock minus the ring's: its bounds, and the best guess between them.
#[derive(Clone, Copy, Debug)]
struct Offset {
    min: Micros,
    max: Micros,
    likely: Micros,
}

#[derive(Debug, Default)]
pub struct RingClock {
    offset: Option<Offset>,
    /// When the ring was last read, and its sorted timestamps at that time.
    last_poll: Option<(BootMs, Vec<Micros>)>,
}

impl RingClock {
    /// Takes the ordered timestamps of a call that began at `asked` and ended at `answered`.
    pub fn observe(
        &mut self,
        timestamps: &[Micros],
        asked: BootMs,
        answered: Clocks,
        spacing: Millis,
    ) {
        let (last_asked, known) = self.last_poll.replace((asked, timestamps.to_vec())).unzip();
        if let Some((offset, last_asked)) = self.offset.as_mut().zip(last_asked) {
            let drift = (micros(asked) - micros(last_asked)) / MAX_DRIFT_ONE_IN;
            offset.min = offset.min.saturating_sub(drift);
            offset.max += drift;
        }
        let known = known.unwrap_or_default();
        let new = || timestamps.iter().filter(|timestamp| known.binary_search(timestamp).is_err());
        let Some((oldest, newest)) = new().next().zip(new().next_back()) else { return };

        let mut max = micros(answered.boot + Millis(1)) - newest;
        let mut min = last_asked.map_or(Micros::MIN, |at| micros(at) - oldest - MAX_PUBLISH_DELAY);
        let spacing = spacing.0 * 1000;
        if min > max {
            // The ring's clock has stepped between these samples.
            min = max - spacing;
        } else if let Some(old) = self.offset.filter(|old| old.min <= max && min <= old.max) {
            min = min.max(old.min);
            max = max.min(old.max);
        }
        // If the timestamps can be true Unix time, they are taken for that, which is exact.
        // Otherwise the upper bound is the better one, since a running ring has a recent sample.
        let as_unix_time = (answered.boot.0 - answered.wall.0) * 1000;
        let likely = if (min..=max).contains(&as_unix_time) {
            as_unix_time
        } else {
            max - max.saturating_sub(min).min(spacing) / 2
        };
        self.offset = Some(Offset { min, max, likely });
    }

    /// None until the ring has had a sample.
    pub fn our_time(&self, timestamp: Micros) -> Option<BootMs> {
        Some(BootMs((timestamp + self.offset?.likely).div_euclid(1000)))
    }

    pub fn ring_time(&self, at: BootMs) -> Option<u64> {
        u64::try_from(micros(at) - self.offset?.likely).ok()
    }
}
