//! Engines that systemd starts whenever someone connects to their socket. The daemon must not
//! keep waking those, so it learns from the list of processes whether there is anything to ask.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{
    ContainerScan, DOCKER_SOCKET, EngineListing, EngineSocket, ScanReply, ask_all, named_host,
    sources,
};
use crate::config::Containers;
use crate::host::process::from_ticks;
use crate::model::{Millis, Pid, Uid};
use crate::sys::clock;

/// A container's monitor starts a moment before Podman lists the container as running.
const STARTING_TIME: Millis = Millis::seconds(10);
/// A container can be renamed or get other CPUs, and its monitor stays the same.
const MAX_REUSE: Duration = Duration::from_secs(600);
const SYSTEMD_FOLDER: &str = "/run/systemd/system";

/// A `conmon` process. Podman has one for each container that runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Monitor {
    pid: Pid,
    /// Since the boot.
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

enum OnDemand {
    /// With the user whose containers it has.
    Podman(Uid),
    Docker,
}

fn on_demand(source: &EngineSocket) -> Option<(&Path, OnDemand)> {
    let EngineSocket::Engine { socket, is_named, rootless } = source else { return None };
    // Whoever sets DOCKER_HOST wants that asked, and a missing socket that is named is a fault.
    if named_host().is_some() || (*is_named && !socket.exists()) {
        return None;
    }
    // The package podman-docker makes Docker's socket a link to Podman's.
    let is_podman = socket.ends_with("podman.sock")
        || fs::read_link(socket).is_ok_and(|target| target.ends_with("podman.sock"));
    if is_podman {
        Some((socket, OnDemand::Podman(rootless.map_or(Uid::ROOT, |(uid, _)| uid))))
    } else if socket == Path::new(DOCKER_SOCKET) && Path::new(SYSTEMD_FOLDER).exists() {
        Some((socket, OnDemand::Docker))
    } else {
        None
    }
}

/// Podman's answer, which stands while the same containers run.
struct Remembered {
    monitors: BTreeSet<Monitor>,
    asked: Instant,
    listing: EngineListing,
}

/// Surveys again and again, and asks an engine that starts on demand only when it must.
#[derive(Default)]
pub struct ContainerScanner {
    remembered: HashMap<PathBuf, Remembered>,
}

impl ContainerScanner {
    pub fn survey(&mut self, settings: &Containers) -> ContainerScan {
        let mut survey = ContainerScan::default();
        let sources = sources(settings, &mut survey.problems);
        let mut processes = None;
        let mut earlier = std::mem::take(&mut self.remembered);
        // Each has the place of its source, and is None where the source must be asked.
        let mut known: Vec<Option<ScanReply>> = Vec::new();
        let mut to_remember = Vec::new();
        for (place, source) in sources.iter().enumerate() {
            let Some((socket, engine)) = on_demand(source) else {
                known.push(None);
                continue;
            };
            let processes = processes.get_or_insert_with(EngineProcesses::scan);
            let monitors = match engine {
                OnDemand::Podman(owner) => processes.monitors.get(&owner),
                OnDemand::Docker if processes.has_dockerd => {
                    known.push(None);
                    continue;
                }
                OnDemand::Docker => None,
            };
            let Some(monitors) = monitors else {
                known.push(Some(Ok(None)));
                continue;
            };
            let stands =
                |last: &Remembered| last.monitors == *monitors && last.asked.elapsed() < MAX_REUSE;
            if let Some(last) = earlier.remove(socket).filter(stands) {
                known.push(Some(Ok(Some(last.listing.clone()))));
                self.remembered.insert(socket.to_owned(), last);
            } else {
                known.push(None);
                to_remember.push((place, socket, monitors.clone()));
            }
        }

        let asked = Instant::now();
        let settled_by = Millis(clock::boot().0) - STARTING_TIME;
        let answers = ask_all(sources.iter().zip(known), settings);
        for (place, socket, monitors) in to_remember {
            let Ok(Some(listing)) = &answers[place] else { continue };
            let is_whole = listing.found.len() >= monitors.len()
                || monitors.iter().all(|monitor| monitor.started <= settled_by);
            if is_whole && listing.problems.is_empty() {
                let last = Remembered { monitors, asked, listing: listing.clone() };
                self.remembered.insert(socket.to_owned(), last);
            }
        }
        sources.iter().zip(answers).for_each(|(source, answer)| survey.add(source, answer));
        survey
    }
}
