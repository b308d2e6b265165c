//! `sgpu free`.

use anyhow::Result;

use super::flags::{self, Output};
use super::survey::{ClusterSelection, survey};
use super::warn;
use crate::config::Config;
use crate::model::{Coverage, Mib, Millis};
use crate::render::views::free::{self, Offer};
use crate::slurm::fit::{self, ResourceRequest};
use crate::slurm::{memory_from_flag, node_warnings, time_from_flag};
use crate::sys::clock;

#[derive(clap::Args)]
pub struct Args {
    /// So many GPUs. More than a node has are spread over several
    #[arg(short = 'G', long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus: u32,
    /// Only this model, or part of its name in Slurm
    #[arg(short, long)]
    model: Option<String>,
    /// So many CPUs on each node
    #[arg(short, long, value_name = "N")]
    cpus: Option<u32>,
    /// So much RAM on each node, such as 64G
    #[arg(long, value_name = "SIZE", value_parser = memory_from_flag)]
    mem: Option<Mib>,
    /// For so long, as sbatch takes it. It matters where a reservation is coming
    #[arg(short, long, value_parser = time_from_flag)]
    time: Option<Millis>,
    /// Only these partitions
    #[arg(short, long, value_delimiter = ',')]
    partition: Vec<String>,
    /// Every cluster in the config
    #[arg(short, long)]
    all: bool,
    /// Only these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let survey = survey(
        config,
        &ClusterSelection { all: args.all, clusters: &args.clusters, to_submit: true },
    )?;
    anyhow::ensure!(
        survey.clusters.iter().any(|cluster| cluster.has_slurm),
        "{}",
        survey.warnings.join("\n")
    );
    let (now, cpus, mut offers, mut waiting, mut models) =
        (clock::wall(), args.cpus.unwrap_or(1), Vec::new(), 0, Vec::new());
    for mut cluster in survey.clusters {
        let default = survey.conf.default_memory(cpus, args.gpus).filter(|_| cluster.is_here);
        let memory = args.mem.or(default).unwrap_or(Mib(1));
        let want = ResourceRequest {
            gpus: args.gpus,
            model: args.model.clone(),
            cpus,
            memory,
            time: args.time,
            user: flags::me(),
        };
        for node in &mut cluster.slurm.nodes {
            node.open_partitions
                .retain(|name| args.partition.is_empty() || args.partition.contains(name));
            models.extend(node.models.iter().flatten().filter_map(|model| model.name.clone()));
        }
        let open_nodes = cluster.slurm.nodes.iter().filter(|node| !node.open_partitions.is_empty());
        warn(node_warnings(open_nodes));
        let ahead = cluster.slurm.jobs.iter().filter(|job| job.waits_for_gpus());
        waiting += ahead.map(|job| job.tasks).sum::<u32>();

        let is_remote = config
            .clusters
            .iter()
            .any(|each| Some(&each.name) == cluster.name.as_ref() && each.ssh.is_some());
        for place in fit::places(&cluster.slurm, &want, now) {
            let statuses = cluster
                .live
                .nodes
                .iter()
                .filter(|report| place.nodes.contains(&report.node))
                .filter_map(|report| report.status.as_ref());
            let gpus = statuses.flat_map(|status| status.devices());
            offers.push(Offer {
                in_other_use: gpus.clone().filter(|gpu| gpu.in_other_use).count() as u32,
                lost: gpus.filter(|gpu| gpu.is_lost).count() as u32,
                by_flag: cluster.name.clone().filter(|_| !cluster.is_here && !is_remote),
                cluster: cluster.name.clone(),
                is_elsewhere: !cluster.is_here,
                asked: (args.cpus, args.mem, args.time),
                now,
                place,
            });
        }
    }
    offers.sort_by_key(|offer| {
        (offer.place.start_by, offer.lost > 0, offer.place.needs_boot, offer.in_other_use)
    });
    if offers.first().is_some_and(|offer| offer.place.start_by.is_none()) {
        offers.retain(|offer| offer.place.start_by.is_none());
    }
    warn(offers.iter().filter(|offer| offer.lost > 0).take(3).map(|offer| {
        let nodes = offer.place.nodes.join(",");
        format!("{nodes} has a lost GPU, which Slurm may still give to a job. To be safe, add --exclude={nodes}")
    }));
    models.sort_unstable();
    models.dedup();
    // What is free is Slurm's word, so a missing daemon is no news here.
    warn(survey.warnings.into_iter().filter(|warning| warning.contains("does not answer")));
    args.output.print(config.timezone, &Coverage::default(), |printer| {
        free::print(printer, &offers, waiting, &models)
    })
}
