//! Reads what `docker inspect` reports. Of a container's variables, only `NVIDIA_VISIBLE_DEVICES`
//! and `SLURM_JOB_ID` are used.

use std::collections::HashMap;

use chrono::DateTime;
use serde::Deserialize;

use super::gpus::GpuRequest;
use super::hints::{BindMount, HostLookups};
use super::{FoundContainer, sanitize};
use crate::model::{ContainerEngine, ContainerName, Pid, UnixMs};

/// The kernel's default period for a CPU quota.
const DEFAULT_CPU_PERIOD_MICROS: f64 = 100_000.0;
const COMPOSE_FOLDER_LABEL: &str = "com.docker.compose.project.working_dir";

/// Engines may write null for any list, and have their own names for states, so little is required.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Inspect {
    id: String,
    name: String,
    state: InspectState,
    config: InspectConfig,
    host_config: HostConfig,
    mounts: Option<Vec<InspectMount>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InspectState {
    pid: u32,
    started_at: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InspectConfig {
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
    devices: Option<Vec<InspectDevice>>,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InspectDevice {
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
struct InspectMount {
    r#type: String,
    source: String,
    #[serde(rename = "RW")]
    is_writable: bool,
}

/// How many CPUs a list such as `0-3,8` has.
pub fn count_cpus(set: &str) -> Option<f64> {
    let size = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: u32 = first.trim().parse().ok()?;
        let last: u32 = last.trim().parse().ok()?;
        Some(f64::from(last.checked_sub(first)?) + 1.0)
    };
    set.split(',').map(size).sum()
}

impl DeviceRequest {
    /// Gives None if the request is not for NVIDIA GPUs.
    fn gpus(&self) -> Option<Vec<GpuRequest>> {
        let ids = self.ids.as_deref().unwrap_or_default();
        match (self.driver.as_str(), self.count) {
            ("cdi", _) => {
                let gpus: Vec<_> =
                    ids.iter().filter_map(|name| GpuRequest::of_device(name)).collect();
                if gpus.is_empty() { None } else { Some(gpus) }
            }
            ("" | "nvidia", _) if !ids.is_empty() => {
                Some(ids.iter().flat_map(|list| GpuRequest::of_list(list)).collect())
            }
            ("" | "nvidia", ..0) => Some(vec![GpuRequest::All]),
            ("" | "nvidia", count) => {
                Some(vec![GpuRequest::First(count.try_into().unwrap_or(u32::MAX))])
            }
            _ => None,
        }
    }
}

impl Inspect {
    /// Gives None if the container has stopped.
    pub fn read(self, engine: ContainerEngine) -> Option<(FoundContainer, HostLookups)> {
        let host = &self.host_config;
        let text = |text: &str| (!text.is_empty()).then(|| sanitize(text));
        let period =
            if host.cpu_period > 0.0 { host.cpu_period } else { DEFAULT_CPU_PERIOD_MICROS };
        let limits = [host.nano_cpus / 1e9, host.cpu_quota / period]
            .into_iter()
            .chain(count_cpus(&host.cpuset_cpus));
        let found = FoundContainer {
            identity: ContainerName {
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
            gpu_requests: Some(self.gpu_requests()),
            owner: None,
            job: None,
            hints: Vec::new(),
            named_job: self.variable("SLURM_JOB_ID").and_then(|id| id.parse().ok()),
        };
        let binds = self.mounts.into_iter().flatten().filter(|mount| mount.r#type == "bind");
        let host_lookups = HostLookups {
            compose_folder: self
                .config
                .labels
                .and_then(|mut labels| labels.remove(COMPOSE_FOLDER_LABEL)),
            binds: binds
                .map(|mount| BindMount { source: mount.source, is_writable: mount.is_writable })
                .collect(),
            user: self.config.user.split(':').next().and_then(|uid| uid.parse().ok()),
            devices: self
                .host_config
                .devices
                .into_iter()
                .flatten()
                .map(|device| device.path_on_host)
                .collect(),
        };
        Some((found, host_lookups))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.config
            .env
            .iter()
            .flatten()
            .rev()
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    fn gpu_requests(&self) -> Vec<GpuRequest> {
        let host = &self.host_config;
        let requested: Vec<Vec<GpuRequest>> =
            host.device_requests.iter().flatten().filter_map(DeviceRequest::gpus).collect();
        let mut gpu_requests = requested.concat();
        // CUDA's images set this variable, but only NVIDIA's runtime obeys it.
        if requested.is_empty()
            && host.runtime == "nvidia"
            && let Some(list) = self.variable("NVIDIA_VISIBLE_DEVICES")
        {
            gpu_requests = GpuRequest::of_list(list);
        }
        let devices = host.devices.iter().flatten();
        gpu_requests
            .extend(devices.filter_map(|device| GpuRequest::of_device(&device.path_on_host)));
        gpu_requests.extend(self.podman_flag_gpus());
        if host.privileged {
            gpu_requests.push(GpuRequest::All);
        }
        gpu_requests
    }

    /// Gives the GPUs from the flags of the command that created a Podman container.
    fn podman_flag_gpus(&self) -> Vec<GpuRequest> {
        let words = self.config.create_command.as_deref().unwrap_or_default();
        // The container's own command comes last, and its flags are not Podman's.
        let container_command = self.config.cmd.as_deref().unwrap_or_default();
        let words = words.strip_suffix(container_command).unwrap_or(words);
        let given = words.iter().enumerate().filter_map(|(at, word)| {
            word.split_once('=').or(words.get(at + 1).map(|next| (word.as_str(), next.as_str())))
        });
        let gpu_requests = given.flat_map(|(flag, value)| match flag {
            "--device" => Vec::from_iter(GpuRequest::of_device(value)),
            "--gpus" => GpuRequest::of_list(value.trim_matches('"').trim_start_matches("device=")),
            _ => Vec::new(),
        });
        gpu_requests.collect()
    }
}
