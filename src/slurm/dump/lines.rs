//! Reads a dump as lines of text, whatever its encoding.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::HOW_TO_SAVE;

const MAX_LINE_BYTES: u64 = 1 << 20;

pub struct Lines<R> {
    source: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    number: u64,
    /// A line that was read ahead, and then put back.
    peeked: Option<String>,
}

impl<R: Read> Lines<R> {
    pub fn new(source: R) -> Self {
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(source);
        Self { source: BufReader::with_capacity(1 << 16, decoded), number: 0, peeked: None }
    }

    /// The number of the line that was read last.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn read(&mut self) -> Result<Option<String>> {
        self.number += 1;
        if let Some(line) = self.peeked.take() {
            return Ok(Some(line));
        }
        let mut line = String::new();
        let length = (&mut self.source).take(MAX_LINE_BYTES).read_line(&mut line)?;
        ensure!(
            (length as u64) < MAX_LINE_BYTES,
            "line {} is longer than 1 MiB: {HOW_TO_SAVE}",
            self.number
        );
        line.truncate(line.trim_end_matches(['\r', '\n']).len());
        Ok((length > 0).then_some(line))
    }

    pub fn put_back(&mut self, line: String) {
        self.peeked = Some(line);
        self.number -= 1;
    }

    /// True if JSON starts on the next line. This does not read the line, since a whole dump of
    /// JSON may be on it.
    pub fn is_at_json(&mut self) -> Result<bool> {
        if self.peeked.is_some() {
            return Ok(false);
        }
        Ok(match self.source.fill_buf()?.trim_ascii_start() {
            [b'{', ..] => true,
            // A shell's prompt may start with a bracket too.
            [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
            _ => false,
        })
    }

    /// Gives the text that has not been read.
    pub fn into_rest(self) -> impl BufRead {
        self.source
    }
}
