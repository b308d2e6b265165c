//! What is worth telling a job's owner, each with its evidence. Pure: no I/O and no clock.

pub mod hardware;
mod neighbours;
#[cfg(test)]
mod tests;
mod usage;

use crate::config::Thresholds;
use crate::model::{Device, Finding, RunDetail};

pub fn of(detail: &RunDetail, limits: &Thresholds) -> Vec<Finding> {
    usage::of(detail, limits).into_iter().chain(neighbours::of(detail)).collect()
}

fn finding(code: &str, message: String, advice: &str, sbatch: Option<String>) -> Finding {
    let sbatch = sbatch.map(|flag| format!("#SBATCH {flag}"));
    Finding {
        code: code.to_owned(),
        message,
        advice: sbatch.as_ref().map_or(advice.to_owned(), |line| format!("{advice} {line}")),
        sbatch,
    }
}

fn place(node: &str, device: Option<&Device>) -> String {
    match device.map(|device| (device.index, device.minor)) {
        Some((Some(index), _)) => format!("GPU {index} of {node}"),
        Some((None, Some(minor))) => format!("/dev/nvidia{minor} of {node}"),
        _ => format!("a GPU of {node}"),
    }
}
