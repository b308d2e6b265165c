//! Findings tell a job's owner what went wrong in a run, with the evidence and with advice.

pub mod hardware;
mod neighbours;
#[cfg(test)]
mod tests;
mod usage;

use crate::config::Thresholds;
use crate::model::{Device, Finding, HoldDetail, RunDetail};

/// A finding about more GPUs than this gives their number in place of their names.
const MAX_NAMED_GPUS: usize = 3;

pub fn of(detail: &RunDetail, limits: &Thresholds) -> Vec<Finding> {
    usage::of(detail, limits).into_iter().chain(neighbours::of(detail)).collect()
}

fn finding(code: &str, message: String, advice: &str) -> Finding {
    Finding { code: code.to_owned(), message, advice: advice.to_owned(), sbatch: None }
}

/// Makes a finding whose advice ends with an `#SBATCH` line for `flag`.
fn finding_with_flag(code: &str, message: String, advice: &str, flag: &str) -> Finding {
    let line = format!("#SBATCH {flag}");
    Finding {
        code: code.to_owned(),
        message,
        advice: format!("{advice} {line}"),
        sbatch: Some(line),
    }
}

fn gpu_name(node: &str, device: Option<&Device>) -> String {
    match device.map(|device| (device.index, device.file())) {
        Some((Some(index), _)) => format!("GPU {index} of {node}"),
        Some((None, Some(file))) => format!("{file} of {node}"),
        _ => format!("a GPU of {node}"),
    }
}

fn gpu_names(holds: &[&HoldDetail]) -> String {
    if holds.len() > MAX_NAMED_GPUS {
        return format!("{} GPUs", holds.len());
    }
    let names: Vec<String> =
        holds.iter().map(|hold| gpu_name(&hold.node, hold.device.as_ref())).collect();
    names.join(", ")
}
