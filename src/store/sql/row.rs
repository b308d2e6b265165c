//! How the model's types are laid out in columns.

use std::fmt;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};

use crate::model::action::ActionKind;
use crate::model::health::ProblemId;
use crate::model::import::ImportedGpus;
use crate::model::query::Scope;
use crate::model::replication::Owner;
use crate::model::{
    Boundary, Capacity, Celsius, ContainerName, Device, DeviceId, EpochId, GpuIndex, GpuUuid,
    Grant, HardwareEvent, HardwareEventKind, Hold, Job, JobId, JobState, KnownBy, MappedBy, Mib,
    MigInstance, Millis, Minor, OwnerId, Peaks, Pid, RawJobId, RecordId, RecordedProcess, RunId,
    Share, SlurmIndex, Span, Uid, UnixMs, Uptime, Usage, Vendor, Visibility,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Integer(i64),
    Text(String),
    Blob(Vec<u8>),
}

/// The columns of a row that have not been taken yet.
pub type Row = std::vec::IntoIter<Value>;

/// A value that fills one or more adjoining columns.
pub trait ToRow {
    fn put(&self, out: &mut Vec<Value>);
}

/// A value that is read from one or more adjoining columns.
pub trait FromRow: Sized {
    /// The number of columns.
    const WIDTH: usize = 1;

    fn take(row: &mut Row) -> Result<Self>;
}

/// Makes the parameters of a statement. A struct fills one for each column: a `Span` fills two.
macro_rules! params {
    ($($value:expr),* $(,)?) => {{
        let mut out = Vec::new();
        $($crate::store::sql::row::ToRow::put(&$value, &mut out);)*
        out
    }};
}
pub(in crate::store) use params;

/// The columns of a [`Usage`].
pub fn sum_columns() -> &'static str {
    static COLUMNS: LazyLock<String> =
        LazyLock::new(|| Usage::sum_names().collect::<Vec<&str>>().join(", "));
    &COLUMNS
}

/// Writes [`sum_columns`] into a format string.
pub const SUMS: SumColumns = SumColumns;

pub struct SumColumns;

impl fmt::Display for SumColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(sum_columns())
    }
}

pub const PEAKS: &str = "memory_peak_mib, temperature_peak_c";
pub const CAPACITY: &str = "capacity_ms, unavailable_ms, outside_ms";
pub const OWNER: &str =
    "NULLIF(o.uid, -1), o.user_name, o.account, o.partition_name, o.qos, o.gpu_type";
pub const HOLD: &str = "slurm_index, visible_as, device, mapped_by, share_ppm";
pub const JOB: &str = "raw_id, job_id, restart, name, uid, user_name, account, partition_name, \
    qos, state, exit_code, submit_ms, eligible_ms, slurm_start_ms, slurm_end_ms, time_limit_ms, \
    nodes, cpus, memory_mib, gpus";

/// Applies a pattern to each column of a list: `a, b` with `MAX({})` gives `MAX(a), MAX(b)`.
pub fn map_columns(columns: &str, pattern: &str) -> String {
    columns
        .split(", ")
        .map(|column| pattern.replace("{}", column))
        .collect::<Vec<String>>()
        .join(", ")
}

/// Sums each column of a list. The cast is for PostgreSQL, whose sums are `NUMERIC`.
pub fn summed(columns: &str) -> String {
    map_columns(columns, "CAST(COALESCE(SUM({}), 0) AS BIGINT)")
}

/// The conditions of a query, with their parameters.
#[derive(Clone, Default)]
pub struct Where {
    conditions: Vec<String>,
    pub params: Vec<Value>,
}

impl Where {
    pub fn and(&mut self, condition: &str, params: Vec<Value>) -> &mut Self {
        self.conditions.push(format!("({condition})"));
        self.params.extend(params);
        self
    }

    /// Requires one of the lists to hold its column's value, unless all are empty.
    pub fn any_of(&mut self, lists: &[(&str, Vec<Value>)]) -> &mut Self {
        let mut tests = Vec::new();
        let mut params = Vec::new();
        for (column, values) in lists.iter().filter(|(_, values)| !values.is_empty()) {
            tests.push(format!("{column} IN ({})", vec!["?"; values.len()].join(", ")));
            params.extend_from_slice(values);
        }
        if tests.is_empty() { self } else { self.and(&tests.join(" OR "), params) }
    }

    pub fn one_of(&mut self, column: &str, values: &[impl ToRow]) -> &mut Self {
        self.any_of(&[(column, params![values])])
    }

    /// Requires an id to be that of a row which meets some conditions, if there are any.
    pub fn among(&mut self, column: &str, table: &str, rows: Self) -> &mut Self {
        if rows.conditions.is_empty() {
            return self;
        }
        self.and(&format!("{column} IN (SELECT id FROM {table} WHERE {})", rows.sql()), rows.params)
    }

    /// A user is given by name or by uid.
    pub fn users(&mut self, table: &str, users: &[String]) -> &mut Self {
        let uids: Vec<Uid> = users.iter().filter_map(|user| user.parse().ok()).collect();
        self.any_of(&[
            (&format!("{table}.user_name"), params![users]),
            (&format!("{table}.uid"), params![&uids[..]]),
        ])
    }

    /// Picks the nodes of a scope. The query must call the `stream` table `s`.
    pub fn on_nodes(&mut self, scope: &Scope) -> &mut Self {
        self.one_of("s.node", &scope.nodes).one_of("s.cluster", &scope.clusters)
    }

    /// Picks the owners of a scope. The query must call the `owner` or `run` table `o`.
    /// A filter on users or accounts sees only visible rows, or it would reveal what privacy hides.
    pub fn owners(&mut self, scope: &Scope, visible: &Visibility) -> &mut Self {
        self.users("o", &scope.users).one_of("o.account", &scope.accounts);
        self.one_of("o.partition_name", &scope.partitions).one_of("o.cluster", &scope.clusters);
        if scope.users.is_empty() && scope.accounts.is_empty() {
            self
        } else {
            self.visible("o", visible)
        }
    }

    /// Picks the rows of a table that the caller may see.
    pub fn visible(&mut self, table: &str, visible: &Visibility) -> &mut Self {
        let Visibility::Only(uid, accounts) = visible else { return self };
        self.any_of(&[
            (&format!("{table}.uid"), params![uid]),
            (&format!("{table}.account"), params![&accounts[..]]),
        ])
    }

    pub fn sql(&self) -> String {
        if self.conditions.is_empty() { "1 = 1".to_owned() } else { self.conditions.join(" AND ") }
    }
}

impl<T: ToRow + ?Sized> ToRow for &T {
    fn put(&self, out: &mut Vec<Value>) {
        (**self).put(out);
    }
}

impl<T: ToRow> ToRow for [T] {
    fn put(&self, out: &mut Vec<Value>) {
        for item in self {
            item.put(out);
        }
    }
}

impl ToRow for str {
    fn put(&self, out: &mut Vec<Value>) {
        out.push(Value::Text(self.to_owned()));
    }
}

impl<T: ToRow + FromRow> ToRow for Option<T> {
    fn put(&self, out: &mut Vec<Value>) {
        match self {
            Some(value) => value.put(out),
            None => out.extend(vec![Value::Null; T::WIDTH]),
        }
    }
}

/// A value is `None` if its first column is null.
impl<T: FromRow> FromRow for Option<T> {
    const WIDTH: usize = T::WIDTH;

    fn take(row: &mut Row) -> Result<Self> {
        if row.as_slice().first() == Some(&Value::Null) {
            row.nth(T::WIDTH - 1);
            return Ok(None);
        }
        T::take(row).map(Some)
    }
}

macro_rules! plain {
    ($($type:ty: $variant:ident),*) => {$(
        impl ToRow for $type {
            fn put(&self, out: &mut Vec<Value>) {
                out.push(Value::$variant(self.to_owned()));
            }
        }

        impl FromRow for $type {
            fn take(row: &mut Row) -> Result<Self> {
                match row.next() {
                    Some(Value::$variant(value)) => Ok(value),
                    other => bail!("the database has {other:?} where {} \
                        belongs", stringify!($variant)),
                }
            }
        }
    )*};
}
plain!(i64: Integer, String: Text, Vec<u8>: Blob);

/// Stores some types as another type, given the conversions to it and from it.
macro_rules! stored_as {
    ($stored:ty, $put:expr, $take:expr; $($type:ty),*) => {$(
        impl ToRow for $type {
            fn put(&self, out: &mut Vec<Value>) {
                let put: fn(&Self) -> $stored = $put;
                put(self).put(out);
            }
        }

        impl FromRow for $type {
            fn take(row: &mut Row) -> Result<Self> {
                let take: fn($stored) -> Option<Self> = $take;
                take(FromRow::take(row)?).context(concat!("the database has a bad \
                    ", stringify!($type)))
            }
        }
    )*};
}
stored_as!(i64, |n| (*n).into(), |n| n.try_into().ok(); u32);
stored_as!(i64, |flag| (*flag).into(), |n| Some(n != 0); bool);
stored_as!(i64, |n| n.0, |n| Some(Self(n));
    UnixMs, Millis, Mib, Celsius, Share, EpochId, DeviceId, RecordId, RunId, OwnerId, ProblemId);
stored_as!(u32, |n| n.0, |n| Some(Self(n)); RawJobId, Uid, Pid, SlurmIndex, Minor, GpuIndex);
stored_as!(String, |uuid| uuid.0.clone(), |text| Some(Self(text)); GpuUuid);
stored_as!(String, |id| id.to_string(), |text| Self::parse(&text); JobId);
stored_as!(String, |value| value.word().to_owned(), |text| Self::from_word(&text);
    JobState, KnownBy, MappedBy, HardwareEventKind, ActionKind, Vendor);

/// A run's containers are stored as JSON, or as null if there are none.
impl ToRow for Vec<ContainerName> {
    fn put(&self, out: &mut Vec<Value>) {
        let json = if self.is_empty() { None } else { serde_json::to_string(self).ok() };
        json.put(out);
    }
}

impl FromRow for Vec<ContainerName> {
    fn take(row: &mut Row) -> Result<Self> {
        match <Option<String> as FromRow>::take(row)? {
            Some(json) => Ok(serde_json::from_str(&json)?),
            None => Ok(Vec::new()),
        }
    }
}

impl FromRow for Vec<ImportedGpus> {
    fn take(row: &mut Row) -> Result<Self> {
        Ok(serde_json::from_str(&<String as FromRow>::take(row)?)?)
    }
}

/// Implements [`FromRow`] for a struct whose fields are adjoining columns, in the order given.
macro_rules! read_columns {
    ($type:ident { $($field:ident: $of:ty),* $(,)? }) => {
        impl $crate::store::sql::row::FromRow for $type {
            const WIDTH: usize = 0 $(+ <$of as $crate::store::sql::row::FromRow>::WIDTH)*;

            fn take(row: &mut $crate::store::sql::row::Row) -> anyhow::Result<Self> {
                Ok(Self { $($field: <$of as $crate::store::sql::row::FromRow>::take(row)?),* })
            }
        }
    };
}
pub(in crate::store) use read_columns;

/// Implements both [`FromRow`] and [`ToRow`] for such a struct.
macro_rules! columns {
    ($type:ident { $($field:ident: $of:ty),* $(,)? }) => {
        $crate::store::sql::row::read_columns!($type { $($field: $of),* });

        impl $crate::store::sql::row::ToRow for $type {
            fn put(&self, out: &mut Vec<$crate::store::sql::row::Value>) {
                $($crate::store::sql::row::ToRow::put(&self.$field, out);)*
            }
        }
    };
}
pub(in crate::store) use columns;

columns!(Span { start: UnixMs, end: UnixMs });
columns!(Boundary { at: UnixMs, by: KnownBy });
columns!(MigInstance { gpu: u32, compute: u32 });
columns!(Peaks { memory: Option<Mib>, temperature: Option<Celsius> });
columns!(Capacity { total: Millis, unavailable: Millis, outside: Millis });
columns!(Owner {
    uid: Option<Uid>, user: String, account: String, partition: String, qos: String,
    gpu_type: String,
});
columns!(Uptime { span: Span, available: bool, reason: Option<String> });
columns!(HardwareEvent {
    device: DeviceId,
    between: Span,
    kind: HardwareEventKind,
    value: i64,
    count: u32
});
columns!(Grant { index: Option<SlurmIndex>, visible_as: Option<String> });
columns!(Hold {
    grant: Grant, device: Option<DeviceId>, mapped_by: Option<MappedBy>, share: Option<Share>,
});
columns!(Device {
    id: DeviceId, uuid: Option<GpuUuid>, parent: Option<DeviceId>, instance: Option<MigInstance>,
    index: Option<GpuIndex>, vendor: Option<Vendor>, minor: Option<Minor>, model: Option<String>,
    gpu_type: Option<String>, memory: Option<Mib>, share: Share, has_shared_power: bool,
    managed: bool, present: Span,
});
columns!(RecordedProcess {
    device: DeviceId, pid: Pid, seen: Span, uid: Option<Uid>, user: Option<String>,
    name: Option<String>, job: Option<RawJobId>, memory_peak: Option<Mib>,
});
columns!(Job {
    raw_id: RawJobId, id: Option<JobId>, restart: Option<u32>, name: Option<String>,
    uid: Option<Uid>, user: Option<String>, account: Option<String>, partition: Option<String>,
    qos: Option<String>, state: Option<JobState>, exit_code: Option<String>, submit: Option<UnixMs>,
    eligible: Option<UnixMs>, slurm_start: Option<UnixMs>, slurm_end: Option<UnixMs>,
    time_limit: Option<Millis>, nodes: Option<String>, cpus: Option<u32>, memory: Option<Mib>,
    gpus: Option<u32>,
});

impl ToRow for Usage {
    fn put(&self, out: &mut Vec<Value>) {
        let mut usage = *self;
        out.extend(usage.stored_sums_mut().map(|sum| Value::Integer(*sum)));
    }
}

impl FromRow for Usage {
    const WIDTH: usize = Self::STORED_FIELDS;

    fn take(row: &mut Row) -> Result<Self> {
        let mut usage = Self::default();
        for sum in usage.stored_sums_mut() {
            *sum = FromRow::take(row)?;
        }
        Ok(usage)
    }
}

macro_rules! tuples {
    ($(($($part:ident),*))*) => {$(
        impl<$($part: FromRow),*> FromRow for ($($part,)*) {
            const WIDTH: usize = 0 $(+ $part::WIDTH)*;

            fn take(row: &mut Row) -> Result<Self> {
                Ok(($($part::take(row)?,)*))
            }
        }
    )*};
}
tuples!((A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F));
