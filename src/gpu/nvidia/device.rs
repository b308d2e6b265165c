//! Reads what cards and MIG instances have in common: an identity, memory and processes.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::calls::{Call, Calls};
use super::ffi::{self, Memory};
use crate::model::{DeviceIdentity, DeviceReading, GpuUuid, Mib, MigInstance, Share};

/// Drivers before 510 have only the first form of the call, which counts reserved memory as used.
fn memory(nvml: &Nvml, device: &Device) -> Result<Memory, NvmlError> {
    match device.memory_info() {
        Ok(memory) => Ok(Memory { total: memory.total, free: memory.free, used: memory.used }),
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            ffi::memory_v1(nvml, device)
        }
        Err(error) => Err(error),
    }
}

pub fn identify(
    nvml: &Nvml,
    device: &Device,
    calls: &Calls,
    instance: Option<MigInstance>,
    share: Share,
) -> Result<DeviceIdentity, NvmlError> {
    let memory = calls.make(Call::Memory, || memory(nvml, device));
    Ok(DeviceIdentity {
        uuid: GpuUuid(device.uuid()?),
        model: device.name().ok(),
        memory: memory.ok().map(|memory| Mib::from_bytes(memory.total)),
        instance,
        own_minor: None,
        share,
    })
}

/// Reads a device's processes and memory. The caller adds the means over time.
pub fn read(
    nvml: &Nvml,
    device: &Device,
    calls: &Calls,
    identity: DeviceIdentity,
) -> DeviceReading {
    let mut processes =
        calls.make(Call::Processes, || ffi::processes(nvml, device, identity.instance)).ok();
    for process in processes.iter_mut().flatten() {
        process.memory =
            process.memory.filter(|used| identity.memory.is_none_or(|total| *used <= total));
    }
    let mut reading = DeviceReading { processes, ..DeviceReading::empty(identity) };
    match calls.make(Call::Memory, || memory(nvml, device)) {
        Ok(memory) if memory.used.max(memory.free) > memory.total => {
            calls.note_impossible(Call::Memory)
        }
        Ok(memory) => {
            reading.instant.memory = Some(Mib::from_bytes(memory.used));
            reading.memory_free = Some(Mib::from_bytes(memory.free));
        }
        // With unified memory there is no total, and the processes' sum is all that is known.
        // A call that is turned off gives the same error, and says nothing about the memory.
        Err(NvmlError::NotSupported) if calls.is_enabled(Call::Memory) => {
            reading.instant.memory = reading.process_memory();
        }
        Err(_) => {}
    }
    reading
}

/// The compute instances of one GPU instance each report the memory that all of them use. This
/// keeps that figure apart, and takes the sum of the instance's own processes in its place.
pub fn keep_own_memory(reading: &mut DeviceReading) {
    reading.shared_memory_used = reading.instant.memory;
    reading.instant.memory = reading.process_memory();
}
