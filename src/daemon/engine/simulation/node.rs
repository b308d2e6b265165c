//! The real engine, replicator and stores, with this file playing Slurm, the hooks and the network.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;
use tokio::sync::watch;

use super::seconds;
use super::world::{SimulatedGpus, World};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::config::Config;
use crate::daemon::engine::{Engine, Environment, Event, RefreshScope};
use crate::daemon::identity::Machine;
use crate::daemon::workers::replicator::{Peers, Replicator};
use crate::daemon::workers::slurm_poller::{JobSearch, PollRequest, PollResult};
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

#[derive(Clone, Copy, PartialEq)]
pub enum NetworkQuality {
    Good,
    Bad,
}

struct SimulatedDaemon {
    engine: Engine,
    replicator: Replicator,
    state: watch::Receiver<DaemonState>,
    slurm_polls: Receiver<PollRequest>,
    clock_requests: Receiver<()>,
    next_turn: UnixMs,
    next_push: UnixMs,
}

pub struct SimulatedNode {
    pub world: Arc<Mutex<World>>,
    pub collector: Store,
    config: Config,
    daemon: Option<SimulatedDaemon>,
    /// Every batch so far, any of which may arrive again.
    sent: Vec<Batch>,
    hooks_written: u32,
    _folder: tempfile::TempDir,
}

impl SimulatedNode {
    pub fn new(world: World) -> Self {
        // The folder is in memory, because every commit waits for the disk.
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

    pub fn node_store(&self) -> Store {
        Store::open_read_only(&DbLocation::of_node(&self.config)).unwrap()
    }

    pub fn is_running(&self) -> bool {
        self.daemon.is_some()
    }

    pub fn start_daemon(&mut self) {
        let mut store =
            Store::open(&DbLocation::of_node(&self.config), self.config.timezone).unwrap();
        store.start_journal().unwrap();
        let (poll_sender, slurm_polls) = mpsc::channel();
        let (clock_sender, clock_requests) = mpsc::channel();
        let (publish, state) = watch::channel(DaemonState::default());
        let environment = Environment {
            clock: Box::new(self.world.clone()),
            gpus: Box::new(SimulatedGpus {
                world: self.world.clone(),
                last_read: self.world.boot(),
            }),
            machine: Machine::default(),
            conf: SlurmConf::default(),
            slurm_version: None,
            slurm_polls: poll_sender,
            slurm_clock: clock_sender,
            pusher: mpsc::channel().0,
            container_scanner: mpsc::channel().0,
            state_publisher: publish,
        };
        let mut engine = Engine::new(self.config.clone(), store, environment).unwrap();
        engine.handle(Event::SlurmSettingsRead { settings: SITE });
        let replicator =
            Replicator::new(self.node_store(), Box::new(self.world.clone()), Millis::seconds(30));
        let now = self.now();
        self.daemon = Some(SimulatedDaemon {
            engine,
            replicator,
            state,
            slurm_polls,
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
            let spool_file = json!({
                "kind": hook.kind,
                "clocks": world.clocks(),
                "boot_id": world.boot_id(),
                "variables": variables,
            });
            self.hooks_written += 1;
            let file = self.config.state_dir.join(format!("spool/{}.json", self.hooks_written));
            std::fs::write(file, spool_file.to_string()).unwrap();
        }
        drop(world);
        if let Some(daemon) = &mut self.daemon
            && !due.is_empty()
        {
            daemon.handle(Event::HookWritten);
        }
    }

    /// Lets the daemon do what is due, and answers what it asks.
    pub fn turn(&mut self, random: &mut Rng, quality: NetworkQuality) {
        let now = self.now();
        let Some(daemon) = &mut self.daemon else { return };
        if now >= daemon.next_turn {
            assert!(daemon.engine.exit_reason().unwrap().is_none());
            daemon.next_turn = now + daemon.engine.do_what_is_due();
            assert_eq!(daemon.engine.store_problem, None);
        }
        if let Ok(request) = daemon.slurm_polls.try_recv() {
            let answer = answer(&self.world.lock().unwrap(), request);
            daemon.handle(Event::SlurmPolled { result: Box::new(answer) });
        } else if daemon.clock_requests.try_recv().is_ok() {
            let world = self.world.lock().unwrap();
            let read_at = world.clocks().boot;
            let reading =
                ClockReading { witness: Witness::Slurm, time: now, read_at, is_another_host: true };
            let reading = world.has_reference_clock.then_some(reading);
            drop(world);
            daemon.handle(Event::SlurmClockRead { reading });
        }
        if now >= daemon.next_push {
            daemon.next_push = now + seconds(random, 2..30);
            self.push(random, quality);
        }
    }

    fn push(&mut self, random: &mut Rng, quality: NetworkQuality) {
        let daemon = self.daemon.as_mut().unwrap();
        let mut network = SimulatedNetwork {
            world: &self.world,
            collector: &self.collector,
            state: &daemon.state,
            sent: &mut self.sent,
            random,
            is_bad: quality == NetworkQuality::Bad,
            events: Vec::new(),
        };
        let outcome = daemon.replicator.send_all(&mut network);
        let failure = outcome.err().map(|error| Event::PushFailed { reason: format!("{error:#}") });
        for event in network.events.into_iter().chain(failure) {
            daemon.handle(event);
        }
    }

    /// Records everything up to now, and sends it.
    pub fn catch_up(&mut self, random: &mut Rng) {
        let (done, _) = mpsc::channel();
        let refresh = Event::Refresh { scope: RefreshScope::ReadingsAndLedger, done };
        self.daemon.as_mut().unwrap().handle(refresh);
        self.push(random, NetworkQuality::Good);
        self.kill_daemon();
    }
}

impl SimulatedDaemon {
    fn handle(&mut self, event: Event) {
        self.engine.handle(event);
        self.next_turn = UnixMs::EPOCH;
    }
}

/// With half of the seeds Slurm answers whatever the node's clock says, and in half it refuses.
fn answer(world: &World, request: PollRequest) -> PollResult {
    let mut job_reports = world.job_reports();
    if request.search != JobSearch::AllJobs {
        job_reports.retain(|job_report| request.followed.contains(&job_report.job.raw_id));
    }
    let answers = world.has_reference_clock || world.passes_clock_check();
    PollResult {
        request,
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

struct SimulatedNetwork<'a> {
    world: &'a Arc<Mutex<World>>,
    collector: &'a Store,
    state: &'a watch::Receiver<DaemonState>,
    sent: &'a mut Vec<Batch>,
    random: &'a mut Rng,
    /// A bad network loses answers, and delivers old batches again.
    is_bad: bool,
    events: Vec<Event>,
}

impl Peers for SimulatedNetwork<'_> {
    fn state(&self) -> DaemonState {
        self.state.borrow().clone()
    }

    fn send_to_collector(&mut self, batch: &Batch) -> Result<Ack> {
        let world = self.world.lock().unwrap();
        ensure!(world.passes_clock_check(), "the clocks differ");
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
            reason: None,
            runs: running.iter().map(listed).collect(),
            ended: Some(ended.iter().map(listed).collect()),
            site: Some(SITE),
        };
        let boot_id =
            if world.has_reference_clock { Some("head".to_owned()) } else { world.boot_id() };
        Ok(Ack { listing: Some(listing), boot_id, ..ack })
    }

    fn send_to_engine(&mut self, event: Event) {
        self.events.push(event);
    }
}
