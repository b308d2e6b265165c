//! The rules that depend on what the policy has already done to a run.

use super::{Doubt, LastWarning};
use crate::config::Idle;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::{JobState, Millis, Run, UnixMs};

/// A cancellation that failed is tried again after this long.
const RETRY_CANCELLATION_AFTER: Millis = Millis::HOUR;
/// Each round works out the start of the idle time again, and the results differ by less than this.
const IDLE_START_TOLERANCE: Millis = Millis::seconds(60);
/// A job that Slurm cancels later than this after our `scancel` was cancelled by someone else.
const MAX_SCANCEL_DELAY: Millis = Millis::seconds(300);

/// What the idle policy has done to a run.
pub struct PastActions {
    /// The oldest comes first. Each has the time when its email was sent.
    actions: Vec<(PolicyAction, Option<UnixMs>)>,
}

impl PastActions {
    /// Leaves out stalls, so that no idle rule can rest on the warning about one.
    pub fn new(mut actions: Vec<(PolicyAction, Option<UnixMs>)>) -> Self {
        actions.retain(|(action, _)| action.kind != ActionKind::Stall);
        Self { actions }
    }

    pub fn count(&self) -> usize {
        self.actions.len()
    }

    fn newest_first(&self) -> impl Iterator<Item = &PolicyAction> {
        self.actions.iter().rev().map(|(action, _)| action)
    }

    /// Returns the last warning, if it is still valid. Nobody gets the warning of a dry run, so it
    /// counts only while the dry run lasts. A real one from before a dry run counts no longer.
    pub fn warning(&self, settings: &Idle, now: UnixMs) -> Option<LastWarning> {
        // A job that was found stopped could not react to its warning, so it gets another.
        let was_stopped =
            |action: &PolicyAction| action.reason.as_deref() == Some(Doubt::NOT_RUNNING);
        let mut valid = (self.actions.iter().rev()).take_while(|(action, _)| {
            !was_stopped(action) && action.is_dry_run == settings.dry_run
        });
        let (warning, sent) = valid.find(|(action, _)| action.kind == ActionKind::Warning)?;
        // A warning under other settings promised a different time until the cancellation.
        if warning.grace != settings.grace() {
            return None;
        }
        let sent = if settings.dry_run { Some(warning.at) } else { *sent };
        Some(LastWarning { age: now - warning.at, sent_age: sent.map(|sent| now - sent) })
    }

    /// True if a real cancellation was tried too recently to be tried again.
    pub fn has_recent_cancellation(&self, now: UnixMs) -> bool {
        self.newest_first().any(|action| {
            action.kind == ActionKind::Cancellation
                && !action.is_dry_run
                && now - action.at < RETRY_CANCELLATION_AFTER
        })
    }

    /// True if the job would be gone by now, so that the dry run has no more to record of it.
    pub fn has_ended_in_dry_run(&self, settings: &Idle) -> bool {
        settings.dry_run
            && self
                .newest_first()
                .any(|action| action.kind == ActionKind::Cancellation && action.is_dry_run)
    }

    /// True if this doubt is already recorded for the idle time that began at `zero_since`. Each
    /// reason is recorded once for each warning or cancellation that it delays.
    pub fn has_recorded(&self, doubt: &Doubt, zero_since: UnixMs) -> bool {
        self.newest_first().take_while(|action| action.kind == ActionKind::Spared).any(|action| {
            let is_same_idle_time =
                zero_since - action.since < IDLE_START_TOLERANCE || action.at >= zero_since;
            action.reason.as_deref() == Some(doubt.code()) && is_same_idle_time
        })
    }
}

/// True if the run's recorded end shows that this cancellation ended it.
pub fn was_cancelled_by(run: &Run, cancellation: &PolicyAction) -> bool {
    !cancellation.is_dry_run
        && run.cluster == cancellation.cluster
        && run.job.may_be_same_run(&cancellation.job)
        && run.job.state == Some(JobState::Cancelled)
        && run.job.slurm_end.is_some_and(|end| end - cancellation.at <= MAX_SCANCEL_DELAY)
}
