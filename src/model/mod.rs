//! Ids, units and records. This module knows nothing of Slurm's text, NVML, SQL or the terminal.
//!
//! The types that every layer uses are exported from here. Those of one feature, such as reports or
//! replication, are in a public module of that name.

pub mod accounts;
pub mod action;
mod agreement;
pub mod amd_access;
pub mod bill;
pub mod breakdown;
pub mod budget;
mod container;
pub mod demand;
mod device;
pub mod email;
pub mod fault;
pub mod hardware;
pub mod health;
mod ids;
pub mod import;
mod job;
mod metric;
mod money;
pub mod names;
pub mod notification;
pub mod query;
mod reading;
mod rejected;
pub mod replication;
pub mod report;
mod run;
mod sample;
mod stall;
mod status;
mod time;
mod timeline;
mod units;
mod usage;
mod vendor;
mod visibility;
pub mod waiting;
mod zone;

pub use agreement::{Agreement, ReadingSource};
pub use container::{
    Container, ContainerEngine, ContainerName, GpuName, OwnerEvidence, Person, ProcessOrigin,
    images,
};
pub use device::{
    DetectionOrder, Device, GresConf, GresPool, HardwareEvent, HardwareEventKind, MigInstance,
    RecordedProcess, RsmiOrder, SlurmGpu, Uptime,
};
pub use ids::{
    CardNumber, DeviceId, EpochId, GpuIndex, GpuUuid, JobId, Minor, OwnerId, Pid, RawJobId,
    RecordId, RunId, SlurmIndex, Uid,
};
pub use job::{
    Boundary, Grant, Hold, Hook, HookKind, HostUse, Job, JobState, KnownBy, ListedRun, MappedBy,
    Portion, Record, SlurmJobReport,
};
pub use metric::{Metric, MetricScope, MetricUnit, PerMetric, TRAFFIC_BITS};
pub use money::{Money, Price};
pub use reading::{
    CardDetails, CardReading, CardsRead, DeviceIdentity, DeviceReading, Gauges, GpuProcess,
    IntervalMean, ProcessKind, Xid,
};
pub use rejected::{RejectedId, RejectedRow};
pub use run::{Finding, HoldDetail, HostDetail, Run, RunDetail, StrayProcess};
pub use sample::{Mean, Peaks, Sample, Series, SeriesKey};
pub use stall::{Stall, StallSuspect};
pub use status::{
    Activity, Coverage, DaemonCounters, GpuStatus, Holder, LiveProcess, MissingNode, NodeReport,
    NodeStatus, RecentUsage, SlurmSettings, devices,
};
pub use time::{BootMs, Clocks, Millis, Span, Stamp, UnixMs};
pub use timeline::{Timeline, TimelineMetrics, TimelineStep};
pub use units::{Celsius, Mib, Share};
pub use usage::{Capacity, Integral, Usage};
pub use vendor::{DeviceFile, Vendor};
pub use visibility::Visibility;
pub use zone::Zone;

/// Defines a number with a type of its own, so that a swapped argument does not compile.
macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}
pub(crate) use number;

/// Defines an enum whose variants are each stored and printed as one fixed string, its "word".
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        #[allow(dead_code, reason = "not every such enum is read back")]
        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.word() == word)
            }
        }
    };
}
pub(crate) use words;
