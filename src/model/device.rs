//! GPUs as they are stored, what happened on them, and how Slurm is configured to use them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    DeviceFile, DeviceId, GpuIndex, GpuUuid, Mib, Minor, Pid, RawJobId, Share, Span, Uid, UnixMs,
    Vendor, words,
};

/// The ids of a MIG instance on its card: its GPU instance and its compute instance. sgpu treats a
/// compute partition of an AMD card as a MIG instance, whose `gpu` is the partition's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigInstance {
    pub gpu: u32,
    pub compute: u32,
}

/// A card or a MIG instance, for as long as it stays in one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: DeviceId,
    /// The UUID, which is None for a card that Slurm lists and the driver has never shown.
    pub uuid: Option<GpuUuid>,
    /// For a MIG instance, this is its card.
    pub parent: Option<DeviceId>,
    pub instance: Option<MigInstance>,
    pub index: Option<GpuIndex>,
    /// Like the UUID, the make is None until the driver has shown the card.
    pub vendor: Option<Vendor>,
    /// A MIG instance has its card's minor number, and an AMD partition has its own.
    pub minor: Option<Minor>,
    pub model: Option<String>,
    /// The type in Slurm's GRES, in lower case. It is empty if Slurm has none for the device, and
    /// None if that is not known.
    pub gpu_type: Option<String>,
    pub memory: Option<Mib>,
    /// The part of a whole card that the device is.
    pub share: Share,
    /// True if the card's power sensor also covers another GPU or a CPU, so that its energy is an
    /// estimate.
    pub has_shared_power: bool,
    /// False for a card that is not configured in Slurm.
    pub managed: bool,
    /// The span in which the device was in the node.
    pub present: Span,
}

impl Device {
    pub fn card(&self) -> DeviceId {
        self.parent.unwrap_or(self.id)
    }

    pub fn file(&self) -> Option<DeviceFile> {
        DeviceFile::of(self.vendor, self.minor)
    }

    /// Returns `7` for card 7, or `7.2` for GPU instance 2 of that card. The index is `?` for a
    /// lost card that the first release recorded, because that release did not keep it.
    pub fn label(&self) -> String {
        let index = self.index.map_or("?".to_owned(), |index| index.to_string());
        self.instance.map_or(index.clone(), |instance| format!("{index}.{}", instance.gpu))
    }

    pub fn is_present(&self) -> bool {
        self.present.end == UnixMs::NEVER
    }
}

/// A span in which a node's daemon ran, and whether Slurm could give the node to jobs then.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uptime {
    pub span: Span,
    pub available: bool,
    /// Slurm's `Reason` for a node that is drained or down.
    pub reason: Option<String>,
}

/// A process on a device, from the first poll that listed it to the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordedProcess {
    pub device: DeviceId,
    pub pid: Pid,
    pub seen: Span,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    /// The kernel's short name. Command lines hold secrets and are never read.
    pub name: Option<String>,
    pub job: Option<RawJobId>,
    pub memory_peak: Option<Mib>,
}

words! {
    /// The kinds of hardware fault that sgpu records.
    HardwareEventKind {
        Xid = "xid",
        EccCorrected = "ecc_corrected",
        EccUncorrected = "ecc_uncorrected",
        /// The card fell off the bus, or a job was given a card that had fallen off.
        GpuLost = "gpu_lost",
    }
}

/// A fault of a card or of one MIG instance, which occurred at some moment within a span. It
/// belongs to the job that held the device when the span began, because a job's hooks end one span
/// and begin the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardwareEvent {
    pub device: DeviceId,
    pub between: Span,
    pub kind: HardwareEventKind,
    /// For an XID this is its code. For ECC errors it is their number.
    pub value: i64,
    /// The number of times that the XID occurred.
    pub count: u32,
}

/// What slurm.conf and gres.conf say about one node's GPUs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GresConf {
    /// The GPUs in slurmd's order, unless slurmd detects them itself (`AutoDetect`).
    pub gpus: Vec<SlurmGpu>,
    pub detect: Option<DetectionOrder>,
    pub shards: GresPool,
    pub mps: GresPool,
}

impl GresConf {
    /// Returns true if gres.conf gives every GPU a device file.
    pub fn is_listed_by_file(&self) -> bool {
        !self.gpus.is_empty() && self.gpus.iter().all(|gpu| gpu.file.is_some())
    }

    /// Returns false if Slurm cannot give out GPUs of this make, such as the display adapter of a
    /// server with other cards.
    pub fn may_use(&self, vendor: Vendor) -> bool {
        let has_file = self.gpus.iter().any(|gpu| gpu.file.is_some_and(|f| f.vendor == vendor));
        let is_detected =
            self.detect.and_then(DetectionOrder::vendor).is_none_or(|only| only == vendor);
        has_file || (is_detected && !self.is_listed_by_file())
    }

    /// Returns the share of one shard and the share of one MPS unit. Each is None unless it is the
    /// same on every GPU that has any.
    pub fn units(&self) -> [Option<Share>; 2] {
        [&self.shards, &self.mps].map(|pool| match pool {
            GresPool::Empty => None,
            GresPool::Spread(total) => Share::WHOLE.part(self.gpus.len() as u64, *total),
            GresPool::ByFile(counts) => {
                let per_gpu = *counts.values().next()?;
                if counts.values().any(|count| *count != per_gpu) {
                    return None;
                }
                Share::WHOLE.part(1, per_gpu)
            }
        })
    }
}

/// One GPU as gres.conf lists it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmGpu {
    /// The GPU's `Type` in Slurm, such as `a100`.
    pub kind: Option<String>,
    pub file: Option<DeviceFile>,
    pub instance: Option<MigInstance>,
}

/// The order in which slurmd lists the GPUs that it detects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetectionOrder {
    /// `AutoDetect=nvml` lists NVIDIA's cards as nvidia-smi does.
    ByIndex,
    /// `AutoDetect=nvidia` lists NVIDIA's cards by their minor numbers.
    ByMinor,
    /// `AutoDetect=rsmi` lists AMD's cards. Which order it uses is known only if `sgpu setup` has
    /// found that out.
    Rsmi(Option<RsmiOrder>),
    /// Any other value, such as `full`, may pick either make.
    AnyVendor,
}

impl DetectionOrder {
    /// Returns the only make that slurmd detects, if there is only one.
    pub fn vendor(self) -> Option<Vendor> {
        match self {
            Self::ByIndex | Self::ByMinor => Some(Vendor::Nvidia),
            Self::Rsmi(_) => Some(Vendor::Amd),
            Self::AnyVendor => None,
        }
    }
}

words! {
    /// The order of the ROCm SMI library, which changed in November 2023.
    RsmiOrder {
        CardNumber = "card_number",
        PciAddress = "pci_address",
    }
}

/// The shards or the MPS units of a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum GresPool {
    #[default]
    Empty,
    /// The node has this many in total, spread over all its GPUs.
    Spread(u64),
    /// Each GPU has its own number.
    ByFile(BTreeMap<DeviceFile, u64>),
}
