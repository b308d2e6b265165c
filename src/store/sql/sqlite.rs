//! The SQLite file: recognising it, opening it, and running statements on it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rusqlite::config::DbConfig;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, ToSql, params_from_iter};
use rusqlite_migration::{M, Migrations};

use super::db::{BadValue, TookTooLong};
use super::row::{Row, Value};
use crate::sys::state_dir::NODE_FILE;

/// "sgpu" in ASCII.
const APPLICATION_ID: u32 = 0x7367_7075;
const MAGIC: &[u8] = b"SQLite format 3\0";
const HEADER_BYTES: u64 = 100;
// The offsets of these two fields in the header are part of SQLite's file format.
const USER_VERSION_OFFSET: usize = 60;
const APPLICATION_ID_OFFSET: usize = 68;
const MIGRATIONS: [&str; 2] = [
    include_str!("../../../migrations/sqlite/0001_initial.sql"),
    concat!(
        include_str!("../../../migrations/sqlite/0002_accounts.sql"),
        include_str!("../../../migrations/sqlite/0002_groups.sql"),
        include_str!("../../../migrations/sqlite/0002_hardware.sql"),
        include_str!("../../../migrations/sqlite/0002_health.sql"),
        include_str!("../../../migrations/sqlite/0002_links.sql"),
        include_str!("../../../migrations/sqlite/0002_notify.sql"),
        include_str!("../../../migrations/sqlite/0002_queue.sql"),
        include_str!("../../../migrations/sqlite/0002_stalled.sql"),
    ),
];
/// A node's pages are small, since it changes a few bytes in many pages and writes each one whole.
pub const NODE_PAGE_BYTES: u32 = 1024;
/// A collector's pages are large, since chunks would leave a third of SQLite's usual page empty.
const PAGE_BYTES: u32 = 16_384;
/// The write-ahead log is moved into the main file when it reaches about this size.
const LOG_BYTES: u32 = 4 << 20;
pub const FORMAT: u32 = MIGRATIONS.len() as u32;

#[derive(Debug, thiserror::Error)]
enum OpenError {
    #[error("no database at {path}: start the daemon on this node, or name another file with --db")]
    Missing { path: PathBuf },
    #[error(
        "{path} is not an sgpu database, and was left untouched: move it away, or give another \
         path. \
         If it was restored from an SQL dump, see \"Backups\" in docs/storage.md"
    )]
    Foreign { path: PathBuf },
    #[error(
        "{path} has format {found}, and this sgpu reads up to {FORMAT}: upgrade sgpu. The file \
         was left untouched"
    )]
    TooNew { path: PathBuf, found: u32 },
}

pub struct Sqlite {
    connection: Connection,
    /// The moment at which the current read is interrupted.
    deadline: Arc<Mutex<Option<Instant>>>,
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::Borrowed(match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) => ValueRef::Integer(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        }))
    }
}

fn check_format(path: &Path, found: u32) -> Result<(), OpenError> {
    if found > FORMAT { Err(OpenError::TooNew { path: path.into(), found }) } else { Ok(()) }
}

/// Reads a file's first bytes.
///
/// Closing any descriptor of a file drops all of the process's POSIX locks on it, SQLite's too.
/// An outside reader would then take itself for the last one, and delete the log that we still
/// write to. So each database is opened here once, and that descriptor is never closed.
fn read_header(path: &Path) -> io::Result<Vec<u8>> {
    static OPEN_FILES: Mutex<Vec<(FileId, File)>> = Mutex::new(Vec::new());

    let mut files = OPEN_FILES.lock().unwrap_or_else(PoisonError::into_inner);
    let wanted = FileId::of(&path.metadata()?);
    let mut file = match files.iter().find(|(id, _)| *id == wanted) {
        Some((_, file)) => file,
        None => {
            let file = File::open(path)?;
            let (_, file) = files.push_mut((FileId::of(&file.metadata()?), file));
            &*file
        }
    };
    let mut header = Vec::new();
    file.rewind()?;
    file.take(HEADER_BYTES).read_to_end(&mut header)?;
    Ok(header)
}

/// Identifies a file, so that it is not mistaken for another that later gets its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

pub fn lacks_header(path: &Path) -> bool {
    read_header(path).is_ok_and(|header| header.len() >= MAGIC.len() && !header.starts_with(MAGIC))
}

/// Judges a file by its header, since opening it with SQLite may already write to it.
/// Returns false if there is no database yet.
fn recognise(path: &Path) -> Result<bool> {
    let header = match read_header(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if header.is_empty() {
        return Ok(false);
    }
    let number =
        |at: usize| header.get(at..)?.first_chunk().map(|bytes| u32::from_be_bytes(*bytes));
    let is_ours =
        header.starts_with(MAGIC) && number(APPLICATION_ID_OFFSET) == Some(APPLICATION_ID);
    match number(USER_VERSION_OFFSET) {
        Some(format) if is_ours => check_format(path, format)?,
        _ => return Err(OpenError::Foreign { path: path.into() }.into()),
    }
    Ok(true)
}

/// Brings the tables up to date, and sets the options of a connection that writes.
fn prepare_for_writing(connection: &mut Connection, page_bytes: u32) -> Result<()> {
    connection.pragma_update(None, "page_size", page_bytes)?;
    connection.pragma_update(None, "wal_autocheckpoint", (LOG_BYTES / page_bytes).max(1000))?;
    // The id is set with the first tables and before WAL mode, so it is always in the header.
    let first = format!("PRAGMA application_id = {APPLICATION_ID};\n{}", MIGRATIONS[0]);
    let steps = [first.as_str()].into_iter().chain(MIGRATIONS.into_iter().skip(1));
    Migrations::new(steps.map(M::up).collect()).to_latest(connection)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    // The cache is large enough that a batch writes each page only once.
    connection.pragma_update(None, "cache_size", 1000)?;
    // Without this, each large statement copies the pages that it changes to a temporary file.
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = \
         16777216",
    )?;
    Ok(())
}

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        recognise(path)?;
        let mut db = Self::connect(path, OpenFlags::default())?;
        let page_bytes = if path.ends_with(NODE_FILE) { NODE_PAGE_BYTES } else { PAGE_BYTES };
        prepare_for_writing(&mut db.connection, page_bytes)
            .with_context(|| format!("cannot prepare {}", path.display()))?;
        Ok(db)
    }

    pub fn open_read_only(path: &Path) -> Result<Self> {
        if !recognise(path)? {
            return Err(OpenError::Missing { path: path.into() }.into());
        }
        let db = Self::connect(
            path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        db.add_later_columns().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(db)
    }

    /// Makes a file of an older format read like the newest, without changing it. Each table that
    /// has gained columns is hidden behind a temporary view, which gives them their defaults.
    /// A table that the file lacks is an empty view.
    fn add_later_columns(&self) -> Result<()> {
        let format: u32 =
            self.connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format == FORMAT {
            return Ok(());
        }
        let newest = Connection::open_in_memory()?;
        MIGRATIONS.iter().try_for_each(|sql| newest.execute_batch(sql))?;
        let sql = "SELECT t.name, c.name, COALESCE(c.dflt_value, 'NULL') \
            FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' \
            ORDER BY 1, c.cid";
        let columns = |connection: &Connection| -> rusqlite::Result<Vec<(String, String, String)>> {
            connection.prepare(sql)?.query_map([], |row| row.try_into())?.collect()
        };
        let present = columns(&self.connection)?;
        let mut added: BTreeMap<String, String> = BTreeMap::new();
        for (table, column, default) in columns(&newest)? {
            if !present.iter().any(|(in_table, name, _)| *in_table == table && *name == column) {
                *added.entry(table).or_default() += &format!(", {default} AS {column}");
            }
        }
        self.connection.pragma_update(None, "temp_store", "MEMORY")?;
        for (table, columns) in added {
            let rows = if present.iter().any(|(in_table, ..)| *in_table == table) {
                format!("*{columns} FROM main.{table}")
            } else {
                format!("{} WHERE 0", columns.trim_start_matches(", "))
            };
            self.script(&format!("CREATE TEMP VIEW {table} AS SELECT {rows}"))?;
        }
        Ok(())
    }

    /// Writes one snapshot of the file, in its own format, to an empty file.
    pub fn copy_to(&self, target: &Path) -> Result<()> {
        let target = target.to_str().context("its name is not UTF-8")?;
        // VACUUM would take the views of `add_later_columns` for the tables that they hide.
        let views: Vec<String> = self
            .connection
            .prepare("SELECT name FROM temp.sqlite_schema WHERE type = 'view'")?
            .query_map([], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        for view in views {
            self.script(&format!("DROP VIEW temp.{view}"))?;
        }
        let copied = self.execute("VACUUM INTO ?", &[Value::Text(target.to_owned())]);
        self.add_later_columns()?;
        copied
    }

    fn connect(path: &Path, flags: OpenFlags) -> Result<Self> {
        let open = || -> rusqlite::Result<(Connection, u32)> {
            let connection = Connection::open_with_flags(path, flags)?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            connection.set_prepared_statement_cache_capacity(128);
            let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            Ok((connection, format))
        };
        let (mut connection, format) =
            open().with_context(|| format!("cannot open {}", path.display()))?;
        // A newer release may have left its format in the WAL only.
        check_format(path, format)?;
        let deadline: Arc<Mutex<Option<Instant>>> = Arc::default();
        let watched = Arc::clone(&deadline);
        let is_late =
            move || watched.lock().is_ok_and(|at| at.is_some_and(|at| Instant::now() > at));
        connection.progress_handler(100_000, Some(is_late))?;
        Ok(Self { connection, deadline })
    }

    pub fn begin_write(&self) -> Result<()> {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) = None;
        self.script("BEGIN IMMEDIATE")
    }

    pub fn begin_read(&self, timeout: Duration) -> Result<()> {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Instant::now() + timeout);
        self.script("BEGIN")
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(explain)
    }

    pub fn execute(&self, sql: &str, params: &[Value]) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        statement.execute(params_from_iter(params)).map(drop).map_err(explain)
    }

    pub fn query(
        &self,
        sql: &str,
        params: &[Value],
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let width = statement.column_count();
        let mut rows = statement.query(params_from_iter(params))?;
        while let Some(row) = rows.next().map_err(explain)? {
            let mut values = Vec::with_capacity(width);
            for column in 0..width {
                values.push(match row.get_ref(column)? {
                    ValueRef::Null => Value::Null,
                    ValueRef::Blob(bytes) => Value::Blob(bytes.to_vec()),
                    ValueRef::Text(bytes) => {
                        Value::Text(String::from_utf8_lossy(bytes).into_owned())
                    }
                    number => Value::Integer(number.as_i64()?),
                });
            }
            visit(values.into_iter())?;
        }
        Ok(())
    }
}

fn explain(error: rusqlite::Error) -> anyhow::Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::OperationInterrupted) => TookTooLong.into(),
        Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => {
            BadValue(error.to_string()).into()
        }
        _ => error.into(),
    }
}
