//! Books a node's quarter-hours, and moves the caches by the difference from what was there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::field::{CAPACITY, HOLD, PEAKS, SUMS, columns, each, params};
use super::{Store, Stream};
use crate::accounting::books::{self, Claim, HoldKey, Model, Node, Page};
use crate::model::{
    Capacity, Hold, Job, Millis, OwnerId, Peaks, RawJobId, Recent, RecordId, Span, StreamId,
    UnixMs, Usage,
};

columns!(Claim {
    record: RecordId,
    slot: u32,
    job: RawJobId,
    span: Span,
    confirmed: UnixMs,
    hold: Hold
});
columns!(HoldKey { record: RecordId, slot: u32, model: Model });

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Entry {
    owner: OwnerId,
    peaks: Peaks,
    usage: Usage,
}
columns!(Entry { owner: OwnerId, peaks: Peaks, usage: Usage });

impl Store {
    /// All that bears on a span, or `None` if its samples have expired or are damaged.
    pub(super) fn node(&self, stream: &Stream, span: Span) -> Result<Option<Node>> {
        if span.start < stream.samples_from {
            return Ok(None);
        }
        let series = match self.series(stream.id, span)? {
            Ok(series) => series,
            Err(error) => {
                tracing::warn!("{error:#}; the figures already booked for that hour stand");
                return Ok(None);
            }
        };
        let sql = format!(
            "SELECT r.id, h.slot, r.raw_id, r.start_ms, r.end_ms, r.confirmed_ms, {HOLD} \
             FROM record r JOIN hold h ON h.stream = r.stream AND h.record = r.id \
             WHERE r.stream = ? AND r.end_ms >= ? AND r.start_ms <= ?"
        );
        Ok(Some(Node {
            known: stream.known,
            devices: self.devices(stream.id)?,
            claims: self.db.all(&sql, &params![stream.id, span])?,
            uptime: self.uptime(stream.id, span)?,
            processes: self.processes(stream.id, span)?,
            series,
        }))
    }

    /// Books every quarter-hour that these spans touch, whether or not it was booked before.
    pub fn rebook(&self, stream: &Stream, spans: &[Span]) -> Result<()> {
        let spans =
            spans.iter().map(|span| span.within(stream.known)).filter(|span| !span.is_empty());
        let quarters = spans.flat_map(|span| {
            Span::new(span.start.floor(Millis::QUARTER), span.end).ticks(Millis::QUARTER)
        });
        let quarters: Vec<UnixMs> = quarters.collect::<BTreeSet<UnixMs>>().into_iter().collect();
        let mut changed = BTreeSet::new();
        for hour in quarters.chunk_by(|a, b| a.floor(Millis::HOUR) == b.floor(Millis::HOUR)) {
            let span = Span::new(hour[0], hour[hour.len() - 1] + Millis::QUARTER);
            let Some(node) = self.node(stream, span)? else { continue };
            for start in hour {
                let page = books::book(&node, Span::new(*start, *start + Millis::QUARTER));
                self.put_page(stream, *start, &page, &mut changed)?;
            }
        }
        for record in changed {
            self.run_of(stream.id, record)?.map(|run| self.refresh_run(run)).transpose()?;
        }
        Ok(())
    }

    /// How each run that is still open did in the last `time` of what is booked.
    pub fn recent(&self, stream: &Stream, time: Millis) -> Result<Vec<Recent>> {
        let span = Span::new(stream.known.end - time, stream.known.end);
        let node = self.node(stream, span)?.unwrap_or_default();
        let mut runs: BTreeMap<RawJobId, Recent> = BTreeMap::new();
        for (key, (usage, peaks)) in books::book(&node, span).held {
            if let Some(claim) = node
                .claims
                .iter()
                .find(|claim| claim.record == key.record && claim.span.end == UnixMs::NEVER)
            {
                let run = runs.entry(claim.job).or_insert(Recent {
                    raw_id: claim.job,
                    usage: Usage::default(),
                    peaks,
                });
                run.usage += usage;
                run.peaks = run.peaks.max(peaks);
            }
        }
        Ok(runs.into_values().collect())
    }

    fn put_page(
        &self,
        stream: &Stream,
        start: UnixMs,
        page: &Page,
        changed: &mut BTreeSet<RecordId>,
    ) -> Result<()> {
        let (place, day) = (params![start, stream.id], self.day(start)?);
        let clear = |table: &str| {
            self.db
                .execute(&format!("DELETE FROM {table} WHERE start_ms = ? AND stream = ?"), &place)
        };
        let mut node_day: BTreeMap<Model, (Capacity, Usage)> = BTreeMap::new();
        let mut owner_day: BTreeMap<(OwnerId, Model), Usage> = BTreeMap::new();
        // What each hold's rows summed to before, and do now.
        let mut holds: BTreeMap<(RecordId, u32), [(Usage, Peaks); 2]> = BTreeMap::new();
        let mut count = |key: &HoldKey, entry: Entry, is_new: bool| {
            let change = if is_new { entry.usage } else { -entry.usage };
            node_day.entry(key.model.clone()).or_default().1 += change;
            *owner_day.entry((entry.owner, key.model.clone())).or_default() += change;
            let (usage, peaks) =
                &mut holds.entry((key.record, key.slot)).or_default()[usize::from(is_new)];
            *usage += entry.usage;
            *peaks = peaks.max(entry.peaks);
        };

        let columns = format!("record, slot, model, owner, {PEAKS}, {SUMS}");
        let sql = format!("SELECT {columns} FROM usage WHERE start_ms = ? AND stream = ?");
        self.db
            .all::<(HoldKey, Entry)>(&sql, &place)?
            .iter()
            .for_each(|(key, entry)| count(key, *entry, false));
        clear("usage")?;
        for (key, (usage, peaks)) in &page.held {
            let owner = self.db.one(
                "SELECT owner FROM record WHERE stream = ? AND id = ?",
                &params![stream.id, key.record],
            )?;
            let entry = Entry { owner: owner.unwrap_or_default(), peaks: *peaks, usage: *usage };
            let row = params![start, stream.id, key, entry];
            self.db.upsert(
                "usage",
                "start_ms, stream, record, slot, model",
                &format!("start_ms, stream, {columns}"),
                &row,
            )?;
            count(key, entry, true);
        }

        let sql =
            format!("SELECT model, {CAPACITY} FROM capacity WHERE start_ms = ? AND stream = ?");
        for (model, capacity) in self.db.all::<(Model, Capacity)>(&sql, &place)? {
            node_day.entry(model).or_default().0 += -capacity;
        }
        clear("capacity")?;
        for (model, capacity) in &page.capacity {
            self.db.add(
                "capacity",
                "start_ms, stream, model",
                CAPACITY,
                &params![start, stream.id, model, capacity],
            )?;
            node_day.entry(model.clone()).or_default().0 += *capacity;
        }
        clear("outside")?;
        for (who, usage) in &page.outside {
            let owner = self.owner(
                &stream.cluster,
                &Job { uid: who.uid, user: who.user.clone(), ..Job::default() },
            )?;
            self.db.add(
                "outside",
                "start_ms, stream, model, owner",
                SUMS,
                &params![start, stream.id, who.model, owner, usage],
            )?;
        }

        for (model, (capacity, usage)) in
            node_day.into_iter().filter(|(_, change)| *change != Default::default())
        {
            let row = params![day, stream.id, model, capacity, usage];
            self.db.add(
                "node_day",
                "start_ms, stream, model",
                &format!("{CAPACITY}, {SUMS}"),
                &row,
            )?;
        }
        for ((owner, model), usage) in
            owner_day.into_iter().filter(|(_, change)| *change != Usage::default())
        {
            self.db.add(
                "owner_day",
                "start_ms, owner, model",
                SUMS,
                &params![day, owner, model, usage],
            )?;
        }
        for ((record, slot), [old, new]) in holds.into_iter().filter(|(_, [old, new])| old != new) {
            self.move_hold(stream.id, record, slot, old, new)?;
            changed.insert(record);
        }
        Ok(())
    }

    fn move_hold(
        &self,
        stream: StreamId,
        record: RecordId,
        slot: u32,
        old: (Usage, Peaks),
        new: (Usage, Peaks),
    ) -> Result<()> {
        let (key, which) =
            (params![stream, record, slot], "stream = ? AND record = ? AND slot = ?");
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
                .one(&sql, &params![stream, record, slot, stream, record])?
                .unwrap_or_default();
        }
        let sql = format!(
            "UPDATE hold SET {} WHERE {which}",
            each(&format!("{PEAKS}, {SUMS}"), "{} = ?")
        );
        self.db.execute(&sql, &[params![peaks, usage], key].concat()).map(drop)
    }

    /// The start of the cached day that holds a moment. A new day gives way to its neighbours.
    fn day(&self, at: UnixMs) -> Result<UnixMs> {
        let before: Option<Span> = self.db.one(
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? ORDER BY start_ms DESC LIMIT 1",
            &params![at],
        )?;
        if let Some(day) = before.filter(|day| day.contains(at)) {
            return Ok(day.start);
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
        Ok(day.start)
    }
}
