//! Warns, cancels or spares a job as was decided, and records each action.

use anyhow::Result;

use super::Suspect;
use super::gather::RunReadings;
use crate::model::action::{ActionId, ActionKind, PolicyAction};
use crate::model::email::Email;
use crate::model::query::RunFilter;
use crate::model::{JobId, Millis, Run, Visibility};
use crate::policy::idle::{Doubt, PastActions, was_cancelled_by};
use crate::render::escape_control;
use crate::scheduler::Tasks;

const CANCELLED: &str = "cancelled";
/// If storing a cancellation takes longer than this, its readings are no longer fresh.
const MAX_STORING_TIME: Millis = Millis::seconds(3);

impl Tasks<'_> {
    pub(super) fn past_actions(&self, run: &Run) -> Result<PastActions> {
        Ok(PastActions::new(self.store.actions_of_run(run)?))
    }

    /// False if this round has reached its limit, or the run's cancellation was tried recently.
    /// A dry run in one partition does not use up the limit of those that really cancel.
    pub(super) fn may_cancel(&self, suspect: &Suspect) -> Result<bool> {
        let now = self.now();
        let general = &self.config.idle.general;
        let mut this_round = self.store.cancellations_since(now - general.interval)?;
        this_round.retain(|action| action.is_dry_run == suspect.rules.settings.dry_run);
        Ok(!suspect.past.has_recent_cancellation(now)
            && this_round.len() < general.most_cancellations as usize)
    }

    fn new_action(
        &self,
        kind: ActionKind,
        suspect: &Suspect,
        readings: &RunReadings,
    ) -> PolicyAction {
        let settings = &suspect.rules.settings;
        let limit = |time: Option<Millis>| time.map_or("never".to_owned(), Millis::to_text);
        PolicyAction {
            at: self.now(),
            kind,
            cluster: suspect.run.cluster.clone(),
            job: readings.job.clone(),
            since: readings.live.zero_since,
            evidence: format!(
                "{}. The rule: warn after {}, cancel after {}",
                readings.live.gpu_summaries.join("; "),
                limit(settings.warn_after),
                limit(settings.cancel_after)
            ),
            grace: settings.grace(),
            reason: None,
            outcome: None,
            is_dry_run: settings.dry_run,
            aftermath: None,
        }
    }

    /// Stores an action. Returns None, and stores nothing, if another collector has acted meanwhile.
    fn record(
        &self,
        suspect: &Suspect,
        action: &PolicyAction,
        email: Option<&Email>,
    ) -> Result<Option<ActionId>> {
        self.store.write(|| {
            if self.past_actions(suspect.run)?.count() != suspect.past.count()
                || (action.kind == ActionKind::Cancellation && !self.may_cancel(suspect)?)
            {
                tracing::debug!("job {}: another collector acted first", action.job.shown_id());
                return Ok(None);
            }
            let id = self.store.add_action(action)?;
            self.store.finish_action(id, action.outcome.as_deref(), email, action.at)?;
            Ok(Some(id))
        })
    }

    /// Records why a job is spared, unless that reason is already recorded.
    pub(super) fn spare(
        &self,
        suspect: &Suspect,
        readings: &RunReadings,
        doubt: &Doubt,
    ) -> Result<()> {
        let job = readings.job.shown_id();
        tracing::debug!("job {job}: spared, because {}", escape_control(&doubt.to_string()));
        if suspect.past.has_recorded(doubt, readings.live.zero_since) {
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

    pub(super) fn warn(&self, suspect: &Suspect, readings: &RunReadings) -> Result<()> {
        let action = self.new_action(ActionKind::Warning, suspect, readings);
        let owner = match self.owner_address(&action) {
            Ok(owner) => owner,
            Err(error) => {
                tracing::debug!("job {}: {error:#}", action.job.shown_id());
                return self.spare(suspect, readings, &Doubt::NoAddress);
            }
        };
        if action.is_dry_run {
            let outcome = format!("dry run: would have mailed {}", owner.email);
            return self.record_dry_run(suspect, action, outcome);
        }
        let email = self.warning_email(&action, &suspect.rules.settings, &owner)?;
        if self.record(suspect, &action, Some(&email))?.is_some() {
            tracing::info!(
                "warning of job {}: {}",
                action.job.shown_id(),
                escape_control(&action.evidence)
            );
        }
        Ok(())
    }

    pub(super) fn cancel(&self, suspect: &Suspect, readings: &RunReadings) -> Result<()> {
        let action = self.new_action(ActionKind::Cancellation, suspect, readings);
        if action.is_dry_run {
            let outcome = "dry run: would have been cancelled".to_owned();
            return self.record_dry_run(suspect, action, outcome);
        }
        let email = self.cancellation_email(&action)?;
        let Some(id) = self.record(suspect, &action, None)? else { return Ok(()) };
        if self.now() - action.at > MAX_STORING_TIME {
            tracing::debug!(
                "job {}: not cancelled, because storing the action took too long",
                action.job.shown_id()
            );
            return self.store.write(|| self.store.withdraw_action(id));
        }
        tracing::info!(
            "cancellation of job {}: {}",
            action.job.shown_id(),
            escape_control(&action.evidence)
        );
        let Err(error) = self.slurm().cancel(&action.job.shown_id().to_string()) else {
            return self.finish(id, CANCELLED, Some(&email));
        };
        let outcome = format!("not confirmed, since scancel reported: {error:#}");
        tracing::warn!("the cancellation of job {} is {outcome}", action.job.shown_id());
        self.finish(id, &outcome, None)
    }

    fn record_dry_run(
        &self,
        suspect: &Suspect,
        action: PolicyAction,
        outcome: String,
    ) -> Result<()> {
        let line = format!("job {}: {outcome}: {}", action.job.shown_id(), action.evidence);
        if self.record(suspect, &PolicyAction { outcome: Some(outcome), ..action }, None)?.is_some()
        {
            tracing::info!("{}", escape_control(&line));
        }
        Ok(())
    }

    fn finish(&self, id: ActionId, outcome: &str, email: Option<&Email>) -> Result<()> {
        self.store.write(|| self.store.finish_action(id, Some(outcome), email, self.now()))
    }

    /// `scancel` can time out and still take effect, and this service can stop before it has stored
    /// the outcome. In both cases the run's recorded end shows what happened, and its owner is
    /// then emailed.
    pub(super) fn confirm_cancellations(&self) -> Result<()> {
        for (id, action) in self.store.unconfirmed_cancellations(self.now() - Millis::DAY)? {
            let filter =
                RunFilter { jobs: vec![JobId::Plain(action.job.raw_id)], ..RunFilter::default() };
            let runs = self.in_one_snapshot(|_| self.store.runs(&filter, &Visibility::All))?;
            if runs.iter().any(|run| was_cancelled_by(run, &action)) {
                self.finish(id, CANCELLED, Some(&self.cancellation_email(&action)?))?;
            }
        }
        Ok(())
    }
}
