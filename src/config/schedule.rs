//! The schedule of reports, written as in a crontab. This module does no I/O and reads no clock.
//!
//! The `cron` crate's syntax differs from crontab's, so this module translates. The crate wants a
//! field for seconds, counts weekdays from 1, needs both day fields to match, and skips or repeats
//! a time when the clocks change.

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use cron::TimeUnitSpec;
use serde::Deserialize;

use crate::model::{Span, UnixMs, Zone};

const WEEKDAYS: [&str; 8] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// A schedule fires whenever any of its parts fires. With no parts, it never fires.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Schedule(Vec<cron::Schedule>);

impl Schedule {
    /// Returns a text that is equal for equal schedules.
    pub fn key(&self) -> String {
        self.0.iter().map(ToString::to_string).collect::<Vec<String>>().join("; ")
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self::parse("0 7 * * 1").expect("a valid schedule")
    }
}

impl TryFrom<String> for Schedule {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or(
            "this schedule cannot be read, or is never due: give crontab's five fields, such as \
             \"0 7 * * mon\", or \"never\"",
        )
    }
}

/// Expands crontab's weekday field into a list of names, such as `mon,tue`.
fn weekdays(field: &str) -> Option<String> {
    let number = |day: &str| {
        WEEKDAYS
            .iter()
            .position(|name| day.starts_with(name))
            .or_else(|| day.parse().ok().filter(|n| *n <= 7))
    };
    let mut names = Vec::new();
    for item in field.split(',') {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let (first, last) =
            if range == "*" { ("0", "7") } else { range.split_once('-').unwrap_or((range, range)) };
        let (first, last) = (number(first)?, number(last)?);
        let last = if last == 0 && first > 0 { 7 } else { last };
        let step: usize = step.parse().ok().filter(|step| *step > 0)?;
        names.extend(WEEKDAYS.get(first..=last)?.iter().step_by(step).copied());
    }
    Some(names.join(","))
}

impl Schedule {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let text = match text.as_str() {
            "never" => return Some(Self(Vec::new())),
            "@hourly" => "0 * * * *",
            "@daily" | "@midnight" => "0 0 * * *",
            "@weekly" => "0 0 * * 0",
            "@monthly" => "0 0 1 * *",
            "@yearly" | "@annually" => "0 0 1 1 *",
            fields => fields,
        };
        let [minute, hour, day, month, weekday] =
            text.split_whitespace().collect::<Vec<&str>>()[..]
        else {
            return None;
        };
        let names = weekdays(weekday)?;
        // If both day fields are restricted, crontab fires when either of them matches.
        let matches_either_day = !day.starts_with('*') && !weekday.starts_with('*');
        let days = if matches_either_day {
            vec![(day, "*"), ("*", names.as_str())]
        } else {
            vec![(day, names.as_str())]
        };
        let parts = days.into_iter().map(|(day, weekday)| {
            format!("0 {minute} {hour} {day} {month} {weekday}").parse().ok()
        });
        Some(Self(parts.collect::<Option<_>>()?))
            .filter(|schedule| schedule.after(NaiveDateTime::default()).is_some())
    }

    /// Returns the first firing after a local time. Local times are treated as UTC here, so that a
    /// change of the clocks neither skips nor repeats a firing.
    fn after(&self, local: NaiveDateTime) -> Option<NaiveDateTime> {
        self.0
            .iter()
            .filter_map(|part| part.after(&local.and_utc()).next())
            .min()
            .map(|at: DateTime<Utc>| at.naive_utc())
    }

    /// Returns the first firing after a moment, and the window that its report covers. The window
    /// is the whole days since the previous firing. If the schedule fires several times a day, it
    /// is the exact time since the previous firing.
    pub fn next(&self, after: UnixMs, zone: Zone) -> Option<(UnixMs, Span)> {
        let mut times = std::iter::successors(Some(zone.local(after).naive_local()), |local| {
            self.after(*local)
        })
        .skip(1);
        let local = times.find(|local| zone.instant(*local) > after)?;
        let just_before = (local - TimeDelta::milliseconds(1)).and_utc();
        let earlier = |part: &cron::Schedule| {
            part.after(&just_before)
                .rev()
                .find(|at| zone.instant(at.naive_utc()) < zone.instant(local))
        };
        let before = self.0.iter().filter_map(earlier).max()?.naive_utc();
        let is_daily = self.0.iter().all(|part| part.hours().count() * part.minutes().count() == 1);
        let boundary = |local: NaiveDateTime| {
            if is_daily { zone.days(local.date(), 1).start } else { zone.instant(local) }
        };
        Some((zone.instant(local), Span::new(boundary(before), boundary(local))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firings(text: &str, from: &str, count: usize) -> Vec<(UnixMs, Span)> {
        let schedule = Schedule::parse(text).unwrap();
        let zone = Zone::named("Europe/Oslo").unwrap();
        let first = schedule.next(zone.days(from.parse().unwrap(), 1).start, zone);
        std::iter::successors(first, |last| schedule.next(last.0, zone)).take(count).collect()
    }

    #[test]
    fn it_fires_as_crontab_does_and_its_windows_adjoin() {
        let zone = Zone::named("Europe/Oslo").unwrap();
        for (text, from, expected) in [
            ("0 7 * * 1", "2026-03-01", "03-02 07:00+01, 03-09 07:00+01"),
            ("0 7 * * 7", "2026-03-02", "03-08 07:00+01, 03-15 07:00+01"),
            ("0 7 * * 1-5", "2026-03-06", "03-06 07:00+01, 03-09 07:00+01"),
            ("0 0 13 * Fri", "2026-04-09", "04-10 00:00+02, 04-13 00:00+02, 04-17 00:00+02"),
            ("30 2 * * 0", "2026-03-28", "03-29 03:00+02, 04-05 02:30+02"),
            ("30 2 * * *", "2026-10-25", "10-25 02:30+02, 10-26 02:30+01"),
            (
                "0,30 * * * *",
                "2026-03-29",
                "03-29 00:30+01, 03-29 01:00+01, 03-29 01:30+01, 03-29 03:00+02, 03-29 03:30+02",
            ),
            ("@monthly", "2026-01-15", "02-01 00:00+01, 03-01 00:00+01"),
        ] {
            let all = firings(text, from, expected.split(", ").count());
            let shown: Vec<String> = all
                .iter()
                .map(|(at, _)| zone.local(*at).format("%m-%d %H:%M%:::z").to_string())
                .collect();
            assert_eq!(shown.join(", "), expected, "{text}");
            assert!(all.windows(2).all(|pair| pair[0].1.end == pair[1].1.start), "{text}: {all:?}");
        }
        assert_eq!(
            firings("0 7 * * mon", "2026-03-30", 1)[0].1,
            zone.days("2026-03-23".parse().unwrap(), 7)
        );
        for text in
            ["0 0 30 2 *", "0 7 * *", "0 0 7 * * 1", "0 7 * * 8", "0 7 * * 5-1", "61 * * * *"]
        {
            assert!(Schedule::parse(text).is_none(), "{text}");
        }
    }
}
