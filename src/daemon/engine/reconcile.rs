//! Asks Slurm what the hooks have not told, and takes its answers and the collector's.

use std::collections::BTreeSet;

use super::{Engine, LAG};
use crate::accounting::run_evidence::{Follow, RunEvidence};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::daemon::collector_state::CollectorState;
use crate::daemon::workers::slurm_poller::{PollRequest, PollResult, Search};
use crate::model::replication::{Ack, NodeSlurmState};
use crate::model::{BootMs, RawJobId, SlurmSettings, Stamp, UnixMs};

impl Engine {
    pub(super) fn load_gres(&mut self) {
        self.recorder.set_gres(self.conf.gres(&self.recorder.epoch.node, self.listed.as_ref()));
    }

    fn has_listing(&self) -> bool {
        self.link.as_ref().is_some_and(CollectorState::has_listing)
    }

    /// Only a daemon with no collector to do it for the cluster has Slurm list all its jobs.
    fn search(&self, now: BootMs) -> Search {
        if self.link.as_ref().is_none_or(CollectorState::omits_ended_jobs) {
            if self.jobs_to_poll.may_list_all(now) { Search::AllJobs } else { Search::Nothing }
        } else if self.has_listing() {
            Search::Nothing
        } else {
            Search::Processes
        }
    }

    pub(super) fn ask(&mut self) {
        let now = self.clock.boot();
        if self.poll_schedule.next().is_none_or(|at| at > now) {
            return;
        }
        let tracks = || self.recorder.reconciler.tracks();
        let ids = |wanted: fn(Follow) -> bool| -> BTreeSet<RawJobId> {
            tracks().filter(|track| wanted(track.follow)).map(|track| track.job.raw_id).collect()
        };
        self.jobs_to_poll.explain(tracks());
        let search = self.search(now);
        let mut followed = self.jobs_to_poll.due(tracks(), self.has_listing(), now);
        if search == Search::AllJobs {
            // The one listing answers for every job, whether it is due or not.
            let mut all = ids(|follow| follow == Follow::Controller);
            all.extend(followed);
            followed = all.into_iter().collect();
        }
        let lost = match self.site {
            Some(_) => ids(|follow| matches!(follow, Follow::Archive { .. })),
            None => BTreeSet::new(),
        };
        let question = PollRequest {
            node: self.recorder.epoch.node.clone(),
            wants_state: !self.has_listing(),
            followed,
            search,
            known: tracks()
                .filter(|track| track.knows_indices())
                .map(|track| track.job.clone())
                .collect(),
            lost: lost.into_iter().collect(),
            has_archive: self.site.is_some_and(|site| site.has_archive),
        };
        self.poll_schedule.asked();
        let _ = self.questions.send(question);
    }

    pub(super) fn take_site(&mut self, site: SlurmSettings) {
        if !site.prolog_at_start && self.site.is_none_or(|before| before.prolog_at_start) {
            tracing::warn!(
                "slurm.conf lacks PrologFlags=Alloc, so some runs are noticed late and timed only to the second"
            );
        }
        // The node's own Slurm is asked for its version only at the start, and may not have answered.
        self.mig_interleaved |= site.release.is_some_and(|release| release < (23, 2));
        self.site = Some(site);
    }

    fn take_state(&mut self, available: bool, reason_since: Option<UnixMs>, asked: Stamp) {
        // A drain has a time of its own, between the last look and this one.
        let drained = reason_since
            .filter(|_| !available)
            .map(|since| (asked.at - asked.after(since)).max(self.last_look));
        self.recorder.set_available(available, drained.unwrap_or(asked.at));
        self.last_look = asked.at;
    }

    pub(super) fn take_ack(&mut self, ack: Ack, heard: UnixMs) {
        ack.rejected
            .iter()
            .for_each(|reason| tracing::warn!("the collector has set a row aside: {reason:?}"));
        self.recorder.acked = ack.cursor.as_ref().map_or(0, |cursor| cursor.seq);
        match self.recorder.store().note_collector_version(ack.version, self.recorder.acked) {
            Ok(true) => tracing::info!(
                "the collector has been upgraded, so this node sends its recent records again in full"
            ),
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot store the collector's version: {error:#}"),
        }
        let now = self.clock.both();
        self.link.get_or_insert_default().answered(&ack, heard);
        if self.recorder.acked > 0 {
            self.recorder.identity.was_accepted = true;
        }
        self.witnesses.keeper.hear(ClockReading {
            witness: Witness::Peer,
            time: ack.collector_time,
            read_at: now.boot,
            // An older collector does not say where it runs.
            is_another_host: ack.boot_id.is_some() && ack.boot_id != self.boot_id,
        });
        self.review_time();
        let mut must_ask = self.recorder.continue_from(ack.floor);
        if must_ask {
            self.jobs_to_poll.start_over();
        }
        if let Some(listing) = ack.listing {
            must_ask |= self.take_listed_runs(&listing, now.boot);
            self.take_state(
                listing.available,
                listing.reason_since,
                self.recorder.timebase.stamp(now),
            );
            // The collector looked up to an interval ago.
            self.last_look = self.last_look - self.config.slurm.interval;
            listing.site.into_iter().for_each(|site| self.take_site(site));
        }
        if must_ask {
            self.poll_schedule.changed(now.boot);
        }
    }

    /// Returns true if there is now something to ask Slurm about.
    fn take_listed_runs(&mut self, listing: &NodeSlurmState, now: BootMs) -> bool {
        let runs = listing.runs.iter().chain(listing.ended.iter().flatten()).copied().collect();
        for id in self.jobs_to_poll.take_listing(runs, now) {
            self.recorder.recall(id);
        }
        let reconciler = &self.recorder.reconciler;
        self.jobs_to_poll.explain(reconciler.tracks());
        let may_have_missed_jobs = listing.ended.is_none() && !self.jobs_to_poll.has_listed_all();
        may_have_missed_jobs || !self.jobs_to_poll.due(reconciler.tracks(), true, now).is_empty()
    }

    pub(super) fn take_answer(&mut self, answer: PollResult) {
        let asked = self.recorder.timebase.stamp(answer.asked);
        self.slurm_problem = answer.job_reports.as_ref().err().map(|error| {
            format!("Slurm cannot be asked, so names and final states may be missing: {error:#}")
        });
        if let Ok(job_reports) = &answer.job_reports {
            let followed = &answer.question.followed;
            let seen = job_reports.iter().map(|job_report| job_report.job.raw_id);
            seen.chain(followed.iter().copied()).for_each(|id| self.recorder.recall(id));
            self.recorder.reconciler.controller(followed, job_reports, asked);
            self.jobs_to_poll.answered(followed, answer.postponed, answer.asked.boot);
            if answer.question.search == Search::AllJobs {
                self.jobs_to_poll.listed_all(answer.asked.boot);
            }
            if self.jobs_to_poll.has_backlog() {
                self.poll_schedule.changed(self.clock.boot());
            }
        }
        self.recorder.reconciler.archive(&answer.question.lost, answer.archived.as_deref(), asked);
        if let Some(node) = answer.node {
            self.take_state(node.available, node.reason_since, asked);
            if self.listed.replace(node).is_none() {
                self.load_gres();
            }
        }
        let awaited = self.recorder.reconciler.tracks().any(RunEvidence::is_awaited);
        self.poll_schedule.answered(
            self.clock.boot(),
            answer.call_time,
            answer.job_reports.is_ok(),
            awaited,
        );

        // A run that Slurm has closed is booked to its end before anyone sees it so.
        let unread =
            |track: &RunEvidence| track.end().is_some_and(|end| end.at > self.recorder.horizon());
        if self.recorder.reconciler.tracks().any(unread) {
            let (round, now) = (self.read(false), self.now());
            self.recorder.observe(&round, now, now - LAG);
            self.recorder.scan_host(now);
        }
    }
}
