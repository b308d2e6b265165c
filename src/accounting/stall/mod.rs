//! The rule for stalled jobs. A rank that waits in a collective operation keeps its GPU at 100%,
//! but moves no memory and draws little power. docs/stalled.md states the rule for users.
//!
//! A GPU is *quiet* while its memory and its tensor cores do almost nothing, and it *spins* while
//! it is quiet at full utilization. One sample shows that, so the ledger has the sum of it. Whether
//! a run is *stalled* depends on all its GPUs, on every node, over minutes: [`find`] decides that.

mod edges;
mod suspect;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::model::{GpuIndex, Metric, Millis, Sample, Span, Stall, UnixMs};

/// The lowest utilization of a GPU that spins, in thousandths.
const SPINNING: i64 = 950;
/// The highest memory activity and tensor activity of a quiet GPU, in thousandths.
const QUIET: i64 = 10;
/// Power is flat while it stays within this percentage of its mean, or within `FLAT_DECIWATTS`.
const FLAT_PERCENT: i64 = 15;
const FLAT_DECIWATTS: i64 = 100;
/// In a stall, power is at most this percentage of its earlier level.
const LOW_POWER_PERCENT: i64 = 70;
/// The earlier level must have lasted for the shortest stall divided by this, so that a brief burst
/// at the start does not make a light job look stalled.
const EARLIER_LEVEL_DIVISOR: i64 = 10;

/// What the rule needs of one sample of a whole GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    span: Span,
    /// The mean utilization, in thousandths.
    utilization: i64,
    /// The part of the span for which utilization is known.
    measured: Millis,
    is_quiet: bool,
    deciwatts: i64,
}

impl Reading {
    /// Returns None unless utilization, memory activity and power are known for half of the sample
    /// or more. Tensor activity may be unknown, since many cards do not report it.
    pub fn of(sample: &Sample) -> Option<Self> {
        let known =
            |metric| sample.means[metric].filter(|mean| mean.over + mean.over >= sample.span.len());
        let utilization = known(Metric::Utilization)?;
        Some(Self {
            span: sample.span,
            utilization: utilization.value,
            measured: utilization.over,
            is_quiet: known(Metric::MemoryActivity)?.value <= QUIET
                && sample.means[Metric::Tensor].is_none_or(|mean| mean.value <= QUIET),
            deciwatts: known(Metric::Power)?.value,
        })
    }

    pub fn is_spinning(&self) -> bool {
        self.is_quiet && self.utilization >= SPINNING
    }

    /// Returns the reading's part in a span, or None if it has none.
    pub fn within(self, span: Span) -> Option<Self> {
        let part = self.span.within(span);
        let measured = Millis(self.measured.0 * part.len().0 / self.span.len().0.max(1));
        (!part.is_empty()).then_some(Self { span: part, measured, ..self })
    }

    fn busy(&self) -> Millis {
        Millis(self.measured.0 * self.utilization / 1000)
    }
}

/// A GPU's mean power draw over some time.
#[derive(Clone, Copy, Debug)]
pub struct PowerDraw {
    pub length: Millis,
    pub deciwatts: i64,
}

/// What is known of one GPU of a run.
#[derive(Clone, Debug, Default)]
pub struct GpuReadings {
    pub node: String,
    pub index: Option<GpuIndex>,
    /// What it drew in the run before the window that is judged.
    pub earlier_power: Vec<PowerDraw>,
    /// Its readings in the window, in time order.
    pub readings: Vec<Reading>,
}

impl GpuReadings {
    /// Returns the part of a reading that lies in a span in which no reading begins or ends.
    fn reading_in(&self, span: Span) -> Option<Reading> {
        let at = self.readings.partition_point(|reading| reading.span.end <= span.start);
        self.readings.get(at)?.within(span)
    }
}

/// One window of a run, with all that the rule may know of it.
pub struct StallEvidence<'a> {
    pub window: Span,
    /// Every GPU of the run, even one that has no readings.
    pub gpus: &'a [GpuReadings],
    /// The setting `stalled`: a shorter wait is no stall.
    pub shortest_stall: Millis,
    /// The stall that began before the window and reaches into it.
    pub continued: Option<&'a Stall>,
    /// The earlier power level of a stall that the run is known to have had. It is used where the
    /// readings no longer reach back to the run's work.
    pub known_earlier_watts: Option<i64>,
    /// The stalls that were found when `shortest_stall` was shorter. They stay stalls.
    pub found_when_shorter: &'a [Span],
}

/// A stall, with its time inside the window divided up.
#[derive(Debug)]
pub struct FoundStall {
    /// Its `gpu_time` is only what lies in the window.
    pub stall: Stall,
    pub parts: Vec<StalledPart>,
}

/// The stalled time of one GPU within one quarter-hour.
#[derive(Debug, PartialEq)]
pub struct StalledPart {
    /// The GPU's position in [`StallEvidence::gpus`].
    pub gpu: usize,
    pub span: Span,
    pub time: Millis,
}

/// Finds the stalls in a window, oldest first.
pub fn find(evidence: &StallEvidence) -> Vec<FoundStall> {
    let mut search = Search { evidence, wait: None, is_at_start: true, found: Vec::new() };
    let all_readings = evidence.gpus.iter().flat_map(|gpu| &gpu.readings);
    let bounds = all_readings.flat_map(|reading| [reading.span.start, reading.span.end]);
    for span in evidence.window.cut_at(bounds) {
        let known: Vec<Reading> =
            evidence.gpus.iter().filter_map(|gpu| gpu.reading_in(span)).collect();
        search.add(span, &known);
    }
    search.end_wait(true);
    search.found
}

struct Search<'a> {
    evidence: &'a StallEvidence<'a>,
    wait: Option<Wait>,
    /// Nothing in the window has yet ended the stall that reaches into it.
    is_at_start: bool,
    found: Vec<FoundStall>,
}

impl Search<'_> {
    /// Takes the next span in which no reading begins or ends, with the readings that it has.
    fn add(&mut self, span: Span, readings: &[Reading]) {
        if readings.iter().any(|reading| !reading.is_quiet) {
            return self.end_wait(false);
        }
        // A gap in the readings, as when a daemon restarts, adds no time and ends no wait, unless
        // it is long.
        if readings.len() < self.evidence.gpus.len() {
            let gap_start = self.wait.as_ref().map_or(self.evidence.window.start, |w| w.span.end);
            if span.end - gap_start > self.evidence.shortest_stall {
                self.end_wait(false);
            }
            return;
        }
        if !readings.iter().any(Reading::is_spinning) {
            if let Some(wait) = &mut self.wait {
                wait.add_ending(span, readings);
            }
            return self.end_wait(false);
        }
        if self.wait.as_ref().is_some_and(|wait| !wait.stays_flat_with(readings)) {
            self.end_wait(false);
        }
        self.wait.get_or_insert_with(|| Wait::new(span.start, readings.len())).add(span, readings);
    }

    fn end_wait(&mut self, is_ongoing: bool) {
        let continued = self.evidence.continued.filter(|_| self.is_at_start);
        self.is_at_start = false;
        if let Some(wait) = self.wait.take() {
            let not_before =
                self.found.last().map_or(self.evidence.window.start, |last| last.stall.span.end);
            self.found.extend(wait.into_stall(self.evidence, continued, not_before, is_ongoing));
        }
    }
}

/// A time in which all GPUs are quiet at flat power, and some spin. It is a stall if it is long
/// enough, and if power was higher before.
struct Wait {
    span: Span,
    /// The part of the span for which every GPU has a reading.
    judged: Millis,
    gpus: Vec<WaitingGpu>,
    /// The time covered in each quarter-hour, and each GPU's busy time in it.
    quarters: BTreeMap<UnixMs, (Span, Vec<Millis>)>,
}

/// One GPU's readings in a wait, each multiplied by its length in milliseconds.
#[derive(Clone, Copy, Default)]
struct WaitingGpu {
    utilization: i64,
    deciwatts: i64,
}

/// One GPU's mean readings in a wait.
#[derive(Clone, Copy)]
struct MeansInWait<'a> {
    gpu: &'a GpuReadings,
    utilization: i64,
    deciwatts: i64,
}

impl MeansInWait<'_> {
    fn is_mostly_busy(&self) -> bool {
        self.utilization >= 500
    }
}

impl Wait {
    fn new(start: UnixMs, gpus: usize) -> Self {
        Self {
            span: Span::new(start, start),
            judged: Millis::ZERO,
            gpus: vec![WaitingGpu::default(); gpus],
            quarters: BTreeMap::new(),
        }
    }

    fn mean(&self, sum: i64) -> i64 {
        sum / self.judged.0.max(1)
    }

    /// The highest and the lowest power that a GPU may draw while the wait lasts.
    fn flat_range(&self, gpu: &WaitingGpu) -> std::ops::RangeInclusive<i64> {
        let mean = self.mean(gpu.deciwatts);
        let margin = (mean * FLAT_PERCENT / 100).max(FLAT_DECIWATTS);
        mean - margin..=mean + margin
    }

    fn stays_flat_with(&self, readings: &[Reading]) -> bool {
        let mut pairs = self.gpus.iter().zip(readings);
        pairs.all(|(gpu, reading)| self.flat_range(gpu).contains(&reading.deciwatts))
    }

    fn add(&mut self, span: Span, readings: &[Reading]) {
        self.judged += span.len();
        for (gpu, reading) in self.gpus.iter_mut().zip(readings) {
            gpu.utilization += reading.utilization * span.len().0;
            gpu.deciwatts += reading.deciwatts * span.len().0;
        }
        self.add_busy_time(span, readings);
    }

    /// A wait mostly ends within a sample. If the GPUs only went idle then, as when the job is
    /// killed, the sample's busy time is the end of the wait.
    fn add_ending(&mut self, span: Span, readings: &[Reading]) {
        let mut pairs = self.gpus.iter().zip(readings);
        let has_no_work =
            pairs.all(|(gpu, reading)| reading.deciwatts <= *self.flat_range(gpu).end());
        let longest = readings.iter().map(Reading::busy).max().unwrap_or_default();
        if has_no_work && span.start == self.span.end && longest > Millis::ZERO {
            self.add_busy_time(Span::new(span.start, span.start + longest), readings);
        }
    }

    /// The span is within one quarter-hour, since no sample crosses from one into the next.
    fn add_busy_time(&mut self, span: Span, readings: &[Reading]) {
        self.span = covering(self.span, span);
        let quarter = self.quarters.entry(span.start.floor(Millis::QUARTER));
        let (covered, busy) = quarter.or_insert_with(|| (span, vec![Millis::ZERO; readings.len()]));
        *covered = covering(*covered, span);
        for (sum, reading) in busy.iter_mut().zip(readings) {
            *sum += reading.busy();
        }
    }

    fn into_stall(
        mut self,
        evidence: &StallEvidence,
        continued: Option<&Stall>,
        not_before: UnixMs,
        is_ongoing: bool,
    ) -> Option<FoundStall> {
        let overlaps = |known: &Span| !known.within(self.span).is_empty();
        let is_known = continued.is_some() || evidence.found_when_shorter.iter().any(overlaps);
        if !is_known && self.judged < evidence.shortest_stall {
            return None;
        }
        let means: Vec<MeansInWait> = (evidence.gpus.iter().zip(&self.gpus))
            .map(|(gpu, sums)| MeansInWait {
                gpu,
                utilization: self.mean(sums.utilization),
                deciwatts: self.mean(sums.deciwatts),
            })
            .collect();
        // A kernel that stays in the cache is quiet too, but it draws as much as any other work.
        let hottest = means.iter().max_by_key(|gpu| (gpu.is_mostly_busy(), gpu.deciwatts))?;
        let earlier_watts = match continued {
            Some(stall) => stall.earlier_watts,
            None => earlier_watts(hottest, self.span.start, evidence.shortest_stall)
                .or(evidence.known_earlier_watts)?,
        };
        if !is_well_under(hottest.deciwatts, earlier_watts * 10) {
            return None;
        }

        let beginning =
            edges::before(self.span.start, &means).filter(|edge| edge.start >= not_before);
        for edge in beginning.into_iter().chain(edges::after(self.span.end, &means)) {
            // A GPU that is idle in the stall was busy in that sample only outside the stall.
            let as_in_stall = |mean: &MeansInWait| {
                let reading = mean.gpu.reading_in(edge)?;
                Some(Reading { utilization: reading.utilization.min(mean.utilization), ..reading })
            };
            let readings: Vec<Reading> = means.iter().filter_map(as_in_stall).collect();
            self.add_busy_time(edge, &readings);
        }

        let mut parts = Vec::new();
        for (span, busy) in self.quarters.into_values() {
            let stalled = busy.into_iter().enumerate().filter(|(_, time)| *time > Millis::ZERO);
            parts.extend(stalled.map(|(gpu, time)| StalledPart { gpu, span, time }));
        }
        let start = continued.map_or(self.span.start, |stall| stall.span.start);
        let stall = Stall {
            span: Span::new(start, self.span.end),
            is_ongoing,
            gpu_time: Millis(parts.iter().map(|part| part.time.0).sum()),
            watts: round_tenths(hottest.deciwatts),
            earlier_watts,
            suspect: suspect::among(&means),
        };
        Some(FoundStall { stall, parts })
    }
}

fn covering(a: Span, b: Span) -> Span {
    Span::new(a.start.min(b.start), a.end.max(b.end))
}

fn is_well_under(deciwatts: i64, earlier_deciwatts: i64) -> bool {
    deciwatts < earlier_deciwatts && deciwatts * 100 <= earlier_deciwatts * LOW_POWER_PERCENT
}

/// Returns a GPU's mean power over the time before a wait in which it drew well over what it draws
/// in the wait. Returns None if there was too little such time.
fn earlier_watts(waiting: &MeansInWait, wait_start: UnixMs, shortest_stall: Millis) -> Option<i64> {
    let sampled = (waiting.gpu.readings.iter())
        .take_while(|reading| reading.span.end <= wait_start)
        .map(|reading| PowerDraw { length: reading.span.len(), deciwatts: reading.deciwatts });
    let (mut length, mut energy) = (0, 0);
    for draw in waiting.gpu.earlier_power.iter().copied().chain(sampled) {
        if is_well_under(waiting.deciwatts, draw.deciwatts) {
            length += draw.length.0;
            energy += draw.length.0 * draw.deciwatts;
        }
    }
    let is_long_enough = length > 0 && length >= shortest_stall.0 / EARLIER_LEVEL_DIVISOR;
    is_long_enough.then(|| round_tenths(energy / length))
}

/// Rounds tenths of a watt to watts, or thousandths to percent.
fn round_tenths(tenths: i64) -> i64 {
    (tenths + 5) / 10
}
