//! The ways to be given a GPU, and which of the host's each means.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::short;
use crate::model::{GpuIndex, GpuName, GpuStatus, Minor};

/// No host has more.
const MAX_COUNT: u32 = 64;
/// From here on, NVIDIA's device files are not GPUs.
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
        let grants = list.split(',').take(MAX_COUNT as usize).filter_map(|id| match id.trim() {
            "" | "none" | "void" => None,
            "all" => Some(Self::All),
            id => Some(Self::Id(short(id.trim_start_matches("nvidia.com/gpu=")))),
        });
        grants.collect()
    }

    /// A CDI name or a device file.
    pub fn of_device(name: &str) -> Option<Self> {
        if let Some(id) = name.strip_prefix("nvidia.com/gpu=") {
            return Self::of_list(id).pop();
        }
        name.split(':').next()?.strip_prefix("/dev/nvidia")?.parse().ok().map(Self::Minor)
    }

    /// None if only the host could say how many that is, and it does not.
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
            Self::First(count) => (0..MAX_COUNT.min(*count))
                .map(|index| GpuName { index: Some(GpuIndex(index)), label: index.to_string() })
                .collect(),
            Self::Minor(minor) => or_as_written(
                cards.iter().find(|card| card.minor == Some(*minor)),
                format!("/dev/nvidia{minor}"),
            ),
            Self::Id(id) => {
                let slice = || {
                    let (index, nth) = id.split_once(':')?;
                    cards
                        .iter()
                        .find(|card| card.label() == index)?
                        .instances
                        .get(nth.parse::<usize>().ok()?)
                };
                let by_uuid = devices().find(|gpu| {
                    gpu.uuid.as_ref().is_some_and(|uuid| uuid.0.eq_ignore_ascii_case(id))
                });
                or_as_written(by_uuid.or_else(slice), id.clone())
            }
        })
    }
}

pub fn resolve(grants: &[GpuRequest], cards: &[GpuStatus]) -> Option<Vec<GpuName>> {
    let names: Option<Vec<Vec<GpuName>>> =
        grants.iter().take(MAX_COUNT as usize).map(|grant| grant.names(cards)).collect();
    Some(names?.into_iter().flatten().collect::<BTreeSet<GpuName>>().into_iter().collect())
}
