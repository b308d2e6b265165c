//! The columns of usage, which are the same wherever it appears.

use crate::model::{Metric, Millis, Usage, Zone};
use crate::render::{Cell, Column, column};

pub trait HasUsage {
    fn usage(&self) -> &Usage;
}

impl HasUsage for Usage {
    fn usage(&self) -> &Usage {
        self
    }
}

fn if_measured(usage: &Usage, part: Millis) -> Option<Cell> {
    Some(if usage.measured() > Millis::ZERO { Cell::GpuTime(part) } else { Cell::NoGpuTime })
}

pub fn columns<R: HasUsage>() -> Vec<Column<R>> {
    vec![
        column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.usage().allocated))),
        column("measured_gpu_seconds", "MEASURED", |row| {
            Some(Cell::GpuTime(row.usage().measured()))
        }),
        column("busy_gpu_seconds", "BUSY", |row| if_measured(row.usage(), row.usage().busy())),
        column("idle_gpu_seconds", "IDLE", |row| if_measured(row.usage(), row.usage().idle())),
        column("unmeasured_gpu_seconds", "UNMEASURED", |row| {
            Some(Cell::GpuTime(row.usage().unmeasured()))
        }),
        column("utilization_percent", "UTIL", |row| {
            row.usage().percent(Metric::Utilization).map(Cell::Percent)
        }),
        column("energy_joules", "ENERGY", |row| row.usage().joules().map(Cell::Joules)),
        column("energy_measured_gpu_seconds", "ENERGY-MEASURED", |row: &R| {
            Some(Cell::GpuTime(row.usage().metrics[Metric::Power].over))
        })
        .formerly("ENERGY-TIME"),
        column("power_watts", "POWER", |row| row.usage().watts().map(Cell::Watts)),
        column("zero_gpu_seconds", "FULLY-IDLE", |row: &R| {
            if_measured(row.usage(), row.usage().zero)
        })
        .formerly("ZERO"),
        column("gauge_gpu_seconds", "INSTANT-UTIL-TIME", |row: &R| {
            if_measured(row.usage(), row.usage().gauge)
        })
        .formerly("GAUGE"),
        column("sm_percent", "SM", |row| row.usage().percent(Metric::Sm).map(Cell::Percent)),
        column("tensor_percent", "TENSOR", |row| {
            row.usage().percent(Metric::Tensor).map(Cell::Percent)
        }),
        column("graphics_percent", "GRAPHICS", |row| {
            row.usage().percent(Metric::Graphics).map(Cell::Percent)
        }),
        column("memory_activity_percent", "MEM-ACTIVITY", |row: &R| {
            row.usage().percent(Metric::MemoryActivity).map(Cell::Percent)
        })
        .formerly("MEM-ACT"),
        column("power_throttled_gpu_seconds", "POWER-CAPPED", |row| {
            row.usage().time(Metric::PowerThrottle).map(Cell::GpuTime)
        }),
        column("thermal_throttled_gpu_seconds", "THERMAL-SLOWDOWN", |row: &R| {
            row.usage().time(Metric::ThermalThrottle).map(Cell::GpuTime)
        })
        .formerly("HEAT-CAPPED"),
        column("imported", "IMPORTED", |row| Some(Cell::Flag(row.usage().imported > Millis::ZERO))),
        column("estimated", "ESTIMATED", |row| {
            Some(Cell::Flag(row.usage().estimated > Millis::ZERO))
        }),
    ]
}

/// The columns that were added after the first release. They go at the end of a CSV line, so that
/// the older columns keep their positions.
pub fn later_columns<R: HasUsage>() -> Vec<Column<R>> {
    let mut columns = vec![
        column("hardware_slowdown_gpu_seconds", "HW-SLOWDOWN", |row: &R| {
            row.usage().time(Metric::HardwareSlowdown).map(Cell::GpuTime)
        })
        .formerly("HW-SLOWED"),
        column("energy_gauge_gpu_seconds", "INSTANT-POWER-TIME", |row: &R| {
            row.usage().joules().map(|_| Cell::GpuTime(row.usage().energy_gauge))
        })
        .formerly("ENERGY-GAUGE"),
        column("stalled_gpu_seconds", "STALLED", |row| {
            row.usage().stalled_time().map(Cell::GpuTime)
        }),
    ];
    columns.extend(super::links::columns());
    columns
}

pub fn all_columns<R: HasUsage>() -> Vec<Column<R>> {
    columns().into_iter().chain(later_columns()).collect()
}

/// Sums up a job's GPU time in one line, in units that also suit a job of a few seconds.
pub fn summary(usage: &Usage, zone: Zone) -> String {
    summarize(usage, zone, |time| Cell::GpuTime(time).human(zone))
}

/// Sums up the rows of a table in one line, in hours as its columns are.
pub fn table_summary(usage: &Usage, zone: Zone) -> String {
    summarize(usage, zone, Cell::gpu_hours)
}

fn summarize(usage: &Usage, zone: Zone, time: impl Fn(Millis) -> String) -> String {
    let mut parts = vec![format!("{} of GPU time", time(usage.allocated))];
    if let Some(percent) = usage.percent(Metric::Utilization) {
        parts.push(format!("{} utilized", Cell::Percent(percent).human(zone)));
        parts.push(format!("{} idle", time(usage.idle())));
        if let Some(stalled) = usage.stalled_time().filter(|time| *time > Millis::ZERO) {
            parts.push(format!("{} stalled", time(stalled)));
        }
        if usage.unmeasured() >= Millis::SECOND {
            parts.push(format!("{} unmeasured", time(usage.unmeasured())));
        }
    } else {
        parts.push("none of it measured".to_owned());
    }
    if let Some(joules) = usage.joules() {
        parts.push(format!("{} of energy", Cell::Joules(joules).human(zone)));
    }
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_of_a_table_is_in_the_unit_of_its_column() {
        let usage = Usage { allocated: Millis::seconds(1800), ..Usage::default() };
        assert_eq!(
            table_summary(&usage, Zone::default()),
            "0.50h of GPU time, none of it measured"
        );
    }
}
