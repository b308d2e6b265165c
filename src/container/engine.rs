//! The few requests that Docker and Podman both answer.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use reqwest::{Client, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::inspect::Inspect;
use super::{Found, MOST_CONTAINERS, hints};
use crate::exec;
use crate::model::ContainerEngine;

const AT_ONCE: usize = 8;
const MAX_BODY_MIB: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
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

async fn describe(client: &Client, id: String, engine: ContainerEngine) -> Result<Option<Inspect>> {
    ensure!(
        id.bytes().all(|byte| byte.is_ascii_hexdigit()),
        "it does not answer as Docker or Podman does"
    );
    // Only Podman's own form has the command that made the container.
    let prefix = if engine == ContainerEngine::Podman { "/v3.0.0/libpod" } else { "" };
    inspect(client, format!("{prefix}/containers/{id}")).await
}

pub fn list(socket: &Path, is_named: bool, workspaces: Vec<String>) -> Result<Option<Vec<Found>>> {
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
        ensure!(listed.len() <= MOST_CONTAINERS, "it runs more than {MOST_CONTAINERS} containers");
        let all: Vec<Option<Inspect>> = stream::iter(listed)
            .map(|each| describe(&client, each.id, engine))
            .buffered(AT_ONCE)
            .try_collect()
            .await?;
        Ok(all.into_iter().flatten().filter_map(|each| each.read(engine)).collect())
    });
    let kind = |error: &anyhow::Error| {
        error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)
    };
    match described.map_err(|error| (kind(&error), error)) {
        Ok(described) => Ok(Some(hints::complete(described, workspaces))),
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
