//! Does what was decided, and keeps the record of it.

use anyhow::Result;

use super::Suspect;
use super::gather::Readings;
use crate::config::Idle;
use crate::model::{
    Act, ActId, ActKind, JobId, Letter, Millis, Run, RunFilter, State, UnixMs, Visible,
};
use crate::policy::idle::{Doubt, Warning};
use crate::render::inert;
use crate::scheduler::Duties;

const CANCELLED: &str = "cancelled";
/// If storing a cancellation takes longer than this, its readings are no longer fresh.
const STORING_DEADLINE: Millis = Millis::seconds(3);
/// A job that Slurm cancels later than this after our `scancel` was cancelled by someone else.
const TAKES_EFFECT: Millis = Millis::seconds(300);

/// A run's acts, oldest first, each with when its mail was sent.
pub(super) struct PastActs(Vec<(Act, Option<UnixMs>)>);

impl PastActs {
    /// The warning that still holds.
    pub fn warning(&self, settings: &Idle, now: UnixMs) -> Option<Warning> {
        // A job that was found stopped could not heed its warning, so it gets another.
        let was_stopped = |act: &Act| act.reason.as_deref() == Some(Doubt::NOT_RUNNING);
        let mut since_stop = self.0.iter().rev().take_while(|(act, _)| !was_stopped(act));
        let (warning, sent) = since_stop.find(|(act, _)| act.kind == ActKind::Warning)?;
        // A warning under other rules promised something else.
        if warning.grace != settings.grace() {
            return None;
        }
        Some(Warning { age: now - warning.at, sent_age: sent.map(|sent| now - sent) })
    }
}

impl Duties<'_> {
    pub(super) fn past_acts(&self, run: &Run) -> Result<PastActs> {
        Ok(PastActs(self.store.acts_of_run(run)?))
    }

    /// Applies the limit for each round. A cancellation that failed is tried again after an hour.
    pub(super) fn may_cancel(&self, past: &PastActs) -> Result<bool> {
        let now = self.now();
        let general = &self.config.idle.general;
        let was_tried = past
            .0
            .iter()
            .any(|(act, _)| act.kind == ActKind::Cancellation && now - act.at < Millis::HOUR);
        let this_round = self.store.cancellations_since(now - general.interval)?;
        Ok(!was_tried && this_round < general.most_cancellations)
    }

    fn new_act(&self, kind: ActKind, suspect: &Suspect, readings: &Readings) -> Act {
        let settings = &suspect.rules.settings;
        let limit = |time: Option<Millis>| time.map_or("never".to_owned(), Millis::words);
        Act {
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
    fn record(&self, suspect: &Suspect, act: &Act, mail: Option<&Letter>) -> Result<Option<ActId>> {
        self.store.write(|| {
            let past = self.past_acts(suspect.run)?;
            if past.0.len() != suspect.past.0.len()
                || (act.kind == ActKind::Cancellation && !self.may_cancel(&past)?)
            {
                return Ok(None);
            }
            let id = self.store.add_act(act)?;
            self.store.finish_act(id, act.outcome.as_deref(), mail, act.at)?;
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
        let newest_first = suspect.past.0.iter().rev().map(|(act, _)| act);
        let mut spares = newest_first.take_while(|act| act.kind == ActKind::Spared);
        let is_recorded = spares.any(|act| {
            // Each round works out `since` again, with a slightly different result.
            let is_same_stretch = readings.zero_since - act.since < Millis::seconds(60)
                || act.at >= readings.zero_since;
            act.reason.as_deref() == Some(doubt.code()) && is_same_stretch
        });
        if is_recorded {
            return Ok(());
        }
        let act = Act {
            reason: Some(doubt.code().to_owned()),
            outcome: Some(doubt.to_string()),
            ..self.new_act(ActKind::Spared, suspect, readings)
        };
        if self.record(suspect, &act, None)?.is_some() {
            tracing::info!("job {} is spared: {}", act.job.shown_id(), inert(&doubt.to_string()));
        }
        Ok(())
    }

    pub(super) fn warn(&self, suspect: &Suspect, readings: &Readings) -> Result<()> {
        let act = self.new_act(ActKind::Warning, suspect, readings);
        let Ok(owner) = self.owner_address(&act) else {
            return self.spare(suspect, readings, &Doubt::NoAddress);
        };
        let mail = self.warning_mail(&act, &suspect.rules.settings, &owner)?;
        if self.record(suspect, &act, Some(&mail))?.is_some() {
            tracing::info!("warning of job {}: {}", act.job.shown_id(), inert(&act.evidence));
        }
        Ok(())
    }

    pub(super) fn cancel(&self, suspect: &Suspect, readings: &Readings) -> Result<()> {
        let act = self.new_act(ActKind::Cancellation, suspect, readings);
        let mail = self.cancellation_mail(&act)?;
        let Some(id) = self.record(suspect, &act, None)? else { return Ok(()) };
        if self.now() - act.at > STORING_DEADLINE {
            return self.store.write(|| self.store.withdraw_act(id));
        }
        tracing::info!("cancellation of job {}: {}", act.job.shown_id(), inert(&act.evidence));
        let Err(error) = self.slurm().cancel(&act.job.shown_id().to_string()) else {
            return self.finish(id, CANCELLED, Some(&mail));
        };
        let outcome = format!("not confirmed, since scancel reported: {error:#}");
        tracing::warn!("the cancellation of job {} is {outcome}", act.job.shown_id());
        self.finish(id, &outcome, None)
    }

    fn finish(&self, id: ActId, outcome: &str, mail: Option<&Letter>) -> Result<()> {
        self.store.write(|| self.store.finish_act(id, Some(outcome), mail, self.now()))
    }

    /// `scancel` can time out and still take effect, and this service can stop before it has noted
    /// the outcome. The run's recorded end settles both, and then its owner is told.
    pub(super) fn confirm_cancellations(&self) -> Result<()> {
        for (id, act) in self.store.unconfirmed_cancellations(self.now() - Millis::DAY)? {
            let filter =
                RunFilter { jobs: vec![JobId::Plain(act.job.raw_id)], ..RunFilter::default() };
            let runs = self.in_one_snapshot(|_| self.store.runs(&filter, &Visible::All))?;
            let took_effect = runs.iter().any(|run| {
                run.cluster == act.cluster
                    && run.job.may_be(&act.job)
                    && run.job.state == Some(State::Cancelled)
                    && run.job.slurm_end.is_some_and(|end| end - act.at <= TAKES_EFFECT)
            });
            if took_effect {
                self.finish(id, CANCELLED, Some(&self.cancellation_mail(&act)?))?;
            }
        }
        Ok(())
    }
}
