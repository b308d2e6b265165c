//! Asks Slurm what the hooks have not told, and takes its answers and the collector's.

use std::collections::BTreeSet;

use super::{Engine, LAG};
use crate::accounting::track::{Follow, Track};
use crate::daemon::asker::{Answer, Question};
use crate::daemon::link::Link;
use crate::model::{Ack, RawJobId, Site, Stamp, UnixMs};

impl Engine {
    pub(super) fn load_gres(&mut self) {
        self.recorder.set_gres(self.conf.gres(&self.recorder.stream.node, self.listed.as_ref()));
    }

    pub(super) fn ask(&mut self) {
        if self.pace.next().is_none_or(|at| at > self.clock.boot()) {
            return;
        }
        let tracks = || self.recorder.tracker.tracks();
        let ids = |wanted: fn(Follow) -> bool| -> Vec<RawJobId> {
            let ids: BTreeSet<RawJobId> = tracks()
                .filter(|track| wanted(track.follow))
                .map(|track| track.job.raw_id)
                .collect();
            ids.into_iter().collect()
        };
        let question = Question {
            node: self.recorder.stream.node.clone(),
            gpus: self.recorder.slurm_gpus(),
            wants_state: !self.link.as_ref().is_some_and(Link::has_listing),
            followed: ids(|follow| follow == Follow::Controller),
            known: tracks()
                .filter(|track| track.is_open() && track.knows_indices())
                .map(|track| track.job.clone())
                .collect(),
            lost: self
                .site
                .map(|_| ids(|follow| matches!(follow, Follow::Archive { .. })))
                .unwrap_or_default(),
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
        let changed = self.link.get_or_insert_default().answered(&ack, heard);
        let mut must_ask = self.recorder.continue_from(ack.floor);
        if let Some(listing) = ack.listing {
            let open = self.recorder.tracker.tracks().filter(|track| track.is_open());
            let open: Vec<_> = open
                .map(|track| (track.job.raw_id, track.job.slurm_start, track.job.state))
                .collect();
            must_ask |= changed && open != listing.runs;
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

    pub(super) fn take_answer(&mut self, answer: Answer) {
        let asked = self.recorder.timebase.stamp(answer.asked);
        self.slurm_problem = answer.sightings.as_ref().err().map(|error| {
            format!("Slurm cannot be asked, so names and final states may be missing: {error:#}")
        });
        if let Ok(sightings) = &answer.sightings {
            sightings.iter().for_each(|sighting| self.recorder.recall(sighting.job.raw_id));
            self.recorder.tracker.controller(&answer.question.followed, sightings, asked);
        }
        self.recorder.tracker.archive(&answer.question.lost, answer.archived.as_deref(), asked);
        if let Some(node) = answer.node {
            self.take_state(node.available, node.reason_since, asked);
            if self.listed.replace(node).is_none() {
                self.load_gres();
            }
        }
        let awaited = self.recorder.tracker.tracks().any(Track::is_awaited);
        self.pace.answered(
            self.clock.boot(),
            answer.answered - answer.asked.boot,
            answer.sightings.is_ok(),
            awaited,
        );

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
