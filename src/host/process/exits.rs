//! Reads a step's totals at the moment when its task exits.
//!
//! Slurm removes a job's cgroup before it runs the Epilog, so the next poll would find nothing, and
//! the job's last seconds would be missed. The slurmstepd outlives its task by some milliseconds,
//! which is usually enough. If it is not, or the kernel has no pidfd, the last poll is used.

use std::collections::HashMap;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::libc;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

use super::counters::Counters;
use super::table::{CGROUP_ROOT, JobStep, children_time, open, own_time};
use crate::model::{Millis, Pid};

/// Each watched step takes a file descriptor.
const MAX_WATCHED: usize = 256;
/// A step's other tasks usually end soon after its first, so it is read again after these pauses.
const PAUSES_MS: [u64; 11] = [0, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2000];

/// A step to watch. `pid` is the child of its slurmstepd whose exit is awaited.
pub struct WatchedTask {
    pub step: JobStep,
    pub pid: Pid,
    /// The job's cgroup.
    pub cgroup_folder: Option<String>,
}

pub struct ExitReading {
    pub at: Instant,
    pub step_cpu: Millis,
    pub counters: Counters,
}

type Readings = Arc<Mutex<HashMap<JobStep, ExitReading>>>;

#[derive(Default)]
pub struct ExitWatcher {
    /// The runtime's thread starts when the first task is watched.
    runtime: Option<Handle>,
    watched: HashMap<JobStep, JoinHandle<()>>,
    readings: Readings,
}

/// A descriptor that becomes readable when the process exits.
#[allow(unsafe_code)]
fn pidfd_open(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer. It gives -1, or a new descriptor that nothing else owns.
    unsafe {
        match libc::syscall(libc::SYS_pidfd_open, pid.0, 0) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as RawFd)),
        }
    }
}

fn start_runtime() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("exits".to_owned());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

impl ExitWatcher {
    /// Does nothing if the step is watched already.
    pub fn watch(&mut self, task: WatchedTask) {
        self.watched.retain(|_, watcher| !watcher.is_finished());
        if self.watched.contains_key(&task.step) || self.watched.len() >= MAX_WATCHED {
            return;
        }
        // This fails at every scan if the kernel has no pidfd, so it is not logged.
        let Ok(pidfd) = pidfd_open(task.pid) else { return };
        if self.runtime.is_none() {
            self.runtime = start_runtime()
                .inspect_err(|error| tracing::debug!("cannot start the exit watcher: {error}"))
                .ok();
        }
        if let Some(runtime) = &self.runtime {
            let step = task.step;
            let watcher = runtime.spawn(read_after_exit(pidfd, task, Arc::clone(&self.readings)));
            self.watched.insert(step, watcher);
        }
    }

    /// Once a step is gone from `/proc`, this gives its last reading, and no later one can come.
    pub fn take_readings(&self) -> HashMap<JobStep, ExitReading> {
        std::mem::take(&mut *self.readings.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[allow(unsafe_code)]
async fn wait_for_exit(pidfd: OwnedFd) -> io::Result<()> {
    // SAFETY: an OwnedFd keeps its one descriptor open for as long as it lives.
    let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
    pidfd.readable().await.map(drop)
}

async fn read_after_exit(pidfd: OwnedFd, task: WatchedTask, readings: Readings) {
    if let Err(error) = wait_for_exit(pidfd).await {
        tracing::debug!("cannot wait for process {} to exit: {error}", task.pid);
        return;
    }
    for pause in PAUSES_MS {
        if pause > 0 {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        // The lock is held during the reading. Otherwise a step that was already counted as ended
        // could appear again.
        let mut readings = readings.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(mut reading) = read(&task) else { return };
        if let Some(earlier) = readings.get(&task.step) {
            reading.step_cpu = reading.step_cpu.max(earlier.step_cpu);
            reading.counters = reading.counters.or(earlier.counters);
        }
        readings.insert(task.step, reading);
    }
}

/// Gives None once the step's slurmstepd has exited.
fn read(task: &WatchedTask) -> Option<ExitReading> {
    let counters = task
        .cgroup_folder
        .as_ref()
        .map(|cgroup_folder| Counters::read(Path::new(CGROUP_ROOT), cgroup_folder));
    let (_, stepd) = open(task.step.pid)?;
    if stepd.starttime != task.step.started || stepd.state == 'Z' {
        return None;
    }
    let mut step_cpu = children_time(&stepd);
    // A task that is still listed had not been waited for, and so is not yet in its parent's time.
    if let Some((_, zombie)) = open(task.pid).filter(|(_, stat)| stat.ppid == stepd.pid) {
        step_cpu += own_time(&zombie) + children_time(&zombie);
    }
    Some(ExitReading { at: Instant::now(), step_cpu, counters: counters.unwrap_or_default() })
}
