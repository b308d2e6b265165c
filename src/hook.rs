//! What Slurm's Prolog and Epilog run. It must never fail or stall a job, so it starts no
//! runtime, NVML, NSS or Slurm command, and always ends in time with success.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::clock;
use crate::config::{Config, PATH_VARIABLE};
use crate::model::HookKind;
use crate::slurm::spool::{Note, Spool};

const DEADLINE: Duration = Duration::from_millis(500);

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

    let note = Note::from_environment(kind, clocks, clock::boot_id());
    note.hook()?;
    let state_dir = Config::state_dir_despite_errors(config.as_deref());
    Spool::new(&state_dir)
        .write(&note)
        .with_context(|| format!("cannot write under {}", state_dir.display()))
}
