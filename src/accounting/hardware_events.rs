//! Gives each XID, ECC error and loss to the device that it happened to.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::Inventory;
use super::run_evidence::RunEvidence;
use crate::model::{
    Device, DeviceId, GpuIndex, HardwareEvent, HardwareEventKind, RecordId, Span, Xid,
};

/// The MIG instances that an XID names, or else its card.
pub fn devices_of(xid: &Xid, inventory: &Inventory) -> Vec<DeviceId> {
    let Some(card) = inventory.find(&xid.card.0) else { return Vec::new() };
    let is_named = |device: &&Device| {
        device.parent == Some(card.id)
            && device.instance.is_some_and(|place| {
                xid.gpu_instance == Some(place.gpu)
                    && xid.compute_instance.is_none_or(|id| id == place.compute)
            })
    };
    let instances: Vec<DeviceId> =
        inventory.present().filter(is_named).map(|device| device.id).collect();
    if instances.is_empty() { vec![card.id] } else { instances }
}

/// What one poll shows of which cards are there.
pub struct RollCall {
    pub read: Vec<DeviceId>,
    pub lost_indexes: Vec<GpuIndex>,
    /// The driver counts no other cards than those that were read.
    pub is_complete: bool,
}

/// A card stays lost until it is read again, whatever becomes of the driver meanwhile.
#[derive(Debug, Default)]
pub struct LostCards {
    /// Each with the runs that have been told of it.
    cards: BTreeMap<DeviceId, BTreeSet<RecordId>>,
}

impl LostCards {
    pub fn ids(&self) -> impl Iterator<Item = DeviceId> {
        self.cards.keys().copied()
    }

    /// Gives an event for each card that is newly lost, and for each run that is given a lost one.
    /// `between` is the time since the poll before.
    pub fn observe<'a>(
        &mut self,
        roll_call: &RollCall,
        inventory: &Inventory,
        tracks: impl Iterator<Item = &'a RunEvidence>,
        between: Span,
    ) -> Vec<HardwareEvent> {
        let unread: Vec<&Device> =
            inventory.cards().filter(|card| !roll_call.read.contains(&card.id)).collect();
        self.cards.retain(|id, _| unread.iter().any(|card| card.id == *id));
        let mut events = Vec::new();
        let loss = |device, between| HardwareEvent {
            device,
            between,
            kind: HardwareEventKind::GpuLost,
            value: 1,
            count: 1,
        };
        for card in unread.iter().filter(|card| card.uuid.is_some()) {
            let is_named = card.index.is_some_and(|index| roll_call.lost_indexes.contains(&index));
            if (is_named || roll_call.is_complete) && !self.cards.contains_key(&card.id) {
                self.cards.insert(card.id, BTreeSet::new());
                events.push(loss(card.id, between));
            }
        }
        let newly_lost: Vec<DeviceId> = events.iter().map(|event| event.device).collect();
        for track in tracks.filter(|track| track.is_open()) {
            let held =
                track.holds.iter().filter_map(|hold| Some(inventory.get(hold.device?)?.card()));
            for card in held {
                let is_news = self.cards.get_mut(&card).is_some_and(|told| told.insert(track.id));
                let start = track.start().at;
                let has_event = newly_lost.contains(&card) && start <= between.start;
                if is_news && !has_event {
                    events.push(loss(card, Span::new(start, start)));
                }
            }
        }
        events
    }
}
