//! Enroot and Apptainer have no engine to ask, so their containers are found among the processes.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use procfs::process::{Process, Stat};

use super::inspect::count_cpus;
use super::{FoundContainer, MAX_CONTAINERS, short};
use crate::host::process::{ProcessTable, mount_namespace, user_name};
use crate::model::{ContainerEngine, ContainerName, Millis, OwnerEvidence, Person, Pid};
use crate::sys::clock;

const TITLES: [&str; 2] = ["Apptainer runtime parent", "Singularity runtime parent"];

/// With its image, which older releases leave out of the title.
fn apptainer(process: &Process, stat: &Stat) -> Option<Option<String>> {
    let title = stat.comm.starts_with("starter").then(|| process.cmdline().ok())??.join(" ");
    let rest = TITLES.iter().find_map(|start| title.strip_prefix(start))?;
    Some(rest.strip_prefix(": ").map(short))
}

/// With its name. `enroot list` too goes by the lock file and the root's folder.
fn enroot(process: &Process) -> Option<Option<String>> {
    let mounts = process.mountinfo().ok()?;
    let at = |path: &str| mounts.iter().find(|mount| mount.mount_point == Path::new(path));
    at("/.lock")?;
    Some(at("/")?.root.rsplit('/').next().filter(|name| !name.is_empty()).map(short))
}

pub fn scan() -> Result<Vec<FoundContainer>> {
    let mut seen: HashSet<u64> = mount_namespace(Pid(std::process::id())).into_iter().collect();
    let mut processes: Vec<(Pid, Stat)> = procfs::process::all_processes()?
        .filter_map(|process| process.ok()?.stat().ok())
        .map(|stat| (Pid(stat.pid.cast_unsigned()), stat))
        .collect();
    processes.sort_by_key(|(_, stat)| stat.starttime);
    let (now, mut table) = (clock::both(), ProcessTable::new());
    let read = |(pid, stat): (Pid, Stat)| {
        let namespace = mount_namespace(pid).filter(|namespace| seen.insert(*namespace));
        let process = (namespace.is_some() || stat.comm.starts_with("starter"))
            .then(|| Process::new(stat.pid).ok())??;
        let (engine, name, image, mount_namespace) = match apptainer(&process, &stat) {
            Some(image) => (ContainerEngine::Apptainer, None, image, None),
            None => (ContainerEngine::Enroot, enroot(&process)?, None, Some(namespace?)),
        };
        let owner = table.owner(pid, |_| None)?;
        let ranges = process.status().ok()?.cpus_allowed_list.into_iter().flatten();
        let cpuset: Vec<String> = ranges
            .map(
                |(first, last)| {
                    if first == last { first.to_string() } else { format!("{first}-{last}") }
                },
            )
            .collect();
        let since_boot = Millis((stat.starttime * 1000 / procfs::ticks_per_second()).cast_signed());
        Some(FoundContainer {
            called: ContainerName {
                id: mount_namespace.unwrap_or(pid.0.into()).to_string(),
                engine,
                name,
                image,
                outlived_job: false,
            },
            started: now.wall - Millis(now.boot.0) + since_boot,
            pid,
            mount_namespace,
            cpus: count_cpus(&cpuset.join(",")),
            cpuset: Some(cpuset.join(",")),
            grants: None,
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
