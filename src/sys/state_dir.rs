//! The state folder: the names of its files, and the lock and socket that a service holds.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::stat::{Mode, umask};
use tokio::net::UnixListener;

use crate::config::Config;
use crate::sys::systemd::needs_admin;

pub const NODE_FILE: &str = "sgpu.db";
pub const COLLECTOR_FILE: &str = "collector.db";
/// Holds slurmd's own list of GPUs, as `sgpu setup` recorded it.
pub const GPU_MAP_FILE: &str = "gpu-map.json";
/// Holds the boot's id while an admin has the GPUs released.
pub const RELEASED_FILE: &str = "released";

/// NFS, SMB, CIFS, SMB2, Lustre, GPFS, BeeGFS and Ceph, whose locks have corrupted databases.
const NETWORK_FILE_SYSTEMS: [u32; 8] =
    [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0bd0_0bd0, 0x4750_4653, 0x1983_0326, 0x00c3_6400];

/// A child that a killed service had just forked shares its lock, until the child's program starts.
fn lock_patiently(file: &File) -> Result<(), TryLockError> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

/// Holds the daemon's lock, if a database is the one in a state folder.
pub fn keep_daemon_out(database: &Path) -> Result<Option<File>> {
    let lock = database.with_file_name("daemon.lock");
    if !database.ends_with(NODE_FILE) || !lock.exists() {
        return Ok(None);
    }
    let file = File::open(&lock).with_context(|| format!("cannot open {}", lock.display()))?;
    ensure!(
        file.try_lock().is_ok(),
        "the daemon is using {}: run `systemctl stop sgpu` first. Jobs' hooks wait in the spool meanwhile",
        database.display()
    );
    Ok(Some(file))
}

pub struct StateDir {
    _lock: File,
    socket: Option<PathBuf>,
}

impl StateDir {
    /// `service` is "daemon" or "collector", and there may be one of each.
    pub fn claim(config: &Config, service: &str) -> Result<Self> {
        let (folder, shown) = (&config.state_dir, config.state_dir.display());
        let way_out = || {
            format!(
                "cannot use the state folder {shown}: run the {service} as root, or set `state_dir`"
            )
        };
        // The socket's folder comes first, since it may be the state folder's parent.
        umask(Mode::from_bits_truncate(0o022));
        if let Some(parent) = config.socket.parent().filter(|_| service == "daemon") {
            fs::create_dir_all(parent).with_context(|| {
                format!("cannot make {}: run the daemon as root, or set `socket`", parent.display())
            })?;
        }
        umask(Mode::from_bits_truncate(0o077));
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(way_out)?;

        let kind =
            nix::sys::statfs::statfs(folder).with_context(way_out)?.filesystem_type().0 as u32;
        if NETWORK_FILE_SYSTEMS.contains(&kind) {
            return Err(needs_admin(anyhow!(
                "{shown} is on a network file system, where SQLite is unsafe: set `state_dir` to a local disk"
            )));
        }
        let is_ours = |name: &str| {
            [
                "spool",
                "bell",
                "reports",
                RELEASED_FILE,
                GPU_MAP_FILE,
                "daemon.lock",
                "collector.lock",
                NODE_FILE,
                COLLECTOR_FILE,
            ]
            .iter()
            .any(|own| name.starts_with(own))
        };
        let mut names = fs::read_dir(folder)
            .with_context(way_out)?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        if names.all(|name| is_ours(&name)) && !config.socket.starts_with(folder) {
            fs::set_permissions(folder, Permissions::from_mode(0o700)).with_context(way_out)?;
        }
        if fs::metadata(folder)?.mode() & 0o002 != 0 {
            return Err(needs_admin(anyhow!(
                "anyone can write to {shown}, and so forge records: set `state_dir` to a folder of its own"
            )));
        }

        let lock = File::options()
            .create(true)
            .append(true)
            .open(folder.join(format!("{service}.lock")))
            .with_context(way_out)?;
        match lock_patiently(&lock) {
            Err(TryLockError::WouldBlock) => bail!(
                "another sgpu {service} is already running on {shown}: stop it first, or set another `state_dir`"
            ),
            locked => locked.with_context(way_out)?,
        }
        Ok(Self { _lock: lock, socket: None })
    }

    pub fn listen(&mut self, socket: &Path) -> Result<UnixListener> {
        let shown = socket.display();
        ensure!(
            UnixStream::connect(socket).is_err(),
            "another daemon is already answering at {shown}: stop it first, or set another `socket`"
        );
        if fs::symlink_metadata(socket).is_ok_and(|left| left.file_type().is_socket()) {
            fs::remove_file(socket)
                .with_context(|| format!("cannot remove the old socket {shown}"))?;
        }
        let listener = UnixListener::bind(socket)
            .with_context(|| format!("cannot listen at {shown}: set another `socket`"))?;
        self.socket = Some(socket.to_owned());
        fs::set_permissions(socket, Permissions::from_mode(0o666))?;
        Ok(listener)
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        self.socket.as_ref().map(fs::remove_file);
    }
}
