//! The time that accounting uses. It is the boot clock plus an offset, so that a step of the wall
//! clock neither adds nor loses GPU time.

use crate::model::{BootMs, Clocks, Millis, Stamp, UnixMs};

/// A smaller difference can come from reading two clocks one after the other, so it is not a step.
const MIN_STEP: Millis = Millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timebase {
    /// The accounting time when the machine booted.
    pub origin: UnixMs,
}

impl Timebase {
    /// Starts at the wall clock, but never before the end of what is already recorded.
    pub fn start(now: Clocks, recorded_until: UnixMs) -> Self {
        Self { origin: now.wall.max(recorded_until) - Millis(now.boot.0) }
    }

    pub fn at(self, boot: BootMs) -> UnixMs {
        self.origin + Millis(boot.0)
    }

    pub fn boot_time_of(self, at: UnixMs) -> BootMs {
        BootMs((at - self.origin).0)
    }

    pub fn stamp(self, clocks: Clocks) -> Stamp {
        let at = self.at(clocks.boot);
        let has_stepped = self.lead(clocks).is_some();
        Stamp { at, wall: if has_stepped { clocks.wall } else { at } }
    }

    /// Returns how far accounting time is ahead of a wall clock that has stepped. The result is
    /// negative if it is behind.
    pub fn lead(self, now: Clocks) -> Option<Millis> {
        Some(self.at(now.boot) - now.wall).filter(|lead| lead.0.abs() > MIN_STEP.0)
    }

    /// Moves towards the wall clock. Call this only while no GPU is held. No time may be recorded
    /// twice, so after a step back, accounting time runs at half speed until the clock catches up.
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
    fn an_idle_node_rejoins_the_wall_clock_without_going_back() {
        for (wall, expected) in [(13_620, 13_620), (6_420, 10_015), (10_018, 10_018)] {
            let mut base = Timebase::start(clocks(10_000, 50), UnixMs::EPOCH);
            base.rejoin(clocks(wall, 70), Millis::seconds(10));
            assert_eq!(base.at(BootMs(70_000)), UnixMs::from_seconds(expected), "{wall}");
        }
    }

    #[test]
    fn a_reboot_into_the_past_records_nothing_twice() {
        let base = Timebase::start(clocks(100, 5), UnixMs::from_seconds(10_000));
        assert_eq!(base.at(BootMs(5000)), UnixMs::from_seconds(10_000));
    }
}
