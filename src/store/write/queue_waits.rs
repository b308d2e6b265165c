//! Stores how long jobs waited, by day and by Slurm's reason.
//!
//! `queue_watch` says which time has been counted. Only time outside it is added, so several
//! collectors, or one that has restarted, count each second once.

use anyhow::Result;

use crate::accounting::queue_waits::UnsavedWaits;
use crate::accounting::spans::uncovered;
use crate::model::waiting::WaitTime;
use crate::model::{Millis, Span, UnixMs};
use crate::store::Store;
use crate::store::sql::row::{columns, params};

const KEY: &str = "start_ms, cluster, uid, user_name, account, partition_name, gpu_type, reason";
/// Picks a cluster's watched spans that overlap a span or adjoin it.
const TOUCHING: &str = "cluster = ? AND end_ms >= ? AND start_ms <= ?";

columns!(WaitTime { job_time: Millis, gpu_time: Millis });

impl Store {
    /// Call it within a write.
    pub fn add_queue_waits(&self, cluster: &str, waits: &UnsavedWaits) -> Result<()> {
        for watched in waits.watched() {
            let sql =
                format!("SELECT start_ms, end_ms FROM queue_watch WHERE {TOUCHING} ORDER BY 1");
            let counted: Vec<Span> = self.db.all(&sql, &params![cluster, watched])?;
            let new = uncovered(watched, &counted);
            if new.is_empty() {
                continue;
            }
            for span in new {
                self.add_to_queue_days(cluster, waits, span)?;
            }
            let joined = counted.iter().fold(watched, |joined, span| {
                Span::new(joined.start.min(span.start), joined.end.max(span.end))
            });
            let sql = format!("DELETE FROM queue_watch WHERE {TOUCHING}");
            self.db.execute(&sql, &params![cluster, watched])?;
            let row = params![cluster, joined];
            self.db.append("queue_watch", "cluster, start_ms, end_ms", &row)?;
        }
        Ok(())
    }

    fn add_to_queue_days(&self, cluster: &str, waits: &UnsavedWaits, mut rest: Span) -> Result<()> {
        while !rest.is_empty() {
            let day = self.day(rest.start)?;
            let mut rows = Vec::new();
            for (key, time) in waits.sums(rest.within(day)) {
                let uid = key.uid.map_or(-1, |uid| i64::from(uid.0));
                rows.extend(params![day.start, cluster, uid, key.user, key.account]);
                rows.extend(params![key.partitions, key.gpu_type, key.reason, time]);
            }
            self.db.add("queue_day", KEY, "job_ms, gpu_ms", &rows)?;
            rest.start = day.end;
        }
        Ok(())
    }

    /// Drops the waits of the days before a midnight.
    pub(super) fn expire_queue_waits(&self, before: UnixMs) -> Result<()> {
        self.db.execute("DELETE FROM queue_day WHERE start_ms < ?", &params![before])?;
        self.db.execute("DELETE FROM queue_watch WHERE end_ms <= ?", &params![before])?;
        let sql = "UPDATE queue_watch SET start_ms = ? WHERE start_ms < ?";
        self.db.execute(sql, &params![before, before])
    }

    /// Only a node corrects its cluster's name, and its store is always SQLite.
    pub(super) fn rename_queue(&self, old_cluster: &str, new_cluster: &str) -> Result<()> {
        for table in ["queue_day", "queue_watch"] {
            let sql = format!("UPDATE OR IGNORE {table} SET cluster = ? WHERE cluster = ?");
            self.db.execute(&sql, &params![new_cluster, old_cluster])?;
        }
        Ok(())
    }
}
