//! The queries for GPU time by group, and for the names by which it can be filtered.

use anyhow::{Result, ensure};

use super::missing_records::import_gap_warning;
use super::service::ONLY_OWN_RECORDS;
use super::{Basis, Query, QueryContext, Source};
use crate::model::UnixMs;
use crate::model::accounts::NO_TREE;
use crate::model::breakdown::{Breakdown, BreakdownQuery, Dimension};
use crate::model::names::{NamesQuery, RecordedNames};
use crate::model::query::Scope;
use crate::wire::v1::routes;

impl Query for BreakdownQuery {
    const ROUTE: &'static str = routes::BREAKDOWN;
    type Answer = Breakdown;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Breakdown> {
        ensure!(
            self.cuts.len() <= Self::MAX_CUTS,
            "the window is cut into more than {} periods: ask for a shorter time",
            Self::MAX_CUTS
        );
        warnings.extend(import_gap_warning([self.window].into_iter(), context)?);
        let Some(depth) = self.roll_up else { return context.records.breakdown(self) };

        let by = [&self.by[..], &[Dimension::Cluster]].concat();
        let mut breakdown = context.records.breakdown(&Self { by, ..self.clone() })?;
        let tree = context.records.account_tree()?;
        if tree.is_empty() {
            warnings.push(NO_TREE.to_owned());
        }
        for row in &mut breakdown.rows {
            let cluster = row.labels.cluster.name().unwrap_or_default();
            let account = row.labels.account.name();
            row.rolled_up_account =
                account.map(|account| tree.rolled_up(cluster, account, depth).to_owned());
        }
        Ok(breakdown)
    }

    fn basis(&self, _: &Breakdown) -> Basis {
        Basis { scope: self.scope.clone(), until: self.window.end }
    }
}

impl Query for NamesQuery {
    const ROUTE: &'static str = routes::NAMES;
    type Answer = RecordedNames;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<RecordedNames> {
        context.records.names(self)
    }

    fn basis(&self, _: &RecordedNames) -> Basis {
        Basis { scope: Scope::default(), until: UnixMs::EPOCH }
    }
}

impl Source<'_> {
    /// Returns a warning for each name in some filters that no record has. This is only advice, so
    /// a failure is left to the view's own query.
    pub fn unknown_name_warnings(&self, scope: &Scope, qos: &[String]) -> Vec<String> {
        if *scope == Scope::default() && qos.is_empty() {
            return Vec::new();
        }
        let reply = match self.ask(&NamesQuery { nodes: scope.nodes.clone(), qos: qos.to_vec() }) {
            Ok(reply) => reply,
            Err(error) => {
                tracing::debug!("cannot check the names in the filters: {error:#}");
                return Vec::new();
            }
        };
        // One node does not know the names of its whole cluster.
        if reply.warnings.iter().any(|warning| warning.starts_with(ONLY_OWN_RECORDS)) {
            return Vec::new();
        }
        reply.answer.filter_warnings(scope, qos)
    }
}
