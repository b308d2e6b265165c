//! The power limits against which the idle policy judges a GPU's draw.

use std::collections::HashMap;

use super::GpuHistory;
use crate::model::{GpuUuid, NodeStatus};

/// The power limit of each card, as its node last reported it.
#[derive(Default)]
pub struct PowerLimits(HashMap<GpuUuid, f64>);

impl PowerLimits {
    pub fn of<'a>(statuses: impl Iterator<Item = &'a NodeStatus>) -> Self {
        let cards = statuses.flat_map(|status| &status.gpus);
        Self(cards.filter_map(|card| card.uuid.clone().zip(card.power_limit_watts)).collect())
    }

    pub fn fill_in(&self, gpus: &mut [GpuHistory]) {
        for gpu in gpus {
            let uuid = gpu.device.as_ref().and_then(|device| device.uuid.as_ref());
            gpu.power_limit_watts = uuid.and_then(|uuid| self.0.get(uuid)).copied();
        }
    }
}
