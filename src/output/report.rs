//! The books of a window.

use std::io::{self, Write};

use serde_json::json;

use super::usage::{self, HasUsage};
use super::{Cell, Column, Format, Layout, Printer, column};
use crate::model::{Books, Group, GroupBy, GroupKey, Millis, Usage};

const GROUPS: &str = "key gpu_seconds busy_gpu_seconds idle_gpu_seconds unmeasured_gpu_seconds utilization_percent sm_percent?2 energy_joules?1";

impl HasUsage for Group {
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

impl HasUsage for Books {
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

fn group_columns(title: &'static str) -> Vec<Column<Group>> {
    let key: Column<Group> = column("key", title, |group| match &group.key {
        GroupKey::Named(name) => Cell::word(Some(name)),
        GroupKey::Others => Cell::word(Some("(others)")),
        GroupKey::Unknown => None,
    });
    [key].into_iter().chain(usage::columns()).collect()
}

fn total_columns() -> Vec<Column<Books>> {
    let capacity: [Column<Books>; _] = [
        column("capacity_gpu_seconds", "CAPACITY", |books| {
            Some(Cell::GpuTime(books.capacity?.total))
        }),
        column("unavailable_gpu_seconds", "UNAVAILABLE", |books| {
            Some(Cell::GpuTime(books.capacity?.unavailable))
        }),
        column("unallocated_gpu_seconds", "UNALLOCATED", |books| {
            Some(Cell::GpuTime(books.capacity?.unallocated(books.usage.allocated)))
        }),
        column("outside_slurm_gpu_seconds", "OUTSIDE", |books| {
            Some(Cell::GpuTime(books.capacity?.outside))
        }),
    ];
    usage::columns().into_iter().chain(capacity).collect()
}

pub fn print(printer: &mut Printer<impl Write>, books: &Books, by: GroupBy) -> io::Result<()> {
    let groups = group_columns(match by {
        GroupBy::User => "USER",
        GroupBy::Account => "ACCOUNT",
        GroupBy::Partition => "PARTITION",
        GroupBy::Model => "MODEL",
        GroupBy::Node => "NODE",
    });
    let [from, to] = [books.window.start, books.window.end].map(Cell::Instant);
    match printer.format {
        Format::Json => printer.json(json!({
            "from": from.json(printer.zone),
            "to": to.json(printer.zone),
            "rounded": books.rounded,
            "by": by.word(),
        "nodes": books.nodes,
            "total": printer.object(&total_columns(), books),
            "groups": printer.objects(&groups, &books.groups),
            "outside_slurm": printer.objects(&groups, &books.outside),
        })),
        Format::Csv | Format::Parsable(_) => printer.separated(&groups, &books.groups),
        Format::Table if !printer.header => {
            printer.table(&Layout::of(&groups, GROUPS), &books.groups)
        }
        Format::Table => {
            let listed = printer.show(Some(Cell::Names(books.nodes.clone())));
            let nodes = if (2..=14).contains(&listed.len()) {
                listed
            } else {
                format!("{} nodes", books.nodes.len())
            };
            let offset = printer.zone.local(books.window.end).format("%:z");
            printer.heading(&format!(
                "GPU time of {nodes} from {} to {} (UTC{offset})",
                printer.show(Some(from)),
                printer.show(Some(to))
            ))?;
            balance(printer, books)?;
            let outside = group_columns("OUTSIDE SLURM");
            let tables = [
                (&groups, GROUPS, &books.groups),
                (&outside, "key gpu_seconds utilization_percent energy_joules", &books.outside),
            ];
            for (columns, keys, rows) in tables.into_iter().filter(|(.., rows)| !rows.is_empty()) {
                writeln!(printer.out)?;
                printer.table(&Layout::of(columns, keys), rows)?;
            }
            Ok(())
        }
    }
}

/// Each line is the sum of those indented under it, apart from use outside Slurm.
fn balance(printer: &mut Printer<impl Write>, books: &Books) -> io::Result<()> {
    let usage = &books.usage;
    let measured = |time: Millis| {
        Some(time).filter(|_| usage.measured() > Millis::ZERO || usage.allocated == Millis::ZERO)
    };
    let mut lines = vec![
        ("  Allocated", Some(usage.allocated)),
        ("    Busy", measured(usage.busy())),
        ("    Idle", measured(usage.idle())),
        ("    Unmeasured", Some(usage.unmeasured())),
    ];
    if let Some(capacity) = books.capacity {
        lines.insert(0, ("Capacity", Some(capacity.total)));
        lines.push(("  Unallocated", Some(capacity.unallocated(usage.allocated))));
        lines.push(("    Outside Slurm", Some(capacity.outside)));
        lines.push(("  Unavailable", Some(capacity.unavailable)));
    }
    let whole = books.capacity.map_or(usage.allocated, |capacity| capacity.total);
    writeln!(printer.out)?;
    for (label, time) in lines {
        let part = time
            .filter(|_| whole > Millis::ZERO)
            .map(|time| Cell::Percent(100.0 * time.as_seconds() / whole.as_seconds()));
        let (time, part) = (printer.show(time.map(Cell::GpuTime)), printer.show(part));
        writeln!(printer.out, "{label:<18}{time:>9}{part:>6}")?;
    }
    if usage.allocated > Millis::ZERO {
        let summary = usage::summary(usage, |cell| printer.show(cell));
        writeln!(printer.out, "\nJobs held {summary}")?;
    }
    Ok(())
}
