//! The report: its sections are listed once, and feed the text, JSON and HTML.

pub mod charts;
pub mod page;
mod sections;

use std::io::{self, Write};

use serde_json::{Map, Value, json};

pub use sections::{Sink, Table, faulty_gpus};

use crate::config::{self, Config};
use crate::model::query::{GroupBy, Scope, TotalsQuery};
use crate::model::report::{ReportData, UsageTotals};
use crate::model::{Coverage, Millis, UnixMs, Zone};
use crate::render::{self, Cell, Column, Format, Layout, Printer};
use page::{Page, Part};

const WORDS: &str = "GPU time is the time for which jobs held GPUs: one GPU for an hour is 1h. Busy is the part in \
    which a kernel ran, and idle the rest of what was measured. Unmeasured time is in no mean. Made by sgpu.";

pub struct Report {
    review: ReportData,
    by: GroupBy,
    scope: Scope,
    rates: config::Report,
    zone: Zone,
    /// What limits its figures.
    notes: Vec<String>,
}

impl Report {
    pub fn new(
        query: &TotalsQuery,
        review: ReportData,
        coverage: &Coverage,
        config: &Config,
    ) -> Self {
        let (books, zone) = (&review.books, config.timezone);
        let show = |at: UnixMs| Cell::Instant(at).human(zone);
        let energy = books.usage.metrics[crate::model::Metric::Power].over;
        let notes = [
            books.rounded.then(|| format!("The detail to cut this window exactly has expired, so it is rounded out to {} to {}.", show(books.window.start), show(books.window.end))),
            (books.usage.imported > Millis::ZERO).then(|| format!("{} is imported from sacct and spread evenly over each run, so capacity is unknown.", Cell::GpuTime(books.usage.imported).human(zone))),
            (energy > Millis::ZERO && energy.0 * 100 < books.usage.allocated.0 * 99).then(|| format!("Energy is known for only {}% of the allocated time.", 100 * energy.0 / books.usage.allocated.0)),
            books.first_record.filter(|first| review.before.as_ref().unwrap_or(books).window.start < *first && *first < books.window.end).map(|first| format!("The records begin at {}, so a period that starts before then is incomplete.", show(first))),
            (config.report.cost_per_kwh.is_some() && books.usage.joules().is_none() && books.usage.allocated > Millis::ZERO).then(|| "The cost is unknown, since `cost_per_kwh` is set and no energy was measured.".to_owned()),
            render::lacking(coverage, zone).map(|text| format!("Incomplete: {text}.")),
        ];
        Self {
            notes: notes.into_iter().flatten().collect(),
            review,
            by: query.by,
            scope: query.scope.clone(),
            rates: config.report.clone(),
            zone,
        }
    }

    fn show(&self, cell: Option<Cell>) -> String {
        Cell::shown(cell, self.zone)
    }

    fn period(&self, books: &UsageTotals) -> String {
        let [from, to] =
            [books.window.start, books.window.end].map(|at| self.show(Some(Cell::Instant(at))));
        format!("{from} to {to}")
    }

    pub fn title(&self) -> String {
        let (books, scope) = (&self.review.books, &self.scope);
        let picked = [&scope.accounts[..], &scope.users, &scope.partitions].concat().join(", ");
        let nodes = self.show(Some(Cell::Names(books.nodes.clone())));
        let whose = match books.nodes.len() {
            _ if !picked.is_empty() => format!(" of {}", render::escape_control(&picked)),
            count if count == 0 || books.usage.imported > Millis::ZERO => String::new(),
            count if nodes.len() > 14 => format!(" of {count} nodes"),
            _ => format!(" of {nodes}"),
        };
        format!(
            "GPU time{whose} from {} (UTC{})",
            self.period(books),
            self.zone.local(books.window.end).format("%:z")
        )
    }
}

/// Fills a page, which may have a site around it.
pub fn fill(page: &mut Page, report: &Report) -> io::Result<()> {
    page.title = report.title();
    page.parts.push(Part::Figures(sections::headlines(report)));
    page.parts.extend(report.notes.iter().cloned().map(Part::Note));
    if let Some(chart) = &report.review.chart {
        page.parts.extend(
            charts::use_over_time(chart, report.zone)
                .into_iter()
                .chain(charts::map(chart, report.zone))
                .map(Part::Picture),
        );
    }
    sections::all(report, page)?;
    page.parts.push(Part::Note(WORDS.to_owned()));
    Ok(())
}

/// The report as one file that needs nothing else.
pub fn html(report: &Report) -> anyhow::Result<String> {
    let mut page = Page::new(report.zone, false);
    fill(&mut page, report)?;
    page.html()
}

impl<W: Write> Sink for Printer<W> {
    fn table<R>(
        &mut self,
        Table { title, columns, layout, rows, most, .. }: Table<R>,
    ) -> io::Result<()> {
        if rows.is_empty() || most == 0 {
            return Ok(());
        }
        if title.is_empty() { writeln!(self.out) } else { self.section(&format!("{title}:")) }?;
        Printer::table(self, &Layout::of(columns, layout), &rows[..rows.len().min(most)])?;
        if rows.len() > most {
            writeln!(self.out, "and {} more", rows.len() - most)
        } else {
            Ok(())
        }
    }
}

struct Fields<'a, W>(&'a Printer<W>, Map<String, Value>);

impl<W: Write> Sink for Fields<'_, W> {
    fn table<R>(&mut self, Table { key, columns, rows, .. }: Table<R>) -> io::Result<()> {
        self.1.extend((!key.is_empty()).then(|| (key.to_owned(), self.0.objects(columns, rows))));
        Ok(())
    }
}

pub fn print(printer: &mut Printer<impl Write>, report: &Report) -> io::Result<()> {
    let (groups, columns) = (sections::groups(report), sections::group_columns(report.by));
    match printer.format {
        Format::Json => {
            let period = |books: &UsageTotals| {
                let [from, to] = [books.window.start, books.window.end]
                    .map(|at| Cell::Instant(at).json(report.zone));
                let totals: Vec<Column<_>> = sections::total_columns();
                json!({"from": from, "to": to, "rounded": books.rounded, "total": printer.object(&totals, &sections::total(report, books))})
            };
            let (mut document, mut fields) =
                (period(&report.review.books), Fields(printer, Map::new()));
            sections::all(report, &mut fields)?;
            (document["by"], document["nodes"]) =
                (json!(report.by), json!(report.review.books.nodes));
            (document["currency"], document["before"]) =
                (json!(report.rates.currency), report.review.before.as_ref().map(period).into());
            fields.1.into_iter().for_each(|(key, rows)| document[key] = rows);
            printer.json(document)
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&columns, &groups),
        Format::Table if !printer.header => {
            Printer::table(printer, &Layout::of(&columns, &sections::group_layout(report)), &groups)
        }
        Format::Table => {
            printer.heading(&report.title())?;
            printer.text(&sections::summary(report))?;
            sections::all(report, printer)?;
            write!(printer.out, "{}", if report.notes.is_empty() { "" } else { "\n" })?;
            report.notes.iter().try_for_each(|note| printer.paragraph(note))
        }
    }
}
