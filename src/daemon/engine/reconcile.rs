//! Asks Slurm what the hooks have not told, and takes its answers and the collector's.

use std::collections::BTreeSet;

use super::{Engine, LAG};
use crate::accounting::run_evidence::{Follow, Track};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::daemon::collector_state::Link;
use crate::daemon::workers::slurm_poller::{Answer, Question, Search};
use crate::model::{Ack, BootMs, Listing, RawJobId, Site, Stamp, UnixMs};

impl Engine {
    pub(super) fn load_gres(&mut self) {
        self.recorder.set_gres(self.conf.gres(&self.recorder.stream.node, self.listed.as_ref()));
    }

    fn has_listing(&self) -> bool {
        self.link.as_ref().is_some_and(Link::has_listing)
    }

    /// Only a daemon with no collector to do it for the cluster has Slurm list all its jobs.
    fn search(&self, now: BootMs) -> Search {
        if self.link.as_ref().is_none_or(Link::omits_ended_jobs) {
            if self.agenda.may_list_all(now) { Search::AllJobs } else { Search::Nothing }
        } else if self.has_listing() {
            Search::Nothing
        } else {
            Search::Processes
        }
    }

    pub(super) fn ask(&mut self) {
        let now = self.clock.boot();
        if self.pace.next().is_none_or(|at| at > now) {
            return;
        }
        let tracks = || self.recorder.tracker.tracks();
        let ids = |wanted: fn(Follow) -> bool| -> BTreeSet<RawJobId> {
            tracks().filter(|track| wanted(track.follow)).map(|track| track.job.raw_id).collect()
        };
        self.agenda.explain(tracks());
        let search = self.search(now);
        let mut followed = self.agenda.due(tracks(), self.has_listing(), now);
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
        let question = Question {
            node: self.recorder.stream.node.clone(),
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
        self.pace.asked();
        let _ = self.questions.send(question);
    }

    pub(super) fn take_site(&mut self, site: Site) {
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
            self.agenda.start_over();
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
            self.pace.changed(now.boot);
        }
    }

    /// Returns true if there is now something to ask Slurm about.
    fn take_listed_runs(&mut self, listing: &Listing, now: BootMs) -> bool {
        let runs = listing.runs.iter().chain(listing.ended.iter().flatten()).copied().collect();
        for id in self.agenda.take_listing(runs, now) {
            self.recorder.recall(id);
        }
        let tracker = &self.recorder.tracker;
        self.agenda.explain(tracker.tracks());
        let may_have_missed_jobs = listing.ended.is_none() && !self.agenda.has_listed_all();
        may_have_missed_jobs || !self.agenda.due(tracker.tracks(), true, now).is_empty()
    }

    pub(super) fn take_answer(&mut self, answer: Answer) {
        let asked = self.recorder.timebase.stamp(answer.asked);
        self.slurm_problem = answer.sightings.as_ref().err().map(|error| {
            format!("Slurm cannot be asked, so names and final states may be missing: {error:#}")
        });
        if let Ok(sightings) = &answer.sightings {
            let followed = &answer.question.followed;
            let seen = sightings.iter().map(|sighting| sighting.job.raw_id);
            seen.chain(followed.iter().copied()).for_each(|id| self.recorder.recall(id));
            self.recorder.tracker.controller(followed, sightings, asked);
            self.agenda.answered(followed, answer.postponed, answer.asked.boot);
            if answer.question.search == Search::AllJobs {
                self.agenda.listed_all(answer.asked.boot);
            }
            if self.agenda.has_backlog() {
                self.pace.changed(self.clock.boot());
            }
        }
        self.recorder.tracker.archive(&answer.question.lost, answer.archived.as_deref(), asked);
        if let Some(node) = answer.node {
            self.take_state(node.available, node.reason_since, asked);
            if self.listed.replace(node).is_none() {
                self.load_gres();
            }
        }
        let awaited = self.recorder.tracker.tracks().any(Track::is_awaited);
        self.pace.answered(self.clock.boot(), answer.call_time, answer.sightings.is_ok(), awaited);

        // A run that Slurm has closed is booked to its end before anyone sees it so.
        let unread =
            |track: &Track| track.end().is_some_and(|end| end.at > self.recorder.horizon());
        if self.recorder.tracker.tracks().any(unread) {
            let (round, now) = (self.read(false), self.now());
            self.recorder.observe(&round, now, now - LAG);
            self.recorder.scan_host(now);
        }
    }
}
