//! Works out which runs were on a node, from hooks that come late, twice or never, and from
//! what Slurm says.

use std::collections::BTreeMap;

use super::run_evidence::{Follow, HOOK_SLACK, KILL_GRACE, RunEvidence};
use crate::model::{
    Hook, HookKind, HostUse, Job, JobState, Millis, Portion, RawJobId, RecordId, SlurmJobReport,
    Stamp, UnixMs,
};

/// The most that the controller's clock can differ from ours while MUNGE still works.
const SKEW: Millis = Millis::seconds(300);
const ARCHIVE_TRIES: u8 = 4;
/// Slurm lists an ended job for five minutes by default.
const KEEP: Millis = Millis::seconds(600);

#[derive(Debug)]
pub struct RunReconciler {
    /// Every run of each job id that is in play, oldest first.
    jobs: BTreeMap<RawJobId, Vec<RunEvidence>>,
    last_id: RecordId,
    /// When this node's records began. What had ended by then is not adopted.
    created: UnixMs,
    /// Since when Slurm has had the chance to answer.
    awake: Option<UnixMs>,
}

impl RunReconciler {
    pub fn new(last_id: RecordId, created: UnixMs) -> Self {
        Self { jobs: BTreeMap::new(), last_id, created, awake: None }
    }

    /// The node had records before, up to this moment, and has lost them.
    pub fn adopt_since(&mut self, at: UnixMs) {
        // Slurm rounds an end down to its second.
        self.created = self.created.min(at - HOOK_SLACK);
    }

    pub fn has_tracked(&self) -> bool {
        self.last_id != RecordId::default()
    }

    pub fn knows(&self, job: RawJobId) -> bool {
        self.jobs.contains_key(&job)
    }

    /// Brings a job id's stored tracks into play. Do so before telling of that id.
    pub fn restore(&mut self, job: RawJobId, tracks: Vec<RunEvidence>) {
        self.jobs.insert(job, tracks);
    }

    pub fn tracks(&self) -> impl Iterator<Item = &RunEvidence> {
        self.jobs.values().flatten()
    }

    pub fn tracks_mut(&mut self) -> impl Iterator<Item = &mut RunEvidence> {
        self.jobs.values_mut().flatten()
    }

    fn of(&mut self, job: RawJobId) -> Runs<'_> {
        Runs { tracks: self.jobs.entry(job).or_default(), last_id: &mut self.last_id }
    }

    /// Gives false for the hook of a job that has no GPU here.
    pub fn hook(&mut self, hook: &Hook, stamp: Stamp) -> bool {
        let mut runs = self.of(hook.job.raw_id);
        let track = match hook.kind {
            HookKind::Prolog => runs.prolog(hook, stamp),
            HookKind::Epilog => runs.epilog(hook, stamp),
        };
        let Some(track) = track else { return false };
        // Slurm's word is newer than a hook's, so the hook only fills gaps.
        let mut job = hook.job.clone();
        job.learn(&track.job);
        track.job = job;
        track.learn_grants(&hook.grants);
        track.portion = hook.portion.or(track.portion);
        track.sluid = track.sluid.take().or_else(|| hook.sluid.clone());
        if stamp.at < track.first_seen.at {
            track.first_seen = stamp;
        }
        true
    }

    /// Takes the controller's answer: all that it has on this node, and of the ids in `named`.
    pub fn controller(&mut self, named: &[RawJobId], job_reports: &[SlurmJobReport], asked: Stamp) {
        let created = self.created;
        for job_report in job_reports {
            self.of(job_report.job.raw_id).sight(job_report, asked, created);
        }
        for id in named.iter().filter(|id| job_reports.iter().all(|each| each.job.raw_id != **id)) {
            followed(self.of(*id).tracks, asked).for_each(|track| lose(track, asked));
        }
    }

    /// Takes slurmdbd's rows for the ids in `named`; `None` where the site has no slurmdbd.
    pub fn archive(&mut self, named: &[RawJobId], rows: Option<&[SlurmJobReport]>, asked: Stamp) {
        for id in named {
            let runs = self.of(*id);
            let ended = |row: &&SlurmJobReport| row.job.state.is_some_and(JobState::is_final);
            for row in rows.into_iter().flatten().filter(|row| row.job.raw_id == *id).filter(ended)
            {
                let in_time = |track: &RunEvidence| {
                    track.job.slurm_start.is_some()
                        || row
                            .job
                            .slurm_end
                            .is_some_and(|end| track.first_seen.after(end) < KILL_GRACE)
                };
                if let Some(at) = runs.find(row, asked).filter(|at| in_time(&runs.tracks[*at]))
                    && runs.tracks[at].follow != Follow::Controller
                {
                    confirm(&mut runs.tracks[at], row, asked);
                }
            }
            for at in 0..runs.tracks.len() {
                match runs.tracks[at].follow {
                    Follow::Archive { tries } if rows.is_some() && tries + 1 < ARCHIVE_TRIES => {
                        runs.tracks[at].follow = Follow::Archive { tries: tries + 1 };
                    }
                    Follow::Archive { .. } => give_up(runs.tracks, at),
                    _ => {}
                }
            }
        }
    }

    /// Takes a poll of the jobs' processes.
    pub fn host_use(&mut self, jobs: &BTreeMap<RawJobId, HostUse>, at: UnixMs) {
        for track in self.tracks_mut().filter(|track| track.is_open()) {
            let Some(used) = jobs.get(&track.job.raw_id) else { continue };
            let read_at = at - used.age;
            if track.first_seen.at <= read_at {
                track.host.add(used);
                track.last_active = track.last_active.max(read_at);
            }
        }
    }

    /// Stops following what ended a day ago, and drops what is settled and `is_stored`.
    pub fn expire(&mut self, now: UnixMs, is_stored: impl Fn(&RunEvidence) -> bool) {
        let ended_for =
            |track: &RunEvidence, time: Millis| track.end().is_some_and(|end| end.at + time < now);
        let has_waited = *self.awake.get_or_insert(now) + Millis::HOUR < now;
        self.jobs.retain(|_, tracks| {
            for at in 0..tracks.len() {
                if has_waited
                    && tracks[at].follow != Follow::Done
                    && ended_for(&tracks[at], Millis::DAY)
                {
                    give_up(tracks, at);
                }
            }
            !tracks.iter().all(|track| {
                track.follow == Follow::Done
                    && (track.void || ended_for(track, KEEP))
                    && is_stored(track)
            })
        });
    }
}

/// The runs of one job id.
struct Runs<'a> {
    tracks: &'a mut Vec<RunEvidence>,
    last_id: &'a mut RecordId,
}

impl Runs<'_> {
    fn add(&mut self, raw_id: RawJobId, seen: Stamp) -> usize {
        self.last_id.0 += 1;
        self.tracks.push(RunEvidence::new(*self.last_id, Job { raw_id, ..Job::default() }, seen));
        self.tracks.len() - 1
    }

    fn newest(&self, job: &Job, test: impl Fn(&RunEvidence) -> bool) -> Option<usize> {
        self.tracks.iter().rposition(|track| !track.void && track.job.may_be(job) && test(track))
    }

    fn keyed(&self, job: &Job) -> Option<usize> {
        self.newest(job, |track| track.job.slurm_start.is_some() && job.slurm_start.is_some())
    }

    fn prolog(&mut self, hook: &Hook, stamp: Stamp) -> Option<&mut RunEvidence> {
        let same_gpus =
            |track: &RunEvidence| !track.knows_indices() || track.has_indices_of(&hook.grants);
        let covers = |track: &RunEvidence| track.end().is_none_or(|end| stamp.at <= end.at);
        let found =
            self.keyed(&hook.job).or_else(|| self.newest(&hook.job, |t| same_gpus(t) && covers(t)));
        let at = match found {
            Some(at) => at,
            None if hook.grants.is_empty() => return None,
            None => {
                let doubtful = self.newest(&hook.job, same_gpus).is_some();
                for earlier in
                    self.tracks.iter_mut().filter(|t| t.is_open() && t.first_seen.at < stamp.at)
                {
                    earlier.gone = Some(stamp);
                }
                let at = self.add(hook.job.raw_id, stamp);
                self.tracks[at].doubtful = doubtful;
                at
            }
        };
        let track = &mut self.tracks[at];
        if covers(track) && track.prolog.is_none_or(|first| stamp.at < first.at) {
            track.prolog = Some(stamp);
        }
        Some(track)
    }

    fn epilog(&mut self, hook: &Hook, stamp: Stamp) -> Option<&mut RunEvidence> {
        let begun = |track: &RunEvidence| track.start().at <= stamp.at;
        let found = self
            .keyed(&hook.job)
            .or_else(|| self.newest(&hook.job, |track| track.epilog == Some(stamp)))
            .or_else(|| {
                self.newest(&hook.job, begun).filter(|at| self.tracks[*at].epilog.is_none())
            });
        let at = match found {
            Some(at) => at,
            None if hook.grants.is_empty() => return None,
            None => {
                let at = self.add(hook.job.raw_id, stamp);
                self.tracks[at].doubtful = true;
                at
            }
        };
        let track = &mut self.tracks[at];
        track.epilog.get_or_insert(stamp);
        Some(track)
    }

    /// The track of the run that Slurm describes: by its key, else the nearest in time.
    fn find(&self, seen: &SlurmJobReport, asked: Stamp) -> Option<usize> {
        let start = seen.job.slurm_start?;
        let runs_here = seen.here && seen.job.state.is_some_and(JobState::is_active);
        let distance = |track: &RunEvidence| {
            let restart_agrees = track.job.restart.is_some() && seen.job.restart.is_some();
            let ended =
                track.epilog.or(track.gone).map_or(UnixMs::NEVER, |end| end.at.max(end.wall));
            let too_early = ended + if restart_agrees { SKEW } else { Millis::ZERO } < start;
            let over = runs_here && !restart_agrees && ended < asked.at;
            if track.void || !track.job.may_be(&seen.job) || too_early || over {
                return None;
            }
            let near = track.prolog.map_or(seen.job.slurm_end.unwrap_or(start), |_| start);
            Some((track.prolog.is_none(), (track.first_seen.at - near).0.abs()))
        };
        let candidates =
            self.tracks.iter().enumerate().filter_map(|(at, track)| Some((distance(track)?, at)));
        self.keyed(&seen.job).or_else(|| candidates.min().map(|(_, at)| at))
    }

    fn sight(&mut self, seen: &SlurmJobReport, asked: Stamp, created: UnixMs) {
        match seen.job.state {
            None => self.sight_unknown_state(seen, asked),
            Some(JobState::Completing) => self.sight_completing(seen, asked),
            Some(JobState::Configuring) => self.sight_configuring(seen, asked),
            Some(_) => self.sight_run(seen, asked, created),
        }
    }

    /// The run is closed where it was last seen. It is still followed, so a later answer can
    /// open it again or give its true end.
    fn sight_unknown_state(&mut self, seen: &SlurmJobReport, asked: Stamp) {
        for track in followed(self.tracks, asked) {
            if is_same_user(track, seen) {
                track.job.learn_name(&seen.job);
            }
            if track.gone.is_none() {
                track.gone = Some(asked);
                track.is_presumed_gone = true;
            }
        }
    }

    /// On the way to a requeue, Slurm mixes this run's times with the next one's count.
    fn sight_completing(&mut self, seen: &SlurmJobReport, asked: Stamp) {
        let overdue = seen.job.slurm_end.is_some_and(|end| asked.after(end) > KILL_GRACE);
        for track in followed(self.tracks, asked).filter(|track| is_same_user(track, seen)) {
            track.job.learn_name(&seen.job);
            if overdue || !seen.here {
                track.gone.get_or_insert(asked);
            }
        }
    }

    /// Slurm sets StartTime again when the nodes are ready, so it is not yet the run's key.
    fn sight_configuring(&mut self, seen: &SlurmJobReport, asked: Stamp) {
        let unkeyed = Job { slurm_start: None, ..seen.job.clone() };
        for track in followed(self.tracks, asked) {
            if seen.here && track.job.may_be(&unkeyed) {
                track.job.learn_name(&seen.job);
            } else {
                supersede(track, seen, asked);
            }
        }
    }

    fn sight_run(&mut self, seen: &SlurmJobReport, asked: Stamp, created: UnixMs) {
        let adoptable = seen.here
            && !seen.grants.is_empty()
            && seen.job.slurm_start.is_some()
            && seen.job.slurm_end.is_none_or(|end| end > created);
        let current =
            self.find(seen, asked).or_else(|| adoptable.then(|| self.add(seen.job.raw_id, asked)));
        let began = current.map(|at| {
            confirm(&mut self.tracks[at], seen, asked);
            (self.tracks[at].id, self.tracks[at].start().at)
        });
        for track in
            followed(self.tracks, asked).filter(|track| began.is_none_or(|(id, _)| id != track.id))
        {
            let first_run = seen.job.restart == Some(0);
            let slack = if first_run { Millis::ZERO } else { HOOK_SLACK };
            let within = began.is_some_and(|(_, start)| track.first_seen.at >= start + slack);
            if within && track.job.may_be(&seen.job) {
                (track.void, track.follow) = (true, Follow::Done);
            } else {
                supersede(track, seen, asked);
            }
        }
    }
}

/// The tracks on which an answer bears: it cannot contradict what came after the question.
fn followed(tracks: &mut [RunEvidence], asked: Stamp) -> impl Iterator<Item = &mut RunEvidence> {
    tracks
        .iter_mut()
        .filter(move |track| track.follow == Follow::Controller && track.first_seen.at < asked.at)
}

fn is_same_user(track: &RunEvidence, seen: &SlurmJobReport) -> bool {
    track.job.uid.is_none() || track.job.uid == seen.job.uid
}

/// Slurm describes this very run.
fn confirm(track: &mut RunEvidence, seen: &SlurmJobReport, asked: Stamp) {
    let active = seen.job.state.is_some_and(JobState::is_active);
    withdraw_presumed_end(track);
    if active && !seen.here && track.prolog.is_none() && track.job.slurm_start.is_none() {
        // Only an Epilog told of it, and after a shrink that names another node's GPUs.
        track.holds.iter_mut().for_each(|hold| *hold = Default::default());
    }
    if track.job.state == Some(JobState::Suspended) && seen.job.state == Some(JobState::Running) {
        track.resumed = asked.at;
    }
    track.job.learn(&seen.job);
    track.learn_grants(&seen.grants);
    track.sluid = track.sluid.take().or_else(|| seen.sluid.clone());
    if !matches!(track.portion, Some(Portion::MpsPercent(_))) {
        track.portion = Some(seen.portion);
    }
    if active && seen.here {
        // An Epilog before this answer was an earlier run's, come twice.
        track.epilog = track.epilog.filter(|epilog| epilog.at >= asked.at);
        track.gone = track.gone.filter(|gone| gone.at >= asked.at);
        (track.job.state, track.job.slurm_end) = (seen.job.state, None);
        (track.last_listed, track.follow) = (asked.at, Follow::Controller);
    } else {
        track.gone.get_or_insert(asked);
        track.follow = if active { Follow::Controller } else { Follow::Done };
    }
}

/// The job's id now stands for a later run, or for none yet.
fn supersede(track: &mut RunEvidence, seen: &SlurmJobReport, asked: Stamp) {
    let restart = track.job.restart.or(Some(0));
    if is_same_user(track, seen) && seen.job.restart > restart {
        track.job.learn_name(&seen.job);
        track.job.state = Some(JobState::Requeued);
        // A requeue submits the job afresh, at the moment when this run ended.
        if track.job.restart.map(|count| count + 1) == seen.job.restart {
            track.job.slurm_end = seen.job.submit;
            withdraw_presumed_end(track);
        }
    }
    lose(track, asked);
}

fn withdraw_presumed_end(track: &mut RunEvidence) {
    if std::mem::take(&mut track.is_presumed_gone) {
        track.gone = None;
    }
}

fn lose(track: &mut RunEvidence, asked: Stamp) {
    track.gone.get_or_insert(asked);
    track.follow = Follow::Archive { tries: 0 };
}

/// Nobody will say more. A lone Epilog is then a run, if no other can have caused it.
fn give_up(tracks: &mut [RunEvidence], at: usize) {
    let track = &tracks[at];
    let explains = |other: &RunEvidence| {
        other.id != track.id && other.job.uid == track.job.uid && other.record().is_some()
    };
    let explained = tracks.iter().any(explains);
    tracks[at].doubtful &= explained;
    tracks[at].follow = Follow::Done;
}

#[cfg(test)]
#[path = "reconciler_tests.rs"]
pub(crate) mod tests;
