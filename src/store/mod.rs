//! The database. SQL lives only here; docs/storage.md describes the tables.

mod chunk;
mod field;
mod ledger;
mod node;
mod records;
mod report;
mod retention;
mod runs;
mod samples;
mod sqlite;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

pub use node::Stream;

use crate::model::Zone;
use field::params;
use sqlite::Db;

pub const FILE_NAME: &str = "sgpu.db";

pub struct Store {
    db: Db,
    /// Of the days that are added to the day caches.
    zone: Zone,
}

impl Store {
    /// Creates the file, or brings it up to date.
    pub fn open(path: &Path, zone: Zone) -> Result<Self> {
        Ok(Self { db: Db::open(path)?, zone })
    }

    pub fn open_read_only(path: &Path) -> Result<Self> {
        Ok(Self { db: Db::open_read_only(path)?, zone: Zone::default() })
    }

    /// All of `change` is stored, or none of it.
    pub fn write<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.db.transaction("BEGIN IMMEDIATE", change)
    }

    /// Runs queries on one snapshot, and interrupts them at the deadline.
    pub fn read<T>(
        &mut self,
        deadline: Duration,
        queries: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        self.db.interrupt_after(deadline)?;
        self.db.transaction("BEGIN", || queries(self))
    }

    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        self.db.one("SELECT value FROM setting WHERE name = ?", &params![name])
    }

    pub fn put_setting(&self, name: &str, value: &str) -> Result<()> {
        self.db.upsert("setting", "name", "name, value", &params![name, value])
    }
}

#[cfg(test)]
mod tests;
