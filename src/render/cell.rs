//! A value with its unit, and how each format writes it. Users' text stays text in all of them.

use std::cmp::Ordering;

use anstyle::AnsiColor;
use chrono::SecondsFormat;
use serde_json::Value;

use crate::model::{Celsius, Mib, Millis, UnixMs, Zone};
use crate::slurm::hostlist;

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Cell {
    Text(String),
    /// Text that sorts by its numbers.
    Id(Vec<u32>, String),
    Names(Vec<String>),
    /// Unlike names, they make no hostlist.
    Texts(Vec<String>),
    Indexes(Vec<u32>),
    Count(i64),
    Fraction(f64),
    Money(f64),
    Flag(bool),
    Percent(f64),
    Duration(Millis),
    GpuTime(Millis),
    /// A sum over no measured time: 0 in the books, and nothing to show.
    NoGpuTime,
    Memory(Mib),
    Joules(f64),
    Watts(f64),
    Temperature(Celsius),
    Instant(UnixMs),
    /// An instant, and now: a table shows only its hour or its day.
    Near(UnixMs, UnixMs),
    /// A letter for each GPU.
    Map(String),
    /// Nothing belongs here, which is not the same as unknown.
    Blank,
}

/// True for characters that move the cursor, start an escape code or reorder a line.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, special: impl Fn(char) -> bool) -> String {
    text.chars()
        .map(|c| if special(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Text that a terminal only displays.
pub fn escape_control(text: &str) -> String {
    escape(text, is_active)
}

/// In the largest unit that it reaches.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let (size, unit) = units.iter().rfind(|(size, _)| value >= *size).unwrap_or(&units[0]);
    let value = value / size;
    format!(
        "{value:.*}{unit}",
        usize::from(value < 99.95 && value != 0.0 && (*size > 1.0 || value < 9.95))
    )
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
                | Self::Near(..)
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

    /// What is unknown comes last in either direction.
    pub fn order(a: Option<&Self>, b: Option<&Self>, descending: bool) -> Ordering {
        match [a, b].map(|cell| cell.filter(|cell| **cell != Self::NoGpuTime)) {
            [Some(a), Some(b)] => if descending { b.partial_cmp(a) } else { a.partial_cmp(b) }
                .unwrap_or(Ordering::Equal),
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
            Self::Percent(value) | Self::Watts(value) => number((value * 1000.0).round() / 1000.0),
            Self::Duration(time) | Self::GpuTime(time) => number(time.as_seconds()),
            Self::NoGpuTime => 0.into(),
            Self::Instant(at) | Self::Near(at, _) => {
                zone.local(*at).to_rfc3339_opts(SecondsFormat::AutoSi, false).into()
            }
        }
    }

    fn raw(&self, zone: Zone) -> String {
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
        let text = escape(&self.raw(zone), |c| is_active(c) && !matches!(c, '\n' | '\t'));
        // A spreadsheet would run it as a formula.
        let formula = !self.is_number() && text.trim_start().starts_with(['=', '+', '-', '@']);
        if formula { format!("'{text}") } else { text }
    }

    pub fn parsable(&self, zone: Zone, delimiter: &str) -> String {
        escape_control(&self.raw(zone)).replace(delimiter, &delimiter.escape_unicode().to_string())
    }

    pub fn shown(cell: Option<Self>, zone: Zone) -> String {
        cell.map_or("-".to_owned(), |cell| cell.human(zone))
    }

    pub fn human(&self, zone: Zone) -> String {
        match self {
            Self::Text(text) | Self::Id(_, text) | Self::Map(text) => escape_control(text),
            Self::Blank => String::new(),
            Self::Near(at, now) => zone
                .local(*at)
                .format(if zone.date(*at) == zone.date(*now) {
                    "%H:%M"
                } else if at < now {
                    "%b%d"
                } else {
                    "%b%d %H:%M"
                })
                .to_string(),
            Self::Names(names) if names.is_empty() => "-".to_owned(),
            Self::Texts(texts) => escape_control(&texts.join(",")),
            Self::Names(names) => escape_control(&hostlist::compress(names)),
            Self::Indexes(indexes) if indexes.is_empty() => "-".to_owned(),
            Self::Indexes(indexes) => {
                hostlist::ranges(&indexes.iter().map(u32::to_string).collect::<Vec<String>>())
            }
            Self::Count(count) => count.to_string(),
            Self::Fraction(value) => ((value * 100.0).round() / 100.0).to_string(),
            Self::Money(value) => format!("{value:.2}"),
            Self::Flag(flag) => if *flag { "yes" } else { "no" }.to_owned(),
            // A little is not none.
            Self::Percent(value) if 0.0 < *value && *value < 0.5 => "<1%".to_owned(),
            Self::Percent(value) => format!("{value:.0}%"),
            Self::Duration(time) => {
                let seconds = (time.0 + 500) / 1000;
                let clock = format!(
                    "{:02}:{:02}:{:02}",
                    seconds / 3600 % 24,
                    seconds / 60 % 60,
                    seconds % 60
                );
                if seconds < 86_400 { clock } else { format!("{}-{clock}", seconds / 86_400) }
            }
            Self::GpuTime(time) => {
                scaled(time.as_seconds(), &[(1.0, "s"), (60.0, "m"), (3600.0, "h")])
            }
            Self::NoGpuTime => "-".to_owned(),
            Self::Memory(Mib(mib)) if *mib < 1024 => format!("{mib}M"),
            Self::Memory(Mib(mib)) => scaled(*mib as f64, &[(1024.0, "G"), (1_048_576.0, "T")]),
            Self::Joules(joules) => {
                scaled(joules / 3600.0, &[(1.0, "Wh"), (1e3, "kWh"), (1e6, "MWh")])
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
    fn amounts_are_short_for_people_and_whole_for_programs() {
        for (cell, human, json) in [
            (Cell::GpuTime(Millis(4250)), "4.2s", "4.25"),
            (Cell::GpuTime(Millis(5_400_000)), "1.5h", "5400"),
            (Cell::NoGpuTime, "-", "0"),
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
