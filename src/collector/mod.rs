//! The collector: takes every node's records, and answers for them all. One thread writes
//! (`writer`), one asks Slurm (`slurm_poller`), and the main one serves.

mod slurm_poller;
mod time;
mod writer;

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsAcceptor;

use crate::api::ApiError;
use crate::api::auth::identity::Authenticator;
use crate::api::server::{self, Authenticated};
use crate::config::{self, Config};
use crate::model::Uid;
use crate::model::replication::{Ack, Batch, BatchVersion};
use crate::query::service::{self, Host};
use crate::scheduler;
use crate::store::{DbLocation, NameTaken};
use crate::sys::state_dir::StateDir;
use crate::sys::systemd::{self, notify};
use crate::sys::{listen, signals, tls};
use crate::wire::v1::Retirement;
use crate::wire::v1::routes::{PUSH, RETIRE};
use slurm_poller::ClusterPoller;
use writer::Writer;

const MAX_OPEN_FILES: u64 = 65_536;
/// The longest name of a node, a cluster or an epoch's token.
const MAX_NAME_BYTES: usize = 255;

struct AppState {
    writer: Writer,
    slurm_poller: ClusterPoller,
}

/// The settings for listening, after they have been checked.
struct Endpoint {
    listen: String,
    authenticator: Authenticator,
    tls: Option<TlsAcceptor>,
}

impl Endpoint {
    fn new(settings: &config::Collector) -> Result<Self> {
        let listen = settings.listen.clone().context(
            "the config does not say where to listen: set `listen = \"0.0.0.0:9410\"` \
             under [collector]",
        )?;
        listen::check_form(&listen)?;
        let authenticator = Authenticator::new(settings)?;
        let tls = match (&settings.cert_file, &settings.cert_key_file) {
            (None, None) => None,
            (Some(chain), Some(key)) => Some(Arc::new(tls::server(chain, key)?).into()),
            (Some(_), None) => anyhow::bail!(
                "`cert_file` is set, but TLS needs both files: set `cert_key_file` under \
                 [collector]"
            ),
            (None, Some(_)) => anyhow::bail!(
                "`cert_key_file` is set, but TLS needs both files: set `cert_file` \
                 under [collector]"
            ),
        };
        Ok(Self { listen, authenticator, tls })
    }

    async fn bind(&self) -> Result<TcpListener> {
        let address = listen::resolve(&self.listen).await?;
        listen::warn_if_unreachable(&self.listen, address);
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(socket.listen(4096)?)
    }
}

pub async fn serve(config: Config) -> Result<()> {
    crate::sys::panics::exit_when_a_thread_dies();
    let stop = signals::stop_signal()?;
    let endpoint = Endpoint::new(&config.collector).map_err(systemd::needs_admin)?;
    let location = DbLocation::of_collector(&config).map_err(systemd::needs_admin)?;
    let _state_dir_lock = match location {
        DbLocation::File(_) => Some(StateDir::claim(&config, "collector")?),
        DbLocation::Postgres(_) => None,
    };
    if let Err(error) = raise_open_file_limit() {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }

    let (listing_sender, listings) = scheduler::listing_channel();
    let state = Arc::new(AppState {
        writer: Writer::start(location.clone(), &config).await?,
        slurm_poller: ClusterPoller::start(&config, listing_sender).await,
    });
    let listener = endpoint
        .bind()
        .await
        .with_context(|| format!("cannot listen at {}: set another `listen`", endpoint.listen))?;
    let time = state.writer.time.clone();
    scheduler::start(&config, location.clone(), None, listings, move || time.borrow().clone())
        .map_err(systemd::needs_admin)?;
    tracing::info!("collecting into {location}, and answering at {}", listener.local_addr()?);

    let query_state = Arc::clone(&state);
    let queries = service::routes(
        location,
        &config,
        Host::Collector {
            own_cluster: Box::new(move || query_state.slurm_poller.own_cluster()),
            time: state.writer.time.clone(),
        },
    );
    let routes = Router::new()
        .route(PUSH, post(push))
        .route(RETIRE, post(retire))
        .with_state(state)
        .merge(queries)
        .merge(scheduler::notify::routes(&config));
    notify::ready();
    tokio::select! {
        () = server::serve_remote(listener, endpoint.tls, endpoint.authenticator, routes) => {}
        () = stop => {}
    }
    notify::stopping();
    // What is not yet committed is not acknowledged, and will be sent again.
    tracing::info!("stopped");
    Ok(())
}

/// Each node that waits for its turn holds a connection.
fn raise_open_file_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit.min(MAX_OPEN_FILES), hard_limit)
}

fn check_batch(batch: &Batch) -> Result<(), ApiError> {
    let names = [&batch.token, &batch.cluster, &batch.node];
    if names.iter().any(|name| name.is_empty() || name.len() > MAX_NAME_BYTES) {
        let message = format!(
            "a node's and a cluster's name must have 1 to {MAX_NAME_BYTES} bytes: correct `node` or \
             `cluster` in the node's config"
        );
        return Err(ApiError(StatusCode::BAD_REQUEST, message));
    }
    if batch.version > BatchVersion::CURRENT {
        let message = format!(
            "this node runs a newer sgpu than the collector: it sends batches of version {}, and \
             the collector reads up to version {}. Upgrade sgpu on the collector's host",
            batch.version,
            BatchVersion::CURRENT
        );
        return Err(ApiError(StatusCode::UNPROCESSABLE_ENTITY, message));
    }
    Ok(())
}

async fn push(
    State(state): State<Arc<AppState>>,
    Authenticated(_, batch): Authenticated<Batch>,
) -> Result<Json<Ack>, ApiError> {
    check_batch(&batch)?;
    let listing = state.slurm_poller.listing(&batch.cluster, &batch.node);
    let node = batch.node.clone();
    let ack = state.writer.ingest(batch).await.map_err(|error| {
        let status = if error.is::<NameTaken>() {
            StatusCode::CONFLICT
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        ApiError(status, format!("{error:#}"))
    })?;
    for reason in &ack.rejected {
        tracing::warn!("a row from {node:?} is set aside: {reason:?}");
    }
    Ok(Json(Ack { listing, ..ack }))
}

async fn retire(
    State(state): State<Arc<AppState>>,
    Authenticated(caller, retirement): Authenticated<Retirement>,
) -> Result<Json<()>, ApiError> {
    if caller != Uid::ROOT {
        let message = "only root may retire a node: use sudo";
        return Err(ApiError(StatusCode::FORBIDDEN, message.to_owned()));
    }
    Ok(Json(state.writer.retire(retirement).await?))
}
