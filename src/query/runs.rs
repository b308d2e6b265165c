//! Each question with its answer. Messages are JSON, and unknown fields are ignored, so that
//! different releases can talk.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::model::query::{JobQuery, JobRun, Reply, RunFilter, Scope, TotalsQuery};
use crate::model::report::UsageTotals;
use crate::model::{Millis, NodeStatus, Run, RunDetail, Span, UnixMs, Visibility};
use crate::policy::findings;
use crate::slurm::hostlist;
use crate::store::Store;

const MAX_RUNS: u32 = 100_000;

/// A larger array has timelines only where a finding needs them.
const MAX_DRAWN: usize = 32;
const STEPS: usize = 120;
const MAX_DETAILS: u32 = 2000;

pub struct QueryContext<'a> {
    pub store: &'a Store,
    pub visible: &'a Visibility,
    /// On a node, its own last readings.
    pub own: Option<NodeStatus>,
    pub config: &'a Config,
}

/// The answer, with the nodes that it lacks.
pub fn reply<Q: Query>(question: &Q, context: &QueryContext) -> Result<Reply<Q::Answer>> {
    let mut warnings = Vec::new();
    let answer = question.answer(context, &mut warnings)?;
    let (scope, until) = question.reach(&answer);
    Ok(Reply { answer, warnings, coverage: context.store.coverage(&scope, until)? })
}

pub trait Query: Serialize + DeserializeOwned + Send + Sync + 'static {
    const ROUTE: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;

    /// How long a user will wait for the answer.
    const TIMEOUT: Duration = Duration::from_secs(25);
    /// A daemon asks the container engines first.
    const NEEDS_CONTAINER_SCAN: bool = false;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer>;

    /// The nodes that an answer rests on, and up to when.
    fn reach(&self, answer: &Self::Answer) -> (Scope, UnixMs);

    /// True if it concerns only the readings of the daemon that is asked.
    fn is_local(&self) -> bool {
        false
    }

    /// Whether privacy may keep back something that was asked for.
    fn concerns_others(&self, _caller: &[String]) -> bool {
        true
    }
}

fn newest(
    context: &QueryContext,
    filter: &RunFilter,
    most: u32,
    warnings: &mut Vec<String>,
) -> Result<Vec<Run>> {
    let limit = Some(filter.limit.unwrap_or(u32::MAX).min(most + 1));
    let mut runs = context.store.runs(&RunFilter { limit, ..filter.clone() }, context.visible)?;
    if runs.len() > most as usize {
        runs.truncate(most as usize);
        warnings.push(format!(
            "only the newest {most} runs are here: narrow the question, or use `sgpu report`"
        ));
    }
    Ok(runs)
}

impl Query for RunFilter {
    const ROUTE: &'static str = "/v1/runs";
    type Answer = Vec<Run>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Vec<Run>> {
        newest(context, self, MAX_RUNS, warnings)
    }

    fn reach(&self, _: &Vec<Run>) -> (Scope, UnixMs) {
        (self.scope.clone(), self.window.map_or(UnixMs::NEVER, |window| window.end))
    }

    fn concerns_others(&self, caller: &[String]) -> bool {
        self.scope.users.is_empty() || self.scope.users.iter().any(|user| !caller.contains(user))
    }
}

impl Query for TotalsQuery {
    const ROUTE: &'static str = "/v1/books";
    type Answer = UsageTotals;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<UsageTotals> {
        context.store.books(self, context.visible)
    }

    fn reach(&self, _: &UsageTotals) -> (Scope, UnixMs) {
        (self.scope.clone(), self.window.end)
    }
}

impl Query for JobQuery {
    const ROUTE: &'static str = "/v1/job";
    /// Oldest first.
    type Answer = Vec<JobRun>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Vec<JobRun>> {
        let scope = Scope { clusters: self.clusters.clone(), ..Scope::default() };
        let filter = RunFilter { jobs: self.jobs.clone(), scope, ..RunFilter::default() };
        let runs = newest(context, &filter, MAX_DETAILS, warnings)?;
        if runs.is_empty() && *context.visible != Visibility::All {
            warnings.push("other users' jobs are private here".to_owned());
        }
        let is_few = runs.len() <= MAX_DRAWN;
        let answer = runs.into_iter().rev().map(|run| {
            let limits = context.config.findings.of(run.job.partition.as_deref());
            let window = Span::new(run.start.at, run.start.at + run.elapsed);
            let is_drawn =
                is_few || (run.elapsed >= limits.went_idle && run.usage.zero > Millis::ZERO);
            let timelines = if is_drawn {
                context.store.run_timelines(&run, window, STEPS, self.in_full)?
            } else {
                Vec::new()
            };
            let mut detail = RunDetail { timelines, ..context.store.detail(run)? };
            let (findings, owner) = (findings::of(&detail, limits), detail.run.job.uid);
            for hold in &mut detail.holds {
                hold.processes.retain(|process| {
                    process.uid == owner || context.visible.shows(process.uid, None)
                });
            }
            Ok(JobRun { detail, findings })
        });
        answer.collect()
    }

    /// A job that is not found may be on any node.
    fn reach(&self, answer: &Vec<JobRun>) -> (Scope, UnixMs) {
        let runs = || answer.iter().map(|each| &each.detail.run);
        let listed =
            runs().filter_map(|run| hostlist::expand(run.job.nodes.as_deref()?).ok()).flatten();
        let mut nodes: Vec<String> =
            listed.chain(runs().flat_map(|run| run.recorded_nodes.clone())).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let until = runs().map(|run| run.end.map_or(UnixMs::NEVER, |end| end.at)).max();
        (
            Scope { nodes, clusters: self.clusters.clone(), ..Scope::default() },
            until.unwrap_or(UnixMs::NEVER),
        )
    }

    fn concerns_others(&self, _caller: &[String]) -> bool {
        false
    }
}
