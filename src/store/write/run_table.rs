//! The only code that inserts, updates or deletes rows of the `run` table. A cache that is derived
//! from runs can therefore be kept up to date here.
//!
//! `admin::copy` is no exception to that: it copies a whole store, with all its caches.

use anyhow::Result;

use crate::accounting::run_merging::RunTotals;
use crate::model::import::Import;
use crate::model::{Job, JobState, KnownBy, Peaks, RunId, UnixMs, Usage};
use crate::store::Store;
use crate::store::sql::row::{JOB, PEAKS, SUMS, Value, params};

pub(super) enum RunChange<'a> {
    /// Adds a run for a node's record. `SetTotals` must follow in the same transaction.
    InsertRecorded {
        cluster: &'a str,
        job: &'a Job,
    },
    /// Adds many imported runs with few statements. They get their ids in this order.
    InsertImported(&'a [ImportedRun<'a>]),
    SetJob {
        run: RunId,
        cluster: &'a str,
        job: &'a Job,
    },
    SetNameAndState {
        run: RunId,
        name: &'a Option<String>,
        state: Option<JobState>,
    },
    SetTotals {
        run: RunId,
        totals: &'a RunTotals,
    },
    Delete(RunId),
}

pub(super) struct ImportedRun<'a> {
    pub cluster: &'a str,
    pub run: &'a Import,
    pub usage: Usage,
}

impl Store {
    /// Returns the new run's id for `InsertRecorded`, and `None` for every other change.
    pub(super) fn change_runs(&self, change: RunChange) -> Result<Option<RunId>> {
        match change {
            RunChange::InsertRecorded { cluster, job } => {
                return self.db.insert("run", &job_columns(), &job_values(cluster, job)).map(Some);
            }
            RunChange::InsertImported(runs) => {
                let columns = format!(
                    "{}, start_ms, end_ms, start_by, end_by, recorded_nodes, cpu_ms, \
                     ram_peak_mib, {PEAKS}, {SUMS}, imported",
                    job_columns()
                );
                let mut values = Vec::new();
                for run in runs {
                    values.extend(job_values(run.cluster, &run.run.job));
                    values.extend(import_values(run.run, run.usage)?);
                }
                self.db.append("run", &columns, &values)?;
            }
            RunChange::SetJob { run, cluster, job } => {
                let mut values = job_values(cluster, job);
                values.extend(params![run]);
                self.db.update("run", &job_columns(), &values)?;
            }
            RunChange::SetNameAndState { run, name, state } => {
                self.db.update("run", "name, state", &params![name, state, run])?;
            }
            RunChange::SetTotals { run, totals } => {
                let columns = format!(
                    "state, start_ms, start_by, end_ms, end_by, recorded_nodes, recorded_gpus, \
                     cpu_ms, ram_peak_mib, containers, {PEAKS}, {SUMS}"
                );
                let values = params![
                    totals.state,
                    totals.start,
                    totals.end,
                    totals.end_by,
                    totals.recorded_nodes.join(","),
                    totals.gpus,
                    totals.cpu_time,
                    totals.ram_peak,
                    totals.containers,
                    totals.peaks,
                    totals.usage,
                    run,
                ];
                self.db.update("run", &columns, &values)?;
            }
            RunChange::Delete(run) => {
                self.delete_stalls(run, UnixMs::EPOCH)?;
                self.db.execute("DELETE FROM run WHERE id = ?", &params![run])?;
            }
        }
        Ok(None)
    }
}

fn job_columns() -> String {
    format!("cluster, leader_id, {JOB}")
}

fn job_values(cluster: &str, job: &Job) -> Vec<Value> {
    params![cluster, job.shown_id().leader(), job]
}

fn import_values(run: &Import, usage: Usage) -> Result<Vec<Value>> {
    let mut nodes: Vec<&str> = run.gpus.iter().map(|gpus| gpus.node.as_str()).collect();
    nodes.retain(|node| !node.is_empty());
    nodes.sort_unstable();
    nodes.dedup();
    let start_by = KnownBy::Slurm;
    let end_by = if run.job.slurm_end.is_some() { KnownBy::Slurm } else { KnownBy::LastSeen };
    let memory = run.gpus.iter().filter_map(|gpus| gpus.memory_peak).max();
    Ok(params![
        run.span,
        start_by,
        end_by,
        nodes.join(","),
        run.cpu_time,
        run.ram_peak,
        Peaks { memory, temperature: None },
        usage,
        serde_json::to_string(&run.gpus)?,
    ])
}
