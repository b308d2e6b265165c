//! The query behind `sgpu health`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Basis, Query, QueryContext};
use crate::model::fault::{Fault, FaultSelection, NodeFault};
use crate::model::health::{
    Acknowledgement, Health, HealthDetail, HealthQuery, HistoryEntry, ProblemId, Severity,
    UnmeasuredNode,
};
use crate::model::query::Scope;
use crate::model::{NodeStatus, UnixMs};
use crate::policy::health::{self, NodeJudge, bad_nodes, history, xids};
use crate::policy::node_comparison::{self, NodeName};
use crate::slurm::hostlist;
use crate::wire::v1::routes;

type Acknowledgements = BTreeMap<ProblemId, Acknowledgement>;

impl Query for HealthQuery {
    const ROUTE: &'static str = routes::HEALTH;
    type Answer = Health;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Health> {
        let Some(scope) = self.scope_of_nodes(context)? else {
            warnings
                .push("no node has had that GPU: `sgpu gpus --json` gives the UUIDs".to_owned());
            return Ok(Health::default());
        };
        let acknowledgements = context.records.acknowledgements()?;
        let reading = HealthReading { query: self, context, scope, acknowledgements };
        let mut answer = Health::default();
        reading.add_hardware_problems(&mut answer)?;
        if self.compares_nodes() {
            reading.add_bad_nodes(&mut answer)?;
        }
        health::sort_worst_first(&mut answer.problems);
        health::sort_worst_first(&mut answer.acknowledged);
        reading.count_measured_nodes(&mut answer)?;
        warnings.extend(reading.unknown_nodes_warning()?);
        if self.detail == HealthDetail::ProblemsAndHistory {
            reading.add_history(&mut answer.history)?;
        }
        Ok(answer)
    }

    fn basis(&self, _: &Health) -> Basis {
        Basis { scope: self.scope.clone(), until: self.window.end }
    }

    fn asks_about_others(&self, _caller_names: &[String]) -> bool {
        false
    }
}

impl HealthQuery {
    /// The comparison is of whole nodes, and needs the jobs of all users.
    fn compares_nodes(&self) -> bool {
        let picks_owners = !self.scope.users.is_empty() || !self.scope.accounts.is_empty();
        self.detail != HealthDetail::Hardware && self.gpu.is_none() && !picks_owners
    }

    /// Narrows the scope to the nodes that have had the GPU. Returns None if there are none.
    fn scope_of_nodes(&self, context: &QueryContext) -> Result<Option<Scope>> {
        let Some(uuid) = &self.gpu else { return Ok(Some(self.scope.clone())) };
        let stays = context.records.card_stays(&self.scope, Some(uuid))?;
        let nodes: Vec<String> = stays.into_iter().map(|stay| stay.node).collect();
        Ok((!nodes.is_empty()).then(|| Scope { nodes, ..self.scope.clone() }))
    }
}

/// What the parts of one answer share.
struct HealthReading<'a> {
    query: &'a HealthQuery,
    context: &'a QueryContext<'a>,
    scope: Scope,
    acknowledgements: Acknowledgements,
}

impl HealthReading<'_> {
    /// Reads the faults, with the acknowledgements that have not reached their nodes yet.
    fn faults(&self, selection: FaultSelection) -> Result<Vec<NodeFault>> {
        let HealthQuery { window, gpu, detail, .. } = self.query;
        let records = &self.context.records;
        let mut faults = records.faults(&self.scope, *window, selection)?;
        for NodeFault { fault, .. } in &mut faults {
            if let Some(known) = self.acknowledgements.get(&fault.id) {
                fault.acknowledged = fault.acknowledged.max(known.occurrences);
            }
        }
        if *detail != HealthDetail::Hardware {
            let acknowledged_at = |id| self.acknowledgements.get(&id).map(|known| known.at);
            faults.extend(records.unfollowed_faults(&self.scope, *window, acknowledged_at)?);
        }
        faults.retain(|found| gpu.is_none() || found.fault.site.uuid == *gpu);
        Ok(faults)
    }

    fn add_hardware_problems(&self, answer: &mut Health) -> Result<()> {
        let window = self.query.window;
        let settings = &self.context.config.health;
        let records = &self.context.records;
        let now = records.present_time()?;
        let mut open = self.faults(FaultSelection::OpenExcept(&xids::not_of_hardware(settings)))?;
        open.retain(|found| found.fault.span.end >= window.end);
        open.sort_by_key(|found| found.epoch);
        for of_node in open.chunk_by(|a, b| a.epoch == b.epoch) {
            let faults: Vec<&Fault> = of_node.iter().map(|found| &found.fault).collect();
            for found in of_node {
                let NodeFault { cluster, node, fault, .. } = found;
                let judge = NodeJudge { cluster, node, faults: &faults, settings, now };
                let Some(mut problem) = judge.problem(fault) else { continue };
                let is_old_news = fault.kind.is_event() && fault.last_occurred < window.start;
                if is_old_news && problem.severity == Severity::Warning {
                    continue;
                }
                if self.query.detail != HealthDetail::Hardware {
                    problem.jobs =
                        records.jobs_hit(found, problem.severity, &self.scope, window)?;
                }
                let has_hit_jobs = problem.jobs.as_ref().is_some_and(|jobs| jobs.count > 0);
                if self.scope.filters_jobs() && !has_hit_jobs {
                    continue;
                }
                if health::is_acknowledged(fault, settings) {
                    answer.acknowledged.push(problem);
                } else {
                    answer.problems.push(problem);
                }
            }
        }
        Ok(())
    }

    fn add_bad_nodes(&self, answer: &mut Health) -> Result<()> {
        let window = self.query.window;
        let outcomes = self.context.records.run_outcomes(&self.scope, window)?;
        let comparison = node_comparison::compare(&outcomes, |name, symptom| {
            let known = self.acknowledgements.get(&bad_nodes::problem_id(name, symptom))?;
            (known.at < window.end).then_some(known.at)
        });
        let is_in_scope = |name: &NodeName| self.scope.has_node(&name.cluster, &name.node);
        let bad_in_scope = comparison.bad_nodes.iter().filter(|bad| is_in_scope(&bad.name));
        answer.problems.extend(bad_in_scope.map(bad_nodes::problem));
        let uncompared = comparison.unjudged_nodes.into_iter().filter(is_in_scope);
        answer.uncompared_nodes = uncompared.map(|name| name.node).collect();
        if self.query.detail == HealthDetail::ProblemsAndHistory {
            for name in outcomes.nodes().iter().filter(|name| is_in_scope(name)) {
                answer.history.extend(history::of_bad_node(name, &self.acknowledgements));
            }
        }
        Ok(())
    }

    /// A mistyped name must not look like a node without problems.
    fn unknown_nodes_warning(&self) -> Result<Option<String>> {
        let mut unknown = self.query.scope.nodes.clone();
        if !unknown.is_empty() {
            let stays = self.context.records.card_stays(&self.query.scope, None)?;
            unknown.retain(|node| stays.iter().all(|stay| stay.node != *node));
        }
        let names = hostlist::compress(&unknown);
        Ok((!unknown.is_empty()).then(|| format!("no GPU has ever been read on {names}")))
    }

    fn count_measured_nodes(&self, answer: &mut Health) -> Result<()> {
        let has_readings = |status: &NodeStatus| status.gpus.iter().any(|gpu| !gpu.is_lost);
        for report in self.context.records.nodes(&self.scope)? {
            if report.status.as_ref().is_some_and(has_readings) {
                answer.measured_nodes += 1;
            } else {
                let is_silent = report.status.is_none();
                let node = UnmeasuredNode { cluster: report.cluster, node: report.node, is_silent };
                answer.unmeasured_nodes.push(node);
            }
        }
        Ok(())
    }

    fn add_history(&self, entries: &mut Vec<HistoryEntry>) -> Result<()> {
        let HealthQuery { window, gpu, .. } = self.query;
        let records = &self.context.records;
        for stay in records.card_stays(&self.scope, gpu.as_ref())? {
            // A node's history names only the cards that came or went.
            let has_changed = stay.card.present.start > UnixMs::EPOCH
                && window.contains(stay.card.present.start)
                || window.contains(stay.card.present.end);
            if gpu.is_some() || has_changed {
                entries.push(history::of_card(&stay.cluster, &stay.node, &stay.card, stay.span));
            }
        }
        for found in self.faults(FaultSelection::All)? {
            let acknowledgement = self.acknowledgements.get(&found.fault.id);
            entries.push(history::of_fault(&found, acknowledgement, &self.context.config.health));
        }
        if gpu.is_none() {
            for ((cluster, node), uptime) in records.availability(&self.scope)? {
                entries.extend(history::of_drains(&cluster, &node, &uptime));
            }
        }
        entries.retain(|entry| entry.span.end >= window.start && entry.span.start < window.end);
        entries.sort_by_key(|entry| entry.span.start);
        Ok(())
    }
}
