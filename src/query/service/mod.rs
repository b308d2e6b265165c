//! The routes that a daemon and a collector both serve. A daemon that has a collector passes a
//! query on to it, and answers from its own store if that fails.

mod admin;
mod answer;
mod health;
mod host;
mod test_mail;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};

pub use host::{DaemonControl, DaemonState, Host, OwnCluster};

use super::Query;
use super::access::PrivacyRule;
use crate::api::ApiError;
use crate::api::client::CollectorClient;
use crate::api::server::Authenticated;
use crate::api::threads::{FairThreadLimit, SharedRefresh, ThreadLimit};
use crate::config::Config;
use crate::host::process::Users;
use crate::model::Uid;
use crate::model::accounts::SubAccountsQuery;
use crate::model::bill::BillQuery;
use crate::model::breakdown::BreakdownQuery;
use crate::model::budget::BudgetQuery;
use crate::model::demand::DemandQuery;
use crate::model::health::HealthQuery;
use crate::model::names::NamesQuery;
use crate::model::query::{
    ActionsQuery, ContainersQuery, GpusQuery, JobQuery, LiveQuery, ReplayQuery, Reply, ReportQuery,
    RunFilter, TimelineQuery, TotalsQuery,
};
use crate::store::admin::damage;
use crate::store::{DbLocation, Store};
use crate::wire::v1::routes::{ACKNOWLEDGE, CHECK, IMPORT, RELEASE};

/// The warning about rows that the collector has set aside ends with this.
pub const REJECTED_ADVICE: &str = "run `sgpu admin rejected` on its host";

/// The warning of a node that answers in place of its collector begins with this.
pub const ONLY_OWN_RECORDS: &str = "these are only this node's own records";

const MAX_QUERIES: usize = 4;
/// One user's long queries must leave room for the others'.
const MAX_QUERIES_PER_USER: usize = 2;
/// A query whose timeout is no longer than this is a live view.
const MAX_LIVE_TIMEOUT: Duration = Duration::from_secs(1);
/// A query waits this long for a new list of containers.
const CONTAINERS_WAIT: Duration = Duration::from_secs(2);
/// A local query waits this long for new readings.
const READINGS_WAIT: Duration = Duration::from_millis(300);
/// Any other query waits this long for the store and the collector to catch up.
const RECORDS_WAIT: Duration = Duration::from_millis(600);
/// A collector that the daemon already finds down is given only this long.
const DOWN_COLLECTOR_TIMEOUT: Duration = Duration::from_secs(2);

struct Service {
    location: DbLocation,
    host: Host,
    access: PrivacyRule,
    config: Config,
    /// The connection on which imports and acknowledgements are written.
    writable_store: Mutex<Option<Store>>,
    /// The read-only connections that no query is using.
    spare_stores: Mutex<Vec<Store>>,
    users: Mutex<Users>,
    queries: FairThreadLimit,
    /// Live views have threads of their own, so that they never wait for a long query.
    live_queries: FairThreadLimit,
    imports: ThreadLimit,
    releases: ThreadLimit,
    new_containers: SharedRefresh,
    new_readings: SharedRefresh,
    new_records: SharedRefresh,
}

pub fn routes(location: DbLocation, config: &Config, host: Host) -> Router {
    fn route<Q: Query>() -> Router<Arc<Service>> {
        Router::new().route(Q::ROUTE, post(handle::<Q>))
    }
    let service = Service {
        location,
        host,
        access: PrivacyRule::new(&config.access),
        config: config.clone(),
        writable_store: Mutex::default(),
        spare_stores: Mutex::default(),
        users: Mutex::new(Users::start()),
        queries: FairThreadLimit::new(MAX_QUERIES, MAX_QUERIES_PER_USER),
        live_queries: FairThreadLimit::new(MAX_QUERIES, MAX_QUERIES_PER_USER),
        imports: ThreadLimit::new(1),
        releases: ThreadLimit::new(1),
        new_containers: SharedRefresh::default(),
        new_readings: SharedRefresh::default(),
        new_records: SharedRefresh::default(),
    };
    Router::new()
        .merge(route::<RunFilter>())
        .merge(route::<SubAccountsQuery>())
        .merge(route::<BudgetQuery>())
        .merge(route::<TotalsQuery>())
        .merge(route::<JobQuery>())
        .merge(route::<LiveQuery>())
        .merge(route::<GpusQuery>())
        .merge(route::<ContainersQuery>())
        .merge(route::<TimelineQuery>())
        .merge(route::<ReportQuery>())
        .merge(route::<BreakdownQuery>())
        .merge(route::<NamesQuery>())
        .merge(route::<ActionsQuery>())
        .merge(route::<ReplayQuery>())
        .merge(route::<HealthQuery>())
        .merge(route::<DemandQuery>())
        .merge(route::<BillQuery>())
        .route(CHECK, post(health::check))
        .route(ACKNOWLEDGE, post(health::acknowledge))
        .route(IMPORT, post(admin::import))
        .route(RELEASE, post(admin::release))
        .with_state(Arc::new(service))
        .merge(test_mail::routes(&config.mail))
}

async fn handle<Q: Query>(
    State(service): State<Arc<Service>>,
    Authenticated(caller, query): Authenticated<Q>,
) -> Result<Response, ApiError> {
    tracing::debug!("uid {caller} asks {}", Q::ROUTE);
    // This starts the look-up, which is usually done by the time that the name is needed.
    service.user_name(caller);

    let mut warnings = Vec::new();
    if let Host::Daemon { state, control, collector } = &service.host {
        service.refresh(control, &query).await;
        let DaemonState { is_node, status, unsent, .. } = state.borrow().clone();
        if is_node || collector.is_none() {
            warnings = status.problems;
        }
        if let Some(collector) = collector
            && !query.is_local()
        {
            match forward(collector, &query, caller, &warnings, unsent).await {
                Ok(reply) => return Ok(Json(reply).into_response()),
                Err(error) if is_node => {
                    warnings.push(format!("{ONLY_OWN_RECORDS}: {error:#}"));
                }
                Err(error) => return Err(ApiError(StatusCode::BAD_GATEWAY, format!("{error:#}"))),
            }
        }
    }

    let threads =
        if Q::TIMEOUT <= MAX_LIVE_TIMEOUT { &service.live_queries } else { &service.queries };
    let shared = Arc::clone(&service);
    let answer_as_json = move || {
        let mut reply =
            shared.answer(&query, caller).inspect_err(|error| shared.note_failure(error))?;
        reply.warnings.extend(warnings);
        // Encoding a long answer on the serving thread would hold up everyone else.
        Ok(serde_json::to_vec(&reply)?)
    };
    let json = threads.run(caller, answer_as_json).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Asks the collector on behalf of a local user, and adds this node's own problems to the reply.
/// `unsent` says why the collector is not getting this node's records, if it is not.
async fn forward<Q: Query>(
    collector: &CollectorClient,
    query: &Q,
    caller: Uid,
    problems: &[String],
    unsent: Option<String>,
) -> anyhow::Result<Reply<Q::Answer>> {
    let timeout =
        if unsent.is_some() { Q::TIMEOUT.min(DOWN_COLLECTOR_TIMEOUT) } else { Q::TIMEOUT };
    let mut reply: Reply<Q::Answer> =
        collector.post(Q::ROUTE, query, Some(caller), timeout).await?;
    let mut new_problems = problems.to_vec();
    new_problems.retain(|problem| !reply.warnings.iter().any(|warning| warning.ends_with(problem)));
    reply.warnings.extend(new_problems);
    reply.warnings.extend(unsent);
    Ok(reply)
}

impl Service {
    /// Has the daemon bring up to date what a query needs, but does not wait long for that.
    async fn refresh<Q: Query>(&self, control: &Arc<dyn DaemonControl>, query: &Q) {
        if Q::NEEDS_CONTAINER_SCAN {
            let control = Arc::clone(control);
            self.new_containers.wait(CONTAINERS_WAIT, move || control.refresh_containers()).await;
        }
        let control = Arc::clone(control);
        if query.is_local() {
            self.new_readings.wait(READINGS_WAIT, move || control.refresh_readings()).await;
        } else {
            self.new_records.wait(RECORDS_WAIT, move || control.refresh_records()).await;
        }
    }

    fn note_failure(&self, error: &anyhow::Error) {
        tracing::debug!("a query failed: {error:#}");
        if let Host::Daemon { control, .. } = &self.host
            && damage::is_damage(error)
        {
            control.report_damage();
        }
    }

    fn user_name(&self, uid: Uid) -> Option<String> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner).name(uid)
    }
}
