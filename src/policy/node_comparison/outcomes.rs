//! Sorts ended runs into cohorts, whose runs would fare alike if all nodes were healthy.

use std::collections::HashMap;
use std::hash::Hash;

use super::Symptom;
use crate::model::{JobState, Millis, Span, UnixMs};

/// A shorter run is mostly its start-up.
const MIN_LENGTH_FOR_SPEED: Millis = Millis::seconds(120);
/// Below this a run is a notebook or waits for input, and says nothing about the node's speed.
const MIN_UTILIZATION_FOR_SPEED: f64 = 0.15;
/// A user's job names that are rarer than this share one cohort.
const MIN_RUNS_OF_A_KIND: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeName {
    pub cluster: String,
    pub node: String,
}

/// A position in [`RunOutcomes::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub usize);

/// Stands for one user of one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UserId(usize);

/// What the comparison needs of a run. A name that is unknown is empty.
#[derive(Clone, Copy, Debug)]
pub struct EndedRun<'a> {
    pub cluster: &'a str,
    pub user: &'a str,
    pub partition: &'a str,
    pub name: &'a str,
    pub gpu_type: &'a str,
    /// The names of its nodes, with commas between them.
    pub nodes: &'a str,
    pub state: JobState,
    pub span: Span,
    pub allocated: Millis,
    pub measured: Millis,
    pub busy: Millis,
}

impl EndedRun<'_> {
    /// Returns None for an end that says nothing about the node, such as a cancellation.
    fn failure_score(&self) -> Option<f64> {
        match self.state {
            JobState::Failed | JobState::NodeFail | JobState::BootFail => Some(1.0),
            JobState::Completed | JobState::Timeout => Some(0.0),
            _ => None,
        }
    }

    fn slowness_score(&self) -> Option<f64> {
        let is_mostly_measured = 2 * self.measured.0 > self.allocated.0;
        if self.span.len() < MIN_LENGTH_FOR_SPEED || !is_mostly_measured {
            return None;
        }
        let utilization = self.busy.0 as f64 / self.measured.0 as f64;
        (utilization >= MIN_UTILIZATION_FOR_SPEED).then(|| -utilization.ln())
    }

    /// The first word of the name tells `jupyter` from `train`, and not `lr-3` from `lr-4`.
    fn kind(&self) -> &str {
        let mut words = self.name.split(|letter: char| !letter.is_alphabetic());
        words.find(|word| !word.is_empty()).unwrap_or_default()
    }
}

/// Runs are compared only if all of this is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CohortKey {
    user: usize,
    partition: usize,
    gpu_type: usize,
    is_multi_node: bool,
    /// This is None for the rare kinds, which are compared together.
    kind: Option<usize>,
}

impl CohortKey {
    pub fn user(self) -> UserId {
        UserId(self.user)
    }
}

struct RunOutcome {
    cohort: usize,
    placement: usize,
    end: UnixMs,
    allocated: Millis,
    failure_score: Option<f64>,
    slowness_score: Option<f64>,
}

/// One cohort's runs that ended on one day on the same nodes. The tasks of a sweep fail together,
/// so they count as one piece of evidence.
#[derive(Clone, Debug)]
pub struct Observation<'a> {
    pub cohort: CohortKey,
    pub nodes: &'a [NodeId],
    /// The mean score of the runs.
    pub score: f64,
    pub first_end: UnixMs,
    pub runs: u32,
    /// The runs that would be the node's victims if it were bad, and their GPU time.
    pub runs_hit: u32,
    pub gpu_time_hit: Millis,
}

/// The ended runs of a window, in a compact form.
#[derive(Default)]
pub struct RunOutcomes {
    runs: Vec<RunOutcome>,
    /// Each cohort, with the number of its runs.
    cohorts: Vec<(CohortKey, u32)>,
    nodes: Vec<NodeName>,
    /// Each set of nodes that some run had.
    placements: Vec<Vec<NodeId>>,
    // These number what they have seen, from 0.
    text_ids: HashMap<String, usize>,
    user_ids: HashMap<[usize; 2], usize>,
    cohort_ids: HashMap<CohortKey, usize>,
    node_ids: HashMap<NodeName, usize>,
    placement_ids: HashMap<[usize; 2], usize>,
}

fn id_of<K: Eq + Hash>(ids: &mut HashMap<K, usize>, key: K) -> usize {
    let next = ids.len();
    *ids.entry(key).or_insert(next)
}

impl RunOutcomes {
    /// A run whose user or nodes are unknown cannot be compared, and is left out.
    pub fn add(&mut self, run: &EndedRun) {
        if run.user.is_empty() || run.nodes.is_empty() {
            return;
        }
        let cluster = self.text_id(run.cluster);
        let user = self.text_id(run.user);
        let key = CohortKey {
            user: id_of(&mut self.user_ids, [cluster, user]),
            partition: self.text_id(run.partition),
            gpu_type: self.text_id(run.gpu_type),
            is_multi_node: run.nodes.contains(','),
            kind: Some(self.text_id(run.kind())),
        };
        let cohort = id_of(&mut self.cohort_ids, key);
        match self.cohorts.get_mut(cohort) {
            Some((_, runs)) => *runs += 1,
            None => self.cohorts.push((key, 1)),
        }
        let placement = self.placement(cluster, run);
        self.runs.push(RunOutcome {
            cohort,
            placement,
            end: run.span.end,
            allocated: run.allocated,
            failure_score: run.failure_score(),
            slowness_score: run.slowness_score(),
        });
    }

    fn text_id(&mut self, text: &str) -> usize {
        match self.text_ids.get(text) {
            Some(id) => *id,
            None => id_of(&mut self.text_ids, text.to_owned()),
        }
    }

    fn placement(&mut self, cluster: usize, run: &EndedRun) -> usize {
        let list = self.text_id(run.nodes);
        let placement = id_of(&mut self.placement_ids, [cluster, list]);
        if placement == self.placements.len() {
            let nodes = run.nodes.split(',').map(|node| self.node_id(run.cluster, node)).collect();
            self.placements.push(nodes);
        }
        placement
    }

    fn node_id(&mut self, cluster: &str, node: &str) -> NodeId {
        let name = NodeName { cluster: cluster.to_owned(), node: node.to_owned() };
        let id = id_of(&mut self.node_ids, name.clone());
        if id == self.nodes.len() {
            self.nodes.push(name);
        }
        NodeId(id)
    }

    pub fn nodes(&self) -> &[NodeName] {
        &self.nodes
    }

    /// Returns the observations, with those of one cohort next to each other. `judged_from` has
    /// for each node the time up to which its runs are left out.
    pub(super) fn observations(
        &self,
        symptom: Symptom,
        judged_from: &[Option<UnixMs>],
    ) -> Vec<Observation<'_>> {
        let mut scored = Vec::new();
        for run in &self.runs {
            let score = match symptom {
                Symptom::Failures => run.failure_score,
                Symptom::Slowness => run.slowness_score,
            };
            let is_too_early = |node: &NodeId| Some(run.end) <= judged_from[node.0];
            if let Some(score) = score
                && !self.placements[run.placement].iter().any(is_too_early)
            {
                let (key, count) = self.cohorts[run.cohort];
                let cohort =
                    if count < MIN_RUNS_OF_A_KIND { CohortKey { kind: None, ..key } } else { key };
                scored.push(((cohort, run.end.floor(Millis::DAY), run.placement), score, run));
            }
        }
        scored.sort_unstable_by_key(|(batch, _, _)| *batch);

        let mut observations = Vec::new();
        for batch in scored.chunk_by(|a, b| a.0 == b.0) {
            let ((cohort, _, placement), _, first) = batch[0];
            let mut observation = Observation {
                cohort,
                nodes: &self.placements[placement],
                score: batch.iter().map(|(_, score, _)| score).sum::<f64>() / batch.len() as f64,
                first_end: first.end,
                runs: batch.len() as u32,
                runs_hit: 0,
                gpu_time_hit: Millis::ZERO,
            };
            for (_, score, run) in batch {
                observation.first_end = observation.first_end.min(run.end);
                if symptom == Symptom::Slowness || *score > 0.0 {
                    observation.runs_hit += 1;
                    observation.gpu_time_hit += run.allocated;
                }
            }
            observations.push(observation);
        }
        observations
    }
}
