//! What Slurm says of the jobs on one node.

use std::collections::HashMap;

use anyhow::Result;

use super::allocation::Allocation;
use super::{Client, QueueFilter, QueueJob};
use crate::model::{Grant, Job, Portion, RawJobId, Sighting, UnixMs};

/// Each costs the controller three calls. The rest wait for the next round.
const MAX_LOOKUPS: usize = 32;
/// The most ids on one command line.
const MAX_IDS: usize = 5000;

/// The GPUs of jobs that no hook told of, kept so that each is asked for once.
#[derive(Debug, Default)]
pub struct Grants(HashMap<(RawJobId, Option<UnixMs>), Allocation>);

impl Client {
    /// The jobs on a node with so many GPUs, and those of `named` that have left it. The GPUs of a running job
    /// are looked up unless it is one of `known`.
    pub fn sightings(
        &self,
        (node, gpus): (&str, u32),
        named: &[RawJobId],
        known: &[Job],
        grants: &mut Grants,
    ) -> Result<Vec<Sighting>> {
        let mut jobs = self.queue(&QueueFilter {
            node: Some(node.to_owned()),
            states: Some("all"),
            ..QueueFilter::default()
        })?;
        let left: Vec<RawJobId> = named
            .iter()
            .copied()
            .filter(|id| jobs.iter().all(|job| job.job.raw_id != *id))
            .collect();
        for ids in left.chunks(MAX_IDS) {
            let more = self.queue(&QueueFilter {
                jobs: ids.to_vec(),
                states: Some("all"),
                ..QueueFilter::default()
            })?;
            jobs.extend(more.into_iter().filter(|job| ids.contains(&job.job.raw_id)));
        }

        let key = |job: &QueueJob| (job.job.raw_id, job.job.slurm_start);
        grants.0.retain(|cached, _| jobs.iter().any(|job| key(job) == *cached));
        let unknown = jobs.iter().filter(|job| {
            let is_worth_asking = match job.job.state {
                Some(state) if state.is_active() => job.may_hold_gpus(),
                Some(state) if state.is_final() => gpus > 0 && job.may_hold_uncounted_gpus(),
                _ => false,
            };
            is_worth_asking
                && job.nodes.iter().any(|each| each == node)
                && !grants.0.contains_key(&key(job))
                && !known.iter().any(|each| each.may_be(&job.job))
        });
        for job in unknown.take(MAX_LOOKUPS).collect::<Vec<&QueueJob>>() {
            let Ok(allocation) = self.allocation(job, node) else { break };
            grants.0.insert(key(job), allocation);
        }
        Ok(jobs
            .into_iter()
            .map(|job| {
                let allocation = grants.0.get(&key(&job)).unwrap_or(&Allocation::Unknown);
                sighting(job, node, allocation)
            })
            .collect())
    }

    /// The runs of these ids that slurmdbd has for a node.
    pub fn archived(&self, node: &str, ids: &[RawJobId]) -> Result<Vec<Sighting>> {
        let mut runs = Vec::new();
        for ids in ids.chunks(MAX_IDS) {
            runs.extend(
                self.archive(ids)?
                    .into_iter()
                    .map(|job| sighting(job, node, &Allocation::Unknown))
                    .filter(|run| run.here),
            );
        }
        Ok(runs)
    }
}

fn sighting(mut queued: QueueJob, node: &str, allocation: &Allocation) -> Sighting {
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
    Sighting {
        here: queued.nodes.iter().any(|each| each == node),
        job: queued.job,
        grants,
        portion: queued.portion,
        sluid: queued.sluid,
    }
}
