//! Reads how long jobs waited, by Slurm's reason.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::model::demand::StoredWaits;
use crate::model::query::Scope;
use crate::model::waiting::{WaitKey, WaitTime};
use crate::model::{Span, Uid, Visibility};
use crate::store::Store;
use crate::store::sql::row::{Where, params, read_columns};

read_columns!(WaitKey {
    uid: Option<Uid>, user: String, account: String, partitions: String, gpu_type: String,
    reason: String,
});

impl Store {
    /// Returns the waits of each day that overlaps a window. The scope's nodes are ignored, since a
    /// waiting job has none.
    pub fn queue_waits(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<StoredWaits> {
        let sql = "SELECT MIN(start_ms), MAX(end_ms) FROM day WHERE end_ms > ? AND start_ms < ?";
        let days: Option<Span> = self.db.value(sql, &params![window])?;
        let Some(days) = days.filter(|_| !window.is_empty()) else {
            return Ok(StoredWaits::default());
        };

        let mut conditions = Where::default();
        conditions.one_of("cluster", &scope.clusters);
        conditions.and("end_ms > ? AND start_ms < ?", params![days]);
        let sql = format!(
            "SELECT cluster, start_ms, end_ms FROM queue_watch WHERE {} ORDER BY start_ms",
            conditions.sql()
        );
        let mut watched: BTreeMap<String, Vec<Span>> = BTreeMap::new();
        for (cluster, span) in self.db.all::<(String, Span)>(&sql, &conditions.params)? {
            watched.entry(cluster).or_default().push(span.within(days));
        }

        // A row can name several partitions, so that filter is applied below.
        let mut conditions = Where::default();
        conditions.owners(&Scope { partitions: Vec::new(), ..scope.clone() }, visible);
        conditions.and("start_ms >= ? AND start_ms < ?", params![days]);
        let sql = format!(
            "SELECT cluster, NULLIF(uid, -1), user_name, account, partition_name, gpu_type, \
             reason, CAST(SUM(job_ms) AS BIGINT), CAST(SUM(gpu_ms) AS BIGINT) FROM queue_day o \
             WHERE {} GROUP BY 1, 2, 3, 4, 5, 6, 7",
            conditions.sql()
        );
        let mut rows: Vec<(String, WaitKey, WaitTime)> = self.db.all(&sql, &conditions.params)?;
        let is_wanted = |name: &str| scope.partitions.iter().any(|wanted| wanted == name);
        rows.retain(|(_, key, _)| {
            scope.partitions.is_empty() || key.partitions.split(',').any(is_wanted)
        });
        Ok(StoredWaits { watched, rows })
    }
}
