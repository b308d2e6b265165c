//! Asks the driver about a card's memory and links.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NVML_NVLINK_STATE_ACTIVE, NVML_NVLINK_STATE_INACTIVE, NVML_NVLINK_STATE_SLEEP,
};

use super::ffi::{self, Field};
use crate::gpu::hardware::HardwareReading;
use crate::model::hardware::RecoveryAction;

/// No card has this many NVLinks.
const MAX_LINKS: u64 = 64;
const FIELDS: [u32; 5] = [
    field_id::NVML_FI_DEV_REMAPPED_PENDING,
    field_id::NVML_FI_DEV_REMAPPED_FAILURE,
    field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    field_id::NVML_FI_DEV_PCIE_REPLAY_COUNTER,
    field_id::NVML_FI_DEV_NVLINK_LINK_COUNT,
];

pub fn read(
    nvml: &Nvml,
    device: &Device,
    is_in_mig_mode: bool,
) -> Result<HardwareReading, NvmlError> {
    let values = ffi::field_values(nvml, device, &FIELDS.map(Field::of_card))?;
    let [remap_pending, remap_failed, recovery_action, pcie_replays, link_count] =
        std::array::from_fn(|position| values[position]);
    let nvlinks = match link_count {
        Some(count @ 1..=MAX_LINKS) if !is_in_mig_mode => link_states(nvml, device, count as u32)?,
        _ => Vec::new(),
    };
    Ok(HardwareReading {
        is_remap_pending: remap_pending.and_then(flag),
        has_remap_failed: remap_failed.and_then(flag),
        recovery_action: recovery_action
            .and_then(|number| RecoveryAction::ALL.get(usize::try_from(number).ok()?).copied()),
        nvlinks,
        is_in_mig_mode,
        pcie_replays,
    })
}

/// Any other value is unknown, since a node may be drained for a flag that is set.
fn flag(value: u64) -> Option<bool> {
    (value <= 1).then_some(value == 1)
}

fn link_states(nvml: &Nvml, device: &Device, count: u32) -> Result<Vec<Option<bool>>, NvmlError> {
    let fields: Vec<Field> = (0..count)
        .map(|link| Field { id: field_id::NVML_FI_DEV_NVLINK_GET_STATE, scope: link })
        .collect();
    let is_up = |(state, link): (Option<u64>, u32)| match state.map(u32::try_from) {
        // An idle link sleeps to save power.
        Some(Ok(NVML_NVLINK_STATE_ACTIVE | NVML_NVLINK_STATE_SLEEP)) => Some(true),
        Some(Ok(NVML_NVLINK_STATE_INACTIVE)) => Some(false),
        Some(_) => None,
        // Cards before Hopper may have only this call.
        None => device.link_wrapper_for(link).is_active().ok(),
    };
    Ok(ffi::field_values(nvml, device, &fields)?.into_iter().zip(0..).map(is_up).collect())
}
