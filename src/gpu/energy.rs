//! A card's energy: from its counter, and where that is missing, stuck or wrong, from its power.

use super::counter::{Counter, MAX_INTERVAL};
use super::energy_audit::EnergyAudit;
use super::protocol::PollReason;
use crate::model::{Agreement, BootMs, IntervalMean, Metric, Millis, ReadingSource};

/// A card that never drew this fraction of its limit was not capped, whatever the counter says.
/// On a real L40S the counter grew by a quarter of the time at 110 of 350 W.
pub const NEAR_THE_CAP: f64 = 0.85;
/// Until it has been measured, the counter is taken to move this often.
const DEFAULT_STEP: Millis = Millis(100);
/// A poll does not wait for a counter that moves less often.
const MAX_STEP: Millis = Millis(300);
/// The counter is watched this closely while it is waited for, or its step is measured.
const WATCH_EVERY: Millis = Millis(10);
const STEP_SEARCH: Millis = Millis(1500);
const STUCK_AFTER: Millis = Millis::seconds(3);
const AUDIT_EVERY: Millis = Millis::seconds(300);
/// Audits come this often while the counter looks wrong beside the power that was read at the
/// polls. Bursts can make it look so too.
const AUDIT_EVERY_IF_SUSPECT: Millis = Millis::seconds(60);
/// Power readings can miss rare bursts, so one failed audit is not enough.
const MAX_FAILED_AUDITS: u8 = 2;

/// The driver's two readings, and the clock.
pub trait Sensors {
    fn millijoules(&self) -> Option<u64>;
    fn milliwatts(&self) -> Option<f64>;
    fn now(&self) -> BootMs;
    fn sleep(&self, time: Millis);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CounterTotal {
    pub millijoules: u64,
    first_seen: BootMs,
}

/// A measurement of how often the counter moves.
#[derive(Debug)]
struct StepSearch {
    until: BootMs,
    moved_at: Vec<BootMs>,
}

/// The integral of the power readings since the last mean that was given out.
#[derive(Clone, Copy, Debug)]
struct PowerSum {
    since: BootMs,
    until: BootMs,
    last_milliwatts: f64,
    millijoules: f64,
}

#[derive(Debug)]
pub struct EnergyMeter {
    /// The higher of the power limits at the last two polls. Either may have applied between them.
    pub limit_milliwatts: Option<f64>,
    newest_limit_milliwatts: Option<f64>,
    /// On GH200 the counter includes the CPU and its memory.
    counts_cpu: bool,
    counter: Counter,
    pub total: Option<CounterTotal>,
    /// How often the counter moves.
    step: Millis,
    step_search: Option<StepSearch>,
    is_stuck: bool,
    power: Option<PowerSum>,
    audit: Option<EnergyAudit>,
    last_audit: Option<BootMs>,
    is_suspect: bool,
    failed_audits: u8,
    /// The counter's energy over the integrated power, in the last audit.
    pub ratio: Option<f64>,
}

impl EnergyMeter {
    pub fn new(model: &str, limit_milliwatts: Option<f64>, now: BootMs) -> Self {
        Self {
            limit_milliwatts,
            newest_limit_milliwatts: limit_milliwatts,
            counts_cpu: model.contains("GH200"),
            counter: Counter::default(),
            total: None,
            step: DEFAULT_STEP,
            step_search: Some(StepSearch { until: now + STEP_SEARCH, moved_at: Vec::new() }),
            is_stuck: false,
            power: None,
            audit: None,
            last_audit: None,
            is_suspect: false,
            failed_audits: 0,
            ratio: None,
        }
    }

    /// Makes a meter for a counter that moves every few milliseconds, as AMD's does. Its step need
    /// not be measured.
    pub fn for_fine_counter(now: BootMs) -> Self {
        Self { step: WATCH_EVERY, step_search: None, ..Self::new("", None, now) }
    }

    /// An admin can change the power limit at any time, so this is called before each poll.
    pub fn set_limit(&mut self, milliwatts: f64) {
        let previous = self.newest_limit_milliwatts.replace(milliwatts);
        self.limit_milliwatts = Some(previous.map_or(milliwatts, |limit| limit.max(milliwatts)));
    }

    pub fn is_counter_wrong(&self) -> bool {
        !self.counts_cpu && (self.is_stuck || self.failed_audits >= MAX_FAILED_AUDITS)
    }

    /// Adds how well the counter agrees with the power readings.
    pub fn add_verdict(&self, mut agreement: Agreement) -> Agreement {
        agreement.counter_to_power_ratio = self.ratio;
        if self.is_counter_wrong() {
            agreement.wrong.push(ReadingSource::EnergyCounter);
        }
        agreement
    }

    /// The newest power reading.
    pub fn milliwatts(&self) -> Option<f64> {
        self.power.map(|sum| sum.last_milliwatts)
    }

    fn uses_power(&self) -> bool {
        self.total.is_none() || self.counts_cpu || self.is_counter_wrong()
    }

    /// How long to wait before calling [`Self::between_polls`]. The pause is random, so that work
    /// with a regular rhythm cannot fall between the readings.
    pub fn pause(&self) -> Option<Millis> {
        if self.step_search.is_some() && self.total.is_some() {
            return Some(WATCH_EVERY);
        }
        let wants_power = self.power.is_some() && (self.uses_power() || self.audit.is_some());
        wants_power.then(|| Millis(fastrand::i64(50..150)))
    }

    pub fn between_polls(&mut self, sensors: &impl Sensors) {
        if self.step_search.is_some() && self.total.is_some() {
            self.search_step(sensors);
            if self.power.is_some_and(|sum| sensors.now() - sum.until < DEFAULT_STEP) {
                return;
            }
        }
        self.read_power(sensors);
    }

    /// Gives the means of power since the last poll.
    pub fn means(&mut self, sensors: &impl Sensors, reason: PollReason) -> Vec<IntervalMean> {
        let at_boundary = reason == PollReason::HoldBoundary;
        let last_milliwatts = self.milliwatts();
        let milliwatts = self.read_power(sensors);
        let was_stuck = self.is_stuck;
        let total = self.read_total(sensors);
        let now = sensors.now();
        let is_still = self.total.is_some_and(|total| now - total.first_seen >= STUCK_AFTER);
        self.is_stuck = is_still && milliwatts > Some(0.0);
        self.update_audit(total, now);

        let uses_counter = !was_stuck && !self.uses_power();
        let means = match total {
            Some(total) if uses_counter && at_boundary => {
                self.means_at_boundary(sensors, total, milliwatts)
            }
            Some(total) if uses_counter && self.counter.is_at(total) => return Vec::new(),
            Some(total) if uses_counter => {
                Vec::from_iter(self.advance(self.last_move(total, now), total))
            }
            _ => {
                // If the counter is used again, it must not count this time too.
                self.counter = Counter::default();
                if let Some(total) = total {
                    self.counter.advance(now, total);
                }
                Vec::from_iter(self.mean_from_power())
            }
        };
        if let [mean] = &means[..]
            && let Some(before) = last_milliwatts
            && let Some(after) = milliwatts
        {
            let likely = 0.7 * before.min(after)..=1.4 * before.max(after);
            self.is_suspect |= !likely.contains(&(mean.value * 100.0));
        }
        if (!at_boundary || !means.is_empty())
            && let Some(sum) = &mut self.power
        {
            sum.since = sum.until;
            sum.millijoules = 0.0;
        }
        means
    }

    fn read_total(&mut self, sensors: &impl Sensors) -> Option<u64> {
        let total = sensors.millijoules();
        if total != self.total.map(|last| last.millijoules) {
            if let Some(search) = &mut self.step_search
                && self.total.is_some()
            {
                search.moved_at.push(sensors.now());
            }
            self.total =
                total.map(|millijoules| CounterTotal { millijoules, first_seen: sensors.now() });
        }
        total
    }

    fn read_power(&mut self, sensors: &impl Sensors) -> Option<f64> {
        let milliwatts = sensors.milliwatts();
        let now = sensors.now();
        let before = self.power.take().filter(|sum| now - sum.until <= MAX_INTERVAL);
        let milliwatts = milliwatts?;
        let mut sum =
            PowerSum { since: now, until: now, last_milliwatts: milliwatts, millijoules: 0.0 };
        if let Some(before) = before {
            let mean = (before.last_milliwatts + milliwatts) / 2.0;
            sum.since = before.since;
            sum.millijoules = before.millijoules + mean * (now - before.until).as_seconds();
        }
        self.power = Some(sum);
        if let Some(audit) = &mut self.audit {
            audit.add(now, milliwatts);
        }
        Some(milliwatts)
    }

    fn search_step(&mut self, sensors: &impl Sensors) {
        self.read_total(sensors);
        let now = sensors.now();
        let Some(StepSearch { until, moved_at }) = &self.step_search else { return };
        if now < *until && moved_at.len() < 5 {
            return;
        }
        // The first move may have been long before it was seen.
        let mut steps: Vec<Millis> =
            moved_at.windows(2).skip(1).map(|pair| pair[1] - pair[0]).collect();
        steps.sort_unstable();
        self.step = steps.get(steps.len() / 2).map_or(DEFAULT_STEP, |step| (*step).min(MAX_STEP));
        self.step_search = None;
    }

    /// The counter last moved at some moment within a step. This gives the one that fits the power
    /// best, so that steady power does not look uneven. The total is the same either way.
    fn last_move(&self, total: u64, now: BootMs) -> BootMs {
        let step = if self.step_search.is_some() { MAX_STEP } else { self.step };
        let fitted = self.milliwatts().and_then(|rate| self.counter.time_of(total, rate));
        fitted.map_or(now - Millis(step.0 / 2), |at| at.clamp(now - step, now))
    }

    /// One step can be several percent of a short job. So this waits for the counter to move, and
    /// divides that step's energy between the two sides of a hold's boundary.
    fn means_at_boundary(
        &mut self,
        sensors: &impl Sensors,
        total: u64,
        milliwatts: Option<f64>,
    ) -> Vec<IntervalMean> {
        let boundary = sensors.now();
        let is_step_known = self.step_search.is_none();
        let timeout = if is_step_known { self.step + WATCH_EVERY + WATCH_EVERY } else { MAX_STEP };
        let mut next = Some(total);
        while next == Some(total) && sensors.now() - boundary < timeout {
            sensors.sleep(WATCH_EVERY);
            next = self.read_total(sensors);
        }
        let moved = sensors.now();
        let Some(next) = next.filter(|next| *next > total) else {
            return if self.counter.is_at(total) {
                Vec::new()
            } else {
                Vec::from_iter(self.advance(boundary, total))
            };
        };
        let rise = (next - total) as f64;
        // Until the step has been measured, the power says how long this one took.
        let step = match milliwatts {
            Some(milliwatts) if !is_step_known && milliwatts > 0.0 => {
                Millis((1000.0 * rise / milliwatts) as i64).clamp(WATCH_EVERY, MAX_STEP)
            }
            _ => self.step,
        };
        // This much of the step lies before the boundary.
        let uncounted = (step - (moved - boundary)).max(Millis::ZERO);
        let mean_of_step = rise / step.as_seconds();
        let is_steady =
            milliwatts.is_some_and(|now| (now - mean_of_step).abs() <= 0.1 * mean_of_step);
        // If the power changed at the boundary, the earlier rate is the better guess for that time.
        let rate_before = match self.counter.rate_until(boundary - uncounted, total) {
            Some(earlier_rate) if !is_steady => earlier_rate,
            _ => mean_of_step,
        };
        let before_boundary = (rate_before * uncounted.as_seconds()).min(rise);
        let means =
            [self.advance(boundary, total + before_boundary as u64), self.advance(moved, next)];
        means.into_iter().flatten().collect()
    }

    fn advance(&mut self, to: BootMs, total: u64) -> Option<IntervalMean> {
        let to = self.counter.read_at().map_or(to, |last| to.max(last + Millis(1)));
        let (from, millijoules) = self.counter.advance(to, total)?;
        let max = self
            .limit_milliwatts
            .map_or(f64::MAX, |limit| 2.0 * limit * (to - from + MAX_STEP).as_seconds());
        if millijoules as f64 > max {
            self.is_suspect = true;
            return None;
        }
        Some(mean_power(from, to, millijoules as f64))
    }

    fn mean_from_power(&self) -> Option<IntervalMean> {
        let sum = self.power.filter(|sum| sum.since < sum.until)?;
        Some(IntervalMean { gauge: true, ..mean_power(sum.since, sum.until, sum.millijoules) })
    }

    /// Finishes the audit that is running, and starts the next one when it is due.
    fn update_audit(&mut self, total: Option<u64>, now: BootMs) {
        if self.counts_cpu {
            return;
        }
        let Some(total) = total else {
            self.audit = None;
            return;
        };
        if let Some(audit) = self.audit.take_if(|audit| audit.is_complete(now))
            && let Some(result) = audit.finish(total, now)
        {
            self.ratio = Some(result.ratio);
            self.last_audit = Some(now);
            self.is_suspect = false;
            if result.disagrees {
                self.failed_audits = self.failed_audits.saturating_add(1);
            } else if result.agrees_closely || self.failed_audits < MAX_FAILED_AUDITS {
                self.failed_audits = 0;
            }
        }
        let pause = if self.is_suspect { AUDIT_EVERY_IF_SUSPECT } else { AUDIT_EVERY };
        let is_due =
            self.failed_audits > 0 || self.last_audit.is_none_or(|last| now - last >= pause);
        if is_due
            && self.audit.is_none()
            && let Some(sum) = self.power
        {
            self.audit = Some(EnergyAudit::begin(total, now, sum.last_milliwatts));
        }
    }
}

fn mean_power(from: BootMs, to: BootMs, millijoules: f64) -> IntervalMean {
    let milliwatts = millijoules / (to - from).as_seconds();
    IntervalMean { metric: Metric::Power, from, to, value: milliwatts / 100.0, gauge: false }
}

#[cfg(test)]
#[path = "energy_tests.rs"]
mod tests;
