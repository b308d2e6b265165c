//! Reads the facts that show which container a process is in.

use std::os::unix::fs::MetadataExt;

use super::cgroup;
use super::table::{MAX_ANCESTORS, open};
use crate::model::{Pid, ProcessOrigin, Uid};

/// Only root and the process's owner can read its mount namespace.
pub fn mount_namespace(pid: Pid) -> Option<u64> {
    std::fs::metadata(format!("/proc/{pid}/ns/mnt")).ok().map(|file| file.ino())
}

pub fn origin(pid: Pid) -> ProcessOrigin {
    let groups = open(pid).and_then(|(process, _)| process.cgroups().ok());
    let container = groups.iter().flat_map(|groups| &groups.0).find_map(|group| {
        Some((cgroup::container_in(&group.pathname)?, cgroup::user_in(&group.pathname)))
    });
    let ancestors =
        std::iter::successors(open(pid), |(_, stat)| open(Pid(stat.ppid.cast_unsigned())));
    let lineage = ancestors.take(MAX_ANCESTORS as usize).filter_map(|(process, stat)| {
        Some((Pid(stat.pid.cast_unsigned()), Uid(process.status().ok()?.ruid)))
    });
    let (cgroup_id, slice_of) = container.unzip();
    ProcessOrigin {
        cgroup_id,
        slice_of: slice_of.flatten(),
        mount_namespace: mount_namespace(pid),
        lineage: lineage.collect(),
    }
}
