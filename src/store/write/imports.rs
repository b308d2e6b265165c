//! Stores the runs that are imported from `sacct`. Each is a row of `run` with no record. It has
//! sums by day, in `import_day`, and nothing in the ledger.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::run_table::{ImportedRun, RunChange};
use crate::accounting::import_matching::{self, ExistingRun, ImportStep, UNKNOWN_RAW_ID};
use crate::accounting::spread;
use crate::model::import::{Import, Imported, ImportedGpus};
use crate::model::replication::Owner;
use crate::model::{Job, JobId, Mib, Millis, OwnerId, RunId, Span, UnixMs, Usage};
use crate::store::Store;
use crate::store::sql::row::{JOB, Where, params, read_columns, sum_columns};

// These settings bound all imported runs, so that a query need not search the table for them.
pub(in crate::store) const MAX_IMPORT_LENGTH: &str = "longest_import_ms";
const IMPORTS_FROM: &str = "imports_from_ms";
const IMPORTS_UNTIL: &str = "imports_until_ms";

read_columns!(ExistingRun {
    id: RunId, cluster: String, job: Job, span: Span, imported_gpus: Option<Vec<ImportedGpus>>,
    cpu_time: Option<Millis>, ram_peak: Option<Mib>,
});

/// What is to be added to `import_day`, by the day's start, the owner and the GPU model.
type DayChanges = BTreeMap<(UnixMs, OwnerId, String), Usage>;

impl Store {
    /// Adds runs, or adds to what an earlier import said of them. Recorded runs keep their figures.
    pub fn import(&self, runs: &[Import]) -> Result<Imported> {
        let clusters: Vec<String> =
            self.db.all("SELECT cluster FROM stream UNION SELECT cluster FROM owner", &[])?;
        ensure!(
            clusters.len() <= 1 || runs.iter().all(|run| run.cluster.is_some()),
            "the runs do not name their cluster, and the database has several ({}): say which \
             this is with --cluster",
            clusters.join(", ")
        );
        let default_cluster = clusters.first().map_or("default", String::as_str);
        let existing = self.runs_with_ids_of(runs.iter().map(|run| &run.job))?;
        let plan = import_matching::plan(runs, &existing, default_cluster, self.zone);

        let mut days = DayChanges::new();
        let mut new_runs = Vec::new();
        for step in &plan.steps {
            match step {
                ImportStep::CompleteRecorded { run, name, state } => {
                    self.change_runs(RunChange::SetNameAndState {
                        run: *run,
                        name,
                        state: *state,
                    })?;
                }
                ImportStep::Store { cluster, run, replaces } => {
                    for old in replaces {
                        self.delete_import(old, &mut days)?;
                    }
                    self.split_by_day(cluster, &run.job, run.span, &run.gpus, |key, usage| {
                        *days.entry(key).or_default() += usage;
                    })?;
                    let usage = run.gpus.iter().map(|gpus| spread::part(gpus, run.span, run.span));
                    new_runs.push(ImportedRun { cluster, run, usage: usage.sum() });
                }
            }
        }
        self.change_runs(RunChange::InsertImported(&new_runs))?;
        self.add_to_import_days(days)?;
        self.widen_import_bounds(&new_runs)?;
        Ok(plan.counts)
    }

    /// Deletes the imported copy of a run that a node has now recorded.
    pub(super) fn replace_import(&self, cluster: &str, job: &Job, span: Span) -> Result<()> {
        let mut days = DayChanges::new();
        for old in self.runs_with_ids_of([job])? {
            if old.is_import_of(cluster, job, span) {
                self.delete_import(&old, &mut days)?;
            }
        }
        self.add_to_import_days(days)
    }

    /// The time from the start of the first imported run to the end of the last.
    pub fn imports_span(&self) -> Result<Option<Span>> {
        Ok(match (self.numeric_setting(IMPORTS_FROM)?, self.numeric_setting(IMPORTS_UNTIL)?) {
            (Some(from), Some(until)) => Some(Span::new(UnixMs(from), UnixMs(until))),
            _ => None,
        })
    }

    /// Takes the runs as they are stored, since one that is joined from pieces is longer than any row.
    fn widen_import_bounds(&self, stored: &[ImportedRun]) -> Result<()> {
        let spans = || stored.iter().map(|stored| stored.run.span);
        let longest =
            spans().map(|span| span.len().0).chain(self.numeric_setting(MAX_IMPORT_LENGTH)?).max();
        let until =
            spans().map(|span| span.end.0).chain(self.numeric_setting(IMPORTS_UNTIL)?).max();
        let from =
            spans().map(|span| span.start.0).chain(self.numeric_setting(IMPORTS_FROM)?).min();
        for (name, value) in
            [(MAX_IMPORT_LENGTH, longest), (IMPORTS_UNTIL, until), (IMPORTS_FROM, from)]
        {
            if let Some(value) = value {
                self.put_setting(name, &value.to_string())?;
            }
        }
        Ok(())
    }

    fn runs_with_ids_of<'a>(
        &self,
        jobs: impl IntoIterator<Item = &'a Job>,
    ) -> Result<Vec<ExistingRun>> {
        let mut raw_ids = Vec::new();
        let mut task_ids = Vec::new();
        for job in jobs {
            if job.raw_id != UNKNOWN_RAW_ID {
                raw_ids.push(job.raw_id);
            }
            task_ids.extend(job.id.filter(|id| !matches!(id, JobId::Plain(_))));
        }
        if raw_ids.is_empty() && task_ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut conditions = Where::default();
        conditions.any_of(&[("raw_id", params![&raw_ids[..]]), ("job_id", params![&task_ids[..]])]);
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, end_ms, imported, cpu_ms, ram_peak_mib \
             FROM run WHERE {}",
            conditions.sql()
        );
        self.db.all(&sql, &conditions.params)
    }

    /// Calls `visit` with each day's part of an imported run.
    fn split_by_day(
        &self,
        cluster: &str,
        job: &Job,
        span: Span,
        all_gpus: &[ImportedGpus],
        mut visit: impl FnMut((UnixMs, OwnerId, String), Usage),
    ) -> Result<()> {
        let owner = self.owner(cluster, &Owner::from(job))?;
        let mut at = span.start;
        while at < span.end {
            let day = self.day(at)?;
            for gpus in all_gpus {
                visit((day.start, owner, gpus.model.clone()), spread::part(gpus, span, day));
            }
            at = day.end;
        }
        Ok(())
    }

    fn delete_import(&self, run: &ExistingRun, days: &mut DayChanges) -> Result<()> {
        let gpus = run.imported_gpus.as_deref().unwrap_or_default();
        self.split_by_day(&run.cluster, &run.job, run.span, gpus, |key, usage| {
            *days.entry(key).or_default() += -usage;
        })?;
        self.change_runs(RunChange::Delete(run.id))?;
        Ok(())
    }

    fn add_to_import_days(&self, days: DayChanges) -> Result<()> {
        let mut rows = Vec::new();
        for ((day, owner, model), change) in days {
            if change != Usage::default() {
                rows.extend(params![day, owner, model, change]);
            }
        }
        self.db.add("import_day", "start_ms, owner, model", sum_columns(), &rows)
    }
}
