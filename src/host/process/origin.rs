//! Where a process stands among containers.

use std::os::unix::fs::MetadataExt;

use super::cgroup;
use super::table::{MAX_ANCESTORS, open};
use crate::model::{Pid, ProcessOrigin, Uid};

/// Only root and the process's owner can read it.
pub fn mount_namespace(pid: Pid) -> Option<u64> {
    std::fs::metadata(format!("/proc/{pid}/ns/mnt")).ok().map(|file| file.ino())
}

pub fn origin(pid: Pid) -> ProcessOrigin {
    let groups = open(pid).and_then(|(process, _)| process.cgroups().ok());
    let inside = groups.iter().flat_map(|groups| &groups.0).find_map(|group| {
        Some((cgroup::container_in(&group.pathname)?, cgroup::user_in(&group.pathname)))
    });
    let ancestors =
        std::iter::successors(open(pid), |(_, stat)| open(Pid(stat.ppid.cast_unsigned())));
    let lineage = ancestors.take(MAX_ANCESTORS as usize).filter_map(|(process, stat)| {
        Some((Pid(stat.pid.cast_unsigned()), Uid(process.status().ok()?.ruid)))
    });
    let (cgroup_id, slice_of) = inside.unzip();
    ProcessOrigin {
        cgroup_id,
        slice_of: slice_of.flatten(),
        mount_namespace: mount_namespace(pid),
        lineage: lineage.collect(),
    }
}
