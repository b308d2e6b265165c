//! The NVML calls that nvml-wrapper lacks, or makes unsoundly.
#![allow(unsafe_code)]

use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::FieldValueSample;
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlEventData_t, nvmlFieldValue_t, nvmlMemory_t, nvmlProcessInfo_v2_t, nvmlValue_t,
};

use super::xids::XidEvent;
use crate::model::{GpuProcess, Mib, MigInstance, Pid, ProcessKind};

/// What NVML gives for an instance id that does not apply.
const NO_INSTANCE: u32 = u32::MAX;
const UNKNOWN_XID: i64 = 999;
/// A driver that has no value for a counter can give one with all bits set.
pub const MAX_COUNTER: u64 = u64::MAX / 2;

/// A device's memory, in bytes.
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

pub fn memory_v1(nvml: &Nvml, device: &Device) -> Result<Memory, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle lives as long as `device`, and the call writes one such struct.
    nvml_try(unsafe { call(device.handle(), &raw mut memory) })?;
    Ok(Memory { total: memory.total, free: memory.free, used: memory.used })
}

pub fn handle_address(device: &Device) -> usize {
    // SAFETY: the address is only compared, and never used as a handle.
    unsafe { device.handle() }.addr()
}

/// Takes one waiting XID. The wrapper's own call drops the ids of the MIG instance.
pub fn next_xid(nvml: &Nvml, set: &EventSet) -> Result<XidEvent, NvmlError> {
    let wait = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let mut event = nvmlEventData_t {
        device: std::ptr::null_mut(),
        eventType: 0,
        eventData: 0,
        gpuInstanceId: NO_INSTANCE,
        computeInstanceId: NO_INSTANCE,
    };
    // SAFETY: the handle lives as long as `set`, and the call writes one such struct.
    nvml_try(unsafe { wait(set.handle(), &raw mut event, 0) })?;
    Ok(XidEvent {
        handle: event.device.addr(),
        gpu_instance: Some(event.gpuInstanceId).filter(|id| *id != NO_INSTANCE),
        compute_instance: Some(event.computeInstanceId).filter(|id| *id != NO_INSTANCE),
        code: u32::try_from(event.eventData).map_or(UNKNOWN_XID, i64::from),
    })
}

pub fn instance(nvml: &Nvml, device: &Device) -> Result<MigInstance, NvmlError> {
    let gpu_id = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_id = nvml_sym(nvml.lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut ids = MigInstance { gpu: 0, compute: 0 };
    // SAFETY: the handle lives as long as `device`, and each call writes one u32.
    unsafe {
        nvml_try(gpu_id(device.handle(), &raw mut ids.gpu))?;
        nvml_try(compute_id(device.handle(), &raw mut ids.compute))?;
    }
    Ok(ids)
}

/// One of the values that NVML can give in a single call.
#[derive(Clone, Copy)]
pub struct Field {
    pub id: u32,
    /// For the field of a link, this is the link's number.
    pub scope: u32,
}

impl Field {
    pub fn of_card(id: u32) -> Self {
        Self { id, scope: 0 }
    }
}

/// Gives one entry for each field, which is None if the driver has no value for it. The wrapper's
/// own call cannot name a link.
pub fn field_values(
    nvml: &Nvml,
    device: &Device,
    fields: &[Field],
) -> Result<Vec<Option<u64>>, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceGetFieldValues.as_ref())?;
    let request = |field: &Field| nvmlFieldValue_t {
        fieldId: field.id,
        scopeId: field.scope,
        timestamp: 0,
        latencyUsec: 0,
        valueType: 0,
        nvmlReturn: 0,
        value: nvmlValue_t { ullVal: 0 },
    };
    let mut values: Vec<nvmlFieldValue_t> = fields.iter().map(request).collect();
    let count = i32::try_from(values.len()).map_err(|_| NvmlError::InvalidArg)?;
    // SAFETY: the handle lives as long as `device`, and `values` has `count` entries.
    nvml_try(unsafe { call(device.handle(), count, values.as_mut_ptr()) })?;
    Ok(values.into_iter().map(whole_number).collect())
}

fn whole_number(field: nvmlFieldValue_t) -> Option<u64> {
    match FieldValueSample::try_from(field).ok()?.value.ok()? {
        SampleValue::U32(value) => (value != u32::MAX).then_some(value.into()),
        SampleValue::U64(value) => (value < MAX_COUNTER).then_some(value),
        SampleValue::I64(value) => value.try_into().ok(),
        SampleValue::F64(_) => None,
    }
}

/// The card's fan speed, as nvidia-smi shows it. The wrapper has only the call for one fan.
pub fn fan_percent(nvml: &Nvml, device: &Device) -> Result<u32, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceGetFanSpeed.as_ref())?;
    let mut percent = 0;
    // SAFETY: the handle lives as long as `device`, and the call writes one u32.
    nvml_try(unsafe { call(device.handle(), &raw mut percent) })?;
    Ok(percent)
}

/// Compute, MPS and graphics processes, each once. These are the `_v2` lists, because drivers
/// 535.43 to 535.86 overrun the buffer of the `_v3` lists that the wrapper calls.
pub fn processes(
    nvml: &Nvml,
    device: &Device,
    instance: Option<MigInstance>,
) -> Result<Vec<GpuProcess>, NvmlError> {
    let lib = nvml.lib();
    let lists = [
        (&lib.nvmlDeviceGetComputeRunningProcesses_v2, ProcessKind::Compute),
        (&lib.nvmlDeviceGetMPSComputeRunningProcesses_v2, ProcessKind::Mps),
        (&lib.nvmlDeviceGetGraphicsRunningProcesses_v2, ProcessKind::Graphics),
    ];
    let empty =
        nvmlProcessInfo_v2_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: 0, computeInstanceId: 0 };
    let mut processes: Vec<GpuProcess> = Vec::new();
    for (call, kind) in lists {
        let read = |capacity: u32| {
            let call = nvml_sym(call.as_ref())?;
            let mut entries = vec![empty; capacity as usize];
            let mut count = capacity;
            // SAFETY: the handle lives as long as `device`, and `entries` has room for `count`.
            nvml_try(unsafe { call(device.handle(), &raw mut count, entries.as_mut_ptr()) })?;
            entries.truncate(count as usize);
            Ok(entries)
        };
        let entries = match read(64) {
            Err(NvmlError::InsufficientSize(_)) => read(8192),
            entries => entries,
        };
        let entries = match entries {
            Ok(entries) => entries,
            Err(error) if kind == ProcessKind::Compute => return Err(error),
            // Not every card has the other two lists.
            Err(_) => continue,
        };
        for entry in entries {
            let is_in_other_instance = instance.is_some_and(|ids| {
                entry.computeInstanceId != NO_INSTANCE && entry.computeInstanceId != ids.compute
            });
            if is_in_other_instance {
                continue;
            }
            if let Some(known) = processes.iter_mut().find(|process| process.pid == Pid(entry.pid))
            {
                known.kind = if kind == ProcessKind::Graphics { ProcessKind::Both } else { kind };
            } else {
                let memory =
                    (entry.usedGpuMemory != u64::MAX).then(|| Mib::from_bytes(entry.usedGpuMemory));
                processes.push(GpuProcess { pid: Pid(entry.pid), memory, kind });
            }
        }
    }
    Ok(processes)
}
