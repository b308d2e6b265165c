//! An HTML page that needs no other file: the report, one of `sgpu web`'s, or the body of an email.

use std::io;

use anyhow::Result;
use askama::Template;

use super::charts::Picture;
use super::wording::Advice;
use super::{Sink, Table};
use crate::model::{Finding, Zone};
use crate::render::{Cell, Layout};

/// A route with the name of its parameter, such as `job?id`, and the parameter's value.
pub type Link = (&'static str, String);

pub struct HtmlCell {
    text: String,
    is_number: bool,
    link: Option<Link>,
}

impl HtmlCell {
    fn alignment(&self) -> &'static str {
        if self.is_number { "right" } else { "left" }
    }

    /// A mail client drops leading spaces, unless they are no-break spaces.
    fn with_hard_indent(&self) -> String {
        let text = self.text.trim_start_matches(' ');
        "\u{a0}".repeat(2 * (self.text.len() - text.len())) + text
    }
}

pub struct HtmlTable {
    title: String,
    head: Vec<HtmlCell>,
    rows: Vec<Vec<HtmlCell>>,
    rows_left_out: usize,
}

/// One GPU on the map of a cluster.
pub struct Tile {
    pub class: &'static str,
    pub hint: String,
    pub link: Option<Link>,
}

/// A field of a form.
pub struct Input {
    pub name: &'static str,
    pub value: String,
    pub example: &'static str,
}

pub enum Part {
    Heading(String),
    Paragraph(String),
    List(Vec<String>),
    Advice(Vec<Advice>),
    /// A command line, which is never wrapped in text.
    Command(String),
    Note(String),
    Notes(Vec<String>),
    Warning(String),
    /// Large figures, each with its label.
    Figures(Vec<(String, &'static str)>),
    Facts(Vec<(&'static str, String)>),
    Findings(Vec<Finding>),
    Table(HtmlTable),
    Picture(Picture),
    /// A legend: each CSS class with its meaning.
    Key(Vec<(&'static str, String)>),
    Panels(Vec<Picture>),
    /// Each node's name, with a tile for each of its GPUs.
    Nodes(Vec<(String, Vec<Tile>)>),
    Form(Vec<Input>),
}

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page {
    pub title: String,
    /// URL parameters that are added to the links in tables, so that they keep this page's period.
    pub period: String,
    pub parts: Vec<Part>,
    pub zone: Zone,
    /// Only a page that `sgpu web` serves has a menu and links.
    is_served: bool,
}

#[derive(Template)]
#[template(path = "mail.html")]
struct MailBody<'a> {
    page: &'a Page,
}

impl Page {
    pub fn for_file(zone: Zone) -> Self {
        let parts = Vec::new();
        Self { title: String::new(), period: String::new(), parts, zone, is_served: false }
    }

    pub fn for_server(zone: Zone) -> Self {
        Self { is_served: true, ..Self::for_file(zone) }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.parts.push(Part::Note(text.into()));
    }

    pub fn html(&self) -> Result<String> {
        Ok(self.render()?)
    }

    /// The page's text and tables, for mail clients that show no style sheet and no SVG.
    pub fn html_for_mail(&self) -> Result<String> {
        Ok(MailBody { page: self }.render()?)
    }
}

fn link(key: &str, title: &str, cell: &Cell) -> Option<Link> {
    match (key, title, cell) {
        ("job_id", _, Cell::Id(_, id)) => Some(("job?id", id.clone())),
        ("nodes", _, Cell::Names(names)) if names.len() == 1 => {
            Some(("node?name", names[0].clone()))
        }
        // Such a row stands for several: `(others)`, or `(12 more)`.
        (.., Cell::Text(name)) if name.starts_with('(') => None,
        (_, "NODE", Cell::Text(name)) => Some(("node?name", name.clone())),
        (_, "USER", Cell::Text(name)) => Some(("history?user", name.clone())),
        (_, "ACCOUNT", Cell::Text(name)) => Some(("history?account", name.clone())),
        _ => None,
    }
}

impl Sink for Page {
    fn table<R>(&mut self, table: Table<R>) -> io::Result<()> {
        let shown = table.shown_rows();
        if shown.is_empty() {
            return Ok(());
        }
        let mut head = Vec::new();
        let mut rows: Vec<Vec<HtmlCell>> = shown.iter().map(|_| Vec::new()).collect();
        for column in Layout::of(table.columns, table.layout).columns() {
            let cells: Vec<Option<Cell>> = shown.iter().map(column.cell).collect();
            let texts = Cell::column_texts(&cells, self.zone);
            let is_number = cells.iter().flatten().all(Cell::is_number);
            head.push(HtmlCell { text: column.title.replace('-', " "), is_number, link: None });
            for ((row, cell), text) in rows.iter_mut().zip(&cells).zip(texts) {
                let link = match cell {
                    Some(cell) if self.is_served => link(column.key, column.title, cell),
                    _ => None,
                };
                row.push(HtmlCell { text, is_number, link });
            }
        }
        let title = table.title.to_owned();
        let rows_left_out = table.rows.len() - shown.len();
        self.parts.push(Part::Table(HtmlTable { title, head, rows, rows_left_out }));
        Ok(())
    }
}
