//! The query behind `sgpu demand`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::access::VisibleRecords;
use super::{Basis, Query, QueryContext};
use crate::accounting::demand::{
    FitTally, OccupancyTally, PartitionTypes, WaitTally, coverage_of, waits_by_reason,
};
use crate::model::breakdown::{BreakdownQuery, Dimension};
use crate::model::demand::{Demand, DemandQuery, QueueCoverage, StoredWaits, TypeDemand};
use crate::model::query::Scope;
use crate::model::{Span, Usage};
use crate::wire::v1::routes;

impl Query for DemandQuery {
    const ROUTE: &'static str = routes::DEMAND;
    type Answer = Demand;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<Demand> {
        let max_margin = Self::MAX_MARGIN_PERCENT;
        ensure!(self.margin_percent <= max_margin, "give a margin from 0 to {max_margin} percent");
        let records = &context.records;
        let scope = &self.scope;

        // The totals come from the same place as those of `sgpu report --by type`.
        let by_type = BreakdownQuery::new(self.window, scope.clone(), &[Dimension::Type]);
        let breakdown = records.breakdown(&by_type)?;
        let window = breakdown.window;
        let mut usage: BTreeMap<Option<String>, Usage> = BTreeMap::new();
        for row in &breakdown.rows {
            *usage.entry(row.labels.gpu_type.name().map(str::to_owned)).or_default() += row.usage;
        }

        // A waiting job is on no node, so a filter on nodes leaves its reason unknown.
        let requested = Span::new(window.start, self.window.end.max(window.end));
        let mut stored_waits = StoredWaits::default();
        if scope.nodes.is_empty() {
            stored_waits = records.queue_waits(scope, requested)?;
        }

        let mut occupancy = OccupancyTally::default();
        let mut waits = WaitTally::new(window, &stored_waits.watched);
        let measured_percent = context.config.findings.general.measured_percent;
        let mut fits = FitTally::new(self.margin_percent, measured_percent);
        records.each_run_demand(scope, window, |run| {
            occupancy.add(run);
            waits.add(run);
            fits.add(run);
        })?;
        // Capacity belongs to whole nodes, and has no meaning for some of their jobs.
        let mut occupancies = BTreeMap::new();
        if !scope.filters_jobs() {
            occupancies = occupancy.finish(&records.node_supplies(scope, window)?, window);
        }

        // A type that nobody used is a fact for buying too.
        for gpu_type in occupancies.keys() {
            usage.entry(gpu_type.clone()).or_default();
        }
        let type_demand = |(gpu_type, usage)| TypeDemand {
            usage,
            occupancy: occupancies.get(&gpu_type).copied(),
            waits: waits.of_type(&gpu_type),
            fit_unknown: fits.unknown(&gpu_type),
            gpu_type,
        };
        let mut types: Vec<TypeDemand> = usage.into_iter().map(type_demand).collect();
        types.sort_by_key(|demand| Reverse(demand.usage.allocated));

        let mut reasons = Vec::new();
        if !stored_waits.rows.is_empty() {
            reasons = waits_by_reason(&stored_waits, &partition_types(records, scope, window)?);
        }
        let coverage = coverage_of(&stored_waits, window, requested);
        Ok(Demand {
            window,
            rounded: breakdown.rounded,
            first_record: breakdown.first_record,
            types,
            reasons,
            queue: QueueCoverage { waited: waits.waited, seen: waits.seen, ..coverage },
            waits: waits.finish(),
            fits: fits.finish(),
        })
    }

    fn basis(&self, _: &Demand) -> Basis {
        Basis { scope: self.scope.clone(), until: self.window.end }
    }
}

/// Everyone's runs show what a partition has, whichever jobs the query picks.
fn partition_types(
    records: &VisibleRecords,
    scope: &Scope,
    window: Span,
) -> Result<PartitionTypes> {
    let everyone = Scope { clusters: scope.clusters.clone(), ..Scope::default() };
    let by = [Dimension::Cluster, Dimension::Partition, Dimension::Type];
    let mut types = PartitionTypes::default();
    for row in records.breakdown(&BreakdownQuery::new(window, everyone, &by))?.rows {
        let labels = row.labels;
        if let (Some(cluster), Some(partition)) = (labels.cluster.name(), labels.partition.name()) {
            types.add(cluster, partition, labels.gpu_type.name());
        }
    }
    Ok(types)
}
