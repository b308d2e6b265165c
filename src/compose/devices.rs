//! Which GPUs a container is given, and which of them its server takes.

use anyhow::{Result, bail, ensure};

use super::host::{GpuId, MAX_GPUS, TargetHost};
use super::yaml::{Position, YamlNode};
use super::{Remarks, quoted};

const CDI_PREFIX: &str = "nvidia.com/gpu=";

#[derive(Clone, PartialEq)]
pub enum Given {
    All,
    /// In the host's order.
    These(Vec<GpuId>),
}

impl Given {
    pub const NONE: Self = Self::These(Vec::new());

    fn of(mut ids: Vec<GpuId>) -> Self {
        ids.sort();
        ids.dedup();
        Self::These(ids)
    }

    pub fn union(all: impl IntoIterator<Item = Self>) -> Self {
        let lists = all.into_iter().map(|given| match given {
            Self::All => None,
            Self::These(ids) => Some(ids),
        });
        lists
            .collect::<Option<Vec<Vec<GpuId>>>>()
            .map_or(Self::All, |lists| Self::of(lists.concat()))
    }

    /// A host of unknown size is taken to have enough.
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
    place: &Position,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<Given> {
    let mut ids = Vec::new();
    for name in list.split(',').map(str::trim) {
        if name == "all" {
            return Ok(Given::All);
        }
        let id = GpuId::parse(name).map(|id| host.resolve(id)).ok_or_else(|| {
            let name = quoted(name);
            place.fault(format!(
                "the id {name} names no GPU: give an index or a UUID from `nvidia-smi -L`"
            ))
        })?;
        if let (GpuId::Index(index, _), Some(count)) = (&id, host.count) {
            let lacking = format!(
                "it asks for GPU {id}, and the host has {}: change the id, or plan for another host with --host-gpus N",
                numbered(count as usize)
            );
            ensure!(index.0 < count, place.say(lacking));
        }
        if host.is_measured() && host.device(&id).is_none() {
            remarks.warnings.push(
                place.say(format!("{id} is not among this host's GPUs: see `nvidia-smi -L`")),
            );
        }
        ids.push(id);
    }
    Ok(Given::of(ids))
}

/// The service's different requests for NVIDIA GPUs. Its CDI names add up, and count as one.
pub fn requests(
    service: &YamlNode,
    host: &TargetHost,
    remarks: &mut Remarks,
) -> Result<Vec<Given>> {
    let (mut requests, mut by_cdi) = (Vec::new(), Vec::new());
    let reserved = service.items("deploy.resources.reservations.devices").iter();
    let all = reserved
        .map(|node| (node, true))
        .chain(service.items("gpus").iter().map(|node| (node, false)));
    for (request, is_reservation) in all {
        let (place, ids) = (&request.place, request.items("device_ids"));
        let capabilities = request.items("capabilities");
        let is_for_gpu = |node: &YamlNode| {
            matches!(node.as_text(), Some("gpu" | "nvidia" | "compute" | "utility"))
        };
        let is_nvidia = match request.text_at("driver").unwrap_or_default() {
            "" => !is_reservation || capabilities.is_empty() || capabilities.iter().any(is_for_gpu),
            "nvidia" => true,
            "cdi" => false,
            _ => {
                remarks
                    .warnings
                    .push(place.say(
                        "a request is passed over, as its `driver` is neither nvidia nor cdi",
                    ));
                false
            }
        };
        if is_reservation && request.get("capabilities").is_none() {
            remarks.warnings.push(
                place.say("Compose refuses a device without `capabilities: [gpu]`: add that"),
            );
        }
        let count = request.get("count");
        ensure!(
            count.is_none() || ids.is_empty(),
            place.say("give `count` or `device_ids`, not both")
        );
        ensure!(
            request.as_text().is_none_or(|text| text == "all" && !is_reservation),
            place.say("give `gpus: all`, or a list of requests with `count` or `device_ids`")
        );
        let mut own = Vec::new();
        for id in ids {
            match id.string()?.strip_prefix(CDI_PREFIX) {
                Some(name) => by_cdi.push(listed(name, &id.place, host, remarks)?),
                None if is_nvidia => own.push(listed(id.string()?, &id.place, host, remarks)?),
                None => {}
            }
        }
        if is_nvidia && ids.is_empty() {
            own.push(count.map_or(Ok(Given::All), |count| counted(count, host))?);
        }
        if !own.is_empty() {
            let given = Given::union(own);
            requests.retain(|earlier| *earlier != given);
            requests.push(given);
            ensure!(
                requests.len() <= MAX_GPUS as usize,
                place.say("it has too many requests for GPUs")
            );
        }
    }
    for (source, place) in sources(service) {
        if let Some(name) = source.strip_prefix(CDI_PREFIX) {
            by_cdi.push(listed(name, place, host, remarks)?);
        }
    }
    let by_cdi = (!by_cdi.is_empty()).then(|| Given::union(by_cdi));
    requests.extend(by_cdi.filter(|given| !requests.contains(given)));
    Ok(requests)
}

/// What the service lists under `devices`.
pub fn sources(service: &YamlNode) -> impl Iterator<Item = (&str, &Position)> {
    let all = service.items("devices").iter();
    all.filter_map(|device| {
        Some((device.get("source").unwrap_or(device).as_text()?, &device.place))
    })
}

fn counted(count: &YamlNode, host: &TargetHost) -> Result<Given> {
    let text = count.as_text().unwrap_or_default();
    if text == "-1" || text.eq_ignore_ascii_case("all") {
        return Ok(Given::All);
    }
    let Some(wanted) = text.parse::<u32>().ok().filter(|wanted| *wanted <= MAX_GPUS) else {
        bail!(
            count
                .place
                .say(format!("the count {} is neither `all` nor a number of GPUs", quoted(text)))
        );
    };
    if let Some(has) = host.count.filter(|has| *has < wanted) {
        bail!(count.place.say(format!(
            "it asks for {wanted} GPUs, and the host has {has}: lower the count, or plan for another host with --host-gpus N"
        )));
    }
    Ok(Given::These((0..wanted).map(GpuId::card).collect()))
}

fn numbered(count: usize) -> String {
    match count {
        0 => "no GPU".to_owned(),
        1 => "one GPU, numbered 0".to_owned(),
        _ => format!("{count} GPUs, numbered 0 to {}", count - 1),
    }
}

/// The first `needed` GPUs that CUDA shows. `visible` is `CUDA_VISIBLE_DEVICES`.
pub fn used(
    given: &Given,
    visible: Option<&str>,
    needed: usize,
    host: &TargetHost,
) -> Result<Vec<GpuId>> {
    let inside = given.ids(host);
    let mut shown = visible.map_or(inside.clone(), |list| picked(list, &inside, host));
    if shown.len() >= needed {
        shown.truncate(needed);
        return Ok(shown);
    }
    let has = match (given, host.count) {
        (Given::All, None) => "the host's GPUs".to_owned(),
        _ => numbered(inside.len()),
    };
    match visible.filter(|_| !inside.is_empty()).map(quoted) {
        Some(list) if shown.is_empty() => bail!(
            "CUDA_VISIBLE_DEVICES={list} selects no GPU, as the container has {has}: use the container's numbers, or remove the variable"
        ),
        Some(list) => bail!(
            "it needs {needed} GPUs, and CUDA_VISIBLE_DEVICES={list} selects {} of the container's {has}: select more, or lower its parallel sizes",
            shown.len()
        ),
        None if inside.is_empty() => bail!(
            "it is given no GPU: add `gpus`, a device under deploy.resources.reservations, or `runtime: nvidia`"
        ),
        None => bail!(
            "it needs {needed} GPUs, and the container has {has}: give it more, or lower its parallel sizes"
        ),
    }
}

/// CUDA stops at the first entry that names no GPU, and shows none if one is named twice.
fn picked(list: &str, inside: &[GpuId], host: &TargetHost) -> Vec<GpuId> {
    let pick = |entry: &str| match GpuId::parse(entry.trim())? {
        GpuId::Index(position, None) => inside.get(position.0 as usize).cloned(),
        GpuId::Index(..) => None,
        uuid => {
            let id = host.resolve(uuid);
            let start = id.to_string();
            let is_it =
                |own: &&GpuId| **own == id || id.is_uuid() && own.to_string().starts_with(&start);
            // With no host to ask, any index may be that card.
            let may_be_inside = !host.is_measured() && !inside.iter().all(GpuId::is_uuid);
            inside.iter().find(is_it).cloned().or(may_be_inside.then_some(id))
        }
    };
    let picks: Vec<GpuId> = list.split(',').take(MAX_GPUS as usize).map_while(pick).collect();
    let has_repeat = (0..picks.len()).any(|at| picks[..at].contains(&picks[at]));
    if has_repeat { Vec::new() } else { picks }
}
