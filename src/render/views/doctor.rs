//! The checks of `sgpu doctor`.

use std::io::{self, Write};

use anstyle::AnsiColor;
use serde_json::json;

use crate::model::words;
use crate::render::printer::wrapping;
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

impl Check {
    /// Spells the name as the output in that format does: in words for people, else as a key.
    pub fn shown_name(&self, format: &Format) -> String {
        if *format == Format::Table { self.name.replace('_', " ") } else { self.name.to_owned() }
    }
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
    let name = check.shown_name(&printer.format);
    let width = printer.width.map_or(usize::MAX, |width| width.saturating_sub(INDENT).max(20));
    let detail = escape_control(&check.detail.replace('\n', " "));
    let detail =
        textwrap::fill(&detail, wrapping(width)).replace('\n', &format!("\n{:INDENT$}", ""));
    writeln!(printer.out, "{style}{verdict:<6}{style:#}{name:<14}{detail}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_in_one_piece_at_any_width() {
        let path = "/var/lib/sgpu/sgpu.db.from-dgx1-1798615232619";
        let detail = format!("They were set aside as {path}, and dgx2 records into a new database");
        let checks = [Check { name: "disk", verdict: Verdict::Fault, detail }];
        for width in 40..120 {
            let mut printer = Printer {
                out: Vec::new(),
                format: Format::Table,
                zone: Default::default(),
                header: true,
                coverage: Default::default(),
                width: Some(width),
            };
            print(&mut printer, &checks).unwrap();
            assert!(String::from_utf8(printer.out).unwrap().contains(path), "{width}");
        }
    }
}
