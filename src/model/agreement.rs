//! How well a card's different sources for the same figure agree with each other.

use serde::{Deserialize, Serialize};

use super::words;

words! {
    /// A source of utilization or energy readings in a GPU's driver.
    ReadingSource {
        /// NVIDIA's ring buffer of recent utilization samples.
        Ring = "ring",
        /// The driver's instant utilization.
        Gauge = "gauge",
        /// The counters of GPU Performance Monitoring.
        Gpm = "gpm",
        EnergyCounter = "energy_counter",
        /// AMD's running total of busy time.
        BusyCounter = "busy_counter",
    }
}

impl ReadingSource {
    /// Returns the message for users that explains what follows when this source is wrong.
    pub fn fault(self) -> &'static str {
        match self {
            Self::Ring => {
                "the driver's utilization samples have stopped, or disagree with its other \
                 figures. sgpu uses GPM or instant readings instead, and marks them"
            }
            Self::Gauge => {
                "the driver's instant utilization disagrees with its other figures, so sgpu does \
                 not use it"
            }
            Self::Gpm => {
                "GPM disagrees with the driver's utilization, so SM and tensor activity are unknown"
            }
            Self::BusyCounter => {
                "the busy counter is stuck, or disagrees with the clock or with the card's other \
                 figures. sgpu uses instant readings instead, and marks them"
            }
            Self::EnergyCounter => {
                "the energy counter is stuck, or disagrees with the power readings. sgpu adds \
                 up the power readings instead, and marks that energy"
            }
        }
    }
}

/// The differences between a card's sources. Each figure is None until the card has done enough
/// work for a comparison.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Agreement {
    pub ring_minus_gpm_points: Option<f64>,
    pub ring_minus_gauge_points: Option<f64>,
    pub counter_minus_gauge_points: Option<f64>,
    pub counter_to_power_ratio: Option<f64>,
    /// The sources that are clearly wrong, and that sgpu therefore does not use.
    pub wrong: Vec<ReadingSource>,
}
