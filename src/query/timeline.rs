//! The query behind the plots of `sgpu graph` and the pages.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::access::{VisibleRecords, VisibleRun};
use super::{Basis, Query, QueryContext};
use crate::model::query::{RunFilter, Scope, TimelineQuery, TimelineSubject};
use crate::model::{JobId, Span, Timeline, UnixMs};
use crate::wire::v1::routes;

const MAX_STEPS: u32 = 2000;
/// A plot has at most this many nodes, or runs of one job.
const MAX_PLOTTED: usize = 64;

impl Query for TimelineQuery {
    const ROUTE: &'static str = routes::TIMELINES;
    const TIMEOUT: Duration = Duration::from_secs(3);
    type Answer = Vec<Timeline>;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<Vec<Timeline>> {
        let records = &context.records;
        let window = self.window.within(Span::new(UnixMs::EPOCH, UnixMs::NEVER));
        let steps = self.steps.min(MAX_STEPS) as usize;
        ensure!(
            window.len() <= Self::MAX_LENGTH,
            "cannot plot {}, since a plot shows at most two days: give a shorter --interval",
            window.len().to_text()
        );
        match &self.subject {
            TimelineSubject::Here if !records.has_local_gpus() => Ok(Vec::new()),
            TimelineSubject::Here => {
                records.node_timelines(&Scope::default(), window, steps, self.metrics)
            }
            TimelineSubject::Nodes(scope) => {
                let count = scope.nodes.len();
                ensure!(
                    (1..=MAX_PLOTTED).contains(&count),
                    "cannot plot {count} nodes: name from 1 to {MAX_PLOTTED} nodes"
                );
                let scope = Scope { clusters: self.clusters.clone(), ..scope.clone() };
                records.node_timelines(&scope, window, steps, self.metrics)
            }
            TimelineSubject::Job(id) => {
                let mut timelines = Vec::new();
                for run in runs_to_plot(records, *id, &self.clusters)?.iter().rev() {
                    timelines.extend(records.run_timelines(run, window, steps, self.metrics)?);
                }
                Ok(timelines)
            }
        }
    }

    fn basis(&self, answer: &Vec<Timeline>) -> Basis {
        let nodes = answer.iter().map(|timeline| timeline.node.clone()).collect();
        Basis { scope: Scope { nodes, ..Scope::default() }, until: self.window.end }
    }

    fn is_local(&self) -> bool {
        matches!(self.subject, TimelineSubject::Here)
    }

    fn asks_about_others(&self, _caller_names: &[String]) -> bool {
        false
    }
}

/// Gives the job's open runs or, if it has none, its newest run.
fn runs_to_plot(
    records: &VisibleRecords,
    job: JobId,
    clusters: &[String],
) -> Result<Vec<VisibleRun>> {
    let scope = Scope { clusters: clusters.to_vec(), ..Scope::default() };
    let newest = RunFilter { jobs: vec![job], scope, limit: Some(1), ..RunFilter::default() };
    let open = RunFilter { open_only: true, limit: Some(MAX_PLOTTED as u32), ..newest.clone() };
    let open_runs = records.runs(&open)?;
    if open_runs.is_empty() { records.runs(&newest) } else { Ok(open_runs) }
}
