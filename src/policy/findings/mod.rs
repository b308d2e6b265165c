//! Findings tell a job's owner what went wrong in a run, with the evidence and with advice.

mod cancellation;
pub mod hardware;
mod neighbours;
pub mod node_fault;
mod stalled;
#[cfg(test)]
mod tests;
mod usage;

pub use cancellation::cancelled_as_idle;

use crate::config::Config;
use crate::model::{Device, Finding, HoldDetail, RunDetail, Vendor};

/// A finding about more GPUs than this gives their number in place of their names.
const MAX_NAMED_GPUS: usize = 3;

pub fn of(detail: &RunDetail, config: &Config) -> Vec<Finding> {
    let limits = config.findings.of(detail.run.job.partition.as_deref());
    let stalled = stalled::stalled(&detail.run, config.timezone);
    stalled
        .into_iter()
        .chain(usage::of(detail, limits, &config.health))
        .chain(neighbours::of(detail))
        .collect()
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
    if let Some(index) = device.and_then(|device| device.index) {
        format!("GPU {index} of {node}")
    } else if let Some(minor) = device.and_then(|device| device.minor) {
        // Of an imported job's GPU, only this number is known.
        format!("GPU {minor} (by minor number) of {node}")
    } else {
        format!("a GPU of {node}")
    }
}

fn is_amd(device: Option<&Device>) -> bool {
    device.is_some_and(|device| device.vendor == Some(Vendor::Amd))
}

fn gpu_names(holds: &[&HoldDetail]) -> String {
    if holds.len() > MAX_NAMED_GPUS {
        return format!("{} GPUs", holds.len());
    }
    let names: Vec<String> =
        holds.iter().map(|hold| gpu_name(&hold.node, hold.device.as_ref())).collect();
    names.join(", ")
}
