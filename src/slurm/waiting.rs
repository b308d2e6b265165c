//! Picks the jobs that wait for GPUs out of a listing of the whole queue.

use std::collections::BTreeMap;

use super::QueueJob;
use crate::model::waiting::{WaitKey, WaitingJobs};
use crate::model::{Portion, Share};

const MAX_REASON_CHARS: usize = 120;
/// Slurm's reason for the tasks that an array's own limit holds back.
const ARRAY_LIMIT: &str = "JobArrayTaskLimit";

pub fn waiting_jobs(queue: &[QueueJob]) -> BTreeMap<WaitKey, WaitingJobs> {
    let mut waiting: BTreeMap<WaitKey, WaitingJobs> = BTreeMap::new();
    for queued in queue.iter().filter(|queued| queued.is_pending()) {
        let Some((gpu_type, gpus)) = request(queued) else { continue };
        let job = &queued.job;
        let key = WaitKey {
            uid: job.uid,
            user: job.user.clone().unwrap_or_default(),
            account: job.account.clone().unwrap_or_default(),
            partitions: job.partition.clone().unwrap_or_default(),
            gpu_type,
            reason: short_reason(queued.reason.as_deref().unwrap_or("None")),
        };
        // Slurm gives one reason for all waiting tasks, but more GPUs would start only so many.
        let startable = match array_limit(&queued.shown_id) {
            Some(limit) if queued.waits_for_gpus() => queued.tasks.min(limit),
            _ => queued.tasks,
        };
        let mut add = |key: WaitKey, tasks: u32| {
            let sum = waiting.entry(key).or_default();
            sum.jobs += i64::from(tasks);
            sum.gpus.0 = sum.gpus.0.saturating_add(gpus.0.saturating_mul(tasks.into()));
        };
        if startable < queued.tasks {
            let held_back = WaitKey { reason: ARRAY_LIMIT.to_owned(), ..key.clone() };
            add(held_back, queued.tasks - startable);
        }
        add(key, startable);
    }
    waiting
}

/// Returns the type and the amount of GPUs that one task asks for, or None if it asks for none.
fn request(queued: &QueueJob) -> Option<(String, Share)> {
    match queued.portion {
        Portion::Shards(_) => return Some(("shard".to_owned(), Share::NONE)),
        Portion::MpsUnits(percent) => {
            return Some(("mps".to_owned(), Share::WHOLE.part(percent, 100)?));
        }
        _ => {}
    }
    let count = queued.job.gpus.filter(|count| *count > 0)?;
    let mut types: Vec<String> = queued.models.iter().map(|name| name.to_lowercase()).collect();
    types.sort();
    types.dedup();
    let each = match &types[..] {
        [only] => Share::of_mig_type(only).unwrap_or(Share::WHOLE),
        _ => Share::WHOLE,
    };
    Some((types.join(","), Share(each.0 * i64::from(count))))
}

/// Returns the 4 of `120_[5-99%4]`: the number of tasks that may run at once.
fn array_limit(shown_id: &str) -> Option<u32> {
    let (_, limit) = shown_id.strip_suffix(']')?.rsplit_once('%')?;
    limit.parse().ok().filter(|limit| *limit > 0)
}

/// Some reasons go on to name nodes, accounts or an error, and so differ from job to job.
fn short_reason(reason: &str) -> String {
    let summary = reason.split([':', '(']).next().map(str::trim).filter(|text| !text.is_empty());
    summary.unwrap_or(reason).chars().take(MAX_REASON_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::client::SlurmCommand;
    use crate::slurm::queue;

    const FIELDS: [&str; 7] =
        ["JobID", "JobArrayID", "State", "Reason", "NumNodes", "OverSubscribe", "tres-per-node"];

    /// Gives `type reason jobs GPUs` for each group.
    fn groups(lines: &str) -> Vec<String> {
        let rows = queue::read(&SlurmCommand::delimited(&FIELDS), &mut lines.as_bytes()).unwrap();
        let rows: Vec<QueueJob> = rows.iter().map(|row| QueueJob::clone(row)).collect();
        let describe = |(key, sum): (WaitKey, WaitingJobs)| {
            format!("{} {} {} {:.2}", key.gpu_type, key.reason, sum.jobs, sum.gpus.fraction())
        };
        waiting_jobs(&rows).into_iter().map(describe).collect()
    }

    #[test]
    fn each_waiting_task_counts_once_with_the_gpus_that_it_asks_for() {
        for (lines, expected) in [
            ("1|1|RUNNING|None|1|OK|gres:gpu:2|", &[][..]),
            ("1|1|PENDING|Resources|1|NO|N/A|", &[]),
            ("1|1|PENDING|None|2|OK|gres:gpu:H100:4|", &["h100 None 1 8.00"]),
            ("1|1|REQUEUED|BeginTime|1|OK|gres:gpu:1|", &[" BeginTime 1 1.00"]),
            (
                "1|1_[1-9:2]|PENDING|Priority|1|OK|gres:gpu:2|\n2|1_0|PENDING|Priority|1|OK|gres:gpu:2|",
                &[" Priority 6 12.00"],
            ),
            (
                "1|1_[1-100%4]|PENDING|Resources|1|OK|gres:gpu:1|",
                &[" JobArrayTaskLimit 96 96.00", " Resources 4 4.00"],
            ),
            ("1|1_[1-100%4]|PENDING|Dependency|1|OK|gres:gpu:1|", &[" Dependency 100 100.00"]),
            ("1|1|PENDING|Priority|1|OK|gres:gpu:1g.10gb:7|", &["1g.10gb Priority 1 1.00"]),
            ("1|1|PENDING|Priority|1|OK|gres:mps:30|", &["mps Priority 1 0.30"]),
            ("1|1|PENDING|Priority|1|OK|gres:shard:2|", &["shard Priority 1 0.00"]),
        ] {
            assert_eq!(groups(lines), expected, "{lines}");
        }
    }

    #[test]
    fn a_reason_keeps_no_name_of_a_node_or_an_account() {
        for (reason, expected) in [
            ("ReqNodeNotAvail, UnavailableNodes:gpu[1-4]", "ReqNodeNotAvail, UnavailableNodes"),
            (
                "Job's account not permitted to use this partition (gpu allows a not b)",
                "Job's account not permitted to use this partition",
            ),
            ("(odd)", "(odd)"),
        ] {
            assert_eq!(short_reason(reason), expected);
        }
        assert_eq!(short_reason(&"学".repeat(5000)).chars().count(), MAX_REASON_CHARS);
    }
}
