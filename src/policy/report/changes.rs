//! Finds the few differences between two periods that are large enough to mention.

use std::collections::BTreeMap;

use super::{percent, recorded_span};
use crate::model::query::{GroupBy, Scope};
use crate::model::report::{Group, GroupKey, ReportData, UsageTotals};
use crate::model::{Metric, Millis, Span, words};

const MAX_CHANGES: usize = 3;
/// The GPUs held must change by this part of the larger figure.
const MIN_TOTAL_CHANGE: f64 = 0.05;
/// A group's GPUs must change by this part of its own larger figure, and by the next of the total.
const MIN_GROUP_CHANGE: f64 = 0.25;
const MIN_GROUP_SHARE: f64 = 0.01;
const MIN_PERCENT_POINTS: f64 = 3.0;
/// Utilization is compared only if it is known for this much of the GPU time of both periods.
const MIN_MEASURED_PERCENT: f64 = 50.0;

words! {
    /// The figure that changed. Amounts are compared as a mean number of GPUs, so that the periods
    /// may differ in length.
    ChangeKind {
        GpusHeld = "gpus_held",
        Utilization = "utilization_percent",
        Unavailable = "unavailable_percent",
        Measured = "measured_percent",
        GpusOfAccount = "account_gpus_held",
        GpusOfUser = "user_gpus_held",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub kind: ChangeKind,
    /// The account or the user.
    pub subject: Option<String>,
    pub before: f64,
    pub now: f64,
    /// How many GPUs the difference amounts to, by which changes of all kinds are ranked.
    gpus: f64,
}

/// One of the two periods.
struct Period<'a> {
    totals: &'a UsageTotals,
    recorded: Span,
}

impl Period<'_> {
    fn mean_gpus(&self, time: Millis) -> f64 {
        time.as_seconds() / self.recorded.len().as_seconds()
    }

    fn gpus_held(&self) -> f64 {
        self.mean_gpus(self.totals.usage.allocated)
    }
}

/// The largest change comes first. Gives None if there is nothing to compare with, because the
/// records cover less than half of the period before.
pub fn changes(data: &ReportData, by: GroupBy, scope: &Scope) -> Option<Vec<Change>> {
    let period =
        |totals| recorded_span(data, totals, scope).map(|recorded| Period { totals, recorded });
    let now = period(&data.totals)?;
    let before = period(data.before.as_ref()?)?;
    if 2 * before.recorded.len().0 < before.totals.window.len().0 {
        return None;
    }
    let mut changes = changes_of_totals(&before, &now);

    // A report on one account says which members changed, and any other which accounts did.
    let accounts_now = data.grouped_by(by, GroupBy::Account).unwrap_or_default();
    let accounts_before = data.grouped_before_by(by, GroupBy::Account);
    if let Some(accounts_before) = accounts_before.filter(|_| accounts_now.len() > 1) {
        let groups = [(&before, accounts_before), (&now, accounts_now)];
        changes.extend(changes_of_groups(ChangeKind::GpusOfAccount, groups));
    } else if by == GroupBy::User && scope.users.len() != 1 {
        let groups = [&before, &now].map(|period| (period, period.totals.groups.as_slice()));
        changes.extend(changes_of_groups(ChangeKind::GpusOfUser, groups));
    }
    changes.sort_by(|a, b| b.gpus.total_cmp(&a.gpus));
    changes.truncate(MAX_CHANGES);
    Some(changes)
}

fn changes_of_totals(before: &Period, now: &Period) -> Vec<Change> {
    fn measured(totals: &UsageTotals) -> Option<f64> {
        percent(totals.usage.measured(), totals.usage.allocated)
    }
    fn utilization(totals: &UsageTotals) -> Option<f64> {
        let is_known = measured(totals)? >= MIN_MEASURED_PERCENT;
        totals.usage.percent(Metric::Utilization).filter(|_| is_known)
    }
    fn unavailable(totals: &UsageTotals) -> Option<f64> {
        percent(totals.capacity?.unavailable, totals.capacity?.total)
    }
    let of_percent = |kind, figure: fn(&UsageTotals) -> Option<f64>, whole: Millis| {
        let (earlier, later) = figure(before.totals).zip(figure(now.totals))?;
        let points = (later - earlier).abs();
        let gpus = now.mean_gpus(whole) * points / 100.0;
        let change = Change { kind, subject: None, before: earlier, now: later, gpus };
        (points >= MIN_PERCENT_POINTS).then_some(change)
    };
    let allocated = now.totals.usage.allocated;
    let capacity = now.totals.capacity.unwrap_or_default().total;
    let held = of_gpus(ChangeKind::GpusHeld, None, [before.gpus_held(), now.gpus_held()]);
    let changes = [
        Some(held).filter(|change| change.is_more_than(MIN_TOTAL_CHANGE)),
        of_percent(ChangeKind::Utilization, utilization, allocated),
        of_percent(ChangeKind::Unavailable, unavailable, capacity),
        of_percent(ChangeKind::Measured, measured, allocated),
    ];
    changes.into_iter().flatten().collect()
}

/// Takes the period before, and then the report's own, each with its groups.
fn changes_of_groups(kind: ChangeKind, periods: [(&Period, &[Group]); 2]) -> Vec<Change> {
    let mut gpus: BTreeMap<&String, [f64; 2]> = BTreeMap::new();
    let mut most_held = 0.0_f64;
    for (index, (period, groups)) in periods.into_iter().enumerate() {
        most_held = most_held.max(period.gpus_held());
        for group in groups {
            if let GroupKey::Named(name) = &group.key {
                gpus.entry(name).or_default()[index] = period.mean_gpus(group.usage.allocated);
            }
        }
    }
    gpus.into_iter()
        .map(|(name, gpus)| of_gpus(kind, Some(name.clone()), gpus))
        .filter(|change| change.is_more_than(MIN_GROUP_CHANGE))
        .filter(|change| change.gpus >= MIN_GROUP_SHARE * most_held)
        .collect()
}

fn of_gpus(kind: ChangeKind, subject: Option<String>, [before, now]: [f64; 2]) -> Change {
    Change { kind, subject, before, now, gpus: (now - before).abs() }
}

impl Change {
    fn is_more_than(&self, part: f64) -> bool {
        self.gpus > part * self.before.max(self.now)
    }
}
