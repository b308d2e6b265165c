//! Turns the nodes that compare badly with the rest into problems.

use super::drain_command;
use crate::model::health::{JobsHit, Problem, ProblemId, Severity};
use crate::policy::node_comparison::{BadNode, NodeName, Symptom};

/// A node has one such problem at most for each symptom, so its id never changes.
pub fn problem_id(name: &NodeName, symptom: Symptom) -> ProblemId {
    ProblemId::of(&[&name.cluster, &name.node, symptom.code().word()])
}

pub fn problem(bad: &BadNode) -> Problem {
    let id = problem_id(&bad.name, bad.symptom);
    let (summary, advice) = match bad.symptom {
        Symptom::Failures => (
            "jobs fail more often here",
            "Read the output of some failed jobs, and check the node's mounts, disk space, driver \
             and network.",
        ),
        Symptom::Slowness => (
            "jobs run slower here",
            "Compare the node's CPU clocks, PCIe links, storage and network with those of its \
             neighbours.",
        ),
    };
    let command = drain_command(&bad.name.node, &format!("sgpu: {summary} (problem {id})"));
    Problem {
        id,
        subject: id,
        cluster: bad.name.cluster.clone(),
        node: bad.name.node.clone(),
        gpu_index: None,
        gpu_uuid: None,
        code: bad.symptom.code(),
        severity: Severity::Warning,
        since: bad.since,
        occurrences: bad.runs_hit.into(),
        message: evidence(bad),
        action: format!("{advice} To keep jobs off it meanwhile: {command}"),
        command: Some(command),
        jobs: Some(JobsHit { count: bad.runs_hit, gpu_time: bad.gpu_time_hit, newest: Vec::new() }),
    }
}

/// The comparison, and how sure it is.
fn evidence(bad: &BadNode) -> String {
    let BadNode { percent_here, percent_elsewhere, compared_runs, users, .. } = bad;
    let figure_here = match bad.symptom {
        Symptom::Failures => format!("Jobs fail here {percent_here:.0}% of the time"),
        Symptom::Slowness => format!("Jobs here run at {percent_here:.0}% utilization"),
    };
    let odds = match bad.chance {
        ..1e-6 => "a million",
        ..1e-4 => "10,000",
        _ => "100",
    };
    format!(
        "{figure_here}, against {percent_elsewhere:.0}% for the same users' jobs on other nodes \
         with this type of GPU. That is from {compared_runs} jobs of {users} users, where a user's \
         similar jobs of one day count as one. The chance that luck would \
         do this to any node is at most 1 in {odds}."
    )
}
