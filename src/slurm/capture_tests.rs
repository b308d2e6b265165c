//! Parses real output of old and new Slurm releases, captured for one mix of jobs.

use super::allocation::{self, Allocation};
use super::client::SlurmCommand;
use super::spool::SpoolFile;
use super::{nodes, queue};
use crate::model::{HookKind, JobState, Portion, RawJobId, SlurmIndex};

const VERSIONS: [&str; 2] = ["22.05.8", "26.05.3"];
const SQUEUE: [&str; 19] = [
    "JobID",
    "JobArrayID",
    "HetJobID",
    "UserID",
    "UserName",
    "Account",
    "Partition",
    "State",
    "Reason",
    "SubmitTime",
    "StartTime",
    "TimeLimit",
    "RestartCnt",
    "NodeList",
    "tres-alloc",
    "tres-per-job",
    "tres-per-node",
    "tres-per-task",
    "Name",
];
const SINFO: [&str; 9] = [
    "NodeList",
    "Partition",
    "StateComplete",
    "CPUsState",
    "Memory",
    "AllocMem",
    "Gres",
    "GresUsed",
    "Reason",
];

fn capture(version: &str, file: &str) -> String {
    std::fs::read_to_string(format!(
        "{}/tests/cases/slurm/{version}/{file}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// The captures were made with `|`, which a name can hold. This converts them to a token.
fn with_tokens(text: &str, fields: &'static [&'static str]) -> (SlurmCommand, String) {
    let request = SlurmCommand::table("squeue", &[], fields);
    let mut rows: Vec<String> = Vec::new();
    for line in text.lines() {
        match rows.last_mut().filter(|_| !line.contains('|')) {
            Some(row) => *row += &format!("\n{line}"),
            None => rows.push(line.replacen('|', &request.token, fields.len() - 1)),
        }
    }
    let output = rows.iter().map(|row| format!("{row}{}\n", request.token)).collect();
    (request, output)
}

#[test]
fn squeue_output_is_parsed() {
    for version in VERSIONS {
        let (request, output) = with_tokens(&capture(version, "squeue-O.txt"), &SQUEUE);
        let mut jobs = queue::read(&request, &mut output.as_bytes()).unwrap();
        jobs.sort_by_key(|queued| queued.job.raw_id);
        let (pending, running): (Vec<_>, Vec<_>) =
            jobs.iter().partition(|queued| queued.job.state == Some(JobState::Pending));
        let shown: Vec<_> = running
            .iter()
            .map(|queued| format!("{}:{}", queued.shown_id, queued.job.gpus.unwrap_or_default()))
            .collect();
        assert_eq!(
            shown.join(" "),
            "1:2 3:2 4:2 5:0 6:0 7_0:1 7_1:1 10+0:1 10+1:1 12:0 13:1 14:1",
            "{version}"
        );
        assert_eq!(
            [running[3].portion, running[4].portion],
            [Portion::Shards(2), Portion::MpsUnits(30)]
        );
        assert_eq!(running[1].nodes, ["dgx1", "dgx2"]);
        assert_eq!(running[0].models, ["h100"]);
        assert!(
            running[9]
                .job
                .name
                .as_ref()
                .unwrap()
                .ends_with("学習 JobState=FAILED\nJobId=999 \x1b[31m")
        );
        assert_eq!(
            pending
                .iter()
                .map(|queued| queued.tasks * queued.job.gpus.unwrap())
                .collect::<Vec<_>>(),
            [4, 16, 4, 1]
        );
        assert_eq!(
            pending.iter().map(|queued| queued.expected_start.is_some()).collect::<Vec<_>>(),
            [false, true, false, false]
        );
    }
}

#[test]
fn sinfo_output_is_parsed() {
    for version in VERSIONS {
        let (request, output) = with_tokens(&capture(version, "sinfo-O.txt"), &SINFO);
        let free = |node: nodes::SlurmNode| {
            let model = &node.models.as_ref().unwrap()[0];
            let is_free = |index: &u32| {
                !node.held.as_ref().unwrap().contains(&SlurmIndex(*index))
                    && !node.shared.contains(&SlurmIndex(*index))
            };
            (
                model.unallocated().unwrap(),
                (0..8).filter(is_free).collect::<Vec<_>>(),
                node.cpus_idle(),
                node.partitions.len(),
            )
        };
        let nodes: Vec<_> =
            nodes::read(&request, &mut output.as_bytes()).unwrap().into_iter().map(free).collect();
        assert_eq!(nodes, [(1, vec![6], Some(58), 2), (1, vec![7], Some(57), 2)], "{version}");
    }
}

#[test]
fn the_gpus_of_a_job_by_scontrol_and_by_its_prolog() {
    for version in VERSIONS {
        let jobs = capture(version, "scontrol-job-d.txt");
        for (job, node, expected) in [
            (1, "dgx1", &[0, 1][..]),
            (3, "dgx2", &[0]),
            (4, "dgx1", &[2, 4]),
            (5, "dgx2", &[6]),
            (6, "dgx1", &[7]),
            (9, "dgx2", &[2]),
            (11, "dgx2", &[3]),
        ] {
            let expected: Vec<_> = expected.iter().copied().map(SlurmIndex).collect();
            let record = jobs
                .split("\n\n")
                .map(str::trim_start)
                .find(|record| record.starts_with(&format!("JobId={job} ")))
                .unwrap();
            assert_eq!(
                allocation::read_text(record, RawJobId(job), node),
                Some(Allocation::OnNode(expected.clone())),
                "{version} {job}"
            );

            let hooks = capture(version, &format!("hooks-{node}.txt"));
            let lines = hooks
                .lines()
                .skip_while(|line| !line.contains(&format!("-{job}-{node}-prolog")))
                .skip(1);
            let variables: serde_json::Value = lines
                .map_while(|line| line.split_once('=').filter(|pair| !pair.0.is_empty()))
                .collect();
            let file = serde_json::json!({
                "kind": HookKind::Prolog,
                "clocks": {"wall": 0, "boot": 0},
                "variables": variables,
            });
            let grants = serde_json::from_value::<SpoolFile>(file).unwrap().hook().unwrap().grants;
            assert_eq!(
                grants.iter().filter_map(|grant| grant.index).collect::<Vec<_>>(),
                expected,
                "{version} {job}"
            );
        }
    }
}

/// Job 1 was exclusive on both nodes and has ended. Job 2 is exclusive, job 3 has only a CPU, and
/// job 4 has two GPUs. There was no slurmdbd, so no TRES counts them.
#[test]
fn exclusive_jobs_are_distinguished_from_ordinary_ones_in_every_version() {
    const FIELDS: [&str; 10] = [
        "JobID",
        "State",
        "NodeList",
        "NumNodes",
        "OverSubscribe",
        "Exclusive",
        "Sluid",
        "tres-alloc",
        "tres-per-node",
        "Name",
    ];
    for version in ["22.05.8", "24.11.5", "26.05.4"] {
        let (request, output) = with_tokens(&capture(version, "squeue-exclusive.txt"), &FIELDS);
        let jobs = queue::read(&request, &mut output.as_bytes()).unwrap();
        let counts: Vec<_> = jobs.iter().map(|job| (job.exclusive, job.job.gpus)).collect();
        assert_eq!(
            counts,
            [(true, Some(2)), (true, None), (false, None), (false, Some(2))],
            "{version}"
        );
        assert!(!jobs[2].may_hold_gpus(), "{version}");
        assert_eq!(jobs[2].sluid.is_some(), version == "26.05.4");

        let ended = capture(version, "scontrol-ended-job.txt");
        assert_eq!(allocation::read_text(&ended, RawJobId(1), "dgx2"), Some(Allocation::Total(16)));
    }
}

/// Job 5 has three GPUs on each node, and another job had the first two of dgx2.
#[test]
fn the_gpus_of_a_job_in_json() {
    for version in ["24.11.5", "26.05.4"] {
        let json = capture(version, "scontrol-job.json");
        for (node, expected) in
            [("dgx1", Some([0, 1, 2])), ("dgx2", Some([2, 3, 4])), ("dgx3", None)]
        {
            let expected = expected.map(|indices| indices.map(SlurmIndex).to_vec());
            assert_eq!(
                allocation::indices_in_json(&json, RawJobId(5), node),
                expected,
                "{version}"
            );
        }
    }
}
