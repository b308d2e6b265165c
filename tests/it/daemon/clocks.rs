//! A lone node whose wall clock is wrong, with no other clock to ask.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const GPU: &str = "gpu 0 util=50";
const SETTINGS: &str = "sampling.interval = '1s'\nreport.schedule = '0 0 * * *'";

fn start(node: &Node, clock: &FakeClock) -> Service {
    let daemon = Service::start(&mut clock.apply(node.command(&["daemon"])), node.path("log"));
    wait_until("the daemon", || {
        node.sgpu(&["gpus"]).code == Some(0) && node.sgpu(&["history"]).code == Some(0)
    });
    daemon
}

/// Gives the true time at which it began.
fn run_job(node: &Node, clock: &FakeClock, job: u32) -> f64 {
    let began = now();
    succeed(&mut clock.apply(node.hook_command("prolog", job, "0")));
    node.run_when(job, "a reading", |run| number(&run["measured_gpu_seconds"]) >= 1.0);
    succeed(&mut clock.apply(node.hook_command("epilog", job, "0")));
    node.run_when(job, "its end", |run| run["end"].is_string());
    began
}

fn await_date(node: &Node, job: u32, began: f64) -> Value {
    node.run_when(job, "its true date", |run| (seconds(&run["start"]) - began).abs() < 30.0)
}

fn await_complaint(node: &Node) {
    wait_until("the doctor's complaint", || {
        let found = node.sgpu(&["doctor"]).out;
        found.lines().any(|line| line.starts_with("FAULT clock"))
    });
}

/// The node has had one GPU since `began`, and its jobs are counted once and still measured.
fn assert_undamaged(node: &Node, began: f64, jobs: Value) {
    let history = node.sgpu(&["history", "-a", "--json"]).json();
    assert_eq!(each(&history["jobs"], "job_id"), jobs);
    let report = node.sgpu(&["report", "--since", "1999-01-01", "--json"]).json();
    assert_balanced(&report);
    assert!(number(&report["total"]["capacity_gpu_seconds"]) <= now() - began + 1.0, "{report}");
    assert_eq!(report["total"]["gpu_seconds"], history["total"]["gpu_seconds"]);
    assert_eq!(whole(&report["total"]["utilization_percent"]), 50);
    says(&node.sgpu(&["job", "1"]).ok().out, &["▄"]);
    says(&node.sgpu(&["admin", "check"]).ok().out, &["is sound"]);
    // A day may really have ended meanwhile, and its report has three files.
    assert!(fs::read_dir(node.path("state/reports")).map_or(0, Iterator::count) <= 3);
}

#[test]
fn a_clock_that_is_briefly_far_off_leaves_no_mark() {
    let node = Node::new(GPU, SETTINGS);
    let clock = FakeClock::new(node.path("time"), "+0");
    let began = now();
    let daemon = start(&node, &clock);
    run_job(&node, &clock, 1);
    for offset in ["+30d", "+800d", "-400d"] {
        clock.set(offset);
        await_complaint(&node);
        clock.set("+0");
        wait_until("the all-clear", || !node.sgpu(&["history"]).err.contains("clock"));
    }
    daemon.stop(Signal::SIGTERM);
    let _daemon = start(&node, &clock);
    let second = run_job(&node, &clock, 2);
    await_date(&node, 2, second);
    assert_undamaged(&node, began, json!(["2", "1"]));
}

fn starts_wrong_and_is_corrected(offset: &str, restarts: bool) {
    let node = Node::new(GPU, SETTINGS);
    let clock = FakeClock::new(node.path("time"), offset);
    let began = now();
    let mut daemon = start(&node, &clock);
    let first = run_job(&node, &clock, 1);
    clock.set("+0");
    if restarts {
        daemon.stop(Signal::SIGKILL);
        daemon = start(&node, &clock);
    }
    let second = run_job(&node, &clock, 2);
    await_date(&node, 1, first);
    await_date(&node, 2, second);
    assert_undamaged(&node, began, json!(["2", "1"]));
    says(&daemon.log(), &["dated again"]);
}

#[test]
fn a_start_two_hours_ahead_is_dated_again_even_after_a_restart() {
    starts_wrong_and_is_corrected("+2h", true);
}

#[test]
fn a_first_start_decades_behind_leaves_no_capacity_before_the_node_existed() {
    starts_wrong_and_is_corrected("-9800d", false);
}

#[test]
fn a_clock_that_stays_years_ahead_deletes_nothing_and_sends_no_report() {
    let node = Node::new(GPU, SETTINGS);
    let clock = FakeClock::new(node.path("time"), "+0");
    let began = now();
    let _daemon = start(&node, &clock);
    let first = run_job(&node, &clock, 1);
    clock.set("+800d");
    wait_until("the doubt", || node.sgpu(&["history"]).err.contains("has jumped by 800 days"));
    let second = run_job(&node, &clock, 2);
    clock.set("+0");
    await_date(&node, 2, second);
    await_date(&node, 1, first);
    assert_undamaged(&node, began, json!(["2", "1"]));
}
