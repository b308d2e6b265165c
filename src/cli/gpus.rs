//! `sgpu gpus`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::flags::{self, Output};
use super::warn;
use crate::config::{self, Config};
use crate::gpu::nvidia::smi;
use crate::gpu::{self, GpuListing};
use crate::model::query::{GpusQuery, Reply, Scope};
use crate::model::{Coverage, GpuStatus, NodeReport};
use crate::query::{Source, local_gpus};
use crate::render::views::gpus;
use crate::slurm::hostlist;
use crate::sys::whoami::short_host_name;

/// `-q -x` takes about 100 KiB a GPU.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Show every node that the collector knows [default on a host with no GPU]
    #[arg(short, long)]
    all: bool,
    /// Show these nodes, such as gpu[01-04]
    #[arg(short = 'w', long, value_name = "NODES")]
    nodelist: Vec<String>,
    /// Only these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
    /// Read saved output of `nvidia-smi` or `nvidia-smi -q -x`; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["all", "nodelist"])]
    from: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

type Nodes = Vec<(Option<String>, Vec<GpuStatus>)>;

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let scope = Scope {
        nodes: flags::nodes(&args.nodelist)?,
        clusters: args.clusters.clone(),
        ..Scope::default()
    };
    let Reply { answer, warnings, coverage } = match &args.from {
        Some(file) => from_file(file)?,
        None if args.all || scope != Scope::default() => from_service(config, scope)?,
        None => from_this_host(config)?,
    };
    warn(warnings);
    args.output.print(config.timezone, &coverage, |printer| {
        gpus::print(printer, &answer, short_host_name().ok().as_deref())
    })
}

fn from_file(file: &Path) -> Result<Reply<Nodes>> {
    let read = || smi::read(&config::read_input(file, MAX_FILE_BYTES)?);
    let GpuListing { gpus, warnings } =
        read().with_context(|| format!("cannot read {}", file.display()))?;
    Ok(Reply { answer: vec![(None, gpus)], warnings, coverage: Coverage::default() })
}

fn from_service(config: &Config, scope: Scope) -> Result<Reply<Nodes>> {
    let asked = scope.nodes.clone();
    let Reply { answer, mut warnings, coverage } =
        Source::Service(config).ask(&GpusQuery { scope: Some(scope) })?;
    let absent: Vec<String> =
        asked.into_iter().filter(|name| answer.iter().all(|report| report.node != *name)).collect();
    if !absent.is_empty() {
        warnings.push(format!("no daemon reports here for {}", hostlist::compress(&absent)));
    }
    let node = |report: NodeReport| Some((Some(report.node), report.status?.gpus));
    Ok(Reply { answer: answer.into_iter().filter_map(node).collect(), warnings, coverage })
}

/// A host with no GPU shows the cluster.
fn from_this_host(config: &Config) -> Result<Reply<Nodes>> {
    let GpuListing { gpus, warnings } = local_gpus::this_machine(config);
    if !gpus.is_empty() {
        return Ok(Reply {
            answer: vec![(
                Some(config.node.clone().map_or_else(crate::sys::whoami::short_host_name, Ok)?),
                gpus,
            )],
            warnings,
            coverage: Coverage::default(),
        });
    }
    // A GPU node whose driver fails must say so, and not show other nodes instead.
    if config.collector.urls().is_empty() || gpu::machine_has_gpus() {
        bail!("{}", warnings.join("\n"));
    }
    from_service(config, Scope::default())
}
