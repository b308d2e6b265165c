//! A bill as text, for a terminal, an email or a printer.

use std::io::{self, Write};

use super::{Bill, BillForm};
use crate::accounting::billing::Line;
use crate::render::Printer;

pub(super) const DEFINITIONS: &str = "A GPU-hour is one whole GPU held for one hour, whether busy \
    or idle. Each line's cost is computed from its exact time, and rounded to the cent.";

pub(super) fn print(
    printer: &mut Printer<impl Write>,
    bill: &Bill,
    form: BillForm,
) -> io::Result<()> {
    if !printer.header && bill.has_items {
        return printer.table(&bill.items_layout(), &bill.item_rows());
    }
    if !printer.header {
        return printer.table(&bill.lines_layout(), &bill.line_rows());
    }
    if form == BillForm::Whole || bill.lines.is_empty() {
        return print_one(printer, bill);
    }
    for (index, statement) in bill.statements().iter().enumerate() {
        if index > 0 {
            // A printer starts a new page at a form feed.
            writeln!(printer.out, "\x0c")?;
        }
        print_one(printer, statement)?;
    }
    Ok(())
}

fn print_one(printer: &mut Printer<impl Write>, bill: &Bill) -> io::Result<()> {
    printer.heading(&bill.title())?;
    printer.text(&bill.period())?;
    for warning in bill.warnings() {
        printer.text(&warning)?;
    }
    if let (Some(_), Some(issuer)) = (&bill.addressee, &bill.config.billing.issuer) {
        printer.section("Issued by:")?;
        issuer.lines().try_for_each(|line| printer.indented(line))?;
    }
    writeln!(printer.out)?;
    if bill.lines.is_empty() {
        return printer.text("No GPU time is recorded for this period.");
    }

    let payers: Vec<&[Line]> = bill.by_payer().collect();
    if 1 < payers.len() && payers.len() < bill.lines.len() {
        printer.table(&bill.payers_layout(), &payers)?;
        printer.section("Lines:")?;
    }
    printer.table(&bill.lines_layout(), &bill.line_rows())?;
    writeln!(printer.out)?;
    printer.heading(&format!("Total: {}", bill.total_text()))?;
    if bill.has_items {
        printer.section("Runs:")?;
        printer.table(&bill.items_layout(), &bill.item_rows())?;
    }
    if bill.addressee.is_some() {
        writeln!(printer.out)?;
        printer.text(DEFINITIONS)?;
    }
    Ok(())
}
