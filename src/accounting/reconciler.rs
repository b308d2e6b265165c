//! Works out which runs were on a node, from hooks that come late, twice or never, and from
//! what Slurm says.

use std::collections::BTreeMap;

use super::run_evidence::{Follow, HOOK_SLACK, KILL_GRACE, RunEvidence};
use crate::model::{
    Hold, Hook, HookKind, HostUse, Job, JobState, Millis, Portion, RawJobId, RecordId,
    SlurmJobReport, Stamp, UnixMs,
};

/// The most that the controller's clock can differ from ours while MUNGE still works.
const MAX_CONTROLLER_SKEW: Millis = Millis::seconds(300);
const MAX_SLURMDBD_TRIES: u8 = 4;
/// Slurm lists an ended job for five minutes by default.
const KEEP_ENDED_FOR: Millis = Millis::seconds(600);

#[derive(Debug)]
pub struct RunReconciler {
    /// The runs of each job id that is loaded, oldest first.
    jobs: BTreeMap<RawJobId, Vec<RunEvidence>>,
    last_id: RecordId,
    /// When this node's records began. A run that had ended by then is not adopted.
    created: UnixMs,
    /// When `expire` was first called. Slurm has been able to answer only since then.
    running_since: Option<UnixMs>,
}

impl RunReconciler {
    pub fn new(last_id: RecordId, created: UnixMs) -> Self {
        Self { jobs: BTreeMap::new(), last_id, created, running_since: None }
    }

    /// Also adopts the runs that ended after `at`. This is for a node that has lost its earlier
    /// records, which reached up to that time.
    pub fn adopt_since(&mut self, at: UnixMs) {
        // Slurm rounds an end down to its second.
        self.created = self.created.min(at - HOOK_SLACK);
    }

    pub fn has_seen_runs(&self) -> bool {
        self.last_id != RecordId::default()
    }

    pub fn knows(&self, job: RawJobId) -> bool {
        self.jobs.contains_key(&job)
    }

    /// Loads the stored runs of a job id. Call this before applying any event about that id.
    pub fn restore(&mut self, job: RawJobId, runs: Vec<RunEvidence>) {
        self.jobs.insert(job, runs);
    }

    pub fn runs(&self) -> impl Iterator<Item = &RunEvidence> {
        self.jobs.values().flatten()
    }

    pub fn runs_mut(&mut self) -> impl Iterator<Item = &mut RunEvidence> {
        self.jobs.values_mut().flatten()
    }

    fn runs_of(&mut self, job: RawJobId) -> JobRuns<'_> {
        JobRuns { runs: self.jobs.entry(job).or_default(), last_id: &mut self.last_id }
    }

    /// Applies a hook event. Returns false for the hook of a job that has no GPU here.
    pub fn hook(&mut self, hook: &Hook, stamp: Stamp) -> bool {
        let mut job_runs = self.runs_of(hook.job.raw_id);
        let run = match hook.kind {
            HookKind::Prolog => job_runs.prolog(hook, stamp),
            HookKind::Epilog => job_runs.epilog(hook, stamp),
        };
        let Some(run) = run else { return false };
        // What Slurm has reported is newer than what a hook says, so the hook only fills gaps.
        let mut job = hook.job.clone();
        job.merge_from(&run.job);
        run.job = job;
        run.learn_grants(&hook.grants);
        run.portion = hook.portion.or(run.portion);
        run.sluid = run.sluid.take().or_else(|| hook.sluid.clone());
        if stamp.at < run.first_seen.at {
            run.first_seen = stamp;
        }
        true
    }

    /// Applies the controller's answer, which has its jobs on this node and those in `asked_ids`.
    pub fn apply_controller_answer(
        &mut self,
        asked_ids: &[RawJobId],
        reports: &[SlurmJobReport],
        asked: Stamp,
    ) {
        let created = self.created;
        for report in reports {
            self.runs_of(report.job.raw_id).apply_report(report, asked, created);
        }
        for id in asked_ids {
            if reports.iter().all(|report| report.job.raw_id != *id) {
                for run in runs_affected(self.runs_of(*id).runs, asked) {
                    mark_missing(run, asked);
                }
            }
        }
    }

    /// Applies slurmdbd's rows for the ids in `asked_ids`. `rows` is None at a site that has no
    /// slurmdbd.
    pub fn apply_slurmdbd_answer(
        &mut self,
        asked_ids: &[RawJobId],
        rows: Option<&[SlurmJobReport]>,
        asked: Stamp,
    ) {
        for id in asked_ids {
            let mut job_runs = self.runs_of(*id);
            for row in rows.into_iter().flatten() {
                if row.job.raw_id == *id && row.job.state.is_some_and(JobState::is_final) {
                    job_runs.apply_slurmdbd_row(row, asked);
                }
            }
            let runs = job_runs.runs;
            for index in 0..runs.len() {
                let Follow::Slurmdbd { tries } = runs[index].follow else { continue };
                if rows.is_some() && tries + 1 < MAX_SLURMDBD_TRIES {
                    runs[index].follow = Follow::Slurmdbd { tries: tries + 1 };
                } else {
                    stop_following(runs, index);
                }
            }
        }
    }

    /// Applies a poll of the jobs' processes.
    pub fn host_use(&mut self, jobs: &BTreeMap<RawJobId, HostUse>, at: UnixMs) {
        for run in self.runs_mut().filter(|run| run.is_open()) {
            let Some(usage) = jobs.get(&run.job.raw_id) else { continue };
            let read_at = at - usage.age;
            if run.first_seen.at <= read_at {
                run.host.add(usage);
                run.last_active = run.last_active.max(read_at);
            }
        }
    }

    /// Stops following the runs that ended a day ago. Unloads each job id whose runs are all final
    /// and stored.
    pub fn expire(&mut self, now: UnixMs, is_stored: impl Fn(&RunEvidence) -> bool) {
        let ended_for =
            |run: &RunEvidence, time: Millis| run.end().is_some_and(|end| end.at + time < now);
        let has_waited = *self.running_since.get_or_insert(now) + Millis::HOUR < now;
        self.jobs.retain(|_, runs| {
            for index in 0..runs.len() {
                if has_waited
                    && runs[index].follow != Follow::Done
                    && ended_for(&runs[index], Millis::DAY)
                {
                    stop_following(runs, index);
                }
            }
            !runs.iter().all(|run| {
                run.follow == Follow::Done
                    && (run.is_duplicate || ended_for(run, KEEP_ENDED_FOR))
                    && is_stored(run)
            })
        });
    }
}

/// The runs of one job id.
struct JobRuns<'a> {
    runs: &'a mut Vec<RunEvidence>,
    last_id: &'a mut RecordId,
}

impl JobRuns<'_> {
    fn add(&mut self, raw_id: RawJobId, seen: Stamp) -> usize {
        self.last_id.0 += 1;
        self.runs.push(RunEvidence::new(*self.last_id, Job { raw_id, ..Job::default() }, seen));
        self.runs.len() - 1
    }

    fn newest(&self, job: &Job, matches: impl Fn(&RunEvidence) -> bool) -> Option<usize> {
        self.runs
            .iter()
            .rposition(|run| !run.is_duplicate && run.job.may_be_same_run(job) && matches(run))
    }

    fn find_by_start_time(&self, job: &Job) -> Option<usize> {
        self.newest(job, |run| run.job.slurm_start.is_some() && job.slurm_start.is_some())
    }

    fn prolog(&mut self, hook: &Hook, stamp: Stamp) -> Option<&mut RunEvidence> {
        let same_gpus =
            |run: &RunEvidence| !run.knows_indices() || run.has_indices_of(&hook.grants);
        let covers = |run: &RunEvidence| run.end().is_none_or(|end| stamp.at <= end.at);
        let fits = |run: &RunEvidence| same_gpus(run) && covers(run);
        // After a crash a stored Prolog may be read again. It must not confirm a run that exists
        // only because the Epilog came twice.
        let found = self
            .find_by_start_time(&hook.job)
            .or_else(|| self.newest(&hook.job, |run| fits(run) && !run.may_be_duplicate))
            .or_else(|| self.newest(&hook.job, fits));
        let index = match found {
            Some(index) => index,
            None if hook.grants.is_empty() => return None,
            None => {
                let may_be_duplicate = self.newest(&hook.job, same_gpus).is_some();
                for earlier in
                    self.runs.iter_mut().filter(|run| run.is_open() && run.first_seen.at < stamp.at)
                {
                    earlier.gone = Some(stamp);
                }
                let index = self.add(hook.job.raw_id, stamp);
                self.runs[index].may_be_duplicate = may_be_duplicate;
                index
            }
        };
        let run = &mut self.runs[index];
        if covers(run) && run.prolog.is_none_or(|first| stamp.at < first.at) {
            run.prolog = Some(stamp);
        }
        Some(run)
    }

    fn epilog(&mut self, hook: &Hook, stamp: Stamp) -> Option<&mut RunEvidence> {
        let has_begun = |run: &RunEvidence| run.start().at <= stamp.at;
        let found = self
            .find_by_start_time(&hook.job)
            .or_else(|| self.newest(&hook.job, |run| run.epilog == Some(stamp)))
            .or_else(|| {
                self.newest(&hook.job, has_begun).filter(|index| self.runs[*index].epilog.is_none())
            });
        let index = match found {
            Some(index) => index,
            None if hook.grants.is_empty() => return None,
            None => {
                let index = self.add(hook.job.raw_id, stamp);
                self.runs[index].may_be_duplicate = true;
                index
            }
        };
        let run = &mut self.runs[index];
        run.epilog.get_or_insert(stamp);
        Some(run)
    }

    /// Finds the run that Slurm describes: by its StartTime, or else the nearest in time.
    fn find(&self, report: &SlurmJobReport, asked: Stamp) -> Option<usize> {
        let start = report.job.slurm_start?;
        let runs_here = report.here && report.job.state.is_some_and(JobState::is_active);
        let distance = |run: &RunEvidence| {
            let restart_agrees = run.job.restart.is_some() && report.job.restart.is_some();
            let ended = run.epilog.or(run.gone).map_or(UnixMs::NEVER, |end| end.at.max(end.wall));
            let skew = if restart_agrees { MAX_CONTROLLER_SKEW } else { Millis::ZERO };
            let ended_before_start = ended + skew < start;
            let has_ended = runs_here && !restart_agrees && ended < asked.at;
            if run.is_duplicate
                || !run.job.may_be_same_run(&report.job)
                || ended_before_start
                || has_ended
            {
                return None;
            }
            // A run with a Prolog is preferred, and then the one that is nearest in time.
            let near =
                if run.prolog.is_some() { start } else { report.job.slurm_end.unwrap_or(start) };
            Some((run.prolog.is_none(), (run.first_seen.at - near).0.abs()))
        };
        let candidates =
            self.runs.iter().enumerate().filter_map(|(index, run)| Some((distance(run)?, index)));
        self.find_by_start_time(&report.job).or_else(|| candidates.min().map(|(_, index)| index))
    }

    fn apply_slurmdbd_row(&mut self, row: &SlurmJobReport, asked: Stamp) {
        let Some(index) = self.find(row, asked) else { return };
        let run = &mut self.runs[index];
        // A row that ended long before the run was first seen is an older use of the job id.
        let is_in_time = run.job.slurm_start.is_some()
            || row.job.slurm_end.is_some_and(|end| run.first_seen.after(end) < KILL_GRACE);
        if is_in_time && run.follow != Follow::Controller {
            confirm(run, row, asked);
        }
    }

    fn apply_report(&mut self, report: &SlurmJobReport, asked: Stamp, created: UnixMs) {
        match report.job.state {
            None => self.apply_unknown_state(report, asked),
            Some(JobState::Completing) => self.apply_completing(report, asked),
            Some(JobState::Configuring) => self.apply_configuring(report, asked),
            Some(_) => self.apply_run(report, asked, created),
        }
    }

    /// The run is closed where it was last seen. It is still followed, so a later answer can
    /// open it again or give its true end.
    fn apply_unknown_state(&mut self, report: &SlurmJobReport, asked: Stamp) {
        for run in runs_affected(self.runs, asked) {
            if is_same_user(run, report) {
                run.job.merge_job_fields(&report.job);
            }
            if run.gone.is_none() {
                run.gone = Some(asked);
                run.is_presumed_gone = true;
            }
        }
    }

    /// During a requeue, Slurm shows this run's times with the next run's restart count. So neither
    /// is taken from the report.
    fn apply_completing(&mut self, report: &SlurmJobReport, asked: Stamp) {
        let is_overdue = report.job.slurm_end.is_some_and(|end| asked.after(end) > KILL_GRACE);
        for run in runs_affected(self.runs, asked).filter(|run| is_same_user(run, report)) {
            run.job.merge_job_fields(&report.job);
            if is_overdue || !report.here {
                run.gone.get_or_insert(asked);
            }
        }
    }

    /// Slurm sets StartTime again when the nodes are ready, so it cannot identify the run yet.
    fn apply_configuring(&mut self, report: &SlurmJobReport, asked: Stamp) {
        let without_start_time = Job { slurm_start: None, ..report.job.clone() };
        for run in runs_affected(self.runs, asked) {
            if report.here && run.job.may_be_same_run(&without_start_time) {
                run.job.merge_job_fields(&report.job);
            } else {
                supersede(run, report, asked);
            }
        }
    }

    fn apply_run(&mut self, report: &SlurmJobReport, asked: Stamp, created: UnixMs) {
        let is_adoptable = report.here
            && !report.grants.is_empty()
            && report.job.slurm_start.is_some()
            && report.job.slurm_end.is_none_or(|end| end > created);
        let mut current = self.find(report, asked);
        if current.is_none() && is_adoptable {
            current = Some(self.add(report.job.raw_id, asked));
        }
        let mut current_id = None;
        let mut current_start = None;
        if let Some(index) = current {
            let run = &mut self.runs[index];
            confirm(run, report, asked);
            current_id = Some(run.id);
            current_start = Some(run.start().at);
        }
        let is_first_run = report.job.restart == Some(0);
        let slack = if is_first_run { Millis::ZERO } else { HOOK_SLACK };
        for run in runs_affected(self.runs, asked).filter(|run| Some(run.id) != current_id) {
            // Another run that began during the current one came from a hook that ran twice.
            let began_during_current =
                current_start.is_some_and(|start| run.first_seen.at >= start + slack);
            if began_during_current && run.job.may_be_same_run(&report.job) {
                run.is_duplicate = true;
                run.follow = Follow::Done;
            } else {
                supersede(run, report, asked);
            }
        }
    }
}

/// Returns the runs that the controller's answer applies to. An answer cannot contradict a run
/// that was first seen after the query.
fn runs_affected(runs: &mut [RunEvidence], asked: Stamp) -> impl Iterator<Item = &mut RunEvidence> {
    runs.iter_mut()
        .filter(move |run| run.follow == Follow::Controller && run.first_seen.at < asked.at)
}

fn is_same_user(run: &RunEvidence, report: &SlurmJobReport) -> bool {
    run.job.uid.is_none() || run.job.uid == report.job.uid
}

/// Updates a run from a report that is about this run.
fn confirm(run: &mut RunEvidence, report: &SlurmJobReport, asked: Stamp) {
    let is_active = report.job.state.is_some_and(JobState::is_active);
    withdraw_presumed_end(run);
    if is_active && !report.here && run.prolog.is_none() && run.job.slurm_start.is_none() {
        // Only an Epilog reported this run. After a shrink, an Epilog names another node's GPUs.
        run.holds.fill(Hold::default());
    }
    if run.job.state == Some(JobState::Suspended) && report.job.state == Some(JobState::Running) {
        run.resumed = asked.at;
    }
    run.job.merge_from(&report.job);
    run.learn_grants(&report.grants);
    run.sluid = run.sluid.take().or_else(|| report.sluid.clone());
    if !matches!(run.portion, Some(Portion::MpsPercent(_))) {
        run.portion = Some(report.portion);
    }
    if is_active && report.here {
        // An Epilog before this answer was a repeat of an earlier run's Epilog.
        run.epilog = run.epilog.filter(|epilog| epilog.at >= asked.at);
        run.gone = run.gone.filter(|gone| gone.at >= asked.at);
        run.job.state = report.job.state;
        run.job.slurm_end = None;
        run.last_listed = asked.at;
        run.follow = Follow::Controller;
    } else {
        run.gone.get_or_insert(asked);
        run.follow = if is_active { Follow::Controller } else { Follow::Done };
    }
}

/// Ends a run whose job id now belongs to a later run, or to one that has not started yet.
fn supersede(run: &mut RunEvidence, report: &SlurmJobReport, asked: Stamp) {
    let restart = run.job.restart.or(Some(0));
    if is_same_user(run, report) && report.job.restart > restart {
        run.job.merge_job_fields(&report.job);
        run.job.state = Some(JobState::Requeued);
        // A requeue submits the job again, at the moment when this run ended.
        if run.job.restart.map(|count| count + 1) == report.job.restart {
            run.job.slurm_end = report.job.submit;
            withdraw_presumed_end(run);
        }
    }
    mark_missing(run, asked);
}

fn withdraw_presumed_end(run: &mut RunEvidence) {
    if std::mem::take(&mut run.is_presumed_gone) {
        run.gone = None;
    }
}

fn mark_missing(run: &mut RunEvidence, asked: Stamp) {
    run.gone.get_or_insert(asked);
    run.follow = Follow::Slurmdbd { tries: 0 };
}

/// Stops asking Slurm about a run. An Epilog with no Prolog then counts as a run, unless another
/// run can have caused it.
fn stop_following(runs: &mut [RunEvidence], index: usize) {
    let run = &runs[index];
    let explains = |other: &RunEvidence| {
        other.id != run.id && other.job.uid == run.job.uid && other.record().is_some()
    };
    let is_explained = runs.iter().any(explains);
    runs[index].may_be_duplicate &= is_explained;
    runs[index].follow = Follow::Done;
}

#[cfg(test)]
#[path = "reconciler_tests.rs"]
pub(crate) mod tests;
