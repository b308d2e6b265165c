//! Parses a time in the many forms that sacct and spreadsheets write.

use anyhow::{Result, bail};
use chrono::{DateTime, Datelike, NaiveDateTime};

use crate::model::{Millis, UnixMs, Zone};
use crate::slurm::text;

const SLURM_FORMAT: &str = "%Y-%m-%dT%T";
/// Each of these is tried in place of `%T` (`%H:%M:%S`) in every format.
const CLOCK_FORMATS: [&str; 3] = ["%H:%M", "%I:%M:%S %p", "%I:%M %p"];
const OTHER_FORMATS: [&str; 7] = [
    "%Y-%m-%d %T",
    "%Y/%m/%d %T",
    "%Y-%m-%d-%T",
    "%d.%m.%Y %T",
    "%a %b %e %T %Y",
    "%d %b %Y %T",
    "%b %d %Y %T",
];

pub fn is_absent(text: &str) -> bool {
    ["", "unknown", "none", "n/a"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// A time in a dump. `first` and `last` differ for a local time in the hour that repeats when the
/// clocks go back.
#[derive(Clone, Copy, PartialEq)]
pub struct DumpTime {
    pub first: UnixMs,
    pub last: UnixMs,
    /// True if the time has no UTC offset.
    pub is_local: bool,
}

impl DumpTime {
    fn exact(at: UnixMs) -> Self {
        Self { first: at, last: at, is_local: false }
    }

    fn local(time: NaiveDateTime, zone: Zone) -> Self {
        let first = zone.instant(time);
        let offset = |at| Millis::seconds(zone.local(at).offset().local_minus_utc().into());
        let second = first + (offset(first) - offset(first + Millis::DAY));
        let repeats = second > first && zone.local(second).naive_local() == time;
        Self { first, last: if repeats { second } else { first }, is_local: true }
    }
}

/// Returns None for a word such as `Unknown`. A time without an offset is taken to be in `zone`.
pub fn parse(text: &str, zone: Zone) -> Result<Option<DumpTime>> {
    if is_absent(text) || text == "0" {
        return Ok(None);
    }
    // A shorter number may be a spreadsheet's day number, and not seconds since 1970.
    if text.len() >= 9
        && let Some(time) = text::instant(text.strip_suffix(".0").unwrap_or(text))
    {
        return Ok(Some(DumpTime::exact(time)));
    }
    let local = |format: &str| parse_local(text, format).map(|time| DumpTime::local(time, zone));
    let unambiguous = local(SLURM_FORMAT)
        .or_else(|| parse_with_offset(text).map(DumpTime::exact))
        .or_else(|| OTHER_FORMATS.into_iter().find_map(local));
    if unambiguous.is_some() {
        return Ok(unambiguous);
    }
    let month_first = ["%m/%d/%y %T", "%m/%d/%Y %T"].into_iter().find_map(local);
    let day_first = ["%d/%m/%y %T", "%d/%m/%Y %T"].into_iter().find_map(local);
    let advice = "save it again with SLURM_TIME_FORMAT=standard";
    match (month_first, day_first) {
        (Some(a), Some(b)) if a != b => {
            bail!("{text:?} could have the day or the month first: {advice}")
        }
        (None, None) => bail!("{text:?} is not a complete date and time: {advice}"),
        _ => Ok(month_first.or(day_first)),
    }
}

fn parse_local(text: &str, format: &str) -> Option<NaiveDateTime> {
    let parse = |format: &str| {
        NaiveDateTime::parse_from_str(text, format).ok().filter(|time| time.year() >= 1970)
    };
    parse(format)
        .or_else(|| CLOCK_FORMATS.iter().find_map(|clock| parse(&format.replace("%T", clock))))
}

fn parse_with_offset(text: &str) -> Option<UnixMs> {
    let time = DateTime::parse_from_str(text, "%Y-%m-%dT%T%#z")
        .or_else(|_| DateTime::parse_from_rfc3339(text));
    Some(UnixMs(time.ok()?.timestamp_millis()))
}
