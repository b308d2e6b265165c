//! Decides which stored run each imported run is, and what an import must therefore change.
//!
//! The same run can arrive again in a later dump, in a dump with fewer fields, under another name
//! of its cluster, or with its times read in another time zone. It must count only once.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use crate::model::import::{Import, Imported, ImportedGpus};
use crate::model::{Job, JobId, JobState, Mib, Millis, RawJobId, RunId, Span, UnixMs};

/// A dump may give only an array task's own id, and then the raw id is 0.
pub const UNKNOWN_RAW_ID: RawJobId = RawJobId(0);
/// No two time zones are further apart than this.
const MAX_ZONE_SHIFT: Millis = Millis(26 * Millis::HOUR.0);

/// A stored run that has the job id of a run which is being imported or recorded.
#[derive(Clone, Debug, PartialEq)]
pub struct ExistingRun {
    pub id: RunId,
    pub cluster: String,
    pub job: Job,
    pub span: Span,
    /// This is `None` for a run that a daemon recorded.
    pub imported_gpus: Option<Vec<ImportedGpus>>,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

#[derive(Debug, Default)]
pub struct ImportPlan<'a> {
    pub counts: Imported,
    /// The steps are in the reverse order of the dump's rows.
    pub steps: Vec<ImportStep<'a>>,
}

#[derive(Debug, PartialEq)]
pub enum ImportStep<'a> {
    /// Give a recorded run the name and the final state that its node never learnt.
    CompleteRecorded { run: RunId, name: Option<String>, state: Option<JobState> },
    /// Store an imported run in place of its earlier imports, if it has any.
    Store { cluster: &'a str, run: Box<Cow<'a, Import>>, replaces: Vec<&'a ExistingRun> },
}

/// Works out what to write. `existing` must hold every stored run with a job id of `runs`.
pub fn plan<'a>(
    runs: &'a [Import],
    existing: &'a [ExistingRun],
    default_cluster: &'a str,
) -> ImportPlan<'a> {
    let index = RunsByJobId::new(existing);
    let zone_shift = detect_zone_shift(runs, &index);
    let mut plan = ImportPlan::default();
    let mut later_rows: HashMap<(&str, JobId), Vec<&Import>> = HashMap::new();
    let mut replaced: HashSet<RunId> = HashSet::new();

    // If a dump has two rows for one run, the later row is the newer, so it is taken first.
    for run in runs.iter().rev() {
        let cluster = run.cluster.as_deref().unwrap_or(default_cluster);
        let later = later_rows.entry((cluster, run.job.shown_id())).or_default();
        if later.iter().any(|row| Attempt::imported(row).is_same_as(Attempt::imported(run))) {
            plan.counts.again += 1;
            continue;
        }
        later.push(run);

        let mut matches: Vec<&ExistingRun> = index
            .candidates(&run.job)
            .filter(|old| old.matches(cluster, run, zone_shift))
            .collect();
        if let Some(recorded) = matches.iter().find(|old| old.is_recorded()) {
            plan.steps.extend(recorded.completion(&run.job));
            plan.counts.recorded += 1;
            continue;
        }

        // Each earlier import is replaced only once, even if it matches several rows.
        matches.retain(|old| replaced.insert(old.id));
        if matches.is_empty() {
            plan.counts.new += 1;
        } else {
            plan.counts.again += 1;
        }
        if matches.iter().any(|old| old.zone_shift(run).is_some_and(|by| by != Millis::ZERO)) {
            plan.counts.retimed += 1;
        }
        let run = match matches.first() {
            Some(old) => Cow::Owned(old.merged_with(run)),
            None => Cow::Borrowed(run),
        };
        let is_unchanged = matches!(matches[..], [old] if old.equals(cluster, &run));
        if !is_unchanged {
            plan.steps.push(ImportStep::Store { cluster, run: Box::new(run), replaces: matches });
        }
    }
    plan
}

struct RunsByJobId<'a>(HashMap<JobId, Vec<&'a ExistingRun>>);

impl<'a> RunsByJobId<'a> {
    fn new(runs: &'a [ExistingRun]) -> Self {
        let mut by_id: HashMap<JobId, Vec<&ExistingRun>> = HashMap::new();
        for run in runs {
            for id in job_ids(&run.job) {
                by_id.entry(id).or_default().push(run);
            }
        }
        Self(by_id)
    }

    /// A run that shares both of the job's ids comes twice.
    fn candidates(&self, job: &Job) -> impl Iterator<Item = &'a ExistingRun> {
        job_ids(job).filter_map(|id| self.0.get(&id)).flatten().copied()
    }
}

/// The ids by which [`Attempt::is_same_as`] can recognise a job.
fn job_ids(job: &Job) -> impl Iterator<Item = JobId> {
    let raw_id = (job.raw_id != UNKNOWN_RAW_ID).then_some(JobId::Plain(job.raw_id));
    job.id.into_iter().chain(raw_id)
}

/// Finds by how much a dump's times differ from those of an earlier import of the same runs.
///
/// A requeued job may seem shifted by chance. So a shift counts only if at least two runs, and
/// more than half of those whose job id is already stored, have it.
fn detect_zone_shift(runs: &[Import], existing: &RunsByJobId) -> Option<Millis> {
    let mut runs_with_known_id = 0;
    let mut votes: HashMap<i64, usize> = HashMap::new();
    for run in runs {
        let mut candidates = existing.candidates(&run.job).peekable();
        if candidates.peek().is_some() {
            runs_with_known_id += 1;
        }
        let shifts = candidates.filter_map(|old| old.zone_shift(run));
        if let Some(smallest) = shifts.min_by_key(|shift| shift.0.abs()) {
            *votes.entry(smallest.0).or_default() += 1;
        }
    }
    let (shift, _) =
        votes.into_iter().find(|(_, count)| *count > 1 && 2 * count > runs_with_known_id)?;
    Some(Millis(shift))
}

/// What is compared to tell one attempt of a job from another.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    job: &'a Job,
    span: Span,
    is_recorded: bool,
}

impl<'a> Attempt<'a> {
    fn imported(run: &'a Import) -> Self {
        Self { job: &run.job, span: run.span, is_recorded: false }
    }

    /// Two attempts of a job are the same if they have one StartTime, or else if they overlap.
    fn is_same_as(self, imported: Attempt) -> bool {
        let job = imported.job;
        let has_same_id = (job.id.is_some() && self.job.id == job.id)
            || (job.raw_id != UNKNOWN_RAW_ID && self.job.raw_id == job.raw_id);
        // A recorded run may end after the next attempt has begun, so a short
        // overlap proves nothing.
        let has_start_times = self.job.slurm_start.is_some() && job.slurm_start.is_some();
        let ignored_overlap = if self.is_recorded && has_start_times {
            Millis(imported.span.len().0 / 2)
        } else {
            Millis::ZERO
        };
        let overlap = self.span.within(imported.span).len();
        has_same_id && (self.job.slurm_start == job.slurm_start || overlap > ignored_overlap)
    }
}

impl ExistingRun {
    /// True if this is an import of the run that a node has now recorded.
    pub fn is_import_of(&self, cluster: &str, job: &Job, span: Span) -> bool {
        let recorded = Attempt { job, span, is_recorded: true };
        !self.is_recorded() && self.cluster == cluster && recorded.is_same_as(self.attempt())
    }

    fn is_recorded(&self) -> bool {
        self.imported_gpus.is_none()
    }

    fn attempt(&self) -> Attempt<'_> {
        Attempt { job: &self.job, span: self.span, is_recorded: self.is_recorded() }
    }

    /// How much later `run` is, if it can be this import read in another time zone.
    fn zone_shift(&self, run: &Import) -> Option<Millis> {
        let shift = run.span.start - self.span.start;
        let is_alike = !self.is_recorded()
            && self.span.len() == run.span.len()
            && self.job.restart == run.job.restart;
        let fits_a_zone = shift.0 % Millis::QUARTER.0 == 0 && shift.0.abs() <= MAX_ZONE_SHIFT.0;
        (is_alike && fits_a_zone).then_some(shift)
    }

    /// True if `run` is this run. `dump_shift` is the time-zone shift of the whole dump.
    fn matches(&self, cluster: &str, run: &Import, dump_shift: Option<Millis>) -> bool {
        let shift = self.zone_shift(run);
        let is_shifted = dump_shift.is_some() && shift == dump_shift;
        // A run that overlaps this one only because the dump is shifted is another attempt.
        if dump_shift.is_some_and(|by| by != Millis::ZERO) && shift.is_some() && !is_shifted {
            return false;
        }
        // No two clusters start a job of one id and user in the same second. Where that seems to
        // have happened, one cluster has two names.
        let may_have_same_user =
            self.job.user.is_none() || run.job.user.is_none() || self.job.user == run.job.user;
        let is_same_cluster = self.cluster == cluster
            || (may_have_same_user
                && self.job.nodes == run.job.nodes
                && (is_shifted || self.job.slurm_start == run.job.slurm_start));
        is_same_cluster && (is_shifted || self.attempt().is_same_as(Attempt::imported(run)))
    }

    /// What a dump adds to this recorded run, if the run has ended and lacks its name or state.
    fn completion<'a>(&self, imported: &Job) -> Option<ImportStep<'a>> {
        let is_complete = self.job.name.is_some() && self.job.state.is_some();
        if self.span.end == UnixMs::NEVER || is_complete {
            return None;
        }
        Some(ImportStep::CompleteRecorded {
            run: self.id,
            name: self.job.name.clone().or_else(|| imported.name.clone()),
            state: self.job.state.or(imported.state.filter(|state| state.is_final())),
        })
    }

    /// What the two imports know together. An older or less detailed dump takes nothing away.
    fn merged_with(&self, run: &Import) -> Import {
        let stored = Import {
            cluster: None,
            job: self.job.clone(),
            span: self.span,
            gpus: self.imported_gpus.clone().unwrap_or_default(),
            cpu_time: self.cpu_time,
            ram_peak: self.ram_peak,
        };
        let (mut merged, newer) = if Progress::of(&stored) > Progress::of(run) {
            (run.clone(), stored)
        } else {
            (stored, run.clone())
        };
        if merged.span.len() != newer.span.len() || Detail::of(&newer) >= Detail::of(&merged) {
            merged.gpus = newer.gpus;
        }
        if newer.job.slurm_end.is_some() {
            // The run has ended since the older dump, even if the newer one has no state for it.
            merged.job.state = merged.job.state.filter(|state| state.is_final());
        }
        merged.job.merge_from(&newer.job);
        merged.job.raw_id = merged.job.raw_id.max(newer.job.raw_id);
        merged.job.slurm_end = newer.job.slurm_end.or(merged.job.slurm_end);
        Import {
            span: newer.span,
            cpu_time: newer.cpu_time.or(merged.cpu_time),
            ram_peak: newer.ram_peak.or(merged.ram_peak),
            ..merged
        }
    }

    fn equals(&self, cluster: &str, run: &Import) -> bool {
        self.cluster == cluster
            && self.job == run.job
            && self.span == run.span
            && self.imported_gpus.as_ref() == Some(&run.gpus)
            && self.cpu_time == run.cpu_time
            && self.ram_peak == run.ram_peak
    }
}

/// How far a run had come when it was dumped. The greater value belongs to the newer dump.
#[derive(PartialEq, PartialOrd)]
enum Progress {
    RunningFor(Millis),
    Ended,
}

impl Progress {
    fn of(run: &Import) -> Self {
        if run.job.slurm_end.is_some() { Self::Ended } else { Self::RunningFor(run.span.len()) }
    }
}

/// How much a dump says of a run's GPUs. The first field counts most.
#[derive(PartialEq, PartialOrd)]
struct Detail {
    has_utilization: bool,
    has_nodes: bool,
}

impl Detail {
    fn of(run: &Import) -> Self {
        Self {
            has_utilization: run.gpus.iter().any(|gpus| gpus.utilization_percent.is_some()),
            has_nodes: run.job.nodes.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run that has ended. Its times are in minutes.
    fn run(id: u32, start: i64, end: i64) -> Import {
        let span = Span::new(UnixMs(start * 60_000), UnixMs(end * 60_000));
        let job = Job {
            raw_id: RawJobId(id),
            slurm_start: Some(span.start),
            slurm_end: Some(span.end),
            ..Job::default()
        };
        let gpus = vec![ImportedGpus::default()];
        Import { cluster: None, job, span, gpus, cpu_time: None, ram_peak: None }
    }

    fn imported(run: Import) -> ExistingRun {
        ExistingRun {
            id: RunId(run.job.raw_id.0.into()),
            cluster: "lab".to_owned(),
            job: run.job,
            span: run.span,
            imported_gpus: Some(run.gpus),
            cpu_time: None,
            ram_peak: None,
        }
    }

    fn recorded(run: Import) -> ExistingRun {
        ExistingRun { imported_gpus: None, ..imported(run) }
    }

    #[test]
    fn each_row_is_new_or_matches_a_stored_run() {
        let new = Imported { new: 1, ..Imported::default() };
        let again = Imported { again: 1, ..Imported::default() };
        let kept = Imported { recorded: 1, ..Imported::default() };
        let first = || run(1, 0, 20);
        let elsewhere = |run| Import { cluster: Some("other".to_owned()), ..run };
        for (case, stored, row, counts, steps) in [
            ("another job", imported(first()), run(2, 0, 20), new, 1),
            ("the same row", imported(first()), first(), again, 0),
            ("a later end", imported(first()), run(1, 0, 30), again, 1),
            ("a requeue", imported(first()), run(1, 60, 80), new, 1),
            ("a renamed cluster", imported(first()), elsewhere(first()), again, 1),
            ("another cluster", imported(first()), elsewhere(run(1, 1, 20)), new, 1),
            ("a recorded run", recorded(first()), first(), kept, 1),
            ("a requeue during the Epilog", recorded(first()), run(1, 19, 40), new, 1),
        ] {
            let rows = [row];
            let stored = [stored];
            let plan = plan(&rows, &stored, "lab");
            assert_eq!((plan.counts, plan.steps.len()), (counts, steps), "{case}");
        }
    }

    #[test]
    fn a_zone_shift_needs_two_runs_and_a_majority() {
        let stored: Vec<ExistingRun> = (1..=4).map(|id| imported(run(id, 0, 20))).collect();
        for (minutes, expected) in [
            (&[60, 60][..], Some(Millis::HOUR)),
            (&[60, 60, 7], Some(Millis::HOUR)),
            (&[0, 0], Some(Millis::ZERO)),
            (&[60], None),
            (&[60, 60, 7, 120], None),
            (&[7, 7], None),
            (&[27 * 60, 27 * 60], None),
        ] {
            let rows: Vec<Import> =
                minutes.iter().zip(1..).map(|(by, id)| run(id, *by, by + 20)).collect();
            assert_eq!(
                detect_zone_shift(&rows, &RunsByJobId::new(&stored)),
                expected,
                "{minutes:?}"
            );
        }
    }

    #[test]
    fn a_dump_from_while_the_job_ran_does_not_undo_its_end() {
        let mut running = run(1, 0, 10);
        running.job.slurm_end = None;
        let ended = run(1, 0, 20);
        assert_eq!(imported(ended.clone()).merged_with(&running), ended);
        assert_eq!(imported(running).merged_with(&ended), ended);
    }
}
