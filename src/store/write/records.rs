//! Writes a node's records of runs, and keeps each run's row in step with them.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::accounting::run_evidence::{Follow, RunEvidence};
use crate::model::replication::Owner;
use crate::model::{
    Boundary, ContainerName, EpochId, Hold, Job, JobState, KnownBy, Mib, Millis, OwnerId, Peaks,
    RawJobId, Record, RecordId, RunId, Span, Stamp, UnixMs, Usage,
};
use crate::store::replication::journal::Change;
use crate::store::sql::row::{HOLD, JOB, PEAKS, SUMS, columns, each, params, sum_columns, summed};
use crate::store::{NodeEpoch, Store};

const PART: &str =
    "start_ms, start_by, end_ms, end_by, confirmed_ms, gpus, cpu_ms, ram_peak_mib, containers";

/// A record without its job and its holds.
struct Part {
    start: Boundary,
    end: UnixMs,
    end_by: Option<KnownBy>,
    confirmed: UnixMs,
    gpus: u32,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
    containers: Vec<ContainerName>,
}
columns!(Part { start: Boundary, end: UnixMs, end_by: Option<KnownBy>, confirmed: UnixMs, gpus: u32, cpu_time: Option<Millis>, ram_peak: Option<Mib>, containers: Vec<ContainerName> });

/// What is booked to each hold.
type Booked = Vec<(Peaks, Usage)>;

/// A record with its node, its run's state and its sums.
type Summed = (String, Option<JobState>, Part, Peaks, Usage);

struct Placed {
    run: RunId,
    /// The runs that have lost records to it.
    left: Vec<RunId>,
    /// No other record belongs to it.
    is_alone: bool,
}

fn track_of(record: Record) -> RunEvidence {
    let stamp = |at: UnixMs| Stamp { at, wall: at };
    let by_hook = |edge: Boundary| (edge.by == KnownBy::Hook).then(|| stamp(edge.at));
    let is_settled = record.end.is_some() && record.job.state.is_some_and(JobState::is_final);
    RunEvidence {
        prolog: by_hook(record.start),
        epilog: record.end.and_then(by_hook),
        gone: record.end.map(|end| stamp(end.at)),
        last_active: record.end.map_or(UnixMs::EPOCH, |end| end.at),
        follow: if is_settled { Follow::Done } else { Follow::Controller },
        holds: record.holds,
        containers: record.containers,
        ..RunEvidence::new(record.id, record.job, stamp(record.confirmed))
    }
}

impl Store {
    pub fn last_record_id(&self) -> Result<RecordId> {
        let sql = "SELECT MAX(id) FROM (SELECT MAX(id) AS id FROM track UNION ALL SELECT MAX(id) FROM record) ids";
        Ok(self.db.one::<Option<RecordId>>(sql, &[])?.flatten().unwrap_or_default())
    }

    /// The job ids of which there is more to learn.
    pub fn followed_jobs(&self) -> Result<Vec<RawJobId>> {
        self.db.all("SELECT DISTINCT raw_id FROM track WHERE done_ms = ?", &params![UnixMs::NEVER])
    }

    pub fn tracks(&self, job: RawJobId) -> Result<Vec<RunEvidence>> {
        let sql = "SELECT id, evidence FROM track WHERE raw_id = ? ORDER BY id";
        let mut tracks = Vec::new();
        for (id, json) in self.db.all::<(RecordId, String)>(sql, &params![job])? {
            tracks.extend(self.read_track(id, &json)?);
        }
        Ok(tracks)
    }

    pub(in crate::store) fn each_track(&self, mut visit: impl FnMut(RunEvidence)) -> Result<()> {
        self.db.each(
            "SELECT id, evidence FROM track ORDER BY id",
            &[],
            |(id, json): (RecordId, String)| {
                if let Some(track) = self.read_track(id, &json)? {
                    visit(track);
                }
                Ok(())
            },
        )
    }

    /// Damaged evidence is made again from its record. Taking it for none would record the run twice.
    fn read_track(&self, id: RecordId, json: &str) -> Result<Option<RunEvidence>> {
        if let Ok(track) = serde_json::from_str(json) {
            return Ok(Some(track));
        }
        let sql = "SELECT MAX(stream) FROM record WHERE id = ?";
        let Some(epoch) = self.db.one::<Option<EpochId>>(sql, &params![id])?.flatten() else {
            return Ok(None);
        };
        Ok(self.record(epoch, id)?.map(|(record, _)| {
            tracing::warn!(
                "the stored evidence of job {} is damaged, so its record stands in",
                record.job.raw_id
            );
            track_of(record)
        }))
    }

    /// Stores a track, and the record that follows from it.
    pub fn put_track(&self, epoch: &NodeEpoch, track: &RunEvidence) -> Result<()> {
        let ended = track.end().map_or(track.first_seen.at, |end| end.at);
        let done = if track.follow == Follow::Done { ended } else { UnixMs::NEVER };
        let row = params![track.id, track.job.raw_id, done, serde_json::to_string(track)?];
        self.db.upsert("track", "id", "id, raw_id, done_ms, evidence", &row)?;
        match track.record() {
            Some(record) => self.put_record(epoch, &record, None),
            None => self.remove_record(epoch.id, track.id),
        }
    }

    pub(in crate::store) fn run_of(
        &self,
        epoch: EpochId,
        record: RecordId,
    ) -> Result<Option<RunId>> {
        self.db.one("SELECT run FROM record WHERE stream = ? AND id = ?", &params![epoch, record])
    }

    pub(in crate::store) fn owner(&self, cluster: &str, owner: &Owner) -> Result<OwnerId> {
        let key = (cluster.to_owned(), owner.clone());
        if let Some(id) = self.known.borrow().owners.get(&key) {
            return Ok(*id);
        }
        let row = params![
            owner.uid.map_or(-1, |uid| i64::from(uid.0)),
            owner.user,
            owner.account,
            owner.partition,
            cluster
        ];
        let sql = "SELECT id FROM owner WHERE uid = ? AND user_name = ? AND account = ? AND partition_name = ? AND cluster = ?";
        let add =
            || self.db.insert("owner", "uid, user_name, account, partition_name, cluster", &row);
        let id = self.db.one(sql, &row)?.map_or_else(add, Ok)?;
        self.known.borrow_mut().owners.insert(key, id);
        Ok(id)
    }

    pub(in crate::store) fn record(
        &self,
        epoch: EpochId,
        id: RecordId,
    ) -> Result<Option<(Record, Booked)>> {
        let sql = format!(
            "SELECT {}, {} FROM record r JOIN run j ON j.id = r.run WHERE r.stream = ? AND r.id = ?",
            each(JOB, "j.{}"),
            each(PART, "r.{}")
        );
        let Some((job, part)) = self.db.one::<(Job, Part)>(&sql, &params![epoch, id])? else {
            return Ok(None);
        };
        let (holds, booked) = self.holds(epoch, id)?.into_iter().unzip();
        let Part { start, end, end_by, confirmed, gpus, cpu_time, ram_peak, containers } = part;
        let end = end_by.map(|by| Boundary { at: end, by });
        Ok(Some((
            Record { id, job, start, end, confirmed, holds, gpus, cpu_time, ram_peak, containers },
            booked,
        )))
    }

    pub(in crate::store) fn holds(
        &self,
        epoch: EpochId,
        record: RecordId,
    ) -> Result<Vec<(Hold, (Peaks, Usage))>> {
        let sql = format!(
            "SELECT {HOLD}, {PEAKS}, {SUMS} FROM hold WHERE stream = ? AND record = ? ORDER BY slot"
        );
        self.db.all(&sql, &params![epoch, record])
    }

    /// A collector is told what is `booked`; a node's own ledger moves it.
    pub(in crate::store) fn put_record(
        &self,
        epoch: &NodeEpoch,
        record: &Record,
        booked: Option<&Booked>,
    ) -> Result<()> {
        let Placed { run, left, is_alone } = self.put_run(epoch, record)?;
        let part = Part {
            start: record.start,
            end: record.span().end,
            end_by: record.end.map(|end| end.by),
            confirmed: record.confirmed,
            gpus: record.gpus,
            cpu_time: record.cpu_time,
            ram_peak: record.ram_peak,
            containers: record.containers.clone(),
        };
        let owner = self.owner(&epoch.cluster, &Owner::from(&record.job))?;
        let row = params![epoch.id, record.id, run, owner, record.job.raw_id, part];
        self.db.upsert(
            "record",
            "stream, id",
            &format!("stream, id, run, owner, raw_id, {PART}"),
            &row,
        )?;

        let columns = format!("stream, record, slot, {HOLD}");
        let columns =
            if booked.is_some() { format!("{columns}, {PEAKS}, {SUMS}") } else { columns };
        let mut rows = Vec::new();
        for (slot, hold) in record.holds.iter().enumerate() {
            rows.extend(params![epoch.id, record.id, slot as i64, hold]);
            rows.extend(
                booked
                    .and_then(|all| all.get(slot))
                    .map(|(peaks, usage)| params![peaks, usage])
                    .unwrap_or_default(),
            );
        }
        self.db.upsert("hold", "stream, record, slot", &columns, &rows)?;
        let surplus = params![epoch.id, record.id, record.holds.len() as i64];
        self.db
            .execute("DELETE FROM hold WHERE stream = ? AND record = ? AND slot >= ?", &surplus)?;
        self.note(Change::Record, record.id)?;
        left.into_iter().try_for_each(|run| self.refresh_run(run))?;
        // Most runs have one record, and then all that they need is at hand.
        let Some(booked) = booked.filter(|_| is_alone) else { return self.refresh_run(run) };
        let peaks = booked.iter().fold(Peaks::default(), |peaks, hold| peaks.max(hold.0));
        self.cache_run(
            run,
            &[(
                epoch.node.clone(),
                record.job.state,
                part,
                peaks,
                booked.iter().map(|hold| hold.1).sum(),
            )],
        )
    }

    /// Finds a record's run, or makes one.
    /// Records of one cluster and job id are one run if they have one StartTime or, while that is
    /// unknown, if they overlap.
    fn put_run(&self, epoch: &NodeEpoch, record: &Record) -> Result<Placed> {
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, end_ms, (SELECT COUNT(*) FROM record r WHERE r.run = run.id AND r.stream = ? AND r.id = ?), \
 (SELECT COUNT(*) FROM record r WHERE r.run = run.id AND r.stream <> ?) FROM run WHERE raw_id = ? AND imported IS NULL ORDER BY id"
        );

        let runs: Vec<(RunId, String, Job, Span, bool, bool)> =
            self.db.all(&sql, &params![epoch.id, record.id, epoch.id, record.job.raw_id])?;

        let (mut job, mut joined, mut left) =
            (Job { raw_id: record.job.raw_id, ..Job::default() }, Vec::new(), Vec::new());
        for (id, cluster, known, span, has_it, has_others) in &runs {
            let id = *id;
            let keyed = known.slurm_start.is_some() && record.job.slurm_start.is_some();
            let same = *cluster == epoch.cluster
                && known.may_be(&record.job)
                && (keyed || !span.within(record.span()).is_empty());
            match (has_it, has_others) {
                // The record alone speaks for this run, and may correct itself.
                (true, false) => joined.push(id),
                (_, true) if same => {
                    job.learn(known);
                    joined.push(id);
                }
                (true, true) => left.push(id),
                (false, _) => {}
            }
        }
        job.learn(&record.job);
        let is_alone = !runs.iter().any(|run| run.5 && joined.contains(&run.0));

        let (columns, facts) = (
            format!("cluster, leader_id, {JOB}"),
            params![epoch.cluster, job.shown_id().leader(), job],
        );
        let is_known = runs
            .iter()
            .any(|row| Some(&row.0) == joined.first() && row.1 == epoch.cluster && row.2 == job);
        if !is_known {
            self.replace_import(&epoch.cluster, &job, record.span())?;
        }
        let Some((run, merged)) = joined.split_first() else {
            return Ok(Placed { run: self.db.insert("run", &columns, &facts)?, left, is_alone });
        };
        if !is_known {
            self.db.update("run", &columns, &[facts, params![run]].concat())?;
        }
        for other in merged {
            self.db.execute("UPDATE record SET run = ? WHERE run = ?", &params![run, other])?;
        }
        Ok(Placed { run: *run, left: [&left[..], merged].concat(), is_alone })
    }

    pub(in crate::store) fn remove_record(&self, epoch: EpochId, record: RecordId) -> Result<()> {
        let Some(run) = self.run_of(epoch, record)? else { return Ok(()) };
        self.db
            .execute("DELETE FROM hold WHERE stream = ? AND record = ?", &params![epoch, record])?;
        self.db
            .execute("DELETE FROM record WHERE stream = ? AND id = ?", &params![epoch, record])?;
        self.note(Change::Record, record)?;
        self.refresh_run(run)
    }

    /// Works out a run's cached columns afresh. A run with no record left is removed.
    pub(in crate::store) fn refresh_run(&self, run: RunId) -> Result<()> {
        let sql = format!(
            "SELECT s.node, j.state, {}, {}, {} FROM record r JOIN stream s ON s.id = r.stream JOIN run j ON j.id = r.run \
 LEFT JOIN hold h ON h.stream = r.stream AND h.record = r.id WHERE r.run = ? GROUP BY r.stream, r.id, 1, 2 ORDER BY r.stream",
            each(PART, "r.{}"),
            each(PEAKS, "MAX(h.{})"),
            summed(&each(sum_columns(), "h.{}"))
        );
        self.cache_run(run, &self.db.all(&sql, &params![run])?)
    }

    fn cache_run(&self, run: RunId, rows: &[Summed]) -> Result<()> {
        let parts = || rows.iter().map(|row| &row.2);
        // A node that was wiped has two records. The first knew the start better, and the second
        // counts its processes' time from there too.
        let mut nodes: BTreeMap<&str, (Boundary, u32, Option<Millis>)> = BTreeMap::new();
        for (node, _, part, ..) in rows {
            let (_, gpus, cpu_time) = nodes.entry(node).or_insert((part.start, 0, None));
            (*gpus, *cpu_time) = (part.gpus.max(*gpus), part.cpu_time.max(*cpu_time));
        }
        let start = nodes.values().map(|node| node.0).min_by_key(|edge| edge.at);
        let Some((start, state)) = start.zip(rows.first().map(|row| row.1)) else {
            return self.db.execute("DELETE FROM run WHERE id = ?", &params![run]);
        };
        // Once Slurm has ended the run, a record that is still open is only late.
        let is_over =
            state.is_some_and(JobState::is_final) && parts().any(|part| part.end_by.is_some());
        let is_current = |part: &Part| !is_over || part.end_by.is_some();
        let (end, end_by) = parts()
            .filter(|part| is_current(part))
            .map(|part| (part.end, part.end_by))
            .max()
            .unwrap_or_default();

        let is_recorded = |name: &&str| rows.iter().all(|row| row.0 != *name || is_current(&row.2));
        let recorded: Vec<&str> = nodes.keys().copied().filter(is_recorded).collect();
        let columns = format!(
            "state, start_ms, start_by, end_ms, end_by, recorded_nodes, recorded_gpus, cpu_ms, ram_peak_mib, containers, {PEAKS}, {SUMS}"
        );
        let row = params![
            state.filter(|state| end_by.is_none() || state.is_final()),
            start,
            end,
            end_by,
            recorded.join(","),
            nodes.values().fold(0_u32, |sum, node| sum.saturating_add(node.1)),
            nodes.values().filter_map(|node| node.2).reduce(|sum, time| sum + time),
            parts().filter_map(|part| part.ram_peak).max(),
            parts().flat_map(|part| part.containers.clone()).collect::<Vec<ContainerName>>(),
            rows.iter().fold(Peaks::default(), |peaks, row| peaks.max(row.3)),
            rows.iter().map(|row| row.4).sum::<Usage>(),
            run,
        ];
        self.db.update("run", &columns, &row)
    }
}
