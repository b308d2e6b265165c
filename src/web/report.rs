//! The report as a page, with a form to choose its period.

use anyhow::Result;

use super::PageRequest;
use crate::config::{BadArgument, time_parse};
use crate::model::Span;
use crate::model::query::{GroupBy, ReportDetail, ReportQuery, TotalsQuery};
use crate::render::report::{self, Report};
use crate::sys::clock;

pub fn fill(request: &mut PageRequest) -> Result<()> {
    request.page.title = "Report".to_owned();
    request.form(&[
        ("week", "2026-W09"),
        ("since", "2026-03-01"),
        ("until", "now"),
        ("by", "user"),
        ("account", ""),
        ("partition", ""),
        ("node", ""),
        ("rows", "top or all"),
    ]);
    let now = clock::wall();
    let zone = request.page.zone;
    let bounds = time_parse::window_bounds(request.get("since"), request.get("until"), now, zone)?;
    // With no period at all, this acts as `--week` with no value does.
    let week = match request.get("week") {
        Some(week) => Some(Some(week)),
        None if bounds.since.is_none() && bounds.until.is_none() => Some(None),
        None => None,
    };
    let window = time_parse::report_window(week, bounds, now, zone)?;
    let by = request.get("by").unwrap_or("user");
    let by = GroupBy::from_word(&by.to_lowercase()).ok_or_else(|| {
        BadArgument(format!("cannot group by {by:?}: use user, account, partition, model or node"))
    })?;
    let query = TotalsQuery { window, by, scope: request.scope()? };
    let report_query = ReportQuery::new(query.clone(), ReportDetail::SectionsAndChart, now, zone);
    let (data, mut coverage) = request.ask(&report_query.with_rates(&request.app.config))?;
    // The page already warns of missing records.
    coverage.missing_nodes.clear();

    let Span { start, end } = data.totals.window;
    let [start, end] = [start, end].map(|at| zone.local(at).to_utc().format("%FT%TZ"));
    request.page.period = format!("&since={start}&until={end}");
    let mut report = Report::new(&query, data, &coverage, &request.app.config);
    report.is_full = request.get("rows") == Some("all");
    report.database.clone_from(&request.app.db);
    Ok(report::fill(&mut request.page, &report)?)
}
