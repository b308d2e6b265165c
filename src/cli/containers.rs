//! `sgpu containers`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::flags::{self, Output};
use super::warn;
use crate::config::Config;
use crate::gpu::GpuListing;
use crate::host::container::{self, ContainerRegistry, LocalJob};
use crate::host::process::origin;
use crate::model::query::{ContainersQuery, Reply, Scope};
use crate::model::{Coverage, Span, UnixMs, devices};
use crate::query::{Source, local_gpus};
use crate::render::views::containers::{self, ContainerLine, NodeColumn};
use crate::sys::clock;
use crate::sys::exec::joined;
use crate::sys::whoami::short_host_name;

#[derive(clap::Args)]
pub struct Args {
    /// Show every node that the collector knows
    #[arg(short, long)]
    all: bool,
    /// Show these nodes, such as gpu[01-04]
    #[arg(short = 'w', long, value_name = "NODES")]
    nodelist: Vec<String>,
    /// Only these users, by name or uid
    #[arg(short, long, value_delimiter = ',', value_name = "USER")]
    user: Vec<String>,
    /// Only your own containers
    #[arg(long)]
    me: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let nodes = flags::nodes(&args.nodelist)?;
    let asks_for_nodes = args.all || !nodes.is_empty();
    let Reply { answer: mut lines, warnings, coverage } = if asks_for_nodes {
        from_service(config, Some(Scope { nodes, ..Scope::default() }))?
    } else {
        // The daemon reaches every engine, and remembers whose job a container was.
        let has_daemon = container::named_host().is_none() && config.socket.exists();
        match has_daemon.then(|| from_service(config, None)) {
            Some(Ok(reply)) => reply,
            Some(Err(daemon_error)) => scan_without_daemon(config).context(daemon_error)?,
            None => scan_without_daemon(config)?,
        }
    };
    let users: Vec<String> = args.user.iter().cloned().chain(args.me.then(flags::me)).collect();
    lines.retain(|ContainerLine { container, .. }| {
        let mut names = container
            .owner
            .name
            .clone()
            .into_iter()
            .chain(container.owner.uid.map(|uid| uid.to_string()));
        users.is_empty() || names.any(|name| users.contains(&name))
    });
    warn(warnings);
    let node_column = if asks_for_nodes { NodeColumn::Shown } else { NodeColumn::Hidden };
    args.output.print(config.timezone, &coverage, |printer| {
        containers::print(printer, &lines, node_column)
    })
}

fn from_service(config: &Config, scope: Option<Scope>) -> Result<Reply<Vec<ContainerLine>>> {
    let Reply { answer, warnings, coverage } =
        Source::Service(config).ask(&ContainersQuery { scope })?;
    let lines = answer.into_iter().map(|(node, container)| ContainerLine { node, container });
    Ok(Reply { answer: lines.collect(), warnings, coverage })
}

fn gpus_with_process_origins(config: &Config) -> GpuListing {
    let mut listing = local_gpus::this_machine(config);
    for process in listing.gpus.iter_mut().flat_map(|gpu| gpu.processes.iter_mut().flatten()) {
        process.origin = origin(process.pid);
    }
    listing
}

fn scan_without_daemon(config: &Config) -> Result<Reply<Vec<ContainerLine>>> {
    let (scan, GpuListing { gpus, mut warnings }) = std::thread::scope(|threads| {
        let reading = threads.spawn(|| gpus_with_process_origins(config));
        (container::scan(&config.containers), joined(reading))
    });
    if !scan.has_engine && scan.found.is_empty() {
        match &scan.problems[..] {
            [] => bail!(
                "no container engine runs here: start Docker or Podman's socket, name one in \
                 DOCKER_HOST, or use -a for the cluster"
            ),
            problems => bail!("{}", problems.join("\n")),
        }
    }
    warnings.extend(scan.problems.clone());
    let now = clock::wall();
    let mut jobs = BTreeMap::new();
    for (gpu, holder) in
        devices(&gpus).flat_map(|gpu| gpu.holders.iter().map(move |holder| (gpu, holder)))
    {
        let new = || LocalJob {
            holder: holder.clone(),
            span: Span::new(now - holder.held_for, UnixMs::NEVER),
            gpus: Vec::new(),
        };
        jobs.entry(holder.raw_id).or_insert_with(new).gpus.push(gpu.name());
    }
    let node = short_host_name()?;
    let mut registry = ContainerRegistry::default();
    registry.update(scan, now, &gpus, &Vec::from_iter(jobs.into_values()));
    let lines = registry
        .measure(&gpus)
        .into_iter()
        .map(|container| ContainerLine { node: node.clone(), container });
    Ok(Reply { answer: lines.collect(), warnings, coverage: Coverage::default() })
}
