//! The node daemon. One thread records (`engine`), two wait for Slurm (`asker`), and the main
//! one serves queries and waits for a signal.

mod asker;
mod engine;
mod home;
mod inbox;
mod pace;
mod recorder;
mod watch;

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};

use crate::api::server::{self, Health, Service};
use crate::config::Config;
use crate::store::{self, Store};
use engine::{Engine, Signal};
use home::Home;

/// A query is answered from what is stored if the books take longer than this to catch up.
const FRESHEN_DEADLINE: Duration = Duration::from_millis(700);

pub fn run(config: Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config));
    // A long query must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn serve(config: Config) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut home = Home::claim(&config)?;
    let database = config.state_dir.join(store::FILE_NAME);
    let store = Store::open(&database, config.timezone)?;

    let (signals, incoming) = mpsc::channel();
    let (health, health_seen) =
        tokio::sync::watch::channel(Health { private: config.private_data, problems: Vec::new() });
    let engine = Engine::start(config.clone(), store, &signals, health)?;
    let listener = home.listen(&config.socket)?;
    tracing::info!(
        "recording into {}, and answering at {}",
        database.display(),
        config.socket.display()
    );

    let (alive, ended) = tokio::sync::oneshot::channel::<()>();
    let recording = std::thread::Builder::new().name("record".to_owned()).spawn(move || {
        let _alive = alive;
        engine.run(&incoming)
    })?;
    let to_engine = signals.clone();
    let service = Service::new(database, health_seen, move || {
        let (done, freshened) = mpsc::channel();
        let _ = to_engine.send(Signal::Freshen(done));
        let _ = freshened.recv_timeout(FRESHEN_DEADLINE);
    });
    tokio::select! {
        () = server::serve(listener, service) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = ended => {}
    }
    let _ = signals.send(Signal::Stop);
    recording.join().map_err(|_| {
        anyhow!("the recording stopped on a fault in sgpu; start the daemon again")
    })??;
    tracing::info!("stopped");
    Ok(())
}
