//! The query behind a bill. Its answer has GPU time and no money, because prices come from the
//! settings of whoever asks.

use std::collections::BTreeMap;

use super::breakdown::{Breakdown, BreakdownQuery, BreakdownRow, Labels};
use super::report::GroupKey;
use super::{JobId, Millis, RunId, Span, UnixMs};

#[derive(Clone, Debug, PartialEq)]
pub struct BillQuery {
    /// It groups by cluster, account, type and whatever else a price depends on. It cuts where a
    /// month ends or a price changes.
    pub usage: BreakdownQuery,
    pub with_runs: bool,
}

impl BillQuery {
    /// This bounds the memory that one answer takes in a service.
    pub const MAX_RUNS: u32 = 300_000;
}

/// The answer to a [`BillQuery`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BillableUsage {
    /// The window of the query, cut off where the records end, and wider if it was rounded.
    pub window: Span,
    /// True if the window was widened or a cut was moved, because the detail has expired.
    pub rounded: bool,
    pub groups: Vec<BillableGroup>,
    /// True if some GPU time was stored without a type, and was given that of the same GPUs.
    pub has_inferred_types: bool,
    /// True if the caller may not see every job. Those jobs are left out.
    pub is_private: bool,
    pub first_record: Option<UnixMs>,
}

impl BillableUsage {
    pub fn new(breakdown: Breakdown, mut runs: RunsByGroup) -> Self {
        let group = |BreakdownRow { period, labels, rolled_up_account, usage }| BillableGroup {
            period,
            payer: rolled_up_account.or(labels.account.name().map(str::to_owned)),
            gpu_time: usage.allocated,
            runs: runs.remove(&(period.start, labels.clone())).unwrap_or_default(),
            labels,
        };
        // The time of hidden jobs has no account, so it is on nobody's bill.
        let rows = breakdown.rows.into_iter().filter(|row| row.labels.account != GroupKey::Others);
        Self {
            window: breakdown.window,
            rounded: breakdown.rounded,
            groups: rows.map(group).collect(),
            has_inferred_types: breakdown.inferred_type > Millis::ZERO,
            is_private: false,
            first_record: breakdown.first_record,
        }
    }
}

/// GPU time that has one price, whatever the rates are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BillableGroup {
    /// No cut lies inside this period.
    pub period: Span,
    pub labels: Labels,
    /// The account to which the group's account is rolled up, or else that account itself.
    pub payer: Option<String>,
    pub gpu_time: Millis,
    /// This is empty unless the query asked for runs.
    pub runs: Vec<(BilledRun, Millis)>,
}

/// What a bill says about a run.
#[derive(Clone, Debug, PartialEq)]
pub struct BilledRun {
    pub id: RunId,
    pub job_id: JobId,
    pub cluster: String,
    pub name: Option<String>,
    pub user: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub start: UnixMs,
    pub end: Option<UnixMs>,
}

/// Runs with their GPU time, by the start of the period and the labels of their group.
pub type RunsByGroup = BTreeMap<(UnixMs, Labels), Vec<(BilledRun, Millis)>>;
