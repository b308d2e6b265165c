//! Finds this host's containers. Engines can hang, and users control rootless ones and the paths
//! in labels and mounts, so each is asked by a child process with a deadline.

mod daemonless;
mod engine;
mod gpus;
mod hints;
mod inspect;
mod on_demand;
mod registry;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

pub use on_demand::ContainerScanner;
pub use registry::{ContainerRegistry, GRACE, JobHere};

use crate::config::Containers;
use crate::model::{ContainerName, OwnerEvidence, Person, Pid, RawJobId, Uid, UnixMs};
use crate::sys::exec::{self, ExecError};
use gpus::GpuRequest;

/// The hidden subcommand that runs [`serve`].
pub const CHILD_COMMAND: &str = "container-reader";
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_CONTAINERS: usize = 1000;
/// Of a rootless engine, whose owner may be making them up.
const MAX_ROOTLESS: usize = 100;
const MAX_ANSWER_MIB: u64 = 2;
/// Of the containers that one engine cannot describe, so many are named.
const MAX_PROBLEMS: usize = 5;
const DOCKER_SOCKET: &str = "/run/docker.sock";
const SYSTEM_SOCKETS: [&str; 2] = [DOCKER_SOCKET, "/run/podman/podman.sock"];
const RUNTIME_FOLDERS: &str = "/run/user";
const HOST_VARIABLES: [&str; 2] = ["DOCKER_HOST", "CONTAINER_HOST"];

/// A running container, as its engine or its processes describe it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundContainer {
    called: ContainerName,
    started: UnixMs,
    /// Its first process.
    pid: Pid,
    /// For one that has no other boundary.
    mount_namespace: Option<u64>,
    cpuset: Option<String>,
    cpus: Option<f64>,
    /// None where it has whatever its job has.
    grants: Option<Vec<GpuRequest>>,
    /// An owner who is beyond doubt.
    owner: Option<(OwnerEvidence, Person)>,
    /// The job in which its first process is.
    job: Option<RawJobId>,
    /// Anyone who starts a container can forge these.
    hints: Vec<(OwnerEvidence, Person)>,
    named_job: Option<RawJobId>,
}

#[derive(Debug, Default)]
pub struct ContainerScan {
    pub found: Vec<FoundContainer>,
    /// Why an engine's containers, or some of them, are missing.
    pub problems: Vec<String>,
    pub has_engine: bool,
}

impl ContainerScan {
    fn add(&mut self, source: &EngineSocket, answer: ScanReply) {
        let listing = match answer {
            Ok(Some(listing)) => listing,
            Ok(None) => return,
            Err(problem) => return self.problems.push(problem),
        };
        self.has_engine |= matches!(source, EngineSocket::Engine { .. });
        self.problems.extend(listing.problems);
        for found in listing.found {
            // Podman may answer at Docker's socket too. The system's engines come first.
            if self.found.iter().all(|other| other.called.id != found.called.id) {
                self.found.push(found);
            }
        }
    }
}

/// One source's containers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct EngineListing {
    found: Vec<FoundContainer>,
    /// Why single containers are missing.
    problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum EngineSocket {
    Processes,
    Engine { socket: PathBuf, is_named: bool, rootless: Option<(Uid, u32)> },
}

#[derive(Serialize, Deserialize)]
struct ScanRequest {
    source: EngineSocket,
    workspaces: Vec<String>,
}

/// None if there is no engine at a socket that nobody named.
type ScanReply = Result<Option<EngineListing>, String>;

/// The engine that the environment names.
pub fn named_host() -> Option<(&'static str, String)> {
    HOST_VARIABLES
        .into_iter()
        .find_map(|name| Some((name, std::env::var(name).ok().filter(|host| !host.is_empty())?)))
}

/// Whoever owns a socket or its folder can put any server there.
fn engine_at(socket: PathBuf, is_named: bool) -> EngineSocket {
    let runtime = socket.ancestors().find(|path| path.parent() == Some(Path::new(RUNTIME_FOLDERS)));
    let owner =
        fs::symlink_metadata(runtime.unwrap_or(&socket)).ok().filter(|file| file.uid() != 0);
    EngineSocket::Engine {
        rootless: owner.map(|file| (Uid(file.uid()), file.gid())),
        socket,
        is_named,
    }
}

fn sources(settings: &Containers, problems: &mut Vec<String>) -> Vec<EngineSocket> {
    let mut sources = vec![EngineSocket::Processes];
    match (named_host(), &settings.sockets) {
        (Some((name, host)), _) => match host.strip_prefix("unix://") {
            Some(path) => sources.push(engine_at(path.into(), true)),
            None => problems.push(format!(
                "{name} names no unix:// socket: unset it, or run sgpu on that host"
            )),
        },
        (None, Some(sockets)) => {
            sources.extend(sockets.iter().map(|path| engine_at(path.clone(), true)))
        }
        (None, None) => {
            let present = SYSTEM_SOCKETS
                .into_iter()
                .filter(|path| !matches!(Path::new(path).try_exists(), Ok(false)));
            sources.extend(present.map(|path| engine_at(path.into(), false)));
        }
    }
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    // Only names are read there, since a link may lead anywhere.
    let entries = list(RUNTIME_FOLDERS.as_ref())
        .filter(|_| settings.rootless && named_host().is_none())
        .flat_map(|folder| list(&folder.path()));
    sources.extend(entries.filter_map(|entry| match entry.file_name().to_str()? {
        "docker.sock" => Some(engine_at(entry.path(), false)),
        "podman" => Some(engine_at(entry.path().join("podman.sock"), false)),
        _ => None,
    }));
    sources
}

/// Asks every engine once.
pub fn survey(settings: &Containers) -> ContainerScan {
    let mut survey = ContainerScan::default();
    let sources = sources(settings, &mut survey.problems);
    let answers = ask_all(sources.iter().map(|source| (source, None)), settings);
    sources.iter().zip(answers).for_each(|(source, answer)| survey.add(source, answer));
    survey
}

/// Asks, side by side, each source whose answer is not known already.
fn ask_all<'a>(
    sources: impl Iterator<Item = (&'a EngineSocket, Option<ScanReply>)>,
    settings: &Containers,
) -> Vec<ScanReply> {
    std::thread::scope(|threads| {
        let start = |(source, known): (&EngineSocket, Option<ScanReply>)| {
            let request =
                ScanRequest { source: source.clone(), workspaces: settings.workspaces.clone() };
            threads.spawn(move || known.unwrap_or_else(|| ask(&request)))
        };
        sources.map(start).collect::<Vec<_>>().into_iter().map(exec::joined).collect()
    })
}

fn ask(request: &ScanRequest) -> ScanReply {
    let (whom, rootless) = match &request.source {
        EngineSocket::Processes => ("the list of processes".to_owned(), None),
        EngineSocket::Engine { socket, rootless, .. } => {
            (format!("the engine at {}", socket.display()), *rootless)
        }
    };
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sgpu").arg(CHILD_COMMAND).env_clear().current_dir("/");
    if let Some((uid, gid)) = rootless.filter(|_| nix::unistd::geteuid().is_root()) {
        command.uid(uid.0).gid(gid);
    }
    let run = || -> Result<ScanReply> {
        command.arg(serde_json::to_string(request)?);
        let output = exec::OutputStream::start(command, DEADLINE)?
            .collect(MAX_ANSWER_MIB)
            .map_err(|error| match error {
                ExecError::Hung { .. } => anyhow!(
                    "it gave no answer within {} s; look at its log, or restart it",
                    DEADLINE.as_secs()
                ),
                other => other.into(),
            })?;
        Ok(serde_json::from_str(&output)?)
    };
    let answer = run().unwrap_or_else(|error| Err(format!("{error:#}")));
    let answer = answer.map_err(|why| format!("cannot read {whom}: {}", short(&why)))?;
    let Some(mut listing) = answer else { return Ok(None) };
    listing.problems.truncate(MAX_PROBLEMS);
    for problem in &mut listing.problems {
        *problem = format!("{whom} {}", short(problem));
    }
    if let Some((uid, _)) = rootless {
        listing.found.truncate(MAX_ROOTLESS);
        let owner = Person { uid: Some(uid), name: crate::host::process::user_name(uid) };
        for found in &mut listing.found {
            (found.owner, found.mount_namespace) =
                (Some((OwnerEvidence::Rootless, owner.clone())), None);
            found.hints.clear();
            let called = &mut found.called;
            let texts =
                [&mut called.name, &mut called.image, &mut found.cpuset].into_iter().flatten();
            texts.chain([&mut called.id]).for_each(|text| *text = short(text));
        }
    }
    Ok(Some(listing))
}

fn short(text: &str) -> String {
    text.replace('\0', "").chars().take(200).collect()
}

/// The child: prints one source's containers.
pub fn serve(request: &str) {
    let read = || match serde_json::from_str(request)? {
        ScanRequest { source: EngineSocket::Processes, .. } => {
            daemonless::scan().map(|found| Some(EngineListing { found, problems: Vec::new() }))
        }
        ScanRequest { source: EngineSocket::Engine { socket, is_named, .. }, workspaces } => {
            engine::list(&socket, is_named, workspaces)
        }
    };
    let answer: ScanReply = read().map_err(|error| format!("{error:#}"));
    // A parent that has stopped reading has said why.
    let _ = serde_json::to_vec(&answer)
        .map(|bytes| io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()));
}
