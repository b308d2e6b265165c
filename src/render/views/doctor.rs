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
    /// What was found. For a fault, it also says how to fix it.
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
        Format::Table => checks.iter().try_for_each(|check| print_check(printer, check)),
    }
}

fn print_check(printer: &mut Printer<impl Write>, check: &Check) -> io::Result<()> {
    const INDENT: usize = 20;
    let (colour, verdict) = match check.verdict {
        Verdict::Fine => (AnsiColor::Green, "ok"),
        Verdict::Skipped => (AnsiColor::BrightBlack, "-"),
        Verdict::Fault => (AnsiColor::Red, "FAULT"),
    };
    let style = colour.on_default();
    let name = check.name.replace('_', " ");
    let width = printer.width.map_or(usize::MAX, |width| width.saturating_sub(INDENT).max(20));
    let detail = escape_control(&check.detail.replace('\n', " "));
    let detail = textwrap::fill(&detail, width).replace('\n', &format!("\n{:INDENT$}", ""));
    writeln!(printer.out, "{style}{verdict:<6}{style:#}{name:<14}{detail}")
}
