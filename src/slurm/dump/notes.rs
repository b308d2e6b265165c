//! What a dump lacks as a whole, which no single row shows.

use std::collections::{BTreeMap, HashSet};

use super::fields::Fields;
use super::row::RowId;
use super::{DumpRow, cut_advice};
use crate::model::JobId;

/// A run is imported without these values if they are cut.
const OPTIONAL_COLUMNS: [&str; 10] = [
    "JobID",
    "JobName",
    "User",
    "UID",
    "Account",
    "Partition",
    "QOS",
    "NodeList",
    "Timelimit",
    "AdminComment",
];

#[derive(Default)]
pub struct DumpNotes {
    rows: u64,
    bad_rows: u64,
    rows_with_gpus: u64,
    started_without_gpus: u64,
    unknown_shares: u64,
    ambiguous_times: u64,
    /// For each column, the number of runs in which its value is cut.
    cut_values: BTreeMap<&'static str, u64>,
    jobs: HashSet<JobId>,
    /// The jobs that have had steps and no row of their own so far, each with the id of a step.
    lone_steps: BTreeMap<JobId, String>,
}

impl DumpNotes {
    pub(super) fn add_id(&mut self, id: &RowId) {
        match id {
            RowId::Job(ids) => {
                for job in ids.shown.into_iter().chain(ids.raw.map(JobId::Plain)) {
                    self.jobs.insert(job);
                    self.lone_steps.remove(&job);
                }
            }
            RowId::Step { job, text } if !self.jobs.contains(job) => {
                self.lone_steps.entry(*job).or_insert_with(|| (*text).to_owned());
            }
            RowId::Step { .. } | RowId::Pending => {}
        }
    }

    pub(super) fn add_cut_values(&mut self, fields: &Fields) {
        if fields.cut.is_empty() {
            return;
        }
        for name in OPTIONAL_COLUMNS {
            if fields.cut_value(&name.to_ascii_lowercase()).is_some() {
                *self.cut_values.entry(name).or_default() += 1;
            }
        }
    }

    pub(super) fn add_row(&mut self, row: &DumpRow) {
        self.rows += 1;
        match row {
            DumpRow::Run(run) => {
                self.rows_with_gpus += 1;
                self.ambiguous_times += u64::from(run.has_ambiguous_times);
            }
            DumpRow::UnknownShare => {
                self.rows_with_gpus += 1;
                self.unknown_shares += 1;
            }
            DumpRow::NoGpu => self.started_without_gpus += 1,
            DumpRow::Bad(_) => self.bad_rows += 1,
            DumpRow::Step | DumpRow::NotStarted => {}
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.rows == 0 {
            warnings
                .push("there are no rows of jobs: sacct lists only today's without -S".to_owned());
        }
        // A row that could not be read may be the one that seems to be missing.
        if self.bad_rows == 0 {
            warnings.extend(self.lone_steps_warning().or_else(|| self.no_gpus_warning()));
        }
        for (column, runs) in &self.cut_values {
            warnings.push(format!(
                "{column} is cut short in {runs} of the runs, which are imported without it: {}",
                cut_advice(column)
            ));
        }
        if self.ambiguous_times > 0 {
            warnings.push(format!(
                "{} of the runs started or ended in the hour that repeats when the clocks go \
                 back, and got the shortest time that fits: save the dump with the column \
                 ElapsedRaw, and import it again",
                self.ambiguous_times
            ));
        }
        if self.unknown_shares > 0 {
            warnings.push(format!(
                "{} runs on shards are left out: import on a host with the cluster's gres.conf, \
                 which says how many shards make a GPU",
                self.unknown_shares
            ));
        }
        warnings
    }

    fn lone_steps_warning(&self) -> Option<String> {
        let example = self.lone_steps.values().next()?;
        let may_be_decimals = self.lone_steps.values().all(|step| step.ends_with(".0"));
        let spreadsheet_advice = if may_be_decimals {
            ". If a spreadsheet or pandas has turned the ids into decimals, save them as text"
        } else {
            ""
        };
        Some(format!(
            "{} of the jobs are left out, because they have only ids of steps, such as {example}, \
             and no row of their own: save the dump with `sacct -X`{spreadsheet_advice}",
            self.lone_steps.len()
        ))
    }

    fn no_gpus_warning(&self) -> Option<String> {
        (self.rows_with_gpus == 0 && self.started_without_gpus > 0).then(|| {
            "no job has a GPU in AllocTRES: Slurm records them only if AccountingStorageTRES \
             lists gres/gpu"
                .to_owned()
        })
    }
}
