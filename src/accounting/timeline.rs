//! Sorts readings into the equal steps of a window.

use crate::model::{
    Device, Metric, Millis, Peaks, PerMetric, Sample, Span, Timeline, TimelineStep, Usage,
};

pub struct Steps {
    window: Span,
    metrics: &'static [Metric],
    /// For each step, each metric's measured time and its value times that, and the peaks.
    sums: Vec<(PerMetric<(f64, f64)>, Peaks)>,
}

impl Steps {
    pub fn new(window: Span, count: usize, in_full: bool) -> Self {
        let metrics = if in_full { Metric::ALL } else { &[Metric::Utilization] };
        Self { window, metrics, sums: vec![Default::default(); count] }
    }

    /// Adds the part of a sample that lies in `held`, with its utilization times `scale`.
    pub fn add_sample(&mut self, sample: &Sample, held: Span, scale: f64) {
        let value = |metric: Metric| {
            let value = sample.means[metric]?.value as f64 / 10.0;
            Some(if metric == Metric::Utilization { (value * scale).min(100.0) } else { value })
        };
        self.add(sample.span.within(held), value, sample.peaks);
    }

    pub fn add_usage(&mut self, span: Span, usage: &Usage, peaks: Peaks) {
        self.add(span, |metric| usage.mean(metric), peaks);
    }

    fn add(&mut self, span: Span, value: impl Fn(Metric) -> Option<f64>, peaks: Peaks) {
        let (window, count) = (self.window, self.sums.len() as i64);
        let span = span.within(window);
        if span.is_empty() || count == 0 {
            return;
        }
        let edge = |step: i64| window.start + Millis(window.len().0 * step / count);
        let first = (span.start - window.start).0 * count / window.len().0;
        for step in (first..count).take_while(|step| edge(*step) < span.end) {
            let time = span.within(Span::new(edge(step), edge(step + 1))).len().0 as f64;
            let (sums, highest) = &mut self.sums[step as usize];
            for (metric, value) in
                self.metrics.iter().filter_map(|metric| Some((*metric, value(*metric)?)))
            {
                sums[metric] = (sums[metric].0 + time, sums[metric].1 + time * value);
            }
            *highest = highest.max(if time > 0.0 { peaks } else { Peaks::default() });
        }
    }

    pub fn timeline(self, node: &str, device: Device) -> Timeline {
        let mean =
            |(time, sum): (f64, f64)| (time > 0.0).then(|| (10.0 * sum / time).round() / 10.0);
        let mut steps = Vec::new();
        if self.metrics == Metric::ALL {
            for (sums, peaks) in &self.sums {
                let means = PerMetric(sums.0.map(mean));
                steps.push(TimelineStep { means, temperature: peaks.temperature });
            }
        }
        Timeline {
            node: node.to_owned(),
            device,
            window: self.window,
            utilization: self
                .sums
                .iter()
                .map(|(sums, _)| mean(sums[Metric::Utilization]))
                .collect(),
            memory: self.sums.iter().map(|(_, peaks)| peaks.memory).collect(),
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
        let mut steps = Steps::new(span(100, 140), 4, false);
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
                .map(|(sums, peaks)| (sums[Metric::Utilization], peaks.memory))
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
