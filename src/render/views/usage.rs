//! The columns of usage, which are the same wherever it appears.

use crate::model::{Metric, Millis, Usage};
use crate::render::{Cell, Column, column};

pub trait HasUsage {
    fn usage(&self) -> &Usage;
}

impl HasUsage for Usage {
    fn usage(&self) -> &Usage {
        self
    }
}

fn measured(usage: &Usage, part: Millis) -> Option<Cell> {
    Some(if usage.measured() > Millis::ZERO { Cell::GpuTime(part) } else { Cell::NoGpuTime })
}

pub fn columns<R: HasUsage>() -> Vec<Column<R>> {
    vec![
        column("gpu_seconds", "GPU-TIME", |row| Some(Cell::GpuTime(row.usage().allocated))),
        column("measured_gpu_seconds", "MEASURED", |row| {
            Some(Cell::GpuTime(row.usage().measured()))
        }),
        column("busy_gpu_seconds", "BUSY", |row| measured(row.usage(), row.usage().busy())),
        column("idle_gpu_seconds", "IDLE", |row| measured(row.usage(), row.usage().idle())),
        column("unmeasured_gpu_seconds", "UNMEASURED", |row| {
            Some(Cell::GpuTime(row.usage().unmeasured()))
        }),
        column("utilization_percent", "UTIL", |row| {
            row.usage().percent(Metric::Utilization).map(Cell::Percent)
        }),
        column("energy_joules", "ENERGY", |row| row.usage().joules().map(Cell::Joules)),
        column("energy_measured_gpu_seconds", "ENERGY-TIME", |row| {
            Some(Cell::GpuTime(row.usage().metrics[Metric::Power].over))
        }),
        column("power_watts", "POWER", |row| row.usage().watts().map(Cell::Watts)),
        column("zero_gpu_seconds", "ZERO", |row| measured(row.usage(), row.usage().zero)),
        column("gauge_gpu_seconds", "GAUGE", |row| measured(row.usage(), row.usage().gauge)),
        column("sm_percent", "SM", |row| row.usage().percent(Metric::Sm).map(Cell::Percent)),
        column("tensor_percent", "TENSOR", |row| {
            row.usage().percent(Metric::Tensor).map(Cell::Percent)
        }),
        column("graphics_percent", "GRAPHICS", |row| {
            row.usage().percent(Metric::Graphics).map(Cell::Percent)
        }),
        column("memory_activity_percent", "MEM-ACT", |row| {
            row.usage().percent(Metric::MemoryActivity).map(Cell::Percent)
        }),
        column("power_throttled_gpu_seconds", "POWER-CAPPED", |row| {
            row.usage().time(Metric::PowerThrottle).map(Cell::GpuTime)
        }),
        column("thermal_throttled_gpu_seconds", "HEAT-CAPPED", |row| {
            row.usage().time(Metric::ThermalThrottle).map(Cell::GpuTime)
        }),
        column("imported", "IMPORTED", |row| Some(Cell::Flag(row.usage().imported > Millis::ZERO))),
        column("estimated", "ESTIMATED", |row| {
            Some(Cell::Flag(row.usage().estimated > Millis::ZERO))
        }),
    ]
}

/// Those added since the first release. They go at the end of a CSV line, where they move nothing.
pub fn later_columns<R: HasUsage>() -> Vec<Column<R>> {
    vec![
        column("hardware_slowdown_gpu_seconds", "HW-SLOWED", |row| {
            row.usage().time(Metric::HardwareSlowdown).map(Cell::GpuTime)
        }),
        column("energy_gauge_gpu_seconds", "ENERGY-GAUGE", |row| {
            row.usage().joules().map(|_| Cell::GpuTime(row.usage().energy_gauge))
        }),
    ]
}

pub fn all_columns<R: HasUsage>() -> Vec<Column<R>> {
    columns().into_iter().chain(later_columns()).collect()
}

/// One line that says what became of some GPU time.
pub fn summary(usage: &Usage, show: impl Fn(Option<Cell>) -> String) -> String {
    let time = |time: Millis| show(Some(Cell::GpuTime(time)));
    let mut parts = vec![format!("{} of GPU time", time(usage.allocated))];
    match usage.percent(Metric::Utilization) {
        Some(percent) => {
            parts.extend([
                format!("{} utilized", show(Some(Cell::Percent(percent)))),
                format!("{} idle", time(usage.idle())),
            ]);
            parts.extend(
                (usage.unmeasured() >= Millis::SECOND)
                    .then(|| format!("{} unmeasured", time(usage.unmeasured()))),
            );
        }
        None => parts.push("none of it measured".to_owned()),
    }
    parts.extend(usage.joules().map(|joules| show(Some(Cell::Joules(joules)))));
    parts.join(", ")
}
