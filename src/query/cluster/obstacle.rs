//! Finds why a cluster has no place for a job, now or at any time that can be foreseen.
//!
//! It starts from all GPUs and applies one condition of the request at a time. The first condition
//! that leaves too few nodes is the cause.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Mib, Millis};
use crate::slurm::fit::ResourceRequest;
use crate::slurm::{GpuModelCount, SlurmNode};

pub struct ClusterObstacle {
    pub cluster: Option<String>,
    pub obstacle: Obstacle,
}

#[derive(Debug, PartialEq)]
pub enum Obstacle {
    NoGpus,
    NoSuchModel {
        wanted: String,
        models: Vec<String>,
    },
    NotInPartitions {
        wanted: Vec<String>,
        partitions: Vec<String>,
    },
    TooFewNodes {
        nodes_needed: u32,
        gpus_per_node: u32,
        nodes_found: u32,
    },
    TooFewCpus {
        wanted: u32,
        max: u32,
    },
    PartitionsClosed {
        partitions: Vec<String>,
    },
    TimeLimit {
        max: Millis,
    },
    OutOfService {
        nodes: Vec<String>,
    },
    UnknownUse {
        nodes: Vec<String>,
    },
    TooLittleMemory {
        wanted: Mib,
        max_free: Mib,
    },
    /// Suitable nodes exist, but what occupies them has no time limit or is hidden.
    NoKnownEnd,
}

/// One node's GPUs of one model, as reached through one partition.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    node: &'a SlurmNode,
    model: &'a GpuModelCount,
    partition: &'a String,
}

impl Candidate<'_> {
    fn time_limit(&self) -> Option<Millis> {
        let limit = self.node.limits.iter().find(|(partition, _)| partition == self.partition);
        limit.map(|(_, limit)| *limit)
    }
}

/// `partitions` are those that the user named, if any.
pub fn find(nodes: &[SlurmNode], request: &ResourceRequest, partitions: &[String]) -> Obstacle {
    let mut candidates = Vec::new();
    for node in nodes {
        for model in node.models.iter().flatten().filter(|model| model.total > 0) {
            let in_partition = |partition| Candidate { node, model, partition };
            candidates.extend(node.partitions.iter().map(in_partition));
        }
    }
    if candidates.is_empty() {
        return Obstacle::NoGpus;
    }

    if let Some(wanted) = &request.model {
        let models = sorted(candidates.iter().filter_map(|gpus| gpus.model.name.as_ref()));
        let matches = |name: &String| name.to_lowercase().contains(&wanted.to_lowercase());
        candidates.retain(|gpus| gpus.model.name.as_ref().is_some_and(matches));
        if candidates.is_empty() {
            return Obstacle::NoSuchModel { wanted: wanted.clone(), models };
        }
    }
    // The search for a place spreads the GPUs over nodes in this same way.
    let largest_node = candidates.iter().map(|gpus| gpus.model.total).max().unwrap_or(1);
    let nodes_needed = request.gpus.div_ceil(largest_node).max(1);
    let gpus_per_node = request.gpus.div_ceil(nodes_needed);

    if !partitions.is_empty() {
        let with_gpus = sorted(candidates.iter().map(|gpus| gpus.partition));
        candidates.retain(|gpus| partitions.contains(gpus.partition));
        if candidates.is_empty() {
            return Obstacle::NotInPartitions {
                wanted: partitions.to_vec(),
                partitions: with_gpus,
            };
        }
    }
    candidates.retain(|gpus| gpus.model.total.saturating_sub(gpus.model.lost) >= gpus_per_node);
    let nodes_found = largest_group(&candidates);
    if nodes_found < nodes_needed {
        return Obstacle::TooFewNodes { nodes_needed, gpus_per_node, nodes_found };
    }
    among_large_nodes(candidates, request, nodes_needed)
}

/// Goes on with the nodes that have enough GPUs of the right model.
fn among_large_nodes(
    mut candidates: Vec<Candidate>,
    request: &ResourceRequest,
    nodes_needed: u32,
) -> Obstacle {
    let max_cpus = candidates.iter().filter_map(|gpus| gpus.node.cpus).max().unwrap_or(0);
    let max_free = candidates.iter().filter_map(|gpus| gpus.node.memory_idle).max();
    // This keeps the candidates that meet a condition. If too few do, it gives the others.
    let mut require = |condition: &dyn Fn(&Candidate) -> bool| {
        let failed: Vec<Candidate> = candidates.extract_if(.., |gpus| !condition(gpus)).collect();
        (largest_group(&candidates) < nodes_needed).then_some(failed)
    };
    let node_names = |failed: &[Candidate]| sorted(failed.iter().map(|gpus| &gpus.node.name));

    if require(&|gpus| gpus.node.cpus.is_none_or(|cpus| cpus >= request.cpus)).is_some() {
        return Obstacle::TooFewCpus { wanted: request.cpus, max: max_cpus };
    }
    if let Some(closed) = require(&|gpus| gpus.node.open_partitions.contains(gpus.partition)) {
        let partitions = sorted(closed.iter().map(|gpus| gpus.partition));
        return Obstacle::PartitionsClosed { partitions };
    }
    let allows_time =
        |gpus: &Candidate| gpus.time_limit().is_none_or(|max| request.time <= Some(max));
    if let Some(too_short) = require(&allows_time) {
        let max = too_short.iter().filter_map(Candidate::time_limit).max().unwrap_or_default();
        return Obstacle::TimeLimit { max };
    }
    if let Some(down) = require(&|gpus| gpus.node.available || gpus.node.only_reserved) {
        return Obstacle::OutOfService { nodes: node_names(&down) };
    }
    if let Some(unknown) = require(&|gpus| gpus.model.allocated.is_some()) {
        return Obstacle::UnknownUse { nodes: node_names(&unknown) };
    }
    match max_free {
        // A request for 1 MiB means that neither the user nor slurm.conf gave an amount.
        Some(max_free) if max_free < request.memory && request.memory > Mib(1) => {
            Obstacle::TooLittleMemory { wanted: request.memory, max_free }
        }
        _ => Obstacle::NoKnownEnd,
    }
}

/// The largest number of nodes that have the same GPU model and share a partition.
fn largest_group(candidates: &[Candidate]) -> u32 {
    let mut groups: BTreeMap<_, BTreeSet<&String>> = BTreeMap::new();
    for gpus in candidates {
        groups.entry((gpus.partition, &gpus.model.name)).or_default().insert(&gpus.node.name);
    }
    groups.values().map(|nodes| nodes.len() as u32).max().unwrap_or(0)
}

fn sorted<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    names.collect::<BTreeSet<_>>().into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(name: &str) -> Vec<String> {
        vec![name.to_owned()]
    }

    fn node() -> SlurmNode {
        let name = Some("h100".to_owned());
        let model =
            GpuModelCount { name, total: 8, allocated: Some(8), lost: 0, lost_unallocated: 0 };
        SlurmNode {
            name: "dgx1".to_owned(),
            partitions: names("main"),
            open_partitions: names("main"),
            limits: vec![("main".to_owned(), Millis::HOUR)],
            available: true,
            cpus: Some(64),
            memory_idle: Some(Mib(1000)),
            models: Some(vec![model]),
            ..SlurmNode::default()
        }
    }

    fn request() -> ResourceRequest {
        let user = "alice".to_owned();
        ResourceRequest { gpus: 1, model: None, cpus: 1, memory: Mib(1), time: None, user }
    }

    #[test]
    fn the_part_of_the_request_that_cannot_be_met_is_named() {
        for (request, expected) in [
            (
                ResourceRequest { model: Some("a100".to_owned()), ..request() },
                Obstacle::NoSuchModel { wanted: "a100".to_owned(), models: names("h100") },
            ),
            (
                ResourceRequest { gpus: 12, ..request() },
                Obstacle::TooFewNodes { nodes_needed: 2, gpus_per_node: 6, nodes_found: 1 },
            ),
            (
                ResourceRequest { cpus: 65, ..request() },
                Obstacle::TooFewCpus { wanted: 65, max: 64 },
            ),
            (
                ResourceRequest { time: Some(Millis::DAY), ..request() },
                Obstacle::TimeLimit { max: Millis::HOUR },
            ),
            (
                ResourceRequest { memory: Mib(2000), ..request() },
                Obstacle::TooLittleMemory { wanted: Mib(2000), max_free: Mib(1000) },
            ),
            (request(), Obstacle::NoKnownEnd),
        ] {
            assert_eq!(find(&[node()], &request, &[]), expected);
        }
        assert_eq!(
            find(&[node()], &request(), &names("cpu")),
            Obstacle::NotInPartitions { wanted: names("cpu"), partitions: names("main") }
        );
    }

    #[test]
    fn the_state_of_the_nodes_is_named() {
        for (node, expected) in [
            (SlurmNode { models: None, ..node() }, Obstacle::NoGpus),
            (
                SlurmNode { open_partitions: Vec::new(), ..node() },
                Obstacle::PartitionsClosed { partitions: names("main") },
            ),
            (
                SlurmNode { available: false, ..node() },
                Obstacle::OutOfService { nodes: names("dgx1") },
            ),
        ] {
            assert_eq!(find(&[node], &request(), &[]), expected);
        }
    }
}
