//! The queries behind `sgpu report`.

use anyhow::Result;

use super::access::VisibleRecords;
use super::{Basis, Query, QueryContext};
use crate::model::query::{GroupBy, ReportQuery, TotalsQuery};
use crate::model::report::{
    DetailExpired, Group, GroupedTotals, ReportData, RunStatistics, UsageTotals,
};
use crate::model::{Millis, Span};
use crate::wire::v1::routes;

/// A report of a longer window leaves out the groupings that need every row of the ledger.
const MAX_LEDGER_SCAN: Millis = Millis(100 * Millis::DAY.0);

impl Query for TotalsQuery {
    const ROUTE: &'static str = routes::TOTALS;
    type Answer = UsageTotals;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<UsageTotals> {
        context.records.totals(self)
    }

    fn basis(&self, _: &UsageTotals) -> Basis {
        Basis { scope: self.scope.clone(), until: self.window.end }
    }
}

impl Query for ReportQuery {
    const ROUTE: &'static str = routes::REPORT;
    type Answer = ReportData;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<ReportData> {
        let records = &context.records;
        let query = &self.totals;
        let scope = &query.scope;

        // Nodes have a day cache of their own. All other groupings share one, and so one pass.
        let mut same_pass = Vec::new();
        let mut second_pass = Vec::new();
        for &grouping in GroupBy::ALL {
            if !self.with_details || grouping == query.by {
                continue;
            }
            if grouping == GroupBy::Node || query.by == GroupBy::Node {
                second_pass.push(grouping);
            } else {
                same_pass.push(grouping);
            }
        }
        let GroupedTotals { totals, mut other_groupings } =
            records.grouped_totals(query, &same_pass)?;
        let window = totals.window;
        let first_record = totals.first_record;

        let mut before = None;
        if first_record.is_some_and(|first| first < self.before.end) {
            let earlier = TotalsQuery { window: self.before, ..query.clone() };
            before = unless_expired(records.totals(&earlier))?;
        }

        // Only the ledger has nodes and owners together.
        let needs_ledger =
            scope.filters_jobs() || (!scope.nodes.is_empty() && query.by == GroupBy::Node);
        if !needs_ledger || window.len() <= MAX_LEDGER_SCAN {
            other_groupings.extend(grouped(records, query, &second_pass)?);
        }

        let mut statistics = RunStatistics::default();
        let mut faulty_gpus = Vec::new();
        if self.with_details {
            statistics = records.run_statistics(scope, window)?;
            if !scope.filters_jobs() {
                faulty_gpus = records.faulty_gpus(scope, window)?;
            }
        }
        let mut chart = None;
        if self.with_chart {
            let start = first_record.unwrap_or(window.start).max(window.start);
            chart = Some(records.chart(scope, Span::new(start, window.end))?);
        }
        let RunStatistics { most_idle_runs, waits, memory } = statistics;
        Ok(ReportData {
            totals,
            before,
            other_groupings,
            most_idle_runs,
            waits,
            memory,
            faulty_gpus,
            chart,
        })
    }

    fn basis(&self, _: &ReportData) -> Basis {
        Basis { scope: self.totals.scope.clone(), until: self.totals.window.end }
    }
}

/// The time of a query grouped in other ways, or nothing if the records for that have expired.
fn grouped(
    records: &VisibleRecords,
    query: &TotalsQuery,
    groupings: &[GroupBy],
) -> Result<Vec<(GroupBy, Vec<Group>)>> {
    let Some((&first, others)) = groupings.split_first() else { return Ok(Vec::new()) };
    let query = TotalsQuery { by: first, ..query.clone() };
    let Some(GroupedTotals { totals, mut other_groupings }) =
        unless_expired(records.grouped_totals(&query, others))?
    else {
        return Ok(Vec::new());
    };
    other_groupings.insert(0, (first, totals.groups));
    Ok(other_groupings)
}

/// A part of the report whose records have expired is left out. Any other error is passed on.
fn unless_expired<T>(part: Result<T>) -> Result<Option<T>> {
    match part {
        Err(error) if error.is::<DetailExpired>() => Ok(None),
        part => part.map(Some),
    }
}
