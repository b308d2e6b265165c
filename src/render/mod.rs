//! Values in, text out. A view lists its columns once, and they feed the table, JSON and CSV.

mod cell;
pub mod metrics;
pub mod report;
mod table;
pub mod tui;
pub mod views;

use std::io::{self, Write};

use serde_json::{Map, Value};

pub use cell::{Cell, escape_control};
pub use table::Layout;

use crate::model::{Coverage, MissingNode, Zone};

pub struct Column<R> {
    /// The JSON field and the CSV header: a promise to scripts.
    pub key: &'static str,
    pub title: &'static str,
    pub cell: fn(&R) -> Option<Cell>,
}

impl<R> Clone for Column<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Column<R> {}

pub const fn column<R>(
    key: &'static str,
    title: &'static str,
    cell: fn(&R) -> Option<Cell>,
) -> Column<R> {
    Column { key, title, cell }
}

/// Finds a column by its key, with or without its unit, or by its title, in any case.
pub fn find<R>(columns: &[Column<R>], name: &str) -> Option<Column<R>> {
    let plain = |text: &str| text.to_ascii_lowercase().replace(['_', '-', ' '], "");
    let without_unit = |key: &'static str| key.rsplit_once('_').map_or(key, |(stem, _)| stem);
    let spellings = |column: &Column<R>| [column.key, column.title, without_unit(column.key)];
    (0..3)
        .find_map(|nth| columns.iter().find(|column| plain(spellings(column)[nth]) == plain(name)))
        .copied()
}

/// The keys, for a layout, of the columns that have something to say.
pub fn those_needed(keys: &[(&str, bool)]) -> String {
    keys.iter().filter(|(_, needed)| *needed).map(|(key, _)| *key).collect::<Vec<&str>>().join(" ")
}

const LACK: [Column<MissingNode>; 3] = [
    column("name", "NODE", |lack| Cell::word(Some(&lack.node))),
    column("cluster", "CLUSTER", |lack| Cell::word(Some(&lack.cluster))),
    column("since", "SINCE", |lack| Some(Cell::Instant(lack.since))),
];

pub fn lacking(coverage: &Coverage, zone: Zone) -> Option<String> {
    let since = Cell::Instant(coverage.lacking.iter().map(|lack| lack.since).min()?).human(zone);
    let nodes =
        Cell::Names(coverage.lacking.iter().map(|lack| lack.node.clone()).collect()).human(zone);
    Some(format!("the collector lacks records from {nodes}, at most since {since}"))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Table,
    Json,
    Csv,
    /// sacct's `-P`, with its delimiter.
    Parsable(String),
}

pub struct Printer<W> {
    pub out: W,
    pub format: Format,
    pub zone: Zone,
    pub header: bool,
    /// The terminal's width. In a pipe there is none, and no value is cut.
    pub width: Option<usize>,
    pub coverage: Coverage,
}

impl<W: Write> Printer<W> {
    pub fn object<R>(&self, columns: &[Column<R>], row: &R) -> Map<String, Value> {
        let field = |column: &Column<R>| {
            (
                column.key.to_owned(),
                (column.cell)(row).map_or(Value::Null, |cell| cell.json(self.zone)),
            )
        };
        columns.iter().map(field).collect()
    }

    pub fn objects<'a, R: 'a>(
        &self,
        columns: &[Column<R>],
        rows: impl IntoIterator<Item = &'a R>,
    ) -> Value {
        rows.into_iter().map(|row| Value::Object(self.object(columns, row))).collect()
    }

    /// Adds how old the readings are, and which nodes are lacking.
    pub fn json(&mut self, mut document: Value) -> io::Result<()> {
        document["reading_age_seconds"] =
            self.coverage.age.map_or(Value::Null, |age| Cell::Duration(age).json(self.zone));
        document["lacking_nodes"] = self.objects(&LACK, &self.coverage.lacking);
        serde_json::to_writer_pretty(&mut self.out, &document)?;
        writeln!(self.out)
    }

    /// CSV, or sacct's form.
    pub fn separated<'a, R: 'a>(
        &mut self,
        columns: &[Column<R>],
        rows: impl IntoIterator<Item = &'a R>,
    ) -> io::Result<()> {
        let header =
            self.header.then(|| columns.iter().map(|column| column.key.to_owned()).collect());
        let (format, zone) = (&self.format, self.zone);
        let field = |cell: Cell| match format {
            Format::Parsable(delimiter) => cell.parsable(zone, delimiter),
            _ => cell.csv(zone),
        };
        let line = |row: &R| {
            columns.iter().map(|column| (column.cell)(row).map(field).unwrap_or_default()).collect()
        };
        let mut lines = header.into_iter().chain(rows.into_iter().map::<Vec<String>, _>(line));
        if let Format::Parsable(delimiter) = format {
            return lines.try_for_each(|line| writeln!(self.out, "{}", line.join(delimiter)));
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        lines.try_for_each(|line| writer.write_record(line))?;
        self.out.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
    }

    /// For a view of what is still going on.
    pub fn age(&mut self) -> io::Result<()> {
        let age =
            self.coverage.age.map(|age| age.as_seconds()).filter(|age| *age >= 2.0 && self.header);
        age.map_or(Ok(()), |age| writeln!(self.out, "\nReadings are up to {age:.0} s old."))
    }

    /// A cell as a table would show it.
    pub fn show(&self, cell: Option<Cell>) -> String {
        Cell::shown(cell, self.zone)
    }

    /// A note, folded to the terminal's width.
    pub fn paragraph(&mut self, text: &str) -> io::Result<()> {
        let options = textwrap::Options::new(self.width.unwrap_or(usize::MAX))
            .initial_indent("* ")
            .subsequent_indent("  ");
        writeln!(self.out, "{}", textwrap::fill(text, options))
    }

    /// Prose, folded to the terminal's width.
    pub fn text(&mut self, text: &str) -> io::Result<()> {
        writeln!(
            self.out,
            "{}",
            textwrap::fill(&escape_control(text), self.width.unwrap_or(table::NARROW))
        )
    }

    pub fn more(&mut self, count: usize) -> io::Result<()> {
        if count == 0 { Ok(()) } else { writeln!(self.out, "and {count} more; --csv lists them") }
    }

    pub fn section(&mut self, title: &str) -> io::Result<()> {
        if self.header { writeln!(self.out, "\n{title}") } else { Ok(()) }
    }

    pub fn heading(&mut self, text: &str) -> io::Result<()> {
        let bold = anstyle::Style::new().bold();
        writeln!(self.out, "{bold}{}{bold:#}", escape_control(text))
    }
}
