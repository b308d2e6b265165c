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

/// The longest name of a node, a cluster or a stream.
const MAX_NAME_BYTES: usize = 255;

struct AppState {
    writer: Writer,
    slurm_poller: ClusterPoller,
}

/// What the config says of how to listen, checked.
struct Endpoint {
    listen: String,
    identity: Authenticator,
    tls: Option<TlsAcceptor>,
}

impl Endpoint {
    fn new(settings: &config::Collector) -> Result<Self> {
        let listen = settings.listen.clone().context(
            "nothing says where to listen: set `listen = \"0.0.0.0:9410\"` under [collector]",
        )?;
        listen::check_form(&listen)?;
        let identity = Authenticator::new(settings)?;
        let tls = match (&settings.cert_file, &settings.cert_key_file) {
            (None, None) => None,
            (Some(chain), Some(key)) => Some(Arc::new(tls::server(chain, key)?).into()),
            _ => anyhow::bail!("TLS needs both `cert_file` and `cert_key_file`"),
        };
        Ok(Self { listen, identity, tls })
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
    let place = DbLocation::of_collector(&config).map_err(systemd::needs_admin)?;
    let _home = matches!(place, DbLocation::File(_))
        .then(|| StateDir::claim(&config, "collector"))
        .transpose()?;
    // Each node that waits its turn holds a connection.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most);
    }

    let state = Arc::new(AppState {
        writer: Writer::start(place.clone(), &config).await?,
        slurm_poller: ClusterPoller::start(&config).await,
    });
    let listener = endpoint
        .bind()
        .await
        .with_context(|| format!("cannot listen at {}: set another `listen`", endpoint.listen))?;
    let time = state.writer.time.clone();
    scheduler::start(&config, place.clone(), None, move || time.borrow().clone())
        .map_err(systemd::needs_admin)?;
    tracing::info!("collecting into {place}, and answering at {}", listener.local_addr()?);

    let own = Arc::clone(&state);
    let questions = service::routes(
        place,
        &config,
        Host::Collector {
            own_cluster: Box::new(move || own.slurm_poller.own_cluster()),
            time: state.writer.time.clone(),
        },
    );
    let routes = Router::new()
        .route(PUSH, post(push))
        .route(RETIRE, post(retire))
        .with_state(state)
        .merge(questions);
    notify::ready();
    tokio::select! {
        () = server::serve_remote(listener, endpoint.tls, endpoint.identity, routes) => {}
        () = stop => {}
    }
    notify::stopping();
    // What is not yet committed is not acknowledged, and will be sent again.
    tracing::info!("stopped");
    Ok(())
}

async fn push(
    State(state): State<Arc<AppState>>,
    Authenticated(_, batch): Authenticated<Batch>,
) -> Result<Json<Ack>, ApiError> {
    if ![&batch.token, &batch.cluster, &batch.node]
        .iter()
        .all(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
    {
        return Err(ApiError(
            StatusCode::BAD_REQUEST,
            format!("a node's and a cluster's name must have 1 to {MAX_NAME_BYTES} bytes"),
        ));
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
    let (listing, node) =
        (state.slurm_poller.listing(&batch.cluster, &batch.node), batch.node.clone());
    let ack = state.writer.ingest(batch).await.map_err(|error| {
        let status = if error.is::<NameTaken>() {
            StatusCode::CONFLICT
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        ApiError(status, format!("{error:#}"))
    })?;
    ack.rejected
        .iter()
        .for_each(|reason| tracing::warn!("a row from {node:?} is set aside: {reason:?}"));
    Ok(Json(Ack { listing, ..ack }))
}

async fn retire(
    State(state): State<Arc<AppState>>,
    Authenticated(caller, order): Authenticated<Retirement>,
) -> Result<Json<()>, ApiError> {
    if caller != Uid::ROOT {
        return Err(ApiError(StatusCode::FORBIDDEN, "only root may retire a node".to_owned()));
    }
    Ok(Json(state.writer.retire(order).await?))
}
