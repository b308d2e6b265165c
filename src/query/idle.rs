//! The questions about the idle policy: what it has done, and what it would have done.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context as _, Result};

use super::runs::{Query, QueryContext};
use crate::config::{Config, Idle};
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::query::{ActionsQuery, ReplayQuery, RunFilter, Scope};
use crate::model::{
    GpuUuid, Mean, Metric, Millis, NodeStatus, Run, Sample, Span, UnixMs, Visibility,
};
use crate::policy::idle::{self, GpuHistory, Rules};
use crate::slurm::hostlist;
use crate::store::Store;

/// What a replay tries where no rule is set.
const USUAL_WARN_AFTER: Millis = Millis::HOUR;
const USUAL_CANCEL_AFTER: Millis = Millis::seconds(7200);

pub fn rules(settings: &Idle) -> Result<Rules> {
    let exempt_nodes = hostlist::expand(&settings.exempt_nodes.join(","))
        .context("correct `exempt_nodes` under [idle]")?;
    Ok(Rules { settings: settings.clone(), exempt_nodes })
}

/// The nodes that Slurm gave a run or, where that is not known, those that recorded it.
/// A list that cannot be read gives no nodes, and then the policy does nothing.
pub fn nodes_of(run: &Run) -> Vec<String> {
    match &run.job.nodes {
        Some(list) => hostlist::expand(list).unwrap_or_default(),
        None => run.recorded_nodes.clone(),
    }
}

/// The power limit of each card, as its node last reported it.
#[derive(Default)]
pub struct PowerLimits(HashMap<GpuUuid, f64>);

impl PowerLimits {
    pub fn of<'a>(statuses: impl Iterator<Item = &'a NodeStatus>) -> Self {
        let cards = statuses.flat_map(|status| &status.gpus);
        Self(cards.filter_map(|card| card.uuid.clone().zip(card.power_limit_watts)).collect())
    }

    pub fn fill_in(&self, gpus: &mut [GpuHistory]) {
        for gpu in gpus {
            let uuid = gpu.device.as_ref().and_then(|device| device.uuid.as_ref());
            gpu.power_limit_watts = uuid.and_then(|uuid| self.0.get(uuid)).copied();
        }
    }
}

/// A sentence for each setting that names something of which there is no record.
pub fn unmatched_exemptions(store: &Store, config: &Config) -> Result<Vec<String>> {
    let qos: BTreeSet<&String> = config.idle.all().flat_map(|each| &each.exempt_qos).collect();
    let known = store.known_names(&qos.into_iter().cloned().collect::<Vec<String>>())?;
    let mut unmatched: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for settings in config.idle.all() {
        for (setting, entries) in rules(settings)?.unmatched(&known) {
            unmatched.entry(setting).or_default().extend(entries);
        }
    }
    let partitions = config.idle.partitions.keys();
    let unknown = partitions.filter(|name| !known.partitions.contains(*name));
    unmatched.insert("partitions", unknown.cloned().collect());
    let sentences = unmatched.into_iter().filter(|(_, entries)| !entries.is_empty()).map(
        |(setting, entries)| {
            let entries = Vec::from_iter(entries).join(", ");
            format!(
                "`{setting}` under [idle] names {entries}, which matches nothing that sgpu has \
                 recorded. Check the spelling"
            )
        },
    );
    Ok(sentences.collect())
}

/// That a name is in nobody's records says something of others' jobs.
fn warn_of_exemptions(context: &QueryContext, warnings: &mut Vec<String>) -> Result<()> {
    if *context.visible == Visibility::All {
        warnings.extend(unmatched_exemptions(context.store, context.config)?);
    }
    Ok(())
}

impl Query for ActionsQuery {
    const ROUTE: &'static str = "/v1/acts";
    type Answer = Vec<PolicyAction>;

    fn answer(
        &self,
        context: &QueryContext,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<PolicyAction>> {
        warn_of_exemptions(context, warnings)?;
        let mut actions = context.store.actions(self.window, context.visible)?;
        actions.retain(|action| self.with_spared || action.kind != ActionKind::Spared);
        Ok(actions)
    }

    fn reach(&self, _: &Vec<PolicyAction>) -> (Scope, UnixMs) {
        (Scope::default(), UnixMs::EPOCH)
    }
}

impl ReplayQuery {
    fn has_no_rule(&self, config: &Config) -> bool {
        config.idle.all().all(|settings| settings.warn_after.is_none())
            && self.warn_after.or(self.cancel_after).is_none()
    }

    /// A partition's settings, with the times that were asked for.
    fn settings(&self, config: &Config, partition: Option<&str>) -> Idle {
        let mut settings = config.idle.of(partition).clone();
        if self.has_no_rule(config) {
            settings.warn_after = Some(USUAL_WARN_AFTER);
            settings.cancel_after = Some(USUAL_CANCEL_AFTER);
        }
        if let Some(cancel_after) = self.cancel_after {
            settings.cancel_after = Some(cancel_after);
            if settings.warn_after.is_none_or(|warn_after| warn_after >= cancel_after) {
                settings.warn_after = Some(Millis(cancel_after.0 / 2));
            }
        }
        settings.warn_after = self.warn_after.or(settings.warn_after);
        if settings.cancel_after <= settings.warn_after {
            settings.cancel_after = None;
        }
        settings
    }
}

impl Query for ReplayQuery {
    const ROUTE: &'static str = "/v1/replay";
    type Answer = Vec<PolicyAction>;

    fn answer(
        &self,
        context: &QueryContext,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<PolicyAction>> {
        let QueryContext { store, visible, config, own } = context;
        if self.has_no_rule(config) {
            warnings.push(
                "no idle rule is set, so this tries a warning after 1h and a cancellation after 2h"
                    .to_owned(),
            );
        }
        if store.imports_span()?.is_some_and(|span| !span.within(self.window).is_empty()) {
            warnings.push(
                "imported runs have no timeline, so they count only if they were at 0% throughout"
                    .to_owned(),
            );
        }
        warn_of_exemptions(context, warnings)?;

        let reports = store.node_reports(&Scope::default())?;
        let statuses = reports.iter().filter_map(|report| report.status.as_ref());
        let limits = PowerLimits::of(statuses.chain(own));
        let filter = RunFilter {
            scope: self.scope.clone(),
            window: Some(self.window),
            with_zero: true,
            ..RunFilter::default()
        };
        let mut actions = Vec::new();
        for run in store.runs(&filter, visible)? {
            let rules = rules(&self.settings(config, run.job.partition.as_deref()))?;
            actions.extend(replay_run(store, &rules, &run, &limits)?);
        }
        actions.retain(|action| self.window.contains(action.at));
        actions.retain(|action| self.with_spared || action.kind != ActionKind::Spared);
        actions.sort_by_key(|action| action.at);
        Ok(actions)
    }

    fn reach(&self, _: &Vec<PolicyAction>) -> (Scope, UnixMs) {
        (self.scope.clone(), self.window.end)
    }
}

fn replay_run(
    store: &Store,
    rules: &Rules,
    run: &Run,
    limits: &PowerLimits,
) -> Result<Vec<PolicyAction>> {
    let Some(warn_after) = rules.settings.warn_after.filter(|after| run.elapsed >= *after) else {
        return Ok(Vec::new());
    };
    let span = Span::new(run.start.at, run.start.at + run.elapsed);
    let mut nodes = nodes_of(run);
    let mut gpus = if run.usage.imported > Millis::ZERO {
        let gpus = imported_histories(store, run, span)?;
        nodes = gpus.iter().map(|gpu| gpu.node.clone()).collect();
        nodes.sort();
        nodes.dedup();
        gpus
    } else {
        store.gpu_histories(run, span)?
    };
    limits.fill_in(&mut gpus);
    let mut stretches = idle::zero_stretches(&gpus);
    stretches.retain(|stretch| stretch.len() >= warn_after);
    let Some((first, last)) = stretches.first().zip(stretches.last()) else {
        return Ok(Vec::new());
    };
    let other_work = store.other_work(run, Span::new(first.start, last.end))?;

    let busy = gpus.iter().flat_map(|gpu| &gpu.samples).filter(|sample| {
        sample.means[Metric::Utilization].is_some_and(|mean| sample.zero < mean.over)
    });
    let last_work = busy.map(|sample| sample.span.end).max();
    let actions =
        idle::replay(rules, &run.job, &nodes, &gpus, &other_work).into_iter().map(|action| {
            let afterwards = format!(
                "it held its GPUs for {} more, and {}",
                (span.end - action.at).words(),
                if last_work > Some(action.at) { "worked again" } else { "stayed idle" }
            );
            PolicyAction {
                at: action.at,
                kind: action.kind,
                cluster: run.cluster.clone(),
                job: run.job.clone(),
                since: action.zero_since,
                evidence: format!(
                    "all its GPUs at 0% for {}",
                    (action.at - action.zero_since).words()
                ),
                grace: rules.settings.grace(),
                reason: action.doubt.as_ref().map(|doubt| doubt.code().to_owned()),
                outcome: Some(action.doubt.map_or(afterwards, |doubt| doubt.to_string())),
            }
        });
    Ok(actions.collect())
}

/// An import has one mean for the whole run, so only a mean of 0% says anything of each moment.
fn imported_histories(store: &Store, run: &Run, span: Span) -> Result<Vec<GpuHistory>> {
    if run.usage.zero != run.usage.imported {
        return Ok(Vec::new());
    }
    let mut sample = Sample { span, zero: span.len(), ..Sample::default() };
    sample.means[Metric::Utilization] = Some(Mean { over: span.len(), value: 0 });
    let holds = store.detail(run.clone())?.holds.into_iter();
    let histories = holds.map(|hold| GpuHistory {
        node: hold.node,
        device: hold.device,
        power_limit_watts: None,
        samples: vec![sample],
    });
    Ok(histories.collect())
}
