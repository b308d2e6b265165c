//! The NVML calls that nvml-wrapper lacks, or makes unsoundly.
#![allow(unsafe_code)]

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlProcessInfo_v2_t;

use crate::model::{GpuProcess, Instance, Mib, Pid};

pub fn instance(nvml: &Nvml, device: &Device) -> Result<Instance, NvmlError> {
    let gpu_id = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_id = nvml_sym(nvml.lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut place = Instance { gpu: 0, compute: 0 };
    // SAFETY: the handle lives as long as `device`, and each call writes one u32.
    unsafe {
        nvml_try(gpu_id(device.handle(), &raw mut place.gpu))?;
        nvml_try(compute_id(device.handle(), &raw mut place.compute))?;
    }
    Ok(place)
}

/// Compute, MPS and graphics processes, each once. These are the `_v2` lists, because drivers
/// 535.43 to 535.86 overrun the buffer of the `_v3` lists that the wrapper calls.
pub fn processes(nvml: &Nvml, device: &Device) -> Result<Vec<GpuProcess>, NvmlError> {
    let lib = nvml.lib();
    let lists = [
        (&lib.nvmlDeviceGetComputeRunningProcesses_v2, true),
        (&lib.nvmlDeviceGetMPSComputeRunningProcesses_v2, true),
        (&lib.nvmlDeviceGetGraphicsRunningProcesses_v2, false),
    ];
    let empty =
        nvmlProcessInfo_v2_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: 0, computeInstanceId: 0 };
    let mut all: Vec<GpuProcess> = Vec::new();
    for (nth, (call, computes)) in lists.into_iter().enumerate() {
        let read = |room: u32| {
            let (call, mut entries, mut count) =
                (nvml_sym(call.as_ref())?, vec![empty; room as usize], room);
            // SAFETY: the handle lives as long as `device`, and `entries` has room for `count`.
            nvml_try(unsafe { call(device.handle(), &raw mut count, entries.as_mut_ptr()) })?;
            entries.truncate(count as usize);
            Ok(entries)
        };
        let entries = match read(64) {
            Err(NvmlError::InsufficientSize(_)) => read(8192),
            entries => entries,
        };
        // Not every card has the other two lists.
        for entry in if nth == 0 { entries? } else { entries.unwrap_or_default() } {
            if all.iter().all(|process| process.pid != Pid(entry.pid)) {
                let memory =
                    (entry.usedGpuMemory != u64::MAX).then(|| Mib::from_bytes(entry.usedGpuMemory));
                all.push(GpuProcess { pid: Pid(entry.pid), memory, computes });
            }
        }
    }
    Ok(all)
}
