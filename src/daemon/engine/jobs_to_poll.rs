//! Which jobs a node asks Slurm about. Each costs the controller a call, so a job is asked about
//! only when something is missing from its record, or when the collector's listing disagrees.

use std::collections::{BTreeMap, BTreeSet};

use crate::accounting::run_evidence::{Follow, RunEvidence};
use crate::model::{BootMs, JobState, ListedRun, Millis, RawJobId};

/// A listing does not show that an admin has changed a running job's QOS, partition or limit.
const REFRESH_INTERVAL: Millis = Millis::seconds(600);

/// Says whether the collector is keeping its listing of this node's runs up to date.
#[derive(Clone, Copy, PartialEq)]
pub enum ListingStatus {
    Current,
    Stale,
}

#[derive(Debug)]
pub struct JobsToPoll {
    interval: Millis,
    /// The collector's last listing for this node.
    listed: BTreeSet<ListedRun>,
    /// The listed runs that this node's records do not agree with, and when each was first listed.
    unexplained: BTreeMap<ListedRun, BootMs>,
    /// The jobs that the last poll left for the next.
    postponed: BTreeSet<RawJobId>,
    last_asked: BTreeMap<RawJobId, BootMs>,
    last_full_listing: Option<BootMs>,
}

impl JobsToPoll {
    pub fn new(interval: Millis) -> Self {
        Self {
            interval,
            listed: BTreeSet::new(),
            unexplained: BTreeMap::new(),
            postponed: BTreeSet::new(),
            last_asked: BTreeMap::new(),
            last_full_listing: None,
        }
    }

    /// Returns the ids that are new in this listing. The caller must load their stored runs.
    pub fn set_listing(&mut self, runs: BTreeSet<ListedRun>, now: BootMs) -> Vec<RawJobId> {
        let new: Vec<ListedRun> = runs.difference(&self.listed).copied().collect();
        self.unexplained.extend(new.iter().map(|run| (*run, now)));
        self.listed = runs;
        new.into_iter().map(|(id, ..)| id).collect()
    }

    /// Earlier answers no longer count, so every listed run is to be explained again.
    pub fn reset(&mut self) {
        self.listed.clear();
        self.last_full_listing = None;
    }

    /// Drops the listed runs that a record already agrees with.
    pub fn drop_explained<'a>(&mut self, runs: impl Iterator<Item = &'a RunEvidence>) {
        if self.unexplained.is_empty() {
            return;
        }
        let states: BTreeMap<_, _> = runs
            .filter(|run| run.is_open() || run.follow == Follow::Done)
            .map(|run| ((run.job.raw_id, run.job.slurm_start), run.job.state))
            .collect();
        self.unexplained.retain(|(id, start, listed_state), _| match states.get(&(*id, *start)) {
            Some(state) => state != listed_state && !state.is_some_and(JobState::is_final),
            None => true,
        });
    }

    pub fn has_backlog(&self) -> bool {
        !self.unexplained.is_empty() || !self.postponed.is_empty()
    }

    pub fn has_listed_all(&self) -> bool {
        self.last_full_listing.is_some()
    }

    /// A node without a collector may list all jobs at most once in half an interval, however many
    /// polls its hooks cause.
    pub fn may_list_all(&self, now: BootMs) -> bool {
        self.last_full_listing.is_none_or(|at| now - at >= Millis(self.interval.0 / 2))
    }

    /// Returns the ids to ask about now, with those that have waited longest first.
    pub fn due<'a>(
        &self,
        runs: impl Iterator<Item = &'a RunEvidence>,
        listing: ListingStatus,
        now: BootMs,
    ) -> Vec<RawJobId> {
        // The regular poll comes with jitter, and may be early.
        let nearly_interval = Millis(self.interval.0 * 4 / 5);
        let is_due = |run: &&RunEvidence| {
            let job = &run.job;
            let is_confirmed = listing == ListingStatus::Current
                && run.is_open()
                && run.knows_indices()
                && self.listed.contains(&(job.raw_id, job.slurm_start, job.state));
            let min_gap = if is_confirmed { REFRESH_INTERVAL } else { nearly_interval };
            let is_stale = self.last_asked.get(&job.raw_id).is_none_or(|at| now - *at >= min_gap);
            run.follow == Follow::Controller && (run.is_awaited() || is_stale)
        };
        let mut ids: BTreeSet<RawJobId> = runs.filter(is_due).map(|run| run.job.raw_id).collect();
        ids.extend(self.unexplained.keys().map(|(id, ..)| id));
        ids.extend(&self.postponed);
        let mut ids: Vec<RawJobId> = ids.into_iter().collect();
        ids.sort_by_key(|id| self.last_asked.get(id).copied());
        ids
    }

    /// Slurm has answered about these ids, in a poll that began at `asked`.
    pub fn answered(&mut self, ids: &[RawJobId], postponed: BTreeSet<RawJobId>, asked: BootMs) {
        self.postponed = postponed;
        self.last_asked.retain(|_, at| asked - *at < self.interval.max(REFRESH_INTERVAL));
        self.last_asked.extend(ids.iter().map(|id| (*id, asked)));
        let ids: BTreeSet<&RawJobId> = ids.iter().collect();
        self.unexplained.retain(|(id, ..), since| *since > asked || !ids.contains(id));
    }

    pub fn record_full_listing(&mut self, asked: BootMs) {
        self.last_full_listing = Some(asked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounting::reconciler::RunReconciler;
    use crate::accounting::reconciler::tests::{Fact, apply_fact};
    use crate::model::{RecordId, UnixMs};

    const JOB: RawJobId = RawJobId(7);

    fn at(seconds: i64) -> BootMs {
        BootMs(seconds * 1000)
    }

    fn listed(id: RawJobId, state: JobState) -> BTreeSet<ListedRun> {
        BTreeSet::from([(id, Some(UnixMs::from_seconds(100)), Some(state))])
    }

    /// A node with one running job, which it asked about at 101 s.
    fn running() -> (JobsToPoll, RunReconciler) {
        let mut jobs_to_poll = JobsToPoll::new(Millis::seconds(10));
        let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::EPOCH);
        apply_fact(&mut reconciler, JOB, &[2], Fact::Prolog(100.4, 0));
        assert_eq!(
            jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(101)),
            [JOB],
            "its name is missing"
        );
        apply_fact(&mut reconciler, JOB, &[2], Fact::Running(101.0, 0, 100));
        reconciler.runs_mut().for_each(|run| run.job.name = Some("train".to_owned()));
        jobs_to_poll.answered(&[JOB], BTreeSet::new(), at(101));
        (jobs_to_poll, reconciler)
    }

    #[test]
    fn a_running_job_is_seldom_asked_about_while_a_listing_confirms_it() {
        let (mut jobs_to_poll, reconciler) = running();
        assert_eq!(jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(105)), []);
        assert_eq!(jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(111)), [JOB]);

        jobs_to_poll.set_listing(listed(JOB, JobState::Running), at(111));
        jobs_to_poll.drop_explained(reconciler.runs());
        assert_eq!(jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(700)), []);
        assert_eq!(
            jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(701)),
            [JOB],
            "it may have been changed"
        );
        assert_eq!(
            jobs_to_poll.due(reconciler.runs(), ListingStatus::Stale, at(700)),
            [JOB],
            "the collector is down"
        );
    }

    #[test]
    fn a_change_that_no_hook_reported_is_asked_about_once() {
        for (id, state) in [
            (JOB, JobState::Suspended),
            (JOB, JobState::Failed),
            (RawJobId(8), JobState::Completed),
        ] {
            let (mut jobs_to_poll, reconciler) = running();
            assert_eq!(jobs_to_poll.set_listing(listed(id, state), at(102)), [id]);
            jobs_to_poll.drop_explained(reconciler.runs());
            assert_eq!(jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(103)), [id]);

            jobs_to_poll.answered(&[id], BTreeSet::new(), at(103));
            assert_eq!(jobs_to_poll.set_listing(listed(id, state), at(104)), []);
            assert_eq!(jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(106)), []);
        }
    }

    #[test]
    fn in_a_burst_the_jobs_that_were_left_over_come_first() {
        let mut jobs_to_poll = JobsToPoll::new(Millis::seconds(10));
        let mut reconciler = RunReconciler::new(RecordId(0), UnixMs::EPOCH);
        let ids = [1, 2, 3].map(RawJobId);
        for id in ids {
            apply_fact(&mut reconciler, id, &[id.0], Fact::Prolog(100.4, 0));
        }
        jobs_to_poll.answered(&ids[..2], BTreeSet::new(), at(101));
        assert_eq!(
            jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, at(103)),
            [3, 1, 2].map(RawJobId)
        );
    }
}
