//! The live idle policy. It gathers the evidence that `policy::idle::decide` asks for, and acts
//! on the verdict. Each action is stored with its evidence before it is carried out.

mod actions;
mod emails;
mod gather;
mod stalls;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Tasks;
use crate::model::action::ActionKind;
use crate::model::query::{LiveQuery, Scope};
use crate::model::{BootMs, Millis, Portion, Run, RunId, UnixMs};
use crate::policy::idle::{
    Decision, Doubt, IdleRules, IdleVerdict, PastActions, SlurmView, decide, may_be_due,
    next_action, suspects,
};
use crate::query::idle;
use crate::slurm::{QueueFilter, SlurmClient};
use crate::sys::clock;
use gather::RunReadings;

const SLURM_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a cancellation waits for a fresh reading, beyond the nodes' next regular report.
const FRESH_READING_TIMEOUT: Millis = Millis::seconds(30);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const POSTPONE_BY: Millis = Millis::seconds(600);

/// The runs for which no fresh reading came. Waiting for them in every round would hold up the
/// other tasks.
#[derive(Default)]
pub(super) struct PostponedRuns(RefCell<BTreeMap<RunId, BootMs>>);

impl PostponedRuns {
    fn add(&self, run: RunId) {
        self.0.borrow_mut().insert(run, clock::boot() + POSTPONE_BY);
    }

    fn contains(&self, run: RunId) -> bool {
        let mut runs = self.0.borrow_mut();
        runs.retain(|_, until| clock::boot() < *until);
        runs.contains_key(&run)
    }
}

/// A run whose GPUs seem to be idle.
struct Suspect<'a> {
    run: &'a Run,
    rules: IdleRules,
    nodes: Vec<String>,
    past: PastActions,
}

/// This error ends a round, because every further job would wait just as long for Slurm.
#[derive(Debug, thiserror::Error)]
#[error("cannot ask Slurm")]
struct SlurmSilent;

impl Tasks<'_> {
    pub(super) fn has_idle_policy(&self) -> bool {
        self.config.idle.all().any(|settings| settings.warn_after.is_some())
    }

    pub(super) fn run_idle_round(&self) -> Result<()> {
        if !self.has_idle_policy() {
            return Ok(());
        }
        let cluster = self.collector_cluster();
        ensure!(
            cluster.is_some() || self.is_daemon(),
            "this host has no slurm.conf, so it cannot tell which cluster is its own: \
             give it the cluster's slurm.conf, or set `cluster` in sgpu's config"
        );
        let mut outcome = self.confirm_cancellations();
        let scope = Scope { clusters: cluster.into_iter().collect(), ..Scope::default() };
        let live = self.query(&LiveQuery { scope })?.answer;
        for (zero_for, run) in suspects(&live) {
            match self
                .consider(run, zero_for)
                .with_context(|| format!("job {}", run.job.shown_id()))
            {
                Err(error) if error.is::<SlurmSilent>() => return Err(error),
                result => outcome = outcome.and(result),
            }
        }
        outcome
    }

    /// Skips a run for which no action can be due, without reading its samples. Any other run
    /// gets a full decision.
    fn consider(&self, run: &Run, zero_for: Millis) -> Result<()> {
        let settings = self.config.idle.of(run.job.partition.as_deref());
        let log_skip = |reason: &str| {
            let job = run.job.shown_id();
            if zero_for < Millis::SECOND {
                tracing::debug!("job {job}: {reason} (it is not idle)");
            } else {
                tracing::debug!("job {job}: {reason} (at 0% for {})", zero_for.to_text());
            }
        };
        if !may_be_due(settings, &run.job, zero_for) {
            log_skip("no action is due");
            return Ok(());
        }
        let suspect = Suspect {
            run,
            rules: idle::rules(settings)?,
            nodes: idle::nodes_of(run),
            past: self.past_actions(run)?,
        };
        let due = next_action(settings, zero_for, suspect.past.warning(settings, self.now()));
        match due {
            _ if suspect.past.has_ended_in_dry_run(settings) => {
                log_skip("this dry run would already have cancelled it")
            }
            None => log_skip("already warned, but not due to be cancelled"),
            Some(_) if suspect.rules.exempts(&run.job, suspect.nodes.iter()) => log_skip("exempt"),
            Some(_) if self.postponed.contains(run.id) => {
                log_skip("postponed, because no fresh reading came last time")
            }
            Some((ActionKind::Cancellation, _)) if !self.may_cancel(&suspect)? => {
                log_skip("its cancellation must wait for a later round")
            }
            Some(_) => return self.decide_and_act(&suspect),
        }
        Ok(())
    }

    /// Calls `decide` until it gives a final verdict, fetching whatever it asks for in between.
    fn decide_and_act(&self, suspect: &Suspect) -> Result<()> {
        let job = suspect.run.job.shown_id();
        let timeout = self.config.collector.interval + FRESH_READING_TIMEOUT;
        let mut deadline = clock::boot() + timeout;
        let mut slurm: Option<(SlurmView, BootMs)> = None;
        let mut decided: Option<UnixMs> = None;
        loop {
            let Some(readings) = self.read(suspect)? else {
                tracing::debug!(
                    "job {job}: no action, because it has ended or changed, or is not measured"
                );
                return Ok(());
            };
            let mut evidence = readings.evidence();
            evidence.warning = suspect.past.warning(&suspect.rules.settings, self.now());
            evidence.decision = decided.map(|at| Decision { at, now: self.now() });
            evidence.slurm = slurm
                .clone()
                .map(|(view, answered)| SlurmView { age: clock::boot() - answered, ..view });
            let verdict = decide(&suspect.rules, &evidence);
            tracing::debug!("job {job}: the idle policy's verdict is {verdict:?}");
            match verdict {
                IdleVerdict::Leave => return Ok(()),
                IdleVerdict::Spare(doubt) => return self.spare(suspect, &readings, &doubt),
                IdleVerdict::Warn => return self.warn(suspect, &readings),
                IdleVerdict::Cancel => return self.cancel(suspect, &readings),
                IdleVerdict::AskSlurm | IdleVerdict::ReadAgain if clock::boot() > deadline => {
                    self.postponed.add(suspect.run.id);
                    return self.spare(suspect, &readings, &Doubt::NoFreshReading);
                }
                IdleVerdict::AskSlurm => {
                    slurm = Some((self.ask_slurm(suspect, &readings)?, clock::boot()));
                }
                IdleVerdict::ReadAgain if decided.is_some() => std::thread::sleep(POLL_INTERVAL),
                IdleVerdict::ReadAgain => {
                    decided = Some(self.now().max(readings.live.latest_node_time));
                    deadline = clock::boot() + timeout;
                    if !self.is_daemon() {
                        let until = self.now() + timeout;
                        self.store.want_fresh_readings(
                            &suspect.run.cluster,
                            &suspect.nodes,
                            until,
                        )?;
                    }
                }
            }
        }
    }

    fn slurm(&self) -> SlurmClient {
        SlurmClient::new(&self.config.slurm, SLURM_TIMEOUT)
    }

    fn ask_slurm(&self, suspect: &Suspect, readings: &RunReadings) -> Result<SlurmView> {
        let id = suspect.run.job.raw_id;
        let listed = self.slurm().queue(&QueueFilter { jobs: vec![id], ..QueueFilter::default() });
        let listed = match listed {
            Ok(listed) => listed,
            Err(error) => {
                self.spare(suspect, readings, &Doubt::SlurmSilent)?;
                return Err(error.context(SlurmSilent));
            }
        };
        let row = listed.into_iter().find(|row| row.job.raw_id == id);
        Ok(SlurmView {
            state: row.as_ref().map(|row| row.shown_state.clone()).unwrap_or_default(),
            has_part_of_gpu: row.as_ref().is_some_and(|row| row.portion != Portion::Whole),
            job: row.map(|row| row.job),
            age: Millis::ZERO,
        })
    }
}
