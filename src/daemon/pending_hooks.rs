//! The hooks that have been read from the spool and are not yet in the database.

use std::collections::HashSet;
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::engine::Event;
use crate::model::{Hook, Stamp, UnixMs};
use crate::slurm::spool::{Spool, SpoolFile};

pub struct HookEvent {
    pub note: SpoolFile,
    pub hook: Hook,
    pub stamp: Stamp,
    path: PathBuf,
}

pub struct PendingHooks {
    spool: Spool,
    /// Oldest first.
    waiting: Vec<HookEvent>,
    taken: Vec<PathBuf>,
    read: HashSet<PathBuf>,
}

/// Starts the thread through which a hook wakes the recording loop.
pub fn listen_for_hooks(state_dir: &Path, signals: Sender<Event>) {
    let path = Spool::new(state_dir).wake_socket();
    let _ = fs::remove_file(&path);
    match UnixDatagram::bind(path) {
        Ok(wake_socket) => {
            // Whatever a read gives, a look at the spool does no harm.
            std::thread::spawn(move || {
                while signals.send(Event::Bell).is_ok() {
                    if wake_socket.recv(&mut [0]).is_err() {
                        std::thread::sleep(Duration::from_secs(1));
                    }
                }
            });
        }
        Err(error) => tracing::warn!(
            "hooks cannot wake the daemon ({error}), so the edges of jobs are less exact: set a shorter `state_dir`"
        ),
    }
}

impl PendingHooks {
    pub fn open(state_dir: &Path) -> Self {
        let spool = Spool::new(state_dir);
        Self { spool, waiting: Vec::new(), taken: Vec::new(), read: HashSet::new() }
    }

    /// Reads the new files. Gives true if one of them begins or ends a hold.
    pub fn collect(&mut self, stamp: impl Fn(&SpoolFile) -> Stamp) -> bool {
        let files = self
            .spool
            .files()
            .inspect_err(|error| tracing::warn!("cannot list the spool: {error}"));
        let mut edge = false;
        for path in files.unwrap_or_default() {
            if !self.read.insert(path.clone()) {
                continue;
            }
            match Spool::read(&path).and_then(|note| Ok((note.hook()?, note))) {
                Ok((hook, note)) => {
                    edge |= !hook.grants.is_empty();
                    self.waiting.push(HookEvent { stamp: stamp(&note), note, hook, path });
                }
                Err(error) => {
                    let kept = Spool::set_aside(&path).unwrap_or(path);
                    tracing::warn!(
                        "{} is no hook's file ({error:#}), and is set aside",
                        kept.display()
                    );
                }
            }
        }
        self.waiting.sort_by_key(|hook_event| (hook_event.stamp.at, hook_event.hook.kind));
        edge
    }

    /// Has the next [`Self::collect`] read and date the waiting hooks again.
    pub fn forget_waiting(&mut self) {
        for hook_event in self.waiting.drain(..) {
            self.read.remove(&hook_event.path);
        }
    }

    pub fn newest(&self) -> Option<&HookEvent> {
        self.waiting.last()
    }

    pub fn oldest(&self) -> Option<UnixMs> {
        self.waiting.first().map(|hook_event| hook_event.stamp.at)
    }

    pub fn take_until(&mut self, until: UnixMs) -> Vec<HookEvent> {
        let hook_events: Vec<HookEvent> = self
            .waiting
            .drain(..self.waiting.partition_point(|hook_event| hook_event.stamp.at <= until))
            .collect();
        self.taken.extend(hook_events.iter().map(|hook_event| hook_event.path.clone()));
        hook_events
    }

    /// To be called once all that was taken is in the database.
    pub fn discard_taken(&mut self) {
        for path in self.taken.drain(..) {
            // One that stays is not read again by this daemon, and harms no later one.
            if fs::remove_file(&path).is_ok() {
                self.read.remove(&path);
            }
        }
    }
}
