//! The page that lists past and present runs.

use anyhow::Result;

use super::PageRequest;
use crate::config::BadArgument;
use crate::config::time_parse::{self, WindowBounds};
use crate::model::query::RunFilter;
use crate::model::{Millis, Span, UnixMs, Usage};
use crate::render::counted;
use crate::render::views::history::{self, HistoryLine};
use crate::render::views::usage;
use crate::slurm::state_from_flag;
use crate::sys::clock;

const MAX_RUNS: usize = 500;
const LAYOUT: &str = "job_id name user account state nodes start elapsed_seconds gpus \
    gpu_seconds utilization_percent memory_peak_mib";

pub fn list_runs(request: &mut PageRequest, lines: &[HistoryLine]) -> Result<()> {
    let total: Usage = lines.iter().map(|line| line.run.usage).sum();
    let runs = counted(lines.len() as u32, "run");
    let title = format!("{runs}: {}", usage::table_summary(&total, request.page.zone));
    request.table(&title, &history::columns(), LAYOUT, lines, 4 * MAX_RUNS)
}

pub fn fill(request: &mut PageRequest) -> Result<()> {
    request.page.title = "History".to_owned();
    request.form(&[
        ("user", ""),
        ("account", ""),
        ("partition", ""),
        ("node", ""),
        ("state", "F,TO"),
        ("since", "7d"),
        ("until", "now"),
    ]);
    let now = clock::wall();
    let WindowBounds { since, until } = time_parse::window_bounds(
        request.get("since"),
        request.get("until"),
        now,
        request.page.zone,
    )?;
    // A database file may hold only old runs, so by default all of it is shown.
    let default_start = if request.app.db.is_some() {
        UnixMs::EPOCH
    } else {
        until.unwrap_or(now) - Millis(7 * Millis::DAY.0)
    };
    let states = request
        .list("state")
        .into_iter()
        .map(|word| state_from_flag(&word).map_err(|why| BadArgument(format!("{word:?}: {why}"))));
    let filter = RunFilter {
        scope: request.scope()?,
        states: states.collect::<Result<_, _>>()?,
        window: Some(Span::new(since.unwrap_or(default_start), until.unwrap_or(UnixMs::NEVER))),
        limit: Some(MAX_RUNS as u32),
        ..RunFilter::default()
    };
    let (runs, _) = request.ask(&filter)?;
    let lines: Vec<HistoryLine> = runs.into_iter().map(HistoryLine::from).collect();
    if lines.is_empty() {
        request.page.note("No run with a GPU matches.");
    } else if lines.len() == MAX_RUNS {
        request.page.note(format!(
            "Only the newest {MAX_RUNS} runs are shown. Narrow the filters, or see the report."
        ));
    }
    list_runs(request, &lines)
}
