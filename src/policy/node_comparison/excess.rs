//! A stratified permutation test of whether one node's scores are higher than the others'.
//!
//! If the node is healthy, its observations are a random draw from each cohort. The chance that
//! such a draw scores as high as the node did is bounded by Chernoff's inequality, which holds for
//! draws without replacement too (Hoeffding, 1963). The usual normal approximation would be far too
//! bold here, because failures are rare and the chances that matter are tiny.

use std::collections::{BTreeMap, BTreeSet};

use super::outcomes::{NodeId, Observation, UserId};

/// Any slope gives a valid bound. These multiples of the one that is best for normal scores come
/// close enough to the best.
const SLOPE_FACTORS: [f64; 8] = [0.15, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0];
/// A draw that is fewer standard deviations above its mean is not worth the work of a bound.
const MIN_DEVIATIONS: f64 = 2.5;

struct Cohort<'a> {
    observations: &'a [Observation<'a>],
    mean: f64,
    variance: f64,
}

impl<'a> Cohort<'a> {
    fn of(observations: &'a [Observation<'a>]) -> Self {
        let count = observations.len() as f64;
        let scores = || observations.iter().map(|observation| observation.score);
        let mean = scores().sum::<f64>() / count;
        let variance = scores().map(|score| (score - mean).powi(2)).sum::<f64>() / count;
        Self { observations, mean, variance }
    }

    /// The logarithm of the moment-generating function of one draw, less the mean.
    fn cumulant(&self, slope: f64) -> f64 {
        let terms = self.observations.iter().map(|each| (slope * (each.score - self.mean)).exp());
        (terms.sum::<f64>() / self.observations.len() as f64).ln()
    }
}

pub struct Cohorts<'a>(Vec<Cohort<'a>>);

impl<'a> Cohorts<'a> {
    /// The observations of one cohort must be next to each other.
    pub fn of(observations: &'a [Observation<'a>]) -> Self {
        Self(observations.chunk_by(|a, b| a.cohort == b.cohort).map(Cohort::of).collect())
    }

    /// A cohort that ran on one node only has nothing to be compared with, and is left out.
    pub fn samples_by_node(&'a self, node_count: usize) -> BTreeMap<NodeId, NodeSample<'a>> {
        let mut samples = vec![NodeSample::default(); node_count];
        // For the cohort at hand: how many observations each node has, and the sum of their scores.
        let mut on_node = vec![(0, 0.0); node_count];
        for cohort in &self.0 {
            let placed = || {
                let observations = cohort.observations.iter();
                observations.flat_map(|each| each.nodes.iter().map(move |node| (node.0, each)))
            };
            for (node, observation) in placed() {
                on_node[node].0 += 1;
                on_node[node].1 += observation.score;
            }
            let total = cohort.mean * cohort.observations.len() as f64;
            for (node, observation) in placed() {
                let (count_here, sum_here) = on_node[node];
                let count_elsewhere = cohort.observations.len() - count_here;
                if count_elsewhere > 0 {
                    let elsewhere = (total - sum_here) / count_elsewhere as f64;
                    samples[node].0.push(Compared { observation, cohort, elsewhere });
                }
            }
            placed().for_each(|(node, _)| on_node[node] = (0, 0.0));
        }
        (0..).map(NodeId).zip(samples).collect()
    }
}

/// One of a node's observations, beside the rest of its cohort.
#[derive(Clone, Copy)]
pub struct Compared<'a> {
    pub observation: &'a Observation<'a>,
    cohort: &'a Cohort<'a>,
    /// The cohort's mean score on the other nodes.
    elsewhere: f64,
}

impl Compared<'_> {
    pub fn excess(&self) -> f64 {
        self.observation.score - self.elsewhere
    }
}

/// A node's observations that can be compared, with those of one cohort next to each other.
#[derive(Clone, Default)]
pub struct NodeSample<'a>(Vec<Compared<'a>>);

impl<'a> NodeSample<'a> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn mean_score(&self) -> f64 {
        self.0.iter().map(|compared| compared.observation.score).sum::<f64>() / self.len() as f64
    }

    pub fn mean_excess(&self) -> f64 {
        self.0.iter().map(Compared::excess).sum::<f64>() / self.len() as f64
    }

    pub fn has_users(&self, at_least: usize) -> bool {
        let mut users = BTreeSet::new();
        self.0.iter().any(|compared| {
            users.insert(compared.observation.cohort.user());
            users.len() >= at_least
        })
    }

    pub fn excess_by_user(&self) -> BTreeMap<UserId, f64> {
        let mut sums = BTreeMap::new();
        for compared in &self.0 {
            *sums.entry(compared.observation.cohort.user()).or_default() += compared.excess();
        }
        sums
    }

    pub fn without(&self, user: UserId) -> Self {
        let others = self.0.iter().filter(|compared| compared.observation.cohort.user() != user);
        Self(others.copied().collect())
    }

    pub fn in_time_order(&self) -> Vec<Compared<'a>> {
        let mut in_order = self.0.clone();
        in_order.sort_by_key(|compared| compared.observation.first_end);
        in_order
    }

    /// An upper bound on the chance that a healthy node scores this high.
    pub fn chance_by_luck(&self) -> f64 {
        let above_mean: f64 =
            self.0.iter().map(|compared| compared.observation.score - compared.cohort.mean).sum();
        let variance: f64 = self.0.iter().map(|compared| compared.cohort.variance).sum();
        if variance == 0.0 || above_mean < MIN_DEVIATIONS * variance.sqrt() {
            return 1.0;
        }
        let bound = |factor: f64| {
            let slope = factor * above_mean / variance;
            let by_cohort = self.0.chunk_by(|a, b| a.observation.cohort == b.observation.cohort);
            let cumulant: f64 =
                by_cohort.map(|draws| draws.len() as f64 * draws[0].cohort.cumulant(slope)).sum();
            (cumulant - slope * above_mean).exp()
        };
        SLOPE_FACTORS.into_iter().map(bound).fold(1.0, f64::min)
    }
}
