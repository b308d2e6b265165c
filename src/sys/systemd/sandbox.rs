//! Detects a folder that the unit's sandbox hides or makes read-only, before anything is written
//! there.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use procfs::process::{MountInfo, Process};

/// Fails for a path at which the service cannot keep files. `setting` is the name of the setting
/// that gave the path, for the error message.
pub fn check_writable(path: &Path, setting: &str, unit: &str) -> Result<()> {
    if !super::is_supervising() {
        return Ok(());
    }
    // If the mounts cannot be read, the first write reports what is wrong.
    let mounts = match Process::myself().and_then(|process| process.mountinfo()) {
        Ok(mounts) => mounts,
        Err(error) => {
            tracing::debug!("cannot read this process's mounts: {error}");
            return Ok(());
        }
    };
    let shown = path.display();
    match restriction(&resolve_links(path), &mounts.0) {
        None => Ok(()),
        Some(Restriction::PrivateTmp) => bail!(
            "{shown} is in the service's private temporary folder (PrivateTmp), which nobody \
             else sees and systemd deletes at every stop. Set {setting} to a lasting place, \
             such as under /var/lib or /srv"
        ),
        Some(Restriction::ReadOnly) => bail!(
            "{shown} is mounted read-only for this service (ProtectSystem or ProtectHome). \
             Set {setting} to another place, or make the folder and add \
             `ReadWritePaths={shown}` under [Service] with `systemctl edit {unit}`"
        ),
    }
}

#[derive(Debug, PartialEq)]
enum Restriction {
    PrivateTmp,
    ReadOnly,
}

/// Resolves the part of the path that exists already.
fn resolve_links(path: &Path) -> PathBuf {
    let resolve = |ancestor: &Path| {
        Some(ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?))
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

fn restriction(path: &Path, mounts: &[MountInfo]) -> Option<Restriction> {
    // Of several mounts on one folder, the last is on top, and `max_by_key` gives the last.
    let mount = mounts
        .iter()
        .filter(|mount| path.starts_with(&mount.mount_point))
        .max_by_key(|mount| mount.mount_point.components().count())?;
    if mount.root.contains("/systemd-private-") {
        return Some(Restriction::PrivateTmp);
    }
    // A file system that is itself read-only, as after a disk error, is not the sandbox's doing.
    if mount.mount_options.contains_key("ro") && !mount.super_options.contains_key("ro") {
        return Some(Restriction::ReadOnly);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_topmost_mount_over_a_path_decides() {
        let mounts = [
            "1 0 254:0 / / rw - ext4 /dev/vda rw",
            "2 1 0:30 / /tmp rw - tmpfs tmpfs rw",
            "3 2 0:30 /systemd-private-1a-sgpu.service-x/tmp /tmp rw - tmpfs tmpfs rw",
            "4 3 0:30 /shared /tmp/shared rw - tmpfs tmpfs rw",
            "5 1 254:0 /usr /usr ro - ext4 /dev/vda rw",
            "6 5 254:0 /usr/local/reports /usr/local/reports rw - ext4 /dev/vda rw",
            "7 1 254:16 / /broken ro - ext4 /dev/vdb ro",
        ]
        .map(|line| MountInfo::from_line(line).unwrap());
        for (path, expected) in [
            ("/var/lib/sgpu", None),
            ("/tmp/reports", Some(Restriction::PrivateTmp)),
            ("/tmp/shared/reports", None),
            ("/tmpfiles", None),
            ("/usr/local/sgpu", Some(Restriction::ReadOnly)),
            ("/usr/local/reports/gpu", None),
            ("/broken/sgpu", None),
        ] {
            assert_eq!(restriction(Path::new(path), &mounts), expected, "{path}");
        }
    }
}
