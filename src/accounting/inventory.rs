//! Which devices a node has, over time.

use std::collections::BTreeSet;

use crate::model::{
    CardReading, CardsRead, Device, DeviceId, DeviceIdentity, GresConf, Share, SlurmGpu, Span,
    UnixMs,
};

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// Every device that the node has had. A device's id is its position in this list.
    pub devices: Vec<Device>,
    /// The cards that the driver has stopped counting. Another may have taken their index.
    pub missing: Vec<DeviceId>,
}

impl Inventory {
    pub fn present(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.is_present())
    }

    pub fn cards(&self) -> impl Iterator<Item = &Device> {
        self.present().filter(|device| device.parent.is_none())
    }

    /// False if the driver's order is unknown, because a card is missing or has never been read.
    pub fn has_all_indexes(&self) -> bool {
        let indexes: BTreeSet<_> = self.cards().filter_map(|card| card.index).collect();
        self.missing.is_empty() && indexes.len() == self.cards().count()
    }

    pub fn get(&self, id: DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == id)
    }

    pub fn find(&self, uuid: &str) -> Option<&Device> {
        self.present()
            .find(|device| device.uuid.as_ref().is_some_and(|device_uuid| device_uuid.0 == uuid))
    }

    fn add(&mut self, parent: Option<DeviceId>, since: UnixMs) -> &mut Device {
        self.devices.push_mut(Device {
            id: DeviceId(self.devices.len() as i64),
            uuid: None,
            parent,
            instance: None,
            index: None,
            minor: None,
            model: None,
            memory: None,
            share: Share::WHOLE,
            managed: true,
            present: Span::new(since, UnixMs::NEVER),
        })
    }

    /// Returns since when a new card counts as present. The first cards that are found count from
    /// the node's first record, even if that is of a job that began before sgpu was installed.
    fn arrival_time(&self, now: UnixMs) -> UnixMs {
        if self.devices.iter().all(|device| device.uuid.is_none()) { UnixMs::EPOCH } else { now }
    }

    /// Adds placeholders for the cards that Slurm lists and the driver has not shown, since they are
    /// capacity too.
    pub fn add_placeholders(&mut self, conf: &GresConf, now: UnixMs) {
        let since = self.arrival_time(now);
        for card in listed_cards(conf).into_iter().skip(self.cards().count()) {
            self.add(None, since).model.clone_from(&card.kind);
        }
    }

    /// Applies one round of readings. A card counts as missing only after a round that read all cards.
    pub fn observe(
        &mut self,
        readings: &[CardReading],
        cards_read: CardsRead,
        conf: &GresConf,
        now: UnixMs,
    ) {
        let since = self.arrival_time(now);
        let mut seen = Vec::new();
        for reading in readings {
            let card = self.add_or_update(&reading.card.identity, None, since, reading);
            seen.push(card);
            let Some(instances) = &reading.instances else { continue };
            let ids: Vec<DeviceId> = instances
                .iter()
                .map(|instance| self.add_or_update(&instance.identity, Some(card), now, reading))
                .collect();
            self.mark_removed(now, |device| {
                device.parent == Some(card) && !ids.contains(&device.id)
            });
        }
        self.missing.retain(|id| !seen.contains(id));
        if cards_read == CardsRead::All {
            self.update_missing(&seen, readings, conf, now);
        }
    }

    /// Handles the cards that a complete round of readings did not show.
    fn update_missing(
        &mut self,
        seen: &[DeviceId],
        readings: &[CardReading],
        conf: &GresConf,
        now: UnixMs,
    ) {
        // A card that fell off the bus is still capacity for as long as Slurm lists it.
        let missing: Vec<DeviceId> =
            self.cards().map(|card| card.id).filter(|id| !seen.contains(id)).collect();
        let spare_slots = listed_cards(conf).len().saturating_sub(seen.len());
        self.mark_removed(now, |device| {
            missing.iter().skip(spare_slots).any(|id| device.card() == *id)
        });
        for device in self
            .devices
            .iter_mut()
            .filter(|device| device.is_present() && missing.contains(&device.card()))
        {
            // Another card may now have the missing card's device file.
            if readings.iter().any(|reading| reading.minor == device.minor) {
                device.minor = None;
            }
        }
        self.missing = missing.into_iter().take(spare_slots).collect();
    }

    fn add_or_update(
        &mut self,
        identity: &DeviceIdentity,
        parent: Option<DeviceId>,
        since: UnixMs,
        card: &CardReading,
    ) -> DeviceId {
        let placeholder = self.cards().find(|device| parent.is_none() && device.uuid.is_none());
        let known = self.find(&identity.uuid.0).or(placeholder).map(|device| device.id);
        let device = match self.devices.iter().position(|device| Some(device.id) == known) {
            Some(position) => &mut self.devices[position],
            None => self.add(parent, since),
        };
        device.uuid = Some(identity.uuid.clone());
        device.model = identity.model.clone().or(device.model.take());
        device.memory = identity.memory.or(device.memory);
        device.instance = identity.instance;
        device.share = identity.share;
        device.index = Some(card.index);
        device.minor = card.minor;
        device.id
    }

    fn mark_removed(&mut self, now: UnixMs, is_gone: impl Fn(&Device) -> bool) {
        for device in
            self.devices.iter_mut().filter(|device| device.is_present() && is_gone(device))
        {
            device.present.end = now;
        }
    }

    /// Marks the cards that gres.conf leaves out.
    pub fn mark_managed(&mut self, conf: &GresConf) {
        let is_listed_by_file =
            !conf.gpus.is_empty() && conf.gpus.iter().all(|gpu| gpu.minor.is_some());
        for device in self.devices.iter_mut().filter(|device| device.is_present()) {
            device.managed = !is_listed_by_file
                || device.minor.is_none()
                || conf.gpus.iter().any(|gpu| gpu.minor == device.minor);
        }
    }
}

/// Returns one entry of gres.conf for each card. MIG instances with no file are left out, since
/// they do not say how many cards they are on.
fn listed_cards(conf: &GresConf) -> Vec<&SlurmGpu> {
    let mut cards: Vec<&SlurmGpu> = Vec::new();
    for gpu in &conf.gpus {
        let is_new = match gpu.minor {
            Some(_) => cards.iter().all(|card| card.minor != gpu.minor),
            None => gpu.kind.as_deref().and_then(Share::of_mig_type).is_none(),
        };
        if is_new {
            cards.push(gpu);
        }
    }
    cards
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::model::{BootMs, DeviceReading, GpuIndex, GpuUuid, MigInstance, Minor};

    fn device(uuid: String, instance: Option<MigInstance>, share: Share) -> DeviceReading {
        let model = Some("NVIDIA H100".into());
        DeviceReading::empty(DeviceIdentity {
            uuid: GpuUuid(uuid),
            model,
            memory: None,
            instance,
            share,
        })
    }

    /// Cards in index order, each as its name, its minor and its number of MIG instances.
    pub fn cards(cards: &[(&str, u32, u32)]) -> Vec<CardReading> {
        let card = |(index, (name, minor, instances)): (usize, &(&str, u32, u32))| CardReading {
            details: Default::default(),
            has_gpm: false,
            gauges: Default::default(),
            since: BootMs(0),
            at: BootMs(0),
            index: GpuIndex(index as u32),
            minor: Some(Minor(*minor)),
            card: device(format!("GPU-{name}"), None, Share::WHOLE),
            instances: Some(
                (0..*instances)
                    .map(|n| {
                        let instance = MigInstance { gpu: n + 1, compute: 0 };
                        device(
                            format!("MIG-{name}{n}"),
                            Some(instance),
                            Share::WHOLE.part(3, 7).unwrap(),
                        )
                    })
                    .collect(),
            ),
            errors: Vec::new(),
        };
        cards.iter().enumerate().map(card).collect()
    }

    #[test]
    fn a_node_has_as_many_cards_as_it_has_slots_whatever_the_driver_does() {
        let conf = GresConf { gpus: vec![SlurmGpu::default(); 2], ..GresConf::default() };
        let mut inventory = Inventory::default();
        inventory.add_placeholders(&conf, UnixMs(1));
        assert_eq!(inventory.cards().count(), 2);
        for (case, seen, expected) in [
            ("the driver loads", vec![("a", 0, 0), ("b", 1, 0)], "GPU-a GPU-b"),
            ("one falls off the bus", vec![("b", 1, 0)], "GPU-a GPU-b"),
            ("it is replaced", vec![("c", 0, 0), ("b", 1, 0)], "GPU-b GPU-c"),
            ("one is split", vec![("c", 0, 0), ("b", 1, 2)], "GPU-b GPU-c MIG-b0 MIG-b1"),
            ("and joined again", vec![("c", 0, 0), ("b", 1, 0)], "GPU-b GPU-c"),
        ] {
            inventory.observe(&cards(&seen), CardsRead::All, &conf, UnixMs(2));
            let present: Vec<_> =
                inventory.present().map(|device| device.uuid.clone().unwrap().0).collect();
            assert_eq!(present.join(" "), expected, "{case}");
        }
    }
}
