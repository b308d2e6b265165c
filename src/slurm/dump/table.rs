//! Finds the header of a table, and splits each row into the columns that it names.

use std::io::Read;

use anyhow::{Result, bail, ensure};

use super::fields::{Columns, Fields};
use super::fixed_width::{FixedColumns, is_dashes};
use super::lines::Lines;
use super::{HOW_TO_SAVE, Place};
use crate::model::JobId;

const MAX_TITLE_LINES: u64 = 100;
/// A job's name may hold newlines, but a row is not continued past this many lines.
const MAX_LINES_IN_A_ROW: u64 = 20;
/// The header must have one column of each of these groups.
const REQUIRED_COLUMNS: [&[&str]; 4] = [
    &["JobID", "JobIDRaw"],
    &["Start"],
    &["End", "ElapsedRaw", "Elapsed"],
    &["AllocTRES", "AllocGRES"],
];

/// What a dump starts with, after any titles.
pub enum Header {
    Table(Box<SacctTable>),
    Json,
}

pub struct SacctTable {
    header: String,
    layout: Layout,
    /// The names of the columns, in lower case.
    names: Vec<String>,
    columns: Columns,
}

enum Layout {
    Delimited {
        delimiter: String,
        /// The CSV parser, for a file that a spreadsheet wrote and that may have quoted fields.
        csv: Option<Box<csv_core::Reader>>,
    },
    FixedWidth(FixedColumns),
}

/// Finds the delimiter: it is the text between the column of job ids and its neighbour.
fn delimiter_in(header: &str) -> Option<String> {
    let plain = header.replace('"', "");
    let lower = plain.to_ascii_lowercase();
    let (start, name) = ["jobidraw", "jobid"]
        .into_iter()
        .filter_map(|name| Some((lower.find(name)?, name)))
        .min_by_key(|(start, _)| *start)?;
    let before = &plain[..start];
    let after = &plain[start + name.len()..];
    // When sgpu runs sacct itself, the delimiter is a token such as `~0123456789ab~`.
    if let Some((token, _)) = after.strip_prefix('~').and_then(|rest| rest.split_once('~'))
        && token.len() == 12
    {
        return Some(format!("~{token}~"));
    }
    let following =
        after.split(char::is_alphanumeric).next().filter(|text| !text.trim_matches(' ').is_empty());
    let delimiter = following.or(before.rsplit(char::is_alphanumeric).next())?.trim_matches(' ');
    let first = delimiter.chars().next()?;
    // A spreadsheet may leave empty columns at the end, which repeat the delimiter.
    if matches!(first, ',' | ';' | '\t') && delimiter.chars().all(|c| c == first) {
        return Some(first.to_string());
    }
    Some(delimiter.to_owned())
}

fn missing_column(names: &[String]) -> Option<&'static str> {
    let has = |name: &&str| names.contains(&name.to_ascii_lowercase());
    REQUIRED_COLUMNS.iter().find(|group| !group.iter().any(has)).map(|group| group[0])
}

pub fn find_header(lines: &mut Lines<impl Read>) -> Result<Header> {
    let mut problem = "it has no header line that names JobID".to_owned();
    while lines.number() < MAX_TITLE_LINES {
        if lines.is_at_json()? {
            return Ok(Header::Json);
        }
        let Some(header) = lines.read()? else { break };
        ensure!(!header.contains('\r'), "its lines end in CR alone: save it with LF or CRLF");
        if !header.to_ascii_lowercase().contains("jobid") {
            continue;
        }
        let number = lines.number();
        let Some(mut layout) = Layout::of(&header, lines)? else {
            problem = format!("line {number} has no delimiters, and no line of dashes under it");
            continue;
        };
        let names: Vec<String> = (layout.split(&header).iter())
            .map(|name| name.trim().trim_matches('"').replace([' ', '_'], "").to_ascii_lowercase())
            .collect();
        if let Some(column) = missing_column(&names) {
            problem = format!("the header on line {number} has no column {column}");
            continue;
        }
        let columns = names.iter().cloned().zip(0..).collect();
        return Ok(Header::Table(Box::new(SacctTable { header, layout, names, columns })));
    }
    bail!("{problem}: {HOW_TO_SAVE}")
}

impl Layout {
    fn of(header: &str, lines: &mut Lines<impl Read>) -> Result<Option<Self>> {
        let Some(delimiter) = delimiter_in(header) else {
            let Some(next) = lines.read()? else { return Ok(None) };
            let columns = FixedColumns::new(header, &next);
            lines.put_back(next);
            return Ok(columns.map(Self::FixedWidth));
        };
        let csv = match delimiter.as_bytes() {
            [byte] if *byte != b'|' || header.contains('"') => {
                Some(Box::new(csv_core::ReaderBuilder::new().delimiter(*byte).build()))
            }
            _ => None,
        };
        Ok(Some(Self::Delimited { delimiter, csv }))
    }

    fn split(&mut self, text: &str) -> Vec<String> {
        match self {
            Self::FixedWidth(columns) => columns.split(text),
            Self::Delimited { csv: Some(csv), .. } if text.contains('"') => split_csv(csv, text),
            Self::Delimited { delimiter, .. } => {
                text.split(delimiter.as_str()).map(str::to_owned).collect()
            }
        }
    }

    fn has_no_values(&self, line: &str) -> bool {
        match self {
            Self::FixedWidth(_) => line.trim().is_empty() || is_dashes(line),
            Self::Delimited { delimiter, .. } => {
                line.split(delimiter).all(|field| field.trim().trim_matches('"').is_empty())
            }
        }
    }
}

fn split_csv(reader: &mut csv_core::Reader, text: &str) -> Vec<String> {
    reader.reset();
    let mut bytes = vec![0; text.len() + 1];
    let mut ends = vec![0; text.len() + 2];
    let (_, _, written, mut count) = reader.read_record(text.as_bytes(), &mut bytes, &mut ends);
    // Empty input tells the parser that the last field has ended.
    let (_, _, _, last_fields) = reader.read_record(&[], &mut bytes[written..], &mut ends[count..]);
    count += last_fields;
    let starts = [0].into_iter().chain(ends.iter().copied());
    starts
        .zip(&ends[..count])
        .map(|(start, end)| String::from_utf8_lossy(&bytes[start..*end]).into_owned())
        .collect()
}

impl SacctTable {
    /// Calls `visit` with each row, or with the reason why it does not fit the header.
    pub fn read(
        mut self,
        lines: &mut Lines<impl Read>,
        visit: &mut dyn FnMut(Place, Result<Fields>) -> Result<()>,
    ) -> Result<()> {
        while let Some(line) = lines.read()? {
            if self.layout.has_no_values(&line)
                || line.trim_start_matches('\u{feff}') == self.header
            {
                continue;
            }
            let place = Place::Line(lines.number());
            let values = self.read_row_from(line, lines)?;
            visit(place, self.fields(values))?;
        }
        Ok(())
    }

    fn fields(&self, mut values: Vec<String>) -> Result<Fields<'_>> {
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let cut = match &self.layout {
            Layout::FixedWidth(_) if values.len() < named => {
                bail!("its column {} does not line up with the header", values.len() + 1)
            }
            Layout::FixedWidth(columns) => columns.cut_columns(&values),
            Layout::Delimited { delimiter, .. } => {
                self.rejoin(&mut values, delimiter);
                Vec::new()
            }
        };
        let fits =
            values.len() >= named && values[named..].iter().all(|value| value.trim().is_empty());
        ensure!(fits, "it has {} fields where the header has {named}", values.len());
        Ok(Fields { columns: &self.columns, values, cut })
    }

    /// Splits a row's first line. If a newline in the job's name has cut the row short, this reads
    /// the lines that continue it.
    fn read_row_from(
        &mut self,
        mut text: String,
        lines: &mut Lines<impl Read>,
    ) -> Result<Vec<String>> {
        let first_number = lines.number();
        let name_column = self.columns.get("jobname").copied();
        let mut values = self.layout.split(&text);
        // With fixed widths, the start of such a name is not among the values.
        let unfinished = usize::from(matches!(self.layout, Layout::FixedWidth(_)));
        while values.len() < self.names.len()
            && name_column.is_some_and(|column| column < values.len() + unfinished)
            && lines.number() - first_number < MAX_LINES_IN_A_ROW
        {
            let Some(more) = lines.read()? else { break };
            let next = self.layout.split(&more);
            let id = self.columns.get("jobid").and_then(|column| JobId::parse(next.get(*column)?));
            let starts_new_row = next.len() >= self.names.len() || id.is_some();
            if starts_new_row {
                lines.put_back(more);
                break;
            }
            text = format!("{text}\n{more}");
            values = self.layout.split(&text);
        }
        Ok(values)
    }

    /// Joins the pieces of a value that contains the delimiter, since sacct quotes nothing.
    fn rejoin(&self, values: &mut Vec<String>, delimiter: &str) {
        for (column, name) in self.names.iter().enumerate() {
            while values.len() > self.names.len() {
                let continues = match name.as_str() {
                    "nodelist" => {
                        values[column].matches('[').count() > values[column].matches(']').count()
                    }
                    "jobname" => delimiter != ",",
                    _ => {
                        name.ends_with("tres")
                            && delimiter == ","
                            && values[column + 1].contains('=')
                    }
                };
                if !continues {
                    break;
                }
                let next = values.remove(column + 1);
                values[column] = format!("{}{delimiter}{next}", values[column]);
            }
        }
    }
}
