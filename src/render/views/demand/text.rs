//! `sgpu demand` for people. Each table is followed by what its figures mean, and by what they
//! leave out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::DemandTable;
use super::columns::{FITS, REASONS, TYPES, WAITS, percent};
use crate::model::Millis;
use crate::model::demand::{Demand, DemandQuery, Occupancy, ReasonWaits, SizeKind, WaitCause};
use crate::policy::report::covers_all;
use crate::render::{Cell, Column, Layout, Printer, column, keys_where};

/// A figure that covers at least this much of the period needs no note about the rest.
const NEARLY_ALL_PERCENT: i64 = 99;
const MAX_REASONS_PER_ROW: usize = 2;

pub fn print(
    printer: &mut Printer<impl Write>,
    query: &DemandQuery,
    demand: &Demand,
    only: Option<DemandTable>,
) -> io::Result<()> {
    if printer.header {
        let [from, to] = [demand.window.start, demand.window.end]
            .map(|at| printer.show(Some(Cell::Instant(at))));
        printer.heading(&format!("Demand for GPUs from {from} to {to}"))?;
    }
    if demand.types.is_empty() && demand.reasons.is_empty() {
        return notes(
            printer,
            ["sgpu has no matching run or waiting job in this period.".to_owned()],
        );
    }
    for &table in DemandTable::ALL.iter().filter(|table| only.is_none_or(|only| only == **table)) {
        match table {
            DemandTable::Types => print_types(printer, query, demand)?,
            DemandTable::Waits => print_waits(printer, demand)?,
            DemandTable::Reasons => print_reasons(printer, query, demand, only)?,
            DemandTable::Fits => print_fits(printer, query, demand)?,
        }
    }
    Ok(())
}

fn notes(
    printer: &mut Printer<impl Write>,
    sentences: impl IntoIterator<Item = String>,
) -> io::Result<()> {
    if !printer.header {
        return Ok(());
    }
    printer.text(&Vec::from_iter(sentences).join(" "))
}

fn type_name(gpu_type: &Option<String>) -> &str {
    gpu_type.as_deref().unwrap_or("GPUs of no known type")
}

fn print_types(
    printer: &mut Printer<impl Write>,
    query: &DemandQuery,
    demand: &Demand,
) -> io::Result<()> {
    printer.section("How full each type was")?;
    let has_capacity = demand.types.iter().any(|row| row.occupancy.is_some());
    let keys = keys_where(&[
        ("type gpu_seconds utilization_percent", true),
        ("installed_gpus?2 in_service_gpus allocated_gpus peak_allocated_gpus?1", has_capacity),
        ("full_percent median_wait_seconds p90_wait_seconds?3", true),
    ]);
    printer.table(&Layout::of(&TYPES, &keys), &demand.types)?;

    let mut sentences = Vec::new();
    if has_capacity {
        sentences.push(format!(
            "FULL is the part of the time in which jobs held at least {}% of the GPUs in service. \
             Free GPUs on drained or down nodes are not in service. IN-SERVICE and ALLOCATED are \
             mean numbers of GPUs.",
            Occupancy::FULL_PERCENT
        ));
    }
    sentences.extend(partly_observed(printer, demand));
    sentences.extend(partly_measured(printer, demand));
    if let Some(first) = demand.first_record.filter(|first| *first > demand.window.start) {
        let first = printer.show(Some(Cell::Instant(first)));
        sentences.push(format!("The records begin at {first}."));
    }
    if query.scope.filters_jobs() {
        sentences
            .push("FULL is unknown with a filter on users, accounts or partitions.".to_owned());
    } else if demand.types.iter().any(|row| row.usage.imported > Millis::ZERO) {
        sentences.push("FULL is unknown for the time of imported runs.".to_owned());
    }
    notes(printer, sentences)
}

/// Names the types whose capacity is known for only a part of the period.
fn partly_observed(printer: &Printer<impl Write>, demand: &Demand) -> Option<String> {
    let period = demand.window.len();
    let mut parts = Vec::new();
    for row in &demand.types {
        let Some(Occupancy { observed, .. }) = row.occupancy else { continue };
        if 100 * observed.0 < NEARLY_ALL_PERCENT * period.0 {
            let part = printer.show(percent(observed, period));
            parts.push(format!("{part} for {}", type_name(&row.gpu_type)));
        }
    }
    (!parts.is_empty())
        .then(|| format!("These figures cover only part of the period: {}.", parts.join(", ")))
}

/// Names the types whose utilization is known for only a part of their GPU time.
fn partly_measured(printer: &Printer<impl Write>, demand: &Demand) -> Option<String> {
    let mut parts = Vec::new();
    for row in &demand.types {
        let measured = row.usage.measured();
        if measured > Millis::ZERO && !covers_all(measured, &row.usage) {
            let part = printer.show(percent(measured, row.usage.allocated));
            parts.push(format!("{part} for {}", type_name(&row.gpu_type)));
        }
    }
    (!parts.is_empty())
        .then(|| format!("UTIL covers only the GPU time that was measured: {}.", parts.join(", ")))
}

fn print_waits(printer: &mut Printer<impl Write>, demand: &Demand) -> io::Result<()> {
    printer.section("Waits by partition and job size")?;
    if demand.waits.is_empty() {
        return notes(printer, ["No run started in this period.".to_owned()]);
    }
    if demand.waits.iter().all(|row| row.waits.is_none()) {
        let sentence = "The waits are unknown, because the runs have no Submit or Eligible time.";
        return notes(printer, [sentence.to_owned()]);
    }
    let keys = "type partition size runs gpu_seconds median_wait_seconds p90_wait_seconds \
        longest_wait_seconds?1";
    printer.table(&Layout::of(&WAITS, keys), &demand.waits)?;
    let mut sentences = vec![
        "Runs count by their GPU time: half of it waited no longer than MEDIAN, and nine tenths no \
         longer than P90."
            .to_owned(),
    ];
    let unknown = Millis(demand.waits.iter().map(|row| row.unknown.0).sum());
    if unknown > Millis::ZERO {
        let unknown = Cell::gpu_hours(unknown);
        sentences.push(format!("The wait is unknown for runs with {unknown} of GPU time."));
    }
    notes(printer, sentences)
}

/// All the waiting for one type that has one cause.
struct CauseRow {
    gpu_type: Option<String>,
    cause: WaitCause,
    gpu_time: Millis,
    /// The waiting for this type, whatever the cause.
    type_total: Millis,
    reasons: String,
}

const CAUSES: [Column<CauseRow>; 5] = [
    column("type", "TYPE", |row| Cell::word(Some(row.gpu_type.as_deref().unwrap_or("(any)")))),
    column("cause", "CAUSE", |row| Cell::word(Some(describe(row.cause)))),
    column("gpu_seconds", "GPU-TIME", |row| {
        (row.gpu_time > Millis::ZERO).then_some(Cell::GpuTime(row.gpu_time))
    }),
    column("percent", "SHARE", |row| percent(row.gpu_time, row.type_total)),
    column("reasons", "REASON", |row| Cell::word(Some(&row.reasons))),
];

fn describe(cause: WaitCause) -> &'static str {
    match cause {
        WaitCause::Capacity => "lack of GPUs",
        WaitCause::Unavailable => "nodes down or reserved",
        WaitCause::Limit => "quota or limit",
        WaitCause::User => "user's choice",
        WaitCause::Blocked => "admin's hold or error",
        WaitCause::Other => "other",
    }
}

/// The rows must be in order of type and cause.
fn by_cause(rows: &[ReasonWaits]) -> Vec<CauseRow> {
    let total = |rows: &[ReasonWaits]| Millis(rows.iter().map(|row| row.time.gpu_time.0).sum());
    let mut causes = Vec::new();
    for of_type in rows.chunk_by(|a, b| a.gpu_type == b.gpu_type) {
        for of_cause in of_type.chunk_by(|a, b| a.cause == b.cause) {
            causes.push(CauseRow {
                gpu_type: of_cause[0].gpu_type.clone(),
                cause: of_cause[0].cause,
                gpu_time: total(of_cause),
                type_total: total(of_type),
                reasons: main_reasons(of_cause),
            });
        }
    }
    causes
}

fn main_reasons(rows: &[ReasonWaits]) -> String {
    let mut times: BTreeMap<&str, Millis> = BTreeMap::new();
    for row in rows {
        *times.entry(&row.reason).or_default() += row.time.gpu_time;
    }
    let mut reasons: Vec<&str> = times.keys().copied().collect();
    reasons.sort_by_key(|reason| Reverse(times[reason]));
    let more = reasons.split_off(reasons.len().min(MAX_REASONS_PER_ROW));
    match more.len() {
        0 => reasons.join(", "),
        count => format!("{} and {count} more", reasons.join(", ")),
    }
}

fn print_reasons(
    printer: &mut Printer<impl Write>,
    query: &DemandQuery,
    demand: &Demand,
    only: Option<DemandTable>,
) -> io::Result<()> {
    printer.section("Why jobs waited")?;
    let queue = &demand.queue;
    if queue.watched.is_empty() {
        let cause = if query.scope.nodes.is_empty() {
            "sgpu did not watch the queue in this period, and sacct's records have no reasons"
        } else {
            "a waiting job is on no node. Leave out --nodelist to see them"
        };
        return notes(printer, [format!("Slurm's reasons are unknown, because {cause}.")]);
    }

    let mut sentences = Vec::new();
    if demand.reasons.is_empty() {
        sentences.push("No job was seen waiting for GPUs.".to_owned());
    } else {
        if only.is_some() {
            let keys = "type partition cause waiting_gpu_seconds waiting_job_seconds reason";
            printer.table(&Layout::of(&REASONS, keys), &demand.reasons)?;
        } else {
            let keys = "type cause gpu_seconds percent reasons";
            printer.table(&Layout::of(&CAUSES, keys), &by_cause(&demand.reasons))?;
        }
        sentences.push(
            "GPU-TIME is the time waited times the GPUs asked for. Slurm gives the same reasons \
             for a lack of GPUs as for a lack of CPUs or memory, so compare them with FULL."
                .to_owned(),
        );
    }
    for (cluster, watched) in &queue.watched {
        let part = printer.show(percent(*watched, demand.window.len()));
        sentences.push(format!("sgpu watched the queue of {cluster} for {part} of the period."));
    }
    if let Some(seen) = percent(queue.seen, queue.waited) {
        let seen = printer.show(Some(seen));
        sentences.push(format!("It saw {seen} of the waiting of the runs that started."));
    }
    notes(printer, sentences)
}

fn print_fits(
    printer: &mut Printer<impl Write>,
    query: &DemandQuery,
    demand: &Demand,
) -> io::Result<()> {
    printer.section("GPU time that would have fitted a smaller size")?;
    let mut sentences = Vec::new();
    if demand.fits.is_empty() {
        sentences
            .push("No measured run had a whole card for which there is a smaller size.".into());
    } else {
        let has_mixed_cards = demand.fits.windows(2).any(|pair| {
            pair[0].gpu_type == pair[1].gpu_type && pair[0].card_memory != pair[1].card_memory
        });
        let has_mig = demand.fits.iter().any(|fit| fit.kind == SizeKind::Mig);
        let keys = keys_where(&[
            ("type", true),
            ("card_memory_mib", has_mixed_cards),
            ("kind?3 size max_memory_mib?2 max_utilization_percent?2", true),
            ("fits_memory_gpu_seconds fits_gpu_seconds fits_percent unused_gpu_seconds?1", true),
            ("freed_gpu_seconds", has_mig),
        ]);
        printer.table(&Layout::of(&FITS, &keys), &demand.fits)?;
        sentences.push(format!(
            "A run FITS if its peak memory and its mean utilization leave a margin of {}% on that \
             size. SHARE is its part of the measured time, and UNUSED is of runs that stayed at \
             0%. Each row counts all that would fit it, so the rows do not add up.",
            query.margin_percent
        ));
        if has_mig {
            let mig = "Only runs with one GPU count for MIG. FREED is the time of whole cards that \
                splitting would have saved.";
            sentences.push(mig.to_owned());
        }
        let by_type = demand.fits.chunk_by(|a, b| a.gpu_type == b.gpu_type);
        let without_mig = by_type.filter(|fits| fits.iter().all(|fit| fit.kind != SizeKind::Mig));
        let names: Vec<&str> = without_mig.map(|fits| type_name(&fits[0].gpu_type)).collect();
        if !names.is_empty() {
            sentences.push(format!("sgpu knows no MIG profiles for {}.", names.join(", ")));
        }
    }
    let unknown: Vec<String> = (demand.types.iter())
        .filter(|row| row.fit_unknown > Millis::ZERO)
        .map(|row| format!("{} on {}", Cell::gpu_hours(row.fit_unknown), type_name(&row.gpu_type)))
        .collect();
    if !unknown.is_empty() {
        let unknown = unknown.join(", ");
        sentences.push(format!(
            "The fit is unknown for {unknown}, because memory or utilization was not measured."
        ));
    }
    notes(printer, sentences)
}
