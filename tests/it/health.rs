//! `sgpu health` on one node with stand-in GPUs.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const SETTINGS: &str = "node = 'n1'\n[sampling]\ninterval = '1s'";
const UUID_OF_GPU_1: &str = "GPU-11111111-2222-3333-4444-555555555555";

pub fn health(node: &Node) -> Value {
    node.sgpu(&["health", "--json"]).json()
}

/// Waits until the problems are these, each as its GPU, its code and its severity.
#[track_caller]
pub fn await_problems(node: &Node, expected: &[&str]) -> Value {
    let describe = |problem: &Value| {
        format!("{} {} {}", problem["gpu_index"], problem["code"], problem["severity"])
            .replace('"', "")
    };
    wait_for(&format!("the problems {expected:?}"), || {
        let problems = health(node)["problems"].take();
        let mut found: Vec<String> = problems.as_array()?.iter().map(describe).collect();
        found.sort();
        (found == expected).then_some(problems)
    })
}

/// Returns the reason to drain the node. A check that ran out of time is made again.
#[track_caller]
pub fn drain_reason(node: &Node) -> Option<String> {
    let ran = wait_for("a check", || {
        Some(node.sgpu(&["health", "--check"])).filter(|ran| ran.err.is_empty())
    });
    assert_eq!(
        (ran.code, ran.out.lines().count()),
        (Some(i32::from(!ran.out.is_empty())), usize::from(ran.code == Some(1)))
    );
    ran.out.lines().next().map(str::to_owned)
}

fn history(node: &Node, subject: &str) -> Value {
    node.sgpu(&["health", subject, "--json"]).json()["history"].take()
}

#[test]
fn a_lost_gpu_is_critical_with_its_job_until_it_is_back() {
    let node = Node::new("gpu 0-1 util=50", SETTINGS);
    let _daemon = node.start();
    node.hold(1, "1", 1.0);
    says(&node.sgpu(&["health"]).ok().out, &["Nothing needs attention on the 1 node"]);
    assert_eq!(drain_reason(&node), None);
    says(&node.sgpu(&["health", "n7"]).ok().err, &["no GPU has ever been read on n7"]);

    node.hook("prolog", 2, "1");
    node.run_when(2, "its time", |run| number(&run["gpu_seconds"]) >= 2.0);
    node.script("xid 1 79\nfault 1 error=gpu_lost");
    let problems = await_problems(&node, &["1 gpu_lost critical", "1 xid critical"]);
    assert_eq!(each(&problems, "job_ids"), json!([["2"], ["2"]]));
    assert!(number(&problems[0]["jobs_hit_gpu_seconds"]) >= 2.0);
    let page = node.sgpu(&["health"]).ok().out;
    says(&page, &["CRITICAL  n1 GPU 1", "scontrol update NodeName=n1 State=DRAIN Reason='sgpu: "]);
    says(&drain_reason(&node).unwrap(), &["sgpu: GPU 1 is lost"]);

    node.script("end fault 1");
    await_problems(&node, &[]);
    assert_eq!(drain_reason(&node), None);
    let history = history(&node, "n1");
    assert!(each(&history, "end").as_array().unwrap().iter().all(Value::is_string), "{history}");
    says(&history.to_string(), &["GPU 1 is lost", "XID 79 (fallen off the bus)"]);
}

#[test]
fn contained_unknown_and_a_programs_own_xids_drain_nothing() {
    let settings = format!("{SETTINGS}\n[health.xids]\n109 = 'harmless'");
    let node = Node::new("gpu 0-2", &settings);
    let _daemon = node.start();
    node.script(
        "xid 2 31\nxid 2 109\nxid 1 999\n\
         xid 0 94\ngpu 0 ecc_uncorrected=1 remap_pending=1 recovery=drain_and_reset",
    );
    let on_gpu_0 = ["0 ecc warning", "0 row_remap warning", "0 xid warning", "0 xid warning"];
    let problems = await_problems(&node, &[&on_gpu_0[..], &["1 xid warning"]].concat());
    says(&problems.to_string(), &["XID 999 (unknown)"]);
    assert_eq!(drain_reason(&node), None);
    says(&history(&node, "n1").to_string(), &["XID 31", "The program usually causes this"]);
}

#[test]
fn a_reset_clears_a_fault_whether_or_not_the_daemon_is_told() {
    let node = Node::new("gpu 0-1", SETTINGS);
    let daemon = node.start();
    node.script("xid 0 119");
    await_problems(&node, &["0 xid critical"]);
    node.sgpu(&["admin", "release"]).ok();
    assert_eq!(drain_reason(&node), None);
    says(&node.sgpu(&["health"]).ok().out, &["n1 is unknown"]);
    node.sgpu(&["admin", "resume"]).ok();
    await_problems(&node, &[]);

    node.script("gpu 1 ecc_uncorrected=2\nxid 1 95");
    let problems = ["1 ecc warning", "1 xid critical"];
    await_problems(&node, &problems);
    daemon.stop(Signal::SIGTERM);
    let daemon = node.start();
    await_problems(&node, &problems);
    daemon.stop(Signal::SIGTERM);
    node.script("gpu 1 ecc_uncorrected=0");
    let _daemon = node.start();
    assert_eq!(drain_reason(&node), None);
    await_problems(&node, &[]);
}

#[test]
fn the_check_exits_0_on_every_failure_of_its_own() {
    let node = Node::new("gpu 0", SETTINGS);
    let passes = |cause: &str| {
        let ran = node.sgpu(&["health", "--check"]).ok();
        assert_eq!(ran.out, "");
        says(&ran.err, &["this node was not checked", cause]);
    };
    passes("");
    let daemon = node.start();
    node.script("xid 0 79");
    wait_until("the fault", || drain_reason(&node).is_some());
    daemon.signal(Signal::SIGSTOP);
    passes("no answer in time");
    daemon.signal(Signal::SIGCONT);

    node.configure("[health.xids]\nseventy = 'reset'");
    passes("");
    node.sgpu(&["health"]).fails(1, &["\"seventy\" is not an XID"]);
    // Reading a pipe that nobody writes to hangs, as a dead file server does.
    fs::remove_file(node.path("sgpu.toml")).unwrap();
    succeed(std::process::Command::new("mkfifo").arg(node.path("sgpu.toml")));
    passes("");
}

#[test]
fn an_acknowledgement_outlasts_a_new_name_and_ends_with_a_new_occurrence() {
    let node = Node::new("gpu 0 ecc_uncorrected=1", SETTINGS);
    let daemon = node.start();
    node.script("xid 0 95");
    let id = await_problems(&node, &["0 xid critical"])[0]["id"].as_str().unwrap().to_owned();
    says(&drain_reason(&node).unwrap(), &[&id]);
    node.sgpu(&["health", "--ack", &format!("{id},0123456789ab")]).fails(1, &["0123456789ab"]);
    node.sgpu(&["health", "--ack", "n1"]).fails(2, &["give a problem's id"]);
    assert!(drain_reason(&node).is_some());
    node.sgpu(&["health", "--ack", &id, "--note", "ticket \u{1b}[31m7"]).ok();
    assert_eq!(drain_reason(&node), None);
    let page = node.sgpu(&["health", "n1"]).ok().out;
    says(&page, &["1 acknowledged", "\\u{1b}[31m7"]);

    daemon.stop(Signal::SIGTERM);
    node.configure(&SETTINGS.replace("n1", "n2"));
    let _daemon = node.start();
    let acknowledged = wait_for("the new name", || {
        Some(health(&node)["acknowledged"].take()).filter(|all| each(all, "node") == json!(["n2"]))
    });
    assert_eq!((&acknowledged[0]["id"], drain_reason(&node)), (&json!(id), None));
    node.script("xid 0 95");
    assert_eq!(await_problems(&node, &["0 xid critical"])[0]["id"], id);
    assert!(drain_reason(&node).is_some());

    node.hold(5, "0", 1.0);
    assert_eq!(health(&node)["problems"][0]["job_ids"], json!(["5"]), "it got the broken card");
    node.sgpu(&["health", "--ack", &id, "--note", "card ordered"]).ok();
    says(&history(&node, "n2").to_string(), &["ticket", "card ordered"]);
}

#[test]
fn a_replaced_card_leaves_no_problem_and_keeps_its_history() {
    let node = Node::new(&format!("gpu 0-1\ngpu 1 uuid={UUID_OF_GPU_1}"), SETTINGS);
    fs::write(node.path("gres.conf"), "Name=gpu File=/dev/nvidia[0-1]\n").unwrap();
    let daemon = node.start();
    node.script("fault 1 error=gpu_lost");
    await_problems(&node, &["1 gpu_lost critical"]);
    daemon.stop(Signal::SIGTERM);
    node.script("end fault 1\nend gpu 1");
    let _daemon = node.start();
    await_problems(&node, &["1 gpu_lost warning"]);
    assert_eq!(drain_reason(&node), None);

    node.script("gpu 1 uuid=GPU-99999999-2222-3333-4444-555555555555");
    await_problems(&node, &[]);
    let history = history(&node, UUID_OF_GPU_1);
    assert_eq!(each(&history, "event"), json!(["in_node", "gpu_lost"]));
    says(&history[1].to_string(), &["left the node"]);
}

#[test]
fn a_dead_card_that_slurm_does_not_list_drains_nothing() {
    let node = Node::new("gpu 0-1\nfault 1 error=gpu_lost", SETTINGS);
    fs::write(node.path("gres.conf"), "Name=gpu File=/dev/nvidia0\n").unwrap();
    let _daemon = node.start();
    await_problems(&node, &["1 gpu_lost warning"]);
    assert_eq!(drain_reason(&node), None);
}

#[test]
fn heat_is_a_warning() {
    let gpus = "gpu 0-1 util=90 violation_step_ms=0\ngpu 1 thermal_violation=50 temp=91";
    let node = Node::new(gpus, &format!("{SETTINGS}\n[findings]\nleast_time = '2s'"));
    let _daemon = node.start();
    let problems = await_problems(&node, &["1 thermal warning"]);
    says(&problems[0].to_string(), &["was slowed by heat", "91 C"]);
}

#[cfg(feature = "rig")]
#[test]
fn a_user_sees_no_private_job_and_acknowledges_nothing() {
    use crate::flood::as_bob;

    let node = Node::new("gpu 0", &format!("private_data = true\n{SETTINGS}"));
    let _daemon = node.start();
    node.hook("prolog", 7, "0");
    node.run_when(7, "its time", |run| number(&run["gpu_seconds"]) >= 2.0);
    node.script("xid 0 95");
    assert_eq!(await_problems(&node, &["0 xid critical"])[0]["job_ids"], json!(["7"]));
    let problem = as_bob(&node, &["health", "--json"]).json()["problems"][0].take();
    assert_eq!([&problem["job_ids"], &problem["jobs_hit"]], [&json!([]), &json!(1)]);
    assert_eq!(as_bob(&node, &["health", "-u", "alice", "--json"]).json()["total"], 0);

    let id = problem["id"].as_str().unwrap();
    as_bob(&node, &["health", "--ack", id]).fails(1, &["only root"]);
    assert!(drain_reason(&node).is_some());
    node.sgpu(&["health", "--ack", id, "--note", "alice's job"]).ok();
    assert!(!as_bob(&node, &["health", "n1"]).ok().out.contains("alice"));
}

#[cfg(feature = "rig")]
#[test]
fn an_amd_card_gets_amds_advice() {
    let node = Node::amd("gpu 0-1", SETTINGS);
    let _daemon = node.start();
    wait_until("the cards", || health(&node)["measured_nodes"] == 1);
    node.script_amd("end gpu 1");
    await_problems(&node, &["1 gpu_lost critical"]);
    assert_no_word_of_nvidia(&node.sgpu(&["health", "n1"]).ok().out);
}
