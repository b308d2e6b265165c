//! The idle policy. Each act is stored with its evidence before it is done.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Duties;
use crate::api::{LiveQuestion, LiveRun, is_exempt};
use crate::clock;
use crate::config::Idle;
use crate::findings::idle::due;
use crate::model::{Act, ActKind, Letter, Millis, NodeReport, Scope, State, UnixMs};
use crate::output::{Cell, inert};
use crate::slurm::{Client, QueueFilter, hostlist};

/// One batch's interval, and time to send it.
const OLDEST_READING: Millis = Millis::seconds(40);
const SLURM_DEADLINE: Duration = Duration::from_secs(15);

/// For how long all of a run's GPUs have been at 0%, with each node's word on it. None if any of
/// its nodes has no fresh measurement, or may be measuring the wrong GPUs.
fn evidence(LiveRun { run, recent }: &LiveRun, reports: &[NodeReport]) -> Option<(Millis, String)> {
    let nodes = hostlist::expand(run.job.nodes.as_deref()?).ok()?;
    let zero_for = recent
        .iter()
        .map(|node| node.zero_for)
        .min()?
        .filter(|_| recent.len() == nodes.len() && run.job.slurm_start.is_some())?;
    let mut lines = Vec::new();
    for node in &nodes {
        let report = reports.iter().find(|report| {
            report.node == *node && report.cluster == run.cluster && report.age <= OLDEST_READING
        })?;
        let status = report.status.as_ref()?;
        status.zero_for(run.job.raw_id)?;
        for gpu in status
            .devices()
            .filter(|gpu| gpu.holders.iter().any(|holder| holder.raw_id == run.job.raw_id))
        {
            if gpu
                .holders
                .iter()
                .any(|holder| holder.raw_id == run.job.raw_id && holder.is_in_doubt)
            {
                return None;
            }
            let (uuid, age) = (gpu.uuid.as_ref().map_or("", |uuid| &uuid.0), report.age.words());
            lines.push(format!(
                "{node} GPU {} ({uuid}) at 0% for {}, as of {age} ago",
                gpu.label(),
                gpu.zero_for?.words()
            ));
        }
    }
    Some((zero_for, lines.join("; ")))
}

impl Duties<'_> {
    pub(super) fn idle_round(&self) -> Result<()> {
        if self.config.idle.all().all(|rules| rules.warn_after.is_none()) {
            return Ok(());
        }
        ensure!(
            self.cluster.is_some() || self.health.is_some(),
            "this host has no slurm.conf, so it cannot tell which cluster is its own"
        );
        let scope =
            Scope { clusters: self.cluster.into_iter().cloned().collect(), ..Scope::default() };
        let (live, began) = (self.ask(&LiveQuestion { scope })?.answer, clock::boot());
        let mut idle: Vec<_> = live
            .runs
            .iter()
            .filter_map(|each| Some((evidence(each, &live.nodes)?, &each.run)))
            .collect();
        idle.sort_by_key(|((zero_for, _), _)| std::cmp::Reverse(*zero_for));
        let (now, mut outcome) = (self.now(), Ok(()));
        for ((zero_for, readings), run) in idle {
            let rules = self.config.idle.of(run.job.partition.as_deref());
            // After a slow controller, what was read is no longer fresh.
            if rules.warn_after.is_none_or(|after| zero_for < after)
                || is_exempt(rules, run)
                || clock::boot() - began > Millis::seconds(10)
            {
                continue;
            }
            let limit = |time: Option<Millis>| time.map_or("never".to_owned(), Millis::words);
            let evidence = format!(
                "{readings}. The rule: warn after {}, cancel after {}",
                limit(rules.warn_after),
                limit(rules.cancel_after)
            );
            let act = Act {
                at: now,
                kind: ActKind::Warning,
                cluster: run.cluster.clone(),
                job: run.job.clone(),
                since: now - zero_for,
                evidence,
                grace: rules.grace(),
                outcome: None,
            };
            outcome = outcome
                .and(self.act(act, rules).with_context(|| format!("job {}", run.job.shown_id())));
        }
        outcome
    }

    fn due(&self, act: &Act, rules: &Idle) -> Result<Option<ActKind>> {
        let general = &self.config.idle.general;
        // A warning under other rules promised something else.
        let warned = self
            .store
            .last_act(act, ActKind::Warning)?
            .filter(|(warning, _)| warning.grace == act.grace);
        let kind = due(
            rules,
            &act.job,
            act.since,
            warned.map(|(warning, mailed)| (warning.at, mailed)),
            act.at,
        );
        if kind != Some(ActKind::Cancellation) {
            return Ok(kind);
        }
        // One that failed is tried again, but not in every round.
        let was_tried = self
            .store
            .last_act(act, ActKind::Cancellation)?
            .is_some_and(|(tried, _)| act.at - tried.at < Millis::HOUR);
        let has_room =
            self.store.cancellations_since(act.at - general.interval)? < general.most_cancellations;
        Ok(kind.filter(|_| has_room && !was_tried))
    }

    fn act(&self, mut act: Act, rules: &Idle) -> Result<()> {
        let Some(kind) = self.due(&act, rules)? else { return Ok(()) };
        act.kind = kind;
        let client = Client::new(&self.config.slurm, SLURM_DEADLINE);
        let listed =
            client.queue(&QueueFilter { jobs: vec![act.job.raw_id], ..QueueFilter::default() })?;
        let key = |job: &crate::model::Job| {
            (
                job.raw_id,
                job.slurm_start,
                job.uid,
                job.nodes.clone(),
                job.partition.clone(),
                job.qos.clone(),
                job.account.clone(),
            )
        };
        let Some(current) = listed.iter().find(|queued| {
            key(&queued.job) == key(&act.job) && queued.job.state == Some(State::Running)
        }) else {
            return Ok(());
        };

        let letter = self.letter(&act, rules)?;
        let id = self.store.write(|| {
            if self.due(&act, rules)? != Some(kind) {
                return Ok(None);
            }
            let id = self.store.add_act(&act)?;
            self.store
                .finish_act(id, None, Some(&letter).filter(|_| kind == ActKind::Warning), act.at)
                .map(|()| Some(id))
        })?;
        let Some(id) = id else { return Ok(()) };
        tracing::info!("{} of job {}: {}", kind.word(), act.job.shown_id(), inert(&act.evidence));
        if kind == ActKind::Cancellation {
            let failure = client
                .cancel(&current.shown_id)
                .err()
                .map(|error| format!("scancel failed: {error:#}"));
            let (outcome, letter) =
                failure.as_deref().map_or(("cancelled", Some(&letter)), |failure| (failure, None));
            self.store.write(|| self.store.finish_act(id, Some(outcome), letter, self.now()))?;
        }
        Ok(())
    }

    fn letter(&self, act: &Act, rules: &Idle) -> Result<Letter> {
        let (id, time) =
            (act.job.shown_id(), |at: UnixMs| Cell::Instant(at).human(self.config.timezone));
        let name = inert(act.job.name.as_deref().unwrap_or_default());
        let grace =
            act.grace.zip(rules.cancel_after).map(|times| [times.0, times.1].map(Millis::words));
        let (subject, what) = match (act.kind, grace) {
            (ActKind::Cancellation, _) => (
                "was cancelled: its GPUs were idle",
                "It has been cancelled, so that others can use them.".to_owned(),
            ),
            (_, Some([grace, limit])) => (
                "is not using its GPUs",
                format!(
                    "If they stay idle, it will be cancelled in {grace}. This warning holds for a day: should they \
                     work and then be idle for {limit}, it will be cancelled then. To end it now: scancel {id}"
                ),
            ),
            (_, None) => {
                ("is not using its GPUs", format!("If you no longer need them: scancel {id}"))
            }
        };
        let text = format!(
            "Your job {id} ({name}) on {} has had all its GPUs at 0% since {}.\n\n{what}\n\n{}\n\nFor more: sgpu job {id}\n",
            act.cluster,
            time(act.since),
            act.evidence.replace("; ", "\n").replace(". The rule", "\nThe rule"),
        );
        let to =
            self.mailer.address_of(act.job.user.as_deref().context("its user has no name")?)?;
        self.mailer.write(&to, &format!("Job {id} ({name}) {subject}"), &text, &[])
    }
}
