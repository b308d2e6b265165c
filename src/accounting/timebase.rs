//! The books' time: the boot clock plus an offset, so that a step of the wall clock neither
//! makes nor loses GPU time.

use crate::model::{BootMs, Clocks, Millis, Stamp, UnixMs};

/// Less than this is the scatter of reading two clocks in turn.
const STEP: Millis = Millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timebase {
    /// The books' time when the machine booted.
    pub origin: UnixMs,
}

impl Timebase {
    /// Starts at the wall clock, but never before what is already booked.
    pub fn start(now: Clocks, booked_until: UnixMs) -> Self {
        Self { origin: now.wall.max(booked_until) - Millis(now.boot.0) }
    }

    pub fn at(self, boot: BootMs) -> UnixMs {
        self.origin + Millis(boot.0)
    }

    pub fn boot_time_of(self, at: UnixMs) -> BootMs {
        BootMs((at - self.origin).0)
    }

    pub fn stamp(self, clocks: Clocks) -> Stamp {
        let at = self.at(clocks.boot);
        Stamp { at, wall: self.lead(clocks).map_or(at, |_| clocks.wall) }
    }

    /// How far the books are ahead of a wall clock that has stepped; negative if behind.
    pub fn lead(self, now: Clocks) -> Option<Millis> {
        Some(self.at(now.boot) - now.wall).filter(|lead| lead.0.abs() > STEP.0)
    }

    /// Rejoins the wall clock; only for use while nothing is held. Booked time cannot be booked
    /// again, so after a step back the books run at half speed until the clock has caught up.
    pub fn rejoin(&mut self, now: Clocks, since_last: Millis) {
        if let Some(lead) = self.lead(now) {
            self.origin = self.origin - lead.min(Millis(since_last.0 / 2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clocks(wall: i64, boot: i64) -> Clocks {
        Clocks { wall: UnixMs::from_seconds(wall), boot: BootMs(boot * 1000) }
    }

    #[test]
    fn a_step_of_the_wall_clock_changes_no_duration() {
        let base = Timebase::start(clocks(10_000, 50), UnixMs::EPOCH);
        for wall in [10_020, 13_620, 6_420] {
            assert_eq!(base.stamp(clocks(wall, 70)).at, UnixMs::from_seconds(10_020), "{wall}");
        }
    }

    #[test]
    fn idle_books_rejoin_the_wall_clock_without_going_back() {
        for (wall, expected) in [(13_620, 13_620), (6_420, 10_015), (10_018, 10_018)] {
            let mut base = Timebase::start(clocks(10_000, 50), UnixMs::EPOCH);
            base.rejoin(clocks(wall, 70), Millis::seconds(10));
            assert_eq!(base.at(BootMs(70_000)), UnixMs::from_seconds(expected), "{wall}");
        }
    }

    #[test]
    fn a_reboot_into_the_past_books_nothing_twice() {
        let base = Timebase::start(clocks(100, 5), UnixMs::from_seconds(10_000));
        assert_eq!(base.at(BootMs(5000)), UnixMs::from_seconds(10_000));
    }
}
