//! Asks the daemon, or answers from a database file.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::server::CONNECTION_DEADLINE;
use super::{Question, Reply};
use crate::model::Visible;
use crate::store::Store;

pub enum Source {
    Daemon(PathBuf),
    /// Whoever can read the file may see all of it.
    File(PathBuf),
}

impl Source {
    pub fn ask<Q: Question>(&self, question: &Q) -> Result<Reply<Q::Answer>> {
        self.ask_within(question, CONNECTION_DEADLINE)
    }

    pub fn ask_within<Q: Question>(
        &self,
        question: &Q,
        deadline: Duration,
    ) -> Result<Reply<Q::Answer>> {
        match self {
            Self::File(path) => {
                let reply = Store::open_read_only(path)?
                    .read(deadline * 100, |store| question.answer(store, Visible::All));
                reply.with_context(|| format!("cannot read {}", path.display()))
            }
            Self::Daemon(socket) => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(post(socket, question, deadline))
            }
        }
    }
}

async fn post<Q: Question>(
    socket: &Path,
    question: &Q,
    deadline: Duration,
) -> Result<Reply<Q::Answer>> {
    let client =
        reqwest::Client::builder().no_proxy().unix_socket(socket).timeout(deadline).build()?;
    let explain = |error: reqwest::Error| explain(error, socket, deadline);
    let response = client
        .post(format!("http://sgpu{}", Q::ROUTE))
        .json(question)
        .send()
        .await
        .map_err(explain)?;
    match response.status() {
        status if status.is_success() => response.json().await.map_err(explain),
        reqwest::StatusCode::NOT_FOUND => {
            bail!("the daemon is older than this command: restart it")
        }
        _ => bail!("the daemon could not answer: {}", response.text().await.map_err(explain)?),
    }
}

fn explain(error: reqwest::Error, socket: &Path, deadline: Duration) -> anyhow::Error {
    let (socket, timed_out) = (socket.display(), error.is_timeout());
    let error = anyhow::Error::from(error);
    match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            anyhow!(
                "no daemon is listening at {socket}: start one with `sgpu daemon`, as root on a GPU node"
            )
        }
        _ if timed_out => {
            anyhow!("the daemon at {socket} gave no answer within {deadline:?}: look at its log")
        }
        _ => anyhow!("cannot ask the daemon at {socket}: {}", error.root_cause()),
    }
}
