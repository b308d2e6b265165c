//! Parses times as Slurm's users type them. A time is local unless it has a UTC offset.

use chrono::{DateTime, Datelike, Days, NaiveDate, NaiveTime, Weekday};

use crate::config::BadArgument;
use crate::model::breakdown::CalendarUnit;
use crate::model::{Millis, Span, UnixMs, Zone};

pub fn instant(text: &str, now: UnixMs, zone: Zone) -> Result<UnixMs, BadArgument> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    let exact = DateTime::parse_from_rfc3339(text).ok().map(|at| UnixMs(at.timestamp_millis()));
    let at = exact.or_else(|| relative(&lower, now)).or_else(|| {
        local(&lower, zone.date(now)).map(|(day, time)| zone.instant(day.and_time(time)))
    });
    at.map(|at| at.clamp(UnixMs::EPOCH, UnixMs::NEVER)).ok_or_else(|| {
        for (flag, span) in [("month", month(text, zone)), ("week", week(text, zone))] {
            if span.is_ok() {
                let advice = format!("give `--{flag} {text}`, or a day such as 2026-03-01");
                return BadArgument(format!("{text:?} is a whole {flag}, not a time: {advice}"));
            }
        }
        BadArgument(format!(
            "cannot read {text:?} as a time: write 2026-03-01, 2026-03-01T14:00, 03/01 (month \
             first), 14:00, today, now-7days or 7d"
        ))
    })
}

/// Parses `now`, `now-7days` and `now+90`, and also `7d`, which means seven days ago.
fn relative(text: &str, now: UnixMs) -> Option<UnixMs> {
    let Some(offset) = text.strip_prefix("now") else {
        // A bare number could be a date, so the unit is required here.
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        return Some(now - length(text)?);
    };
    if offset.is_empty() {
        return Some(now);
    }
    match offset.split_at_checked(1)? {
        ("-", rest) => Some(now - length(rest)?),
        ("+", rest) => Some(now + length(rest)?),
        _ => None,
    }
}

/// Parses a number and the start of a unit's name, such as `7d`. The default unit is seconds.
fn length(text: &str) -> Option<Millis> {
    const UNITS: [(&str, i64); 5] =
        [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    let (count, unit) = text.split_at(digits);
    let (_, seconds) = UNITS.iter().find(|(name, _)| name.starts_with(unit.trim()))?;
    Some(Millis::seconds(count.parse::<i64>().ok()?.checked_mul(*seconds)?))
}

/// Parses a date, a time of day, or both. A date alone means midnight, and a time alone today.
fn local(text: &str, today: NaiveDate) -> Option<(NaiveDate, NaiveTime)> {
    let both = text
        .match_indices(['t', ' ', '-'])
        .find_map(|(at, _)| date(&text[..at], today).zip(time(&text[at + 1..])));
    both.or_else(|| Some((date(text, today)?, NaiveTime::MIN)))
        .or_else(|| Some((today, time(text)?)))
}

fn date(text: &str, today: NaiveDate) -> Option<NaiveDate> {
    let parse = |text: &str, format: &str| {
        NaiveDate::parse_from_str(text, format).ok().filter(|day| day.year() >= 1970)
    };
    let is_compact = text.bytes().all(|c| c.is_ascii_digit());
    let in_year = |year: i32| match text.len() {
        4 if is_compact => parse(&format!("{year} {text}"), "%Y %m%d"),
        _ => parse(&format!("{year} {text}"), "%Y %m/%d"),
    };
    match text {
        "today" => Some(today),
        "yesterday" => today.pred_opt(),
        "tomorrow" => today.succ_opt(),
        _ if is_compact && text.len() == 6 => parse(text, "%m%d%y"),
        // A date without a year is the latest such day up to and including tomorrow.
        _ => ["%Y-%m-%d", "%m/%d/%y", "%m/%d/%Y"]
            .iter()
            .find_map(|format| parse(text, format))
            .or_else(|| {
                in_year(today.year())
                    .filter(|day| *day <= today + Days::new(1))
                    .or_else(|| in_year(today.year() - 1))
            }),
    }
}

fn time(text: &str) -> Option<NaiveTime> {
    match text {
        "midnight" => Some(NaiveTime::MIN),
        "noon" => NaiveTime::from_hms_opt(12, 0, 0),
        _ => ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"]
            .iter()
            .find_map(|format| NaiveTime::parse_from_str(text, format).ok()),
    }
}

/// The start and the end of a window. Each is None if the user did not give it.
#[derive(Clone, Copy)]
pub struct WindowBounds {
    pub since: Option<UnixMs>,
    pub until: Option<UnixMs>,
}

impl From<Span> for WindowBounds {
    fn from(span: Span) -> Self {
        Self { since: Some(span.start), until: Some(span.end) }
    }
}

/// Parses `--since` and `--until`.
pub fn window_bounds(
    since: Option<&str>,
    until: Option<&str>,
    now: UnixMs,
    zone: Zone,
) -> Result<WindowBounds, BadArgument> {
    let read = |text: Option<&str>| text.map(|text| instant(text, now, zone)).transpose();
    match (read(since)?, read(until)?) {
        (Some(start), Some(end)) if end < start => Err(BadArgument(format!(
            "--until {} is before --since {}: swap them",
            until.unwrap_or_default(),
            since.unwrap_or_default()
        ))),
        (since, until) => Ok(WindowBounds { since, until }),
    }
}

/// Returns the window of a report. `named` is the `--week` flag: `Some(None)` is the flag without a
/// value, which means this week. With no flags at all, the window is last week.
pub fn report_window(
    named: Option<Option<&str>>,
    bounds: WindowBounds,
    now: UnixMs,
    zone: Zone,
) -> Result<Span, BadArgument> {
    let today = zone.date(now);
    if let Some(name) = named {
        return match name {
            Some(name) => week(name, zone),
            None => Ok(week_of(today, zone)),
        };
    }
    Ok(match (bounds.since, bounds.until) {
        (None, None) => week_of(today - Days::new(7), zone),
        (Some(since), until) => Span::new(since, until.unwrap_or(UnixMs::NEVER)),
        (None, Some(until)) => Span::new(until.min(now) - Millis(7 * Millis::DAY.0), until),
    })
}

/// Returns the ISO week, from Monday to Monday, that contains a day.
fn week_of(day: NaiveDate, zone: Zone) -> Span {
    zone.days(day.week(Weekday::Mon).first_day(), 7)
}

pub fn week(text: &str, zone: Zone) -> Result<Span, BadArgument> {
    let upper = text.trim().to_ascii_uppercase();
    let monday = upper.split_once('W').and_then(|(year, week)| {
        let year =
            year.trim_end_matches('-').parse().ok().filter(|year| (1970..9999).contains(year))?;
        NaiveDate::from_isoywd_opt(year, week.parse().ok()?, Weekday::Mon)
    });
    monday.map(|day| week_of(day, zone)).ok_or_else(|| {
        BadArgument(format!("cannot read {text:?} as an ISO week: write one such as 2026-W09"))
    })
}

pub fn month(text: &str, zone: Zone) -> Result<Span, BadArgument> {
    let first = NaiveDate::parse_from_str(&format!("{}-01", text.trim()), "%Y-%m-%d").ok();
    let first = first.filter(|day| (1970..9999).contains(&day.year())).ok_or_else(|| {
        BadArgument(format!("cannot read {text:?} as a month: write one such as 2026-03"))
    })?;
    Ok(CalendarUnit::Month.containing(zone.days(first, 1).start, zone))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn oslo() -> Zone {
        Zone::named("Europe/Oslo").unwrap()
    }

    fn show(at: UnixMs) -> String {
        oslo().local(at).format("%y-%m-%d %T").to_string()
    }

    #[test]
    fn slurms_spellings_are_read_in_the_local_zone() {
        let now = instant("2026-03-10T15:30:00+01:00", UnixMs::EPOCH, oslo()).unwrap();
        for (text, expected) in [
            ("2026-03-01", "26-03-01 00:00:00"),
            ("2026-03-01T14:05", "26-03-01 14:05:00"),
            ("2026-03-01 14:05:09", "26-03-01 14:05:09"),
            ("2026-03-01T14:05:09Z", "26-03-01 15:05:09"),
            ("03/01", "26-03-01 00:00:00"),
            ("12/24", "25-12-24 00:00:00"),
            ("03/01/25-08:00", "25-03-01 08:00:00"),
            ("0301", "26-03-01 00:00:00"),
            ("030124", "24-03-01 00:00:00"),
            ("2:15PM", "26-03-10 14:15:00"),
            ("Noon", "26-03-10 12:00:00"),
            ("today", "26-03-10 00:00:00"),
            ("midnight", "26-03-10 00:00:00"),
            ("yesterday", "26-03-09 00:00:00"),
            ("now", "26-03-10 15:30:00"),
            ("now-90", "26-03-10 15:28:30"),
            ("now-7days", "26-03-03 15:30:00"),
            ("now+1hour", "26-03-10 16:30:00"),
            ("2w", "26-02-24 15:30:00"),
            ("2026-03-29T02:30", "26-03-29 03:00:00"),
        ] {
            assert_eq!(show(instant(text, now, oslo()).unwrap()), expected, "{text}");
        }
        for text in [
            "",
            "soon",
            "2026-02-30",
            "24/12",
            "26-03-01",
            "now-1month",
            "7",
            "nowé",
            "now-99999999999999999999d",
        ] {
            assert!(instant(text, now, oslo()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_month_is_local_and_is_no_time() {
        for (text, start, hours) in [
            ("2026-03", "26-03-01 00:00:00", 31 * 24 - 1),
            ("2026-10", "26-10-01 00:00:00", 31 * 24 + 1),
            ("2028-2", "28-02-01 00:00:00", 29 * 24),
        ] {
            let span = month(text, oslo()).unwrap();
            assert_eq!((show(span.start), span.len().0), (start.into(), hours * Millis::HOUR.0));
            let error = instant(text, UnixMs::EPOCH, oslo()).unwrap_err().to_string();
            assert!(error.contains(&format!("`--month {text}`")), "{error}");
        }
        for text in ["", "2026", "2026-13", "26-03", "2026-03-01", "November"] {
            assert!(month(text, oslo()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_week_is_iso_and_local() {
        let span = week("2026-w13", oslo()).unwrap();
        assert_eq!(
            (show(span.start), span.len()),
            ("26-03-23 00:00:00".into(), Millis::seconds(167 * 3600))
        );
        assert!(week("2025-W53", oslo()).is_err());
    }
}
