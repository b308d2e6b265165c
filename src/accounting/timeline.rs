//! Sorts readings into the equal steps of a window.

use crate::model::{Device, Metric, Mib, Millis, Peaks, Sample, Span, Timeline, Usage};

pub struct Steps {
    window: Span,
    /// Each step's measured time, its utilization times that, and its peak memory.
    sums: Vec<(f64, f64, Option<Mib>)>,
}

impl Steps {
    pub fn new(window: Span, count: usize) -> Self {
        Self { window, sums: vec![(0.0, 0.0, None); count] }
    }

    /// Adds the part of a sample that lies in `held`, with its utilization times `scale`.
    pub fn add_sample(&mut self, sample: &Sample, held: Span, scale: f64) {
        let percent = sample.means[Metric::Utilization]
            .map(|mean| (mean.value as f64 * scale / 10.0).min(100.0));
        self.add(sample.span.within(held), percent, sample.peaks.memory);
    }

    pub fn add_usage(&mut self, span: Span, usage: &Usage, peaks: Peaks) {
        self.add(span, usage.percent(Metric::Utilization), peaks.memory);
    }

    fn add(&mut self, span: Span, percent: Option<f64>, memory: Option<Mib>) {
        let (window, count) = (self.window, self.sums.len() as i64);
        let span = span.within(window);
        if span.is_empty() || count == 0 {
            return;
        }
        let edge = |step: i64| window.start + Millis(window.len().0 * step / count);
        let first = (span.start - window.start).0 * count / window.len().0;
        for step in (first..count).take_while(|step| edge(*step) < span.end) {
            let time = span.within(Span::new(edge(step), edge(step + 1))).len().0 as f64;
            let sums = &mut self.sums[step as usize];
            if let Some(percent) = percent {
                (sums.0, sums.1) = (sums.0 + time, sums.1 + time * percent);
            }
            sums.2 = sums.2.max(memory.filter(|_| time > 0.0));
        }
    }

    pub fn timeline(self, node: &str, device: Device) -> Timeline {
        let utilization = self
            .sums
            .iter()
            .map(|(time, sum, _)| (*time > 0.0).then(|| (10.0 * sum / time).round() / 10.0));
        Timeline {
            node: node.to_owned(),
            device,
            window: self.window,
            utilization: utilization.collect(),
            memory: self.sums.iter().map(|sums| sums.2).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::UnixMs;

    #[test]
    fn a_step_is_the_mean_of_what_was_measured_in_it() {
        let span = |start, end| Span::new(UnixMs(start), UnixMs(end));
        let mut steps = Steps::new(span(100, 140), 4);
        steps.add(span(0, 115), Some(100.0), None);
        steps.add(span(115, 120), Some(0.0), None);
        steps.add(span(135, 500), Some(30.0), Some(Mib(7)));
        assert_eq!(
            steps.sums,
            [
                (10.0, 1000.0, None),
                (10.0, 500.0, None),
                (0.0, 0.0, None),
                (5.0, 150.0, Some(Mib(7)))
            ]
        );
    }
}
