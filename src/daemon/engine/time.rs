//! Compares this node's clock with Slurm's and the collector's, and has the records follow the right one.

use std::sync::mpsc::Sender;

use super::{Engine, MAX_POLL};
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::timekeeper::{ClockReading, Correction, SAME_TIME, ServiceTime, Timekeeper};
use crate::daemon::workers::pusher::Nudge;
use crate::model::{BootMs, Clocks, Millis};

/// Slurm's clock is read this often while it is needed.
const READ_SLURM_EVERY: Millis = Millis::seconds(60);
/// And this soon again, if an answer about jobs shows that the controller is back.
const READ_SLURM_AGAIN: Millis = Millis::seconds(2);
/// Records that cannot move back run at half speed while the node is idle, to lose up to this much.
const MAX_SLOWING: Millis = Millis::DAY;

pub struct Witnesses {
    pub keeper: Timekeeper,
    slurm_requests: Sender<()>,
    slurm_asked: Option<BootMs>,
    awaits_slurm: bool,
    /// The time should move back, and the records cannot.
    stuck: Option<Correction>,
}

impl Witnesses {
    pub fn new(keeper: Timekeeper, slurm_requests: Sender<()>) -> Self {
        Self { keeper, slurm_requests, slurm_asked: None, awaits_slurm: false, stuck: None }
    }

    fn ask_slurm(&mut self, now: BootMs, unless_within: Millis) {
        if !self.awaits_slurm && self.slurm_asked.is_none_or(|at| now - at >= unless_within) {
            self.slurm_asked = Some(now);
            self.awaits_slurm = self.slurm_requests.send(()).is_ok();
        }
    }
}

impl Engine {
    pub(super) fn take_slurm_clock(&mut self, reading: Option<ClockReading>) {
        self.witnesses.awaits_slurm = false;
        match reading {
            Some(reading) => self.witnesses.keeper.hear(reading),
            // Or a slow failure would be tried again at once, and hold up Slurm's answers for ever.
            None => self.witnesses.slurm_asked = Some(self.clock.boot()),
        }
        self.review_time();
        self.settle();
    }

    /// Slurm's times for jobs mean nothing until its clock has been compared with an unconfirmed one.
    pub(super) fn must_read_slurm_clock_first(&mut self) -> bool {
        let witnesses = &mut self.witnesses;
        let has_jobs = self.answer.as_ref().is_some_and(|answer| answer.job_reports.is_ok());
        if !has_jobs
            || witnesses.keeper.confidence.is_confirmed
            || witnesses.keeper.has_read_slurm()
        {
            return false;
        }
        let now = self.clock.both();
        witnesses.ask_slurm(now.boot, READ_SLURM_AGAIN);
        // A run with a wrong date would not be matched to Slurm's, and would be adopted again.
        witnesses.awaits_slurm || witnesses.keeper.may_follow_step(self.recorder.timebase, now)
    }

    pub(super) fn review_time(&mut self) {
        let now = self.clock.both();
        let timebase = self.recorder.timebase;
        let had_read_slurm = self.witnesses.keeper.has_read_slurm();
        let correction = self.witnesses.keeper.review(timebase, now);
        self.recorder.dating.confidence = self.witnesses.keeper.confidence;
        if self.witnesses.keeper.needs_slurm(timebase, now) {
            let has_just_stepped = had_read_slurm && !self.witnesses.keeper.has_read_slurm();
            let pause = if has_just_stepped { Millis::ZERO } else { READ_SLURM_EVERY };
            self.witnesses.ask_slurm(now.boot, pause);
        }
        self.witnesses.stuck = None;
        if let Some(correction) = correction {
            self.correct_time(correction, now.boot);
        }
    }

    fn correct_time(&mut self, correction: Correction, now: BootMs) {
        let moved = match self.recorder.redate(correction, now) {
            Ok(Some(moved)) => moved,
            Ok(None) => {
                self.witnesses.stuck = Some(correction);
                return;
            }
            Err(error) => return self.note_store_error(&error),
        };
        tracing::warn!(
            "the time was {:+.0} s off, and the records have been dated again",
            -moved.as_seconds()
        );
        self.reopen_recorder();
        let rest = correction.by - moved;
        if rest > Millis::ZERO && self.recorder.failed_read.is_none() {
            // The rest is the same correction, so its first part has confirmed nothing.
            self.recorder.dating.confidence.is_confirmed = false;
            return self.correct_time(Correction { by: rest, ..correction }, now);
        }
        self.witnesses.keeper.confidence = self.recorder.dating.confidence;
        let _ = self.nudges.send(Nudge::News);
    }

    /// Follows a small step of the wall clock while nothing is held, so that no job gains or loses time.
    pub(super) fn follow_small_step(&mut self, since_last_poll: Millis) {
        let now: Clocks = self.clock.both();
        let Some(lead) = self.recorder.timebase.lead(now) else { return };
        let is_small = lead.abs() <= SAME_TIME;
        let must_slow =
            self.witnesses.stuck.is_some() && lead > Millis::ZERO && lead <= MAX_SLOWING;
        let is_idle = self.pending_hooks.oldest().is_none()
            && self.poll_schedule.next().is_some()
            && !self.recorder.reconciler.tracks().any(RunEvidence::is_open);
        if is_idle
            && (is_small || must_slow)
            && self.recorder.rejoin_wall_clock(now, since_last_poll.min(MAX_POLL)).is_ok()
        {
            self.last_poll = self.now();
        }
    }

    pub(super) fn service_time(&self) -> ServiceTime {
        let now = self.clock.both();
        let mut time = self.witnesses.keeper.describe(self.recorder.timebase, now, "this node");
        if let Some(correction) = self.witnesses.stuck {
            time.faults = vec![format!(
                "this node's clock has stepped back, or its records are dated {} ahead. If the clock is wrong, \
                 check NTP. If it is right, stop the daemon and run `sgpu admin check --repair`",
                (Millis::ZERO - correction.by).long_words()
            )];
        }
        time
    }
}
