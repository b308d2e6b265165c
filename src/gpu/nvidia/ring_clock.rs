//! Places the sample ring's timestamps on our own clock.
//!
//! They may count from 1970 or from the boot, be seconds off, and drift. Two facts hold whatever
//! they count from: no sample is from the future, and a sample that is new was taken after the
//! poll before. Each poll so gives two bounds on the offset, and the polls together narrow them.

use crate::model::{BootMs, Clocks, Millis};

/// A timer that is never corrected drifts by less than one part in this many: 17 s a day.
const LEAST_STEADY: i64 = 5000;
/// A sample can appear this long after its timestamp.
const PUBLISHING: Micros = 5000;

type Micros = i64;

fn micros(at: BootMs) -> Micros {
    at.0 * 1000
}

/// Our clock minus the ring's.
#[derive(Clone, Copy, Debug)]
struct Offset {
    least: Micros,
    most: Micros,
    likely: Micros,
}

#[derive(Debug, Default)]
pub struct RingClock {
    offset: Option<Offset>,
    /// When the ring was last asked for, and its timestamps then, in order.
    last_poll: Option<(BootMs, Vec<Micros>)>,
}

impl RingClock {
    /// Takes the ordered timestamps of a call that began at `asked` and ended at `answered`.
    pub fn observe(&mut self, stamps: &[Micros], asked: BootMs, answered: Clocks, spacing: Millis) {
        let (last_asked, known) = self.last_poll.replace((asked, stamps.to_vec())).unzip();
        if let Some((offset, last_asked)) = self.offset.as_mut().zip(last_asked) {
            let drift = (micros(asked) - micros(last_asked)) / LEAST_STEADY;
            offset.least = offset.least.saturating_sub(drift);
            offset.most += drift;
        }
        let known = known.unwrap_or_default();
        let new = || stamps.iter().filter(|stamp| known.binary_search(stamp).is_err());
        let Some((oldest, newest)) = new().next().zip(new().next_back()) else { return };

        let mut most = micros(answered.boot + Millis(1)) - newest;
        let mut least = last_asked.map_or(Micros::MIN, |at| micros(at) - oldest - PUBLISHING);
        let spacing = spacing.0 * 1000;
        if least > most {
            // The ring's clock has stepped between these samples.
            least = most - spacing;
        } else if let Some(old) = self.offset.filter(|old| old.least <= most && least <= old.most) {
            (least, most) = (least.max(old.least), most.min(old.most));
        }
        // Timestamps that can be true Unix time are taken for that, which is then exact. Otherwise
        // the upper bound is the better one, since a ring that is running has a recent sample.
        let as_unix_time = (answered.boot.0 - answered.wall.0) * 1000;
        let likely = if (least..=most).contains(&as_unix_time) {
            as_unix_time
        } else {
            most - most.saturating_sub(least).min(spacing) / 2
        };
        self.offset = Some(Offset { least, most, likely });
    }

    /// None until the ring has had a sample.
    pub fn our_time(&self, stamp: Micros) -> Option<BootMs> {
        Some(BootMs((stamp + self.offset?.likely).div_euclid(1000)))
    }

    pub fn ring_time(&self, at: BootMs) -> Option<u64> {
        u64::try_from(micros(at) - self.offset?.likely).ok()
    }
}
