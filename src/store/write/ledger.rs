//! Books a node's quarter-hours, and moves the caches by the difference from what was there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::accounting::totals::{self, HoldKey, HoldSpan, ModelName, NodeFacts, NodeTotals};
use crate::model::replication::{LedgerEntry, Owner, QuarterHour};
use crate::model::{
    Capacity, EpochId, Hold, Millis, OwnerId, Peaks, RawJobId, RecentUsage, RecordId, Series, Span,
    UnixMs, Usage,
};
use crate::store::replication::journal::Change;
use crate::store::sql::row::{
    CAPACITY, HOLD, OWNER, PEAKS, SUMS, Value, columns, each, params, sum_columns, summed,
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

/// What "now" means in a live view.
const RECENT: Millis = Millis::seconds(10);
const PAGE: &str = "start_ms = ? AND stream = ?";

/// What each hold's rows in a page summed to before, and do now.
type Moves = BTreeMap<(RecordId, u32), [(Usage, Peaks); 2]>;

impl Store {
    /// All that bears on a span, or `None` if its samples have expired or are damaged.
    pub(in crate::store) fn node(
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
                tracing::warn!("{error:#}; the figures already booked for that hour stand");
                return Ok(None);
            }
        };
        Ok(Some(NodeFacts { series, ..self.node_without_samples(epoch, span)? }))
    }

    pub(in crate::store) fn node_without_samples(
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
            claims: self.db.all(&sql, &params![epoch.id, span])?,
            uptime: self.uptime(epoch.id, span)?,
            processes: self.processes(epoch.id, span)?,
            series: Series::new(),
        })
    }

    /// Books every quarter-hour that these spans touch, whether or not it was booked before.
    pub fn rebook(&self, epoch: &NodeEpoch, spans: &[Span]) -> Result<()> {
        let bookable = epoch.known.within(Span::new(epoch.samples_from, UnixMs::NEVER));
        let spans = spans.iter().map(|span| span.within(bookable)).filter(|span| !span.is_empty());
        let quarters = spans.flat_map(|span| {
            Span::new(span.start.floor(Millis::QUARTER), span.end).ticks(Millis::QUARTER)
        });
        let quarters: Vec<UnixMs> = quarters.collect::<BTreeSet<UnixMs>>().into_iter().collect();
        let mut changed = BTreeSet::new();
        for hour in quarters.chunk_by(|a, b| a.floor(Millis::HOUR) == b.floor(Millis::HOUR)) {
            notify::alive();
            let span =
                Span::new(hour[0].max(epoch.samples_from), hour[hour.len() - 1] + Millis::QUARTER);
            let Some(node) = self.node(epoch, span)? else { continue };
            for start in hour {
                let span = Span::new(*start, *start + Millis::QUARTER);
                let mut quarter = self.to_quarter(epoch.id, span, totals::book(&node, span))?;
                if *start < epoch.samples_from {
                    // A repair has left the samples beginning within this page. The runs that had
                    // ended by then cannot be booked again, and keep what they have.
                    let is_booked_again = |entry: &LedgerEntry| {
                        node.claims.iter().any(|claim| claim.record == entry.record)
                    };
                    let stored = self.quarter(epoch.id, span)?.held.into_iter();
                    quarter.held.extend(stored.filter(|entry| !is_booked_again(entry)));
                }
                changed.extend(self.move_holds(epoch.id, self.put_quarter(epoch, &quarter)?)?);
            }
        }
        self.refresh_records(epoch.id, changed)
    }

    /// Gives the records whose sums have changed.
    pub(in crate::store) fn move_holds(
        &self,
        epoch: EpochId,
        moves: Moves,
    ) -> Result<Vec<RecordId>> {
        let mut changed = Vec::new();
        for ((record, slot), [old, new]) in moves.into_iter().filter(|(_, [old, new])| old != new) {
            self.move_hold(epoch, record, slot, old, new)?;
            changed.push(record);
        }
        Ok(changed)
    }

    pub(in crate::store) fn refresh_records(
        &self,
        epoch: EpochId,
        records: BTreeSet<RecordId>,
    ) -> Result<()> {
        for record in records {
            self.note(Change::Record, record)?;
            self.run_of(epoch, record)?.map(|run| self.refresh_run(run)).transpose()?;
        }
        Ok(())
    }

    /// How each run that is still open did in the last seconds of what is booked.
    pub fn recent(&self, epoch: &NodeEpoch) -> Result<Vec<RecentUsage>> {
        let span = Span::new(epoch.known.end - RECENT, epoch.known.end);
        let node = self.node(epoch, span)?.unwrap_or_default();
        let mut runs: BTreeMap<RawJobId, RecentUsage> = BTreeMap::new();
        for (key, (usage, peaks)) in totals::book(&node, span).held {
            if let Some(claim) = node.claims.iter().find(|claim| {
                (claim.record, claim.slot) == (key.record, key.slot)
                    && claim.span.end == UnixMs::NEVER
            }) {
                let run = runs.entry(claim.job).or_insert(RecentUsage {
                    raw_id: claim.job,
                    gpus: Vec::new(),
                    zero_for: None,
                    usage: Usage::default(),
                    peaks,
                });
                let device =
                    node.devices.iter().find(|device| Some(device.id) == claim.hold.device);
                run.gpus.extend(device.and_then(|device| device.index));
                run.usage += usage;
                run.peaks = run.peaks.max(peaks);
            }
        }
        Ok(runs.into_values().collect())
    }

    /// Gives each hold of a page its owner.
    pub(in crate::store) fn to_quarter(
        &self,
        epoch: EpochId,
        span: Span,
        page: NodeTotals,
    ) -> Result<QuarterHour> {
        let sql = format!(
            "SELECT r.id, {OWNER} FROM record r JOIN owner o ON o.id = r.owner WHERE r.stream = ? AND r.end_ms >= ? AND r.start_ms < ?"
        );
        let owners: BTreeMap<RecordId, Owner> =
            self.db.all(&sql, &params![epoch, span])?.into_iter().collect();
        let held =
            page.held.into_iter().map(|(HoldKey { record, slot, model }, (usage, peaks))| {
                LedgerEntry {
                    record,
                    slot,
                    model,
                    owner: owners.get(&record).cloned().unwrap_or_default(),
                    peaks,
                    usage,
                }
            });
        let outside = page.outside.into_iter().map(|(who, usage)| {
            (
                who.model,
                Owner { uid: who.uid, user: who.user.unwrap_or_default(), ..Owner::default() },
                usage,
            )
        });
        Ok(QuarterHour {
            span,
            held: held.collect(),
            capacity: page.capacity.into_iter().collect(),
            outside: outside.collect(),
        })
    }

    pub(in crate::store) fn quarter(&self, epoch: EpochId, span: Span) -> Result<QuarterHour> {
        let (place, rows) =
            (params![span.start, epoch], format!("u JOIN owner o ON o.id = u.owner WHERE {PAGE}"));
        Ok(QuarterHour {
            span,
            held: self.db.all(
                &format!("SELECT record, slot, model, {OWNER}, {PEAKS}, {SUMS} FROM usage {rows}"),
                &place,
            )?,
            capacity: self
                .db
                .all(&format!("SELECT model, {CAPACITY} FROM capacity WHERE {PAGE}"), &place)?,
            outside: self
                .db
                .all(&format!("SELECT model, {OWNER}, {SUMS} FROM outside {rows}"), &place)?,
        })
    }

    /// What each of a record's holds has in the pages after one.
    pub(in crate::store) fn booked_after(
        &self,
        epoch: EpochId,
        record: RecordId,
        page: UnixMs,
    ) -> Result<BTreeMap<u32, Usage>> {
        let sql = format!(
            "SELECT slot, {} FROM usage WHERE start_ms > ? AND stream = ? AND record = ? GROUP BY slot",
            summed(sum_columns())
        );
        Ok(self.db.all(&sql, &params![page, epoch, record])?.into_iter().collect())
    }

    /// Replaces a page, and moves the sums by day.
    pub(in crate::store) fn put_quarter(
        &self,
        epoch: &NodeEpoch,
        quarter: &QuarterHour,
    ) -> Result<Moves> {
        let start = quarter.span.start;
        let (place, day) = (params![start, epoch.id], self.day(start)?.start);
        let mut node_day: BTreeMap<ModelName, (Capacity, Usage)> = BTreeMap::new();
        let mut owner_day: BTreeMap<(OwnerId, ModelName), Usage> = BTreeMap::new();
        let mut moves = Moves::new();
        let mut count = |(key, owner, peaks, usage): (HoldKey, OwnerId, Peaks, Usage),
                         is_new: bool| {
            let change = if is_new { usage } else { -usage };
            node_day.entry(key.model.clone()).or_default().1 += change;
            *owner_day.entry((owner, key.model)).or_default() += change;
            let sums = &mut moves.entry((key.record, key.slot)).or_default()[usize::from(is_new)];
            sums.0 += usage;
            sums.1 = sums.1.max(peaks);
        };

        let columns = format!("record, slot, model, owner, {PEAKS}, {SUMS}");
        let old =
            self.db.all(&format!("DELETE FROM usage WHERE {PAGE} RETURNING {columns}"), &place)?;
        old.into_iter().for_each(|row| count(row, false));
        let mut rows = Vec::new();
        for entry in &quarter.held {
            let key =
                HoldKey { record: entry.record, slot: entry.slot, model: entry.model.clone() };
            let owner = self.owner(&epoch.cluster, &entry.owner)?;
            rows.extend(params![start, epoch.id, key, owner, entry.peaks, entry.usage]);
            count((key, owner, entry.peaks, entry.usage), true);
        }
        self.db.append("usage", &format!("start_ms, stream, {columns}"), &rows)?;

        let sql = format!("DELETE FROM capacity WHERE {PAGE} RETURNING model, {CAPACITY}");
        for (model, capacity) in self.db.all::<(ModelName, Capacity)>(&sql, &place)? {
            node_day.entry(model).or_default().0 += -capacity;
        }
        for (model, capacity) in &quarter.capacity {
            self.db.add(
                "capacity",
                "start_ms, stream, model",
                CAPACITY,
                &params![start, epoch.id, model, capacity],
            )?;
            node_day.entry(model.clone()).or_default().0 += *capacity;
        }
        self.db.execute(&format!("DELETE FROM outside WHERE {PAGE}"), &place)?;
        for (model, owner, usage) in &quarter.outside {
            let row = params![start, epoch.id, model, self.owner(&epoch.cluster, owner)?, usage];
            self.db.add("outside", "start_ms, stream, model, owner", sum_columns(), &row)?;
        }

        for (model, (capacity, usage)) in
            node_day.into_iter().filter(|(_, change)| *change != Default::default())
        {
            let row = params![day, epoch.id, model, capacity, usage];
            self.db.add(
                "node_day",
                "start_ms, stream, model",
                &format!("{CAPACITY}, {SUMS}"),
                &row,
            )?;
        }
        let changed = owner_day.into_iter().filter(|(_, change)| *change != Usage::default());
        let rows: Vec<Value> =
            changed.flat_map(|((owner, model), usage)| params![day, owner, model, usage]).collect();
        self.db.add("owner_day", "start_ms, owner, model", sum_columns(), &rows)?;
        self.note(Change::Quarter, start)?;
        Ok(moves)
    }

    fn move_hold(
        &self,
        epoch: EpochId,
        record: RecordId,
        slot: u32,
        old: (Usage, Peaks),
        new: (Usage, Peaks),
    ) -> Result<()> {
        let (key, which) = (params![epoch, record, slot], "stream = ? AND record = ? AND slot = ?");
        let Some((mut peaks, mut usage)) = self.db.one::<(Peaks, Usage)>(
            &format!("SELECT {PEAKS}, {SUMS} FROM hold WHERE {which}"),
            &key,
        )?
        else {
            return Ok(());
        };
        usage += -old.0;
        usage += new.0;
        peaks = peaks.max(new.1);
        // A peak cannot be subtracted, so one that was taken back is looked for again.
        if old.1.max(new.1) != new.1 {
            let since = "(SELECT start_ms - 900000 FROM record WHERE stream = ? AND id = ?)";
            let sql = format!(
                "SELECT {} FROM usage WHERE {which} AND start_ms > {since}",
                each(PEAKS, "MAX({})")
            );
            peaks = self
                .db
                .one(&sql, &params![epoch, record, slot, epoch, record])?
                .unwrap_or_default();
        }
        let sql = format!(
            "UPDATE hold SET {} WHERE {which}",
            each(&format!("{PEAKS}, {SUMS}"), "{} = ?")
        );
        self.db.execute(&sql, &[params![peaks, usage], key].concat())
    }

    /// The cached day that holds a moment. A new day gives way to its neighbours.
    pub(in crate::store) fn day(&self, at: UnixMs) -> Result<Span> {
        let known = self
            .known
            .borrow()
            .days
            .range(..=at)
            .next_back()
            .map(|(_, day)| *day)
            .filter(|day| day.contains(at));
        let day = known.map_or_else(|| self.find_day(at), Ok)?;
        self.known.borrow_mut().days.insert(day.start, day);
        Ok(day)
    }

    fn find_day(&self, at: UnixMs) -> Result<Span> {
        let before: Option<Span> = self.db.one(
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? ORDER BY start_ms DESC LIMIT 1",
            &params![at],
        )?;
        if let Some(day) = before.filter(|day| day.contains(at)) {
            return Ok(day);
        }
        let next = self.db.one(
            "SELECT start_ms FROM day WHERE start_ms > ? ORDER BY start_ms LIMIT 1",
            &params![at],
        )?;
        let room =
            Span::new(before.map_or(UnixMs::EPOCH, |day| day.end), next.unwrap_or(UnixMs::NEVER));
        let local = self.zone.days(self.zone.date(at), 1);
        let day = Span::new(
            local.start.min(at).floor(Millis::QUARTER),
            local.end.max(at + Millis(1)).ceil(Millis::QUARTER),
        )
        .within(room);
        self.db.execute("INSERT INTO day (start_ms, end_ms) VALUES (?, ?)", &params![day])?;
        Ok(day)
    }
}
