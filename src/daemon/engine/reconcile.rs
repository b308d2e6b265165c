//! Polls Slurm for what the hooks have not reported, and applies Slurm's answers and the
//! collector's.

use std::collections::BTreeSet;

use super::jobs_to_poll::ListingStatus;
use super::{DRIVER_LAG, Engine};
use crate::accounting::run_evidence::{Follow, RunEvidence};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::daemon::collector_state::CollectorState;
use crate::daemon::job_log;
use crate::daemon::poll_schedule::PollOutcome;
use crate::daemon::recorder::{CommitMode, MigNumbering};
use crate::daemon::workers::slurm_poller::{JobSearch, PollRequest, PollResult};
use crate::gpu::PollReason;
use crate::model::replication::{Ack, NodeSlurmState};
use crate::model::{BootMs, RawJobId, SlurmSettings, Stamp, UnixMs};
use crate::slurm::slurmd_gres::RecordedGpuMap;
use crate::store::{NameTaken, NodeEpoch};

impl Engine {
    pub(super) fn load_gres(&mut self) {
        self.gpu_map_written = RecordedGpuMap::written_at(&self.config.state_dir);
        let gres = self.conf.gres(&self.recorder.epoch.node, self.slurm_node.as_ref());
        self.recorder.set_gres(gres);
    }

    pub(super) fn load_gres_if_setup_has_run(&mut self) {
        if RecordedGpuMap::written_at(&self.config.state_dir) != self.gpu_map_written {
            self.load_gres();
        }
    }

    fn has_listing(&self) -> bool {
        self.collector.as_ref().is_some_and(CollectorState::has_listing)
    }

    /// A daemon has Slurm list all its jobs only if no collector does that for the cluster.
    fn job_search(&self, now: BootMs) -> JobSearch {
        let must_list_all = self.collector.as_ref().is_none_or(CollectorState::omits_ended_jobs);
        if must_list_all && self.jobs_to_poll.may_list_all(now) {
            JobSearch::AllJobs
        } else if must_list_all || self.has_listing() {
            JobSearch::Nothing
        } else {
            JobSearch::Processes
        }
    }

    pub(super) fn poll_slurm_if_due(&mut self) {
        let now = self.clock.boot();
        let is_idle = !self.has_open_run();
        let is_watched_elsewhere =
            self.collector.as_ref().is_some_and(|collector| collector.watches_slurm(is_idle));
        self.poll_schedule.set_watched_elsewhere(is_watched_elsewhere, now);
        if self.poll_schedule.next().is_none_or(|at| at > now) {
            return;
        }
        self.jobs_to_poll.drop_explained(self.recorder.reconciler.runs());
        let request = self.poll_request(now);
        self.poll_schedule.poll_started();
        let _ = self.slurm_polls.send(request);
    }

    fn poll_request(&self, now: BootMs) -> PollRequest {
        let runs = || self.recorder.reconciler.runs();
        let ids_where = |is_wanted: fn(Follow) -> bool| -> BTreeSet<RawJobId> {
            runs().filter(|run| is_wanted(run.follow)).map(|run| run.job.raw_id).collect()
        };
        let search = self.job_search(now);
        let mut followed = self.jobs_to_poll.due(runs(), self.listing_status(), now);
        if search == JobSearch::AllJobs {
            // The one listing answers for every job, whether it is due or not.
            let mut all = ids_where(|follow| follow == Follow::Controller);
            all.extend(followed);
            followed = all.into_iter().collect();
        }
        // Until Slurm's settings have been read, it is unknown whether there is a slurmdbd.
        let mut archived_ids = Vec::new();
        if self.slurm_settings.is_some() {
            archived_ids.extend(ids_where(|follow| matches!(follow, Follow::Slurmdbd { .. })));
        }
        PollRequest {
            node: self.recorder.epoch.node.clone(),
            wants_state: !self.has_listing(),
            followed,
            search,
            known: runs().filter(|run| run.knows_indices()).map(|run| run.job.clone()).collect(),
            archived_ids,
            has_archive: self.slurm_settings.is_some_and(|settings| settings.has_archive),
        }
    }

    fn listing_status(&self) -> ListingStatus {
        if self.has_listing() { ListingStatus::Current } else { ListingStatus::Stale }
    }

    pub(super) fn apply_slurm_settings(&mut self, settings: SlurmSettings) {
        let has_warned = self.slurm_settings.is_some_and(|before| !before.prolog_at_start);
        if !settings.prolog_at_start && !has_warned {
            tracing::warn!(
                "slurm.conf lacks PrologFlags=Alloc, so some runs are noticed late and timed only \
                 to the second"
            );
        }
        // The daemon reads Slurm's version only when it starts, and that may have failed.
        if MigNumbering::of_release(settings.release) == MigNumbering::Interleaved {
            self.mig_numbering = MigNumbering::Interleaved;
        }
        self.slurm_settings = Some(settings);
    }

    fn update_availability(
        &mut self,
        available: bool,
        reason: Option<&str>,
        reason_since: Option<UnixMs>,
        now: Stamp,
    ) {
        let since = match reason_since {
            // Slurm gives the time of a drain. It must lie after the previous check.
            Some(drained) if !available => {
                (now.at - now.after(drained)).max(self.availability_checked_at)
            }
            _ => now.at,
        };
        self.recorder.set_available(available, reason, since);
        self.availability_checked_at = now.at;
    }

    pub(super) fn apply_poll_result(&mut self, result: PollResult) {
        let asked = self.recorder.timebase.stamp(result.asked);
        self.slurm_problem = result.job_reports.as_ref().err().map(|error| {
            format!("Slurm cannot be asked, so names and final states may be missing: {error:#}")
        });
        if let Ok(reports) = &result.job_reports {
            job_log::slurm_reported("slurmctld", reports);
            let followed = &result.request.followed;
            let reported = reports.iter().map(|report| report.job.raw_id);
            for id in reported.chain(followed.iter().copied()) {
                self.recorder.load_stored_runs(id);
            }
            self.recorder.reconciler.apply_controller_answer(followed, reports, asked);
            self.jobs_to_poll.answered(followed, result.postponed, result.asked.boot);
            if result.request.search == JobSearch::AllJobs {
                self.jobs_to_poll.record_full_listing(result.asked.boot);
            }
            if self.jobs_to_poll.has_backlog() {
                self.poll_schedule.poll_soon(self.clock.boot());
            }
        }
        let archived = result.archived.as_deref();
        job_log::slurm_reported("slurmdbd", archived.unwrap_or_default());
        self.recorder.reconciler.apply_slurmdbd_answer(
            &result.request.archived_ids,
            archived,
            asked,
        );
        if let Some(node) = result.node {
            self.update_availability(
                node.available,
                node.reason.as_deref(),
                node.reason_since,
                asked,
            );
            let is_first_report = self.slurm_node.replace(node).is_none();
            if is_first_report {
                self.load_gres();
            }
        }
        let outcome = if result.job_reports.is_err() {
            PollOutcome::Failed
        } else if self.recorder.reconciler.runs().any(RunEvidence::is_awaited) {
            PollOutcome::Incomplete
        } else {
            PollOutcome::Complete
        };
        self.poll_schedule.poll_finished(self.clock.boot(), result.call_time, outcome);
        self.read_up_to_closed_runs();
    }

    /// A run that Slurm has closed must have readings up to its end before anyone sees it closed.
    fn read_up_to_closed_runs(&mut self) {
        let read_until = self.recorder.read_until();
        let lacks_readings = |run: &RunEvidence| run.end().is_some_and(|end| end.at > read_until);
        if self.recorder.reconciler.runs().any(lacks_readings) {
            let round = self.read_gpus(PollReason::Routine);
            let now = self.now();
            self.recorder.observe(&round, now, now - DRIVER_LAG);
            self.recorder.scan_host(now);
        }
    }

    pub(super) fn handle_push_failure(&mut self, reason: String) {
        self.recorder.identity.was_refused |= NameTaken::matches_message(&reason);
        self.collector.get_or_insert_default().record_failure(reason);
    }

    pub(super) fn handle_diverged_epoch(&mut self, token: &str) {
        if token != self.recorder.epoch.token {
            return;
        }
        tracing::warn!(
            "the collector has another history of this node, which happens after a restore from a \
             backup. This node continues from the end of the collector's records"
        );
        self.recorder.epoch.token = NodeEpoch::new_token();
        self.recorder.acked_seq = 0;
        self.commit(CommitMode::Everything);
        self.request_push();
    }

    pub(super) fn handle_ack(&mut self, ack: Ack, received_at: BootMs) {
        for reason in &ack.rejected {
            tracing::warn!("the collector has set a row aside: {reason:?}");
        }
        self.recorder.acked_seq = ack.cursor.as_ref().map_or(0, |cursor| cursor.seq);
        match self.recorder.store().note_collector_version(ack.version, self.recorder.acked_seq) {
            Ok(true) => tracing::info!(
                "the collector has been upgraded, so this node sends its recent records again in \
                 full"
            ),
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot store the collector's version: {error:#}"),
        }
        self.acknowledge_faults(&ack.acknowledged_faults);
        let now = self.clock.both();
        self.collector.get_or_insert_default().record_ack(&ack, received_at);
        if self.recorder.acked_seq > 0 {
            self.recorder.identity.was_accepted = true;
        }
        self.clock_checks.timekeeper.add_reading(ClockReading {
            witness: Witness::Peer,
            time: ack.collector_time,
            read_at: now.boot,
            // An older collector does not say where it runs.
            is_another_host: ack.boot_id.is_some() && ack.boot_id != self.boot_id,
        });
        self.check_clock();
        let mut must_poll = self.recorder.backfill_to(ack.floor);
        if must_poll {
            self.jobs_to_poll.reset();
        }
        if let Some(listing) = ack.listing {
            must_poll |= self.apply_listed_runs(&listing, now.boot);
            let stamp = self.recorder.timebase.stamp(now);
            self.update_availability(
                listing.available,
                listing.reason.as_deref(),
                listing.reason_since,
                stamp,
            );
            // The collector polled Slurm up to an interval ago.
            self.availability_checked_at = stamp.at - self.config.slurm.interval;
            if let Some(settings) = listing.site {
                self.apply_slurm_settings(settings);
            }
        }
        if must_poll {
            self.poll_schedule.poll_soon(now.boot);
        }
    }

    /// Returns true if there is now something to ask Slurm about.
    fn apply_listed_runs(&mut self, listing: &NodeSlurmState, now: BootMs) -> bool {
        let runs = listing.runs.iter().chain(listing.ended.iter().flatten()).copied().collect();
        for id in self.jobs_to_poll.set_listing(runs, now) {
            self.recorder.load_stored_runs(id);
        }
        let reconciler = &self.recorder.reconciler;
        self.jobs_to_poll.drop_explained(reconciler.runs());
        let may_have_missed_jobs = listing.ended.is_none() && !self.jobs_to_poll.has_listed_all();
        may_have_missed_jobs
            || !self.jobs_to_poll.due(reconciler.runs(), ListingStatus::Current, now).is_empty()
    }
}
