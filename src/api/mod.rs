//! The transport between sgpu's programs: an HTTP server, its client, and the proof of who sends
//! a request. It knows nothing of what a query means.

pub mod auth;
pub mod client;
pub mod server;
pub mod threads;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use crate::mail::MailQueue;

/// A refused or failed request: the HTTP status, and a message for the sender.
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

/// Runs blocking work on a pool thread. Work that a request starts must go through [`threads`],
/// which keeps it from taking the whole pool.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// The request of `sgpu doctor --test-mail`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestMail {
    pub address: String,
    /// If false, the service sends nothing, and only looks in the mail queue again.
    pub send: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestMailOutcome {
    /// The host on which the service runs.
    pub host: String,
    pub queue: MailQueue,
}

/// The answer to `sgpu doctor --test-notify`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestNotifyOutcome {
    /// The host on which the service runs.
    pub host: String,
    /// The names of the destinations that have accepted the test.
    pub sent: Vec<String>,
    /// Each entry names a destination that has not, and says why.
    pub failures: Vec<String>,
}
