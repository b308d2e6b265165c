//! Tables that fit the terminal: extra columns where there is room, and a name cut before an id.

use std::io::{self, Write};

use tabled::builder::Builder;
use tabled::settings::object::Columns;

use tabled::settings::{Alignment, Padding, Style};
use unicode_width::UnicodeWidthStr;

use super::{Cell, Column, Printer};

pub const NARROW: usize = 80;
/// Free text is cut to this before an extra column is given up, and never below the least.
const COMFORTABLE: usize = 14;
const LEAST: usize = 8;
const FREE_TEXT: [&str; 7] =
    ["NAME", "IMAGE", "CONTAINER", "MODEL", "REASON", "HELD-BY", "OUTCOME"];

/// The columns of a table, each with whether and how it may give way.
pub struct Layout<R>(Vec<(Column<R>, Fit)>);

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    Always,
    /// Shown if there is room, the lowest number first.
    Extra(u8),
    /// Asked for by name, perhaps with a width.
    Chosen(Option<usize>),
}

impl<R> Layout<R> {
    /// Keys, with `?1` to `?9` after those that are extras.
    pub fn of(columns: &[Column<R>], keys: &str) -> Self {
        let entry = |word: &str| {
            let (key, rank) = word.split_once('?').unwrap_or((word, ""));
            let column = columns.iter().find(|column| column.key == key);
            debug_assert!(column.is_some(), "no column {key}");
            Some((*column?, rank.parse().map_or(Fit::Always, Fit::Extra)))
        };
        Self(keys.split_whitespace().filter_map(entry).collect())
    }

    pub fn chosen(columns: &[(Column<R>, Option<usize>)]) -> Self {
        Self(columns.iter().map(|(column, width)| (*column, Fit::Chosen(*width))).collect())
    }

    pub fn columns(&self) -> Vec<Column<R>> {
        self.0.iter().map(|(column, _)| *column).collect()
    }
}

struct Drawn {
    /// The title, then each row's text.
    texts: Vec<String>,
    /// One for each text.
    cells: Vec<Option<Cell>>,
    width: usize,
    is_number: bool,
    is_free: bool,
    fit: Fit,
}

impl<W: Write> Printer<W> {
    pub fn table<R>(&mut self, layout: &Layout<R>, rows: &[R]) -> io::Result<()> {
        let draw = |(column, fit): &(Column<R>, Fit)| {
            let cells: Vec<Option<Cell>> = rows.iter().map(column.cell).collect();
            let is_number = cells.iter().flatten().all(Cell::is_number)
                && cells.iter().any(|cell| cell != &Some(Cell::Blank));
            let title = self.header.then(|| column.title.to_owned());
            let texts: Vec<String> =
                title.into_iter().chain(cells.iter().map(|cell| self.show(cell.clone()))).collect();
            let natural = texts.iter().map(|text| text.width()).max().unwrap_or_default();
            let is_free = FREE_TEXT.contains(&column.title) && !matches!(fit, Fit::Chosen(_));
            Drawn {
                width: if let Fit::Chosen(Some(width)) = fit { *width } else { natural },
                texts,
                cells: self.header.then_some(None).into_iter().chain(cells).collect(),
                is_number,
                is_free,
                fit: *fit,
            }
        };
        let mut columns: Vec<Drawn> = layout.0.iter().map(draw).collect();
        let gap = fit(&mut columns, self.width);

        let mut builder = Builder::new();
        for column in &columns {
            let fitted = column.texts.iter().map(|text| match text.width() {
                width if width > column.width => {
                    let kept = cut(text, column.width.saturating_sub(1));
                    format!("{kept}…{}", " ".repeat(column.width.saturating_sub(kept.width() + 1)))
                }
                width if column.is_number => " ".repeat(column.width - width) + text,
                width => text.clone() + &" ".repeat(column.width - width),
            });
            builder.push_column(
                fitted
                    .zip(&column.cells)
                    .map(|(text, cell)| cell.iter().fold(text, |text, cell| cell.paint(text))),
            );
        }
        let mut table = builder.build();
        table
            .with(Style::empty())
            .with(Padding::new(0, gap, 0, 0))
            .modify(Columns::new(..), Alignment::left());
        for (number, line) in table.to_string().lines().map(str::trim_end).enumerate() {
            if number == 0 && self.header {
                self.heading(line)
            } else {
                writeln!(self.out, "{line}")
            }?;
        }
        Ok(())
    }
}

/// The longest start of a text that is no wider than `width`.
fn cut(text: &str, width: usize) -> &str {
    let ends = text.char_indices().map(|(at, _)| at).take_while(|at| text[..*at].width() <= width);
    &text[..ends.last().unwrap_or_default()]
}

/// Gives the gap between columns, which narrows before any is given up.
fn fit(columns: &mut Vec<Drawn>, terminal: Option<usize>) -> usize {
    let room = terminal.unwrap_or(NARROW);
    let need = |columns: &[Drawn], cap: usize, gap: usize| -> usize {
        let widths = columns
            .iter()
            .map(|column| if column.is_free { column.width.min(cap) } else { column.width });
        widths.sum::<usize>() + gap * columns.len().saturating_sub(1)
    };
    // In a pipe no value is cut, so it takes the room that it has.
    let cap = if terminal.is_some() { COMFORTABLE } else { 2 * COMFORTABLE };
    while need(columns, cap, 1) > room {
        let ranks = columns.iter().enumerate().filter_map(|(at, column)| {
            if let Fit::Extra(rank) = column.fit { Some((rank, at)) } else { None }
        });
        let Some((_, last)) = ranks.max() else { break };
        columns.remove(last);
    }
    let is_chosen = columns.iter().all(|column| matches!(column.fit, Fit::Chosen(_)));
    let gap = if need(columns, usize::MAX, 2) <= room || (is_chosen && terminal.is_none()) {
        2
    } else {
        1
    };
    if terminal.is_some() {
        let cap = (LEAST..room).rfind(|cap| need(columns, *cap, gap) <= room).unwrap_or(LEAST);
        columns
            .iter_mut()
            .filter(|column| column.is_free)
            .for_each(|column| column.width = column.width.min(cap));
    }
    gap
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::{Format, column};

    #[test]
    fn a_wide_character_is_never_split() {
        assert_eq!([3, 4].map(|width| cut("学習ノート", width)), ["学", "学習"]);
    }

    #[test]
    fn extras_go_first_then_names_are_cut_and_ids_never() {
        let columns: [Column<(&str, i64)>; 4] = [
            column("job_id", "ID", |_| Cell::id("12345678_100")),
            column("name", "NAME", |row| Some(Cell::Text(row.0.into()))),
            column("account", "ACCOUNT", |_| None),
            column("gpus", "GPUS", |row| Some(Cell::Count(row.1))),
        ];
        for (width, expected) in [
            (
                Some(60),
                [
                    "  学習 a rather long name        -     8",
                    "  b                              -    16",
                ],
            ),
            (Some(36), [" 学習 a rather lon…    8", " b                    16"]),
            (Some(10), [" 学習 a …    8", " b          16"]),
        ] {
            let mut printer = Printer {
                out: Vec::new(),
                format: Format::Table,
                zone: Default::default(),
                header: true,
                coverage: Default::default(),
                width,
            };
            printer
                .table(
                    &Layout::of(&columns, "job_id name account?1 gpus"),
                    &[("学習 a rather long name", 8), ("b", 16)],
                )
                .unwrap();
            let text = String::from_utf8(printer.out).unwrap();
            assert_eq!(
                text.lines().skip(1).collect::<Vec<_>>(),
                expected.map(|rest| format!("12345678_100{rest}"))
            );
        }
    }
}
