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

const DEADLINE: Duration = Duration::from_millis(500);
/// With no daemon, hooks of jobs without GPUs are kept only while the spool is shorter than this.
const SHORT_SPOOL_FILES: usize = 100;
/// Past this, hooks of GPU jobs are kept only for a daemon that has run here, while there is room.
const LONG_SPOOL_FILES: usize = 10_000;
/// What is left of a disk for the jobs: this percentage, or these amounts if they are smaller.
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
        let _ = finished.recv_timeout(DEADLINE);
    }
}

fn record(arguments: &[OsString]) -> Result<()> {
    let clocks = clock::both();
    let words = || arguments.iter().filter_map(|argument| argument.to_str());
    let kind = words().find_map(HookKind::from_word).context("say `prolog` or `epilog`")?;
    let flag = words()
        .skip_while(|word| *word != "--config")
        .nth(1)
        .or_else(|| words().find_map(|word| word.strip_prefix("--config=")));
    let config = flag.map(PathBuf::from).or_else(|| {
        std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
    });

    let note = SpoolFile::from_environment(kind, clocks, clock::boot_id());
    note.hook()?;
    let state_dir = Config::state_dir_despite_errors(config.as_deref());
    let spool = Spool::new(&state_dir);
    if spool.has_listener() || should_wait_for_daemon(&note, &spool, &state_dir)? {
        spool
            .write(&note)
            .with_context(|| format!("cannot write under {}", state_dir.display()))?;
    }
    Ok(())
}

/// Nothing empties the spool of a node without a daemon, and that is every node without GPUs.
fn should_wait_for_daemon(note: &SpoolFile, spool: &Spool, state_dir: &Path) -> Result<bool> {
    if !note.names_gpus() {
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
            "{LONG_SPOOL_FILES} hooks are waiting under {} and {obstacle}, so this one is not kept: start `sgpu daemon`",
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
