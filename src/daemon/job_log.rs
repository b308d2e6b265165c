//! The debug lines by which an admin follows one job: with `SGPU_LOG=debug`, search the log for
//! `job 123:`. The number is the job's raw id. Nothing is computed while debug lines are off.

use tracing::{Level, debug, enabled};

use crate::accounting::run_evidence::RunEvidence;
use crate::model::replication::{Batch, ReplicatedRow};
use crate::model::{Grant, Hook, HookKind, JobState, RawJobId, SlurmJobReport};

pub fn hook_read(hook: &Hook) {
    let kind = match hook.kind {
        HookKind::Prolog => "Prolog",
        HookKind::Epilog => "Epilog",
    };
    debug!("job {}: read its {kind} from the spool, with {}", hook.job.raw_id, gpus(&hook.grants));
}

pub fn slurm_reported(service: &str, reports: &[SlurmJobReport]) {
    for report in reports {
        debug!(
            "job {}: {service} reports state {}, {}",
            report.job.raw_id,
            state(report.job.state),
            if report.here {
                format!("with {} on this node", gpus(&report.grants))
            } else {
                "not on this node".to_owned()
            }
        );
    }
}

/// `before` is what the store had of this run until this commit.
pub fn committed(before: Option<&RunEvidence>, run: &RunEvidence) {
    if !enabled!(Level::DEBUG) || before.is_some_and(|before| !run.has_changed_since(before)) {
        return;
    }
    let id = run.job.raw_id;
    let Some(record) = run.record() else {
        if run.is_duplicate {
            debug!("job {id}: ignored a hook that repeated an earlier one");
        } else {
            debug!("job {id}: stored a hook that matches no run; it is not shown until confirmed");
        }
        return;
    };
    if run.prolog.is_none() && before.and_then(RunEvidence::record).is_none() {
        debug!(
            "job {id}: adopted without a Prolog; its start is known by `{}`",
            record.start.by.word()
        );
    }
    if let Some(end) = record.end
        && run.epilog.is_none()
        && before.is_none_or(RunEvidence::is_open)
    {
        debug!("job {id}: closed without an Epilog; its end is known by `{}`", end.by.word());
    }
    debug!(
        "job {id}: committed to this node's store as {}, in state {}",
        if record.end.is_some() { "ended" } else { "open" },
        state(record.job.state)
    );
}

/// The jobs whose records are in one batch. The list is empty while debug lines are off.
pub struct SentJobs(Vec<RawJobId>);

pub fn sending(batch: &Batch) -> SentJobs {
    let mut ids = Vec::new();
    if enabled!(Level::DEBUG)
        && let Some(changes) = &batch.changes
    {
        for row in &changes.rows {
            if let Ok(ReplicatedRow::Record { record, .. }) = serde_json::from_str(row.get()) {
                debug!("job {}: sending its record to the collector", record.job.raw_id);
                ids.push(record.job.raw_id);
            }
        }
    }
    SentJobs(ids)
}

impl SentJobs {
    pub fn acknowledged(self) {
        for id in self.0 {
            debug!("job {id}: the collector has acknowledged its record");
        }
    }

    pub fn not_acknowledged(self, cause: &dyn std::fmt::Display) {
        for id in self.0 {
            debug!("job {id}: the collector has not acknowledged its record: {cause:#}");
        }
    }
}

fn gpus(grants: &[Grant]) -> String {
    if grants.is_empty() {
        return "no GPUs".to_owned();
    }
    let indexes: Option<Vec<String>> =
        grants.iter().map(|grant| Some(grant.index?.to_string())).collect();
    match (indexes, grants.len()) {
        (Some(indexes), _) => format!("GPUs {}", indexes.join(",")),
        (None, 1) => "1 GPU (it does not say which)".to_owned(),
        (None, count) => format!("{count} GPUs (it does not say which)"),
    }
}

fn state(state: Option<JobState>) -> &'static str {
    state.map_or("unknown", JobState::word)
}
