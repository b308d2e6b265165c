//! The questions about how things stand now.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::runs::{Query, QueryContext};
use crate::model::query::{
    ContainersQuery, GpusQuery, Live, LiveQuery, LiveRun, RunFilter, Scope, TimelineQuery,
    TimelineSubject,
};
use crate::model::{
    Container, Millis, NodeReport, NodeStatus, RecentUsage, Span, Timeline, UnixMs,
};
use crate::slurm::hostlist;

const MAX_PROBLEMS: usize = 5;
const MAX_STEPS: u32 = 2000;
const MAX_NODES_PLOTTED: usize = 64;
const AT_ONCE: Duration = Duration::from_millis(700);

/// The last word of each node in a scope, with what the caller may not see taken out.
fn reports(
    QueryContext { store, visible, own, .. }: &QueryContext,
    scope: &Scope,
    with_runs: bool,
    warnings: &mut Vec<String>,
) -> Result<Vec<NodeReport>> {
    let mut nodes = store.node_reports(scope)?;
    warnings.extend(problems(&nodes, |status| &status.problems));
    if let Some(own) = own.clone()
        && let Some(epoch) =
            store.epochs()?.pop().filter(|epoch| scope.has_node(&epoch.cluster, &epoch.node))
    {
        let runs = if with_runs { store.recent(&epoch)? } else { Vec::new() };
        nodes.push(NodeReport {
            cluster: epoch.cluster,
            node: epoch.node,
            age: Millis::ZERO,
            status: Some(NodeStatus { runs, ..own }),
        });
    }
    nodes.sort_by(|a, b| {
        (&a.cluster, a.node.len(), &a.node).cmp(&(&b.cluster, b.node.len(), &b.node))
    });
    for status in nodes.iter_mut().filter_map(|node| node.status.as_mut()) {
        let mut runs = std::mem::take(&mut status.runs);
        runs.iter_mut().for_each(|run| run.zero_for = status.zero_for(run.raw_id));
        status.runs = if with_runs { runs } else { Vec::new() };
        status.hide(visible);
    }
    Ok(nodes)
}

/// A line for each problem, with the nodes that have it.
fn problems(nodes: &[NodeReport], which: fn(&NodeStatus) -> &Vec<String>) -> Vec<String> {
    let mut places: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for node in nodes {
        for problem in node.status.iter().flat_map(which) {
            places.entry(problem).or_default().push(node.node.clone());
        }
    }
    places
        .into_iter()
        .take(MAX_PROBLEMS)
        .map(|(problem, nodes)| format!("{}: {problem}", hostlist::compress(&nodes)))
        .collect()
}

impl Query for LiveQuery {
    const ROUTE: &'static str = "/v1/live";
    const TIMEOUT: Duration = AT_ONCE;
    type Answer = Live;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Live> {
        let scope = Scope {
            nodes: self.scope.nodes.clone(),
            clusters: self.scope.clusters.clone(),
            ..Scope::default()
        };
        let mut nodes = reports(context, &scope, true, warnings)?;
        let mut recent: BTreeMap<_, Vec<RecentUsage>> = BTreeMap::new();
        for (cluster, status) in
            nodes.iter_mut().filter_map(|node| Some((&node.cluster, node.status.as_mut()?)))
        {
            std::mem::take(&mut status.runs)
                .into_iter()
                .for_each(|run| recent.entry((cluster.clone(), run.raw_id)).or_default().push(run));
            status.gpus.iter_mut().for_each(|gpu| gpu.processes = None);
            status.containers.clear();
        }
        let runs = context
            .store
            .runs(&RunFilter { open_only: true, scope, ..RunFilter::default() }, context.visible)?
            .into_iter();
        let runs = runs.map(|run| LiveRun {
            recent: recent.remove(&(run.cluster.clone(), run.job.raw_id)).unwrap_or_default(),
            run,
        });
        Ok(Live { runs: runs.collect(), nodes })
    }

    fn reach(&self, _: &Live) -> (Scope, UnixMs) {
        (self.scope.clone(), UnixMs::NEVER)
    }

    fn concerns_others(&self, _caller: &[String]) -> bool {
        false
    }
}

impl Query for GpusQuery {
    const ROUTE: &'static str = "/v1/gpus";
    const TIMEOUT: Duration = AT_ONCE;
    type Answer = Vec<NodeReport>;

    fn answer(
        &self,
        context: &QueryContext,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<NodeReport>> {
        ensure!(
            self.scope.is_some() || context.own.is_some(),
            "a collector has no GPUs of its own"
        );
        reports(context, &self.scope.clone().unwrap_or_default(), false, warnings)
    }

    fn reach(&self, _: &Vec<NodeReport>) -> (Scope, UnixMs) {
        (self.scope.clone().unwrap_or_default(), UnixMs::NEVER)
    }

    fn is_local(&self) -> bool {
        self.scope.is_none()
    }
}

impl Query for ContainersQuery {
    const ROUTE: &'static str = "/v1/containers";
    const TIMEOUT: Duration = Duration::from_secs(4);
    const NEEDS_CONTAINER_SCAN: bool = true;
    /// Each with its node.
    type Answer = Vec<(String, Container)>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer> {
        let nodes = GpusQuery { scope: self.scope.clone() }.answer(context, warnings)?;
        warnings.extend(problems(&nodes, |status| &status.engine_problems));
        let of_node = |NodeReport { node, status, .. }| {
            status.unwrap_or_default().containers.into_iter().map(move |each| (node.clone(), each))
        };
        Ok(nodes.into_iter().flat_map(of_node).collect())
    }

    fn reach(&self, _: &Self::Answer) -> (Scope, UnixMs) {
        (self.scope.clone().unwrap_or_default(), UnixMs::NEVER)
    }

    fn is_local(&self) -> bool {
        self.scope.is_none()
    }
}

impl Query for TimelineQuery {
    const ROUTE: &'static str = "/v1/timelines";
    const TIMEOUT: Duration = Duration::from_secs(3);
    type Answer = Vec<Timeline>;

    fn answer(
        &self,
        QueryContext { store, visible, own, .. }: &QueryContext,
        _: &mut Vec<String>,
    ) -> Result<Vec<Timeline>> {
        let (window, steps) = (
            self.window.within(Span::new(UnixMs::EPOCH, UnixMs::NEVER)),
            self.steps.min(MAX_STEPS) as usize,
        );
        ensure!(
            window.len() <= TimelineQuery::MAX_LENGTH,
            "a plot shows at most two days: give a shorter interval"
        );
        match &self.subject {
            TimelineSubject::Here if own.is_none() => Ok(Vec::new()),
            TimelineSubject::Here => {
                store.node_timelines(&Scope::default(), window, steps, self.in_full)
            }
            TimelineSubject::Nodes(scope) => {
                ensure!(
                    (1..=MAX_NODES_PLOTTED).contains(&scope.nodes.len()),
                    "name from 1 to {MAX_NODES_PLOTTED} nodes"
                );
                store.node_timelines(
                    &Scope { clusters: self.clusters.clone(), ..scope.clone() },
                    window,
                    steps,
                    self.in_full,
                )
            }
            TimelineSubject::Job(id) => {
                let filter = |open_only: bool, limit: usize| RunFilter {
                    jobs: vec![*id],
                    scope: Scope { clusters: self.clusters.clone(), ..Scope::default() },
                    open_only,
                    limit: Some(limit as u32),
                    ..RunFilter::default()
                };
                let open = store.runs(&filter(true, MAX_NODES_PLOTTED), visible)?;
                let runs =
                    if open.is_empty() { store.runs(&filter(false, 1), visible)? } else { open };
                let timelines: Result<Vec<Vec<Timeline>>> = runs
                    .iter()
                    .rev()
                    .map(|run| store.run_timelines(run, window, steps, self.in_full))
                    .collect();
                Ok(timelines?.concat())
            }
        }
    }

    fn reach(&self, answer: &Vec<Timeline>) -> (Scope, UnixMs) {
        (
            Scope {
                nodes: answer.iter().map(|line| line.node.clone()).collect(),
                ..Scope::default()
            },
            self.window.end,
        )
    }

    fn is_local(&self) -> bool {
        matches!(self.subject, TimelineSubject::Here)
    }

    fn concerns_others(&self, _caller: &[String]) -> bool {
        false
    }
}
