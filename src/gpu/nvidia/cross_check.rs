//! Compares the sample ring with two references: GPM's graphics activity, and the gauge, which is
//! the instant utilization that nvidia-smi shows.
//!
//! Only times at which something was busy are compared, so a verdict stands through idle time.

use std::collections::VecDeque;

use super::ring::Stretch;
use crate::model::{Agreement, BootMs, IntervalMean, Millis, ReadingSource};

/// A verdict rests on the newest comparisons that add up to this time.
const WINDOW: Millis = Millis::seconds(30);
/// There is no verdict with less time than this, or with too few comparisons.
const MIN_TIME: Millis = Millis::seconds(10);
const MIN_COMPARISONS: usize = 4;
/// Sources that differ by more percentage points than this cannot both be right.
const MAX_DIFFERENCE_POINTS: f64 = 15.0;
const BUSY_PERCENT: f64 = 2.0;
/// The gauge is the mean of up to a second, and the ring's place in time is not exact.
const BEFORE_GAUGE: Millis = Millis(1500);
const AFTER_GAUGE: Millis = Millis(300);
const HISTORY: Millis = Millis::seconds(40);

#[derive(Clone, Copy, Debug)]
struct RingComparison {
    weight: Millis,
    ring: f64,
    reference: f64,
}

#[derive(Debug, Default)]
struct ComparisonWindow(VecDeque<RingComparison>);

impl ComparisonWindow {
    fn time(&self) -> Millis {
        self.0.iter().fold(Millis::ZERO, |sum, comparison| sum + comparison.weight)
    }

    fn add(&mut self, comparison: RingComparison) {
        self.0.push_back(comparison);
        while self.time() > WINDOW && self.0.len() > MIN_COMPARISONS {
            self.0.pop_front();
        }
    }

    /// The ring's mean minus the reference's. Errors of timing cancel out in it.
    fn difference(&self) -> Option<f64> {
        let sum: f64 = self
            .0
            .iter()
            .map(|comparison| (comparison.ring - comparison.reference) * comparison.weight.0 as f64)
            .sum();
        if self.time() < MIN_TIME || self.0.len() < MIN_COMPARISONS {
            return None;
        }
        Some(sum / self.time().0 as f64)
    }

    fn agrees(&self) -> Option<bool> {
        Some(self.difference()?.abs() <= MAX_DIFFERENCE_POINTS)
    }
}

#[derive(Debug, Default)]
pub struct CrossCheck {
    /// What the ring said, with the times at which it was rightly silent as 0%.
    history: VecDeque<Stretch>,
    /// The references wait here until the ring has samples up to their end.
    graphics: VecDeque<IntervalMean>,
    gauges: VecDeque<IntervalMean>,
    against_gpm: ComparisonWindow,
    against_gauge: ComparisonWindow,
}

impl CrossCheck {
    /// A gauge's mean ends at the moment when it was read.
    pub fn observe(
        &mut self,
        ring: &[Stretch],
        graphics: Option<IntervalMean>,
        gauge: Option<IntervalMean>,
        now: BootMs,
    ) {
        self.history.extend(ring.iter().filter(|stretch| stretch.percent.is_some()));
        self.graphics.extend(graphics);
        self.gauges.extend(gauge);
        self.history.retain(|stretch| now - stretch.to < HISTORY);
        self.graphics.retain(|mean| now - mean.from < HISTORY);
        self.gauges.retain(|mean| now - mean.from < HISTORY);
        let Some(reached) = self.history.back().map(|stretch| stretch.to) else { return };
        while let Some(mean) = self.graphics.pop_front_if(|mean| mean.to <= reached) {
            self.compare_with_gpm(mean);
        }
        while let Some(mean) = self.gauges.pop_front_if(|mean| mean.to + AFTER_GAUGE <= reached) {
            self.compare_with_gauge(mean);
        }
    }

    /// None if the ring has missed more than a tenth of that time.
    fn ring_between(&self, from: BootMs, to: BootMs) -> Option<Vec<Stretch>> {
        let inside: Vec<Stretch> = (self.history.iter())
            .map(|stretch| Stretch {
                from: stretch.from.max(from),
                to: stretch.to.min(to),
                ..*stretch
            })
            .filter(|stretch| stretch.from < stretch.to)
            .collect();
        let covered: i64 = inside.iter().map(|stretch| (stretch.to - stretch.from).0).sum();
        (10 * covered >= 9 * (to - from).0 && covered > 0).then_some(inside)
    }

    fn compare_with_gpm(&mut self, mean: IntervalMean) {
        let Some(stretches) = self.ring_between(mean.from, mean.to) else { return };
        let weight = mean.to - mean.from;
        let ring = 100.0 * stretches.iter().map(Stretch::work).sum::<f64>() / weight.0 as f64;
        let reference = mean.value / 10.0;
        if ring.max(reference) >= BUSY_PERCENT {
            self.against_gpm.add(RingComparison { weight, ring, reference });
        }
    }

    /// Bursts make a gauge read anything, so it disagrees only by as much as it lies outside all
    /// the samples near it.
    fn compare_with_gauge(&mut self, mean: IntervalMean) {
        let nearby = self.ring_between(mean.to - BEFORE_GAUGE, mean.to + AFTER_GAUGE);
        let percents = || nearby.iter().flatten().filter_map(|stretch| stretch.percent);
        let Some((min, max)) = percents().reduce(f64::min).zip(percents().reduce(f64::max)) else {
            return;
        };
        let reference = mean.value / 10.0;
        if max.max(reference) >= BUSY_PERCENT {
            let weight = mean.to - mean.from;
            self.against_gauge.add(RingComparison {
                weight,
                ring: reference.clamp(min, max),
                reference,
            });
        }
    }

    /// True if GPM reads exactly 0 while the ring shows work. It does so on a card that lacks the
    /// metric.
    pub fn lacks_graphics(&self) -> bool {
        self.against_gpm.difference().is_some()
            && self.against_gpm.0.iter().all(|comparison| comparison.reference == 0.0)
    }

    fn gpm_window(&self) -> Option<&ComparisonWindow> {
        if self.lacks_graphics() { None } else { Some(&self.against_gpm) }
    }

    /// If only the ring and the gauge disagree, the gauge wins, since nvidia-smi shows it.
    pub fn wrong_source(&self) -> Option<ReadingSource> {
        let gpm_agrees = self.gpm_window().and_then(ComparisonWindow::agrees);
        match (self.against_gauge.agrees()?, gpm_agrees) {
            (false, Some(true)) => Some(ReadingSource::Gauge),
            (false, _) => Some(ReadingSource::Ring),
            (true, Some(false)) => Some(ReadingSource::Gpm),
            (true, _) => None,
        }
    }

    pub fn agreement(&self) -> Agreement {
        Agreement {
            ring_minus_gpm_points: self.gpm_window().and_then(ComparisonWindow::difference),
            ring_minus_gauge_points: self.against_gauge.difference(),
            wrong: self.wrong_source().into_iter().collect(),
            ..Agreement::default()
        }
    }
}
