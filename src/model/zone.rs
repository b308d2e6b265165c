use chrono::{
    DateTime, Days, FixedOffset, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone,
};
use chrono_tz::Tz;

use super::{Span, UnixMs};

/// The zone of days, weeks and displayed times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Zone {
    /// `TZ`, else the system's.
    #[default]
    Local,
    Named(Tz),
}

impl Zone {
    pub fn local(self, at: UnixMs) -> DateTime<FixedOffset> {
        let at = at.clamp(UnixMs::EPOCH, UnixMs::NEVER);
        let utc = DateTime::from_timestamp_millis(at.0).unwrap_or_default();
        match self {
            Self::Local => utc.with_timezone(&Local).fixed_offset(),
            Self::Named(zone) => utc.with_timezone(&zone).fixed_offset(),
        }
    }

    /// A time that occurs twice is the first; one that the clocks skip is the end of the gap.
    pub fn instant(self, local: NaiveDateTime) -> UnixMs {
        fn first<Z: TimeZone>(zone: &Z, local: NaiveDateTime) -> Option<i64> {
            let found = zone.from_local_datetime(&local).map(|at| at.timestamp_millis());
            found.earliest().min(found.latest())
        }
        let candidates =
            (0..=24 * 60).filter_map(|m| local.checked_add_signed(TimeDelta::minutes(m)));
        let mut instants = candidates.filter_map(|local| match self {
            Self::Local => first(&Local, local),
            Self::Named(zone) => first(&zone, local),
        });
        instants.next().map_or(UnixMs::NEVER, UnixMs)
    }

    pub fn date(self, at: UnixMs) -> NaiveDate {
        self.local(at).date_naive()
    }

    /// So many whole days, from the midnight that begins `first`.
    pub fn days(self, first: NaiveDate, count: u64) -> Span {
        let midnight = |day: NaiveDate| self.instant(day.and_time(NaiveTime::MIN));
        let end = first.checked_add_days(Days::new(count));
        Span::new(midnight(first), end.map_or(UnixMs::NEVER, midnight))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Millis;

    #[test]
    fn a_day_is_as_long_as_its_zone_makes_it() {
        for (zone, day, hours) in [
            (Tz::Europe__Oslo, "2026-03-29", 23),
            (Tz::Europe__Oslo, "2026-10-25", 25),
            (Tz::Asia__Kolkata, "2026-10-25", 24),
            // Midnight does not occur on this day.
            (Tz::America__Santiago, "2025-09-07", 23),
        ] {
            let span = Zone::Named(zone).days(day.parse().unwrap(), 1);
            assert_eq!(span.len(), Millis::seconds(hours * 3600), "{zone} {day}");
        }
    }
}
