//! Records what goes wrong with the cards, and keeps lost ones in the live views.

use super::Recorder;
use crate::accounting::faults::{Poll, SlowdownLimits};
use crate::accounting::hardware_events::{self, CardPresence};
use crate::gpu::{self, Round};
use crate::model::fault::FaultSite;
use crate::model::{
    Device, GpuStatus, HardwareEvent, HardwareEventKind, ReadingSource, Span, UnixMs,
};

impl Recorder {
    pub(super) fn record_hardware_events(&mut self, round: &Round, now: UnixMs) {
        let first_new = self.events.len();
        self.record_xids(round);
        // This comes before the losses, which also note when each card was last read.
        self.record_ecc_errors(round);
        self.record_losses(round, now);
        self.follow_faults(round, first_new, now);
    }

    /// The events from `first_new` on are this round's.
    fn follow_faults(&mut self, round: &Round, first_new: usize, now: UnixMs) {
        let lost = round.lost.iter().filter(|card| card.is_certain).map(|card| FaultSite {
            uuid: card.uuid.clone(),
            index: Some(card.index),
            vendor: Some(card.vendor),
            // This counts only for a card that was never read.
            is_outside_slurm: !self.gres.may_use(card.vendor)
                || self.inventory.has_read_every_listed_gpu(&self.gres),
            ..FaultSite::default()
        });
        let limits = self.config.findings.of(None);
        self.faults.observe(&Poll {
            now,
            since_boot: self.timebase.boot_time_of(now),
            inventory: &self.inventory,
            cards: &round.cards,
            is_complete: round.complete,
            lost: lost.collect(),
            events: &self.events[first_new..],
            hardware: &round.hardware,
            infiniband: &round.infiniband,
            slowdown_limits: SlowdownLimits {
                period: limits.least_time,
                percent: limits.throttled_percent,
            },
        });
    }

    fn record_xids(&mut self, round: &Round) {
        for xid in &round.xids {
            let between = Span::new(self.timebase.at(xid.after), self.timebase.at(xid.before));
            for device in hardware_events::devices_of(xid, &self.inventory) {
                self.events.push(HardwareEvent {
                    device,
                    between,
                    kind: HardwareEventKind::Xid,
                    value: xid.code,
                    count: xid.count,
                });
            }
        }
    }

    fn record_ecc_errors(&mut self, round: &Round) {
        for reading in &round.cards {
            let Some(card) = self.inventory.find(&reading.card.identity.uuid.0) else { continue };
            // The errors are those since the last good reading, which may be from an earlier child.
            let start = self.lost.last_read(card.id).unwrap_or(self.timebase.at(reading.since));
            let end = self.timebase.at(reading.at);
            for (uuid, kind, value) in &reading.errors {
                let Some(device) = self.inventory.find(&uuid.0) else { continue };
                self.events.push(HardwareEvent {
                    device: device.id,
                    between: Span::new(start.min(end), end),
                    kind: *kind,
                    value: *value,
                    count: 1,
                });
            }
        }
    }

    fn record_losses(&mut self, round: &Round, now: UnixMs) {
        let read_at = round.cards.iter().filter_map(|reading| {
            let card = self.inventory.find(&reading.card.identity.uuid.0)?;
            Some((card.id, self.timebase.at(reading.at)))
        });
        let presence = CardPresence {
            read_at: read_at.collect(),
            lost_indexes: round.lost.iter().map(|card| card.index).collect(),
            is_complete: round.complete || round.driver_has_no_cards,
            complete_makes: round.complete_makes.clone(),
        };
        let since_last_poll = Span::new(self.last_round_at.min(now), now);
        self.last_round_at = now;
        let runs = self.reconciler.runs();
        self.events.extend(self.lost.observe(&presence, &self.inventory, runs, since_last_poll));
    }

    /// The driver can no longer describe a lost card, so its description comes from the inventory.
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

    /// Describes the lost cards that the driver no longer even counts.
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
        let lost = self.inventory.missing.iter().filter_map(|id| self.inventory.get(*id));
        let hint = lost.filter_map(|card| card.vendor).next()?.kernel_log_hint();
        let listed = self.inventory.cards().count();
        let shown = listed.saturating_sub(self.inventory.missing.len());
        Some(format!(
            "{} {verb} lost: gres.conf lists {listed} GPUs, and the driver shows {shown}. \
             Look for {hint} and drain the node, or correct gres.conf",
            names.join(" and ")
        ))
    }

    /// Describes each source of readings that was found wrong, and names the cards.
    pub fn wrong_sources(&self) -> Vec<String> {
        let fault = |source: &ReadingSource| {
            let cards = self.gpus.iter().filter(|gpu| gpu.details.agreement.wrong.contains(source));
            let indexes: Vec<String> = cards.map(GpuStatus::label).collect();
            if indexes.is_empty() {
                return None;
            }
            Some(format!("GPU {}: {}", indexes.join(","), source.fault()))
        };
        ReadingSource::ALL.iter().filter_map(fault).collect()
    }
}
