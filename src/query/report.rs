//! The queries behind `sgpu report`.

use anyhow::Result;

use super::access::VisibleRecords;
use super::{Basis, Query, QueryContext};
use crate::accounting::billing::Pricing;
use crate::config::Config;
use crate::model::breakdown::{BreakdownQuery, Dimension};
use crate::model::health::{HealthDetail, HealthQuery};
use crate::model::query::{GroupBy, ReportQuery, Scope, TotalsQuery};
use crate::model::report::{
    BillableTime, DetailExpired, Group, GroupedTotals, Overview, ReportData, RunStatistics,
    UsageTotals,
};
use crate::model::{Millis, Span, UnixMs};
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

        let with_accounts = same_pass.contains(&GroupBy::Account).then_some(GroupBy::Account);
        let earlier = TotalsQuery { window: self.before, ..query.clone() };
        let (before, accounts_before) =
            match earlier_totals(records, &earlier, first_record, with_accounts.as_slice())? {
                Some(GroupedTotals { totals, mut other_groupings }) => {
                    (Some(totals), other_groupings.pop().map(|(_, groups)| groups))
                }
                None => (None, None),
            };

        // Only the ledger has nodes and owners together.
        let needs_ledger =
            scope.filters_jobs() || (!scope.nodes.is_empty() && query.by == GroupBy::Node);
        if !needs_ledger || window.len() <= MAX_LEDGER_SCAN {
            other_groupings.extend(grouped(records, query, &second_pass)?);
        }

        let mut overview = None;
        let mut statistics = RunStatistics::default();
        let mut faulty_gpus = Vec::new();
        if self.with_details {
            let found = self.overview(context, &totals, before.is_some())?;
            let periods = [&totals].into_iter().chain(&before).chain(&found.earlier);
            let unrecorded = unrecorded_periods(records, scope, periods)?;
            overview = Some(Overview { accounts_before, unrecorded, ..found });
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
        let mut data = ReportData {
            totals,
            before,
            other_groupings,
            most_idle_runs,
            waits,
            memory,
            faulty_gpus,
            chart,
            overview,
            billable: None,
        };
        if let Some(by_price) = &self.by_price {
            data.billable = Some(self.billable_time(context, &data, by_price)?);
        }
        Ok(data)
    }

    fn basis(&self, _: &ReportData) -> Basis {
        Basis { scope: self.totals.scope.clone(), until: self.totals.window.end }
    }
}

impl ReportQuery {
    /// Also asks for what the rates under `[billing]` depend on, if there are any.
    pub fn with_rates(self, config: &Config) -> Self {
        let pricing = Pricing::new(config);
        let mut by_price = BreakdownQuery::new(self.totals.window, self.totals.scope.clone(), &[]);
        pricing.refine(&mut by_price);
        Self { by_price: pricing.varies().then_some(by_price), ..self }
    }

    /// Reads sums by day and open faults, and no runs.
    fn overview(
        &self,
        context: &QueryContext,
        totals: &UsageTotals,
        has_before: bool,
    ) -> Result<Overview> {
        let records = &context.records;
        let scope = &self.totals.scope;
        let imports = records.imports_span()?;
        let mut overview = Overview::default();
        for window in self.earlier.iter().take(Self::EARLIER_PERIODS).filter(|_| has_before) {
            // Only the total is wanted. The day cache of nodes is by far the smallest, but it has
            // no owners and no imported runs.
            let has_imports = imports.is_some_and(|span| !span.within(*window).is_empty());
            let by =
                if has_imports || scope.filters_jobs() { GroupBy::Model } else { GroupBy::Node };
            let query = TotalsQuery { window: *window, by, scope: scope.clone() };
            let Some(found) = earlier_totals(records, &query, totals.first_record, &[])? else {
                break;
            };
            overview.earlier.push(UsageTotals {
                groups: Vec::new(),
                outside: Vec::new(),
                nodes: Vec::new(),
                ..found.totals
            });
        }
        if scope.filters_jobs() || totals.window.is_empty() {
            return Ok(overview);
        }
        let health = HealthQuery {
            scope: scope.clone(),
            window: totals.window,
            gpu: None,
            detail: HealthDetail::Hardware,
        };
        overview.problems = health.answer(context, &mut Vec::new())?.problems;
        if totals.capacity.is_some_and(|capacity| capacity.unavailable > Millis::ZERO) {
            overview.unavailable_by_node = records.unavailable_by_node(scope, totals.window)?;
        }
        Ok(overview)
    }

    fn billable_time(
        &self,
        context: &QueryContext,
        data: &ReportData,
        by_price: &BreakdownQuery,
    ) -> Result<BillableTime> {
        let rows = |window: Span, shown: &[Dimension]| {
            let mut query = BreakdownQuery { window, ..by_price.clone() };
            query.by.extend(shown.iter().filter(|shown| !by_price.by.contains(shown)));
            unless_expired(query.answer(context, &mut Vec::new()).map(|breakdown| breakdown.rows))
        };
        let mut billable = BillableTime::default();
        let shown_periods = if self.with_details { usize::MAX } else { 1 };
        for (age, totals) in data.periods().take(shown_periods).enumerate() {
            let shown: &[Dimension] = if age == 0 {
                &[Dimension::User, Dimension::Account, Dimension::Partition, Dimension::Model]
            } else {
                &[]
            };
            let Some(rows) = rows(totals.window, shown)? else { break };
            billable.periods.push(rows);
        }
        // Nodes and accounts together need every row of the ledger.
        if self.totals.by == GroupBy::Node {
            billable.by_node = rows(data.totals.window, &[Dimension::Node])?;
        }
        Ok(billable)
    }
}

/// Tells the periods in which nothing was recorded from those in which the chosen jobs did not run.
fn unrecorded_periods<'a>(
    records: &VisibleRecords,
    scope: &Scope,
    periods: impl Iterator<Item = &'a UsageTotals>,
) -> Result<Vec<Span>> {
    let all_jobs = Scope { clusters: scope.clusters.clone(), ..Scope::default() };
    let mut unrecorded = Vec::new();
    for totals in periods.filter(|totals| scope.filters_jobs() && !totals.has_gpus()) {
        let query =
            TotalsQuery { window: totals.window, by: GroupBy::Model, scope: all_jobs.clone() };
        if unless_expired(records.totals(&query))?.is_some_and(|all| !all.has_gpus()) {
            unrecorded.push(totals.window);
        }
    }
    Ok(unrecorded)
}

/// Gives None for a period before the first record, or whose detail has expired.
fn earlier_totals(
    records: &VisibleRecords,
    query: &TotalsQuery,
    first_record: Option<UnixMs>,
    groupings: &[GroupBy],
) -> Result<Option<GroupedTotals>> {
    if first_record.is_none_or(|first| first >= query.window.end) {
        return Ok(None);
    }
    unless_expired(records.grouped_totals(query, groupings))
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
