//! The totals of `sgpu idle --replay`, on imported runs whose times are exact.

use std::fs;

use serde_json::json;

use crate::import::js1;
use crate::support::*;

/// Three jobs were at 0% throughout: ann's for 3 h and 90 min, and bo's for 10 h on two GPUs.
fn node_with_idle_jobs() -> Node {
    let idle = |gpus| js1(json!({"nodes": {"a": {"gpu_utilization": gpus}}}));
    let [one, two] = [json!({"0": 0}), json!({"0": 0, "1": 0})].map(idle);
    let dump = format!(
        "JobID|User|Start|ElapsedRaw|NodeList|AllocTRES|AdminComment\n\
         1|ann|2026-03-01T00:00:00|10800|a|gres/gpu=1|{one}\n\
         2|ann|2026-03-02T00:00:00|5400|a|gres/gpu=1|{one}\n\
         3|bo|2026-03-03T00:00:00|36000|a|gres/gpu=2|{two}\n"
    );
    let node = Node::new("", "");
    fs::write(node.path("dump"), dump).unwrap();
    let mut import = node.command(&["import", "sacct", "--db"]);
    succeed(import.arg(node.path("db")).arg(node.path("dump")));
    node
}

fn replay(node: &Node, flags: &str) -> Ran {
    let mut command = node.command(&["idle", "--replay", "-S", "2026-03-01", "--db"]);
    run(command.arg(node.path("db")).args(flags.split(' ')))
}

#[test]
fn a_replay_ends_with_totals() {
    let node = node_with_idle_jobs();
    let rule = "--warn-after 1h --cancel-after 2h";
    says(
        &replay(&node, rule).ok().out,
        &[
            "3 jobs of 2 users would have been warned",
            "2 jobs of 2 users would have been cancelled. 0 of them later went back to work",
            "saved 17.0h",
        ],
    );
    let answer = replay(&node, &format!("{rule} --json")).json();
    assert_eq!(each(&answer["acts"], "job_id"), json!(["1", "1", "2", "3", "3"]));
    let expected = json!([{
        "warn_after_seconds": 3600, "cancel_after_seconds": 7200,
        "warned_jobs": 3, "warned_users": 2, "warned_jobs_back_to_work": 0,
        "cancelled_jobs": 2, "cancelled_users": 2, "cancelled_jobs_back_to_work": 0,
        "warned_jobs_unmeasured": 0, "cancelled_jobs_unmeasured": 0,
        "saved_gpu_seconds": 17 * 3600,
    }]);
    assert_eq!(answer["totals"], expected);

    // Scripts get one table, of the actions or of the totals.
    for (flags, lines) in [("--csv", 6), ("--noheader", 5), ("--csv --totals", 2)] {
        let out = replay(&node, &format!("{rule} {flags}")).ok().out;
        assert_eq!(out.lines().count(), lines, "{out}");
    }
    let of_ann = replay(&node, &format!("{rule} -u ann --json")).json();
    assert_eq!(of_ann["totals"][0]["saved_gpu_seconds"], 3600);
}

#[test]
fn a_replay_compares_each_pair_of_times_in_which_the_warning_comes_first() {
    let node = node_with_idle_jobs();
    let times = "--warn-after 2h,30m --cancel-after 1h,4h";
    let ran = replay(&node, &format!("{times} --json"));
    assert_eq!(ran.err.matches("imported runs have no timeline").count(), 1);
    let totals = ran.json()["totals"].take();
    for (key, expected) in [
        ("warn_after_seconds", [1800, 1800, 7200]),
        ("cancel_after_seconds", [3600, 14_400, 14_400]),
        ("warned_jobs", [3, 3, 2]),
        ("cancelled_jobs", [3, 1, 1]),
        ("saved_gpu_seconds", [7200 + 1800 + 18 * 3600, 12 * 3600, 12 * 3600]),
    ] {
        assert_eq!(each(&totals, key), json!(expected), "{key}");
    }
    says(&replay(&node, times).ok().out, &["CANCEL-AFTER", "20.5h"]);

    replay(&node, "--warn-after 2h,3h --cancel-after 1h,2h").fails(2, &["a longer --cancel-after"]);
    replay(&node, "--cancel-after 1h,2").fails(2, &["with its unit"]);
    replay(&node, "--cancel-after 1h,500000000000y").fails(2, &["at most 100 years"]);
    replay(&node, "--cancel-after 1h,2h --spared").fails(2, &["only totals"]);
}
