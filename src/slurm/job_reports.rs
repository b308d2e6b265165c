//! Asks Slurm about the jobs on one node.
//!
//! Each job is queried by its id, which the controller answers from a hash table.
//! `squeue --nodelist` would make it list every node and every job under its locks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::allocation::Allocation;
use super::{QueueFilter, QueueJob, SlurmClient, waiting_jobs};
use crate::model::waiting::{WaitKey, WaitingJobs};
use crate::model::{
    Grant, Job, JobId, JobState, Millis, Portion, RawJobId, SlurmJobReport, UnixMs,
};

/// A round starts no more calls of squeue once it has made this many, or has taken this long.
const MAX_CALLS_IN_A_ROUND: usize = 100;
const MAX_ROUND_TIME: Duration = Duration::from_secs(3);
const MAX_ALLOCATIONS_IN_A_ROUND: usize = 32;
/// The Prolog of a younger job is probably on its way, and will say which GPUs it has.
const PROLOG_DELAY: Millis = Millis::seconds(2);
/// An allocation is forgotten when its job has not come up for this long.
const ALLOCATION_LIFETIME: Duration = Duration::from_secs(3600);
/// The maximum number of ids on one command line of sacct.
const MAX_IDS: usize = 5000;

/// The allocations of jobs that no hook reported, kept so that Slurm is asked only once for each.
#[derive(Debug, Default)]
pub struct AllocationCache {
    /// The key is the job's id and the start of its run.
    by_run: HashMap<(RawJobId, Option<UnixMs>), CachedAllocation>,
}

#[derive(Debug)]
struct CachedAllocation {
    allocation: Allocation,
    last_used: Instant,
}

/// What a node asks Slurm in one round.
pub struct NodeJobsQuery<'a> {
    pub node: &'a str,
    /// The jobs to ask about, wherever they now are. The most urgent come first.
    pub jobs: &'a [RawJobId],
    /// If true, the controller lists all its jobs instead, which also finds the node's other jobs.
    pub lists_all_jobs: bool,
    /// The runs whose GPUs are already known.
    pub known: &'a [Job],
}

pub struct JobReports {
    pub seen: Vec<SlurmJobReport>,
    /// The jobs that are left for the next round. Nothing may be concluded about them.
    pub postponed: BTreeSet<RawJobId>,
    /// How long one call of squeue took, on average.
    pub call_time: Duration,
    /// The jobs that wait anywhere in the cluster. It is None unless all jobs were listed.
    pub waiting: Option<BTreeMap<WaitKey, WaitingJobs>>,
}

/// What squeue said in one round.
struct SqueueRound {
    jobs: Vec<QueueJob>,
    postponed: BTreeSet<RawJobId>,
    calls: usize,
    waiting: Option<BTreeMap<WaitKey, WaitingJobs>>,
}

impl SlurmClient {
    pub fn job_reports(
        &self,
        query: &NodeJobsQuery,
        cache: &mut AllocationCache,
    ) -> Result<JobReports> {
        let started = Instant::now();
        let SqueueRound { jobs, mut postponed, calls, waiting } = if query.lists_all_jobs {
            self.jobs_from_listing(query)?
        } else {
            self.jobs_by_id(query.jobs)?
        };
        let call_time = started.elapsed() / calls.max(1) as u32;

        cache.by_run.retain(|_, cached| cached.last_used.elapsed() < ALLOCATION_LIFETIME);
        let mut seen = Vec::new();
        let mut scontrol_calls = 0;
        let mut scontrol_works = true;
        for job in jobs {
            let key = (job.job.raw_id, job.job.slurm_start);
            if scontrol_works && !cache.by_run.contains_key(&key) && needs_allocation(&job, query) {
                let is_running = job.job.state.is_some_and(JobState::is_active);
                let is_young =
                    is_running && job.elapsed.is_some_and(|elapsed| elapsed < PROLOG_DELAY);
                if is_young || scontrol_calls == MAX_ALLOCATIONS_IN_A_ROUND {
                    postponed.insert(job.job.raw_id);
                    continue;
                }
                scontrol_calls += 1;
                match self.allocation(&job, query.node) {
                    Ok(allocation) => {
                        let cached = CachedAllocation { allocation, last_used: Instant::now() };
                        cache.by_run.insert(key, cached);
                    }
                    // The failure is logged. squeue's count is used until a later round.
                    Err(_) => scontrol_works = false,
                }
            }
            // squeue has no reliable count for such a job, so it might be recorded with no GPU.
            let is_unanswered = !cache.by_run.contains_key(&key) && needs_allocation(&job, query);
            if is_unanswered && job.may_hold_uncounted_gpus() {
                postponed.insert(job.job.raw_id);
                continue;
            }
            let allocation = match cache.by_run.get_mut(&key) {
                Some(cached) => {
                    cached.last_used = Instant::now();
                    &cached.allocation
                }
                None => &Allocation::Unknown,
            };
            seen.push(job_report(job, query.node, allocation));
        }
        Ok(JobReports { seen, postponed, call_time, waiting })
    }

    fn jobs_from_listing(&self, query: &NodeJobsQuery) -> Result<SqueueRound> {
        let named: BTreeSet<&RawJobId> = query.jobs.iter().collect();
        let mut jobs = self.queue(&QueueFilter { jobs: Vec::new(), states: Some("all") })?;
        let waiting = Some(waiting_jobs(&jobs));
        jobs.retain(|job| is_on(job, query.node) || named.contains(&job.job.raw_id));
        Ok(SqueueRound { jobs, postponed: BTreeSet::new(), calls: 1, waiting })
    }

    fn jobs_by_id(&self, ids: &[RawJobId]) -> Result<SqueueRound> {
        let started = Instant::now();
        let is_behind = ids.len() > MAX_CALLS_IN_A_ROUND;
        let mut round = SqueueRound {
            jobs: Vec::new(),
            postponed: ids.iter().copied().collect(),
            calls: 0,
            waiting: None,
        };
        let mut arrays_queried = BTreeSet::new();
        for id in ids {
            if round.calls >= MAX_CALLS_IN_A_ROUND || started.elapsed() > MAX_ROUND_TIME {
                break;
            }
            if !round.postponed.contains(id) {
                continue;
            }
            let shown_as = self.query_by_id(*id, &mut round)?;
            // An array's id brings all its tasks in one call. That is a large answer for the
            // controller, so it is used only when the node cannot keep up otherwise.
            if is_behind
                && let Some(JobId::Task(array, _)) = shown_as
                && array != *id
                && arrays_queried.insert(array)
            {
                self.query_by_id(array, &mut round)?;
            }
        }
        Ok(round)
    }

    /// Moves the jobs that the answer covers out of `postponed`. Returns the id that users see.
    fn query_by_id(&self, id: RawJobId, round: &mut SqueueRound) -> Result<Option<JobId>> {
        let found = self.queue(&QueueFilter { jobs: vec![id], states: Some("all") })?;
        let shown_as = found.iter().find(|job| job.job.raw_id == id).and_then(|job| job.job.id);
        round.calls += 1;
        for job in found {
            if round.postponed.remove(&job.job.raw_id) {
                round.jobs.push(job);
            }
        }
        // If the job was not in the answer, the controller has forgotten it.
        round.postponed.remove(&id);
        Ok(shown_as)
    }

    /// The runs of these ids that slurmdbd has for a node.
    pub fn archived(&self, node: &str, ids: &[RawJobId]) -> Result<Vec<SlurmJobReport>> {
        let mut runs = Vec::new();
        for ids in ids.chunks(MAX_IDS) {
            runs.extend(
                self.jobs_from_sacct(ids)?
                    .into_iter()
                    .map(|job| job_report(job, node, &Allocation::Unknown))
                    .filter(|run| run.here),
            );
        }
        Ok(runs)
    }
}

fn is_on(job: &QueueJob, node: &str) -> bool {
    job.nodes.iter().any(|name| name == node)
}

/// True if scontrol must be asked. It says which GPUs a running job has, and how many an ended
/// job had.
fn needs_allocation(job: &QueueJob, query: &NodeJobsQuery) -> bool {
    let scontrol_knows_more = match job.job.state {
        Some(state) if state.is_active() => job.may_hold_gpus(),
        Some(state) if state.is_final() => job.may_hold_uncounted_gpus(),
        _ => false,
    };
    scontrol_knows_more
        && is_on(job, query.node)
        && !query.known.iter().any(|known| known.may_be_same_run(&job.job))
}

fn job_report(mut queued: QueueJob, node: &str, allocation: &Allocation) -> SlurmJobReport {
    if let Allocation::Total(total @ 1..) = allocation {
        queued.job.gpus = Some(*total);
    }
    let count = match queued.portion {
        // Slurm no longer says how an ended job was spread, so only the sum over its nodes is
        // right.
        Portion::Whole => {
            let total = queued.job.gpus.unwrap_or_default() as usize;
            let nodes = queued.nodes.len().max(1);
            let gets_remainder = queued.nodes.iter().take(total % nodes).any(|name| name == node);
            total / nodes + usize::from(gets_remainder)
        }
        _ => 1,
    };
    let grants = match allocation {
        Allocation::OnNode(indices) => {
            indices.iter().map(|index| Grant { index: Some(*index), visible_as: None }).collect()
        }
        Allocation::Total(_) | Allocation::Unknown => vec![Grant::default(); count],
    };
    SlurmJobReport {
        here: is_on(&queued, node),
        job: queued.job,
        grants,
        portion: queued.portion,
        sluid: queued.sluid,
    }
}
