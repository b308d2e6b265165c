//! `sgpu idle`: the GPUs that jobs hold without using, stalled jobs, and the idle policy's actions.

use std::io::{self, Write};

use serde_json::json;

use crate::model::action::PolicyAction;
use crate::query::cluster::idle::{IdleLine, StalledLine, WastingRuns};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control};

const IDLE_COLUMNS: [Column<IdleLine>; 16] = [
    column("job_id", "JOBID", |line| Cell::id(&line.run.job.shown_id().to_string())),
    column("cluster", "CLUSTER", |line| Cell::word(Some(&line.run.cluster))),
    column("name", "NAME", |line| Cell::text(&line.run.job.name)),
    column("user", "USER", |line| Cell::text(&line.run.job.user)),
    column("account", "ACCOUNT", |line| Cell::text(&line.run.job.account)),
    column("partition", "PARTITION", |line| Cell::text(&line.run.job.partition)),
    column("nodes", "NODES", |line| Some(Cell::Names(line.run.recorded_nodes.clone()))),
    column("gpus", "GPUS", |line| Cell::count(line.run.job.gpus)),
    column("gpus_at_zero", "IDLE", |line| Cell::count(Some(line.zero_times.len() as u32))),
    column("since", "SINCE", |line| {
        Some(Cell::ShortInstant { at: line.now - *line.zero_times.iter().min()?, now: line.now })
    }),
    column("zero_for_seconds", "IDLE-FOR", |line| {
        line.zero_times.iter().min().copied().map(Cell::Duration)
    }),
    column("zero_gpu_seconds", "WASTED", |line| Some(Cell::GpuTime(line.wasted_gpu_time()))),
    column("jobs_waiting", "WAITING", |line| Cell::count(line.waiting_jobs)),
    column("exempt", "EXEMPT", |line| Some(Cell::Flag(line.is_exempt))),
    column("reason", "REASON", |line| Cell::text(&line.spared.as_ref()?.reason)),
    column("spared", "SPARED", |line| Cell::text(&line.spared.as_ref()?.outcome)),
];

const STALLED_COLUMNS: [Column<StalledLine>; 15] = [
    column("job_id", "JOBID", |line| Cell::id(&line.run.job.shown_id().to_string())),
    column("cluster", "CLUSTER", |line| Cell::word(Some(&line.run.cluster))),
    column("name", "NAME", |line| Cell::text(&line.run.job.name)),
    column("user", "USER", |line| Cell::text(&line.run.job.user)),
    column("account", "ACCOUNT", |line| Cell::text(&line.run.job.account)),
    column("partition", "PARTITION", |line| Cell::text(&line.run.job.partition)),
    column("nodes", "NODES", |line| Some(Cell::Names(line.run.recorded_nodes.clone()))),
    column("gpus", "GPUS", |line| Cell::count(line.run.job.gpus)),
    column("since", "SINCE", |line| {
        Some(Cell::ShortInstant { at: line.stall.span.start, now: line.now })
    }),
    column("stalled_for_seconds", "STALLED-FOR", |line| {
        Some(Cell::Duration(line.stall.span.len()))
    }),
    column("stalled_gpu_seconds", "WASTED", |line| Some(Cell::GpuTime(line.stall.gpu_time))),
    column("jobs_waiting", "WAITING", |line| Cell::count(line.waiting_jobs)),
    column("suspect_node", "SUSPECT", |line| Cell::word(Some(&line.stall.suspect.as_ref()?.node))),
    column("suspect_gpu_index", "GPU", |line| {
        Cell::count(line.stall.suspect.as_ref()?.gpu_index.map(|index| index.0))
    }),
    column("evidence", "EVIDENCE", |line| Some(Cell::Text(line.stall.evidence()))),
];

const STALLED_LAYOUT: &str = "job_id name?1 user account?3 nodes?2 gpus since stalled_for_seconds \
    stalled_gpu_seconds jobs_waiting";

pub(super) const ACTION_COLUMNS: [Column<PolicyAction>; 14] = [
    column("time", "TIME", |action| Some(Cell::Instant(action.at))),
    column("act", "ACTION", |action| Cell::word(Some(action.kind.word()))),
    column("job_id", "JOBID", |action| Cell::id(&action.job.shown_id().to_string())),
    column("cluster", "CLUSTER", |action| Cell::word(Some(&action.cluster))),
    column("name", "NAME", |action| Cell::text(&action.job.name)),
    column("user", "USER", |action| Cell::text(&action.job.user)),
    column("gpus", "GPUS", |action| Cell::count(action.job.gpus)),
    column("since", "SINCE", |action| {
        Some(Cell::ShortInstant { at: action.since, now: action.at })
    }),
    column("outcome", "OUTCOME", |action| Cell::text(&action.outcome)),
    column("evidence", "EVIDENCE", |action| Cell::word(Some(&action.evidence))),
    column("reason", "REASON", |action| Cell::text(&action.reason)),
    column("dry_run", "DRY-RUN", |action| Some(Cell::Flag(action.is_dry_run))),
    column("idle_after_gpu_seconds", "IDLE-AFTER", |action| {
        Some(Cell::GpuTime(action.aftermath?.idle_gpu_time))
    }),
    column("back_to_work", "BACK-TO-WORK", |action| {
        action.aftermath?.went_back_to_work.map(Cell::Flag)
    }),
];

pub(super) fn print<R>(
    printer: &mut Printer<impl Write>,
    json_key: &str,
    columns: &[Column<R>],
    layout: &str,
    text_if_empty: &str,
    rows: &[R],
) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({ json_key: printer.objects(columns, rows) })),
        Format::Csv | Format::Parsable(_) => printer.separated(columns, rows),
        Format::Table if rows.is_empty() && printer.header => printer.text(text_if_empty),
        Format::Table => printer.table(&Layout::of(columns, layout), rows),
    }
}

/// Stalled jobs have a list of their own, so that a script which acts on idle jobs does not take
/// them for such. CSV, `-P` and a table without a header have only the idle jobs.
pub fn print_now(printer: &mut Printer<impl Write>, runs: &WastingRuns) -> io::Result<()> {
    let lines = &runs.idle;
    if printer.format == Format::Json {
        return printer.json(json!({
            "jobs": printer.objects(&IDLE_COLUMNS, lines),
            "stalled_jobs": printer.objects(&STALLED_COLUMNS, &runs.stalled),
        }));
    }
    let exempt = if lines.iter().any(|line| line.is_exempt) { "exempt" } else { "" };
    let layout = format!(
        "job_id name?1 user account?3 nodes?2 gpus gpus_at_zero since zero_for_seconds \
         zero_gpu_seconds jobs_waiting {exempt}"
    );
    print(
        printer,
        "jobs",
        &IDLE_COLUMNS,
        &layout,
        "No job holds a GPU that is measured at 0%.",
        lines,
    )?;
    if printer.format != Format::Table {
        return Ok(());
    }
    // A sentence is too long for a column. Scripts, which turn the header off, get only the rows.
    if printer.header {
        for action in lines.iter().filter_map(|line| line.spared.as_ref()) {
            let why = escape_control(action.outcome.as_deref().unwrap_or_default());
            printer.text(&format!("Job {} is spared: {why}.", action.job.shown_id()))?;
        }
        if !runs.stalled.is_empty() {
            printer.section("Jobs that seem to hang while their GPUs read as busy:")?;
            return print_stalled(printer, &runs.stalled);
        }
    }
    printer.age()
}

pub fn print_stalled(printer: &mut Printer<impl Write>, lines: &[StalledLine]) -> io::Result<()> {
    let text_if_empty = "No running job has been found to be stalled.";
    print(printer, "stalled_jobs", &STALLED_COLUMNS, STALLED_LAYOUT, text_if_empty, lines)?;
    if printer.format != Format::Table {
        return Ok(());
    }
    if printer.header {
        for line in lines {
            printer.text(&format!("Job {}: {}", line.run.job.shown_id(), line.stall.evidence()))?;
        }
    }
    printer.age()
}

pub fn print_actions(
    printer: &mut Printer<impl Write>,
    actions: &[PolicyAction],
) -> io::Result<()> {
    let layout = "time act job_id name?3 user gpus?2 since?1 outcome evidence?4";
    let text_if_empty = "No job was warned, cancelled or found stalled in this period.";
    print(printer, "acts", &ACTION_COLUMNS, layout, text_if_empty, actions)
}
