//! Takes HTTP requests, learns who sends them, and holds each sender to limits, so that one who
//! floods or stalls shuts out nobody else.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::ApiError;
use super::auth::identity::Authenticator;
use super::threads::ThreadLimit;
use crate::model::Uid;
use crate::wire::v1::routes::{IMPORT, PUSH};

const MAX_HEADER_BYTES: usize = 16 << 10;
const MAX_QUESTION_BYTES: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Of all the batches in hand: after an outage, every node has a backlog.
const MAX_BUFFERED_BYTES: usize = 32 << 20;
/// For each user but root, whose are the nodes'.
const MAX_REQUESTS: usize = 32;
/// Connections whose sender is not yet known. Past this, the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 512;
/// The same for scrapes and pages, which must leave the daemon its descriptors.
const MAX_ANYONE: usize = 64;
/// Anyone can make us check a credential, so that must leave threads for the known senders.
const CHECKING_THREADS: usize = 8;
const HEADER_DEADLINE: Duration = Duration::from_secs(5);
const BODY_DEADLINE: Duration = Duration::from_secs(10);
pub(super) const CONNECTION_DEADLINE: Duration = Duration::from_secs(30);

/// A semaphore for each user.
#[derive(Default)]
pub struct Allowances(Mutex<HashMap<Uid, Arc<Semaphore>>>);

impl Allowances {
    pub fn of(&self, uid: Uid, size: usize) -> Arc<Semaphore> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(all.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(size))))
    }
}

/// A request's sender and its message.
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

#[derive(Clone)]
enum Peer {
    /// The kernel has said who.
    Local(Uid),
    /// The flag is set once the sender is known.
    Remote(Arc<Authenticator>, Arc<AtomicBool>),
}

struct Limits {
    requests: Allowances,
    bytes: Semaphore,
    checks: ThreadLimit,
}

fn guarded(routes: Router) -> Router {
    let limits = Limits {
        requests: Allowances::default(),
        bytes: Semaphore::new(MAX_BUFFERED_BYTES),
        checks: ThreadLimit::new(CHECKING_THREADS),
    };
    routes.layer(from_fn_with_state(Arc::new(limits), admit))
}

/// The sender is checked first, so that a stranger can make us hold no body.
async fn admit(
    State(limits): State<Arc<Limits>>,
    Extension(peer): Extension<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refusal = |status: StatusCode, why: &str| ApiError(status, why.to_owned());
    let (mut parts, body) = request.into_parts();
    let text =
        |name: header::HeaderName| parts.headers.get(name).and_then(|value| value.to_str().ok());
    let (route, credential) =
        (parts.uri.path().to_owned(), text(header::AUTHORIZATION).unwrap_or_default().to_owned());
    let is_push = [PUSH, IMPORT].contains(&route.as_str());
    let (uid, sender) = match peer {
        Peer::Local(uid) => (uid, None),
        Peer::Remote(identity, known) => {
            let sender = limits.checks.run(move || identity.check(&route, &credential)).await;
            let sender =
                sender.map_err(|error| refusal(StatusCode::UNAUTHORIZED, &format!("{error:#}")))?;
            known.store(true, Ordering::Relaxed);
            (sender.uid, Some(sender))
        }
    };
    if is_push && uid != Uid::ROOT {
        return Err(refusal(
            StatusCode::FORBIDDEN,
            "only root may send records: run this as root, or import with --db",
        ));
    }
    let most = if is_push { MAX_BATCH_BYTES } else { MAX_QUESTION_BYTES };
    let length = text(header::CONTENT_LENGTH).and_then(|text| text.parse::<usize>().ok());
    let length =
        length.ok_or(refusal(StatusCode::LENGTH_REQUIRED, "the request needs a Content-Length"))?;
    if length > most {
        return Err(ApiError(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is larger than {} MiB", most >> 20),
        ));
    }
    let place = limits
        .requests
        .of(uid, if uid == Uid::ROOT { Semaphore::MAX_PERMITS } else { MAX_REQUESTS });
    let _place = place.try_acquire().map_err(|_| {
        ApiError(
            StatusCode::TOO_MANY_REQUESTS,
            format!("you have {MAX_REQUESTS} requests open: wait for those"),
        )
    })?;
    let room = timeout(
        HEADER_DEADLINE,
        limits.bytes.acquire_many(if is_push { length as u32 } else { 0 }),
    )
    .await;
    let _room = room.map_err(|_| {
        refusal(StatusCode::SERVICE_UNAVAILABLE, "it is busy with other nodes' records")
    })?;

    let body = timeout(BODY_DEADLINE, axum::body::to_bytes(body, length)).await.map_err(|_| {
        ApiError(
            StatusCode::REQUEST_TIMEOUT,
            format!("the request did not arrive within {BODY_DEADLINE:?}"),
        )
    })?;
    let body = body.map_err(|_| refusal(StatusCode::BAD_REQUEST, "the request is cut short"))?;
    if sender.is_some_and(|sender| !sender.has_signed(&body)) {
        return Err(refusal(
            StatusCode::UNAUTHORIZED,
            "the request was altered after it was signed",
        ));
    }
    parts.extensions.insert(Admitted(uid, body));
    Ok(next.run(Request::from_parts(parts, Body::empty())).await)
}

fn from(routes: Router, peer: Peer) -> Router {
    Router::new().fallback_service(routes).layer(Extension(peer))
}

async fn converse(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router) {
    let service = TowerToHyperService::new(routes);
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_DEADLINE)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false)
        .half_close(true);
    // A client that hangs up or stalls harms only itself.
    let _ =
        timeout(CONNECTION_DEADLINE, http.serve_connection(TokioIo::new(socket), service)).await;
}

/// Out of descriptors, most likely: lets some connections end.
async fn pause() {
    tokio::time::sleep(Duration::from_millis(100)).await;
}

/// Runs until it is dropped.
pub async fn serve_local(listener: UnixListener, routes: Router) {
    let (routes, connections) = (guarded(routes), Allowances::default());
    loop {
        let accepted = listener
            .accept()
            .await
            .and_then(|(socket, _)| Ok((Uid(socket.peer_cred()?.uid()), socket)));
        let Ok((caller, socket)) = accepted else {
            pause().await;
            continue;
        };
        // Room for a few more than may ask, so that those can be told why not.
        let Ok(place) = connections.of(caller, 2 * MAX_REQUESTS).try_acquire_owned() else {
            continue;
        };
        let routes = routes.clone();
        tokio::spawn(async move {
            converse(socket, from(routes, Peer::Local(caller))).await;
            drop(place);
        });
    }
}

/// For routes that check their own callers, or need not. Runs until it is dropped.
pub async fn serve_anyone(listener: TcpListener, routes: Router) {
    let mut open: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            pause().await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        open.drain(..open.len().saturating_sub(MAX_ANYONE)).for_each(|task| task.abort());
        open.push_back(tokio::spawn(converse(socket, routes.clone())).abort_handle());
    }
}

/// Runs until it is dropped.
pub async fn serve_remote(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    identity: Authenticator,
    routes: Router,
) {
    let (routes, identity) = (guarded(routes), Arc::new(identity));
    let mut unauthenticated: VecDeque<(AbortHandle, Arc<AtomicBool>)> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            pause().await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        unauthenticated
            .retain(|(task, known)| !task.is_finished() && !known.load(Ordering::Relaxed));
        unauthenticated
            .drain(..unauthenticated.len().saturating_sub(MAX_UNAUTHENTICATED))
            .for_each(|(task, _)| task.abort());

        let known = Arc::new(AtomicBool::new(false));
        let (routes, tls, peer) =
            (routes.clone(), tls.clone(), Peer::Remote(Arc::clone(&identity), Arc::clone(&known)));
        let task = tokio::spawn(async move {
            let Some(tls) = tls else { return converse(socket, from(routes, peer)).await };
            if let Ok(Ok(socket)) = timeout(HEADER_DEADLINE, tls.accept(socket)).await {
                converse(socket, from(routes, peer)).await;
            }
        });
        unauthenticated.push_back((task.abort_handle(), known));
    }
}
