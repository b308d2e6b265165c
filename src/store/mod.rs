//! The database, in SQLite or PostgreSQL. All SQL is in this module, and docs/storage.md describes
//! the tables.
//!
//! - The **ledger** is the tables `usage`, `capacity` and `outside`. It has one set of rows for
//!   each quarter-hour of each node. The sums in `hold`, `run` and the day tables are caches of it.
//! - An **epoch** is one incarnation of a node's database under one name. In SQL it is a `stream`.

mod accounts;
pub mod admin;
mod read;
mod replication;
mod sql;
#[cfg(test)]
mod tests;
mod write;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

pub use admin::clock_damage::ClockDamage;
pub use admin::rescue::OpenFiles;
pub use read::health::CardStay;
pub use replication::ingest::NameTaken;
pub use replication::rejected::Retried;
use sql::postgres;
pub use write::node::NodeEpoch;
pub use write::outbox::EmailId;
pub use write::retention::UnsentSamples;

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
    /// The time zone that sets the bounds of each new day in the day caches.
    zone: Zone,
    /// This is true on a node, which numbers its changes so that it can send them to a collector.
    has_journal: bool,
    /// The collector's time at the start of the current read. A node has none.
    clock: Cell<Option<UnixMs>>,
    cache: RefCell<RowCache>,
}

/// Rows that never change, and that every batch would otherwise look up again. The cache must be
/// cleared after a rollback, since it may hold rows that were never committed.
#[derive(Default)]
struct RowCache {
    owners: HashMap<(String, Owner), OwnerId>,
    days: BTreeMap<UnixMs, Span>,
}

impl Store {
    /// Opens a database for writing. Creates the tables, or brings them up to date.
    pub fn open(location: &DbLocation, zone: Zone) -> Result<Self> {
        let db = match location {
            DbLocation::File(path) => Db::Sqlite(Sqlite::open(path)?),
            DbLocation::Postgres(address) => Db::Postgres(Box::new(Postgres::open(address)?)),
        };
        Ok(Self::new(db, zone))
    }

    pub fn open_read_only(location: &DbLocation) -> Result<Self> {
        let db = match location {
            DbLocation::File(path) => Db::Sqlite(Sqlite::open_read_only(path)?),
            DbLocation::Postgres(address) => {
                Db::Postgres(Box::new(Postgres::open_without_migrating(address)?))
            }
        };
        Ok(Self::new(db, Zone::default()))
    }

    fn new(db: Db, zone: Zone) -> Self {
        Self { db, zone, has_journal: false, clock: Cell::default(), cache: RefCell::default() }
    }

    /// Moves SQLite's write-ahead log into the main file, so that a copy of that file is complete.
    pub fn checkpoint(&self) -> Result<()> {
        self.db.script("PRAGMA wal_checkpoint(TRUNCATE)")
    }

    /// Returns false once the connection to PostgreSQL is lost.
    pub fn is_usable(&self) -> bool {
        if self.db.is_sqlite() {
            return true;
        }
        self.db
            .script("")
            .inspect_err(|error| tracing::debug!("the database is unusable: {error:#}"))
            .is_ok()
    }

    /// Runs `change` in one transaction, so that all of it is stored or none of it.
    pub fn write<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.db.write(change).inspect_err(|_| self.clear_cache())
    }

    fn clear_cache(&self) {
        self.cache.take();
    }

    /// Runs queries on one snapshot, and interrupts them after `timeout`. Without a `clock`,
    /// [`Self::now`] is the end of the stored records.
    pub fn read<T>(
        &self,
        timeout: Duration,
        clock: Option<UnixMs>,
        queries: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.clock.set(clock);
        self.db.read(timeout, queries)
    }

    pub fn now(&self) -> Result<UnixMs> {
        if let Some(now) = self.clock.get() {
            return Ok(now);
        }
        let recorded: Option<UnixMs> = self.db.value("SELECT MAX(end_ms) FROM stream", &[])?;
        Ok(recorded.max(self.imports_span()?.map(|span| span.end)).unwrap_or_default())
    }

    /// True once every node that is in service has been accounted up to a moment.
    pub fn is_accounted_until(&self, until: UnixMs) -> Result<bool> {
        let sql = "SELECT MIN(s.end_ms) FROM stream s LEFT JOIN contact c ON c.stream = s.id \
            WHERE c.stream IS NULL OR c.closed_ms = ?";
        let earliest_end: Option<UnixMs> = self.db.value(sql, &params![UnixMs::NEVER])?;
        Ok(earliest_end.is_none_or(|end| end >= until))
    }

    /// True for a daemon's store, and false for a collector's.
    pub fn is_node_store(&self) -> Result<bool> {
        Ok(self.db.is_sqlite() && self.db.one::<i64>("SELECT id FROM life LIMIT 1", &[])?.is_some())
    }

    /// The start of the first record, imported ones included.
    pub fn first_record(&self) -> Result<Option<UnixMs>> {
        let recorded: Option<UnixMs> = self.db.value("SELECT MIN(start_ms) FROM stream", &[])?;
        Ok(recorded.into_iter().chain(self.imports_span()?.map(|span| span.start)).min())
    }

    /// Reads a setting whose value is a number.
    fn numeric_setting(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.setting(name)?.map(|text| text.parse()).transpose()?)
    }

    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        self.db.one("SELECT value FROM setting WHERE name = ?", &params![name])
    }

    pub fn put_setting(&self, name: &str, value: &str) -> Result<()> {
        self.db.upsert("setting", "name", "name, value", &params![name, value])
    }
}
