//! Copies a whole store: to a backup, which is always a SQLite file, or into PostgreSQL.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::store::sql::db::Db;
use crate::store::{DbLocation, Store};
use crate::sys::atomic_write::{Draft, Durability};

const NO_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);
const NODE_ONLY_TABLES: &str = "'change', 'head', 'life', 'track', 'sqlite_sequence'";
/// The database chooses the ids of new rows in these tables.
const TABLES_WITH_IDS: [&str; 8] =
    ["outbox", "act", "stream", "owner", "run", "chunk", "rejected", "notify_event"];
const VALUES_AT_ONCE: usize = 8192;

impl Store {
    /// Writes one snapshot to a new file, while others go on writing.
    pub fn backup(&self, file: &Path) -> Result<()> {
        ensure!(!file.exists(), "{} exists already: name a new file", file.display());
        // A backup that is cut off must not be mistaken for a complete one.
        let write = || {
            let draft = Draft::new(file, 0o600)?;
            if let Db::Sqlite(sqlite) = &self.db {
                sqlite.copy_to(draft.path())?;
            } else {
                let copy = Self::open(&DbLocation::File(draft.path().to_owned()), self.zone)?;
                copy.fill_from(self)?;
                copy.db.script("PRAGMA journal_mode = DELETE")?;
            }
            anyhow::Ok(draft.publish(Durability::Synced)?)
        };
        write().with_context(|| format!("cannot write {}", file.display()))
    }

    /// Copies a collector's store into this empty one, all or nothing. One of the two is SQLite.
    pub fn fill_from(&self, source: &Self) -> Result<()> {
        let sqlite = if self.db.is_sqlite() { &self.db } else { &source.db };
        ensure!(
            !source.is_node_store()?,
            "that is a node's database: give its daemon the collector's `url`, and it sends all \
             that it has"
        );
        let sql = format!(
            "SELECT name, (SELECT group_concat(name, ', ') FROM pragma_table_info(t.name)) \
             FROM sqlite_schema t \
             WHERE type = 'table' AND name NOT IN ({NODE_ONLY_TABLES}) AND name NOT LIKE 'sqlite%'"
        );
        let tables: Vec<(String, String)> = sqlite.all(&sql, &[])?;
        let copy = |(table, columns): &(String, String)| {
            let mut values = Vec::new();
            source.db.scan(&format!("SELECT {columns} FROM {table}"), |row| {
                values.extend(row);
                if values.len() >= VALUES_AT_ONCE {
                    self.db.append(table, columns, &values)?;
                    values.clear();
                }
                Ok(())
            })?;
            self.db.append(table, columns, &values)
        };
        self.write(|| {
            ensure!(
                self.epochs()?.is_empty() && self.imports_span()?.is_none(),
                "the destination has records already, and was left untouched: use an empty database"
            );
            self.db.script("DELETE FROM setting")?;
            // A collector that no node has reached may still have watched the same queue.
            self.db.script("DELETE FROM queue_watch; DELETE FROM queue_day; DELETE FROM day")?;
            source.read(NO_TIMEOUT, None, || tables.iter().try_for_each(copy))?;
            if self.db.is_sqlite() {
                return Ok(());
            }
            // PostgreSQL does not advance a sequence for rows that come with their ids.
            for table in TABLES_WITH_IDS {
                self.db.script(&format!(
                    "SELECT setval(pg_get_serial_sequence('{table}', 'id'), MAX(id)) FROM {table}"
                ))?;
            }
            Ok(())
        })
    }
}
