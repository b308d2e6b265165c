//! Writes a node's records of runs, and keeps each run's row in step with them.

use anyhow::{Context, Result};

use super::field::{HOLD, JOB, PEAKS, SUMS, columns, each, params, summed};
use super::{Store, Stream};
use crate::accounting::track::{Follow, Track};
use crate::model::{
    Edge, Job, KnownBy, Mib, Millis, OwnerId, Peaks, RawJobId, Record, RecordId, RunId, StreamId,
    UnixMs, Usage,
};

/// What a run's row takes from each of its records.
struct Part {
    node: String,
    start: Edge,
    end: UnixMs,
    end_by: Option<KnownBy>,
    gpus: u32,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
}
columns!(Part { node: String, start: Edge, end: UnixMs, end_by: Option<KnownBy>, gpus: u32, cpu_time: Option<Millis>, ram_peak: Option<Mib> });

impl Store {
    pub fn last_record_id(&self) -> Result<RecordId> {
        let sql = "SELECT MAX(id) FROM (SELECT MAX(id) AS id FROM track UNION ALL SELECT MAX(id) FROM record WHERE stream = 1) ids";
        Ok(self.db.one::<Option<RecordId>>(sql, &[])?.flatten().unwrap_or_default())
    }

    /// The job ids of which there is more to learn.
    pub fn followed_jobs(&self) -> Result<Vec<RawJobId>> {
        self.db.all("SELECT DISTINCT raw_id FROM track WHERE done_ms = ?", &params![UnixMs::NEVER])
    }

    pub fn tracks(&self, job: RawJobId) -> Result<Vec<Track>> {
        let rows: Vec<String> = self
            .db
            .all("SELECT evidence FROM track WHERE raw_id = ? ORDER BY id", &params![job])?;
        let read = |json: &String| {
            serde_json::from_str(json)
                .with_context(|| format!("the stored evidence of job {job} is damaged"))
        };
        rows.iter().map(read).collect()
    }

    /// Stores a track, and the record that follows from it.
    pub fn put_track(&self, stream: &Stream, track: &Track) -> Result<()> {
        let ended = track.end().map_or(track.first_seen.at, |end| end.at);
        let done = if track.follow == Follow::Done { ended } else { UnixMs::NEVER };
        let row = params![track.id, track.job.raw_id, done, serde_json::to_string(track)?];
        self.db.upsert("track", "id", "id, raw_id, done_ms, evidence", &row)?;
        match track.record() {
            Some(record) => self.put_record(stream, &record),
            None => self.remove_record(stream.id, track.id),
        }
    }

    pub(super) fn run_of(&self, stream: StreamId, record: RecordId) -> Result<Option<RunId>> {
        self.db.one("SELECT run FROM record WHERE stream = ? AND id = ?", &params![stream, record])
    }

    pub(super) fn owner(&self, cluster: &str, job: &Job) -> Result<OwnerId> {
        let [user, account, partition] = [&job.user, &job.account, &job.partition]
            .map(|name| name.as_deref().unwrap_or_default());
        let key =
            params![job.uid.map_or(-1, |uid| i64::from(uid.0)), user, account, partition, cluster];
        let sql = "SELECT id FROM owner WHERE uid = ? AND user_name = ? AND account = ? AND partition_name = ? AND cluster = ?";
        self.db.one(sql, &key)?.map_or_else(
            || self.db.insert("owner", "uid, user_name, account, partition_name, cluster", &key),
            Ok,
        )
    }

    pub(super) fn put_record(&self, stream: &Stream, record: &Record) -> Result<()> {
        let columns = format!("cluster, leader_id, {JOB}");
        let facts = params![stream.cluster, record.job.shown_id().leader(), record.job];
        let run = match self.run_of(stream.id, record.id)? {
            Some(run) => {
                self.db.execute(
                    &format!("UPDATE run SET {} WHERE id = ?", each(&columns, "{} = ?")),
                    &[facts, params![run]].concat(),
                )?;
                run
            }
            None => self.db.insert("run", &columns, &facts)?,
        };
        let columns = "stream, id, run, owner, raw_id, start_ms, start_by, end_ms, end_by, confirmed_ms, gpus, cpu_ms, ram_peak_mib";
        let row = params![
            stream.id,
            record.id,
            run,
            self.owner(&stream.cluster, &record.job)?,
            record.job.raw_id,
            record.start,
            record.span().end,
            record.end.map(|end| end.by),
            record.confirmed,
            record.gpus,
            record.cpu_time,
            record.ram_peak,
        ];
        self.db.upsert("record", "stream, id", columns, &row)?;
        for (hold, slot) in record.holds.iter().zip(0_u32..) {
            let row = params![stream.id, record.id, slot, hold];
            self.db.upsert(
                "hold",
                "stream, record, slot",
                &format!("stream, record, slot, {HOLD}"),
                &row,
            )?;
        }
        let surplus = params![stream.id, record.id, record.holds.len() as i64];
        self.db
            .execute("DELETE FROM hold WHERE stream = ? AND record = ? AND slot >= ?", &surplus)?;
        self.refresh_run(run)
    }

    fn remove_record(&self, stream: StreamId, record: RecordId) -> Result<()> {
        let Some(run) = self.run_of(stream, record)? else { return Ok(()) };
        self.db.execute(
            "DELETE FROM hold WHERE stream = ? AND record = ?",
            &params![stream, record],
        )?;
        self.db
            .execute("DELETE FROM record WHERE stream = ? AND id = ?", &params![stream, record])?;
        self.refresh_run(run)
    }

    /// Works out a run's cached columns afresh. A run with no record left is removed.
    pub(super) fn refresh_run(&self, run: RunId) -> Result<()> {
        let sql = "SELECT s.node, r.start_ms, r.start_by, r.end_ms, r.end_by, r.gpus, r.cpu_ms, r.ram_peak_mib \
            FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = ? ORDER BY s.node";
        let parts: Vec<Part> = self.db.all(sql, &params![run])?;
        let (Some(first), Some(last)) = (
            parts.iter().min_by_key(|part| part.start.at),
            parts.iter().max_by_key(|part| part.end),
        ) else {
            return self.db.execute("DELETE FROM run WHERE id = ?", &params![run]).map(drop);
        };
        let sql = format!(
            "SELECT {}, {} FROM record r JOIN hold h ON h.stream = r.stream AND h.record = r.id WHERE r.run = ?",
            each(PEAKS, "MAX({})"),
            summed(SUMS)
        );
        let (peaks, usage): (Peaks, Usage) = self.db.one(&sql, &params![run])?.unwrap_or_default();
        let mut nodes: Vec<&str> = parts.iter().map(|part| part.node.as_str()).collect();
        nodes.dedup();
        let columns = format!(
            "start_ms, start_by, end_ms, end_by, recorded_nodes, recorded_gpus, cpu_ms, ram_peak_mib, {PEAKS}, {SUMS}"
        );
        let row = params![
            first.start,
            last.end,
            last.end_by,
            nodes.join(","),
            parts.iter().map(|part| part.gpus).sum::<u32>(),
            parts.iter().filter_map(|part| part.cpu_time).reduce(|sum, time| sum + time),
            parts.iter().filter_map(|part| part.ram_peak).max(),
            peaks,
            usage,
            run,
        ];
        self.db
            .execute(&format!("UPDATE run SET {} WHERE id = ?", each(&columns, "{} = ?")), &row)
            .map(drop)
    }
}
