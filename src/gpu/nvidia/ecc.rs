//! New ECC errors, from the counters of a card and of its MIG instances.

use std::collections::HashMap;

use crate::model::{GpuUuid, HardwareEventKind};

#[derive(Debug, Default)]
pub struct EccCounters(HashMap<(GpuUuid, HardwareEventKind), u64>);

impl EccCounters {
    /// Takes the card's corrected and uncorrected totals, and each instance's uncorrected one.
    /// An error that an instance has counted is not given to the whole card too.
    pub fn new_errors(
        &mut self,
        card: &GpuUuid,
        [corrected, uncorrected]: [Option<u64>; 2],
        instances: Vec<(GpuUuid, Option<u64>)>,
    ) -> Vec<(GpuUuid, HardwareEventKind, i64)> {
        self.0.retain(|(uuid, _), _| uuid == card || instances.iter().any(|(own, _)| own == uuid));
        let mut errors = Vec::new();
        for (uuid, total) in &instances {
            errors.push(self.growth(uuid, HardwareEventKind::EccUncorrected, *total));
        }
        let of_instances = errors.iter().fold(0_i64, |sum, (.., count)| sum.saturating_add(*count));
        let (uuid, kind, count) = self.growth(card, HardwareEventKind::EccUncorrected, uncorrected);
        errors.push((uuid, kind, count - of_instances));
        errors.push(self.growth(card, HardwareEventKind::EccCorrected, corrected));
        errors.retain(|(.., count)| *count > 0);
        errors
    }

    fn growth(
        &mut self,
        uuid: &GpuUuid,
        kind: HardwareEventKind,
        total: Option<u64>,
    ) -> (GpuUuid, HardwareEventKind, i64) {
        let growth =
            total.and_then(|total| total.checked_sub(self.0.insert((uuid.clone(), kind), total)?));
        (uuid.clone(), kind, growth.and_then(|count| count.try_into().ok()).unwrap_or_default())
    }
}
