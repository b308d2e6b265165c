//! The front page: each cluster's GPUs and jobs as they are now.

use anyhow::Result;

use super::PageRequest;
use crate::model::query::{Reply, RunFilter};
use crate::query::cluster::queue::{ClusterQueue, NodeLine, QueueQuery, queues};
use crate::render::report::page::{Part, Tile};
use crate::render::views::nodes::{self, GpuMark, MarkedGpu};
use crate::render::views::queue::{self, PENDING_LAYOUT};
use crate::render::{self, Cell};

const RUNNING_LAYOUT: &str = "job_id name user nodes elapsed_seconds time_left_seconds holds \
    utilization_now_percent utilization_percent gpu_memory_mib zero_for_seconds";
const MODEL_LAYOUT: &str = "model gpus_total gpus_allocated gpus_free gpus_unavailable";
const MAX_RUNNING_ROWS: usize = 2000;
const MAX_PENDING_ROWS: usize = 100;
/// The column and the label of each figure at the top of the page.
const FIGURES: [(&str, &str); 4] = [
    ("gpus_free", "free"),
    ("gpus_allocated", "held"),
    ("gpus_unavailable", "unavailable"),
    ("gpus_total", "GPUs in total"),
];

pub fn fill(request: &mut PageRequest) -> Result<()> {
    request.page.title = "The cluster now".to_owned();
    let query = QueueQuery { filter: &RunFilter::default(), everywhere: true };
    let Reply { answer: clusters, warnings, coverage } = queues(&request.app.config, &query)?;
    request.warn(warnings);
    request.warn(render::missing_records_warning(&coverage, request.page.zone));
    for cluster in &clusters {
        if let Some(name) = &cluster.cluster
            && clusters.len() > 1
        {
            request.page.parts.push(Part::Heading(format!("Cluster {name}")));
        }
        add_gpus(request, &cluster.nodes)?;
        add_jobs(request, cluster)?;
    }
    Ok(())
}

fn css_class(mark: GpuMark) -> &'static str {
    match mark {
        GpuMark::Held => "held",
        GpuMark::HeldIdle => "u0",
        GpuMark::Shared => "shared",
        GpuMark::Free => "free",
        GpuMark::UsedOutsideSlurm => "taken",
        GpuMark::Unavailable => "away",
        GpuMark::Lost => "lost",
    }
}

fn tile(MarkedGpu { mark, status }: MarkedGpu) -> Tile {
    let class = css_class(mark);
    let Some(gpu) = status else {
        return Tile { class, hint: mark.meaning().to_owned(), link: None };
    };
    let mut facts = vec![format!("GPU {}", gpu.label())];
    // The holder's text already says that a GPU is lost.
    if !gpu.is_lost {
        facts.push(mark.meaning().to_owned());
    }
    facts.extend(gpu.holder());
    facts.extend(gpu.utilization_percent.map(|percent| format!("{percent:.0}%")));
    let link = gpu.holders.first().map(|holder| ("job?id", holder.id.to_string()));
    Tile { class, hint: render::escape_control(&facts.join(", ")), link }
}

fn add_gpus(request: &mut PageRequest, nodes: &[NodeLine]) -> Result<()> {
    let columns = nodes::columns();
    let total = nodes::total(nodes);
    let figures = FIGURES.map(|(key, label)| {
        let cell = render::find(&columns, key).and_then(|column| (column.cell)(&total));
        (Cell::shown(cell, request.page.zone), label)
    });
    let tiles = |line: &NodeLine| {
        let gpus = line.marked_gpus().filter(|gpus| !gpus.is_empty())?;
        Some((line.node.name.clone(), gpus.into_iter().map(tile).collect()))
    };
    request.page.parts.extend([
        Part::Figures(figures.into()),
        Part::Heading("GPUs".to_owned()),
        Part::Key(GpuMark::ALL.map(|mark| (css_class(mark), mark.meaning().to_owned())).into()),
        Part::Nodes(nodes.iter().filter_map(tiles).collect()),
    ]);
    request.table("What is free", &columns, MODEL_LAYOUT, &total.by_model(), usize::MAX)
}

fn add_jobs(request: &mut PageRequest, cluster: &ClusterQueue) -> Result<()> {
    let columns = queue::columns();
    let layout = format!("{RUNNING_LAYOUT} {}", queue::stalled_key(cluster.running()));
    request.table("Running", &columns, &layout, cluster.running(), MAX_RUNNING_ROWS)?;
    request.table("Pending", &columns, PENDING_LAYOUT, cluster.pending(), MAX_PENDING_ROWS)?;
    if cluster.hides_jobs {
        request.page.note("Slurm hides other users' jobs here.");
    }
    if cluster.jobs.is_empty() {
        request.page.note("No job to show.");
    }
    Ok(())
}
