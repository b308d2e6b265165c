//! A device's readings over time.

use super::{Celsius, Device, Metric, Mib, Millis, PerMetric, Span, UnixMs};

/// A device's readings over the equal steps of a window.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub node: String,
    pub device: Device,
    pub window: Span,
    /// The mean utilization in each step, in percent. It is None where nothing was measured.
    pub utilization: Vec<Option<f64>>,
    pub memory: Vec<Option<Mib>>,
    /// The other readings. This is empty unless the query asked for [`TimelineMetrics::All`].
    pub steps: Vec<TimelineStep>,
}

/// Which readings a [`Timeline`] has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TimelineMetrics {
    #[default]
    UtilizationAndMemory,
    All,
}

/// The readings of one step of a [`Timeline`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimelineStep {
    /// The mean of each metric, in the unit of [`super::MetricUnit::to_shown`].
    pub means: PerMetric<Option<f64>>,
    /// The highest temperature in the step.
    pub temperature: Option<Celsius>,
}

impl Timeline {
    /// Returns a metric's mean in one step.
    pub fn mean(&self, step: usize, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Utilization => *self.utilization.get(step)?,
            _ => self.steps.get(step)?.means[metric],
        }
    }

    /// Returns the utilization of each step, with the time at the middle of the step.
    pub fn points(&self) -> Vec<(UnixMs, Option<f64>)> {
        let halves = 2 * self.utilization.len() as i64;
        let middle =
            |step: i64| self.window.start + Millis(self.window.len().0 * (2 * step + 1) / halves);
        self.utilization.iter().zip(0..).map(|(value, step)| (middle(step), *value)).collect()
    }
}
