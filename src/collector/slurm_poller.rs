//! Asks Slurm once for the whole cluster, so that a node need ask only when something changes on it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use crate::config::Config;
use crate::model::SlurmSettings;
use crate::model::replication::NodeSlurmState;
use crate::query::service::OwnCluster;
use crate::slurm::conf::SlurmConf;
use crate::slurm::{QueueFilter, SlurmClient, off_nodes};

const DEADLINE: Duration = Duration::from_secs(15);
const FIRST_LOOK: Duration = Duration::from_secs(2);
const SITE_EVERY: Duration = Duration::from_secs(60);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A listing stands this long while Slurm does not answer, when the nodes should not ask either.
/// After that the fault may be this host's alone, and Slurm soon forgets jobs that have ended.
const LISTING_LASTS: Duration = Duration::from_secs(180);

/// The last good answer.
#[derive(Default)]
struct PolledCluster {
    cluster: Option<String>,
    site: Option<SlurmSettings>,
    nodes: HashMap<String, NodeSlurmState>,
    gpu_nodes: Arc<[String]>,
    off_nodes: Arc<BTreeSet<String>>,
}

pub struct ClusterPoller {
    view: watch::Receiver<PolledCluster>,
}

impl ClusterPoller {
    pub async fn start(config: &Config) -> Self {
        let (publish, mut view) = watch::channel(PolledCluster::default());
        let config = config.clone();
        std::thread::spawn(move || {
            let conf = await_cluster(&config, &publish);
            let interval = config.slurm.interval.to_duration();
            watch(&SlurmClient::new(&config.slurm, DEADLINE), &conf, interval, &publish);
        });
        let _ = tokio::time::timeout(FIRST_LOOK, view.changed()).await;
        Self { view }
    }

    pub fn listing(&self, cluster: &str, node: &str) -> Option<NodeSlurmState> {
        let view = self.view.borrow();
        view.nodes.get(node).filter(|_| view.cluster.as_deref() == Some(cluster)).cloned()
    }

    pub fn own_cluster(&self) -> Option<OwnCluster> {
        let view = self.view.borrow();
        Some(OwnCluster {
            name: view.cluster.clone()?,
            private: view.site.and_then(|site| site.private),
            gpu_nodes: Arc::clone(&view.gpu_nodes),
            off_nodes: Arc::clone(&view.off_nodes),
        })
    }
}

/// Returns once the cluster has a name. A configless host has no slurm.conf until slurmd or sackd
/// has started.
fn await_cluster(config: &Config, publish: &watch::Sender<PolledCluster>) -> SlurmConf {
    let mut has_warned = false;
    loop {
        let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
        if let Some(cluster) = config.cluster.clone().or(conf.cluster()) {
            // The service still waits for Slurm's first answer, so this is not yet news.
            publish.send_if_modified(|view| {
                view.cluster = Some(cluster);
                false
            });
            return conf;
        }
        if !has_warned {
            tracing::warn!(
                "this host has no slurm.conf and no `cluster`. Until it has, each node polls Slurm by itself"
            );
            publish.send_modify(|_| {});
            has_warned = true;
        }
        std::thread::sleep(config.slurm.interval.to_duration());
    }
}

fn watch(
    client: &SlurmClient,
    conf: &SlurmConf,
    interval: Duration,
    publish: &watch::Sender<PolledCluster>,
) {
    let (mut site, mut site_due, mut failures): (Option<SlurmSettings>, Instant, u32) =
        (None, Instant::now(), 0);
    let mut last_answer = Instant::now();
    while !publish.is_closed() {
        let started = Instant::now();
        if site_due <= started
            && let Ok(now) = client.site()
        {
            site = Some(now);
            site_due = started + if now.private.is_some() { SITE_EVERY } else { Duration::ZERO };
        }
        match look(client, conf, site) {
            Ok(view) => {
                failures = 0;
                last_answer = started;
                publish.send_modify(|old| {
                    *old = PolledCluster { cluster: old.cluster.take(), ..view }
                });
            }
            Err(error) => {
                if failures == 0 {
                    tracing::warn!("Slurm cannot be asked from here: {error:#}");
                }
                failures += 1;
                publish.send_modify(|view| {
                    if last_answer.elapsed() > LISTING_LASTS {
                        view.nodes.clear();
                    }
                });
            }
        }
        let backoff = (10 * started.elapsed()).max(interval * failures.min(8));
        std::thread::sleep(interval.max(backoff.min(MAX_BACKOFF)));
    }
}

fn look(
    client: &SlurmClient,
    conf: &SlurmConf,
    site: Option<SlurmSettings>,
) -> Result<PolledCluster> {
    let listed = client.nodes(None)?;
    let off_nodes = Arc::new(off_nodes(&listed, conf));
    let gpu_nodes = listed
        .iter()
        .filter(|node| node.gpus() > Some(0) && !node.is_off)
        .map(|node| node.name.clone())
        .collect();
    let listings = listed.into_iter().map(|node| {
        (
            node.name,
            NodeSlurmState {
                available: node.available,
                reason_since: node.reason_since,
                runs: Vec::new(),
                ended: Some(Vec::new()),
                site,
            },
        )
    });
    let mut nodes: HashMap<String, NodeSlurmState> = listings.collect();
    let mut jobs = client.queue(&QueueFilter { states: Some("all"), ..QueueFilter::default() })?;
    jobs.sort_by_key(|queued| queued.job.raw_id);
    for queued in jobs.iter().filter(|queued| queued.may_hold_gpus()) {
        let Some(state) = queued.job.state else { continue };
        let run = (queued.job.raw_id, queued.job.slurm_start, Some(state));
        for name in &queued.nodes {
            let Some(node) = nodes.get_mut(name) else { continue };
            if state.is_active() {
                node.runs.push(run);
            } else if state.is_final() {
                node.ended.get_or_insert_default().push(run);
            }
        }
    }
    Ok(PolledCluster { cluster: None, site, nodes, gpu_nodes, off_nodes })
}
