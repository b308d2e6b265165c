//! `sgpu history`: one line for each run, or for each array.

mod selection;

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::json;

pub use selection::{LineSelection, SelectedLines, SortKey};

use super::usage::{self, HasUsage};
use crate::model::{JobState, Millis, Run, Usage, images};
use crate::render::{Cell, Column, Format, Layout, Printer, column, counted, keys_where};
use crate::slurm::hostlist;

const DEFAULT_LAYOUT: &str = "job_id name user account?6 partition?7 state \
    nodes?5 start?1 elapsed_seconds gpus gpu_seconds?3 utilization_percent \
    memory_peak_mib?2 energy_joules?4";

/// One run, or all the runs of an array.
#[derive(Clone, Debug)]
pub struct HistoryLine {
    pub run: Run,
    id: String,
    nodes: Vec<String>,
    runs: u32,
}

impl From<Run> for HistoryLine {
    fn from(run: Run) -> Self {
        let listed = run
            .job
            .nodes
            .as_deref()
            .and_then(|list| hostlist::expand(list).ok())
            .unwrap_or_default();
        let nodes: BTreeSet<String> =
            listed.into_iter().chain(run.recorded_nodes.clone()).collect();
        Self {
            id: run.job.shown_id().to_string(),
            nodes: nodes.into_iter().collect(),
            runs: 1,
            run,
        }
    }
}

impl HistoryLine {
    /// The nodes of the run that its figures do not cover.
    pub fn missing_nodes(&self) -> Vec<String> {
        if self.run.usage.imported > Millis::ZERO {
            return Vec::new();
        }
        self.nodes.iter().filter(|node| !self.run.recorded_nodes.contains(node)).cloned().collect()
    }

    fn merge(&mut self, other: Self) {
        let run = &mut self.run;
        let more = other.run;
        run.usage += more.usage;
        run.peaks = run.peaks.max(more.peaks);
        run.start = std::cmp::min_by_key(run.start, more.start, |boundary| boundary.at);
        run.end =
            run.end.zip(more.end).map(|(a, b)| std::cmp::max_by_key(a, b, |boundary| boundary.at));
        run.elapsed = run.elapsed.max(more.elapsed);
        run.cpu_time = run.cpu_time.into_iter().chain(more.cpu_time).reduce(|a, b| a + b);
        run.ram_peak = run.ram_peak.max(more.ram_peak);
        run.containers.extend(more.containers);
        // The array shows its most urgent state: active, then failed, completed and requeued.
        let urgency = |state: Option<JobState>| {
            state.map(|state| {
                (state.is_active(), state != JobState::Requeued, state != JobState::Completed)
            })
        };
        if urgency(more.job.state) > urgency(run.job.state) {
            (run.job.state, run.job.exit_code) = (more.job.state, more.job.exit_code);
        }
        merge_names(&mut run.recorded_nodes, more.recorded_nodes);
        merge_names(&mut self.nodes, other.nodes);
        self.runs += other.runs;
    }
}

fn merge_names(names: &mut Vec<String>, more: Vec<String>) {
    names.extend(more);
    names.sort_unstable();
    names.dedup();
}

impl HasUsage for HistoryLine {
    fn usage(&self) -> &Usage {
        &self.run.usage
    }
}

pub fn columns() -> Vec<Column<HistoryLine>> {
    let mut columns: Vec<Column<HistoryLine>> = vec![
        column("job_id", "JOBID", |line| Cell::id(&line.id)),
        column("raw_id", "JOBIDRAW", |line| {
            Cell::count(Some(line.run.job.raw_id.0).filter(|id| *id > 0))
        }),
        column("cluster", "CLUSTER", |line| Some(Cell::Text(line.run.cluster.clone()))),
        column("name", "NAME", |line| Cell::text(&line.run.job.name)),
        column("user", "USER", |line| {
            Cell::text(&line.run.job.user.clone().or(line.run.job.uid.map(|uid| uid.to_string())))
        }),
        column("account", "ACCOUNT", |line| Cell::text(&line.run.job.account)),
        column("partition", "PARTITION", |line| Cell::text(&line.run.job.partition)),
        column("state", "STATE", |line| Cell::word(line.run.job.state.map(JobState::word))),
        column("nodes", "NODES", |line| Some(Cell::Names(line.nodes.clone()))),
        column("start", "START", |line| Some(Cell::Instant(line.run.start.at))),
        column("end", "END", |line| line.run.end.map(|end| Cell::Instant(end.at))),
        column("elapsed_seconds", "ELAPSED", |line| Some(Cell::Duration(line.run.elapsed))),
        column("gpus", "GPUS", |line| Cell::count(line.run.job.gpus)),
        column("memory_peak_mib", "GPU-MEM", |line| line.run.peaks.memory.map(Cell::Memory)),
    ];
    columns.extend(usage::columns());
    columns.extend::<[Column<HistoryLine>; _]>([
        column("temperature_peak_celsius", "TEMP", |line| {
            line.run.peaks.temperature.map(Cell::Temperature)
        }),
        column("cpus", "CPUS", |line| Cell::count(line.run.job.cpus)),
        column("cpu_seconds", "CPU-TIME", |line| line.run.cpu_time.map(Cell::Duration)),
        column("cpu_percent", "CPU%", |line| {
            let held = f64::from(line.run.job.cpus?) * line.run.elapsed.as_seconds();
            (held > 0.0 && line.runs == 1 && line.missing_nodes().is_empty())
                .then_some(Cell::Percent(100.0 * line.run.cpu_time?.as_seconds() / held))
        }),
        column("memory_mib", "RAM", |line| line.run.job.memory.map(Cell::Memory)),
        column("ram_peak_mib", "RAM-PEAK", |line| line.run.ram_peak.map(Cell::Memory)),
        column("uid", "UID", |line| Cell::count(line.run.job.uid.map(|uid| uid.0))),
        column("qos", "QOS", |line| Cell::text(&line.run.job.qos)),
        column("exit_code", "EXIT", |line| Cell::text(&line.run.job.exit_code)),
        column("restarts", "RESTARTS", |line| Cell::count(line.run.job.restart)),
        column("submit", "SUBMIT", |line| line.run.job.submit.map(Cell::Instant)),
        column("wait_seconds", "WAIT", |line| line.run.job.wait().map(Cell::Duration)),
        column("time_limit_seconds", "LIMIT", |line| line.run.job.time_limit.map(Cell::Duration)),
        column("start_known_by", "START-SOURCE", |line: &HistoryLine| {
            Cell::word(Some(line.run.start.by.word()))
        })
        .formerly("START-BY"),
        column("end_known_by", "END-SOURCE", |line: &HistoryLine| {
            Cell::word(line.run.end.map(|end| end.by.word()))
        })
        .formerly("END-BY"),
        column("missing_nodes", "MISSING-NODES", |line: &HistoryLine| {
            Some(Cell::Names(line.missing_nodes()))
        })
        .formerly("MISSING"),
        column("containers", "CONTAINER", |line| {
            Some(Cell::Texts(
                line.run
                    .containers
                    .iter()
                    .map(|container| container.name.clone().unwrap_or(container.id.clone()))
                    .collect(),
            ))
        }),
        column("images", "IMAGE", |line| Some(Cell::Texts(images(&line.run.containers)))),
        column("runs", "RUNS", |line| Cell::count(Some(line.runs))),
    ]);
    columns.extend(usage::later_columns());
    columns
}

/// `chosen` has the columns that the user named with `-o`.
pub fn print(
    printer: &mut Printer<impl Write>,
    lines: &[HistoryLine],
    chosen: Option<Layout<HistoryLine>>,
) -> io::Result<()> {
    let all = chosen.as_ref().map_or_else(columns, Layout::columns);
    let total: Usage = lines.iter().map(|line| line.run.usage).sum();
    match printer.format {
        Format::Json => printer.json_with_list(
            "jobs",
            lines,
            |printer, line| printer.object(&all, line).into(),
            json!({ "total": printer.object(&usage::all_columns(), &total) }),
        ),
        Format::Csv | Format::Parsable(_) => printer.separated(&all, lines),
        Format::Table => {
            printer.table(&chosen.unwrap_or_else(|| default_layout(lines)), lines)?;
            let runs: u32 = lines.iter().map(|line| line.runs).sum();
            if !printer.header || runs == 0 {
                return Ok(());
            }
            let summary = usage::table_summary(&total, printer.zone);
            writeln!(printer.out, "\n{}: {summary}", counted(runs, "run"))?;
            if lines.iter().any(|line| line.run.end.is_none()) {
                printer.age()?;
            }
            Ok(())
        }
    }
}

fn default_layout(lines: &[HistoryLine]) -> Layout<HistoryLine> {
    let has_containers = lines.iter().any(|line| !line.run.containers.is_empty());
    let images = keys_where(&[("images?2", has_containers)]);
    let has_stalls = lines.iter().any(|line| line.run.usage.stalled > Millis::ZERO);
    let stalled = keys_where(&[("stalled_gpu_seconds", has_stalls)]);
    Layout::of(&columns(), &format!("{DEFAULT_LAYOUT} {stalled} {images}"))
}
