//! Looks for stalls in the stored samples, and stores what it finds.
//!
//! A run can stall only while one of its GPUs spins. So the ledger puts each quarter-hour with
//! spinning into `stall_due` whenever it writes it, and only around those are samples read. What
//! is stored from there on is replaced, so a late fact or a corrected clock corrects the stalls
//! too. Stalls are not replicated: only a collector has the samples of all the nodes of a run.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::accounting::stall::{self, FoundStall, GpuReadings, PowerDraw, Reading, StallEvidence};
use crate::accounting::totals::ModelName;
use crate::config::{ByPartition, Thresholds};
use crate::model::{
    EpochId, GpuUuid, Metric, Millis, RecordId, Run, RunId, Share, Span, Stall, UnixMs,
};
use crate::store::Store;
use crate::store::read::stalls::{STALL, StallRow};
use crate::store::sql::row::{Where, params, read_columns};
use crate::sys::systemd::notify;

/// A run that goes on is judged again after the shortest stall divided by this.
const JUDGING_INTERVAL_DIVISOR: i64 = 10;
/// A backlog is judged this much at a time, so that a large run takes little memory.
const STEP: Millis = Millis::HOUR;
/// A run's earlier power level is looked for this far back in the ledger.
const EARLIER_POWER: Millis = Millis(4 * Millis::HOUR.0);
/// A node's readings may take this long to be committed and to reach the collector.
const REPORTING_DELAY: Millis = Millis::seconds(300);

const DUE_OF_RUN: &str = "(stream, record) IN (SELECT stream, id FROM record WHERE run = ?)";

/// One node's record of a run, with how far the node's data has come.
struct RunRecord {
    epoch: EpochId,
    id: RecordId,
    node: String,
    span: Span,
    stored_until: UnixMs,
    samples_from: UnixMs,
}
read_columns!(RunRecord {
    epoch: EpochId,
    id: RecordId,
    node: String,
    span: Span,
    stored_until: UnixMs,
    samples_from: UnixMs,
});

/// The hold to which a GPU's stalled time is booked.
struct BookedHold {
    epoch: EpochId,
    record: RecordId,
    slot: u32,
    model: ModelName,
}

/// The readings of a run's GPUs, and their holds in the same order.
#[derive(Default)]
struct RunGpus {
    readings: Vec<GpuReadings>,
    holds: Vec<BookedHold>,
}

/// A run that is being judged.
struct Judging<'a> {
    store: &'a Store,
    run: Run,
    records: Vec<RunRecord>,
    shortest_stall: Millis,
    /// Every node's samples are stored up to here.
    until: UnixMs,
}

impl Store {
    /// Notes that a record's quarter-hour has, or had, a GPU that spins.
    pub(super) fn note_spinning(
        &self,
        epoch: EpochId,
        quarter: UnixMs,
        records: BTreeSet<RecordId>,
    ) -> Result<()> {
        let mut rows = Vec::new();
        for record in records {
            rows.extend(params![epoch, record, quarter, UnixMs::EPOCH]);
        }
        // Adding 0 leaves a row that is there already as it is.
        self.db.add("stall_due", "stream, record, start_ms", "judged_ms", &rows)
    }

    pub(super) fn delete_stalls(&self, run: RunId, from: UnixMs) -> Result<()> {
        for table in ["stall", "stalled_usage"] {
            let sql = format!("DELETE FROM {table} WHERE run = ? AND start_ms >= ?");
            self.db.execute(&sql, &params![run, from])?;
        }
        Ok(())
    }

    /// Judges the runs that are due and have a record in an epoch with one of these tokens. Call it
    /// within a write. A run that cannot be judged stays due, and does not fail the write.
    pub fn find_stalls(&self, tokens: &[&str], settings: &ByPartition<Thresholds>) -> Result<()> {
        let mut epochs = Where::default();
        epochs.one_of("s.token", tokens);
        let sql = format!(
            "SELECT run, judged_ms FROM (SELECT r.run, MAX(d.judged_ms) AS judged_ms \
             FROM stall_due d CROSS JOIN record r WHERE r.stream = d.stream AND r.id = d.record \
             GROUP BY 1) due WHERE EXISTS (SELECT 1 FROM record r JOIN stream s ON s.id = r.stream \
             WHERE r.run = due.run AND {})",
            epochs.sql()
        );
        for (run, judged_until) in self.db.all::<(RunId, UnixMs)>(&sql, &epochs.params)? {
            if let Err(error) = self.db.attempt(|| self.judge_if_due(run, judged_until, settings)) {
                tracing::warn!("cannot look for stalls in a job, and will try again: {error:#}");
            }
        }
        Ok(())
    }

    fn judge_if_due(
        &self,
        run: RunId,
        judged_until: UnixMs,
        settings: &ByPartition<Thresholds>,
    ) -> Result<()> {
        // A node that is catching up may have sent a quarter-hour and not yet its samples.
        let sql = "SELECT r.stream, r.id, s.node, r.start_ms, r.end_ms, \
            CASE WHEN c.behind = 1 AND c.closed_ms = ? THEN 0 ELSE s.end_ms END, \
            s.samples_from_ms FROM record r JOIN stream s ON s.id = r.stream \
            LEFT JOIN contact c ON c.stream = s.id WHERE r.run = ? ORDER BY r.stream";
        let records: Vec<RunRecord> = self.db.all(sql, &params![UnixMs::NEVER, run])?;
        let Some(run) = self.run(run)? else { return Ok(()) };
        let nodes: BTreeSet<&String> = records.iter().map(|record| &record.node).collect();
        if run.job.node_count().is_some_and(|count| count > nodes.len()) {
            // A collector may yet get the other records, but a node never will.
            return if self.has_journal { self.clear_due(run.id, UnixMs::NEVER) } else { Ok(()) };
        }

        let shortest_stall = settings.of(run.job.partition.as_deref()).stalled;
        let unfinished = records.iter().filter(|record| record.stored_until < record.span.end);
        let until = unfinished.map(|record| record.stored_until).min().unwrap_or(UnixMs::NEVER);
        // After a clock has been corrected, `judged_until` may lie in the future.
        let is_catching_up = records.iter().any(|record| until <= record.span.start);
        if is_catching_up
            || (until - judged_until).abs().0 < shortest_stall.0 / JUDGING_INTERVAL_DIVISOR
        {
            return Ok(());
        }
        Judging { store: self, run, records, shortest_stall, until }.judge()
    }

    fn clear_due(&self, run: RunId, before: UnixMs) -> Result<()> {
        let sql = format!("DELETE FROM stall_due WHERE {DUE_OF_RUN} AND start_ms < ?");
        self.db.execute(&sql, &params![run, before])
    }
}

impl Judging<'_> {
    fn judge(&self) -> Result<()> {
        let Self { store, run, until, .. } = self;
        let could_be_stalled = Millis(run.usage.spin.amount) >= self.shortest_stall;
        let mut is_ongoing = false;
        if could_be_stalled || self.has_stored_stalls()? {
            is_ongoing = self.judge_due_quarters()?;
        }

        let open_quarter = until.floor(Millis::QUARTER);
        store.clear_due(run.id, open_quarter)?;
        // The end of a stall must be noticed, even if it falls in a quarter-hour with no spinning.
        if is_ongoing && let Some(record) = self.records.last() {
            store.note_spinning(record.epoch, open_quarter, [record.id].into())?;
        }
        let sql = format!("UPDATE stall_due SET judged_ms = ? WHERE {DUE_OF_RUN}");
        store.db.execute(&sql, &params![until, run.id])
    }

    /// `Run::stalls` is empty for a run whose spinning has been taken back, so the table is asked.
    fn has_stored_stalls(&self) -> Result<bool> {
        let sql = "SELECT run FROM stall WHERE run = ? LIMIT 1";
        Ok(self.store.db.one::<RunId>(sql, &params![self.run.id])?.is_some())
    }

    /// Returns true if the run is stalled at the end of what is stored.
    fn judge_due_quarters(&self) -> Result<bool> {
        let Self { store, run, .. } = self;
        let sampled_from = self.records.iter().map(|record| record.samples_from).max();
        let sampled_from = sampled_from.unwrap_or_default().ceil(Millis::QUARTER);
        // A wait that began earlier than this would have been a stall already.
        let window_start = |quarter: UnixMs| {
            (quarter - self.shortest_stall).floor(Millis::QUARTER).max(sampled_from)
        };
        let sql = format!("SELECT start_ms FROM stall_due WHERE {DUE_OF_RUN} AND start_ms >= ?");
        let mut quarters: BTreeSet<UnixMs> =
            store.db.all(&sql, &params![run.id, sampled_from])?.into_iter().collect();
        let Some(first) = quarters.first() else { return Ok(false) };

        // All later stalls are deleted with the first window, so they must be found again.
        let sql = "SELECT DISTINCT start_ms FROM stalled_usage WHERE run = ? AND start_ms >= ?";
        let stalled: Vec<UnixMs> = store.db.all(sql, &params![run.id, first])?;
        quarters.extend(stalled.into_iter().map(|start| start.floor(Millis::QUARTER)));

        let mut stalls = run.stalls.clone();
        let mut window = Span::default();
        for quarter in quarters {
            if quarter >= window.end && window.end < self.until {
                notify::alive();
                window = Span::new(window_start(quarter), (quarter + STEP).min(self.until));
                self.judge_window(window, &mut stalls)?;
            }
        }
        Ok(stalls.last().is_some_and(|stall| stall.is_ongoing))
    }

    /// Replaces the stalls from the start of a window on, both in the store and in `stalls`.
    fn judge_window(&self, window: Span, stalls: &mut Vec<Stall>) -> Result<()> {
        let Some(gpus) = self.gpus(window)? else { return Ok(()) };
        let known = self.run.stalls.iter().chain(stalls.iter());
        let known = known.filter(|stall| stall.span.start < window.end);
        let known_earlier_watts =
            known.max_by_key(|stall| stall.span.start).map(|stall| stall.earlier_watts);
        stalls.retain(|stall| stall.span.start < window.start);
        let continued = stalls.last().filter(|stall| stall.span.end > window.start);
        let stored = self.run.stalls.iter().map(|stall| stall.span);
        let found_when_shorter: Vec<Span> =
            stored.filter(|span| span.len() < self.shortest_stall).collect();
        let found = stall::find(&StallEvidence {
            window,
            gpus: &gpus.readings,
            shortest_stall: self.shortest_stall,
            continued,
            known_earlier_watts,
            found_when_shorter: &found_when_shorter,
        });

        self.store.delete_stalls(self.run.id, window.start)?;
        if let Some(last) =
            stalls.last_mut().filter(|last| last.is_ongoing || last.span.end > window.start)
        {
            last.span.end = last.span.end.min(window.start);
            last.is_ongoing = false;
            self.put_stall(last)?;
        }
        for FoundStall { mut stall, parts } in found {
            let mut rows = Vec::new();
            for part in parts {
                let BookedHold { epoch, record, slot, model } = &gpus.holds[part.gpu];
                rows.extend(params![self.run.id, part.span, epoch, record, slot, model, part.time]);
            }
            let columns = "run, start_ms, end_ms, stream, record, slot, model, stalled_ms";
            self.store.db.append("stalled_usage", columns, &rows)?;
            stall.is_ongoing &= window.end == self.until;
            self.put_stall(&stall)?;
            stalls.retain(|earlier| earlier.span.start < stall.span.start);
            stalls.push(stall);
        }
        Ok(())
    }

    /// Stores a stall whose rows in `stalled_usage` are stored.
    fn put_stall(&self, stall: &Stall) -> Result<()> {
        let db = &self.store.db;
        let sql = "SELECT CAST(SUM(stalled_ms) AS BIGINT) FROM stalled_usage WHERE run = ? \
            AND start_ms >= ? AND start_ms < ?";
        let trusted_until = stall.span.end + self.shortest_stall + REPORTING_DELAY;
        let row = StallRow {
            run: self.run.id,
            span: stall.span,
            ongoing_until: if stall.is_ongoing { trusted_until } else { UnixMs::EPOCH },
            gpu_time: db.value(sql, &params![self.run.id, stall.span])?.unwrap_or_default(),
            watts: stall.watts,
            earlier_watts: stall.earlier_watts,
            suspect: stall.suspect.clone(),
        };
        db.upsert("stall", "run, start_ms", STALL, &params![row])
    }

    /// Returns None if some samples are damaged. Such a window is not judged.
    fn gpus(&self, window: Span) -> Result<Option<RunGpus>> {
        let store = self.store;
        let mut gpus = RunGpus::default();
        // A node that was wiped or renamed has two records with the same GPUs.
        let mut positions: BTreeMap<GpuUuid, usize> = BTreeMap::new();
        for record in &self.records {
            let held = record.span.within(window);
            let Ok(series) = store.series(record.epoch, held)? else { return Ok(None) };
            let earlier = Span::new(window.start - EARLIER_POWER, window.start).within(record.span);
            let ledger = store.ledger_rows(record.epoch, record.id, earlier)?;
            let devices = store.devices(record.epoch)?;

            for ((hold, _), slot) in store.holds(record.epoch, record.id)?.into_iter().zip(0..) {
                // A part of a card has no power reading of its own, so it is never judged.
                let card = devices.iter().find(|device| Some(device.id) == hold.device);
                let card = card.filter(|_| hold.share == Some(Share::WHOLE));
                let samples = card.and_then(|card| series.get(&card.id.into()));
                let readings = (samples.into_iter().flatten())
                    .filter_map(|sample| Reading::of(sample)?.within(held));
                let earlier_power =
                    ledger.iter().filter(|row| row.slot == slot).filter_map(|row| {
                        let length = row.usage.metrics[Metric::Power].over;
                        Some(PowerDraw { length, deciwatts: (row.usage.watts()? * 10.0) as i64 })
                    });
                let model = card.and_then(|card| card.model.clone()).unwrap_or_default();
                let booked = BookedHold { epoch: record.epoch, record: record.id, slot, model };

                let next = gpus.holds.len();
                let uuid = card.and_then(|card| card.uuid.clone());
                let position = uuid.map_or(next, |uuid| *positions.entry(uuid).or_insert(next));
                if position == next {
                    gpus.readings.push(GpuReadings::default());
                    gpus.holds.push(booked);
                } else {
                    gpus.holds[position] = booked;
                }
                let gpu = &mut gpus.readings[position];
                gpu.node.clone_from(&record.node);
                gpu.index = card.and_then(|card| card.index);
                gpu.earlier_power.extend(earlier_power);
                gpu.readings.extend(readings);
            }
        }
        Ok(Some(gpus))
    }
}
