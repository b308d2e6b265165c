//! `sgpu doctor --test-notify`. The service itself sends the test, because its systemd sandbox can
//! stop a command that works from an admin's shell.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Result, anyhow};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};

use super::destination::Destination;
use super::event::Event;
use crate::api::server::Authenticated;
use crate::api::threads::ThreadLimit;
use crate::api::{ApiError, TestNotifyOutcome};
use crate::config::Config;
use crate::model::Millis;
use crate::query::access::is_administrator;
use crate::sys::clock;
use crate::sys::whoami::host_name;
use crate::wire::v1::routes::TEST_NOTIFY;

/// The answer must be given before the server closes the connection.
const MAX_WAIT: Millis = Millis::seconds(25);

pub fn routes(config: &Config) -> Router {
    let config = Arc::new(config.clone());
    let threads = Arc::new(ThreadLimit::new(1));
    let handle = move |Authenticated(caller, ()): Authenticated<()>| async move {
        if !is_administrator(caller) {
            let why = "only root may send a test notification: use sudo";
            return Err(ApiError(StatusCode::FORBIDDEN, why.to_owned()));
        }
        Ok(Json(threads.run(move || send_everywhere(&config)).await?))
    };
    Router::new().route(TEST_NOTIFY, post(handle))
}

/// The test passes the queues by, so it neither waits for the rate limit nor counts towards it.
fn send_everywhere(config: &Config) -> Result<TestNotifyOutcome> {
    let host = host_name()?;
    let event = Event::test(&host, clock::wall(), config.timezone);
    let deadline = Instant::now() + MAX_WAIT.to_duration();
    let mut attempts = Vec::new();
    for destination in Destination::all(config)? {
        let (report, result) = mpsc::channel();
        attempts.push((destination.name().0, result));
        let event = event.clone();
        std::thread::spawn(move || report.send(destination.send(&event)));
    }

    let mut outcome = TestNotifyOutcome { host, sent: Vec::new(), failures: Vec::new() };
    for (name, result) in attempts {
        let result = result
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or_else(|_| Err(anyhow!("it has not finished after {}", MAX_WAIT.to_text())));
        match result {
            Ok(()) => outcome.sent.push(name),
            Err(error) => outcome.failures.push(format!("the {name} failed: {error:#}")),
        }
    }
    Ok(outcome)
}
