//! Accepts HTTP requests, authenticates their senders, and applies limits to each sender. A sender
//! who floods the server or stalls therefore cannot shut out anyone else.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::ApiError;
use super::auth::identity::{Authenticator, Sender};
use super::threads::ThreadLimit;
use crate::model::Uid;
use crate::wire::v1::routes::{IMPORT, PUSH};

const MAX_HEADER_BYTES: usize = 16 << 10;
const MAX_QUERY_BYTES: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// The limit for all the batches that are in memory at once. After an outage, every node has a
/// backlog to send.
const MAX_BUFFERED_BYTES: usize = 32 << 20;
/// The limit on each user's open requests. Root has no limit, because all the nodes send as root.
const MAX_REQUESTS: usize = 32;
/// The limit on connections whose sender is not known yet. Above it, the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 512;
/// The limit on connections for metrics and web pages, so that they cannot use up the daemon's file
/// descriptors. Above it, the oldest is dropped.
const MAX_PUBLIC_CONNECTIONS: usize = 64;
/// Anyone can make the server check a credential, so those checks get only some of the threads.
const CHECKING_THREADS: usize = 8;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// A semaphore for each user.
#[derive(Default)]
pub struct UserSemaphores(Mutex<HashMap<Uid, Arc<Semaphore>>>);

impl UserSemaphores {
    pub fn for_user(&self, uid: Uid, size: usize) -> Arc<Semaphore> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(all.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(size))))
    }
}

/// The verified sender of a request, and its parsed message.
pub struct Authenticated<T>(pub Uid, pub T);

#[derive(Clone)]
struct Admitted(Uid, Bytes);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Authenticated<T> {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, _: &S) -> Result<Self, ApiError> {
        let unknown = ApiError(StatusCode::UNAUTHORIZED, "the sender is not known".to_owned());
        let Admitted(uid, body) = request.extensions_mut().remove().ok_or(unknown)?;
        let malformed = |error: serde_json::Error| {
            ApiError(StatusCode::BAD_REQUEST, format!("the request is malformed: {error}"))
        };
        Ok(Self(uid, serde_json::from_slice(&body).map_err(malformed)?))
    }
}

/// The other end of a connection.
#[derive(Clone)]
enum Peer {
    /// The kernel has reported the uid of this client of the Unix socket.
    Local(Uid),
    /// This client is on TCP. `is_authenticated` is set when its credential has been verified.
    Remote { authenticator: Arc<Authenticator>, is_authenticated: Arc<AtomicBool> },
}

struct Limits {
    requests: UserSemaphores,
    bytes: Semaphore,
    checks: ThreadLimit,
}

fn with_limits(routes: Router) -> Router {
    let limits = Limits {
        requests: UserSemaphores::default(),
        bytes: Semaphore::new(MAX_BUFFERED_BYTES),
        checks: ThreadLimit::new(CHECKING_THREADS),
    };
    routes.layer(from_fn_with_state(Arc::new(limits), admit))
}

/// Authenticates a request, applies the limits and reads the body. The sender is checked first, so
/// that an unauthenticated client cannot make the server hold a body in memory.
async fn admit(
    State(limits): State<Arc<Limits>>,
    Extension(peer): Extension<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let (uid, sender) = authenticate(peer, &parts, &limits).await?;
    let has_records = [PUSH, IMPORT].contains(&parts.uri.path());
    if has_records && uid != Uid::ROOT {
        let reason = "only root may send records: run this as root, or import with --db";
        return Err(refuse(StatusCode::FORBIDDEN, reason));
    }
    let length = body_length(&parts, if has_records { MAX_BATCH_BYTES } else { MAX_QUERY_BYTES })?;

    let max_requests = if uid == Uid::ROOT { Semaphore::MAX_PERMITS } else { MAX_REQUESTS };
    let open_requests = limits.requests.for_user(uid, max_requests);
    let _request_permit = open_requests.try_acquire().map_err(|_| {
        let reason = format!("you have {MAX_REQUESTS} requests open: wait for those to finish");
        ApiError(StatusCode::TOO_MANY_REQUESTS, reason)
    })?;
    let buffered_bytes = if has_records { length as u32 } else { 0 };
    let _buffer_permit =
        timeout(HEADER_TIMEOUT, limits.bytes.acquire_many(buffered_bytes)).await.map_err(|_| {
            refuse(StatusCode::SERVICE_UNAVAILABLE, "it is busy with other nodes' records")
        })?;

    let body = read_body(body, length).await?;
    if sender.is_some_and(|sender| !sender.has_signed(&body)) {
        let reason = "the request was altered after it was signed";
        return Err(refuse(StatusCode::UNAUTHORIZED, reason));
    }
    parts.extensions.insert(Admitted(uid, body));
    Ok(next.run(Request::from_parts(parts, Body::empty())).await)
}

/// Returns the caller's uid. For a remote caller it also returns the verified credential, against
/// which the body must still be checked.
async fn authenticate(
    peer: Peer,
    parts: &Parts,
    limits: &Limits,
) -> Result<(Uid, Option<Sender>), ApiError> {
    match peer {
        Peer::Local(uid) => Ok((uid, None)),
        Peer::Remote { authenticator, is_authenticated } => {
            let route = parts.uri.path().to_owned();
            let credential =
                header_text(parts, header::AUTHORIZATION).unwrap_or_default().to_owned();
            let checked = limits.checks.run(move || authenticator.check(&route, &credential)).await;
            let sender = checked.map_err(|error| {
                tracing::debug!("a request was not authenticated: {error:#}");
                ApiError(StatusCode::UNAUTHORIZED, format!("{error:#}"))
            })?;
            is_authenticated.store(true, Ordering::Relaxed);
            Ok((sender.uid, Some(sender)))
        }
    }
}

fn body_length(parts: &Parts, max_bytes: usize) -> Result<usize, ApiError> {
    let length: usize = header_text(parts, header::CONTENT_LENGTH)
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| refuse(StatusCode::LENGTH_REQUIRED, "the request needs a Content-Length"))?;
    if length > max_bytes {
        let reason = format!("the request is larger than {} MiB", max_bytes >> 20);
        return Err(ApiError(StatusCode::PAYLOAD_TOO_LARGE, reason));
    }
    Ok(length)
}

async fn read_body(body: Body, length: usize) -> Result<Bytes, ApiError> {
    match timeout(BODY_TIMEOUT, axum::body::to_bytes(body, length)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(refuse(StatusCode::BAD_REQUEST, "the request is cut short")),
        Err(_) => {
            let reason = format!("the request did not arrive within {BODY_TIMEOUT:?}");
            Err(ApiError(StatusCode::REQUEST_TIMEOUT, reason))
        }
    }
}

fn header_text(parts: &Parts, name: header::HeaderName) -> Option<&str> {
    parts.headers.get(name)?.to_str().ok()
}

fn refuse(status: StatusCode, reason: &str) -> ApiError {
    ApiError(status, reason.to_owned())
}

fn with_peer(routes: Router, peer: Peer) -> Router {
    Router::new().fallback_service(routes).layer(Extension(peer))
}

async fn serve_http(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router) {
    let service = TowerToHyperService::new(routes);
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false)
        .half_close(true);
    // A client that hangs up or stalls harms only itself.
    match timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(socket), service)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::debug!("a connection ended with an error: {error}"),
        Err(_) => tracing::debug!("a connection was closed after {CONNECTION_TIMEOUT:?}"),
    }
}

/// Waits after a failed `accept`. The likely cause is a lack of file descriptors, and the wait lets
/// some connections end.
async fn pause_after(error: std::io::Error) {
    tracing::debug!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(100)).await;
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            Err(error) => pause_after(error).await,
        }
    }
}

/// Serves the daemon's Unix socket until the future is dropped.
pub async fn serve_local(listener: UnixListener, routes: Router) {
    let routes = with_limits(routes);
    let connections = UserSemaphores::default();
    loop {
        let accepted = listener
            .accept()
            .await
            .and_then(|(socket, _)| Ok((Uid(socket.peer_cred()?.uid()), socket)));
        let (caller, socket) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                pause_after(error).await;
                continue;
            }
        };
        // A user may open more connections than requests, so that the extra requests can get an
        // error that explains the limit.
        let Ok(permit) = connections.for_user(caller, 2 * MAX_REQUESTS).try_acquire_owned() else {
            continue;
        };
        let routes = routes.clone();
        tokio::spawn(async move {
            serve_http(socket, with_peer(routes, Peer::Local(caller))).await;
            drop(permit);
        });
    }
}

/// Serves routes that check their own callers, or that are public, until the future is dropped.
pub async fn serve_anyone(listener: TcpListener, routes: Router) {
    let mut open: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let socket = accept(&listener).await;
        open.retain(|task| !task.is_finished());
        for oldest in open.drain(..open.len().saturating_sub(MAX_PUBLIC_CONNECTIONS)) {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve_http(socket, routes.clone())).abort_handle());
    }
}

/// Serves authenticated requests from other hosts until the future is dropped.
pub async fn serve_remote(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    identity: Authenticator,
    routes: Router,
) {
    let routes = with_limits(routes);
    let authenticator = Arc::new(identity);
    let mut unauthenticated: VecDeque<(AbortHandle, Arc<AtomicBool>)> = VecDeque::new();
    loop {
        let socket = accept(&listener).await;
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!("cannot set TCP_NODELAY: {error}");
        }
        unauthenticated.retain(|(task, is_authenticated)| {
            !task.is_finished() && !is_authenticated.load(Ordering::Relaxed)
        });
        let excess = unauthenticated.len().saturating_sub(MAX_UNAUTHENTICATED);
        for (oldest, _) in unauthenticated.drain(..excess) {
            oldest.abort();
        }

        let is_authenticated = Arc::new(AtomicBool::new(false));
        let peer = Peer::Remote {
            authenticator: Arc::clone(&authenticator),
            is_authenticated: Arc::clone(&is_authenticated),
        };
        let routes = routes.clone();
        let tls = tls.clone();
        let task = tokio::spawn(async move {
            let Some(tls) = tls else { return serve_http(socket, with_peer(routes, peer)).await };
            match timeout(HEADER_TIMEOUT, tls.accept(socket)).await {
                Ok(Ok(socket)) => serve_http(socket, with_peer(routes, peer)).await,
                Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
                Err(_) => tracing::debug!("a TLS handshake timed out"),
            }
        });
        unauthenticated.push_back((task.abort_handle(), is_authenticated));
    }
}
