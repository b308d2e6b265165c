//! A device's readings over time.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::encode;
use crate::model::{Celsius, Device, Metric, Mib, Span, Timeline, TimelineStep};

/// A client of the first release reads only lists of exactly this length.
type FirstMetrics = [Option<f64>; Metric::FIRST_RELEASED];

#[derive(Serialize, Deserialize)]
struct TimelineFields {
    node: String,
    device: Device,
    window: Span,
    utilization: Vec<Option<f64>>,
    memory: Vec<Option<Mib>>,
    /// For each step, the means of the first release's metrics and the peak temperature.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    more: Vec<(FirstMetrics, Option<Celsius>)>,
    /// For each step, the means of the metrics that came later. The lists may have any length.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    later_metrics: Vec<Vec<Option<f64>>>,
}

struct TimelineV1;
encode!(Timeline as TimelineV1);

impl TimelineV1 {
    fn serialize<S: Serializer>(timeline: &Timeline, out: S) -> Result<S::Ok, S::Error> {
        let Timeline { node, device, window, utilization, memory, steps } = timeline.clone();
        let mut more = Vec::new();
        let mut later_metrics = Vec::new();
        for step in steps {
            more.push((std::array::from_fn(|index| step.means.0[index]), step.temperature));
            later_metrics.push(step.means.0[Metric::FIRST_RELEASED..].to_vec());
        }
        TimelineFields { node, device, window, utilization, memory, more, later_metrics }
            .serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Timeline, D::Error> {
        let TimelineFields { node, device, window, utilization, memory, more, later_metrics } =
            TimelineFields::deserialize(input)?;
        let mut later_metrics = later_metrics.into_iter();
        let mut steps = Vec::new();
        for (first_metrics, temperature) in more {
            let mut step = TimelineStep { temperature, ..TimelineStep::default() };
            let means = first_metrics.into_iter().chain(later_metrics.next().unwrap_or_default());
            for (metric, mean) in Metric::ALL.iter().zip(means) {
                step.means[*metric] = mean;
            }
            steps.push(step);
        }
        Ok(Timeline { node, device, window, utilization, memory, steps })
    }
}
