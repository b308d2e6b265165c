//! `sgpu doctor --test-mail`. The service itself sends the mail, because its systemd sandbox can
//! stop a mail agent that works from an admin's shell.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use lettre::message::Mailbox;
use serde::{Deserialize, Serialize};

use crate::api::ApiError;
use crate::api::server::Authenticated;
use crate::api::threads::ThreadLimit;
use crate::config;
use crate::mail::{Mailer, Queue};
use crate::model::Uid;

pub const ROUTE: &str = "/v1/test-mail";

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

pub fn routes(settings: &config::Mail) -> Router {
    let settings = settings.clone();
    let threads = Arc::new(ThreadLimit::new(1));
    let handle = move |Authenticated(caller, request): Authenticated<TestMail>| async move {
        if caller != Uid::ROOT && caller.0 != nix::unistd::geteuid().as_raw() {
            let why = "only root may send a test mail: use sudo";
            return Err(ApiError(StatusCode::FORBIDDEN, why.to_owned()));
        }
        Ok(Json(threads.run(move || send(&settings, &request)).await?))
    };
    Router::new().route(ROUTE, post(handle))
}

fn send(settings: &config::Mail, request: &TestMail) -> Result<TestMailOutcome> {
    let mailer = Mailer::new(settings)?;
    let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let to: Mailbox =
        request.address.parse().with_context(|| format!("{:?} is no address", request.address))?;
    if request.send {
        let text = format!(
            "An admin ran `sgpu doctor --test-mail`, and the sgpu service on {host} sent this mail.\n\
             Reports and warnings about idle GPUs are sent in the same way.\n"
        );
        let email = mailer.write(&to, &format!("sgpu test mail from {host}"), &text, &[])?;
        mailer.send(&email).context("the test mail was not accepted")?;
    }
    let queue = if mailer.uses_smtp() {
        Queue::NotUsed
    } else {
        mailer.look_in_queue(to.email.as_ref())?
    };
    Ok(TestMailOutcome { host, queue })
}
