//! Nodes, as `sinfo` lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::Result;

use super::client::{OutputRow, SlurmClient, SlurmCommand};
use super::conf::SlurmConf;
use super::gres::{self, Gres};
use super::{hostlist, node_state, text, unknown};
use crate::model::{GpuStatus, Mib, Millis, SlurmIndex, UnixMs};

const FIELDS: [&str; 12] = [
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
    "Reason",
];

const MAX_GRES_WARNINGS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmNode {
    pub name: String,
    pub partitions: Vec<String>,
    /// The partitions that are up, and so start jobs. The default partition comes first.
    pub open_partitions: Vec<String>,
    /// The time limit of each of its partitions that has one.
    pub limits: Vec<(String, Millis)>,
    pub state: String,
    /// Its state allows Slurm to start a job on it.
    pub available: bool,
    /// The node is unavailable only because of a reservation.
    pub only_reserved: bool,
    /// A job that gets it must wait for Slurm to power it up.
    pub needs_boot: bool,
    /// Slurm has powered it down, or has not finished powering it up, so no daemon can report.
    pub is_off: bool,
    /// The words of its state that sgpu does not know. They make it unavailable.
    pub unknown_states: Vec<String>,
    /// When it was drained or set down.
    pub reason_since: Option<UnixMs>,
    pub reason: Option<String>,
    pub cpus: Option<u32>,
    pub cpus_allocated: Option<u32>,
    pub memory_idle: Option<Mib>,
    /// Its GPUs of each model. None if its GRES cannot be read.
    pub models: Option<Vec<GpuModelCount>>,
    /// How many GPUs jobs hold whole. None if Slurm does not say.
    pub whole_gpus_used: Option<u32>,
    /// The GPUs that jobs hold whole. None if Slurm does not say which they are.
    pub held: Option<BTreeSet<SlurmIndex>>,
    /// The GPUs that have shard or MPS jobs on them.
    pub shared: BTreeSet<SlurmIndex>,
    pub gres: String,
}

/// A node's GPUs of one model.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuModelCount {
    pub name: Option<String>,
    pub total: u32,
    /// This includes each GPU with a shard or an MPS job on it. None if Slurm does not say.
    pub allocated: Option<u32>,
    /// How many the node's daemon has found to be lost. Slurm does not know about these.
    pub lost: u32,
    /// How many of the lost GPUs are not allocated.
    pub lost_unallocated: u32,
}

impl GpuModelCount {
    pub fn unallocated(&self) -> Option<u32> {
        Some(self.total - self.allocated?)
    }

    pub fn free(&self) -> Option<u32> {
        Some(self.unallocated()? - self.lost_unallocated)
    }
}

impl SlurmNode {
    pub fn gpus(&self) -> Option<u32> {
        Some(self.models.as_ref()?.iter().map(|model| model.total).sum())
    }

    /// True if the node has GPUs and is powered on, so that a collector should hear from it.
    pub fn should_report(&self) -> bool {
        self.gpus() > Some(0) && !self.is_off
    }

    /// None if Slurm does not say.
    pub fn gpus_allocated(&self) -> Option<u32> {
        self.models.as_ref()?.iter().map(|model| model.allocated).sum()
    }

    /// Records that the node's daemon has lost this GPU, so that it is not offered as free.
    pub fn mark_lost(&mut self, gpu: &GpuStatus) {
        let is_held = match (&self.held, gpu.slurm_index) {
            (Some(held), Some(index)) => held.contains(&index) || self.shared.contains(&index),
            _ => gpu.is_held,
        };
        let name = gpu.name.as_deref().unwrap_or_default().to_lowercase().replace(' ', "_");
        let is_named = |model: &GpuModelCount| {
            model.name.as_ref().is_some_and(|model_name| name.contains(&model_name.to_lowercase()))
        };
        let models = self.models.iter_mut().flatten().filter(|model| model.lost < model.total);
        let Some(model) = models.max_by_key(|model| (is_named(model), model.free() > Some(0)))
        else {
            return;
        };
        model.lost += 1;
        if !is_held && model.free() > Some(0) {
            model.lost_unallocated += 1;
        }
    }

    pub fn cpus_idle(&self) -> Option<u32> {
        Some(self.cpus?.saturating_sub(self.cpus_allocated?))
    }

    /// Names the resource that is used up, so that no job can get the node's remaining GPUs.
    pub fn exhausted_resource(&self) -> Option<&'static str> {
        if self.cpus_idle() == Some(0) {
            Some("CPUs")
        } else if self.memory_idle == Some(Mib(0)) {
            Some("RAM")
        } else {
            None
        }
    }
}

/// The nodes on which no daemon can run now, since Slurm has powered them down.
pub fn off_nodes(listed: &[SlurmNode], conf: &SlurmConf) -> BTreeSet<String> {
    // Slurm 22.05 leaves a cloud node out of its list while that is powered down.
    let mut off: BTreeSet<String> = conf.cloud_nodes().into_iter().collect();
    for node in listed {
        if node.is_off {
            off.insert(node.name.clone());
        } else {
            off.remove(&node.name);
        }
    }
    off
}

/// Returns a warning for each reason why some of these nodes' GPUs cannot be called free.
pub fn node_warnings<'a>(nodes: impl IntoIterator<Item = &'a SlurmNode>) -> Vec<String> {
    let mut by_state: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    let mut by_gres: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    let mut with_unknown_use = Vec::new();
    for node in nodes {
        for word in &node.unknown_states {
            by_state.entry(word).or_default().push(node.name.clone());
        }
        if node.models.is_none() {
            by_gres.entry(&node.gres).or_default().push(node.name.clone());
        } else if node.gpus_allocated().is_none() {
            with_unknown_use.push(node.name.clone());
        }
    }
    let mut warnings = Vec::new();
    for (word, names) in by_state {
        let names = hostlist::compress(&names);
        warnings.push(format!(
            "sgpu does not know the node state `{word}`, so no GPU of {names} counts as free"
        ));
    }
    for (gres, names) in by_gres.into_iter().take(MAX_GRES_WARNINGS) {
        let names = hostlist::compress(&names);
        warnings.push(format!(
            "the GPUs of {names} are left out, since sgpu cannot read its GRES: {gres}"
        ));
    }
    if !with_unknown_use.is_empty() {
        let names = hostlist::compress(&with_unknown_use);
        warnings.push(format!(
            "Slurm does not say which GPUs of {names} are in use, so none of them counts as free"
        ));
    }
    warnings
}

pub(super) fn request(arguments: &[&str]) -> SlurmCommand {
    SlurmCommand::table("sinfo", &[arguments, &["--Node"]].concat(), &FIELDS)
}

/// sinfo prints a row for each partition of a node. This merges them into one entry for the node.
pub(super) fn read(request: &SlurmCommand, output: &mut dyn Read) -> Result<Vec<SlurmNode>> {
    let mut nodes: BTreeMap<(String, usize, String), SlurmNode> = BTreeMap::new();
    let rows = request.rows(output, |row| {
        let is_default_partition = row.get("Partition").ends_with('*');
        Some((parse_row(row)?, is_default_partition))
    })?;
    for (row, is_default_partition) in rows {
        // This key sorts n9 before n10.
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
        let position = if is_default_partition { 0 } else { node.open_partitions.len() };
        node.open_partitions.splice(position..position, row.open_partitions);
    }
    Ok(nodes.into_values().collect())
}

impl SlurmClient {
    pub fn nodes(&self, only: Option<&str>) -> Result<Vec<SlurmNode>> {
        let request = match only {
            Some(node) => request(&["--all", &format!("--nodes={node}")]),
            None => request(&["--all"]),
        };
        let nodes = self.send(&request, read)?;
        for word in nodes.iter().flat_map(|node| &node.unknown_states) {
            unknown::log_once("node state", word);
        }
        Ok(nodes)
    }
}

fn parse_row(row: &OutputRow) -> Option<SlurmNode> {
    let state = row.get("StateComplete").to_ascii_lowercase();
    let meaning = node_state::read(&state);
    // `CPUsState` reads `allocated/idle/other/total`.
    let mut cpu_counts = row.get("CPUsState").split('/').map(|count| count.parse::<u32>().ok());
    let cpus_allocated = cpu_counts.next().flatten();
    let cpus = cpu_counts.nth(2).flatten();
    let memory = text::memory(row.get("Memory"));
    let memory_allocated = text::memory(row.get("AllocMem"));
    let partitions: Vec<String> =
        text::word(row.get("Partition").trim_end_matches('*')).into_iter().collect();

    let all = gres::parse(row.get("Gres"));
    let used = gres::parse(row.get("GresUsed"));
    let is_readable = !all.iter().chain(&used).any(Gres::is_unreadable);
    // Slurm prints `gpu:0` where none is in use, and `(null)` where it was not asked for details,
    // as in a federation. A node that is powered down runs nothing.
    let knows_use = text::word(row.get("GresUsed")).is_some()
        || (meaning.needs_boot && cpus_allocated == Some(0));
    let indices = |names: &[&str]| -> Option<BTreeSet<SlurmIndex>> {
        let entries = used.iter().filter(|gres| names.contains(&gres.name) && gres.count > 0);
        let mut indices = BTreeSet::new();
        for entry in entries {
            indices.extend(entry.indices()?);
        }
        Some(indices)
    };
    let has_gpus = all.iter().any(|gres| gres.name == "gpu");
    let whole_gpus_used = if is_readable && (knows_use || !has_gpus) {
        gres::total(&used, "gpu").unwrap_or(0).try_into().ok()
    } else {
        None
    };
    let known_used = if knows_use { Some(used.as_slice()) } else { None };
    let models = if is_readable { Some(count_by_model(&all, known_used)) } else { None };
    Some(SlurmNode {
        name: text::word(row.get("NodeList"))?,
        open_partitions: if matches!(row.get("Available"), "up" | "") {
            partitions.clone()
        } else {
            Vec::new()
        },
        limits: partitions.iter().cloned().zip(text::duration(row.get("Time"))).collect(),
        partitions,
        available: meaning.available,
        only_reserved: meaning.only_reserved,
        needs_boot: meaning.needs_boot,
        is_off: meaning.is_off,
        unknown_states: meaning.unknown_words,
        reason_since: text::instant(row.get("TimeStamp")),
        reason: text::word(row.get("Reason")).filter(|reason| reason != "none"),
        cpus,
        cpus_allocated,
        memory_idle: memory.zip(memory_allocated).map(|(all, used)| Mib((all.0 - used.0).max(0))),
        models,
        whole_gpus_used,
        held: if knows_use { indices(&["gpu"]) } else { None },
        shared: indices(&["shard", "mps"]).unwrap_or_default(),
        gres: row.get("Gres").to_owned(),
        state,
    })
}

/// `used` is None if Slurm does not say what is in use.
fn count_by_model(all: &[Gres], used: Option<&[Gres]>) -> Vec<GpuModelCount> {
    let clamp = |count: u64| count.min(u16::MAX.into()) as u32;
    let mut models: Vec<GpuModelCount> = Vec::new();
    for gres in all.iter().filter(|gres| gres.name == "gpu") {
        match models.iter_mut().find(|model| model.name.as_deref() == gres.kind) {
            Some(model) => model.total += clamp(gres.count),
            None => models.push(GpuModelCount {
                name: gres.kind.map(str::to_owned),
                total: clamp(gres.count),
                allocated: used.map(|_| 0),
                lost: 0,
                lost_unallocated: 0,
            }),
        }
    }
    let gpus = gres::total(all, "gpu").unwrap_or_default();
    for gres in used.unwrap_or_default() {
        // Slurm leaves the GPUs that shards or MPS are using out of its count of used GPUs.
        let mut remaining = match (gres.name, gres.indices()) {
            ("gpu", _) => clamp(gres.count),
            ("shard" | "mps", Some(indices)) => clamp(indices.len() as u64),
            // Without indices, assume that the shares are packed onto as few GPUs as possible.
            ("shard" | "mps", None) => {
                let shares_on_node = gres::total(all, gres.name).unwrap_or(1).max(1);
                clamp(gres.count.saturating_mul(gpus).div_ceil(shares_on_node))
            }
            _ => 0,
        };
        let is_named = models.iter().any(|model| model.name.as_deref() == gres.kind);
        for model in
            models.iter_mut().filter(|model| !is_named || model.name.as_deref() == gres.kind)
        {
            if let Some(allocated) = &mut model.allocated {
                let taken = remaining.min(model.total - *allocated);
                *allocated += taken;
                remaining -= taken;
            }
        }
    }
    models
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_one(state: &str, gres: &str, used: &str) -> SlurmNode {
        let request = SlurmCommand::delimited(&["NodeList", "StateComplete", "Gres", "GresUsed"]);
        read(&request, &mut format!("n|{state}|{gres}|{used}|").as_bytes()).unwrap().remove(0)
    }

    #[test]
    fn use_that_slurm_does_not_state_is_unknown() {
        let node = read_one("MIXED", "gpu:8", "(null)");
        assert!(node.available);
        assert_eq!(node.gpus(), Some(8));
        assert_eq!(node.gpus_allocated(), None);
        assert_eq!(node.held, None);
        assert!(node_warnings([&node])[0].contains("does not say which GPUs of n"));
        assert!(node_warnings([&read_one("idle", "(null)", "(null)")]).is_empty());
    }

    #[test]
    fn a_cloud_node_that_slurm_does_not_list_is_off() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        let text = "NodeName=gone\nNodeName=DEFAULT State=CLOUD\nNodeName=n,hidden\n";
        std::fs::write(&path, text).unwrap();
        let conf = SlurmConf::load(&path).unwrap();
        let off = |state| Vec::from_iter(off_nodes(&[read_one(state, "", "")], &conf));
        assert_eq!(off("idle+cloud"), ["hidden"]);
        assert_eq!(off("idle+cloud+powered_down"), ["hidden", "n"]);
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
            let counts = read_one("idle", gres, used).models.map(|all| {
                all.iter().map(|model| (model.total, model.allocated.unwrap())).collect()
            });
            assert_eq!(counts, expected, "{gres} {used}");
        }
    }
}
