//! The database. SQL lives only here; docs/storage.md describes the tables.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

pub use admin::clock_damage::ClockDamage;
pub use admin::rescue::OpenFiles;
pub use replication::ingest::NameTaken;
pub use replication::rejected::Retried;
use sql::postgres;
pub use write::node::NodeEpoch;
pub use write::outbox::EmailId;

use crate::config::Config;
use crate::model::replication::Owner;
use crate::model::{OwnerId, Span, UnixMs, Zone};
use crate::sys::state_dir::{COLLECTOR_FILE, NODE_FILE};
use sql::db::Db;
use sql::postgres::Postgres;
use sql::row::params;
use sql::sqlite::Sqlite;

#[derive(Clone)]
pub enum DbLocation {
    File(PathBuf),
    Postgres(Box<postgres::Address>),
}

impl DbLocation {
    pub fn of_node(config: &Config) -> Self {
        Self::File(config.state_dir.join(NODE_FILE))
    }

    pub fn of_collector(config: &Config) -> Result<Self> {
        let settings = &config.collector;
        Ok(match &settings.database {
            Some(url) => Self::Postgres(Box::new(postgres::Address::new(
                url,
                settings.password_file.as_deref(),
            )?)),
            None => Self::File(config.state_dir.join(COLLECTOR_FILE)),
        })
    }
}

impl fmt::Display for DbLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Postgres(address) => address.shown.fmt(f),
        }
    }
}

pub struct Store {
    db: Db,
    /// Of the days that are added to the day caches.
    zone: Zone,
    /// Changes are numbered for a collector, as they are on every node.
    journals: bool,
    /// A collector's clock, for the read in hand.
    clock: Cell<Option<UnixMs>>,
    known: RefCell<Known>,
}

/// Rows that never change, which every batch would look up again.
#[derive(Default)]
struct Known {
    owners: HashMap<(String, Owner), OwnerId>,
    days: BTreeMap<UnixMs, Span>,
}

impl Store {
    /// Creates the tables, or brings them up to date.
    pub fn open(place: &DbLocation, zone: Zone) -> Result<Self> {
        let db = match place {
            DbLocation::File(path) => Db::Sqlite(Sqlite::open(path)?),
            DbLocation::Postgres(address) => Db::Postgres(Box::new(Postgres::open(address, true)?)),
        };
        Ok(Self::on(db, zone))
    }

    pub fn open_read_only(place: &DbLocation) -> Result<Self> {
        let db = match place {
            DbLocation::File(path) => Db::Sqlite(Sqlite::open_read_only(path)?),
            DbLocation::Postgres(address) => {
                Db::Postgres(Box::new(Postgres::open(address, false)?))
            }
        };
        Ok(Self::on(db, Zone::default()))
    }

    fn on(db: Db, zone: Zone) -> Self {
        Self { db, zone, journals: false, clock: Cell::default(), known: RefCell::default() }
    }

    /// Moves a file's log into it, so that a copy of the one file has everything.
    pub fn checkpoint(&self) -> Result<()> {
        self.db.script("PRAGMA wal_checkpoint(TRUNCATE)")
    }

    /// False once the connection to a server is lost.
    pub fn is_usable(&self) -> bool {
        self.db.is_sqlite() || self.db.script("").is_ok()
    }

    /// All of `change` is stored, or none of it.
    pub fn write<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.db.write(change).inspect_err(|_| drop(self.known.take()))
    }

    /// Runs queries on one snapshot, and interrupts them at the deadline. With no `clock`, now is
    /// the end of what is booked.
    pub fn read<T>(
        &self,
        deadline: Duration,
        clock: Option<UnixMs>,
        queries: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.clock.set(clock);
        self.db.read(deadline, queries)
    }

    pub fn now(&self) -> Result<UnixMs> {
        if let Some(now) = self.clock.get() {
            return Ok(now);
        }
        let booked: Option<UnixMs> = self.db.one("SELECT MAX(end_ms) FROM stream", &[])?.flatten();
        Ok(booked.max(self.imports_span()?.map(|span| span.end)).unwrap_or_default())
    }

    /// True once every node that is in service has its books up to a moment.
    pub fn has_booked(&self, until: UnixMs) -> Result<bool> {
        let sql = "SELECT MIN(s.end_ms) FROM stream s LEFT JOIN contact c ON c.stream = s.id WHERE c.stream IS NULL OR c.closed_ms = ?";
        Ok(self
            .db
            .one::<Option<UnixMs>>(sql, &params![UnixMs::NEVER])?
            .flatten()
            .is_none_or(|end| end >= until))
    }

    /// True for a daemon's store, and false for a collector's.
    pub fn is_node_store(&self) -> Result<bool> {
        Ok(self.db.is_sqlite() && self.db.one::<i64>("SELECT id FROM life LIMIT 1", &[])?.is_some())
    }

    /// The start of the first record, imported ones included.
    pub fn first_record(&self) -> Result<Option<UnixMs>> {
        let recorded: Option<UnixMs> =
            self.db.one("SELECT MIN(start_ms) FROM stream", &[])?.flatten();
        Ok(recorded.into_iter().chain(self.imports_span()?.map(|span| span.start)).min())
    }

    fn number(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.setting(name)?.map(|text| text.parse()).transpose()?)
    }

    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        self.db.one("SELECT value FROM setting WHERE name = ?", &params![name])
    }

    pub fn put_setting(&self, name: &str, value: &str) -> Result<()> {
        self.db.upsert("setting", "name", "name, value", &params![name, value])
    }
}

pub mod admin;
mod read;
mod replication;
mod sql;
#[cfg(test)]
mod tests;
mod write;
