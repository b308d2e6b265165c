//! Works out how many GPUs each running job holds, at a site whose TRES do not count GPUs.
//!
//! At such a site squeue shows only requests. The request of an `--exclusive` or a
//! `--gpus-per-socket` job is a lower bound, and an `--ntasks-per-gpu` job looks like one without
//! GPUs. Each node's count of GPUs in use can settle such a job. Otherwise it stays unknown.

use std::collections::{HashMap, HashSet};

use super::{Overview, QueueJob, SlurmNode};
use crate::model::{JobState, Portion, RawJobId};

/// Jobs that are linked by the nodes that they share, with all of their nodes.
#[derive(Default)]
struct JobGroup<'a> {
    jobs: Vec<&'a QueueJob>,
    nodes: HashSet<&'a str>,
}

/// Returns an entry for each running job whose request does not say what it holds.
/// The entry is None if the count is unknown.
pub fn gpus_held(cluster: &Overview) -> HashMap<RawJobId, Option<u32>> {
    let mut counts = HashMap::new();
    if cluster.jobs.iter().any(|job| job.gpus_are_from_tres) {
        return counts;
    }
    let nodes: HashMap<&str, &SlurmNode> =
        cluster.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let sum_over = |names: &mut dyn Iterator<Item = &str>,
                    count_of: fn(&SlurmNode) -> Option<u32>| {
        names.map(|name| count_of(nodes.get(name)?).map(u64::from)).sum::<Option<u64>>()
    };
    let requested = |job: &QueueJob| job.job.gpus.unwrap_or(0);

    for group in job_groups(cluster) {
        let mut uncertain = Vec::new();
        for job in group.jobs.iter().filter(|job| has_uncertain_count(job)) {
            let names = &mut job.nodes.iter().map(String::as_str);
            if requested(job) == 0 && sum_over(names, |node| node.whole_gpus_used) == Some(0) {
                counts.insert(job.job.raw_id, Some(0));
            } else {
                uncertain.push(job);
            }
        }
        let in_use = sum_over(&mut group.nodes.iter().copied(), |node| node.whole_gpus_used);
        let explained: u64 = group.jobs.iter().map(|job| u64::from(requested(job))).sum();
        let unexplained = in_use.and_then(|count| count.checked_sub(explained));

        // CPUs that no listed job explains belong to a job that PrivateData hides.
        let cpus_in_use = sum_over(&mut group.nodes.iter().copied(), |node| node.cpus_allocated);
        let cpus_explained: Option<u64> =
            group.jobs.iter().map(|job| job.job.cpus.map(u64::from)).sum();
        let sees_every_job = cpus_in_use.is_some() && cpus_in_use == cpus_explained;

        for job in &uncertain {
            let count = match unexplained {
                Some(0) => Some(requested(job)),
                Some(extra) if uncertain.len() == 1 && sees_every_job => {
                    u32::try_from(u64::from(requested(job)) + extra).ok()
                }
                _ => None,
            };
            counts.insert(job.job.raw_id, count);
        }
    }
    counts
}

fn has_uncertain_count(job: &QueueJob) -> bool {
    job.may_hold_uncounted_gpus() || (job.job.gpus.is_none() && job.portion == Portion::Whole)
}

fn job_groups(cluster: &Overview) -> Vec<JobGroup<'_>> {
    let mut jobs_by_node: HashMap<&str, Vec<&QueueJob>> = HashMap::new();
    // The GPUs of a job that is completing already read as unused.
    let holders = cluster
        .jobs
        .iter()
        .filter(|job| !job.is_pending() && job.job.state != Some(JobState::Completing));
    for job in holders {
        for node in &job.nodes {
            jobs_by_node.entry(node).or_default().push(job);
        }
    }
    let mut job_groups = Vec::new();
    let mut grouped = HashSet::new();
    let names: Vec<&str> = jobs_by_node.keys().copied().collect();
    for first in names {
        let mut group = JobGroup::default();
        let mut to_visit = vec![first];
        while let Some(node) = to_visit.pop() {
            let Some(jobs) = jobs_by_node.remove(node) else { continue };
            group.nodes.insert(node);
            for job in jobs.into_iter().filter(|job| grouped.insert(job.job.raw_id)) {
                to_visit.extend(job.nodes.iter().map(String::as_str));
                group.jobs.push(job);
            }
        }
        job_groups.push(group);
    }
    job_groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Job;

    /// Each job is written as its nodes' letters, its requested GPUs, and `+` if those are a lower
    /// bound. It has one CPU on each node.
    fn held(jobs: &str, used_on_a: Option<u32>, hidden_cpus: u32) -> String {
        let job = |(text, id): (&str, u32)| {
            let nodes: Vec<String> = text.matches(['a', 'b']).map(str::to_owned).collect();
            let job = Job {
                raw_id: RawJobId(id),
                gpus: text.trim_matches(['a', 'b', '+']).parse().ok(),
                cpus: Some(nodes.len() as u32),
                ..Job::default()
            };
            QueueJob { nodes, exclusive: text.ends_with('+'), ..job.into() }.into()
        };
        let node = |name: &str, whole_gpus_used, hidden_cpus: u32| SlurmNode {
            name: name.into(),
            whole_gpus_used,
            cpus_allocated: Some(jobs.matches(name).count() as u32 + hidden_cpus),
            ..SlurmNode::default()
        };
        let cluster = Overview {
            jobs: jobs.split(' ').zip(0..).map(job).collect(),
            nodes: vec![node("a", used_on_a, hidden_cpus), node("b", Some(0), 0)],
            ..Overview::default()
        };
        let counts = gpus_held(&cluster);
        let shown = cluster.jobs.iter().map(|job| match counts.get(&job.job.raw_id) {
            Some(Some(count)) => count.to_string(),
            Some(None) => "?".to_owned(),
            None => "asked".to_owned(),
        });
        shown.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_job_gets_the_gpus_that_no_other_can_hold() {
        for (case, jobs, used_on_a, hidden_cpus, expected) in [
            ("the requests explain all", "a2 a a", Some(2), 0, "asked 0 0"),
            ("one job can hold the rest", "a2 a", Some(5), 0, "asked 3"),
            ("a lower bound", "a2+", Some(8), 0, "8"),
            ("either of two may", "a2+ a", Some(4), 0, "? ?"),
            ("a hidden job may", "a", Some(2), 1, "?"),
            ("nothing is in use on its own node", "ab1 a b", Some(3), 0, "asked 2 0"),
            ("Slurm does not say", "a b", None, 0, "? 0"),
            ("the two listings disagree", "a2 a", Some(1), 0, "asked ?"),
        ] {
            assert_eq!(held(jobs, used_on_a, hidden_cpus), expected, "{case}");
        }
    }
}
