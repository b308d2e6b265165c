use chrono::{
    DateTime, Datelike, Days, FixedOffset, Local, Months, NaiveDate, NaiveDateTime, NaiveTime,
    TimeDelta,
};

use super::{Millis, Span, UnixMs};

/// The zone of days, weeks and displayed times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Zone {
    /// `TZ`, else the system's.
    #[default]
    Local,
    Named(&'static tz::TimeZone),
}

impl Zone {
    /// From the system's rules: built-in ones would go stale, and double the cost of each hook.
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

    /// A time that occurs twice is the first; one that the clocks skip is the end of the gap.
    pub fn instant(self, local: NaiveDateTime) -> UnixMs {
        let first = |local: NaiveDateTime| {
            let as_utc = UnixMs(local.and_utc().timestamp_millis());
            let under_offset_of = |near: UnixMs| {
                as_utc - Millis::seconds(self.local(near).offset().local_minus_utc().into())
            };
            let candidates = [as_utc - Millis::DAY, as_utc + Millis::DAY].map(under_offset_of);
            candidates.into_iter().filter(|at| under_offset_of(*at) == *at).min()
        };
        let minutes = (0..=24 * 60).filter_map(|m| local.checked_add_signed(TimeDelta::minutes(m)));
        minutes.filter_map(first).next().unwrap_or(UnixMs::NEVER)
    }

    pub fn date(self, at: UnixMs) -> NaiveDate {
        self.local(at).date_naive()
    }

    /// As many months or days before a window as it has, or else as long a time.
    pub fn period_before(self, window: Span) -> Span {
        let [first, last] = [window.start, window.end].map(|at| self.date(at));
        let midnight = |day: NaiveDate| self.days(day, 1).start;
        let months = u32::try_from(
            (last.year() - first.year()) * 12 + last.month0() as i32 - first.month0() as i32,
        )
        .ok();
        let start = match (first.day(), last.day()) {
            _ if [midnight(first), midnight(last)] != [window.start, window.end] => None,
            (1, 1) => months.and_then(|months| first.checked_sub_months(Months::new(months))),
            _ => first.checked_sub_signed(last - first),
        };
        Span::new(
            start.map_or(window.start - window.len(), midnight).max(UnixMs::EPOCH),
            window.start,
        )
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
