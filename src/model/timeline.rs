//! A device's readings over time.

use serde::{Deserialize, Serialize};

use super::{Celsius, Device, Metric, Mib, Millis, Span, UnixMs};

/// A device's readings over the equal steps of a window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub node: String,
    pub device: Device,
    pub window: Span,
    /// In percent.
    pub utilization: Vec<Option<f64>>,
    pub memory: Vec<Option<Mib>>,
    /// Only where it was asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more: Vec<TimelineStep>,
    /// In percent, with `more`. An older client could not read a longer [`TimelineStep`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hardware_slowdown: Vec<Option<f64>>,
}

/// Each metric's mean, in percent or watts, and the peak temperature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimelineStep(pub [Option<f64>; Metric::FIRST_RELEASED], pub Option<Celsius>);

impl Timeline {
    /// The utilization at the middle of each step.
    pub fn points(&self) -> Vec<(UnixMs, Option<f64>)> {
        let halves = 2 * self.utilization.len() as i64;
        let middle =
            |step: i64| self.window.start + Millis(self.window.len().0 * (2 * step + 1) / halves);
        self.utilization.iter().zip(0..).map(|(value, step)| (middle(step), *value)).collect()
    }
}
