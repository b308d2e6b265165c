//! The ways in which a container can be given GPUs, and which of the host's GPUs each way means.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::sanitize;
use crate::model::{GpuIndex, GpuName, GpuStatus, Minor};

/// No host has more GPUs than this.
const MAX_GPUS: u32 = 64;
/// NVIDIA's device files with this minor number or a higher one are not GPUs.
pub const FIRST_CONTROL_MINOR: u32 = 254;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuRequest {
    All,
    First(u32),
    /// An index, a UUID, or `0:1` for a card's second MIG instance.
    Id(String),
    Minor(Minor),
}

impl GpuRequest {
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
    fn names(&self, cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
        let devices = || cards.iter().flat_map(|card| [card].into_iter().chain(&card.instances));
        let or_as_written = |gpu: Option<&GpuStatus>, label: String| {
            vec![gpu.map_or(
                GpuName {
                    index: label.split(':').next().and_then(|index| index.parse().ok()),
                    label,
                },
                GpuStatus::name,
            )]
        };
        Some(match self {
            Self::All if cards.is_empty() => return None,
            Self::All => cards.iter().map(GpuStatus::name).collect(),
            Self::First(count) => (0..MAX_GPUS.min(*count))
                .map(|index| GpuName { index: Some(GpuIndex(index)), label: index.to_string() })
                .collect(),
            Self::Minor(minor) => or_as_written(
                cards.iter().find(|card| card.minor == Some(*minor)),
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
        })
    }
}

pub fn resolve(gpu_requests: &[GpuRequest], cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
    let names: Option<Vec<Vec<GpuName>>> =
        gpu_requests.iter().take(MAX_GPUS as usize).map(|request| request.names(cards)).collect();
    Some(names?.into_iter().flatten().collect::<BTreeSet<GpuName>>().into_iter().collect())
}
