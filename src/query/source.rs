//! Where a command gets its answers: from a service, or from a database file.

pub(super) mod paging;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::access::VisibleRecords;
use super::{Query, QueryContext, reply};
use crate::api::client::{self, CollectorClient, NotRunning};
use crate::config::Config;
use crate::model::breakdown::CalendarUnit;
use crate::model::query::Reply;
use crate::model::{Millis, Span, Uid, Visibility, Zone};
use crate::store::{DbLocation, Store};
use crate::sys::exec;
use crate::sys::whoami::current_uid;

/// A daemon whose collector does not answer gets this much longer, to answer from its own records.
const FALLBACK_TIME: Duration = Duration::from_millis(700);
const FILE_TIMEOUT: Duration = Duration::from_secs(3600);

pub enum Source<'a> {
    /// This host's daemon or, if there is none, the collector.
    Service(&'a Config),
    /// Whoever can read the file may see all of it.
    File(PathBuf, &'a Config),
}

impl<'a> Source<'a> {
    /// `file` is the value of `--db`.
    pub fn new(file: Option<PathBuf>, config: &'a Config) -> Self {
        match file {
            Some(path) => Self::File(path, config),
            None => Self::Service(config),
        }
    }

    /// The week to show in place of `usual` if a file's records end before that begins: the last
    /// one that they cover to its end, or else the only one that they reach into.
    pub fn last_week_of_old_file(&self, usual: Span, zone: Zone) -> Result<Option<Span>> {
        let Self::File(path, _) = self else { return Ok(None) };
        let store = Store::open_read_only(&DbLocation::File(path.clone()))?;
        let end = store.now()?;
        let Some(first) = store.first_record()?.filter(|_| end <= usual.start) else {
            return Ok(None);
        };
        let unfinished = CalendarUnit::Week.containing(end, zone);
        let last_whole = CalendarUnit::Week.containing(unfinished.start - Millis(1), zone);
        Ok(Some(if first < last_whole.end { last_whole } else { unfinished }))
    }

    pub fn ask<Q: Query>(&self, query: &Q) -> Result<Reply<Q::Answer>> {
        match self {
            Self::Service(config) => ask_within(config, query, Q::TIMEOUT),
            Self::File(path, config) => {
                let store = Store::open_read_only(&DbLocation::File(path.clone()))?;
                let records = VisibleRecords::new(&store, Visibility::All, None);
                let context = QueryContext { records, config };
                let answer = store.read(FILE_TIMEOUT, None, || reply(query, &context));
                answer.with_context(|| format!("cannot read {}", path.display()))
            }
        }
    }
}

/// Asks as [`Source::Service`] does, but with a timeout other than the query's own.
pub fn ask_within<Q: Query>(
    config: &Config,
    query: &Q,
    timeout: Duration,
) -> Result<Reply<Q::Answer>> {
    exec::block_on(ask_service(config, query, timeout))
}

async fn ask_service<Q: Query>(
    config: &Config,
    query: &Q,
    timeout: Duration,
) -> Result<Reply<Q::Answer>> {
    let daemon_forwards = !query.is_local() && !config.collector.urls().is_empty();
    let daemon_timeout = if daemon_forwards { timeout + FALLBACK_TIME } else { timeout };
    match client::post_to_daemon(&config.socket, Q::ROUTE, query, daemon_timeout).await {
        Err(error) if error.is::<NotRunning>() => {}
        answer => return answer,
    }

    let no_daemon = client::no_daemon_message(&config.socket);
    ensure!(!query.is_local(), no_daemon);
    if config.collector.key_file.is_some() && current_uid() != Uid::ROOT {
        bail!(
            "{no_daemon} on this host. Only root can read the collector's `key_file`, so other \
             users need the daemon to sign their requests"
        );
    }
    let Some(collector) = CollectorClient::new(&config.collector)? else {
        bail!("{no_daemon} on a GPU node, or set the collector's `url`");
    };
    collector.post(Q::ROUTE, query, None, timeout).await
}
