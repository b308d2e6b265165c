//! `sgpu health`: the problems that need attention, and the history of a node or a GPU.

use std::io::{self, Write};

use serde_json::json;

use crate::model::health::{Health, HistoryEntry, JobsHit, Problem, UnmeasuredNode};
use crate::model::{GpuIndex, GpuUuid, JobId, UnixMs};
use crate::render::{Cell, Column, Format, Printer, column, counted, escape_control};

/// What is shown. CSV has room for only one table, which is the one that is named first here.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    Problems,
    ProblemsThenHistory,
    /// The other formats show the problems too.
    History,
}

pub const PROBLEM_COLUMNS: [Column<Problem>; 15] = [
    column("cluster", "CLUSTER", |problem| Cell::word(Some(&problem.cluster))),
    column("node", "NODE", |problem| Cell::word(Some(&problem.node))),
    column("gpu_index", "GPU", |problem| index_cell(problem.gpu_index)),
    column("code", "CODE", |problem| Cell::word(Some(problem.code.word()))),
    column("severity", "SEVERITY", |problem| Cell::word(Some(problem.severity.word()))),
    column("since", "SINCE", |problem| Some(Cell::Instant(problem.since))),
    column("message", "MESSAGE", |problem| Cell::word(Some(&problem.message))),
    column("action", "ACTION", |problem| Cell::word(Some(&problem.action))),
    column("id", "ID", |problem| Some(Cell::Text(problem.id.to_string()))),
    column("gpu_uuid", "UUID", |problem| uuid_cell(problem.gpu_uuid.as_ref())),
    column("occurrences", "TIMES", |problem| Some(Cell::Count(problem.occurrences))),
    column("jobs_hit", "JOBS", |problem| Cell::count(Some(problem.jobs.as_ref()?.count))),
    column("jobs_hit_gpu_seconds", "GPU-TIME", |problem| {
        Some(Cell::GpuTime(problem.jobs.as_ref()?.gpu_time))
    }),
    column("job_ids", "JOBIDS", |problem| Some(Cell::Texts(job_ids(problem.jobs.as_ref()?)))),
    column("command", "COMMAND", |problem| Cell::text(&problem.command)),
];

const HISTORY_COLUMNS: [Column<HistoryEntry>; 8] = [
    column("cluster", "CLUSTER", |entry| Cell::word(Some(&entry.cluster))),
    column("node", "NODE", |entry| Cell::word(Some(&entry.node))),
    column("gpu_index", "GPU", |entry| index_cell(entry.gpu_index)),
    column("gpu_uuid", "UUID", |entry| uuid_cell(entry.gpu_uuid.as_ref())),
    column("event", "EVENT", |entry| Cell::word(Some(&entry.event))),
    column("start", "START", |entry| Some(Cell::Instant(entry.span.start))),
    column("end", "END", end_cell),
    column("message", "MESSAGE", |entry| Cell::word(Some(&entry.message))),
];

const UNMEASURED_COLUMNS: [Column<UnmeasuredNode>; 3] = [
    column("cluster", "CLUSTER", |node| Cell::word(Some(&node.cluster))),
    column("node", "NODE", |node| Cell::word(Some(&node.node))),
    column("silent", "SILENT", |node| Some(Cell::Flag(node.is_silent))),
];

fn index_cell(index: Option<GpuIndex>) -> Option<Cell> {
    Cell::count(index.map(|index| index.0))
}

fn uuid_cell(uuid: Option<&GpuUuid>) -> Option<Cell> {
    Cell::word(uuid.map(|uuid| uuid.0.as_str()))
}

fn end_cell(entry: &HistoryEntry) -> Option<Cell> {
    (entry.span.end != UnixMs::NEVER).then_some(Cell::Instant(entry.span.end))
}

fn job_ids(jobs: &JobsHit) -> Vec<String> {
    jobs.newest.iter().map(JobId::to_string).collect()
}

pub fn print(printer: &mut Printer<impl Write>, health: &Health, rows: Rows) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({
            "problems": printer.objects(&PROBLEM_COLUMNS, &health.problems),
            "total": health.problems.len(),
            "acknowledged": printer.objects(&PROBLEM_COLUMNS, &health.acknowledged),
            "measured_nodes": health.measured_nodes,
            "unmeasured_nodes": printer.objects(&UNMEASURED_COLUMNS, &health.unmeasured_nodes),
            "uncompared_nodes": health.uncompared_nodes,
            "history": (rows != Rows::Problems)
                .then(|| printer.objects(&HISTORY_COLUMNS, &health.history)),
        })),
        Format::Csv | Format::Parsable(_) if rows == Rows::History => {
            printer.separated(&HISTORY_COLUMNS, &health.history)
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&PROBLEM_COLUMNS, &health.problems),
        Format::Table => {
            for problem in &health.problems {
                print_problem(printer, problem)?;
            }
            if printer.header {
                let summary = summary(printer, health);
                printer.text(&summary)?;
            }
            if rows == Rows::Problems { Ok(()) } else { print_history(printer, &health.history) }
        }
    }
}

pub fn print_acknowledged(
    printer: &mut Printer<impl Write>,
    problems: &[Problem],
) -> io::Result<()> {
    match printer.format {
        Format::Json => {
            printer.json(json!({ "acknowledged": printer.objects(&PROBLEM_COLUMNS, problems) }))
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&PROBLEM_COLUMNS, problems),
        Format::Table => problems.iter().try_for_each(|Problem { id, node, message, .. }| {
            printer.text(&format!("Acknowledged {id} on {node}: {message}"))
        }),
    }
}

fn place(node: &str, gpu: Option<GpuIndex>) -> String {
    gpu.map_or(node.to_owned(), |index| format!("{node} GPU {index}"))
}

fn print_problem(printer: &mut Printer<impl Write>, problem: &Problem) -> io::Result<()> {
    printer.heading(&format!(
        "{}  {}  {}  since {}  id {}",
        problem.severity.word().to_uppercase(),
        place(&problem.node, problem.gpu_index),
        problem.code.word(),
        printer.show(Some(Cell::Instant(problem.since))),
        problem.id
    ))?;
    let mut evidence = problem.message.clone();
    if let Some(jobs) = problem.jobs.as_ref().filter(|jobs| jobs.count > 0) {
        let ids = job_ids(jobs).join(", ");
        let named = match jobs.newest.len() {
            0 => String::new(),
            all if all == jobs.count as usize => format!(": {ids}"),
            _ => format!(", among them {ids}"),
        };
        let [count, time] = [counted(jobs.count, "job"), Cell::gpu_hours(jobs.gpu_time)];
        evidence += &format!(" It hit {count} with {time} of GPU time{named}.");
    }
    printer.indented(&evidence)?;
    printer.indented(problem.advice())?;
    if let Some(command) = &problem.command {
        writeln!(printer.out, "    {}", escape_control(command))?;
    }
    writeln!(printer.out)
}

/// Counts the problems, and says of which nodes nothing is known.
fn summary(printer: &Printer<impl Write>, health: &Health) -> String {
    let measured = counted(health.measured_nodes, "node");
    let mut sentences = vec![match (health.problems.len() as u32, health.measured_nodes) {
        (0, 0) => "No open problem is recorded, but there are no present readings.".to_owned(),
        (0, _) => format!("Nothing needs attention on the {measured} whose GPUs are being read."),
        (count, _) => format!(
            "{} in all. To stop listing one until it occurs again, run `sgpu health --ack ID`.",
            counted(count, "problem")
        ),
    }];
    if !health.acknowledged.is_empty() {
        let count = counted(health.acknowledged.len() as u32, "acknowledged problem");
        let nodes = health.acknowledged.iter().map(|problem| problem.node.clone());
        sentences.push(format!("That leaves out {count} on {}.", node_list(printer, nodes)));
    }
    for (is_silent, cause) in [(true, "no daemon reports"), (false, "no GPU is being read")] {
        let unmeasured = health.unmeasured_nodes.iter().filter(|node| node.is_silent == is_silent);
        if unmeasured.clone().next().is_some() {
            let nodes = node_list(printer, unmeasured.map(|node| node.node.clone()));
            sentences.push(format!("The present state of {nodes} is unknown: {cause} there."));
        }
    }
    if !health.uncompared_nodes.is_empty() {
        let nodes = node_list(printer, health.uncompared_nodes.iter().cloned());
        sentences.push(format!(
            "The jobs' failures and speed on {nodes} are not judged, because too few similar jobs \
             ran both there and on other nodes."
        ));
    }
    sentences.join(" ")
}

fn node_list(printer: &Printer<impl Write>, nodes: impl Iterator<Item = String>) -> String {
    let mut nodes: Vec<String> = nodes.collect();
    nodes.sort_by_key(|node| (node.len(), node.clone()));
    nodes.dedup();
    printer.show(Some(Cell::Names(nodes)))
}

fn print_history(printer: &mut Printer<impl Write>, history: &[HistoryEntry]) -> io::Result<()> {
    printer.section("History")?;
    if history.is_empty() && printer.header {
        return printer.text("No fault and no drain is recorded in this period.");
    }
    for entry in history {
        let start = printer.show(Some(Cell::Instant(entry.span.start)));
        let end = end_cell(entry).map_or("now".to_owned(), |end| end.human(printer.zone));
        let time = if start == end { start } else { format!("{start} to {end}") };
        let place = place(&entry.node, entry.gpu_index);
        printer.heading(&format!("{time}  {place}  {}", entry.event))?;
        printer.indented(&entry.message)?;
    }
    Ok(())
}
