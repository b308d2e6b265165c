//! Bad and slow nodes, found from imported jobs.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::health::drain_reason;
use crate::import::js1;
use crate::support::*;

/// Four weeks in which eight users run on eight nodes. Jobs fail on n2 and are slow on n5.
pub fn dump() -> String {
    let mut dice = fastrand::Rng::with_seed(1);
    let mut dump =
        "JobID|JobName|User|State|Start|End|NodeList|AllocTRES|AdminComment\n".to_owned();
    for id in 1..=1200 {
        let (user, node) = (dice.u32(..8), format!("n{}", dice.u32(..8)));
        let end = now() as i64 - 60 - dice.i64(0..27 * 86_400);
        let failure_rate = if node == "n2" { 0.45 } else { 0.1 };
        let state = if dice.f64() < failure_rate { "FAILED" } else { "COMPLETED" };
        let speed = if node == "n5" { 0.6 } else { 1.0 };
        let percent = speed * f64::from(45 + 5 * user + dice.u32(..15));
        let summary = js1(json!({"nodes": {&node: {"gpu_utilization": {"0": percent}}}}));
        let start = end - 3600;
        writeln!(
            dump,
            "{id}|run{id}|u{user}|{state}|{start}|{end}|{node}|gres/gpu:a100=1|{summary}"
        )
        .unwrap();
    }
    dump
}

#[test]
fn imported_jobs_show_a_failing_and_a_slow_node_until_they_are_acknowledged() {
    let node = Node::new("", "");
    let _daemon = node.start();
    fs::write(node.path("dump"), dump()).unwrap();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));
    let problems = |flags: &[&str]| {
        node.sgpu(&[&["health", "--json"], flags].concat()).json()["problems"].take()
    };

    let found = problems(&[]);
    assert_eq!(each(&found, "code"), json!(["slow", "failing_jobs"]), "slowness hits every job");
    assert_eq!(each(&found, "node"), json!(["n5", "n2"]));
    assert_eq!([&found[0]["severity"], &found[0]["gpu_index"]], [&json!("warning"), &Value::Null]);
    says(&node.sgpu(&["health"]).ok().out, &["Jobs fail here", "of 8 users", "scontrol"]);
    assert_eq!(each(&problems(&["n5"]), "code"), json!(["slow"]));
    assert_eq!(drain_reason(&node), None);

    node.sgpu(&["health", "--ack", found[1]["id"].as_str().unwrap(), "--note", "new disk"]).ok();
    says(&node.sgpu(&["health", "n2"]).ok().out, &["failing_jobs", "new disk"]);
    assert_eq!(each(&problems(&[]), "code"), json!(["slow"]));
}
