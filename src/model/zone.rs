//! Time zones, and the calendar arithmetic that depends on them.

use chrono::{
    DateTime, Datelike, Days, FixedOffset, Local, Months, NaiveDate, NaiveDateTime, NaiveTime,
    TimeDelta,
};

use super::{Millis, Span, UnixMs};

/// The time zone that defines days and weeks, and in which times are displayed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Zone {
    /// The zone that `TZ` names, or else the system's zone.
    #[default]
    Local,
    Named(&'static tz::TimeZone),
}

impl Zone {
    /// Loads a zone from the system's rules. Built-in rules would go stale, and would double the
    /// cost of each hook.
    pub fn named(name: &str) -> Option<Self> {
        let rules = tz::TimeZone::from_posix_tz(&format!(":{name}")).ok()?;
        Some(Self::Named(Box::leak(Box::new(rules))))
    }

    pub fn local(self, at: UnixMs) -> DateTime<FixedOffset> {
        let at = at.clamp(UnixMs::EPOCH, UnixMs::NEVER);
        let utc = DateTime::from_timestamp_millis(at.0).unwrap_or_default();
        let Self::Named(rules) = self else { return utc.with_timezone(&Local).fixed_offset() };
        let kind = rules.find_local_time_type(utc.timestamp()).ok();
        let offset = kind.and_then(|kind| FixedOffset::east_opt(kind.ut_offset()));
        offset.map_or(utc.fixed_offset(), |offset| utc.with_timezone(&offset))
    }

    /// Converts a local time to an instant. A time that occurs twice gives the first occurrence. A
    /// time that the clocks skip gives the end of the gap.
    pub fn instant(self, local: NaiveDateTime) -> UnixMs {
        let first_occurrence = |local: NaiveDateTime| {
            let as_utc = UnixMs(local.and_utc().timestamp_millis());
            let under_offset_of = |near: UnixMs| {
                as_utc - Millis::seconds(self.local(near).offset().local_minus_utc().into())
            };
            let candidates = [as_utc - Millis::DAY, as_utc + Millis::DAY].map(under_offset_of);
            candidates.into_iter().filter(|at| under_offset_of(*at) == *at).min()
        };
        let minutes = (0..=24 * 60).filter_map(|m| local.checked_add_signed(TimeDelta::minutes(m)));
        minutes.filter_map(first_occurrence).next().unwrap_or(UnixMs::NEVER)
    }

    pub fn date(self, at: UnixMs) -> NaiveDate {
        self.local(at).date_naive()
    }

    /// Returns the period just before `window`, for comparison. It has as many whole months or
    /// whole days as the window. For any other window it has the same length.
    pub fn period_before(self, window: Span) -> Span {
        let [first, last] = [window.start, window.end].map(|at| self.date(at));
        let midnight = |day: NaiveDate| self.days(day, 1).start;
        let is_whole_days = midnight(first) == window.start && midnight(last) == window.end;
        let start_day = if !is_whole_days {
            None
        } else if first.day() == 1 && last.day() == 1 {
            let months =
                (last.year() - first.year()) * 12 + last.month0() as i32 - first.month0() as i32;
            let months = u32::try_from(months).ok();
            months.and_then(|months| first.checked_sub_months(Months::new(months)))
        } else {
            first.checked_sub_signed(last - first)
        };
        let start = start_day.map_or(window.start - window.len(), midnight);
        Span::new(start.max(UnixMs::EPOCH), window.start)
    }

    /// Returns the span of `count` whole days that starts at the midnight which begins `first`.
    pub fn days(self, first: NaiveDate, count: u64) -> Span {
        let midnight = |day: NaiveDate| self.instant(day.and_time(NaiveTime::MIN));
        let end = first.checked_add_days(Days::new(count));
        Span::new(midnight(first), end.map_or(UnixMs::NEVER, midnight))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_is_as_long_as_its_zone_makes_it() {
        for (zone, day, hours) in [
            ("Europe/Oslo", "2026-03-29", 23),
            ("Europe/Oslo", "2026-10-25", 25),
            ("Asia/Kolkata", "2026-10-25", 24),
            // Midnight does not occur on this day.
            ("America/Santiago", "2025-09-07", 23),
        ] {
            let span = Zone::named(zone).unwrap().days(day.parse().unwrap(), 1);
            assert_eq!(span.len(), Millis::seconds(hours * 3600), "{zone} {day}");
        }
    }
}
