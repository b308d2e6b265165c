//! The queue with its GPUs, and what is left.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::json;

use super::{Cell, Column, Format, Layout, Printer, column};
use crate::model::{Metric, Mib, Recent, State, Usage};
use crate::slurm::{QueueJob, SlurmNode};

const RUNNING: &str = "job_id name user partition?6 nodes?1 start?5 elapsed_seconds cpus?3 memory_mib?4 gpus gpu_indexes?2 \
    utilization_now_percent utilization_percent gpu_memory_mib";
const PENDING: &str =
    "job_id name user partition?2 cpus?3 memory_mib?4 gpus reason expected_start?1";
const NODES: &str = "name state models?1 gpus_total gpus_allocated gpus_free gpus_unavailable?2 cpus_free memory_free_mib";
/// A table shows this many of the waiting jobs; JSON and CSV have them all.
const MOST_PENDING: usize = 20;

pub struct QueueLine {
    pub cluster: Option<String>,
    pub queued: QueueJob,
    pub gpus: Option<u32>,

    pub usage: Option<Usage>,
    pub recent: Vec<Recent>,
}

pub struct NodeLine {
    pub cluster: Option<String>,
    pub node: SlurmNode,
}

const JOB: [Column<QueueLine>; 21] = [
    column("job_id", "JOBID", |line| Cell::id(&line.queued.shown_id)),
    column("raw_id", "JOBIDRAW", |line| Cell::count(Some(line.queued.job.raw_id.0))),
    column("cluster", "CLUSTER", |line| Cell::text(&line.cluster)),
    column("nodes", "NODES", |line| Some(Cell::Names(line.queued.nodes.clone()))),
    column("name", "NAME", |line| Cell::text(&line.queued.job.name)),
    column("user", "USER", |line| Cell::text(&line.queued.job.user)),
    column("account", "ACCOUNT", |line| Cell::text(&line.queued.job.account)),
    column("partition", "PARTITION", |line| Cell::text(&line.queued.job.partition)),
    column("state", "STATE", |line| Cell::word(Some(&line.queued.shown_state))),
    column("reason", "REASON", |line| Cell::text(&line.queued.reason)),
    column("start", "START", |line| line.queued.job.slurm_start.map(Cell::Instant)),
    column("expected_start", "EXPECTED", |line| line.queued.expected_start.map(Cell::Instant)),
    column("elapsed_seconds", "ELAPSED", |line| line.queued.elapsed.map(Cell::Duration)),
    column("time_limit_seconds", "LIMIT", |line| line.queued.job.time_limit.map(Cell::Duration)),
    column("cpus", "CPUS", |line| Cell::count(line.queued.job.cpus)),
    column("memory_mib", "RAM", |line| line.queued.job.memory.map(Cell::Memory)),
    column("gpus", "GPUS", |line| Cell::count(line.gpus)),
    column("gpu_indexes", "WHICH", |line| {
        let indexes: BTreeSet<u32> =
            line.recent.iter().flat_map(|node| &node.gpus).map(|index| index.0).collect();
        (!indexes.is_empty()).then(|| Cell::Indexes(indexes.into_iter().collect()))
    }),
    column("utilization_now_percent", "NOW", |line| {
        line.recent
            .iter()
            .map(|node| node.usage)
            .sum::<Usage>()
            .percent(Metric::Utilization)
            .map(Cell::Percent)
    }),
    column("utilization_percent", "MEAN", |line| {
        line.usage?.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("gpu_memory_mib", "GPU-MEM", |line| {
        line.recent.iter().filter_map(|node| node.peaks.memory).max().map(Cell::Memory)
    }),
];

/// What one node has left, or several together. Nothing is free on a node that is unavailable.
struct Left<'a>(&'a [NodeLine]);

impl Left<'_> {
    fn sum(&self, of: fn(&SlurmNode) -> Option<i64>) -> Option<i64> {
        self.0.iter().map(|line| of(&line.node)).sum::<Option<i64>>().filter(|_| !self.0.is_empty())
    }

    fn only(&self) -> Option<&NodeLine> {
        self.0.first().filter(|_| self.0.len() == 1)
    }
}

fn unheld(node: &SlurmNode, available: bool) -> Option<i64> {
    Some(if node.available == available { (node.gpus - node.gpus_allocated).into() } else { 0 })
}

fn node_columns<'a>() -> [Column<Left<'a>>; 10] {
    [
        column("name", "NODE", |left| {
            Cell::word(Some(left.only().map_or("total", |line| &line.node.name)))
        }),
        column("cluster", "CLUSTER", |left| Cell::text(&left.only()?.cluster)),
        column("state", "STATE", |left| {
            Cell::word(Some(left.only().map_or("", |line| &line.node.state)))
        }),
        column("models", "MODEL", |left| {
            Some(
                left.only().map_or(Cell::Text(String::new()), |line| {
                    Cell::Names(line.node.models.clone())
                }),
            )
        }),
        column("gpus_total", "GPUS", |left| {
            left.sum(|node| Some(node.gpus.into())).map(Cell::Count)
        }),
        column("gpus_allocated", "HELD", |left| {
            left.sum(|node| Some(node.gpus_allocated.into())).map(Cell::Count)
        }),
        column("gpus_free", "FREE", |left| left.sum(|node| unheld(node, true)).map(Cell::Count)),
        column("gpus_unavailable", "UNAVAIL", |left| {
            left.sum(|node| unheld(node, false)).map(Cell::Count)
        }),
        column("cpus_free", "CPUS-FREE", |left| {
            left.sum(|node| if node.available { node.cpus_idle.map(i64::from) } else { Some(0) })
                .map(Cell::Count)
        }),
        column("memory_free_mib", "RAM-FREE", |left| {
            left.sum(
                |node| if node.available { node.memory_idle.map(|mib| mib.0) } else { Some(0) },
            )
            .map(|mib| Cell::Memory(Mib(mib)))
        }),
    ]
}

pub fn print(
    printer: &mut Printer<impl Write>,
    jobs: Vec<QueueLine>,
    nodes: &[NodeLine],
) -> io::Result<()> {
    let (columns, mut left): (_, Vec<Left>) = (node_columns(), nodes.chunks(1).map(Left).collect());
    match printer.format {
        Format::Json => printer.json(json!({
            "jobs": printer.objects(&JOB, &jobs),
            "nodes": printer.objects(&columns, &left),
            "total": printer.object(&columns[4..], &Left(nodes)),
        })),
        Format::Csv | Format::Parsable(_) => printer.separated(&JOB, &jobs),
        Format::Table => {
            let (pending, running): (Vec<QueueLine>, Vec<QueueLine>) =
                jobs.into_iter().partition(|line| line.queued.job.state == Some(State::Pending));
            if running.is_empty() && printer.header {
                writeln!(printer.out, "No job is running.")?;
            } else {
                printer.table(&Layout::of(&JOB, RUNNING), &running)?;
            }
            if !pending.is_empty() {
                printer.section("Pending:")?;
                printer.table(
                    &Layout::of(&JOB, PENDING),
                    &pending[..pending.len().min(MOST_PENDING)],
                )?;
                if pending.len() > MOST_PENDING {
                    writeln!(
                        printer.out,
                        "and {} more; --csv lists them all",
                        pending.len() - MOST_PENDING
                    )?;
                }
            }
            if nodes.is_empty() || !printer.header {
                return Ok(());
            }
            left.extend((nodes.len() > 1).then_some(Left(nodes)));
            printer.section("Available resources:")?;
            printer.table(&Layout::of(&columns, NODES), &left)?;
            printer.age()
        }
    }
}
