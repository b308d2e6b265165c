//! The finding on a run that hung while its GPUs looked busy. `accounting::stall` has the rule.

use super::finding;
use crate::model::{Finding, Millis, Run, Zone};

/// Describes the stall that is going on, or else the longest one.
pub fn stalled(run: &Run, zone: Zone) -> Option<Finding> {
    let stall = run.stalls.iter().max_by_key(|stall| (stall.is_ongoing, stall.span.len()))?;
    let began = zone.local(stall.span.start).format("%Y-%m-%d %H:%M:%S");
    let length = stall.span.len().to_text();
    let mut message = if stall.is_ongoing {
        format!("The job has been stalled for {length}, since {began}.")
    } else {
        format!("The job was stalled for {length}, from {began}.")
    };
    message += &format!(" {}", stall.evidence());
    if run.stalls.len() > 1 {
        let (count, total) = (run.stalls.len(), total_length(run).to_text());
        message += &format!(" It stalled {count} times, for {total} in all.");
    }
    let first_step = if stall.suspect.is_some() {
        "Look first at the process that differed, and at the job's output from that time."
    } else {
        "Look at the job's output from that time."
    };
    let advice = format!(
        "The GPUs probably waited for each other in NCCL or RCCL. {first_step} Set a timeout for \
         collective operations, so that a job which hangs ends."
    );
    Some(finding("stalled", message, &advice))
}

/// Returns true if stalls take up enough of a run to distort its means.
pub fn distorts_means(run: &Run) -> bool {
    total_length(run).0 * 10 > run.elapsed.0
}

fn total_length(run: &Run) -> Millis {
    Millis(run.stalls.iter().map(|stall| stall.span.len().0).sum())
}
