//! `sgpu daemon` and `sgpu collector`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::config::Config;
use crate::systemd::{self, journal, sandbox};
use crate::{collector, daemon};

pub fn daemon(config: Config) -> Result<()> {
    check_daemon_folders(&config).map_err(systemd::needs_admin)?;
    run(daemon::serve(config))
}

pub fn collector(config: Config) -> Result<()> {
    check_collector_folders(&config).map_err(systemd::needs_admin)?;
    run(collector::serve(config))
}

fn check_daemon_folders(config: &Config) -> Result<()> {
    let unit = "sgpu";
    sandbox::check_writable(&config.state_dir, "`state_dir`", unit)?;
    if let Some(folder) = config.socket.parent() {
        sandbox::check_writable(folder, "`socket`", unit)?;
    }
    if let Some(folder) = &config.metrics.job_map_dir {
        sandbox::check_writable(folder, "`job_map_dir` under [metrics]", unit)?;
    }
    // Where there is a collector, it makes the reports.
    if config.collector.urls().is_empty() {
        check_report_folder(config, unit)?;
    }
    Ok(())
}

fn check_collector_folders(config: &Config) -> Result<()> {
    let unit = "sgpu-collector";
    sandbox::check_writable(&config.state_dir, "`state_dir`", unit)?;
    check_report_folder(config, unit)
}

fn check_report_folder(config: &Config, unit: &str) -> Result<()> {
    match &config.report.folder {
        Some(folder) => sandbox::check_writable(folder, "`folder` under [report]", unit),
        None => Ok(()),
    }
}

fn start_logging() {
    let filter =
        EnvFilter::try_from_env("SGPU_LOG").unwrap_or_else(|_| EnvFilter::new("sgpu=info"));
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    if journal::is_standard_error() {
        log.event_format(journal::Format).init();
    } else {
        log.init();
    }
}

fn run(service: impl Future<Output = Result<()>>) -> Result<()> {
    start_logging();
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
