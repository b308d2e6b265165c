//! The queue and the nodes of each cluster, with what is measured of each job.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;

use super::snapshot::{self, ClusterSelection, ClusterSnapshot, ClusterState};
use crate::config::Config;
use crate::model::query::{LiveRun, Reply, RunFilter, Scope};
use crate::model::{
    JobId, JobState, Millis, NodeStatus, RawJobId, RecentUsage, Stall, Uid, UnixMs, Usage, images,
};
use crate::slurm::{OverviewPurpose, QueueJob, SlurmNode, holdings, node_warnings};
use crate::sys::clock;
use crate::sys::whoami::current_uid;

const MAX_GRES_WARNINGS: usize = 3;

/// The jobs and nodes of one cluster.
pub struct ClusterQueue {
    pub cluster: Option<String>,
    /// The pending jobs come last.
    pub jobs: Vec<QueueLine>,
    pub nodes: Vec<NodeLine>,
    pub hides_jobs: bool,
    /// False if Slurm did not answer. The jobs are then from sgpu's records, and none is pending.
    pub has_slurm: bool,
    /// The age of the oldest readings of these nodes, and of the nodes of these jobs.
    reading_age: Option<Millis>,
}

impl ClusterQueue {
    /// The jobs that have started, including those that are suspended or completing.
    pub fn running(&self) -> &[QueueLine] {
        &self.jobs[..self.jobs.partition_point(|line| !line.queued.is_pending())]
    }

    pub fn pending(&self) -> &[QueueLine] {
        &self.jobs[self.running().len()..]
    }
}

pub struct QueueLine {
    pub cluster: Option<String>,
    pub queued: Arc<QueueJob>,
    /// For a pending array, this is the count for each task.
    pub gpus: Option<u32>,
    pub models: Vec<String>,
    pub usage: Option<Box<Usage>>,
    /// The stall that the job is in now.
    pub stall: Option<Box<Stall>>,
    pub images: Vec<String>,
    /// The recent usage on each of the job's nodes that is reporting.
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
        purpose: OverviewPurpose::ShowQueue,
    };
    let ClusterSnapshot { clusters, host, conf, mut warnings, mut coverage, .. } =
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
        let mut queue = cluster_queue(cluster, &filter, &mut warnings);
        queue.hides_jobs |= is_private;
        queues.push(queue);
    }
    // Only a collector gives an age, and it gives that of all its nodes.
    coverage.age = coverage.age.and(queues.iter().filter_map(|queue| queue.reading_age).max());
    Ok(Reply { answer: queues, warnings, coverage })
}

fn cluster_queue(
    cluster: ClusterState,
    filter: &RunFilter,
    warnings: &mut Vec<String>,
) -> ClusterQueue {
    let ClusterState { name, slurm, live, has_slurm, counts_gpus, .. } = cluster;
    let now = clock::wall();
    let shown: Vec<&SlurmNode> =
        slurm.nodes.iter().filter(|node| is_in_scope(node, &filter.scope)).collect();
    let hides_jobs = has_unlisted_jobs(&shown, &slurm.jobs);

    let held = match (counts_gpus, has_slurm) {
        (true, _) => None,
        (false, true) => Some(holdings::gpus_held(&slurm)),
        (false, false) => Some(HashMap::new()),
    };
    let sources = JobSources {
        cluster: &name,
        nodes: slurm.nodes.iter().map(|node| (node.name.as_str(), node)).collect(),
        runs: live.runs.iter().map(|live_run| (live_run.run.job.raw_id, live_run)).collect(),
        held,
        now,
    };
    let jobs = slurm.jobs.into_iter().filter(|job| matches(job, filter, &shown));
    let mut jobs: Vec<QueueLine> = jobs.map(|job| sources.line(job)).collect();
    // Pending jobs come last and stay in Slurm's order, which is that of their priority.
    jobs.sort_by_cached_key(|line| {
        let id = if line.queued.is_pending() { None } else { Some(line.queued.job.shown_id()) };
        (id.is_none(), id.map(JobId::leader), id)
    });
    warnings.extend(node_warnings(shown.iter().copied()));
    warnings.extend(jobs.iter().filter_map(unreadable_gres_warning).take(MAX_GRES_WARNINGS));

    let job_nodes = jobs.iter().flat_map(|line| &line.queued.nodes);
    let in_view: BTreeSet<&String> = shown.iter().map(|node| &node.name).chain(job_nodes).collect();
    let reading_age =
        snapshot::reading_age(live.nodes.iter().filter(|report| in_view.contains(&report.node)));

    let mut statuses: HashMap<String, _> =
        live.nodes.into_iter().map(|report| (report.node, report.status)).collect();
    let nodes = shown.into_iter().map(|node| NodeLine {
        cluster: name.clone(),
        status: statuses.remove(&node.name).flatten(),
        node: node.outside_reservations(&slurm.reservations, now),
    });
    ClusterQueue { nodes: nodes.collect(), cluster: name, jobs, hides_jobs, has_slurm, reading_age }
}

fn is_in_scope(node: &SlurmNode, scope: &Scope) -> bool {
    is_selected(&scope.nodes, Some(&node.name))
        && (scope.partitions.is_empty()
            || node.partitions.iter().any(|partition| scope.partitions.contains(partition)))
}

/// Under PrivateData, Slurm leaves out other users' jobs and does not say so. The sign of that is
/// a node in use with no job listed on it.
fn has_unlisted_jobs(nodes: &[&SlurmNode], jobs: &[Arc<QueueJob>]) -> bool {
    let with_jobs: BTreeSet<&String> = jobs.iter().flat_map(|job| &job.nodes).collect();
    nodes.iter().any(|node| node.cpus_allocated > Some(0) && !with_jobs.contains(&node.name))
}

fn unreadable_gres_warning(line: &QueueLine) -> Option<String> {
    let gres = line.queued.unreadable_gres.as_ref()?;
    let id = &line.queued.shown_id;
    Some(format!("the GPUs of job {id} are left out, since sgpu cannot read its GRES: {gres}"))
}

/// What a job from the queue is joined with.
struct JobSources<'a> {
    cluster: &'a Option<String>,
    nodes: HashMap<&'a str, &'a SlurmNode>,
    runs: HashMap<RawJobId, &'a LiveRun>,
    /// See [`gpu_count`].
    held: Option<HashMap<RawJobId, Option<u32>>>,
    now: UnixMs,
}

impl JobSources<'_> {
    fn line(&self, queued: Arc<QueueJob>) -> QueueLine {
        let measured = self.runs.get(&queued.job.raw_id).copied();
        let measured = measured
            .filter(|live| !queued.is_pending() && live.run.job.may_be_same_run(&queued.job));
        let gpus = gpu_count(&queued, measured, self.held.as_ref());
        let mut models = queued.models.clone();
        if models.is_empty() && (queued.may_hold_gpus() || gpus > Some(0)) {
            models.extend(self.only_model(&queued.nodes));
        }
        QueueLine {
            gpus,
            models,
            usage: measured.map(|live| Box::new(live.run.usage)),
            stall: measured.and_then(|live| live.run.ongoing_stall()).cloned().map(Box::new),
            images: measured.map(|live| images(&live.run.containers)).unwrap_or_default(),
            recent: measured.map(|live| live.recent.clone()).unwrap_or_default(),
            cluster: self.cluster.clone(),
            now: self.now,
            queued,
        }
    }

    /// The GPU model of these nodes, if they have only one.
    fn only_model(&self, node_names: &[String]) -> Option<String> {
        let nodes = node_names.iter().filter_map(|name| self.nodes.get(name.as_str()));
        let models = nodes.flat_map(|node| node.models.iter().flatten());
        let mut names: BTreeSet<&Option<String>> = models.map(|model| &model.name).collect();
        if names.len() == 1 { names.pop_first()?.clone() } else { None }
    }
}

/// Gives None if the job's GPU count cannot be known.
///
/// `held` is what [`holdings::gpus_held`] gave, and is None at a site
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
    let recorded = measured.and_then(|live| live.run.job.gpus);
    let by_nodes = held.and_then(|held| held.get(&queued.job.raw_id));
    let is_counted = held.is_none() && queued.unreadable_gres.is_none();
    if is_counted || (by_nodes.is_none() && !queued.may_hold_uncounted_gpus()) {
        return Some(queued.job.gpus.max(recorded).unwrap_or(0));
    }
    // Only the records of all its nodes can say how many it was given.
    if measured.is_some_and(|live| live.run.recorded_nodes.len() >= queued.nodes.len()) {
        return recorded;
    }
    by_nodes.copied().flatten()
}

/// An empty list selects everything.
fn is_selected(list: &[String], name: Option<&str>) -> bool {
    list.is_empty() || list.iter().any(|item| Some(item.as_str()) == name)
}

pub fn could_run_on(queued: &QueueJob, node: &SlurmNode) -> bool {
    let is_allowed = queued.only_on.is_empty() || queued.only_on.contains(&node.name);
    let has_model = |wanted: &String| {
        node.models.iter().flatten().any(|model| model.name.as_ref() == Some(wanted))
    };
    let mut partitions = queued.job.partition.iter().flat_map(|list| list.split(','));
    is_allowed
        && queued.models.iter().all(has_model)
        && partitions.any(|name| node.partitions.iter().any(|partition| partition == name))
}

fn matches(queued: &QueueJob, filter: &RunFilter, nodes: &[&SlurmNode]) -> bool {
    let job = &queued.job;
    let scope = &filter.scope;
    let is_on_shown_nodes = || {
        if queued.is_pending() {
            nodes.iter().any(|node| could_run_on(queued, node))
        } else {
            queued.nodes.iter().any(|name| scope.nodes.contains(name))
        }
    };
    let is_named = |id: &JobId| job.has_id(*id) || queued.has_task(*id);
    let has_state =
        |state: &JobState| job.state == Some(*state) || queued.shown_state == state.word();
    scope.has_job(job)
        && is_selected(&filter.qos, job.qos.as_deref())
        && is_selected(&filter.names, job.name.as_deref())
        && (filter.states.is_empty() || filter.states.iter().any(has_state))
        && (filter.jobs.is_empty() || filter.jobs.iter().any(is_named))
        && (scope.nodes.is_empty() || is_on_shown_nodes())
}
