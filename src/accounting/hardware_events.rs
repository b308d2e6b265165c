//! Gives each XID, ECC error and loss to the device that it happened to.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::Inventory;
use super::run_evidence::RunEvidence;
use crate::model::{
    Device, DeviceId, GpuIndex, HardwareEvent, HardwareEventKind, RecordId, Span, UnixMs, Vendor,
    Xid,
};

/// The MIG instances that an XID names, or else its card.
pub fn devices_of(xid: &Xid, inventory: &Inventory) -> Vec<DeviceId> {
    let Some(card) = inventory.find(&xid.card.0) else { return Vec::new() };
    let is_named = |device: &&Device| {
        device.parent == Some(card.id)
            && device.instance.is_some_and(|instance| {
                xid.gpu_instance == Some(instance.gpu)
                    && xid.compute_instance.is_none_or(|id| id == instance.compute)
            })
    };
    let instances: Vec<DeviceId> =
        inventory.present().filter(is_named).map(|device| device.id).collect();
    if instances.is_empty() { vec![card.id] } else { instances }
}

/// Which cards one poll found.
pub struct CardPresence {
    /// When each card that answered was read.
    pub read_at: BTreeMap<DeviceId, UnixMs>,
    /// The cards that the driver counts, but cannot reach.
    pub lost_indexes: Vec<GpuIndex>,
    /// The driver counts no other cards than those that were read.
    pub is_complete: bool,
    /// The makes of which that is true, even if another make's driver has failed.
    pub complete_makes: Vec<Vendor>,
}

impl CardPresence {
    /// True if a card that was not read is lost, and not only late.
    fn shows_loss_of(&self, card: &Device) -> bool {
        let is_named = card.index.is_some_and(|index| self.lost_indexes.contains(&index));
        let is_make_complete = card.vendor.is_some_and(|make| self.complete_makes.contains(&make));
        card.uuid.is_some() && (is_named || self.is_complete || is_make_complete)
    }
}

/// A card stays lost until it is read again, whatever happens to the driver meanwhile.
#[derive(Debug, Default)]
pub struct LostCards {
    /// Each lost card, with the runs that already have an event for it.
    notified_runs: BTreeMap<DeviceId, BTreeSet<RecordId>>,
    last_read: BTreeMap<DeviceId, UnixMs>,
}

impl LostCards {
    pub fn ids(&self) -> impl Iterator<Item = DeviceId> {
        self.notified_runs.keys().copied()
    }

    /// None if the card has not been read since the daemon started.
    pub fn last_read(&self, card: DeviceId) -> Option<UnixMs> {
        self.last_read.get(&card).copied()
    }

    /// Gives an event for each card that is newly lost, and for each run that is given a lost one.
    ///
    /// An event belongs to the run that held the card at the event's start. It can take several
    /// polls to be sure of a loss, and the job that the loss killed is over by then. So the event
    /// starts at the card's last good reading.
    pub fn observe<'a>(
        &mut self,
        presence: &CardPresence,
        inventory: &Inventory,
        runs: impl Iterator<Item = &'a RunEvidence>,
        since_last_poll: Span,
    ) -> Vec<HardwareEvent> {
        self.last_read.extend(&presence.read_at);
        let unread: Vec<&Device> =
            inventory.cards().filter(|card| !presence.read_at.contains_key(&card.id)).collect();
        self.notified_runs.retain(|id, _| unread.iter().any(|card| card.id == *id));

        let mut events = Vec::new();
        let mut newly_lost_since = BTreeMap::new();
        for card in unread {
            if presence.shows_loss_of(card) && !self.notified_runs.contains_key(&card.id) {
                let last_read = self.last_read(card.id).unwrap_or(since_last_poll.start);
                let since = last_read.min(since_last_poll.end);
                self.notified_runs.insert(card.id, BTreeSet::new());
                newly_lost_since.insert(card.id, since);
                events.push(loss(card.id, Span::new(since, since_last_poll.end)));
            }
        }
        for run in runs {
            let held_cards =
                run.holds.iter().filter_map(|hold| Some(inventory.get(hold.device?)?.card()));
            for card in held_cards {
                let Some(notified) = self.notified_runs.get_mut(&card) else { continue };
                let start = run.start().at;
                let needs_own_event = match newly_lost_since.get(&card) {
                    Some(since) => start > *since,
                    None => run.is_open(),
                };
                if notified.insert(run.id) && needs_own_event {
                    events.push(loss(card, Span::new(start, start)));
                }
            }
        }
        events
    }
}

fn loss(device: DeviceId, between: Span) -> HardwareEvent {
    HardwareEvent { device, between, kind: HardwareEventKind::GpuLost, value: 1, count: 1 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounting::inventory::tests::cards;
    use crate::model::{CardsRead, GresConf};

    #[test]
    fn a_loss_starts_at_the_last_good_reading() {
        let mut inventory = Inventory::default();
        inventory.observe(&cards(&[("a", 0, 0)]), CardsRead::All, &GresConf::default(), UnixMs(0));
        let mut lost = LostCards::default();
        let mut poll = |now: i64, read_at, lost_indexes| {
            let presence = CardPresence {
                read_at,
                lost_indexes,
                is_complete: false,
                complete_makes: Vec::new(),
            };
            let since_last_poll = Span::new(UnixMs(now - 5000), UnixMs(now));
            lost.observe(&presence, &inventory, std::iter::empty(), since_last_poll)
        };
        assert!(poll(5000, [(DeviceId(0), UnixMs(5001))].into(), vec![]).is_empty());
        assert!(poll(10_000, [].into(), vec![]).is_empty());
        let events = poll(15_000, [].into(), vec![GpuIndex(0)]);
        assert_eq!(events, [loss(DeviceId(0), Span::new(UnixMs(5001), UnixMs(15_000)))]);
    }
}
