//! The findings on what a run's GPUs did to it: slowed it down, or failed.

use super::usage::names;
use super::{finding, place};
use crate::config::Thresholds;
use crate::model::{Finding, HardwareEventKind, HoldDetail, Metric, RunDetail};

/// A finding describes this many GPUs, and counts the rest.
const MAX_DESCRIBED: usize = 3;
/// The XIDs that a program causes itself, or that clean up after it.
const OWN_XIDS: [i64; 4] = [13, 31, 43, 45];

/// Each cause of slowness, the most serious first, as a sentence names it.
pub const SLOWDOWNS: [(Metric, &str); 3] = [
    (Metric::HardwareSlowdown, "a hardware slowdown"),
    (Metric::ThermalThrottle, "heat"),
    (Metric::PowerThrottle, "its power cap"),
];

/// It goes by the time that was seen throttled, over all the time held.
pub(super) fn throttled(detail: &RunDetail, limits: &Thresholds) -> Option<Finding> {
    if detail.run.elapsed < limits.least_time {
        return None;
    }
    let worst = |(metric, cause): (Metric, &'static str)| {
        let percent = |hold: &HoldDetail| {
            Some(100.0 * hold.usage.time(metric)?.as_seconds() / hold.usage.allocated.as_seconds())
        };
        let slowed = detail.holds.iter().filter_map(|hold| Some((percent(hold)?, hold)));
        let (percent, hold) = slowed
            .filter(|each| each.0 >= limits.throttled_percent)
            .max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((metric, cause, percent, hold))
    };
    let (metric, cause, percent, hold) = SLOWDOWNS.into_iter().find_map(worst)?;
    let message =
        format!("{} was slowed by {cause} for {percent:.0}% of the time.", names([hold])?);
    let advice = match metric {
        Metric::HardwareSlowdown => {
            "The GPU protected itself from heat or a power fault. Please tell your cluster's admins, and avoid that node:"
        }
        Metric::ThermalThrottle => {
            "The GPU is overheating. Please tell your cluster's admins, and avoid that node:"
        }
        _ => {
            "That is normal for heavy work. If the job was slower than on other nodes, avoid that one:"
        }
    };
    Some(finding("throttled", message, advice, Some(format!("--exclude={}", hold.node))))
}

/// Such as `XID 79`, or `XID 45 (1200 times)`.
pub fn xid_in_words((code, count): (i64, u64)) -> String {
    if count > 1 { format!("XID {code} ({count} times)") } else { format!("XID {code}") }
}

fn describe(hold: &HoldDetail) -> Option<String> {
    let mut reported: Vec<String> = hold.xids().into_iter().map(xid_in_words).collect();
    match hold.errors(HardwareEventKind::EccUncorrected) {
        0 => {}
        1 => reported.push("an uncorrected ECC error".to_owned()),
        count => reported.push(format!("{count} uncorrected ECC errors")),
    }
    let gpu = place(&hold.node, hold.device.as_ref());
    match (reported.join(" and ").as_str(), hold.losses.is_empty()) {
        ("", true) => None,
        ("", false) => Some(format!("{gpu} was lost: the driver could no longer reach it.")),
        (faults, true) => Some(format!("{gpu} reported {faults}.")),
        (faults, false) => Some(format!("{gpu} reported {faults}, and was lost.")),
    }
}

fn is_hardware_fault(hold: &HoldDetail) -> bool {
    !hold.losses.is_empty()
        || hold.errors(HardwareEventKind::EccUncorrected) > 0
        || hold.xids().keys().any(|code| !OWN_XIDS.contains(code))
}

pub(super) fn fault(detail: &RunDetail) -> Option<Finding> {
    let mut hit: Vec<(&HoldDetail, String)> =
        detail.holds.iter().filter_map(|hold| Some((hold, describe(hold)?))).collect();
    // When one GPU fails, the job's others report the clean-up.
    hit.sort_by_key(|(hold, _)| (hold.losses.is_empty(), !is_hardware_fault(hold)));
    let (first, _) = hit.first()?;
    let mut sentences: Vec<String> =
        hit.iter().take(MAX_DESCRIBED).map(|(_, text)| text.clone()).collect();
    if hit.len() > MAX_DESCRIBED {
        sentences.push(format!("{} GPUs reported faults in all.", hit.len()));
    }
    let advice = if is_hardware_fault(first) {
        "Please tell your cluster's admins, and avoid that node:"
    } else {
        "XID 13, 31, 43 and 45 usually come from the program. If it runs well on other nodes, avoid that one:"
    };
    Some(finding(
        "gpu_fault",
        sentences.join(" "),
        advice,
        Some(format!("--exclude={}", first.node)),
    ))
}
