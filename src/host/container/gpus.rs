//! The ways in which a container can be given GPUs, and which of the host's GPUs each way means.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::sanitize;
use crate::model::amd_access::{AmdSelection, vendor_of_gpus_flag};
use crate::model::{GpuIndex, GpuName, GpuStatus, Minor, Vendor};

/// No host has more GPUs than this.
pub const MAX_GPUS: u32 = 64;
/// A container may name each AMD partition in several ways.
const MAX_AMD_SELECTIONS: usize = 256;
/// NVIDIA's device files with this minor number or a higher one are not GPUs.
pub const FIRST_CONTROL_MINOR: u32 = 254;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuRequest {
    Nvidia(NvidiaRequest),
    Amd(BTreeSet<AmdSelection>),
    /// The container has `--gpus`, whose meaning depends on the make of the host's cards.
    ByVendor {
        nvidia_host: Vec<GpuRequest>,
        amd_host: Vec<GpuRequest>,
    },
    /// A privileged container has every GPU of every make.
    Privileged,
}

impl GpuRequest {
    /// Gives None if the GPUs are unknown.
    fn names(&self, cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
        match self {
            Self::Nvidia(request) => request.names(cards),
            Self::Amd(selections) if selections.len() > MAX_AMD_SELECTIONS => None,
            Self::Amd(selections) => {
                let selected: Option<Vec<Vec<&GpuStatus>>> =
                    selections.iter().map(|selection| selection.devices(cards)).collect();
                Some(selected?.into_iter().flatten().map(GpuStatus::name).collect())
            }
            Self::ByVendor { nvidia_host, amd_host } => match vendor_of_gpus_flag(cards)? {
                Vendor::Nvidia => resolve(nvidia_host, cards),
                Vendor::Amd => resolve(amd_host, cards),
            },
            Self::Privileged if cards.is_empty() => None,
            Self::Privileged => {
                let all = [Self::Nvidia(NvidiaRequest::All), Self::Amd([AmdSelection::All].into())];
                Some(all.iter().filter_map(|request| request.names(cards)).flatten().collect())
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NvidiaRequest {
    All,
    First(u32),
    /// An index, a UUID, or `0:1` for a card's second MIG instance.
    Id(String),
    Minor(Minor),
}

impl NvidiaRequest {
    pub fn of_list(list: &str) -> Vec<Self> {
        let gpu_requests =
            list.split(',').take(MAX_GPUS as usize).filter_map(|id| match id.trim() {
                "" | "none" | "void" => None,
                "all" => Some(Self::All),
                id => Some(Self::Id(sanitize(id.trim_start_matches("nvidia.com/gpu=")))),
            });
        gpu_requests.collect()
    }

    /// Reads a CDI name or the path of a device file.
    pub fn of_device(name: &str) -> Option<Self> {
        if let Some(id) = name.strip_prefix("nvidia.com/gpu=") {
            return Self::of_list(id).pop();
        }
        name.split(':').next()?.strip_prefix("/dev/nvidia")?.parse().ok().map(Self::Minor)
    }

    /// Gives None if the request is for all GPUs and the host's GPUs are unknown.
    fn names(&self, all_cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
        let (amd_cards, cards): (Vec<&GpuStatus>, Vec<&GpuStatus>) =
            all_cards.iter().partition(|card| card.is_amd());
        let devices =
            || cards.iter().copied().flat_map(|card| [card].into_iter().chain(&card.instances));
        let or_as_written = |gpu: Option<&GpuStatus>, label: String| {
            vec![gpu.map_or(
                GpuName {
                    index: label.split(':').next().and_then(|index| index.parse().ok()),
                    label,
                },
                GpuStatus::name,
            )]
        };
        let mut names: Vec<GpuName> = match self {
            Self::All if cards.is_empty() => return None,
            Self::All => cards.iter().map(|card| card.name()).collect(),
            Self::First(count) => (0..MAX_GPUS.min(*count))
                .map(|index| GpuName { index: Some(GpuIndex(index)), label: index.to_string() })
                .collect(),
            Self::Minor(minor) => or_as_written(
                cards.iter().copied().find(|card| card.minor == Some(*minor)),
                format!("/dev/nvidia{minor}"),
            ),
            Self::Id(id) => {
                let mig_instance = || {
                    let (index, position) = id.split_once(':')?;
                    cards
                        .iter()
                        .find(|card| card.label() == index)?
                        .instances
                        .get(position.parse::<usize>().ok()?)
                };
                let by_uuid = devices().find(|gpu| {
                    gpu.uuid.as_ref().is_some_and(|uuid| uuid.0.eq_ignore_ascii_case(id))
                });
                or_as_written(by_uuid.or_else(mig_instance), id.clone())
            }
        };
        // An index past NVIDIA's last card is that of an AMD card, which NVIDIA's tools cannot give.
        names.retain(|name| amd_cards.iter().all(|card| Some(card.index) != name.index));
        Some(names)
    }
}

pub fn resolve(gpu_requests: &[GpuRequest], cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
    let names: Option<Vec<Vec<GpuName>>> =
        gpu_requests.iter().take(MAX_GPUS as usize).map(|request| request.names(cards)).collect();
    Some(names?.into_iter().flatten().collect::<BTreeSet<GpuName>>().into_iter().collect())
}
