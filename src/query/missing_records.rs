//! The warnings that records are missing in ways that no [`Coverage`](crate::model::Coverage)
//! shows. Any of them makes a bill incomplete.

use anyhow::Result;

use super::QueryContext;
use super::service::{ONLY_OWN_RECORDS, REJECTED_ADVICE};
use crate::model::{Millis, Span};
use crate::slurm::hostlist;

const NEVER_REPORTED: &str = "no daemon has ever reported for";
const NO_RECORDS: &str = "there are no records from";

/// True for the warnings of this module, and for that of a node which has only its own records.
pub fn tells_of_missing_records(warning: &str) -> bool {
    [NEVER_REPORTED, NO_RECORDS, ONLY_OWN_RECORDS].iter().any(|start| warning.starts_with(start))
        || warning.ends_with(REJECTED_ADVICE)
}

pub fn never_reported_warning(nodes: &[String]) -> Option<String> {
    (!nodes.is_empty()).then(|| format!("{NEVER_REPORTED} {}", hostlist::compress(nodes)))
}

pub(super) fn rejected_rows_warning(context: &QueryContext) -> Result<Option<String>> {
    let count = context.records.count_rejected()?;
    Ok((count > 0).then(|| {
        format!(
            "the collector has set aside {count} of the nodes' rows, so totals may be too low: \
             {REJECTED_ADVICE}"
        )
    }))
}

/// Warns if the imported runs end before the daemons began, and one of some periods has more than
/// a day in between. A shorter time may simply have had no job.
pub(super) fn import_gap_warning(
    mut periods: impl Iterator<Item = Span>,
    context: &QueryContext,
) -> Result<Option<String>> {
    let gap = context.records.gap_after_imports()?;
    Ok(periods.any(|period| period.within(gap).len() > Millis::DAY).then(|| {
        let [from, to] = [gap.start, gap.end].map(|at| context.config.timezone.date(at));
        format!(
            "{NO_RECORDS} {from} to {to}, so any use in that time is missing. An admin can add it \
             with `sgpu import sacct -S {from}`"
        )
    }))
}
