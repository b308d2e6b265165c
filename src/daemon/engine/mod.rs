//! The recording loop: decides when to poll, to ask Slurm and to commit.

mod environment;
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
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;

use super::collector_state::CollectorState;
use super::identity::{Machine, NodeIdentity};
use super::pending_hooks::{HookEvent, PendingHooks};
use super::poll_schedule::PollSchedule;
use super::recorder::Recorder;
use super::workers::container_scanner::{self, Surveyed};
use super::workers::pusher::Nudge;
use super::workers::slurm_poller::{PollRequest, PollResult};
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::timekeeper::{ClockReading, Timekeeper};
use crate::config::Config;
use crate::gpu::{Dcgm, Round};
use crate::model::replication::Ack;
use crate::model::{BootMs, Millis, SlurmSettings, Span, Stamp, UnixMs};
use crate::query::service::DaemonState;
use crate::slurm::SlurmNode;
use crate::slurm::conf::SlurmConf;
use crate::store::admin::damage::{self, Reason};
use crate::store::{NameTaken, NodeEpoch, OpenFiles, Store};
use crate::sys::clock::Clock;
use crate::sys::state_dir::{NODE_FILE, RELEASED_FILE};
use crate::sys::systemd::notify;
pub use environment::{Environment, GpuSource};
use jobs_to_poll::JobsToPoll;
use time::Witnesses;

/// The sample ring and the counters can be this far behind, so a moment is booked only once a poll
/// is this far past it.
const LAG: Millis = Millis(500);
/// The driver promises ten seconds of ring.
const MAX_POLL: Millis = Millis::seconds(5);
/// NVML's calls take the driver's lock, and a burst of hooks must not stall the GPUs' users.
const SHORTEST_POLL: Millis = Millis(120);
/// A new run is polled each second for this long, so that a short one shows its processes.
const YOUNG: Millis = Millis::seconds(10);
/// After a commit, the pause in multiples of its time.
const REST: i64 = 9;

const FRESHEN_DEADLINE: Duration = Duration::from_millis(300);

pub enum Event {
    /// A hook has written a file.
    Bell,
    Answer(Box<PollResult>),
    /// None if the controller's clock could not be read.
    SlurmClock(Option<ClockReading>),
    Site(SlurmSettings),
    Conf(SlurmConf),
    Containers(Box<Surveyed>),
    /// A query waits for new readings and, if it says so, for the books to catch up.
    Freshen(Sender<()>, bool),
    /// What the collector said of a batch, and when.
    Pushed(Result<(Box<Ack>, UnixMs), String>),
    /// The collector cannot go on with the stream of this token.
    NewStream(String),
    /// Lets go of the GPUs, or takes them up again.
    Release(bool, Sender<Result<()>>),
    /// A query has found the database damaged.
    Damaged,
    Stop,
}

#[derive(PartialEq)]
pub enum Ending {
    Stopped,
    Damaged,
    /// The database had gone from its folder, and has been written back.
    Rescued,
}

/// Returns when that is done, or takes too long.
pub fn freshen(engine: &Sender<Event>, book: bool) {
    let (done, freshened) = mpsc::channel();
    let _ = engine.send(Event::Freshen(done, book));
    let _ = freshened.recv_timeout(FRESHEN_DEADLINE);
}

pub struct Engine {
    config: Config,
    recorder: Recorder,
    clock: Box<dyn Clock>,
    reader: Box<dyn GpuSource>,
    dcgm: Dcgm,
    /// An admin has had it let go of the GPUs.
    is_released: bool,
    pending_hooks: PendingHooks,
    boot_id: Option<String>,
    last_poll: UnixMs,
    /// A hold has begun or ended since the last poll.
    edge: bool,
    questions: Sender<PollRequest>,
    poll_schedule: PollSchedule,
    jobs_to_poll: JobsToPoll,
    /// It waits for the hooks that came before it.
    answer: Option<Box<PollResult>>,
    conf: SlurmConf,
    site: Option<SlurmSettings>,
    listed: Option<SlurmNode>,
    /// When the node was last known to be in the state that it is in.
    last_look: UnixMs,
    link: Option<CollectorState>,
    nudges: Sender<Nudge>,
    surveys: Sender<container_scanner::Nudge>,
    engine_problems: Vec<String>,
    mig_interleaved: bool,
    slurm_problem: Option<String>,
    store_problem: Option<String>,
    /// No commit before this, unless someone waits for it. Hooks stay in the spool meanwhile.
    rests_until: BootMs,
    /// The database that is being written to has turned out to be damaged.
    is_damaged: bool,
    /// Databases that an earlier start renamed. They are reported until an admin moves them away.
    set_aside_files: Vec<(PathBuf, Reason)>,
    files: OpenFiles,
    next_rescue: BootMs,
    rescue_problem: Option<String>,
    witnesses: Witnesses,
    machine: Machine,
    health: watch::Sender<DaemonState>,
}

impl Engine {
    pub fn new(config: Config, store: Store, environment: Environment) -> Result<Self> {
        let Environment { clock, conf, machine, slurm_version, .. } = environment;
        let link = (!config.collector.urls().is_empty()).then(CollectorState::default);
        let boot_id = clock.boot_id();
        let now = clock.both();
        let names = NodeIdentity::resolve(None, &config, &conf, &machine);
        let recorder =
            Recorder::open(config.clone(), store, now, boot_id.clone().unwrap_or_default(), names)?;
        let keeper = Timekeeper::new(recorder.dating.confidence, now);
        let mut engine = Self {
            witnesses: Witnesses::new(keeper, environment.slurm_clock),
            files: OpenFiles::at(config.state_dir.join(NODE_FILE)),
            next_rescue: now.boot,
            rescue_problem: None,
            machine,
            recorder,
            reader: environment.gpus,
            dcgm: Dcgm::new(&config.dcgm),
            is_released: fs::read_to_string(config.state_dir.join(RELEASED_FILE))
                .ok()
                .is_some_and(|id| Some(id) == boot_id),
            pending_hooks: PendingHooks::open(&config.state_dir),
            boot_id,
            last_poll: UnixMs::EPOCH,
            edge: false,
            questions: environment.questions,
            poll_schedule: PollSchedule::new(config.slurm.interval, clock.boot()),
            jobs_to_poll: JobsToPoll::new(config.slurm.interval),
            answer: None,
            conf,
            site: None,
            listed: None,
            last_look: UnixMs::EPOCH,
            link,
            nudges: environment.pusher,
            surveys: environment.container_scanner,
            engine_problems: Vec::new(),
            mig_interleaved: slurm_version.is_some_and(|version| version < (23, 2)),
            slurm_problem: None,
            store_problem: None,
            rests_until: BootMs::default(),
            is_damaged: false,
            set_aside_files: damage::set_aside_files(&config.state_dir),
            health: environment.health,
            clock,
            config,
        };
        engine.load_gres();
        engine.review_names();
        let epoch = &engine.recorder.epoch;
        tracing::info!("this is node {} of cluster {}", epoch.node, epoch.cluster);
        engine.publish_health();
        Ok(engine)
    }

    pub fn run(mut self, signals: &Receiver<Event>) -> Result<Ending> {
        loop {
            if let Some(ending) = self.must_end()? {
                self.reader.stop();
                return Ok(ending);
            }
            notify::alive();
            let pause = self.do_what_is_due();
            // All that has come: in a burst of hooks a poll is always due, and one a turn would lag.
            let first = signals.recv_timeout(pause.to_duration());
            let mut all: Vec<Event> = first.into_iter().chain(signals.try_iter()).collect();
            all.dedup_by(|a, b| matches!((a, b), (Event::Bell, Event::Bell)));
            for signal in all {
                if matches!(signal, Event::Stop) {
                    return self.stop().map(|()| Ending::Stopped);
                }
                self.take_signal(signal);
            }
        }
    }

    /// Polls the GPUs and asks Slurm, if it is time. Gives how long nothing more is due.
    fn do_what_is_due(&mut self) -> Millis {
        if self.now() >= self.next_poll() {
            self.poll();
        }
        let is_idle = !self.recorder.reconciler.tracks().any(RunEvidence::is_open);
        let is_relieved = self.link.as_ref().is_some_and(|link| link.watches_slurm(is_idle));
        self.poll_schedule.relieve(is_relieved, self.clock.boot());
        self.ask();
        self.publish_health();
        let next_question =
            self.poll_schedule.next().map_or(UnixMs::NEVER, |at| self.recorder.timebase.at(at));
        self.next_poll().min(next_question) - self.now()
    }

    fn take_signal(&mut self, signal: Event) {
        match signal {
            Event::Bell => self.collect(),
            Event::Answer(answer) => {
                self.answer = Some(answer);
                self.collect();
                self.settle();
            }
            Event::Containers(surveyed) => self.take_survey(*surveyed),
            Event::SlurmClock(reading) => self.take_slurm_clock(reading),
            Event::Site(site) => self.take_site(site),
            Event::Pushed(Ok((ack, heard))) => self.take_ack(*ack, heard),
            Event::Pushed(Err(why)) => {
                self.recorder.identity.was_refused |= NameTaken::is_told_in(&why);
                self.link.get_or_insert_default().failed(why);
            }
            Event::NewStream(old) if old == self.recorder.epoch.token => {
                tracing::warn!(
                    "the collector has another history of this node, as after a restore: going on from its end"
                );
                (self.recorder.epoch.token, self.recorder.acked) = (NodeEpoch::new_token(), 0);
                self.commit(true);
                let _ = self.nudges.send(Nudge::News);
            }
            Event::Conf(conf) => {
                self.conf = conf;
                self.review_names();
                self.load_gres();
            }
            Event::Freshen(done, book) => {
                if self.now() - self.last_poll > Millis::SECOND {
                    self.poll();
                }
                if book && !self.recorder.is_booked() && self.store_problem.is_none() {
                    self.commit(true);
                }
                self.publish_health();
                let _ = done.send(());
            }
            Event::Release(is_released, done) => drop(done.send(self.release(is_released))),
            Event::Damaged => self.is_damaged = true,
            Event::NewStream(_) | Event::Stop => {}
        }
    }

    fn stop(mut self) -> Result<()> {
        self.poll();
        self.reader.stop();
        if self.files.have_gone() {
            self.commit(true);
            return self.files.rescue(self.recorder.store(), self.now());
        }
        self.recorder.close()
    }

    fn release(&mut self, is_released: bool) -> Result<()> {
        self.poll();
        self.is_released = is_released;
        // A daemon that restarts in the middle of a reset must stay away, but not after a reboot.
        let marked = fs::write(
            self.config.state_dir.join(RELEASED_FILE),
            self.boot_id.as_deref().filter(|_| is_released).unwrap_or_default(),
        );
        if is_released {
            self.dcgm.stop();
            ensure!(
                self.reader.stop(),
                "the NVML reader is stuck in the driver, and still has the GPUs open: look for an XID in `dmesg`"
            );
        }
        self.poll();
        self.publish_health();
        marked.context("that is done, but will not outlast a restart of the daemon")
    }

    fn read(&mut self, edge: bool) -> Round {
        let mut round = if self.is_released { Round::default() } else { self.reader.poll(edge) };
        self.dcgm.complete(&mut round.cards, round.complete);
        round
    }

    fn now(&self) -> UnixMs {
        self.recorder.timebase.at(self.clock.boot())
    }

    fn has_young_run(&self) -> bool {
        let mut tracks = self.recorder.reconciler.tracks();
        tracks.any(|track| track.is_open() && self.last_poll - track.start().at < YOUNG)
    }

    fn next_poll(&self) -> UnixMs {
        let usual = self.config.sampling.interval.min(MAX_POLL);
        let period = if self.has_young_run() { Millis::SECOND } else { usual };
        let regular = (self.last_poll - LAG).floor(period) + period + LAG;
        let for_hook = if self.edge {
            Some(self.last_poll)
        } else {
            self.pending_hooks.oldest().map(|at| at + LAG)
        };
        for_hook.map_or(regular, |at| at.max(self.last_poll + SHORTEST_POLL).min(regular))
    }

    fn collect(&mut self) {
        let now = self.now();
        let recorder = &self.recorder;
        self.edge |= self.pending_hooks.collect(|note| {
            let stamp = match (&note.boot_id, &recorder.previous_boot) {
                (Some(_), _) if note.boot_id == self.boot_id => {
                    recorder.timebase.stamp(note.clocks)
                }
                (Some(id), Some((previous_id, timebase))) if id == previous_id => {
                    timebase.stamp(note.clocks)
                }
                _ => Stamp { at: note.clocks.wall, wall: note.clocks.wall },
            };
            Stamp { at: stamp.at.min(now + Millis::SECOND), ..stamp }
        });
    }

    fn poll(&mut self) {
        self.collect();
        self.take_names_of_hooks();
        let (started, before) = (self.now(), self.last_poll);
        let edge = std::mem::take(&mut self.edge);
        let round = self.read(edge);
        self.recorder.observe(&round, started, started - LAG);
        // Reading /proc costs more than reading the GPUs, so a short interval does not speed it up.
        if edge || self.has_young_run() || started.floor(MAX_POLL) != before.floor(MAX_POLL) {
            self.recorder.scan_host(started);
        }
        self.last_poll = started;
        self.settle();
        if self.recorder.wants_survey(Span::new(before, started)) {
            let _ = self.surveys.send(None);
        }
        self.review_time();
        self.follow_small_step(started - before);
    }

    /// Applies the hooks that the readings have passed, then Slurm's answer, and commits.
    fn settle(&mut self) {
        for hook_event in self.pending_hooks.take_until(self.recorder.horizon()) {
            self.take_hook(&hook_event);
        }
        let answered =
            self.answer.as_ref().map(|answer| self.recorder.timebase.at(answer.answered));
        if self.pending_hooks.oldest().is_none_or(|hook| Some(hook) > answered)
            && !self.must_read_slurm_clock_first()
            && let Some(answer) = self.answer.take()
        {
            self.take_answer(*answer);
        }
        // Until the driver has spoken, the devices are those of before a reboot.
        if self.reader.has_tried() {
            self.recorder.resolve(self.mig_interleaved);
        }
        self.commit(false);
    }

    fn commit(&mut self, book: bool) {
        // A booking grows with the runs in its quarter-hour, and a burst must not take jobs' CPU.
        let began = self.clock.boot();
        if !book && began < self.rests_until {
            return;
        }
        let result = self.recorder.commit(book);
        let ended = self.clock.boot();
        self.rests_until = ended + Millis(REST * (ended - began).0).min(MAX_POLL);
        match result {
            Ok(news) => {
                self.store_problem = None;
                self.pending_hooks.discard_taken();
                if news {
                    self.publish_health();
                    let _ = self.nudges.send(Nudge::News);
                }
            }
            Err(error) => self.note_store_error(&error),
        }
    }

    fn take_hook(&mut self, hook_event: &HookEvent) {
        self.recorder.recall(hook_event.hook.job.raw_id);
        if self.recorder.reconciler.hook(&hook_event.hook, hook_event.stamp) {
            self.poll_schedule.changed(self.clock.boot());
        }
    }

    fn take_survey(&mut self, Surveyed { survey, began, waiting }: Surveyed) {
        let is_new = |problem: &&String| !self.engine_problems.contains(problem);
        survey.problems.iter().filter(is_new).for_each(|problem| tracing::warn!("{problem:?}"));
        self.engine_problems.clone_from(&survey.problems);
        self.recorder.take_survey(survey, self.recorder.timebase.at(began));
        self.commit(false);
        drop(waiting);
    }
}
