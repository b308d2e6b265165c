//! Does what was decided, and keeps the record of it.

use anyhow::Result;

use super::Suspect;
use super::gather::Readings;
use crate::config::Idle;
use crate::model::action::{ActionId, ActionKind, PolicyAction};
use crate::model::email::Email;
use crate::model::query::RunFilter;
use crate::model::{JobId, JobState, Millis, Run, UnixMs, Visibility};
use crate::policy::idle::{Doubt, Warning};
use crate::render::escape_control;
use crate::scheduler::Duties;

const CANCELLED: &str = "cancelled";
/// If storing a cancellation takes longer than this, its readings are no longer fresh.
const STORING_DEADLINE: Millis = Millis::seconds(3);
/// A job that Slurm cancels later than this after our `scancel` was cancelled by someone else.
const TAKES_EFFECT: Millis = Millis::seconds(300);

/// A run's acts, oldest first, each with when its mail was sent.
pub(super) struct PastActs(Vec<(PolicyAction, Option<UnixMs>)>);

impl PastActs {
    /// The warning that still holds.
    pub fn warning(&self, settings: &Idle, now: UnixMs) -> Option<Warning> {
        // A job that was found stopped could not heed its warning, so it gets another.
        let was_stopped =
            |action: &PolicyAction| action.reason.as_deref() == Some(Doubt::NOT_RUNNING);
        let mut since_stop = self.0.iter().rev().take_while(|(action, _)| !was_stopped(action));
        let (warning, sent) = since_stop.find(|(action, _)| action.kind == ActionKind::Warning)?;
        // A warning under other rules promised something else.
        if warning.grace != settings.grace() {
            return None;
        }
        Some(Warning { age: now - warning.at, sent_age: sent.map(|sent| now - sent) })
    }
}

impl Duties<'_> {
    pub(super) fn past_actions(&self, run: &Run) -> Result<PastActs> {
        Ok(PastActs(self.store.actions_of_run(run)?))
    }

    /// Applies the limit for each round. A cancellation that failed is tried again after an hour.
    pub(super) fn may_cancel(&self, past: &PastActs) -> Result<bool> {
        let now = self.now();
        let general = &self.config.idle.general;
        let was_tried = past.0.iter().any(|(action, _)| {
            action.kind == ActionKind::Cancellation && now - action.at < Millis::HOUR
        });
        let this_round = self.store.cancellations_since(now - general.interval)?;
        Ok(!was_tried && this_round < general.most_cancellations)
    }

    fn new_action(&self, kind: ActionKind, suspect: &Suspect, readings: &Readings) -> PolicyAction {
        let settings = &suspect.rules.settings;
        let limit = |time: Option<Millis>| time.map_or("never".to_owned(), Millis::words);
        PolicyAction {
            at: self.now(),
            kind,
            cluster: suspect.run.cluster.clone(),
            job: readings.job.clone(),
            since: readings.zero_since,
            evidence: format!(
                "{}. The rule: warn after {}, cancel after {}",
                readings.lines.join("; "),
                limit(settings.warn_after),
                limit(settings.cancel_after)
            ),
            grace: settings.grace(),
            reason: None,
            outcome: None,
        }
    }

    /// Gives None if another collector has acted meanwhile.
    fn record(
        &self,
        suspect: &Suspect,
        action: &PolicyAction,
        mail: Option<&Email>,
    ) -> Result<Option<ActionId>> {
        self.store.write(|| {
            let past = self.past_actions(suspect.run)?;
            if past.0.len() != suspect.past.0.len()
                || (action.kind == ActionKind::Cancellation && !self.may_cancel(&past)?)
            {
                return Ok(None);
            }
            let id = self.store.add_action(action)?;
            self.store.finish_action(id, action.outcome.as_deref(), mail, action.at)?;
            Ok(Some(id))
        })
    }

    /// Records each reason once for each warning or cancellation that it holds up.
    pub(super) fn spare(
        &self,
        suspect: &Suspect,
        readings: &Readings,
        doubt: &Doubt,
    ) -> Result<()> {
        let newest_first = suspect.past.0.iter().rev().map(|(action, _)| action);
        let mut spares = newest_first.take_while(|action| action.kind == ActionKind::Spared);
        let is_recorded = spares.any(|action| {
            // Each round works out `since` again, with a slightly different result.
            let is_same_stretch = readings.zero_since - action.since < Millis::seconds(60)
                || action.at >= readings.zero_since;
            action.reason.as_deref() == Some(doubt.code()) && is_same_stretch
        });
        if is_recorded {
            return Ok(());
        }
        let action = PolicyAction {
            reason: Some(doubt.code().to_owned()),
            outcome: Some(doubt.to_string()),
            ..self.new_action(ActionKind::Spared, suspect, readings)
        };
        if self.record(suspect, &action, None)?.is_some() {
            tracing::info!(
                "job {} is spared: {}",
                action.job.shown_id(),
                escape_control(&doubt.to_string())
            );
        }
        Ok(())
    }

    pub(super) fn warn(&self, suspect: &Suspect, readings: &Readings) -> Result<()> {
        let action = self.new_action(ActionKind::Warning, suspect, readings);
        let Ok(owner) = self.owner_address(&action) else {
            return self.spare(suspect, readings, &Doubt::NoAddress);
        };
        let mail = self.warning_mail(&action, &suspect.rules.settings, &owner)?;
        if self.record(suspect, &action, Some(&mail))?.is_some() {
            tracing::info!(
                "warning of job {}: {}",
                action.job.shown_id(),
                escape_control(&action.evidence)
            );
        }
        Ok(())
    }

    pub(super) fn cancel(&self, suspect: &Suspect, readings: &Readings) -> Result<()> {
        let action = self.new_action(ActionKind::Cancellation, suspect, readings);
        let mail = self.cancellation_mail(&action)?;
        let Some(id) = self.record(suspect, &action, None)? else { return Ok(()) };
        if self.now() - action.at > STORING_DEADLINE {
            return self.store.write(|| self.store.withdraw_action(id));
        }
        tracing::info!(
            "cancellation of job {}: {}",
            action.job.shown_id(),
            escape_control(&action.evidence)
        );
        let Err(error) = self.slurm().cancel(&action.job.shown_id().to_string()) else {
            return self.finish(id, CANCELLED, Some(&mail));
        };
        let outcome = format!("not confirmed, since scancel reported: {error:#}");
        tracing::warn!("the cancellation of job {} is {outcome}", action.job.shown_id());
        self.finish(id, &outcome, None)
    }

    fn finish(&self, id: ActionId, outcome: &str, mail: Option<&Email>) -> Result<()> {
        self.store.write(|| self.store.finish_action(id, Some(outcome), mail, self.now()))
    }

    /// `scancel` can time out and still take effect, and this service can stop before it has noted
    /// the outcome. The run's recorded end settles both, and then its owner is told.
    pub(super) fn confirm_cancellations(&self) -> Result<()> {
        for (id, action) in self.store.unconfirmed_cancellations(self.now() - Millis::DAY)? {
            let filter =
                RunFilter { jobs: vec![JobId::Plain(action.job.raw_id)], ..RunFilter::default() };
            let runs = self.in_one_snapshot(|_| self.store.runs(&filter, &Visibility::All))?;
            let took_effect = runs.iter().any(|run| {
                run.cluster == action.cluster
                    && run.job.may_be(&action.job)
                    && run.job.state == Some(JobState::Cancelled)
                    && run.job.slurm_end.is_some_and(|end| end - action.at <= TAKES_EFFECT)
            });
            if took_effect {
                self.finish(id, CANCELLED, Some(&self.cancellation_mail(&action)?))?;
            }
        }
        Ok(())
    }
}
