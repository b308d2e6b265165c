//! Offers the latest readings to other monitoring tools: /metrics, and a map of GPUs to jobs.
//! A failure here never stops the daemon.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::api::server;
use crate::config::Metrics;
use crate::query::access::exports_may_name_jobs;
use crate::query::service::DaemonState;
use crate::render::metrics::{self, JobLabels};
use crate::sys::atomic_write::{self, Durability};
use crate::sys::listen;

const RETRY: Duration = Duration::from_secs(5);

pub fn start(settings: &Metrics, state: &watch::Receiver<DaemonState>) {
    if let Some(address) = settings.listen.clone() {
        tokio::spawn(serve(address, state.clone(), settings.clone()));
    }
    if let Some(folder) = settings.job_map_dir.clone() {
        tokio::spawn(update_job_map(folder, state.clone(), settings.clone()));
    }
}

async fn serve(address: String, state: watch::Receiver<DaemonState>, settings: Metrics) {
    let scrape = move || {
        let state = state.borrow();
        let mut counters = state.counters.clone();
        counters.parts.push(("recording", state.is_fresh()));
        let may_name_jobs = exports_may_name_jobs(&settings, state.private);
        let jobs = if may_name_jobs { JobLabels::Shown } else { JobLabels::Hidden };
        let text = metrics::exposition(&state.status(), &counters, jobs);
        std::future::ready(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
    };
    let listener = bind_with_retries(&address).await;
    let bound = listener.local_addr().map_or(address, |bound| bound.to_string());
    tracing::info!("serving metrics at http://{bound}/metrics");
    server::serve_anyone(listener, Router::new().route("/metrics", get(scrape))).await;
}

async fn bind_with_retries(address: &str) -> TcpListener {
    let mut has_warned = false;
    loop {
        match bind(address).await {
            Ok(listener) => return listener,
            Err(_) if has_warned => tokio::time::sleep(RETRY).await,
            Err(error) => {
                has_warned = true;
                tracing::warn!(
                    "cannot serve metrics at {address}, and will keep trying: {error}. Stop what \
                     listens there, such as dcgm-exporter, or set another `listen` under [metrics]"
                );
            }
        }
    }
}

async fn bind(setting: &str) -> anyhow::Result<TcpListener> {
    let address = listen::resolve(setting).await?;
    let listener = TcpListener::bind(address).await?;
    listen::warn_if_unreachable(setting, address);
    Ok(listener)
}

async fn update_job_map(
    folder: PathBuf,
    mut state: watch::Receiver<DaemonState>,
    settings: Metrics,
) {
    let mut written = None;
    let mut has_warned = false;
    while state.changed().await.is_ok() {
        let files = job_map_files(&state.borrow(), &settings);
        if written.as_ref() == Some(&files) {
            continue;
        }
        let target = folder.clone();
        let write = move || {
            write_job_map(&target, &files)?;
            Ok(files)
        };
        let result = crate::api::blocking(write).await;
        if let Err(error) = &result
            && !has_warned
        {
            tracing::warn!(
                "cannot write the job map in {}: {error:#}; correct `job_map_dir` under [metrics]",
                folder.display()
            );
        }
        has_warned = result.is_err();
        written = result.ok();
    }
}

/// Returns the name and the content of each file.
fn job_map_files(state: &DaemonState, settings: &Metrics) -> BTreeMap<String, String> {
    let may_name_jobs = exports_may_name_jobs(settings, state.private);
    metrics::job_map(if may_name_jobs { &state.status.gpus } else { &[] })
}

fn write_job_map(folder: &Path, files: &BTreeMap<String, String>) -> io::Result<()> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    for (name, jobs) in files {
        atomic_write::write(&folder.join(name), jobs.as_bytes(), 0o644, Durability::Unsynced)?;
    }
    // Only files that are named like a GPU or an instance, such as `3` or `3.1`, are deleted.
    let is_stale = |name: &str| {
        name.splitn(2, '.').all(|part| part.parse::<u8>().is_ok()) && !files.contains_key(name)
    };
    for entry in fs::read_dir(folder)?.flatten() {
        if entry.file_name().to_str().is_some_and(is_stale) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
