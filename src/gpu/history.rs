//! What is remembered of each card from one child process to the next.

use std::collections::HashMap;

use super::Round;
use super::ecc::EccCounters;
use super::hardware::{HardwareHistory, HardwareReading};
use crate::model::{CardDetails, CardReading, GpuUuid};
use crate::sys::clock;

#[derive(Default)]
pub struct CardHistory {
    /// Only the details that stay true when a card is lost: its address, driver and XIDs.
    details: HashMap<GpuUuid, CardDetails>,
    ecc: HashMap<GpuUuid, EccCounters>,
    hardware: HashMap<GpuUuid, HardwareHistory>,
}

impl CardHistory {
    /// Fills in the ECC errors since the card was last read, by this child or an earlier one.
    pub fn add_ecc_errors(
        &mut self,
        reading: &mut CardReading,
        instance_totals: &[(GpuUuid, Option<u64>)],
    ) {
        let uuid = &reading.card.identity.uuid;
        let counters = self.ecc.entry(uuid.clone()).or_default();
        reading.errors = counters.new_errors(uuid, reading.details.ecc_errors, instance_totals);
    }

    /// Errors from a time in which sgpu had let go of the GPUs cannot be given to any job.
    pub fn forget_ecc_totals(&mut self) {
        self.ecc.clear();
    }

    pub fn add_hardware(&mut self, card: GpuUuid, reading: &HardwareReading) {
        self.hardware.entry(card).or_default().observe(clock::boot(), reading);
    }

    /// An admin may reset the GPUs once sgpu has let go of them.
    pub fn forget_hardware_states(&mut self) {
        self.hardware.values_mut().for_each(HardwareHistory::forget_state);
    }

    /// Gives a round the newest state of each card's hardware.
    pub fn add_hardware_states(&self, round: &mut Round) {
        let now = clock::boot();
        let states = self.hardware.iter();
        round
            .hardware
            .extend(states.filter_map(|(card, known)| Some((card.clone(), known.state(now)?))));
    }

    /// Remembers a round's XIDs, and gives each card in it all its XIDs so far.
    pub fn add_xids(&mut self, round: &mut Round) {
        round.xids.sort_by_key(|xid| xid.before);
        for xid in &round.xids {
            let known = self.details.entry(xid.card.clone()).or_default();
            known.last_xid = Some(xid.code);
            known.xids.insert(xid.code, clock::wall());
            *known.xid_counts.entry(xid.code).or_default() += u64::from(xid.count);
        }
        for CardReading { card, details, .. } in &mut round.cards {
            let known = self.details.entry(card.identity.uuid.clone()).or_default();
            known.pci_bus_id.clone_from(&details.pci_bus_id);
            known.driver.clone_from(&details.driver);
            if known.xids.is_empty() {
                known.last_xid = details.last_xid;
            }
            details.last_xid = known.last_xid;
            details.xids.clone_from(&known.xids);
            details.xid_counts.clone_from(&known.xid_counts);
        }
        round.known_details.clone_from(&self.details);
    }
}
