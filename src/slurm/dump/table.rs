//! Finds the header and its delimiter, and splits each row into the columns that it names.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::model::JobId;

const MAX_ROW_BYTES: u64 = 1 << 20;
const MAX_TITLE_LINES: u64 = 100;
const HOW: &str = "save `sacct -a -X -D -P -o JobID,JobIDRaw,JobName,User,Account,Partition,State,Submit,Start,End,ElapsedRaw,NodeList,AllocTRES,AdminComment`";

pub struct Table<R> {
    source: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    line: u64,
    /// A line that was read too soon.
    ahead: Option<String>,
    header: String,
    delimiter: String,
    /// In lower case.
    names: Vec<String>,
    places: HashMap<String, usize>,
    /// For a file that a spreadsheet wrote.
    quoted: Option<csv_core::Reader>,
}

pub struct Fields<'a> {
    places: &'a HashMap<String, usize>,
    values: Vec<String>,
}

impl Fields<'_> {
    /// None if there is no such column.
    pub fn find(&self, name: &str) -> Option<&str> {
        self.values.get(*self.places.get(name)?).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default().trim()
    }
}

/// What stands between the column of ids and its neighbour.
fn delimiter_in(header: &str) -> Option<String> {
    let plain = header.replace('"', "");
    let lower = plain.to_ascii_lowercase();
    let (start, name) = ["jobidraw", "jobid"]
        .into_iter()
        .filter_map(|name| Some((lower.find(name)?, name)))
        .min_by_key(|found| found.0)?;
    let (before, after) = (&plain[..start], &plain[start + name.len()..]);
    let token = after
        .strip_prefix('~')
        .and_then(|rest| rest.split_once('~'))
        .filter(|(token, _)| token.len() == 12);
    let following =
        after.split(char::is_alphanumeric).next().filter(|run| !run.trim_matches(' ').is_empty());
    let run = following.or(before.rsplit(char::is_alphanumeric).next())?.trim_matches(' ');
    // A spreadsheet may leave empty columns at the end.
    let run = if run.len() > 1
        && run.bytes().all(|byte| byte == run.as_bytes()[0] && b",;\t".contains(&byte))
    {
        &run[..1]
    } else {
        run
    };
    token.map(|(token, _)| format!("~{token}~")).or((!run.is_empty()).then(|| run.to_owned()))
}

impl<R: Read> Table<R> {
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
            line: 0,
            ahead: None,
            header: String::new(),
            delimiter: String::new(),
            names: Vec::new(),
            places: HashMap::new(),
            quoted: None,
        };
        let mut nearest = None;
        while table.line < MAX_TITLE_LINES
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
            let needs: [&[&str]; 4] = [
                &["JobID", "JobIDRaw"],
                &["Start"],
                &["End", "ElapsedRaw", "Elapsed"],
                &["AllocTRES", "AllocGRES"],
            ];
            if let Some(lacking) = needs
                .iter()
                .find(|any| !any.iter().any(|name| names.contains(&name.to_ascii_lowercase())))
            {
                nearest =
                    Some(format!("the header on line {} has no column {}", table.line, lacking[0]));
                continue;
            }
            if let [byte] = delimiter.as_bytes()
                && (*byte != b'|' || line.contains('"'))
            {
                table.quoted = Some(csv_core::ReaderBuilder::new().delimiter(*byte).build());
            }
            table.places = names.iter().cloned().zip(0..).collect();
            return Ok(Self { header: line, delimiter, names, ..table });
        }
        bail!("{}: {HOW}", nearest.unwrap_or("it has no header with delimiters".to_owned()))
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        self.line += 1;
        if let Some(line) = self.ahead.take() {
            return Ok(Some(line));
        }
        let length = (&mut self.source).take(MAX_ROW_BYTES).read_line(&mut line)?;
        ensure!((length as u64) < MAX_ROW_BYTES, "line {} is longer than 1 MiB: {HOW}", self.line);
        line.truncate(line.trim_end_matches(['\r', '\n']).len());
        Ok((length > 0).then_some(line))
    }

    /// The inner error is for a row that does not fit the header.
    pub fn read(&mut self) -> Result<Option<(u64, Result<Fields<'_>>)>> {
        let (number, mut text) = loop {
            let Some(line) = self.next_line()? else { return Ok(None) };
            let is_blank =
                line.split(&self.delimiter).all(|field| field.trim().trim_matches('"').is_empty());
            if !is_blank && line.trim_start_matches('\u{feff}') != self.header {
                break (self.line, line);
            }
        };
        let (name, mut values) = (self.places.get("jobname").copied(), self.split(&text));
        // A name may hold a newline.
        while values.len() < self.names.len()
            && name.is_some_and(|name| name < values.len())
            && self.line - number < 20
        {
            let Some(more) = self.next_line()? else { break };
            let next = self.split(&more);
            let id = self.places.get("jobid").and_then(|at| JobId::parse(next.get(*at)?));
            if next.len() >= self.names.len() || id.is_some() {
                (self.ahead, self.line) = (Some(more), self.line - 1);
                break;
            }
            text = format!("{text}\n{more}");
            values = self.split(&text);
        }
        self.rejoin(&mut values);
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let fits =
            values.len() >= named && values[named..].iter().all(|value| value.trim().is_empty());
        let (found, places) = (values.len(), &self.places);
        Ok(Some((
            number,
            if fits {
                Ok(Fields { places, values })
            } else {
                Err(anyhow!("it has {found} fields where the header has {named}"))
            },
        )))
    }

    fn split(&mut self, text: &str) -> Vec<String> {
        let Some(reader) = self.quoted.as_mut().filter(|_| text.contains('"')) else {
            return text.split(&self.delimiter).map(str::to_owned).collect();
        };
        reader.reset();
        let (mut bytes, mut ends) = (vec![0; text.len() + 1], vec![0; text.len() + 2]);
        let (_, _, written, mut count) = reader.read_record(text.as_bytes(), &mut bytes, &mut ends);
        count += reader.read_record(&[], &mut bytes[written..], &mut ends[count..]).3;
        let starts = [0].into_iter().chain(ends.iter().copied());
        starts
            .zip(&ends[..count])
            .map(|(start, end)| String::from_utf8_lossy(&bytes[start..*end]).into_owned())
            .collect()
    }

    /// sacct quotes nothing, so a delimiter within a value has split it.
    fn rejoin(&self, values: &mut Vec<String>) {
        for (at, name) in self.names.iter().enumerate() {
            while values.len() > self.names.len() {
                let goes_on = match name.as_str() {
                    "nodelist" => values[at].matches('[').count() > values[at].matches(']').count(),
                    "jobname" => self.delimiter != ",",
                    _ => {
                        name.ends_with("tres")
                            && self.delimiter == ","
                            && values[at + 1].contains('=')
                    }
                };
                if !goes_on {
                    break;
                }
                let next = values.remove(at + 1);
                values[at] = format!("{}{}{next}", values[at], self.delimiter);
            }
        }
    }
}
