//! A value with its unit, and how each format writes it.
//!
//! Text from users is escaped, so that it cannot act on a terminal or a spreadsheet.

use std::cmp::Ordering;

use anstyle::AnsiColor;
use chrono::SecondsFormat;
use rust_decimal::Decimal;
use serde_json::Value;

use super::units::{Unit, decimal_with_commas, slurm_duration};
use crate::model::{Celsius, Mib, Millis, UnixMs, Zone};
use crate::slurm::hostlist;

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Cell {
    Text(String),
    /// An id such as `123_4`, after the numbers in it by which it sorts.
    Id(Vec<u32>, String),
    /// A table shows these as a hostlist, such as `gpu[1-4]`.
    Names(Vec<String>),
    /// A table shows these in full, with commas between them.
    Texts(Vec<String>),
    Indexes(Vec<u32>),
    Count(i64),
    Fraction(f64),
    Money(f64),
    /// A price or an amount on a bill. Tables and CSV give each of its decimals.
    Exact(Decimal),
    /// GPU time that JSON and CSV give in hours. It comes from [`Millis::to_hours`].
    GpuHours(Decimal),
    Flag(bool),
    Percent(f64),
    Duration(Millis),
    /// A duration that a table shows in whole minutes, to save room.
    Minutes(Millis),
    GpuTime(Millis),
    /// A sum of GPU time where nothing was measured. It is 0 in JSON and CSV, and `-` in a table.
    NoGpuTime,
    Memory(Mib),
    MibPerSecond(f64),
    Joules(f64),
    Watts(f64),
    Temperature(Celsius),
    Instant(UnixMs),
    /// A table shows only the time of day or the date, whichever matters as seen from `now`.
    ShortInstant {
        at: UnixMs,
        now: UnixMs,
    },
    /// A node's GPUs, with one letter for each.
    Map(String),
    /// Nothing belongs here, which is not the same as unknown.
    Blank,
}

/// True for characters that move the cursor, start an escape code or reorder a line.
fn affects_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    text.chars()
        .map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

#[derive(Clone, Copy)]
pub enum SortDirection {
    Ascending,
    Descending,
}

/// Escapes the characters that a terminal would act on instead of displaying.
pub fn escape_control(text: &str) -> String {
    escape(text, affects_terminal)
}

impl Cell {
    pub fn text(text: &Option<String>) -> Option<Self> {
        text.clone().map(Self::Text)
    }

    pub fn word(word: Option<&str>) -> Option<Self> {
        word.map(|word| Self::Text(word.to_owned()))
    }

    pub fn count(count: Option<u32>) -> Option<Self> {
        count.map(|count| Self::Count(count.into()))
    }

    pub fn id(text: &str) -> Option<Self> {
        let numbers =
            text.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok());
        Some(Self::Id(numbers.collect(), text.to_owned()))
    }

    pub fn is_number(&self) -> bool {
        !matches!(
            self,
            Self::Text(_)
                | Self::Id(..)
                | Self::Names(_)
                | Self::Texts(_)
                | Self::Indexes(_)
                | Self::Flag(_)
                | Self::Instant(_)
                | Self::ShortInstant { .. }
                | Self::Map(_)
        )
    }

    /// Adds colour to the cell's text in a table.
    pub fn paint(&self, text: String) -> String {
        let painted =
            |text: &str, colour: AnsiColor| format!("{0}{text}{0:#}", colour.on_default());
        match self {
            Self::Map(_) => text
                .chars()
                .map(|letter| match letter {
                    '.' => painted(".", AnsiColor::Green),
                    '0' => painted("0", AnsiColor::Yellow),
                    '!' => painted("!", AnsiColor::Red),
                    other => other.to_string(),
                })
                .collect(),
            _ => text,
        }
    }

    /// Compares two values for sorting. Unknown values come last in either direction.
    pub fn order(a: Option<&Self>, b: Option<&Self>, direction: SortDirection) -> Ordering {
        match [a, b].map(|cell| cell.filter(|cell| **cell != Self::NoGpuTime)) {
            [Some(a), Some(b)] => {
                let ascending = a.partial_cmp(b).unwrap_or(Ordering::Equal);
                match direction {
                    SortDirection::Ascending => ascending,
                    SortDirection::Descending => ascending.reverse(),
                }
            }
            [a, b] => a.is_none().cmp(&b.is_none()),
        }
    }

    pub fn json(&self, zone: Zone) -> Value {
        let number = |value: f64| match (value * 1e6).round() / 1e6 {
            whole if whole.fract() == 0.0 => Value::from(whole as i64),
            value => value.into(),
        };
        match self {
            Self::Text(text) | Self::Id(_, text) | Self::Map(text) => text.as_str().into(),
            Self::Blank => Value::Null,
            Self::Names(names) | Self::Texts(names) => names.clone().into(),
            Self::Indexes(indexes) => indexes.clone().into(),
            Self::Count(count) | Self::Memory(Mib(count)) | Self::Temperature(Celsius(count)) => {
                (*count).into()
            }
            Self::Flag(flag) => (*flag).into(),
            Self::Fraction(value) | Self::Joules(value) | Self::Money(value) => number(*value),
            Self::Exact(value) | Self::GpuHours(value) => {
                value.normalize().to_string().parse().unwrap_or_default()
            }
            Self::Percent(value) | Self::Watts(value) | Self::MibPerSecond(value) => {
                number((value * 1000.0).round() / 1000.0)
            }
            Self::Duration(time) | Self::Minutes(time) | Self::GpuTime(time) => {
                number(time.as_seconds())
            }
            Self::NoGpuTime => 0.into(),
            Self::Instant(at) | Self::ShortInstant { at, .. } => {
                zone.local(*at).to_rfc3339_opts(SecondsFormat::AutoSi, false).into()
            }
        }
    }

    fn raw(&self, zone: Zone) -> String {
        if let Self::Exact(value) | Self::GpuHours(value) = self {
            return value.to_string();
        }
        match self.json(zone) {
            Value::String(text) => text,
            Value::Array(items) => items
                .iter()
                .map(|item| item.as_str().map_or(item.to_string(), str::to_owned))
                .collect::<Vec<String>>()
                .join(","),
            other => other.to_string(),
        }
    }

    pub fn csv(&self, zone: Zone) -> String {
        let text = escape(&self.raw(zone), |c| affects_terminal(c) && !matches!(c, '\n' | '\t'));
        // A spreadsheet runs text that starts with one of these as a formula.
        let is_formula = !self.is_number() && text.trim_start().starts_with(['=', '+', '-', '@']);
        if is_formula { format!("'{text}") } else { text }
    }

    pub fn parsable(&self, zone: Zone, delimiter: &str) -> String {
        escape_control(&self.raw(zone)).replace(delimiter, &delimiter.escape_unicode().to_string())
    }

    /// Formats the values of a table's column, all in the same unit.
    pub fn column_texts(cells: &[Option<Self>], zone: Zone) -> Vec<String> {
        let mut max_memory = Mib(0);
        let mut max_joules = 0.0_f64;
        for cell in cells.iter().flatten() {
            match cell {
                Self::Memory(memory) => max_memory = max_memory.max(*memory),
                Self::Joules(joules) => max_joules = max_joules.max(*joules),
                _ => {}
            }
        }
        let text = |cell: &Option<Self>| match cell {
            Some(Self::GpuTime(time)) => Self::gpu_hours(*time),
            Some(Self::Memory(memory)) => Unit::for_memory(max_memory).format(memory.0 as f64),
            Some(Self::Joules(joules)) => Unit::for_energy(max_joules).format(*joules),
            Some(cell) => cell.human(zone),
            None => "-".to_owned(),
        };
        cells.iter().map(text).collect()
    }

    /// Formats GPU time in hours, as every table does. It is for the total of such a column.
    pub fn gpu_hours(time: Millis) -> String {
        Unit::GPU_HOURS.format(time.as_seconds())
    }

    /// Like [`Cell::human`], with `-` for an unknown value.
    pub fn shown(cell: Option<Self>, zone: Zone) -> String {
        cell.map_or("-".to_owned(), |cell| cell.human(zone))
    }

    /// Formats a value that stands alone, in the unit that suits it.
    pub fn human(&self, zone: Zone) -> String {
        match self {
            Self::Text(text) | Self::Id(_, text) | Self::Map(text) => escape_control(text),
            Self::Blank => String::new(),
            Self::ShortInstant { at, now } => {
                let format = if zone.date(*at) == zone.date(*now) {
                    "%H:%M"
                } else if at < now {
                    "%b%d"
                } else {
                    "%b%d %H:%M"
                };
                zone.local(*at).format(format).to_string()
            }
            Self::Names(names) if names.is_empty() => "-".to_owned(),
            Self::Texts(texts) => escape_control(&texts.join(",")),
            Self::Names(names) => escape_control(&hostlist::compress(names)),
            Self::Indexes(indexes) if indexes.is_empty() => "-".to_owned(),
            Self::Indexes(indexes) => {
                hostlist::ranges(&indexes.iter().map(u32::to_string).collect::<Vec<String>>())
            }
            Self::Count(count) => count.to_string(),
            Self::Fraction(value) => ((value * 100.0).round() / 100.0).to_string(),
            Self::Money(value) => {
                let text = format!("{value:.2}");
                text.parse().map_or(text, decimal_with_commas)
            }
            Self::Exact(value) => decimal_with_commas(*value),
            Self::GpuHours(hours) if !hours.is_zero() && hours.round_dp(2).is_zero() => {
                "<0.01".to_owned()
            }
            Self::GpuHours(hours) => {
                let mut rounded = *hours;
                rounded.rescale(2);
                decimal_with_commas(rounded)
            }
            Self::Flag(flag) => if *flag { "yes" } else { "no" }.to_owned(),
            // A small value must not be rounded to 0%.
            Self::Percent(value) if 0.0 < *value && *value < 0.5 => "<1%".to_owned(),
            Self::Percent(value) => format!("{value:.0}%"),
            Self::Duration(time) => slurm_duration(*time),
            Self::Minutes(time) => Unit::MINUTES.format(time.as_seconds()),
            Self::GpuTime(time) => Unit::for_time(*time).format(time.as_seconds()),
            Self::NoGpuTime => "-".to_owned(),
            Self::Memory(memory) => Unit::for_memory(*memory).format(memory.0 as f64),
            Self::Joules(joules) => Unit::for_energy(*joules).format(*joules),
            Self::MibPerSecond(rate) => {
                format!("{}/s", Unit::for_memory(Mib(*rate as i64)).format(*rate))
            }
            Self::Watts(watts) => format!("{watts:.0}W"),
            Self::Temperature(degrees) => format!("{degrees}C"),
            Self::Instant(at) => zone.local(*at).format("%Y-%m-%d %H:%M").to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utc() -> Zone {
        Zone::named("UTC").unwrap()
    }

    #[test]
    fn a_name_stays_text_in_every_format() {
        let name = Cell::Text("=1|学\n\u{1b}[31m\u{202e}".into());
        assert_eq!(name.human(utc()), r"=1|学\n\u{1b}[31m\u{202e}");
        assert_eq!(name.csv(utc()), "'=1|学\n\\u{1b}[31m\\u{202e}");
        assert_eq!(name.parsable(utc(), "|"), r"=1\u{7c}学\n\u{1b}[31m\u{202e}");
    }

    #[test]
    fn a_column_has_one_unit_and_never_rounds_to_zero() {
        let time = |seconds| Cell::GpuTime(Millis::seconds(seconds));
        let memory = |mib| Cell::Memory(Mib(mib));
        for (cells, expected) in [
            ([time(0), time(1), time(96)], ["0h", "<0.01h", "0.03h"]),
            ([time(36_000), time(3_603_600), time(427_914_000)], ["10.0h", "1,001h", "118,865h"]),
            ([memory(0), memory(3), memory(900)], ["0M", "3M", "900M"]),
            ([memory(3), memory(512), memory(2_097_152)], ["<0.1G", "0.5G", "2,048G"]),
            ([3600.0, 1.8e6, 7.2e6].map(Cell::Joules), ["<0.1kWh", "0.5kWh", "2.0kWh"]),
        ] {
            assert_eq!(Cell::column_texts(&cells.map(Some), utc()), expected);
        }
    }

    #[test]
    fn amounts_are_short_for_people_and_whole_for_programs() {
        for (cell, human, json) in [
            (Cell::GpuTime(Millis(4250)), "4.2s", "4.25"),
            (Cell::GpuTime(Millis(5_400_000)), "1.5h", "5400"),
            (Cell::NoGpuTime, "-", "0"),
            (Cell::Exact(Decimal::new(123_450, 2)), "1,234.50", "1234.5"),
            (Cell::GpuHours(Millis(6_000_000).to_hours()), "1.67", "1.666667"),
            (Cell::GpuHours(Millis(3600).to_hours()), "<0.01", "0.001"),
            (Cell::Percent(0.2), "<1%", "0.2"),
            (Cell::Duration(Millis::seconds(661_055)), "7-15:37:35", "661055"),
            (Cell::Memory(Mib(61_440)), "60.0G", "61440"),
            (Cell::Joules(7.2e6), "2.0kWh", "7200000"),
            (Cell::Instant(UnixMs(1500)), "1970-01-01 00:00", "\"1970-01-01T00:00:01.500+00:00\""),
        ] {
            assert_eq!(
                (cell.human(utc()).as_str(), cell.json(utc()).to_string().as_str()),
                (human, json)
            );
        }
    }
}
