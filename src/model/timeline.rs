//! A device's readings over time.

use super::{Celsius, Device, Mib, Millis, PerMetric, Span, UnixMs};

/// A device's readings over the equal steps of a window.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub node: String,
    pub device: Device,
    pub window: Span,
    /// In percent.
    pub utilization: Vec<Option<f64>>,
    pub memory: Vec<Option<Mib>>,
    /// The other readings. This is empty unless the query asked for every metric.
    pub steps: Vec<TimelineStep>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimelineStep {
    /// In percent, or in watts for power.
    pub means: PerMetric<Option<f64>>,
    /// The highest in the step.
    pub temperature: Option<Celsius>,
}

impl Timeline {
    /// The utilization at the middle of each step.
    pub fn points(&self) -> Vec<(UnixMs, Option<f64>)> {
        let halves = 2 * self.utilization.len() as i64;
        let middle =
            |step: i64| self.window.start + Millis(self.window.len().0 * (2 * step + 1) / halves);
        self.utilization.iter().zip(0..).map(|(value, step)| (middle(step), *value)).collect()
    }
}
