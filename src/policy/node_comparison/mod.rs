//! Finds the nodes on which jobs fail more often, or run slower, than like jobs elsewhere.
//!
//! `outcomes` sorts the runs into cohorts that can be compared, `excess` has the statistical test,
//! and `trend` says when the trouble began and whether it is over. docs/bad-nodes.md describes the
//! method for admins.

mod excess;
mod outcomes;
#[cfg(test)]
mod tests;
mod trend;

use std::collections::{BTreeMap, BTreeSet};

use crate::model::health::ProblemCode;
use crate::model::{Millis, UnixMs};
use excess::{Cohorts, NodeSample};
pub use outcomes::{EndedRun, NodeName, RunOutcomes};
use outcomes::{NodeId, Observation};

/// Each test flags some node of a healthy cluster with at most this chance.
const MAX_FALSE_ALARM_CHANCE: f64 = 0.01;
/// The evidence must also be this strong without the user who adds most to it.
const MAX_CHANCE_WITHOUT_TOP_USER: f64 = 0.002;
const MIN_USERS: usize = 3;
/// A node with fewer observations could not reach the chance above.
const MIN_OBSERVATIONS: usize = 5;

/// What is compared between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    /// A run scores 1 if it failed, and 0 if it did not.
    Failures,
    /// A run scores minus the logarithm of its utilization, so that differences are ratios.
    Slowness,
}

impl Symptom {
    pub const ALL: [Self; 2] = [Self::Failures, Self::Slowness];

    pub fn code(self) -> ProblemCode {
        match self {
            Self::Failures => ProblemCode::FailingJobs,
            Self::Slowness => ProblemCode::Slow,
        }
    }

    /// A smaller excess in the mean score is not worth an admin's time, however certain it is.
    fn min_excess(self) -> f64 {
        match self {
            Self::Failures => 0.05,
            Self::Slowness => -f64::ln(0.9),
        }
    }

    /// Turns a mean score into a failure rate or a utilization.
    fn percent(self, score: f64) -> f64 {
        match self {
            Self::Failures => 100.0 * score,
            Self::Slowness => 100.0 * (-score).exp(),
        }
    }
}

/// A node that does worse than luck can explain.
#[derive(Clone, Debug, PartialEq)]
pub struct BadNode {
    pub name: NodeName,
    pub symptom: Symptom,
    pub since: UnixMs,
    /// The failure rate or the utilization on this node.
    pub percent_here: f64,
    /// The same figure for like runs on other nodes.
    pub percent_elsewhere: f64,
    pub compared_runs: u32,
    pub users: usize,
    /// Luck alone would give some node this result with at most this chance.
    pub chance: f64,
    /// The runs that failed or were slowed since then, and their GPU time.
    pub runs_hit: u32,
    pub gpu_time_hit: Millis,
}

#[derive(Debug, Default)]
pub struct NodeComparison {
    pub bad_nodes: Vec<BadNode>,
    /// The nodes that had ended runs, but too few comparable ones for either test.
    pub unjudged_nodes: Vec<NodeName>,
}

/// `acknowledged` gives the time up to which an admin has dealt with a node's problem. The node's
/// earlier runs are then left out.
pub fn compare(
    outcomes: &RunOutcomes,
    acknowledged: impl Fn(&NodeName, Symptom) -> Option<UnixMs>,
) -> NodeComparison {
    let mut bad_nodes = Vec::new();
    let mut judged = BTreeSet::new();
    let batches = outcomes.batches();
    for symptom in Symptom::ALL {
        let judged_from: Vec<Option<UnixMs>> =
            outcomes.nodes().iter().map(|name| acknowledged(name, symptom)).collect();
        let mut observations = batches.observations(symptom, &judged_from);
        // A bad node makes the nodes that share its jobs look bad too. So only the worst is taken,
        // and then the rest are compared again without its jobs.
        loop {
            let cohorts = Cohorts::of(&observations);
            let mut samples = cohorts.samples_by_node(outcomes.nodes().len());
            samples.retain(|_, sample| can_be_judged(sample));
            judged.extend(samples.keys().copied());
            let worst = worst_nodes(&samples, symptom, outcomes.nodes().len());
            if worst.is_empty() {
                break;
            }
            for (node, chance) in &worst {
                let name = &outcomes.nodes()[node.0];
                bad_nodes.extend(unless_over(name, symptom, &samples[node], *chance));
            }
            let is_on_worst =
                |each: &Observation| each.nodes.iter().any(|node| worst.contains_key(node));
            observations.retain(|observation| !is_on_worst(observation));
        }
    }
    let numbered = outcomes.nodes().iter().enumerate();
    let unjudged = numbered.filter(|(position, _)| !judged.contains(&NodeId(*position)));
    NodeComparison { bad_nodes, unjudged_nodes: unjudged.map(|(_, name)| name.clone()).collect() }
}

fn can_be_judged(sample: &NodeSample) -> bool {
    sample.len() >= MIN_OBSERVATIONS && sample.has_users(MIN_USERS)
}

/// Returns the node with the strongest evidence against it, if that is strong enough, with the
/// chance of a false alarm. Nodes that only ever ran jobs together cannot be told apart, and are
/// all returned.
fn worst_nodes(
    samples: &BTreeMap<NodeId, NodeSample>,
    symptom: Symptom,
    node_count: usize,
) -> BTreeMap<NodeId, f64> {
    let mut suspects = BTreeMap::new();
    for (node, sample) in samples {
        if sample.mean_excess() < symptom.min_excess() {
            continue;
        }
        // This is Bonferroni's correction.
        let chance = sample.chance_by_luck() * node_count as f64;
        if chance <= MAX_FALSE_ALARM_CHANCE && holds_for_several_users(sample) {
            suspects.insert(*node, chance);
        }
    }
    let smallest = suspects.values().copied().fold(f64::INFINITY, f64::min);
    suspects.retain(|_, chance| *chance == smallest);
    suspects
}

/// One user's broken sweep is no evidence against the node that it happened to run on.
fn holds_for_several_users(sample: &NodeSample) -> bool {
    let mut worse_here = sample.excess_by_user();
    worse_here.retain(|_, excess| *excess > 0.0);
    let top_user = worse_here.iter().max_by(|a, b| a.1.total_cmp(b.1));
    worse_here.len() >= MIN_USERS
        && top_user.is_some_and(|(user, _)| {
            sample.without(*user).chance_by_luck() <= MAX_CHANCE_WITHOUT_TOP_USER
        })
}

fn unless_over(
    name: &NodeName,
    symptom: Symptom,
    sample: &NodeSample,
    chance: f64,
) -> Option<BadNode> {
    let in_order = sample.in_time_order();
    let excesses: Vec<f64> = in_order.iter().map(|compared| compared.excess()).collect();
    if trend::has_recovered(&excesses) {
        return None;
    }
    let since_onset = in_order.get(trend::onset(&excesses)..)?;
    let hit = since_onset.iter().map(|compared| compared.observation);
    Some(BadNode {
        name: name.clone(),
        symptom,
        since: hit.clone().map(|observation| observation.first_end).min()?,
        percent_here: symptom.percent(sample.mean_score()),
        percent_elsewhere: symptom.percent(sample.mean_score() - sample.mean_excess()),
        compared_runs: in_order.iter().map(|compared| compared.observation.runs).sum(),
        users: sample.excess_by_user().len(),
        chance,
        runs_hit: hit.clone().map(|observation| observation.runs_hit).sum(),
        gpu_time_hit: Millis(hit.map(|observation| observation.gpu_time_hit.0).sum()),
    })
}
