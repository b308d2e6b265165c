//! Chooses the source of a card's utilization: the sample ring, and where that is missing, silent
//! or wrong, GPM or the gauge. A mean that the ring did not give or GPM confirm is marked.

use super::cross_check::CrossCheck;
use super::ring::{MAX_LOOKBACK, Ring, RingReading, Stretch};
use crate::model::{Agreement, BootMs, IntervalMean, Metric, Millis, ReadingSource};

/// A ring that is silent for this long while the gauge shows work has stopped.
const STOPPED_AFTER: Millis = Millis::seconds(10);
/// One poll adds at most this to that time, so that a single odd reading raises no alarm.
const MAX_POLL: Millis = Millis::seconds(5);

/// The ring rounds to whole percentages, so it may rightly show nothing of less work than this.
const NO_WORK_PERCENT: f64 = 0.5;

/// A time without samples in which GPM saw a little work. That work may have begun just before the
/// poll, so only the next poll shows whether the ring has missed it.
#[derive(Clone, Copy, Debug)]
struct UndecidedGap {
    gap: Stretch,
    gpm: IntervalMean,
}

/// The busy time of a GPM mean, in milliseconds.
fn work_of(mean: IntervalMean) -> f64 {
    (mean.to - mean.from).0 as f64 * mean.value / 1000.0
}

/// What GPM says of the time since it was last read.
#[derive(Clone, Copy, Debug)]
pub enum GpmReading {
    Absent,
    /// GPM was read only a moment ago, so the next poll will cover this time.
    Later,
    Graphics(IntervalMean),
}

/// Whether GPM saw more work since the last poll than the ring did.
#[derive(Clone, Copy, Debug)]
enum GpmVerdict {
    Unavailable,
    /// The ring has all the work, so the GPU was idle where the ring has no samples.
    Confirmed,
    /// The ring shows no work, and GPM a little. See [`UndecidedGap`].
    Undecided(IntervalMean),
    /// The ring lacks this many milliseconds of work.
    Missed {
        work: f64,
    },
}

/// Why the ring has no recent sample.
enum Silence {
    Idle,
    /// Work has just begun, and the ring may be one sample behind the gauge.
    Waking,
    /// The GPU is working, and the ring does not show it.
    Stopped,
}

pub struct UtilizationSources {
    pub now: BootMs,
    /// None if the card has no ring, or the call failed.
    pub ring: Option<RingReading>,
    /// The instant utilization, in percent. It must be read before the ring, so that any work
    /// which it shows already has a sample.
    pub gauge: Option<f64>,
    pub gpm: GpmReading,
}

/// Measures utilization, or memory activity, which has a ring and a gauge of its own.
#[derive(Debug)]
pub struct UtilizationMeter {
    metric: Metric,
    pub ring: Ring,
    pub cross_check: CrossCheck,
    covered: BootMs,
    last_poll: BootMs,
    last_gauge: Option<f64>,
    /// The ring has been seen to take no samples while the GPU idles, as on GB10.
    sleeps: bool,
    /// How long the GPU has worked since the ring last gave a usable sample of work.
    failing_for: Millis,
    /// When the newest sample that showed work ended.
    last_work: Option<BootMs>,
    undecided: Option<UndecidedGap>,
}

impl UtilizationMeter {
    pub fn new(metric: Metric, now: BootMs) -> Self {
        Self {
            metric,
            ring: Ring::new(now),
            cross_check: CrossCheck::default(),
            covered: now,
            last_poll: now,
            last_gauge: None,
            sleeps: false,
            failing_for: Millis::ZERO,
            last_work: None,
            undecided: None,
        }
    }

    /// Gives the means that are new at this poll, in order of time.
    pub fn means(&mut self, sources: &UtilizationSources) -> Vec<IntervalMean> {
        let UtilizationSources { now, gauge, gpm, .. } = *sources;
        let last_poll = std::mem::replace(&mut self.last_poll, now);
        let last_gauge = std::mem::replace(&mut self.last_gauge, gauge);
        let since_last_poll = (now - last_poll).min(MAX_POLL);
        let mut stretches = sources.ring.as_ref().map(|reading| self.ring.take(reading));
        if stretches.iter().flatten().any(Stretch::is_impossible) {
            self.failing_for += since_last_poll;
            stretches = None;
        }
        let mut means = Vec::new();
        let idle_gap = self.decide_gap(stretches.as_deref().unwrap_or_default(), &mut means);
        let Some(mut stretches) = stretches else {
            if let Some(mean) = self.without_ring(sources) {
                self.push(&mut means, mean);
            }
            return means;
        };

        let ring_work: f64 = stretches.iter().map(Stretch::work).sum();
        if let Some(newest) = stretches.iter().rfind(|stretch| stretch.work() > 0.0) {
            self.failing_for = Millis::ZERO;
            self.last_work = Some(newest.to);
        }
        let verdict = self.ask_gpm(gpm, ring_work);
        let silence = match gpm {
            GpmReading::Later => None,
            _ => self.ring.silence_until(now),
        };
        let mut has_stopped = false;
        if let Some(gap) = silence {
            match self.explain_silence(verdict, gauge, last_gauge, ring_work) {
                Silence::Idle => {
                    self.sleeps = true;
                    self.ring.skip_to(gap.to);
                    match verdict {
                        GpmVerdict::Undecided(gpm) => {
                            self.undecided = Some(UndecidedGap { gap, gpm })
                        }
                        _ => stretches.push(gap),
                    }
                }
                Silence::Waking => {}
                Silence::Stopped => has_stopped = true,
            }
        }

        let is_ring_wrong = self.is_ring_wrong();
        if !is_ring_wrong {
            self.push_stretches(&mut means, &stretches, verdict);
        }
        if self.sleeps || matches!(verdict, GpmVerdict::Confirmed) {
            for stretch in &mut stretches {
                stretch.percent.get_or_insert(0.0);
            }
        }
        if let Some(gap) = idle_gap {
            stretches.insert(0, gap);
        }
        let graphics = if let GpmReading::Graphics(mean) = gpm { Some(mean) } else { None };
        let gauge_mean =
            gauge.map(|percent| self.marked(last_poll.max(now - MAX_LOOKBACK), now, percent));
        self.cross_check.observe(&stretches, graphics, gauge_mean, now);

        if has_stopped {
            self.failing_for += since_last_poll;
            self.ring.skip_to(now);
        }
        if (has_stopped || is_ring_wrong)
            && let Some(mean) = self.without_ring(sources)
        {
            self.push(&mut means, mean);
        }
        means
    }

    fn explain_silence(
        &self,
        verdict: GpmVerdict,
        gauge: Option<f64>,
        last_gauge: Option<f64>,
        ring_work: f64,
    ) -> Silence {
        let has_missed_work = matches!(verdict, GpmVerdict::Missed { .. });
        let gauge_shows_idle = gauge == Some(0.0) && (!has_missed_work || ring_work > 0.0);
        let may_be_waking = self.sleeps && last_gauge == Some(0.0) && !has_missed_work;
        match verdict {
            _ if gauge_shows_idle => Silence::Idle,
            GpmVerdict::Unavailable if may_be_waking => Silence::Waking,
            _ if may_be_waking => Silence::Idle,
            _ => Silence::Stopped,
        }
    }

    fn is_ring_wrong(&self) -> bool {
        self.agreement().wrong.contains(&ReadingSource::Ring)
    }

    /// GPM and the ring can differ by this much work, because their times do not end together.
    fn timing_error(&self) -> Millis {
        self.ring.spacing + self.ring.spacing
    }

    fn ask_gpm(&self, gpm: GpmReading, ring_work: f64) -> GpmVerdict {
        let Some(mean) = self.trusted_graphics(gpm) else { return GpmVerdict::Unavailable };
        let work = work_of(mean) - ring_work;
        if work > self.timing_error().0 as f64 {
            return GpmVerdict::Missed { work };
        }
        let ring_saw_work = self.last_work.is_some_and(|at| at + self.timing_error() >= mean.from);
        if ring_saw_work || mean.value / 10.0 < NO_WORK_PERCENT {
            GpmVerdict::Confirmed
        } else {
            GpmVerdict::Undecided(mean)
        }
    }

    /// Records the gap that the last poll left undecided. Gives it back, as 0%, if it was idle.
    fn decide_gap(
        &mut self,
        stretches: &[Stretch],
        means: &mut Vec<IntervalMean>,
    ) -> Option<Stretch> {
        let UndecidedGap { gap, gpm } = self.undecided.take()?;
        let ring_has_the_work = stretches
            .iter()
            .any(|stretch| stretch.work() > 0.0 && stretch.from <= gpm.to + self.timing_error());
        if ring_has_the_work {
            let idle = self.exact(gap.from, gap.to, 0.0);
            self.push(means, IntervalMean { gauge: self.is_ring_wrong(), ..idle });
            return Some(Stretch { percent: Some(0.0), ..gap });
        }
        let percent = 100.0 * work_of(gpm) / gap.millis();
        self.push(means, self.marked(gap.from, gap.to, percent.min(100.0)));
        None
    }

    /// Records the ring's samples, and the gaps between them as far as those are known.
    fn push_stretches(
        &mut self,
        means: &mut Vec<IntervalMean>,
        stretches: &[Stretch],
        verdict: GpmVerdict,
    ) {
        let gaps = stretches.iter().filter(|stretch| stretch.percent.is_none());
        let gap_millis: f64 = gaps.map(Stretch::millis).sum();
        for &Stretch { from, to, percent } in stretches {
            let mean = match (percent, verdict) {
                (Some(percent), _) => self.exact(from, to, percent),
                (None, GpmVerdict::Confirmed) => self.exact(from, to, 0.0),
                (None, GpmVerdict::Missed { work }) => {
                    self.marked(from, to, (100.0 * work / gap_millis).min(100.0))
                }
                (None, _) if self.sleeps => self.marked(from, to, 0.0),
                (None, _) => continue,
            };
            self.push(means, mean);
        }
    }

    /// The ring is wrong if the cross-check says so, or if it has stopped or is out of range.
    pub fn agreement(&self) -> Agreement {
        let mut agreement = self.cross_check.agreement();
        if self.failing_for >= STOPPED_AFTER && !agreement.wrong.contains(&ReadingSource::Ring) {
            agreement.wrong.push(ReadingSource::Ring);
        }
        agreement
    }

    fn trusted_graphics(&self, gpm: GpmReading) -> Option<IntervalMean> {
        let GpmReading::Graphics(mean) = gpm else { return None };
        let is_wrong = self.cross_check.wrong_source() == Some(ReadingSource::Gpm);
        (!is_wrong && !self.cross_check.lacks_graphics()).then_some(mean)
    }

    /// Gives GPM's mean, or else the gauge, for the time that the ring does not cover.
    fn without_ring(&self, sources: &UtilizationSources) -> Option<IntervalMean> {
        let UtilizationSources { now, gauge, gpm, .. } = *sources;
        if matches!(gpm, GpmReading::Later) {
            return None;
        }
        // A GPM that shows no work at all, against a gauge that does, may lack that metric.
        let gauge_shows_work = gauge.is_some_and(|percent| percent > 0.0);
        match self.trusted_graphics(gpm) {
            Some(mean) if mean.value > 0.0 || !gauge_shows_work => {
                Some(self.marked(mean.from, mean.to, mean.value / 10.0))
            }
            _ => Some(self.marked(now - MAX_LOOKBACK, now, gauge?)),
        }
    }

    /// Appends a mean, without any time that has been given out before.
    fn push(&mut self, means: &mut Vec<IntervalMean>, mut new: IntervalMean) {
        new.from = new.from.max(self.covered);
        if new.from >= new.to {
            return;
        }
        self.covered = new.to;
        match means.last_mut() {
            Some(last)
                if last.to == new.from && last.value == new.value && last.gauge == new.gauge =>
            {
                last.to = new.to
            }
            _ => means.push(new),
        }
    }

    fn exact(&self, from: BootMs, to: BootMs, percent: f64) -> IntervalMean {
        IntervalMean { metric: self.metric, from, to, value: percent * 10.0, gauge: false }
    }

    /// A marked mean is one that the ring did not give, and GPM did not confirm.
    fn marked(&self, from: BootMs, to: BootMs, percent: f64) -> IntervalMean {
        IntervalMean { gauge: true, ..self.exact(from, to, percent) }
    }
}

#[cfg(test)]
#[path = "utilization_tests.rs"]
mod tests;
