//! Finds the cards and their partitions in the topology of KFD, AMD's compute driver.

use std::collections::BTreeMap;
use std::path::Path;

use crate::gpu::pci::PciAddress;
use crate::gpu::sysfs::{entries, read_number, read_text};
use crate::model::{Mib, Minor};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology";
/// The instruction sets of the graphics in AMD's desktop and laptop CPUs, as the topology gives them.
const BUILT_INTO_CPUS: [u64; 12] = [
    80_001, 90_002, 90_009, 90_012, 100_303, 100_305, 100_306, 110_003, 110_500, 110_501, 110_502,
    110_503,
];

/// KFD's own number for a GPU, which names the GPU's files under each process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KfdGpuId(pub u32);

/// A card, or one partition of it.
#[derive(Clone, Debug, PartialEq)]
pub struct KfdNode {
    pub gpu_id: KfdGpuId,
    pub minor: Minor,
    /// It is 0 for a whole card too.
    pub partition: u32,
    pub dies: u32,
    pub memory: Option<Mib>,
    card: PciAddress,
    unique_id: Option<u64>,
    device_id: u64,
    gfx_version: u64,
}

/// The kinds of card that need different handling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Mi210,
    /// An MI250 or MI250X, of which each die is a card of its own.
    Mi250,
    /// Its CPU cores share its memory and its power sensor.
    Mi300a,
    Mi308x,
    /// An MI300X, MI325X, MI350X or MI355X.
    EightDies,
    Other,
}

/// What the topology says of one card.
#[derive(Clone, Debug, PartialEq)]
pub struct CardLayout {
    pub address: PciAddress,
    /// The id of its first node. It is None if that has no id of its own.
    pub unique_id: Option<u64>,
    pub family: Family,
    /// The name of its instruction set, such as `gfx942`.
    pub architecture: String,
    /// There is at least one, and they are in the order of their partitions.
    pub nodes: Vec<KfdNode>,
    /// The MI250 dies before and after this one on the bus. One of them is on the same module.
    pub previous_die: Option<PciAddress>,
    pub next_die: Option<PciAddress>,
}

/// Returns true if the driver offers any GPU for compute. This asks no card anything.
pub fn has_gpu() -> bool {
    entries(&Path::new(TOPOLOGY).join("nodes")).any(|(_, folder)| gpu_id(&folder).is_some())
}

/// Returns true if the driver offers a GPU that is not a CPU's own graphics.
pub fn has_separate_card() -> bool {
    entries(&Path::new(TOPOLOGY).join("nodes")).any(|(_, folder)| {
        read_node(&folder).is_some_and(|node| !BUILT_INTO_CPUS.contains(&node.gfx_version))
    })
}

/// Returns a number that changes when the driver adds a node.
pub fn generation() -> Option<u64> {
    read_number(&Path::new(TOPOLOGY).join("generation_id")).ok()
}

/// Returns the cards in the order of their PCI addresses. Inside a job, the kernel hides the nodes
/// that the job may not use.
pub fn cards() -> Vec<CardLayout> {
    let mut by_card: BTreeMap<PciAddress, Vec<KfdNode>> = BTreeMap::new();
    for (_, folder) in entries(&Path::new(TOPOLOGY).join("nodes")) {
        if let Some(node) = read_node(&folder) {
            by_card.entry(node.card).or_default().push(node);
        }
    }
    for nodes in by_card.values_mut() {
        nodes.sort_by_key(|node| node.partition);
    }
    let first_nodes: Vec<&KfdNode> = by_card.values().filter_map(|nodes| nodes.first()).collect();
    let dies =
        || first_nodes.iter().filter(|node| family(node) == Family::Mi250).map(|die| die.card);
    let layout = |(first, nodes): (&&KfdNode, &Vec<KfdNode>)| CardLayout {
        address: first.card,
        unique_id: own_id(first, &first_nodes),
        family: family(first),
        architecture: architecture(first.gfx_version),
        nodes: nodes.clone(),
        previous_die: dies().rfind(|address| *address < first.card),
        next_die: dies().find(|address| *address > first.card),
    };
    first_nodes.iter().zip(by_card.values()).map(layout).collect()
}

/// ROCm numbers a process's GPUs in the order of the topology, which need not be that of the bus.
pub fn render_nodes_in_rocm_order() -> Vec<Minor> {
    let nodes = entries(&Path::new(TOPOLOGY).join("nodes"));
    let by_number: BTreeMap<u32, Minor> = nodes
        .filter_map(|(name, folder)| Some((name.parse().ok()?, read_node(&folder)?.minor)))
        .collect();
    by_number.into_values().collect()
}

/// A CPU's node has the id 0.
fn gpu_id(node_folder: &Path) -> Option<KfdGpuId> {
    read_number(&node_folder.join("gpu_id")).ok().filter(|id| *id > 0).map(KfdGpuId)
}

/// Reads a file whose lines each have a name and a number.
fn read_properties(path: &Path) -> Option<BTreeMap<String, u64>> {
    let text = read_text(path).ok()?;
    let pairs = text.lines().filter_map(|line| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.trim().parse().ok()?))
    });
    Some(pairs.collect())
}

fn read_node(folder: &Path) -> Option<KfdNode> {
    let gpu_id = gpu_id(folder)?;
    let properties = read_properties(&folder.join("properties"))?;
    let get = |name: &str| properties.get(name).copied();
    if get("simd_count")? == 0 {
        return None;
    }
    let minor = Minor(get("drm_render_minor")?.try_into().ok()?);
    let mut card = PciAddress {
        domain: get("domain").unwrap_or(0).try_into().ok()?,
        location: get("location_id")?.try_into().ok()?,
    };
    // The driver puts a partition's number where a PCI address has its function. A real function,
    // such as a virtual one, has the render node in its own folder.
    let mut partition = 0;
    if !card.folder().join(format!("drm/renderD{minor}")).exists() {
        partition = card.function().into();
        card = card.first_function();
    }
    let bank = read_properties(&folder.join("mem_banks/0/properties"));
    Some(KfdNode {
        gpu_id,
        minor,
        partition,
        dies: get("num_xcc").unwrap_or(1).clamp(1, 64) as u32,
        memory: bank.and_then(|bank| bank.get("size_in_bytes").copied()).map(Mib::from_bytes),
        card,
        unique_id: get("unique_id").filter(|id| *id != 0),
        device_id: get("device_id").unwrap_or(0),
        gfx_version: get("gfx_target_version").unwrap_or(0),
    })
}

/// The virtual functions of a card can all have the same id.
fn own_id(card: &KfdNode, all_cards: &[&KfdNode]) -> Option<u64> {
    let is_unique = all_cards.iter().filter(|other| other.unique_id == card.unique_id).count() == 1;
    if is_unique { card.unique_id } else { None }
}

/// Tells the kind of card by its PCI device id.
fn family(node: &KfdNode) -> Family {
    match node.device_id {
        0x740f | 0x7410 => Family::Mi210,
        0x7408 | 0x740c => Family::Mi250,
        0x74a0 => Family::Mi300a,
        0x74a2 | 0x74a8 | 0x74b6 | 0x74bc => Family::Mi308x,
        0x74a1 | 0x74a5 | 0x75a0 | 0x75a3 => Family::EightDies,
        _ => Family::Other,
    }
}

/// The topology gives `gfx90a` as 90010: two decimal digits each for the minor version and the step.
fn architecture(version: u64) -> String {
    format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
}
