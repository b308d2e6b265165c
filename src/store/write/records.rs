//! Writes a node's records of runs, and keeps each run's row in step with them.

use anyhow::{Context, Result};

use super::run_table::RunChange;
use crate::accounting::run_merging::{
    self, CandidateRun, RecordFacts, RecordTotals, RunAssignment,
};
use crate::model::replication::Owner;
use crate::model::{
    Boundary, ContainerName, EpochId, Hold, Job, JobState, KnownBy, Mib, Millis, OwnerId, Peaks,
    Record, RecordId, RunId, Span, UnixMs, Usage,
};
use crate::store::replication::journal::Change;
use crate::store::sql::row::{
    HOLD, JOB, PEAKS, SUMS, columns, map_columns, params, sum_columns, summed,
};
use crate::store::{NodeEpoch, Store};

const RECORD_FACTS: &str =
    "start_ms, start_by, end_ms, end_by, confirmed_ms, gpus, cpu_ms, ram_peak_mib, containers";

columns!(RecordFacts {
    start: Boundary, end: UnixMs, end_by: Option<KnownBy>, confirmed: UnixMs, gpus: u32,
    cpu_time: Option<Millis>, ram_peak: Option<Mib>, containers: Vec<ContainerName>,
});
columns!(RecordTotals {
    node: String, run_state: Option<JobState>, facts: RecordFacts, peaks: Peaks, usage: Usage,
});
columns!(CandidateRun {
    id: RunId,
    cluster: String,
    job: Job,
    span: Span,
    has_this_record: bool,
    has_other_epochs: bool,
});

/// The totals of each of a record's holds, in the order of the holds.
type HoldTotals = Vec<(Peaks, Usage)>;

impl Store {
    pub fn last_record_id(&self) -> Result<RecordId> {
        let sql = "SELECT MAX(id) FROM (SELECT MAX(id) AS id FROM track UNION ALL SELECT MAX(id) \
            FROM record) ids";
        Ok(self.db.value::<RecordId>(sql, &[])?.unwrap_or_default())
    }

    pub(in crate::store) fn run_of(
        &self,
        epoch: EpochId,
        record: RecordId,
    ) -> Result<Option<RunId>> {
        self.db.one("SELECT run FROM record WHERE stream = ? AND id = ?", &params![epoch, record])
    }

    /// Returns the id of an owner, which is added if it is new.
    pub(in crate::store) fn owner(&self, cluster: &str, owner: &Owner) -> Result<OwnerId> {
        let key = (cluster.to_owned(), owner.clone());
        if let Some(id) = self.cache.borrow().owners.get(&key) {
            return Ok(*id);
        }
        let row = params![
            owner.uid.map_or(-1, |uid| i64::from(uid.0)),
            owner.user,
            owner.account,
            owner.partition,
            owner.qos,
            owner.gpu_type,
            cluster
        ];
        let sql = "SELECT id FROM owner WHERE uid = ? AND user_name = ? AND account = ? \
            AND partition_name = ? AND qos = ? AND gpu_type = ? AND cluster = ?";
        let id = match self.db.one(sql, &row)? {
            Some(id) => id,
            None => {
                let columns = "uid, user_name, account, partition_name, qos, gpu_type, cluster";
                self.db.insert("owner", columns, &row)?
            }
        };
        self.cache.borrow_mut().owners.insert(key, id);
        Ok(id)
    }

    pub(in crate::store) fn record(
        &self,
        epoch: EpochId,
        id: RecordId,
    ) -> Result<Option<(Record, HoldTotals)>> {
        let sql = format!(
            "SELECT {}, {} FROM record r JOIN run j ON j.id = r.run WHERE r.stream = ? \
             AND r.id = ?",
            map_columns(JOB, "j.{}"),
            map_columns(RECORD_FACTS, "r.{}")
        );
        let Some((job, facts)) = self.db.one::<(Job, RecordFacts)>(&sql, &params![epoch, id])?
        else {
            return Ok(None);
        };
        let (holds, totals) = self.holds(epoch, id)?.into_iter().unzip();
        let RecordFacts { start, end, end_by, confirmed, gpus, cpu_time, ram_peak, containers } =
            facts;
        let end = end_by.map(|by| Boundary { at: end, by });
        let record =
            Record { id, job, start, end, confirmed, holds, gpus, cpu_time, ram_peak, containers };
        Ok(Some((record, totals)))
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

    /// Stores a record and updates its run. A collector passes the `totals` that the node sent.
    /// A node passes `None`, since its own ledger keeps the holds' totals up to date.
    pub(in crate::store) fn put_record(
        &self,
        epoch: &NodeEpoch,
        record: &Record,
        totals: Option<&HoldTotals>,
    ) -> Result<()> {
        let candidates = self.candidate_runs(epoch.id, record)?;
        let assignment =
            run_merging::assign(&epoch.cluster, &record.job, record.span(), &candidates);
        let run = self.put_assigned_run(&epoch.cluster, record.span(), &assignment)?;

        let facts = RecordFacts::from(record);
        let owner = self.owner(&epoch.cluster, &Owner::from(&record.job))?;
        let columns = format!("stream, id, run, owner, raw_id, {RECORD_FACTS}");
        let row = params![epoch.id, record.id, run, owner, record.job.raw_id, facts];
        self.db.upsert("record", "stream, id", &columns, &row)?;
        self.put_holds(epoch.id, record, totals)?;
        self.note_change(Change::Record, record.id)?;

        for other in assignment.abandoned.iter().chain(&assignment.absorbed) {
            self.refresh_run(*other)?;
        }
        match totals {
            // Most runs have one record, and then there is no need to read it back.
            Some(totals) if assignment.is_only_record => {
                let only_record = RecordTotals {
                    node: epoch.node.clone(),
                    run_state: record.job.state,
                    facts,
                    peaks: totals.iter().fold(Peaks::default(), |max, (peaks, _)| max.max(*peaks)),
                    usage: totals.iter().map(|(_, usage)| *usage).sum(),
                };
                self.put_run_totals(run, &[only_record])
            }
            _ => self.refresh_run(run),
        }
    }

    fn candidate_runs(&self, epoch: EpochId, record: &Record) -> Result<Vec<CandidateRun>> {
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, end_ms, \
             (SELECT COUNT(*) FROM record r WHERE r.run = run.id AND r.stream = ? AND r.id = ?), \
             (SELECT COUNT(*) FROM record r WHERE r.run = run.id AND r.stream <> ?) \
             FROM run WHERE raw_id = ? AND imported IS NULL ORDER BY id"
        );
        self.db.all(&sql, &params![epoch, record.id, epoch, record.job.raw_id])
    }

    /// Makes or updates the run that a record with this span was assigned to, and returns its id.
    fn put_assigned_run(
        &self,
        cluster: &str,
        span: Span,
        assignment: &RunAssignment,
    ) -> Result<RunId> {
        let job = &assignment.job;
        if !assignment.is_job_stored {
            self.replace_import(cluster, job, span)?;
        }
        let Some(run) = assignment.run else {
            let new_run = self.change_runs(RunChange::InsertRecorded { cluster, job })?;
            return new_run.context("the database gave no id for a new run");
        };
        if !assignment.is_job_stored {
            self.change_runs(RunChange::SetJob { run, cluster, job })?;
        }
        for absorbed in &assignment.absorbed {
            self.db.execute("UPDATE record SET run = ? WHERE run = ?", &params![run, absorbed])?;
        }
        Ok(run)
    }

    fn put_holds(
        &self,
        epoch: EpochId,
        record: &Record,
        totals: Option<&HoldTotals>,
    ) -> Result<()> {
        let columns = match totals {
            Some(_) => format!("stream, record, slot, {HOLD}, {PEAKS}, {SUMS}"),
            None => format!("stream, record, slot, {HOLD}"),
        };
        let mut rows = Vec::new();
        for (slot, hold) in record.holds.iter().enumerate() {
            rows.extend(params![epoch, record.id, slot as i64, hold]);
            if let Some((peaks, usage)) = totals.and_then(|totals| totals.get(slot)) {
                rows.extend(params![peaks, usage]);
            }
        }
        self.db.upsert("hold", "stream, record, slot", &columns, &rows)?;
        // An earlier version of the record may have had more holds.
        let sql = "DELETE FROM hold WHERE stream = ? AND record = ? AND slot >= ?";
        self.db.execute(sql, &params![epoch, record.id, record.holds.len() as i64])
    }

    pub(in crate::store) fn remove_record(&self, epoch: EpochId, record: RecordId) -> Result<()> {
        let Some(run) = self.run_of(epoch, record)? else { return Ok(()) };
        self.db
            .execute("DELETE FROM hold WHERE stream = ? AND record = ?", &params![epoch, record])?;
        self.db
            .execute("DELETE FROM record WHERE stream = ? AND id = ?", &params![epoch, record])?;
        self.note_change(Change::Record, record)?;
        self.refresh_run(run)
    }

    /// Recomputes a run's totals from its records. A run with no record left is removed.
    pub(in crate::store) fn refresh_run(&self, run: RunId) -> Result<()> {
        let sql = format!(
            "SELECT s.node, j.state, {}, {}, {} FROM record r JOIN stream s ON s.id = r.stream \
             JOIN run j ON j.id = r.run \
             LEFT JOIN hold h ON h.stream = r.stream AND h.record = r.id WHERE r.run = ? \
             GROUP BY r.stream, r.id, 1, 2 ORDER BY r.stream",
            map_columns(RECORD_FACTS, "r.{}"),
            map_columns(PEAKS, "MAX(h.{})"),
            summed(&map_columns(sum_columns(), "h.{}"))
        );
        self.put_run_totals(run, &self.db.all(&sql, &params![run])?)
    }

    fn put_run_totals(&self, run: RunId, records: &[RecordTotals]) -> Result<()> {
        match run_merging::sum_records(records) {
            Some(totals) => self.change_runs(RunChange::SetTotals { run, totals: &totals })?,
            None => self.change_runs(RunChange::Delete(run))?,
        };
        Ok(())
    }
}
