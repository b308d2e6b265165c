//! The rows that the collector has set aside.

use std::io::{self, Write};

use serde_json::json;

use crate::model::RejectedRow;
use crate::render::{Cell, Column, Format, Layout, Printer, column};

const COLUMNS: [Column<RejectedRow>; 7] = [
    column("id", "ID", |row| Some(Cell::Count(row.id.0))),
    column("time", "TIME", |row| Some(Cell::Instant(row.seen))),
    column("cluster", "CLUSTER", |row| Cell::word(Some(&row.cluster))),
    column("node", "NODE", |row| Cell::word(Some(&row.node))),
    column("kind", "KIND", |row| Cell::text(&row.kind)),
    column("raw_id", "JOB", |row| Cell::count(row.job.map(|job| job.0))),
    column("reason", "REASON", |row| Cell::word(Some(&row.reason))),
];

pub fn print(printer: &mut Printer<impl Write>, rows: &[RejectedRow]) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({ "rejected": printer.objects(&COLUMNS, rows) })),
        Format::Csv | Format::Parsable(_) => printer.separated(&COLUMNS, rows),
        Format::Table if rows.is_empty() && printer.header => {
            printer.text("No rows are set aside.")
        }
        Format::Table => {
            let has_several_clusters = rows.iter().any(|row| row.cluster != rows[0].cluster);
            let cluster = if has_several_clusters { "cluster" } else { "" };
            let layout = format!("id time {cluster} node kind raw_id reason");
            printer.table(&Layout::of(&COLUMNS, &layout), rows)
        }
    }
}
