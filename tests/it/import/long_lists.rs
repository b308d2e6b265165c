//! `sgpu history` and `sgpu job` on more runs than one answer of a service holds.

use std::fmt::Write;

use serde_json::json;

use crate::support::*;

const TASKS: usize = 5100;

/// The oldest run is the largest. Most tasks of array 7 start in the same second as another.
fn node_with_a_large_array() -> Node {
    let mut dump = "JobID|JobIDRaw|State|Start|ElapsedRaw|AllocTRES\n\
        1|1|COMPLETED|1750000000|900000|gres/gpu=8\n"
        .to_owned();
    for task in 0..TASKS {
        let start = 1_750_000_100 + 20 * (task / 7);
        writeln!(dump, "7_{task}|{}|COMPLETED|{start}|10|gres/gpu=1", 7 + task).unwrap();
    }
    let node = Node::new("", "");
    node.import(dump).ok();
    node
}

#[test]
fn every_run_is_listed_sorted_and_totalled() {
    let node = node_with_a_large_array();
    let read = |line: &str| {
        let ran = node.read(line);
        assert_eq!(ran.err, "", "{line}");
        ran.ok()
    };
    let tasks = || (0..TASKS).map(|task| format!("7_{task}"));

    let csv = read("history -S 2025-01-01 --csv -o jobid").out;
    let expected = ["job_id".to_owned()].into_iter().chain(tasks().rev()).chain(["1".to_owned()]);
    assert!(csv.lines().eq(expected));

    let largest = read("history -S 2025-01-01 --sort -gpus,jobid --limit 3 --json").json();
    assert_eq!(each(&largest["jobs"], "job_id"), json!(["1", "7_0", "7_1"]));
    let folded = read("history -S 2025-01-01 --fold-arrays --limit 1 --json").json();
    assert_eq!(each(&folded["jobs"], "job_id"), json!(["7_[0-5099]"]));
    assert_eq!(folded["total"]["gpu_seconds"], 10 * TASKS);

    let devices = read("job 7 -P -n").out;
    assert!(devices.lines().map(|line| line.split('|').next().unwrap()).eq(tasks()));
}
