//! Statements on either kind of database. They are written once, with `?` for each parameter.

use anyhow::{Context, Result};

use super::postgres::Postgres;
use super::row::{FromRow, Row, Value, map_columns};
use super::sqlite::Sqlite;

const MAX_ROWS_PER_INSERT: usize = 128;

pub enum Db {
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
}

/// An error that is caused by the values given, so that trying again would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadValue(pub String);

#[derive(Debug, thiserror::Error)]
#[error("the query took too long: ask for a shorter time, or add a filter")]
pub struct TookTooLong;

macro_rules! either {
    ($db:expr, $inner:ident => $body:expr) => {
        match $db {
            Db::Sqlite($inner) => $body,
            Db::Postgres($inner) => $body,
        }
    };
}

impl Db {
    pub fn is_sqlite(&self) -> bool {
        matches!(self, Self::Sqlite(_))
    }

    /// Runs statements that have no parameters. When it returns, all earlier
    /// statements have run too.
    pub fn script(&self, sql: &str) -> Result<()> {
        either!(self, db => db.script(sql))
    }

    /// PostgreSQL queues the statement, so its error may come from any later call up to the commit.
    pub fn execute(&self, sql: &str, params: &[Value]) -> Result<()> {
        either!(self, db => db.execute(sql, params))
    }

    /// Runs `body` in a transaction. Only one of the processes that share the database writes at a
    /// time.
    pub fn write<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        either!(self, db => db.begin_write())?;
        self.finish(body(), "COMMIT", "ROLLBACK")
    }

    /// Runs `body` on one snapshot of the database.
    pub fn read<T>(
        &self,
        timeout: std::time::Duration,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        either!(self, db => db.begin_read(timeout))?;
        self.finish(body(), "COMMIT", "ROLLBACK")
    }

    /// Runs `body` within a write. If it fails, only its own changes are undone.
    pub fn attempt<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.script("SAVEPOINT attempt")?;
        self.finish(body(), "RELEASE attempt", "ROLLBACK TO attempt; RELEASE attempt")
    }

    fn finish<T>(&self, result: Result<T>, keep: &str, undo: &str) -> Result<T> {
        result.and_then(|value| self.script(keep).map(|()| value)).inspect_err(|_| {
            if let Self::Postgres(db) = self {
                db.forget_queued();
            }
            // Some errors have already ended the transaction, or the connection.
            if let Err(error) = self.script(undo) {
                tracing::debug!("cannot roll back: {error:#}");
            }
        })
    }

    pub fn all<T: FromRow>(&self, sql: &str, params: &[Value]) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.each(sql, params, |row| {
            all.push(row);
            Ok(())
        })?;
        Ok(all)
    }

    pub fn each<T: FromRow>(
        &self,
        sql: &str,
        params: &[Value],
        mut visit: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let take = |mut row: Row| {
            debug_assert_eq!(row.len(), T::WIDTH, "{sql}");
            visit(T::take(&mut row)?)
        };
        either!(self, db => db.query(sql, params, take))
    }

    /// Visits the rows of a result that is too large to hold in memory.
    pub fn scan(&self, sql: &str, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        match self {
            Self::Sqlite(db) => db.query(sql, &[], visit),
            Self::Postgres(db) => db.scan(sql, visit),
        }
    }

    /// Returns `None` both if there is no row and if its value is null, as `MAX` of nothing is.
    pub fn value<T: FromRow>(&self, sql: &str, params: &[Value]) -> Result<Option<T>> {
        Ok(self.one::<Option<T>>(sql, params)?.flatten())
    }

    /// Returns the first row, if there is one.
    pub fn one<T: FromRow>(&self, sql: &str, params: &[Value]) -> Result<Option<T>> {
        Ok(self.all(sql, params)?.into_iter().next())
    }

    /// Adds a row, and returns its new id.
    pub fn insert<T: FromRow>(&self, table: &str, columns: &str, values: &[Value]) -> Result<T> {
        let sql = format!(
            "INSERT INTO {table} ({columns}) VALUES ({}) RETURNING id",
            map_columns(columns, "?")
        );
        self.one(&sql, values)?.context("the database gave no id for a new row")
    }

    /// Adds any number of rows, whose values follow one another.
    pub fn append(&self, table: &str, columns: &str, values: &[Value]) -> Result<()> {
        self.add_rows(table, columns, "", values)
    }

    fn add_rows(&self, table: &str, columns: &str, ending: &str, values: &[Value]) -> Result<()> {
        let row = format!("({})", map_columns(columns, "?"));
        let width = columns.split(", ").count();
        // Each statement adds a power of two of rows, so that few statements have to be prepared.
        let mut rest = values;
        while rest.len() >= width {
            let rows = 1 << (rest.len() / width).min(MAX_ROWS_PER_INSERT).ilog2();
            let marks = vec![row.as_str(); rows].join(", ");
            let (now, later) = rest.split_at(rows * width);
            self.execute(&format!("INSERT INTO {table} ({columns}) VALUES {marks}{ending}"), now)?;
            rest = later;
        }
        Ok(())
    }

    /// Sets columns of the row whose id is the last of `values`.
    pub fn update(&self, table: &str, columns: &str, values: &[Value]) -> Result<()> {
        self.execute(
            &format!("UPDATE {table} SET {} WHERE id = ?", map_columns(columns, "{} = ?")),
            values,
        )
    }

    /// Adds rows. Where a row with the same key exists, its other columns are overwritten.
    pub fn upsert(&self, table: &str, key: &str, columns: &str, values: &[Value]) -> Result<()> {
        let rest: Vec<&str> = columns
            .split(", ")
            .filter(|column| key.split(", ").all(|part| part != *column))
            .collect();
        self.merge(table, key, columns, &map_columns(&rest.join(", "), "{} = excluded.{}"), values)
    }

    /// Adds to the sums of the row that has this key. `values` has the key first, then the sums.
    pub fn add(&self, table: &str, key: &str, sums: &str, values: &[Value]) -> Result<()> {
        let update = map_columns(sums, &format!("{{}} = {table}.{{}} + excluded.{{}}"));
        self.merge(table, key, &format!("{key}, {sums}"), &update, values)
    }

    fn merge(
        &self,
        table: &str,
        key: &str,
        columns: &str,
        update: &str,
        values: &[Value],
    ) -> Result<()> {
        self.add_rows(
            table,
            columns,
            &format!(" ON CONFLICT ({key}) DO UPDATE SET {update}"),
            values,
        )
    }
}
