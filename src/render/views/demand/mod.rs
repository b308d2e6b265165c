//! `sgpu demand`: how full each type of GPU was, who waited and why, and what would have fitted a
//! smaller size.

mod columns;
mod text;

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::demand::{Demand, DemandQuery, Occupancy};
use crate::model::{UnixMs, words};
use crate::render::{Cell, Format, Printer};
use columns::{FITS, REASONS, TYPES, WAITS, percent};

words! {
    DemandTable {
        Types = "types",
        Waits = "waits",
        Reasons = "reasons",
        Fits = "fits",
    }
}

/// With no `table`, text has all of them. CSV has room for only one, which is then the first.
pub fn print(
    printer: &mut Printer<impl Write>,
    query: &DemandQuery,
    demand: &Demand,
    table: Option<DemandTable>,
) -> io::Result<()> {
    match printer.format {
        Format::Table => text::print(printer, query, demand, table),
        Format::Json => printer.json(document(printer, query, demand)),
        Format::Csv | Format::Parsable(_) => match table.unwrap_or(DemandTable::Types) {
            DemandTable::Types => printer.separated(&TYPES, &demand.types),
            DemandTable::Waits => printer.separated(&WAITS, &demand.waits),
            DemandTable::Reasons => printer.separated(&REASONS, &demand.reasons),
            DemandTable::Fits => printer.separated(&FITS, &demand.fits),
        },
    }
}

fn document(printer: &Printer<impl Write>, query: &DemandQuery, demand: &Demand) -> Value {
    let value = |cell: Cell| cell.json(printer.zone);
    let instant = |at: UnixMs| value(Cell::Instant(at));
    let queue = &demand.queue;
    let watched = queue.watched.iter().map(|(cluster, time)| {
        json!({ "cluster": cluster, "watched_seconds": value(Cell::Duration(*time)) })
    });
    let reasons_span = queue.wider_span.unwrap_or(demand.window);
    json!({
        "from": instant(demand.window.start),
        "to": instant(demand.window.end),
        "full_at_percent": Occupancy::FULL_PERCENT,
        "margin_percent": query.margin_percent,
        "types": printer.objects(&TYPES, &demand.types),
        "waits": printer.objects(&WAITS, &demand.waits),
        "reasons": (!queue.watched.is_empty()).then(|| printer.objects(&REASONS, &demand.reasons)),
        "reasons_coverage": {
            "from": instant(reasons_span.start),
            "to": instant(reasons_span.end),
            "clusters": Value::from_iter(watched),
            "waiting_seen_percent": percent(queue.seen, queue.waited).map(value),
        },
        "fits": printer.objects(&FITS, &demand.fits),
    })
}
