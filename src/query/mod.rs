//! Answers every query for a given caller. The commands and the pages only call this and print.
//!
//! - A [`Query`] is answered from the records. It reads them through [`access::VisibleRecords`],
//!   which applies the privacy rule, and it has no other way to reach the store.
//! - [`Source`] sends a query to the daemon or the collector, where [`service`] answers it. With
//!   `--db` it answers from a file.
//! - [`cluster`] joins such answers with Slurm's own, for the views of how things stand now.

pub mod access;
mod accounts;
mod bill;
mod breakdown;
mod budget;
pub mod cluster;
mod demand;
mod health;
pub mod idle;
mod live;
pub mod local_gpus;
pub mod missing_records;
mod report;
mod runs;
pub mod service;
mod source;
mod timeline;

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use source::{Source, ask_within};

use crate::config::Config;
use crate::model::UnixMs;
use crate::model::query::{Reply, Scope};
use access::VisibleRecords;

/// All that a query can read.
pub struct QueryContext<'a> {
    pub records: VisibleRecords<'a>,
    pub config: &'a Config,
}

/// The records on which an answer rests. A node whose records do not reach that far is reported.
pub struct Basis {
    pub scope: Scope,
    pub until: UnixMs,
}

pub trait Query: Serialize + DeserializeOwned + Send + Sync + 'static {
    const ROUTE: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;

    /// How long a user will wait for the answer.
    const TIMEOUT: Duration = Duration::from_secs(25);
    /// If this is true, a daemon asks the container engines before it answers.
    const NEEDS_CONTAINER_SCAN: bool = false;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Self::Answer>;

    fn basis(&self, answer: &Self::Answer) -> Basis;

    /// True if only the readings of the daemon that is asked are needed, and not the collector.
    fn is_local(&self) -> bool {
        false
    }

    /// True if the caller should be warned when other users' jobs are private. `caller_names` are
    /// the caller's user name and uid.
    fn asks_about_others(&self, _caller_names: &[String]) -> bool {
        true
    }
}

/// Answers a query, and says which nodes' records are missing from the answer.
pub fn reply<Q: Query>(query: &Q, context: &QueryContext) -> Result<Reply<Q::Answer>> {
    let mut warnings = Vec::new();
    let answer = query.answer(context, &mut warnings)?;
    let coverage = context.records.coverage(&query.basis(&answer))?;
    Ok(Reply { answer, warnings, coverage })
}
