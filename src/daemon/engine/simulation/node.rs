//! The real engine, replicator and stores, with this file playing Slurm, the hooks and the network.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;
use tokio::sync::watch;

use super::seconds;
use super::world::{Gpus, World};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::config::Config;
use crate::daemon::engine::{Engine, Environment, Event};
use crate::daemon::identity::Machine;
use crate::daemon::workers::replicator::{Parties, Replicator};
use crate::daemon::workers::slurm_poller::{PollRequest, PollResult, Search};
use crate::model::replication::{Ack, Batch, NodeSlurmState};
use crate::model::{Millis, SlurmJobReport, SlurmSettings, UnixMs};
use crate::query::service::DaemonState;
use crate::slurm::conf::SlurmConf;
use crate::store::{DbLocation, Store};
use crate::sys::clock::Clock;

const SITE: SlurmSettings = SlurmSettings {
    private: Some(false),
    has_archive: false,
    prolog_at_start: true,
    release: None,
};

struct Daemon {
    engine: Engine,
    replicator: Replicator,
    health: watch::Receiver<DaemonState>,
    questions: Receiver<PollRequest>,
    clock_requests: Receiver<()>,
    next_turn: UnixMs,
    next_push: UnixMs,
}

pub struct Node {
    pub world: Arc<Mutex<World>>,
    pub collector: Store,
    config: Config,
    daemon: Option<Daemon>,
    /// Every batch so far, any of which may arrive again.
    sent: Vec<Batch>,
    hooks_written: u32,
    _folder: tempfile::TempDir,
}

impl Node {
    pub fn new(world: World) -> Self {
        // In memory, since every commit waits for the disk.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let settings = format!(
            "state_dir = {:?}\ncluster = 'lab'\nnode = 'n1'\ncollector.url = 'http://127.0.0.1:1'",
            folder.path()
        );
        let config: Config = toml::from_str(&settings).unwrap();
        std::fs::create_dir(folder.path().join("spool")).unwrap();
        Self {
            world: Arc::new(Mutex::new(world)),
            collector: Store::open(&DbLocation::of_collector(&config).unwrap(), config.timezone)
                .unwrap(),
            config,
            daemon: None,
            sent: Vec::new(),
            hooks_written: 0,
            _folder: folder,
        }
    }

    pub fn now(&self) -> UnixMs {
        self.world.lock().unwrap().now
    }

    pub fn own_store(&self) -> Store {
        Store::open_read_only(&DbLocation::of_node(&self.config)).unwrap()
    }

    pub fn is_running(&self) -> bool {
        self.daemon.is_some()
    }

    pub fn start_daemon(&mut self) {
        let mut store =
            Store::open(&DbLocation::of_node(&self.config), self.config.timezone).unwrap();
        store.begin_life().unwrap();
        let (ask, questions) = mpsc::channel();
        let (ask_clock, clock_requests) = mpsc::channel();
        let (publish, health) = watch::channel(DaemonState::default());
        let environment = Environment {
            clock: Box::new(self.world.clone()),
            gpus: Box::new(Gpus { world: self.world.clone(), last_read: self.world.boot() }),
            machine: Machine::default(),
            conf: SlurmConf::default(),
            slurm_version: None,
            questions: ask,
            slurm_clock: ask_clock,
            pusher: mpsc::channel().0,
            container_scanner: mpsc::channel().0,
            health: publish,
        };
        let mut engine = Engine::new(self.config.clone(), store, environment).unwrap();
        engine.take_signal(Event::Site(SITE));
        let replicator =
            Replicator::new(self.own_store(), Box::new(self.world.clone()), Millis::seconds(30));
        let now = self.now();
        self.daemon = Some(Daemon {
            engine,
            replicator,
            health,
            questions,
            clock_requests,
            next_turn: now,
            next_push: now,
        });
    }

    pub fn kill_daemon(&mut self) {
        self.daemon = None;
    }

    pub fn stop_daemon(&mut self) {
        self.daemon.take().unwrap().engine.stop().unwrap();
    }

    pub fn run_hooks(&mut self) {
        let mut world = self.world.lock().unwrap();
        let now = world.now;
        let due: Vec<_> = world.hooks.extract_if(.., |hook| hook.at <= now).collect();
        for hook in &due {
            let variables = json!({
                "SLURM_JOB_ID": hook.job.to_string(),
                "SLURM_JOB_GPUS": hook.gpu.to_string(),
                "SLURM_JOB_UID": "1000",
                "SLURM_JOB_USER": "alice",
                "SLURM_JOB_RESTART_COUNT": "0",
            });
            let note = json!({"kind": hook.kind, "clocks": world.clocks(), "boot_id": world.boot_id(), "variables": variables});
            self.hooks_written += 1;
            let file = self.config.state_dir.join(format!("spool/{}.json", self.hooks_written));
            std::fs::write(file, note.to_string()).unwrap();
        }
        drop(world);
        if let Some(daemon) = &mut self.daemon
            && !due.is_empty()
        {
            daemon.take(Event::Bell);
        }
    }

    /// Lets the daemon do what is due, and answers what it asks.
    pub fn turn(&mut self, random: &mut Rng, has_bad_network: bool) {
        let now = self.now();
        let Some(daemon) = &mut self.daemon else { return };
        if now >= daemon.next_turn {
            assert!(daemon.engine.must_end().unwrap().is_none());
            daemon.next_turn = now + daemon.engine.do_what_is_due();
            assert_eq!(daemon.engine.store_problem, None);
        }
        if let Ok(question) = daemon.questions.try_recv() {
            let answer = answer(&self.world.lock().unwrap(), question);
            daemon.take(Event::Answer(Box::new(answer)));
        } else if daemon.clock_requests.try_recv().is_ok() {
            let world = self.world.lock().unwrap();
            let read_at = world.clocks().boot;
            let reading =
                ClockReading { witness: Witness::Slurm, time: now, read_at, is_another_host: true };
            let reading = world.has_witnesses.then_some(reading);
            drop(world);
            daemon.take(Event::SlurmClock(reading));
        }
        if now >= daemon.next_push {
            daemon.next_push = now + seconds(random, 2..30);
            self.push(random, has_bad_network);
        }
    }

    fn push(&mut self, random: &mut Rng, is_bad: bool) {
        let daemon = self.daemon.as_mut().unwrap();
        let mut network = Network {
            world: &self.world,
            collector: &self.collector,
            health: &daemon.health,
            sent: &mut self.sent,
            random,
            is_bad,
            signals: Vec::new(),
        };
        let outcome = daemon.replicator.send_all(&mut network);
        let failure = outcome.err().map(|error| Event::Pushed(Err(format!("{error:#}"))));
        for signal in network.signals.into_iter().chain(failure) {
            daemon.take(signal);
        }
    }

    /// Books everything up to now, and sends it.
    pub fn catch_up(&mut self, random: &mut Rng) {
        self.daemon.as_mut().unwrap().take(Event::Freshen(mpsc::channel().0, true));
        self.push(random, false);
        self.kill_daemon();
    }
}

impl Daemon {
    fn take(&mut self, signal: Event) {
        self.engine.take_signal(signal);
        self.next_turn = UnixMs::EPOCH;
    }
}

/// In half of the stories Slurm answers whatever the node's clock says, and in half it refuses.
fn answer(world: &World, question: PollRequest) -> PollResult {
    let mut job_reports = world.job_reports();
    if question.search != Search::AllJobs {
        job_reports.retain(|job_report| question.followed.contains(&job_report.job.raw_id));
    }
    let answers = world.has_witnesses || world.is_let_in();
    PollResult {
        question,
        postponed: Default::default(),
        asked: world.clocks(),
        answered: world.clocks().boot,
        call_time: Millis::ZERO,
        job_reports: if answers {
            Ok(job_reports)
        } else {
            Err(anyhow::anyhow!("expired credential"))
        },
        node: None,
        archived: None,
    }
}

struct Network<'a> {
    world: &'a Arc<Mutex<World>>,
    collector: &'a Store,
    health: &'a watch::Receiver<DaemonState>,
    sent: &'a mut Vec<Batch>,
    random: &'a mut Rng,
    /// It loses answers, and delivers old batches again.
    is_bad: bool,
    signals: Vec<Event>,
}

impl Parties for Network<'_> {
    fn health(&self) -> DaemonState {
        self.health.borrow().clone()
    }

    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack> {
        let world = self.world.lock().unwrap();
        ensure!(world.is_let_in(), "the clocks differ");
        let ingest = |batch: &Batch| {
            self.collector.ingest(std::slice::from_ref(batch), world.now).unwrap().remove(0)
        };
        self.sent.push(batch.clone());
        let ack = ingest(batch).unwrap();
        assert_eq!(ack.rejected, [""; 0]);
        if self.is_bad && self.random.u8(..3) == 0 {
            ingest(&self.sent[self.random.usize(..self.sent.len())]).unwrap();
        }
        ensure!(!self.is_bad || self.random.u8(..5) > 0, "the answer was lost");

        let listed = |job_report: &SlurmJobReport| {
            (job_report.job.raw_id, job_report.job.slurm_start, job_report.job.state)
        };
        let (ended, running): (Vec<_>, Vec<_>) = world
            .job_reports()
            .into_iter()
            .partition(|job_report| job_report.job.slurm_end.is_some());
        let listing = NodeSlurmState {
            available: true,
            reason_since: None,
            runs: running.iter().map(listed).collect(),
            ended: Some(ended.iter().map(listed).collect()),
            site: Some(SITE),
        };
        let boot_id = if world.has_witnesses { Some("head".to_owned()) } else { world.boot_id() };
        Ok(Ack { listing: Some(listing), boot_id, ..ack })
    }

    fn tell_engine(&mut self, signal: Event) {
        self.signals.push(signal);
    }
}
