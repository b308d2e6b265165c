//! Adds samples up into a [`Usage`], rounding once at the end.

use super::stall::Reading;
use crate::model::{Integral, Metric, Millis, Peaks, PerMetric, Sample, Share, Span, Usage};

/// GPU time in millisecond-millionths, so that shares add up without rounding.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExactGpuTime(i128);

impl ExactGpuTime {
    pub fn add(&mut self, time: Millis, share: Share) {
        self.0 += i128::from(time.0) * i128::from(share.0);
    }

    pub fn merge(&mut self, other: Self) {
        self.0 += other.0;
    }

    /// The result is rounded down, so that the parts never exceed the whole.
    pub fn millis(self) -> Millis {
        Millis(i64::try_from(self.0 / i128::from(Share::WHOLE.0)).unwrap_or(i64::MAX))
    }
}

#[derive(Clone, Debug, Default)]
pub struct UsageSum {
    pub allocated: ExactGpuTime,
    pub estimated: ExactGpuTime,
    pub peaks: Peaks,
    zero: f64,
    gauge: f64,
    energy_gauge: f64,
    spin: Integral,
    over: PerMetric<f64>,
    amount: PerMetric<f64>,
}

/// Returns the samples that overlap a span.
pub fn overlapping(samples: &[Sample], span: Span) -> impl Iterator<Item = &Sample> {
    let from = samples.partition_point(|sample| sample.span.end <= span.start);
    samples[from..].iter().take_while(move |sample| sample.span.start < span.end)
}

impl UsageSum {
    /// Adds the part of one metric that lies in `span`. `scale` is applied to the metric's value.
    pub fn add(
        &mut self,
        sample: &Sample,
        span: Span,
        share: Share,
        metric: Metric,
        scale: impl Fn(f64) -> f64,
    ) {
        let Some(mean) = sample.means[metric] else { return };
        let overlap = sample.span.within(span).len().0 as f64 / sample.span.len().0.max(1) as f64;
        let weight = overlap * share.fraction();
        self.over[metric] += mean.over.0 as f64 * weight;
        self.amount[metric] += mean.over.0 as f64 * weight * scale(mean.value as f64) / 1000.0;
        if metric == Metric::Utilization {
            self.zero += sample.zero.0 as f64 * weight;
            self.gauge += sample.gauge.0 as f64 * weight;
        } else if metric == Metric::Power {
            self.energy_gauge += sample.energy_gauge.0 as f64 * weight;
        }
    }

    /// Adds what the rule for stalls sees in the part of a whole GPU's sample that lies in `span`.
    pub fn add_spin(&mut self, sample: &Sample, span: Span) {
        let Some(reading) = Reading::of(sample) else { return };
        let time = sample.span.within(span).len();
        self.spin.over += time;
        if reading.is_spinning() {
            self.spin.amount += time.0;
        }
    }

    pub fn usage(&self) -> Usage {
        let round_within =
            |value: f64, max: Millis| Millis(value.round() as i64).clamp(Millis::ZERO, max);
        let allocated = self.allocated.millis();
        let mut usage = Usage { allocated, estimated: self.estimated.millis(), ..Usage::default() };
        for metric in Metric::ALL.iter().copied() {
            let over = round_within(self.over[metric], allocated);
            let max_sum = metric.spec().unit.max_sum(over);
            let amount = (self.amount[metric].round() as i64).clamp(0, max_sum);
            usage.metrics[metric] = Integral { over, amount };
        }
        usage.spin = self.spin;
        usage.zero = round_within(self.zero, usage.idle());
        usage.gauge = round_within(self.gauge, usage.measured());
        usage.energy_gauge = round_within(self.energy_gauge, usage.metrics[Metric::Power].over);
        usage
    }
}
