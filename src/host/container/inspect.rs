//! Reads what `docker inspect` reports. Of a container's variables, only `SLURM_JOB_ID` and those
//! that select GPUs are used.

use std::collections::HashMap;

use chrono::DateTime;
use serde::Deserialize;

use super::gpus::{GpuRequest, MAX_GPUS, NvidiaRequest};
use super::hints::{BindMount, HostLookups};
use super::{FoundContainer, sanitize};
use crate::model::amd_access::{
    AMD_RUNTIME, AMD_VISIBLE_DEVICES, AmdAccess, AmdDeviceAliases, host_side,
};
use crate::model::{ContainerEngine, ContainerName, Pid, UnixMs, Vendor};

/// The kernel's default period for a CPU quota.
const DEFAULT_CPU_PERIOD_MICROS: f64 = 100_000.0;
const COMPOSE_FOLDER_LABEL: &str = "com.docker.compose.project.working_dir";
/// Docker Swarm lists a task's GPUs in a variable that begins like this. AMD's runtime obeys it.
const SWARM_PREFIX: &str = "DOCKER_RESOURCE_";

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
    fn ids(&self) -> &[String] {
        self.ids.as_deref().unwrap_or_default()
    }

    /// Gives None if the request is not for NVIDIA GPUs.
    fn nvidia_gpus(&self) -> Option<Vec<NvidiaRequest>> {
        let ids = self.ids();
        match (self.driver.as_str(), self.count) {
            ("cdi", _) => {
                let gpus: Vec<_> =
                    ids.iter().filter_map(|name| NvidiaRequest::of_device(name)).collect();
                if gpus.is_empty() { None } else { Some(gpus) }
            }
            ("" | "nvidia", _) if !ids.is_empty() => {
                Some(ids.iter().flat_map(|list| NvidiaRequest::of_list(list)).collect())
            }
            ("" | "nvidia", ..0) => Some(vec![NvidiaRequest::All]),
            ("" | "nvidia", count) => {
                Some(vec![NvidiaRequest::First(count.try_into().unwrap_or(u32::MAX))])
            }
            _ => None,
        }
    }

    fn add_to(&self, access: &mut AmdAccess) {
        match u64::try_from(self.count) {
            _ if !self.ids().is_empty() => access.requests.push(self.ids().join(",")),
            Ok(count) => access.request_first(count.min(MAX_GPUS.into()) as u32),
            Err(_) => access.requests.push("all".to_owned()),
        }
    }
}

impl Inspect {
    /// Gives None if the container has stopped.
    pub fn read(
        self,
        engine: ContainerEngine,
        aliases: &AmdDeviceAliases,
    ) -> Option<(FoundContainer, HostLookups)> {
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
            gpu_requests: Some(self.gpu_requests(aliases)),
            owner: None,
            job: None,
            hints: Vec::new(),
            named_job: self.variable(|name| name == "SLURM_JOB_ID").and_then(|id| id.parse().ok()),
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

    /// Gives the value of the last variable whose name passes a test.
    fn variable(&self, is_wanted: impl Fn(&str) -> bool) -> Option<&str> {
        let pairs = self.config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        pairs.rev().find(|(name, _)| is_wanted(name)).map(|(_, value)| value)
    }

    fn device_requests(&self) -> impl Iterator<Item = &DeviceRequest> {
        self.host_config.device_requests.iter().flatten()
    }

    /// Gives the host's paths and the CDI names that are listed as devices.
    fn devices(&self) -> impl Iterator<Item = &str> {
        let listed = self.host_config.devices.iter().flatten();
        listed.map(|device| device.path_on_host.as_str()).chain(self.podman_flag("--device"))
    }

    fn gpu_requests(&self, aliases: &AmdDeviceAliases) -> Vec<GpuRequest> {
        if self.host_config.privileged {
            return vec![GpuRequest::Privileged];
        }
        let on_host_with = |vendor: Vendor| {
            let selections = self.amd_access(vendor).selections(aliases);
            let amd = (!selections.is_empty()).then_some(GpuRequest::Amd(selections));
            let nvidia = self.nvidia_requests(vendor).into_iter().map(GpuRequest::Nvidia);
            amd.into_iter().chain(nvidia).collect::<Vec<GpuRequest>>()
        };
        let [nvidia_host, amd_host] = [Vendor::Nvidia, Vendor::Amd].map(on_host_with);
        if nvidia_host == amd_host {
            nvidia_host
        } else {
            vec![GpuRequest::ByVendor { nvidia_host, amd_host }]
        }
    }

    /// `flag_vendor` is the make that a request without a driver means.
    fn nvidia_requests(&self, flag_vendor: Vendor) -> Vec<NvidiaRequest> {
        let has_flag = flag_vendor == Vendor::Nvidia;
        let requested: Vec<Vec<NvidiaRequest>> = self
            .device_requests()
            .filter(|request| has_flag || !request.driver.is_empty())
            .filter_map(DeviceRequest::nvidia_gpus)
            .collect();
        let mut requests = requested.concat();
        // CUDA's images set this variable, but only NVIDIA's runtime obeys it.
        if requested.is_empty()
            && self.host_config.runtime == "nvidia"
            && let Some(list) = self.variable(|name| name == "NVIDIA_VISIBLE_DEVICES")
        {
            requests = NvidiaRequest::of_list(list);
        }
        requests.extend(self.devices().filter_map(NvidiaRequest::of_device));
        if has_flag {
            requests.extend(self.podman_gpu_lists().flat_map(NvidiaRequest::of_list));
        }
        requests
    }

    /// `flag_vendor` is the make that a request without a driver means.
    fn amd_access(&self, flag_vendor: Vendor) -> AmdAccess {
        let is_list = |name: &str| name == AMD_VISIBLE_DEVICES || name.starts_with(SWARM_PREFIX);
        let mut access = AmdAccess {
            devices: self.devices().map(|device| host_side(device).to_owned()).collect(),
            requests: Vec::new(),
            runtime_list: (self.host_config.runtime == AMD_RUNTIME)
                .then(|| self.variable(is_list).unwrap_or_default().to_owned()),
        };
        for request in self.device_requests() {
            match (request.driver.as_str(), flag_vendor) {
                ("cdi", _) => access.devices.extend_from_slice(request.ids()),
                ("amd", _) | ("", Vendor::Amd) => request.add_to(&mut access),
                _ => {}
            }
        }
        if flag_vendor == Vendor::Amd {
            access.requests.extend(self.podman_gpu_lists().map(str::to_owned));
        }
        access
    }

    fn podman_gpu_lists(&self) -> impl Iterator<Item = &str> {
        self.podman_flag("--gpus")
            .map(|value| value.trim_matches('"').trim_start_matches("device="))
    }

    /// Gives each value of a flag in the command that created a Podman container.
    fn podman_flag(&self, wanted: &'static str) -> impl Iterator<Item = &str> {
        let words = self.config.create_command.as_deref().unwrap_or_default();
        // The container's own command comes last, and its flags are not Podman's.
        let container_command = self.config.cmd.as_deref().unwrap_or_default();
        let words = words.strip_suffix(container_command).unwrap_or(words);
        let given = words.iter().enumerate().filter_map(|(at, word)| {
            word.split_once('=').or(words.get(at + 1).map(|next| (word.as_str(), next.as_str())))
        });
        given.filter(move |(flag, _)| *flag == wanted).map(|(_, value)| value)
    }
}
