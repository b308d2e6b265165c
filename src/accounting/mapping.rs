//! Maps Slurm's number for a GPU to the device, and works out the share of it that a job holds.

use super::inventory::Inventory;
use super::run_evidence::RunEvidence;
use crate::model::{
    DetectionOrder, Device, DeviceFile, DeviceId, GpuIndex, Grant, GresConf, GresPool, MappedBy,
    MigInstance, Portion, RsmiOrder, Share, SlurmGpu, SlurmIndex, Vendor,
};

pub struct GpuMap<'a> {
    pub inventory: &'a Inventory,
    pub conf: &'a GresConf,
    /// The admin's own list: a UUID or a device file for each index.
    pub setting: &'a [String],
    /// Before 23.02, slurmd sorts detected MIG instances in among the whole cards.
    pub mig_interleaved: bool,
}

/// Where slurmd puts detected MIG instances in its list.
#[derive(Clone, Copy, PartialEq)]
enum MigOrder {
    Interleaved,
    CardsFirst,
}

impl<'a> GpuMap<'a> {
    /// Fills in a run's devices and shares. A device, once found, is kept.
    pub fn resolve(&self, run: &mut RunEvidence) {
        let hold_count = run.holds.len() as u64;
        for hold in &mut run.holds {
            if hold.device.is_none() {
                (hold.device, hold.mapped_by) =
                    self.device(&hold.grant).map(|(device, by)| (device.id, by)).unzip();
            }
            let device = hold.device.and_then(|id| self.inventory.get(id));
            hold.share = self.share(&hold.grant, device, run.portion, hold_count).or(hold.share);
        }
    }

    /// Returns Slurm's number for a device, if that can be known without a hook.
    pub fn index_of(&self, id: DeviceId) -> Option<SlurmIndex> {
        let maps_to_device =
            |index: &SlurmIndex| self.at(*index).is_some_and(|(device, _)| device.id == id);
        (0..self.inventory.present().count() as u32).map(SlurmIndex).find(maps_to_device)
    }

    /// Returns the device that has this number in Slurm, and how that is known.
    pub fn at(&self, index: SlurmIndex) -> Option<(&'a Device, MappedBy)> {
        self.device(&Grant { index: Some(index), visible_as: None })
    }

    fn device(&self, grant: &Grant) -> Option<(&'a Device, MappedBy)> {
        if let Some(uuid) = grant.uuid() {
            return Some((self.named(uuid)?, MappedBy::Hook));
        }
        let index = grant.index?.0 as usize;
        if !self.setting.is_empty() {
            return Some((self.named(self.setting.get(index)?)?, MappedBy::Setting));
        }
        if self.conf.detect.is_none() && self.conf.is_listed_by_file() {
            let gpu = self.conf.gpus.get(index)?;
            return Some((self.find_by_file(gpu.file?, gpu.instance)?, MappedBy::GresConf));
        }
        // If a card has not been read, every later position would be off by one.
        if !self.inventory.has_all_indexes() {
            return None;
        }
        let has_cards =
            |vendor: Vendor| self.inventory.cards().any(|card| card.vendor == Some(vendor));
        // AMD's cards are numbered after NVIDIA's, even if those have not been read.
        let is_first_amd =
            |card: &Device| card.index == Some(GpuIndex(0)) && card.vendor == Some(Vendor::Amd);
        let has_only_amd = self.inventory.cards().any(is_first_amd);
        let nvidia = |order, mapped_by| Some((self.detected(grant, index, order)?, mapped_by));
        match self.conf.detect {
            Some(DetectionOrder::Rsmi(order)) => self.detected_by_rsmi(index, order),
            Some(DetectionOrder::AnyVendor) if has_only_amd => self.detected_by_rsmi(index, None),
            Some(DetectionOrder::AnyVendor) if has_cards(Vendor::Amd) => {
                nvidia(DetectionOrder::ByIndex, MappedBy::Assumed)
            }
            Some(order) => nvidia(order, MappedBy::GresConf),
            None if has_only_amd => {
                Some((*self.rsmi_list(RsmiOrder::PciAddress)?.get(index)?, MappedBy::Assumed))
            }
            None => nvidia(DetectionOrder::ByIndex, MappedBy::Assumed),
        }
    }

    /// If the library's order is not known, a position is certain only where both orders agree.
    fn detected_by_rsmi(
        &self,
        index: usize,
        known_order: Option<RsmiOrder>,
    ) -> Option<(&'a Device, MappedBy)> {
        let in_order = |order: RsmiOrder| self.rsmi_list(order)?.get(index).copied();
        let device = in_order(known_order.unwrap_or(RsmiOrder::PciAddress))?;
        let found = self.detectable(Vendor::Amd);
        let has_partitions = found.iter().any(|device| device.parent.is_some());
        // slurmd made its list when it started. Another count shows that partitions have changed.
        let listed = self.conf.gpus.len();
        let is_list_current =
            if has_partitions { found.len() == listed } else { found.len() >= listed };
        // Some versions of the library list the partitions of a card wrongly.
        let is_order_certain = known_order.is_some()
            || (!has_partitions && in_order(RsmiOrder::CardNumber) == Some(device));
        let is_certain = is_list_current && is_order_certain;
        Some((device, if is_certain { MappedBy::GresConf } else { MappedBy::Assumed }))
    }

    /// Lists AMD's devices as ROCm SMI does. Returns None if a card's place is not known.
    fn rsmi_list(&self, order: RsmiOrder) -> Option<Vec<&'a Device>> {
        let mut ranked = Vec::new();
        for device in self.configured(&self.detectable(Vendor::Amd)) {
            let card_rank = match order {
                // sgpu itself numbers AMD's cards in this order.
                RsmiOrder::PciAddress => device.index?.0,
                RsmiOrder::CardNumber => self.inventory.card_numbers.get(&device.card())?.0,
            };
            ranked.push((card_rank, device));
        }
        ranked.sort_by_key(|(rank, device)| (*rank, device.instance.map(|instance| instance.gpu)));
        Some(ranked.into_iter().map(|(_, device)| device).collect())
    }

    /// An AMD card has the same file as its first partition. The file then means that partition.
    fn find_by_file(&self, file: DeviceFile, instance: Option<MigInstance>) -> Option<&'a Device> {
        let mut with_file = self.inventory.present().filter(|device| device.file() == Some(file));
        match file.vendor {
            Vendor::Nvidia => with_file.find(|device| device.instance == instance),
            Vendor::Amd => with_file.find(|device| !self.is_split(device)),
        }
    }

    /// Finds a device by its UUID, or by a device file such as `/dev/nvidia2`.
    pub fn named(&self, name: &str) -> Option<&'a Device> {
        if let Some(file) = DeviceFile::parse(name) {
            return self.find_by_file(file, None);
        }
        // Drivers before 470 name an instance `MIG-GPU-<card>/<gi>/<ci>`.
        if let [card, gpu, compute] = name.split('/').collect::<Vec<&str>>()[..] {
            let instance = MigInstance { gpu: gpu.parse().ok()?, compute: compute.parse().ok()? };
            return self.find_by_file(
                self.inventory.find(card.strip_prefix("MIG-")?)?.file()?,
                Some(instance),
            );
        }
        self.inventory.find(name)
    }

    /// Finds a whole NVIDIA card by its position. A MIG instance is never found this way, because
    /// its position differs between Slurm's versions.
    fn detected(&self, grant: &Grant, index: usize, order: DetectionOrder) -> Option<&'a Device> {
        let whole_card = |mig_order| {
            self.detected_list(order, mig_order)
                .get(index)
                .copied()
                .filter(|device| device.parent.is_none())
        };
        let interleaved = whole_card(MigOrder::Interleaved);
        let cards_first = whole_card(MigOrder::CardsFirst);
        // A hook that gives no UUID shows that the GPU is a whole card. Without a hook, both
        // orders must agree.
        if grant.visible_as.is_none() {
            if interleaved == cards_first { interleaved } else { None }
        } else if self.mig_interleaved {
            interleaved.or(cards_first)
        } else {
            cards_first.or(interleaved)
        }
    }

    fn is_split(&self, card: &Device) -> bool {
        card.parent.is_none()
            && self.inventory.present().any(|device| device.parent == Some(card.id))
    }

    /// Returns the devices of one make that a job can hold, in the order of their files.
    fn detectable(&self, vendor: Vendor) -> Vec<&'a Device> {
        let mut found: Vec<&Device> = (self.inventory.present())
            .filter(|device| device.vendor == Some(vendor) && !self.is_split(device))
            .collect();
        found.sort_by_key(|device| (device.minor, device.id));
        found
    }

    fn detected_list(&self, order: DetectionOrder, mig_order: MigOrder) -> Vec<&'a Device> {
        let found = self.detectable(Vendor::Nvidia);
        let mut list = self.configured(&found);
        list.sort_by_key(|device| {
            let siblings = found.iter().filter(|other| other.parent == device.parent);
            let rank = match (order, device.parent) {
                (DetectionOrder::ByMinor, _) => None,
                (_, None) => device.index.map(|index| index.0 as usize),
                (_, Some(_)) if mig_order == MigOrder::Interleaved => {
                    siblings.into_iter().position(|other| other.id == device.id)
                }
                (_, Some(_)) => Some(usize::MAX),
            };
            (rank, device.minor, device.id)
        });
        list
    }

    /// slurmd ignores a detected GPU unless an entry of its config matches it, by file or by type.
    fn configured(&self, found: &[&'a Device]) -> Vec<&'a Device> {
        if self.conf.gpus.is_empty() || self.conf.gpus.len() >= found.len() {
            return found.to_vec();
        }
        let mut unmatched = found.to_vec();
        let mut entries: Vec<_> = self.conf.gpus.iter().collect();
        entries.sort_by_key(|gpu| {
            std::cmp::Reverse((gpu.file.is_some(), gpu.kind.as_ref().map(String::len)))
        });
        let mut matched = Vec::new();
        for entry in entries {
            if let Some(position) = unmatched.iter().position(|device| matches_entry(device, entry))
            {
                matched.push(unmatched.remove(position));
            }
        }
        matched
    }

    fn share(
        &self,
        grant: &Grant,
        device: Option<&Device>,
        portion: Option<Portion>,
        hold_count: u64,
    ) -> Option<Share> {
        let listed = grant.index.and_then(|index| self.conf.gpus.get(index.0 as usize));
        let share_by_type = listed.and_then(|gpu| Share::of_mig_type(gpu.kind.as_deref()?));
        let device_share = match device {
            Some(device) => device.share,
            None if grant.uuid().is_some_and(|uuid| uuid.starts_with("MIG-")) => share_by_type?,
            None => share_by_type.unwrap_or(Share::WHOLE),
        };
        let file = device.and_then(Device::file).or(listed.and_then(|gpu| gpu.file));
        let units = |pool: &GresPool| self.units(pool, grant.index, file);
        match portion {
            Some(Portion::Whole) => Some(device_share),
            Some(Portion::MpsPercent(percent)) => device_share.part(percent, 100),
            Some(Portion::MpsUnits(count)) => {
                device_share.part(count, units(&self.conf.mps)? * hold_count)
            }
            Some(Portion::Shards(count)) => {
                device_share.part(count, units(&self.conf.shards)? * hold_count)
            }
            // Nothing in a hook marks a job that asked for shards.
            None if hold_count == 1 && units(&self.conf.shards).is_some() => None,
            None => Some(device_share),
        }
    }

    /// Returns how many shards or MPS units one GPU has.
    fn units(
        &self,
        pool: &GresPool,
        index: Option<SlurmIndex>,
        file: Option<DeviceFile>,
    ) -> Option<u64> {
        let units = match (pool, file) {
            (GresPool::Empty, _) => None,
            (GresPool::ByFile(counts), Some(file)) => counts.get(&file).copied(),
            (GresPool::ByFile(counts), None) => {
                counts.values().min().copied().filter(|min| counts.values().all(|n| n == min))
            }
            (GresPool::Spread(total), _) => {
                // slurmd gives the remainder to the last GPUs.
                let gpus = self.conf.gpus.len() as u64;
                let gets_remainder =
                    index.is_some_and(|index| u64::from(index.0) + total % gpus.max(1) >= gpus);
                total.checked_div(gpus).map(|per_gpu| per_gpu + u64::from(gets_remainder))
            }
        };
        units.filter(|units| *units > 0)
    }
}

/// An entry of gres.conf matches a device by its file, or else by its type.
fn matches_entry(device: &Device, entry: &SlurmGpu) -> bool {
    if let Some(file) = entry.file {
        // The MIG instances of a card share its file, and AMD's partitions do not.
        let is_same_part = file.vendor == Vendor::Amd || device.instance == entry.instance;
        return device.file() == Some(file) && is_same_part;
    }
    match (&entry.kind, &device.model) {
        (Some(kind), Some(model)) => {
            model.to_lowercase().replace(' ', "_").contains(&kind.to_lowercase())
        }
        _ => true,
    }
}

#[cfg(test)]
#[path = "mapping_tests.rs"]
mod tests;
