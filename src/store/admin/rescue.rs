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
    found: FileIds,
}

#[derive(PartialEq)]
struct FileIds {
    database: Option<FileId>,
    wal: Option<FileId>,
    shm: Option<FileId>,
}

fn identify(path: &Path) -> FileIds {
    let id = |suffix: &str| {
        let file = damage::with_suffix(path, suffix).metadata().ok()?;
        Some(FileId::of(&file))
    };
    FileIds { database: id(""), wal: id("-wal"), shm: id("-shm") }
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
        self.write_back(store, now).with_context(|| {
            format!(
                "{} was deleted, replaced or unmounted, and cannot be written back. The records \
                 are \
                 safe only while this service runs, so do not stop it: restore the folder, and it \
                 tries again",
                path.display()
            )
        })?;
        tracing::warn!(
            "{} was deleted, replaced or unmounted while in use. Its records have been written \
             back, \
             and the service starts again. To wipe them, stop the service first",
            path.display()
        );
        Ok(())
    }

    fn write_back(&self, store: &Store, now: UnixMs) -> Result<()> {
        let path = &self.path;
        let folder = path.parent().context("the database is in no folder")?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let copy = Reason::Replaced.name_for(path, now + Millis(1));
        notify::alive_during(|| store.backup(&copy))?;

        // The copy has all that is in our own files. Another database must never read our log.
        let current = identify(path);
        if current.wal.is_some() && current.wal == self.found.wal {
            fs::remove_file(damage::with_suffix(path, "-wal"))?;
        }
        if current.shm.is_some() && current.shm == self.found.shm {
            fs::remove_file(damage::with_suffix(path, "-shm"))?;
        }
        if current.database != self.found.database {
            if first_record_at(path) < first_record(store)? {
                return Ok(());
            }
            damage::set_aside(path, &Reason::Replaced, now)?;
        }
        fs::rename(&copy, path)?;
        Ok(fs::File::open(folder)?.sync_all()?)
    }
}

fn first_record(store: &Store) -> Result<UnixMs> {
    Ok(store.epochs()?.iter().map(|epoch| epoch.created).min().unwrap_or(UnixMs::NEVER))
}

/// Returns `NEVER` for a file that is missing or cannot be read.
fn first_record_at(path: &Path) -> UnixMs {
    let store = Store::open_read_only(&DbLocation::File(path.to_owned()));
    store.and_then(|store| first_record(&store)).unwrap_or_else(|error| {
        tracing::debug!("found no records in {}: {error:#}", path.display());
        UnixMs::NEVER
    })
}
