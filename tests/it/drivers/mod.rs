//! The NVML stand-in behaves as real drivers are reported to do.

mod cross_checks;
mod failing_calls;
mod hardware_faults;

use serde_json::Value;

use crate::support::*;

pub const FAST: &str = "[sampling]\ninterval = '1s'";

/// One of the doctor's checks, as its verdict and its detail.
pub fn doctor(node: &Node, name: &str) -> String {
    let checks: Value = serde_json::from_str(&node.sgpu(&["doctor", "--json"]).out).unwrap();
    let mut checks = checks["checks"].as_array().unwrap().iter();
    checks.find(|check| check["check"] == name).unwrap().to_string()
}

/// Waits until each of a job's devices has at least the given measured seconds.
pub fn await_measured(node: &Node, job: u32, min_seconds: &[f64]) -> Value {
    node.run_when(job, "its readings", |run| {
        let measured = |position: usize| run["devices"][position]["measured_gpu_seconds"].as_f64();
        min_seconds
            .iter()
            .enumerate()
            .all(|(position, min_seconds)| measured(position) >= Some(*min_seconds))
    })
}
