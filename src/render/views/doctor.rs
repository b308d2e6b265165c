//! The checks of `sgpu doctor`.

use std::io::{self, Write};

use anstyle::AnsiColor;
use serde_json::json;

use crate::model::words;
use crate::render::{Cell, Column, Format, Printer, column, escape_control};

words! {
    Verdict {
        Fine = "ok",
        Skipped = "skipped",
        Fault = "fault",
    }
}

pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    /// For a fault, with its fix.
    pub detail: String,
}

const COLUMNS: [Column<Check>; 3] = [
    column("check", "CHECK", |check| Cell::word(Some(check.name))),
    column("status", "STATUS", |check| Cell::word(Some(check.verdict.word()))),
    column("detail", "DETAIL", |check| Cell::word(Some(&check.detail))),
];

pub fn print(printer: &mut Printer<impl Write>, checks: &[Check]) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({ "checks": printer.objects(&COLUMNS, checks) })),
        Format::Csv | Format::Parsable(_) => printer.separated(&COLUMNS, checks),
        Format::Table => checks.iter().try_for_each(|Check { name, verdict, detail }| {
            let (colour, word) = match verdict {
                Verdict::Fine => (AnsiColor::Green, "ok"),
                Verdict::Skipped => (AnsiColor::BrightBlack, "-"),
                Verdict::Fault => (AnsiColor::Red, "FAULT"),
            };
            let (style, room) = (
                colour.on_default(),
                printer.width.map_or(usize::MAX, |width| width.saturating_sub(20).max(20)),
            );
            let text = textwrap::fill(&escape_control(&detail.replace('\n', " ")), room)
                .replace('\n', &format!("\n{:20}", ""));
            writeln!(printer.out, "{style}{word:<6}{style:#}{:<14}{text}", name.replace('_', " "))
        }),
    }
}
