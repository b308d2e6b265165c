//! The evidence from which a node makes its records. It is kept as JSON in the `track` table.

use anyhow::Result;

use crate::accounting::run_evidence::{Follow, RunEvidence};
use crate::model::{
    Boundary, EpochId, JobState, KnownBy, RawJobId, Record, RecordId, Stamp, UnixMs,
};
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};

impl Store {
    /// The jobs about which Slurm may still have something to say.
    pub fn followed_jobs(&self) -> Result<Vec<RawJobId>> {
        self.db.all("SELECT DISTINCT raw_id FROM track WHERE done_ms = ?", &params![UnixMs::NEVER])
    }

    pub fn evidence_of_job(&self, job: RawJobId) -> Result<Vec<RunEvidence>> {
        let sql = "SELECT id, evidence FROM track WHERE raw_id = ? ORDER BY id";
        let mut tracks = Vec::new();
        for (id, json) in self.db.all::<(RecordId, String)>(sql, &params![job])? {
            tracks.extend(self.parse_evidence(id, &json)?);
        }
        Ok(tracks)
    }

    pub(in crate::store) fn each_evidence(&self, mut visit: impl FnMut(RunEvidence)) -> Result<()> {
        self.db.each(
            "SELECT id, evidence FROM track ORDER BY id",
            &[],
            |(id, json): (RecordId, String)| {
                if let Some(track) = self.parse_evidence(id, &json)? {
                    visit(track);
                }
                Ok(())
            },
        )
    }

    /// Damaged evidence is rebuilt from its record. Ignoring it would record the run a second time.
    fn parse_evidence(&self, id: RecordId, json: &str) -> Result<Option<RunEvidence>> {
        if let Ok(track) = serde_json::from_str(json) {
            return Ok(Some(track));
        }
        let sql = "SELECT MAX(stream) FROM record WHERE id = ?";
        let Some(epoch) = self.db.value::<EpochId>(sql, &params![id])? else {
            return Ok(None);
        };
        Ok(self.record(epoch, id)?.map(|(record, _)| {
            tracing::warn!(
                "the stored evidence of job {} is damaged, so it is rebuilt from the job's record",
                record.job.raw_id
            );
            evidence_from_record(record)
        }))
    }

    /// Stores a run's evidence, and the record that follows from it.
    pub fn put_evidence(&self, epoch: &NodeEpoch, track: &RunEvidence) -> Result<()> {
        let ended = track.end().map_or(track.first_seen.at, |end| end.at);
        let done = if track.follow == Follow::Done { ended } else { UnixMs::NEVER };
        let row = params![track.id, track.job.raw_id, done, serde_json::to_string(track)?];
        self.db.upsert("track", "id", "id, raw_id, done_ms, evidence", &row)?;
        match track.record() {
            Some(record) => self.put_record(epoch, &record, None),
            None => self.remove_record(epoch.id, track.id),
        }
    }
}

fn evidence_from_record(record: Record) -> RunEvidence {
    let stamp = |at: UnixMs| Stamp { at, wall: at };
    let by_hook = |boundary: Boundary| (boundary.by == KnownBy::Hook).then(|| stamp(boundary.at));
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
