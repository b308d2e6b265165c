//! How well a card's sources of one figure agree with each other.

use serde::{Deserialize, Serialize};

use super::words;

words! {
    ReadingSource {
        Ring = "ring",
        Gauge = "gauge",
        Gpm = "gpm",
        EnergyCounter = "energy_counter",
    }
}

impl ReadingSource {
    /// What it means that this one is wrong.
    pub fn fault(self) -> &'static str {
        match self {
            Self::Ring => {
                "the driver's utilization samples have stopped, or disagree with its other figures. sgpu uses GPM or instant readings instead, and marks them"
            }
            Self::Gauge => {
                "the driver's instant utilization disagrees with its samples and with GPM, so sgpu does not use it"
            }
            Self::Gpm => {
                "GPM disagrees with the driver's utilization, so SM and tensor activity are unknown"
            }
            Self::EnergyCounter => {
                "the energy counter is stuck, or disagrees with the power readings. sgpu adds up the power readings instead, and marks that energy"
            }
        }
    }
}

/// A figure is None until there has been enough work to compare.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Agreement {
    pub ring_minus_gpm_points: Option<f64>,
    pub ring_minus_gauge_points: Option<f64>,
    pub counter_to_power_ratio: Option<f64>,
    /// Those that are plainly wrong, and are not used.
    pub wrong: Vec<ReadingSource>,
}
