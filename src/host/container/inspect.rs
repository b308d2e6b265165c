//! What `docker inspect` says. Of the variables, only those on GPUs and the job are looked at.

use std::collections::HashMap;

use chrono::DateTime;
use serde::Deserialize;

use super::gpus::GpuRequest;
use super::hints::Clues;
use super::{FoundContainer, short};
use crate::model::{ContainerEngine, ContainerName, Pid, UnixMs};

const COMPOSE_FOLDER: &str = "com.docker.compose.project.working_dir";

/// Engines write null for any list, and states as they please.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Inspect {
    id: String,
    name: String,
    state: State,
    config: Config,
    host_config: HostConfig,
    mounts: Option<Vec<Mount>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct State {
    pid: u32,
    started_at: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    image: String,
    user: String,
    env: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    labels: Option<HashMap<String, String>>,
    create_command: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    runtime: String,
    privileged: bool,
    cpuset_cpus: String,
    nano_cpus: f64,
    cpu_quota: f64,
    cpu_period: f64,
    devices: Option<Vec<Device>>,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Device {
    path_on_host: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DeviceRequest {
    driver: String,
    count: i64,
    #[serde(rename = "DeviceIDs")]
    ids: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Mount {
    r#type: String,
    source: String,
    #[serde(rename = "RW")]
    is_writable: bool,
}

/// How many CPUs a list such as `0-3,8` has.
pub fn count_cpus(set: &str) -> Option<f64> {
    let size = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(
            f64::from(last.trim().parse::<u32>().ok()?.checked_sub(first.trim().parse().ok()?)?)
                + 1.0,
        )
    };
    set.split(',').map(size).sum()
}

impl Inspect {
    /// None if it has stopped.
    pub fn read(self, engine: ContainerEngine) -> Option<(FoundContainer, Clues)> {
        let (host, text) =
            (&self.host_config, |text: &str| (!text.is_empty()).then(|| short(text)));
        let period = if host.cpu_period > 0.0 { host.cpu_period } else { 100_000.0 };
        let limits = [host.nano_cpus / 1e9, host.cpu_quota / period]
            .into_iter()
            .chain(count_cpus(&host.cpuset_cpus));
        let found = FoundContainer {
            called: ContainerName {
                id: self.id.chars().take(12).collect(),
                engine,
                name: text(self.name.trim_start_matches('/')),
                image: text(&self.config.image),
                outlived_job: false,
            },
            started: UnixMs(
                DateTime::parse_from_rfc3339(&self.state.started_at).ok()?.timestamp_millis(),
            ),
            pid: Some(Pid(self.state.pid)).filter(|pid| pid.0 > 1)?,
            mount_namespace: None,
            cpuset: text(&host.cpuset_cpus),
            cpus: limits.filter(|limit| *limit > 0.0).min_by(f64::total_cmp),
            grants: Some(self.grants()),
            owner: None,
            job: None,
            hints: Vec::new(),
            named_job: self.variable("SLURM_JOB_ID").and_then(|id| id.parse().ok()),
        };
        let binds = self.mounts.into_iter().flatten().filter(|mount| mount.r#type == "bind");
        let clues = Clues {
            compose_folder: self.config.labels.and_then(|mut labels| labels.remove(COMPOSE_FOLDER)),
            binds: binds.map(|mount| (mount.source, mount.is_writable)).collect(),
            user: self.config.user.split(':').next().and_then(|uid| uid.parse().ok()),
            devices: self
                .host_config
                .devices
                .into_iter()
                .flatten()
                .map(|device| device.path_on_host)
                .collect(),
        };
        Some((found, clues))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.config
            .env
            .iter()
            .flatten()
            .rev()
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    fn grants(&self) -> Vec<GpuRequest> {
        let host = &self.host_config;
        let requested = host.device_requests.iter().flatten().filter_map(|request| {
            let ids = || request.ids.iter().flatten();
            match (request.driver.as_str(), request.count) {
                ("cdi", _) => Some(
                    ids()
                        .filter_map(|name| GpuRequest::of_device(name))
                        .collect::<Vec<GpuRequest>>(),
                )
                .filter(|grants| !grants.is_empty()),
                ("" | "nvidia", _) if ids().next().is_some() => {
                    Some(ids().flat_map(|list| GpuRequest::of_list(list)).collect())
                }
                ("" | "nvidia", ..0) => Some(vec![GpuRequest::All]),
                ("" | "nvidia", count) => {
                    Some(vec![GpuRequest::First(count.try_into().unwrap_or(u32::MAX))])
                }
                _ => None,
            }
        });
        // CUDA's images set the variable, which only NVIDIA's runtime obeys.
        let by_variable = || {
            Some(GpuRequest::of_list(
                self.variable("NVIDIA_VISIBLE_DEVICES").filter(|_| host.runtime == "nvidia")?,
            ))
        };
        let mut grants =
            requested.reduce(|a, b| [a, b].concat()).or_else(by_variable).unwrap_or_default();
        grants.extend(
            host.devices
                .iter()
                .flatten()
                .filter_map(|device| GpuRequest::of_device(&device.path_on_host)),
        );
        grants.extend(
            self.created_with().into_iter().chain(host.privileged.then_some(GpuRequest::All)),
        );
        grants
    }

    /// What Podman's own flags gave it.
    fn created_with(&self) -> Vec<GpuRequest> {
        let [words, own] = [&self.config.create_command, &self.config.cmd]
            .map(|list| list.as_deref().unwrap_or_default());
        let words = words.strip_suffix(own).unwrap_or(words);
        let given = words.iter().enumerate().filter_map(|(at, word)| {
            word.split_once('=').or(words.get(at + 1).map(|next| (word.as_str(), next.as_str())))
        });
        let grants = given.flat_map(|(flag, value)| match flag {
            "--device" => Vec::from_iter(GpuRequest::of_device(value)),
            "--gpus" => GpuRequest::of_list(value.trim_matches('"').trim_start_matches("device=")),
            _ => Vec::new(),
        });
        grants.collect()
    }
}
