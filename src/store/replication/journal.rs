//! A node's side of replication: it numbers each change, and reads out the rows after a number.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::model::health::ProblemId;
use crate::model::replication::{BatchVersion, Changes, Cursor, QuarterHour, ReplicatedRow};
use crate::model::{DeviceId, EpochId, Millis, RecordId, Span, UnixMs, Usage, words};
use crate::store::sql::row::{ToRow, params};
use crate::store::{NodeEpoch, Store};

/// A batch ends with the change that takes it past either of these limits.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_CHANGES: i64 = 500;

/// The setting that holds the number of the last change before an older collector took any.
const OLDER_COLLECTOR_AFTER: &str = "older_collector_after_seq";

words! {
    /// The kind of thing that has changed. A device, a record or a fault is identified by its id,
    /// and each of the others by a time.
    Change {
        Device = "device",
        Record = "record",
        Uptime = "uptime",
        Processes = "processes",
        Events = "events",
        Fault = "fault",
        Quarter = "quarter",
        Hour = "hour",
        Withdrawal = "withdrawal",
    }
}

/// The suffix on the kind of each change that was made under an earlier name of the node.
fn former_suffix(epoch: EpochId) -> String {
    format!("@{epoch}")
}

impl Store {
    /// Makes this a node's store, whose daemon has just started. Each start is a row of `daemon_start_id`.
    pub fn start_journal(&mut self) -> Result<()> {
        self.has_journal = true;
        let daemon_start_id = params![uuid::Uuid::new_v4().to_string(), self.last_change()?];
        self.db.append("life", "token, seq", &daemon_start_id)
    }

    /// Gives a changed thing the next number, so that it is sent. On a collector it does nothing.
    pub(in crate::store) fn note_change(&self, kind: Change, which: impl ToRow) -> Result<()> {
        if !self.has_journal {
            return Ok(());
        }
        let sql = "INSERT OR REPLACE INTO change (kind, which) VALUES (?, ?)";
        self.db.execute(sql, &params![kind.word(), which])
    }

    /// An older collector acknowledges rows and drops the sums that it does not know. So the node
    /// remembers where that began, and sends those rows again once the collector is upgraded.
    /// Returns true when it has just queued them.
    pub fn note_collector_version(&self, version: BatchVersion, acknowledged: i64) -> Result<bool> {
        let remembered = self.numeric_setting(OLDER_COLLECTOR_AFTER)?;
        if version < BatchVersion::CURRENT {
            if remembered.is_none_or(|after| acknowledged < after) {
                self.write(|| self.put_setting(OLDER_COLLECTOR_AFTER, &acknowledged.to_string()))?;
            }
            return Ok(false);
        }
        let Some(after) = remembered else { return Ok(false) };
        self.write(|| {
            // A withdrawal must not be repeated, since it deletes rows. A kind with `@` belongs to
            // an earlier name of the node, and such changes never go to an older collector.
            let sql = "INSERT OR REPLACE INTO change (kind, which) SELECT kind, which FROM change \
                WHERE seq > ? AND kind <> ? AND kind NOT LIKE '%@%' ORDER BY seq";
            self.db.execute(sql, &params![after, Change::Withdrawal.word()])?;
            self.db.execute("DELETE FROM setting WHERE name = ?", &params![OLDER_COLLECTOR_AFTER])
        })?;
        Ok(true)
    }

    /// Marks all the changes so far as those of an epoch that has ended.
    pub(in crate::store) fn mark_changes_as_former(&self, epoch: EpochId) -> Result<()> {
        let sql = "UPDATE change SET kind = kind || ? WHERE kind NOT LIKE '%@%'";
        self.db.execute(sql, &params![former_suffix(epoch)])
    }

    fn is_current(&self, epoch: EpochId) -> Result<bool> {
        Ok(self.db.one::<i64>("SELECT id FROM stream WHERE id > ?", &params![epoch])?.is_none())
    }

    fn last_change(&self) -> Result<i64> {
        let last = self.db.one("SELECT seq FROM sqlite_sequence WHERE name = 'change'", &[])?;
        Ok(last.unwrap_or_default())
    }

    /// Returns false if the collector has changes that this database never made, which means that
    /// this database has been restored from a backup.
    pub fn has_issued_cursor(&self, cursor: &Cursor) -> Result<bool> {
        let sql = "SELECT (SELECT seq FROM life WHERE id > sent.id ORDER BY id) FROM life sent \
            WHERE token = ?";
        Ok(match self.db.one::<Option<i64>>(sql, &params![cursor.daemon_start_id])? {
            Some(Some(last_before_restart)) => cursor.seq <= last_before_restart,
            Some(None) => cursor.seq <= self.last_change()?,
            None => cursor.seq == 0,
        })
    }

    /// The start of the oldest quarter-hour or samples that have changed since a number.
    pub(in crate::store) fn oldest_change(&self, after: i64) -> Result<Option<UnixMs>> {
        let sql = "SELECT MIN(which) FROM change WHERE seq > ? \
            AND (kind LIKE 'quarter%' OR kind LIKE 'hour%')";
        self.db.value(sql, &params![after])
    }

    /// Returns the next batch after a cursor. It leaves out the time before `floor`, which the
    /// collector has from an earlier epoch.
    pub fn changes(&self, epoch: &NodeEpoch, from: Cursor, floor: UnixMs) -> Result<Changes> {
        let daemon_start_id =
            self.db.one("SELECT token FROM life ORDER BY id DESC LIMIT 1", &[])?;
        let mut to = Cursor {
            daemon_start_id: daemon_start_id.context("no daemon has run on this database")?,
            seq: from.seq,
        };
        let is_current = self.is_current(epoch.id)?;
        let suffix = if is_current { String::new() } else { former_suffix(epoch.id) };
        let belongs =
            if is_current { "NOT LIKE '%@%'".to_owned() } else { format!("LIKE '%{suffix}'") };
        let sql = format!(
            "SELECT seq, kind, which FROM change WHERE seq > ? AND kind {belongs} \
             ORDER BY seq LIMIT ?"
        );
        let waiting: Vec<(i64, String, i64)> =
            self.db.all(&sql, &params![from.seq, BATCH_CHANGES + 1])?;
        let mut rows = Vec::new();
        let mut bytes = 0;
        for (seq, kind, which) in waiting.iter().take(BATCH_CHANGES as usize) {
            let kind = kind
                .strip_suffix(&suffix)
                .and_then(Change::from_word)
                .context("the list of changes is damaged")?;
            for row in self.changed_rows(epoch, kind, *which, floor)? {
                let json = serde_json::value::to_raw_value(&row)?;
                bytes += json.get().len();
                rows.push(json);
            }
            to.seq = *seq;
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        let more = waiting.last().is_some_and(|(seq, ..)| *seq > to.seq);
        Ok(Changes { more, from, to, rows })
    }

    /// Reads the current state of the thing that a change refers to.
    fn changed_rows(
        &self,
        epoch: &NodeEpoch,
        kind: Change,
        which: i64,
        floor: UnixMs,
    ) -> Result<Vec<ReplicatedRow>> {
        let at = UnixMs(which);
        let id = epoch.id;
        let span = |length: Millis| Span::new(at, at + length);
        Ok(match kind {
            Change::Device => {
                let devices = self.devices(id)?.into_iter();
                devices
                    .filter(|device| device.id == DeviceId(which))
                    .map(ReplicatedRow::Device)
                    .collect()
            }
            Change::Record => self.record_row(epoch, RecordId(which), floor)?.into_iter().collect(),
            Change::Uptime => {
                let all = self.uptime(id, span(Millis(1)))?.into_iter();
                all.filter(|uptime| uptime.span.start == at).map(ReplicatedRow::Uptime).collect()
            }
            Change::Processes => {
                let all = self.processes_from(id, at)?.into_iter();
                vec![ReplicatedRow::Processes(
                    all.filter(|process| process.seen.end >= floor).collect(),
                )]
            }
            Change::Events if at > floor => {
                self.events_until(id, at)?.into_iter().map(ReplicatedRow::Event).collect()
            }
            // An older collector would set each version aside. It gets the last after its upgrade.
            Change::Fault if self.setting(OLDER_COLLECTOR_AFTER)?.is_some() => Vec::new(),
            Change::Fault => {
                let fault = self.fault(id, ProblemId(which))?;
                fault.map(|fault| ReplicatedRow::Fault(Box::new(fault))).into_iter().collect()
            }
            Change::Quarter if at + Millis::QUARTER > floor => {
                let span = span(Millis::QUARTER);
                let chunks = self.open_chunks(span)?;
                let mut rows = Vec::new();
                // The open hour's samples belong to the current epoch.
                if self.is_current(id)? && !chunks.is_empty() {
                    rows.push(ReplicatedRow::Samples { span, chunks });
                }
                rows.push(ReplicatedRow::Quarter(self.quarter_since(epoch, at, floor)?));
                rows
            }
            Change::Hour if at + Millis::HOUR > floor => {
                vec![ReplicatedRow::Samples {
                    span: span(Millis::HOUR),
                    chunks: self.chunks(id, span(Millis::HOUR))?,
                }]
            }
            Change::Withdrawal => vec![ReplicatedRow::Withdrawn(at)],
            Change::Events | Change::Quarter | Change::Hour => Vec::new(),
        })
    }

    /// Reads a quarter-hour of the ledger. The one that holds `floor` is recomputed from there on.
    fn quarter_since(
        &self,
        epoch: &NodeEpoch,
        start: UnixMs,
        floor: UnixMs,
    ) -> Result<QuarterHour> {
        let span = Span::new(start, (start + Millis::QUARTER).min(epoch.known.end));
        if start >= floor {
            return self.quarter(epoch.id, span);
        }
        let rest = Span::new(floor, span.end);
        let node = self.node_facts(epoch, rest)?.unwrap_or_default();
        self.compute_quarter(epoch.id, span, &node, rest)
    }

    fn record_row(
        &self,
        epoch: &NodeEpoch,
        id: RecordId,
        floor: UnixMs,
    ) -> Result<Option<ReplicatedRow>> {
        let Some((record, mut totals)) = self.record(epoch.id, id)? else {
            return Ok(Some(ReplicatedRow::NoRecord(id)));
        };
        // Slurm rounds an end down, so one just before the floor may still be new to the collector.
        if record.span().end + Millis::SECOND <= floor {
            return Ok(None);
        }
        if record.start.at < floor {
            let first = floor.floor(Millis::QUARTER);
            let mut since: BTreeMap<u32, Usage> = self.usage_after(epoch.id, id, first)?;
            for entry in self.quarter_since(epoch, first, floor)?.held {
                if entry.record == id {
                    *since.entry(entry.slot).or_default() += entry.usage;
                }
            }
            for ((_, usage), slot) in totals.iter_mut().zip(0..) {
                *usage = since.remove(&slot).unwrap_or_default();
            }
        }
        Ok(Some(ReplicatedRow::Record { record: Box::new(record), hold_sums: totals }))
    }

    /// Forgets the changes of some kinds before a moment, as their rows expire.
    pub(in crate::store) fn expire_changes(&self, kind: Change, before: UnixMs) -> Result<()> {
        if !self.has_journal {
            return Ok(());
        }
        let sql = "DELETE FROM change WHERE kind LIKE ? AND which < ?";
        self.db.execute(sql, &params![format!("{}%", kind.word()), before])
    }
}
