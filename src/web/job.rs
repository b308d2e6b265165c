//! The page of one job.

use anyhow::Result;

use super::{PageRequest, history, node};
use crate::config::BadArgument;
use crate::model::query::{JobQuery, JobRun, RunFilter};
use crate::model::{JobId, TimelineMetrics};
use crate::query::Source;
use crate::render::escape_control;
use crate::render::report::charts;
use crate::render::report::page::Part;
use crate::render::views::history::HistoryLine;
use crate::render::views::job;

/// An array with more runs than this is shown as a list.
const MAX_RUNS_IN_FULL: usize = 3;
const MAX_GPU_ROWS: usize = 1024;

pub fn fill(request: &mut PageRequest) -> Result<()> {
    let text = request.get("id").unwrap_or_default().to_owned();
    request.page.title = format!("Job {text}");
    // The pending tasks of an array have an id such as `12_[3-9]`, which leads to the whole array.
    let id = JobId::parse(text.split("_[").next().unwrap_or_default()).ok_or_else(|| {
        BadArgument(format!("{text:?} is not a job id: give one such as 123, 123_4 or 123+1"))
    })?;
    let source = Source::new(request.app.db.clone(), &request.app.config);
    let filter = RunFilter { jobs: vec![id], ..RunFilter::default() };
    let listed = source.all_rows(&filter)?;
    let has_several_jobs = listed.answer.iter().any(|run| run.job.shown_id() != id);
    if listed.answer.len() > MAX_RUNS_IN_FULL && has_several_jobs {
        let (runs, _) = request.show_warnings(listed);
        let lines: Vec<HistoryLine> = runs.into_iter().rev().map(HistoryLine::from).collect();
        return history::list_runs(request, &lines);
    }
    let query = JobQuery { jobs: vec![id], metrics: TimelineMetrics::All, ..JobQuery::default() };
    let (runs, _) = request.ask(&query)?;
    if runs.is_empty() {
        request
            .page
            .note("There is no record of this job. sgpu records a job once it holds a GPU.");
    }
    let is_only_run = runs.len() == 1;
    for JobRun { detail, findings } in runs.into_iter().rev() {
        let page = &mut request.page;
        let (title, facts) = job::facts(&detail.run, page.zone);
        if is_only_run {
            page.title = title;
        } else {
            page.parts.push(Part::Heading(title));
        }
        let devices = job::held_devices(&detail);
        let notes = job::notes(&detail.run, &devices, &findings);
        page.parts.extend([Part::Facts(facts), Part::Findings(findings)]);
        for note in notes {
            page.note(escape_control(&note));
        }
        page.parts.extend(charts::run_heat_map(&detail.timelines, page.zone).map(Part::Picture));

        let layout = job::device_layout(&detail.run);
        request.table("GPUs", &job::device_columns(), layout, &devices, MAX_GPU_ROWS)?;
        if !detail.timelines.is_empty() {
            node::add_panels(&mut request.page, &detail.timelines);
        }
    }
    Ok(())
}
