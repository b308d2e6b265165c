//! What a report has beside the totals: idle runs, waits, peak memory and faulty GPUs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;

use crate::accounting::run_statistics::{MemoryHistogram, MostIdleRuns, WaitTimes};
use crate::accounting::spread;
use crate::model::query::{RunFilter, Scope};
use crate::model::report::{FaultyGpu, RunStatistics};
use crate::model::{
    DeviceId, EpochId, HardwareEventKind, Mib, Millis, RecordId, Run, RunId, Span, UnixMs, Usage,
    Visibility,
};
use crate::store::Store;
use crate::store::sql::row::{Where, params, read_columns};

/// A report lists this many of the most idle runs.
const MAX_IDLE_RUNS: usize = 10;
/// They are chosen among this many runs, which have the most idle time in their whole length.
const MAX_CANDIDATES: usize = 2000;
const MAX_JOBS_PER_GPU: usize = 5;
const MAX_BY_QUARTER_HOURS: Millis = Millis(3 * Millis::DAY.0);

struct RunFigures {
    id: RunId,
    /// This is `None` for a run that the caller may not see.
    idle: Option<Millis>,
    partition: Option<String>,
    /// This is `None` for a run that started before the window.
    wait: Option<Millis>,
    memory_peak: Option<Mib>,
}
read_columns!(RunFigures {
    id: RunId, idle: Option<Millis>, partition: Option<String>, wait: Option<Millis>,
    memory_peak: Option<Mib>,
});

/// One device's events of one kind. Each XID code is a group of its own.
struct EventGroup {
    epoch: EpochId,
    device: DeviceId,
    node: String,
    kind: HardwareEventKind,
    xid: i64,
    sum: i64,
    span: Span,
}
read_columns!(EventGroup {
    epoch: EpochId,
    device: DeviceId,
    node: String,
    kind: HardwareEventKind,
    xid: i64,
    sum: i64,
    span: Span,
});

impl Store {
    /// Reads a window's runs once, and returns the most idle of them, the waits of those that
    /// started in the window, and the peak memory of all.
    pub fn run_statistics(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<RunStatistics> {
        let filter =
            RunFilter { scope: scope.clone(), window: Some(window), ..RunFilter::default() };
        // Waits and memory bands reveal nothing about anyone, unless the query picks a user or an
        // account.
        let is_anonymous = scope.users.is_empty() && scope.accounts.is_empty();
        let all =
            self.conditions(&filter, if is_anonymous { &Visibility::All } else { visible })?;
        let mut shown = Where::default();
        shown.visible("run", visible);
        let sql = format!(
            "SELECT id, CASE WHEN {} THEN measured_ms - busy_ms END, partition_name, \
             CASE WHEN start_ms >= ? THEN slurm_start_ms - COALESCE(eligible_ms, submit_ms) END, \
             memory_peak_mib FROM run WHERE {}",
            shown.sql(),
            all.sql()
        );
        let mut candidates = MostIdleRuns::new(MAX_CANDIDATES);
        let mut waits = WaitTimes::default();
        let mut memory = MemoryHistogram::default();
        let params = [shown.params, params![window.start], all.params].concat();
        self.db.each(&sql, &params, |run: RunFigures| {
            if let Some(idle) = run.idle {
                candidates.add(run.id, idle);
            }
            if let Some(wait) = run.wait {
                waits.add(run.partition, wait);
            }
            if let Some(peak) = run.memory_peak {
                memory.add(peak);
            }
            Ok(())
        })?;
        Ok(RunStatistics {
            most_idle_runs: self.most_idle_within(candidates, window)?,
            waits: waits.quantiles(),
            memory: memory.bands(),
        })
    }

    /// The runs with the most idle time in a window, with their usage clipped to it.
    fn most_idle_within(&self, candidates: MostIdleRuns, window: Span) -> Result<Vec<Run>> {
        let mut worst: Vec<Run> = Vec::new();
        for (id, total_idle) in candidates.into_sorted() {
            // A run cannot have more idle time in the window than it has in all.
            if worst.get(MAX_IDLE_RUNS - 1).is_some_and(|last| last.usage.idle() >= total_idle) {
                break;
            }
            let Some(mut run) = self.run(id)? else { continue };
            let stalled = self.stalled_within(&run, window)?;
            let judged = run.usage.spin.over;
            run.usage = Usage { stalled, ..self.usage_within(&run, window)? };
            run.usage.spin.over = run.usage.spin.over.min(judged);
            if run.usage.idle() > Millis::ZERO {
                worst.push(run);
                worst.sort_by_key(|run| Reverse(run.usage.idle()));
                worst.truncate(MAX_IDLE_RUNS);
            }
        }
        Ok(worst)
    }

    fn usage_within(&self, run: &Run, window: Span) -> Result<Usage> {
        let span = Span::new(run.start.at, run.start.at + run.elapsed);
        let inside = span.within(window);
        if inside == span {
            return Ok(run.usage);
        }
        if run.usage.imported > Millis::ZERO {
            let gpus = self.imported_gpus(run.id)?;
            return Ok(gpus.iter().map(|gpus| spread::part(gpus, span, window)).sum());
        }
        if 2 * inside.len().0 < span.len().0 || span.start < self.quarters_from()? {
            return self.ledger_usage_within(run, window);
        }
        // Most of the run is inside the window, so it is quicker to subtract what is outside.
        let mut usage = run.usage;
        usage += -self.ledger_usage_within(run, Span::new(UnixMs::EPOCH, window.start))?;
        usage += -self.ledger_usage_within(run, Span::new(window.end, UnixMs::NEVER))?;
        Ok(usage)
    }

    /// Sums a run's ledger rows in a window. A quarter-hour that the window cuts counts in
    /// proportion to its time inside.
    fn ledger_usage_within(&self, run: &Run, window: Span) -> Result<Usage> {
        let mut usage = Usage::default();
        let sql = "SELECT r.stream, r.id, r.start_ms, CASE WHEN r.end_ms < s.end_ms THEN r.end_ms \
            ELSE s.end_ms END FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = ?";
        for (epoch, record, held) in
            self.db.all::<(EpochId, RecordId, Span)>(sql, &params![run.id])?
        {
            for mut row in self.ledger_rows(epoch, record, held.within(window))? {
                let whole = row.quarter().within(held);
                for sum in row.usage.sums_mut() {
                    *sum = *sum * whole.within(window).len().0 / whole.len().0.max(1);
                }
                usage += row.usage;
            }
        }
        Ok(usage)
    }

    /// Returns the unavailable time of the nodes that had any. It serves to name those nodes, so it
    /// counts the days or quarter-hours that start in the window, and does not cut them.
    pub fn unavailable_by_node(
        &self,
        scope: &Scope,
        window: Span,
    ) -> Result<Vec<(String, Millis)>> {
        let table = if window.len() > MAX_BY_QUARTER_HOURS { "node_day" } else { "capacity" };
        let mut filter = Where::default();
        filter
            .on_nodes(scope)
            .and("u.start_ms >= ? AND u.start_ms < ? AND u.unavailable_ms > 0", params![window]);
        let sql = format!(
            "SELECT s.node, CAST(SUM(u.unavailable_ms) AS BIGINT) FROM {table} u \
             JOIN stream s ON s.id = u.stream WHERE {} GROUP BY 1",
            filter.sql()
        );
        let mut by_node: BTreeMap<String, Millis> =
            self.db.all(&sql, &filter.params)?.into_iter().collect();
        for (node, silent) in self.silent_gpu_time_by_node(scope, window)? {
            *by_node.entry(node).or_default() += silent;
        }
        Ok(by_node.into_iter().filter(|(_, time)| *time > Millis::ZERO).collect())
    }

    /// Returns the cards that had hardware errors in a window, ordered by node and GPU index.
    pub fn faulty_gpus(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<Vec<FaultyGpu>> {
        let mut filter = Where::default();
        filter.on_nodes(scope).and("e.end_ms >= ? AND e.end_ms < ?", params![window]);
        let sql = format!(
            "SELECT e.stream, e.device, s.node, e.kind, CASE WHEN e.kind = 'xid' THEN e.value \
             ELSE CAST(0 AS BIGINT) END, \
             CAST(SUM(e.value) AS BIGINT), MIN(e.start_ms), MAX(e.end_ms) FROM event e \
             JOIN stream s ON s.id = e.stream WHERE {} GROUP BY 1, 2, 3, 4, 5",
            filter.sql()
        );
        let mut faulty: BTreeMap<(String, EpochId, DeviceId), FaultyGpu> = BTreeMap::new();
        for events in self.db.all::<EventGroup>(&sql, &filter.params)? {
            let devices = self.devices(events.epoch)?;
            let find = |id: DeviceId| devices.iter().find(|device| device.id == id);
            let Some(card) = find(events.device).and_then(|device| find(device.card())) else {
                continue;
            };
            let key = (events.node.clone(), events.epoch, card.id);
            let gpu = faulty.entry(key).or_insert(FaultyGpu {
                node: events.node.clone(),
                device: card.clone(),
                was_lost: false,
                xids: Vec::new(),
                ecc_corrected: 0,
                ecc_uncorrected: 0,
                jobs: Vec::new(),
            });
            match events.kind {
                HardwareEventKind::Xid => gpu.xids.extend(u32::try_from(events.xid).ok()),
                HardwareEventKind::GpuLost => gpu.was_lost = true,
                HardwareEventKind::EccCorrected => gpu.ecc_corrected += events.sum,
                HardwareEventKind::EccUncorrected => gpu.ecc_uncorrected += events.sum,
            }
            for run in self.runs_hit_by(&events)? {
                let Some(Run { job, .. }) = self.run(run)? else { continue };
                let is_visible = visible.shows(job.uid, job.account.as_deref());
                if is_visible && !gpu.jobs.contains(&job.shown_id()) {
                    gpu.jobs.push(job.shown_id());
                }
            }
            gpu.jobs.truncate(MAX_JOBS_PER_GPU);
            gpu.xids.sort_unstable();
            gpu.xids.dedup();
        }
        let mut faulty: Vec<FaultyGpu> = faulty.into_values().collect();
        // Shorter names come first, so that `gpu9` comes before `gpu10`.
        faulty.sort_by_key(|gpu| (gpu.node.len(), gpu.node.clone(), gpu.device.index));
        Ok(faulty)
    }

    /// Some of the runs that held the device, or a MIG instance of it, during one of its events.
    fn runs_hit_by(&self, events: &EventGroup) -> Result<Vec<RunId>> {
        let sql = "SELECT r.run FROM record r \
            JOIN hold h ON h.stream = r.stream AND h.record = r.id \
            JOIN device d ON d.stream = h.stream AND d.id = h.device \
            WHERE r.stream = ? AND ? IN (d.id, d.parent) AND r.end_ms >= ? AND r.start_ms <= ? \
            AND EXISTS (SELECT 1 FROM event e WHERE e.stream = r.stream AND e.device = ? \
            AND e.end_ms >= r.start_ms AND e.start_ms >= r.start_ms AND e.start_ms < r.end_ms) \
            LIMIT 20";
        self.db.all(sql, &params![events.epoch, events.device, events.span, events.device])
    }
}
