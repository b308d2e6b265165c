//! What the host's files and accounts add to an engine's word.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::stat::{major, minor};

use super::gpus::{FIRST_CONTROL_MINOR, GpuRequest};
use super::{FoundContainer, short};
use crate::host::process::{ProcessTable, user_id, user_name};
use crate::model::{Minor, OwnerEvidence, Person, Uid};

/// A mount or a directory service that hangs costs only the hints of the containers that need it.
const DEADLINE: Duration = Duration::from_secs(1);
const NVIDIA_MAJOR: u64 = 195;

#[derive(Debug, Default)]
pub struct Clues {
    pub compose_folder: Option<String>,
    /// Each source, and whether it is writable.
    pub binds: Vec<(String, bool)>,
    pub user: Option<Uid>,
    pub devices: Vec<String>,
}

pub fn complete(
    described: Vec<(FoundContainer, Clues)>,
    workspaces: Vec<String>,
) -> Vec<FoundContainer> {
    let (deadline, mut table) = (Instant::now() + DEADLINE, ProcessTable::new());
    let start = |(found, clues): (FoundContainer, Clues)| {
        let ((done, answer), workspaces) = (mpsc::channel(), workspaces.clone());
        std::thread::spawn(move || done.send((clues.hints(&workspaces), clues.renamed_gpus())));
        (found, answer)
    };
    let started: Vec<_> = described.into_iter().map(start).collect();
    let finish = |(mut found, answer): (FoundContainer, mpsc::Receiver<(_, Vec<GpuRequest>)>)| {
        let (hints, grants) = answer
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or_default();
        found.grants.get_or_insert_default().extend(grants);
        FoundContainer {
            hints,
            job: table.owner(found.pid, |_| None).and_then(|owner| owner.job),
            ..found
        }
    };
    started.into_iter().map(finish).collect()
}

fn person(uid: Uid) -> Option<Person> {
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

/// Gives false with a name that is no account's.
fn owner_of(path: &str, workspaces: &[String]) -> Option<(Person, bool)> {
    let named = workspaces
        .iter()
        .find_map(|pattern| name_in(path, pattern))
        .map(|name| Person { uid: user_id(name), name: Some(short(name)) });
    let known = named
        .clone()
        .filter(|person| person.uid.is_some())
        .or_else(|| person(Uid(std::fs::metadata(path).ok()?.uid())));
    known.map(|person| (person, true)).or(named.map(|person| (person, false)))
}

impl Clues {
    /// A read-only mount is often someone else's data, so it counts only for want of anything better.
    pub fn hints(&self, workspaces: &[String]) -> Vec<(OwnerEvidence, Person)> {
        let folder =
            self.compose_folder.iter().map(|path| (OwnerEvidence::ComposeFolder, path, true));
        let paths = folder.chain(
            self.binds.iter().map(|(path, is_writable)| (OwnerEvidence::Mount, path, *is_writable)),
        );
        let owners = paths.filter_map(|(evidence, path, is_writable)| {
            let (person, is_known) = owner_of(path, workspaces)?;
            Some((is_known && is_writable, (evidence, person)))
        });
        let user =
            self.user.and_then(person).map(|person| (true, (OwnerEvidence::ContainerUser, person)));
        let all: Vec<(bool, (OwnerEvidence, Person))> = owners.chain(user).collect();
        let has_strong = all.iter().any(|(is_strong, _)| *is_strong);
        let mut hints: Vec<(OwnerEvidence, Person)> = all
            .into_iter()
            .filter(|(is_strong, _)| *is_strong == has_strong)
            .map(|(_, hint)| hint)
            .collect();
        hints.dedup();
        hints
    }

    /// NVIDIA's device files under other names.
    fn renamed_gpus(&self) -> Vec<GpuRequest> {
        let files = self
            .devices
            .iter()
            .filter(|path| GpuRequest::of_device(path).is_none())
            .filter_map(|path| std::fs::metadata(path).ok());
        let minors = files
            .filter(|file| file.file_type().is_char_device() && major(file.rdev()) == NVIDIA_MAJOR)
            .map(|file| minor(file.rdev()) as u32);
        minors
            .filter(|minor| *minor < FIRST_CONTROL_MINOR)
            .map(|minor| GpuRequest::Minor(Minor(minor)))
            .collect()
    }
}
