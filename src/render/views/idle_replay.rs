//! `sgpu idle --replay`: what the idle policy would have done, and the totals of each rule.

use std::io::{self, Write};

use serde_json::json;

use super::idle::{self, ACTION_COLUMNS};
use crate::model::action::PolicyAction;
use crate::policy::idle::{AffectedJobs, ReplayTotals};
use crate::render::{Cell, Column, Format, Printer, column, counted};

const TOTAL_COLUMNS: [Column<ReplayTotals>; 11] = [
    column("warn_after_seconds", "WARN-AFTER", |totals| totals.warn_after.map(Cell::Duration)),
    column("cancel_after_seconds", "CANCEL-AFTER", |totals| {
        totals.cancel_after.map(Cell::Duration)
    }),
    column("warned_jobs", "WARNED", |totals| Cell::count(Some(totals.warned.jobs))),
    column("warned_users", "USERS", |totals| Cell::count(totals.warned.users)),
    column("warned_jobs_back_to_work", "BACK-TO-WORK", |totals| {
        Cell::count(totals.warned.back_to_work)
    }),
    column("cancelled_jobs", "CANCELLED", |totals| Cell::count(Some(totals.cancelled.jobs))),
    column("cancelled_users", "USERS", |totals| Cell::count(totals.cancelled.users)),
    column("cancelled_jobs_back_to_work", "BACK-TO-WORK", |totals| {
        Cell::count(totals.cancelled.back_to_work)
    }),
    column("saved_gpu_seconds", "SAVED", |totals| totals.saved_gpu_time.map(Cell::GpuTime)),
    column("warned_jobs_unmeasured", "UNMEASURED", |totals| Cell::count(totals.warned.unmeasured)),
    column("cancelled_jobs_unmeasured", "UNMEASURED", |totals| {
        Cell::count(totals.cancelled.unmeasured)
    }),
];

/// CSV and `-P` hold one table, so they have only the actions.
pub fn print_actions_and_totals(
    printer: &mut Printer<impl Write>,
    actions: &[PolicyAction],
    totals: &[ReplayTotals],
) -> io::Result<()> {
    if printer.format == Format::Json {
        return printer.json(json!({
            "acts": printer.objects(&ACTION_COLUMNS, actions),
            "totals": printer.objects(&TOTAL_COLUMNS, totals),
        }));
    }
    idle::print_actions(printer, actions)?;
    if printer.format != Format::Table || !printer.header || actions.is_empty() {
        return Ok(());
    }
    for totals in totals {
        printer.section("Totals:")?;
        printer.paragraph(&sentence(totals.warned, "warned"))?;
        printer.paragraph(&sentence(totals.cancelled, "cancelled"))?;
        if let Some(saved) = totals.saved_gpu_time.filter(|_| totals.cancelled.jobs > 0) {
            let hours = Cell::gpu_hours(saved);
            printer.paragraph(&format!("That would have saved {hours} of idle GPU time."))?;
        }
    }
    Ok(())
}

fn sentence(affected: AffectedJobs, verb: &str) -> String {
    if affected.jobs == 0 {
        return format!("No job would have been {verb}.");
    }
    let jobs = counted(affected.jobs, "job");
    let users = affected.users.map(|users| format!(" of {}", counted(users, "user")));
    let back =
        affected.back_to_work.map(|jobs| format!(" {jobs} of them later went back to work."));
    let unmeasured = (affected.unmeasured.filter(|jobs| *jobs > 0))
        .map(|jobs| format!(" {jobs} more may have, at a time that has no readings."));
    let [users, back, unmeasured] = [users, back, unmeasured].map(Option::unwrap_or_default);
    format!("{jobs}{users} would have been {verb}.{back}{unmeasured}")
}

/// Prints one row for each rule that was tried.
pub fn print_totals(printer: &mut Printer<impl Write>, totals: &[ReplayTotals]) -> io::Result<()> {
    let key_if = |key, is_shown: bool| if is_shown { key } else { "" };
    let has_unmeasured = totals.iter().any(|rule| rule.cancelled.unmeasured > Some(0));
    let layout = format!(
        "{} {} warned_jobs warned_users?1 cancelled_jobs cancelled_users \
         cancelled_jobs_back_to_work {} saved_gpu_seconds",
        key_if("warn_after_seconds", totals.iter().any(|rule| rule.warn_after.is_some())),
        key_if("cancel_after_seconds", totals.iter().any(|rule| rule.cancel_after.is_some())),
        key_if("cancelled_jobs_unmeasured", has_unmeasured),
    );
    idle::print(printer, "totals", &TOTAL_COLUMNS, &layout, "", totals)?;
    if printer.format == Format::Table && printer.header {
        writeln!(printer.out)?;
        printer.text(
            "BACK-TO-WORK counts the cancelled jobs that in fact used their GPUs again. SAVED is \
             the idle GPU time that the cancellations would have freed.",
        )?;
        if has_unmeasured {
            printer.text("UNMEASURED counts the jobs that may have worked again, at a time with no readings.")?;
        }
    }
    Ok(())
}
