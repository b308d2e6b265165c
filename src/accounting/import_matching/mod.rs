//! Decides which stored run each imported run is, and what an import must therefore change.
//!
//! The same run can arrive again in a later dump, in a dump with fewer fields, in pieces that
//! `sacct -T` has cut to its windows, under another name of its cluster, or with its times read in
//! another time zone. It must count only once.

mod merging;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use crate::model::import::{Import, Imported, ImportedGpus};
use crate::model::{Job, JobId, JobState, Mib, Millis, RawJobId, RunId, Span, UnixMs, Zone};

/// A dump may give only an array task's own id, and then the raw id is 0.
pub const UNKNOWN_RAW_ID: RawJobId = RawJobId(0);
/// No two time zones are further apart than this.
const MAX_ZONE_SHIFT: Millis = Millis(26 * Millis::HOUR.0);
/// One window of `sacct -T` may end at 23:59:59, and the next start at midnight.
const MAX_GAP_BETWEEN_WINDOWS: Millis = Millis::SECOND;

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
    /// The runs to store are in the order of the dump's rows.
    pub steps: Vec<ImportStep<'a>>,
}

#[derive(Debug, PartialEq)]
pub enum ImportStep<'a> {
    /// Give a recorded run the name and the final state that its node never learnt.
    CompleteRecorded { run: RunId, name: Option<String>, state: Option<JobState> },
    /// Store an imported run in place of its earlier imports, if it has any.
    Store { cluster: &'a str, run: Box<Cow<'a, Import>>, replaces: Vec<&'a ExistingRun> },
}

/// What one or more rows of a dump say of a run, together with its earlier imports.
struct PlannedRun<'a> {
    cluster: &'a str,
    run: Cow<'a, Import>,
    replaces: Vec<&'a ExistingRun>,
}

/// Works out what to write. `existing` must hold every stored run with a job id of `runs`. `zone`
/// is the one in which local times are read.
pub fn plan<'a>(
    runs: &'a [Import],
    existing: &'a [ExistingRun],
    default_cluster: &'a str,
    zone: Zone,
) -> ImportPlan<'a> {
    let index = RunsByJobId::new(existing);
    let dump_shift = detect_zone_shift(runs, &index);
    let mut plan = ImportPlan::default();
    // A planned run is taken out when a later row is merged with it.
    let mut planned: Vec<Option<PlannedRun>> = Vec::new();
    let mut positions: HashMap<(&str, JobId), Vec<usize>> = HashMap::new();
    let mut replaced: HashSet<RunId> = HashSet::new();

    for row in runs {
        let cluster = row.cluster.as_deref().unwrap_or(default_cluster);
        let mut matches: Vec<&ExistingRun> = index
            .candidates(&row.job)
            .filter(|old| old.matches(cluster, row, dump_shift, zone))
            .collect();
        if let Some(recorded) = matches.iter().find(|old| old.is_recorded()) {
            plan.steps.extend(recorded.completion(&row.job));
            plan.counts.recorded += 1;
            continue;
        }

        // Each earlier import is replaced only once. After that, its planned run stands for it.
        matches.retain(|old| replaced.insert(old.id));
        let mut run = Cow::Borrowed(row);
        for old in &matches {
            let mut stored = old.to_import();
            if old.is_in_another_zone(row, dump_shift) {
                plan.counts.retimed += 1;
                stored.span = Span::new(row.span.start, row.span.start + stored.span.len());
            }
            run = Cow::Owned(merging::merge(stored, run.into_owned()));
        }
        let mut is_new = matches.is_empty();
        let of_this_job = positions.entry((cluster, row.job.shown_id())).or_default();
        for position in of_this_job.iter() {
            let is_same = |earlier: &mut PlannedRun| {
                Attempt::imported(&earlier.run).is_same_as(Attempt::imported(&run))
                    || starts_at_same_local_time(&earlier.run.job, &run.job, zone)
            };
            if let Some(earlier) = planned[*position].take_if(is_same) {
                run = Cow::Owned(merging::merge(earlier.run.into_owned(), run.into_owned()));
                matches.extend(earlier.replaces);
                is_new = false;
            }
        }
        if is_new {
            plan.counts.new += 1;
        } else {
            plan.counts.again += 1;
        }
        of_this_job.retain(|position| planned[*position].is_some());
        of_this_job.push(planned.len());
        planned.push(Some(PlannedRun { cluster, run, replaces: matches }));
    }

    for PlannedRun { cluster, run, replaces } in planned.into_iter().flatten() {
        let is_unchanged = matches!(replaces[..], [old] if old.equals(cluster, &run));
        if !is_unchanged {
            plan.steps.push(ImportStep::Store { cluster, run: Box::new(run), replaces });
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
        // Two pieces of one run can be equally long, and say nothing about the zone.
        let is_other_piece = |old: &&ExistingRun| old.attempt().adjoins(Attempt::imported(run));
        let mut candidates =
            existing.candidates(&run.job).filter(|old| !is_other_piece(old)).peekable();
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

    /// Two attempts of a job are the same if they have one StartTime, if they overlap, or if one
    /// continues the other.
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
        has_same_id
            && (self.job.slurm_start == job.slurm_start
                || overlap > ignored_overlap
                || self.adjoins(imported))
    }

    /// True if these are pieces of one run from adjoining windows of `sacct -T`, which changes only
    /// Start and End. The attempts before and after a requeue or a resize differ in more than that.
    fn adjoins(self, imported: Attempt) -> bool {
        if self.is_recorded {
            // A window that starts as a job ends has an empty piece of it.
            return imported.span.is_empty() && self.job.slurm_end == Some(imported.span.end);
        }
        let (earlier, later) = if self.span.start <= imported.span.start {
            (self, imported)
        } else {
            (imported, self)
        };
        let gap = later.span.start - earlier.span.end;
        let (earlier, later) = (earlier.job, later.job);
        // The job may have ended between the two dumps.
        let has_same_state = earlier.state == later.state
            || earlier.slurm_end.is_none()
            || (later.slurm_end.is_none() && earlier.submit.is_some() && later.submit.is_some());
        (Millis::ZERO..=MAX_GAP_BETWEEN_WINDOWS).contains(&gap)
            && has_same_state
            && earlier.gpus == later.gpus
            && agree(earlier.submit, later.submit)
            && agree(earlier.restart, later.restart)
            && agree(earlier.nodes.as_ref(), later.nodes.as_ref())
    }
}

/// Local times do not say in which of two repeated hours a short job ran, so two dumps can differ.
fn starts_at_same_local_time(a: &Job, b: &Job, zone: Zone) -> bool {
    let local_start = |job: &Job| job.slurm_start.map(|start| zone.local(start).naive_local());
    local_start(a) == local_start(b)
}

/// True unless both values are known and differ.
fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_none_or(|(a, b)| a == b)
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
        // Another zone moves Submit too, and another window of `sacct -T` does not.
        let moves_only_start =
            shift != Millis::ZERO && run.job.submit.is_some() && self.job.submit == run.job.submit;
        (is_alike && fits_a_zone && !moves_only_start).then_some(shift)
    }

    /// True if the times of this import are wrong, and those of `run`, which matches it, are right.
    fn is_in_another_zone(&self, run: &Import, dump_shift: Option<Millis>) -> bool {
        let is_shifted = match dump_shift {
            Some(shift) => self.is_shifted_by(run, shift),
            None => self.zone_shift(run).is_some_and(|shift| shift.abs() < run.span.len()),
        };
        is_shifted && run.span.start != self.span.start
    }

    /// True if `run` is this import, moved by the time-zone shift of its whole dump.
    fn is_shifted_by(&self, run: &Import, dump_shift: Millis) -> bool {
        // A job that was imported while it ran has grown since, so only its start can be compared.
        let was_running = !self.is_recorded() && self.job.slurm_end.is_none();
        self.zone_shift(run) == Some(dump_shift)
            || (was_running && run.span.start - self.span.start == dump_shift)
    }

    /// True if `run` is this run. `dump_shift` is the time-zone shift of the whole dump.
    fn matches(&self, cluster: &str, run: &Import, dump_shift: Option<Millis>, zone: Zone) -> bool {
        let shift = self.zone_shift(run);
        let is_shifted = dump_shift.is_some_and(|by| self.is_shifted_by(run, by));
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
        is_same_cluster
            && (is_shifted
                || self.attempt().is_same_as(Attempt::imported(run))
                || starts_at_same_local_time(&self.job, &run.job, zone))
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

    fn to_import(&self) -> Import {
        Import {
            cluster: None,
            job: self.job.clone(),
            span: self.span,
            gpus: self.imported_gpus.clone().unwrap_or_default(),
            cpu_time: self.cpu_time,
            ram_peak: self.ram_peak,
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
