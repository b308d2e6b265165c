//! A report as JSON, which has every table whole.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::group_tables::{self, money_cell};
use super::wording::Advice;
use super::{Report, Sink, Table, periods, sections};
use crate::model::report::UsageTotals;
use crate::policy::report::Change;
use crate::render::{Cell, Column, Printer, column};

/// Each change comes with its sentence.
const CHANGE_COLUMNS: [Column<(Change, String)>; 5] = [
    column("code", "CODE", |(change, _)| Cell::word(Some(change.kind.word()))),
    column("subject", "SUBJECT", |(change, _)| Cell::text(&change.subject)),
    column("before", "PREVIOUS", |(change, _)| Some(Cell::Fraction(change.before))),
    column("now", "NOW", |(change, _)| Some(Cell::Fraction(change.now))),
    column("message", "MESSAGE", |(_, message)| Cell::word(Some(message))),
];

const ADVICE_COLUMNS: [Column<Advice>; 7] = [
    column("code", "CODE", |advice| Cell::word(Some(advice.code))),
    column("subject", "SUBJECT", |advice| Cell::text(&advice.subject)),
    column("gpu_seconds", "GPU-TIME", |advice| advice.gpu_time.map(Cell::GpuTime)),
    column("cost", "COST", |advice| money_cell(advice.cost)),
    column("action", "ACTION", |advice| Cell::word(Some(&advice.title))),
    column("message", "MESSAGE", |advice| Cell::word(Some(&advice.detail))),
    column("command", "COMMAND", |advice| Cell::word(Some(&advice.command))),
];

/// Adds each table that has a JSON key to a document.
struct JsonSink<'a, W> {
    printer: &'a Printer<W>,
    document: Value,
}

impl<W: Write> Sink for JsonSink<'_, W> {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()> {
        if let Some(key) = table.json_key {
            self.document[key] = self.printer.objects(table.columns, table.rows);
        }
        Ok(())
    }
}

pub fn document(printer: &Printer<impl Write>, report: &Report) -> io::Result<Value> {
    let period = |age: usize, totals: &UsageTotals| {
        let total = group_tables::total(report, age, totals);
        json!({
            "from": Cell::Instant(totals.window.start).json(report.zone),
            "to": Cell::Instant(totals.window.end).json(report.zone),
            "rounded": totals.rounded,
            "has_records": report.is_recorded(totals),
            "total": printer.object(&group_tables::total_columns(), &total),
        })
    };
    let mut document = period(0, &report.data.totals);
    document["by"] = json!(report.by);
    document["nodes"] = json!(report.data.totals.nodes);
    document["currency"] = json!(report.currency);
    document["before"] = report.data.before.as_ref().map(|before| period(1, before)).into();

    let with_message = |change: Change| {
        let message = report.describe(&change);
        (change, message)
    };
    let changes: Option<Vec<(Change, String)>> =
        report.changes().map(|changes| changes.into_iter().map(with_message).collect());
    document["changes"] = changes.map(|changes| printer.objects(&CHANGE_COLUMNS, &changes)).into();
    let advice: Vec<Advice> =
        report.recommendations().iter().map(|one| report.advice(one)).collect();
    document["recommendations"] = printer.objects(&ADVICE_COLUMNS, &advice);
    document["notes"] = json!(report.notes());

    let mut sink = JsonSink { printer, document };
    periods::table(report, &mut sink)?;
    sections::for_programs(report, &mut sink)?;
    Ok(sink.document)
}
