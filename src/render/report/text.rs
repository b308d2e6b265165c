//! Prints a report.

use std::io::{self, Write};

use super::layout::{self, Length, Writer};
use super::page::Part;
use super::wording::Advice;
use super::{Report, Sink, Table, group_tables, json};
use crate::render::printer::wrapping;
use crate::render::table::DEFAULT_WIDTH;
use crate::render::{Format, Layout, Printer};

pub fn print(printer: &mut Printer<impl Write>, report: &Report) -> io::Result<()> {
    let columns = group_tables::columns(report.by);
    match printer.format {
        Format::Json => printer.json(json::document(printer, report)?),
        Format::Csv | Format::Parsable(_) => {
            printer.separated(&columns, &group_tables::main_lines(report))
        }
        Format::Table if !printer.header => {
            let lines = group_tables::main_lines(report);
            let layout = Layout::of(
                &columns,
                &group_tables::layout(report, &lines, group_tables::Rows::ForPrograms),
            );
            Printer::table(printer, &layout, &lines)
        }
        Format::Table => {
            printer.heading(&report.title())?;
            layout::write(
                report,
                if report.is_full { Length::Full } else { Length::Short },
                printer,
            )
        }
    }
}

impl<W: Write> Sink for Printer<W> {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()> {
        let shown = table.shown_rows();
        if shown.is_empty() {
            return Ok(());
        }
        if table.title.is_empty() {
            writeln!(self.out)?;
        } else {
            self.section(&format!("{}:", table.title))?;
        }
        Printer::table(self, &Layout::of(table.columns, table.layout), shown)?;
        if table.rows.len() > shown.len() {
            writeln!(self.out, "and {} more", table.rows.len() - shown.len())?;
        }
        Ok(())
    }
}

impl<W: Write> Writer for Printer<W> {
    const CAN_DRAW: bool = false;

    fn part(&mut self, part: Part) -> io::Result<()> {
        match part {
            Part::Heading(text) => self.section(&format!("{text}:")),
            Part::Paragraph(text) | Part::Warning(text) => self.text(&text),
            Part::List(items) => items.iter().try_for_each(|item| self.list_item("* ", item)),
            Part::Notes(notes) if notes.is_empty() => Ok(()),
            Part::Notes(notes) => {
                writeln!(self.out)?;
                self.part(Part::List(notes))
            }
            Part::Advice(list) => {
                list.iter().zip(1..).try_for_each(|(advice, number)| self.advice(number, advice))
            }
            Part::Command(command) => writeln!(self.out, "  {command}"),
            // Only a page has the other parts.
            _ => Ok(()),
        }
    }
}

impl<W: Write> Printer<W> {
    fn list_item(&mut self, marker: &str, text: &str) -> io::Result<()> {
        let indent = " ".repeat(marker.len());
        let width = self.width.unwrap_or(DEFAULT_WIDTH);
        let options = wrapping(width).initial_indent(marker).subsequent_indent(&indent);
        writeln!(self.out, "{}", textwrap::fill(text, options))
    }

    /// The command is never wrapped, so that it can be pasted.
    fn advice(&mut self, number: u32, advice: &Advice) -> io::Result<()> {
        let stake = advice.stake.as_ref().map(|stake| format!(": {stake}")).unwrap_or_default();
        self.list_item(&format!("{number}. "), &format!("{}{stake}", advice.title))?;
        self.list_item("   ", &advice.detail)?;
        writeln!(self.out, "   {}", advice.command)
    }
}
