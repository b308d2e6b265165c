//! Writes a node's quarter-hours to the ledger, and changes the caches by the difference from what
//! was there before.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::accounting::totals::{self, HoldKey, HoldSpan, HoldUsage, ModelName, NodeFacts};
use crate::model::replication::{LedgerEntry, Owner, QuarterHour};
use crate::model::{
    Capacity, EpochId, Hold, Millis, OwnerId, Peaks, RawJobId, RecentUsage, RecordId, Series, Span,
    UnixMs, Usage,
};
use crate::store::replication::journal::Change;
use crate::store::sql::row::{
    CAPACITY, HOLD, OWNER, PEAKS, SUMS, Where, columns, map_columns, params, sum_columns, summed,
};
use crate::store::{NodeEpoch, Store};
use crate::sys::systemd::notify;

columns!(HoldSpan {
    record: RecordId,
    slot: u32,
    job: RawJobId,
    span: Span,
    confirmed: UnixMs,
    hold: Hold
});
columns!(HoldKey { record: RecordId, slot: u32, model: ModelName });
columns!(LedgerEntry {
    record: RecordId,
    slot: u32,
    model: ModelName,
    owner: Owner,
    peaks: Peaks,
    usage: Usage
});

/// A live view shows the mean over this much time as "now".
const RECENT: Millis = Millis::seconds(10);
/// Picks the ledger rows of one quarter-hour of one epoch.
const ONE_QUARTER: &str = "start_ms = ? AND stream = ?";

/// One hold's sums in one quarter-hour.
#[derive(Clone, Copy, Default, PartialEq)]
struct HoldSums {
    usage: Usage,
    peaks: Peaks,
}

impl HoldSums {
    fn add(&mut self, usage: Usage, peaks: Peaks) {
        self.usage += usage;
        self.peaks = self.peaks.max(peaks);
    }
}

/// A hold's sums in a quarter-hour before and after that quarter-hour was replaced.
#[derive(Default)]
pub(in crate::store) struct HoldChange {
    old: HoldSums,
    new: HoldSums,
}

/// The key is the hold's record and slot.
type HoldChanges = BTreeMap<(RecordId, u32), HoldChange>;

/// What must be added to the caches of the day that holds a replaced quarter-hour.
#[derive(Default)]
struct DayChange {
    by_model: BTreeMap<ModelName, (Capacity, Usage)>,
    by_owner: BTreeMap<(OwnerId, ModelName), Usage>,
}

impl DayChange {
    fn add_usage(&mut self, owner: OwnerId, model: ModelName, change: Usage) {
        let (_, usage) = self.by_model.entry(model.clone()).or_default();
        *usage += change;
        *self.by_owner.entry((owner, model)).or_default() += change;
    }

    fn add_capacity(&mut self, model: ModelName, change: Capacity) {
        let (capacity, _) = self.by_model.entry(model).or_default();
        *capacity += change;
    }
}

impl Store {
    /// Loads all that the accounting of a span needs. Returns `None` if its samples have expired
    /// or are damaged.
    pub(in crate::store) fn node_facts(
        &self,
        epoch: &NodeEpoch,
        span: Span,
    ) -> Result<Option<NodeFacts>> {
        if span.start < epoch.samples_from {
            return Ok(None);
        }
        let series = match self.series(epoch.id, span)? {
            Ok(series) => series,
            Err(error) => {
                tracing::warn!("{error:#}; the totals already stored for that hour are kept");
                return Ok(None);
            }
        };
        Ok(Some(NodeFacts { series, ..self.node_facts_without_samples(epoch, span)? }))
    }

    pub(in crate::store) fn node_facts_without_samples(
        &self,
        epoch: &NodeEpoch,
        span: Span,
    ) -> Result<NodeFacts> {
        let sql = format!(
            "SELECT r.id, h.slot, r.raw_id, r.start_ms, r.end_ms, r.confirmed_ms, {HOLD} \
             FROM record r JOIN hold h ON h.stream = r.stream AND h.record = r.id \
             WHERE r.stream = ? AND r.end_ms >= ? AND r.start_ms <= ?"
        );
        Ok(NodeFacts {
            known: epoch.known,
            devices: self.devices(epoch.id)?,
            hold_spans: self.db.all(&sql, &params![epoch.id, span])?,
            uptime: self.uptime(epoch.id, span)?,
            processes: self.processes(epoch.id, span)?,
            series: Series::new(),
        })
    }

    /// Computes and stores every quarter-hour that these spans touch, whether it is new or not.
    pub fn recompute_ledger(&self, epoch: &NodeEpoch, spans: &[Span]) -> Result<()> {
        let computable = epoch.known.within(Span::new(epoch.samples_from, UnixMs::NEVER));
        let spans =
            spans.iter().map(|span| span.within(computable)).filter(|span| !span.is_empty());
        let quarters = spans.flat_map(|span| {
            Span::new(span.start.floor(Millis::QUARTER), span.end).ticks(Millis::QUARTER)
        });
        let quarters: Vec<UnixMs> = quarters.collect::<BTreeSet<UnixMs>>().into_iter().collect();
        let mut changed = BTreeSet::new();
        for hour in quarters.chunk_by(|a, b| a.floor(Millis::HOUR) == b.floor(Millis::HOUR)) {
            notify::alive();
            let span =
                Span::new(hour[0].max(epoch.samples_from), hour[hour.len() - 1] + Millis::QUARTER);
            let Some(node) = self.node_facts(epoch, span)? else { continue };
            for start in hour {
                let span = Span::new(*start, *start + Millis::QUARTER);
                let mut quarter = self.compute_quarter(epoch.id, span, &node, span)?;
                if *start < epoch.samples_from {
                    // A repair has left the samples beginning within this quarter-hour. The runs
                    // that had ended by then cannot be recomputed, and keep what they have.
                    let is_recomputed = |entry: &LedgerEntry| {
                        node.hold_spans.iter().any(|held| held.record == entry.record)
                    };
                    let stored = self.quarter(epoch.id, span)?.held.into_iter();
                    quarter.held.extend(stored.filter(|entry| !is_recomputed(entry)));
                }
                let hold_changes = self.put_quarter(epoch, &quarter)?;
                changed.extend(self.update_holds(epoch.id, hold_changes)?);
            }
        }
        self.refresh_records(epoch.id, changed)
    }

    /// Applies changes to the holds' sums, and returns the records whose sums have changed.
    pub(super) fn update_holds(
        &self,
        epoch: EpochId,
        changes: HoldChanges,
    ) -> Result<Vec<RecordId>> {
        let mut changed = Vec::new();
        for ((record, slot), change) in changes {
            if change.old != change.new {
                self.update_hold(epoch, record, slot, &change)?;
                changed.push(record);
            }
        }
        Ok(changed)
    }

    /// Updates the runs of records whose sums have changed, and queues those for the collector.
    pub(in crate::store) fn refresh_records(
        &self,
        epoch: EpochId,
        records: BTreeSet<RecordId>,
    ) -> Result<()> {
        for record in records {
            self.note_change(Change::Record, record)?;
            if let Some(run) = self.run_of(epoch, record)? {
                self.refresh_run(run)?;
            }
        }
        Ok(())
    }

    /// Returns the usage of each open run in the last seconds that have been accounted.
    pub fn recent(&self, epoch: &NodeEpoch) -> Result<Vec<RecentUsage>> {
        let span = Span::new(epoch.known.end - RECENT, epoch.known.end);
        let node = self.node_facts(epoch, span)?.unwrap_or_default();
        let mut runs: BTreeMap<RawJobId, RecentUsage> = BTreeMap::new();
        for (key, HoldUsage { usage, peaks }) in totals::compute(&node, span).held {
            let is_open_hold = |held: &&HoldSpan| {
                held.record == key.record && held.slot == key.slot && held.span.end == UnixMs::NEVER
            };
            let Some(held) = node.hold_spans.iter().find(is_open_hold) else { continue };
            let run = runs.entry(held.job).or_insert(RecentUsage {
                raw_id: held.job,
                gpus: Vec::new(),
                zero_for: None,
                usage: Usage::default(),
                peaks,
            });
            let device = node.devices.iter().find(|device| Some(device.id) == held.hold.device);
            run.gpus.extend(device.and_then(|device| device.index));
            run.usage += usage;
            run.peaks = run.peaks.max(peaks);
        }
        Ok(runs.into_values().collect())
    }

    /// Returns the owners of a node's records in a span, each with the QOS of its run. In
    /// `conditions`, the owner is called `o`.
    pub(in crate::store) fn record_owners(
        &self,
        epoch: EpochId,
        span: Span,
        mut conditions: Where,
    ) -> Result<BTreeMap<RecordId, Owner>> {
        conditions.and("r.stream = ? AND r.end_ms >= ? AND r.start_ms < ?", params![epoch, span]);
        let sql = format!(
            "SELECT r.id, {OWNER}, (SELECT qos FROM run WHERE id = r.run) FROM record r \
             JOIN owner o ON o.id = r.owner WHERE {}",
            conditions.sql()
        );
        let rows: Vec<(RecordId, Owner, Option<String>)> = self.db.all(&sql, &conditions.params)?;
        let with_qos = rows
            .into_iter()
            .map(|(record, owner, qos)| (record, Owner { qos: qos.unwrap_or_default(), ..owner }));
        Ok(with_qos.collect())
    }

    /// Makes the ledger rows of the quarter-hour `span`, from what happened in a `part` of it.
    pub(in crate::store) fn compute_quarter(
        &self,
        epoch: EpochId,
        span: Span,
        node: &NodeFacts,
        part: Span,
    ) -> Result<QuarterHour> {
        let totals = totals::compute(node, part);
        let owners = self.record_owners(epoch, span, Where::default())?;
        let held_devices = node.held_devices();
        let held = totals.held.into_iter().map(|(key, HoldUsage { usage, peaks })| {
            let HoldKey { record, slot, model } = key;
            let gpu_type = node.gpu_type(held_devices.get(&(record, slot)).copied());
            let owner = Owner { gpu_type, ..owners.get(&record).cloned().unwrap_or_default() };
            LedgerEntry { record, slot, model, owner, peaks, usage }
        });
        let outside = totals.outside.into_iter().map(|(key, usage)| {
            let owner =
                Owner { uid: key.uid, user: key.user.unwrap_or_default(), ..Owner::default() };
            (key.model, owner, usage)
        });
        Ok(QuarterHour {
            span,
            held: held.collect(),
            capacity: totals.capacity.into_iter().collect(),
            outside: outside.collect(),
        })
    }

    /// Reads the stored quarter-hour that starts where `span` does.
    pub(in crate::store) fn quarter(&self, epoch: EpochId, span: Span) -> Result<QuarterHour> {
        let key = params![span.start, epoch];
        let with_owner = format!("u JOIN owner o ON o.id = u.owner WHERE {ONE_QUARTER}");
        let held =
            format!("SELECT record, slot, model, {OWNER}, {PEAKS}, {SUMS} FROM usage {with_owner}");
        let capacity = format!("SELECT model, {CAPACITY} FROM capacity WHERE {ONE_QUARTER}");
        let outside = format!("SELECT model, {OWNER}, {SUMS} FROM outside {with_owner}");
        Ok(QuarterHour {
            span,
            held: self.db.all(&held, &key)?,
            capacity: self.db.all(&capacity, &key)?,
            outside: self.db.all(&outside, &key)?,
        })
    }

    /// Sums each of a record's holds, by slot, over the quarter-hours that start after a moment.
    pub(in crate::store) fn usage_after(
        &self,
        epoch: EpochId,
        record: RecordId,
        after: UnixMs,
    ) -> Result<BTreeMap<u32, Usage>> {
        let sql = format!(
            "SELECT slot, {} FROM usage WHERE start_ms > ? AND stream = ? AND record = ? \
             GROUP BY slot",
            summed(sum_columns())
        );
        Ok(self.db.all(&sql, &params![after, epoch, record])?.into_iter().collect())
    }

    /// Replaces a quarter-hour of the ledger, and updates the sums by day. The caller decides
    /// whether to apply the returned changes to the holds.
    pub(in crate::store) fn put_quarter(
        &self,
        epoch: &NodeEpoch,
        quarter: &QuarterHour,
    ) -> Result<HoldChanges> {
        let day = self.day(quarter.span.start)?;
        let mut day_change = DayChange::default();
        let hold_changes = self.replace_usage(epoch, quarter, &mut day_change)?;
        self.replace_capacity(epoch.id, quarter, &mut day_change)?;
        self.replace_outside(epoch, quarter)?;
        self.add_to_day(epoch.id, day.start, day_change)?;
        self.note_change(Change::Quarter, quarter.span.start)?;
        Ok(hold_changes)
    }

    fn replace_usage(
        &self,
        epoch: &NodeEpoch,
        quarter: &QuarterHour,
        day: &mut DayChange,
    ) -> Result<HoldChanges> {
        let start = quarter.span.start;
        let mut holds = HoldChanges::new();
        let columns = format!("record, slot, model, owner, {PEAKS}, {SUMS}");
        let sql = format!("DELETE FROM usage WHERE {ONE_QUARTER} RETURNING {columns}");
        let old_rows: Vec<(HoldKey, OwnerId, Peaks, Usage)> =
            self.db.all(&sql, &params![start, epoch.id])?;
        let old_usage = old_rows.iter().map(|(key, _, _, usage)| (key.record, usage));
        let new_usage = quarter.held.iter().map(|entry| (entry.record, &entry.usage));
        let spinning = old_usage.chain(new_usage).filter(|(_, usage)| usage.has_spun());
        self.note_spinning(epoch.id, start, spinning.map(|(record, _)| record).collect())?;
        for (key, owner, peaks, usage) in old_rows {
            holds.entry((key.record, key.slot)).or_default().old.add(usage, peaks);
            day.add_usage(owner, key.model, -usage);
        }

        let mut rows = Vec::new();
        for LedgerEntry { record, slot, model, owner, peaks, usage } in &quarter.held {
            let owner = self.owner(&epoch.cluster, owner)?;
            rows.extend(params![start, epoch.id, record, slot, model, owner, peaks, usage]);
            holds.entry((*record, *slot)).or_default().new.add(*usage, *peaks);
            day.add_usage(owner, model.clone(), *usage);
        }
        self.db.append("usage", &format!("start_ms, stream, {columns}"), &rows)?;
        Ok(holds)
    }

    fn replace_capacity(
        &self,
        epoch: EpochId,
        quarter: &QuarterHour,
        day: &mut DayChange,
    ) -> Result<()> {
        let start = quarter.span.start;
        let sql = format!("DELETE FROM capacity WHERE {ONE_QUARTER} RETURNING model, {CAPACITY}");
        for (model, old) in self.db.all::<(ModelName, Capacity)>(&sql, &params![start, epoch])? {
            day.add_capacity(model, -old);
        }
        for (model, capacity) in &quarter.capacity {
            let row = params![start, epoch, model, capacity];
            self.db.add("capacity", "start_ms, stream, model", CAPACITY, &row)?;
            day.add_capacity(model.clone(), *capacity);
        }
        Ok(())
    }

    fn replace_outside(&self, epoch: &NodeEpoch, quarter: &QuarterHour) -> Result<()> {
        let start = quarter.span.start;
        let sql = format!("DELETE FROM outside WHERE {ONE_QUARTER}");
        self.db.execute(&sql, &params![start, epoch.id])?;
        for (model, owner, usage) in &quarter.outside {
            let row = params![start, epoch.id, model, self.owner(&epoch.cluster, owner)?, usage];
            self.db.add("outside", "start_ms, stream, model, owner", sum_columns(), &row)?;
        }
        Ok(())
    }

    fn add_to_day(&self, epoch: EpochId, day: UnixMs, change: DayChange) -> Result<()> {
        for (model, (capacity, usage)) in change.by_model {
            if capacity != Capacity::default() || usage != Usage::default() {
                let sums = format!("{CAPACITY}, {SUMS}");
                let row = params![day, epoch, model, capacity, usage];
                self.db.add("node_day", "start_ms, stream, model", &sums, &row)?;
            }
        }
        let mut rows = Vec::new();
        for ((owner, model), usage) in change.by_owner {
            if usage != Usage::default() {
                rows.extend(params![day, owner, model, usage]);
            }
        }
        self.db.add("owner_day", "start_ms, owner, model", sum_columns(), &rows)
    }

    fn update_hold(
        &self,
        epoch: EpochId,
        record: RecordId,
        slot: u32,
        change: &HoldChange,
    ) -> Result<()> {
        const ONE_HOLD: &str = "stream = ? AND record = ? AND slot = ?";
        let HoldChange { old, new } = change;
        let sql = format!("SELECT {PEAKS}, {SUMS} FROM hold WHERE {ONE_HOLD}");
        let stored: Option<(Peaks, Usage)> = self.db.one(&sql, &params![epoch, record, slot])?;
        let Some((mut peaks, mut usage)) = stored else { return Ok(()) };
        usage += -old.usage;
        usage += new.usage;
        peaks = peaks.max(new.peaks);
        // A peak cannot be subtracted. If this quarter-hour's has fallen, the ledger is searched.
        if old.peaks.max(new.peaks) != new.peaks {
            let sql = format!(
                "SELECT {} FROM usage WHERE {ONE_HOLD} AND start_ms > \
                 (SELECT start_ms - {} FROM record WHERE stream = ? AND id = ?)",
                map_columns(PEAKS, "MAX({})"),
                Millis::QUARTER.0
            );
            let found = self.db.one(&sql, &params![epoch, record, slot, epoch, record])?;
            peaks = found.unwrap_or_default();
        }
        let assignments = map_columns(&format!("{PEAKS}, {SUMS}"), "{} = ?");
        let sql = format!("UPDATE hold SET {assignments} WHERE {ONE_HOLD}");
        self.db.execute(&sql, &params![peaks, usage, epoch, record, slot])
    }
}
