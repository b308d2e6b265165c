//! Fits a table to the terminal. Optional columns are dropped first, and then free text such as a
//! job's name is cut. Ids and numbers are never cut, and a sentence goes on in the next line.

use std::io::{self, Write};

use tabled::builder::Builder;
use tabled::settings::object::Columns;
use tabled::settings::width::Truncate;
use tabled::settings::{Alignment, Padding, Style};
use unicode_width::UnicodeWidthStr;

use super::printer::wrapping;
use super::{Cell, Column, Printer};
use crate::model::Zone;

/// The width to aim for when the output is not a terminal.
pub const DEFAULT_WIDTH: usize = 80;
/// Free text is cut to this width before any optional column is dropped.
const PREFERRED_TEXT_WIDTH: usize = 14;
const MIN_TEXT_WIDTH: usize = 8;
const FREE_TEXT_TITLES: [&str; 7] =
    ["NAME", "IMAGE", "CONTAINER", "MODEL", "REASON", "HELD-BY", SENTENCE_TITLE];
/// This column holds sentences, which are of no use without their ends.
const SENTENCE_TITLE: &str = "OUTCOME";
/// Optional columns are dropped to leave this much room for sentences.
const PREFERRED_SENTENCE_WIDTH: usize = 32;

/// The columns of a table, and which of them may be dropped.
pub struct Layout<R>(Vec<(Column<R>, Presence)>);

#[derive(Clone, Copy)]
enum Presence {
    Always,
    /// The column is shown if there is room. The highest rank is dropped first.
    Optional {
        rank: u8,
    },
    /// The user named the column, and may have given it a width.
    Chosen {
        width: Option<usize>,
    },
}

impl<R> Layout<R> {
    /// Takes keys with spaces between them. A key that ends in `?1` to `?9` is optional, and the
    /// one with the highest number is dropped first.
    pub fn of(columns: &[Column<R>], keys: &str) -> Self {
        let entry = |word: &str| {
            let (key, rank) = word.split_once('?').unwrap_or((word, ""));
            let column = columns.iter().find(|column| column.key == key);
            debug_assert!(column.is_some(), "no column {key}");
            let presence =
                rank.parse().map_or(Presence::Always, |rank| Presence::Optional { rank });
            Some((*column?, presence))
        };
        Self(keys.split_whitespace().filter_map(entry).collect())
    }

    pub fn chosen(columns: &[(Column<R>, Option<usize>)]) -> Self {
        Self(columns.iter().map(|&(column, width)| (column, Presence::Chosen { width })).collect())
    }

    pub fn columns(&self) -> Vec<Column<R>> {
        self.0.iter().map(|(column, _)| *column).collect()
    }
}

/// A column whose values have been turned into text.
struct TextColumn {
    /// None if the table has no header.
    title: Option<&'static str>,
    cells: Vec<Option<Cell>>,
    /// The text of each cell.
    texts: Vec<String>,
    width: usize,
    is_number: bool,
    may_be_cut: bool,
    /// True if long text is wrapped instead. Scripts turn the header off, and get one line a row.
    wraps: bool,
    presence: Presence,
}

impl TextColumn {
    fn new<R>(
        column: &Column<R>,
        title: Option<&'static str>,
        presence: Presence,
        rows: &[R],
        zone: Zone,
    ) -> Self {
        let cells: Vec<Option<Cell>> = rows.iter().map(column.cell).collect();
        let texts = Cell::column_texts(&cells, zone);
        let width = match presence {
            Presence::Chosen { width: Some(width) } => width,
            _ => max_width(title.into_iter().chain(texts.iter().map(String::as_str))),
        };
        let is_number = cells.iter().flatten().all(Cell::is_number)
            && cells.iter().any(|cell| *cell != Some(Cell::Blank));
        let is_chosen = matches!(presence, Presence::Chosen { .. });
        let may_be_cut = FREE_TEXT_TITLES.contains(&column.title) && !is_chosen;
        let wraps = may_be_cut && title == Some(SENTENCE_TITLE);
        Self { title, cells, texts, width, is_number, may_be_cut, wraps, presence }
    }

    /// Gives the title and the values, cut and coloured, and how much of the width they all leave.
    fn finish(&self) -> (Vec<String>, usize) {
        let mut lines = Vec::new();
        let mut used_width = 0;
        let title = self.title.map(|title| (title, &None));
        let values = self.texts.iter().map(String::as_str).zip(&self.cells);
        for (text, cell) in title.into_iter().chain(values) {
            let text = if self.wraps {
                textwrap::fill(text, wrapping(self.width))
            } else {
                cut(text, self.width)
            };
            used_width = used_width.max(max_width(text.lines()));
            lines.push(match cell {
                Some(cell) => cell.paint(text),
                None => text,
            });
        }
        (lines, self.width.saturating_sub(used_width))
    }
}

fn max_width<'a>(texts: impl Iterator<Item = &'a str>) -> usize {
    texts.map(UnicodeWidthStr::width).max().unwrap_or(0)
}

impl<W: Write> Printer<W> {
    pub fn table<R>(&mut self, layout: &Layout<R>, rows: &[R]) -> io::Result<()> {
        let mut columns = Vec::new();
        for (column, presence) in &layout.0 {
            let title = self.header.then_some(column.title);
            columns.push(TextColumn::new(column, title, *presence, rows, self.zone));
        }
        drop_optional_columns(&mut columns, self.width);
        let gap = choose_gap(&columns, self.width);
        if let Some(terminal_width) = self.width {
            narrow_free_text(&mut columns, gap, terminal_width);
        }
        for (index, line) in draw(&columns, gap).lines().map(str::trim_end).enumerate() {
            if index == 0 && self.header {
                self.heading(line)?;
            } else {
                writeln!(self.out, "{line}")?;
            }
        }
        Ok(())
    }
}

fn draw(columns: &[TextColumn], gap: usize) -> String {
    let mut builder = Builder::new();
    let mut styles = Vec::new();
    for column in columns {
        let (lines, spare_width) = column.finish();
        builder.push_column(lines);
        styles.push(if column.is_number {
            (Alignment::right(), Padding::new(spare_width, gap, 0, 0))
        } else {
            (Alignment::left(), Padding::new(0, spare_width + gap, 0, 0))
        });
    }
    let mut table = builder.build();
    table.with(Style::empty());
    for (index, style) in styles.into_iter().enumerate() {
        table.modify(Columns::one(index), style);
    }
    table.to_string()
}

/// Shortens text that is wider than `width`, and ends it with an ellipsis.
pub(super) fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    // Where a cut would split a wide character, tabled writes U+FFFD. Such a cut is moved left.
    let mut prefixes = (0..width).rev().map(|limit| Truncate::truncate(text, limit));
    let prefix = prefixes.find(|prefix| text.starts_with(&**prefix) && prefix.width() < width);
    format!("{}…", prefix.unwrap_or_default())
}

/// The width of the table if its free text were cut to `max_text_width`.
fn table_width(columns: &[TextColumn], max_text_width: usize, gap: usize) -> usize {
    let width = |column: &TextColumn| {
        if column.may_be_cut { column.width.min(max_text_width) } else { column.width }
    };
    columns.iter().map(width).sum::<usize>() + gap * columns.len().saturating_sub(1)
}

fn drop_optional_columns(columns: &mut Vec<TextColumn>, terminal_width: Option<usize>) {
    // In a pipe no value is cut, so free text is counted as wider.
    let text_width =
        if terminal_width.is_some() { PREFERRED_TEXT_WIDTH } else { 2 * PREFERRED_TEXT_WIDTH };
    let sentences = columns.iter().filter(|column| column.wraps && terminal_width.is_some());
    let extra_width: usize = sentences
        .map(|column| column.width.min(PREFERRED_SENTENCE_WIDTH).saturating_sub(text_width))
        .sum();
    while table_width(columns, text_width, 1) + extra_width
        > terminal_width.unwrap_or(DEFAULT_WIDTH)
    {
        let ranks =
            columns.iter().enumerate().filter_map(|(index, column)| match column.presence {
                Presence::Optional { rank } => Some((rank, index)),
                _ => None,
            });
        let Some((_, least_important)) = ranks.max() else { break };
        columns.remove(least_important);
    }
}

/// Columns are two spaces apart, or one where room is short.
fn choose_gap(columns: &[TextColumn], terminal_width: Option<usize>) -> usize {
    let fits = table_width(columns, usize::MAX, 2) <= terminal_width.unwrap_or(DEFAULT_WIDTH);
    let all_chosen =
        columns.iter().all(|column| matches!(column.presence, Presence::Chosen { .. }));
    if fits || (all_chosen && terminal_width.is_none()) { 2 } else { 1 }
}

fn narrow_free_text(columns: &mut [TextColumn], gap: usize, terminal_width: usize) {
    let max_text_width = (MIN_TEXT_WIDTH..terminal_width)
        .rfind(|width| table_width(columns, *width, gap) <= terminal_width)
        .unwrap_or(MIN_TEXT_WIDTH);
    for column in columns.iter_mut().filter(|column| column.may_be_cut) {
        column.width = column.width.min(max_text_width);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::{Format, column};

    #[test]
    fn a_wide_character_is_never_split() {
        assert_eq!([4, 5].map(|width| cut("学習ノート", width)), ["学…", "学習…"]);
    }

    #[test]
    fn a_sentence_is_wrapped_between_words_and_loses_nothing() {
        let columns: [Column<&str>; 2] = [
            column("job_id", "ID", |_| Cell::id("12")),
            column("outcome", "OUTCOME", |text| Cell::word(Some(text))),
        ];
        let mut printer = Printer {
            out: Vec::new(),
            format: Format::Table,
            zone: Default::default(),
            header: true,
            coverage: Default::default(),
            width: Some(23),
        };
        let rows = ["the readings of big-node GPU 4 have a gap", "cancelled"];
        printer.table(&Layout::of(&columns, "job_id outcome"), &rows).unwrap();
        assert_eq!(
            String::from_utf8(printer.out).unwrap().lines().skip(1).collect::<Vec<_>>(),
            ["12 the readings of", "   big-node GPU 4 have", "   a gap", "12 cancelled"]
        );
    }

    #[test]
    fn optional_columns_go_first_then_names_are_cut_and_ids_never() {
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
