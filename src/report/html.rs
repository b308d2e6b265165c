//! The report as one file that needs nothing else.

use std::io;

use anyhow::Result;
use askama::Template;

use super::Report;
use super::charts::{self, Picture};
use super::sections::{self, Sink, Table};
use crate::output::{Cell, Layout};

/// Texts, each with whether it is a number.
type Row = Vec<(String, bool)>;

struct Section {
    title: String,
    head: Row,
    rows: Vec<Row>,
    more: usize,
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    headlines: Vec<(String, &'static str)>,
    use_over_time: Option<Picture>,
    map: Option<Picture>,
    sections: Vec<Section>,
}

impl Sink for Page<'_> {
    fn table<R>(
        &mut self,
        Table { title, columns, layout, rows, most, .. }: Table<R>,
    ) -> io::Result<()> {
        let (columns, shown) =
            (Layout::of(columns, layout).columns(), &rows[..rows.len().min(most)]);
        let numbers: Vec<bool> = columns
            .iter()
            .map(|column| shown.iter().filter_map(column.cell).all(|cell: Cell| cell.is_number()))
            .collect();
        let row = |row: &R| {
            columns
                .iter()
                .map(|column| self.report.show((column.cell)(row)))
                .zip(numbers.clone())
                .collect()
        };
        let section = Section {
            title: if title.is_empty() { "The books" } else { title }.to_owned(),
            head: columns
                .iter()
                .map(|column| column.title.replace('-', " "))
                .zip(numbers.clone())
                .collect(),
            rows: shown.iter().map(row).collect(),
            more: rows.len() - shown.len(),
        };
        self.sections.extend((!shown.is_empty()).then_some(section));
        Ok(())
    }
}

pub fn html(report: &Report) -> Result<String> {
    let chart = report.review.chart.as_ref();
    let mut page = Page {
        report,
        headlines: sections::headlines(report),
        use_over_time: chart.and_then(|chart| charts::use_over_time(chart, report.zone)),
        map: chart.and_then(|chart| charts::map(chart, report.zone)),
        sections: Vec::new(),
    };
    sections::all(report, &mut page)?;
    Ok(page.render()?)
}
