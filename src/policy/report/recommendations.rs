//! Chooses the few things that a report's reader should do.
//!
//! No GPU-hour is at stake twice. Idle, stalled, unmeasured, unavailable and outside time are
//! separate parts of the capacity, and a job's idle time is listed with the job or with its owner,
//! never both. Hardware problems have no hours of their own, since those are in the other parts.

use std::cmp::Reverse;
use std::mem::discriminant;

use super::percent;
use crate::config::Thresholds;
use crate::model::health::{Problem, Severity};
use crate::model::query::{GroupBy, Scope};
use crate::model::report::{Group, GroupKey, ReportData};
use crate::model::{Metric, Millis, Run, Usage};

const MAX_RECOMMENDATIONS: usize = 5;
/// More of one kind are listed only in the places that no other kind takes.
const PREFERRED_OF_ONE_KIND: usize = 3;
const MIN_GPU_TIME: Millis = Millis::HOUR;
/// Less than one part in this many of the largest waste is not worth the reader's time.
const MAX_RATIO_TO_LARGEST: i64 = 50;
const MAX_NAMED_NODES: usize = 3;
/// Short pauses count as time at 0% too, so only this much of it shows GPUs that were left unused.
const UNUSED_PERCENT: f64 = 25.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Concern<'a> {
    /// `usage` leaves out the jobs that are listed alone.
    IdleUser {
        user: &'a str,
        usage: Box<Usage>,
        most_idle_run: Option<&'a Run>,
    },
    IdleJob(&'a Run),
    StalledJobs {
        user: &'a str,
    },
    /// The worst problem comes first.
    Hardware(&'a [Problem]),
    /// `nodes` are those with the most of this time.
    Unavailable {
        nodes: Vec<String>,
    },
    Unmeasured {
        nodes: Vec<String>,
    },
    OutsideSlurm {
        largest_user: Option<&'a Group>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recommendation<'a> {
    pub concern: Concern<'a>,
    /// The GPU time at stake. It is None for hardware problems.
    pub gpu_time: Option<Millis>,
}

fn at_stake(gpu_time: Millis, concern: Concern) -> Recommendation {
    Recommendation { concern, gpu_time: Some(gpu_time) }
}

/// The largest waste comes first. A critical problem comes next, however small the others are.
pub fn recommendations<'a>(
    data: &'a ReportData,
    by: GroupBy,
    scope: &Scope,
    thresholds: &Thresholds,
) -> Vec<Recommendation<'a>> {
    let mut candidates = Vec::new();
    for group in data.grouped_by(by, GroupBy::User).unwrap_or_default() {
        if let GroupKey::Named(user) = &group.key {
            let rules = UserRules { thresholds, lists_all_jobs: scope.users.len() == 1 };
            candidates.extend(rules.apply(user, group.usage, &data.most_idle_runs));
        }
    }
    // The nodes are the admins' business, and not that of one account or user.
    if !scope.filters_jobs() {
        candidates.extend(of_nodes(data, by));
    }
    let mut chosen = largest(candidates);
    if scope.users.len() == 1 {
        // This line has what is left of the user's idle time, so it follows their jobs.
        chosen.sort_by_key(|one| matches!(one.concern, Concern::IdleUser { .. }));
    }

    let problems = data.overview.as_ref().map_or(&[][..], |overview| &overview.problems);
    if let Some(worst) = problems.first() {
        let place = if worst.severity == Severity::Critical { 1 } else { MAX_RECOMMENDATIONS - 1 };
        let hardware = Recommendation { concern: Concern::Hardware(problems), gpu_time: None };
        make_room(&mut chosen);
        chosen.insert(place.min(chosen.len()), hardware);
    }
    chosen
}

struct UserRules<'a> {
    thresholds: &'a Thresholds,
    /// True in a report on one user, whose reader wants to know which jobs to change.
    lists_all_jobs: bool,
}

impl UserRules<'_> {
    fn apply<'a>(
        &self,
        user: &'a str,
        mut usage: Usage,
        most_idle_runs: &'a [Run],
    ) -> Vec<Recommendation<'a>> {
        let mut found = Vec::new();
        if let Some(stalled) = usage.stalled_time() {
            found.push(at_stake(stalled, Concern::StalledJobs { user }));
        }
        // No program keeps a GPU at 100%, so the idle time of a busy user is no waste.
        let is_busy = |usage: &Usage| !is_below(usage, self.thresholds.busy_percent);
        let lists_jobs = self.lists_all_jobs || is_busy(&usage);
        let mut most_idle_run = None;
        for run in most_idle_runs.iter().filter(|run| owner(run).as_deref() == Some(user)) {
            let is_wasteful = is_below(&run.usage, self.thresholds.low_utilization_percent);
            // A run that the period cuts is clipped by quarter-hours, and can exceed the exact sum.
            let idle = run.usage.idle().min(usage.idle());
            if lists_jobs && is_wasteful && idle >= MIN_GPU_TIME {
                found.push(at_stake(idle, Concern::IdleJob(run)));
                usage += -run.usage;
            } else {
                most_idle_run = most_idle_run.or(Some(run));
            }
        }
        if !is_busy(&usage) {
            let concern = Concern::IdleUser { user, usage: Box::new(usage), most_idle_run };
            found.push(at_stake(usage.idle(), concern));
        }
        found
    }
}

/// The name of a run's owner, as the groups of a report have it.
pub fn owner(run: &Run) -> Option<String> {
    run.job.user.clone().or_else(|| run.job.uid.map(|uid| uid.to_string()))
}

fn is_below(usage: &Usage, utilization_percent: f64) -> bool {
    usage.percent(Metric::Utilization).is_some_and(|percent| percent < utilization_percent)
}

fn of_nodes(data: &ReportData, by: GroupBy) -> Vec<Recommendation<'_>> {
    let mut found = Vec::new();
    if let Some(capacity) = data.totals.capacity {
        let by_node = data.overview.iter().flat_map(|overview| &overview.unavailable_by_node);
        let nodes = nodes_with_most(by_node.map(|(node, time)| (node, *time)).collect());
        found.push(at_stake(capacity.unavailable, Concern::Unavailable { nodes }));
    }
    let outside = data.totals.outside.iter().map(|group| group.usage.allocated);
    let outside = data
        .totals
        .capacity
        .map_or(Millis(outside.map(|time| time.0).sum()), |known| known.outside);
    let largest_user = data.totals.outside.first();
    found.push(at_stake(outside, Concern::OutsideSlurm { largest_user }));

    // Nothing can be done about imported runs that have no measurements.
    let mut unmeasured = Vec::new();
    for group in data.grouped_by(by, GroupBy::Node).unwrap_or_default() {
        if let (GroupKey::Named(node), Millis::ZERO) = (&group.key, group.usage.imported) {
            unmeasured.push((node, group.usage.unmeasured()));
        }
    }
    let total = Millis(unmeasured.iter().map(|(_, time)| time.0).sum());
    found.push(at_stake(total, Concern::Unmeasured { nodes: nodes_with_most(unmeasured) }));
    found
}

/// Names the fewest nodes that have more than half of the time. It names none if the time is spread
/// over too many for that.
fn nodes_with_most(mut times: Vec<(&String, Millis)>) -> Vec<String> {
    times.sort_by_key(|(_, time)| Reverse(*time));
    let total: i64 = times.iter().map(|(_, time)| time.0).sum();
    let mut named = Vec::new();
    let mut named_time = 0;
    for (node, time) in times.into_iter().take(MAX_NAMED_NODES) {
        named.push(node.clone());
        named_time += time.0;
        if 2 * named_time > total {
            return named;
        }
    }
    Vec::new()
}

fn largest(mut candidates: Vec<Recommendation>) -> Vec<Recommendation> {
    candidates.sort_by_key(|candidate| Reverse(candidate.gpu_time));
    let largest = candidates.first().and_then(|first| first.gpu_time).unwrap_or_default();
    let least = MIN_GPU_TIME.max(Millis(largest.0 / MAX_RATIO_TO_LARGEST));
    let mut chosen = Vec::new();
    for candidate in candidates.into_iter().filter(|candidate| candidate.gpu_time >= Some(least)) {
        if chosen.len() == MAX_RECOMMENDATIONS {
            let has_its_turn = count_like(&chosen, &candidate) < PREFERRED_OF_ONE_KIND;
            let Some(surplus) = surplus(&chosen).filter(|_| has_its_turn) else { continue };
            chosen.remove(surplus);
        }
        chosen.push(candidate);
    }
    chosen
}

fn count_like(chosen: &[Recommendation], one: &Recommendation) -> usize {
    chosen.iter().filter(|other| discriminant(&other.concern) == discriminant(&one.concern)).count()
}

/// The position of the smallest recommendation whose kind has more places than it is due.
fn surplus(chosen: &[Recommendation]) -> Option<usize> {
    chosen.iter().rposition(|one| count_like(chosen, one) > PREFERRED_OF_ONE_KIND)
}

fn make_room(chosen: &mut Vec<Recommendation>) {
    if chosen.len() == MAX_RECOMMENDATIONS {
        chosen.remove(surplus(chosen).unwrap_or(MAX_RECOMMENDATIONS - 1));
    }
}

/// True if a user has something to act on. This is stricter than the list for admins, because an
/// email about ordinary jobs teaches its reader to ignore the next one.
pub fn deserves_own_report(usage: &Usage, min_gpu_time: Millis, thresholds: &Thresholds) -> bool {
    let left_unused = percent(usage.zero, usage.measured()) >= Some(UNUSED_PERCENT);
    let is_idle = left_unused || is_below(usage, thresholds.low_utilization_percent);
    let idle = if is_idle { usage.idle() } else { Millis::ZERO };
    idle + usage.stalled_time().unwrap_or_default() >= min_gpu_time.max(MIN_GPU_TIME)
}
