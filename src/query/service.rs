//! Answers the questions from a store. A daemon that has a collector asks that first.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use tokio::sync::watch;

use super::access::Access;
use super::runs::{QueryContext, reply};
use crate::accounting::timekeeper::ServiceTime;
use crate::api::client::CollectorClient;
use crate::api::server::Authenticated;
use crate::api::threads::{FairThreadLimit, SharedRefresh, ThreadLimit};
use crate::api::{ApiError, IMPORT, RELEASE};
use crate::config::Config;
use crate::host::process::Users;
use crate::model::import::{Import, Imported};
use crate::model::query::{
    ActionsQuery, ContainersQuery, GpusQuery, JobQuery, LiveQuery, ReplayQuery, Reply, ReportQuery,
    RunFilter, TimelineQuery, TotalsQuery,
};
use crate::model::{BootMs, DaemonCounters, Millis, NodeStatus, Uid, Visibility};
use crate::query::Query;
use crate::slurm::hostlist;
use crate::store::admin::damage;
use crate::store::{DbLocation, Store};
use crate::sys::clock;

/// How the warning about rows that are set aside ends.
pub const REJECTED_ADVICE: &str = "run `sgpu admin rejected` on its host";
const MAX_QUERIES: usize = 4;
/// So that one user's long queries leave room for others'.
const MAX_QUERIES_EACH: usize = 2;
/// A question with no more patience than this is a live view.
const LIVE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a question waits for new containers, new readings, and the collector to catch up.
const CONTAINERS_WAIT: Duration = Duration::from_secs(2);
const READINGS_WAIT: Duration = Duration::from_millis(300);
const RECORDS_WAIT: Duration = Duration::from_millis(600);
const QUERY_DEADLINE: Duration = Duration::from_secs(20);
/// How long a collector that the daemon already finds down is given.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// What a daemon's recording side tells its serving side.
#[derive(Clone, Debug, Default)]
pub struct DaemonState {
    /// Unknown until Slurm has answered.
    pub private: Option<bool>,
    pub status: NodeStatus,
    /// When the recording last told it.
    pub told: BootMs,
    /// False on a login host, whose daemon only vouches for its users.
    pub is_node: bool,
    /// Why the collector is not getting the records.
    pub unsent: Option<String>,
    pub vitals: DaemonCounters,
    pub time: ServiceTime,
}

impl DaemonState {
    pub fn is_fresh(&self) -> bool {
        clock::boot() - self.told < Millis::seconds(15)
    }

    /// If the recording has stalled, its last readings are not passed off as new.
    pub fn status(&self) -> NodeStatus {
        let mut status = self.status.clone();
        if !self.is_fresh() {
            (status.gpus, status.containers) = Default::default();
        }
        status
    }
}

/// What Slurm tells a collector of the cluster that it is in.
pub struct OwnCluster {
    pub name: String,
    pub private: Option<bool>,
    /// Those that should be reporting.
    pub gpu_nodes: Arc<[String]>,
    /// Those that Slurm has powered down.
    pub off_nodes: Arc<BTreeSet<String>>,
}

pub enum Host {
    Daemon {
        health: watch::Receiver<DaemonState>,
        /// Returns when the books, and the collector, are up to date, or when that takes too long.
        /// For a local question, new readings are enough.
        freshen: Box<dyn Fn(bool) + Send + Sync>,
        /// Returns when the list of containers is new, or when that takes too long.
        survey: Box<dyn Fn() + Send + Sync>,
        release: Box<dyn Fn(bool) -> Result<()> + Send + Sync>,
        /// Told when a query finds the database damaged.
        damaged: Box<dyn Fn() + Send + Sync>,
        collector: Option<Arc<CollectorClient>>,
    },
    Collector {
        own_cluster: Box<dyn Fn() -> Option<OwnCluster> + Send + Sync>,
        time: watch::Receiver<ServiceTime>,
    },
}

struct Service {
    place: DbLocation,
    host: Host,
    access: Access,
    config: Config,
    /// For imports.
    writer: Mutex<Option<Store>>,
    idle_stores: Mutex<Vec<Store>>,
    users: Mutex<Users>,
    queries: FairThreadLimit,
    /// Apart from the other queries, so that a live view never waits for a long one.
    live_queries: FairThreadLimit,
    imports: ThreadLimit,
    releases: ThreadLimit,
    new_containers: SharedRefresh,
    new_readings: SharedRefresh,
    new_records: SharedRefresh,
}

pub fn routes(place: DbLocation, config: &Config, host: Host) -> Router {
    fn route<Q: Query>(router: Router<Arc<Service>>) -> Router<Arc<Service>> {
        router.route(Q::ROUTE, post(handle::<Q>))
    }
    let service = Service {
        place,
        host,
        access: Access::new(&config.access),
        config: config.clone(),
        writer: Mutex::default(),
        idle_stores: Mutex::default(),
        users: Mutex::new(Users::start()),
        queries: FairThreadLimit::new(MAX_QUERIES, MAX_QUERIES_EACH),
        live_queries: FairThreadLimit::new(MAX_QUERIES, MAX_QUERIES_EACH),
        imports: ThreadLimit::new(1),
        releases: ThreadLimit::new(1),
        new_containers: SharedRefresh::default(),
        new_readings: SharedRefresh::default(),
        new_records: SharedRefresh::default(),
    };
    let routes = [
        route::<RunFilter>,
        route::<TotalsQuery>,
        route::<JobQuery>,
        route::<LiveQuery>,
        route::<GpusQuery>,
        route::<ContainersQuery>,
        route::<TimelineQuery>,
        route::<ReportQuery>,
        route::<ActionsQuery>,
        route::<ReplayQuery>,
    ];
    routes
        .into_iter()
        .fold(
            Router::new().route(IMPORT, post(import)).route(RELEASE, post(release)),
            |router, add| add(router),
        )
        .with_state(Arc::new(service))
        .merge(super::test_mail::routes(&config.mail))
}

async fn handle<Q: Query>(
    State(service): State<Arc<Service>>,
    Authenticated(caller, question): Authenticated<Q>,
) -> Result<Response, ApiError> {
    // The first call starts the look-up, which is usually done by the time it is needed.
    service.name(caller);
    let mut warnings = Vec::new();
    let is_local = question.is_local();
    if let Host::Daemon { health, collector, .. } = &service.host {
        if Q::NEEDS_CONTAINER_SCAN {
            service.refresh_containers().await;
        }
        service.refresh_records(is_local).await;
        let DaemonState { is_node, status, unsent, .. } = health.borrow().clone();
        if is_node || collector.is_none() {
            warnings = status.problems;
        }
        if let Some(collector) = collector.as_ref().filter(|_| !is_local) {
            let deadline = if unsent.is_some() { Q::TIMEOUT.min(LAST_CHANCE) } else { Q::TIMEOUT };
            match collector
                .post::<Reply<Q::Answer>>(Q::ROUTE, &question, Some(caller), deadline)
                .await
            {
                Ok(mut reply) => {
                    warnings
                        .retain(|own| reply.warnings.iter().all(|warning| !warning.ends_with(own)));
                    reply.warnings.extend(warnings.into_iter().chain(unsent));
                    return Ok(Json(reply).into_response());
                }
                Err(error) if is_node => {
                    warnings.push(format!("these are only this node's own records: {error:#}"))
                }
                Err(error) => return Err(ApiError(StatusCode::BAD_GATEWAY, format!("{error:#}"))),
            }
        }
    }

    let queries = if Q::TIMEOUT <= LIVE_TIMEOUT { &service.live_queries } else { &service.queries };
    let own = Arc::clone(&service);
    let answer = move || {
        let mut reply = own.answer(&question, caller).inspect_err(|error| match &own.host {
            Host::Daemon { damaged, .. } if damage::is_damage(error) => damaged(),
            _ => {}
        })?;
        reply.warnings.extend(warnings);
        // Encoding a long answer on the serving thread would hold up everyone else.
        Ok(serde_json::to_vec(&reply)?)
    };
    let json = queries.run(caller, answer).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Root, or the user that the service runs as.
fn is_administrator(caller: Uid) -> bool {
    caller == Uid::ROOT || caller.0 == nix::unistd::geteuid().as_raw()
}

async fn release(
    State(service): State<Arc<Service>>,
    Authenticated(caller, is_released): Authenticated<bool>,
) -> Result<Json<()>, ApiError> {
    if !is_administrator(caller) {
        return Err(ApiError(StatusCode::FORBIDDEN, "only root may do that: use sudo".to_owned()));
    }
    let own = Arc::clone(&service);
    let work = move || match &own.host {
        Host::Daemon { release, .. } => release(is_released),
        Host::Collector { .. } => anyhow::bail!("a collector has no GPUs: run this on the node"),
    };
    Ok(Json(service.releases.run(work).await?))
}

/// The server has let only root through.
async fn import(
    State(service): State<Arc<Service>>,
    Authenticated(_, runs): Authenticated<Vec<Import>>,
) -> Result<Json<Imported>, ApiError> {
    let own = Arc::clone(&service);
    let write = move || {
        let mut writer = own.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let store = writer
            .take()
            .filter(Store::is_usable)
            .map_or_else(|| Store::open(&own.place, own.config.timezone), Ok)?;
        let store: &Store = writer.insert(store);
        store.write(|| store.import(&runs))
    };
    Ok(Json(service.imports.run(write).await?))
}

impl Service {
    async fn refresh_containers(self: &Arc<Self>) {
        let service = Arc::clone(self);
        let refresh = move || {
            if let Host::Daemon { survey, .. } = &service.host {
                survey();
            }
        };
        self.new_containers.wait(CONTAINERS_WAIT, refresh).await;
    }

    /// For a local question, new readings are enough.
    async fn refresh_records(self: &Arc<Self>, is_local: bool) {
        let service = Arc::clone(self);
        let refresh = move || {
            if let Host::Daemon { freshen, .. } = &service.host {
                freshen(is_local);
            }
        };
        if is_local {
            self.new_readings.wait(READINGS_WAIT, refresh).await;
        } else {
            self.new_records.wait(RECORDS_WAIT, refresh).await;
        }
    }

    fn name(&self, uid: Uid) -> Option<String> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner).name(uid)
    }

    fn answer<Q: Query>(&self, question: &Q, caller: Uid) -> Result<Reply<Q::Answer>> {
        let stores = || self.idle_stores.lock().unwrap_or_else(PoisonError::into_inner);
        // One that has been idle may have lost its server meanwhile.
        let idle = std::iter::from_fn(|| stores().pop()).find(Store::is_usable);
        let store = idle.map_or_else(|| Store::open_read_only(&self.place), Ok)?;
        // With no trusted clock, now is the end of what is booked, and no later time is capacity.
        let clock = match &self.host {
            Host::Collector { time, .. } => time.borrow().trusted(clock::boot()).ok(),
            Host::Daemon { .. } => None,
        };
        let answer =
            store.read(QUERY_DEADLINE, clock, || self.answer_from(&store, question, caller));
        stores().push(store);
        answer
    }

    fn answer_from<Q: Query>(
        &self,
        store: &Store,
        question: &Q,
        caller: Uid,
    ) -> Result<Reply<Q::Answer>> {
        let (own, private) = match &self.host {
            Host::Daemon { health, .. } => {
                let health = health.borrow();
                (Some(health.status()), health.private)
            }
            Host::Collector { .. } if self.config.private_data.is_some() => {
                (None, self.config.private_data)
            }
            Host::Collector { own_cluster, .. } => {
                let mut clusters = store.privacy()?;
                clusters.extend(
                    own_cluster()
                        .filter(|own| own.private.is_some())
                        .map(|own| (own.name, own.private)),
                );
                // The strictest cluster decides for all.
                let known: Option<Vec<bool>> = clusters.into_values().collect();
                (None, known.and_then(|all| all.into_iter().max()))
            }
        };
        let visible = self.access.visible(caller, private);
        let mut reply =
            reply(question, &QueryContext { store, visible: &visible, own, config: &self.config })?;

        if let Host::Collector { own_cluster, .. } = &self.host
            && let Some(own) = own_cluster()
        {
            store.excuse_powered_down(&own.name, &own.off_nodes, &mut reply.coverage)?;
            let (scope, mut never_reported) =
                (question.reach(&reply.answer).0, store.never_reported(&own.name, &own.gpu_nodes)?);
            never_reported.retain(|node| scope.has_node(&own.name, node));
            reply.warnings.extend((!never_reported.is_empty()).then(|| {
                format!("no daemon has ever reported for {}", hostlist::compress(&never_reported))
            }));
        }
        if matches!(self.host, Host::Collector { .. }) && is_administrator(caller) {
            let count = store.count_rejected()?;
            if count > 0 {
                reply.warnings.push(format!(
                    "the collector has set aside {count} of the nodes' rows, so totals may be too low: {REJECTED_ADVICE}"
                ));
            }
        }
        if let Host::Collector { time, .. } = &self.host {
            let time = time.borrow();
            reply.warnings.extend(time.faults.iter().chain(&time.doubt).cloned());
        }
        let names: Vec<String> =
            self.name(caller).into_iter().chain([caller.to_string()]).collect();
        if visible != Visibility::All && question.concerns_others(&names) {
            let why = if private.is_some() {
                "(PrivateData)"
            } else {
                "until Slurm says that they need not be"
            };
            reply.warnings.push(format!("other users' jobs are private here {why}"));
        }
        Ok(reply)
    }
}
