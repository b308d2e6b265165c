//! What the daemon offers to other monitoring, from its last readings. No fault here stops it.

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
use crate::render::metrics;
use crate::sys::atomic_write::{self, Durability};
use crate::sys::listen;

const RETRY: Duration = Duration::from_secs(5);

pub fn start(settings: &Metrics, health: &watch::Receiver<DaemonState>) {
    if let Some(address) = settings.listen.clone() {
        tokio::spawn(serve(address, health.clone(), settings.clone()));
    }
    if let Some(folder) = settings.job_map_dir.clone() {
        tokio::spawn(keep_job_map(folder, health.clone(), settings.clone()));
    }
}

async fn serve(address: String, health: watch::Receiver<DaemonState>, settings: Metrics) {
    let scrape = move || {
        let health = health.borrow();
        let mut vitals = health.vitals.clone();
        vitals.parts.push(("recording", health.is_fresh()));
        let text = metrics::exposition(
            &health.status(),
            &vitals,
            exports_may_name_jobs(&settings, health.private),
        );
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    };
    let mut has_warned = false;
    let listener = loop {
        match bind(&address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => tracing::warn!(
                "cannot serve metrics at {address}, and will keep trying: {error}. Stop what listens there, such as dcgm-exporter, or set another `listen` under [metrics]"
            ),
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    };
    tracing::info!(
        "serving metrics at http://{}/metrics",
        listener.local_addr().map_or(address, |bound| bound.to_string())
    );
    server::serve_anyone(
        listener,
        Router::new().route("/metrics", get(move || std::future::ready(scrape()))),
    )
    .await;
}

async fn bind(setting: &str) -> anyhow::Result<TcpListener> {
    let address = listen::resolve(setting).await?;
    let listener = TcpListener::bind(address).await?;
    listen::warn_if_unreachable(setting, address);
    Ok(listener)
}

async fn keep_job_map(
    folder: PathBuf,
    mut health: watch::Receiver<DaemonState>,
    settings: Metrics,
) {
    let (mut written, mut has_warned) = (None, false);
    while health.changed().await.is_ok() {
        let files = {
            let health = health.borrow();
            metrics::job_map(if exports_may_name_jobs(&settings, health.private) {
                &health.status.gpus
            } else {
                &[]
            })
        };
        if written.as_ref() == Some(&files) {
            continue;
        }
        let place = folder.clone();
        let result =
            crate::api::blocking(move || Ok(write_job_map(&place, &files).map(|()| files)?)).await;
        if let Err(error) = &result
            && !has_warned
        {
            tracing::warn!(
                "cannot write the job map in {}: {error:#}; correct `job_map_dir` under [metrics]",
                folder.display()
            );
        }
        (has_warned, written) = (result.is_err(), result.ok());
    }
}

fn write_job_map(folder: &Path, files: &BTreeMap<String, String>) -> io::Result<()> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    for (name, jobs) in files {
        atomic_write::write(&folder.join(name), jobs.as_bytes(), 0o644, Durability::Unsynced)?;
    }
    let is_stale = |name: &str| {
        name.splitn(2, '.').all(|part| part.parse::<u8>().is_ok()) && !files.contains_key(name)
    };
    fs::read_dir(folder)?
        .flatten()
        .filter(|entry| entry.file_name().to_str().is_some_and(is_stale))
        .try_for_each(|entry| fs::remove_file(entry.path()))
}
