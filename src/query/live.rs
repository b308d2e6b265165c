//! The queries about how the nodes stand now.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::access::VisibleRecords;
use super::{Basis, Query, QueryContext};
use crate::model::query::{ContainersQuery, GpusQuery, Live, LiveQuery, Scope};
use crate::model::{Container, NodeReport, NodeStatus, UnixMs};
use crate::slurm::hostlist;
use crate::wire::v1::routes;

const MAX_PROBLEMS: usize = 5;
const LIVE_TIMEOUT: Duration = Duration::from_millis(700);

/// A daemon adds its own problems to every answer, so only a collector lists the nodes' here.
fn warn_of_problems(records: &VisibleRecords, nodes: &[NodeReport], warnings: &mut Vec<String>) {
    if !records.has_local_gpus() {
        warnings.extend(summarize_problems(nodes, |status| &status.problems));
    }
}

/// Gives a line for each problem, with the nodes that have it.
fn summarize_problems(
    nodes: &[NodeReport],
    problems: fn(&NodeStatus) -> &Vec<String>,
) -> Vec<String> {
    let mut nodes_by_problem: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for node in nodes {
        for problem in node.status.iter().flat_map(problems) {
            nodes_by_problem.entry(problem).or_default().push(node.node.clone());
        }
    }
    nodes_by_problem
        .into_iter()
        .take(MAX_PROBLEMS)
        .map(|(problem, nodes)| format!("{}: {problem}", hostlist::compress(&nodes)))
        .collect()
}

impl Query for LiveQuery {
    const ROUTE: &'static str = routes::LIVE;
    const TIMEOUT: Duration = LIVE_TIMEOUT;
    type Answer = Live;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Live> {
        let records = &context.records;
        let scope = Scope {
            nodes: self.scope.nodes.clone(),
            clusters: self.scope.clusters.clone(),
            ..Scope::default()
        };
        let mut live = records.nodes_and_open_runs(&scope)?;
        warn_of_problems(records, &live.nodes, warnings);
        // The queue shows no processes or containers, and they would be most of the answer.
        for status in live.nodes.iter_mut().filter_map(|node| node.status.as_mut()) {
            for gpu in &mut status.gpus {
                gpu.processes = None;
            }
            status.containers.clear();
        }
        Ok(live)
    }

    fn basis(&self, _: &Live) -> Basis {
        Basis { scope: self.scope.clone(), until: UnixMs::NEVER }
    }

    fn asks_about_others(&self, _caller_names: &[String]) -> bool {
        false
    }
}

impl Query for GpusQuery {
    const ROUTE: &'static str = routes::GPUS;
    const TIMEOUT: Duration = LIVE_TIMEOUT;
    type Answer = Vec<NodeReport>;

    fn answer(
        &self,
        context: &QueryContext,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<NodeReport>> {
        let records = &context.records;
        ensure!(
            self.scope.is_some() || records.has_local_gpus(),
            "a collector has no GPUs of its own: name nodes with -w, or use -a for all"
        );
        let scope = self.scope.clone().unwrap_or_default();
        let nodes = records.nodes(&scope)?;
        warn_of_problems(records, &nodes, warnings);
        Ok(nodes)
    }

    fn basis(&self, _: &Vec<NodeReport>) -> Basis {
        Basis { scope: self.scope.clone().unwrap_or_default(), until: UnixMs::NEVER }
    }

    fn is_local(&self) -> bool {
        self.scope.is_none()
    }
}

impl Query for ContainersQuery {
    const ROUTE: &'static str = routes::CONTAINERS;
    const TIMEOUT: Duration = Duration::from_secs(4);
    const NEEDS_CONTAINER_SCAN: bool = true;
    /// Each container comes with the name of its node.
    type Answer = Vec<(String, Container)>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer> {
        let nodes = GpusQuery { scope: self.scope.clone() }.answer(context, warnings)?;
        warnings.extend(summarize_problems(&nodes, |status| &status.engine_problems));
        let mut containers = Vec::new();
        for report in nodes {
            for container in report.status.unwrap_or_default().containers {
                containers.push((report.node.clone(), container));
            }
        }
        Ok(containers)
    }

    fn basis(&self, _: &Self::Answer) -> Basis {
        Basis { scope: self.scope.clone().unwrap_or_default(), until: UnixMs::NEVER }
    }

    fn is_local(&self) -> bool {
        self.scope.is_none()
    }
}
