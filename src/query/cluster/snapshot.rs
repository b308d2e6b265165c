//! Asks each cluster's Slurm and the daemon side by side, for the views of how things stand now.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::config::{Cluster, Config};
use crate::model::Coverage;
use crate::model::query::{Live, LiveQuery, LiveRun, Reply, Scope};
use crate::query::Source;
use crate::slurm::conf::SlurmConf;
use crate::slurm::{Overview, QueueJob, SlurmClient, SlurmNode};
use crate::sys::exec::joined;
use crate::sys::whoami::{host_name, short_host_name};

const DEADLINE: Duration = Duration::from_secs(4);
const SSH_DEADLINE: Duration = Duration::from_secs(6);

/// One cluster.
pub struct ClusterState {
    pub name: Option<String>,
    pub is_here: bool,
    /// False if its jobs are only those that sgpu knows.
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
    /// Every configured cluster too.
    pub all: bool,
    /// Only these. One that the config lacks is reached by Slurm's `-M`.
    pub clusters: &'a [String],
    /// See [`Client::overview`].
    pub to_submit: bool,
}

pub fn take(config: &Config, wanted: &ClusterSelection) -> Result<ClusterSnapshot> {
    let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
    let own = config.cluster.clone().or(conf.cluster());
    let host = short_host_name()?;
    let host = slurm_node(config, &conf)?.unwrap_or(host);

    let named = |name: &String| {
        config.clusters.iter().find(|each| each.name == *name).cloned().unwrap_or(Cluster {
            name: name.clone(),
            ssh: None,
            bin_dir: None,
        })
    };
    let names: BTreeSet<&String> = wanted.clusters.iter().collect();
    let mut others: Vec<Cluster> = names.iter().copied().map(named).collect();
    if wanted.all && others.is_empty() {
        others.clone_from(&config.clusters);
    }
    // One config may list every machine, this one among them.
    others.retain(|cluster| Some(&cluster.name) != own.as_ref() && cluster.name != host);
    let asks_here = wanted.clusters.is_empty() || others.len() < names.len();
    let targets: Vec<Option<&Cluster>> =
        asks_here.then_some(None).into_iter().chain(others.iter().map(Some)).collect();

    let (answers, live): (Vec<Result<Overview>>, _) = thread::scope(|threads| {
        let ask = |cluster: Option<&Cluster>| {
            let deadline = if cluster.is_some_and(|cluster| cluster.ssh.is_some()) {
                SSH_DEADLINE
            } else {
                DEADLINE
            };
            SlurmClient::new(&config.slurm, deadline).overview(cluster, wanted.to_submit)
        };
        let asking: Vec<_> =
            targets.iter().map(|cluster| threads.spawn(move || ask(*cluster))).collect();
        let live = Source::Service(config).ask(&LiveQuery { scope: Scope::default() });
        (asking.into_iter().map(joined).collect(), live)
    });

    let mut survey = ClusterSnapshot {
        clusters: Vec::new(),
        host,
        conf,
        warnings: Vec::new(),
        coverage: Coverage::default(),
    };
    let has_live = live.is_ok();
    let mut live = match live {
        Ok(reply) => survey.take(reply, ""),
        Err(error) => {
            survey.warnings.extend(asks_here.then(|| format!("nothing is measured: {error:#}")));
            Live::default()
        }
    };
    // With no slurm.conf to name it, this cluster is the one that the daemon knows.
    let own = own.or(live.nodes.first().map(|node| node.cluster.clone()));
    for (cluster, answer) in targets.into_iter().zip(answers) {
        let name = cluster.map(|cluster| cluster.name.clone()).or(own.clone());
        let is_its = |other: &String| Some(other) == name.as_ref();
        let mut live = Live {
            nodes: live.nodes.extract_if(.., |node| is_its(&node.cluster)).collect(),
            runs: live.runs.extract_if(.., |each| is_its(&each.run.cluster)).collect(),
        };
        let called =
            cluster.map_or("Slurm".to_owned(), |cluster| format!("cluster {}", cluster.name));
        let has_slurm = answer.is_ok();
        let mut slurm = match answer {
            Ok(slurm) => slurm,
            Err(error) if has_live && !live.nodes.is_empty() => {
                survey.warnings.push(format!("{called} does not answer, so these are only the jobs that sgpu knows: {error:#}"));
                Overview {
                    jobs: live.runs.iter().map(|run| recorded(run).into()).collect(),
                    ..Overview::default()
                }
            }
            Err(error) => {
                survey.warnings.push(format!("{called} does not answer: {error:#}"));
                continue;
            }
        };
        if let Some(reply) = slurm.live.as_deref().and_then(|text| serde_json::from_str(text).ok())
        {
            live = survey.take(reply, &format!("{called}: "));
        }
        note_lost_gpus(&mut slurm, &live);
        let is_here = cluster.is_none();
        let counts_gpus = is_here && survey.conf.counts_gpus();
        survey.clusters.push(ClusterState { name, is_here, has_slurm, counts_gpus, slurm, live });
    }
    if survey.clusters.is_empty() {
        survey.warnings.reverse();
        return Err(anyhow!("{}", survey.warnings.join("\n")));
    }
    Ok(survey)
}

impl ClusterSnapshot {
    fn take(&mut self, reply: Reply<Live>, source: &str) -> Live {
        self.warnings.extend(reply.warnings.iter().map(|warning| format!("{source}{warning}")));
        self.coverage.age = self.coverage.age.max(reply.coverage.age);
        self.coverage.lacking.extend(reply.coverage.lacking);
        reply.answer
    }
}

fn note_lost_gpus(slurm: &mut Overview, live: &Live) {
    for report in &live.nodes {
        let gpus = report.status.iter().flat_map(|status| status.devices());
        // A lost card that Slurm was not given takes nothing from it.
        let all_placed = |node: &SlurmNode| {
            Some(gpus.clone().filter(|gpu| gpu.slurm_index.is_some()).count() as u32) >= node.gpus()
        };
        for gpu in gpus.clone().filter(|gpu| gpu.is_lost) {
            let node = slurm.nodes.iter_mut().find(|node| node.name == report.node);
            if let Some(node) = node.filter(|node| gpu.slurm_index.is_some() || !all_placed(node)) {
                node.mark_lost(gpu);
            }
        }
    }
}

fn recorded(LiveRun { run, .. }: &LiveRun) -> QueueJob {
    QueueJob {
        elapsed: Some(run.elapsed),
        nodes: run.recorded_nodes.clone(),
        ..run.job.clone().into()
    }
}

/// What the daemons of this host's own cluster report. Another host's `sgpu -a` gets it over ssh.
pub fn local_live(config: &Config) -> Result<Reply<Live>> {
    let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
    let clusters = config.cluster.clone().or(conf.cluster()).into_iter().collect();
    Source::Service(config).ask(&LiveQuery { scope: Scope { clusters, ..Scope::default() } })
}

/// This host's name in Slurm, if it is a node.
pub fn slurm_node(config: &Config, conf: &SlurmConf) -> Result<Option<String>> {
    Ok(config.node.clone().or(conf.node_of_host(&host_name()?)))
}
