//! Finds new ECC errors from the counters of a card and of its MIG instances.

use std::collections::HashMap;

use crate::model::{GpuUuid, HardwareEventKind};

/// The last totals of one card and its instances.
#[derive(Debug, Default)]
pub struct EccCounters(HashMap<(GpuUuid, HardwareEventKind), u64>);

impl EccCounters {
    /// Takes the card's corrected and uncorrected totals, and each instance's uncorrected total.
    /// An error that an instance has counted is not given to the whole card too.
    pub fn new_errors(
        &mut self,
        card: &GpuUuid,
        [corrected, uncorrected]: [Option<u64>; 2],
        instances: &[(GpuUuid, Option<u64>)],
    ) -> Vec<(GpuUuid, HardwareEventKind, i64)> {
        use HardwareEventKind::{EccCorrected, EccUncorrected};

        let is_instance = |uuid: &GpuUuid| instances.iter().any(|(instance, _)| instance == uuid);
        self.0.retain(|(uuid, _), _| uuid == card || is_instance(uuid));
        let mut errors = Vec::new();
        let mut card_only = self.growth(card, EccUncorrected, uncorrected);
        for (uuid, total) in instances {
            let count = self.growth(uuid, EccUncorrected, *total);
            card_only = card_only.saturating_sub(count);
            errors.push((uuid.clone(), EccUncorrected, count));
        }
        errors.push((card.clone(), EccUncorrected, card_only));
        errors.push((card.clone(), EccCorrected, self.growth(card, EccCorrected, corrected)));
        errors.retain(|(.., count)| *count > 0);
        errors
    }

    /// It is 0 if the counter is unknown, is read for the first time, or was reset.
    fn growth(&mut self, uuid: &GpuUuid, kind: HardwareEventKind, total: Option<u64>) -> i64 {
        let Some(total) = total else { return 0 };
        let Some(previous) = self.0.insert((uuid.clone(), kind), total) else { return 0 };
        total.saturating_sub(previous).try_into().unwrap_or(0)
    }
}
