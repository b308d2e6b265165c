//! The few requests that Docker and Podman both answer.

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
use super::{EngineListing, MAX_CONTAINERS, hints};
use crate::model::ContainerEngine;
use crate::sys::exec;

const AT_ONCE: usize = 8;
/// If no request has ended for this long, more are started, so that hung ones hold up no others.
const STALL: Duration = Duration::from_millis(100);
/// For the list and all its containers. The rest of the child's time is for their hints.
const INSPECT_DEADLINE: Duration = Duration::from_millis(3500);
const MAX_BODY_MIB: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    #[serde(default)]
    names: Option<Vec<String>>,
}

impl Listed {
    fn shown(&self) -> String {
        let name = self.names.iter().flatten().next().map(|name| name.trim_start_matches('/'));
        name.map_or_else(|| self.id.chars().take(12).collect(), str::to_owned)
    }
}

async fn body<T: DeserializeOwned>(response: Response) -> Result<T> {
    let (mut response, mut bytes) = (response.error_for_status()?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_BODY_MIB << 20, "its answer is larger than {MAX_BODY_MIB} MiB");
    }
    // The parser's own message may quote a variable.
    serde_json::from_slice(&bytes).or_else(|_| bail!("it does not answer as Docker or Podman does"))
}

/// None if the container has gone since it was listed.
async fn inspect(client: &Client, path: String) -> Result<Option<Inspect>> {
    let response = client.get(format!("http://engine{path}/json")).send().await?;
    if response.status() == StatusCode::NOT_FOUND {
        Ok(None)
    } else {
        body(response).await.map(Some)
    }
}

async fn describe(client: &Client, id: &str, engine: ContainerEngine) -> Result<Option<Inspect>> {
    ensure!(
        id.bytes().all(|byte| byte.is_ascii_hexdigit()),
        "it does not answer as Docker or Podman does"
    );
    // Only Podman's own form has the command that made the container.
    let prefix = if engine == ContainerEngine::Podman { "/v3.0.0/libpod" } else { "" };
    inspect(client, format!("{prefix}/containers/{id}")).await
}

/// Gives each container's description, or why there is none, in the order of the list.
async fn describe_all(
    client: &Client,
    listed: &[Listed],
    engine: ContainerEngine,
    deadline: Instant,
) -> Vec<Result<Option<Inspect>>> {
    let mut waiting = listed.iter().enumerate().map(|(place, container)| async move {
        let answer = timeout_at(deadline, describe(client, &container.id, engine)).await;
        (place, answer.unwrap_or_else(|_| bail!("no answer came in time")))
    });
    let mut running: FuturesUnordered<_> = waiting.by_ref().take(AT_ONCE).collect();
    let mut answers = Vec::new();
    loop {
        match timeout(STALL, running.next()).await {
            Ok(Some(answer)) => {
                answers.push(answer);
                running.extend(waiting.next());
            }
            Ok(None) => break,
            Err(_) => running.extend(waiting.by_ref().take(AT_ONCE)),
        }
    }
    answers.sort_by_key(|(place, _)| *place);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

pub fn list(
    socket: &Path,
    is_named: bool,
    workspaces: Vec<String>,
) -> Result<Option<EngineListing>> {
    let deadline = Instant::now() + INSPECT_DEADLINE;
    let mut problems = Vec::new();
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .unix_socket(socket)
        .build()?;
    let described = exec::wait(async {
        let response = client.get("http://engine/containers/json").send().await?;
        let is_podman = response.headers().contains_key("libpod-api-version");
        let engine = if is_podman { ContainerEngine::Podman } else { ContainerEngine::Docker };
        let listed: Vec<Listed> = body(response).await?;
        ensure!(listed.len() <= MAX_CONTAINERS, "it runs more than {MAX_CONTAINERS} containers");
        let mut described = Vec::new();
        let answers = describe_all(&client, &listed, engine, deadline).await;
        for (container, answer) in listed.iter().zip(answers) {
            match answer {
                Ok(inspect) => described.extend(inspect.and_then(|inspect| inspect.read(engine))),
                Err(error) => problems.push(format!(
                    "cannot inspect the container {}, so it is left out: {}",
                    container.shown(),
                    error.root_cause()
                )),
            }
        }
        Ok(described)
    });
    let kind = |error: &anyhow::Error| {
        error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)
    };
    match described.map_err(|error| (kind(&error), error)) {
        Ok(described) => {
            Ok(Some(EngineListing { found: hints::complete(described, workspaces), problems }))
        }
        Err((Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused), _)) if !is_named => Ok(None),
        Err((Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused), _)) => {
            bail!("it is not running; start it, or name another socket")
        }
        Err((Some(ErrorKind::PermissionDenied), _)) => {
            bail!("permission denied; ask to join its group, or have `sgpu daemon` run here")
        }
        Err((_, error)) => bail!("{}", error.root_cause()),
    }
}
