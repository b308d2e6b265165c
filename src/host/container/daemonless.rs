//! Enroot and Apptainer have no engine to ask, so their containers are found among the processes.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use procfs::process::{Process, Stat};

use super::inspect::count_cpus;
use super::{FoundContainer, MAX_CONTAINERS, sanitize};
use crate::host::process::{ProcessTable, from_ticks, mount_namespace, user_name};
use crate::model::{ContainerEngine, ContainerName, Millis, OwnerEvidence, Person, Pid};
use crate::sys::clock;

const APPTAINER_TITLES: [&str; 2] = ["Apptainer runtime parent", "Singularity runtime parent"];

/// What a process shows of the container that it starts.
struct DetectedContainer {
    engine: ContainerEngine,
    name: Option<String>,
    image: Option<String>,
    mount_namespace: Option<u64>,
}

fn may_be_apptainer(stat: &Stat) -> bool {
    stat.comm.starts_with("starter")
}

/// Recognises Apptainer by its process title. Older releases leave the image out of the title.
fn apptainer(process: &Process, stat: &Stat) -> Option<DetectedContainer> {
    if !may_be_apptainer(stat) {
        return None;
    }
    let title = process.cmdline().ok()?.join(" ");
    let rest = APPTAINER_TITLES.iter().find_map(|start| title.strip_prefix(start))?;
    let image = rest.strip_prefix(": ").map(sanitize);
    Some(DetectedContainer {
        engine: ContainerEngine::Apptainer,
        name: None,
        image,
        mount_namespace: None,
    })
}

/// Recognises Enroot by its lock file, and takes the name from the root folder, as `enroot list`
/// does.
fn enroot(process: &Process, namespace: u64) -> Option<DetectedContainer> {
    let mounts = process.mountinfo().ok()?;
    let mount_at = |path: &str| mounts.iter().find(|mount| mount.mount_point == Path::new(path));
    mount_at("/.lock")?;
    let name = mount_at("/")?.root.rsplit('/').next().filter(|name| !name.is_empty()).map(sanitize);
    Some(DetectedContainer {
        engine: ContainerEngine::Enroot,
        name,
        image: None,
        mount_namespace: Some(namespace),
    })
}

/// Gives the CPUs that a process may run on, in the form `0-3,8`.
fn allowed_cpus(process: &Process) -> Option<String> {
    let ranges = process.status().ok()?.cpus_allowed_list.into_iter().flatten();
    let format_range = |(first, last): (u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    Some(ranges.map(format_range).collect::<Vec<String>>().join(","))
}

pub fn scan() -> Result<Vec<FoundContainer>> {
    let mut seen: HashSet<u64> = mount_namespace(Pid(std::process::id())).into_iter().collect();
    let mut processes: Vec<(Pid, Stat)> = procfs::process::all_processes()?
        .filter_map(|process| process.ok()?.stat().ok())
        .map(|stat| (Pid(stat.pid.cast_unsigned()), stat))
        .collect();
    processes.sort_by_key(|(_, stat)| stat.starttime);
    let now = clock::both();
    let mut table = ProcessTable::new();
    let read = |(pid, stat): (Pid, Stat)| {
        // Only the oldest process in a mount namespace stands for its container.
        let new_namespace = mount_namespace(pid).filter(|namespace| seen.insert(*namespace));
        if new_namespace.is_none() && !may_be_apptainer(&stat) {
            return None;
        }
        let process = Process::new(stat.pid).ok()?;
        let DetectedContainer { engine, name, image, mount_namespace } =
            apptainer(&process, &stat).or_else(|| enroot(&process, new_namespace?))?;
        let owner = table.owner(pid, |_| None)?;
        let cpuset = allowed_cpus(&process)?;
        let since_boot = from_ticks(stat.starttime);
        Some(FoundContainer {
            identity: ContainerName {
                id: mount_namespace.unwrap_or(pid.0.into()).to_string(),
                engine,
                name,
                image,
                outlived_job: false,
            },
            started: now.wall - Millis(now.boot.0) + since_boot,
            pid,
            mount_namespace,
            cpus: count_cpus(&cpuset),
            cpuset: Some(cpuset),
            gpu_requests: None,
            owner: Some((
                OwnerEvidence::Process,
                Person { uid: Some(owner.uid), name: user_name(owner.uid) },
            )),
            job: owner.job,
            hints: Vec::new(),
            named_job: None,
        })
    };
    Ok(processes.into_iter().filter_map(read).take(MAX_CONTAINERS).collect())
}
