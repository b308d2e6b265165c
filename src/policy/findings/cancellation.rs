//! The finding on a run that the idle policy ended.

use super::finding;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::{Finding, Run};
use crate::policy::idle::was_cancelled_by;

/// Takes the run's recorded actions. Slurm itself says only that some admin cancelled the job.
pub fn cancelled_as_idle<'a>(
    run: &Run,
    mut actions: impl Iterator<Item = &'a PolicyAction>,
) -> Option<Finding> {
    let cancellation = actions
        .find(|action| action.kind == ActionKind::Cancellation && was_cancelled_by(run, action))?;
    let message = format!(
        "The cluster's idle policy cancelled this job, because all its GPUs had been at 0% for {}.",
        (cancellation.at - cancellation.since).to_text()
    );
    let advice = "Do the steps that need no GPU in a job of their own, and end an interactive job \
                  when you stop using it. `sgpu idle --acts` shows the warning and the readings.";
    Some(finding("cancelled_as_idle", message, advice))
}
