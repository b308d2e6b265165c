//! `sgpu` with no command: Slurm's queue, joined with what the daemon measures.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::flags::{Filters, Output};
use super::warn;
use crate::api::client::Source;
use crate::api::{Live, LiveQuestion, LiveRun};
use crate::config::Config;
use crate::model::{Scope, State};
use crate::output::queue::{self, NodeLine, QueueLine};
use crate::slurm::conf::Conf;
use crate::slurm::{Client, QueueFilter, QueueJob, SlurmNode};

const SLURM_DEADLINE: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Args {
    /// Every node, not only this one
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let (client, mut scope) = (Client::new(&config.slurm, SLURM_DEADLINE), args.filters.scope()?);
    let (jobs, nodes, live, conf) = thread::scope(|threads| {
        let jobs = threads.spawn(|| client.queue(&QueueFilter::default()));
        let nodes = threads.spawn(|| client.nodes(None));
        let live = Source::Service(config).ask(&LiveQuestion { scope: Scope::default() });
        let conf = Conf::of(&config.slurm).unwrap_or_default();
        (joined(jobs), joined(nodes), live, conf)
    });

    let coverage = live.as_ref().map(|reply| reply.coverage.clone()).unwrap_or_default();
    let (live, mut warnings, daemon_error) = match live {
        Ok(reply) => (reply.answer, reply.warnings, None),
        Err(error) => {
            (Live::default(), vec![format!("nothing is measured: {error:#}")], Some(error))
        }
    };
    let (jobs, mut nodes) = match (jobs.and_then(|jobs| Ok((jobs, nodes?))), daemon_error) {
        (Ok(both), _) => both,
        (Err(slurm), Some(daemon)) => {
            return Err(anyhow!("Slurm does not answer: {slurm:#}\nand {daemon:#}"));
        }
        (Err(slurm), None) => {
            warnings.push(format!(
                "Slurm does not answer, so these are only the jobs that the daemon knows: {slurm:#}"
            ));
            (live.runs.iter().map(recorded).collect(), Vec::new())
        }
    };

    let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let here = config
        .node
        .clone()
        .or(conf.node_of_host(&host))
        .or(host.split('.').next().map(str::to_owned));
    if scope.nodes.is_empty() && !args.all {
        scope.nodes.extend(
            here.filter(|here| nodes.iter().any(|node| node.name == *here && node.gpus > 0)),
        );
    }
    let cluster = config
        .cluster
        .clone()
        .or(conf.cluster())
        .or(live.nodes.first().map(|node| node.cluster.clone()));
    let mut lines: Vec<QueueLine> =
        jobs.into_iter().map(|job| line(job, &nodes, &live, cluster.clone())).collect();

    let our_cluster = among(&scope.clusters, cluster.as_deref());
    nodes.retain(|node| {
        our_cluster
            && among(&scope.nodes, Some(&node.name))
            && (scope.partitions.is_empty() || overlap(&scope.partitions, &node.partitions))
    });
    lines.retain(|line| our_cluster && matches(&line.queued, &scope, &nodes));
    // Waiting jobs stay in Slurm's order, which is that of their priority.
    lines.sort_by_key(|line| {
        Some(line.queued.job.shown_id())
            .filter(|_| line.queued.job.state != Some(State::Pending))
            .map_or((true, None), |id| (false, Some((id.leader(), id))))
    });
    let nodes: Vec<NodeLine> =
        nodes.into_iter().map(|node| NodeLine { cluster: cluster.clone(), node }).collect();
    warn(warnings);
    args.output.print(config.timezone, &coverage, |printer| queue::print(printer, lines, &nodes))
}

fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn recorded(LiveRun { run, .. }: &LiveRun) -> QueueJob {
    QueueJob {
        elapsed: Some(run.elapsed),
        nodes: run.recorded_nodes.clone(),
        ..run.job.clone().into()
    }
}

fn line(queued: QueueJob, nodes: &[SlurmNode], live: &Live, cluster: Option<String>) -> QueueLine {
    let measured = live.runs.iter().find(|each| {
        queued.job.state != Some(State::Pending)
            && cluster.as_ref().is_none_or(|own| *own == each.run.cluster)
            && each.run.job.may_be(&queued.job)
    });
    let own_nodes = nodes.iter().filter(|node| queued.nodes.contains(&node.name));
    let whole_nodes = queued.exclusive.then(|| own_nodes.map(|node| node.gpus).sum());
    QueueLine {
        gpus: [queued.job.gpus, whole_nodes, measured.and_then(|each| each.run.job.gpus), Some(0)]
            .into_iter()
            .flatten()
            .max(),
        usage: measured.map(|each| each.run.usage),
        recent: measured.map(|each| each.recent.clone()).unwrap_or_default(),
        cluster,
        queued,
    }
}

fn among(list: &[String], name: Option<&str>) -> bool {
    list.is_empty() || list.iter().any(|each| Some(each.as_str()) == name)
}

fn overlap(a: &[String], b: &[String]) -> bool {
    a.iter().any(|name| b.contains(name))
}

/// A waiting job is on a node if it could land there.
fn matches(queued: &QueueJob, scope: &Scope, nodes: &[SlurmNode]) -> bool {
    let job = &queued.job;
    let partitions: Vec<String> =
        job.partition.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
    let placed = match job.state {
        Some(State::Pending) => nodes.iter().any(|node| overlap(&node.partitions, &partitions)),
        _ => overlap(&scope.nodes, &queued.nodes),
    };
    (among(&scope.users, job.user.as_deref())
        || among(&scope.users, job.uid.map(|uid| uid.to_string()).as_deref()))
        && among(&scope.accounts, job.account.as_deref())
        && (scope.partitions.is_empty() || overlap(&scope.partitions, &partitions))
        && (scope.nodes.is_empty() || placed)
}
