//! AMD cards, as the stand-in shows them in /sys. These tests need root.

mod compose;
mod containers;
mod device_files;
mod faults;
mod metrics;
mod readings;
mod split_cards;
mod views;

use serde_json::{Value, json};

use crate::drivers::{FAST, await_measured, doctor};
use crate::support::*;

/// Runs a job on the first `count` GPUs until each has been measured for `seconds`, and gives its
/// devices.
fn measure(node: &Node, job: u32, count: usize, seconds: f64) -> Vec<Value> {
    let indexes: Vec<String> = (0..count).map(|index| index.to_string()).collect();
    node.hook("prolog", job, &indexes.join(","));
    await_measured(node, job, &vec![seconds; count]);
    let run = node.finish(job, &indexes.join(","));
    run["devices"].as_array().unwrap().clone()
}

/// Waits until the GPUs, as `sgpu gpus` shows them, pass a test.
#[track_caller]
fn gpus_when(node: &Node, what: &str, test: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || {
        let answer = node.sgpu(&["gpus", "--json"]).out;
        let gpus = serde_json::from_str::<Value>(&answer).ok()?["gpus"].take();
        test(&gpus).then_some(gpus)
    })
}

/// Starts the daemon, and waits until it has a mean utilization for the first card. A card's
/// counters give their first mean at its second poll.
fn start(node: &Node) -> Service {
    let daemon = node.start();
    gpus_when(node, "the first readings", |gpus| gpus[0]["utilization_percent"].is_number());
    daemon
}
