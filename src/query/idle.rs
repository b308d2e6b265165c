//! The queries about the idle policy: what it has done, and what it would have done.
//! The rules themselves are in `policy::idle`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::access::{VisibleRecords, VisibleRun};
use super::{Basis, Query, QueryContext};
use crate::config::Idle;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::query::{ActionsQuery, ReplayQuery, RunFilter, Scope};
use crate::model::{Millis, Run, Share, Span, UnixMs};
use crate::policy::idle::{self, IdleRules, PowerLimits, RecordedRun};
use crate::slurm::hostlist;
use crate::wire::v1::routes;

pub fn rules(settings: &Idle) -> Result<IdleRules> {
    let exempt_nodes = hostlist::expand(&settings.exempt_nodes.join(","))
        .context("correct `exempt_nodes` under [idle]")?;
    Ok(IdleRules { settings: settings.clone(), exempt_nodes })
}

/// The nodes that Slurm gave a run or, where that is not known, those that recorded it.
/// A list that cannot be read gives no nodes, and then the policy does nothing.
pub fn nodes_of(run: &Run) -> Vec<String> {
    match &run.job.nodes {
        Some(list) => hostlist::expand(list).unwrap_or_default(),
        None => run.recorded_nodes.clone(),
    }
}

/// Gives a sentence for each exemption that matches nobody, if the caller may know that.
pub fn unmatched_exemptions(context: &QueryContext) -> Result<Vec<String>> {
    let settings = &context.config.idle;
    let qos: BTreeSet<String> = settings.all().flat_map(|each| each.exempt_qos.clone()).collect();
    let Some(known) = context.records.known_names(&Vec::from_iter(qos))? else {
        return Ok(Vec::new());
    };
    let all_rules = settings.all().map(rules).collect::<Result<Vec<IdleRules>>>()?;
    Ok(idle::unmatched_exemptions(&all_rules, settings.partitions.keys(), &known))
}

impl Query for ActionsQuery {
    const ROUTE: &'static str = routes::ACTIONS;
    type Answer = Vec<PolicyAction>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer> {
        warnings.extend(unmatched_exemptions(context)?);
        let mut actions = context.records.policy_actions(self.window)?;
        actions.retain(|action| self.with_spared || action.kind != ActionKind::Spared);
        if !self.with_stalls_and_dry_runs {
            actions.retain(|action| action.kind != ActionKind::Stall && !action.is_dry_run);
        }
        Ok(actions)
    }

    /// Actions are stored where they are taken, so no node's records can be missing.
    fn basis(&self, _: &Self::Answer) -> Basis {
        Basis { scope: Scope::default(), until: UnixMs::EPOCH }
    }
}

impl Query for ReplayQuery {
    const ROUTE: &'static str = routes::REPLAY;
    type Answer = Vec<PolicyAction>;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer> {
        let QueryContext { records, config } = context;
        if idle::has_no_rule(self, config) {
            let warning =
                "no idle rule is set, so this tries a warning after 1h and a cancellation after 2h";
            warnings.push(warning.to_owned());
        }
        if records.imports_span()?.is_some_and(|span| !span.within(self.window).is_empty()) {
            let warning =
                "imported runs have no timeline, so they count only if they were at 0% throughout";
            warnings.push(warning.to_owned());
        }
        warnings.extend(unmatched_exemptions(context)?);

        let power_limits = records.power_limits()?;
        let filter = RunFilter {
            scope: self.scope.clone(),
            window: Some(self.window),
            with_zero: true,
            ..RunFilter::default()
        };
        let mut actions = Vec::new();
        for run in records.runs(&filter)? {
            let rules = rules(&idle::replay_settings(self, config, run.job.partition.as_deref()))?;
            actions.extend(replay_run(records, &rules, &run, &power_limits)?);
        }
        actions.retain(|action| self.window.contains(action.at));
        actions.retain(|action| self.with_spared || action.kind != ActionKind::Spared);
        actions.sort_by_key(|action| action.at);
        Ok(actions)
    }

    fn basis(&self, _: &Self::Answer) -> Basis {
        Basis { scope: self.scope.clone(), until: self.window.end }
    }
}

fn replay_run(
    records: &VisibleRecords,
    rules: &IdleRules,
    run: &VisibleRun,
    power_limits: &PowerLimits,
) -> Result<Vec<PolicyAction>> {
    let Some(warn_after) = rules.settings.warn_after else { return Ok(Vec::new()) };
    if run.elapsed < warn_after {
        return Ok(Vec::new());
    }
    let mut recorded = if run.usage.imported > Millis::ZERO {
        let gpus = idle::imported_histories(run, records.holds(run)?);
        let nodes: BTreeSet<String> = gpus.iter().map(|gpu| gpu.node.clone()).collect();
        RecordedRun { run, nodes: nodes.into_iter().collect(), gpus }
    } else {
        let span = Span::new(run.start.at, run.start.at + run.elapsed);
        RecordedRun { run, nodes: nodes_of(run), gpus: records.gpu_histories(run, span)? }
    };
    power_limits.fill_in(&mut recorded.gpus);
    let Some(idle_span) = recorded.idle_span(warn_after) else { return Ok(Vec::new()) };
    let whole_gpus = if run.usage.imported > Millis::ZERO {
        run.usage.allocated.0 as f64 / run.elapsed.0.max(1) as f64
    } else {
        // While a node is silent its run's time goes on, but its GPU time does not.
        records.holds(run)?.iter().filter_map(|held| held.hold.share).map(Share::fraction).sum()
    };
    Ok(recorded.actions(rules, &records.other_work(run, idle_span)?, whole_gpus))
}
