//! The node daemon. One thread records (`engine`), two wait for Slurm (`slurm_poller`), one for the
//! collector (`pusher`), one for the container engines, and the main one serves queries and waits for a signal.

mod collector_state;
mod control;
mod engine;
mod exports;
mod foreign_state;
mod gpu_processes;
pub mod hook;
mod identity;
mod live_status;
mod pending_hooks;
mod poll_schedule;
mod recorder;
mod workers;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::api::client::CollectorClient;
use crate::api::server;
use crate::config::Config;
use crate::gpu::GpuReader;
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
use engine::{Ending, Engine, Environment, Event};
use identity::Machine;
use workers::pusher::Pusher;
use workers::{container_scanner, slurm_poller};

pub async fn serve(config: Config) -> Result<()> {
    crate::sys::panics::exit_when_a_thread_dies();
    let stop = signals::stop_signal()?;
    let collector = CollectorClient::new(&config.collector).map_err(needs_admin)?.map(Arc::new);
    let mut home = StateDir::claim(&config, "daemon")?;
    let place = DbLocation::of_node(&config);
    let database = config.state_dir.join(NODE_FILE);
    if damage::is_damaged(&config.state_dir) {
        damage::set_aside(&database, &Reason::Damaged, clock::wall())?;
    }
    let conf = read_slurm_conf(&config)?;
    let machine = Machine::this_one()?;
    let mut gpus = GpuReader::new(&config.gpu);
    foreign_state::set_aside(&config, &conf, &machine, &mut gpus)?;
    let mut store = Store::open(&place, config.timezone)?;
    store.begin_life()?;

    let ((signals, incoming), (nudges, nudged)) = (mpsc::channel(), mpsc::channel());
    let (health, health_seen) = tokio::sync::watch::channel(DaemonState {
        private: config.private_data,
        ..DaemonState::default()
    });
    let surveys = container_scanner::start(config.containers.clone(), signals.clone());
    let to_engine = signals.clone();
    let tell_slurm_time = move |reading| drop(to_engine.send(Event::SlurmClock(reading)));
    let environment = Environment {
        clock: Box::new(SystemClock),
        gpus: Box::new(gpus),
        machine,
        slurm_clock: controller_clock::start_reader(&config.slurm, tell_slurm_time),
        conf: conf.clone(),
        slurm_version: SlurmClient::new(&config.slurm, Duration::from_secs(2)).version(),
        questions: slurm_poller::start(&config.slurm, signals.clone()),
        pusher: nudges.clone(),
        container_scanner: surveys.clone(),
        health,
    };
    let engine = Engine::new(config.clone(), store, environment)?;
    pending_hooks::listen_for_hooks(&config.state_dir, signals.clone());
    slurm_poller::watch_site(config.slurm.clone(), conf, collector.is_none(), signals.clone());
    let listener = home.listen(&config.socket)?;
    exports::start(&config.metrics, &health_seen);
    if collector.is_none() {
        let health = health_seen.clone();
        let time = move || health.borrow().time.clone();
        scheduler::start(&config, place.clone(), Some(health_seen.clone()), time)
            .map_err(needs_admin)?;
    }
    tracing::info!("recording into {place}, and answering at {}", config.socket.display());

    let (alive, ended) = tokio::sync::oneshot::channel::<()>();
    let recording = std::thread::Builder::new().name("record".to_owned()).spawn(move || {
        let _alive = alive;
        engine.run(&incoming)
    })?;
    // With no collector the receiver is dropped, and nobody waits for a push.
    let pusher = collector
        .clone()
        .map(|collector| Pusher::new(&config, collector, health_seen.clone(), signals.clone()))
        .transpose()?;
    std::thread::Builder::new()
        .name("push".to_owned())
        .spawn(move || pusher.map(|pusher| pusher.run(&nudged)))?;
    let control =
        Arc::new(Control { engine: signals.clone(), pusher: nudges, container_scanner: surveys });
    let host = Host::Daemon { state: health_seen, control: control.clone(), collector };
    let routes = service::routes(place, &config, host);
    notify::ready();
    tokio::select! {
        () = server::serve_local(listener, routes) => {}
        () = stop => {}
        _ = ended => {}
    }
    let _ = signals.send(Event::Stop);
    let outcome = recording
        .join()
        .map_err(|_| anyhow!("the recording stopped on a fault in sgpu; start the daemon again"))?;
    let ending = outcome?;
    if ending == Ending::Damaged {
        damage::set_aside(&database, &Reason::Damaged, clock::wall())?;
    }
    if ending != Ending::Stopped {
        drop(home);
        return Err(crate::sys::exec::start_again());
    }
    notify::stopping();
    control.push_before_exit();
    tracing::info!("stopped");
    Ok(())
}

fn read_slurm_conf(config: &Config) -> Result<SlurmConf> {
    if let Some(path) = &config.slurm.conf {
        path.metadata().with_context(|| {
            format!("cannot use {}: correct `conf` under [slurm]", path.display())
        })?;
    }
    Ok(SlurmConf::of(&config.slurm).unwrap_or_else(|error| {
        tracing::warn!("{error:#}; Slurm's GPU numbers are taken to be NVML's");
        SlurmConf::default()
    }))
}
