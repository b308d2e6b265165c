//! Polls Slurm once for the whole cluster, so that a node has to poll only when something changes
//! on it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use crate::config::Config;
use crate::model::replication::NodeSlurmState;
use crate::model::waiting::QueueListing;
use crate::model::{SlurmSettings, Uid};
use crate::query::service::OwnCluster;
use crate::slurm::conf::SlurmConf;
use crate::slurm::{QueueFilter, SlurmClient, off_nodes, waiting_jobs};
use crate::sys::clock;
use crate::sys::whoami::current_uid;

const TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_POLL_TIMEOUT: Duration = Duration::from_secs(2);
const SETTINGS_INTERVAL: Duration = Duration::from_secs(60);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// While Slurm does not answer, the last listing is kept this long, so that the nodes do not start
/// to poll it too. After that they must: the fault may be this host's alone, and Slurm soon forgets
/// jobs that have ended.
const LISTING_LIFETIME: Duration = Duration::from_secs(180);

/// What Slurm said in its last successful answer.
#[derive(Default)]
struct PolledCluster {
    cluster: Option<String>,
    site: Option<SlurmSettings>,
    nodes: HashMap<String, NodeSlurmState>,
    gpu_nodes: Arc<[String]>,
    off_nodes: Arc<BTreeSet<String>>,
}

pub struct ClusterPoller {
    polled: watch::Receiver<PolledCluster>,
}

impl ClusterPoller {
    pub async fn start(config: &Config, listings: SyncSender<QueueListing>) -> Self {
        let (publish, mut polled) = watch::channel(PolledCluster::default());
        let config = config.clone();
        std::thread::spawn(move || {
            let conf = wait_for_cluster_name(&config, &publish);
            let interval = config.slurm.interval.to_duration();
            let client = SlurmClient::new(&config.slurm, TIMEOUT);
            poll_forever(&client, &conf, interval, &publish, &listings);
        });
        // If Slurm is slow, the collector starts without its first answer.
        let _ = tokio::time::timeout(FIRST_POLL_TIMEOUT, polled.changed()).await;
        Self { polled }
    }

    pub fn listing(&self, cluster: &str, node: &str) -> Option<NodeSlurmState> {
        let polled = self.polled.borrow();
        if polled.cluster.as_deref() != Some(cluster) {
            return None;
        }
        polled.nodes.get(node).cloned()
    }

    pub fn own_cluster(&self) -> Option<OwnCluster> {
        let polled = self.polled.borrow();
        Some(OwnCluster {
            name: polled.cluster.clone()?,
            private: polled.site.and_then(|site| site.private),
            gpu_nodes: Arc::clone(&polled.gpu_nodes),
            off_nodes: Arc::clone(&polled.off_nodes),
        })
    }
}

/// Returns once the cluster has a name. A configless host has no slurm.conf until slurmd or sackd
/// has started.
fn wait_for_cluster_name(config: &Config, publish: &watch::Sender<PolledCluster>) -> SlurmConf {
    let mut has_warned = false;
    loop {
        let conf = SlurmConf::of(&config.slurm).unwrap_or_else(|error| {
            tracing::debug!("cannot read slurm.conf: {error:#}");
            SlurmConf::default()
        });
        if let Some(cluster) = config.cluster.clone().or(conf.cluster()) {
            // Returning false wakes nobody, so that `start` goes on waiting for Slurm's answer.
            publish.send_if_modified(|polled| {
                polled.cluster = Some(cluster);
                false
            });
            return conf;
        }
        if !has_warned {
            tracing::warn!(
                "this host has no slurm.conf and no `cluster`. Until it has, each node polls \
                 Slurm by itself"
            );
            // This wakes `start`, which has no answer to wait for.
            publish.send_modify(|_| {});
            has_warned = true;
        }
        std::thread::sleep(config.slurm.interval.to_duration());
    }
}

fn poll_forever(
    client: &SlurmClient,
    conf: &SlurmConf,
    interval: Duration,
    publish: &watch::Sender<PolledCluster>,
    listings: &SyncSender<QueueListing>,
) {
    let mut site = None;
    let mut next_settings_read = Instant::now();
    let mut failures: u32 = 0;
    let mut last_answer = Instant::now();
    while !publish.is_closed() {
        let started = Instant::now();
        if next_settings_read <= started {
            match client.site() {
                Ok(settings) => {
                    site = Some(settings);
                    if settings.private.is_some() {
                        next_settings_read = started + SETTINGS_INTERVAL;
                    }
                }
                Err(error) => tracing::debug!("cannot read Slurm's settings: {error:#}"),
            }
        }
        match poll_cluster(client, conf, site, listings) {
            Ok(polled) => {
                failures = 0;
                last_answer = started;
                publish.send_modify(|old| {
                    *old = PolledCluster { cluster: old.cluster.take(), ..polled }
                });
            }
            Err(error) => {
                if failures == 0 {
                    tracing::warn!("Slurm cannot be asked from here: {error:#}");
                }
                failures += 1;
                publish.send_modify(|polled| {
                    if last_answer.elapsed() > LISTING_LIFETIME {
                        polled.nodes.clear();
                    }
                });
            }
        }
        let backoff = (10 * started.elapsed()).max(interval * failures.min(8));
        std::thread::sleep(interval.max(backoff.min(MAX_BACKOFF)));
    }
}

fn poll_cluster(
    client: &SlurmClient,
    conf: &SlurmConf,
    site: Option<SlurmSettings>,
    listings: &SyncSender<QueueListing>,
) -> Result<PolledCluster> {
    let listed = client.nodes(None)?;
    let off_nodes = Arc::new(off_nodes(&listed, conf));
    let gpu_nodes =
        listed.iter().filter(|node| node.should_report()).map(|node| node.name.clone()).collect();
    let mut nodes = HashMap::new();
    for node in listed {
        let state = NodeSlurmState {
            available: node.available,
            reason_since: node.reason_since,
            reason: node.reason,
            runs: Vec::new(),
            ended: Some(Vec::new()),
            site,
        };
        nodes.insert(node.name, state);
    }
    let mut jobs = client.queue(&QueueFilter { states: Some("all"), ..QueueFilter::default() })?;
    // Where jobs are private, Slurm may show another user only their own.
    if current_uid() == Uid::ROOT || site.is_some_and(|site| site.private == Some(false)) {
        // A listing that the scheduler has no room for leaves a gap, which is reported as such.
        let _ = listings.try_send(QueueListing { at: clock::boot(), waiting: waiting_jobs(&jobs) });
    }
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
