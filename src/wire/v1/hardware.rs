//! The JSON form of the present state of a node's hardware.

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::hardware::{
    ErrorCount, HardwareState, InfinibandPort, NvLinks, RecoveryAction, Traffic,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "HardwareState", default = "HardwareState::default")]
struct HardwareStateV1 {
    is_remap_pending: Option<bool>,
    has_remap_failed: Option<bool>,
    recovery_action: Option<RecoveryAction>,
    nvlinks: Option<NvLinks>,
    pcie_replays: Option<ErrorCount>,
}
encode!(HardwareState as HardwareStateV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "NvLinks")]
struct NvLinksV1 {
    up: u32,
    went_down: Vec<u32>,
}
encode!(NvLinks as NvLinksV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorCount")]
struct ErrorCountV1 {
    total: u64,
    last_hour: u64,
}
encode!(ErrorCount as ErrorCountV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "InfinibandPort", default = "InfinibandPort::default")]
struct InfinibandPortV1 {
    adapter: String,
    number: u32,
    is_active: Option<bool>,
    was_active: bool,
    link_downed: Option<ErrorCount>,
    symbol_errors: Option<ErrorCount>,
    /// Only the node's own /metrics shows it.
    #[serde(skip)]
    traffic: Option<Traffic>,
}
encode!(InfinibandPort as InfinibandPortV1);
