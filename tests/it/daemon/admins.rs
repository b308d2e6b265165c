//! What admins do to a state folder: read it, copy it, delete it, clone it and rename its node.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const GPU: &str = "gpu 0 util=50";

fn job_ids(host: &Node, more: &[&str]) -> Value {
    each(&host.sgpu(&[&["history", "-a", "--json"], more].concat()).json()["jobs"], "job_id")
}

/// When it takes itself for the last connection, it moves the log into the file and deletes the log.
fn sqlite3(file: &Path, command: &str) {
    succeed(Command::new("sqlite3").arg(file).arg(command));
}

#[test]
fn an_outside_reader_of_a_live_store_costs_no_later_job() {
    let node = Node::new(GPU, "");
    let daemon = node.start();
    node.hold(1, "0", 0.5);
    sqlite3(&node.path("state/sgpu.db"), "SELECT 1 FROM run");
    node.hold(2, "0", 0.5);

    let backup = node.path("backup.db");
    sqlite3(&node.path("state/sgpu.db"), &format!(".backup {}", backup.display()));
    assert_eq!(job_ids(&node, &["--db", backup.to_str().unwrap()]), json!(["2", "1"]));

    node.hold(3, "0", 0.5);
    daemon.stop(Signal::SIGKILL);
    let _daemon = node.start();
    assert_eq!(job_ids(&node, &[]), json!(["3", "2", "1"]));
}

#[test]
fn an_emptied_database_is_set_aside_with_its_log() {
    let node = Node::new(GPU, "");
    let daemon = node.start();
    node.hold(1, "0", 0.5);
    daemon.stop(Signal::SIGKILL);
    let log = fs::read(node.path("state/sgpu.db-wal")).unwrap();
    assert!(!log.is_empty());
    fs::write(node.path("state/sgpu.db"), "").unwrap();

    let _daemon = node.start();
    says(&node.sgpu(&["history"]).ok().err, &["set aside as"]);
    let pattern = node.path("state/sgpu.db.damaged-*-wal");
    let kept: Vec<_> = glob::glob(pattern.to_str().unwrap()).unwrap().flatten().collect();
    assert!(kept.len() == 1 && fs::read(&kept[0]).unwrap() == log, "{kept:?}");
    node.hold(2, "0", 0.5);
}

fn await_restart(daemon: &Service, node: &Node, times: usize) {
    wait_until("the restart", || daemon.log().matches("recording into").count() > times);
    wait_until("an answer", || node.sgpu(&["history"]).code == Some(0));
}

#[test]
fn a_state_folder_that_is_deleted_or_covered_loses_nothing() {
    let node = Node::new(GPU, "");
    let daemon = node.start();
    node.hold(1, "0", 0.5);
    node.hook("prolog", 2, "0");
    node.run_when(2, "its start", |_| true);
    fs::rename(node.path("state"), node.path("deleted")).unwrap();
    fs::remove_dir_all(node.path("deleted")).unwrap();
    await_restart(&daemon, &node, 1);
    node.finish(2, "0");

    // An older copy takes the folder's place, as when a disk is unmounted from over one.
    fs::create_dir(node.path("older")).unwrap();
    node.sgpu(&["admin", "backup", node.path("older/sgpu.db").to_str().unwrap()]).ok();
    node.hold(3, "0", 0.5);
    fs::rename(node.path("state"), node.path("unmounted")).unwrap();
    fs::rename(node.path("older"), node.path("state")).unwrap();
    await_restart(&daemon, &node, 2);
    says(&node.sgpu(&["history"]).err, &["was replaced while it was in use", "sgpu.db.replaced-"]);

    node.hold(4, "0", 0.5);
    daemon.stop(Signal::SIGKILL);
    let _daemon = node.start();
    assert_eq!(job_ids(&node, &[]), json!(["4", "3", "2", "1"]));
    node.sgpu(&["admin", "check"]).ok();
}

#[test]
fn a_renamed_node_leaves_its_past_under_the_old_name() {
    let node = Node::new(GPU, "node = 'old'");
    let began = now();
    let daemon = node.start();
    let first = node.hold(1, "0", 1.0);
    daemon.stop(Signal::SIGTERM);
    node.configure("node = 'new'");
    let _daemon = node.start();
    let second = node.hold(2, "0", 0.5);

    let report = node.sgpu(&["report", "--since", "yesterday", "--by", "node", "--json"]).json();
    assert_balanced(&report);
    for (name, run) in [("old", first), ("new", second)] {
        let group = report["groups"].as_array().unwrap().iter().find(|group| group["key"] == name);
        assert_eq!(group.expect(name)["gpu_seconds"], run["gpu_seconds"]);
    }
    assert!(number(&report["total"]["capacity_gpu_seconds"]) <= now() - began);
    node.sgpu(&["admin", "check"]).ok();
}

#[test]
fn a_job_that_runs_through_a_rename_has_its_gpus_once() {
    let node = Node::new("gpu 0-1 util=50", "node = 'old'");
    let began = now();
    let daemon = node.start();
    node.hook("prolog", 1, "0,1");
    node.run_when(1, "its time", |run| number(&run["gpu_seconds"]) >= 1.0);
    daemon.stop(Signal::SIGTERM);
    node.configure("node = 'new'");
    let _daemon = node.start();
    let run = node.finish(1, "0,1");
    assert_eq!(run["gpus"], 2, "{run}");
    assert!(number(&run["gpu_seconds"]) <= 2.0 * (now() - began), "{run}");
    assert_eq!(job_ids(&node, &[]), json!(["1"]));
}

#[test]
fn a_node_that_starts_before_it_has_a_slurm_conf_learns_its_cluster() {
    let node = Node::new(GPU, "");
    fs::remove_file(node.path("slurm.conf")).unwrap();
    let _daemon = node.start();
    assert_eq!(node.hold(1, "0", 0.5)["cluster"], "default");
    fs::write(node.path("slurm.conf"), "ClusterName=lab\n").unwrap();
    node.run_when(1, "its cluster", |run| run["cluster"] == "lab");
    let report = node.sgpu(&["report", "--since", "yesterday", "-M", "lab", "--json"]).json();
    assert!(number(&report["total"]["gpu_seconds"]) >= 0.5, "{report}");
    node.sgpu(&["admin", "check"]).ok();
}

#[test]
fn damaged_evidence_does_not_record_a_job_twice() {
    let node = Node::new(GPU, "");
    let daemon = node.start();
    node.hook("prolog", 1, "0");
    node.run_when(1, "its start", |_| true);
    daemon.stop(Signal::SIGTERM);
    sqlite3(&node.path("state/sgpu.db"), "UPDATE track SET evidence = '{'");
    let _daemon = node.start();
    node.hook("epilog", 1, "0");
    node.hold(2, "0", 0.5);
    let jobs = node.sgpu(&["history", "-a", "--json"]).json()["jobs"].take();
    assert_eq!(each(&jobs, "job_id"), json!(["2", "1"]));
    assert!(jobs[1]["end"].is_string(), "{jobs}");
}
