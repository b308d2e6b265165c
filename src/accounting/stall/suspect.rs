//! Picks the GPU that differs from the rest in a stall.

use super::{MeansInWait, round_tenths};
use crate::model::StallSuspect;

/// Where all GPUs spin, one differs if its power is this many percent from their median.
const ODD_POWER_PERCENT: i64 = 25;

/// The GPUs that spin are mostly waiting for one that does not, so with two GPUs the idle one is
/// the suspect. Returns None if the GPUs that differ are on several nodes.
pub(super) fn among(gpus: &[MeansInWait]) -> Option<StallSuspect> {
    let (busy, idle): (Vec<&MeansInWait>, Vec<&MeansInWait>) =
        gpus.iter().partition(|gpu| gpu.is_mostly_busy());
    let odd = if idle.is_empty() {
        with_odd_power(busy)
    } else if idle.len() <= busy.len() {
        idle
    } else {
        busy
    };
    let first = odd.first()?;
    let node = &first.gpu.node;
    let is_one_node = odd.iter().all(|other| other.gpu.node == *node);
    let has_other_nodes = gpus.iter().any(|other| other.gpu.node != *node);
    let is_one_gpu = odd.len() == 1;
    (is_one_gpu || (is_one_node && has_other_nodes)).then(|| StallSuspect {
        node: node.clone(),
        gpu_index: first.gpu.index.filter(|_| is_one_gpu),
        utilization_percent: round_tenths(first.utilization),
        watts: round_tenths(first.deciwatts),
    })
}

fn with_odd_power<'a>(mut gpus: Vec<&'a MeansInWait<'a>>) -> Vec<&'a MeansInWait<'a>> {
    // Of two GPUs, neither is the odd one.
    if gpus.len() < 3 {
        return Vec::new();
    }
    gpus.sort_by_key(|gpu| gpu.deciwatts);
    let median = gpus[gpus.len() / 2].deciwatts;
    gpus.retain(|gpu| (gpu.deciwatts - median).abs() * 100 > median * ODD_POWER_PERCENT);
    gpus
}
