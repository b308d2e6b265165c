//! The live idle policy. It gathers the evidence that `findings::idle::decide` asks for, and does
//! what that says. Each act is stored with its evidence before it is done.

mod actions;
mod emails;
mod gather;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Duties;
use crate::model::action::ActionKind;
use crate::model::query::{LiveQuery, Scope};
use crate::model::{BootMs, Millis, Portion, Run, RunId, UnixMs};
use crate::policy::idle::{Decision, Doubt, Rules, SlurmView, Verdict, decide, next_step};
use crate::query::idle;
use crate::slurm::{QueueFilter, SlurmClient};
use crate::sys::clock;
use actions::PastActs;
use gather::Readings;

const SLURM_DEADLINE: Duration = Duration::from_secs(15);
/// How long a cancellation waits for a fresh reading, beyond the nodes' next regular report.
const TIMEOUT: Millis = Millis::seconds(30);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
const POSTPONE_BY: Millis = Millis::seconds(600);

/// The runs for which no fresh reading came. Waiting for them in every round would hold up the
/// other duties.
#[derive(Default)]
pub(super) struct Postponed(RefCell<BTreeMap<RunId, BootMs>>);

impl Postponed {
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
    rules: Rules,
    nodes: Vec<String>,
    past: PastActs,
}

/// Ends a round, since each further job would wait for Slurm as long.
#[derive(Debug, thiserror::Error)]
#[error("cannot ask Slurm")]
struct SlurmSilent;

impl Duties<'_> {
    pub(super) fn has_idle_policy(&self) -> bool {
        self.config.idle.all().any(|settings| settings.warn_after.is_some())
    }

    pub(super) fn idle_round(&self) -> Result<()> {
        if !self.has_idle_policy() {
            return Ok(());
        }
        let cluster = self.collectors_cluster();
        ensure!(
            cluster.is_some() || self.health.is_some(),
            "this host has no slurm.conf, so it cannot tell which cluster is its own"
        );
        let mut outcome = self.confirm_cancellations();
        let scope = Scope { clusters: cluster.into_iter().collect(), ..Scope::default() };
        let live = self.ask(&LiveQuery { scope })?.answer;
        let mut suspects = crate::policy::idle::suspects(&live);
        suspects.sort_by_key(|(zero_for, _)| std::cmp::Reverse(*zero_for));
        for (zero_for, run) in suspects {
            match self
                .consider(run, zero_for)
                .with_context(|| format!("job {}", run.job.shown_id()))
            {
                Err(error) if error.is::<SlurmSilent>() => return Err(error),
                considered => outcome = outcome.and(considered),
            }
        }
        outcome
    }

    /// Passes over the runs for which nothing can be due, without reading their samples.
    fn consider(&self, run: &Run, zero_for: Millis) -> Result<()> {
        let settings = self.config.idle.of(run.job.partition.as_deref());
        // Without Slurm's StartTime a run has no key, under which an act could be stored.
        if settings.warn_after.is_none_or(|after| zero_for < after) || run.job.slurm_start.is_none()
        {
            return Ok(());
        }
        let suspect = Suspect {
            run,
            rules: idle::rules(settings)?,
            nodes: idle::nodes_of(run),
            past: self.past_actions(run)?,
        };
        let step = next_step(settings, zero_for, suspect.past.warning(settings, self.now()));
        let Some((kind, _)) = step else { return Ok(()) };
        if suspect.rules.exempts(&run.job, suspect.nodes.iter())
            || self.postponed.contains(run.id)
            || (kind == ActionKind::Cancellation && !self.may_cancel(&suspect.past)?)
        {
            return Ok(());
        }
        self.judge(&suspect)
    }

    fn judge(&self, suspect: &Suspect) -> Result<()> {
        let patience = self.config.collector.interval + TIMEOUT;
        let mut give_up = clock::boot() + patience;
        let mut slurm: Option<(SlurmView, BootMs)> = None;
        let mut decided: Option<UnixMs> = None;
        loop {
            let Some(readings) = self.read(suspect)? else { return Ok(()) };
            let mut evidence = readings.evidence();
            evidence.warning = suspect.past.warning(&suspect.rules.settings, self.now());
            evidence.decision = decided.map(|at| Decision { at, now: self.now() });
            evidence.slurm = slurm
                .clone()
                .map(|(view, answered)| SlurmView { age: clock::boot() - answered, ..view });
            match decide(&suspect.rules, &evidence) {
                Verdict::Leave => return Ok(()),
                Verdict::Spare(doubt) => return self.spare(suspect, &readings, &doubt),
                Verdict::Warn => return self.warn(suspect, &readings),
                Verdict::Cancel => return self.cancel(suspect, &readings),
                Verdict::AskSlurm | Verdict::ReadAgain if clock::boot() > give_up => {
                    self.postponed.add(suspect.run.id);
                    return self.spare(suspect, &readings, &Doubt::NoFreshReading);
                }
                Verdict::AskSlurm => {
                    slurm = Some((self.ask_slurm(suspect, &readings)?, clock::boot()));
                }
                Verdict::ReadAgain if decided.is_some() => std::thread::sleep(BETWEEN_LOOKS),
                Verdict::ReadAgain => {
                    decided = Some(self.now().max(readings.latest_node_time));
                    give_up = clock::boot() + patience;
                    if self.health.is_none() {
                        let until = self.now() + patience;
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
        SlurmClient::new(&self.config.slurm, SLURM_DEADLINE)
    }

    fn ask_slurm(&self, suspect: &Suspect, readings: &Readings) -> Result<SlurmView> {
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
