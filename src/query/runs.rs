//! The queries behind `sgpu history` and `sgpu job`.

use std::collections::BTreeSet;

use anyhow::Result;

use super::access::VisibleRun;
use super::source::paging::PagedQuery;
use super::{Basis, Query, QueryContext};
use crate::model::query::{JobQuery, JobRun, RunFilter, Scope};
use crate::model::{Millis, Run, UnixMs};
use crate::slurm::hostlist;
use crate::wire::v1::routes;

/// A larger array has timelines only for the runs whose findings need them.
const MAX_RUNS_WITH_TIMELINES: usize = 32;
const TIMELINE_STEPS: usize = 120;

fn newest_runs(
    context: &QueryContext,
    filter: &RunFilter,
    max_runs: u32,
    warnings: &mut Vec<String>,
) -> Result<Vec<VisibleRun>> {
    // One more is read, to learn whether any are left out.
    let limit = filter.limit.unwrap_or(u32::MAX).min(max_runs + 1);
    let mut runs = context.records.runs(&RunFilter { limit: Some(limit), ..filter.clone() })?;
    if runs.len() > max_runs as usize {
        runs.truncate(max_runs as usize);
        warnings.push(format!(
            "only the newest {max_runs} runs are here: add a filter, or upgrade sgpu to get all"
        ));
    }
    Ok(runs)
}

impl Query for RunFilter {
    const ROUTE: &'static str = routes::RUNS;
    type Answer = Vec<Run>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Vec<Run>> {
        Ok(newest_runs(context, self, Self::MAX_RUNS, warnings)?
            .into_iter()
            .map(Run::from)
            .collect())
    }

    fn basis(&self, _: &Vec<Run>) -> Basis {
        let until = self.window.map_or(UnixMs::NEVER, |window| window.end);
        Basis { scope: self.scope.clone(), until }
    }

    fn asks_about_others(&self, caller_names: &[String]) -> bool {
        let users = &self.scope.users;
        users.is_empty() || users.iter().any(|user| !caller_names.contains(user))
    }
}

impl Query for JobQuery {
    const ROUTE: &'static str = routes::JOB;
    /// The oldest run comes first.
    type Answer = Vec<JobRun>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Vec<JobRun>> {
        let records = &context.records;
        let scope = Scope { clusters: self.clusters.clone(), ..Scope::default() };
        let filter = RunFilter {
            jobs: self.jobs.clone(),
            scope,
            limit: self.limit,
            older_than: self.older_than,
            ..RunFilter::default()
        };
        let runs = newest_runs(context, &filter, Self::MAX_RUNS, warnings)?;
        let is_first_page = self.older_than.is_none();
        if is_first_page && runs.is_empty() && !records.shows_everything() {
            warnings.push("other users' jobs are private here".to_owned());
        }

        let all_get_timelines = is_first_page && runs.len() <= MAX_RUNS_WITH_TIMELINES;
        let mut answer = Vec::new();
        for run in runs.into_iter().rev() {
            let thresholds = context.config.findings.of(run.job.partition.as_deref());
            let may_have_gone_idle =
                run.elapsed >= thresholds.went_idle && run.usage.zero > Millis::ZERO;
            let mut timelines = Vec::new();
            if all_get_timelines || may_have_gone_idle {
                let window = records.timeline_window(&run)?;
                timelines = records.run_timelines(&run, window, TIMELINE_STEPS, self.metrics)?;
            }
            answer.push(records.detail_with_findings(run, timelines, context.config)?);
        }
        Ok(answer)
    }

    /// A job that is not found may be on any node, so an empty answer rests on all of them.
    fn basis(&self, answer: &Vec<JobRun>) -> Basis {
        let mut nodes = BTreeSet::new();
        let mut until = None;
        for run in answer.iter().map(|job_run| &job_run.detail.run) {
            if let Some(list) = &run.job.nodes {
                nodes.extend(hostlist::expand(list).unwrap_or_default());
            }
            nodes.extend(run.recorded_nodes.iter().cloned());
            until = until.max(Some(run.end.map_or(UnixMs::NEVER, |end| end.at)));
        }
        // The page after a full one may be empty, and then nothing rests on it.
        if answer.is_empty() && self.older_than.is_some() {
            until = Some(UnixMs::EPOCH);
        }
        let nodes = nodes.into_iter().collect();
        let scope = Scope { nodes, clusters: self.clusters.clone(), ..Scope::default() };
        Basis { scope, until: until.unwrap_or(UnixMs::NEVER) }
    }

    fn asks_about_others(&self, _caller_names: &[String]) -> bool {
        false
    }
}
