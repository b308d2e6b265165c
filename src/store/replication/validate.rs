//! Reads the rows of a batch, and refuses those that would make the totals wrong.

use anyhow::{Result, ensure};
use serde_json::value::RawValue;

use crate::model::replication::{QuarterHour, ReplicatedRow};
use crate::model::{Millis, UnixMs, Usage};

/// No node has this many GPUs.
const MAX_GPUS: i64 = 4096;
/// Sums below this cannot overflow when they are added up.
const MAX_SUM: i64 = 1 << 48;

pub fn parse_row(text: &RawValue) -> Result<ReplicatedRow> {
    let row: ReplicatedRow = serde_json::from_str(text.get())?;
    match &row {
        ReplicatedRow::Record { record, hold_sums } => {
            ensure!(record.start.at <= record.span().end, "a run ends before it starts");
            ensure!(
                hold_sums.len() == record.holds.len()
                    && hold_sums.iter().all(|(_, usage)| adds_up(usage)),
                "a run's sums do not add up"
            );
        }
        ReplicatedRow::Quarter(quarter) => check_quarter(quarter)?,
        ReplicatedRow::Samples { span, chunks } => {
            ensure!(
                span.len() <= Millis::HOUR && chunks.iter().all(|chunk| span.contains(chunk.start)),
                "samples lie outside their hour"
            );
        }
        _ => {}
    }
    Ok(row)
}

fn adds_up(usage: &Usage) -> bool {
    let is_in_range = Vec::from(*usage).iter().all(|sum| (0..MAX_SUM).contains(sum));
    is_in_range && usage.busy() <= usage.measured() && usage.measured() <= usage.allocated
}

fn check_quarter(QuarterHour { span, held, capacity, outside }: &QuarterHour) -> Result<()> {
    let is_quarter =
        span.start == span.start.floor(Millis::QUARTER) && span.len() <= Millis::QUARTER;
    ensure!(
        is_quarter && (UnixMs::EPOCH..UnixMs::NEVER).contains(&span.start),
        "a quarter-hour has a wrong start or length"
    );
    let capacities = || capacity.iter().map(|(_, capacity)| capacity);
    let is_capacity_possible = capacities()
        .flat_map(|capacity| [capacity.total, capacity.unavailable, capacity.outside])
        .all(|time| (0..=MAX_GPUS * Millis::QUARTER.0).contains(&time.0));
    let is_usage_possible = held.iter().all(|entry| adds_up(&entry.usage))
        && outside.iter().all(|(.., usage)| adds_up(usage));
    let allocated = held.iter().fold(Millis::ZERO, |sum, entry| sum + entry.usage.allocated);
    let available = capacities()
        .fold(Millis::ZERO, |sum, capacity| sum + capacity.total - capacity.unavailable);
    ensure!(
        is_capacity_possible && is_usage_possible && allocated <= available,
        "a quarter-hour's sums do not add up"
    );
    Ok(())
}
