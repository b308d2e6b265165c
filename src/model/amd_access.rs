//! The ways in which a container is given AMD GPUs, and which of the host's GPUs each way means.
//! Running containers and Compose files share these rules.
//!
//! ROCm needs two device files: `/dev/kfd`, which all GPUs share, and the render node of the card
//! or partition. Every way comes down to those files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{DeviceFile, GpuIndex, GpuStatus, GpuUuid, Minor, Vendor, devices};

pub const AMD_CDI_KIND: &str = "amd.com/gpu";
/// The name under which `amd-ctk` registers AMD's container runtime with Docker.
pub const AMD_RUNTIME: &str = "amd";
pub const AMD_VISIBLE_DEVICES: &str = "AMD_VISIBLE_DEVICES";
pub const KFD_FILE: &str = "/dev/kfd";
pub const DRI_FOLDER: &str = "/dev/dri";

/// AMD's runtime reads an entry without `0x` as an id only if it has at least this many digits.
const MIN_BARE_ID_DIGITS: usize = 9;

/// The other names that a host has for AMD's device files: CDI names, and links under `/dev/dri`.
/// Each name comes with the paths that it stands for.
pub type AmdDeviceAliases = BTreeMap<String, Vec<String>>;

/// Some of a host's AMD devices, as a container's settings name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AmdSelection {
    All,
    /// AMD's runtime numbers only AMD's devices, in PCI order, and gives each partition a number.
    Numbers {
        first: u32,
        last: u32,
    },
    /// The `unique_id` in the driver's topology.
    UniqueId(u64),
    RenderNode(Minor),
    /// The container may have GPUs, but nothing says which.
    Unknown,
}

/// The settings of one container that can give it AMD GPUs.
#[derive(Clone, Debug, Default)]
pub struct AmdAccess {
    /// The host's paths and the CDI names among its devices.
    pub devices: Vec<String>,
    /// Each request of the `--gpus` kind, as a list such as `0,1` or `all`.
    pub requests: Vec<String>,
    /// The value of `AMD_VISIBLE_DEVICES`, or an empty text if that is unset. It is None under any
    /// runtime other than AMD's, because only that one obeys the variable.
    pub runtime_list: Option<String>,
}

impl AmdAccess {
    /// Adds a request for the first `count` GPUs.
    pub fn request_first(&mut self, count: u32) {
        self.requests.push((0..count).map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(","));
    }

    /// Returns true if a device is `/dev/kfd` or one of AMD's CDI names, or the runtime is AMD's.
    pub fn names_amd(&self) -> bool {
        let is_amds = |name: &String| name == KFD_FILE || name.starts_with(AMD_CDI_KIND);
        self.runtime_list.is_some() || self.devices.iter().any(is_amds)
    }

    pub fn selections(&self, aliases: &AmdDeviceAliases) -> BTreeSet<AmdSelection> {
        let mut names = self.devices.clone();
        let mut runtime_list = self.runtime_list.as_ref();
        let ids = self.requests.iter().flat_map(|list| list.split(',')).filter(|id| !id.is_empty());
        let cdi_names: Vec<String> = ids.map(|id| format!("{AMD_CDI_KIND}={id}")).collect();
        // Docker serves a request from the CDI spec if it can, and else overwrites the variable.
        if runtime_list.is_some() && !cdi_names.iter().all(|name| aliases.contains_key(name)) {
            runtime_list = self.requests.last();
        } else {
            names.extend(cdi_names);
        }
        let mut selections = runtime_list.map(|list| parse_runtime_list(list)).unwrap_or_default();
        let files: Vec<&String> = names
            .iter()
            .flat_map(|name| aliases.get(name).map_or(std::slice::from_ref(name), Vec::as_slice))
            .collect();
        // AMD's runtime adds `/dev/kfd` to any GPU, and a CDI spec that was not found may add it.
        let has_kfd = !selections.is_empty()
            || files.iter().any(|file| *file == KFD_FILE || file.starts_with(AMD_CDI_KIND));
        if has_kfd {
            selections.extend(files.into_iter().filter_map(|file| AmdSelection::of_file(file)));
        }
        selections
    }
}

/// AMD's runtime skips the entries that it cannot read, such as `none` or one with a space.
fn parse_runtime_list(list: &str) -> BTreeSet<AmdSelection> {
    if ["all", "All", "ALL"].contains(&list) {
        return [AmdSelection::All].into();
    }
    let parse = |entry: &str| {
        let is_bare_id =
            entry.len() >= MIN_BARE_ID_DIGITS && entry.chars().all(|c| c.is_ascii_hexdigit());
        let prefixed = entry.strip_prefix("0x").or(entry.strip_prefix("0X"));
        if let Some(digits) = prefixed.or(is_bare_id.then_some(entry)) {
            // The runtime compares texts, and writes its own ids without leading zeros.
            let id = u64::from_str_radix(digits, 16).ok()?;
            let is_same_text = digits.eq_ignore_ascii_case(&format!("{id:x}"));
            return is_same_text.then_some(AmdSelection::UniqueId(id));
        }
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        let (first, last) = (first.parse().ok()?, last.parse().ok()?);
        (first <= last).then_some(AmdSelection::Numbers { first, last })
    };
    list.split(',').filter_map(parse).collect()
}

impl AmdSelection {
    /// Returns None for a file that is no AMD GPU. ROCm has no use for `/dev/dri/cardN`.
    fn of_file(path: &str) -> Option<Self> {
        if let Some(DeviceFile { vendor: Vendor::Amd, minor }) = DeviceFile::parse(path) {
            return Some(Self::RenderNode(minor));
        }
        match Path::new(path).strip_prefix(DRI_FOLDER).map(Path::to_string_lossy) {
            Ok(name) if name.is_empty() => Some(Self::All),
            Ok(name) if name.starts_with("card") => None,
            Ok(_) => Some(Self::Unknown),
            Err(_) => path.starts_with(AMD_CDI_KIND).then_some(Self::Unknown),
        }
    }

    /// Returns the cards and partitions that this selects, or None if they are unknown.
    pub fn devices(self, cards: &[GpuStatus]) -> Option<Vec<&GpuStatus>> {
        let mut all = devices(cards).filter(|gpu| gpu.is_amd());
        all.clone().next()?;
        // A card that is missing or lost may have any number of partitions, and any render nodes.
        let is_read = |(card, index): &(&GpuStatus, u32)| {
            card.index == GpuIndex(*index) && !(card.is_amd() && card.is_lost)
        };
        let read = &cards[..cards.iter().zip(0..).take_while(is_read).count()];
        let is_complete = read.len() == cards.len();
        match self {
            Self::All => Some(all.collect()),
            Self::Numbers { first, last } => {
                let numbered: Vec<&GpuStatus> = devices(read).filter(|gpu| gpu.is_amd()).collect();
                let is_known = is_complete || (last as usize) < numbered.len();
                let selected = numbered.into_iter().zip(0..);
                let selected = selected.filter(|(_, number)| (first..=last).contains(number));
                is_known.then(|| selected.map(|(gpu, _)| gpu).collect())
            }
            // On a partitioned card, the driver's release decides which partitions have an id.
            Self::UniqueId(id) => {
                all.find(|gpu| gpu.uuid == Some(amd_uuid(id))).map(|card| vec![card])
            }
            // Other makes have render nodes too, and so do the partitions that are not in use.
            Self::RenderNode(minor) => match all.find(|gpu| gpu.minor == Some(minor)) {
                Some(gpu) => Some(vec![gpu]),
                None => is_complete.then(Vec::new),
            },
            Self::Unknown => None,
        }
    }
}

/// Returns the host's part of a device that is written as `HOST:CONTAINER:PERMISSIONS`. The names
/// under `/dev/dri/by-path` have colons of their own, which are followed by digits.
pub fn host_side(device: &str) -> &str {
    let is_separator = |(at, _): &(usize, &str)| device[at + 1..].starts_with(['/', 'r', 'w', 'm']);
    device.match_indices(':').find(is_separator).map_or(device, |(at, _)| &device[..at])
}

/// Returns the UUID that ROCm and sgpu give to the card with this `unique_id`.
pub fn amd_uuid(unique_id: u64) -> GpuUuid {
    GpuUuid(format!("GPU-{unique_id:016x}"))
}

/// Returns the make that `--gpus` means on a host. Docker and Podman take AMD's cards only where
/// there are none of NVIDIA's. It is None if the first card is unread, and may be of either make.
pub fn vendor_of_gpus_flag(cards: &[GpuStatus]) -> Option<Vendor> {
    match cards.first() {
        Some(card) if card.is_amd() => (card.index == GpuIndex(0)).then_some(Vendor::Amd),
        _ => Some(Vendor::Nvidia),
    }
}
