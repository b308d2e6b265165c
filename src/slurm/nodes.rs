//! Nodes, as `sinfo` lists them.

use std::collections::{BTreeMap, BTreeSet};

use std::io::Read;

use anyhow::Result;

use super::client::{Client, Request, Row};
use super::gres::{self, Gres};
use super::text;
use crate::model::{Mib, Millis, SlurmIndex, UnixMs};

const FIELDS: [&str; 11] = [
    "NodeList",
    "Partition",
    "Available",
    "Time",
    "StateComplete",
    "TimeStamp",
    "CPUsState",
    "Memory",
    "AllocMem",
    "Gres",
    "GresUsed",
];

/// The states and flags under which Slurm starts no ordinary job on a node, long and short.
const UNAVAILABLE: [&str; 14] = [
    "down",
    "drain",
    "drng",
    "error",
    "fail",
    "futr",
    "future",
    "inval",
    "maint",
    "not_responding",
    "reboot",
    "reserved",
    "resv",
    "unk",
];
/// After a short state: not responding, in maintenance, and about to reboot or rebooting.
const UNAVAILABLE_MARKS: [char; 4] = ['*', '$', '@', '^'];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmNode {
    pub name: String,
    pub partitions: Vec<String>,
    /// Those of them that start jobs, the default one first.
    pub open_partitions: Vec<String>,
    /// The time limit of each of its partitions that has one.
    pub limits: Vec<(String, Millis)>,
    pub state: String,
    pub available: bool,
    /// Nothing but a reservation makes it unavailable.
    pub only_reserved: bool,
    /// When it was drained or set down.
    pub reason_since: Option<UnixMs>,
    pub cpus: Option<u32>,
    pub cpus_allocated: Option<u32>,
    pub memory_idle: Option<Mib>,
    /// Its GPUs of each model. None if its GRES cannot be read.
    pub models: Option<Vec<Model>>,
    /// The GPUs that jobs hold whole, where Slurm says which, and those that they share.
    pub held: Option<BTreeSet<SlurmIndex>>,
    pub shared: BTreeSet<SlurmIndex>,
    pub gres: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: Option<String>,
    pub total: u32,
    /// A GPU with a shard or an MPS job on it is one of them.
    pub allocated: u32,
}

impl SlurmNode {
    pub fn gpus(&self) -> Option<u32> {
        Some(self.models.as_ref()?.iter().map(|model| model.total).sum())
    }

    pub fn cpus_idle(&self) -> Option<u32> {
        Some(self.cpus?.saturating_sub(self.cpus_allocated?))
    }

    /// What has run out, so that no job can have the GPUs that are left.
    pub fn lacks(&self) -> Option<&'static str> {
        (self.cpus_idle() == Some(0))
            .then_some("CPUs")
            .or((self.memory_idle == Some(Mib(0))).then_some("RAM"))
    }
}

pub(super) fn request(arguments: &[&str]) -> Request {
    Request::table("sinfo", &[arguments, &["--Node"]].concat(), &FIELDS)
}

/// Each node once, however many partitions it is in.
pub(super) fn read(request: &Request, output: &mut dyn Read) -> Result<Vec<SlurmNode>> {
    let mut nodes: BTreeMap<(String, usize, String), SlurmNode> = BTreeMap::new();
    for (row, is_default) in
        request.rows(output, |row| Some((node(row)?, row.get("Partition").ends_with('*'))))?
    {
        // So that n9 comes before n10.
        let order = (
            row.name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(),
            row.name.len(),
            row.name.clone(),
        );
        let node = nodes.entry(order).or_insert_with(|| SlurmNode {
            partitions: Vec::new(),
            open_partitions: Vec::new(),
            limits: Vec::new(),
            ..row.clone()
        });
        node.partitions.extend(row.partitions);
        node.limits.extend(row.limits);
        let at = if is_default { 0 } else { node.open_partitions.len() };
        node.open_partitions.splice(at..at, row.open_partitions);
    }
    Ok(nodes.into_values().collect())
}

impl Client {
    pub fn nodes(&self, only: Option<&str>) -> Result<Vec<SlurmNode>> {
        let only = only.map(|node| format!("--nodes={node}"));
        let request = request(&["--all"].into_iter().chain(only.as_deref()).collect::<Vec<&str>>());
        self.send(&request, read)
    }
}

fn node(row: &Row) -> Option<SlurmNode> {
    let state = row.get("StateComplete").to_ascii_lowercase();
    let is_obstacle = |flag: &&str| {
        flag.ends_with(UNAVAILABLE_MARKS) || UNAVAILABLE.iter().any(|word| flag.starts_with(word))
    };
    let obstacles: Vec<&str> = state.split('+').filter(is_obstacle).collect();
    // Allocated, idle, other and total.
    let cpus = |at: usize| row.get("CPUsState").split('/').nth(at)?.parse().ok();
    let [memory, allocated] = ["Memory", "AllocMem"].map(|field| text::memory(row.get(field)));
    let partitions: Vec<String> =
        text::word(row.get("Partition").trim_end_matches('*')).into_iter().collect();

    let (all, used) = (gres::parse(row.get("Gres")), gres::parse(row.get("GresUsed")));
    let readable = !all.iter().chain(&used).any(Gres::is_odd);
    let indices = |names: &[&str]| -> Option<BTreeSet<SlurmIndex>> {
        let entries = used.iter().filter(|gres| names.contains(&gres.name) && gres.count > 0);
        Some(
            entries.map(Gres::indices).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect(),
        )
    };
    Some(SlurmNode {
        name: text::word(row.get("NodeList"))?,
        open_partitions: if matches!(row.get("Available"), "up" | "") {
            partitions.clone()
        } else {
            Vec::new()
        },
        limits: partitions.iter().cloned().zip(text::duration(row.get("Time"))).collect(),
        partitions,
        available: obstacles.is_empty(),
        only_reserved: matches!(obstacles[..], ["reserved" | "resv"]),
        reason_since: text::instant(row.get("TimeStamp")),
        cpus: cpus(3),
        cpus_allocated: cpus(0),
        memory_idle: memory.zip(allocated).map(|(all, used)| Mib((all.0 - used.0).max(0))),
        models: readable.then(|| models(&all, &used)),
        held: indices(&["gpu"]),
        shared: indices(&["shard", "mps"]).unwrap_or_default(),
        gres: row.get("Gres").to_owned(),
        state,
    })
}

fn models(all: &[Gres], used: &[Gres]) -> Vec<Model> {
    let small = |count: u64| count.min(u16::MAX.into()) as u32;
    let mut models: Vec<Model> = Vec::new();
    for gres in all.iter().filter(|gres| gres.name == "gpu") {
        match models.iter_mut().find(|model| model.name.as_deref() == gres.kind) {
            Some(model) => model.total += small(gres.count),
            None => models.push(Model {
                name: gres.kind.map(str::to_owned),
                total: small(gres.count),
                allocated: 0,
            }),
        }
    }
    let gpus = gres::total(all, "gpu").unwrap_or_default();
    for gres in used {
        // Slurm leaves the GPUs that shards or MPS are using out of its count of used GPUs.
        let mut left = match (gres.name, gres.indices()) {
            ("gpu", _) => small(gres.count),
            ("shard" | "mps", Some(indices)) => small(indices.len() as u64),
            ("shard" | "mps", None) => small(
                gres.count
                    .saturating_mul(gpus)
                    .div_ceil(gres::total(all, gres.name).unwrap_or(1).max(1)),
            ),
            _ => 0,
        };
        let is_named = models.iter().any(|model| model.name.as_deref() == gres.kind);
        for model in
            models.iter_mut().filter(|model| !is_named || model.name.as_deref() == gres.kind)
        {
            let taken = left.min(model.total - model.allocated);
            (model.allocated, left) = (model.allocated + taken, left - taken);
        }
    }
    models
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_one(state: &str, gres: &str, used: &str) -> SlurmNode {
        let request = Request::delimited(&["NodeList", "StateComplete", "Gres", "GresUsed"]);
        read(&request, &mut format!("n|{state}|{gres}|{used}|").as_bytes()).unwrap().remove(0)
    }

    #[test]
    fn every_flag_of_a_state_counts() {
        for state in
            ["idle", "mix", "alloc", "idle~", "mix#", "mix-", "idle+powered_down", "mixed+planned"]
        {
            assert!(read_one(state, "", "").available, "{state}");
        }
        for state in [
            "drain",
            "drng",
            "down",
            "fail",
            "maint",
            "resv",
            "inval",
            "idle*",
            "mix$",
            "IDLE+DRAIN",
            "idle+reserved",
        ] {
            assert!(!read_one(state, "", "").available, "{state}");
        }
    }

    #[test]
    fn each_model_has_its_count_and_a_shared_gpu_is_allocated() {
        for (gres, used, expected) in [
            ("gpu:8(S:0-3)", "gpu:2", Some(vec![(8, 2)])),
            ("gpu:4", "gpu:(null):4(IDX:0-3)", Some(vec![(4, 4)])),
            (
                "gpu:t4:2,gpu:v100:2,shard:8,mps:200",
                "gpu:t4:0(IDX:N/A),gpu:v100:1(IDX:3),shard:0",
                Some(vec![(2, 0), (2, 1)]),
            ),
            ("gpu:a40:1(S:0),gpu:a40:1(S:1),shard:8", "gpu:0,shard:3(3/4,0/4)", Some(vec![(2, 1)])),
            ("gpu:8,shard:32", "gpu:1,shard:5", Some(vec![(8, 3)])),
            ("(null)", "(null)", Some(vec![])),
            ("gpu:h100:many", "gpu:0", None),
            ("gpu:8", "gpu:2{0,1}", None),
        ] {
            let counts = read_one("idle", gres, used)
                .models
                .map(|all| all.iter().map(|model| (model.total, model.allocated)).collect());
            assert_eq!(counts, expected, "{gres} {used}");
        }
    }
}
