//! The columns of the four tables of `sgpu demand`.

use crate::model::demand::{Fit, Occupancy, ReasonWaits, SizeWaits, TypeDemand};
use crate::model::{Metric, Millis};
use crate::policy::report;
use crate::render::{Cell, Column, column};

/// Returns None if the whole is 0.
pub fn percent(part: Millis, whole: Millis) -> Option<Cell> {
    report::percent(part, whole).map(Cell::Percent)
}

/// Turns GPU time into a mean number of GPUs.
fn mean_gpus(row: &TypeDemand, time: fn(Occupancy) -> Millis) -> Option<Cell> {
    let occupancy = row.occupancy?;
    Some(Cell::Fraction(time(occupancy).as_seconds() / occupancy.observed.as_seconds()))
}

pub const TYPES: [Column<TypeDemand>; 15] = [
    column("type", "TYPE", |row| Cell::text(&row.gpu_type)),
    column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.usage.allocated))),
    column("measured_percent", "MEASURED", |row| {
        percent(row.usage.measured(), row.usage.allocated)
    }),
    column("utilization_percent", "UTIL", |row| {
        row.usage.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("installed_gpus", "GPUS", |row| mean_gpus(row, |time| time.installed)),
    column("in_service_gpus", "IN-SERVICE", |row| mean_gpus(row, |time| time.in_service)),
    column("allocated_gpus", "ALLOCATED", |row| mean_gpus(row, |time| time.held)),
    column("peak_allocated_gpus", "PEAK", |row| {
        Some(Cell::Fraction(row.occupancy?.most_held.fraction()))
    }),
    column("observed_seconds", "OBSERVED", |row| Some(Cell::Duration(row.occupancy?.observed))),
    column("full_seconds", "FULL-TIME", |row| Some(Cell::Duration(row.occupancy?.full))),
    column("full_percent", "FULL", |row| percent(row.occupancy?.full, row.occupancy?.observed)),
    column("median_wait_seconds", "MEDIAN-WAIT", |row| Some(Cell::Duration(row.waits?.median))),
    column("p90_wait_seconds", "P90-WAIT", |row| Some(Cell::Duration(row.waits?.p90))),
    column("longest_wait_seconds", "LONGEST", |row| Some(Cell::Duration(row.waits?.longest))),
    column("fit_unknown_gpu_seconds", "FIT-UNKNOWN", |row| Some(Cell::GpuTime(row.fit_unknown))),
];

pub const WAITS: [Column<SizeWaits>; 9] = [
    column("type", "TYPE", |row| Cell::text(&row.gpu_type)),
    column("partition", "PARTITION", |row| Cell::text(&row.partition)),
    column("size", "GPUS", |row| Cell::word(Some(row.size.word()))),
    column("runs", "RUNS", |row| Cell::count(Some(row.runs))),
    column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.gpu_time))),
    column("median_wait_seconds", "MEDIAN", |row| Some(Cell::Duration(row.waits?.median))),
    column("p90_wait_seconds", "P90", |row| Some(Cell::Duration(row.waits?.p90))),
    column("longest_wait_seconds", "LONGEST", |row| Some(Cell::Duration(row.waits?.longest))),
    column("wait_unknown_gpu_seconds", "WAIT-UNKNOWN", |row| Some(Cell::GpuTime(row.unknown))),
];

pub const REASONS: [Column<ReasonWaits>; 6] = [
    column("type", "TYPE", |row| Cell::text(&row.gpu_type)),
    column("partition", "PARTITION", |row| Cell::text(&row.partitions)),
    column("cause", "CAUSE", |row| Cell::word(Some(row.cause.word()))),
    column("reason", "REASON", |row| Cell::word(Some(&row.reason))),
    // Jobs that ask for shards have no GPU time, since the size of a shard depends on the node.
    column("waiting_gpu_seconds", "GPU-TIME", |row| {
        (row.time.gpu_time > Millis::ZERO).then_some(Cell::GpuTime(row.time.gpu_time))
    }),
    column("waiting_job_seconds", "JOB-TIME", |row| Some(Cell::GpuTime(row.time.job_time))),
];

pub const FITS: [Column<Fit>; 12] = [
    column("type", "TYPE", |row| Cell::text(&row.gpu_type)),
    column("card_memory_mib", "CARD", |row| Some(Cell::Memory(row.card_memory))),
    column("kind", "KIND", |row| Cell::word(Some(row.kind.word()))),
    column("size", "SIZE", |row| Cell::word(Some(&row.size))),
    column("max_memory_mib", "MAX-MEM", |row| Some(Cell::Memory(row.max_memory))),
    column("max_utilization_percent", "MAX-UTIL", |row| {
        Some(Cell::Percent(row.max_utilization_percent))
    }),
    column("judged_gpu_seconds", "MEASURED", |row| Some(Cell::GpuTime(row.judged))),
    column("fits_memory_gpu_seconds", "BY-MEMORY", |row| Some(Cell::GpuTime(row.fits_memory))),
    column("fits_gpu_seconds", "FITS", |row| Some(Cell::GpuTime(row.fits))),
    column("fits_percent", "SHARE", |row| percent(row.fits, row.judged)),
    column("unused_gpu_seconds", "UNUSED", |row| Some(Cell::GpuTime(row.unused))),
    column("freed_gpu_seconds", "FREED", |row| row.freed.map(Cell::GpuTime)),
];
