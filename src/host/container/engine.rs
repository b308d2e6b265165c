//! Lists and inspects containers, with the few requests that both Docker and Podman answer.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::stream::{FuturesUnordered, StreamExt};
use reqwest::{Client, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::inspect::Inspect;
use super::{EngineListing, MAX_CONTAINERS, SocketOrigin, hints};
use crate::model::ContainerEngine;
use crate::sys::{amd_aliases, exec};

const PARALLEL_REQUESTS: usize = 8;
/// If no request has ended for this long, more are started, so that hung requests do not block the
/// others.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// This timeout covers the list and all its containers. The rest of the child's time is for hints.
const INSPECT_TIMEOUT: Duration = Duration::from_millis(3500);
const MAX_BODY_MIB: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedContainer {
    id: String,
    #[serde(default)]
    names: Option<Vec<String>>,
}

impl ListedContainer {
    fn display_name(&self) -> String {
        let name = self.names.iter().flatten().next().map(|name| name.trim_start_matches('/'));
        name.map_or_else(|| self.id.chars().take(12).collect(), str::to_owned)
    }
}

async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let mut response = response.error_for_status()?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_BODY_MIB << 20, "its answer is larger than {MAX_BODY_MIB} MiB");
    }
    // The parser's message is dropped, because it may quote a container's environment.
    serde_json::from_slice(&bytes).or_else(|_| bail!("it does not answer as Docker or Podman does"))
}

/// Gives None if the container was removed after it was listed.
async fn inspect(client: &Client, path: String) -> Result<Option<Inspect>> {
    let response = client.get(format!("http://engine{path}/json")).send().await?;
    if response.status() == StatusCode::NOT_FOUND {
        Ok(None)
    } else {
        read_json(response).await.map(Some)
    }
}

async fn describe(client: &Client, id: &str, engine: ContainerEngine) -> Result<Option<Inspect>> {
    ensure!(
        id.bytes().all(|byte| byte.is_ascii_hexdigit()),
        "it does not answer as Docker or Podman does"
    );
    // Only Podman's own API gives the command that created the container.
    let prefix = if engine == ContainerEngine::Podman { "/v3.0.0/libpod" } else { "" };
    inspect(client, format!("{prefix}/containers/{id}")).await
}

/// Gives each container's description, or why there is none, in the order of the list.
async fn describe_all(
    client: &Client,
    listed: &[ListedContainer],
    engine: ContainerEngine,
    deadline: Instant,
) -> Vec<Result<Option<Inspect>>> {
    let mut waiting = listed.iter().enumerate().map(|(index, container)| async move {
        let answer = timeout_at(deadline, describe(client, &container.id, engine)).await;
        (index, answer.unwrap_or_else(|_| bail!("no answer came in time")))
    });
    let mut running: FuturesUnordered<_> = waiting.by_ref().take(PARALLEL_REQUESTS).collect();
    let mut answers = Vec::new();
    loop {
        match timeout(STALL_TIMEOUT, running.next()).await {
            Ok(Some(answer)) => {
                answers.push(answer);
                running.extend(waiting.next());
            }
            Ok(None) => break,
            Err(_) => running.extend(waiting.by_ref().take(PARALLEL_REQUESTS)),
        }
    }
    answers.sort_by_key(|(index, _)| *index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

pub fn not_running(origin: SocketOrigin) -> Result<Option<EngineListing>> {
    match origin {
        SocketOrigin::Default => Ok(None),
        SocketOrigin::Configured => bail!("it is not running; start it, or name another socket"),
    }
}

pub fn list(
    socket: &Path,
    origin: SocketOrigin,
    workspaces: Vec<String>,
) -> Result<Option<EngineListing>> {
    let deadline = Instant::now() + INSPECT_TIMEOUT;
    let mut problems = Vec::new();
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .unix_socket(socket)
        .build()?;
    let described = exec::block_on(async {
        let response = client.get("http://engine/containers/json").send().await?;
        let is_podman = response.headers().contains_key("libpod-api-version");
        let engine = if is_podman { ContainerEngine::Podman } else { ContainerEngine::Docker };
        let listed: Vec<ListedContainer> = read_json(response).await?;
        ensure!(listed.len() <= MAX_CONTAINERS, "it runs more than {MAX_CONTAINERS} containers");
        let mut described = Vec::new();
        let answers = describe_all(&client, &listed, engine, deadline).await;
        let aliases = amd_aliases::read();
        let read = |inspect: Inspect| inspect.read(engine, &aliases);
        for (container, answer) in listed.iter().zip(answers) {
            match answer {
                Ok(inspect) => described.extend(inspect.and_then(read)),
                Err(error) => problems.push(format!(
                    "cannot inspect the container {}, so it is left out: {}",
                    container.display_name(),
                    error.root_cause()
                )),
            }
        }
        Ok(described)
    });
    let error = match described {
        Ok(described) => {
            let found = hints::complete(described, workspaces);
            return Ok(Some(EngineListing { found, problems }));
        }
        Err(error) => error,
    };
    let io_error = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
    match io_error.map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => not_running(origin),
        Some(ErrorKind::PermissionDenied) => {
            bail!("permission denied; ask to join its group, or have `sgpu daemon` run here")
        }
        _ => bail!("{}", error.root_cause()),
    }
}
