//! `sgpu daemon` and `sgpu collector`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use tracing_subscriber::EnvFilter;

pub fn run(service: impl Future<Output = Result<()>>) -> Result<()> {
    let filter =
        EnvFilter::try_from_env("SGPU_LOG").unwrap_or_else(|_| EnvFilter::new("sgpu=info"));
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    log.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();

    // Few threads, since each keeps an arena of memory.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(24)
        .build()?;
    let result = runtime.block_on(service);
    // A long query must not hold up the exit.
    runtime.shutdown_background();
    result
}
