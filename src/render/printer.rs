//! Writes rows and prose in the format that the user chose.

use std::io::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value};

use super::table::DEFAULT_WIDTH;
use super::{Cell, Column, column, escape_control};
use crate::model::{Coverage, MissingNode, Zone};

/// Readings that are newer than this need no note about their age.
const MIN_AGE_TO_MENTION_SECONDS: f64 = 2.0;

const MISSING_NODE_COLUMNS: [Column<MissingNode>; 3] = [
    column("name", "NODE", |missing| Cell::word(Some(&missing.node))),
    column("cluster", "CLUSTER", |missing| Cell::word(Some(&missing.cluster))),
    column("since", "SINCE", |missing| Some(Cell::Instant(missing.since))),
];

/// The warning about nodes whose records have not reached the collector, if there are any.
pub fn missing_records_warning(coverage: &Coverage, zone: Zone) -> Option<String> {
    let earliest = coverage.missing_nodes.iter().map(|missing| missing.since).min()?;
    let since = Cell::Instant(earliest).human(zone);
    let names = coverage.missing_nodes.iter().map(|missing| missing.node.clone()).collect();
    let nodes = Cell::Names(names).human(zone);
    let them = if coverage.missing_nodes.len() == 1 { "that node" } else { "those nodes" };
    Some(format!(
        "records from {nodes} have not reached the collector, starting at {since}. \
         Run `sgpu doctor` on {them} to see why"
    ))
}

/// Breaks lines only at spaces, so that a path or a flag can be copied in one piece.
pub(super) fn wrapping(width: usize) -> textwrap::Options<'static> {
    textwrap::Options::new(width)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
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
    /// If this is false, only the rows are written, with no titles and no notes.
    pub header: bool,
    /// The terminal's width. In a pipe there is none, and no value is cut.
    pub width: Option<usize>,
    pub coverage: Coverage,
}

/// Rows, with the function that turns each into JSON as it is written.
struct JsonList<'a, R, F>(&'a [R], F);

impl<R, F: Fn(&R) -> Value> Serialize for JsonList<'_, R, F> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().map(&self.1))
    }
}

impl<W: Write> Printer<W> {
    pub fn object<R>(&self, columns: &[Column<R>], row: &R) -> Map<String, Value> {
        let field = |column: &Column<R>| {
            let value = (column.cell)(row).map_or(Value::Null, |cell| cell.json(self.zone));
            (column.key.to_owned(), value)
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

    /// Writes a document, and adds the readings' age and the nodes whose records are missing.
    pub fn json(&mut self, mut document: Value) -> io::Result<()> {
        self.add_coverage(&mut document);
        serde_json::to_writer_pretty(&mut self.out, &document)?;
        writeln!(self.out)
    }

    /// Writes a document that starts with a long list under `key`, and goes on with `rest`. Only one
    /// row at a time is held as JSON, which takes many times the memory of the row itself.
    pub fn json_with_list<R>(
        &mut self,
        key: &str,
        rows: &[R],
        to_json: impl Fn(&Printer<io::Sink>, &R) -> Value,
        mut rest: Value,
    ) -> io::Result<()> {
        self.add_coverage(&mut rest);
        let formatter = Printer {
            out: io::sink(),
            format: Format::Json,
            zone: self.zone,
            header: self.header,
            width: self.width,
            coverage: Coverage::default(),
        };
        let mut serializer = serde_json::Serializer::pretty(&mut self.out);
        let mut document = serializer.serialize_map(None)?;
        document.serialize_entry(key, &JsonList(rows, |row: &R| to_json(&formatter, row)))?;
        for (key, value) in rest.as_object().into_iter().flatten() {
            document.serialize_entry(key, value)?;
        }
        document.end()?;
        writeln!(self.out)
    }

    fn add_coverage(&self, document: &mut Value) {
        document["reading_age_seconds"] =
            self.coverage.age.map_or(Value::Null, |age| Cell::Duration(age).json(self.zone));
        document["lacking_nodes"] =
            self.objects(&MISSING_NODE_COLUMNS, &self.coverage.missing_nodes);
    }

    /// Writes CSV, or the form of sacct's `-P`.
    pub fn separated<'a, R: 'a>(
        &mut self,
        columns: &[Column<R>],
        rows: impl IntoIterator<Item = &'a R>,
    ) -> io::Result<()> {
        let keys: Vec<String> = columns.iter().map(|column| column.key.to_owned()).collect();
        let header = self.header.then_some(keys);
        let field = |cell: Option<Cell>| match (cell, &self.format) {
            (None, _) => String::new(),
            (Some(cell), Format::Parsable(delimiter)) => cell.parsable(self.zone, delimiter),
            (Some(cell), _) => cell.csv(self.zone),
        };
        let fields = |row: &R| -> Vec<String> {
            columns.iter().map(|column| field((column.cell)(row))).collect()
        };
        let lines = header.into_iter().chain(rows.into_iter().map(fields));
        if let Format::Parsable(delimiter) = &self.format {
            for line in lines {
                writeln!(self.out, "{}", line.join(delimiter))?;
            }
            return Ok(());
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        for line in lines {
            writer.write_record(line)?;
        }
        self.out.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
    }

    /// Says how old the readings are. A view of running jobs ends with this.
    pub fn age(&mut self) -> io::Result<()> {
        match self.coverage.age.map(|age| age.as_seconds()) {
            Some(age) if self.header && age >= MIN_AGE_TO_MENTION_SECONDS => {
                writeln!(self.out, "\nReadings are up to {age:.0} s old.")
            }
            _ => Ok(()),
        }
    }

    /// Formats a value for use in a sentence.
    pub fn show(&self, cell: Option<Cell>) -> String {
        Cell::shown(cell, self.zone)
    }

    /// Writes a note with a bullet, wrapped to the terminal's width.
    pub fn paragraph(&mut self, text: &str) -> io::Result<()> {
        let options =
            wrapping(self.width.unwrap_or(usize::MAX)).initial_indent("* ").subsequent_indent("  ");
        writeln!(self.out, "{}", textwrap::fill(text, options))
    }

    /// Writes prose, wrapped to the terminal's width.
    pub fn text(&mut self, text: &str) -> io::Result<()> {
        let width = self.width.unwrap_or(DEFAULT_WIDTH);
        writeln!(self.out, "{}", textwrap::fill(&escape_control(text), wrapping(width)))
    }

    /// Writes prose that belongs to the heading above it.
    pub fn indented(&mut self, text: &str) -> io::Result<()> {
        let options = wrapping(self.width.unwrap_or(DEFAULT_WIDTH))
            .initial_indent("  ")
            .subsequent_indent("  ");
        writeln!(self.out, "{}", textwrap::fill(&escape_control(text), options))
    }

    pub fn section(&mut self, title: &str) -> io::Result<()> {
        if self.header { writeln!(self.out, "\n{title}") } else { Ok(()) }
    }

    pub fn heading(&mut self, text: &str) -> io::Result<()> {
        let bold = anstyle::Style::new().bold();
        writeln!(self.out, "{bold}{}{bold:#}", escape_control(text))
    }
}
