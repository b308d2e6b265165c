//! The transport between sgpu's programs: an HTTP server, its client, and the proof of who sends
//! a request. It knows nothing of what a query means.

pub mod auth;
pub mod client;
pub mod server;
pub mod threads;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use crate::mail::Queue;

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestMail {
    pub address: String,
    /// False to send nothing, and only look in the mail queue again.
    pub send: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestMailOutcome {
    /// The host on which the service runs.
    pub host: String,
    pub queue: Queue,
}
