//! The history, one job, and the report.

use anyhow::Result;

use super::{Visit, node};
use crate::config::time_parse;
use crate::model::{
    BooksQuery, GroupBy, JobId, Millis, RunFilter, Scope, Span, UnixMs, Usage, UsageError,
};
use crate::query::{JobQuestion, JobRun, ReviewQuestion};
use crate::render::report::page::Part;
use crate::render::report::{self, Report, charts};
use crate::render::views::history::{self, Line};
use crate::render::views::{job, usage};
use crate::render::{Cell, inert};
use crate::slurm::{hostlist, state_from_flag};
use crate::sys::clock;

const MOST_RUNS: usize = 500;
/// More runs than this of one job are listed, not shown in full.
const MOST_IN_FULL: usize = 3;
const RUNS: &str = "job_id name user account state nodes start elapsed_seconds gpus gpu_seconds utilization_percent memory_peak_mib";

fn scope(visit: &Visit) -> Result<Scope, UsageError> {
    let nodes = hostlist::expand(visit.get("node").unwrap_or_default())
        .map_err(|error| UsageError(error.to_string()))?;
    Ok(Scope {
        users: visit.list("user"),
        accounts: visit.list("account"),
        partitions: visit.list("partition"),
        clusters: Vec::new(),
        nodes,
    })
}

fn list(visit: &mut Visit, lines: &[Line]) -> Result<()> {
    let (total, zone): (Usage, _) =
        (lines.iter().map(|line| line.run.usage).sum(), visit.page.zone);
    let title = format!(
        "{} run{}: {}",
        lines.len(),
        if lines.len() == 1 { "" } else { "s" },
        usage::summary(&total, |cell| Cell::shown(cell, zone))
    );
    visit.table(&title, &history::columns(), RUNS, lines, 4 * MOST_RUNS)
}

pub fn history(visit: &mut Visit) -> Result<()> {
    visit.page.title = "History".to_owned();
    visit.form(&[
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
        time_parse::edges(visit.get("since"), visit.get("until"), now, visit.page.zone)?;
    // A file may hold only the distant past.
    let usual = if visit.site.db.is_some() {
        UnixMs::EPOCH
    } else {
        until.unwrap_or(now) - Millis(7 * Millis::DAY.0)
    };
    let states = visit
        .list("state")
        .into_iter()
        .map(|word| state_from_flag(&word).map_err(|why| UsageError(format!("{word:?}: {why}"))));
    let filter = RunFilter {
        scope: scope(visit)?,
        states: states.collect::<Result<_, _>>()?,
        window: Some(Span::new(since.unwrap_or(usual), until.unwrap_or(UnixMs::NEVER))),
        limit: Some(MOST_RUNS as u32),
        ..RunFilter::default()
    };
    let lines: Vec<Line> = visit.ask(&filter)?.0.into_iter().map(Line::from).collect();
    let note = match lines.len() {
        0 => Some("No run with a GPU matches.".to_owned()),
        MOST_RUNS => Some(format!(
            "These are the newest {MOST_RUNS}. Narrow the filters, or see the report."
        )),
        _ => None,
    };
    visit.page.parts.extend(note.map(Part::Note));
    list(visit, &lines)
}

pub fn job(visit: &mut Visit) -> Result<()> {
    let text = visit.get("id").unwrap_or_default().to_owned();
    visit.page.title = format!("Job {text}");
    // The tasks of an array that wait are named together.
    let id = JobId::parse(text.split("_[").next().unwrap_or_default())
        .ok_or(UsageError("give an id such as 123, 123_4 or 123+1".to_owned()))?;
    let (runs, _) =
        visit.ask(&JobQuestion { jobs: vec![id], clusters: Vec::new(), in_full: true })?;
    if runs.is_empty() {
        visit.page.parts.push(Part::Note(
            "There is no record of it: sgpu records a job once it holds a GPU.".to_owned(),
        ));
    }
    if runs.len() > MOST_IN_FULL && runs.iter().any(|each| each.detail.run.job.shown_id() != id) {
        return list(
            visit,
            &runs.into_iter().map(|each| each.detail.run.into()).collect::<Vec<Line>>(),
        );
    }
    let is_alone = runs.len() == 1;
    for JobRun { detail, findings } in runs.into_iter().rev() {
        let (page, run, held) = (&mut visit.page, &detail.run, job::held(&detail));
        let (title, facts) = job::facts(run, page.zone);
        if is_alone {
            page.title = title
        } else {
            page.parts.push(Part::Heading(title))
        }
        page.parts.extend([Part::Facts(facts), Part::Findings(findings)]);
        page.parts.extend(job::notes(run, &held).iter().map(|note| Part::Note(inert(note))));
        page.parts.extend(charts::map_of(&detail.timelines, page.zone).map(Part::Picture));

        visit.table(
            "GPUs",
            &job::device_columns(),
            job::device_layout(run).trim_end_matches(" uuid?5"),
            &held,
            1024,
        )?;
        if !detail.timelines.is_empty() {
            node::panels(&mut visit.page, &detail.timelines);
        }
    }
    Ok(())
}

pub fn report(visit: &mut Visit) -> Result<()> {
    visit.page.title = "Report".to_owned();
    visit.form(&[
        ("week", "2026-W09"),
        ("since", "2026-03-01"),
        ("until", "now"),
        ("by", "user"),
        ("account", ""),
        ("partition", ""),
        ("node", ""),
    ]);
    let (now, zone) = (clock::wall(), visit.page.zone);
    let edges = time_parse::edges(visit.get("since"), visit.get("until"), now, zone)?;
    let week = visit.get("week").map(Some).or((edges == (None, None)).then_some(None));
    let by = GroupBy::from_word(&visit.get("by").unwrap_or("user").to_lowercase());
    let books = BooksQuery {
        window: time_parse::report_window(week, edges, now, zone)?,
        by: by.ok_or(UsageError("group by user, account, partition, model or node".to_owned()))?,
        scope: scope(visit)?,
    };
    let (review, coverage) =
        visit.ask(&ReviewQuestion::new(books.clone(), (true, true), now, zone))?;
    let Span { start, end } = review.books.window;
    let [start, end] = [start, end].map(|at| zone.local(at).to_utc().format("%FT%TZ"));
    visit.page.period = format!("&since={start}&until={end}");
    Ok(report::fill(&mut visit.page, &Report::new(&books, review, &coverage, &visit.site.config))?)
}
