//! The running jobs that hold GPUs at 0% now, and those that are stalled.

use std::cmp::Reverse;

use anyhow::{Result, ensure};

use super::queue::could_run_on;
use super::snapshot::{self, ClusterSelection, ClusterState};
use crate::config::Config;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::query::{ActionsQuery, Reply, Scope};
use crate::model::{Millis, Run, Span, Stall, UnixMs};
use crate::policy::idle::measured_gpus;
use crate::query::Source;
use crate::query::idle::rules;
use crate::slurm::SlurmNode;
use crate::sys::clock;

/// A shorter time at 0% is only a pause between two kernels.
const MIN_ZERO_TIME: Millis = Millis::seconds(10);

pub struct IdleLine {
    pub run: Run,
    /// For each of the run's GPUs that is at 0%, the time for which it has been so.
    pub zero_times: Vec<Millis>,
    /// How many jobs wait for GPUs and could run on this run's nodes.
    pub waiting_jobs: Option<u32>,
    pub is_exempt: bool,
    /// The idle policy's last action on the job, if that was to spare it.
    pub spared: Option<PolicyAction>,
    pub now: UnixMs,
}

impl IdleLine {
    pub fn zero_since(&self) -> UnixMs {
        self.now - self.zero_times.iter().min().copied().unwrap_or_default()
    }

    /// The GPU time that the job has spent at 0% since its GPUs last worked.
    pub fn wasted_gpu_time(&self) -> Millis {
        let total = Millis(self.zero_times.iter().map(|time| time.0).sum());
        let usage = &self.run.usage;
        if usage.estimated <= Millis::ZERO {
            return total;
        }
        // A job on a shared GPU wastes only its share.
        let gpus = self.run.job.gpus.unwrap_or(1).max(1);
        let whole_gpu_seconds = f64::from(gpus) * self.run.elapsed.as_seconds();
        let share = (usage.allocated.as_seconds() / whole_gpu_seconds).min(1.0);
        Millis((total.0 as f64 * share) as i64)
    }
}

pub struct StalledLine {
    pub run: Run,
    pub stall: Stall,
    /// How many jobs wait for GPUs and could run on this run's nodes.
    pub waiting_jobs: Option<u32>,
    pub now: UnixMs,
}

/// In each list, the job that has wasted most GPU time comes first. A stalled job that has a GPU
/// at 0% is in both.
pub struct WastingRuns {
    pub idle: Vec<IdleLine>,
    pub stalled: Vec<StalledLine>,
}

pub fn idle_runs(
    config: &Config,
    scope: &Scope,
    selection: &ClusterSelection,
) -> Result<Reply<WastingRuns>> {
    let snapshot = snapshot::take(config, selection)?;
    ensure!(
        snapshot.clusters.iter().any(|cluster| !cluster.live.nodes.is_empty()),
        "no sgpu daemon is reporting, so sgpu cannot tell which GPUs are idle\n{}",
        snapshot.warnings.join("\n")
    );
    let now = clock::wall();
    let mut lines = Vec::new();
    let mut stalled = Vec::new();
    for cluster in &snapshot.clusters {
        let runs = cluster.live.runs.iter().map(|live_run| &live_run.run);
        for run in runs.filter(|run| scope.has_job(&run.job)) {
            if let Some(stall) = run.ongoing_stall()
                && run.recorded_nodes.iter().any(|node| scope.has_node(&run.cluster, node))
            {
                stalled.push(StalledLine {
                    run: run.clone(),
                    stall: stall.clone(),
                    waiting_jobs: jobs_waiting_for(cluster, run),
                    now,
                });
            }
            let zero_times = times_at_zero(cluster, scope, run);
            if zero_times.is_empty() {
                continue;
            }
            let rules = rules(config.idle.of(run.job.partition.as_deref()))?;
            lines.push(IdleLine {
                is_exempt: rules.exempts(&run.job, run.recorded_nodes.iter()),
                spared: None,
                waiting_jobs: jobs_waiting_for(cluster, run),
                run: run.clone(),
                zero_times,
                now,
            });
        }
    }
    lines.sort_by_key(|line| Reverse(line.wasted_gpu_time()));
    stalled.sort_by_key(|line| Reverse(line.stall.gpu_time));

    let nodes = snapshot.clusters.iter().flat_map(|cluster| &cluster.live.nodes);
    let in_scope = nodes.filter(|report| scope.has_node(&report.cluster, &report.node));
    let mut coverage = snapshot.coverage;
    // Only a collector gives an age, and it gives that of all its nodes.
    coverage.age = coverage.age.and(snapshot::reading_age(in_scope));

    let mut warnings = snapshot.warnings;
    for warning in add_reasons_for_sparing(&mut lines, config) {
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
    Ok(Reply { answer: WastingRuns { idle: lines, stalled }, warnings, coverage })
}

/// For each of the run's GPUs that is at 0%, gives the time for which it has been.
fn times_at_zero(cluster: &ClusterState, scope: &Scope, run: &Run) -> Vec<Millis> {
    let reports = cluster.live.nodes.iter().filter(|report| {
        run.recorded_nodes.contains(&report.node) && scope.has_node(&report.cluster, &report.node)
    });
    reports
        .filter_map(|report| report.status.as_ref())
        .flat_map(|status| measured_gpus(status, run.job.raw_id))
        .map(|(_, zero_time)| zero_time)
        .filter(|zero_time| *zero_time >= MIN_ZERO_TIME)
        .collect()
}

/// Counts the jobs that wait for GPUs and could start on the run's nodes, if Slurm lists those.
fn jobs_waiting_for(cluster: &ClusterState, run: &Run) -> Option<u32> {
    let nodes: Vec<&SlurmNode> =
        cluster.slurm.nodes.iter().filter(|node| run.recorded_nodes.contains(&node.name)).collect();
    if nodes.is_empty() {
        return None;
    }
    let waiting = cluster
        .slurm
        .jobs
        .iter()
        .filter(|job| job.waits_for_gpus() && nodes.iter().any(|node| could_run_on(job, node)));
    Some(waiting.map(|job| job.tasks).sum())
}

/// Sets `spared` on each line, and returns any warnings from reading the policy's actions.
fn add_reasons_for_sparing(lines: &mut [IdleLine], config: &Config) -> Vec<String> {
    let since = lines.iter().map(IdleLine::zero_since).min().unwrap_or(UnixMs::NEVER);
    let query = ActionsQuery {
        window: Span::new(since, UnixMs::NEVER),
        with_spared: true,
        with_stalls_and_dry_runs: true,
    };
    let reply = match Source::Service(config).ask(&query) {
        Ok(reply) => reply,
        Err(error) => return vec![format!("cannot tell which jobs are spared: {error:#}")],
    };
    for line in lines {
        let run = &line.run;
        let mut newest_first =
            reply.answer.iter().rev().filter(|action| action.kind != ActionKind::Stall);
        let last = newest_first
            .find(|action| action.cluster == run.cluster && action.job.may_be_same_run(&run.job));
        line.spared = last
            .filter(|action| action.kind == ActionKind::Spared && action.at >= line.zero_since())
            .cloned();
    }
    reply.warnings
}
