//! The names of GPUs, and what is known of the machine that would run the project.

use std::fmt;

use crate::model::amd_access::{AmdDeviceAliases, vendor_of_gpus_flag};
use crate::model::{GpuIndex, GpuStatus, Mib, Minor, Vendor};

/// No machine has this many GPUs.
pub const MAX_GPUS: u32 = 256;

/// Ids sort in the host's order, as far as that order is known.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuId {
    /// A card, or the MIG instance at that position on it, or its AMD partition of that number.
    Index(GpuIndex, Option<u32>),
    Uuid(String),
}

impl GpuId {
    pub fn card(index: u32) -> Self {
        Self::Index(GpuIndex(index), None)
    }

    pub fn of_amd(gpu: &GpuStatus) -> Self {
        Self::Index(gpu.index, gpu.instance.map(|partition| partition.gpu))
    }

    pub fn parse(text: &str) -> Option<Self> {
        if let Some(rest) = text.strip_prefix("GPU-").or(text.strip_prefix("MIG-")) {
            let is_id = (1..=64).contains(&rest.len())
                && rest.chars().all(|c| c.is_ascii_alphanumeric() || "-/".contains(c));
            return is_id.then(|| Self::Uuid(text.to_owned()));
        }
        let number = |text: &str| text.parse().ok().filter(|number| *number < MAX_GPUS);
        match text.split_once(':') {
            Some((card, instance)) => {
                Some(Self::Index(GpuIndex(number(card)?), Some(number(instance)?)))
            }
            None => number(text).map(Self::card),
        }
    }

    pub fn is_mig_instance(&self) -> bool {
        match self {
            Self::Index(_, instance) => instance.is_some(),
            Self::Uuid(uuid) => uuid.starts_with("MIG-"),
        }
    }

    pub fn is_uuid(&self) -> bool {
        matches!(self, Self::Uuid(_))
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index(index, None) => index.fmt(f),
            Self::Index(index, Some(instance)) => write!(f, "{index}:{instance}"),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

#[derive(Default)]
pub struct TargetHost {
    pub count: Option<u32>,
    pub amd_aliases: AmdDeviceAliases,
    /// The render nodes of AMD's devices, in the order in which ROCm numbers them.
    pub rocm_order: Vec<Minor>,
    cards: Vec<GpuStatus>,
    devices: Vec<(GpuId, GpuStatus)>,
}

impl TargetHost {
    /// Describes another machine, of which only the number of GPUs is known.
    pub fn with_count(count: u32) -> Self {
        Self { count: Some(count), ..Self::default() }
    }

    /// Describes this machine. If it has no cards, the project is assumed to run on another
    /// machine.
    pub fn with_cards(cards: &[GpuStatus]) -> Self {
        let mut devices = Vec::new();
        for card in cards {
            devices.push((GpuId::Index(card.index, None), card.clone()));
            for (instance, position) in card.instances.iter().zip(0..) {
                let id = if card.is_amd() {
                    GpuId::of_amd(instance)
                } else {
                    GpuId::Index(card.index, Some(position))
                };
                devices.push((id, instance.clone()));
            }
        }
        // A card that does not answer still has an index, so the highest index gives the count.
        let count = cards.iter().map(|card| card.index.0 + 1).max();
        Self { count, cards: cards.to_vec(), devices, ..Self::default() }
    }

    pub fn cards(&self) -> &[GpuStatus] {
        &self.cards
    }

    pub fn has_amd(&self) -> bool {
        self.cards.iter().any(GpuStatus::is_amd)
    }

    pub fn has_only_amd(&self) -> bool {
        vendor_of_gpus_flag(&self.cards) == Some(Vendor::Amd)
    }

    /// NVIDIA's cards have the indexes before the first of AMD's.
    pub fn nvidia_count(&self) -> Option<u32> {
        self.cards.iter().find(|card| card.is_amd()).map(|card| card.index.0).or(self.count)
    }

    pub fn rocm_position(&self, id: &GpuId) -> Option<usize> {
        let minor = self.device(id)?.minor?;
        self.rocm_order.iter().position(|other| *other == minor)
    }

    pub fn is_measured(&self) -> bool {
        !self.devices.is_empty()
    }

    pub fn device(&self, id: &GpuId) -> Option<&GpuStatus> {
        self.devices.iter().find(|(known, _)| known == id).map(|(_, device)| device)
    }

    pub fn memory(&self, id: &GpuId) -> Option<Mib> {
        self.device(id)?.memory_total
    }

    /// Turns a UUID, or a prefix that matches only one device, into an index.
    pub fn resolve(&self, id: GpuId) -> GpuId {
        let GpuId::Uuid(prefix) = &id else { return id };
        let prefix = prefix.to_ascii_lowercase();
        let mut matches = self.devices.iter().filter(|(_, device)| {
            device
                .uuid
                .as_ref()
                .is_some_and(|uuid| uuid.0.to_ascii_lowercase().starts_with(&prefix))
        });
        match (matches.next(), matches.next()) {
            (Some((index, _)), None) => index.clone(),
            _ => id,
        }
    }
}
