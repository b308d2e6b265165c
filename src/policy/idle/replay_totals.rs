//! Sums up the actions of a replay, so that an admin can weigh one rule against another.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::Millis;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::query::ReplayQuery;

/// The jobs that would have got one kind of action. Each run of a requeued job counts as a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AffectedJobs {
    pub jobs: u32,
    /// This is None if a job's owner is unknown, as it can be in an import.
    pub users: Option<u32>,
    /// How many of the jobs used a GPU again after their first such action.
    pub back_to_work: Option<u32>,
    /// How many others may have done so, at a time that has no readings.
    pub unmeasured: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReplayTotals {
    /// The time that was asked for. If none was, each partition's own applies.
    pub warn_after: Option<Millis>,
    pub cancel_after: Option<Millis>,
    pub warned: AffectedJobs,
    pub cancelled: AffectedJobs,
    /// The idle GPU time that the cancellations would have freed. Like `back_to_work`, it is None
    /// if an action has no aftermath.
    pub saved_gpu_time: Option<Millis>,
}

impl ReplayTotals {
    /// The actions must be in time order.
    pub fn of(query: &ReplayQuery, actions: &[PolicyAction]) -> Self {
        let cancellations = first_of_each_run(actions, ActionKind::Cancellation);
        let saved = cancellations.iter().map(|action| Some(action.aftermath?.idle_gpu_time.0));
        Self {
            warn_after: query.warn_after,
            cancel_after: query.cancel_after,
            warned: AffectedJobs::of(&first_of_each_run(actions, ActionKind::Warning)),
            cancelled: AffectedJobs::of(&cancellations),
            saved_gpu_time: saved.sum::<Option<i64>>().map(Millis),
        }
    }
}

impl AffectedJobs {
    fn of(actions: &[&PolicyAction]) -> Self {
        let owner = |action: &&PolicyAction| {
            action.job.user.clone().or_else(|| Some(action.job.uid?.to_string()))
        };
        let users: Option<BTreeSet<String>> = actions.iter().map(owner).collect();
        let count = |wanted: Option<bool>| {
            let answers = actions.iter().map(|action| Some(action.aftermath?.went_back_to_work));
            answers.map(|answer| Some(u32::from(answer? == wanted))).sum()
        };
        Self {
            jobs: actions.len() as u32,
            users: users.map(|users| users.len() as u32),
            back_to_work: count(Some(true)),
            unmeasured: count(None),
        }
    }
}

fn first_of_each_run(actions: &[PolicyAction], kind: ActionKind) -> Vec<&PolicyAction> {
    let mut first = BTreeMap::new();
    for action in actions.iter().filter(|action| action.kind == kind) {
        first.entry((&action.cluster, action.job.raw_id, action.job.slurm_start)).or_insert(action);
    }
    first.into_values().collect()
}
