//! `sgpu daemon` and `sgpu collector`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::config::Config;
use crate::sys::systemd::{self, journal, sandbox};
use crate::{collector, daemon};

const REPORT_FOLDER: &str = "`folder` under [report]";

pub fn daemon(config: Config) -> Result<()> {
    let unit = "sgpu";
    start_logging();
    require_folder(&config.state_dir, "`state_dir`", unit)?;
    if let Some(folder) = config.socket.parent() {
        require_folder(folder, "`socket`", unit)?;
    }
    warn_of_folder(config.metrics.job_map_dir.as_deref(), "`job_map_dir` under [metrics]", unit);
    // Where there is a collector, it makes the reports.
    if config.collector.urls().is_empty() {
        warn_of_folder(config.report.folder.as_deref(), REPORT_FOLDER, unit);
    }
    run(daemon::serve(config))
}

pub fn collector(config: Config) -> Result<()> {
    let unit = "sgpu-collector";
    start_logging();
    require_folder(&config.state_dir, "`state_dir`", unit)?;
    warn_of_folder(config.report.folder.as_deref(), REPORT_FOLDER, unit);
    run(collector::serve(config))
}

fn require_folder(folder: &Path, setting: &str, unit: &str) -> Result<()> {
    sandbox::check_writable(folder, setting, unit).map_err(systemd::needs_admin)
}

/// For a folder that is not worth stopping the recording for.
fn warn_of_folder(folder: Option<&Path>, setting: &str, unit: &str) {
    if let Some(folder) = folder
        && let Err(error) = sandbox::check_writable(folder, setting, unit)
    {
        tracing::warn!("{error}");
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
