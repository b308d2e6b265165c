//! The hooks that have been read from the spool and are not yet in the database.

use std::collections::HashSet;
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::engine::Event;
use super::job_log;
use crate::model::{Hook, Stamp, UnixMs};
use crate::slurm::spool::{Spool, SpoolFile};

pub struct HookEvent {
    pub spool_file: SpoolFile,
    pub hook: Hook,
    pub stamp: Stamp,
    path: PathBuf,
}

pub struct PendingHooks {
    spool: Spool,
    /// The hooks that are not yet applied, oldest first.
    waiting: Vec<HookEvent>,
    /// The files of the hooks that are applied and not yet committed.
    applied: Vec<PathBuf>,
    already_read: HashSet<PathBuf>,
}

/// Starts the thread through which a hook wakes the recording loop.
pub fn listen_for_hooks(state_dir: &Path, events: Sender<Event>) {
    let path = Spool::new(state_dir).wake_socket();
    // An earlier daemon may have left its socket. If that cannot be removed, `bind` reports it.
    let _ = fs::remove_file(&path);
    match UnixDatagram::bind(path) {
        Ok(wake_socket) => {
            // The loop is woken even if the read fails, because reading the spool does no harm.
            std::thread::spawn(move || {
                while events.send(Event::HookWritten).is_ok() {
                    if wake_socket.recv(&mut [0]).is_err() {
                        std::thread::sleep(Duration::from_secs(1));
                    }
                }
            });
        }
        Err(error) => tracing::warn!(
            "hooks cannot wake the daemon ({error}), so the readings at each job's start and end \
             are less exact: set a shorter `state_dir`"
        ),
    }
}

impl PendingHooks {
    pub fn open(state_dir: &Path) -> Self {
        let spool = Spool::new(state_dir);
        Self { spool, waiting: Vec::new(), applied: Vec::new(), already_read: HashSet::new() }
    }

    /// Returns true if one of the new hooks begins or ends a hold.
    pub fn read_new_files(&mut self, date: impl Fn(&SpoolFile) -> Stamp) -> bool {
        let paths = self.spool.files().unwrap_or_else(|error| {
            tracing::warn!("cannot list the spool: {error}");
            Vec::new()
        });
        let mut found_boundary = false;
        for path in paths {
            if !self.already_read.insert(path.clone()) {
                continue;
            }
            match Spool::read(&path).and_then(|file| Ok((file.hook()?, file))) {
                Ok((hook, spool_file)) => {
                    job_log::hook_read(&hook);
                    found_boundary |= !hook.grants.is_empty();
                    let stamp = date(&spool_file);
                    self.waiting.push(HookEvent { spool_file, hook, stamp, path });
                }
                Err(error) => set_aside(path, &error),
            }
        }
        self.waiting.sort_by_key(|hook_event| (hook_event.stamp.at, hook_event.hook.kind));
        found_boundary
    }

    /// Makes the next [`Self::read_new_files`] read and date the waiting hooks again.
    pub fn forget_waiting(&mut self) {
        for hook_event in self.waiting.drain(..) {
            self.already_read.remove(&hook_event.path);
        }
    }

    pub fn newest(&self) -> Option<&HookEvent> {
        self.waiting.last()
    }

    pub fn oldest(&self) -> Option<UnixMs> {
        self.waiting.first().map(|hook_event| hook_event.stamp.at)
    }

    pub fn take_until(&mut self, until: UnixMs) -> Vec<HookEvent> {
        let count = self.waiting.partition_point(|hook_event| hook_event.stamp.at <= until);
        let hook_events: Vec<HookEvent> = self.waiting.drain(..count).collect();
        self.applied.extend(hook_events.iter().map(|hook_event| hook_event.path.clone()));
        hook_events
    }

    /// Call this only when every hook from [`Self::take_until`] has been committed.
    pub fn delete_applied_files(&mut self) {
        for path in self.applied.drain(..) {
            match fs::remove_file(&path) {
                Ok(()) => {
                    self.already_read.remove(&path);
                }
                // This daemon will not read the file again, and a later one can apply it again.
                Err(error) => tracing::debug!("cannot delete {}: {error}", path.display()),
            }
        }
    }
}

fn set_aside(path: PathBuf, cause: &anyhow::Error) {
    let kept = Spool::set_aside(&path).unwrap_or_else(|error| {
        tracing::debug!("cannot rename {}: {error}", path.display());
        path
    });
    tracing::warn!("{} is not a valid hook file ({cause:#}), and is set aside", kept.display());
}
