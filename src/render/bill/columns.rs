//! The columns of a bill's lines, runs and totals, and which of them people are shown.

use std::collections::BTreeSet;

use super::{Bill, days_text};
use crate::accounting::billing::{Item, Line, Total};
use crate::model::breakdown::CalendarUnit;
use crate::render::{Cell, Column, Layout, column, keys_where};

/// A statement is addressed to this name if Slurm gave its jobs no account.
pub const UNKNOWN: &str = "(no account)";

#[derive(Clone, Copy)]
pub struct LineRow<'a> {
    pub bill: &'a Bill<'a>,
    pub line: &'a Line,
}

pub struct ItemRow<'a> {
    of: LineRow<'a>,
    item: &'a Item,
}

impl<'a> LineRow<'a> {
    pub fn items(self) -> impl Iterator<Item = ItemRow<'a>> {
        self.line.items.iter().map(move |item| ItemRow { of: self, item })
    }

    fn month(&self) -> Option<Cell> {
        Some(Cell::Text(CalendarUnit::Month.name(self.line.period.start, self.bill.zone())))
    }

    fn price(&self) -> Option<Cell> {
        self.line.price.map(|price| Cell::Exact(price.per_gpu_hour()))
    }

    fn status(&self) -> Option<Cell> {
        Cell::word(Some(if self.line.price.is_some() { "priced" } else { "unpriced" }))
    }

    fn warning(&self) -> Option<Cell> {
        Some(Cell::Text(self.bill.caveats.for_each_row()))
    }
}

fn names(names: &BTreeSet<String>) -> Option<Cell> {
    (!names.is_empty()).then(|| Cell::Texts(names.iter().cloned().collect()))
}

pub fn lines<'a>() -> [Column<LineRow<'a>>; 16] {
    [
        column("account", "ACCOUNT", |row| Cell::text(&row.line.payer)),
        column("type", "TYPE", |row| Cell::text(&row.line.gpu_type)),
        column("gpu_hours", "GPU-HOURS", |row| Some(Cell::GpuHours(row.line.gpu_time.to_hours()))),
        column("per_gpu_hour", "RATE", LineRow::price),
        column("cost", "COST", |row| Some(Cell::Exact(row.line.cost()?.0))),
        column("currency", "CURRENCY", |row| Cell::word(row.bill.config.currency())),
        column("status", "STATUS", LineRow::status),
        column("warning", "WARNING", LineRow::warning),
        column("month", "MONTH", LineRow::month),
        column("from", "FROM", |row| Some(Cell::Instant(row.line.period.start))),
        column("to", "TO", |row| Some(Cell::Instant(row.line.period.end))),
        column("job_account", "SUB-ACCOUNT", |row| Cell::text(&row.line.account)),
        column("partitions", "PARTITIONS", |row| names(&row.line.partitions)),
        column("qos", "QOS", |row| names(&row.line.qos)),
        column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.line.gpu_time))),
        column("line", "LINE", |row| Cell::count(Some(row.line.number))),
    ]
}

pub fn items<'a>() -> [Column<ItemRow<'a>>; 20] {
    [
        column("account", "ACCOUNT", |row| Cell::text(&row.of.line.payer)),
        column("type", "TYPE", |row| Cell::text(&row.of.line.gpu_type)),
        column("gpu_hours", "GPU-HOURS", |row| Some(Cell::GpuHours(row.item.gpu_time.to_hours()))),
        column("per_gpu_hour", "RATE", |row| row.of.price()),
        column("cost", "COST", |row| Some(Cell::Exact(row.item.cost?.0))),
        column("currency", "CURRENCY", |row| Cell::word(row.of.bill.config.currency())),
        column("status", "STATUS", |row| row.of.status()),
        column("warning", "WARNING", |row| row.of.warning()),
        column("month", "MONTH", |row| row.of.month()),
        column("job_id", "JOBID", |row| Cell::id(&row.item.run.job_id.to_string())),
        column("cluster", "CLUSTER", |row| Cell::word(Some(&row.item.run.cluster))),
        column("name", "NAME", |row| Cell::text(&row.item.run.name)),
        column("user", "USER", |row| Cell::text(&row.item.run.user)),
        column("start", "START", |row| Some(Cell::Instant(row.item.run.start))),
        column("end", "END", |row| row.item.run.end.map(Cell::Instant)),
        column("job_account", "SUB-ACCOUNT", |row| Cell::text(&row.of.line.account)),
        column("partition", "PARTITION", |row| Cell::text(&row.item.run.partition)),
        column("qos", "QOS", |row| Cell::text(&row.item.run.qos)),
        column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.item.gpu_time))),
        column("line", "LINE", |row| Cell::count(Some(row.of.line.number))),
    ]
}

/// Leaves out what JSON says once, at its top.
pub fn for_json<R>(columns: &[Column<R>]) -> Vec<Column<R>> {
    let in_rows = columns.iter().filter(|column| !["currency", "warning"].contains(&column.key));
    in_rows.copied().collect()
}

/// The same columns, for a row that is only the text of a warning.
pub fn only_warning<R>(columns: &[Column<R>]) -> Vec<Column<String>> {
    let convert = |original: &Column<R>| match original.key {
        "warning" => column(original.key, original.title, |text: &String| Cell::word(Some(text))),
        _ => column(original.key, original.title, |_| None),
    };
    columns.iter().map(convert).collect()
}

pub fn totals<'a>() -> [Column<&'a [Line]>; 3] {
    [
        column("gpu_hours", "GPU-HOURS", |lines| Some(Cell::GpuHours(Total::of(lines).gpu_hours))),
        column("cost", "COST", |lines| Some(Cell::Exact(Total::of(lines).cost?.0))),
        column("unpriced_gpu_hours", "UNPRICED-HOURS", |lines| {
            Some(Cell::GpuHours(Total::of(lines).unpriced_gpu_hours))
        }),
    ]
}

/// A row is all the lines that one account pays.
pub fn payers<'a>() -> Vec<Column<&'a [Line]>> {
    let account: Column<&[Line]> =
        column("account", "ACCOUNT", |lines| Cell::text(&lines.first()?.payer));
    [account].into_iter().chain(totals()).collect()
}

impl<'a> Bill<'a> {
    fn has_unpriced_lines(&self) -> bool {
        self.lines.iter().any(|line| line.price.is_none())
    }

    pub(super) fn payers_layout(&self) -> Layout<&'a [Line]> {
        let keys =
            [("account gpu_hours cost", true), ("unpriced_gpu_hours", self.has_unpriced_lines())];
        Layout::of(&payers(), &keys_where(&keys))
    }

    pub(super) fn lines_layout(&self) -> Layout<LineRow<'a>> {
        let days: Column<LineRow> = column("days", "PERIOD", |row| {
            Some(Cell::Text(days_text(row.line.period, row.bill.zone())))
        });
        let keys = keys_where(&[
            ("line", self.has_items),
            ("account", self.addressee.is_none()),
            ("job_account", self.lines.iter().any(|line| line.payer != line.account)),
            ("type days", true),
            ("partitions?1", self.lines.iter().any(|line| !line.partitions.is_empty())),
            ("qos?2", self.lines.iter().any(|line| !line.qos.is_empty())),
            ("gpu_hours per_gpu_hour cost", true),
            ("status", self.has_unpriced_lines()),
        ]);
        Layout::of(&[&lines()[..], &[days]].concat(), &keys)
    }

    pub(super) fn items_layout(&self) -> Layout<ItemRow<'a>> {
        Layout::of(&items(), "line job_id user name?1 start end?2 gpu_hours cost")
    }
}
