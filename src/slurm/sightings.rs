//! What Slurm says of the jobs on one node.

use std::collections::HashMap;

use anyhow::Result;

use super::{Client, QueueFilter, QueueJob, gres, hostlist};
use crate::model::{Grant, Job, Portion, RawJobId, Sighting, SlurmIndex, State, UnixMs};

/// Each costs the controller three calls. The rest wait for the next round.
const MAX_LOOKUPS: usize = 32;
/// The most ids on one command line.
const MAX_IDS: usize = 5000;

/// The GPUs of running jobs that no hook told of, kept so that each is asked for once.
#[derive(Debug, Default)]
pub struct Grants(HashMap<(RawJobId, Option<UnixMs>), Option<Vec<SlurmIndex>>>);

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
            let runs_here = job.job.state.is_some_and(State::is_active)
                && job.nodes.iter().any(|each| each == node);
            job.may_hold_gpus()
                && runs_here
                && !grants.0.contains_key(&key(job))
                && !known.iter().any(|each| each.may_be(&job.job))
        });
        for job in unknown.take(MAX_LOOKUPS).collect::<Vec<&QueueJob>>() {
            // It fails for a job that has just ended; the count then stands in.
            let Ok(text) = self.run("scontrol", &["--details", "show", "job", &job.shown_id])
            else {
                break;
            };
            grants.0.insert(key(job), indices(&text, job.job.raw_id, node));
        }
        Ok(jobs
            .into_iter()
            .map(|job| {
                let all = || (0..gpus).map(SlurmIndex).collect();
                let indices = grants
                    .0
                    .get(&key(&job))
                    .cloned()
                    .flatten()
                    .or((job.exclusive && gpus > 0).then(all));
                sighting(job, node, indices)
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
                    .map(|job| sighting(job, node, None))
                    .filter(|run| run.here),
            );
        }
        Ok(runs)
    }
}

fn sighting(queued: QueueJob, node: &str, indices: Option<Vec<SlurmIndex>>) -> Sighting {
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
    let grants = match indices {
        Some(indices) => indices
            .into_iter()
            .map(|index| Grant { index: Some(index), visible_as: None })
            .collect(),
        None => vec![Grant::default(); count],
    };
    Sighting {
        here: queued.nodes.iter().any(|each| each == node),
        job: queued.job,
        grants,
        portion: queued.portion,
    }
}

/// Reads `scontrol -d show job`. Names, comments and paths come out raw and can imitate any
/// line, but cannot remove the true one: so the text is trusted only if the list occurs once.
pub(super) fn indices(text: &str, job: RawJobId, node: &str) -> Option<Vec<SlurmIndex>> {
    let record = text.strip_prefix(&format!("JobId={job} "))?;
    let [_, list] = record.split("JOB_GRES=").collect::<Vec<&str>>()[..] else { return None };
    let mut lines = list.lines().skip(1).map_while(|line| line.trim_start().strip_prefix("Nodes="));
    let line = lines
        .find(|line| line.split(' ').next().is_some_and(|nodes| hostlist::contains(nodes, node)))?;
    let mut indices = Vec::new();
    for entry in gres::parse(line.split_once(" GRES=")?.1)
        .iter()
        .filter(|gres| matches!(gres.name, "gpu" | "shard" | "mps"))
    {
        indices.extend(entry.indices()?);
    }
    indices.sort_unstable();
    indices.dedup();
    Some(indices)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_list_of_gpus_is_not_believed() {
        let list = "\n   JOB_GRES=gpu:3\n     Nodes=a,n[1-2] CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:2,4),gpu:h100:0(IDX:)\n     Nodes=n3 CPU_IDs=0 Mem=1 GRES=shard:2(IDX:6)\n   MinCPUsNode=1\n";
        let forged = "\n   JOB_GRES=gpu:8\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:8(IDX:0-7)\n";
        for (text, node, expected) in [
            (format!("JobId=5 JobName=a{list}"), "n1", Some(vec![2, 4])),
            (format!("JobId=5 JobName=a{list}"), "n3", Some(vec![6])),
            (format!("JobId=5 JobName=a{list}"), "n4", None),
            (format!("JobId=6 JobName=a{list}"), "n1", None),
            (format!("JobId=5 JobName=a{forged}{list}"), "n1", None),
            (format!("JobId=5 JobName=a{forged}\nJobId=6 {list}"), "n1", None),
            (format!("JobId=5 JobName=a{list}   Comment={forged}"), "n1", None),
        ] {
            let expected = expected.map(|all| all.into_iter().map(SlurmIndex).collect());
            assert_eq!(indices(&text, RawJobId(5), node), expected, "{text}");
        }
    }
}
