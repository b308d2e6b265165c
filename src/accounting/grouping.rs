//! Adds up the rows of a breakdown to the groups that a user asked for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::billing::{CostedUsage, Pricing};
use crate::model::breakdown::{Breakdown, BreakdownRow, Grouping, GroupingKey, Labels};
use crate::model::report::GroupKey;
use crate::model::{Millis, Span, UnixMs, Zone};

/// One combination of the keys of a grouping.
#[derive(Clone, Debug, PartialEq)]
pub struct CostedGroup {
    pub labels: Labels,
    /// The part of the window that is in the group's day, week or month. It is the whole window if
    /// the grouping is not by time.
    pub period: Span,
    pub sums: CostedUsage,
}

/// Returns the groups that have GPU time, the largest first. Periods are in the order of time
/// instead: all of them if time is the first key, and otherwise those of each group.
pub fn groups(
    breakdown: &Breakdown,
    grouping: &Grouping,
    pricing: &Pricing,
    zone: Zone,
) -> Vec<CostedGroup> {
    let dimensions = grouping.dimensions();
    let mut shown_periods: BTreeMap<UnixMs, Span> = BTreeMap::new();
    let mut groups: BTreeMap<(Labels, UnixMs), CostedGroup> = BTreeMap::new();
    let mut sizes: BTreeMap<Labels, Millis> = BTreeMap::new();
    for row in &breakdown.rows {
        let period = *shown_periods.entry(row.period.start).or_insert_with(|| {
            let whole =
                grouping.calendar_unit().map(|unit| unit.containing(row.period.start, zone));
            whole.map_or(breakdown.window, |whole| whole.within(breakdown.window))
        });
        let labels = rolled_up(row).only(&dimensions);
        *sizes.entry(labels.clone()).or_default() += row.usage.allocated;
        let empty = CostedGroup { labels: labels.clone(), period, sums: CostedUsage::default() };
        groups.entry((labels, period.start)).or_insert(empty).sums += pricing.cost(row);
    }

    // The sorts keep the order of equal groups, which is by name and then by time.
    let mut groups: Vec<CostedGroup> = groups.into_values().collect();
    if matches!(grouping.keys().first(), Some(GroupingKey::Time(_))) {
        groups.sort_by_key(|group| (group.period.start, Reverse(group.sums.usage.allocated)));
    } else {
        groups.sort_by_cached_key(|group| Reverse(sizes[&group.labels]));
    }
    groups
}

fn rolled_up(row: &BreakdownRow) -> Labels {
    let account = row.rolled_up_account.clone().map(GroupKey::Named);
    Labels { account: account.unwrap_or(row.labels.account.clone()), ..row.labels.clone() }
}
