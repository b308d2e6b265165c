//! Instants, lengths of time and spans, all in whole milliseconds.

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::number;

number! {
    /// Milliseconds since 1970, UTC. Time zones exist only in parsing and display.
    UnixMs(i64)
}
number! {
    /// Milliseconds since this machine booted. A step of the wall clock does not change it.
    BootMs(i64)
}
number! {
    /// A length of time, or of GPU time.
    Millis(i64)
}

impl Millis {
    pub const ZERO: Self = Self(0);
    pub const SECOND: Self = Self(1000);
    /// The length of one step of the ledger. In every time zone in use, midnight falls on the start
    /// of a step.
    pub const QUARTER: Self = Self::seconds(900);
    pub const HOUR: Self = Self::seconds(3600);
    pub const DAY: Self = Self::seconds(86_400);

    pub const fn seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn as_seconds(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    /// Returns the hours to six decimals, which is a few milliseconds.
    pub fn to_hours(self) -> Decimal {
        (Decimal::from(self.0) / Decimal::from(Self::HOUR.0)).round_dp(6).normalize()
    }

    /// Formats the time for use in a sentence, such as `90 s`, `5 min` or `2.5 h`.
    pub fn to_text(self) -> String {
        match self.as_seconds() {
            seconds if seconds < 120.0 => format!("{seconds:.0} s"),
            seconds if seconds < 7200.0 => format!("{:.0} min", seconds / 60.0),
            seconds => format!("{:.1} h", seconds / 3600.0),
        }
    }

    /// Formats a time that may be years long for use in a sentence. From two days on, the unit is
    /// days.
    pub fn to_long_text(self) -> String {
        if self < Self::DAY + Self::DAY {
            return self.to_text();
        }
        format!("{:.0} days", self.as_seconds() / Self::DAY.as_seconds())
    }

    /// Formats how far one clock is ahead of another, such as `5 min ahead of` or `40 s behind`.
    pub fn to_lead_text(self) -> String {
        let side = if self > Self::ZERO { "ahead of" } else { "behind" };
        format!("{} {side}", self.abs().to_long_text())
    }

    pub fn abs(self) -> Self {
        Self(self.0.saturating_abs())
    }

    /// Converts to a `Duration`. A negative time becomes zero.
    pub fn to_duration(self) -> Duration {
        u64::try_from(self.0).map_or(Duration::ZERO, Duration::from_millis)
    }
}

impl From<Duration> for Millis {
    fn from(duration: Duration) -> Self {
        Self(i64::try_from(duration.as_millis()).unwrap_or(i64::MAX))
    }
}

impl UnixMs {
    pub const EPOCH: Self = Self(0);
    /// The end time of anything that has not ended. It is the first instant of the year 10000.
    pub const NEVER: Self = Self(253_402_300_800_000);

    pub fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn floor(self, step: Millis) -> Self {
        Self(self.0 - self.0.rem_euclid(step.0))
    }

    pub fn ceil(self, step: Millis) -> Self {
        (self + Millis(step.0 - 1)).floor(step)
    }
}

macro_rules! arithmetic {
    ($left:ident + $right:ident = $out:ident) => {
        impl Add<$right> for $left {
            type Output = $out;

            fn add(self, other: $right) -> $out {
                $out(self.0.saturating_add(other.0))
            }
        }
    };
    ($left:ident - $right:ident = $out:ident) => {
        impl Sub<$right> for $left {
            type Output = $out;

            fn sub(self, other: $right) -> $out {
                $out(self.0.saturating_sub(other.0))
            }
        }
    };
}
arithmetic!(UnixMs + Millis = UnixMs);
arithmetic!(UnixMs - Millis = UnixMs);
arithmetic!(UnixMs - UnixMs = Millis);
arithmetic!(BootMs + Millis = BootMs);
arithmetic!(BootMs - Millis = BootMs);
arithmetic!(BootMs - BootMs = Millis);
arithmetic!(Millis + Millis = Millis);
arithmetic!(Millis - Millis = Millis);

impl AddAssign for Millis {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// A period that includes its start and excludes its end, so that adjoining spans never share a
/// millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: UnixMs,
    pub end: UnixMs,
}

impl Span {
    #[cfg(test)]
    pub const ALWAYS: Self = Self::new(UnixMs::EPOCH, UnixMs::NEVER);

    pub const fn new(start: UnixMs, end: UnixMs) -> Self {
        Self { start, end }
    }

    pub fn len(self) -> Millis {
        (self.end - self.start).max(Millis::ZERO)
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub fn contains(self, at: UnixMs) -> bool {
        self.start <= at && at < self.end
    }

    /// Returns the part that both spans cover, which may be empty.
    pub fn within(self, other: Self) -> Self {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// Splits the span into pieces at each of the given times that lies inside it.
    pub fn cut_at(self, cuts: impl IntoIterator<Item = UnixMs>) -> Vec<Self> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut cuts: Vec<UnixMs> = cuts.into_iter().filter(|at| self.contains(*at)).collect();
        cuts.extend([self.start, self.end]);
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|pair| Self::new(pair[0], pair[1])).collect()
    }

    /// Returns the multiples of `step` that lie inside the span.
    pub fn ticks(self, step: Millis) -> impl Iterator<Item = UnixMs> {
        std::iter::successors(Some(self.start.ceil(step)), move |at| Some(*at + step))
            .take_while(move |at| *at < self.end)
    }
}

/// The machine's wall clock and boot clock, read at the same moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clocks {
    pub wall: UnixMs,
    pub boot: BootMs,
}

/// One moment, read from two clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The moment in sgpu's accounting time, which never steps.
    pub at: UnixMs,
    /// What the wall clock read at that moment.
    pub wall: UnixMs,
}

impl Stamp {
    /// Returns how long after one of Slurm's times this moment is. After a step of the wall clock,
    /// Slurm's time may be from either side of the step. So the earlier of `at` and `wall` is used,
    /// unless it is long before Slurm's time.
    pub fn after(self, slurm: UnixMs) -> Millis {
        let earlier = self.at.min(self.wall);
        let is_another_clock = earlier + Millis::seconds(300) < slurm;
        let moment = if is_another_clock { self.at.max(self.wall) } else { earlier };
        (moment - slurm).max(Millis::ZERO)
    }
}
