//! Sorts Slurm's reasons for a wait into a few causes, and sums the waiting by type of GPU.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::model::demand::{QueueCoverage, ReasonWaits, StoredWaits, WaitCause};
use crate::model::waiting::WaitTime;
use crate::model::{Millis, Span};

/// How each cause's reasons begin, as in Slurm's `job_state_reason.c`. Those with spaces are texts
/// that slurmctld gives in place of a code. The first match counts.
const CAUSES: [(WaitCause, &[&str]); 5] = [
    (WaitCause::Capacity, &["Resources", "Priority"]),
    (
        WaitCause::Blocked,
        &[
            "JobHeldAdmin",
            "JobHoldMaxRequeue",
            "BadConstraints",
            "InvalidAccount",
            "InvalidQOS",
            "AccountNotAllowed",
            "QOSNotAllowed",
            "PartitionConfig",
            "ReservationDeleted",
            "ReservationInvalid",
            "Job's account not permitted",
            "Job's QOS not permitted",
            "launch fail",
            "user env retrieval failed",
        ],
    ),
    (
        WaitCause::Unavailable,
        &[
            "ReqNodeNotAvail",
            "NodeDown",
            "PartitionDown",
            "PartitionInactive",
            "Reservation",
            "Nodes required for job are DOWN",
        ],
    ),
    (
        WaitCause::Limit,
        &["QOS", "Assoc", "Max", "AccountingPolicy", "PartitionNodeLimit", "PartitionTimeLimit"],
    ),
    (
        WaitCause::User,
        &["JobHeldUser", "Dependency", "BeginTime", "JobArrayTaskLimit", "job requeued in"],
    ),
];

pub fn cause_of(reason: &str) -> WaitCause {
    // Some releases print the texts with underscores.
    let reason = reason.replace('_', " ");
    let found = CAUSES.iter().find(|(_, all)| all.iter().any(|start| reason.starts_with(start)));
    found.map_or(WaitCause::Other, |(cause, _)| *cause)
}

/// The types of GPU on which the jobs of each partition have run.
#[derive(Default)]
pub struct PartitionTypes(BTreeMap<(String, String), BTreeSet<Option<String>>>);

impl PartitionTypes {
    pub fn add(&mut self, cluster: &str, partition: &str, gpu_type: Option<&str>) {
        let types = self.0.entry((cluster.to_owned(), partition.to_owned())).or_default();
        types.insert(gpu_type.map(str::to_owned));
    }

    /// The type that a job would have got in these partitions, if there is only one.
    fn only_type(&self, cluster: &str, partitions: &str) -> Option<String> {
        let mut types = BTreeSet::new();
        for partition in partitions.split(',') {
            types.extend(self.0.get(&(cluster.to_owned(), partition.to_owned()))?);
        }
        types.first().filter(|_| types.len() == 1).and_then(|only| Option::clone(only))
    }
}

/// The rows are in order of type and cause, and then the longest comes first.
pub fn waits_by_reason(stored: &StoredWaits, partition_types: &PartitionTypes) -> Vec<ReasonWaits> {
    let mut sums: BTreeMap<(Option<String>, &str, &str), WaitTime> = BTreeMap::new();
    for (cluster, key, time) in &stored.rows {
        let gpu_type = match key.gpu_type.as_str() {
            "" => partition_types.only_type(cluster, &key.partitions),
            requested => Some(requested.to_owned()),
        };
        *sums.entry((gpu_type, &key.partitions, &key.reason)).or_default() += *time;
    }
    let mut rows = Vec::new();
    for ((gpu_type, partitions, reason), time) in sums {
        let partitions = Some(partitions.to_owned()).filter(|names| !names.is_empty());
        let cause = cause_of(reason);
        rows.push(ReasonWaits { gpu_type, partitions, cause, reason: reason.to_owned(), time });
    }
    rows.sort_by_key(|row| (row.gpu_type.clone(), row.cause, Reverse(row.time.gpu_time)));
    rows
}

/// Says how long each queue was watched. `requested` is the window before it was cut off at the end
/// of the nodes' records, which can be a moment before the last listing.
pub fn coverage_of(stored: &StoredWaits, window: Span, requested: Span) -> QueueCoverage {
    let mut coverage = QueueCoverage::default();
    let mut covered = requested;
    for (cluster, spans) in &stored.watched {
        let time: &mut Millis = coverage.watched.entry(cluster.clone()).or_default();
        for span in spans {
            *time += span.within(window).len();
            covered = Span::new(covered.start.min(span.start), covered.end.max(span.end));
        }
    }
    if covered != requested {
        let end = if covered.end > requested.end { covered.end } else { window.end };
        coverage.wider_span = Some(Span::new(covered.start, end));
    }
    coverage
}
