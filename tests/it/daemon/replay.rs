//! `sgpu idle --replay` on runs that have no samples.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn cancelled_in_replay(node: &Node, database: &str) -> Value {
    let replay = ["idle", "--replay", "--warn-after", "1s", "--cancel-after", "2s", "--json"];
    let mut command = node.command(&replay);
    let mut actions = run(command.arg("--db").arg(node.path(database))).json()["acts"].take();
    actions.as_array_mut().unwrap().retain(|action| action["act"] == "cancellation");
    each(&actions, "job_id")
}

#[test]
fn a_replay_falls_back_on_the_sums_of_expired_samples_and_of_imports() {
    let gpus = "gpu 0 uuid=GPU-a\ngpu 1 uuid=GPU-b sm=85\ngpu 2 uuid=GPU-c util=1";
    let node = Node::new(gpus, "[slurm]\ngpu_map = ['GPU-a', 'GPU-b', 'GPU-c']");
    let daemon = node.start();
    // A first job keeps the others clear of the time before the first readings.
    node.hold(4, "2", 1.0);
    let jobs = [(1, "0"), (2, "1"), (3, "2")];
    for (job, gpu) in jobs {
        node.hook("prolog", job, gpu);
    }
    node.run_when(3, "its time", |run| number(&run["gpu_seconds"]) >= 3.0);
    for (job, gpu) in jobs {
        node.finish(job, gpu);
    }
    let summaries = ["1", "3"].map(|job| node.sgpu(&["job", job, "--js1"]).ok().out);
    daemon.stop(Signal::SIGTERM);
    assert_eq!(cancelled_in_replay(&node, "state/sgpu.db"), json!(["1"]));

    let expire = "DELETE FROM head; DELETE FROM chunk; UPDATE stream SET samples_from_ms = end_ms";
    rusqlite::Connection::open(node.path("state/sgpu.db")).unwrap().execute_batch(expire).unwrap();
    assert_eq!(cancelled_in_replay(&node, "state/sgpu.db"), json!(["1"]));

    let start = now() as i64 - 3600;
    let mut dump = "JobID|Start|ElapsedRaw|NodeList|AllocTRES|AdminComment\n".to_owned();
    for (job, summary) in [8, 9].iter().zip(summaries) {
        dump += &format!("{job}|{start}|60|n1|gres/gpu=1|{summary}");
    }
    fs::write(node.path("dump"), dump).unwrap();
    let mut import = node.command(&["import", "sacct"]);
    succeed(import.arg(node.path("dump")).arg("--db").arg(node.path("imported.db")));
    assert_eq!(cancelled_in_replay(&node, "imported.db"), json!(["8"]));
}
