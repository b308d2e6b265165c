//! Maps Slurm's number for a GPU to the device, and works out the share of it that a job holds.

use super::inventory::Inventory;
use super::run_evidence::RunEvidence;
use crate::model::{
    DetectionOrder, Device, DeviceId, Grant, GresConf, GresPool, MappedBy, MigInstance, Minor,
    Portion, Share, SlurmGpu, SlurmIndex,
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
        let maps_to_device = |index: &SlurmIndex| {
            self.device(&Grant { index: Some(*index), visible_as: None })
                .is_some_and(|(device, _)| device.id == id)
        };
        (0..self.inventory.present().count() as u32).map(SlurmIndex).find(maps_to_device)
    }

    fn device(&self, grant: &Grant) -> Option<(&'a Device, MappedBy)> {
        if let Some(uuid) = grant.uuid() {
            return Some((self.named(uuid)?, MappedBy::Hook));
        }
        let index = grant.index?.0 as usize;
        if !self.setting.is_empty() {
            return Some((self.named(self.setting.get(index)?)?, MappedBy::Setting));
        }
        let is_listed_by_file =
            !self.conf.gpus.is_empty() && self.conf.gpus.iter().all(|gpu| gpu.minor.is_some());
        match self.conf.detect {
            None if is_listed_by_file => {
                let gpu = self.conf.gpus.get(index)?;
                Some((self.find_by_file(gpu.minor?, gpu.instance)?, MappedBy::GresConf))
            }
            None => {
                Some((self.detected(grant, index, DetectionOrder::ByIndex)?, MappedBy::Assumed))
            }
            Some(order) => Some((self.detected(grant, index, order)?, MappedBy::GresConf)),
        }
    }

    fn find_by_file(&self, minor: Minor, instance: Option<MigInstance>) -> Option<&'a Device> {
        self.inventory
            .present()
            .find(|device| device.minor == Some(minor) && device.instance == instance)
    }

    /// Finds a device by its UUID, or by a device file such as `/dev/nvidia2`.
    pub fn named(&self, name: &str) -> Option<&'a Device> {
        if let Some(minor) = name.strip_prefix("/dev/nvidia") {
            return self.find_by_file(minor.parse().ok()?, None);
        }
        // Drivers before 470 name an instance `MIG-GPU-<card>/<gi>/<ci>`.
        if let [card, gpu, compute] = name.split('/').collect::<Vec<&str>>()[..] {
            let instance = MigInstance { gpu: gpu.parse().ok()?, compute: compute.parse().ok()? };
            return self.find_by_file(
                self.inventory.find(card.strip_prefix("MIG-")?)?.minor?,
                Some(instance),
            );
        }
        self.inventory.find(name)
    }

    /// Finds a whole card by its position. A MIG instance is never found this way, because its
    /// position differs between Slurm's versions.
    fn detected(&self, grant: &Grant, index: usize, order: DetectionOrder) -> Option<&'a Device> {
        // If a card has not been read, every later position would be off by one.
        if !self.inventory.has_all_indexes() {
            return None;
        }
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

    fn detected_list(&self, order: DetectionOrder, mig_order: MigOrder) -> Vec<&'a Device> {
        let is_split =
            |card: &Device| self.inventory.present().any(|device| device.parent == Some(card.id));
        let mut found: Vec<&Device> =
            self.inventory.present().filter(|device| !is_split(device)).collect();
        found.sort_by_key(|device| (device.minor, device.id));
        let mut list = self.configured(&found);
        list.sort_by_key(|device| {
            let siblings = found.iter().filter(|other| other.parent == device.parent);
            let rank = match (order, device.parent) {
                (DetectionOrder::ByMinor, _) => None,
                (DetectionOrder::ByIndex, None) => device.index.map(|index| index.0 as usize),
                (DetectionOrder::ByIndex, Some(_)) if mig_order == MigOrder::Interleaved => {
                    siblings.into_iter().position(|other| other.id == device.id)
                }
                (DetectionOrder::ByIndex, Some(_)) => Some(usize::MAX),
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
            std::cmp::Reverse((gpu.minor.is_some(), gpu.kind.as_ref().map(String::len)))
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
        let minor = device.and_then(|device| device.minor).or(listed.and_then(|gpu| gpu.minor));
        let units = |pool: &GresPool| self.units(pool, grant.index, minor);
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
        minor: Option<Minor>,
    ) -> Option<u64> {
        let units = match (pool, minor) {
            (GresPool::Empty, _) => None,
            (GresPool::ByMinor(counts), Some(minor)) => counts.get(&minor).copied(),
            (GresPool::ByMinor(counts), None) => {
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
    if entry.minor.is_some() {
        return device.minor == entry.minor && device.instance == entry.instance;
    }
    match (&entry.kind, &device.model) {
        (Some(kind), Some(model)) => {
            model.to_lowercase().replace(' ', "_").contains(&kind.to_lowercase())
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounting::inventory::tests::cards;
    use crate::model::{CardsRead, UnixMs};

    fn files(minors: &[u32]) -> Vec<SlurmGpu> {
        minors
            .iter()
            .map(|minor| SlurmGpu { minor: Some(Minor(*minor)), ..SlurmGpu::default() })
            .collect()
    }

    fn grant(index: u32, visible_as: Option<&str>) -> Grant {
        Grant { index: Some(SlurmIndex(index)), visible_as: visible_as.map(str::to_owned) }
    }

    fn inventory(seen: &[(&str, u32, u32)]) -> Inventory {
        let mut inventory = Inventory::default();
        inventory.observe(&cards(seen), CardsRead::All, &GresConf::default(), UnixMs(1));
        inventory
    }

    fn uuid(map: &GpuMap, grant: Grant) -> String {
        map.device(&grant)
            .map_or("-".into(), |(device, _)| device.uuid.clone().unwrap().0[4..].to_owned())
    }

    #[test]
    fn an_index_is_a_position_in_slurmds_list() {
        let inventory = inventory(&[("a", 2, 0), ("b", 3, 0), ("c", 0, 0), ("d", 1, 0)]);
        let fileless = |count| vec![SlurmGpu::default(); count];
        for (case, gpus, detect, setting, expected) in [
            ("files in minor order", files(&[0, 1, 2, 3]), None, vec![], "cdab"),
            ("files in line order", files(&[3, 0, 1]), None, vec![], "bcd-"),
            ("detected by NVML", fileless(4), Some(DetectionOrder::ByIndex), vec![], "abcd"),
            ("detected without NVML", fileless(4), Some(DetectionOrder::ByMinor), vec![], "cdab"),
            ("detected, some files", files(&[0, 3]), Some(DetectionOrder::ByIndex), vec![], "bc--"),
            (
                "detected, fewer configured",
                fileless(3),
                Some(DetectionOrder::ByIndex),
                vec![],
                "acd-",
            ),
            ("no config", vec![], None, vec![], "abcd"),
            (
                "a setting",
                files(&[0, 1]),
                None,
                vec!["GPU-d".to_owned(), "/dev/nvidia2".to_owned()],
                "da--",
            ),
        ] {
            let conf = GresConf { gpus, detect, ..GresConf::default() };
            let map = GpuMap {
                inventory: &inventory,
                conf: &conf,
                setting: &setting,
                mig_interleaved: false,
            };
            let found: String = (0..4).map(|index| uuid(&map, grant(index, None))).collect();
            assert_eq!(found, expected, "{case}");
            assert_eq!(uuid(&map, grant(0, Some("GPU-d"))), "d", "{case}");
        }
    }

    #[test]
    fn a_mig_instance_is_mapped_only_by_its_name() {
        let inventory = inventory(&[("a", 0, 2), ("b", 1, 0), ("c", 2, 0)]);
        let conf = GresConf { detect: Some(DetectionOrder::ByIndex), ..GresConf::default() };
        for (mig_interleaved, index, visible_as, expected) in [
            (false, 2, Some("MIG-a0"), "a0"),
            (false, 3, Some("MIG-GPU-a/2/0"), "a1"),
            (false, 0, Some("0"), "b"),
            (true, 2, Some("2"), "b"),
            (true, 3, Some("3"), "c"),
            (true, 2, None, "-"),
        ] {
            let map = GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved };
            assert_eq!(uuid(&map, grant(index, visible_as)), expected, "{index} {visible_as:?}");
        }
    }

    #[test]
    fn a_share_follows_from_what_was_asked_for() {
        let inventory = inventory(&[("a", 0, 0), ("b", 1, 0)]);
        let conf = GresConf {
            gpus: files(&[0, 1]),
            detect: None,
            shards: GresPool::ByMinor([(Minor(1), 4)].into()),
            mps: GresPool::Spread(401),
        };
        let map =
            GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved: false };
        for (index, portion, expected) in [
            (0, None, Some(1_000_000)),
            (1, None, None),
            (1, Some(Portion::Whole), Some(1_000_000)),
            (1, Some(Portion::Shards(3)), Some(750_000)),
            (0, Some(Portion::MpsPercent(30)), Some(300_000)),
            (0, Some(Portion::MpsUnits(50)), Some(250_000)),
            (1, Some(Portion::MpsUnits(201)), Some(1_000_000)),
        ] {
            let grant = grant(index, None);
            let device = map.device(&grant).map(|(device, _)| device);
            assert_eq!(
                map.share(&grant, device, portion, 1),
                expected.map(Share),
                "{index} {portion:?}"
            );
        }
    }
}
