//! `sgpu free`.

use anyhow::Result;

use super::flags::{self, Output};
use super::warn;
use crate::config::Config;
use crate::model::{Coverage, Mib, Millis};
use crate::query::cluster::free::{ExtraResources, FreeQuery, offers};
use crate::render::views::free;
use crate::slurm::{memory_from_flag, time_from_flag};

#[derive(clap::Args)]
pub struct Args {
    /// The number of GPUs. If one node has too few, they are spread over several nodes
    #[arg(short = 'G', long, default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    gpus: u32,
    /// Only this model, or part of its name in Slurm
    #[arg(short, long)]
    model: Option<String>,
    /// The number of CPUs on each node
    #[arg(short, long, value_name = "N")]
    cpus: Option<u32>,
    /// The RAM on each node, such as 64G
    #[arg(long, value_name = "SIZE", value_parser = memory_from_flag)]
    mem: Option<Mib>,
    /// The job's time limit, written as for sbatch. It matters if a reservation starts soon
    #[arg(short, long, value_parser = time_from_flag)]
    time: Option<Millis>,
    /// Only these partitions
    #[arg(short, long, value_delimiter = ',')]
    partition: Vec<String>,
    /// Look in every cluster in the config
    #[arg(short, long)]
    all: bool,
    /// Only these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let query = FreeQuery {
        gpus: args.gpus,
        model: args.model.clone(),
        extras: ExtraResources { cpus: args.cpus, memory: args.mem, time: args.time },
        user: flags::me(),
        partitions: &args.partition,
        all_clusters: args.all,
        clusters: &args.clusters,
    };
    let answer = offers(config, &query)?;
    warn(answer.warnings);
    args.output.print(config.timezone, &Coverage::default(), |printer| {
        free::print(printer, &answer.offers, answer.waiting_jobs, &answer.obstacles)
    })
}
