//! What real drivers are reported to do, played by the stand-in.

mod failing_calls;
mod hardware_faults;
mod witnesses;

use serde_json::Value;

use crate::support::*;

const FAST: &str = "[sampling]\ninterval = '1s'";

/// One of the doctor's checks, as its verdict and its detail.
fn doctor(node: &Node, name: &str) -> String {
    let checks: Value = serde_json::from_str(&node.sgpu(&["doctor", "--json"]).out).unwrap();
    let mut checks = checks["checks"].as_array().unwrap().iter();
    checks.find(|check| check["check"] == name).unwrap().to_string()
}

/// Waits until each of a job's devices has so many measured seconds.
fn await_measured(node: &Node, job: u32, least: &[f64]) -> Value {
    node.run_when(job, "its readings", |run| {
        let measured = |nth: usize| run["devices"][nth]["measured_gpu_seconds"].as_f64();
        least.iter().enumerate().all(|(nth, least)| measured(nth) >= Some(*least))
    })
}
