//! Sorts readings into the equal steps of a window.

use crate::model::{
    Device, Metric, Millis, Peaks, PerMetric, Sample, Span, Timeline, TimelineMetrics,
    TimelineStep, Usage,
};

pub struct TimelineBuilder {
    window: Span,
    metrics: &'static [Metric],
    sums: Vec<StepSums>,
}

#[derive(Clone, Default)]
struct StepSums {
    metrics: PerMetric<WeightedSum>,
    peaks: Peaks,
}

#[derive(Clone, Copy, Default)]
struct WeightedSum {
    /// The time that was measured, in milliseconds.
    time: f64,
    value_times_time: f64,
}

impl WeightedSum {
    /// Returns the mean, rounded to one decimal place.
    fn mean(self) -> Option<f64> {
        if self.time > 0.0 {
            Some((10.0 * self.value_times_time / self.time).round() / 10.0)
        } else {
            None
        }
    }
}

impl TimelineBuilder {
    pub fn new(window: Span, count: usize, metrics: TimelineMetrics) -> Self {
        let metrics = match metrics {
            TimelineMetrics::All => Metric::ALL,
            TimelineMetrics::UtilizationAndMemory => &[Metric::Utilization],
        };
        Self { window, metrics, sums: vec![StepSums::default(); count] }
    }

    /// Adds the part of a sample that lies in `held`, with its utilization times `scale`.
    pub fn add_sample(&mut self, sample: &Sample, held: Span, scale: f64) {
        let value = |metric: Metric| {
            let value = metric.spec().unit.to_shown(sample.means[metric]?.value as f64);
            Some(if metric == Metric::Utilization { (value * scale).min(100.0) } else { value })
        };
        self.add(sample.span.within(held), value, sample.peaks);
    }

    pub fn add_usage(&mut self, span: Span, usage: &Usage, peaks: Peaks) {
        self.add(span, |metric| usage.mean(metric), peaks);
    }

    fn add(&mut self, span: Span, value: impl Fn(Metric) -> Option<f64>, peaks: Peaks) {
        let window = self.window;
        let count = self.sums.len() as i64;
        let span = span.within(window);
        if span.is_empty() || count == 0 {
            return;
        }
        let step_start = |step: i64| window.start + Millis(window.len().0 * step / count);
        let first = (span.start - window.start).0 * count / window.len().0;
        for step in (first..count).take_while(|step| step_start(*step) < span.end) {
            let time =
                span.within(Span::new(step_start(step), step_start(step + 1))).len().0 as f64;
            let sums = &mut self.sums[step as usize];
            for &metric in self.metrics {
                if let Some(value) = value(metric) {
                    sums.metrics[metric].time += time;
                    sums.metrics[metric].value_times_time += time * value;
                }
            }
            if time > 0.0 {
                sums.peaks = sums.peaks.max(peaks);
            }
        }
    }

    pub fn timeline(self, node: &str, device: Device) -> Timeline {
        let mut steps = Vec::new();
        if self.metrics == Metric::ALL {
            for sums in &self.sums {
                let means = PerMetric(sums.metrics.0.map(WeightedSum::mean));
                steps.push(TimelineStep { means, temperature: sums.peaks.temperature });
            }
        }
        Timeline {
            node: node.to_owned(),
            device,
            window: self.window,
            utilization: self
                .sums
                .iter()
                .map(|sums| sums.metrics[Metric::Utilization].mean())
                .collect(),
            memory: self.sums.iter().map(|sums| sums.peaks.memory).collect(),
            steps,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Mib, UnixMs};

    #[test]
    fn a_step_is_the_mean_of_what_was_measured_in_it() {
        let span = |start, end| Span::new(UnixMs(start), UnixMs(end));
        let mut steps =
            TimelineBuilder::new(span(100, 140), 4, TimelineMetrics::UtilizationAndMemory);
        steps.add(span(0, 115), |_| Some(100.0), Peaks::default());
        steps.add(span(115, 120), |_| Some(0.0), Peaks::default());
        steps.add(
            span(135, 500),
            |_| Some(30.0),
            Peaks { memory: Some(Mib(7)), temperature: None },
        );
        assert_eq!(
            steps
                .sums
                .iter()
                .map(|sums| {
                    let utilization = sums.metrics[Metric::Utilization];
                    ((utilization.time, utilization.value_times_time), sums.peaks.memory)
                })
                .collect::<Vec<_>>(),
            [
                ((10.0, 1000.0), None),
                ((10.0, 500.0), None),
                ((0.0, 0.0), None),
                ((5.0, 150.0), Some(Mib(7)))
            ]
        );
    }
}
