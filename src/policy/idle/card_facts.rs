//! What the idle policy needs to know of a card, and finds only in its node's last report.

use std::collections::{HashMap, HashSet};

use super::GpuHistory;
use crate::model::{GpuStatus, GpuUuid, NodeStatus, ReadingSource, Vendor};

#[derive(Default)]
pub struct CardFacts {
    power_limit_watts: HashMap<GpuUuid, f64>,
    with_disputed_utilization: HashSet<GpuUuid>,
}

/// An NVIDIA card's gauge is called wrong only when two other sources agree against it. An AMD card
/// has only its busy counter and its gauge, and work that draws little power cannot show which of
/// the two is right.
fn is_disputed(card: &GpuStatus) -> bool {
    card.vendor == Some(Vendor::Amd) && card.details.agreement.wrong.contains(&ReadingSource::Gauge)
}

impl CardFacts {
    pub fn of<'a>(statuses: impl Iterator<Item = &'a NodeStatus>) -> Self {
        let mut facts = Self::default();
        for card in statuses.flat_map(|status| &status.gpus) {
            facts.power_limit_watts.extend(card.uuid.clone().zip(card.power_limit_watts));
            if is_disputed(card) {
                let devices = [card].into_iter().chain(&card.instances);
                facts.with_disputed_utilization.extend(devices.filter_map(|gpu| gpu.uuid.clone()));
            }
        }
        facts
    }

    pub fn fill_in(&self, gpus: &mut [GpuHistory]) {
        for gpu in gpus {
            let Some(uuid) = gpu.device.as_ref().and_then(|device| device.uuid.as_ref()) else {
                continue;
            };
            gpu.power_limit_watts = self.power_limit_watts.get(uuid).copied();
            gpu.has_disputed_utilization = self.with_disputed_utilization.contains(uuid);
        }
    }
}
