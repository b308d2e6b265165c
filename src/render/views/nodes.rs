//! The free resources of each node, with a map of its GPUs.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::{Map, Value};

use crate::model::{GpuStatus, Mib, Millis, NodeStatus, SlurmIndex};
use crate::query::cluster::queue::NodeLine;
use crate::render::{Cell, Column, Layout, Printer, column};
use crate::slurm::GpuModelCount;

const LAYOUT: &str =
    "name state?2 model gpus_total gpus_allocated?3 gpus_free cpus_free memory_free_mib map?1";
/// A table shows this many nodes, those with the most free GPUs first. JSON has them all.
const MAX_NODES: usize = 24;
/// A held GPU is marked as idle once it has been at 0% for this long.
const MIN_ZERO_TIME: Millis = Millis::seconds(10);

/// How the map shows one GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuMark {
    Held,
    HeldIdle,
    Shared,
    Free,
    UsedOutsideSlurm,
    Unavailable,
    Lost,
}

impl GpuMark {
    pub const ALL: [Self; 7] = [
        Self::Held,
        Self::HeldIdle,
        Self::Shared,
        Self::Free,
        Self::UsedOutsideSlurm,
        Self::Unavailable,
        Self::Lost,
    ];

    fn letter(self) -> char {
        match self {
            Self::Held => '#',
            Self::HeldIdle => '0',
            Self::Shared => 's',
            Self::Free => '.',
            Self::UsedOutsideSlurm => '!',
            Self::Unavailable => 'x',
            Self::Lost => 'L',
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::HeldIdle => "held but idle",
            Self::Shared => "shared",
            Self::Free => "free",
            Self::UsedOutsideSlurm => "in use outside Slurm",
            Self::Unavailable => "unavailable",
            Self::Lost => "lost",
        }
    }
}

pub struct MarkedGpu<'a> {
    pub mark: GpuMark,
    /// None if no daemon reports this GPU.
    pub status: Option<&'a GpuStatus>,
}

impl NodeLine {
    /// Whether a new job could get the node's unallocated GPUs.
    fn is_open(&self) -> bool {
        self.node.available
            && self.node.exhausted_resource().is_none()
            && !self.node.open_partitions.is_empty()
    }

    fn free_gpus(&self) -> u32 {
        if !self.is_open() {
            return 0;
        }
        self.node.models.iter().flatten().filter_map(GpuModelCount::free).sum()
    }

    fn reported_gpus(&self) -> impl Iterator<Item = &GpuStatus> {
        self.status.iter().flat_map(NodeStatus::devices)
    }

    fn reported_gpu(&self, index: SlurmIndex) -> Option<&GpuStatus> {
        self.reported_gpus().find(|gpu| gpu.slurm_index == Some(index))
    }

    /// For GPUs with no type, Slurm says only how many are held. The daemon's report picks which.
    fn likely_held(&self, count: u32, allocated: u32) -> BTreeSet<SlurmIndex> {
        let shared = &self.node.shared;
        let mut candidates: Vec<SlurmIndex> =
            (0..count).map(SlurmIndex).filter(|index| !shared.contains(index)).collect();
        candidates.sort_by_key(|index| !self.reported_gpu(*index).is_some_and(|gpu| gpu.is_held));
        candidates.into_iter().take((allocated as usize).saturating_sub(shared.len())).collect()
    }

    fn mark(&self, index: SlurmIndex, held: &BTreeSet<SlurmIndex>) -> GpuMark {
        let status = self.reported_gpu(index);
        if status.is_some_and(|gpu| gpu.is_lost) {
            GpuMark::Lost
        } else if self.node.shared.contains(&index) {
            GpuMark::Shared
        } else if held.contains(&index) {
            let is_idle =
                status.is_some_and(|gpu| gpu.is_held && gpu.zero_for >= Some(MIN_ZERO_TIME));
            if is_idle { GpuMark::HeldIdle } else { GpuMark::Held }
        } else if status.is_some_and(|gpu| gpu.in_other_use) {
            GpuMark::UsedOutsideSlurm
        } else if self.is_open() {
            GpuMark::Free
        } else {
            GpuMark::Unavailable
        }
    }

    /// The node's GPUs, in nvidia-smi's order if a daemon reports them all, and else in Slurm's.
    pub fn marked_gpus(&self) -> Option<Vec<MarkedGpu<'_>>> {
        let count = self.node.gpus()?;
        let allocated = self.node.gpus_allocated()?;
        let held = self.node.held.clone().unwrap_or_else(|| self.likely_held(count, allocated));
        let mut gpus: Vec<MarkedGpu> = (0..count)
            .map(SlurmIndex)
            .map(|index| MarkedGpu {
                mark: self.mark(index, &held),
                status: self.reported_gpu(index),
            })
            .collect();
        if gpus.iter().all(|gpu| gpu.status.is_some()) {
            gpus.sort_by_key(|gpu| gpu.status.map(|status| status.index));
        }
        // Slurm's index of a lost card is not always known. Such a card is shown in the position
        // of an unallocated GPU that no daemon reports.
        let lost = self.reported_gpus().filter(|gpu| gpu.is_lost && gpu.slurm_index.is_none());
        let unreported = gpus.iter_mut().rev().filter(|gpu| {
            gpu.status.is_none() && matches!(gpu.mark, GpuMark::Free | GpuMark::Unavailable)
        });
        for (gpu, status) in unreported.zip(lost) {
            *gpu = MarkedGpu { mark: GpuMark::Lost, status: Some(status) };
        }
        Some(gpus)
    }

    fn map(&self) -> Option<String> {
        Some(self.marked_gpus()?.iter().map(|gpu| gpu.mark.letter()).collect())
    }

    /// None if no daemon reports on the node.
    fn gpus_used_outside_slurm(&self) -> Option<i64> {
        self.status.as_ref()?;
        let gpus = self.marked_gpus()?;
        Some(gpus.iter().filter(|gpu| gpu.mark == GpuMark::UsedOutsideSlurm).count() as i64)
    }

    fn free_cpus(&self) -> Option<i64> {
        if self.node.available { self.node.cpus_idle().map(i64::from) } else { Some(0) }
    }

    fn free_memory_mib(&self) -> Option<i64> {
        if self.node.available { self.node.memory_idle.map(|mib| mib.0) } else { Some(0) }
    }

    /// Slurm's state, unless unallocated GPUs cannot be used for lack of CPUs or memory.
    fn shown_state(&self) -> String {
        let node = &self.node;
        let has_unallocated =
            node.models.iter().flatten().any(|model| model.unallocated() > Some(0));
        match node.exhausted_resource() {
            Some(resource) if node.available && has_unallocated => format!("no {resource} left"),
            _ => node.state.clone(),
        }
    }
}

/// A row of the table: one node or the total, for all GPU models or for one.
#[derive(Clone, Default)]
pub struct ResourceRow<'a> {
    nodes: Vec<&'a NodeLine>,
    model: Option<&'a Option<String>>,
    is_total: bool,
    /// The row is for a further model of the node in the row above.
    is_continuation: bool,
}

impl<'a> ResourceRow<'a> {
    fn single(node: &'a NodeLine) -> Self {
        Self { nodes: vec![node], ..Self::default() }
    }

    fn total(nodes: Vec<&'a NodeLine>) -> Self {
        Self { nodes, is_total: true, ..Self::default() }
    }

    fn node(&self) -> Option<&'a NodeLine> {
        if self.is_total { None } else { self.nodes.first().copied() }
    }

    /// One row for each GPU model of these nodes.
    pub fn by_model(&self) -> Vec<Self> {
        let models = self.nodes.iter().flat_map(|line| line.node.models.iter().flatten());
        let names: BTreeSet<&'a Option<String>> = models.map(|model| &model.name).collect();
        names.into_iter().map(|name| Self { model: Some(name), ..self.clone() }).collect()
    }

    /// The rows that a table shows: one for each model, or this row if no model is known.
    fn split(self) -> Vec<Self> {
        let mut rows = self.by_model();
        for row in rows.iter_mut().skip(1) {
            row.is_continuation = true;
        }
        if rows.is_empty() { vec![self] } else { rows }
    }

    /// Sums a figure over the nodes for which it is known.
    fn sum(&self, figure: impl Fn(&NodeLine) -> Option<i64>) -> Option<i64> {
        self.nodes.iter().filter_map(|line| figure(line)).reduce(|sum, more| sum + more)
    }

    fn gpus(&self, figure: fn(&NodeLine, &GpuModelCount) -> Option<u32>) -> Option<Cell> {
        let count = |line: &NodeLine| {
            let models = line
                .node
                .models
                .as_ref()?
                .iter()
                .filter(|model| self.model.is_none_or(|name| *name == model.name));
            models.map(|model| figure(line, model).map(i64::from)).sum()
        };
        self.sum(count).map(Cell::Count)
    }

    /// Leaves out a value that the row above already shows.
    fn unless_repeated(&self, cell: Option<Cell>) -> Option<Cell> {
        if self.is_continuation { Some(Cell::Blank) } else { cell }
    }
}

pub fn columns<'a>() -> [Column<ResourceRow<'a>>; 12] {
    [
        column("name", "NODE", |row| {
            row.unless_repeated(Cell::word(Some(
                row.node().map_or("total", |line| &line.node.name),
            )))
        }),
        column("cluster", "CLUSTER", |row| Cell::text(&row.node()?.cluster)),
        column("state", "STATE", |row| {
            row.unless_repeated(Some(
                row.node().map_or(Cell::Blank, |line| Cell::Text(line.shown_state())),
            ))
        }),
        column("map", "MAP", |row| {
            row.unless_repeated(
                row.node().map_or(Some(Cell::Blank), |line| line.map().map(Cell::Map)),
            )
        }),
        column("model", "MODEL", |row| row.model.map_or(Some(Cell::Blank), Cell::text)),
        column("gpus_total", "GPUS", |row| row.gpus(|_, model| Some(model.total))),
        column("gpus_allocated", "HELD", |row| row.gpus(|_, model| model.allocated)),
        column("gpus_free", "FREE", |row| {
            row.gpus(|line, model| if line.is_open() { model.free() } else { Some(0) })
        }),
        column("gpus_unavailable", "UNAVAILABLE", |row| {
            row.gpus(|line, model| {
                if line.is_open() { Some(model.lost_unallocated) } else { model.unallocated() }
            })
        }),
        column("gpus_in_other_use", "NON-SLURM-USE", |row| {
            row.sum(NodeLine::gpus_used_outside_slurm).map(Cell::Count)
        }),
        column("cpus_free", "CPUS-FREE", |row| {
            row.unless_repeated(row.sum(NodeLine::free_cpus).map(Cell::Count))
        }),
        column("memory_free_mib", "RAM-FREE", |row| {
            row.unless_repeated(
                row.sum(NodeLine::free_memory_mib).map(|mib| Cell::Memory(Mib(mib))),
            )
        }),
    ]
}

/// The total over the nodes that have GPUs.
pub fn total(nodes: &[NodeLine]) -> ResourceRow<'_> {
    ResourceRow::total(nodes.iter().filter(|line| line.node.gpus() != Some(0)).collect())
}

pub fn node_json(printer: &Printer<impl Write>, node: &NodeLine) -> Map<String, Value> {
    row_json(printer, &ResourceRow::single(node), "name cluster state map")
}

pub fn total_json(printer: &Printer<impl Write>, nodes: Vec<&NodeLine>) -> Map<String, Value> {
    row_json(printer, &ResourceRow::total(nodes), "")
}

fn row_json(
    printer: &Printer<impl Write>,
    row: &ResourceRow,
    first_keys: &str,
) -> Map<String, Value> {
    const GPU_KEYS: &str = "gpus_total gpus_allocated gpus_free gpus_unavailable";
    let pick = |keys: String| Layout::of(&columns(), &keys).columns();
    let row_columns =
        pick(format!("{first_keys} {GPU_KEYS} gpus_in_other_use cpus_free memory_free_mib"));
    let models = printer.objects(&pick(format!("model {GPU_KEYS}")), &row.by_model());
    let mut object = printer.object(&row_columns, row);
    object.insert("models".to_owned(), models);
    object
}

pub fn table(printer: &mut Printer<impl Write>, nodes: &[NodeLine]) -> io::Result<()> {
    let mut total = total(nodes);
    if total.nodes.is_empty() {
        total.nodes = nodes.iter().collect();
    }
    let node_count = total.nodes.len();
    let mut shown = total.nodes.clone();
    if node_count > MAX_NODES {
        shown.sort_by_key(|line| std::cmp::Reverse(line.free_gpus()));
        shown.truncate(MAX_NODES);
    }
    let mut rows: Vec<ResourceRow> =
        shown.iter().flat_map(|line| ResourceRow::single(line).split()).collect();
    if node_count > 1 {
        rows.extend(total.split());
    }
    printer.section("Available resources:")?;
    printer.table(&Layout::of(&columns(), LAYOUT), &rows)?;
    if node_count > MAX_NODES {
        printer.text(&format!(
            "These are the {MAX_NODES} of {node_count} nodes with the most free GPUs; \
             --json lists all."
        ))?;
    }
    print_legend(printer, &shown)
}

/// Explains only the letters that appear in the maps.
fn print_legend(printer: &mut Printer<impl Write>, nodes: &[&NodeLine]) -> io::Result<()> {
    let letters: String = nodes.iter().filter_map(|line| line.map()).collect();
    let legend: Vec<String> = GpuMark::ALL
        .into_iter()
        .filter(|mark| letters.contains(mark.letter()))
        .map(|mark| format!("{} {}", mark.letter(), mark.meaning()))
        .collect();
    if legend.is_empty() { Ok(()) } else { printer.text(&format!("({})", legend.join("; "))) }
}
