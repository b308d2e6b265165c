//! Serves the questions over HTTP on a Unix socket. The kernel says who asks, and the rule of
//! privacy is applied here and nowhere else.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};

use super::{JobQuestion, LiveQuestion, Question, Reply};
use crate::model::{BooksQuery, RunFilter, Uid, Visible};
use crate::process::Users;
use crate::store::Store;

const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_QUERIES: usize = 4;
/// For each user, so that one who floods the socket shuts out nobody else.
const MAX_CONNECTIONS: usize = 32;
const HEADER_DEADLINE: Duration = Duration::from_secs(5);
const QUERY_DEADLINE: Duration = Duration::from_secs(20);
pub(super) const CONNECTION_DEADLINE: Duration = Duration::from_secs(30);

/// What the recording side tells the serving side.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Unknown until Slurm has answered, and records are private until then.
    pub private: Option<bool>,
    /// Why something is not being recorded.
    pub problems: Vec<String>,
}

pub struct Service {
    database: PathBuf,
    health: watch::Receiver<Health>,
    /// Returns when the books are up to date, or when that takes too long.
    freshen: Box<dyn Fn() + Send + Sync>,
    idle_stores: Mutex<Vec<Store>>,
    users: Mutex<Users>,
    queries: Arc<Semaphore>,
}

impl Service {
    pub fn new(
        database: PathBuf,
        health: watch::Receiver<Health>,
        freshen: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            database,
            health,
            freshen: Box::new(freshen),
            idle_stores: Mutex::default(),
            users: Mutex::new(Users::start()),
            queries: Arc::new(Semaphore::new(MAX_QUERIES)),
        }
    }

    fn answer<Q: Question>(&self, question: &Q, caller: Uid) -> Result<Reply<Q::Answer>> {
        let own_name = || self.users.lock().unwrap_or_else(PoisonError::into_inner).name(caller);
        // The first call starts the look-up, which is usually done by the second.
        own_name();
        (self.freshen)();
        let health = self.health.borrow().clone();
        let is_admin = caller == Uid::ROOT || caller.0 == nix::unistd::geteuid().as_raw();
        let visible = if is_admin || health.private == Some(false) {
            Visible::All
        } else {
            Visible::Only(caller)
        };

        let stores = || self.idle_stores.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = stores().pop();
        let mut store = idle.map_or_else(|| Store::open_read_only(&self.database), Ok)?;
        let mut reply = store.read(QUERY_DEADLINE, |store| question.answer(store, visible))?;
        stores().push(store);

        let names: Vec<String> = own_name().into_iter().chain([caller.to_string()]).collect();
        if visible != Visible::All && question.concerns_others(&names) {
            let why = if health.private.is_some() {
                "(PrivateData)"
            } else {
                "until Slurm says that they need not be"
            };
            reply.warnings.push(format!("other users' jobs are private here {why}"));
        }
        reply.warnings.extend(health.problems);
        Ok(reply)
    }
}

async fn handle<Q: Question>(
    State(service): State<Arc<Service>>,
    Extension(caller): Extension<Uid>,
    Json(question): Json<Q>,
) -> Result<Json<Reply<Q::Answer>>, (StatusCode, String)> {
    let turn = Arc::clone(&service.queries).acquire_owned().await;
    let work = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        service.answer(&question, caller)
    });
    let reply = work.await.map_err(anyhow::Error::from).flatten();
    reply.map(Json).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))
}

fn route<Q: Question>(router: Router<Arc<Service>>) -> Router<Arc<Service>> {
    router.route(Q::ROUTE, post(handle::<Q>))
}

/// Runs until it is dropped.
pub async fn serve(listener: UnixListener, service: Service) {
    let routes =
        [route::<RunFilter>, route::<BooksQuery>, route::<JobQuestion>, route::<LiveQuestion>];
    let router = routes.into_iter().fold(Router::new(), |router, add| add(router));
    let router = router.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(Arc::new(service));
    let mut allowances: HashMap<Uid, Arc<Semaphore>> = HashMap::new();
    loop {
        let accepted = listener
            .accept()
            .await
            .and_then(|(socket, _)| Ok((Uid(socket.peer_cred()?.uid()), socket)));
        let Ok((caller, socket)) = accepted else {
            // Out of descriptors, most likely: let some connections end.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let allowance =
            allowances.entry(caller).or_insert_with(|| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let Ok(place) = Arc::clone(allowance).try_acquire_owned() else { continue };
        let service = TowerToHyperService::new(router.clone().layer(Extension(caller)));
        tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE).keep_alive(false);
            // A client that hangs up or stalls harms only itself.
            let _ = tokio::time::timeout(
                CONNECTION_DEADLINE,
                http.serve_connection(TokioIo::new(socket), service),
            )
            .await;
            drop(place);
        });
    }
}
