//! Statements on either kind of database. They are written once, with `?` for each parameter.

use anyhow::{Context, Result};

use super::postgres::Postgres;
use super::row::{FromRow, Row, Value, each};
use super::sqlite::Sqlite;

pub enum Db {
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
}

/// A fault that lies in the values given, and that trying again would not mend.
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

    /// Statements with no parameters. Every earlier one has been carried out when it returns.
    pub fn script(&self, sql: &str) -> Result<()> {
        either!(self, db => db.script(sql))
    }

    /// Its error may come from a later call, up to the commit.
    pub fn execute(&self, sql: &str, params: &[Value]) -> Result<()> {
        either!(self, db => db.execute(sql, params))
    }

    /// There is one writer at a time, among all the processes that share the database.
    pub fn write<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        either!(self, db => db.begin_write())?;
        self.finish(body(), "COMMIT", "ROLLBACK")
    }

    /// One snapshot.
    pub fn read<T>(
        &self,
        deadline: std::time::Duration,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        either!(self, db => db.begin_read(deadline))?;
        self.finish(body(), "COMMIT", "ROLLBACK")
    }

    /// Within a write: undoes only `body` if that fails.
    pub fn attempt<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.script("SAVEPOINT attempt")?;
        self.finish(body(), "RELEASE attempt", "ROLLBACK TO attempt; RELEASE attempt")
    }

    fn finish<T>(&self, result: Result<T>, keep: &str, undo: &str) -> Result<T> {
        result.and_then(|value| self.script(keep).map(|()| value)).inspect_err(|_| {
            if let Self::Postgres(db) = self {
                db.forget_queued();
            }
            // Some faults have already ended the transaction, or the connection.
            let _ = self.script(undo);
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

    /// For an answer too large to hold.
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

    /// Adds a row, and gives its new id.
    pub fn insert<T: FromRow>(&self, table: &str, columns: &str, values: &[Value]) -> Result<T> {
        let sql =
            format!("INSERT INTO {table} ({columns}) VALUES ({}) RETURNING id", each(columns, "?"));
        self.one(&sql, values)?.context("the database gave no id for a new row")
    }

    /// Adds any number of rows, whose values follow one another.
    pub fn append(&self, table: &str, columns: &str, values: &[Value]) -> Result<()> {
        self.add_rows(table, columns, "", values)
    }

    fn add_rows(&self, table: &str, columns: &str, ending: &str, values: &[Value]) -> Result<()> {
        let (row, width) = (format!("({})", each(columns, "?")), columns.split(", ").count());
        // Few sizes, so that few statements are prepared.
        let mut rest = values;
        while rest.len() >= width {
            let rows = 1 << (rest.len() / width).min(128).ilog2();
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
            &format!("UPDATE {table} SET {} WHERE id = ?", each(columns, "{} = ?")),
            values,
        )
    }

    /// Adds rows, or sets these columns of those that have their keys.
    pub fn upsert(&self, table: &str, key: &str, columns: &str, values: &[Value]) -> Result<()> {
        let rest: Vec<&str> = columns
            .split(", ")
            .filter(|column| key.split(", ").all(|part| part != *column))
            .collect();
        self.merge(table, key, columns, &each(&rest.join(", "), "{} = excluded.{}"), values)
    }

    /// Adds to the sums of the row that has this key. `values` are the key's, then the sums'.
    pub fn add(&self, table: &str, key: &str, sums: &str, values: &[Value]) -> Result<()> {
        let update = each(sums, &format!("{{}} = {table}.{{}} + excluded.{{}}"));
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
