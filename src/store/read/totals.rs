//! The totals of any window, by group and by period. `tally` adds them up.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::tally::{Selection, Tally};
use crate::model::breakdown::{Breakdown, BreakdownQuery, BreakdownRow, Dimension, Labels, Period};
use crate::model::query::{GroupBy, TotalsQuery};
use crate::model::report::{Group, GroupKey, GroupedTotals, UsageTotals};
use crate::model::{Millis, Span, UnixMs, Usage, Visibility};
use crate::store::Store;

/// An answer with more rows would take too long to send.
const MAX_ROWS: usize = 250_000;

impl Store {
    pub fn totals(&self, query: &TotalsQuery, visible: &Visibility) -> Result<UsageTotals> {
        Ok(self.grouped_totals(query, &[], visible)?.totals)
    }

    /// Returns the totals, and other groupings of them from the same pass. It is slow if some of
    /// the groupings are by node and some by owner, since no day cache has both.
    pub fn grouped_totals(
        &self,
        query: &TotalsQuery,
        other_groupings: &[GroupBy],
        visible: &Visibility,
    ) -> Result<GroupedTotals> {
        let groupings = [&[query.by], other_groupings].concat();
        let dimensions: Vec<Vec<Dimension>> =
            groupings.iter().map(|by| vec![Dimension::from(*by)]).collect();
        let selection = Selection { window: query.window, scope: &query.scope, qos: &[], visible };
        let mut tally = Tally::new(self, selection, &dimensions)?;
        let sums = tally.sum(tally.window)?;

        let mut grouped = groupings.into_iter().zip(&sums.groups).map(|(by, groups)| {
            let key = |labels: &Labels| labels.get(by.into()).clone();
            (by, largest_first(groups.iter().map(|(labels, usage)| (key(labels), *usage))))
        });
        let groups = grouped.next().map(|(_, groups)| groups).unwrap_or_default();
        let nodes: BTreeSet<String> = tally.epochs.iter().map(|epoch| epoch.node.clone()).collect();
        let outside = if query.scope.filters_jobs() { BTreeMap::new() } else { sums.outside };
        let totals = UsageTotals {
            window: sums.window,
            rounded: sums.window != tally.window,
            usage: sums.total,
            capacity: sums.capacity,
            groups,
            outside: largest_first(outside),
            nodes: nodes.into_iter().collect(),
            first_record: tally.first_record(),
        };
        Ok(GroupedTotals { totals, other_groupings: grouped.collect() })
    }

    pub fn breakdown(&self, query: &BreakdownQuery, visible: &Visibility) -> Result<Breakdown> {
        let selection =
            Selection { window: query.window, scope: &query.scope, qos: &query.qos, visible };
        let mut tally = Tally::new(self, selection, std::slice::from_ref(&query.by))?;
        let window = tally.window;
        let first_record = tally.first_record();
        let mut breakdown = Breakdown { window, first_record, ..Breakdown::default() };

        let mut periods = window.cut_at(query.cuts.iter().copied());
        periods.retain(|period| first_record.is_some_and(|first| first < period.end));
        // A cut is moved in the same way for both periods that it divides, so all time counts once.
        let stored_cut = |at: UnixMs| {
            if at == window.start || at == window.end {
                return Ok(at);
            }
            anyhow::Ok(self.nearest_stored_boundary(at)?.clamp(window.start, window.end))
        };
        for period in periods {
            let stored = Span::new(stored_cut(period.start)?, stored_cut(period.end)?);
            let mut sums = tally.sum(stored)?;
            breakdown.rounded |= sums.window != period;
            breakdown.window.start = breakdown.window.start.min(sums.window.start);
            breakdown.window.end = breakdown.window.end.max(sums.window.end);
            breakdown.inferred_type += sums.inferred_type;
            breakdown.periods.push(Period { span: period, capacity: sums.capacity });
            for (labels, usage) in sums.groups.pop().unwrap_or_default() {
                if usage.allocated > Millis::ZERO {
                    let row = BreakdownRow { period, labels, rolled_up_account: None, usage };
                    breakdown.rows.push(row);
                }
            }
            ensure!(
                breakdown.rows.len() <= MAX_ROWS,
                "the answer has more than {MAX_ROWS} groups: ask for a shorter time, group by \
                 fewer keys, or add a filter"
            );
        }
        Ok(breakdown)
    }

    fn nearest_stored_boundary(&self, at: UnixMs) -> Result<UnixMs> {
        let Span { start, end } = self.shortest_stored_span(at)?;
        Ok(if at - start <= end - at { start } else { end })
    }
}

fn largest_first(sums: impl IntoIterator<Item = (GroupKey, Usage)>) -> Vec<Group> {
    let mut groups: Vec<Group> =
        sums.into_iter().map(|(key, usage)| Group { key, usage }).collect();
    groups.retain(|group| group.usage.allocated > Millis::ZERO);
    groups.sort_by_key(|group| std::cmp::Reverse(group.usage.allocated));
    groups
}
