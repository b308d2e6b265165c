//! The rows that the collector could not take: listing, retrying and deleting them.
//!
//! A row is the whole state of one thing, and its node may have sent a newer state
//! since. So a retry
//! stores a row only where the store shows that it has nothing newer: see `retry_rules`.

use std::collections::HashSet;

use anyhow::{Context, Result};
use serde_json::value::RawValue;

use super::retry_rules::{Subject, Verdict};
use super::validate::parse_row;
use crate::model::replication::ReplicatedRow;
use crate::model::{RejectedId, RejectedRow, UnixMs};
use crate::store::Store;
use crate::store::sql::db::BadValue;
use crate::store::sql::row::params;

/// The contents of at most this many rows are held in memory at once.
const PAGE_ROWS: i64 = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retried {
    Stored,
    /// The store has the same or newer data, so the row was removed.
    Superseded,
    /// The row stays, with this reason.
    Kept(String),
}

impl Store {
    pub fn count_rejected(&self) -> Result<i64> {
        Ok(self.db.one("SELECT COUNT(*) FROM rejected", &[])?.unwrap_or_default())
    }

    /// Returns all the rows, oldest first.
    pub fn rejected(&self) -> Result<Vec<RejectedRow>> {
        let sql = "SELECT r.id, r.seen_ms, s.cluster, s.node, r.reason, r.content \
            FROM rejected r JOIN stream s ON s.id = r.stream WHERE r.id > ? ORDER BY r.id LIMIT ?";
        let mut all: Vec<RejectedRow> = Vec::new();
        loop {
            let after = all.last().map_or(i64::MIN, |row| row.id.0);
            let page: Vec<(i64, UnixMs, String, String, String, String)> =
                self.db.all(sql, &params![after, PAGE_ROWS])?;
            if page.is_empty() {
                return Ok(all);
            }
            for (id, seen, cluster, node, reason, content) in page {
                // The content is read as loose JSON, since it may be a row that cannot be parsed.
                let content: serde_json::Value = serde_json::from_str(&content).unwrap_or_default();
                let kind = content.as_object().and_then(|row| row.keys().next()).cloned();
                let job = content.pointer("/record/record/job/raw_id");
                let job = job.and_then(|id| serde_json::from_value(id.clone()).ok());
                all.push(RejectedRow {
                    id: RejectedId(id),
                    seen,
                    cluster,
                    node,
                    kind,
                    job,
                    reason,
                });
            }
        }
    }

    pub fn delete_rejected(&self, rows: &[RejectedRow]) -> Result<()> {
        // The rows are deleted in several commits, so that a running collector never waits long.
        for page in rows.chunks(PAGE_ROWS as usize) {
            self.write(|| page.iter().try_for_each(|row| self.remove_rejected(row)))?;
        }
        Ok(())
    }

    /// SQLite uses an id again once its row is gone, so the time must match too.
    fn remove_rejected(&self, row: &RejectedRow) -> Result<()> {
        let sql = "DELETE FROM rejected WHERE id = ? AND seen_ms = ?";
        self.db.execute(sql, &params![row.id.0, row.seen])
    }

    /// Retries each row in a transaction of its own. The outcomes are in the order of the ids.
    pub fn retry_rejected(&self, rows: &[RejectedRow]) -> Result<Vec<(RejectedId, Retried)>> {
        // Runs come last, since they are checked against the ledger. Of each kind the newest comes
        // first, which makes the older states of the same thing unnecessary.
        let mut rows: Vec<&RejectedRow> = rows.iter().collect();
        let is_run =
            |row: &RejectedRow| matches!(row.kind.as_deref(), Some("record" | "no_record"));
        rows.sort_by_key(|row| (is_run(row), std::cmp::Reverse(row.id)));
        let mut stored = HashSet::new();
        let mut outcomes = Vec::new();
        for row in rows {
            let outcome = self
                .write(|| self.retry(row, &mut stored))
                .with_context(|| format!("cannot retry row {}", row.id))?;
            outcomes.push((row.id, outcome));
        }
        outcomes.sort_by_key(|(id, _)| *id);
        Ok(outcomes)
    }

    /// `stored` has the token of the epoch, and the subject, of each newer row that was stored.
    fn retry(&self, row: &RejectedRow, stored: &mut HashSet<(String, Subject)>) -> Result<Retried> {
        let sql = "SELECT s.token, r.content FROM rejected r JOIN stream s ON s.id = r.stream \
            WHERE r.id = ? AND r.seen_ms = ?";
        let found: Option<(String, String)> = self.db.one(sql, &params![row.id.0, row.seen])?;
        let (token, content) = found.context("someone else has just retried or deleted it")?;
        let (mut epoch, contact) = self.contact(&token)?.context("its node is not known")?;

        let mut subject = None;
        let attempt = self.db.attempt(|| {
            let mut parsed = parse(content).map_err(|error| BadValue(format!("{error:#}")))?;
            subject = Subject::of(&parsed).map(|subject| (token, subject));
            if subject.as_ref().is_some_and(|subject| stored.contains(subject)) {
                return Ok(Retried::Superseded);
            }
            match self.judge(&epoch, &contact, &mut parsed, row.seen)? {
                Verdict::Store => {
                    self.write_row(&mut epoch, parsed)?;
                    self.put_epoch(&epoch)?;
                    // A node that is retired or replaced will never end a run that was open.
                    if contact.closed < UnixMs::NEVER {
                        self.close_epoch(&epoch, &contact)?;
                    }
                    Ok(Retried::Stored)
                }
                Verdict::Superseded => Ok(Retried::Superseded),
                Verdict::Keep(reason) => Ok(Retried::Kept(reason.to_owned())),
            }
        });
        let outcome = match attempt {
            Err(error) if error.is::<BadValue>() => {
                self.clear_cache();
                Retried::Kept(error.to_string())
            }
            outcome => outcome?,
        };
        if let Retried::Kept(reason) = &outcome {
            self.db.update("rejected", "reason", &params![reason, row.id.0])?;
        } else {
            self.remove_rejected(row)?;
        }
        if outcome == Retried::Stored {
            stored.extend(subject);
        }
        Ok(outcome)
    }
}

fn parse(content: String) -> Result<ReplicatedRow> {
    parse_row(&RawValue::from_string(content)?)
}
