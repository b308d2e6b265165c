//! Records each stall of a running job once, and warns its owner if the site wants that.
//! It never calls Slurm.

use anyhow::{Context, Result};

use crate::model::action::{ActionKind, PolicyAction};
use crate::model::email::Email;
use crate::model::query::RunFilter;
use crate::model::{Run, Stall, Visibility};
use crate::policy::idle::{Doubt, StallNotice, is_stall_recorded, stall_notice};
use crate::query::idle;
use crate::render::escape_control;
use crate::scheduler::Tasks;

impl Tasks<'_> {
    pub(in crate::scheduler) fn record_stalls(&self) -> Result<()> {
        let filter = RunFilter { open_only: true, ..RunFilter::default() };
        let runs = self.in_one_snapshot(|_| self.store.runs(&filter, &Visibility::All))?;
        let mut outcome = Ok(());
        // Without Slurm's StartTime a run has no key under which an action could be stored.
        for run in runs.iter().filter(|run| run.job.slurm_start.is_some()) {
            if let Some(stall) = run.ongoing_stall() {
                let recorded = self.record_stall(run, stall);
                outcome =
                    outcome.and(recorded.with_context(|| format!("job {}", run.job.shown_id())));
            }
        }
        outcome
    }

    fn record_stall(&self, run: &Run, stall: &Stall) -> Result<()> {
        if self.has_recorded_stall(run, stall)? {
            return Ok(());
        }
        let action = PolicyAction {
            at: self.now(),
            kind: ActionKind::Stall,
            cluster: run.cluster.clone(),
            job: run.job.clone(),
            since: stall.span.start,
            evidence: stall.evidence(),
            grace: None,
            reason: None,
            outcome: None,
            // The stall is a fact, also where the idle policy makes a dry run.
            is_dry_run: false,
            aftermath: None,
        };
        let (outcome, email) = self.notice_to_owner(run, &action)?;
        self.store.write(|| {
            // Another collector may have recorded it meanwhile.
            if self.has_recorded_stall(run, stall)? {
                return Ok(());
            }
            let id = self.store.add_action(&action)?;
            self.store.finish_action(id, outcome.as_deref(), email.as_ref(), action.at)?;
            let evidence = escape_control(&action.evidence);
            tracing::info!("job {} is stalled: {evidence}", action.job.shown_id());
            Ok(())
        })
    }

    fn has_recorded_stall(&self, run: &Run, stall: &Stall) -> Result<bool> {
        let shortest_stall = self.config.findings.of(run.job.partition.as_deref()).stalled;
        let past = self.store.actions_of_run(run)?;
        let actions = past.iter().map(|(action, _)| action);
        Ok(is_stall_recorded(actions, stall.span.start, shortest_stall))
    }

    /// Gives either the outcome that says why the owner gets no email, or the email.
    fn notice_to_owner(
        &self,
        run: &Run,
        action: &PolicyAction,
    ) -> Result<(Option<String>, Option<Email>)> {
        let rules = idle::rules(self.config.idle.of(run.job.partition.as_deref()))?;
        let notice = stall_notice(&rules, &run.job, &idle::nodes_of(run));
        let outcome = match (notice, self.owner_address(action)) {
            (StallNotice::Off, _) => "not mailed: `warn_stalled` is off".to_owned(),
            (StallNotice::Exempt, _) => "not mailed: the job is exempt".to_owned(),
            (_, Err(_)) => format!("not mailed: {}", Doubt::NoAddress),
            (StallNotice::DryRun, Ok(owner)) => {
                format!("dry run: would have mailed {}", owner.email)
            }
            (StallNotice::Email, Ok(owner)) => {
                return Ok((None, Some(self.stall_email(action, &owner)?)));
            }
        };
        Ok((Some(outcome), None))
    }
}
