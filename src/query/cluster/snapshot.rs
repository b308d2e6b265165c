//! Asks each cluster's Slurm and the daemon in parallel, for the live views.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::config::{Cluster, Config};
use crate::model::query::{Live, LiveQuery, LiveRun, Reply, Scope};
use crate::model::{Coverage, Millis, NodeReport};
use crate::query::Source;
use crate::slurm::conf::SlurmConf;
use crate::slurm::{Overview, OverviewPurpose, QueueJob, SlurmClient};
use crate::sys::exec::joined;
use crate::sys::whoami::{host_name, short_host_name};

const TIMEOUT: Duration = Duration::from_secs(4);
const SSH_TIMEOUT: Duration = Duration::from_secs(6);

/// What Slurm and the daemons say about one cluster.
pub struct ClusterState {
    pub name: Option<String>,
    pub is_here: bool,
    /// False if Slurm did not answer. The jobs are then from sgpu's records.
    pub has_slurm: bool,
    /// True if its slurm.conf is known to put GPUs into each job's TRES.
    pub counts_gpus: bool,
    pub slurm: Overview,
    pub live: Live,
}

pub struct ClusterSnapshot {
    pub clusters: Vec<ClusterState>,
    /// This host, as Slurm names it.
    pub host: String,
    pub conf: SlurmConf,
    pub warnings: Vec<String>,
    pub coverage: Coverage,
}

pub struct ClusterSelection<'a> {
    /// Whether to ask every cluster in the config as well as this one.
    pub all: bool,
    /// If any are named, only these are asked. Slurm's `-M` reaches one that is not in the config.
    pub clusters: &'a [String],
    pub purpose: OverviewPurpose,
}

pub fn take(config: &Config, selection: &ClusterSelection) -> Result<ClusterSnapshot> {
    let conf = slurm_conf(config);
    let local_name = config.cluster.clone().or(conf.cluster());
    let short_host = short_host_name()?;
    let host = slurm_node(config, &conf)?.unwrap_or(short_host);
    let targets = targets(config, selection, local_name.as_ref(), &host);

    let (overviews, live): (Vec<Result<Overview>>, _) = thread::scope(|threads| {
        let ask = |target: &Option<Cluster>| {
            let is_over_ssh = target.as_ref().is_some_and(|cluster| cluster.ssh.is_some());
            let timeout = if is_over_ssh { SSH_TIMEOUT } else { TIMEOUT };
            SlurmClient::new(&config.slurm, timeout).overview(target.as_ref(), selection.purpose)
        };
        let handles: Vec<_> =
            targets.iter().map(|target| threads.spawn(move || ask(target))).collect();
        let live = Source::Service(config).ask(&LiveQuery { scope: Scope::default() });
        (handles.into_iter().map(joined).collect(), live)
    });

    let mut snapshot = ClusterSnapshot {
        clusters: Vec::new(),
        host,
        conf,
        warnings: Vec::new(),
        coverage: Coverage::default(),
    };
    let mut live = match live {
        Ok(reply) => snapshot.unpack(reply, ""),
        Err(error) => {
            if targets.iter().any(Option::is_none) {
                snapshot.warnings.push(format!("nothing is measured: {error:#}"));
            } else {
                tracing::debug!("no readings from this host's daemon or collector: {error:#}");
            }
            Live::default()
        }
    };
    // With no slurm.conf to name it, this cluster is the one that the daemon knows.
    let local_name = local_name.or(live.nodes.first().map(|node| node.cluster.clone()));
    for (target, overview) in targets.iter().zip(overviews) {
        let name = target.as_ref().map(|cluster| cluster.name.clone()).or(local_name.clone());
        let is_this_cluster = |cluster: &String| Some(cluster) == name.as_ref();
        let readings = Live {
            nodes: live.nodes.extract_if(.., |node| is_this_cluster(&node.cluster)).collect(),
            runs: live.runs.extract_if(.., |live| is_this_cluster(&live.run.cluster)).collect(),
        };
        snapshot.add_cluster(target.as_ref(), name, overview, readings);
    }
    if snapshot.clusters.is_empty() {
        // Slurm's failure matters more than the daemon's, so it goes first.
        snapshot.warnings.reverse();
        return Err(anyhow!("{}", snapshot.warnings.join("\n")));
    }
    Ok(snapshot)
}

/// The age of the oldest readings among some nodes. A silent node has no readings to be old.
pub fn reading_age<'a>(nodes: impl Iterator<Item = &'a NodeReport>) -> Option<Millis> {
    nodes.filter(|report| report.status.is_some()).map(|report| report.age).max()
}

/// A host with no readable slurm.conf may still reach Slurm, so that is not an error.
fn slurm_conf(config: &Config) -> SlurmConf {
    SlurmConf::of(&config.slurm).unwrap_or_else(|error| {
        tracing::debug!("going on without slurm.conf: {error:#}");
        SlurmConf::default()
    })
}

/// The clusters to ask. None stands for this host's own cluster, and comes first.
fn targets(
    config: &Config,
    selection: &ClusterSelection,
    local_name: Option<&String>,
    host: &str,
) -> Vec<Option<Cluster>> {
    let by_name = |name: &&String| {
        let configured = config.clusters.iter().find(|cluster| cluster.name == **name);
        configured.cloned().unwrap_or(Cluster { name: (*name).clone(), ssh: None, bin_dir: None })
    };
    let names: BTreeSet<&String> = selection.clusters.iter().collect();
    let mut others: Vec<Cluster> = names.iter().map(by_name).collect();
    if selection.all && others.is_empty() {
        others.clone_from(&config.clusters);
    }
    // One config may list every machine, including this one.
    others.retain(|cluster| Some(&cluster.name) != local_name && cluster.name != host);

    let mut targets = Vec::new();
    if names.is_empty() || others.len() < names.len() {
        targets.push(None);
    }
    targets.extend(others.into_iter().map(Some));
    targets
}

impl ClusterSnapshot {
    /// Keeps a reply's warnings and coverage, and returns its answer.
    fn unpack(&mut self, reply: Reply<Live>, prefix: &str) -> Live {
        self.warnings.extend(reply.warnings.iter().map(|warning| format!("{prefix}{warning}")));
        self.coverage.age = self.coverage.age.max(reply.coverage.age);
        self.coverage.missing_nodes.extend(reply.coverage.missing_nodes);
        reply.answer
    }

    /// A cluster of which neither Slurm nor a daemon said anything only adds a warning.
    fn add_cluster(
        &mut self,
        target: Option<&Cluster>,
        name: Option<String>,
        overview: Result<Overview>,
        mut live: Live,
    ) {
        let label =
            target.map_or("Slurm".to_owned(), |cluster| format!("cluster {}", cluster.name));
        let has_slurm = overview.is_ok();
        let mut slurm = match overview {
            Ok(slurm) => slurm,
            Err(error) if live.nodes.is_empty() => {
                self.warnings.push(format!("{label} does not answer: {error:#}"));
                return;
            }
            Err(error) => {
                self.warnings.push(format!(
                    "{label} does not answer, so these are only the jobs that sgpu knows: {error:#}"
                ));
                let jobs = live.runs.iter().map(|run| job_from_records(run).into()).collect();
                Overview { jobs, ..Overview::default() }
            }
        };
        match slurm.live.as_deref().map(serde_json::from_str) {
            Some(Ok(reply)) => live = self.unpack(reply, &format!("{label}: ")),
            Some(Err(error)) => tracing::debug!("{label} sent no usable readings: {error}"),
            None => {}
        }
        mark_lost_gpus(&mut slurm, &live);
        let is_here = target.is_none();
        let counts_gpus = is_here && self.conf.counts_gpus();
        self.clusters.push(ClusterState { name, is_here, has_slurm, counts_gpus, slurm, live });
    }
}

fn mark_lost_gpus(slurm: &mut Overview, live: &Live) {
    for report in &live.nodes {
        let gpus = || report.status.iter().flat_map(|status| status.devices());
        for gpu in gpus().filter(|gpu| gpu.is_lost) {
            let Some(node) = slurm.nodes.iter_mut().find(|node| node.name == report.node) else {
                break;
            };
            // If all of Slurm's GPUs are matched to other cards, the lost card was never Slurm's.
            let matched = gpus().filter(|gpu| gpu.slurm_index.is_some()).count() as u32;
            if gpu.slurm_index.is_some() || Some(matched) < node.gpus() {
                node.mark_lost(gpu);
            }
        }
    }
}

fn job_from_records(LiveRun { run, .. }: &LiveRun) -> QueueJob {
    QueueJob {
        elapsed: Some(run.elapsed),
        nodes: run.recorded_nodes.clone(),
        ..run.job.clone().into()
    }
}

/// What the daemons of this host's own cluster report. Another host's `sgpu -a` gets it over ssh.
pub fn local_live(config: &Config) -> Result<Reply<Live>> {
    let conf = slurm_conf(config);
    let clusters = config.cluster.clone().or(conf.cluster()).into_iter().collect();
    Source::Service(config).ask(&LiveQuery { scope: Scope { clusters, ..Scope::default() } })
}

/// This host's name in Slurm, if it is a node.
pub fn slurm_node(config: &Config, conf: &SlurmConf) -> Result<Option<String>> {
    Ok(config.node.clone().or(conf.node_of_host(&host_name()?)))
}
