//! The history, one job, and the report.

use anyhow::Result;

use super::{PageRequest, node};
use crate::config::{BadArgument, time_parse};
use crate::model::query::{GroupBy, JobQuery, JobRun, ReportQuery, RunFilter, Scope, TotalsQuery};
use crate::model::{JobId, Millis, Span, UnixMs, Usage};
use crate::render::report::page::Part;
use crate::render::report::{self, Report, charts};
use crate::render::views::history::{self, HistoryLine};
use crate::render::views::{job, usage};
use crate::render::{Cell, escape_control};
use crate::slurm::{hostlist, state_from_flag};
use crate::sys::clock;

const MAX_RUNS: usize = 500;
/// More runs than this of one job are listed, not shown in full.
const MAX_IN_FULL: usize = 3;
const RUNS: &str = "job_id name user account state nodes start elapsed_seconds gpus gpu_seconds utilization_percent memory_peak_mib";

fn scope(request: &PageRequest) -> Result<Scope, BadArgument> {
    let nodes = hostlist::expand(request.get("node").unwrap_or_default())
        .map_err(|error| BadArgument(error.to_string()))?;
    Ok(Scope {
        users: request.list("user"),
        accounts: request.list("account"),
        partitions: request.list("partition"),
        clusters: Vec::new(),
        nodes,
    })
}

fn list(request: &mut PageRequest, lines: &[HistoryLine]) -> Result<()> {
    let (total, zone): (Usage, _) =
        (lines.iter().map(|line| line.run.usage).sum(), request.page.zone);
    let title = format!(
        "{} run{}: {}",
        lines.len(),
        if lines.len() == 1 { "" } else { "s" },
        usage::summary(&total, |cell| Cell::shown(cell, zone))
    );
    request.table(&title, &history::columns(), RUNS, lines, 4 * MAX_RUNS)
}

pub fn history(request: &mut PageRequest) -> Result<()> {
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
    let (since, until) =
        time_parse::edges(request.get("since"), request.get("until"), now, request.page.zone)?;
    // A file may hold only the distant past.
    let usual = if request.site.db.is_some() {
        UnixMs::EPOCH
    } else {
        until.unwrap_or(now) - Millis(7 * Millis::DAY.0)
    };
    let states = request
        .list("state")
        .into_iter()
        .map(|word| state_from_flag(&word).map_err(|why| BadArgument(format!("{word:?}: {why}"))));
    let filter = RunFilter {
        scope: scope(request)?,
        states: states.collect::<Result<_, _>>()?,
        window: Some(Span::new(since.unwrap_or(usual), until.unwrap_or(UnixMs::NEVER))),
        limit: Some(MAX_RUNS as u32),
        ..RunFilter::default()
    };
    let lines: Vec<HistoryLine> =
        request.ask(&filter)?.0.into_iter().map(HistoryLine::from).collect();
    let note = match lines.len() {
        0 => Some("No run with a GPU matches.".to_owned()),
        MAX_RUNS => {
            Some(format!("These are the newest {MAX_RUNS}. Narrow the filters, or see the report."))
        }
        _ => None,
    };
    request.page.parts.extend(note.map(Part::Note));
    list(request, &lines)
}

pub fn job(request: &mut PageRequest) -> Result<()> {
    let text = request.get("id").unwrap_or_default().to_owned();
    request.page.title = format!("Job {text}");
    // The tasks of an array that wait are named together.
    let id = JobId::parse(text.split("_[").next().unwrap_or_default())
        .ok_or(BadArgument("give an id such as 123, 123_4 or 123+1".to_owned()))?;
    let (runs, _) =
        request.ask(&JobQuery { jobs: vec![id], clusters: Vec::new(), in_full: true })?;
    if runs.is_empty() {
        request.page.parts.push(Part::Note(
            "There is no record of it: sgpu records a job once it holds a GPU.".to_owned(),
        ));
    }
    if runs.len() > MAX_IN_FULL && runs.iter().any(|each| each.detail.run.job.shown_id() != id) {
        return list(
            request,
            &runs.into_iter().map(|each| each.detail.run.into()).collect::<Vec<HistoryLine>>(),
        );
    }
    let is_alone = runs.len() == 1;
    for JobRun { detail, findings } in runs.into_iter().rev() {
        let (page, run, held) = (&mut request.page, &detail.run, job::held(&detail));
        let (title, facts) = job::facts(run, page.zone);
        if is_alone {
            page.title = title
        } else {
            page.parts.push(Part::Heading(title))
        }
        page.parts.extend([Part::Facts(facts), Part::Findings(findings)]);
        page.parts
            .extend(job::notes(run, &held).iter().map(|note| Part::Note(escape_control(note))));
        page.parts.extend(charts::map_of(&detail.timelines, page.zone).map(Part::Picture));

        request.table(
            "GPUs",
            &job::device_columns(),
            job::device_layout(run).trim_end_matches(" uuid?5"),
            &held,
            1024,
        )?;
        if !detail.timelines.is_empty() {
            node::panels(&mut request.page, &detail.timelines);
        }
    }
    Ok(())
}

pub fn report(request: &mut PageRequest) -> Result<()> {
    request.page.title = "Report".to_owned();
    request.form(&[
        ("week", "2026-W09"),
        ("since", "2026-03-01"),
        ("until", "now"),
        ("by", "user"),
        ("account", ""),
        ("partition", ""),
        ("node", ""),
    ]);
    let (now, zone) = (clock::wall(), request.page.zone);
    let edges = time_parse::edges(request.get("since"), request.get("until"), now, zone)?;
    let week = request.get("week").map(Some).or((edges == (None, None)).then_some(None));
    let by = GroupBy::from_word(&request.get("by").unwrap_or("user").to_lowercase());
    let books = TotalsQuery {
        window: time_parse::report_window(week, edges, now, zone)?,
        by: by.ok_or(BadArgument("group by user, account, partition, model or node".to_owned()))?,
        scope: scope(request)?,
    };
    let (review, coverage) =
        request.ask(&ReportQuery::new(books.clone(), (true, true), now, zone))?;
    let Span { start, end } = review.books.window;
    let [start, end] = [start, end].map(|at| zone.local(at).to_utc().format("%FT%TZ"));
    request.page.period = format!("&since={start}&until={end}");
    Ok(report::fill(
        &mut request.page,
        &Report::new(&books, review, &coverage, &request.site.config),
    )?)
}
