//! The report: its sections are listed once, and feed the text, JSON and HTML.

pub mod charts;
pub mod page;
mod sections;

use std::io::{self, Write};

use serde_json::{Value, json};

pub use sections::{Sink, Table, faulty_gpus};

use crate::config::{self, Config};
use crate::model::query::{GroupBy, Scope, TotalsQuery};
use crate::model::report::{Group, ReportData, UsageTotals};
use crate::model::{Coverage, Metric, Millis, UnixMs, Zone};
use crate::render::{self, Cell, Format, Layout, Printer};
use page::{Page, Part};

const DEFINITIONS: &str = "GPU time is the time for which jobs held GPUs: one GPU for one hour is \
    1h. Busy is the time in which a kernel ran on the GPU, and idle is the rest of the measured \
    time. Unmeasured time is left out of every average. This report was made by sgpu.";
/// A title gives the number of nodes if their hostlist has more characters than this.
const MAX_HOSTLIST_IN_TITLE: usize = 14;

pub struct Report {
    data: ReportData,
    by: GroupBy,
    scope: Scope,
    rates: config::ReportSettings,
    zone: Zone,
    /// Sentences about what limits the accuracy of the figures.
    notes: Vec<String>,
}

impl Report {
    pub fn new(
        query: &TotalsQuery,
        data: ReportData,
        coverage: &Coverage,
        config: &Config,
    ) -> Self {
        Self {
            notes: notes(&data, coverage, config),
            data,
            by: query.by,
            scope: query.scope.clone(),
            rates: config.report.clone(),
            zone: config.timezone,
        }
    }

    /// None if that grouping was not computed.
    fn grouped_by(&self, by: GroupBy) -> Option<&[Group]> {
        if by == self.by {
            return Some(&self.data.totals.groups);
        }
        let (_, groups) = self.data.other_groupings.iter().find(|(grouping, _)| *grouping == by)?;
        Some(groups)
    }

    fn period(&self, totals: &UsageTotals) -> String {
        let [from, to] =
            [totals.window.start, totals.window.end].map(|at| Cell::Instant(at).human(self.zone));
        format!("{from} to {to}")
    }

    pub fn title(&self) -> String {
        let totals = &self.data.totals;
        let subject = self.subject().map(|subject| format!(" of {subject}")).unwrap_or_default();
        let offset = self.zone.local(totals.window.end).format("%:z");
        format!("GPU time{subject} from {} (UTC{offset})", self.period(totals))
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

fn notes(data: &ReportData, coverage: &Coverage, config: &Config) -> Vec<String> {
    let totals = &data.totals;
    let usage = &totals.usage;
    let time = |at: UnixMs| Cell::Instant(at).human(config.timezone);
    let mut notes = Vec::new();
    if totals.rounded {
        notes.push(format!(
            "The detailed records for this period have expired, so the period was widened. \
             It now runs from {} to {}.",
            time(totals.window.start),
            time(totals.window.end)
        ));
    }
    if usage.imported > Millis::ZERO {
        notes.push(format!(
            "{} of the GPU time was imported from sacct, and is spread evenly over each run. \
             sacct does not say how many GPUs the cluster had, so its capacity is unknown.",
            Cell::GpuTime(usage.imported).human(config.timezone)
        ));
    }
    if usage.stalled > Millis::ZERO {
        let note = "Stalled time is the part of busy in which a job hung with its GPUs at full \
                    utilization. `sgpu history` shows those jobs.";
        notes.push(note.to_owned());
    }
    let time_with_energy = usage.metrics[Metric::Power].over;
    if time_with_energy > Millis::ZERO && time_with_energy.0 * 100 < usage.allocated.0 * 99 {
        let percent = 100 * time_with_energy.0 / usage.allocated.0;
        notes.push(format!("Energy was measured for only {percent}% of the allocated time."));
    }
    let earliest_start = data.before.as_ref().unwrap_or(totals).window.start;
    if let Some(first) = totals.first_record
        && earliest_start < first
        && first < totals.window.end
    {
        notes.push(format!(
            "The records begin at {}, so a period that starts before then is incomplete.",
            time(first)
        ));
    }
    let needs_energy = config.report.cost_per_kwh.is_some() && usage.allocated > Millis::ZERO;
    if needs_energy && usage.joules().is_none() {
        let note = "The cost is unknown, because `cost_per_kwh` is set and no energy was measured.";
        notes.push(note.to_owned());
    }
    if let Some(warning) = render::missing_records_warning(coverage, config.timezone) {
        notes.push(format!("This report is incomplete: {warning}."));
    }
    notes
}

/// Puts the report on a page, which is either a file or one of `sgpu web`'s.
pub fn fill(page: &mut Page, report: &Report) -> io::Result<()> {
    page.title = report.title();
    page.parts.push(Part::Figures(sections::headlines(report)));
    page.parts.extend(report.notes.iter().cloned().map(Part::Note));
    if let Some(chart) = &report.data.chart {
        page.parts.extend(charts::use_over_time(chart, report.zone).map(Part::Picture));
        page.parts.extend(charts::heat_map(chart, report.zone).map(Part::Picture));
    }
    sections::all(report, page)?;
    page.parts.push(Part::Note(DEFINITIONS.to_owned()));
    Ok(())
}

/// The report as one file that needs nothing else.
pub fn html(report: &Report) -> anyhow::Result<String> {
    let mut page = Page::for_file(report.zone);
    fill(&mut page, report)?;
    page.html()
}

impl<W: Write> Sink for Printer<W> {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()> {
        let shown = table.shown_rows();
        if shown.is_empty() {
            return Ok(());
        }
        self.section(&format!("{}:", table.title))?;
        Printer::table(self, &Layout::of(table.columns, table.layout), shown)?;
        if table.rows.len() > shown.len() {
            writeln!(self.out, "and {} more", table.rows.len() - shown.len())?;
        }
        Ok(())
    }
}

/// Adds each table that has a JSON key to a document.
struct JsonSink<'a, W> {
    printer: &'a Printer<W>,
    document: Value,
}

impl<W: Write> Sink for JsonSink<'_, W> {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()> {
        if let Some(key) = table.json_key {
            self.document[key] = self.printer.objects(table.columns, table.rows);
        }
        Ok(())
    }
}

fn document(printer: &Printer<impl Write>, report: &Report) -> io::Result<Value> {
    let period = |totals: &UsageTotals| {
        json!({
            "from": Cell::Instant(totals.window.start).json(report.zone),
            "to": Cell::Instant(totals.window.end).json(report.zone),
            "rounded": totals.rounded,
            "total": printer.object(&sections::total_columns(), &sections::total(report, totals)),
        })
    };
    let mut document = period(&report.data.totals);
    document["by"] = json!(report.by);
    document["nodes"] = json!(report.data.totals.nodes);
    document["currency"] = json!(report.rates.currency);
    document["before"] = report.data.before.as_ref().map(period).into();
    let mut sink = JsonSink { printer, document };
    sections::all(report, &mut sink)?;
    Ok(sink.document)
}

pub fn print(printer: &mut Printer<impl Write>, report: &Report) -> io::Result<()> {
    let groups = sections::groups(report);
    let columns = sections::group_columns(report.by);
    match printer.format {
        Format::Json => printer.json(document(printer, report)?),
        Format::Csv | Format::Parsable(_) => printer.separated(&columns, &groups),
        Format::Table if !printer.header => {
            Printer::table(printer, &Layout::of(&columns, &sections::group_layout(report)), &groups)
        }
        Format::Table => {
            printer.heading(&report.title())?;
            printer.text(&sections::summary(report))?;
            sections::all(report, printer)?;
            if !report.notes.is_empty() {
                writeln!(printer.out)?;
            }
            report.notes.iter().try_for_each(|note| printer.paragraph(note))
        }
    }
}
