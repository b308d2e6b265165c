//! Writes a node's faults, and the admins' acknowledgements of problems.

use anyhow::Result;

use crate::accounting::redating::Redating;
use crate::model::fault::Fault;
use crate::model::health::{Acknowledgement, ProblemId};
use crate::model::{EpochId, UnixMs};
use crate::store::Store;
use crate::store::replication::journal::Change;
use crate::store::sql::row::{FromRow, Row, columns, params};

const ACKNOWLEDGEMENT: &str = "problem, occurrences, at_ms, note";

columns!(Acknowledgement { id: ProblemId, occurrences: i64, at: UnixMs, note: Option<String> });

impl FromRow for Fault {
    fn take(row: &mut Row) -> Result<Self> {
        Ok(serde_json::from_str(&<String as FromRow>::take(row)?)?)
    }
}

impl Store {
    pub fn put_fault(&self, epoch: EpochId, fault: &Fault) -> Result<()> {
        self.note_change(Change::Fault, fault.id)?;
        let row = params![epoch, fault.id, fault.span, fault.xid, serde_json::to_string(fault)?];
        self.db.upsert("fault", "stream, id", "stream, id, start_ms, end_ms, xid, content", &row)
    }

    pub(in crate::store) fn fault(&self, epoch: EpochId, id: ProblemId) -> Result<Option<Fault>> {
        self.db.one("SELECT content FROM fault WHERE stream = ? AND id = ?", &params![epoch, id])
    }

    pub fn open_faults(&self, epoch: EpochId) -> Result<Vec<Fault>> {
        self.faults_after(epoch, UnixMs::NEVER)
    }

    fn faults_after(&self, epoch: EpochId, from: UnixMs) -> Result<Vec<Fault>> {
        let sql = "SELECT content FROM fault WHERE end_ms >= ? AND stream = ? ORDER BY start_ms";
        self.db.all(sql, &params![from, epoch])
    }

    /// A fault keeps its id, so its new dates replace the old ones on the collector too.
    pub(in crate::store) fn redate_faults(
        &self,
        epoch: EpochId,
        redating: &Redating,
    ) -> Result<()> {
        for old in self.faults_after(epoch, redating.earliest())? {
            let span = redating.span(old.span);
            let last_occurred = redating.instant(old.last_occurred);
            self.put_fault(epoch, &Fault { span, last_occurred, ..old })?;
        }
        for old in self.acknowledgements()? {
            self.put_acknowledgement(&Acknowledgement { at: redating.instant(old.at), ..old })?;
        }
        Ok(())
    }

    pub fn put_acknowledgement(&self, acknowledgement: &Acknowledgement) -> Result<()> {
        self.db.upsert("acknowledgement", "problem", ACKNOWLEDGEMENT, &params![acknowledgement])
    }

    pub fn acknowledgements(&self) -> Result<Vec<Acknowledgement>> {
        self.db.all(&format!("SELECT {ACKNOWLEDGEMENT} FROM acknowledgement"), &[])
    }

    /// Returns how many occurrences of each of a node's open faults are acknowledged here.
    pub(in crate::store) fn acknowledged_faults(
        &self,
        epoch: EpochId,
    ) -> Result<Vec<(ProblemId, i64)>> {
        let sql = "SELECT a.problem, a.occurrences FROM fault f \
            JOIN acknowledgement a ON a.problem = f.id WHERE f.end_ms = ? AND f.stream = ?";
        self.db.all(sql, &params![UnixMs::NEVER, epoch])
    }
}
