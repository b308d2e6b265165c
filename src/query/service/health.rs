//! The routes that check this node, and that acknowledge problems. Both work from the daemon's
//! memory, so that neither needs the collector for a fault of this node.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use super::{DaemonState, Host, READINGS_WAIT, Service};
use crate::api::ApiError;
use crate::api::server::Authenticated;
use crate::model::fault::Fault;
use crate::model::health::{
    AcknowledgeRequest, Acknowledgement, HealthDetail, HealthQuery, Problem,
};
use crate::model::query::Scope;
use crate::model::{Uid, UnixMs};
use crate::policy::health::NodeJudge;
use crate::query::Query;
use crate::query::access::is_administrator;
use crate::sys::clock;
use crate::wire::v1::routes::ACKNOWLEDGE;

/// Gives the reason to drain this node, if there is one.
pub(super) async fn check(
    State(service): State<Arc<Service>>,
    Authenticated(_, ()): Authenticated<()>,
) -> Result<Json<Option<String>>, ApiError> {
    let Host::Daemon { state, control, .. } = &service.host else {
        return Err(anyhow!("a collector has no GPUs: run this on the node").into());
    };
    let control = Arc::clone(control);
    service.new_readings.wait(READINGS_WAIT, move || control.refresh_readings()).await;
    let state = state.borrow();
    if !state.is_fresh() {
        return Err(anyhow!("its recording has stalled, so its readings are old").into());
    }
    Ok(Json(service.judge_own_node(&state, |judge| judge.drain_reason())))
}

/// Gives the problems that were acknowledged.
pub(super) async fn acknowledge(
    State(service): State<Arc<Service>>,
    Authenticated(caller, request): Authenticated<AcknowledgeRequest>,
) -> Result<Json<Vec<Problem>>, ApiError> {
    if !is_administrator(caller) {
        let message = "only root may acknowledge a problem: use sudo";
        return Err(ApiError(StatusCode::FORBIDDEN, message.to_owned()));
    }
    let own = service.own_problems(&request);
    let are_all_own = request.ids.iter().all(|id| own.iter().any(|problem| problem.id == *id));
    if are_all_own {
        // This comes first, so that a collector that hangs cannot keep the node drained.
        service.acknowledge_own_faults(&own).await?;
    }
    let recorded = match &service.host {
        Host::Daemon { collector: Some(collector), control, .. } => {
            // The collector must have a fault before it can keep a note on it.
            let present = HealthQuery::at_present(clock::wall(), HealthDetail::Hardware);
            service.refresh(control, &present).await;
            collector.post(ACKNOWLEDGE, &request, Some(caller), HealthQuery::TIMEOUT).await
        }
        _ => {
            let (shared, request) = (Arc::clone(&service), request.clone());
            service.imports.run(move || shared.record_acknowledgements(&request, caller)).await
        }
    };
    match recorded {
        Ok(problems) => {
            service.acknowledge_own_faults(&own).await?;
            Ok(Json(problems))
        }
        // The acknowledgement reaches the collector later, with the fault.
        Err(_) if are_all_own && request.note.is_none() => Ok(Json(own)),
        Err(error) if are_all_own => {
            let message = format!(
                "the problem is acknowledged, but the note was not saved. Run this command again \
                 later. The cause: {error:#}"
            );
            Err(ApiError(StatusCode::BAD_GATEWAY, message))
        }
        Err(error) => Err(ApiError(StatusCode::BAD_GATEWAY, format!("{error:#}"))),
    }
}

impl Service {
    async fn acknowledge_own_faults(&self, problems: &[Problem]) -> Result<()> {
        let Host::Daemon { control, .. } = &self.host else { return Ok(()) };
        let control = Arc::clone(control);
        let faults = problems.iter().map(|problem| (problem.id, problem.occurrences)).collect();
        self.releases.run(move || control.acknowledge_faults(faults)).await
    }

    fn trusted_time(&self) -> Option<UnixMs> {
        match &self.host {
            Host::Collector { time, .. } => time.borrow().trusted(clock::boot()).ok(),
            // The daemon's own time is that of its records, and is redated with them.
            Host::Daemon { state, .. } => Some(state.borrow().time.timebase.at(clock::boot())),
        }
    }

    fn judge_own_node<T>(&self, state: &DaemonState, ask: impl Fn(&NodeJudge) -> T) -> T {
        let faults: Vec<&Fault> = state.open_faults.iter().collect();
        ask(&NodeJudge {
            cluster: &state.counters.cluster,
            node: &state.counters.node,
            faults: &faults,
            settings: &self.config.health,
            now: state.time.timebase.at(clock::boot()),
        })
    }

    /// Returns those of the requested problems that are faults of this daemon's node.
    fn own_problems(&self, request: &AcknowledgeRequest) -> Vec<Problem> {
        let Host::Daemon { state, .. } = &self.host else { return Vec::new() };
        self.judge_own_node(&state.borrow(), |judge| {
            let requested = judge.faults.iter().filter(|fault| request.ids.contains(&fault.id));
            requested.filter_map(|fault| judge.problem(fault)).collect()
        })
    }

    /// Stores an acknowledgement for each problem, or for none if any id is unknown.
    fn record_acknowledgements(
        &self,
        request: &AcknowledgeRequest,
        caller: Uid,
    ) -> Result<Vec<Problem>> {
        let query = HealthQuery {
            scope: Scope::default(),
            window: request.window,
            gpu: None,
            detail: HealthDetail::Problems,
        };
        let health = self.answer(&query, caller)?.answer;
        let mut problems = [health.problems, health.acknowledged].concat();
        problems.retain(|problem| request.ids.contains(&problem.id));
        for id in &request.ids {
            ensure!(
                problems.iter().any(|problem| problem.id == *id),
                "no open problem has the id {id}, so nothing was acknowledged. It may have \
                 cleared: `sgpu health` lists the open ones. If you found it with --since, give the \
                 same --since here"
            );
        }
        let at = self.trusted_time().ok_or_else(|| {
            anyhow!("the clock is in doubt, so nothing was acknowledged: run `sgpu doctor`")
        })?;
        self.write(|store| {
            let earlier = store.acknowledgements()?;
            problems.iter().try_for_each(|&Problem { id, occurrences, .. }| {
                let known = earlier.iter().find(|known| known.id == id);
                let note = match (known.and_then(|known| known.note.clone()), &request.note) {
                    (Some(old), Some(new)) if !old.ends_with(new) => Some(format!("{old}; {new}")),
                    (old, new) => old.or(new.clone()),
                };
                store.put_acknowledgement(&Acknowledgement { id, occurrences, at, note })
            })
        })?;
        Ok(problems)
    }
}
