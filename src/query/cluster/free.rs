//! Where a job would start now, or else when.

use anyhow::{Result, ensure};

use super::obstacle::{self, ClusterObstacle};
use super::snapshot::{self, ClusterSelection, ClusterState};
use crate::config::Config;
use crate::model::{Mib, Millis, UnixMs};
use crate::slurm::fit::{self, Placement, ResourceRequest};
use crate::slurm::{OverviewPurpose, node_warnings};
use crate::sys::clock;

const MAX_LOST_GPU_WARNINGS: usize = 3;

pub struct FreeQuery<'a> {
    pub gpus: u32,
    pub model: Option<String>,
    pub extras: ExtraResources,
    pub user: String,
    /// If this is empty, every partition that is open to the user is tried.
    pub partitions: &'a [String],
    pub all_clusters: bool,
    pub clusters: &'a [String],
}

/// What the user asked for besides GPUs.
#[derive(Clone, Copy)]
pub struct ExtraResources {
    pub cpus: Option<u32>,
    pub memory: Option<Mib>,
    pub time: Option<Millis>,
}

pub struct Offer {
    pub placement: Placement,
    pub cluster: Option<String>,
    pub is_elsewhere: bool,
    /// The name to give to sbatch's `-M`. None for this cluster, and for one reached by ssh.
    pub sbatch_cluster: Option<String>,
    pub extras: ExtraResources,
    /// How many GPUs on its nodes are free in Slurm, but in use by something else.
    pub in_other_use: u32,
    /// How many GPUs on its nodes are lost. Slurm may still give them to a job.
    pub lost: u32,
    pub now: UnixMs,
}

#[derive(Default)]
pub struct FreeAnswer {
    /// The best offer comes first.
    pub offers: Vec<Offer>,
    /// How many jobs already wait for GPUs.
    pub waiting_jobs: u32,
    /// For each cluster that has no offer, the reason.
    pub obstacles: Vec<ClusterObstacle>,
    pub warnings: Vec<String>,
}

pub fn offers(config: &Config, query: &FreeQuery) -> Result<FreeAnswer> {
    let selection = ClusterSelection {
        all: query.all_clusters,
        clusters: query.clusters,
        purpose: OverviewPurpose::SubmitJob,
    };
    let snapshot = snapshot::take(config, &selection)?;
    ensure!(
        snapshot.clusters.iter().any(|cluster| cluster.has_slurm),
        "{}",
        snapshot.warnings.join("\n")
    );

    let now = clock::wall();
    let cpus = query.extras.cpus.unwrap_or(1);
    let mut answer = FreeAnswer::default();
    for mut cluster in snapshot.clusters {
        for node in &mut cluster.slurm.nodes {
            node.open_partitions
                .retain(|name| query.partitions.is_empty() || query.partitions.contains(name));
        }
        let open_nodes = cluster.slurm.nodes.iter().filter(|node| !node.open_partitions.is_empty());
        answer.warnings.extend(node_warnings(open_nodes));
        let waiting = cluster.slurm.jobs.iter().filter(|job| job.waits_for_gpus());
        answer.waiting_jobs += waiting.map(|job| job.tasks).sum::<u32>();

        // Only this cluster's slurm.conf can be read, so only its default memory is known.
        let default_memory =
            if cluster.is_here { snapshot.conf.default_memory(cpus, query.gpus) } else { None };
        let request = ResourceRequest {
            gpus: query.gpus,
            model: query.model.clone(),
            cpus,
            memory: query.extras.memory.or(default_memory).unwrap_or(Mib(1)),
            time: query.extras.time,
            user: query.user.clone(),
        };
        let placements = fit::placements(&cluster.slurm, &request, now);
        if placements.is_empty() && cluster.has_slurm {
            let obstacle = obstacle::find(&cluster.slurm.nodes, &request, query.partitions);
            answer.obstacles.push(ClusterObstacle { cluster: cluster.name.clone(), obstacle });
        }
        for placement in placements {
            answer.offers.push(offer(config, &cluster, placement, query.extras, now));
        }
    }

    keep_best(&mut answer.offers);
    for offer in answer.offers.iter().filter(|offer| offer.lost > 0).take(MAX_LOST_GPU_WARNINGS) {
        let nodes = offer.placement.nodes.join(",");
        answer.warnings.push(format!(
            "{nodes} has a lost GPU, which Slurm may still give to a job. \
             To be safe, add --exclude={nodes}"
        ));
    }
    answer.warnings.extend(snapshot.warnings.into_iter().filter(|warning| is_outage(warning)));
    Ok(answer)
}

/// Slurm alone says what is free, so a missing daemon is not worth a warning here, but a Slurm or a
/// driver that has stopped answering is. Other hosts, of any release, send warnings as text alone.
fn is_outage(warning: &str) -> bool {
    warning.contains("does not answer")
}

fn offer(
    config: &Config,
    cluster: &ClusterState,
    placement: Placement,
    extras: ExtraResources,
    now: UnixMs,
) -> Offer {
    let is_over_ssh = config
        .clusters
        .iter()
        .any(|entry| Some(&entry.name) == cluster.name.as_ref() && entry.ssh.is_some());
    let reports = cluster.live.nodes.iter().filter(|report| placement.nodes.contains(&report.node));
    let gpus =
        reports.filter_map(|report| report.status.as_ref()).flat_map(|status| status.devices());
    Offer {
        in_other_use: gpus.clone().filter(|gpu| gpu.in_other_use).count() as u32,
        lost: gpus.filter(|gpu| gpu.is_lost).count() as u32,
        sbatch_cluster: if cluster.is_here || is_over_ssh { None } else { cluster.name.clone() },
        cluster: cluster.name.clone(),
        is_elsewhere: !cluster.is_here,
        extras,
        now,
        placement,
    }
}

/// Sorts the offers, and drops those that would wait if any would start now.
fn keep_best(offers: &mut Vec<Offer>) {
    offers.sort_by_key(|offer| {
        (offer.placement.start_by, offer.lost > 0, offer.placement.needs_boot, offer.in_other_use)
    });
    if offers.first().is_some_and(|offer| offer.placement.start_by.is_none()) {
        offers.retain(|offer| offer.placement.start_by.is_none());
    }
}
