//! Reads a service's requests for devices. It finds which NVIDIA GPUs a container is given, and
//! which of them its server takes. [`super::amd`] does that for AMD's.

use anyhow::{Result, bail, ensure};

use super::host::{GpuId, MAX_GPUS, TargetHost};
use super::yaml::{YamlNode, YamlPosition};
use super::{Remarks, quoted};
use crate::model::amd_access::{AMD_CDI_KIND, AmdAccess, host_side};
use crate::model::{Vendor, devices};

const CDI_PREFIX: &str = "nvidia.com/gpu=";

#[derive(Clone, PartialEq)]
pub enum GivenGpus {
    /// A host that is known to have AMD cards has its GPUs listed instead.
    All,
    /// The ids are in the host's order.
    These(Vec<GpuId>),
}

impl GivenGpus {
    pub const NONE: Self = Self::These(Vec::new());

    pub fn all_of(vendor: Vendor, host: &TargetHost) -> Self {
        match vendor {
            Vendor::Amd if host.is_measured() => {
                let gpus = devices(host.cards()).filter(|gpu| gpu.is_amd());
                Self::of(gpus.map(GpuId::of_amd).collect())
            }
            Vendor::Nvidia if host.has_amd() => Self::first(host.nvidia_count().unwrap_or(0)),
            _ => Self::All,
        }
    }

    fn first(count: u32) -> Self {
        Self::These((0..count).map(GpuId::card).collect())
    }

    pub fn of(mut ids: Vec<GpuId>) -> Self {
        ids.sort();
        ids.dedup();
        Self::These(ids)
    }

    pub fn union(all: impl IntoIterator<Item = Self>) -> Self {
        let mut union = Vec::new();
        for given in all {
            match given {
                Self::All => return Self::All,
                Self::These(ids) => union.extend(ids),
            }
        }
        Self::of(union)
    }

    /// A host with an unknown number of GPUs is assumed to have enough.
    pub fn ids(&self, host: &TargetHost) -> Vec<GpuId> {
        match self {
            Self::All => (0..host.count.unwrap_or(MAX_GPUS)).map(GpuId::card).collect(),
            Self::These(ids) => ids.clone(),
        }
    }
}

fn ensure_host_may_have_nvidia(position: &YamlPosition, host: &TargetHost) -> Result<()> {
    let message = "it asks for GPUs of another make, and this host has only AMD's: list /dev/kfd \
        and /dev/dri under `devices`, or plan for another host with --host-gpus N";
    ensure!(!host.has_only_amd(), position.locate(message));
    Ok(())
}

/// On a host with both makes, a message must say that it counts only one of them.
fn of_that_make(host: &TargetHost) -> &'static str {
    if host.has_amd() { " (without AMD's)" } else { "" }
}

/// Reads lists such as `0,1`, `all` and `GPU-…`.
pub fn listed(
    list: &str,
    position: &YamlPosition,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<GivenGpus> {
    ensure_host_may_have_nvidia(position, host)?;
    let mut ids = Vec::new();
    for name in list.split(',').map(str::trim) {
        if name == "all" {
            return Ok(GivenGpus::all_of(Vendor::Nvidia, host));
        }
        let id = GpuId::parse(name).map(|id| host.resolve(id)).ok_or_else(|| {
            let name = quoted(name);
            position.error(format!(
                "the id {name} names no GPU: give an index or a UUID from `nvidia-smi -L`"
            ))
        })?;
        if let (GpuId::Index(index, _), Some(count)) = (&id, host.nvidia_count()) {
            let message = format!(
                "it asks for GPU {id}, and the host has {}{}: \
                 change the id, or plan for another host with --host-gpus N",
                describe_count(count as usize),
                of_that_make(host)
            );
            ensure!(index.0 < count, position.locate(message));
        }
        if host.is_measured() && host.device(&id).is_none() {
            remarks.warnings.push(
                position.locate(format!("{id} is not among this host's GPUs: see `nvidia-smi -L`")),
            );
        }
        ids.push(id);
    }
    Ok(GivenGpus::of(ids))
}

/// The key of a service under which a request for devices is written.
#[derive(Clone, Copy, PartialEq)]
enum RequestSection {
    Reservations,
    Gpus,
}

/// Gives None for a request that is not for GPUs, or that has CDI names.
fn vendor_of(
    request: &YamlNode,
    section: RequestSection,
    default_vendor: Vendor,
    remarks: &mut Remarks,
) -> Option<Vendor> {
    let capabilities = request.items("capabilities");
    let has_any = |words: &[&str]| {
        capabilities.iter().filter_map(YamlNode::as_text).any(|word| words.contains(&word))
    };
    match request.text_at("driver").unwrap_or_default() {
        "" if has_any(&["nvidia", "compute", "utility"]) => Some(Vendor::Nvidia),
        "" if has_any(&["amd"]) => Some(Vendor::Amd),
        "" => (section == RequestSection::Gpus || capabilities.is_empty() || has_any(&["gpu"]))
            .then_some(default_vendor),
        "nvidia" => Some(Vendor::Nvidia),
        "amd" => Some(Vendor::Amd),
        "cdi" => None,
        _ => {
            remarks.warnings.push(request.position.locate(format!(
                "a device request is ignored, as its `driver` is neither {} nor cdi",
                default_vendor.word()
            )));
            None
        }
    }
}

/// Reports the forms of a request that Compose refuses.
fn check_request(request: &YamlNode, section: RequestSection, remarks: &mut Remarks) -> Result<()> {
    let position = &request.position;
    if section == RequestSection::Reservations && request.get("capabilities").is_none() {
        let message = "Compose refuses a device without `capabilities: [gpu]`: add that";
        remarks.warnings.push(position.locate(message));
    }
    ensure!(
        request.get("count").is_none() || request.items("device_ids").is_empty(),
        position.locate("give `count` or `device_ids`, not both")
    );
    ensure!(
        request.as_text().is_none_or(|text| text == "all" && section == RequestSection::Gpus),
        position.locate("give `gpus: all`, or a list of requests with `count` or `device_ids`")
    );
    Ok(())
}

/// What a service asks for, by make.
pub struct DeviceRequests {
    /// These are distinct. All CDI names count as one request.
    pub nvidia: Vec<GivenGpus>,
    pub amd: AmdAccess,
}

/// `default_vendor` is the make of a request that names no driver.
pub fn requests(
    service: &YamlNode,
    default_vendor: Vendor,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<DeviceRequests> {
    let mut amd = AmdAccess::default();
    let mut requests = Vec::new();
    let mut by_cdi = Vec::new();
    let reserved = service.items("deploy.resources.reservations.devices").iter();
    let all = reserved
        .map(|node| (node, RequestSection::Reservations))
        .chain(service.items("gpus").iter().map(|node| (node, RequestSection::Gpus)));
    for (request, section) in all {
        let position = &request.position;
        let ids = request.items("device_ids");
        let vendor = vendor_of(request, section, default_vendor, remarks);
        let is_nvidia = vendor == Some(Vendor::Nvidia);
        check_request(request, section, remarks)?;
        add_amd_request(request, vendor, &mut amd)?;
        let mut in_request = Vec::new();
        for id in ids {
            match id.string()?.strip_prefix(CDI_PREFIX) {
                Some(name) => by_cdi.push(listed(name, &id.position, host, remarks)?),
                None if is_nvidia && !id.string()?.starts_with(AMD_CDI_KIND) => {
                    in_request.push(listed(id.string()?, &id.position, host, remarks)?)
                }
                None => {}
            }
        }
        if is_nvidia && ids.is_empty() {
            in_request.push(counted_nvidia_gpus(request, host)?);
        }
        if !in_request.is_empty() {
            let given = GivenGpus::union(in_request);
            requests.retain(|earlier| *earlier != given);
            requests.push(given);
            ensure!(
                requests.len() <= MAX_GPUS as usize,
                position.locate(format!(
                    "it has more than {MAX_GPUS} requests for GPUs: list the GPUs in one request"
                ))
            );
        }
    }
    for (source, position) in sources(service) {
        amd.devices.push(host_side(source).to_owned());
        if let Some(name) = source.strip_prefix(CDI_PREFIX) {
            by_cdi.push(listed(name, position, host, remarks)?);
        }
    }
    if !by_cdi.is_empty() {
        let given = GivenGpus::union(by_cdi);
        if !requests.contains(&given) {
            requests.push(given);
        }
    }
    Ok(DeviceRequests { nvidia: requests, amd })
}

fn add_amd_request(request: &YamlNode, vendor: Option<Vendor>, amd: &mut AmdAccess) -> Result<()> {
    let ids = request.items("device_ids");
    let (cdi_names, plain): (Vec<&str>, Vec<&str>) =
        ids.iter().filter_map(YamlNode::as_text).partition(|id| id.contains('='));
    amd.devices.extend(cdi_names.into_iter().map(str::to_owned));
    if vendor != Some(Vendor::Amd) {
        return Ok(());
    }
    if ids.is_empty() {
        match parse_count(request)? {
            Some(count) => amd.request_first(count),
            None => amd.requests.push("all".to_owned()),
        }
    } else if !plain.is_empty() {
        amd.requests.push(plain.join(","));
    }
    Ok(())
}

/// What the service lists under `devices`.
pub fn sources(service: &YamlNode) -> impl Iterator<Item = (&str, &YamlPosition)> {
    let all = service.items("devices").iter();
    all.filter_map(|device| {
        Some((device.get("source").unwrap_or(device).as_text()?, &device.position))
    })
}

/// Gives None if the request is for all GPUs.
fn parse_count(request: &YamlNode) -> Result<Option<u32>> {
    let Some(count) = request.get("count") else { return Ok(None) };
    let text = count.as_text().unwrap_or_default();
    if text == "-1" || text.eq_ignore_ascii_case("all") {
        return Ok(None);
    }
    let Some(wanted) = text.parse::<u32>().ok().filter(|wanted| *wanted <= MAX_GPUS) else {
        bail!(count.position.locate(format!(
            "the count {} is neither `all` nor a number of GPUs: write one such as 2",
            quoted(text)
        )));
    };
    Ok(Some(wanted))
}

fn counted_nvidia_gpus(request: &YamlNode, host: &TargetHost) -> Result<GivenGpus> {
    let position = &request.get("count").unwrap_or(request).position;
    ensure_host_may_have_nvidia(position, host)?;
    let Some(wanted) = parse_count(request)? else {
        return Ok(GivenGpus::all_of(Vendor::Nvidia, host));
    };
    if let Some(available) = host.nvidia_count().filter(|available| *available < wanted) {
        bail!(position.locate(format!(
            "it asks for {wanted} GPUs, and the host has {available}{}: \
             lower the count, or plan for another host with --host-gpus N",
            of_that_make(host)
        )));
    }
    Ok(GivenGpus::first(wanted))
}

pub fn describe_count(count: usize) -> String {
    match count {
        0 => "no GPU".to_owned(),
        1 => "one GPU, numbered 0".to_owned(),
        _ => format!("{count} GPUs, numbered 0 to {}", count - 1),
    }
}

/// Gives the first `needed` GPUs that CUDA shows. `visible` is the value of `CUDA_VISIBLE_DEVICES`.
pub fn used(
    given: &GivenGpus,
    visible: Option<&str>,
    needed: usize,
    host: &TargetHost,
) -> Result<Vec<GpuId>> {
    let in_container = given.ids(host);
    let mut shown =
        visible.map_or(in_container.clone(), |list| visible_gpus(list, &in_container, host));
    if shown.len() >= needed {
        shown.truncate(needed);
        return Ok(shown);
    }
    let available = match (given, host.count) {
        (GivenGpus::All, None) => "the host's GPUs".to_owned(),
        _ => describe_count(in_container.len()),
    };
    ensure!(
        !in_container.is_empty(),
        "it is given no GPU: add `gpus`, a device under deploy.resources.reservations, \
         or `runtime: nvidia`"
    );
    match visible.map(quoted) {
        Some(list) if shown.is_empty() => bail!(
            "CUDA_VISIBLE_DEVICES={list} selects no GPU, as the container has {available}: \
             use the container's numbers, or remove the variable"
        ),
        Some(list) => bail!(
            "it needs {needed} GPUs, and CUDA_VISIBLE_DEVICES={list} selects {} of the \
             container's GPUs. The container has {available}: select more, or lower its parallel sizes",
            shown.len()
        ),
        None => bail!(
            "it needs {needed} GPUs, and the container has {available}: \
             give it more, or lower its parallel sizes"
        ),
    }
}

/// CUDA stops at the first entry that names no GPU, and shows none if one is named twice.
fn visible_gpus(list: &str, in_container: &[GpuId], host: &TargetHost) -> Vec<GpuId> {
    let entries = list.split(',').take(MAX_GPUS as usize);
    let picks: Vec<GpuId> =
        entries.map_while(|entry| pick(entry.trim(), in_container, host)).collect();
    let has_repeat = (0..picks.len()).any(|at| picks[..at].contains(&picks[at]));
    if has_repeat { Vec::new() } else { picks }
}

/// Finds the GPU that one entry of a variable such as `CUDA_VISIBLE_DEVICES` names.
pub fn pick(entry: &str, in_container: &[GpuId], host: &TargetHost) -> Option<GpuId> {
    match GpuId::parse(entry)? {
        GpuId::Index(position, None) => in_container.get(position.0 as usize).cloned(),
        GpuId::Index(..) => None,
        uuid => {
            let id = host.resolve(uuid);
            let prefix = id.to_string();
            let is_match = |gpu: &&GpuId| {
                **gpu == id || (id.is_uuid() && gpu.to_string().starts_with(&prefix))
            };
            // If the host is unknown, any index may be the card with this UUID.
            let may_be_inside = !host.is_measured() && !in_container.iter().all(GpuId::is_uuid);
            in_container.iter().find(is_match).cloned().or(may_be_inside.then_some(id))
        }
    }
}
