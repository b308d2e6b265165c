//! Which processes have memory on an AMD GPU. The driver does not say how busy each keeps it.

use std::fs;
use std::path::{Path, PathBuf};

use super::sysfs::{entries, read_number};
use super::topology::KfdGpuId;
use crate::model::{GpuProcess, Mib, Pid, ProcessKind};

const PROCESSES: &str = "/sys/class/kfd/kfd/proc";

/// A process that has opened the driver, and the folders of all its contexts.
struct KfdProcess {
    pid: Pid,
    folders: Vec<PathBuf>,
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

    /// A process has a file for every GPU that it may see, so only one with memory counts.
    pub fn on(&self, gpu: KfdGpuId) -> Vec<GpuProcess> {
        let file = format!("vram_{}", gpu.0);
        // The file is missing if the process has just ended, or may not see this GPU.
        let bytes_in = |folder: &Path| read_number::<u64>(&folder.join(&file)).unwrap_or(0);
        let with_memory = self.0.iter().filter_map(|process| {
            let bytes = process.folders.iter().map(|folder| bytes_in(folder));
            let bytes = bytes.fold(0, u64::saturating_add);
            let memory = Some(Mib::from_bytes(bytes));
            (bytes > 0).then_some(GpuProcess {
                pid: process.pid,
                memory,
                kind: ProcessKind::Compute,
            })
        });
        with_memory.collect()
    }
}
