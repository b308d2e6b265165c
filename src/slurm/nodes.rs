//! Nodes, as `sinfo` lists them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::client::{Client, Row};
use super::{gres, text};
use crate::model::{Mib, SlurmIndex, UnixMs};

const FIELDS: [&str; 9] = [
    "NodeList",
    "Partition",
    "StateComplete",
    "TimeStamp",
    "CPUsState",
    "Memory",
    "AllocMem",
    "Gres",
    "GresUsed",
];

/// The states and flags under which Slurm starts no ordinary job on a node.
const UNAVAILABLE: [&str; 11] = [
    "down",
    "drain",
    "error",
    "fail",
    "future",
    "inval",
    "maint",
    "not_responding",
    "reboot",
    "reserved",
    "unknown",
];

#[derive(Clone, Debug, PartialEq)]
pub struct SlurmNode {
    pub name: String,
    pub partitions: Vec<String>,
    pub state: String,
    pub available: bool,
    /// When it was drained or set down.
    pub reason_since: Option<UnixMs>,
    pub cpus: Option<u32>,
    pub cpus_idle: Option<u32>,
    pub memory_idle: Option<Mib>,
    pub gpus: u32,
    /// A GPU with a shard or an MPS job on it is one of them.
    pub gpus_allocated: u32,
    pub models: Vec<String>,
    pub(super) gres: String,
}

impl Client {
    /// Each node once, however many partitions it is in.
    pub fn nodes(&self, only: Option<&str>) -> Result<Vec<SlurmNode>> {
        let only = only.map(|node| format!("--nodes={node}"));
        let arguments: Vec<&str> = ["--all", "--Node"].into_iter().chain(only.as_deref()).collect();
        let mut nodes: BTreeMap<String, SlurmNode> = BTreeMap::new();
        for row in self.table("sinfo", &arguments, &FIELDS, node)? {
            let partitions = row.partitions.clone();
            nodes
                .entry(row.name.clone())
                .and_modify(|node| node.partitions.extend(partitions))
                .or_insert(row);
        }
        Ok(nodes.into_values().collect())
    }
}

fn node(row: &Row) -> Option<SlurmNode> {
    let state = row.get("StateComplete").to_ascii_lowercase();
    let unavailable = state
        .split('+')
        .any(|flag| flag.ends_with('*') || UNAVAILABLE.iter().any(|word| flag.starts_with(word)));
    // Allocated, idle, other and total.
    let cpus = |at: usize| row.get("CPUsState").split('/').nth(at)?.parse().ok();
    let [memory, allocated] = ["Memory", "AllocMem"].map(|field| text::memory(row.get(field)));
    let (all, used) = (gres::parse(row.get("Gres")), gres::parse(row.get("GresUsed")));
    let gpus = gres::total(&all, "gpu").unwrap_or_default();
    let held = gres::total(&used, "gpu").unwrap_or_default() + shared_gpus(&all, &used, gpus);
    Some(SlurmNode {
        name: text::word(row.get("NodeList"))?,
        partitions: text::word(row.get("Partition").trim_end_matches('*')).into_iter().collect(),
        state,
        available: !unavailable,
        reason_since: text::instant(row.get("TimeStamp")),
        cpus: cpus(3),
        cpus_idle: cpus(1),
        memory_idle: memory.zip(allocated).map(|(all, used)| Mib((all.0 - used.0).max(0))),
        gpus: gpus.try_into().ok()?,
        gpus_allocated: held.min(gpus).try_into().ok()?,
        models: all
            .iter()
            .filter(|gres| gres.name == "gpu")
            .filter_map(|gres| gres.kind.map(str::to_owned))
            .collect(),
        gres: row.get("Gres").to_owned(),
    })
}

/// Slurm leaves the GPUs that shards or MPS are using out of its count of used GPUs.
fn shared_gpus(all: &[gres::Gres], used: &[gres::Gres], gpus: u64) -> u64 {
    let (mut known, mut fewest): (BTreeSet<SlurmIndex>, u64) = (BTreeSet::new(), 0);
    for shared in used.iter().filter(|gres| matches!(gres.name, "shard" | "mps")) {
        match shared.indices() {
            Some(indices) => known.extend(indices),
            None => {
                fewest += (shared.count * gpus)
                    .div_ceil(gres::total(all, shared.name).unwrap_or(1).max(1))
            }
        }
    }
    known.len() as u64 + fewest
}

#[cfg(test)]
mod tests {
    use super::super::client::rows;
    use super::*;

    #[test]
    fn a_shared_gpu_is_allocated_and_a_flagged_node_unavailable() {
        for (line, allocated, available) in [
            (
                "n|mixed|gpu:h100:8,shard:h100:8|gpu:h100:6(IDX:0-5),mps:h100:0(IDX:N/A),shard:h100:1(IDX:6)|",
                7,
                true,
            ),
            (
                "n|mixed+planned|gpu:h100:8,mps:h100:100|gpu:h100:6(IDX:0-5),mps:h100:30(-/0,-/0,-/0,-/0,-/0,-/0,0/0,30/100)|",
                7,
                true,
            ),
            ("n|idle+powered_down|gpu:8|gpu:0|", 0, true),
            ("n|IDLE+DRAIN|gpu:8|gpu:0|", 0, false),
            ("n|mixed*|gpu:8|gpu:2|", 2, false),
        ] {
            let node = rows(line, "|", &["NodeList", "StateComplete", "Gres", "GresUsed"], node)
                .unwrap()
                .remove(0);
            assert_eq!(
                (node.gpus, node.gpus_allocated, node.available),
                (8, allocated, available),
                "{line}"
            );
        }
    }
}
