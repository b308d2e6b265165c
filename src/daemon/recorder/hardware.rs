//! Records what goes wrong with the cards, and keeps lost ones in the live views.

use std::collections::BTreeMap;

use super::Recorder;
use crate::accounting::hardware_events::{self, CardPresence};
use crate::gpu::{self, Round};
use crate::model::{
    Device, GpuStatus, HardwareEvent, HardwareEventKind, ReadingSource, Span, UnixMs,
};

impl Recorder {
    pub(super) fn take_events(&mut self, round: &Round, now: UnixMs) {
        let (timebase, inventory) = (self.timebase, &self.inventory);
        for xid in &round.xids {
            let between = Span::new(timebase.at(xid.after), timebase.at(xid.before));
            for device in hardware_events::devices_of(xid, inventory) {
                self.events.push(HardwareEvent {
                    device,
                    between,
                    kind: HardwareEventKind::Xid,
                    value: xid.code,
                    count: xid.count,
                });
            }
        }
        let mut read_at = BTreeMap::new();
        for card in &round.cards {
            let Some(device) = inventory.find(&card.card.identity.uuid.0) else { continue };
            let end = timebase.at(card.at);
            // The errors are those since the last good reading, which may be from an earlier child.
            let start = self.lost.last_read(device.id).unwrap_or(timebase.at(card.since));
            let between = Span::new(start.min(end), end);
            read_at.insert(device.id, between.end);
            for (uuid, kind, value) in &card.errors {
                let Some(device) = inventory.find(&uuid.0) else { continue };
                self.events.push(HardwareEvent {
                    device: device.id,
                    between,
                    kind: *kind,
                    value: *value,
                    count: 1,
                });
            }
        }
        let presence = CardPresence {
            read_at,
            lost_indexes: round.lost.iter().map(|card| card.index).collect(),
            is_complete: round.complete || round.driver_has_no_cards,
        };
        let between = Span::new(std::mem::replace(&mut self.last_round, now).min(now), now);
        self.events.extend(self.lost.observe(
            &presence,
            inventory,
            self.reconciler.tracks(),
            between,
        ));
    }

    /// A lost card can no longer say what it is, so that comes from the inventory.
    pub(super) fn statuses(&self, round: &Round) -> Vec<GpuStatus> {
        let mut statuses = gpu::statuses(round);
        let as_lost = |device: &Device| GpuStatus {
            is_lost: true,
            minor: device.minor,
            share: Some(device.share),
            memory_total: None,
            ..device.into()
        };
        for card in self.lost.ids().filter_map(|id| self.inventory.get(id)) {
            // The driver's own entry for the card has no more than an index.
            statuses.retain(|gpu| {
                !(gpu.is_lost && gpu.name.is_none() && Some(gpu.index) == card.index)
            });
            let details = card.uuid.as_ref().and_then(|uuid| round.known_details.get(uuid));
            let instances =
                self.inventory.present().filter(|device| device.parent == Some(card.id));
            statuses.push(GpuStatus {
                details: details.cloned().unwrap_or_default(),
                instances: instances.map(as_lost).collect(),
                ..as_lost(card)
            });
        }
        statuses.sort_by_key(|gpu| gpu.index);
        statuses
    }

    /// The lost cards that the driver no longer counts, and so cannot tell of.
    pub fn missing_cards(&self) -> Option<String> {
        let cards = self.inventory.missing.iter().filter_map(|id| self.inventory.get(*id));
        let names: Vec<String> = cards
            .filter_map(|card| Some(format!("GPU {} ({})", card.label(), card.uuid.as_ref()?.0)))
            .collect();
        let verb = match names.len() {
            0 => return None,
            1 => "is",
            _ => "are",
        };
        let listed = self.inventory.cards().count();
        let shown = listed.saturating_sub(self.inventory.missing.len());
        Some(format!(
            "{} {verb} lost: gres.conf lists {listed} GPUs, and the driver shows {shown}. \
             Look for an XID in `dmesg` and drain the node, or correct gres.conf",
            names.join(" and ")
        ))
    }

    /// Each source of readings that is plainly wrong, with the cards on which it is.
    pub fn wrong_sources(&self) -> Vec<String> {
        let fault = |source: &ReadingSource| {
            let cards = self.gpus.iter().filter(|gpu| gpu.details.agreement.wrong.contains(source));
            let indexes: Vec<String> = cards.map(GpuStatus::label).collect();
            (!indexes.is_empty()).then(|| format!("GPU {}: {}", indexes.join(","), source.fault()))
        };
        ReadingSource::ALL.iter().filter_map(fault).collect()
    }
}
