//! The report. Its parts are listed once, in `layout`, and feed the text, the page and the email.

pub mod charts;
mod command;
mod costs;
mod group_tables;
mod json;
mod layout;
pub mod page;
mod periods;
mod sections;
#[cfg(test)]
mod tests;
mod text;
mod wording;

use std::io;
use std::path::PathBuf;

pub use sections::{Sink, Table, faulty_gpus};
pub use text::print;

use crate::config::{Config, Thresholds};
use crate::model::query::{GroupBy, Scope, TotalsQuery};
use crate::model::report::{ReportData, UsageTotals};
use crate::model::{Coverage, Millis, Span, UnixMs, Zone};
use crate::policy::report::{self as rules, Change, Recommendation};
use crate::render::{self, Cell};
use costs::Costs;
use layout::Length;
use page::Page;

/// A title gives the number of nodes if their hostlist has more characters than this.
const MAX_HOSTLIST_IN_TITLE: usize = 14;

pub struct Report {
    /// If true, the text and the page have every table with all its rows.
    pub is_full: bool,
    /// The value of `--db`, which the commands in the report need too.
    pub database: Option<PathBuf>,
    data: ReportData,
    by: GroupBy,
    scope: Scope,
    /// The window of the query. The records may end before it does.
    requested: Span,
    costs: Costs,
    currency: Option<String>,
    thresholds: Thresholds,
    zone: Zone,
    /// Says whose records are missing.
    warning: Option<String>,
}

impl Report {
    pub fn new(
        query: &TotalsQuery,
        mut data: ReportData,
        coverage: &Coverage,
        config: &Config,
    ) -> Self {
        let missing = render::missing_records_warning(coverage, config.timezone);
        Self {
            is_full: false,
            database: None,
            costs: Costs::new(config, data.billable.take()),
            data,
            by: query.by,
            scope: query.scope.clone(),
            requested: query.window,
            currency: config.currency().map(str::to_owned),
            thresholds: config.findings.general.clone(),
            zone: config.timezone,
            warning: missing.map(|missing| format!("This report is incomplete: {missing}.")),
        }
    }

    pub fn recommendations(&self) -> Vec<Recommendation<'_>> {
        rules::recommendations(&self.data, self.by, &self.scope, &self.thresholds)
    }

    fn changes(&self) -> Option<Vec<Change>> {
        rules::changes(&self.data, self.by, &self.scope)
    }

    fn has_records(&self) -> bool {
        self.is_recorded(&self.data.totals)
    }

    fn is_recorded(&self, totals: &UsageTotals) -> bool {
        rules::recorded_span(&self.data, totals, &self.scope).is_some()
    }

    /// True if the period that was asked for has an end, and that is later than `at`.
    fn ends_after(&self, at: UnixMs) -> bool {
        at < self.requested.end && self.requested.end < UnixMs::NEVER
    }

    /// The periods that have records, the newest first. Each has its age: 0 for the report's own, 1
    /// for the one before, and so on.
    fn periods(&self) -> Vec<(usize, &UsageTotals)> {
        self.data.periods().enumerate().filter(|(_, totals)| self.is_recorded(totals)).collect()
    }

    fn period(&self, span: Span) -> String {
        let [from, to] = [span.start, span.end].map(|at| Cell::Instant(at).human(self.zone));
        format!("{from} to {to}")
    }

    pub fn title(&self) -> String {
        let subject = self.subject().map(|subject| format!(" of {subject}")).unwrap_or_default();
        let covered = self.data.totals.window;
        // The answer's window ends with the records, so it is empty if they end before it begins.
        let window = if covered.is_empty() { self.requested } else { covered };
        let offset = self.zone.local(window.start.max(covered.end)).format("%:z");
        if window.end == UnixMs::NEVER {
            let start = Cell::Instant(window.start).human(self.zone);
            return format!("GPU time{subject} from {start} on (UTC{offset})");
        }
        format!("GPU time{subject} from {} (UTC{offset})", self.period(window))
    }

    /// The accounts, users or partitions that the report is limited to, or else its nodes.
    fn subject(&self) -> Option<String> {
        let scope = &self.scope;
        let selected = [&scope.accounts[..], &scope.users, &scope.partitions].concat().join(", ");
        if !selected.is_empty() {
            return Some(render::escape_control(&selected));
        }
        let totals = &self.data.totals;
        if totals.nodes.is_empty() || totals.usage.imported > Millis::ZERO {
            return None;
        }
        let hostlist = Cell::Names(totals.nodes.clone()).human(self.zone);
        if hostlist.len() > MAX_HOSTLIST_IN_TITLE {
            return Some(format!("{} nodes", totals.nodes.len()));
        }
        Some(hostlist)
    }
}

/// Puts the report on a page, which is either a file or one of `sgpu web`'s.
pub fn fill(page: &mut Page, report: &Report) -> io::Result<()> {
    page.title = report.title();
    let length = if report.is_full { Length::Full } else { Length::Page };
    layout::write(report, length, page)
}

/// The report as one file that needs nothing else.
pub fn html(report: &Report) -> anyhow::Result<String> {
    let mut page = Page::for_file(report.zone);
    fill(&mut page, report)?;
    page.html()
}

/// The body of the report's email. It has the same parts as the text, after `warning`.
pub fn html_for_mail(report: &Report, warning: Option<&str>) -> anyhow::Result<String> {
    let mut page = Page::for_file(report.zone);
    page.title = report.title();
    page.parts.extend(warning.map(|text| page::Part::Warning(text.to_owned())));
    layout::write(report, Length::Short, &mut page)?;
    page.html_for_mail()
}
