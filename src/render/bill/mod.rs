//! A bill in each of its formats: a table, JSON, CSV, and statements as text and as a page.

mod caveats;
mod columns;
mod page;
mod text;

use std::io::{self, Write};

use chrono::Datelike;
use serde_json::{Value, json};

pub use page::html;

use crate::accounting::billing::{self, Line, Rates, Total};
use crate::config::Config;
use crate::model::bill::{BillQuery, BillableUsage};
use crate::model::breakdown::CalendarUnit;
use crate::model::{Coverage, Millis, Span, UnixMs, Zone};
use crate::render::{Cell, Column, Format, Printer, escape_control};
use caveats::Caveats;
use columns::{ItemRow, LineRow};

/// How a bill is divided, where the format leaves a choice.
#[derive(Clone, Copy, PartialEq)]
pub enum BillForm {
    /// All accounts are in one table.
    Whole,
    /// Each account has a statement of its own.
    Statements,
}

#[derive(Clone)]
pub struct Bill<'a> {
    config: &'a Config,
    window: Span,
    lines: Vec<Line>,
    /// The account whose statement this is. It is None for a whole bill.
    addressee: Option<String>,
    has_items: bool,
    caveats: Caveats,
}

/// All that a service has answered about a bill.
pub struct BillAnswer<'a> {
    pub usage: BillableUsage,
    pub coverage: &'a Coverage,
    /// Those that tell of missing records go into the bill.
    pub warnings: &'a [String],
}

impl<'a> Bill<'a> {
    pub fn new(query: &BillQuery, answer: BillAnswer, config: &'a Config, now: UnixMs) -> Self {
        let zone = config.timezone;
        let (asked, recorded) = (query.usage.window, answer.usage.window);
        let window = if answer.usage.rounded {
            Span::new(recorded.start, recorded.end.max(asked.end.min(now)))
        } else if asked.start >= now && recorded.is_empty() {
            asked
        } else {
            Span::new(asked.start, asked.end.min(now.max(recorded.end)))
        };
        Self {
            config,
            window,
            addressee: None,
            has_items: query.with_runs,
            caveats: Caveats::new(&query.usage, &answer, now, zone),
            lines: billing::lines(answer.usage.groups, window, &Rates::new(config), zone),
        }
    }

    /// The part of the bill that an account pays, or that its own jobs have caused.
    pub fn statement_of(&self, account: &str) -> Self {
        let is_named = |name: &Option<String>| name.as_deref() == Some(account);
        let lines =
            self.lines.iter().filter(|line| is_named(&line.payer) || is_named(&line.account));
        self.statement(account, lines.cloned().collect())
    }

    /// One statement for each account that pays.
    fn statements(&self) -> Vec<Self> {
        let of_payer = |lines: &[Line]| {
            self.statement(lines[0].payer.as_deref().unwrap_or(columns::UNKNOWN), lines.to_vec())
        };
        self.by_payer().map(of_payer).collect()
    }

    fn statement(&self, account: &str, lines: Vec<Line>) -> Self {
        Self { lines, addressee: Some(account.to_owned()), caveats: self.caveats.clone(), ..*self }
    }

    fn by_payer(&self) -> impl Iterator<Item = &[Line]> {
        self.lines.chunk_by(|a, b| a.payer == b.payer)
    }

    fn zone(&self) -> Zone {
        self.config.timezone
    }

    pub fn title(&self) -> String {
        let subject = match &self.addressee {
            Some(account) => format!("GPU statement for {}", escape_control(account)),
            None => "GPU bill".to_owned(),
        };
        let zone = self.zone();
        let incomplete = if self.caveats.is_incomplete() { " (incomplete)" } else { "" };
        if is_whole_month(self.window, zone) {
            let month = zone.local(self.window.start).format("%B %Y");
            return format!("{subject}, {month}{incomplete}");
        }
        format!("{subject}{incomplete}")
    }

    /// The exact bounds, each with its offset from UTC.
    fn period(&self) -> String {
        let [from, to] = [self.window.start, self.window.end]
            .map(|at| self.zone().local(at).format("%Y-%m-%d %H:%M %:z"));
        format!("From {from} to {to}")
    }

    /// The total in words, such as `1,234.50 EUR for 493.80 GPU-hours`.
    fn total_text(&self) -> String {
        let Total { gpu_hours, unpriced_gpu_hours, cost } = Total::of(&self.lines);
        let hours = |hours| Cell::GpuHours(hours).human(self.zone());
        let Some(cost) = cost else { return format!("{} GPU-hours, unpriced", hours(gpu_hours)) };
        let mut text = Cell::Exact(cost.0).human(self.zone());
        if let Some(currency) = self.config.currency() {
            text += &format!(" {}", escape_control(currency));
        }
        text += &format!(" for {} GPU-hours", hours(gpu_hours - unpriced_gpu_hours));
        if self.lines.iter().any(|line| line.price.is_none()) {
            text += &format!(", and {} GPU-hours unpriced", hours(unpriced_gpu_hours));
        }
        text
    }

    fn line_rows(&self) -> Vec<LineRow<'_>> {
        self.lines.iter().map(|line| LineRow { bill: self, line }).collect()
    }

    fn item_rows(&self) -> Vec<ItemRow<'_>> {
        self.line_rows().into_iter().flat_map(LineRow::items).collect()
    }
}

fn is_whole_month(span: Span, zone: Zone) -> bool {
    CalendarUnit::Month.containing(span.start, zone) == span
}

/// Names the days of a line: `2026-11` for a whole month, or else such as `2026-11-01 to 14`.
fn days_text(period: Span, zone: Zone) -> String {
    if is_whole_month(period, zone) {
        return CalendarUnit::Month.name(period.start, zone);
    }
    let [first, last] = [period.start, period.end - Millis(1)].map(|at| zone.date(at));
    if last <= first { first.to_string() } else { format!("{first} to {:02}", last.day()) }
}

pub fn print(printer: &mut Printer<impl Write>, bill: &Bill, form: BillForm) -> io::Result<()> {
    match printer.format {
        Format::Table => text::print(printer, bill, form),
        Format::Json => printer.json(document(printer, bill)),
        Format::Csv | Format::Parsable(_) if bill.has_items => {
            separated(printer, bill, &columns::items(), &bill.item_rows())
        }
        Format::Csv | Format::Parsable(_) => {
            separated(printer, bill, &columns::lines(), &bill.line_rows())
        }
    }
}

/// An incomplete bill with no rows gets one with only its warning, or it would look like no usage.
fn separated<R>(
    printer: &mut Printer<impl Write>,
    bill: &Bill,
    columns: &[Column<R>],
    rows: &[R],
) -> io::Result<()> {
    if rows.is_empty() && bill.caveats.is_incomplete() {
        return printer.separated(&columns::only_warning(columns), [&bill.caveats.for_each_row()]);
    }
    printer.separated(columns, rows)
}

fn document(printer: &Printer<impl Write>, bill: &Bill) -> Value {
    let instant = |at: UnixMs| Cell::Instant(at).json(bill.zone());
    let payers: Vec<&[Line]> = bill.by_payer().collect();
    let mut document = json!({
        "incomplete": bill.caveats.is_incomplete(),
        "warnings": bill.warnings(),
        // The printer fills this in. It is named here so that it stays at the top.
        "lacking_nodes": null,
        "from": instant(bill.window.start),
        "to": instant(bill.window.end),
        "currency": bill.config.currency(),
        "lines": printer.objects(&columns::for_json(&columns::lines()), &bill.line_rows()),
        "accounts": printer.objects(&columns::payers(), &payers),
        "total": printer.object(&columns::totals(), &&bill.lines[..]),
    });
    if bill.has_items {
        let columns = columns::for_json(&columns::items());
        document["items"] = printer.objects(&columns, &bill.item_rows());
    }
    document
}
