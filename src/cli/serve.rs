//! `sgpu daemon` and `sgpu collector`.

use std::path::Path;

use anyhow::Result;

use crate::config::Config;
use crate::sys::systemd::{self, sandbox};
use crate::{collector, daemon};

const REPORT_FOLDER: &str = "`folder` under [report]";

pub fn daemon(config: Config) -> Result<()> {
    let unit = "sgpu";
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
    require_folder(&config.state_dir, "`state_dir`", unit)?;
    warn_of_folder(config.report.folder.as_deref(), REPORT_FOLDER, unit);
    run(collector::serve(config))
}

fn require_folder(folder: &Path, setting: &str, unit: &str) -> Result<()> {
    sandbox::check_writable(folder, setting, unit).map_err(systemd::needs_admin)
}

/// Only warns, for a folder whose loss is no reason to stop the recording.
fn warn_of_folder(folder: Option<&Path>, setting: &str, unit: &str) {
    if let Some(folder) = folder
        && let Err(error) = sandbox::check_writable(folder, setting, unit)
    {
        tracing::warn!("{error}");
    }
}

fn run(service: impl Future<Output = Result<()>>) -> Result<()> {
    // The number of threads is kept low, because each keeps its own arena of memory.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(24)
        .build()?;
    let result = runtime.block_on(service);
    // A long query must not hold up the exit.
    runtime.shutdown_background();
    result
}
