//! Finds the header and its delimiter, and splits each row into the columns that it names.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::model::JobId;

const MAX_ROW_BYTES: u64 = 1 << 20;
const MAX_TITLE_LINES: u64 = 100;
/// A job's name may hold newlines, but a row is not continued past this many lines.
const MAX_LINES_IN_A_ROW: u64 = 20;
const HOW_TO_SAVE: &str = "save `sacct -a -X -D -P -o JobID,JobIDRaw,JobName,User,Account,\
    Partition,State,Submit,Start,End,ElapsedRaw,NodeList,AllocTRES,AdminComment`";
/// The header must have one column of each of these groups.
const REQUIRED_COLUMNS: [&[&str]; 4] = [
    &["JobID", "JobIDRaw"],
    &["Start"],
    &["End", "ElapsedRaw", "Elapsed"],
    &["AllocTRES", "AllocGRES"],
];

pub struct SacctTable<R> {
    source: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    line_number: u64,
    /// A line that was read ahead, and turned out to start the next row.
    peeked: Option<String>,
    header: String,
    delimiter: String,
    /// The names of the columns, in lower case.
    names: Vec<String>,
    columns: HashMap<String, usize>,
    /// The CSV parser, for a file that a spreadsheet wrote and that may have quoted fields.
    csv: Option<csv_core::Reader>,
}

pub struct Fields<'a> {
    columns: &'a HashMap<String, usize>,
    values: Vec<String>,
}

impl Fields<'_> {
    /// Returns None if there is no such column.
    pub fn find(&self, name: &str) -> Option<&str> {
        self.values.get(*self.columns.get(name)?).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default().trim()
    }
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

impl<R: Read> SacctTable<R> {
    pub fn open(source: R) -> Result<Self> {
        let source = BufReader::with_capacity(
            1 << 16,
            DecodeReaderBytesBuilder::new()
                .encoding(Some(encoding_rs::UTF_8))
                .bom_override(true)
                .build(source),
        );
        let mut table = Self {
            source,
            line_number: 0,
            peeked: None,
            header: String::new(),
            delimiter: String::new(),
            names: Vec::new(),
            columns: HashMap::new(),
            csv: None,
        };
        let mut header_error = None;
        while table.line_number < MAX_TITLE_LINES
            && let Some(line) = table.next_line()?
        {
            ensure!(!line.contains('\r'), "its lines end in CR alone: save it with LF or CRLF");
            let Some(delimiter) = delimiter_in(&line) else { continue };
            let names: Vec<String> = line
                .split(&delimiter)
                .map(|name| {
                    name.trim().trim_matches('"').replace([' ', '_'], "").to_ascii_lowercase()
                })
                .collect();
            if let Some(column) = missing_column(&names) {
                header_error = Some(format!(
                    "the header on line {} has no column {column}",
                    table.line_number
                ));
                continue;
            }
            if let [byte] = delimiter.as_bytes()
                && (*byte != b'|' || line.contains('"'))
            {
                table.csv = Some(csv_core::ReaderBuilder::new().delimiter(*byte).build());
            }
            table.columns = names.iter().cloned().zip(0..).collect();
            return Ok(Self { header: line, delimiter, names, ..table });
        }
        bail!(
            "{}: {HOW_TO_SAVE}",
            header_error.unwrap_or("it has no header line with delimiters".to_owned())
        )
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        self.line_number += 1;
        if let Some(line) = self.peeked.take() {
            return Ok(Some(line));
        }
        let length = (&mut self.source).take(MAX_ROW_BYTES).read_line(&mut line)?;
        ensure!(
            (length as u64) < MAX_ROW_BYTES,
            "line {} is longer than 1 MiB: {HOW_TO_SAVE}",
            self.line_number
        );
        line.truncate(line.trim_end_matches(['\r', '\n']).len());
        Ok((length > 0).then_some(line))
    }

    /// Returns the next row with its line number. The inner error is for
    /// a row that does not fit the header.
    pub fn read(&mut self) -> Result<Option<(u64, Result<Fields<'_>>)>> {
        let first_line = loop {
            let Some(line) = self.next_line()? else { return Ok(None) };
            let is_blank =
                line.split(&self.delimiter).all(|field| field.trim().trim_matches('"').is_empty());
            if !is_blank && line.trim_start_matches('\u{feff}') != self.header {
                break line;
            }
        };
        let number = self.line_number;
        let mut values = self.read_row_from(first_line)?;
        self.rejoin(&mut values);
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let fits =
            values.len() >= named && values[named..].iter().all(|value| value.trim().is_empty());
        let fields = if fits {
            Ok(Fields { columns: &self.columns, values })
        } else {
            Err(anyhow!("it has {} fields where the header has {named}", values.len()))
        };
        Ok(Some((number, fields)))
    }

    /// Splits a row's first line. If a newline in the job's name has cut the row short, this reads
    /// the lines that continue it.
    fn read_row_from(&mut self, mut text: String) -> Result<Vec<String>> {
        let first_number = self.line_number;
        let name_column = self.columns.get("jobname").copied();
        let mut values = self.split(&text);
        while values.len() < self.names.len()
            && name_column.is_some_and(|column| column < values.len())
            && self.line_number - first_number < MAX_LINES_IN_A_ROW
        {
            let Some(more) = self.next_line()? else { break };
            let next = self.split(&more);
            let id = self.columns.get("jobid").and_then(|column| JobId::parse(next.get(*column)?));
            let starts_new_row = next.len() >= self.names.len() || id.is_some();
            if starts_new_row {
                self.peeked = Some(more);
                self.line_number -= 1;
                break;
            }
            text = format!("{text}\n{more}");
            values = self.split(&text);
        }
        Ok(values)
    }

    fn split(&mut self, text: &str) -> Vec<String> {
        let Some(reader) = self.csv.as_mut().filter(|_| text.contains('"')) else {
            return text.split(&self.delimiter).map(str::to_owned).collect();
        };
        reader.reset();
        let mut bytes = vec![0; text.len() + 1];
        let mut ends = vec![0; text.len() + 2];
        let (_, _, written, mut count) = reader.read_record(text.as_bytes(), &mut bytes, &mut ends);
        // Empty input tells the parser that the last field has ended.
        let (_, _, _, last_fields) =
            reader.read_record(&[], &mut bytes[written..], &mut ends[count..]);
        count += last_fields;
        let starts = [0].into_iter().chain(ends.iter().copied());
        starts
            .zip(&ends[..count])
            .map(|(start, end)| String::from_utf8_lossy(&bytes[start..*end]).into_owned())
            .collect()
    }

    /// Joins the pieces of a value that contains the delimiter, since sacct quotes nothing.
    fn rejoin(&self, values: &mut Vec<String>) {
        for (column, name) in self.names.iter().enumerate() {
            while values.len() > self.names.len() {
                let continues = match name.as_str() {
                    "nodelist" => {
                        values[column].matches('[').count() > values[column].matches(']').count()
                    }
                    "jobname" => self.delimiter != ",",
                    _ => {
                        name.ends_with("tres")
                            && self.delimiter == ","
                            && values[column + 1].contains('=')
                    }
                };
                if !continues {
                    break;
                }
                let next = values.remove(column + 1);
                values[column] = format!("{}{}{next}", values[column], self.delimiter);
            }
        }
    }
}
