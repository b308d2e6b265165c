//! Follows each fault of a node's hardware, from its first sign until something shows that it has
//! gone. A poll that says nothing about a card changes nothing.

mod absence;
mod events;
mod slowdown;
mod states;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::inventory::Inventory;
use crate::model::fault::{Fault, FaultDoubt, FaultEnding, FaultKind, FaultSite};
use crate::model::hardware::{HardwareState, InfinibandPort};
use crate::model::health::ProblemId;
use crate::model::{BootMs, CardReading, Device, GpuUuid, HardwareEvent, UnixMs};
use absence::Sightings;
pub use slowdown::SlowdownLimits;
use slowdown::SlowdownMeter;

/// All that one poll has shown.
pub struct Poll<'a> {
    pub now: UnixMs,
    pub since_boot: BootMs,
    /// It has been updated with this poll.
    pub inventory: &'a Inventory,
    pub cards: &'a [CardReading],
    /// Every card that the drivers count was read.
    pub is_complete: bool,
    /// The cards that a driver counts and cannot reach.
    pub lost: Vec<FaultSite>,
    pub events: &'a [HardwareEvent],
    pub hardware: &'a HashMap<GpuUuid, HardwareState>,
    pub infiniband: &'a [InfinibandPort],
    pub slowdown_limits: SlowdownLimits,
}

impl Poll<'_> {
    /// Returns each card that was read, with its reading.
    fn read_cards(&self) -> impl Iterator<Item = (&Device, &CardReading)> {
        self.cards.iter().filter_map(|reading| {
            Some((self.inventory.find(&reading.card.identity.uuid.0)?, reading))
        })
    }

    fn hardware_of(&self, reading: &CardReading) -> Option<&HardwareState> {
        self.hardware.get(&reading.card.identity.uuid)
    }
}

#[derive(Debug, Default)]
pub struct FaultTracker {
    /// The open faults, and those whose end is not stored yet.
    faults: Vec<Fault>,
    /// What the store has of the open faults.
    stored: Vec<Fault>,
    /// This makes the ids of this node's faults differ from those of other nodes.
    epoch_token: String,
    boot_id: String,
    is_released: bool,
    sightings: Sightings,
    slowdowns: BTreeMap<GpuUuid, SlowdownMeter>,
}

impl FaultTracker {
    /// Takes over the open faults of an earlier daemon. Any of them may have been repaired since.
    pub fn start(stored: Vec<Fault>, epoch_token: String, boot_id: String, now: UnixMs) -> Self {
        let mut faults = stored.clone();
        for fault in &mut faults {
            if fault.kind.is_event() && fault.witnesses.boot_id != boot_id {
                fault.end(FaultEnding::Reboot, now);
            } else {
                fault.doubt.get_or_insert(FaultDoubt::DaemonRestarted);
            }
        }
        Self { faults, stored, epoch_token, boot_id, ..Self::default() }
    }

    /// Goes on from `earlier` with the faults as the store has them, after their dates or the
    /// node's name have changed. The cards were watched all the while, so no doubt arises.
    pub fn continue_from(&mut self, earlier: Self) {
        *self = Self {
            faults: self.stored.clone(),
            stored: std::mem::take(&mut self.stored),
            epoch_token: std::mem::take(&mut self.epoch_token),
            ..earlier
        };
    }

    pub fn open_faults(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|fault| fault.is_open())
    }

    pub fn unstored(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|fault| !self.stored.contains(fault))
    }

    pub fn mark_stored(&mut self) {
        self.faults.retain(Fault::is_open);
        self.stored.clone_from(&self.faults);
    }

    /// Takes how many occurrences of each fault are acknowledged. Returns true if any of that is
    /// new. An id that names no open fault is ignored.
    pub fn acknowledge(&mut self, acknowledged: &[(ProblemId, i64)]) -> bool {
        let mut is_new = false;
        for (id, occurrences) in acknowledged {
            for fault in self.faults.iter_mut().filter(|fault| fault.id == *id) {
                let covered = fault.occurrences.min(*occurrences);
                is_new |= covered > fault.acknowledged;
                fault.acknowledged = fault.acknowledged.max(covered);
            }
        }
        is_new
    }

    /// While the GPUs are released, an admin may reset, repartition or remove any of them.
    pub fn set_released(&mut self, is_released: bool) {
        self.is_released = is_released;
        if is_released {
            self.sightings = Sightings::default();
            for fault in self.faults.iter_mut().filter(|fault| fault.is_open()) {
                fault.doubt = Some(FaultDoubt::GpusReleased);
            }
        }
    }

    pub fn observe(&mut self, poll: &Poll) {
        if self.is_released {
            return;
        }
        self.follow_inventory(poll);
        // Repairs come before new events, so that an event after a reset is not taken for repaired.
        self.end_repaired_events(poll);
        self.add_events(poll);
        self.follow_absences(poll);
        self.follow_states(poll);
        self.follow_slowdowns(poll);
    }

    /// Ends the faults of cards that have left the node, and updates the index of the others.
    fn follow_inventory(&mut self, poll: &Poll) {
        for fault in self.faults.iter_mut().filter(|fault| fault.is_open()) {
            let Some(uuid) = &fault.site.uuid else { continue };
            match poll.inventory.find(&uuid.0) {
                Some(card) => fault.site = card.into(),
                None => fault.end(FaultEnding::Removed, poll.now),
            }
        }
    }

    fn open_at(&mut self, site: &FaultSite) -> impl Iterator<Item = &mut Fault> {
        self.faults.iter_mut().filter(|fault| fault.is_open() && fault.site.is_same(site))
    }

    fn find(&self, kind: FaultKind, site: &FaultSite) -> Option<&Fault> {
        self.open_faults().find(|fault| fault.kind == kind && fault.site.is_same(site))
    }

    /// Returns the open fault of this kind, which is no longer in doubt. A new one has no
    /// occurrences yet.
    fn confirm(
        &mut self,
        kind: FaultKind,
        xid: Option<i64>,
        site: &FaultSite,
        since: UnixMs,
    ) -> &mut Fault {
        let is_wanted = |fault: &Fault| {
            fault.is_open() && fault.kind == kind && fault.xid == xid && fault.site.is_same(site)
        };
        let position = self.faults.iter().position(is_wanted).unwrap_or(self.faults.len());
        if position == self.faults.len() {
            let id = self.new_id(since);
            let mut fault =
                Fault { xid, occurrences: 0, ..Fault::new(id, kind, site.clone(), since) };
            fault.witnesses.boot_id.clone_from(&self.boot_id);
            self.faults.push(fault);
        }
        let fault = &mut self.faults[position];
        fault.doubt = None;
        fault
    }

    fn confirm_state(&mut self, kind: FaultKind, site: &FaultSite, since: UnixMs) -> &mut Fault {
        let fault = self.confirm(kind, None, site, since);
        fault.occurrences = 1;
        fault
    }

    fn end(&mut self, kind: FaultKind, site: &FaultSite, ending: FaultEnding, now: UnixMs) {
        for fault in self.open_at(site).filter(|fault| fault.kind == kind) {
            fault.end(ending, now);
        }
    }

    /// Several faults can begin in one millisecond, so a number tells them apart.
    fn new_id(&self, since: UnixMs) -> ProblemId {
        let taken: BTreeSet<ProblemId> = self.faults.iter().map(|fault| fault.id).collect();
        let mut number = 0;
        loop {
            let id = ProblemId::of(&[&self.epoch_token, &since.to_string(), &number.to_string()]);
            if !taken.contains(&id) {
                return id;
            }
            number += 1;
        }
    }
}
