//! The GPUs that Slurm allocated to one job, from `scontrol show job`.

use anyhow::Result;
use serde_json::Value;

use super::{QueueJob, SlurmClient, gres, hostlist};
use crate::model::{JobState, RawJobId, SlurmIndex};
use crate::sys::exec::ExecError;

/// What Slurm still knows about a job's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// The job's GPUs on one node. Slurm knows them only while the job runs.
    OnNode(Vec<SlurmIndex>),
    /// The number of whole GPUs on all the job's nodes together.
    Total(u32),
    Unknown,
}

impl SlurmClient {
    /// To print the text form, scontrol loads every node from the controller. So the text is used
    /// only where JSON cannot serve: before Slurm 23.02, and for a job that has ended.
    pub(super) fn allocation(&self, job: &QueueJob, node: &str) -> Result<Allocation> {
        if job.job.state.is_some_and(JobState::is_active) {
            match self.run("scontrol", &["--json", "--details", "show", "job", &job.shown_id]) {
                Ok(json) => {
                    if let Some(indices) = indices_in_json(&json, job.job.raw_id, node) {
                        return Ok(Allocation::OnNode(indices));
                    }
                }
                // An older scontrol refuses `--json`.
                Err(error) if matches!(error.downcast_ref(), Some(ExecError::Failed { .. })) => {}
                Err(error) => return Err(error),
            }
        }
        let text = self.run("scontrol", &["--details", "show", "job", &job.shown_id])?;
        Ok(read_text(&text, job.job.raw_id, node).unwrap_or(Allocation::Unknown))
    }
}

/// Reads a list such as `gpu:a100:2(IDX:2,4),shard:1(IDX:6)`.
fn indices(list: &str) -> Option<Vec<SlurmIndex>> {
    let mut indices = Vec::new();
    for entry in gres::parse(list) {
        if entry.is_unreadable() {
            return None;
        }
        if matches!(entry.name, "gpu" | "shard" | "mps") {
            indices.extend(entry.indices()?);
        }
    }
    indices.sort_unstable();
    indices.dedup();
    Some(indices)
}

/// Reads `scontrol --json show job`. Returns `None` unless the job is still running.
pub(super) fn indices_in_json(json: &str, id: RawJobId, node: &str) -> Option<Vec<SlurmIndex>> {
    let answer: Value = serde_json::from_str(json).ok()?;
    let job = answer["jobs"].as_array()?.iter().find(|job| job["job_id"] == id.0)?;
    // The state is a word in Slurm 23.02, and a list of words after that.
    let state = job["job_state"].as_str().or(job["job_state"][0].as_str())?;
    if !JobState::from_word(state)?.is_active() {
        return None;
    }
    let on_each_node = job["gres_detail"].as_array()?;
    if on_each_node.is_empty() {
        return Some(Vec::new());
    }
    let resources = &job["job_resources"]["nodes"];
    let nodes = hostlist::expand(resources["list"].as_str().or(resources.as_str())?).ok()?;
    if nodes.len() != on_each_node.len() {
        return None;
    }
    let position = nodes.iter().position(|name| name == node)?;
    indices(on_each_node[position].as_str()?)
}

/// Reads `scontrol -d show job`. Slurm does not escape names, comments and paths, so a user can
/// imitate any line. A user cannot remove the true line, so the list is trusted if it occurs once.
pub(super) fn read_text(text: &str, id: RawJobId, node: &str) -> Option<Allocation> {
    let record = text.strip_prefix(&format!("JobId={id} "))?;
    let [_, list] = record.split("JOB_GRES=").collect::<Vec<&str>>()[..] else { return None };
    let mut lines = list.lines();
    let total = gres::parse(lines.next()?.trim());
    let on_each_node: Vec<(&str, &str)> = lines
        .map_while(|line| line.trim_start().strip_prefix("Nodes="))
        .filter_map(|line| Some((line.split(' ').next()?, line.split_once(" GRES=")?.1.trim())))
        .collect();
    let (_, node_gres) = on_each_node.iter().find(|(nodes, _)| hostlist::contains(nodes, node))?;
    if on_each_node.iter().any(|(_, list)| !list.is_empty()) {
        return indices(node_gres).map(Allocation::OnNode);
    }
    if total.iter().any(gres::Gres::is_unreadable) {
        return None;
    }
    Some(Allocation::Total(gres::total(&total, "gpu").unwrap_or(0).try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_node(indices: &[u32]) -> Option<Allocation> {
        Some(Allocation::OnNode(indices.iter().copied().map(SlurmIndex).collect()))
    }

    #[test]
    fn a_forged_list_of_gpus_is_not_believed() {
        let list = "\n   JOB_GRES=gpu:3\n     \
            Nodes=a,n[1-2] CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:2,4),gpu:h100:0(IDX:)\n     \
            Nodes=n3 CPU_IDs=0 Mem=1 GRES=shard:2(IDX:6)\n   MinCPUsNode=1\n";
        let forged = "\n   JOB_GRES=gpu:8\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:8(IDX:0-7)\n";
        for (text, node, expected) in [
            (format!("JobId=5 JobName=a{list}"), "n1", on_node(&[2, 4])),
            (format!("JobId=5 JobName=a{list}"), "n3", on_node(&[6])),
            (format!("JobId=5 JobName=a{list}"), "n4", None),
            (format!("JobId=6 JobName=a{list}"), "n1", None),
            (format!("JobId=5 JobName=a{forged}{list}"), "n1", None),
            (format!("JobId=5 JobName=a{forged}\nJobId=6 {list}"), "n1", None),
            (format!("JobId=5 JobName=a{list}   Comment={forged}"), "n1", None),
        ] {
            assert_eq!(read_text(&text, RawJobId(5), node), expected, "{text}");
        }
    }

    #[test]
    fn a_job_that_has_ended_keeps_only_its_total() {
        for (total, expected) in [
            ("gpu:h100:16", Some(Allocation::Total(16))),
            ("gpu:a100:1,gpu:h100:2", Some(Allocation::Total(3))),
            ("(null)", Some(Allocation::Total(0))),
            ("gpu:h100:all", None),
        ] {
            let text = format!(
                "JobId=5 JobName=a\n   JOB_GRES={total}\n     Nodes=n[1-2] CPU_IDs=0 Mem=1 GRES=\n"
            );
            assert_eq!(read_text(&text, RawJobId(5), "n1"), expected, "{total}");
        }
    }
}
