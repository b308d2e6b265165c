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
/// This file holds slurmd's own list of GPUs, as `sgpu setup` recorded it.
pub const GPU_MAP_FILE: &str = "gpu-map.json";
/// This file holds the boot id while an admin has released the GPUs.
pub const RELEASED_FILE: &str = "released";

/// The name of every file that sgpu makes in the state folder begins with one of these.
const SGPU_FILE_PREFIXES: [&str; 9] = [
    "spool",
    "bell",
    "reports",
    RELEASED_FILE,
    GPU_MAP_FILE,
    "daemon.lock",
    "collector.lock",
    NODE_FILE,
    COLLECTOR_FILE,
];

/// The magic numbers of NFS, SMB, CIFS, SMB2, Lustre, GPFS, BeeGFS and Ceph. Locking on these file
/// systems has corrupted databases.
const NETWORK_FILE_SYSTEMS: [u32; 8] =
    [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0bd0_0bd0, 0x4750_4653, 0x1983_0326, 0x00c3_6400];

/// Tries to lock for two seconds. If a service was killed just after a fork, its child shares the
/// lock until the child's program starts.
fn lock_with_retries(file: &File) -> Result<(), TryLockError> {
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

/// Takes the daemon's lock if `database` is the daemon's database in a state folder. No daemon can
/// start until the returned file is dropped.
pub fn keep_daemon_out(database: &Path) -> Result<Option<File>> {
    let lock = database.with_file_name("daemon.lock");
    if !database.ends_with(NODE_FILE) || !lock.exists() {
        return Ok(None);
    }
    let file = File::open(&lock).with_context(|| format!("cannot open {}", lock.display()))?;
    ensure!(
        file.try_lock().is_ok(),
        "the daemon is using {}: run `systemctl stop sgpu` first. Until it starts again, \
         the hooks of jobs wait in the spool",
        database.display()
    );
    Ok(Some(file))
}

fn cannot_use(folder: &Path, service: &str) -> String {
    let folder = folder.display();
    format!("cannot use the state folder {folder}: run the {service} as root, or set `state_dir`")
}

fn require_local_disk(folder: &Path, service: &str) -> Result<()> {
    let stats = nix::sys::statfs::statfs(folder).with_context(|| cannot_use(folder, service))?;
    if NETWORK_FILE_SYSTEMS.contains(&(stats.filesystem_type().0 as u32)) {
        return Err(needs_admin(anyhow!(
            "{} is on a network file system, where SQLite is unsafe: set `state_dir` to a local \
             disk",
            folder.display()
        )));
    }
    Ok(())
}

/// Makes the folder private, unless it holds the socket or other programs' files. Fails if
/// everyone can still write to the folder after that.
fn restrict_access(folder: &Path, socket: &Path, service: &str) -> Result<()> {
    let has_only_sgpu_files = fs::read_dir(folder)
        .with_context(|| cannot_use(folder, service))?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .all(|name| SGPU_FILE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    if has_only_sgpu_files && !socket.starts_with(folder) {
        fs::set_permissions(folder, Permissions::from_mode(0o700))
            .with_context(|| cannot_use(folder, service))?;
    }
    if fs::metadata(folder)?.mode() & 0o002 != 0 {
        return Err(needs_admin(anyhow!(
            "anyone can write to {}, and so forge records: set `state_dir` to a folder of its own",
            folder.display()
        )));
    }
    Ok(())
}

fn take_lock(folder: &Path, service: &str) -> Result<File> {
    let lock = File::options()
        .create(true)
        .append(true)
        .open(folder.join(format!("{service}.lock")))
        .with_context(|| cannot_use(folder, service))?;
    match lock_with_retries(&lock) {
        Err(TryLockError::WouldBlock) => bail!(
            "another sgpu {service} is already running on {}: stop it first, or set another \
             `state_dir`",
            folder.display()
        ),
        locked => locked.with_context(|| cannot_use(folder, service))?,
    }
    Ok(lock)
}

/// A service's claim on the state folder. Dropping it releases the lock and removes the socket.
pub struct StateDir {
    _lock: File,
    socket: Option<PathBuf>,
}

impl StateDir {
    /// Creates, checks and locks the state folder. `service` is "daemon" or "collector", and one of
    /// each may use the same folder.
    pub fn claim(config: &Config, service: &str) -> Result<Self> {
        let folder = &config.state_dir;
        // The socket's folder is made first and is open to everyone, because it may be the state
        // folder's parent.
        umask(Mode::from_bits_truncate(0o022));
        if service == "daemon"
            && let Some(parent) = config.socket.parent()
        {
            fs::create_dir_all(parent).with_context(|| {
                format!("cannot make {}: run the daemon as root, or set `socket`", parent.display())
            })?;
        }
        umask(Mode::from_bits_truncate(0o077));
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| cannot_use(folder, service))?;

        require_local_disk(folder, service)?;
        restrict_access(folder, &config.socket, service)?;
        Ok(Self { _lock: take_lock(folder, service)?, socket: None })
    }

    pub fn listen(&mut self, socket: &Path) -> Result<UnixListener> {
        let shown = socket.display();
        ensure!(
            UnixStream::connect(socket).is_err(),
            "another daemon is already answering at {shown}: stop it first, or set another `socket`"
        );
        if fs::symlink_metadata(socket).is_ok_and(|file| file.file_type().is_socket()) {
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
        if let Some(socket) = &self.socket
            && let Err(error) = fs::remove_file(socket)
        {
            tracing::debug!("cannot remove the socket {}: {error}", socket.display());
        }
    }
}
