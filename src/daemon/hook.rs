//! What Slurm's Prolog and Epilog run. It must never fail or stall a job, so it starts no
//! runtime, NVML, NSS or Slurm command, and always ends in time with success.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::statvfs::statvfs;

use crate::config::{Config, PATH_VARIABLE};
use crate::model::HookKind;
use crate::slurm::spool::{Spool, SpoolFile};
use crate::sys::clock;
use crate::sys::state_dir::NODE_FILE;

/// A hook that has not written its file by now gives up. The daemon then gets the job's times
/// from Slurm.
const TIMEOUT: Duration = Duration::from_millis(500);
/// With no daemon, hooks of jobs without GPUs are kept only while the spool is shorter than this.
const SHORT_SPOOL_FILES: usize = 100;
/// In a spool that is longer than this, hooks of GPU jobs are kept only if a daemon has run on this
/// node before and the disk has room.
const LONG_SPOOL_FILES: usize = 10_000;
/// The spool leaves this percentage of its disk to the jobs, or the amounts below if they are less.
const RESERVE_PERCENT: u64 = 2;
const RESERVE_BYTES: u64 = 256 << 20;
const RESERVE_INODES: u64 = 50_000;

/// Does the work on a thread that is left behind if a file system or a pipe blocks it.
pub fn run(arguments: Vec<OsString>) {
    let (done, finished) = mpsc::channel::<()>();
    let work = move || {
        if let Err(error) = record(&arguments) {
            let _ = writeln!(
                std::io::stderr(),
                "sgpu hook: {error:#}; the daemon will ask Slurm instead"
            );
        }
        drop(done);
    };
    // A limit on file size must be an error, not a signal that ends us.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_block();
    if std::thread::Builder::new().stack_size(512 << 10).spawn(work).is_ok() {
        let _ = finished.recv_timeout(TIMEOUT);
    }
}

fn record(arguments: &[OsString]) -> Result<()> {
    let clocks = clock::both();
    let words: Vec<&str> = arguments.iter().filter_map(|argument| argument.to_str()).collect();
    let kind = words.iter().find_map(|word| HookKind::from_word(word));
    let kind = kind.context("the argument must be `prolog` or `epilog`")?;
    let config = config_path(&words);

    let file = SpoolFile::from_environment(kind, clocks, clock::boot_id());
    // A file that the daemon could not use is not written.
    file.hook()?;
    let state_dir = Config::state_dir_despite_errors(config.as_deref());
    let spool = Spool::new(&state_dir);
    if spool.has_listener() || should_keep_without_daemon(&file, &spool, &state_dir)? {
        spool
            .write(&file)
            .with_context(|| format!("cannot write under {}", state_dir.display()))?;
    }
    Ok(())
}

/// The arguments are read by hand, because no mistake in them may make the hook fail.
fn config_path(words: &[&str]) -> Option<PathBuf> {
    let after_flag = words.iter().copied().skip_while(|word| *word != "--config").nth(1);
    match after_flag.or_else(|| words.iter().find_map(|word| word.strip_prefix("--config="))) {
        Some(path) => Some(PathBuf::from(path)),
        None => std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from),
    }
}

/// Nothing empties the spool of a node without a daemon, and that is every node without GPUs.
fn should_keep_without_daemon(file: &SpoolFile, spool: &Spool, state_dir: &Path) -> Result<bool> {
    if !file.names_gpus() {
        return Ok(!spool.has_at_least(SHORT_SPOOL_FILES));
    }
    let obstacle = if !state_dir.join(NODE_FILE).exists() {
        "no daemon has ever run on this node"
    } else if is_nearly_full(state_dir) {
        "the daemon is not running and the disk is nearly full"
    } else {
        return Ok(true);
    };
    if spool.has_at_least(LONG_SPOOL_FILES) {
        bail!(
            "{LONG_SPOOL_FILES} hooks are waiting under {} and {obstacle}, so this \
             one is not kept: start `sgpu daemon`",
            state_dir.display()
        );
    }
    Ok(true)
}

fn is_nearly_full(folder: &Path) -> bool {
    let Ok(disk) = statvfs(folder) else { return false };
    // A file system that does not count its inodes reports a total of 0, and so is never low.
    let is_low = |free: u64, total: u64, reserve: u64| {
        free < reserve.min(total.saturating_mul(RESERVE_PERCENT) / 100)
    };
    is_low(disk.blocks_available(), disk.blocks(), RESERVE_BYTES / disk.fragment_size().max(1))
        || is_low(disk.files_available(), disk.files(), RESERVE_INODES)
}
