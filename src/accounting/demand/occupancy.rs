//! How often each type of GPU was full, from the exact times at which runs held it.
//!
//! A GPU is *in service* while a run holds it, or while Slurm could give it to one. So a drained
//! node makes its type smaller, and does not make it look free.

use std::collections::{BTreeMap, BTreeSet};

use crate::accounting::spans::uncovered;
use crate::accounting::sum::ExactGpuTime;
use crate::model::demand::{NodeSupply, Occupancy, Placement, RunDemand};
use crate::model::{EpochId, Share, Span, UnixMs};

type GpuType = Option<String>;

/// Amounts of GPUs at one moment, in the unit of [`Share`], or a change of them.
#[derive(Clone, Copy, Default, PartialEq)]
struct Level {
    installed: i64,
    in_service: i64,
    held: i64,
}

/// Adds up amounts that each last for a span.
#[derive(Default)]
struct Steps(Vec<(UnixMs, Level)>);

impl Steps {
    fn add(&mut self, span: Span, level: Level) {
        if !span.is_empty() && level != Level::default() {
            let Level { installed, in_service, held } = level;
            let undo = Level { installed: -installed, in_service: -in_service, held: -held };
            self.0.extend([(span.start, level), (span.end, undo)]);
        }
    }

    /// Visits each span in which the sum does not change, in order of time.
    fn sweep(mut self, mut visit: impl FnMut(Span, Level)) {
        self.0.sort_unstable_by_key(|(at, _)| *at);
        let mut level = Level::default();
        let mut since = UnixMs::EPOCH;
        for (at, change) in self.0 {
            if at > since {
                visit(Span::new(since, at), level);
            }
            since = at;
            level.installed += change.installed;
            level.in_service += change.in_service;
            level.held += change.held;
        }
    }
}

#[derive(Default)]
struct NodeHolds {
    by_type: BTreeMap<GpuType, Vec<(Span, Share)>>,
    /// In these spans it is unknown how much of each type was held.
    unclear: Vec<Span>,
}

#[derive(Default)]
pub struct OccupancyTally {
    nodes: BTreeMap<EpochId, NodeHolds>,
    /// From the start of the first imported run of a type to the end of its last.
    imported: BTreeMap<GpuType, Span>,
}

impl OccupancyTally {
    pub fn add(&mut self, run: &RunDemand) {
        for held in run.held.iter().filter(|held| held.in_window.0 > 0) {
            let gpu_type = held.kind.gpu_type.clone();
            match (held.placement, held.share) {
                (Placement::Node(epoch), Some(share)) => {
                    let node = self.nodes.entry(epoch).or_default();
                    let holds = node.by_type.entry(gpu_type).or_default();
                    match holds.last_mut() {
                        // A run's GPUs on one node are kept as one, to save memory.
                        Some((span, sum)) if *span == held.span => sum.0 += share.0,
                        _ => holds.push((held.span, share)),
                    }
                }
                (Placement::Node(epoch) | Placement::SomewhereOn(epoch), _) => {
                    self.nodes.entry(epoch).or_default().unclear.push(held.span);
                }
                (Placement::Imported, _) => {
                    let all = self.imported.entry(gpu_type).or_insert(held.span);
                    *all = Span::new(all.start.min(held.span.start), all.end.max(held.span.end));
                }
            }
        }
    }

    /// A type whose capacity is unknown for the whole window is left out.
    pub fn finish(mut self, nodes: &[NodeSupply], window: Span) -> BTreeMap<GpuType, Occupancy> {
        let mut by_type: BTreeMap<GpuType, Steps> = BTreeMap::new();
        for node in nodes {
            let mut holds = self.nodes.remove(&node.epoch).unwrap_or_default();
            holds.unclear.sort_by_key(|span| span.start);
            let known = uncovered(node.known.within(window), &holds.unclear);
            let types: BTreeSet<&GpuType> = node.gpus.iter().map(|gpu| &gpu.gpu_type).collect();
            for gpu_type in types {
                let held = holds.by_type.remove(gpu_type).unwrap_or_default();
                let steps = by_type.entry(gpu_type.clone()).or_default();
                add_node(steps, node_steps(node, gpu_type, &held), &known);
            }
        }
        let mut occupancies = BTreeMap::new();
        for (gpu_type, steps) in by_type {
            // Imported runs were on nodes that sgpu may know nothing of.
            let mut imported: Vec<Span> = self
                .imported
                .iter()
                .filter(|(other, _)| **other == gpu_type || other.is_none() || gpu_type.is_none())
                .map(|(_, span)| *span)
                .collect();
            imported.sort_by_key(|span| span.start);
            let occupancy = summarize(steps, &uncovered(window, &imported));
            if occupancy.observed.0 > 0 {
                occupancies.insert(gpu_type, occupancy);
            }
        }
        occupancies
    }
}

/// In these steps, `in_service` is what Slurm could give out, whether or not it is held.
fn node_steps(node: &NodeSupply, gpu_type: &GpuType, held: &[(Span, Share)]) -> Steps {
    let mut steps = Steps::default();
    for gpu in node.gpus.iter().filter(|gpu| gpu.gpu_type == *gpu_type) {
        steps.add(gpu.span, Level { installed: gpu.share.0, ..Level::default() });
        for available in &node.available {
            let offered = Level { in_service: gpu.share.0, ..Level::default() };
            steps.add(gpu.span.within(*available), offered);
        }
    }
    for (span, share) in held {
        steps.add(*span, Level { held: share.0, ..Level::default() });
    }
    steps
}

fn add_node(cluster: &mut Steps, node: Steps, known: &[Span]) {
    node.sweep(|span, level| {
        // Two holds overlap if the end of the first was missed.
        let held = level.held.min(level.installed);
        let in_service = level.in_service.clamp(held, level.installed);
        let first = known.partition_point(|known| known.end <= span.start);
        for known in known[first..].iter().take_while(|known| known.start < span.end) {
            cluster.add(span.within(*known), Level { held, in_service, ..level });
        }
    });
}

fn summarize(steps: Steps, known: &[Span]) -> Occupancy {
    let mut occupancy = Occupancy::default();
    let [mut installed, mut in_service, mut held] = [ExactGpuTime::default(); 3];
    steps.sweep(|span, level| {
        for part in known.iter().map(|known| span.within(*known)) {
            if part.is_empty() || level.in_service == 0 {
                continue;
            }
            occupancy.observed += part.len();
            if 100 * level.held >= Occupancy::FULL_PERCENT * level.in_service {
                occupancy.full += part.len();
            }
            occupancy.most_held = occupancy.most_held.max(Share(level.held));
            installed.add(part.len(), Share(level.installed));
            in_service.add(part.len(), Share(level.in_service));
            held.add(part.len(), Share(level.held));
        }
    });
    Occupancy {
        installed: installed.millis(),
        in_service: in_service.millis(),
        held: held.millis(),
        ..occupancy
    }
}
