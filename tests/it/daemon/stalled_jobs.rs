//! What a lone daemon shows and does about stalled jobs while the idle policy is off.

use std::fs;

use serde_json::{Value, json};

use super::mail::{emails, node_with_sendmail};
use crate::support::*;

pub const SETTINGS: &str = "[sampling]\ninterval = '1s'\n[findings]\nstalled = '4s'";
pub const WORK: &str = "util=100 mem_util=40 power=400";
pub const HANG: &str = "util=100 mem_util=0 power=90";

fn actions(node: &Node) -> Value {
    node.sgpu(&["idle", "--acts", "--json"]).json()["acts"].take()
}

/// A live view waits for under a second, so on a loaded machine it may have to be asked again.
fn idle_view(node: &Node, flags: &[&str]) -> Ran {
    wait_for("the view", || {
        Some(node.sgpu(&[&["idle"], flags].concat())).filter(|ran| ran.code == Some(0))
    })
}

/// Waits until a job has run for some more seconds, which are as many rounds of the scheduler.
fn let_run(node: &Node, job: u32, seconds: f64) {
    let elapsed = |run: &Value| number(&run["elapsed_seconds"]);
    let before = elapsed(&node.run_when(job, "its start", |_| true));
    node.run_when(job, "more time", |run| elapsed(run) >= before + seconds);
}

#[test]
fn a_stalled_job_is_shown_and_each_stall_is_recorded_and_mailed_once() {
    let node = node_with_sendmail(&format!(
        "{SETTINGS}\n[idle]\ninterval = '1s'\nwarn_stalled = true\n\
         partitions.quiet.warn_stalled = false\npartitions.trial.dry_run = true\n\
         partitions.vip.exempt_users = ['alice']"
    ));
    fs::write(node.path("gpus"), format!("gpu 0-4 {WORK}\n")).unwrap();
    let _daemon = node.start();
    let start = (now() as i64).to_string();
    for (gpu, partition) in (0..).zip(["main", "quiet", "trial", "vip", "main"]) {
        let mut prolog = node.hook_command("prolog", gpu + 1, &gpu.to_string());
        succeed(prolog.env("SLURM_JOB_PARTITION", partition).env("SLURM_JOB_START_TIME", &start));
    }
    let_run(&node, 5, 3.0);
    node.script(&format!("gpu 0-3 {HANG}"));
    wait_until("the stalls and the mail", || {
        let actions = actions(&node);
        actions[3].is_object() && actions.to_string().contains("\"mailed alice@localhost")
    });
    let_run(&node, 1, 3.0);

    let mut recorded = actions(&node);
    recorded.as_array_mut().unwrap().sort_by_key(|action| action["job_id"].to_string());
    assert_eq!(each(&recorded, "act"), json!(["stall", "stall", "stall", "stall"]));
    let outcomes = [
        "mailed alice@localhost",
        "not mailed: `warn_stalled` is off",
        "dry run: would have mailed alice@localhost",
        "not mailed: the job is exempt",
    ];
    assert_eq!(each(&recorded, "outcome"), json!(outcomes));
    assert_eq!(emails(&node).matches("Subject: ").count(), 1);
    says(&emails(&node), &["Subject: Job 1 ", "will not be cancelled", "power fell from"]);

    let view = idle_view(&node, &["-p", "main", "--json"]).json();
    assert_eq!(
        [&view["jobs"], &each(&view["stalled_jobs"], "job_id")],
        [&json!([]), &json!(["1"])]
    );
    assert!(number(&view["stalled_jobs"][0]["stalled_for_seconds"]) >= 4.0, "{view}");
    // The start is worked out again from each new reading, and is right to one sampling interval.
    let moved = seconds(&view["stalled_jobs"][0]["since"]) - seconds(&recorded[0]["since"]);
    assert!(moved.abs() <= 1.0, "{view}");
    says(&idle_view(&node, &[]).out, &["seem to hang", "STALLED-FOR", "Job 4: "]);
    let rows = |flags: &[&str]| idle_view(&node, flags).out.lines().count();
    assert_eq!([rows(&["--noheader"]), rows(&["--stalled", "--csv"])], [0, 5]);

    node.script(&format!("gpu 0 {WORK}"));
    wait_until("the end of its stall", || rows(&["--stalled", "--noheader"]) == 3);
    node.script(&format!("gpu 0 {HANG}"));
    // A query makes the daemon commit its ledger, which it otherwise does once a minute.
    wait_until("its next stall", || actions(&node)[4]["outcome"] == "mailed alice@localhost");
    assert_eq!(emails(&node).matches("Subject: ").count(), 2);
    assert_eq!(actions(&node).as_array().unwrap().len(), 5);
}
