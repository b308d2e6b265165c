//! Finds this host's containers. A child process with a timeout queries each engine, because an
//! engine can hang, and because users control rootless engines and the paths in labels and mounts.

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
pub use registry::{ContainerRegistry, LocalJob, STOP_GRACE_PERIOD};

use crate::config::Containers;
use crate::model::{ContainerName, OwnerEvidence, Person, Pid, RawJobId, Uid, UnixMs};
use crate::sys::exec::{self, ExecError};
use gpus::GpuRequest;

/// The hidden subcommand that runs [`serve`].
pub const CHILD_COMMAND: &str = "container-reader";
const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONTAINERS: usize = 1000;
/// A rootless engine has a lower limit, since its owner can make it report anything.
const MAX_ROOTLESS_CONTAINERS: usize = 100;
const MAX_TEXT_CHARS: usize = 200;
const MAX_REPLY_MIB: u64 = 2;
/// At most this many of the containers that one engine cannot describe are named in warnings.
const MAX_PROBLEMS: usize = 5;
const DOCKER_SOCKET: &str = "/run/docker.sock";
const SYSTEM_SOCKETS: [&str; 2] = [DOCKER_SOCKET, "/run/podman/podman.sock"];
const RUNTIME_FOLDERS: &str = "/run/user";
const HOST_VARIABLES: [&str; 2] = ["DOCKER_HOST", "CONTAINER_HOST"];

/// A running container, as its engine or its processes describe it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundContainer {
    #[serde(rename = "called")]
    identity: ContainerName,
    started: UnixMs,
    /// The container's first process.
    pid: Pid,
    /// This is set for an Enroot container, whose processes are recognised only by their namespace.
    mount_namespace: Option<u64>,
    cpuset: Option<String>,
    cpus: Option<f64>,
    /// This is None if the container has the GPUs of its job.
    gpu_requests: Option<Vec<GpuRequest>>,
    /// The owner, if that is certain.
    owner: Option<(OwnerEvidence, Person)>,
    /// The job that the container's first process is in.
    job: Option<RawJobId>,
    /// Possible owners. Anyone who starts a container can forge these.
    hints: Vec<(OwnerEvidence, Person)>,
    /// The job in its `SLURM_JOB_ID`, which can also be forged.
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
    fn add(&mut self, source: &ContainerSource, reply: ScanReply) {
        let listing = match reply {
            Ok(Some(listing)) => listing,
            Ok(None) => return,
            Err(problem) => return self.problems.push(problem),
        };
        self.has_engine |= matches!(source, ContainerSource::Engine { .. });
        self.problems.extend(listing.problems);
        for found in listing.found {
            // Podman may answer at Docker's socket too. The system's engines come first.
            if self.found.iter().all(|other| other.identity.id != found.identity.id) {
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

/// Says whether it is an error if no engine listens at a socket.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum SocketOrigin {
    /// The settings or the environment name the socket, so an engine must be there.
    Configured,
    Default,
}

/// The user who runs a rootless engine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct EngineUser {
    uid: Uid,
    gid: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum ContainerSource {
    /// Enroot and Apptainer have no engine, and are found among the processes.
    Processes,
    Engine {
        socket: PathBuf,
        origin: SocketOrigin,
        rootless: Option<EngineUser>,
        /// A socket that appears after its owner was looked up must not pass for root's.
        was_missing: bool,
    },
}

#[derive(Serialize, Deserialize)]
struct SourceRequest {
    source: ContainerSource,
    workspaces: Vec<String>,
}

/// The listing is None if no engine listens at a default socket.
type ScanReply = Result<Option<EngineListing>, String>;

/// Gives the name and the value of the variable that selects an engine, if one is set.
pub fn named_host() -> Option<(&'static str, String)> {
    HOST_VARIABLES
        .into_iter()
        .find_map(|name| Some((name, std::env::var(name).ok().filter(|host| !host.is_empty())?)))
}

/// Whoever owns a socket or its folder can put any server there, so the engine counts as that
/// user's rootless engine.
fn engine_at(socket: PathBuf, origin: SocketOrigin) -> ContainerSource {
    let runtime = socket.ancestors().find(|path| path.parent() == Some(Path::new(RUNTIME_FOLDERS)));
    let file = fs::symlink_metadata(runtime.unwrap_or(&socket));
    let was_missing = file.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    let owner = file.ok().filter(|file| file.uid() != 0);
    ContainerSource::Engine {
        was_missing,
        rootless: owner.map(|file| EngineUser { uid: Uid(file.uid()), gid: file.gid() }),
        socket,
        origin,
    }
}

fn sources(settings: &Containers, problems: &mut Vec<String>) -> Vec<ContainerSource> {
    let mut sources = vec![ContainerSource::Processes];
    match (named_host(), &settings.sockets) {
        (Some((name, host)), _) => match host.strip_prefix("unix://") {
            Some(path) => sources.push(engine_at(path.into(), SocketOrigin::Configured)),
            None => problems.push(format!(
                "{name} is not a unix:// socket, and sgpu reads no other kind: \
                 unset it, or run sgpu on that host"
            )),
        },
        (None, Some(sockets)) => sources
            .extend(sockets.iter().map(|path| engine_at(path.clone(), SocketOrigin::Configured))),
        (None, None) => {
            let present = SYSTEM_SOCKETS
                .into_iter()
                .filter(|path| !matches!(Path::new(path).try_exists(), Ok(false)));
            sources.extend(present.map(|path| engine_at(path.into(), SocketOrigin::Default)));
        }
    }
    if settings.rootless && named_host().is_none() {
        sources.extend(rootless_engines());
    }
    sources
}

fn rootless_engines() -> impl Iterator<Item = ContainerSource> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    // Only the names in these folders are read, since a link there may lead anywhere.
    let entries = list(RUNTIME_FOLDERS.into()).flat_map(move |folder| list(folder.path()));
    entries.filter_map(|entry| match entry.file_name().to_str()? {
        "docker.sock" => Some(engine_at(entry.path(), SocketOrigin::Default)),
        "podman" => Some(engine_at(entry.path().join("podman.sock"), SocketOrigin::Default)),
        _ => None,
    })
}

/// Asks every engine once.
pub fn scan(settings: &Containers) -> ContainerScan {
    let mut scan = ContainerScan::default();
    let sources = sources(settings, &mut scan.problems);
    let replies = query_all(sources.iter().map(|source| (source, None)), settings);
    for (source, reply) in sources.iter().zip(replies) {
        scan.add(source, reply);
    }
    scan
}

/// Queries, in parallel, each source whose reply is not known already.
fn query_all<'a>(
    sources: impl Iterator<Item = (&'a ContainerSource, Option<ScanReply>)>,
    settings: &Containers,
) -> Vec<ScanReply> {
    std::thread::scope(|threads| {
        let start = |(source, known): (&ContainerSource, Option<ScanReply>)| {
            let request =
                SourceRequest { source: source.clone(), workspaces: settings.workspaces.clone() };
            threads.spawn(move || known.unwrap_or_else(|| query_source(&request)))
        };
        sources.map(start).collect::<Vec<_>>().into_iter().map(exec::joined).collect()
    })
}

fn query_source(request: &SourceRequest) -> ScanReply {
    let (source_name, rootless) = match &request.source {
        ContainerSource::Processes => ("the list of processes".to_owned(), None),
        ContainerSource::Engine { socket, rootless, .. } => {
            (format!("the engine at {}", socket.display()), *rootless)
        }
    };
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sgpu").arg(CHILD_COMMAND).env_clear().current_dir("/");
    if let Some(EngineUser { uid, gid }) = rootless
        && nix::unistd::geteuid().is_root()
    {
        command.uid(uid.0).gid(gid);
    }
    let run = || -> Result<ScanReply> {
        command.arg(serde_json::to_string(request)?);
        let output = exec::OutputStream::start(command, ENGINE_TIMEOUT)?
            .collect(MAX_REPLY_MIB)
            .map_err(|error| match error {
                ExecError::Hung { .. } => anyhow!(
                    "it gave no answer within {} s; look at its log, or restart it",
                    ENGINE_TIMEOUT.as_secs()
                ),
                other => other.into(),
            })?;
        Ok(serde_json::from_str(&output)?)
    };
    let reply = run().unwrap_or_else(|error| Err(format!("{error:#}")));
    let reply =
        reply.map_err(|cause| format!("cannot read {source_name}: {}", sanitize(&cause)))?;
    let Some(mut listing) = reply else { return Ok(None) };
    listing.problems.truncate(MAX_PROBLEMS);
    for problem in &mut listing.problems {
        *problem = format!("{source_name} {}", sanitize(problem));
    }
    if let Some(user) = rootless {
        listing.restrict_to_user(user.uid);
    }
    Ok(Some(listing))
}

impl EngineListing {
    /// A user controls what their rootless engine reports. All its containers therefore count as
    /// that user's, and their number and their texts are limited.
    fn restrict_to_user(&mut self, uid: Uid) {
        self.found.truncate(MAX_ROOTLESS_CONTAINERS);
        let owner = Person { uid: Some(uid), name: crate::host::process::user_name(uid) };
        for found in &mut self.found {
            found.owner = Some((OwnerEvidence::Rootless, owner.clone()));
            found.mount_namespace = None;
            found.hints.clear();
            found.identity.id = sanitize(&found.identity.id);
            let texts = [&mut found.identity.name, &mut found.identity.image, &mut found.cpuset];
            for text in texts.into_iter().flatten() {
                *text = sanitize(text);
            }
        }
    }
}

/// Makes untrusted text safe to store: it removes NUL characters and limits the length.
fn sanitize(text: &str) -> String {
    text.replace('\0', "").chars().take(MAX_TEXT_CHARS).collect()
}

/// Runs in the child process, and prints one source's containers.
pub fn serve(request: &str) {
    let read = || match serde_json::from_str(request)? {
        SourceRequest { source: ContainerSource::Processes, .. } => {
            daemonless::scan().map(|found| Some(EngineListing { found, problems: Vec::new() }))
        }
        SourceRequest {
            source: ContainerSource::Engine { socket, origin, was_missing, .. },
            workspaces,
        } => {
            if was_missing {
                engine::not_running(origin)
            } else {
                engine::list(&socket, origin, workspaces)
            }
        }
    };
    let reply: ScanReply = read().map_err(|error| format!("{error:#}"));
    // If this write fails, the parent has stopped reading and has reported why.
    let _ = serde_json::to_vec(&reply)
        .map(|bytes| io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()));
}
