//! Drops detail as it ages. Runs, holds, events and the sums by day are kept for good.

use anyhow::Result;

use crate::model::{Millis, Span, UnixMs};
use crate::store::replication::journal::Change;
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};

/// A process expires by its end, but its entry in `change` has only its start. So that entry is
/// kept this much longer.
const MAX_PROCESS_LIFETIME: Millis = Millis(400 * Millis::DAY.0);
const QUARTERS_FROM: &str = "quarter_hours_from_ms";

/// The samples that the collector has not acknowledged.
pub struct UnsentSamples {
    pub since: UnixMs,
    /// The start of each day's samples and their size in bytes, oldest first.
    pub days: Vec<(UnixMs, i64)>,
}

impl Store {
    /// The moment before which detail is older than `keep`. Only time in which some daemon was
    /// recording counts, and that comes from a monotonic clock. So a wall clock that jumps ahead
    /// ages nothing.
    pub fn expiry_cutoff(&self, now: UnixMs, keep: Millis) -> Result<UnixMs> {
        let sql = "SELECT start_ms, end_ms FROM uptime WHERE start_ms < ? ORDER BY end_ms DESC";
        let mut counted_from = now;
        let mut left = keep;
        for span in self.db.all::<Span>(sql, &params![now])? {
            let new = Span::new(span.start, span.end.min(counted_from));
            if new.len() >= left {
                return Ok(new.end - left);
            }
            left = left - new.len();
            counted_from = counted_from.min(span.start);
        }
        Ok(UnixMs::EPOCH)
    }

    /// Drops the samples, processes and evidence from before a moment.
    pub fn expire_samples(&self, epoch: &mut NodeEpoch, before: UnixMs) -> Result<()> {
        let before = before.floor(Millis::HOUR);
        // A node that has had no sample has lost none, and can still account for a job that it
        // adopts late.
        if before <= epoch.samples_from || (self.has_journal && before <= epoch.created) {
            return Ok(());
        }
        self.db.execute(
            "DELETE FROM chunk WHERE stream = ? AND start_ms < ?",
            &params![epoch.id, before],
        )?;
        self.db.execute(
            "DELETE FROM process WHERE stream = ? AND end_ms < ?",
            &params![epoch.id, before],
        )?;
        self.db.execute(
            "DELETE FROM stall_due WHERE stream = ? AND start_ms < ?",
            &params![epoch.id, before],
        )?;
        if self.has_journal {
            self.db.execute("DELETE FROM track WHERE done_ms < ?", &params![before])?;
        }
        self.expire_changes(Change::Hour, before)?;
        self.expire_changes(Change::Processes, before - MAX_PROCESS_LIFETIME)?;
        epoch.samples_from = before;
        self.db.update("stream", "samples_from_ms", &params![before, epoch.id])
    }

    /// Drops the quarter-hours and the waits by reason of the days that ended before a moment.
    pub fn expire_quarters(&self, before: UnixMs) -> Result<()> {
        let sql = "SELECT MAX(end_ms) FROM day WHERE end_ms <= ?";
        let Some(end) = self.db.value::<UnixMs>(sql, &params![before])? else { return Ok(()) };
        match self.quarters_from() {
            Ok(from) if from < end => {}
            Ok(_) => return Ok(()),
            Err(error) => {
                tracing::debug!("cannot tell which quarter-hours have expired: {error:#}");
                return Ok(());
            }
        }
        self.db.execute("DELETE FROM usage WHERE start_ms < ?", &params![end])?;
        self.db.execute("DELETE FROM capacity WHERE start_ms < ?", &params![end])?;
        self.expire_queue_waits(end)?;
        self.expire_changes(Change::Quarter, end)?;
        self.set_quarters_from(end)
    }

    pub(in crate::store) fn set_quarters_from(&self, from: UnixMs) -> Result<()> {
        self.put_setting(QUARTERS_FROM, &from.to_string())
    }

    pub fn unsent_samples(&self, epoch: &NodeEpoch, acked: i64) -> Result<UnsentSamples> {
        let since = self.oldest_change(acked)?.unwrap_or(UnixMs::NEVER);
        let sql = "SELECT MIN(start_ms), SUM(length(samples)) FROM chunk WHERE stream = ? \
            AND start_ms >= ? GROUP BY start_ms / 86400000 ORDER BY 1";
        let days = self.db.all(sql, &params![epoch.id, since.floor(Millis::HOUR)])?;
        Ok(UnsentSamples { since, days })
    }

    /// The moment before which the ledger has expired, so that only whole days are known.
    pub(in crate::store) fn quarters_from(&self) -> Result<UnixMs> {
        Ok(self.numeric_setting(QUARTERS_FROM)?.map_or(UnixMs::EPOCH, UnixMs))
    }
}
