//! The node daemon.
//!
//! One thread runs the recording loop (`engine`), which owns the database. Everything slow has a
//! thread of its own (`workers`): Slurm, the collector and the container engines. Those threads
//! reach the loop only by sending it an `Event`. The main thread serves queries and waits for a
//! signal.

mod collector_state;
mod control;
mod engine;
mod exports;
mod foreign_state;
mod gpu_processes;
pub mod hook;
mod identity;
mod job_log;
mod live_status;
mod pending_hooks;
mod poll_schedule;
mod recorder;
mod workers;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{oneshot, watch};

use crate::api::client::CollectorClient;
use crate::api::server;
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::waiting::QueueListing;
use crate::query::service::{self, DaemonState, Host};
use crate::scheduler;
use crate::slurm::conf::SlurmConf;
use crate::slurm::{SlurmClient, controller_clock};
use crate::store::admin::damage::{self, Reason};
use crate::store::{DbLocation, Store};
use crate::sys::clock::{self, SystemClock};
use crate::sys::signals;
use crate::sys::state_dir::{NODE_FILE, StateDir};
use crate::sys::systemd::{needs_admin, notify};
use control::Control;
use engine::{Engine, Environment, Event, ExitReason};
use identity::Machine;
use workers::pusher::{PushRequest, Pusher};
use workers::slurm_poller::SettingsRefresh;
use workers::{container_scanner, slurm_poller};

const SLURM_VERSION_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve(config: Config) -> Result<()> {
    crate::sys::panics::exit_when_a_thread_dies();
    let stop_signal = signals::stop_signal()?;
    let collector = CollectorClient::new(&config.collector).map_err(needs_admin)?.map(Arc::new);
    let mut state_dir = StateDir::claim(&config, "daemon")?;
    let location = DbLocation::of_node(&config);
    let node = open_node(&config)?;
    let conf = node.conf.clone();

    let (events, event_receiver) = mpsc::channel();
    let (push_requests, push_receiver) = mpsc::channel();
    let control = Arc::new(Control {
        engine: events.clone(),
        pusher: push_requests,
        container_scanner: container_scanner::start(config.containers.clone(), events.clone()),
    });
    let (listing_sender, listings) = scheduler::listing_channel();
    let (engine, state) = build_engine(&config, node, &control, listing_sender)?;
    pending_hooks::listen_for_hooks(&config.state_dir, events.clone());
    let settings_refresh = match collector {
        Some(_) => SettingsRefresh::WhenConfChanges,
        None => SettingsRefresh::Periodic,
    };
    slurm_poller::watch_settings(config.slurm.clone(), conf, settings_refresh, events.clone());
    let listener = state_dir.listen(&config.socket)?;
    exports::start(&config.metrics, &state);
    if collector.is_none() {
        start_scheduler(&config, &state, listings)?;
    } else {
        drop(listings);
    }
    tracing::info!("recording into {location}, and answering at {}", config.socket.display());

    let (recording, recording_ended) = start_recording(engine, event_receiver)?;
    start_pusher(&config, collector.clone(), &state, &events, push_receiver)?;
    let host = Host::Daemon { state, control: control.clone(), collector };
    let routes = service::routes(location, &config, host).merge(scheduler::notify::routes(&config));
    notify::ready();
    tokio::select! {
        () = server::serve_local(listener, routes) => {}
        () = stop_signal => {}
        _ = recording_ended => {}
    }

    let reason = stop_recording(recording, &events)?;
    if reason == ExitReason::Damaged {
        set_damaged_database_aside(&config)?;
    }
    if reason != ExitReason::Stopped {
        // The new process must be able to take the lock on the state folder.
        drop(state_dir);
        return Err(crate::sys::exec::reexec_self());
    }
    notify::stopping();
    control.push_before_exit();
    tracing::info!("stopped");
    Ok(())
}

/// What the daemon must open or read before it can record.
struct OpenedNode {
    store: Store,
    gpus: GpuReader,
    conf: SlurmConf,
    machine: Machine,
}

/// A database that is damaged, or that belongs to another machine, is set aside first.
fn open_node(config: &Config) -> Result<OpenedNode> {
    if damage::is_damaged(&config.state_dir) {
        set_damaged_database_aside(config)?;
    }
    let conf = read_slurm_conf(config)?;
    let machine = Machine::local()?;
    let mut gpus = GpuReader::new(config);
    foreign_state::set_aside(config, &conf, &machine, &mut gpus)?;
    let mut store = Store::open(&DbLocation::of_node(config), config.timezone)?;
    store.start_journal()?;
    Ok(OpenedNode { store, gpus, conf, machine })
}

fn set_damaged_database_aside(config: &Config) -> Result<()> {
    damage::set_aside(&config.state_dir.join(NODE_FILE), &Reason::Damaged, clock::wall())
}

fn read_slurm_conf(config: &Config) -> Result<SlurmConf> {
    if let Some(path) = &config.slurm.conf {
        path.metadata().with_context(|| {
            format!("cannot use {}: correct `conf` under [slurm]", path.display())
        })?;
    }
    Ok(SlurmConf::of(&config.slurm).unwrap_or_else(|error| {
        tracing::warn!("{error:#}; sgpu assumes that Slurm numbers the GPUs as `sgpu gpus` does");
        SlurmConf::default()
    }))
}

/// Starts the engine's Slurm threads. Returns the engine, and the state that it publishes.
fn build_engine(
    config: &Config,
    node: OpenedNode,
    control: &Control,
    listings: SyncSender<QueueListing>,
) -> Result<(Engine, watch::Receiver<DaemonState>)> {
    let initial_state = DaemonState { private: config.private_data, ..DaemonState::default() };
    let (state_publisher, state) = watch::channel(initial_state);
    let events = control.engine.clone();
    let forward_reading = move |reading| {
        let _ = events.send(Event::SlurmClockRead { reading });
    };
    let environment = Environment {
        clock: Box::new(SystemClock),
        gpus: Box::new(node.gpus),
        machine: node.machine,
        slurm_clock: controller_clock::start_reader(&config.slurm, forward_reading),
        conf: node.conf,
        slurm_version: SlurmClient::new(&config.slurm, SLURM_VERSION_TIMEOUT).version(),
        slurm_polls: slurm_poller::start(&config.slurm, control.engine.clone(), listings),
        pusher: control.pusher.clone(),
        container_scanner: control.container_scanner.clone(),
        state_publisher,
    };
    Ok((Engine::new(config.clone(), node.store, environment)?, state))
}

/// A daemon that has no collector runs the scheduled reports and the idle policy itself.
fn start_scheduler(
    config: &Config,
    state: &watch::Receiver<DaemonState>,
    listings: Receiver<QueueListing>,
) -> Result<()> {
    let time_source = state.clone();
    let time = move || time_source.borrow().time.clone();
    scheduler::start(config, DbLocation::of_node(config), Some(state.clone()), listings, time)
        .map_err(needs_admin)?;
    Ok(())
}

type RecordingThread = JoinHandle<Result<ExitReason>>;

/// The returned receiver wakes when the thread ends, for whatever reason.
fn start_recording(
    engine: Engine,
    events: Receiver<Event>,
) -> Result<(RecordingThread, oneshot::Receiver<()>)> {
    let (alive, ended) = oneshot::channel();
    let thread = std::thread::Builder::new().name("record".to_owned()).spawn(move || {
        let _alive = alive;
        engine.run(&events)
    })?;
    Ok((thread, ended))
}

fn stop_recording(thread: RecordingThread, events: &Sender<Event>) -> Result<ExitReason> {
    // The send fails if the loop has already ended by itself.
    let _ = events.send(Event::Stop);
    thread.join().map_err(|_| {
        anyhow!("recording stopped because of a bug in sgpu; start the daemon again")
    })?
}

/// With no collector, `requests` is dropped here, so that nobody waits for a push.
fn start_pusher(
    config: &Config,
    collector: Option<Arc<CollectorClient>>,
    state: &watch::Receiver<DaemonState>,
    events: &Sender<Event>,
    requests: Receiver<PushRequest>,
) -> Result<()> {
    let Some(collector) = collector else { return Ok(()) };
    let pusher = Pusher::new(config, collector, state.clone(), events.clone())?;
    std::thread::Builder::new().name("push".to_owned()).spawn(move || pusher.run(&requests))?;
    Ok(())
}
