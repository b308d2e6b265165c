//! Adds what the host's files and accounts show to what an engine reports: hints at a container's
//! owner, and GPU device files under other names.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::stat::{major, minor};

use super::gpus::{FIRST_CONTROL_MINOR, GpuRequest, NvidiaRequest};
use super::{FoundContainer, sanitize};
use crate::host::process::{ProcessTable, user_id, user_name};
use crate::model::{Minor, OwnerEvidence, Person, Uid};

/// If a mount or a directory service hangs, only the containers that need it lose their hints.
const HINT_TIMEOUT: Duration = Duration::from_secs(1);
const NVIDIA_MAJOR: u64 = 195;

#[derive(Debug)]
pub struct BindMount {
    pub source: String,
    pub is_writable: bool,
}

/// The parts of an engine's description that must be looked up on the host.
#[derive(Debug, Default)]
pub struct HostLookups {
    pub compose_folder: Option<String>,
    pub binds: Vec<BindMount>,
    pub user: Option<Uid>,
    pub devices: Vec<String>,
}

pub fn complete(
    described: Vec<(FoundContainer, HostLookups)>,
    workspaces: Vec<String>,
) -> Vec<FoundContainer> {
    let deadline = Instant::now() + HINT_TIMEOUT;
    let mut table = ProcessTable::new();
    let mut lookups = Vec::new();
    for (found, host_lookups) in described {
        let (sender, receiver) = mpsc::channel();
        let workspaces = workspaces.clone();
        std::thread::spawn(move || {
            sender.send((host_lookups.hints(&workspaces), host_lookups.renamed_gpus()))
        });
        lookups.push((found, receiver));
    }
    let mut containers = Vec::new();
    for (mut found, receiver) in lookups {
        let (hints, gpu_requests) = receiver
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or_default();
        found.gpu_requests.get_or_insert_default().extend(gpu_requests);
        found.hints = hints;
        found.job = table.owner(found.pid, |_| None).and_then(|owner| owner.job);
        containers.push(found);
    }
    containers
}

fn human_user(uid: Uid) -> Option<Person> {
    uid.is_human().then(|| Person { uid: Some(uid), name: user_name(uid) })
}

/// The NAME of a path that lies under a pattern such as `/home/NAME`.
fn name_in<'a>(path: &'a str, pattern: &str) -> Option<&'a str> {
    let (before, after) = pattern.trim_end_matches('/').split_once("NAME")?;
    let rest = path.strip_prefix(before)?;
    let name = rest.split('/').next()?.strip_suffix(after.split('/').next()?)?;
    let is_under = Path::new(path).starts_with(format!("{before}{name}{after}"));
    Some(name).filter(|name| is_under && !["", ".", ".."].contains(name))
}

/// Gives the user that a workspace pattern names, or else the owner of the path. The last choice is
/// a name from a pattern that matches no account, and only that has no uid.
fn owner_of(path: &str, workspaces: &[String]) -> Option<Person> {
    let named = workspaces
        .iter()
        .find_map(|pattern| name_in(path, pattern))
        .map(|name| Person { uid: user_id(name), name: Some(sanitize(name)) });
    if named.as_ref().is_some_and(|person| person.uid.is_some()) {
        return named;
    }
    std::fs::metadata(path).ok().and_then(|file| human_user(Uid(file.uid()))).or(named)
}

impl HostLookups {
    /// Gives the possible owners. A read-only mount is often someone else's data, so it counts only
    /// if there is no stronger hint.
    pub fn hints(&self, workspaces: &[String]) -> Vec<(OwnerEvidence, Person)> {
        let mut strong = Vec::new();
        let mut weak = Vec::new();
        if let Some(folder) = &self.compose_folder
            && let Some(owner) = owner_of(folder, workspaces)
        {
            let list = if owner.uid.is_some() { &mut strong } else { &mut weak };
            list.push((OwnerEvidence::ComposeFolder, owner));
        }
        for bind in &self.binds {
            let Some(owner) = owner_of(&bind.source, workspaces) else { continue };
            let list =
                if owner.uid.is_some() && bind.is_writable { &mut strong } else { &mut weak };
            list.push((OwnerEvidence::Mount, owner));
        }
        if let Some(user) = self.user.and_then(human_user) {
            strong.push((OwnerEvidence::ContainerUser, user));
        }
        let mut hints = if strong.is_empty() { weak } else { strong };
        hints.dedup();
        hints
    }

    /// Finds NVIDIA's device files that were passed under other names.
    fn renamed_gpus(&self) -> Vec<GpuRequest> {
        let files = self
            .devices
            .iter()
            .filter(|path| NvidiaRequest::of_device(path).is_none())
            .filter_map(|path| std::fs::metadata(path).ok());
        let minors = files
            .filter(|file| file.file_type().is_char_device() && major(file.rdev()) == NVIDIA_MAJOR)
            .map(|file| minor(file.rdev()) as u32);
        minors
            .filter(|minor| *minor < FIRST_CONTROL_MINOR)
            .map(|minor| GpuRequest::Nvidia(NvidiaRequest::Minor(Minor(minor))))
            .collect()
    }
}
