//! An HTML page that needs no other file: the report, or one of `sgpu web`'s.

use std::io;

use anyhow::Result;
use askama::Template;

use super::charts::Picture;
use super::{Sink, Table};
use crate::model::{Finding, Zone};
use crate::render::{Cell, Layout};

/// A route up to its one parameter's `=`, and that parameter.
pub type Link = (&'static str, String);

pub struct Text {
    text: String,
    is_number: bool,
    link: Option<Link>,
}

pub struct Section {
    title: String,
    head: Vec<Text>,
    rows: Vec<Vec<Text>>,
    more: usize,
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
    Note(String),
    Warning(String),
    /// Each with what it is.
    Figures(Vec<(String, &'static str)>),
    Facts(Vec<(&'static str, String)>),
    Findings(Vec<Finding>),
    Table(Section),
    Picture(Picture),
    /// Each class with its meaning.
    Key(Vec<(&'static str, String)>),
    Panels(Vec<Picture>),
    /// Each node's GPUs.
    Nodes(Vec<(String, Vec<Tile>)>),
    Form(Vec<Input>),
}

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page {
    pub title: String,
    /// The query by which the links of its tables keep to its time.
    pub period: String,
    pub parts: Vec<Part>,
    pub zone: Zone,
    /// It has a menu and links.
    is_served: bool,
}

impl Page {
    pub fn new(zone: Zone, is_served: bool) -> Self {
        Self { title: String::new(), period: String::new(), parts: Vec::new(), zone, is_served }
    }

    pub fn html(&self) -> Result<String> {
        Ok(self.render()?)
    }
}

fn link(key: &str, title: &str, cell: &Cell) -> Option<Link> {
    match (key, title, cell) {
        ("job_id", _, Cell::Id(_, id)) => Some(("job?id", id.clone())),
        ("nodes", _, Cell::Names(names)) if names.len() == 1 => {
            Some(("node?name", names[0].clone()))
        }
        (.., Cell::Text(name)) if name == "(others)" => None,
        (_, "NODE", Cell::Text(name)) => Some(("node?name", name.clone())),
        (_, "USER", Cell::Text(name)) => Some(("history?user", name.clone())),
        (_, "ACCOUNT", Cell::Text(name)) => Some(("history?account", name.clone())),
        _ => None,
    }
}

impl Sink for Page {
    fn table<R>(
        &mut self,
        Table { title, columns, layout, rows, most, .. }: Table<R>,
    ) -> io::Result<()> {
        let (columns, shown) =
            (Layout::of(columns, layout).columns(), &rows[..rows.len().min(most)]);
        let numbers: Vec<bool> = columns
            .iter()
            .map(|column| shown.iter().filter_map(column.cell).all(|cell| cell.is_number()))
            .collect();
        let typed = || columns.iter().zip(numbers.iter().copied());
        let row = |row: &R| {
            let texts = typed().map(|(column, is_number)| {
                let cell = (column.cell)(row);
                let link = cell
                    .as_ref()
                    .filter(|_| self.is_served)
                    .and_then(|cell| link(column.key, column.title, cell));
                Text { text: Cell::shown(cell, self.zone), is_number, link }
            });
            texts.collect()
        };
        let section = Section {
            title: title.to_owned(),
            head: typed()
                .map(|(column, is_number)| Text {
                    text: column.title.replace('-', " "),
                    is_number,
                    link: None,
                })
                .collect(),
            rows: shown.iter().map(row).collect(),
            more: rows.len() - shown.len(),
        };
        self.parts.extend((!shown.is_empty()).then_some(Part::Table(section)));
        Ok(())
    }
}
