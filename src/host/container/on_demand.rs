//! Handles engines that systemd starts whenever someone connects to their socket. The daemon must
//! not keep starting those, so it first checks the list of processes for signs of containers.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{
    ContainerScan, ContainerSource, DOCKER_SOCKET, EngineListing, ScanReply, SocketOrigin,
    named_host, query_all, sources,
};
use crate::config::Containers;
use crate::host::process::from_ticks;
use crate::model::{Millis, Pid, Uid};
use crate::sys::clock;

/// A container's monitor starts a moment before Podman lists the container as running.
const STARTING_TIME: Millis = Millis::seconds(10);
/// A reply is not reused for longer, because a container can be renamed or get other CPUs while its
/// monitor stays the same.
const MAX_CACHE_AGE: Duration = Duration::from_secs(600);
const SYSTEMD_FOLDER: &str = "/run/systemd/system";

/// A `conmon` process. Podman has one for each container that runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Monitor {
    pid: Pid,
    /// The start time, counted from the boot.
    started: Millis,
}

#[derive(Default)]
struct EngineProcesses {
    monitors: HashMap<Uid, BTreeSet<Monitor>>,
    has_dockerd: bool,
}

impl EngineProcesses {
    fn scan() -> Self {
        let mut found = Self::default();
        for process in procfs::process::all_processes().into_iter().flatten().flatten() {
            let Ok(stat) = process.stat() else { continue };
            found.has_dockerd |= stat.comm.starts_with("dockerd");
            if stat.comm.starts_with("conmon")
                && stat.state != 'Z'
                && let Ok(status) = process.status()
            {
                let pid = Pid(stat.pid.cast_unsigned());
                let monitor = Monitor { pid, started: from_ticks(stat.starttime) };
                found.monitors.entry(Uid(status.ruid)).or_default().insert(monitor);
            }
        }
        found
    }
}

enum OnDemandEngine {
    /// The uid is that of the user who runs this Podman.
    Podman(Uid),
    Docker,
}

fn on_demand(source: &ContainerSource) -> Option<(&Path, OnDemandEngine)> {
    let ContainerSource::Engine { socket, origin, rootless, .. } = source else { return None };
    // A user who sets DOCKER_HOST wants that engine queried. A configured socket that is missing is
    // an error, which only a query reports.
    if named_host().is_some() || (*origin == SocketOrigin::Configured && !socket.exists()) {
        return None;
    }
    // The package podman-docker makes Docker's socket a link to Podman's.
    let is_podman = socket.ends_with("podman.sock")
        || fs::read_link(socket).is_ok_and(|target| target.ends_with("podman.sock"));
    if is_podman {
        Some((socket, OnDemandEngine::Podman(rootless.map_or(Uid::ROOT, |user| user.uid))))
    } else if socket == Path::new(DOCKER_SOCKET) && Path::new(SYSTEMD_FOLDER).exists() {
        Some((socket, OnDemandEngine::Docker))
    } else {
        None
    }
}

/// Podman's reply, which is valid while the same containers run.
struct CachedListing {
    monitors: BTreeSet<Monitor>,
    queried_at: Instant,
    listing: EngineListing,
}

/// Scans repeatedly, and queries an engine that starts on demand only when it must.
#[derive(Default)]
pub struct ContainerScanner {
    cache: HashMap<PathBuf, CachedListing>,
}

impl ContainerScanner {
    pub fn scan(&mut self, settings: &Containers) -> ContainerScan {
        let mut scan = ContainerScan::default();
        let sources = sources(settings, &mut scan.problems);
        let mut processes = None;
        let mut earlier = std::mem::take(&mut self.cache);
        // This has one entry for each source. The entry is None if the source must be queried.
        let mut known: Vec<Option<ScanReply>> = Vec::new();
        let mut to_cache = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            let Some((socket, engine)) = on_demand(source) else {
                known.push(None);
                continue;
            };
            let processes = processes.get_or_insert_with(EngineProcesses::scan);
            let monitors = match engine {
                OnDemandEngine::Podman(owner) => processes.monitors.get(&owner),
                OnDemandEngine::Docker if processes.has_dockerd => {
                    known.push(None);
                    continue;
                }
                OnDemandEngine::Docker => None,
            };
            let Some(monitors) = monitors else {
                known.push(Some(Ok(None)));
                continue;
            };
            let is_valid = |last: &CachedListing| {
                last.monitors == *monitors && last.queried_at.elapsed() < MAX_CACHE_AGE
            };
            if let Some(last) = earlier.remove(socket).filter(is_valid) {
                known.push(Some(Ok(Some(last.listing.clone()))));
                self.cache.insert(socket.to_owned(), last);
            } else {
                known.push(None);
                to_cache.push((index, socket, monitors.clone()));
            }
        }

        let queried_at = Instant::now();
        let listed_if_started_by = Millis(clock::boot().0) - STARTING_TIME;
        let replies = query_all(sources.iter().zip(known), settings);
        for (index, socket, monitors) in to_cache {
            let Ok(Some(listing)) = &replies[index] else { continue };
            let is_complete = listing.found.len() >= monitors.len()
                || monitors.iter().all(|monitor| monitor.started <= listed_if_started_by);
            if is_complete && listing.problems.is_empty() {
                let last = CachedListing { monitors, queried_at, listing: listing.clone() };
                self.cache.insert(socket.to_owned(), last);
            }
        }
        for (source, reply) in sources.iter().zip(replies) {
            scan.add(source, reply);
        }
        scan
    }
}
