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
use super::server::CONNECTION_TIMEOUT;
use super::threads::ThreadLimit;
use super::{TestMail, TestMailOutcome, TestNotifyOutcome};
use crate::config::{self, Config};
use crate::model::Uid;
use crate::model::health::{AcknowledgeRequest, Problem};
use crate::model::import::{Import, Imported};
use crate::sys::{exec, tls};
use crate::wire::v1::routes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Signing may use only this many threads. If munged hangs, the daemon then still has threads with
/// which to answer from its own records.
const SIGNING_THREADS: usize = 4;

pub fn no_daemon_message(socket: &Path) -> String {
    format!(
        "no daemon is listening at {}: start it as root with `systemctl enable --now sgpu`",
        socket.display()
    )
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

/// Imports runs into the collector's store if there is a collector, and else into the daemon's.
pub fn import(config: &Config, runs: &[Import]) -> Result<Imported> {
    if let Some(collector) = CollectorClient::new(&config.collector)? {
        return exec::block_on(collector.post(routes::IMPORT, &runs, None, CONNECTION_TIMEOUT));
    }
    match exec::block_on(post_to_daemon(&config.socket, routes::IMPORT, &runs, CONNECTION_TIMEOUT))
    {
        Err(error) if error.is::<NotRunning>() => {
            bail!("{}, or import into a file with --db", no_daemon_message(&config.socket))
        }
        result => result,
    }
}

/// Makes the daemon close the driver, so that an admin can reset a GPU or change MIG.
pub fn release_gpus(config: &Config) -> Result<()> {
    call_daemon(config, routes::RELEASE, &true)
}

/// Makes the daemon read the GPUs again after [`release_gpus`].
pub fn resume_gpus(config: &Config) -> Result<()> {
    call_daemon(config, routes::RELEASE, &false)
}

/// Asks this node's daemon for the reason to drain the node, if there is one.
pub fn check_node(config: &Config, deadline: Duration) -> Result<Option<String>> {
    exec::block_on(post_to_daemon(&config.socket, routes::CHECK, &(), deadline))
}

/// Acknowledges problems through this host's daemon or, if there is none, at the collector.
pub fn acknowledge(config: &Config, request: &AcknowledgeRequest) -> Result<Vec<Problem>> {
    let route = routes::ACKNOWLEDGE;
    match exec::block_on(post_to_daemon(&config.socket, route, request, CONNECTION_TIMEOUT)) {
        Err(error) if error.is::<NotRunning>() => {}
        answer => return answer,
    }
    let Some(collector) = CollectorClient::new(&config.collector)? else {
        bail!(no_daemon_message(&config.socket));
    };
    exec::block_on(collector.post(route, request, None, CONNECTION_TIMEOUT))
}

pub fn test_mail(config: &Config, request: &TestMail) -> Result<TestMailOutcome> {
    call_sender(config, routes::TEST_MAIL, request)
}

pub fn test_notify(config: &Config) -> Result<TestNotifyOutcome> {
    call_sender(config, routes::TEST_NOTIFY, &())
}

/// Asks the service that sends mail and notifications: the collector if there is one, and else the
/// daemon.
fn call_sender<A: DeserializeOwned>(
    config: &Config,
    route: &'static str,
    request: &impl Serialize,
) -> Result<A> {
    match CollectorClient::new(&config.collector)? {
        Some(collector) => exec::block_on(collector.post(route, request, None, CONNECTION_TIMEOUT)),
        None => call_daemon(config, route, request),
    }
}

fn call_daemon<A: DeserializeOwned>(
    config: &Config,
    route: &str,
    message: &impl Serialize,
) -> Result<A> {
    match exec::block_on(post_to_daemon(&config.socket, route, message, CONNECTION_TIMEOUT)) {
        Err(error) if error.is::<NotRunning>() => bail!(no_daemon_message(&config.socket)),
        result => result,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is not running")]
pub struct NotRunning(String);

async fn exchange<A: DeserializeOwned>(
    request: RequestBuilder,
    server: &str,
    deadline: Duration,
) -> Result<A> {
    let explain = |error: reqwest::Error| {
        let timed_out = error.is_timeout();
        let error = anyhow::Error::from(error);
        let io_error = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
        match io_error.map(io::Error::kind) {
            Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                NotRunning(server.to_owned()).into()
            }
            _ if timed_out => anyhow!("{server} gives no answer in time: look at its log"),
            _ => anyhow!("cannot reach {server}: {}", error.root_cause()),
        }
    };
    let response = request.timeout(deadline).send().await.map_err(explain)?;
    match response.status() {
        status if status.is_success() => response.json().await.map_err(explain),
        StatusCode::NOT_FOUND => bail!(
            "{server} is older than this command, or is not sgpu's: upgrade it, or check the address"
        ),
        // A daemon passes on what its collector said.
        StatusCode::BAD_GATEWAY => bail!("{}", response.text().await.map_err(explain)?),
        _ => bail!("{server} says: {}", response.text().await.map_err(explain)?),
    }
}

/// A client for the collector, which may have several addresses.
pub struct CollectorClient {
    urls: Vec<String>,
    /// The index of the URL that answered last.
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
            .connect_timeout(CONNECT_TIMEOUT)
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

    /// Sends a request as this process's user, or on behalf of `user`. Only root may name another
    /// user.
    pub async fn post<A: DeserializeOwned>(
        &self,
        route: &'static str,
        message: &impl Serialize,
        user: Option<Uid>,
        deadline: Duration,
    ) -> Result<A> {
        let body = Bytes::from(serde_json::to_vec(message)?);
        let first = self.current.load(Ordering::Relaxed);
        let end = Instant::now() + deadline;
        let attempt = |index: usize| {
            let identity = Arc::clone(&self.identity);
            let body = body.clone();
            let url = &self.urls[index];
            async move {
                let body_to_sign = body.clone();
                let signing = self.signing.run(move || identity.sign(route, &body_to_sign, user));
                let credential = timeout_at(end, signing)
                    .await
                    .context("munged gives no answer: check `systemctl status munge`")??;
                let request = self
                    .client
                    .post(format!("{url}{route}"))
                    .header("authorization", credential)
                    .body(body);
                let time_left = end.saturating_duration_since(Instant::now());
                let answer =
                    exchange(request, &format!("the collector at {url}"), time_left).await?;
                self.current.store(index, Ordering::Relaxed);
                anyhow::Ok(answer)
            }
        };
        // Every request can safely be made twice, so the next address is tried while an earlier
        // one has not answered yet.
        let mut untried = (first..first + self.urls.len()).map(|index| index % self.urls.len());
        let mut attempts = FuturesUnordered::new();
        let mut failure = anyhow!("no collector is configured");
        loop {
            if let Some(index) = untried.next() {
                attempts.push(attempt(index));
            }
            match timeout((deadline / 4).min(CONNECT_TIMEOUT), attempts.next()).await {
                Ok(Some(Ok(answer))) => return Ok(answer),
                Ok(Some(Err(error))) => {
                    tracing::debug!("a request for {route} failed: {error:#}");
                    failure = error;
                }
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    }
}
