//! A card's energy: from its counter, and where that is missing, stuck or wrong, from its power.

use super::energy_audit::Audit;
use crate::gpu::counter::{Counter, MAX_LENGTH};
use crate::model::{BootMs, IntervalMean, Metric, Millis};

/// Until it has been measured, the counter is taken to move this often.
const USUAL_STEP: Millis = Millis(100);
/// A poll does not wait for a counter that moves less often.
const MAX_STEP: Millis = Millis(300);
/// The counter is watched this closely while it is waited for, or its step is measured.
const GLANCE: Millis = Millis(10);
const STEP_SEARCH: Millis = Millis(1500);
const STUCK_AFTER: Millis = Millis::seconds(3);
const AUDIT_EVERY: Millis = Millis::seconds(300);
/// The pause instead, when the counter looks wrong beside the power at two polls. Bursts do that too.
const AUDIT_EVERY_IF_SUSPECT: Millis = Millis::seconds(60);
/// Power readings can miss rare bursts, so one failed audit is not enough.
const AUDITS_TO_CONDEMN: u8 = 2;

/// The driver's two readings, and the clock.
pub trait Sensors {
    fn millijoules(&self) -> Option<u64>;
    fn milliwatts(&self) -> Option<f64>;
    fn now(&self) -> BootMs;
    fn sleep(&self, time: Millis);
}

/// The energy that follows from power readings, since the last level.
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
    /// The counter's last total, and when it was first seen at that.
    pub total: Option<(u64, BootMs)>,
    step: Millis,
    /// Until when the step is measured, and the moments at which the counter has moved meanwhile.
    step_search: Option<(BootMs, Vec<BootMs>)>,
    is_stuck: bool,
    power: Option<PowerSum>,
    audit: Option<Audit>,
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
            step: USUAL_STEP,
            step_search: Some((now + STEP_SEARCH, Vec::new())),
            is_stuck: false,
            power: None,
            audit: None,
            last_audit: None,
            is_suspect: false,
            failed_audits: 0,
            ratio: None,
        }
    }

    /// An admin can change the power limit at any time, so this is called before each poll.
    pub fn set_limit(&mut self, milliwatts: f64) {
        let previous = self.newest_limit_milliwatts.replace(milliwatts);
        self.limit_milliwatts = Some(previous.map_or(milliwatts, |limit| limit.max(milliwatts)));
    }

    pub fn is_counter_wrong(&self) -> bool {
        !self.counts_cpu && (self.is_stuck || self.failed_audits >= AUDITS_TO_CONDEMN)
    }

    /// The newest reading.
    pub fn milliwatts(&self) -> Option<f64> {
        self.power.map(|sum| sum.last_milliwatts)
    }

    fn uses_power(&self) -> bool {
        self.total.is_none() || self.counts_cpu || self.is_counter_wrong()
    }

    /// How soon [`Self::between_polls`] is wanted. The pause varies, so that no rhythm of the work
    /// can hide from it.
    pub fn pause(&self) -> Option<Millis> {
        if self.step_search.is_some() && self.total.is_some() {
            return Some(GLANCE);
        }
        let wants_power = self.power.is_some() && (self.uses_power() || self.audit.is_some());
        wants_power.then(|| Millis(fastrand::i64(50..150)))
    }

    pub fn between_polls(&mut self, sensors: &impl Sensors) {
        if self.step_search.is_some() && self.total.is_some() {
            self.search_step(sensors);
            if self.power.is_some_and(|sum| sensors.now() - sum.until < USUAL_STEP) {
                return;
            }
        }
        self.read_power(sensors);
    }

    /// `edge` says that a hold has just begun or ended.
    pub fn levels(&mut self, sensors: &impl Sensors, edge: bool) -> Vec<IntervalMean> {
        let last_milliwatts = self.milliwatts();
        let milliwatts = self.read_power(sensors);
        let used_power = self.is_stuck;
        let total = self.read_total(sensors);
        let now = sensors.now();
        let is_still = self.total.is_some_and(|(_, since)| now - since >= STUCK_AFTER);
        self.is_stuck = is_still && milliwatts > Some(0.0);
        self.review_audit(total, now);

        let levels = match total.filter(|_| !used_power && !self.uses_power()) {
            Some(total) if edge => self.levels_at_edge(sensors, total, milliwatts),
            Some(total) if self.counter.is_at(total) => return Vec::new(),
            Some(total) => Vec::from_iter(self.advance(self.last_move(total, now), total)),
            None => {
                self.counter = Counter::default();
                total.and_then(|total| self.counter.advance(now, total));
                Vec::from_iter(self.level_from_power())
            }
        };
        if let ([level], Some((before, after))) = (&levels[..], last_milliwatts.zip(milliwatts)) {
            let likely = 0.7 * before.min(after)..=1.4 * before.max(after);
            self.is_suspect |= !likely.contains(&(level.value * 100.0));
        }
        if let Some(sum) = self.power.as_mut().filter(|_| !edge || !levels.is_empty()) {
            (sum.since, sum.millijoules) = (sum.until, 0.0);
        }
        levels
    }

    fn read_total(&mut self, sensors: &impl Sensors) -> Option<u64> {
        let total = sensors.millijoules();
        let unchanged = self.total.filter(|(last, _)| Some(*last) == total);
        self.total = unchanged.or(total.map(|total| (total, sensors.now())));
        total
    }

    fn read_power(&mut self, sensors: &impl Sensors) -> Option<f64> {
        let (milliwatts, now) = (sensors.milliwatts(), sensors.now());
        let before = self.power.take().filter(|sum| now - sum.until <= MAX_LENGTH);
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
        let before = self.total;
        self.read_total(sensors);
        let now = sensors.now();
        let Some((until, moves)) = &mut self.step_search else { return };
        moves.extend((self.total != before).then_some(now));
        if now < *until && moves.len() < 5 {
            return;
        }
        // The first move may have been long before it was seen.
        let mut steps: Vec<Millis> =
            moves.windows(2).skip(1).map(|pair| pair[1] - pair[0]).collect();
        steps.sort_unstable();
        self.step = steps.get(steps.len() / 2).map_or(USUAL_STEP, |step| (*step).min(MAX_STEP));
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
    /// divides that step's energy between the two sides of the edge.
    fn levels_at_edge(
        &mut self,
        sensors: &impl Sensors,
        total: u64,
        milliwatts: Option<f64>,
    ) -> Vec<IntervalMean> {
        let edge = sensors.now();
        let step = self.step;
        let patience = if self.step_search.is_some() { MAX_STEP } else { step + GLANCE + GLANCE };
        let mut next = Some(total);
        while next == Some(total) && sensors.now() - edge < patience {
            sensors.sleep(GLANCE);
            next = self.read_total(sensors);
        }
        let moved = sensors.now();
        let Some(next) = next.filter(|next| *next > total) else {
            return if self.counter.is_at(total) {
                Vec::new()
            } else {
                Vec::from_iter(self.advance(edge, total))
            };
        };
        let (rise, uncounted) = ((next - total) as f64, (step - (moved - edge)).max(Millis::ZERO));
        let mean_of_step = rise / step.as_seconds();
        let is_steady =
            milliwatts.is_some_and(|now| (now - mean_of_step).abs() <= 0.1 * mean_of_step);
        let earlier_mean = self.counter.rate_until(edge - uncounted, total).filter(|_| !is_steady);
        let before_edge = (earlier_mean.unwrap_or(mean_of_step) * uncounted.as_seconds()).min(rise);
        let levels = [self.advance(edge, total + before_edge as u64), self.advance(moved, next)];
        levels.into_iter().flatten().collect()
    }

    fn advance(&mut self, to: BootMs, total: u64) -> Option<IntervalMean> {
        let to = self.counter.read_at().map_or(to, |last| to.max(last + Millis(1)));
        let (from, millijoules) = self.counter.advance(to, total)?;
        let most = self
            .limit_milliwatts
            .map_or(f64::MAX, |limit| 2.0 * limit * (to - from + MAX_STEP).as_seconds());
        self.is_suspect |= millijoules as f64 > most;
        (millijoules as f64 <= most).then(|| level(from, to, millijoules as f64, false))
    }

    fn level_from_power(&self) -> Option<IntervalMean> {
        let sum = self.power.filter(|sum| sum.since < sum.until)?;
        Some(level(sum.since, sum.until, sum.millijoules, true))
    }

    fn review_audit(&mut self, total: Option<u64>, now: BootMs) {
        let Some(total) = total.filter(|_| !self.counts_cpu) else {
            self.audit = None;
            return;
        };
        if let Some(audit) = self.audit.take_if(|audit| audit.is_complete(now))
            && let Some(outcome) = audit.finish(total, now)
        {
            self.ratio = Some(outcome.ratio);
            self.last_audit = Some(now);
            self.is_suspect = false;
            if outcome.disagrees {
                self.failed_audits = self.failed_audits.saturating_add(1);
            } else if outcome.agrees_closely || self.failed_audits < AUDITS_TO_CONDEMN {
                self.failed_audits = 0;
            }
        }
        let pause = if self.is_suspect { AUDIT_EVERY_IF_SUSPECT } else { AUDIT_EVERY };
        let is_due =
            self.failed_audits > 0 || self.last_audit.is_none_or(|last| now - last >= pause);
        if let Some(sum) = self.power.filter(|_| is_due && self.audit.is_none()) {
            self.audit = Some(Audit::begin(total, now, sum.last_milliwatts));
        }
    }
}

fn level(from: BootMs, to: BootMs, millijoules: f64, gauge: bool) -> IntervalMean {
    let milliwatts = millijoules / (to - from).as_seconds();
    IntervalMean { metric: Metric::Power, from, to, value: milliwatts / 100.0, gauge }
}

#[cfg(test)]
#[path = "energy_tests.rs"]
mod tests;
