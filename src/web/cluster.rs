//! The cluster now.

use anyhow::Result;

use super::PageRequest;
use crate::model::GpuStatus;
use crate::model::query::{Reply, RunFilter};
use crate::query::cluster::queue::{ClusterQueue, NodeLine, QueueQuery, queues};
use crate::render::report::page::{Part, Tile};
use crate::render::views::nodes::{self, LEGEND};
use crate::render::views::queue;
use crate::render::{self, Cell};

/// In the order of [`LEGEND`].
const CLASSES: [&str; 7] = ["held", "u0", "shared", "free", "taken", "away", "lost"];
const RUNNING: &str = "job_id name user nodes elapsed_seconds time_left_seconds holds utilization_now_percent utilization_percent gpu_memory_mib zero_for_seconds";
const FIGURES: [(&str, &str); 4] = [
    ("gpus_free", "free"),
    ("gpus_allocated", "held"),
    ("gpus_unavailable", "unavailable"),
    ("gpus_total", "GPUs in all"),
];

pub fn fill(request: &mut PageRequest) -> Result<()> {
    request.page.title = "The cluster now".to_owned();
    let query = QueueQuery { filter: &RunFilter::default(), everywhere: true };
    let Reply { answer: blocks, warnings, coverage } = queues(&request.site.config, &query)?;
    request.warn(warnings);
    request.warn(render::lacking(&coverage, request.page.zone));
    for block in &blocks {
        let name = block.cluster.clone().filter(|_| blocks.len() > 1);
        request.page.parts.extend(name.map(|name| Part::Heading(format!("Cluster {name}"))));
        cluster(request, block)?;
    }
    Ok(())
}

fn tile((letter, gpu): (char, Option<&GpuStatus>)) -> Tile {
    let nth = LEGEND.iter().position(|(own, _)| *own == letter).unwrap_or_default();
    let facts = [
        gpu.map(|gpu| format!("GPU {}", gpu.label())),
        Some(LEGEND[nth].1.to_owned()).filter(|_| !gpu.is_some_and(|gpu| gpu.is_lost)),
        gpu.and_then(GpuStatus::holder),
        gpu.and_then(|gpu| gpu.utilization_percent).map(|percent| format!("{percent:.0}%")),
    ];
    Tile {
        class: CLASSES[nth],
        hint: render::escape_control(
            &facts.into_iter().flatten().collect::<Vec<String>>().join(", "),
        ),
        link: gpu
            .and_then(|gpu| gpu.holders.first())
            .map(|holder| ("job?id", holder.id.to_string())),
    }
}

fn cluster(request: &mut PageRequest, block: &ClusterQueue) -> Result<()> {
    let (columns, (models, total), zone) =
        (nodes::columns(), nodes::totals(&block.nodes), request.page.zone);
    let figure = |(key, what)| {
        (
            Cell::shown(render::find(&columns, key).and_then(|column| (column.cell)(&total)), zone),
            what,
        )
    };
    let tiles = |line: &NodeLine| {
        Some((
            line.node.name.clone(),
            line.letters().filter(|all| !all.is_empty())?.into_iter().map(tile).collect(),
        ))
    };
    request.page.parts.extend([
        Part::Figures(FIGURES.map(figure).into()),
        Part::Heading("GPUs".to_owned()),
        Part::Key(CLASSES.into_iter().zip(LEGEND.map(|(_, meaning)| meaning.to_owned())).collect()),
        Part::Nodes(block.nodes.iter().filter_map(tiles).collect()),
    ]);
    request.table(
        "What is free",
        &columns,
        "model gpus_total gpus_allocated gpus_free gpus_unavailable",
        &models,
        usize::MAX,
    )?;

    let (running, pending) =
        block.jobs.split_at(block.jobs.partition_point(|line| !line.queued.is_pending()));
    request.table("Running", &queue::columns(), RUNNING, running, 2000)?;
    request.table("Waiting", &queue::columns(), queue::PENDING, pending, 100)?;
    let notes = [
        (block.hides_jobs, "Slurm hides other users' jobs here."),
        (block.jobs.is_empty(), "No job to show."),
    ];
    request.page.parts.extend(
        notes
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, note)| Part::Note(note.to_owned())),
    );
    Ok(())
}
