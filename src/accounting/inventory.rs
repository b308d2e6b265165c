//! Which devices a node has, over time.

use std::collections::{BTreeMap, BTreeSet};

use super::gpu_types;
use crate::model::{
    CardNumber, CardReading, CardsRead, Device, DeviceFile, DeviceId, DeviceIdentity, GresConf,
    Share, SlurmGpu, Span, UnixMs, Vendor,
};

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// Every device that the node has had. A device's id is its position in this list.
    pub devices: Vec<Device>,
    /// The cards that the driver has stopped counting. Another may have taken their index.
    pub missing: Vec<DeviceId>,
    /// The number of each AMD card that has been read since the daemon started.
    pub card_numbers: BTreeMap<DeviceId, CardNumber>,
}

fn has_amd_partitions(card: &CardReading) -> bool {
    card.vendor == Vendor::Amd && card.instances.as_ref().is_some_and(|all| !all.is_empty())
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
            vendor: None,
            minor: None,
            model: None,
            gpu_type: None,
            memory: None,
            share: Share::WHOLE,
            has_shared_power: false,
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
        for card in listed_cards(conf).into_iter().skip(self.filled_entries(conf, self.cards())) {
            self.add(None, since).model.clone_from(&card.kind);
        }
    }

    /// Returns how many of the entries of [`listed_cards`] these cards account for. Slurm lists an
    /// AMD card's partitions as it lists cards, and does not list a make that it does not use.
    fn filled_entries<'a>(
        &self,
        conf: &GresConf,
        cards: impl Iterator<Item = &'a Device>,
    ) -> usize {
        let entries = |card: &Device| match card.vendor {
            Some(vendor) if !conf.may_use(vendor) => 0,
            Some(Vendor::Amd) => {
                self.present().filter(|device| device.parent == Some(card.id)).count().max(1)
            }
            Some(Vendor::Nvidia) | None => 1,
        };
        cards.map(entries).sum()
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
            let card = self.add_or_update(&reading.card.identity, None, since, reading, conf);
            seen.push(card);
            self.card_numbers.extend(reading.card_number.map(|number| (card, number)));
            let Some(instances) = &reading.instances else { continue };
            let ids: Vec<DeviceId> = instances
                .iter()
                .map(|instance| {
                    self.add_or_update(&instance.identity, Some(card), now, reading, conf)
                })
                .collect();
            self.mark_removed(now, |device| {
                device.parent == Some(card) && !ids.contains(&device.id)
            });
        }
        self.missing.retain(|id| !seen.contains(id));
        match cards_read {
            CardsRead::All => self.update_missing(&seen, readings, conf, now),
            CardsRead::AllOf(make) => {
                // The other make's cards stay as they are.
                let others = self.cards().filter(|card| card.vendor.is_some_and(|own| own != make));
                seen.extend(others.map(|card| card.id));
                self.update_missing(&seen, readings, conf, now);
            }
            CardsRead::OnlySome => {}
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
        let seen_cards = self.cards().filter(|card| seen.contains(&card.id));
        let filled = self.filled_entries(conf, seen_cards);
        let spare_slots = listed_cards(conf).len().saturating_sub(filled);
        let is_surplus =
            |device: &Device| missing.iter().skip(spare_slots).any(|id| device.card() == *id);
        if readings.iter().any(has_amd_partitions) {
            // These placeholders stood for partitions, so they never were cards.
            for device in self.devices.iter_mut().filter(|device| device.uuid.is_none()) {
                if is_surplus(device) {
                    device.present.end = device.present.start;
                }
            }
        }
        self.mark_removed(now, is_surplus);
        for device in self
            .devices
            .iter_mut()
            .filter(|device| device.is_present() && missing.contains(&device.card()))
        {
            // Another card may now have the missing card's device file.
            let file = |reading: &CardReading| DeviceFile::of(Some(reading.vendor), reading.minor);
            if readings.iter().any(|reading| file(reading) == device.file()) {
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
        conf: &GresConf,
    ) -> DeviceId {
        let may_be_listed = parent.is_none() && conf.may_use(card.vendor);
        let placeholder = self.cards().find(|device| may_be_listed && device.uuid.is_none());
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
        device.vendor = Some(card.vendor);
        device.minor = identity.own_minor.or(card.minor);
        device.has_shared_power = card.has_shared_power;
        device.id
    }

    fn mark_removed(&mut self, now: UnixMs, is_gone: impl Fn(&Device) -> bool) {
        for device in
            self.devices.iter_mut().filter(|device| device.is_present() && is_gone(device))
        {
            device.present.end = now;
        }
    }

    /// If this is true, a card that was never read is none of Slurm's.
    pub fn has_read_every_listed_gpu(&self, conf: &GresConf) -> bool {
        conf.is_listed_by_file()
            && conf.gpus.iter().all(|gpu| self.present().any(|device| device.file() == gpu.file))
    }

    /// Marks the cards that gres.conf leaves out, and gives the others their types.
    pub fn apply_conf(&mut self, conf: &GresConf) {
        let is_listed = |device: &&Device| {
            let has_listed_file = !conf.is_listed_by_file()
                || device.minor.is_none()
                || conf.gpus.iter().any(|gpu| gpu.file == device.file());
            has_listed_file && device.vendor.is_none_or(|vendor| conf.may_use(vendor))
        };
        // A card counts as listed if any of its partitions is.
        let listed: BTreeSet<DeviceId> = self
            .present()
            .filter(is_listed)
            .flat_map(|device| [device.id, device.card()])
            .collect();
        for device in self.devices.iter_mut().filter(|device| device.is_present()) {
            device.managed = listed.contains(&device.id);
        }
        gpu_types::assign(&mut self.devices, conf);
    }
}

/// Returns one entry of gres.conf for each card. MIG instances with no file are left out, since
/// they do not say how many cards they are on.
fn listed_cards(conf: &GresConf) -> Vec<&SlurmGpu> {
    let mut cards: Vec<&SlurmGpu> = Vec::new();
    for gpu in &conf.gpus {
        let is_new = match gpu.file {
            Some(_) => cards.iter().all(|card| card.file != gpu.file),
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
    use crate::model::{
        BootMs, DetectionOrder, DeviceReading, GpuIndex, GpuUuid, MigInstance, Minor,
    };

    fn device(uuid: String, instance: Option<MigInstance>, share: Share) -> DeviceReading {
        let model = Some("NVIDIA H100".into());
        DeviceReading::empty(DeviceIdentity {
            uuid: GpuUuid(uuid),
            model,
            memory: None,
            instance,
            own_minor: None,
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
            vendor: Vendor::Nvidia,
            minor: Some(Minor(*minor)),
            card_number: None,
            has_shared_power: false,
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

    /// AMD cards in PCI order, each as its name, its render minor, its card number and its number
    /// of partitions.
    pub fn amd_cards(specs: &[(&str, u32, u32, u32)]) -> Vec<CardReading> {
        let as_nvidia: Vec<(&str, u32, u32)> =
            specs.iter().map(|(name, minor, _, partitions)| (*name, *minor, *partitions)).collect();
        let mut readings = cards(&as_nvidia);
        for (card, (name, minor, number, count)) in readings.iter_mut().zip(specs) {
            card.vendor = Vendor::Amd;
            card.card_number = Some(CardNumber(*number));
            for (partition, n) in card.instances.iter_mut().flatten().zip(0..) {
                partition.identity = DeviceIdentity {
                    uuid: GpuUuid(format!("GPU-{name}{n}")),
                    instance: Some(MigInstance { gpu: n, compute: 0 }),
                    own_minor: Some(Minor(minor + n)),
                    share: Share::WHOLE.part(1, (*count).into()).unwrap(),
                    ..partition.identity.clone()
                };
            }
        }
        readings
    }

    #[test]
    fn partitions_that_slurm_lists_like_cards_are_never_capacity_of_their_own() {
        let conf = GresConf { gpus: vec![SlurmGpu::default(); 8], ..GresConf::default() };
        let mut inventory = Inventory::default();
        inventory.add_placeholders(&conf, UnixMs(1));
        let readings = amd_cards(&[("a", 128, 1, 4), ("b", 136, 2, 4)]);
        inventory.observe(&readings, CardsRead::All, &conf, UnixMs(2));
        inventory.add_placeholders(&conf, UnixMs(3));
        let ever_cards = (inventory.devices.iter())
            .filter(|device| device.parent.is_none() && device.present.end > device.present.start);
        assert_eq!(ever_cards.count(), 2);
        assert!(inventory.missing.is_empty());
    }

    #[test]
    fn a_make_that_slurm_does_not_use_does_not_stand_in_for_a_missing_card() {
        let conf = GresConf {
            gpus: vec![SlurmGpu::default(); 2],
            detect: Some(DetectionOrder::ByIndex),
            ..GresConf::default()
        };
        let mut inventory = Inventory::default();
        inventory.add_placeholders(&conf, UnixMs(1));
        let readings = [cards(&[("a", 0, 0)]), amd_cards(&[("display", 128, 0, 0)])].concat();
        inventory.observe(&readings, CardsRead::All, &conf, UnixMs(2));
        inventory.apply_conf(&conf);
        let managed: Vec<bool> = inventory.cards().map(|card| card.managed).collect();
        assert_eq!(managed, [true, true, false]);
        assert_eq!(inventory.missing, [DeviceId(1)]);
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
