//! `sgpu daemon`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::config::Config;

pub fn run(config: Config) -> Result<()> {
    let filter =
        EnvFilter::try_from_env("SGPU_LOG").unwrap_or_else(|_| EnvFilter::new("sgpu=info"));
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    log.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();
    crate::daemon::run(config)
}
