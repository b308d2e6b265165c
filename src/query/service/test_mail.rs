//! `sgpu doctor --test-mail`. The service itself sends the mail, because its systemd sandbox can
//! stop a mail agent that works from an admin's shell.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use lettre::message::Mailbox;

use crate::api::server::Authenticated;
use crate::api::threads::ThreadLimit;
use crate::api::{ApiError, TestMail, TestMailOutcome};
use crate::config;
use crate::mail::{MailQueue, Mailer};
use crate::query::access::is_administrator;
use crate::sys::whoami::host_name;
use crate::wire::v1::routes::TEST_MAIL;

pub fn routes(settings: &config::Mail) -> Router {
    let settings = settings.clone();
    let threads = Arc::new(ThreadLimit::new(1));
    let handle = move |Authenticated(caller, request): Authenticated<TestMail>| async move {
        if !is_administrator(caller) {
            let why = "only root may send a test mail: use sudo";
            return Err(ApiError(StatusCode::FORBIDDEN, why.to_owned()));
        }
        Ok(Json(threads.run(move || send(&settings, &request)).await?))
    };
    Router::new().route(TEST_MAIL, post(handle))
}

fn send(settings: &config::Mail, request: &TestMail) -> Result<TestMailOutcome> {
    let mailer = Mailer::new(settings)?;
    let host = host_name()?;
    let to: Mailbox = request.address.parse().with_context(|| {
        format!("cannot read {:?} as an email address: write carol@example.org", request.address)
    })?;
    if request.send {
        let text = format!(
            "An admin ran `sgpu doctor --test-mail`, and the sgpu service on {host} sent this \
             mail.\n\
             Reports and warnings about idle GPUs are sent in the same way.\n"
        );
        let email = mailer.write(&to, &format!("sgpu test mail from {host}"), &text, &[])?;
        mailer.send(&email).context("the test mail was not accepted")?;
    }
    let queue = if mailer.uses_smtp() {
        MailQueue::NotUsed
    } else {
        mailer.check_queue(to.email.as_ref())?
    };
    Ok(TestMailOutcome { host, queue })
}
