//! The recording loop. It decides when to poll the GPUs, when to poll Slurm and when to commit.
//!
//! A send to another thread fails only if that thread has ended or is not needed on this node, so
//! the results of sends are ignored.

mod environment;
mod event;
mod health;
mod jobs_to_poll;
mod names;
mod reconcile;
#[cfg(test)]
mod simulation;
mod storage;
mod time;

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;

use super::collector_state::CollectorState;
use super::identity::{Machine, NodeIdentity};
use super::pending_hooks::{HookEvent, PendingHooks};
use super::poll_schedule::PollSchedule;
use super::recorder::{CommitMode, MigNumbering, Recorder};
use super::workers::container_scanner::{ScanRequest, ScanResult};
use super::workers::pusher::PushRequest;
use super::workers::slurm_poller::{PollRequest, PollResult};
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::timekeeper::Timekeeper;
use crate::config::Config;
use crate::gpu::{DcgmReader, PollReason, Round, add_flop_utilization};
use crate::model::hardware::InfinibandPort;
use crate::model::{BootMs, HookKind, Millis, SlurmSettings, Span, Stamp, UnixMs};
use crate::query::service::DaemonState;
use crate::slurm::SlurmNode;
use crate::slurm::conf::SlurmConf;
use crate::slurm::spool::SpoolFile;
use crate::store::admin::damage::{self, Reason};
use crate::store::{OpenFiles, Store};
use crate::sys::clock::Clock;
use crate::sys::state_dir::{NODE_FILE, RELEASED_FILE};
use crate::sys::systemd::notify;
pub use environment::{Environment, GpuSource};
pub use event::{Event, RefreshScope, refresh};
use jobs_to_poll::JobsToPoll;
use time::ClockChecks;

/// The driver's sample ring and counters can be this far behind. So a moment is recorded only
/// after a poll that is this much later.
const DRIVER_LAG: Millis = Millis(500);
/// The driver promises to keep only ten seconds of samples in its ring.
const MAX_POLL_INTERVAL: Millis = Millis::seconds(5);
/// NVML's calls take the driver's lock, and a burst of hooks must not stall the GPUs' users.
const MIN_POLL_INTERVAL: Millis = Millis(120);
/// A new run is polled each second for this long, so that a short one shows its processes.
const NEW_RUN_PERIOD: Millis = Millis::seconds(10);
/// After a commit, the next one waits this many times as long as the commit took.
const COMMIT_PAUSE_FACTOR: i64 = 9;

#[derive(PartialEq)]
pub enum ExitReason {
    Stopped,
    Damaged,
    /// The database had gone from its folder, and has been written back.
    Rescued,
}

pub struct Engine {
    config: Config,
    machine: Machine,
    recorder: Recorder,
    state_publisher: watch::Sender<DaemonState>,

    clock: Box<dyn Clock>,
    boot_id: Option<String>,
    clock_checks: ClockChecks,

    gpus: Box<dyn GpuSource>,
    dcgm: DcgmReader,
    infiniband: Vec<InfinibandPort>,
    /// An admin has run `sgpu admin release`, so the daemon keeps the GPUs closed.
    is_released: bool,
    last_poll_at: UnixMs,
    next_poll_reason: PollReason,
    pending_hooks: PendingHooks,

    slurm_polls: Sender<PollRequest>,
    poll_schedule: PollSchedule,
    jobs_to_poll: JobsToPoll,
    /// Slurm's latest answer. It waits here until the hooks that ran before it have been applied.
    pending_poll_result: Option<Box<PollResult>>,
    conf: SlurmConf,
    /// When `sgpu setup` wrote the GPU map that is in use.
    gpu_map_written: Option<SystemTime>,
    slurm_settings: Option<SlurmSettings>,
    /// This node, as Slurm's controller last described it.
    slurm_node: Option<SlurmNode>,
    /// The last time at which Slurm confirmed whether this node is available for jobs.
    availability_checked_at: UnixMs,
    mig_numbering: MigNumbering,
    slurm_problem: Option<String>,

    /// This is `None` if no collector is configured.
    collector: Option<CollectorState>,
    pusher: Sender<PushRequest>,
    container_scanner: Sender<ScanRequest>,
    container_problems: Vec<String>,

    store_problem: Option<String>,
    /// Routine commits wait until this time. The hooks' files stay in the spool meanwhile.
    commits_paused_until: BootMs,
    /// The database that is being written to has turned out to be damaged.
    is_damaged: bool,
    /// Databases that an earlier start renamed. They are reported until an admin moves them away.
    set_aside_files: Vec<(PathBuf, Reason)>,
    database_files: OpenFiles,
    next_rescue: BootMs,
    rescue_problem: Option<String>,
}

impl Engine {
    pub fn new(config: Config, store: Store, environment: Environment) -> Result<Self> {
        let Environment { clock, conf, machine, slurm_version, .. } = environment;
        let has_collector = !config.collector.urls().is_empty();
        let boot_id = clock.boot_id();
        let now = clock.both();
        let names = NodeIdentity::resolve(None, &config, &conf, &machine);
        let recorder =
            Recorder::open(config.clone(), store, now, boot_id.clone().unwrap_or_default(), names)?;
        let timekeeper = Timekeeper::new(recorder.dating.confidence, now);
        let released_in_boot = fs::read_to_string(config.state_dir.join(RELEASED_FILE)).ok();
        let mut engine = Self {
            clock_checks: ClockChecks::new(timekeeper, environment.slurm_clock),
            database_files: OpenFiles::at(config.state_dir.join(NODE_FILE)),
            next_rescue: now.boot,
            rescue_problem: None,
            machine,
            recorder,
            gpus: environment.gpus,
            dcgm: DcgmReader::new(&config.dcgm),
            infiniband: Vec::new(),
            is_released: boot_id.is_some() && released_in_boot == boot_id,
            pending_hooks: PendingHooks::open(&config.state_dir),
            boot_id,
            last_poll_at: UnixMs::EPOCH,
            next_poll_reason: PollReason::Routine,
            slurm_polls: environment.slurm_polls,
            poll_schedule: PollSchedule::new(config.slurm.interval, clock.boot()),
            jobs_to_poll: JobsToPoll::new(config.slurm.interval),
            pending_poll_result: None,
            conf,
            gpu_map_written: None,
            slurm_settings: None,
            slurm_node: None,
            availability_checked_at: UnixMs::EPOCH,
            collector: has_collector.then(CollectorState::default),
            pusher: environment.pusher,
            container_scanner: environment.container_scanner,
            container_problems: Vec::new(),
            mig_numbering: MigNumbering::of_release(slurm_version),
            slurm_problem: None,
            store_problem: None,
            commits_paused_until: BootMs::default(),
            is_damaged: false,
            set_aside_files: damage::set_aside_files(&config.state_dir),
            state_publisher: environment.state_publisher,
            clock,
            config,
        };
        engine.load_gres();
        engine.refresh_names();
        let epoch = &engine.recorder.epoch;
        tracing::info!("this is node {} of cluster {}", epoch.node, epoch.cluster);
        engine.publish_state();
        Ok(engine)
    }

    pub fn run(mut self, events: &Receiver<Event>) -> Result<ExitReason> {
        loop {
            if let Some(reason) = self.exit_reason()? {
                self.gpus.stop();
                return Ok(reason);
            }
            notify::alive();
            let pause = self.do_what_is_due();
            // Take every waiting event. In a burst of hooks a poll is always due, so with one
            // event for each turn of the loop the queue would grow.
            let first = events.recv_timeout(pause.to_duration());
            let mut waiting: Vec<Event> = first.into_iter().chain(events.try_iter()).collect();
            waiting.dedup_by(|a, b| matches!((a, b), (Event::HookWritten, Event::HookWritten)));
            for event in waiting {
                if matches!(event, Event::Stop) {
                    self.stop()?;
                    return Ok(ExitReason::Stopped);
                }
                self.handle(event);
            }
        }
    }

    /// Polls the GPUs and Slurm, if it is time. Returns how long the loop may sleep.
    fn do_what_is_due(&mut self) -> Millis {
        if self.now() >= self.next_gpu_poll() {
            self.poll_gpus();
        }
        self.poll_slurm_if_due();
        self.publish_state();
        let next_slurm_poll =
            self.poll_schedule.next().map_or(UnixMs::NEVER, |at| self.recorder.timebase.at(at));
        self.next_gpu_poll().min(next_slurm_poll) - self.now()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::HookWritten => self.read_spool(),
            Event::SlurmPolled { result } => {
                self.pending_poll_result = Some(result);
                self.read_spool();
                self.apply_pending();
            }
            Event::SlurmClockRead { reading } => self.handle_slurm_clock(reading),
            Event::SlurmSettingsRead { settings } => self.apply_slurm_settings(settings),
            Event::SlurmConfChanged { conf } => {
                self.conf = conf;
                self.refresh_names();
                self.load_gres();
            }
            Event::ContainersScanned { result } => self.handle_container_scan(*result),
            Event::Refresh { scope, done } => {
                self.refresh(scope);
                let _ = done.send(());
            }
            Event::BatchAcknowledged { ack, received_at } => self.handle_ack(*ack, received_at),
            Event::PushFailed { reason } => self.handle_push_failure(reason),
            Event::EpochDiverged { token } => self.handle_diverged_epoch(&token),
            Event::ReleaseGpus { done } => {
                let _ = done.send(self.release_gpus());
            }
            Event::ResumeGpus { done } => {
                let _ = done.send(self.resume_gpus());
            }
            Event::AcknowledgeFaults { faults, done } => {
                self.acknowledge_faults(&faults);
                let _ = done.send(());
            }
            Event::DatabaseDamaged => self.is_damaged = true,
            // `run` handles this one, because stopping consumes the engine.
            Event::Stop => {}
        }
    }

    fn refresh(&mut self, scope: RefreshScope) {
        if self.now() - self.last_poll_at > Millis::SECOND {
            self.poll_gpus();
        }
        if scope == RefreshScope::ReadingsAndLedger
            && !self.recorder.is_ledger_current()
            && self.store_problem.is_none()
        {
            self.commit(CommitMode::Everything);
        }
        self.publish_state();
    }

    fn stop(mut self) -> Result<()> {
        self.poll_gpus();
        self.gpus.stop();
        if self.database_files.have_gone() {
            self.commit(CommitMode::Everything);
            return self.database_files.rescue(self.recorder.store(), self.now());
        }
        self.recorder.close()
    }

    fn release_gpus(&mut self) -> Result<()> {
        self.poll_gpus();
        self.is_released = true;
        self.recorder.faults.set_released(true);
        let saved = self.save_release_marker();
        self.dcgm.stop();
        ensure!(
            self.gpus.stop(),
            "the GPU reader is stuck in the driver, and still has the GPUs open: look for the \
             driver's errors in `dmesg`"
        );
        self.poll_gpus();
        self.publish_state();
        saved
    }

    fn resume_gpus(&mut self) -> Result<()> {
        self.poll_gpus();
        self.is_released = false;
        let saved = self.save_release_marker();
        self.poll_gpus();
        self.publish_state();
        saved
    }

    /// A daemon that restarts during a GPU reset must keep the GPUs closed. The marker holds the
    /// boot id, so that a reboot ends the release.
    fn save_release_marker(&self) -> Result<()> {
        let marker = match &self.boot_id {
            Some(boot_id) if self.is_released => boot_id.as_str(),
            _ => "",
        };
        fs::write(self.config.state_dir.join(RELEASED_FILE), marker)
            .context("the change was made but not saved, so a restart of the daemon will undo it")
    }

    fn read_gpus(&mut self, reason: PollReason) -> Round {
        let mut round = if self.is_released { Round::default() } else { self.gpus.poll(reason) };
        self.recorder.faults.set_released(self.is_released);
        self.dcgm.add_readings(&mut round);
        for card in &mut round.cards {
            add_flop_utilization(card, &self.config.gpu.tensor_clock_mhz);
        }
        self.infiniband.clone_from(&round.infiniband);
        round
    }

    /// The daemon's own time, which follows the boot clock and so never steps.
    fn now(&self) -> UnixMs {
        self.recorder.timebase.at(self.clock.boot())
    }

    fn has_open_run(&self) -> bool {
        self.recorder.reconciler.runs().any(RunEvidence::is_open)
    }

    fn has_new_run(&self) -> bool {
        let mut runs = self.recorder.reconciler.runs();
        runs.any(|run| run.is_open() && self.last_poll_at - run.start().at < NEW_RUN_PERIOD)
    }

    fn next_gpu_poll(&self) -> UnixMs {
        let usual = self.config.sampling.interval.min(MAX_POLL_INTERVAL);
        let interval = if self.has_new_run() { Millis::SECOND } else { usual };
        let regular = (self.last_poll_at - DRIVER_LAG).floor(interval) + interval + DRIVER_LAG;
        // A hook causes two polls: one at once, and one when the driver has caught up with it.
        let for_hook = match self.next_poll_reason {
            PollReason::HoldBoundary => Some(self.last_poll_at),
            PollReason::Routine => self.pending_hooks.oldest().map(|at| at + DRIVER_LAG),
        };
        match for_hook {
            Some(at) => at.max(self.last_poll_at + MIN_POLL_INTERVAL).min(regular),
            None => regular,
        }
    }

    fn read_spool(&mut self) {
        let recorder = &self.recorder;
        let date = |file: &SpoolFile| {
            let stamp = match (&file.boot_id, &recorder.previous_boot) {
                (Some(_), _) if file.boot_id == self.boot_id => {
                    recorder.timebase.stamp(file.clocks)
                }
                (Some(id), Some(previous)) if *id == previous.boot_id => {
                    previous.timebase.stamp(file.clocks)
                }
                _ => Stamp { at: file.clocks.wall, wall: file.clocks.wall },
            };
            // A hook cannot come from the future. The clock is read after the file, so that a
            // daemon that stalls while it lists the spool does not date a new hook too early.
            let now = recorder.timebase.at(self.clock.boot());
            Stamp { at: stamp.at.min(now + Millis::SECOND), ..stamp }
        };
        let found_boundary = self.pending_hooks.read_new_files(date);
        if found_boundary {
            self.next_poll_reason = PollReason::HoldBoundary;
            self.load_gres_if_setup_has_run();
        }
    }

    fn poll_gpus(&mut self) {
        self.read_spool();
        self.apply_names_from_hooks();
        let started = self.now();
        let previous = self.last_poll_at;
        let reason = std::mem::replace(&mut self.next_poll_reason, PollReason::Routine);
        let round = self.read_gpus(reason);
        self.recorder.observe(&round, started, started - DRIVER_LAG);
        // Reading /proc costs more than reading the GPUs, so a short interval does not speed it up.
        let is_scan_due = started.floor(MAX_POLL_INTERVAL) != previous.floor(MAX_POLL_INTERVAL);
        if reason == PollReason::HoldBoundary || self.has_new_run() || is_scan_due {
            self.recorder.scan_host(started);
        }
        self.last_poll_at = started;
        self.apply_pending();
        if self.recorder.needs_container_scan(Span::new(previous, started)) {
            let _ = self.container_scanner.send(ScanRequest { done: None });
        }
        self.check_clock();
        self.follow_small_step(started - previous);
    }

    /// Applies the hooks that the readings have caught up with, then Slurm's answer, and commits.
    fn apply_pending(&mut self) {
        for hook_event in self.pending_hooks.take_until(self.recorder.read_until()) {
            self.apply_hook(&hook_event);
        }
        if !self.has_hook_before_poll_result()
            && !self.must_read_slurm_clock_first()
            && let Some(result) = self.pending_poll_result.take()
        {
            self.apply_poll_result(*result);
        }
        // Until the driver has answered, the known devices may be those from before a reboot.
        if self.gpus.has_tried() {
            self.recorder.map_holds_to_devices(self.mig_numbering);
        }
        self.commit(CommitMode::WhatIsDue);
    }

    fn has_hook_before_poll_result(&self) -> bool {
        let Some(result) = &self.pending_poll_result else { return false };
        let answered_at = self.recorder.timebase.at(result.answered);
        self.pending_hooks.oldest().is_some_and(|hook_at| hook_at <= answered_at)
    }

    fn apply_hook(&mut self, hook_event: &HookEvent) {
        let HookEvent { hook, stamp, .. } = hook_event;
        self.recorder.load_stored_runs(hook.job.raw_id);
        // A daemon that was killed after a commit may have left a Prolog's file behind. If that
        // were applied again, it could be paired with a repeated Epilog and become a second run.
        let has_this_prolog =
            |run: &RunEvidence| run.job.raw_id == hook.job.raw_id && run.prolog == Some(*stamp);
        if hook.kind == HookKind::Prolog && self.recorder.reconciler.runs().any(has_this_prolog) {
            return;
        }
        let has_gpus_here = self.recorder.reconciler.hook(hook, *stamp);
        if has_gpus_here {
            self.poll_schedule.poll_soon(self.clock.boot());
        }
    }

    fn commit(&mut self, mode: CommitMode) {
        // A commit's cost grows with the runs in its quarter-hour. The pause keeps a burst of
        // hooks from taking CPU time from the jobs.
        let started = self.clock.boot();
        if mode == CommitMode::WhatIsDue && started < self.commits_paused_until {
            return;
        }
        let result = self.recorder.commit(mode);
        let ended = self.clock.boot();
        let pause = Millis(COMMIT_PAUSE_FACTOR * (ended - started).0);
        self.commits_paused_until = ended + pause.min(MAX_POLL_INTERVAL);
        match result {
            Ok(had_changes) => {
                self.store_problem = None;
                self.pending_hooks.delete_applied_files();
                if had_changes {
                    self.publish_state();
                    self.request_push();
                }
            }
            Err(error) => self.handle_store_error(&error),
        }
    }

    fn request_push(&self) {
        let _ = self.pusher.send(PushRequest::Changed);
    }

    fn handle_container_scan(&mut self, result: ScanResult) {
        let ScanResult { scan, started, requests } = result;
        for problem in &scan.problems {
            if !self.container_problems.contains(problem) {
                tracing::warn!("{problem:?}");
            }
        }
        self.container_problems.clone_from(&scan.problems);
        self.recorder.apply_container_scan(scan, self.recorder.timebase.at(started));
        self.commit(CommitMode::WhatIsDue);
        for done in requests.into_iter().filter_map(|request| request.done) {
            let _ = done.send(());
        }
    }
}
