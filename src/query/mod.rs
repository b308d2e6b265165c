//! Answers every question for a given caller.

pub mod access;
pub mod idle;
pub mod live;
pub mod local_gpus;
pub mod report;
pub mod runs;
pub mod service;
pub mod test_mail;

pub use idle::{ActionsQuery, ReplayQuery};
pub use live::{
    ContainersQuery, GpusQuery, Live, LiveQuery, LiveRun, TimelineQuery, TimelineSubject,
};
pub use report::ReportQuery;
pub use runs::{JobQuery, JobRun, Query, Reply};
