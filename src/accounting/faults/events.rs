//! Counts XIDs and ECC errors, and finds out when their card has been reset.

use super::{FaultTracker, Poll};
use crate::model::fault::{FaultDoubt, FaultEnding, FaultKind, FaultSite, RepairWitnesses};
use crate::model::hardware::RecoveryAction;
use crate::model::{CardReading, HardwareEventKind, Vendor};

impl FaultTracker {
    pub(super) fn end_repaired_events(&mut self, poll: &Poll) {
        for (card, reading) in poll.read_cards() {
            let site = FaultSite::from(card);
            let shown = Shown::of(reading, poll);
            // As a rule, only a reset brings a lost card back.
            let was_lost = self.find(FaultKind::Lost, &site).is_some();
            for fault in self.open_at(&site).filter(|fault| fault.kind.is_event()) {
                if shown.proves_reset(&fault.witnesses) {
                    fault.end(FaultEnding::Reset, poll.now);
                } else if shown.disproves_reset(&fault.witnesses) {
                    fault.doubt = None;
                } else if was_lost || fault.doubt == Some(FaultDoubt::GpusReleased) {
                    fault.end(FaultEnding::Reset, poll.now);
                }
            }
        }
    }

    /// An event of a MIG instance counts for its card, since only a whole card can be reset.
    pub(super) fn add_events(&mut self, poll: &Poll) {
        for event in poll.events {
            let (kind, xid, occurrences) = match event.kind {
                HardwareEventKind::Xid => (FaultKind::Xid, Some(event.value), event.count.into()),
                HardwareEventKind::EccCorrected => (FaultKind::EccCorrected, None, event.value),
                HardwareEventKind::EccUncorrected => (FaultKind::EccUncorrected, None, event.value),
                HardwareEventKind::GpuLost => continue,
            };
            let device = poll.inventory.get(event.device);
            let Some(card) = device.and_then(|device| poll.inventory.get(device.card())) else {
                continue;
            };
            let fault = self.confirm(kind, xid, &card.into(), event.between.start);
            fault.occurrences = fault.occurrences.saturating_add(occurrences);
            fault.last_occurred = fault.last_occurred.max(event.between.end);
        }
        for (card, reading) in poll.read_cards() {
            let shown = Shown::of(reading, poll);
            for fault in self.open_at(&card.into()).filter(|fault| fault.kind.is_event()) {
                shown.add_to(&mut fault.witnesses);
            }
        }
    }
}

/// What one reading says about whether its card has been reset.
struct Shown {
    ecc_errors: [Option<u64>; 2],
    energy_millijoules: Option<u64>,
    needs_recovery: Option<bool>,
}

impl Shown {
    fn of(reading: &CardReading, poll: &Poll) -> Self {
        let action = poll.hardware_of(reading).and_then(|state| state.recovery_action);
        // The total of an AMD card is sgpu's own, and starts again with the daemon.
        let has_drivers_total = reading.vendor == Vendor::Nvidia;
        Self {
            ecc_errors: reading.details.ecc_errors,
            energy_millijoules: reading.details.energy_millijoules.filter(|_| has_drivers_total),
            needs_recovery: action.map(|action| action != RecoveryAction::NotNeeded),
        }
    }

    fn proves_reset(&self, before: &RepairWitnesses) -> bool {
        let has_fallen = |now: Option<u64>, before: Option<u64>| now.is_some() && now < before;
        has_fallen(self.ecc_errors[0], before.ecc_errors[0])
            || has_fallen(self.ecc_errors[1], before.ecc_errors[1])
            || has_fallen(self.energy_millijoules, before.energy_millijoules)
            || (before.has_needed_recovery && self.needs_recovery == Some(false))
    }

    /// Corrected errors are no witness here, since a card that was reset can soon have them again.
    fn disproves_reset(&self, before: &RepairWitnesses) -> bool {
        let [_, uncorrected] = before.ecc_errors;
        self.needs_recovery == Some(true)
            || (uncorrected > Some(0) && self.ecc_errors[1] >= uncorrected)
    }

    fn add_to(&self, witnesses: &mut RepairWitnesses) {
        for (known, shown) in witnesses.ecc_errors.iter_mut().zip(self.ecc_errors) {
            *known = shown.or(*known);
        }
        // The first total is kept, or the fault would have to be stored again at every poll.
        witnesses.energy_millijoules = witnesses.energy_millijoules.or(self.energy_millijoules);
        witnesses.has_needed_recovery |= self.needs_recovery == Some(true);
    }
}
