//! Which processes have memory on an AMD GPU. The driver does not say how busy each keeps it.

use std::path::PathBuf;
use std::{fs, io};

use nix::errno::Errno;

use super::topology::KfdGpuId;
use crate::gpu::sysfs::{entries, read_number};
use crate::model::{GpuProcess, Mib, Pid, ProcessKind};

const PROCESSES: &str = "/sys/class/kfd/kfd/proc";

/// A process that has opened the driver, and the folders of all its contexts.
struct KfdProcess {
    pid: Pid,
    folders: Vec<PathBuf>,
}

impl KfdProcess {
    fn bytes_on(&self, gpu: KfdGpuId) -> io::Result<u64> {
        let mut total: u64 = 0;
        for folder in &self.folders {
            match read_number(&folder.join(format!("vram_{}", gpu.0))) {
                Ok(bytes) => total = total.saturating_add(bytes),
                // The process may not see this GPU, or has just ended.
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(total)
    }
}

/// A file in /sys that is removed between its opening and its reading gives `ENODEV`.
fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::ENOENT | Errno::ENODEV))
}

pub struct KfdProcesses(Vec<KfdProcess>);

impl KfdProcesses {
    /// Returns None if the driver's list cannot be read.
    pub fn list() -> Option<Self> {
        let mut processes = Vec::new();
        for entry in fs::read_dir(PROCESSES).ok()?.flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let contexts = entries(&entry.path()).filter(|(name, _)| name.starts_with("context_"));
            let folders = contexts.map(|(_, folder)| folder).chain([entry.path()]).collect();
            processes.push(KfdProcess { pid, folders });
        }
        processes.sort_by_key(|process| process.pid);
        Some(Self(processes))
    }

    /// A process has a file for every GPU that it may see, so only one with memory counts. Returns
    /// None if a file cannot be read, since its process may be on this GPU or not.
    pub fn on(&self, gpu: KfdGpuId) -> Option<Vec<GpuProcess>> {
        let mut with_memory = Vec::new();
        for process in &self.0 {
            let bytes = process.bytes_on(gpu).ok()?;
            if bytes > 0 {
                let memory = Some(Mib::from_bytes(bytes));
                with_memory.push(GpuProcess {
                    pid: process.pid,
                    memory,
                    kind: ProcessKind::Compute,
                });
            }
        }
        Some(with_memory)
    }
}
