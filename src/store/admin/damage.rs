//! A node's database that is damaged, or is not this node's, is set aside whole. The recording goes
//! on in a new one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rusqlite::ErrorCode;

use crate::model::UnixMs;
use crate::store::sql::sqlite::{self, NODE_PAGE_BYTES};
use crate::store::{DbLocation, Store};
use crate::sys::state_dir::NODE_FILE;

pub fn is_damage(error: &anyhow::Error) -> bool {
    let mut codes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<rusqlite::Error>()?.sqlite_error_code());
    codes.any(|code| matches!(code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// Checks the node's database. Another program's file, or a newer release's, does not count as
/// damaged, and so is left where it is.
pub fn is_damaged(state_dir: &Path) -> bool {
    let path = state_dir.join(NODE_FILE);
    let check = |store: Store| store.db.one::<String>("PRAGMA quick_check(1)", &[]);
    let size = |path: &Path| path.metadata().ok().map(|file| file.len());
    // SQLite would delete the log of a file that is empty.
    if size(&path) == Some(0) {
        return size(&state_dir.join(format!("{NODE_FILE}-wal"))) > Some(0);
    }
    match Store::open_read_only(&DbLocation::File(path.clone())).and_then(check) {
        Ok(verdict) => verdict.as_deref() != Some("ok"),
        Err(error) => {
            // A file of whole pages that has no header is what is left of one of our databases.
            let has_whole_pages =
                size(&path).is_some_and(|size| size % u64::from(NODE_PAGE_BYTES) == 0);
            tracing::debug!("cannot check {}: {error:#}", path.display());
            is_damage(&error)
                || format!("{error:#}").contains("unsupported file format")
                || (sqlite::lacks_header(&path) && has_whole_pages)
        }
    }
}

/// Why a database was renamed and left beside the one in use.
#[derive(Debug, PartialEq)]
pub enum Reason {
    Damaged,
    /// It came with the disk of the node of this name.
    FromNode(String),
    /// Another database appeared at the same path, and this one has the shorter history.
    Replaced,
}

impl Reason {
    pub(in crate::store) fn name_for(&self, path: &Path, now: UnixMs) -> PathBuf {
        let mark = match self {
            Self::Damaged => "damaged".to_owned(),
            Self::FromNode(node) => format!("from-{}", node.replace(['/', '\0'], "_")),
            Self::Replaced => "replaced".to_owned(),
        };
        with_suffix(path, &format!(".{mark}-{now}"))
    }

    fn of_file(name: &str) -> Option<Self> {
        let (mark, time) = name.strip_prefix(&format!("{NODE_FILE}."))?.rsplit_once('-')?;
        time.parse::<UnixMs>().ok()?;
        match mark {
            "damaged" => Some(Self::Damaged),
            "replaced" => Some(Self::Replaced),
            _ => Some(Self::FromNode(mark.strip_prefix("from-")?.to_owned())),
        }
    }

    /// What an admin should know of such a file, on the node of this name.
    pub fn warning(&self, file: &Path, own_node: &str) -> String {
        let file = file.display();
        match self {
            Self::Damaged => format!(
                "a damaged database was set aside as {file}, and its records are missing here: \
                 see \"A damaged database\" in storage.md, then move it and its -wal away"
            ),
            Self::FromNode(node) => format!(
                "this machine, {own_node}, found the records of another machine, {node}, in its \
                 state folder, as on a cloned disk. \
                 They were set aside as {file}, and {own_node} records into a new database. Move \
                 that file away, \
                 and leave the state folder out of disk images"
            ),
            Self::Replaced => format!(
                "the database was replaced while it was in use, and the one with the shorter \
                 history was set aside as {file}. \
                 Read it with --db, then move it away"
            ),
        }
    }
}

pub(in crate::store) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub fn set_aside(path: &Path, reason: &Reason, now: UnixMs) -> Result<()> {
    let kept = reason.name_for(path, now);
    // The log goes first, so that a new database never reads the old one's log.
    for suffix in ["-wal", "-shm", ""] {
        let file = with_suffix(path, suffix);
        if file.exists() {
            fs::rename(&file, with_suffix(&kept, suffix))
                .with_context(|| format!("cannot set {} aside", file.display()))?;
        }
    }
    Ok(())
}

/// The node's databases that were set aside and are still there, the oldest of each kind.
pub fn set_aside_files(state_dir: &Path) -> Vec<(PathBuf, Reason)> {
    let entries = fs::read_dir(state_dir).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    let mut found: Vec<(PathBuf, Reason)> = names
        .iter()
        .filter_map(|name| Some((state_dir.join(name), Reason::of_file(name)?)))
        .collect();
    found.dedup_by(|(_, later), (_, earlier)| later == earlier);
    found
}
