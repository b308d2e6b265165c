//! What a job's cgroup has counted, in cgroup v2 or v1.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use crate::model::{Mib, Millis};

const HUGE_PAGE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub cpu: Option<Millis>,
    pub memory: Option<CgroupMemory>,
}

/// A cgroup's memory counters, all in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CgroupMemory {
    /// Anonymous and shared memory. The page cache is left out, because it grows to fill whatever
    /// the job was given.
    used: u64,
    /// The rest of what is charged to the cgroup, which is mostly page cache.
    cache: u64,
    /// The kernel's high-water mark of `used` plus `cache`. cgroup v2 has it from Linux 5.19.
    peak: Option<u64>,
    /// The memory that all page faults so far can have brought in.
    faulted: u64,
}

impl CgroupMemory {
    pub fn used(&self) -> Mib {
        Mib::from_bytes(self.used)
    }

    pub fn has_peak(&self) -> bool {
        self.peak.is_some()
    }

    /// The most RAM that the job has used since an earlier reading, as far as the counters show.
    ///
    /// A new high-water mark may be a spike, or a file that was written and deleted again. Writing
    /// a file causes no page faults, so only as much of the rise counts as faults can explain.
    pub fn highest_since(&self, earlier: &Self) -> Mib {
        let Some(peak) = self.peak.filter(|peak| Some(*peak) > earlier.peak) else {
            return self.used();
        };
        let without_cache = peak.saturating_sub(self.cache.max(earlier.cache));
        let explained = earlier.used.saturating_add(self.faulted.saturating_sub(earlier.faulted));
        Mib::from_bytes(without_cache.min(explained).max(self.used))
    }
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Reads lines of `NAME NUMBER`. A missing file has none.
fn read_named_numbers(path: &Path) -> HashMap<String, u64> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect()
}

/// What a cgroup version calls its files, and the lines of its `memory.stat`.
struct MemoryNames {
    anonymous: &'static str,
    shared: &'static str,
    faults: &'static str,
    current_file: &'static str,
    peak_file: &'static str,
}

const V2: MemoryNames = MemoryNames {
    anonymous: "anon",
    shared: "shmem",
    faults: "pgfault",
    current_file: "memory.current",
    peak_file: "memory.peak",
};
const V1: MemoryNames = MemoryNames {
    anonymous: "total_rss",
    shared: "total_shmem",
    faults: "total_pgfault",
    current_file: "memory.usage_in_bytes",
    peak_file: "memory.max_usage_in_bytes",
};

fn memory(cgroup_folder: &Path, names: &MemoryNames) -> Option<CgroupMemory> {
    // The peak is read first, so that it cannot include cache that the other figures lack.
    let peak = read_number(&cgroup_folder.join(names.peak_file));
    let stat = read_named_numbers(&cgroup_folder.join("memory.stat"));
    let current = read_number(&cgroup_folder.join(names.current_file));
    let count = |name: &str| stat.get(name).copied().unwrap_or_default();
    let used = stat.get(names.anonymous)?.saturating_add(count(names.shared));
    let faulted_small = count(names.faults).saturating_mul(procfs::page_size());
    let faulted_huge = count("thp_fault_alloc").saturating_mul(HUGE_PAGE_BYTES);
    Some(CgroupMemory {
        used,
        cache: current.unwrap_or_default().saturating_sub(used),
        // Without the current total, the cache cannot be subtracted from the peak.
        peak: current.and(peak),
        faulted: faulted_small.saturating_add(faulted_huge),
    })
}

impl Counters {
    /// `root` is where cgroups are mounted, and `cgroup_folder` is the job's.
    pub fn read(root: &Path, cgroup_folder: &str) -> Self {
        let v2_micros =
            read_named_numbers(&root.join(cgroup_folder).join("cpu.stat")).remove("usage_usec");
        let v1_nanos =
            || read_number(&root.join("cpuacct").join(cgroup_folder).join("cpuacct.usage"));
        let micros = v2_micros.or_else(|| Some(v1_nanos()? / 1000));
        Self {
            cpu: micros.map(|micros| Millis((micros / 1000).cast_signed())),
            memory: memory(&root.join(cgroup_folder), &V2)
                .or_else(|| memory(&root.join("memory").join(cgroup_folder), &V1)),
        }
    }

    /// Keeps the earlier figure for each counter that is missing because the cgroup was removed.
    pub fn or(self, earlier: Self) -> Self {
        Self { cpu: self.cpu.or(earlier.cpu), memory: self.memory.or(earlier.memory) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_read_in_both_versions() {
        for files in [
            [
                ("slurm/job_4/cpu.stat", "usage_usec 2500000\nuser_usec 1\n"),
                (
                    "slurm/job_4/memory.stat",
                    "anon 3145728\nfile 3145728\nshmem 1048576\npgfault 900000\n",
                ),
                ("slurm/job_4/memory.current", "6291456\n"),
                ("slurm/job_4/memory.peak", "12582912\n"),
            ],
            [
                ("cpuacct/slurm/job_4/cpuacct.usage", "2500000000\n"),
                (
                    "memory/slurm/job_4/memory.stat",
                    "rss 0\ntotal_cache 2097152\ntotal_rss 4194304\ntotal_pgfault 900000\n",
                ),
                ("memory/slurm/job_4/memory.usage_in_bytes", "6291456\n"),
                ("memory/slurm/job_4/memory.max_usage_in_bytes", "12582912\n"),
            ],
        ] {
            let root = tempfile::tempdir().unwrap();
            for (name, text) in files {
                fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
                fs::write(root.path().join(name), text).unwrap();
            }
            let counters = Counters::read(root.path(), "slurm/job_4");
            let memory = counters.memory.unwrap();
            assert_eq!(counters.cpu, Some(Millis(2500)));
            assert_eq!(memory.used(), Mib(4));
            assert_eq!(memory.highest_since(&CgroupMemory::default()), Mib(10));
        }
    }

    #[test]
    fn only_a_rise_of_the_peak_that_was_not_cache_is_a_spike() {
        let in_mib = |[used, cache, peak, faulted]: [u64; 4]| CgroupMemory {
            used: used << 20,
            cache: cache << 20,
            peak: Some(peak << 20),
            faulted: faulted << 20,
        };
        let earlier = in_mib([100, 50, 150, 100]);
        for (case, now, expected) in [
            ("a spike", [100, 50, 950, 900], 900),
            ("files were read", [100, 850, 950, 900], 100),
            ("a file was written and deleted", [100, 50, 950, 100], 100),
            ("a spike, and then the cache was dropped", [100, 0, 950, 9000], 900),
            ("the mark is an old one", [20, 0, 150, 9000], 20),
        ] {
            assert_eq!(in_mib(now).highest_since(&earlier), Mib(expected), "{case}");
        }
    }
}
