//! What Slurm says of the jobs on one node.
//!
//! Jobs are asked about one at a time, by id, which the controller answers from a hash table.
//! `squeue --nodelist` would make it list every node and every job under its locks.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::allocation::Allocation;
use super::{QueueFilter, QueueJob, SlurmClient};
use crate::model::{
    Grant, Job, JobId, JobState, Millis, Portion, RawJobId, SlurmJobReport, UnixMs,
};

/// A round starts no more calls of squeue once it has made this many, or has taken this long.
const MAX_CALLS_IN_A_ROUND: usize = 100;
const MAX_ROUND: Duration = Duration::from_secs(3);
const MAX_ALLOCATIONS_IN_A_ROUND: usize = 32;
/// The Prolog of a younger job is probably on its way, and will say which GPUs it has.
const PROLOG_DELAY: Millis = Millis::seconds(2);
/// An allocation is forgotten when its job has not come up for this long.
const ALLOCATION_KEPT: Duration = Duration::from_secs(3600);
/// The most ids on one command line of sacct.
const MAX_IDS: usize = 5000;

/// The GPUs of jobs that no hook told of, kept so that each is asked for once.
#[derive(Debug, Default)]
pub struct Grants(HashMap<(RawJobId, Option<UnixMs>), (Allocation, Instant)>);

/// One round of questions from a node.
pub struct Inquiry<'a> {
    pub node: &'a str,
    /// The jobs to ask about, wherever they now are. The most urgent come first.
    pub jobs: &'a [RawJobId],
    /// Has the controller list all its jobs instead, which also finds the node's other jobs.
    pub lists_all_jobs: bool,
    /// The runs whose GPUs need not be asked for.
    pub known: &'a [Job],
}

pub struct JobReports {
    pub seen: Vec<SlurmJobReport>,
    /// The jobs that are left for the next round. Nothing may be concluded about them.
    pub postponed: BTreeSet<RawJobId>,
    /// How long one call of squeue took, on average.
    pub call_time: Duration,
}

/// What squeue said in one round.
struct Round {
    jobs: Vec<QueueJob>,
    postponed: BTreeSet<RawJobId>,
    calls: usize,
}

impl SlurmClient {
    pub fn job_reports(&self, inquiry: &Inquiry, grants: &mut Grants) -> Result<JobReports> {
        let began = Instant::now();
        let Round { jobs, mut postponed, calls } = if inquiry.lists_all_jobs {
            self.jobs_from_listing(inquiry)?
        } else {
            self.jobs_by_id(inquiry.jobs)?
        };
        let call_time = began.elapsed() / calls.max(1) as u32;

        grants.0.retain(|_, (_, last_used)| last_used.elapsed() < ALLOCATION_KEPT);
        let mut seen = Vec::new();
        let mut allocations_asked = 0;
        let mut scontrol_works = true;
        for job in jobs {
            let key = (job.job.raw_id, job.job.slurm_start);
            if scontrol_works && !grants.0.contains_key(&key) && needs_allocation(&job, inquiry) {
                let is_running = job.job.state.is_some_and(JobState::is_active);
                let is_young =
                    is_running && job.elapsed.is_some_and(|elapsed| elapsed < PROLOG_DELAY);
                if is_young || allocations_asked == MAX_ALLOCATIONS_IN_A_ROUND {
                    postponed.insert(job.job.raw_id);
                    continue;
                }
                allocations_asked += 1;
                match self.allocation(&job, inquiry.node) {
                    Ok(allocation) => {
                        grants.0.insert(key, (allocation, Instant::now()));
                    }
                    // The count from squeue stands in until a later round.
                    Err(_) => scontrol_works = false,
                }
            }
            // No count can stand in here, and the job would be taken to have no GPU.
            let is_unanswered = !grants.0.contains_key(&key) && needs_allocation(&job, inquiry);
            if is_unanswered && job.may_hold_uncounted_gpus() {
                postponed.insert(job.job.raw_id);
                continue;
            }
            let allocation = match grants.0.get_mut(&key) {
                Some((allocation, last_used)) => {
                    *last_used = Instant::now();
                    &*allocation
                }
                None => &Allocation::Unknown,
            };
            seen.push(job_report(job, inquiry.node, allocation));
        }
        Ok(JobReports { seen, postponed, call_time })
    }

    fn jobs_from_listing(&self, inquiry: &Inquiry) -> Result<Round> {
        let named: BTreeSet<&RawJobId> = inquiry.jobs.iter().collect();
        let mut jobs = self.queue(&QueueFilter { jobs: Vec::new(), states: Some("all") })?;
        jobs.retain(|job| is_on(job, inquiry.node) || named.contains(&job.job.raw_id));
        Ok(Round { jobs, postponed: BTreeSet::new(), calls: 1 })
    }

    fn jobs_by_id(&self, ids: &[RawJobId]) -> Result<Round> {
        let began = Instant::now();
        let is_behind = ids.len() > MAX_CALLS_IN_A_ROUND;
        let mut round =
            Round { jobs: Vec::new(), postponed: ids.iter().copied().collect(), calls: 0 };
        let mut arrays_asked = BTreeSet::new();
        for id in ids {
            if round.calls >= MAX_CALLS_IN_A_ROUND || began.elapsed() > MAX_ROUND {
                break;
            }
            if !round.postponed.contains(id) {
                continue;
            }
            let shown_as = self.ask_by_id(*id, &mut round)?;
            // An array's id brings all its tasks in one call. That is a large answer for the
            // controller, and so is only for a node that cannot keep up otherwise.
            if is_behind
                && let Some(JobId::Task(array, _)) = shown_as
                && array != *id
                && arrays_asked.insert(array)
            {
                self.ask_by_id(array, &mut round)?;
            }
        }
        Ok(round)
    }

    /// Moves the jobs that the answer covers out of `postponed`. Returns the id that users see.
    fn ask_by_id(&self, id: RawJobId, round: &mut Round) -> Result<Option<JobId>> {
        let found = self.queue(&QueueFilter { jobs: vec![id], states: Some("all") })?;
        let shown_as = found.iter().find(|job| job.job.raw_id == id).and_then(|job| job.job.id);
        round.calls += 1;
        round.jobs.extend(found.into_iter().filter(|job| round.postponed.remove(&job.job.raw_id)));
        // If it was not in the answer, the controller has forgotten it.
        round.postponed.remove(&id);
        Ok(shown_as)
    }

    /// The runs of these ids that slurmdbd has for a node.
    pub fn archived(&self, node: &str, ids: &[RawJobId]) -> Result<Vec<SlurmJobReport>> {
        let mut runs = Vec::new();
        for ids in ids.chunks(MAX_IDS) {
            runs.extend(
                self.archive(ids)?
                    .into_iter()
                    .map(|job| job_report(job, node, &Allocation::Unknown))
                    .filter(|run| run.here),
            );
        }
        Ok(runs)
    }
}

fn is_on(job: &QueueJob, node: &str) -> bool {
    job.nodes.iter().any(|each| each == node)
}

/// Slurm says which GPUs a running job has, and how many an ended one had.
fn needs_allocation(job: &QueueJob, inquiry: &Inquiry) -> bool {
    let can_tell_more = match job.job.state {
        Some(state) if state.is_active() => job.may_hold_gpus(),
        Some(state) if state.is_final() => job.may_hold_uncounted_gpus(),
        _ => false,
    };
    can_tell_more
        && is_on(job, inquiry.node)
        && !inquiry.known.iter().any(|known| known.may_be(&job.job))
}

fn job_report(mut queued: QueueJob, node: &str, allocation: &Allocation) -> SlurmJobReport {
    if let Allocation::Total(total @ 1..) = allocation {
        queued.job.gpus = Some(*total);
    }
    let count = match queued.portion {
        // Slurm no longer says how an ended job was spread, so only the sum over its nodes is right.
        Portion::Whole => {
            let (total, nodes) =
                (queued.job.gpus.unwrap_or_default() as usize, queued.nodes.len().max(1));
            total / nodes
                + usize::from(queued.nodes.iter().take(total % nodes).any(|each| each == node))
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
