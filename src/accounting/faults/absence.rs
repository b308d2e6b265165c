//! Tells apart the reasons why a card gives no readings. Only a loss can drain a node, so a card
//! counts as lost only if it cannot be one that is still starting or was taken out on purpose.

use std::collections::BTreeMap;

use super::{FaultTracker, Poll};
use crate::model::fault::{FaultEnding, FaultKind, FaultSite};
use crate::model::{BootMs, Device, DeviceId, Millis};

/// For this long after a boot, the driver and its cards may still be appearing.
const BOOT_GRACE: BootMs = BootMs(180_000);
/// A card that has been read, and then gives no reading for this long, is unreadable.
const MAX_UNREAD: Millis = Millis::seconds(30);
/// A driver may take this long to open its cards.
const MAX_OPENING: Millis = Millis::seconds(120);

/// What the daemon has seen since it last opened the GPUs.
#[derive(Debug, Default)]
pub(super) struct Sightings {
    first_poll: Option<BootMs>,
    last_complete_poll: Option<BootMs>,
    last_read: BTreeMap<DeviceId, BootMs>,
}

impl FaultTracker {
    pub(super) fn follow_absences(&mut self, poll: &Poll) {
        self.sightings.first_poll.get_or_insert(poll.since_boot);
        if poll.is_complete {
            self.sightings.last_complete_poll = Some(poll.since_boot);
        }
        for (card, _) in poll.read_cards() {
            self.sightings.last_read.insert(card.id, poll.since_boot);
        }
        self.end_absences(poll);

        let is_read = |card: &&Device| poll.read_cards().any(|(read, _)| read.id == card.id);
        let unread: Vec<&Device> =
            poll.inventory.cards().filter(|card| card.uuid.is_some() && !is_read(card)).collect();
        for card in &unread {
            self.note_unread_card(card, poll);
        }
        for lost in &poll.lost {
            let is_known = lost.uuid.is_some() || unread.iter().any(|card| is_named(lost, card));
            if !is_known && poll.since_boot >= BOOT_GRACE {
                // gres.conf may have changed since the fault began.
                self.confirm_state(FaultKind::Lost, lost, poll.now).site = lost.clone();
            }
        }
        self.follow_unknown_cards(poll);
    }

    fn end_absences(&mut self, poll: &Poll) {
        for fault in &mut self.faults {
            let site = &fault.site;
            let is_back = match (&site.uuid, site.index) {
                (Some(uuid), _) => poll.cards.iter().any(|read| read.card.identity.uuid == *uuid),
                (None, Some(index)) => {
                    poll.is_complete || poll.cards.iter().any(|read| read.index == index)
                }
                (None, None) => false,
            };
            if fault.is_open() && fault.kind.is_absence() && is_back {
                fault.end(FaultEnding::Recovered, poll.now);
            }
        }
    }

    fn note_unread_card(&mut self, card: &Device, poll: &Poll) {
        let site = FaultSite::from(card);
        let last_read = self.sightings.last_read.get(&card.id).copied();
        let unread_for =
            poll.since_boot - last_read.or(self.sightings.first_poll).unwrap_or(poll.since_boot);
        let since = poll.now - unread_for;
        let is_reported_lost = poll.lost.iter().any(|lost| is_named(lost, card));
        let is_missing = poll.inventory.missing.contains(&card.id);
        let was_read = last_read.is_some();
        if !was_read && poll.since_boot < BOOT_GRACE {
            return;
        }
        // The daemon keeps its cards open, so one that it was reading was not removed on purpose.
        if is_reported_lost || (is_missing && was_read) {
            self.end(FaultKind::Missing, &site, FaultEnding::Lost, poll.now);
            self.end(FaultKind::Unreadable, &site, FaultEnding::Lost, poll.now);
            self.confirm_state(FaultKind::Lost, &site, since);
            return;
        }
        let kind = if is_missing { FaultKind::Missing } else { FaultKind::Unreadable };
        let has_lasted = unread_for >= if was_read { MAX_UNREAD } else { MAX_OPENING };
        // If no card at all has been read, the fault is the node's and not each card's.
        let is_own_fault = !self.sightings.last_read.is_empty();
        let has_other_absence =
            self.open_at(&site).any(|fault| fault.kind.is_absence() && fault.kind != kind);
        if (is_missing || (has_lasted && is_own_fault)) && !has_other_absence {
            self.confirm_state(kind, &site, since);
        }
    }

    /// Follows the cards that have never been read, and that can therefore not be named.
    fn follow_unknown_cards(&mut self, poll: &Poll) {
        let node = FaultSite::default();
        let has_booted = poll.since_boot >= BOOT_GRACE;
        if poll.is_complete {
            self.end(FaultKind::Unreadable, &node, FaultEnding::Recovered, poll.now);
            let listed = poll.inventory.cards().count();
            let unknown = poll.inventory.cards().filter(|card| card.uuid.is_none()).count();
            if unknown == 0 {
                self.end(FaultKind::Missing, &node, FaultEnding::Recovered, poll.now);
            } else if has_booted {
                self.confirm_state(FaultKind::Missing, &node, poll.now).detail =
                    Some(format!("{unknown} of the {listed} GPUs"));
            }
            return;
        }
        let Sightings { first_poll, last_complete_poll, .. } = self.sightings;
        let unread_for =
            poll.since_boot - last_complete_poll.or(first_poll).unwrap_or(poll.since_boot);
        let is_explained =
            self.open_faults().any(|fault| fault.kind.is_absence() && fault.site.index.is_some());
        let has_cards = poll.inventory.cards().next().is_some();
        if has_booted && has_cards && unread_for >= MAX_OPENING && !is_explained {
            self.confirm_state(FaultKind::Unreadable, &node, poll.now - unread_for);
        }
    }
}

/// The driver has no UUID for a card that was lost before the driver was opened.
fn is_named(lost: &FaultSite, card: &Device) -> bool {
    if lost.uuid.is_some() { lost.uuid == card.uuid } else { lost.index == card.index }
}
