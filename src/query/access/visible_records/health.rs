//! The records of the hardware's health, as one caller may see them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::VisibleRecords;
use crate::config::HealthSettings;
use crate::model::fault::{FaultSelection, NodeFault};
use crate::model::health::{Acknowledgement, JobsHit, ProblemId, Severity};
use crate::model::query::Scope;
use crate::model::{Finding, GpuUuid, Millis, RunDetail, Span, UnixMs, Uptime};
use crate::policy::findings::node_fault;
use crate::policy::node_comparison::RunOutcomes;
use crate::store::CardStay;

/// Stands for an admin's text, which may name another user's job.
const PRIVATE: &str = "(private)";

impl VisibleRecords<'_> {
    /// Every run counts in the sums, but only those that the caller may see are named.
    pub fn jobs_hit(
        &self,
        fault: &NodeFault,
        severity: Severity,
        scope: &Scope,
        window: Span,
    ) -> Result<Option<JobsHit>> {
        self.store.jobs_hit(fault, severity, scope, window, &self.visibility)
    }

    pub fn acknowledgements(&self) -> Result<BTreeMap<ProblemId, Acknowledgement>> {
        let mut all = self.store.acknowledgements()?;
        self.hide_texts(all.iter_mut().map(|known| &mut known.note));
        Ok(all.into_iter().map(|known| (known.id, known)).collect())
    }

    pub fn availability(&self, scope: &Scope) -> Result<BTreeMap<(String, String), Vec<Uptime>>> {
        let mut by_node = self.store.availability(scope)?;
        self.hide_texts(by_node.values_mut().flatten().map(|uptime| &mut uptime.reason));
        Ok(by_node)
    }

    fn hide_texts<'a>(&self, texts: impl Iterator<Item = &'a mut Option<String>>) {
        if !self.shows_everything() {
            texts.flatten().for_each(|text| PRIVATE.clone_into(text));
        }
    }

    // The methods below describe devices and nodes, and name no job and no user.

    /// The time by which a fault's age is judged.
    pub fn present_time(&self) -> Result<UnixMs> {
        self.store.now()
    }

    pub fn faults(
        &self,
        scope: &Scope,
        window: Span,
        selection: FaultSelection,
    ) -> Result<Vec<NodeFault>> {
        self.store.faults(scope, window, selection)
    }

    pub fn unfollowed_faults(
        &self,
        scope: &Scope,
        window: Span,
        acknowledged_at: impl Fn(ProblemId) -> Option<UnixMs>,
    ) -> Result<Vec<NodeFault>> {
        self.store.unfollowed_faults(scope, window, acknowledged_at)
    }

    /// The answer keeps no way to tell whose runs they were.
    pub fn run_outcomes(&self, scope: &Scope, window: Span) -> Result<RunOutcomes> {
        self.store.run_outcomes(scope, window)
    }

    pub fn unavailable_by_node(
        &self,
        scope: &Scope,
        window: Span,
    ) -> Result<Vec<(String, Millis)>> {
        self.store.unavailable_by_node(scope, window)
    }

    pub fn card_stays(&self, scope: &Scope, uuid: Option<&GpuUuid>) -> Result<Vec<CardStay>> {
        self.store.card_stays(scope, uuid)
    }

    /// The finding for a run that failed just after a fault on one of its nodes.
    pub(super) fn node_fault(
        &self,
        detail: &RunDetail,
        settings: &HealthSettings,
    ) -> Result<Option<Finding>> {
        let run = &detail.run;
        let Some(before) = node_fault::time_before_failure(run) else { return Ok(None) };
        let nodes = run.recorded_nodes.clone();
        if nodes.is_empty() {
            return Ok(None);
        }
        let scope = Scope { clusters: vec![run.cluster.clone()], nodes, ..Scope::default() };
        let found_within = Span::new(before.start, before.end + node_fault::LINK_READING_DELAY);
        let signs = node_fault::Signs {
            events: self.store.events_on_nodes_of(run, before)?,
            faults: self.store.faults(&scope, found_within, FaultSelection::All)?,
        };
        Ok(node_fault::of(detail, &signs, settings))
    }
}
