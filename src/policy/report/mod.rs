//! What a report says first: what changed since the period before, and what is worth doing.

mod changes;
#[cfg(test)]
pub mod examples;
mod recommendations;
#[cfg(test)]
mod tests;

pub use changes::{Change, ChangeKind, changes};
pub use recommendations::{Concern, Recommendation, deserves_own_report, owner, recommendations};

use crate::model::query::Scope;
use crate::model::report::{ReportData, UsageTotals};
use crate::model::{Millis, Span, Usage};

/// A figure stands for all the GPU time if it is known for this much of it.
const WHOLE_PERCENT: i64 = 99;

/// True if a figure that is known for `known` of the GPU time can be shown as a total.
pub fn covers_all(known: Millis, usage: &Usage) -> bool {
    known.0.saturating_mul(100) >= usage.allocated.0.saturating_mul(WHOLE_PERCENT)
}

/// The part of a period for which there are records, or None if there are none. Without records,
/// the period's figures are unknown and not 0.
pub fn recorded_span(data: &ReportData, totals: &UsageTotals, scope: &Scope) -> Option<Span> {
    let span = Span::new(totals.window.start.max(totals.first_record?), totals.window.end);
    let is_gap = data.overview.as_ref().is_some_and(|all| all.unrecorded.contains(&totals.window));
    // A filter hides the capacity, and it is no gap in the records if an account ran nothing.
    let has_records = totals.has_gpus() || (scope.filters_jobs() && !is_gap);
    (has_records && !span.is_empty()).then_some(span)
}

/// None if there is no whole.
pub fn percent(part: Millis, whole: Millis) -> Option<f64> {
    (whole > Millis::ZERO).then(|| 100.0 * part.as_seconds() / whole.as_seconds())
}
