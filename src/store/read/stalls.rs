//! Reads the stalls of runs, and the stalled time of a window. No sample is read here.

use std::collections::HashMap;

use anyhow::Result;

use super::tally::Cell;
use crate::model::{
    EpochId, GpuIndex, Millis, RecordId, Run, RunId, Span, Stall, StallSuspect, UnixMs,
};
use crate::store::Store;
use crate::store::sql::row::{Where, columns, params};

pub(in crate::store) const STALL: &str = "run, start_ms, end_ms, ongoing_until_ms, stalled_ms, \
    watts, earlier_watts, suspect_node, suspect_gpu_index, suspect_utilization, suspect_watts";

/// A row of the table `stall`.
pub(in crate::store) struct StallRow {
    pub run: RunId,
    pub span: Span,
    pub ongoing_until: UnixMs,
    pub gpu_time: Millis,
    pub watts: i64,
    pub earlier_watts: i64,
    pub suspect: Option<StallSuspect>,
}
columns!(StallRow {
    run: RunId, span: Span, ongoing_until: UnixMs, gpu_time: Millis, watts: i64,
    earlier_watts: i64, suspect: Option<StallSuspect>,
});
columns!(StallSuspect {
    node: String, gpu_index: Option<GpuIndex>, utilization_percent: i64, watts: i64,
});

impl StallRow {
    fn into_stall(self, run: &Run, now: UnixMs) -> Stall {
        let Self { span, gpu_time, watts, earlier_watts, suspect, .. } = self;
        let is_ongoing = run.end.is_none() && now < self.ongoing_until;
        Stall { span, is_ongoing, gpu_time, watts, earlier_watts, suspect }
    }
}

/// Sums the rows of `stalled_usage u` in a window. A row that the window cuts counts in proportion.
fn sum_within(window: Span) -> String {
    let Span { start, end } = window;
    format!(
        "CAST(COALESCE(SUM(u.stalled_ms * (CASE WHEN u.end_ms < {end} THEN u.end_ms ELSE {end} END \
         - CASE WHEN u.start_ms > {start} THEN u.start_ms ELSE {start} END) \
         / (u.end_ms - u.start_ms)), 0) AS BIGINT)"
    )
}

fn require_overlap(conditions: &mut Where, window: Span) {
    let overlap = "u.start_ms >= ? AND u.start_ms < ? AND u.end_ms > ?";
    conditions.and(overlap, params![window.start.floor(Millis::QUARTER), window.end, window.start]);
}

impl Store {
    /// Gives each run its stalls and its stalled time.
    pub(super) fn add_stalls(&self, runs: &mut [Run], now: UnixMs) -> Result<()> {
        let mut candidates: HashMap<RunId, &mut Run> =
            runs.iter_mut().filter(|run| run.usage.has_spun()).map(|run| (run.id, run)).collect();
        let Some(ids) = candidates.keys().min().zip(candidates.keys().max()) else { return Ok(()) };
        let sql = format!("SELECT {STALL} FROM stall WHERE run BETWEEN ? AND ? ORDER BY 1, 2");
        for row in self.db.all::<StallRow>(&sql, &params![ids.0, ids.1])? {
            if let Some(run) = candidates.get_mut(&row.run) {
                let stall = row.into_stall(run, now);
                run.usage.stalled += stall.gpu_time;
                run.stalls.push(stall);
            }
        }
        Ok(())
    }

    /// Returns the stalled time of each of a record's holds that has some, by slot.
    pub(super) fn stalled_by_slot(
        &self,
        run: &Run,
        epoch: EpochId,
        record: RecordId,
    ) -> Result<HashMap<u32, Millis>> {
        if run.stalls.is_empty() {
            return Ok(HashMap::new());
        }
        let sql = "SELECT slot, CAST(SUM(stalled_ms) AS BIGINT) FROM stalled_usage WHERE run = ? \
            AND stream = ? AND record = ? GROUP BY 1";
        Ok(self.db.all(sql, &params![run.id, epoch, record])?.into_iter().collect())
    }

    pub(super) fn stalled_within(&self, run: &Run, window: Span) -> Result<Millis> {
        if run.stalls.is_empty() {
            return Ok(Millis::ZERO);
        }
        let mut conditions = Where::default();
        require_overlap(conditions.and("u.run = ?", params![run.id]), window);
        let sql = format!(
            "SELECT {} FROM stalled_usage u WHERE {}",
            sum_within(window),
            conditions.sql()
        );
        Ok(self.db.one(&sql, &conditions.params)?.unwrap_or_default())
    }

    /// Returns a window's stalled time, for the owners and the nodes that two conditions pick.
    pub(super) fn stalled_cells(
        &self,
        owners: Where,
        nodes: Where,
        window: Span,
    ) -> Result<Vec<(Cell, Millis)>> {
        let mut conditions = Where::default();
        conditions.among("r.owner", "owner o", owners).among("u.stream", "stream s", nodes);
        require_overlap(&mut conditions, window);
        let sql = format!(
            "SELECT r.owner, u.stream, u.model, j.qos, h.device, CAST(NULL AS BIGINT), {} \
             FROM stalled_usage u JOIN record r ON r.stream = u.stream AND r.id = u.record \
             LEFT JOIN run j ON j.id = r.run \
             LEFT JOIN hold h ON h.stream = u.stream AND h.record = u.record AND h.slot = u.slot \
             WHERE {} GROUP BY 1, 2, 3, 4, 5",
            sum_within(window),
            conditions.sql()
        );
        self.db.all(&sql, &conditions.params)
    }
}
