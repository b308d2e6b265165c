//! What each node has left, with a map of its GPUs.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::{Map, Value};

use crate::model::{GpuStatus, Mib, NodeStatus, SlurmIndex};
use crate::query::cluster::queue::NodeLine;
use crate::render::{Cell, Column, Layout, Printer, column};
use crate::slurm::GpuModelCount;

const LAYOUT: &str =
    "name state?2 model gpus_total gpus_allocated?3 gpus_free cpus_free memory_free_mib map?1";
/// A table shows this many, those with most free first; JSON has them all.
const MAX_COUNT: usize = 24;
pub const LEGEND: [(char, &str); 7] = [
    ('#', "held"),
    ('0', "held, at 0%"),
    ('s', "shared"),
    ('.', "free"),
    ('!', "free to Slurm, but in use"),
    ('x', "unavailable"),
    ('L', "lost"),
];

impl NodeLine {
    /// Whether a job could have the GPUs that none holds.
    fn is_open(&self) -> bool {
        self.node.available
            && self.node.exhausted_resource().is_none()
            && !self.node.open_partitions.is_empty()
    }

    /// A letter for each GPU, in nvidia-smi's order where a daemon knows it, and else in Slurm's.
    pub fn letters(&self) -> Option<Vec<(char, Option<&GpuStatus>)>> {
        let node = &self.node;
        let count = node.gpus()?;
        let allocated = node.gpus_allocated()?;
        let seen = |index: u32| {
            self.status
                .iter()
                .flat_map(NodeStatus::devices)
                .find(|gpu| gpu.slurm_index == Some(SlurmIndex(index)))
        };
        let held = node.held.clone().unwrap_or_else(|| {
            // Slurm does not say which of its untyped GPUs are held, only how many.
            let mut likely: Vec<SlurmIndex> =
                (0..count).map(SlurmIndex).filter(|index| !node.shared.contains(index)).collect();
            likely.sort_by_key(|index| !seen(index.0).is_some_and(|gpu| gpu.is_held));
            likely
                .into_iter()
                .take((allocated as usize).saturating_sub(node.shared.len()))
                .collect()
        });
        let letter = |index: u32| match seen(index) {
            Some(GpuStatus { is_lost: true, .. }) => 'L',
            _ if node.shared.contains(&SlurmIndex(index)) => 's',
            Some(GpuStatus { zero_for: Some(time), is_held: true, .. })
                if held.contains(&SlurmIndex(index)) && time.0 >= 10_000 =>
            {
                '0'
            }
            _ if held.contains(&SlurmIndex(index)) => '#',
            Some(GpuStatus { in_other_use: true, .. }) => '!',
            _ if self.is_open() => '.',
            _ => 'x',
        };
        let mut indices: Vec<u32> = (0..count).collect();
        if indices.iter().all(|index| seen(*index).is_some()) {
            indices.sort_by_key(|index| seen(*index).map(|gpu| gpu.index));
        }
        let mut letters: Vec<_> =
            indices.into_iter().map(|index| (letter(index), seen(index))).collect();
        // With a card gone, Slurm's numbers cannot always be told. It takes an unplaced free one's letter.
        let unplaced = self
            .status
            .iter()
            .flat_map(NodeStatus::devices)
            .filter(|gpu| gpu.is_lost && gpu.slurm_index.is_none());
        let unknown = letters
            .iter_mut()
            .rev()
            .filter(|(letter, gpu)| gpu.is_none() && ['.', 'x'].contains(letter));
        unknown.zip(unplaced).for_each(|(place, gpu)| *place = ('L', Some(gpu)));
        Some(letters)
    }

    fn map(&self) -> Option<String> {
        Some(self.letters()?.into_iter().map(|(letter, _)| letter).collect())
    }
}

/// Some nodes, or their GPUs of one model.
#[derive(Clone, Default)]
pub struct Left<'a> {
    nodes: Vec<&'a NodeLine>,
    model: Option<&'a Option<String>>,
    is_total: bool,
    /// A further model of the node above, whose CPUs are not shown twice.
    is_sequel: bool,
}

impl<'a> Left<'a> {
    fn node(&self) -> Option<&'a NodeLine> {
        self.nodes.first().copied().filter(|_| !self.is_total)
    }

    fn models(&self) -> BTreeSet<&'a Option<String>> {
        self.nodes
            .iter()
            .flat_map(|line| line.node.models.iter().flatten())
            .map(|model| &model.name)
            .collect()
    }

    fn of_model(&self, model: &'a Option<String>) -> Self {
        Self { model: Some(model), ..self.clone() }
    }

    /// The sum over the nodes for which it is known.
    fn sum(&self, of: impl Fn(&NodeLine) -> Option<i64>) -> Option<i64> {
        self.nodes.iter().filter_map(|line| of(line)).reduce(|sum, more| sum + more)
    }

    fn gpus(&self, of: fn(&NodeLine, &GpuModelCount) -> Option<u32>) -> Option<Cell> {
        let count = |line: &NodeLine| {
            let models = line
                .node
                .models
                .as_ref()?
                .iter()
                .filter(|model| self.model.is_none_or(|name| *name == model.name));
            models.map(|model| of(line, model).map(i64::from)).sum()
        };
        self.sum(count).map(Cell::Count)
    }

    /// Blank where the line above has it.
    fn once(&self, cell: Option<Cell>) -> Option<Cell> {
        if self.is_sequel { Some(Cell::Blank) } else { cell }
    }
}

fn state(line: &NodeLine) -> String {
    let is_short = line.node.available
        && line.node.models.iter().flatten().any(|model| model.unallocated() > Some(0));
    line.node
        .exhausted_resource()
        .filter(|_| is_short)
        .map_or(line.node.state.clone(), |what| format!("no {what} left"))
}

pub fn columns<'a>() -> [Column<Left<'a>>; 12] {
    [
        column("name", "NODE", |left| {
            left.once(Cell::word(Some(left.node().map_or("total", |line| &line.node.name))))
        }),
        column("cluster", "CLUSTER", |left| Cell::text(&left.node()?.cluster)),
        column("state", "STATE", |left| {
            left.once(Some(left.node().map_or(Cell::Blank, |line| Cell::Text(state(line)))))
        }),
        column("map", "MAP", |left| {
            left.once(left.node().map_or(Some(Cell::Blank), |line| line.map().map(Cell::Map)))
        }),
        column("model", "MODEL", |left| left.model.map_or(Some(Cell::Blank), Cell::text)),
        column("gpus_total", "GPUS", |left| left.gpus(|_, model| Some(model.total))),
        column("gpus_allocated", "HELD", |left| left.gpus(|_, model| model.allocated)),
        column("gpus_free", "FREE", |left| {
            left.gpus(|line, model| if line.is_open() { model.free() } else { Some(0) })
        }),
        column("gpus_unavailable", "UNAVAIL", |left| {
            left.gpus(|line, model| {
                if line.is_open() { Some(model.lost_unallocated) } else { model.unallocated() }
            })
        }),
        column("gpus_in_other_use", "OTHER-USE", |left| {
            left.sum(|line| Some(line.status.as_ref().and(line.map())?.matches('!').count() as i64))
                .map(Cell::Count)
        }),
        column("cpus_free", "CPUS-FREE", |left| {
            left.once(
                left.sum(|line| {
                    if line.node.available { line.node.cpus_idle().map(i64::from) } else { Some(0) }
                })
                .map(Cell::Count),
            )
        }),
        column("memory_free_mib", "RAM-FREE", |left| {
            left.once(
                left.sum(|line| {
                    if line.node.available {
                        line.node.memory_idle.map(|mib| mib.0)
                    } else {
                        Some(0)
                    }
                })
                .map(|mib| Cell::Memory(Mib(mib))),
            )
        }),
    ]
}

/// What is left of each model, and then of all.
pub fn totals(nodes: &[NodeLine]) -> (Vec<Left<'_>>, Left<'_>) {
    let total = Left {
        nodes: nodes.iter().filter(|line| line.node.gpus() != Some(0)).collect(),
        is_total: true,
        ..Left::default()
    };
    (total.models().into_iter().map(|model| total.of_model(model)).collect(), total)
}

/// One node's figures, or the total's, with those of each model.
pub fn object(
    printer: &Printer<impl Write>,
    nodes: Vec<&NodeLine>,
    is_total: bool,
) -> Map<String, Value> {
    let (left, columns) = (Left { nodes, is_total, ..Left::default() }, columns());
    let mut object =
        printer.object(&[&columns[..if is_total { 0 } else { 4 }], &columns[5..]].concat(), &left);
    let models: Vec<Left> = left.models().into_iter().map(|model| left.of_model(model)).collect();
    object.insert("models".to_owned(), printer.objects(&columns[4..9], &models));
    object
}

pub fn table(printer: &mut Printer<impl Write>, nodes: &[NodeLine]) -> io::Result<()> {
    let mut shown: Vec<&NodeLine> =
        nodes.iter().filter(|line| line.node.gpus() != Some(0)).collect();
    if shown.is_empty() {
        shown = nodes.iter().collect();
    }
    let total = Left { nodes: shown.clone(), is_total: true, ..Left::default() };
    if shown.len() > MAX_COUNT {
        let free = |line: &NodeLine| {
            line.node
                .models
                .iter()
                .flatten()
                .filter(|_| line.is_open())
                .filter_map(GpuModelCount::free)
                .sum::<u32>()
        };
        shown.sort_by_key(|line| std::cmp::Reverse(free(line)));
        shown.truncate(MAX_COUNT);
    }
    let singles = shown.iter().map(|line| Left { nodes: vec![line], ..Left::default() });
    let mut rows = Vec::new();
    for left in singles.chain((total.nodes.len() > 1).then(|| total.clone())) {
        let models = left.models();
        rows.extend(
            models
                .iter()
                .zip(0..)
                .map(|(model, nth)| Left { is_sequel: nth > 0, ..left.of_model(model) }),
        );
        rows.extend(models.is_empty().then_some(left));
    }
    printer.section("Available resources:")?;
    printer.table(&Layout::of(&columns(), LAYOUT), &rows)?;
    if total.nodes.len() > shown.len() {
        writeln!(
            printer.out,
            "These {MAX_COUNT} of {} nodes have most free; --json has them all.",
            total.nodes.len()
        )?;
    }
    let letters: String = shown.iter().filter_map(|line| line.map()).collect();
    let legend: Vec<String> = LEGEND
        .iter()
        .filter(|(letter, _)| letters.contains(*letter))
        .map(|(letter, meaning)| format!("{letter} {meaning}"))
        .collect();
    if legend.is_empty() { Ok(()) } else { printer.text(&format!("({})", legend.join("; "))) }
}
