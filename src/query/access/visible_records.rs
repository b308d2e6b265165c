//! The store as one caller may see it.
//!
//! The store itself is a private field, so a query that skips the privacy rule does not compile.
//! Every method here must leave out other users' jobs, or say why it need not.

mod accounts;
mod demand;
mod health;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use anyhow::Result;

use crate::config::Config;
use crate::model::action::PolicyAction;
use crate::model::bill::RunsByGroup;
use crate::model::breakdown::{Breakdown, BreakdownQuery};
use crate::model::names::{NamesQuery, RecordedNames};
use crate::model::query::{GroupBy, JobRun, Live, LiveRun, RunFilter, Scope, TotalsQuery};
use crate::model::report::{Chart, FaultyGpu, GroupedTotals, RunStatistics, UsageTotals};
use crate::model::{
    Coverage, Finding, HoldDetail, JobState, Millis, NodeReport, NodeStatus, RawJobId, RecentUsage,
    Run, RunDetail, Span, Timeline, TimelineMetrics, Visibility,
};
use crate::policy::findings;
use crate::policy::idle::{GpuHistory, KnownNames, OtherWork, PowerLimits};
use crate::query::Basis;
use crate::store::{NodeEpoch, Store};

/// A run that the caller may see. Only [`VisibleRecords::runs`] makes one.
pub struct VisibleRun(Run);

impl Deref for VisibleRun {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.0
    }
}

impl From<VisibleRun> for Run {
    fn from(VisibleRun(run): VisibleRun) -> Self {
        run
    }
}

pub struct VisibleRecords<'a> {
    store: &'a Store,
    visibility: Visibility,
    /// The last readings of the daemon that answers. A collector and a file have none.
    local_status: Option<NodeStatus>,
}

impl<'a> VisibleRecords<'a> {
    pub fn new(store: &'a Store, visibility: Visibility, local_status: Option<NodeStatus>) -> Self {
        Self { store, visibility, local_status }
    }

    pub fn shows_everything(&self) -> bool {
        self.visibility == Visibility::All
    }

    pub fn has_local_gpus(&self) -> bool {
        self.local_status.is_some()
    }

    /// The newest run comes first.
    pub fn runs(&self, filter: &RunFilter) -> Result<Vec<VisibleRun>> {
        Ok(self.store.runs(filter, &self.visibility)?.into_iter().map(VisibleRun).collect())
    }

    /// The findings take other users' processes on the run's GPUs into account, but the detail
    /// does not list those processes.
    pub fn detail_with_findings(
        &self,
        run: VisibleRun,
        timelines: Vec<Timeline>,
        config: &Config,
    ) -> Result<JobRun> {
        let mut detail = RunDetail { timelines, ..self.store.detail(run.into())? };
        let mut findings = Vec::from_iter(self.cancelled_as_idle(&detail.run)?);
        findings.extend(self.node_fault(&detail, &config.health)?);
        findings.extend(findings::of(&detail, config));
        self.hide_processes(&mut detail);
        Ok(JobRun { detail, findings })
    }

    fn cancelled_as_idle(&self, run: &Run) -> Result<Option<Finding>> {
        if run.job.state != Some(JobState::Cancelled) {
            return Ok(None);
        }
        let actions = self.store.actions_of_run(run)?;
        Ok(findings::cancelled_as_idle(run, actions.iter().map(|(action, _)| action)))
    }

    pub fn holds(&self, run: &VisibleRun) -> Result<Vec<HoldDetail>> {
        let mut detail = self.store.detail(Run::clone(run))?;
        self.hide_processes(&mut detail);
        Ok(detail.holds)
    }

    fn hide_processes(&self, detail: &mut RunDetail) {
        let owner = detail.run.job.uid;
        for hold in &mut detail.holds {
            hold.processes
                .retain(|process| process.uid == owner || self.visibility.shows(process.uid, None));
        }
    }

    /// The time that a run's timelines cover. The last seconds of a running job are left out while
    /// its nodes are not yet due to send them, since they would look like lost readings.
    pub fn timeline_window(&self, run: &VisibleRun) -> Result<Span> {
        let start = run.start.at;
        let end = start + run.elapsed;
        let received_until =
            if run.end.is_none() { self.store.run_received_until(run.id)? } else { None };
        Ok(Span::new(start, received_until.map_or(end, |until| until.clamp(start, end))))
    }

    pub fn run_timelines(
        &self,
        run: &VisibleRun,
        window: Span,
        steps: usize,
        metrics: TimelineMetrics,
    ) -> Result<Vec<Timeline>> {
        self.store.run_timelines(run, window, steps, metrics)
    }

    pub fn gpu_histories(&self, run: &VisibleRun, window: Span) -> Result<Vec<GpuHistory>> {
        self.store.gpu_histories(run, window)
    }

    pub fn other_work(&self, run: &VisibleRun, window: Span) -> Result<Vec<OtherWork>> {
        self.store.other_work(run, window)
    }

    pub fn totals(&self, query: &TotalsQuery) -> Result<UsageTotals> {
        self.store.totals(query, &self.visibility)
    }

    pub fn grouped_totals(
        &self,
        query: &TotalsQuery,
        groupings: &[GroupBy],
    ) -> Result<GroupedTotals> {
        self.store.grouped_totals(query, groupings, &self.visibility)
    }

    pub fn breakdown(&self, query: &BreakdownQuery) -> Result<Breakdown> {
        self.store.breakdown(query, &self.visibility)
    }

    pub fn names(&self, query: &NamesQuery) -> Result<RecordedNames> {
        let mut names = self.store.names(query, &self.visibility)?;
        // An account that only has sub-accounts is in no record.
        let tree = self.account_tree()?;
        let mut in_tree: BTreeSet<String> = tree.names().into_iter().map(str::to_owned).collect();
        self.keep_visible_accounts(&mut in_tree)?;
        let parents = tree.parent_names();
        let without_jobs = in_tree.difference(&names.accounts);
        names.parents_without_jobs =
            without_jobs.filter(|name| parents.contains(name.as_str())).cloned().collect();
        names.accounts.append(&mut in_tree);
        Ok(names)
    }

    pub fn billed_runs(&self, query: &BreakdownQuery, rows: &Breakdown) -> Result<RunsByGroup> {
        self.store.billed_runs(query, rows, &self.visibility)
    }

    pub fn run_statistics(&self, scope: &Scope, window: Span) -> Result<RunStatistics> {
        self.store.run_statistics(scope, window, &self.visibility)
    }

    pub fn faulty_gpus(&self, scope: &Scope, window: Span) -> Result<Vec<FaultyGpu>> {
        self.store.faulty_gpus(scope, window, &self.visibility)
    }

    pub fn chart(&self, scope: &Scope, window: Span) -> Result<Chart> {
        self.store.chart(scope, window, &self.visibility)
    }

    pub fn policy_actions(&self, window: Span) -> Result<Vec<PolicyAction>> {
        self.store.actions(window, &self.visibility)
    }

    /// The names of users, accounts and so on that have records. They say something of other
    /// users' jobs, so only a caller who may see everything gets them.
    pub fn known_names(&self, qos: &[String]) -> Result<Option<KnownNames>> {
        if !self.shows_everything() {
            return Ok(None);
        }
        self.store.known_names(qos).map(Some)
    }

    /// The last status of the nodes in a scope.
    pub fn nodes(&self, scope: &Scope) -> Result<Vec<NodeReport>> {
        let mut nodes = self.store.node_reports(scope)?;
        nodes.extend(self.local_epoch(scope)?.map(|epoch| self.local_report(epoch)));
        sort_by_name(&mut nodes);
        self.hide_jobs(&mut nodes);
        Ok(nodes)
    }

    /// The same, and the open runs with their usage in the last few seconds on each node.
    pub fn nodes_and_open_runs(&self, scope: &Scope) -> Result<Live> {
        let mut nodes = self.store.node_reports(scope)?;
        if let Some(epoch) = self.local_epoch(scope)? {
            let recent_usage = self.store.recent(&epoch)?;
            if let Some(status) = &mut nodes.push_mut(self.local_report(epoch)).status {
                status.runs = recent_usage;
            }
        }
        sort_by_name(&mut nodes);

        let mut recent_usage: BTreeMap<(String, RawJobId), Vec<RecentUsage>> = BTreeMap::new();
        for node in &mut nodes {
            let Some(status) = &mut node.status else { continue };
            for mut usage in std::mem::take(&mut status.runs) {
                usage.zero_for = status.zero_for(usage.raw_id);
                recent_usage.entry((node.cluster.clone(), usage.raw_id)).or_default().push(usage);
            }
        }
        self.hide_jobs(&mut nodes);

        let mut runs = Vec::new();
        let filter = RunFilter { open_only: true, scope: scope.clone(), ..RunFilter::default() };
        for run in self.runs(&filter)? {
            let recent = recent_usage.remove(&(run.cluster.clone(), run.job.raw_id));
            runs.push(LiveRun { run: run.into(), recent: recent.unwrap_or_default() });
        }
        Ok(Live { nodes, runs })
    }

    /// The epoch of the daemon that answers, if that is a node in the scope.
    fn local_epoch(&self, scope: &Scope) -> Result<Option<NodeEpoch>> {
        if self.local_status.is_none() {
            return Ok(None);
        }
        Ok(self.store.epochs()?.pop().filter(|epoch| scope.has_node(&epoch.cluster, &epoch.node)))
    }

    fn local_report(&self, NodeEpoch { cluster, node, .. }: NodeEpoch) -> NodeReport {
        NodeReport { cluster, node, age: Millis::ZERO, status: self.local_status.clone() }
    }

    fn hide_jobs(&self, nodes: &mut [NodeReport]) {
        for status in nodes.iter_mut().filter_map(|node| node.status.as_mut()) {
            status.runs.clear();
            status.hide(&self.visibility);
        }
    }

    // The methods below describe devices and nodes, and name no job and no user.

    pub fn node_timelines(
        &self,
        scope: &Scope,
        window: Span,
        steps: usize,
        metrics: TimelineMetrics,
    ) -> Result<Vec<Timeline>> {
        self.store.node_timelines(scope, window, steps, metrics)
    }

    pub fn power_limits(&self) -> Result<PowerLimits> {
        let reports = self.store.node_reports(&Scope::default())?;
        let statuses = reports.iter().filter_map(|report| report.status.as_ref());
        Ok(PowerLimits::of(statuses.chain(&self.local_status)))
    }

    pub fn imports_span(&self) -> Result<Option<Span>> {
        self.store.imports_span()
    }

    pub fn count_rejected(&self) -> Result<i64> {
        self.store.count_rejected()
    }

    pub fn coverage(&self, basis: &Basis) -> Result<Coverage> {
        self.store.coverage(&basis.scope, basis.until)
    }
}

/// Shorter names come first, so that `gpu9` comes before `gpu10`.
fn sort_by_name(nodes: &mut [NodeReport]) {
    nodes.sort_by(|a, b| {
        (&a.cluster, a.node.len(), &a.node).cmp(&(&b.cluster, b.node.len(), &b.node))
    });
}
