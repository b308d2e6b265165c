//! Compares this node's clock with Slurm's and the collector's, and dates the records again if it
//! was wrong.

use std::sync::mpsc::Sender;

use super::{Engine, MAX_POLL_INTERVAL};
use crate::accounting::timekeeper::{ClockReading, Correction, SAME_TIME, ServiceTime, Timekeeper};
use crate::model::{BootMs, Clocks, Millis};

/// Slurm's clock is read this often while it is needed.
const SLURM_CLOCK_INTERVAL: Millis = Millis::seconds(60);
/// Slurm's clock is read again this soon if an answer about jobs shows that the controller is back.
const SLURM_CLOCK_RETRY: Millis = Millis::seconds(2);
/// If the records are ahead and cannot move back, the daemon's time runs at half speed while the
/// node is idle. That corrects a lead of up to this much.
const MAX_SLOWING: Millis = Millis::DAY;

pub struct ClockChecks {
    pub timekeeper: Timekeeper,
    slurm_requests: Sender<()>,
    slurm_requested_at: Option<BootMs>,
    awaits_slurm: bool,
    /// A correction backwards that the records could not follow.
    blocked_correction: Option<Correction>,
}

impl ClockChecks {
    pub fn new(timekeeper: Timekeeper, slurm_requests: Sender<()>) -> Self {
        Self {
            timekeeper,
            slurm_requests,
            slurm_requested_at: None,
            awaits_slurm: false,
            blocked_correction: None,
        }
    }

    fn request_slurm_clock(&mut self, now: BootMs, min_gap: Millis) {
        if !self.awaits_slurm && self.slurm_requested_at.is_none_or(|at| now - at >= min_gap) {
            self.slurm_requested_at = Some(now);
            self.awaits_slurm = self.slurm_requests.send(()).is_ok();
        }
    }
}

impl Engine {
    pub(super) fn handle_slurm_clock(&mut self, reading: Option<ClockReading>) {
        self.clock_checks.awaits_slurm = false;
        match reading {
            Some(reading) => self.clock_checks.timekeeper.add_reading(reading),
            // The gap starts again now. Otherwise a slow failure would be retried at once, and
            // Slurm's answers about jobs would wait for ever.
            None => self.clock_checks.slurm_requested_at = Some(self.clock.boot()),
        }
        self.check_clock();
        self.apply_pending();
    }

    /// While this node's clock is unconfirmed, Slurm's times for jobs cannot be used until the two
    /// clocks have been compared.
    pub(super) fn must_read_slurm_clock_first(&mut self) -> bool {
        let clock_checks = &mut self.clock_checks;
        let has_job_reports =
            self.pending_poll_result.as_ref().is_some_and(|result| result.job_reports.is_ok());
        if !has_job_reports
            || clock_checks.timekeeper.confidence.is_confirmed
            || clock_checks.timekeeper.has_read_slurm()
        {
            return false;
        }
        let now = self.clock.both();
        clock_checks.request_slurm_clock(now.boot, SLURM_CLOCK_RETRY);
        // A run with a wrong date would not be matched to Slurm's, and would be adopted again.
        clock_checks.awaits_slurm
            || clock_checks.timekeeper.may_follow_step(self.recorder.timebase, now)
    }

    pub(super) fn check_clock(&mut self) {
        let now = self.clock.both();
        let timebase = self.recorder.timebase;
        let had_read_slurm = self.clock_checks.timekeeper.has_read_slurm();
        let correction = self.clock_checks.timekeeper.compare_clocks(timebase, now);
        self.recorder.dating.confidence = self.clock_checks.timekeeper.confidence;
        if self.clock_checks.timekeeper.needs_slurm(timebase, now) {
            let has_just_stepped = had_read_slurm && !self.clock_checks.timekeeper.has_read_slurm();
            let pause = if has_just_stepped { Millis::ZERO } else { SLURM_CLOCK_INTERVAL };
            self.clock_checks.request_slurm_clock(now.boot, pause);
        }
        self.clock_checks.blocked_correction = None;
        if let Some(correction) = correction {
            self.correct_time(correction, now.boot);
        }
    }

    fn correct_time(&mut self, correction: Correction, now: BootMs) {
        let moved = match self.recorder.redate(correction, now) {
            Ok(Some(moved)) => moved,
            Ok(None) => {
                self.clock_checks.blocked_correction = Some(correction);
                return;
            }
            Err(error) => return self.handle_store_error(&error),
        };
        tracing::warn!(
            "the records were {} the right time, and have been dated again",
            (Millis::ZERO - moved).to_lead_text()
        );
        self.reopen_recorder();
        let remaining = correction.by - moved;
        if remaining > Millis::ZERO && self.recorder.failed_read.is_none() {
            // The rest is the same correction, so its first part has confirmed nothing.
            self.recorder.dating.confidence.is_confirmed = false;
            return self.correct_time(Correction { by: remaining, ..correction }, now);
        }
        self.clock_checks.timekeeper.confidence = self.recorder.dating.confidence;
        self.request_push();
    }

    /// Follows a small step of the wall clock. This waits until no GPU is held, so that no job
    /// gains or loses time.
    pub(super) fn follow_small_step(&mut self, since_last_poll: Millis) {
        let now: Clocks = self.clock.both();
        let Some(lead) = self.recorder.timebase.lead(now) else { return };
        let is_small = lead.abs() <= SAME_TIME;
        let must_slow = self.clock_checks.blocked_correction.is_some()
            && lead > Millis::ZERO
            && lead <= MAX_SLOWING;
        let is_idle = self.pending_hooks.oldest().is_none()
            && self.poll_schedule.next().is_some()
            && !self.has_open_run();
        if !is_idle || !(is_small || must_slow) {
            return;
        }
        match self.recorder.rejoin_wall_clock(now, since_last_poll.min(MAX_POLL_INTERVAL)) {
            Ok(()) => self.last_poll_at = self.now(),
            Err(error) => tracing::debug!("cannot follow a step of the wall clock: {error:#}"),
        }
    }

    pub(super) fn service_time(&self) -> ServiceTime {
        let now = self.clock.both();
        let mut time =
            self.clock_checks.timekeeper.describe(self.recorder.timebase, now, "this node");
        if let Some(correction) = self.clock_checks.blocked_correction {
            time.faults = vec![format!(
                "this node's clock has stepped back, or its records are dated {} ahead. If the \
                 clock is wrong, check NTP. If it is right, stop the daemon and run \
                 `sgpu admin check --repair`",
                (Millis::ZERO - correction.by).to_long_text()
            )];
        }
        time
    }
}
