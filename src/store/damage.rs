//! A node's database that is damaged is set aside whole, and the recording goes on in a new one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rusqlite::ErrorCode;

use super::{NODE_FILE, Place, Store};
use crate::model::UnixMs;

const MARK: &str = "damaged";

pub fn is_damage(error: &anyhow::Error) -> bool {
    let mut codes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<rusqlite::Error>()?.sqlite_error_code());
    codes.any(|code| matches!(code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// Someone else's file, or a newer release's, is not damaged, and is left where it is.
pub fn is_damaged(state_dir: &Path) -> bool {
    let path = state_dir.join(NODE_FILE);
    let check = |store: Store| store.db.one::<String>("PRAGMA quick_check(1)", &[]);
    let size = |path: &Path| path.metadata().ok().map(|file| file.len());
    // SQLite would delete the log of a file that is empty.
    if size(&path) == Some(0) {
        return size(&state_dir.join(format!("{NODE_FILE}-wal"))) > Some(0);
    }
    match Store::open_read_only(&Place::File(path.clone())).and_then(check) {
        Ok(verdict) => verdict.as_deref() != Some("ok"),
        // Whole pages with no header are what is left of ours.
        Err(error) => {
            is_damage(&error)
                || format!("{error:#}").contains("unsupported file format")
                || (super::sqlite::lacks_header(&path)
                    && size(&path)
                        .is_some_and(|size| size % u64::from(super::sqlite::NODE_PAGE_BYTES) == 0))
        }
    }
}

pub fn set_aside(state_dir: &Path, now: UnixMs) -> Result<()> {
    // The log goes first, so that a new database never meets it.
    for ending in ["-wal", "-shm", ""] {
        let (file, kept) =
            (format!("{NODE_FILE}{ending}"), format!("{NODE_FILE}.{MARK}-{now}{ending}"));
        if state_dir.join(&file).exists() {
            fs::rename(state_dir.join(&file), state_dir.join(kept))
                .with_context(|| format!("cannot set the damaged {file} aside"))?;
        }
    }
    Ok(())
}

/// One that is still there.
pub fn kept(state_dir: &Path) -> Option<PathBuf> {
    let names = fs::read_dir(state_dir)
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names
        .filter(|name| name.starts_with(&format!("{NODE_FILE}.{MARK}-")) && !name.ends_with("-shm"))
        .min()
        .map(|name| state_dir.join(name))
}
