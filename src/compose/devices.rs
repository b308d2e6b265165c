//! Which GPUs a container is given, and which of them its server takes.

use anyhow::{Result, bail, ensure};

use super::host::{GpuId, MAX_GPUS, TargetHost};
use super::yaml::{YamlNode, YamlPosition};
use super::{Remarks, quoted};

const CDI_PREFIX: &str = "nvidia.com/gpu=";

#[derive(Clone, PartialEq)]
pub enum GivenGpus {
    All,
    /// The ids are in the host's order.
    These(Vec<GpuId>),
}

impl GivenGpus {
    pub const NONE: Self = Self::These(Vec::new());

    fn of(mut ids: Vec<GpuId>) -> Self {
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

/// Reads lists such as `0,1`, `all` and `GPU-…`.
pub fn listed(
    list: &str,
    position: &YamlPosition,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<GivenGpus> {
    let mut ids = Vec::new();
    for name in list.split(',').map(str::trim) {
        if name == "all" {
            return Ok(GivenGpus::All);
        }
        let id = GpuId::parse(name).map(|id| host.resolve(id)).ok_or_else(|| {
            let name = quoted(name);
            position.error(format!(
                "the id {name} names no GPU: give an index or a UUID from `nvidia-smi -L`"
            ))
        })?;
        if let (GpuId::Index(index, _), Some(count)) = (&id, host.count) {
            let message = format!(
                "it asks for GPU {id}, and the host has {}: \
                 change the id, or plan for another host with --host-gpus N",
                describe_count(count as usize)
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

fn is_for_nvidia(request: &YamlNode, section: RequestSection, remarks: &mut Remarks) -> bool {
    let capabilities = request.items("capabilities");
    let is_for_gpu =
        |node: &YamlNode| matches!(node.as_text(), Some("gpu" | "nvidia" | "compute" | "utility"));
    match request.text_at("driver").unwrap_or_default() {
        "" => {
            section == RequestSection::Gpus
                || capabilities.is_empty()
                || capabilities.iter().any(is_for_gpu)
        }
        "nvidia" => true,
        "cdi" => false,
        _ => {
            let message = "a device request is ignored, as its `driver` is neither nvidia nor cdi";
            remarks.warnings.push(request.position.locate(message));
            false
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

/// Gives the service's distinct requests for NVIDIA GPUs. All its CDI names count as one request.
pub fn requests(
    service: &YamlNode,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<Vec<GivenGpus>> {
    let mut requests = Vec::new();
    let mut by_cdi = Vec::new();
    let reserved = service.items("deploy.resources.reservations.devices").iter();
    let all = reserved
        .map(|node| (node, RequestSection::Reservations))
        .chain(service.items("gpus").iter().map(|node| (node, RequestSection::Gpus)));
    for (request, section) in all {
        let position = &request.position;
        let ids = request.items("device_ids");
        let count = request.get("count");
        let is_nvidia = is_for_nvidia(request, section, remarks);
        check_request(request, section, remarks)?;
        let mut in_request = Vec::new();
        for id in ids {
            match id.string()?.strip_prefix(CDI_PREFIX) {
                Some(name) => by_cdi.push(listed(name, &id.position, host, remarks)?),
                None if is_nvidia => {
                    in_request.push(listed(id.string()?, &id.position, host, remarks)?)
                }
                None => {}
            }
        }
        if is_nvidia && ids.is_empty() {
            in_request.push(count.map_or(Ok(GivenGpus::All), |count| parse_count(count, host))?);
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
    Ok(requests)
}

/// What the service lists under `devices`.
pub fn sources(service: &YamlNode) -> impl Iterator<Item = (&str, &YamlPosition)> {
    let all = service.items("devices").iter();
    all.filter_map(|device| {
        Some((device.get("source").unwrap_or(device).as_text()?, &device.position))
    })
}

fn parse_count(count: &YamlNode, host: &TargetHost) -> Result<GivenGpus> {
    let text = count.as_text().unwrap_or_default();
    if text == "-1" || text.eq_ignore_ascii_case("all") {
        return Ok(GivenGpus::All);
    }
    let Some(wanted) = text.parse::<u32>().ok().filter(|wanted| *wanted <= MAX_GPUS) else {
        bail!(count.position.locate(format!(
            "the count {} is neither `all` nor a number of GPUs: write one such as 2",
            quoted(text)
        )));
    };
    if let Some(available) = host.count.filter(|available| *available < wanted) {
        bail!(count.position.locate(format!(
            "it asks for {wanted} GPUs, and the host has {available}: \
             lower the count, or plan for another host with --host-gpus N"
        )));
    }
    Ok(GivenGpus::These((0..wanted).map(GpuId::card).collect()))
}

fn describe_count(count: usize) -> String {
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
    let pick = |entry: &str| match GpuId::parse(entry.trim())? {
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
    };
    let picks: Vec<GpuId> = list.split(',').take(MAX_GPUS as usize).map_while(pick).collect();
    let has_repeat = (0..picks.len()).any(|at| picks[..at].contains(&picks[at]));
    if has_repeat { Vec::new() } else { picks }
}
