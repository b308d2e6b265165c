//! Sorts ended runs into cohorts, whose runs would fare alike if all nodes were healthy.

use std::collections::HashMap;

use super::Symptom;
use crate::model::{JobState, Millis, Span, UnixMs};

/// A shorter run is mostly its start-up.
const MIN_LENGTH_FOR_SPEED: Millis = Millis::seconds(120);
/// Below this a run is a notebook or waits for input, and says nothing about the node's speed.
const MIN_UTILIZATION_FOR_SPEED: f64 = 0.15;
/// A user's job names that are rarer than this share one cohort.
const MIN_RUNS_OF_A_KIND: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

/// Stands for one user's runs of one kind, in one partition and on one type of GPU, either on one
/// node or on several. Runs are compared only within a cohort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CohortKey {
    user: UserId,
    number: usize,
}

impl CohortKey {
    pub fn user(self) -> UserId {
        self.user
    }
}

struct Cohort {
    key: CohortKey,
    /// The cohort that takes these runs if their kind is rare.
    of_rare_kinds: CohortKey,
    runs: u32,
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
    cohorts: Vec<Cohort>,
    nodes: Vec<NodeName>,
    /// Each set of nodes that some run had.
    placements: Vec<Vec<NodeId>>,
    user_numbers: Numbering,
    cohort_numbers: Numbering,
    node_numbers: Numbering,
    placement_numbers: Numbering,
}

/// Numbers lists of names from 0, in the order in which they are first seen.
#[derive(Default)]
struct Numbering {
    numbers: HashMap<String, usize>,
    /// This is kept between calls, so that a list that is known costs no allocation.
    joined: String,
}

impl Numbering {
    fn of(&mut self, names: &[&str]) -> usize {
        self.joined.clear();
        for name in names {
            self.joined.push_str(name);
            self.joined.push('\0');
        }
        if let Some(number) = self.numbers.get(&self.joined) {
            return *number;
        }
        let number = self.numbers.len();
        self.numbers.insert(self.joined.clone(), number);
        number
    }
}

/// The runs that make one observation have the same key: their cohort, their day and their nodes.
type BatchKey = (CohortKey, UnixMs, usize);

/// The runs of a window, with those of one observation next to each other.
pub(super) struct Batches<'a> {
    placements: &'a [Vec<NodeId>],
    runs: Vec<(BatchKey, &'a RunOutcome)>,
}

impl RunOutcomes {
    /// A run whose user or nodes are unknown cannot be compared, and is left out.
    pub fn add(&mut self, run: &EndedRun) {
        if run.user.is_empty() || run.nodes.is_empty() {
            return;
        }
        let cohort = self.cohort(run);
        self.cohorts[cohort].runs += 1;
        let placement = self.placement(run);
        self.runs.push(RunOutcome {
            cohort,
            placement,
            end: run.span.end,
            allocated: run.allocated,
            failure_score: run.failure_score(),
            slowness_score: run.slowness_score(),
        });
    }

    fn cohort(&mut self, run: &EndedRun) -> usize {
        let width = if run.nodes.contains(',') { "several nodes" } else { "one node" };
        let names = [run.cluster, run.user, run.partition, run.gpu_type, width, run.kind()];
        let number = self.cohort_numbers.of(&names);
        if number < self.cohorts.len() {
            return number;
        }
        let user = UserId(self.user_numbers.of(&[run.cluster, run.user]));
        let [without_kind @ .., _] = names;
        let of_rare_kinds = CohortKey { user, number: self.cohort_numbers.of(&without_kind) };
        // The cohort of rare kinds may be new too.
        for number in self.cohorts.len()..=number.max(of_rare_kinds.number) {
            self.cohorts.push(Cohort { key: CohortKey { user, number }, of_rare_kinds, runs: 0 });
        }
        number
    }

    fn placement(&mut self, run: &EndedRun) -> usize {
        let placement = self.placement_numbers.of(&[run.cluster, run.nodes]);
        if placement == self.placements.len() {
            let nodes = run.nodes.split(',').map(|node| self.node_id(run.cluster, node)).collect();
            self.placements.push(nodes);
        }
        placement
    }

    fn node_id(&mut self, cluster: &str, node: &str) -> NodeId {
        let number = self.node_numbers.of(&[cluster, node]);
        if number == self.nodes.len() {
            self.nodes.push(NodeName { cluster: cluster.to_owned(), node: node.to_owned() });
        }
        NodeId(number)
    }

    pub fn nodes(&self) -> &[NodeName] {
        &self.nodes
    }

    pub(super) fn batches(&self) -> Batches<'_> {
        let mut runs = Vec::with_capacity(self.runs.len());
        for run in &self.runs {
            let cohort = &self.cohorts[run.cohort];
            let is_rare = cohort.runs < MIN_RUNS_OF_A_KIND;
            let key = if is_rare { cohort.of_rare_kinds } else { cohort.key };
            runs.push(((key, run.end.floor(Millis::DAY), run.placement), run));
        }
        runs.sort_unstable_by_key(|((cohort, day, placement), _)| {
            (cohort.number, *placement, day.0)
        });
        Batches { placements: &self.placements, runs }
    }
}

impl<'a> Batches<'a> {
    /// Returns the observations, with those of one cohort next to each other. `judged_from` has
    /// for each node the time up to which its runs are left out.
    pub fn observations(
        &self,
        symptom: Symptom,
        judged_from: &[Option<UnixMs>],
    ) -> Vec<Observation<'a>> {
        let mut observations = Vec::new();
        for batch in self.runs.chunk_by(|a, b| a.0 == b.0) {
            let ((cohort, _, placement), _) = batch[0];
            let nodes = &self.placements[placement];
            let left_out_until = nodes.iter().filter_map(|node| judged_from[node.0]).max();
            let mut observation = Observation {
                cohort,
                nodes,
                score: 0.0,
                first_end: UnixMs::NEVER,
                runs: 0,
                runs_hit: 0,
                gpu_time_hit: Millis::ZERO,
            };
            for (_, run) in batch.iter().filter(|(_, run)| Some(run.end) > left_out_until) {
                let score = match symptom {
                    Symptom::Failures => run.failure_score,
                    Symptom::Slowness => run.slowness_score,
                };
                let Some(score) = score else { continue };
                observation.score += score;
                observation.runs += 1;
                observation.first_end = observation.first_end.min(run.end);
                if symptom == Symptom::Slowness || score > 0.0 {
                    observation.runs_hit += 1;
                    observation.gpu_time_hit += run.allocated;
                }
            }
            if observation.runs > 0 {
                observation.score /= f64::from(observation.runs);
                observations.push(observation);
            }
        }
        observations
    }
}
