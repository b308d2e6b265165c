//! The present state of a node's hardware. A field is None if it cannot be read.

use super::{BootMs, IntervalMean, Metric, words};

/// What the driver says about a card's memory and links. It is read about once a minute.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HardwareState {
    /// True if a bad row of memory is waiting to be replaced, which takes a reset of the GPU.
    pub is_remap_pending: Option<bool>,
    /// True if a bad row of memory could not be replaced.
    pub has_remap_failed: Option<bool>,
    pub recovery_action: Option<RecoveryAction>,
    pub nvlinks: Option<NvLinks>,
    /// The packets that had to be sent again over PCIe. A healthy card has a few.
    pub pcie_replays: Option<ErrorCount>,
}

words! {
    /// What the driver needs before the card can work normally again. The order is NVML's.
    RecoveryAction {
        NotNeeded = "none",
        ResetGpu = "reset",
        RebootNode = "reboot",
        /// All traffic between GPUs must stop. The driver then says what comes next.
        DrainPeerTraffic = "drain_p2p",
        /// Running work can go on. The card needs a reset before it takes new work.
        DrainAndReset = "drain_and_reset",
    }
}

impl RecoveryAction {
    /// Returns NVML's number for the action.
    pub fn number(self) -> u8 {
        self as u8
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NvLinks {
    /// How many links are up.
    pub up: u32,
    /// The numbers of the links that this daemon has seen up, and that are down now. A link that
    /// was never up may simply not be wired.
    pub went_down: Vec<u32>,
}

/// A hardware counter of errors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ErrorCount {
    /// The count since the counter was last reset, which may be long ago.
    pub total: u64,
    /// The growth that this daemon has seen in the last hour.
    pub last_hour: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InfinibandPort {
    /// The adapter's name, such as `mlx5_0`.
    pub adapter: String,
    pub number: u32,
    pub is_active: Option<bool>,
    /// True if this daemon has seen the port active. One that never was may have no cable.
    pub was_active: bool,
    /// How often the link has failed and gone down.
    pub link_downed: Option<ErrorCount>,
    pub symbol_errors: Option<ErrorCount>,
    pub traffic: Option<Traffic>,
}

impl InfinibandPort {
    pub fn went_down(&self) -> bool {
        self.was_active && self.is_active == Some(false)
    }
}

/// The mean rates on a link between its last two readings, in MiB/s.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Traffic {
    pub sent: f64,
    pub received: f64,
}

impl Traffic {
    /// Gives both directions together, as they are stored.
    pub fn to_mean(self, metric: Metric, from: BootMs, to: BootMs) -> IntervalMean {
        IntervalMean { metric, from, to, value: self.sent + self.received, gauge: false }
    }
}
