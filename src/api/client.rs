//! Sends requests to the daemon and to the collector.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, StreamExt};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::auth::identity::Authenticator;
use super::threads::ThreadLimit;
use super::{TestMail, TestMailOutcome};
use crate::config::{self, Config};
use crate::model::Uid;
use crate::model::import::{Import, Imported};
use crate::sys::exec::wait;
use crate::sys::tls;
use crate::wire::v1::routes;
use crate::wire::v1::routes::{IMPORT, RELEASE};

const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// A munged that hangs must leave a daemon the threads to answer from its own records.
const SIGNING_THREADS: usize = 4;

pub fn no_daemon_message(socket: &Path) -> String {
    format!("no daemon is listening at {}: start one with `sgpu daemon`, as root", socket.display())
}

pub async fn post_to_daemon<A: DeserializeOwned>(
    socket: &Path,
    route: &str,
    message: &impl Serialize,
    deadline: Duration,
) -> Result<A> {
    let client = Client::builder().no_proxy().tls_certs_only([]).unix_socket(socket).build()?;
    exchange(
        client.post(format!("http://sgpu{route}")).json(message),
        &format!("the daemon at {}", socket.display()),
        deadline,
    )
    .await
}

/// Into the collector's store if there is one, else into the daemon's.
pub fn import(config: &Config, runs: &[Import]) -> Result<Imported> {
    let deadline = super::server::CONNECTION_DEADLINE;
    match CollectorClient::new(&config.collector)? {
        Some(collector) => wait(collector.post(IMPORT, &runs, None, deadline)),
        None => wait(post_to_daemon(&config.socket, IMPORT, &runs, deadline)).map_err(|error| {
            if error.is::<NotRunning>() {
                anyhow!("{}, or import into a file with --db", no_daemon_message(&config.socket))
            } else {
                error
            }
        }),
    }
}

pub fn release(config: &Config, is_released: bool) -> Result<()> {
    let done = wait(post_to_daemon(
        &config.socket,
        RELEASE,
        &is_released,
        super::server::CONNECTION_DEADLINE,
    ));
    done.map_err(|error| {
        if error.is::<NotRunning>() { anyhow!(no_daemon_message(&config.socket)) } else { error }
    })
}

/// Asks the service that sends the mail: the collector if there is one, else the daemon.
pub fn test_mail(config: &Config, request: &TestMail) -> Result<TestMailOutcome> {
    let deadline = super::server::CONNECTION_DEADLINE;
    let outcome = match CollectorClient::new(&config.collector)? {
        Some(collector) => wait(collector.post(routes::TEST_MAIL, request, None, deadline)),
        None => wait(post_to_daemon(&config.socket, routes::TEST_MAIL, request, deadline)),
    };
    match outcome {
        Err(error) if error.is::<NotRunning>() && config.collector.urls().is_empty() => {
            bail!(no_daemon_message(&config.socket))
        }
        outcome => outcome,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is not running")]
pub struct NotRunning(String);

async fn exchange<A: DeserializeOwned>(
    request: RequestBuilder,
    whom: &str,
    deadline: Duration,
) -> Result<A> {
    let explain = |error: reqwest::Error| {
        let (timed_out, error) = (error.is_timeout(), anyhow::Error::from(error));
        match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)
        {
            Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                NotRunning(whom.to_owned()).into()
            }
            _ if timed_out => anyhow!("{whom} gives no answer in time: look at its log"),
            _ => anyhow!("cannot reach {whom}: {}", error.root_cause()),
        }
    };
    let response = request.timeout(deadline).send().await.map_err(explain)?;
    match response.status() {
        status if status.is_success() => response.json().await.map_err(explain),
        StatusCode::NOT_FOUND => bail!("{whom} is older than this command, or is not sgpu's"),
        // A daemon passes on what its collector said.
        StatusCode::BAD_GATEWAY => bail!("{}", response.text().await.map_err(explain)?),
        _ => bail!("{whom} says: {}", response.text().await.map_err(explain)?),
    }
}

/// The collector, at any of its addresses.
pub struct CollectorClient {
    urls: Vec<String>,
    /// The one that answered last.
    current: AtomicUsize,
    client: Client,
    identity: Arc<Authenticator>,
    signing: ThreadLimit,
}

impl CollectorClient {
    pub fn new(settings: &config::Collector) -> Result<Option<Self>> {
        let urls = settings.urls();
        if urls.is_empty() {
            return Ok(None);
        }
        let client = Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_DEADLINE)
            .redirect(reqwest::redirect::Policy::none());
        let client = if urls.iter().any(|url| url.starts_with("https")) {
            client.tls_backend_preconfigured(tls::client(settings.ca_file.as_deref())?)
        } else {
            client.tls_certs_only([])
        };
        let current = AtomicUsize::new(fastrand::usize(..urls.len()));
        Ok(Some(Self {
            urls,
            current,
            client: client.build()?,
            identity: Arc::new(Authenticator::new(settings)?),
            signing: ThreadLimit::new(SIGNING_THREADS),
        }))
    }

    /// Asks as this process's user, or for a `user` whom it vouches for.
    pub async fn post<A: DeserializeOwned>(
        &self,
        route: &'static str,
        message: &impl Serialize,
        user: Option<Uid>,
        deadline: Duration,
    ) -> Result<A> {
        let (body, first) =
            (Bytes::from(serde_json::to_vec(message)?), self.current.load(Ordering::Relaxed));
        let end = Instant::now() + deadline;
        let attempt = |at: usize| {
            let (identity, body, url) = (Arc::clone(&self.identity), body.clone(), &self.urls[at]);
            async move {
                let signed = body.clone();
                let credential =
                    timeout_at(end, self.signing.run(move || identity.sign(route, &signed, user)))
                        .await;
                let request = self
                    .client
                    .post(format!("{url}{route}"))
                    .header("authorization", credential.context("munged gives no answer")??);
                let answer = exchange(
                    request.body(body),
                    &format!("the collector at {url}"),
                    end.saturating_duration_since(Instant::now()),
                )
                .await?;
                self.current.store(at, Ordering::Relaxed);
                anyhow::Ok(answer)
            }
        };
        // Every request can safely be made twice, so the next address is tried while one is still silent.
        let mut untried = (first..first + self.urls.len()).map(|at| at % self.urls.len());
        let (mut attempts, mut failure) =
            (FuturesUnordered::new(), anyhow!("no collector is configured"));
        loop {
            attempts.extend(untried.next().map(attempt));
            match timeout((deadline / 4).min(CONNECT_DEADLINE), attempts.next()).await {
                Ok(Some(Ok(answer))) => return Ok(answer),
                Ok(Some(Err(error))) => failure = error,
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    }
}
