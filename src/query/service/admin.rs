//! The routes by which root changes something: imports, and releasing the GPUs.

use std::sync::{Arc, PoisonError};

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use super::{Host, Service};
use crate::api::ApiError;
use crate::api::server::Authenticated;
use crate::model::import::{Import, Imported};
use crate::query::access::is_administrator;
use crate::store::Store;

pub(super) async fn release(
    State(service): State<Arc<Service>>,
    Authenticated(caller, is_released): Authenticated<bool>,
) -> Result<Json<()>, ApiError> {
    if !is_administrator(caller) {
        let message = "only root may release or resume the GPUs: use sudo";
        return Err(ApiError(StatusCode::FORBIDDEN, message.to_owned()));
    }
    let Host::Daemon { control, .. } = &service.host else {
        return Err(anyhow::anyhow!("a collector has no GPUs: run this on the node").into());
    };
    let control = Arc::clone(control);
    Ok(Json(service.releases.run(move || control.set_gpus_released(is_released)).await?))
}

/// The server lets only root reach this route.
pub(super) async fn import(
    State(service): State<Arc<Service>>,
    Authenticated(_, runs): Authenticated<Vec<Import>>,
) -> Result<Json<Imported>, ApiError> {
    let shared = Arc::clone(&service);
    let write = move || shared.write(|store| store.import(&runs));
    Ok(Json(service.imports.run(write).await?))
}

impl Service {
    /// Makes a change to this host's store in one transaction.
    pub(super) fn write<T>(&self, change: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
        let mut kept = self.writable_store.lock().unwrap_or_else(PoisonError::into_inner);
        let store = match kept.take() {
            Some(store) if store.is_usable() => store,
            _ => Store::open(&self.location, self.config.timezone)?,
        };
        let store: &Store = kept.insert(store);
        store.write(|| change(store))
    }
}
