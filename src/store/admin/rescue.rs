//! Saves a database whose files were deleted, replaced or unmounted while a service had them open.
//! SQLite goes on writing to such files, and all of it would be lost when the service stops.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::damage::{self, Reason};
use crate::model::{Millis, UnixMs};
use crate::store::sql::sqlite::FileId;
use crate::store::{DbLocation, Store};
use crate::sys::systemd::notify;

/// The files of an open database, as they were found when it was opened.
pub struct OpenFiles {
    path: PathBuf,
    found: [Option<FileId>; 3],
}

fn identify(path: &Path) -> [Option<FileId>; 3] {
    ["", "-wal", "-shm"].map(|ending| {
        let file = damage::with_ending(path, ending).metadata().ok()?;
        Some(FileId::of(&file))
    })
}

impl OpenFiles {
    /// Call it after the store's first transaction, which makes the log.
    pub fn at(path: PathBuf) -> Self {
        Self { found: identify(&path), path }
    }

    pub fn have_gone(&self) -> bool {
        identify(&self.path) != self.found
    }

    /// Writes all that `store` has back into the folder. The service must then start again, since
    /// every connection that it has is to the old files.
    ///
    /// If another database is there by now, the one with the longer history takes the name, and
    /// the other is kept beside it. That way a disk that is mounted late brings its records back.
    pub fn rescue(&self, store: &Store, now: UnixMs) -> Result<()> {
        let path = &self.path;
        let folder = path.parent().context("the database is in no folder")?;
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let copy = Reason::Replaced.name_for(path, now + Millis(1));
            notify::alive_during(|| store.backup(&copy))?;
            // The copy has all that is in our own files. Our log must never meet another database.
            let found_now = identify(path);
            for (position, ending) in [(1, "-wal"), (2, "-shm")] {
                if found_now[position].is_some() && found_now[position] == self.found[position] {
                    fs::remove_file(damage::with_ending(path, ending))?;
                }
            }
            if found_now[0] != self.found[0] {
                if first_record_at(path) < first_record(store)? {
                    return Ok(());
                }
                damage::set_aside(path, &Reason::Replaced, now)?;
            }
            fs::rename(&copy, path)?;
            anyhow::Ok(fs::File::open(folder)?.sync_all()?)
        };
        write().with_context(|| {
            format!(
                "{} was deleted, replaced or unmounted, and cannot be written back. The records are \
                 safe only while this service runs, so do not stop it: restore the folder, and it tries again",
                path.display()
            )
        })?;
        tracing::warn!(
            "{} was deleted, replaced or unmounted while in use. Its records have been written back, \
             and the service starts again. To wipe them, stop the service first",
            path.display()
        );
        Ok(())
    }
}

fn first_record(store: &Store) -> Result<UnixMs> {
    Ok(store.epochs()?.iter().map(|epoch| epoch.created).min().unwrap_or(UnixMs::NEVER))
}

/// A file that is missing, or cannot be read, has none.
fn first_record_at(path: &Path) -> UnixMs {
    let store = Store::open_read_only(&DbLocation::File(path.to_owned()));
    store.and_then(|store| first_record(&store)).unwrap_or(UnixMs::NEVER)
}
