//! The queue and the nodes of each cluster, with what is measured of each job.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;

use super::snapshot::{self, ClusterSelection, ClusterSnapshot, ClusterState};
use crate::config::Config;
use crate::model::query::{LiveRun, Reply, RunFilter};
use crate::model::{
    JobId, JobState, NodeStatus, RawJobId, RecentUsage, Uid, UnixMs, Usage, images,
};
use crate::slurm::{QueueJob, SlurmNode, holdings, node_warnings};
use crate::sys::clock;
use crate::sys::whoami::current_uid;

/// One cluster.
pub struct ClusterQueue {
    pub cluster: Option<String>,
    pub jobs: Vec<QueueLine>,
    pub nodes: Vec<NodeLine>,
    pub hides_jobs: bool,
    /// False if its jobs are only those that sgpu knows, so that none is known to wait.
    pub has_slurm: bool,
}

pub struct QueueLine {
    pub cluster: Option<String>,
    pub queued: Arc<QueueJob>,
    /// For an array that waits, of each task.
    pub gpus: Option<u32>,
    pub models: Vec<String>,
    pub usage: Option<Box<Usage>>,
    pub images: Vec<String>,
    /// On each of its nodes that is in contact.
    pub recent: Vec<RecentUsage>,
    pub now: UnixMs,
}

pub struct NodeLine {
    pub cluster: Option<String>,
    pub node: SlurmNode,
    pub status: Option<NodeStatus>,
}

pub struct QueueQuery<'a> {
    pub filter: &'a RunFilter,
    /// If this is false, only this cluster is shown and, on a GPU node, only that node.
    pub everywhere: bool,
}

pub fn queues(config: &Config, query: &QueueQuery) -> Result<Reply<Vec<ClusterQueue>>> {
    let selection = ClusterSelection {
        all: query.everywhere,
        clusters: &query.filter.scope.clusters,
        to_submit: false,
    };
    let ClusterSnapshot { clusters, host, conf, mut warnings, coverage } =
        snapshot::take(config, &selection)?;
    let mut queues = Vec::new();
    for cluster in clusters {
        let is_this_gpu_node = |node: &SlurmNode| node.name == host && node.gpus() != Some(0);
        let is_on_gpu_node = cluster.is_here && cluster.slurm.nodes.iter().any(is_this_gpu_node);
        let mut filter = query.filter.clone();
        if is_on_gpu_node && !query.everywhere && filter.scope.nodes.is_empty() {
            filter.scope.nodes.push(host.clone());
        }
        let is_private = cluster.is_here && conf.hides_jobs() && current_uid() != Uid::ROOT;
        let mut queue = block(cluster, &filter, &mut warnings);
        queue.hides_jobs |= is_private;
        queues.push(queue);
    }
    Ok(Reply { answer: queues, warnings, coverage })
}

fn block(
    ClusterState { name, slurm, live, has_slurm, counts_gpus, .. }: ClusterState,
    filter: &RunFilter,
    warnings: &mut Vec<String>,
) -> ClusterQueue {
    let (scope, now) = (&filter.scope, clock::wall());
    let by_name: HashMap<&str, &SlurmNode> =
        slurm.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let is_shown = |node: &&SlurmNode| {
        among(&scope.nodes, Some(&node.name))
            && (scope.partitions.is_empty()
                || node.partitions.iter().any(|each| scope.partitions.contains(each)))
    };
    let shown: Vec<&SlurmNode> = slurm.nodes.iter().filter(is_shown).collect();
    let runs: HashMap<RawJobId, &LiveRun> =
        live.runs.iter().map(|each| (each.run.job.raw_id, each)).collect();

    // Under PrivateData, Slurm leaves others' jobs out without a word.
    let in_use = |name: &&str| by_name.get(name).is_some_and(|node| node.cpus_allocated > Some(0));
    let listed: BTreeSet<&str> =
        slurm.jobs.iter().flat_map(|job| &job.nodes).map(String::as_str).collect();
    let hides_jobs = shown
        .iter()
        .map(|node| node.name.as_str())
        .filter(in_use)
        .any(|name| !listed.contains(name));

    let held = (!counts_gpus)
        .then(|| if has_slurm { holdings::gpus_held(&slurm) } else { HashMap::new() });
    let jobs = slurm.jobs.into_iter().filter(|job| matches(job, filter, &shown));
    let mut jobs: Vec<QueueLine> =
        jobs.map(|job| line(job, &by_name, &runs, held.as_ref(), name.clone(), now)).collect();
    // Waiting jobs stay in Slurm's order, which is that of their priority.
    jobs.sort_by_cached_key(|line| {
        let id = Some(line.queued.job.shown_id()).filter(|_| !line.queued.is_pending());
        (id.is_none(), id.map(JobId::leader), id)
    });
    let odd_jobs = jobs.iter().filter_map(|line| {
        Some((format!("job {}", line.queued.shown_id), line.queued.unreadable_gres.as_ref()?))
    });
    warnings.extend(node_warnings(shown.iter().copied()));
    warnings.extend(odd_jobs.take(3).map(|(whose, gres)| {
        format!("the GPUs of {whose} are left out, since sgpu cannot read its GRES: {gres}")
    }));

    let mut reports: HashMap<String, _> =
        live.nodes.into_iter().map(|report| (report.node, report.status)).collect();
    let nodes = shown.into_iter().map(|node| NodeLine {
        cluster: name.clone(),
        status: reports.remove(&node.name).flatten(),
        node: node.outside_reservations(&slurm.reservations, now),
    });
    ClusterQueue { nodes: nodes.collect(), cluster: name, jobs, hides_jobs, has_slurm }
}

fn line(
    queued: Arc<QueueJob>,
    nodes: &HashMap<&str, &SlurmNode>,
    runs: &HashMap<RawJobId, &LiveRun>,
    held: Option<&HashMap<RawJobId, Option<u32>>>,
    cluster: Option<String>,
    now: UnixMs,
) -> QueueLine {
    let measured = runs
        .get(&queued.job.raw_id)
        .filter(|each| !queued.is_pending() && each.run.job.may_be(&queued.job));
    let own_nodes = || queued.nodes.iter().filter_map(|name| nodes.get(name.as_str()));
    let gpus = gpu_count(&queued, measured.copied(), held);
    // A job that named no model has that of its nodes, if they have only one.
    let offered: BTreeSet<&Option<String>> = own_nodes()
        .flat_map(|node| node.models.iter().flatten())
        .map(|model| &model.name)
        .collect();
    let only = offered
        .first()
        .filter(|_| offered.len() == 1 && (queued.may_hold_gpus() || gpus > Some(0)))
        .and_then(|name| (*name).clone());
    QueueLine {
        gpus,
        models: if queued.models.is_empty() {
            only.into_iter().collect()
        } else {
            queued.models.clone()
        },
        usage: measured.map(|each| Box::new(each.run.usage)),
        images: measured.map(|each| images(&each.run.containers)).unwrap_or_default(),
        recent: measured.map(|each| each.recent.clone()).unwrap_or_default(),
        cluster,
        now,
        queued,
    }
}

/// None if it cannot be known. `held` is what [`holdings::gpus_held`] gave, and is None at a site
/// where Slurm counts each job's GPUs itself.
fn gpu_count(
    queued: &QueueJob,
    measured: Option<&LiveRun>,
    held: Option<&HashMap<RawJobId, Option<u32>>>,
) -> Option<u32> {
    if queued.is_pending() {
        let is_unknown = queued.unreadable_gres.is_some()
            || (queued.gpus_are_per_socket && !queued.gpus_are_from_tres);
        return (!is_unknown).then_some(queued.job.gpus.unwrap_or(0));
    }
    let recorded = measured.and_then(|each| each.run.job.gpus);
    let by_nodes = held.and_then(|held| held.get(&queued.job.raw_id));
    let is_counted = held.is_none() && queued.unreadable_gres.is_none();
    if is_counted || (by_nodes.is_none() && !queued.may_hold_uncounted_gpus()) {
        return Some(queued.job.gpus.max(recorded).unwrap_or(0));
    }
    // Only the records of all its nodes can say how many it was given.
    if measured.is_some_and(|each| each.run.recorded_nodes.len() >= queued.nodes.len()) {
        return recorded;
    }
    by_nodes.copied().flatten()
}

fn among(list: &[String], name: Option<&str>) -> bool {
    list.is_empty() || list.iter().any(|each| Some(each.as_str()) == name)
}

pub fn could_land(queued: &QueueJob, node: &SlurmNode) -> bool {
    let is_allowed = queued.only_on.is_empty() || queued.only_on.contains(&node.name);
    let has =
        |kind: &String| node.models.iter().flatten().any(|model| model.name.as_ref() == Some(kind));
    let mut partitions = queued.job.partition.iter().flat_map(|list| list.split(','));
    is_allowed
        && queued.models.iter().all(has)
        && partitions.any(|name| node.partitions.iter().any(|own| own == name))
}

fn matches(queued: &QueueJob, filter: &RunFilter, nodes: &[&SlurmNode]) -> bool {
    let (job, scope) = (&queued.job, &filter.scope);
    let is_placed = || {
        if queued.is_pending() {
            nodes.iter().any(|node| could_land(queued, node))
        } else {
            queued.nodes.iter().any(|name| scope.nodes.contains(name))
        }
    };
    let is_named = |id: &JobId| job.goes_by(*id) || queued.has_task(*id);
    let is_in = |state: &JobState| job.state == Some(*state) || queued.shown_state == state.word();
    scope.has_job(job)
        && among(&filter.qos, job.qos.as_deref())
        && among(&filter.names, job.name.as_deref())
        && (filter.states.is_empty() || filter.states.iter().any(is_in))
        && (filter.jobs.is_empty() || filter.jobs.iter().any(is_named))
        && (scope.nodes.is_empty() || is_placed())
}
