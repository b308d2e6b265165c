//! A connection to PostgreSQL. Statements that give no rows are queued and sent with the next that
//! does, so that a batch costs few round trips.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::BytesMut;
use futures_util::future::{FutureExt, join, join_all, maybe_done};
use reqwest::Url;
use tokio::runtime::Runtime;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::db::{BadValue, TookTooLong};
use super::row::{Row, Value};
use super::sqlite::FORMAT;
use crate::config;
use crate::sys::tls;

const MIGRATIONS: [&str; FORMAT as usize] = [
    include_str!("../../../migrations/postgres/0001_initial.sql"),
    concat!(
        include_str!("../../../migrations/postgres/0002_accounts.sql"),
        include_str!("../../../migrations/postgres/0002_groups.sql"),
        include_str!("../../../migrations/postgres/0002_hardware.sql"),
        include_str!("../../../migrations/postgres/0002_health.sql"),
        include_str!("../../../migrations/postgres/0002_links.sql"),
        include_str!("../../../migrations/postgres/0002_notify.sql"),
        include_str!("../../../migrations/postgres/0002_queue.sql"),
        include_str!("../../../migrations/postgres/0002_stalled.sql"),
    ),
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 256;
const MAX_STATEMENTS: usize = 256;
/// The advisory lock allows one writer at a time, and its number is "sgpu" in ASCII. A collector
/// that freezes loses the lock when its session times out. Sequential scans are off because plans
/// are cached, and one that was made for a small table would stay in use when the table is large.
const BEGIN_WRITE: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '20s'; \
    SET LOCAL enable_seqscan = off; SELECT pg_advisory_xact_lock(1936158837)";
const APPLICATION_NAME: &str = "sgpu";
/// Asks for the name that the session was opened with. A pooler opens sessions of
/// its own, and then sets
/// each client's name with SET.
const FIRST_APPLICATION_NAME: &str =
    "SELECT reset_val FROM pg_settings WHERE name = 'application_name'";
/// A server that has vanished is noticed after about this long.
const TCP_TIMEOUT: Duration = Duration::from_secs(20);

/// Where a database is, and how to log in to it.
#[derive(Clone)]
pub struct Address {
    /// The URL for messages. It has no password and no options.
    pub shown: String,
    config: tokio_postgres::Config,
    tls: Option<MakeRustlsConnect>,
}

impl Address {
    pub fn new(url: &str, password_file: Option<&Path>) -> Result<Self> {
        // The driver lacks libpq's ways to check a certificate, so those are taken out first.
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let options = Url::parse(&format!("options:?{query}"))?;
        let option = |name: &str| {
            options.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let rest: Vec<&str> = query
            .split('&')
            .filter(|pair| !pair.starts_with("sslmode=") && !pair.starts_with("sslrootcert="))
            .collect();
        let mut config: tokio_postgres::Config = format!("{base}?{}", rest.join("&"))
            .parse()
            .context("cannot read `database` under [collector]: write postgres://USER@HOST/NAME")?;
        ensure!(
            config.get_password().is_none(),
            "everyone can read the config: move the database's password to `password_file`"
        );

        let authorities = option("sslrootcert");
        let tls = match option("sslmode").as_deref() {
            None if authorities.is_none() => None,
            Some("disable") => None,
            None | Some("require" | "verify-ca" | "verify-full") => {
                // As in libpq, `system` is not a file name. It means the host's own authorities.
                let file = authorities.as_deref().filter(|name| *name != "system").map(Path::new);
                Some(MakeRustlsConnect::new(tls::client(file)?))
            }
            Some(other) => bail!(
                "sslmode={other} is not supported: write sslmode=verify-full or sslmode=disable"
            ),
        };
        config.ssl_mode(if tls.is_some() { SslMode::Require } else { SslMode::Disable });
        config
            .application_name(APPLICATION_NAME)
            .tcp_user_timeout(TCP_TIMEOUT)
            .keepalives_idle(TCP_TIMEOUT / 2);
        if let Some(file) = password_file {
            config.password(config::read_secret(file)?);
        }
        Ok(Self { shown: base.to_owned(), config, tls })
    }
}

enum QueuedSql {
    Prepared(Statement),
    /// The server parses this statement again each time.
    Unnamed(String),
}

pub struct Postgres {
    client: Client,
    /// Behind a pooler such as PgBouncer, each transaction may get another session, which other
    /// clients use too. Nothing can be prepared there.
    is_pooled: bool,
    statements: RefCell<HashMap<String, Statement>>,
    queued: RefCell<Vec<(QueuedSql, Vec<Value>)>>,
    /// This is `None` only while the connection is being dropped.
    runtime: Option<Runtime>,
}

impl Drop for Postgres {
    /// A plain drop would panic on a thread of the serving runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl ToSql for Value {
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql_checked(kind, out),
            // PostgreSQL's text cannot hold a NUL.
            Self::Text(text) => text.replace('\0', "\u{fffd}").to_sql_checked(kind, out),
            Self::Blob(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Value {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        match *kind {
            Type::INT8 => i64::from_sql(kind, raw).map(Self::Integer),
            Type::BYTEA => Ok(Self::Blob(raw.to_vec())),
            _ => String::from_sql(kind, raw).map(Self::Text),
        }
    }

    fn from_sql_null(_: &Type) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self::Null)
    }

    fn accepts(kind: &Type) -> bool {
        [Type::INT8, Type::BYTEA, Type::TEXT].contains(kind)
    }
}

fn type_of(value: &Value) -> Type {
    match value {
        // The server infers the type from where the parameter stands.
        Value::Null => Type::UNKNOWN,
        Value::Integer(_) => Type::INT8,
        Value::Text(_) => Type::TEXT,
        Value::Blob(_) => Type::BYTEA,
    }
}

fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(db_error) if *db_error.code() == SqlState::QUERY_CANCELED => TookTooLong.into(),
        // These classes are a repeated key, bad data, a broken constraint and a value past a limit.
        Some(db_error)
            if matches!(db_error.code().code().get(..2), Some("21" | "22" | "23" | "54")) =>
        {
            BadValue(db_error.message().to_owned()).into()
        }
        Some(db_error) => anyhow!("PostgreSQL says: {}", db_error.message()),
        None => anyhow::Error::from(error).context("the connection to PostgreSQL failed"),
    }
}

impl Postgres {
    /// Creates the tables, or brings them up to date.
    pub fn open(address: &Address) -> Result<Self> {
        Self::open_and(address, Self::migrate)
    }

    pub fn open_without_migrating(address: &Address) -> Result<Self> {
        Self::open_and(address, Self::require_current_format)
    }

    fn open_and(address: &Address, prepare: fn(&Self) -> Result<()>) -> Result<Self> {
        let open = || {
            let mut db = Self::connect(address)?;
            db.is_pooled = !db.has_own_session()?;
            prepare(&db)?;
            anyhow::Ok(db)
        };
        open().with_context(|| format!("cannot use {}", address.shown))
    }

    fn connect(address: &Address) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connect = async {
            Ok(match address.tls.clone() {
                Some(tls) => {
                    let (client, connection) = address.config.connect(tls).await?;
                    tokio::spawn(connection);
                    client
                }
                None => {
                    let (client, connection) = address.config.connect(NoTls).await?;
                    tokio::spawn(connection);
                    client
                }
            })
        };
        let client =
            runtime.block_on(async { tokio::time::timeout(CONNECT_TIMEOUT, connect).await });
        let client = client.context("PostgreSQL does not answer")?.map_err(explain)?;
        Ok(Self {
            client,
            is_pooled: true,
            statements: RefCell::default(),
            queued: RefCell::default(),
            runtime: Some(runtime),
        })
    }

    fn has_own_session(&self) -> Result<bool> {
        let messages = self.send(self.client.simple_query(FIRST_APPLICATION_NAME))?;
        Ok(messages.iter().any(|message| {
            matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some(APPLICATION_NAME))
        }))
    }

    /// Returns 0 for an empty database. Fails for one that this release must not use.
    fn stored_format(&self) -> Result<u32> {
        let mut tables = Vec::new();
        let sql =
            "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = current_schema()";
        self.query(sql, &[], |row| {
            tables.extend(row);
            Ok(())
        })?;
        let mut found = 0;
        if !tables.is_empty() {
            let is_ours = tables.contains(&Value::Text("sgpu_format".to_owned()));
            ensure!(
                is_ours,
                "it holds tables that are not sgpu's, and was left untouched: give sgpu a \
                 database of its own"
            );
            self.query("SELECT MAX(format) FROM sgpu_format", &[], |mut row| {
                found = super::row::FromRow::take(&mut row)?;
                Ok(())
            })?;
        }
        ensure!(
            found <= FORMAT,
            "it has format {found}, and this sgpu reads up to {FORMAT}: upgrade sgpu. It was left \
             untouched"
        );
        Ok(found)
    }

    fn require_current_format(&self) -> Result<()> {
        self.script("BEGIN")?;
        ensure!(
            self.stored_format()? == FORMAT,
            "it is not set up for this release: start `sgpu collector` first"
        );
        self.script("COMMIT")
    }

    fn migrate(&self) -> Result<()> {
        self.begin_write()?;
        let found = self.stored_format()?;
        for (sql, format) in MIGRATIONS.iter().zip(1..).skip(found as usize) {
            self.script(&format!(
                "CREATE TABLE IF NOT EXISTS sgpu_format (format BIGINT NOT NULL); {sql}; INSERT \
                 INTO sgpu_format VALUES ({format})"
            ))?;
        }
        self.script("COMMIT")
    }

    fn flush(&self) -> Result<()> {
        self.send(async { Ok(()) })
    }

    /// Sends what is queued, then `last`, and waits for all the answers.
    fn send<T>(&self, last: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let queued = self.queued.take();
        let mut requests: Vec<_> = queued
            .iter()
            .map(|(request, params)| Box::pin(maybe_done(self.run(request, params))))
            .collect();
        let all = async {
            // A request is sent at its first poll, so this is what puts them in order.
            for request in &mut requests {
                request.now_or_never();
            }
            let (_, last) = join(join_all(&mut requests), last).await;
            let mut results =
                requests.iter_mut().filter_map(|request| request.as_mut().take_output());
            results.try_for_each(|result| result.map(drop)).and(last)
        };
        self.runtime.as_ref().context("the connection is closed")?.block_on(all).map_err(explain)
    }

    async fn run(
        &self,
        request: &QueuedSql,
        params: &[Value],
    ) -> Result<Vec<tokio_postgres::Row>, tokio_postgres::Error> {
        match request {
            QueuedSql::Prepared(statement) => {
                let params: Vec<&(dyn ToSql + Sync)> =
                    params.iter().map(|value| value as _).collect();
                self.client.query(statement, &params).await
            }
            QueuedSql::Unnamed(sql) => {
                let params: Vec<(&(dyn ToSql + Sync), Type)> =
                    params.iter().map(|value| (value as _, type_of(value))).collect();
                self.client.query_typed(sql, &params).await
            }
        }
    }

    fn request(&self, sql: &str) -> Result<QueuedSql> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(QueuedSql::Prepared(statement.clone()));
        }
        let numbered: String = sql
            .split('?')
            .enumerate()
            .map(|(nth, text)| if nth == 0 { text.to_owned() } else { format!("${nth}{text}") })
            .collect();
        if self.is_pooled {
            return Ok(QueuedSql::Unnamed(numbered));
        }
        let statement = self.send(self.client.prepare(&numbered))?;
        let mut statements = self.statements.borrow_mut();
        if statements.len() >= MAX_STATEMENTS {
            statements.clear();
        }
        statements.insert(sql.to_owned(), statement.clone());
        Ok(QueuedSql::Prepared(statement))
    }

    pub fn begin_write(&self) -> Result<()> {
        self.script(BEGIN_WRITE)
    }

    pub fn begin_read(&self, timeout: Duration) -> Result<()> {
        let timeout_ms = timeout.as_millis().min(i32::MAX as u128);
        // The best plan depends on how many rows a window holds, so no plan is cached.
        self.script(&format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL statement_timeout = \
             {timeout_ms}; \
             SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off"
        ))
    }

    pub fn forget_queued(&self) {
        self.queued.take();
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        // The queue is sent first, since a RELEASE or a COMMIT must not follow a failed statement.
        self.flush()?;
        self.send(self.client.batch_execute(sql))
    }

    pub fn execute(&self, sql: &str, params: &[Value]) -> Result<()> {
        let request = self.request(sql)?;
        self.queued.borrow_mut().push((request, params.to_vec()));
        if self.queued.borrow().len() < MAX_QUEUED { Ok(()) } else { self.flush() }
    }

    pub fn query(
        &self,
        sql: &str,
        params: &[Value],
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let request = self.request(sql)?;
        for row in self.send(self.run(&request, params))? {
            let values: Vec<Value> =
                (0..row.len()).map(|at| row.try_get(at)).collect::<Result<_, _>>()?;
            visit(values.into_iter())?;
        }
        Ok(())
    }

    pub fn scan(&self, sql: &str, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        // Each cursor gets a new name, since a prepared FETCH keeps the columns of
        // its first cursor.
        let cursor = format!("scan_{}", uuid::Uuid::new_v4().simple());
        self.script(&format!("DECLARE {cursor} NO SCROLL CURSOR FOR {sql}"))?;
        let mut more = true;
        while more {
            more = false;
            self.query(&format!("FETCH 2000 FROM {cursor}"), &[], |row| {
                more = true;
                visit(row)
            })?;
        }
        self.script(&format!("CLOSE {cursor}"))
    }
}
