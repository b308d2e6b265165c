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
