//! The findings on GPUs that were slowed down or that failed during a run.

use super::{finding_with_flag, gpu_name};
use crate::config::{HealthSettings, Thresholds};
use crate::model::{Finding, HardwareEventKind, HoldDetail, Metric, RunDetail};
use crate::policy::health::xids;

const GPU_FAULT: &str = "gpu_fault";
/// A finding describes this many GPUs, and counts the rest.
const MAX_DESCRIBED: usize = 3;

/// Each cause of slowness, the most serious first, as a sentence names it.
pub const SLOWDOWNS: [(Metric, &str); 3] = [
    (Metric::HardwareSlowdown, "a hardware slowdown"),
    (Metric::ThermalThrottle, "heat"),
    (Metric::PowerThrottle, "its power cap"),
];

/// Reports the most serious cause that slowed any GPU for long enough. The percentage is the time
/// that the GPU was seen throttled, out of all the time that it was held.
pub(super) fn throttled(detail: &RunDetail, limits: &Thresholds) -> Option<Finding> {
    if detail.run.elapsed < limits.least_time {
        return None;
    }
    for (metric, cause) in SLOWDOWNS {
        let slowest = detail
            .holds
            .iter()
            .filter_map(|hold| Some((throttled_percent(hold, metric)?, hold)))
            .filter(|(percent, _)| *percent >= limits.throttled_percent)
            .max_by(|(a, _), (b, _)| a.total_cmp(b));
        if let Some((percent, hold)) = slowest {
            let gpu = gpu_name(&hold.node, hold.device.as_ref());
            let message = format!("{gpu} was slowed by {cause} for {percent:.0}% of the time.");
            let flag = format!("--exclude={}", hold.node);
            return Some(finding_with_flag("throttled", message, slowdown_advice(metric), &flag));
        }
    }
    None
}

fn throttled_percent(hold: &HoldDetail, metric: Metric) -> Option<f64> {
    Some(100.0 * hold.usage.time(metric)?.as_seconds() / hold.usage.allocated.as_seconds())
}

fn slowdown_advice(metric: Metric) -> &'static str {
    match metric {
        Metric::HardwareSlowdown => {
            "The GPU slowed down to protect itself from heat or a power fault. \
             Please tell your cluster's admins, and avoid that node:"
        }
        Metric::ThermalThrottle => {
            "The GPU is overheating. Please tell your cluster's admins, and avoid that node:"
        }
        _ => {
            "That is normal for heavy work. \
             If the job was slower than on other nodes, avoid that node:"
        }
    }
}

/// Returns a text such as `XID 79`, or `XID 45 (1200 times)`.
pub fn xid_in_words((code, count): (i64, u64)) -> String {
    if count > 1 { format!("XID {code} ({count} times)") } else { format!("XID {code}") }
}

fn describe_faults(hold: &HoldDetail) -> Option<String> {
    let mut reported: Vec<String> = hold.xids().into_iter().map(xid_in_words).collect();
    match hold.errors(HardwareEventKind::EccUncorrected) {
        0 => {}
        1 => reported.push("an uncorrected ECC error".to_owned()),
        count => reported.push(format!("{count} uncorrected ECC errors")),
    }
    let gpu = gpu_name(&hold.node, hold.device.as_ref());
    match (reported.join(" and ").as_str(), hold.losses.is_empty()) {
        ("", true) => None,
        ("", false) => Some(format!("{gpu} was lost: the driver could no longer reach it.")),
        (faults, true) => Some(format!("{gpu} reported {faults}.")),
        (faults, false) => Some(format!("{gpu} reported {faults}, and was lost.")),
    }
}

/// True if the finding gives the XIDs and the loss of the GPU with this name.
pub fn describes_faults_of(finding: &Finding, gpu: &str) -> bool {
    finding.code == GPU_FAULT && finding.message.contains(&format!("{gpu} "))
}

fn is_hardware_fault(hold: &HoldDetail, settings: &HealthSettings) -> bool {
    !hold.losses.is_empty()
        || hold.errors(HardwareEventKind::EccUncorrected) > 0
        || hold.xids().keys().any(|code| xids::may_be_hardware(*code, settings))
}

pub(super) fn gpu_fault(detail: &RunDetail, settings: &HealthSettings) -> Option<Finding> {
    let mut faulty: Vec<(&HoldDetail, String)> =
        detail.holds.iter().filter_map(|hold| Some((hold, describe_faults(hold)?))).collect();
    // When one GPU fails, the job's other GPUs report XIDs for the clean-up. So the GPU that
    // failed is described first.
    faulty.sort_by_key(|(hold, _)| (hold.losses.is_empty(), !is_hardware_fault(hold, settings)));
    let (first, _) = faulty.first()?;
    let mut sentences: Vec<String> =
        faulty.iter().take(MAX_DESCRIBED).map(|(_, text)| text.clone()).collect();
    if faulty.len() > MAX_DESCRIBED {
        sentences.push(format!("In total, {} GPUs reported faults.", faulty.len()));
    }
    let advice = if is_hardware_fault(first, settings) {
        "Please tell your cluster's admins, and avoid that node:"
    } else {
        "Such XIDs usually come from the program, and do not mean that the GPU is faulty. \
         If the program runs well on other nodes, avoid that node:"
    };
    let flag = format!("--exclude={}", first.node);
    Some(finding_with_flag(GPU_FAULT, sentences.join(" "), advice, &flag))
}
