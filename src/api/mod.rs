//! The queries that users may ask: the messages, who asks and what they may see, the server and
//! its client.

pub mod auth;
pub mod client;
pub mod server;
pub mod threads;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use crate::model::UnixMs;

/// Takes a [`crate::model::replication::Batch`].
pub const PUSH: &str = "/v1/push";
/// Takes a list of [`crate::model::import::Import`].
pub const IMPORT: &str = "/v1/import";
/// Takes true to let go of the GPUs, and false to take them up again.
pub const RELEASE: &str = "/v1/release";
/// Takes a [`Retirement`].
pub const RETIRE: &str = "/v1/retire";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retirement {
    pub node: String,
    pub cluster: Option<String>,
    pub at: UnixMs,
}

/// Why a request is not answered, in words for whoever sent it.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct ApiError(pub StatusCode, pub String);

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

/// Runs work that blocks, off the serving thread. Work that a request starts goes through
/// `threads`, which keeps it from taking the whole pool.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
