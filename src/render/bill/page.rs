//! A bill as one HTML file, in which each account's statement prints on a sheet of its own.

use anyhow::Result;
use askama::Template;

use super::Bill;
use super::text::DEFINITIONS;
use crate::accounting::billing::Line;
use crate::model::Zone;
use crate::render::{Cell, Layout, escape_control};

#[derive(Template)]
#[template(path = "statements.html")]
struct Page {
    title: String,
    issuer: Vec<String>,
    sheets: Vec<Sheet>,
    definitions: &'static str,
}

struct Sheet {
    title: String,
    period: String,
    warnings: Vec<String>,
    table: Table,
    total: String,
    runs: Table,
}

#[derive(Default)]
struct Table {
    head: Vec<Field>,
    rows: Vec<Vec<Field>>,
}

struct Field {
    text: String,
    is_number: bool,
}

impl Table {
    fn new<R>(layout: &Layout<R>, rows: &[R], zone: Zone) -> Self {
        let mut table = Self { head: Vec::new(), rows: rows.iter().map(|_| Vec::new()).collect() };
        for column in layout.columns() {
            let cells: Vec<Option<Cell>> = rows.iter().map(column.cell).collect();
            let is_number = cells.iter().flatten().all(Cell::is_number);
            table.head.push(Field { text: column.title.to_owned(), is_number });
            for (row, text) in table.rows.iter_mut().zip(Cell::column_texts(&cells, zone)) {
                row.push(Field { text, is_number });
            }
        }
        table
    }
}

impl Sheet {
    fn new(bill: &Bill, table: Table, runs: Table) -> Self {
        Self {
            title: bill.title(),
            period: bill.period(),
            warnings: bill.warnings().iter().map(|warning| escape_control(warning)).collect(),
            table,
            total: bill.total_text(),
            runs,
        }
    }

    fn summary(bill: &Bill) -> Self {
        let payers: Vec<&[Line]> = bill.by_payer().collect();
        Self::new(bill, Table::new(&bill.payers_layout(), &payers, bill.zone()), Table::default())
    }

    fn statement(bill: &Bill) -> Self {
        let lines = Table::new(&bill.lines_layout(), &bill.line_rows(), bill.zone());
        Self::new(bill, lines, Table::new(&bill.items_layout(), &bill.item_rows(), bill.zone()))
    }
}

/// A bill of several accounts begins with a sheet of their totals.
pub fn html(bill: &Bill) -> Result<String> {
    let mut sheets = Vec::new();
    if bill.addressee.is_some() {
        sheets.push(Sheet::statement(bill));
    } else {
        if bill.by_payer().count() != 1 {
            sheets.push(Sheet::summary(bill));
        }
        sheets.extend(bill.statements().iter().map(Sheet::statement));
    }
    let issuer = bill.config.billing.issuer.as_deref().unwrap_or_default();
    let issuer = issuer.lines().map(escape_control).collect();
    Ok(Page { title: bill.title(), issuer, sheets, definitions: DEFINITIONS }.render()?)
}
