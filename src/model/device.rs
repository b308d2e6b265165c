use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    DeviceId, GpuIndex, GpuUuid, Mib, Minor, Pid, RawJobId, Share, Span, Uid, UnixMs, words,
};

/// A MIG instance's place on its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigInstance {
    pub gpu: u32,
    pub compute: u32,
}

/// A card or a MIG instance, for as long as it is in one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: DeviceId,
    /// Unknown for a card that Slurm lists and the driver has never shown.
    pub uuid: Option<GpuUuid>,
    /// The card of a MIG instance.
    pub parent: Option<DeviceId>,
    pub instance: Option<MigInstance>,
    pub index: Option<GpuIndex>,
    pub minor: Option<Minor>,
    pub model: Option<String>,
    pub memory: Option<Mib>,
    pub share: Share,
    /// False for a card that Slurm was not given.
    pub managed: bool,
    pub present: Span,
}

impl Device {
    pub fn card(&self) -> DeviceId {
        self.parent.unwrap_or(self.id)
    }

    /// `7`, or `7.2` for GPU instance 2 of that card. The first release forgot a lost card's index.
    pub fn label(&self) -> String {
        let index = self.index.map_or("?".to_owned(), |index| index.to_string());
        self.instance.map_or(index.clone(), |place| format!("{index}.{}", place.gpu))
    }

    pub fn is_present(&self) -> bool {
        self.present.end == UnixMs::NEVER
    }
}

/// A time in which a node's daemon ran, and whether Slurm could give the node to jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uptime {
    pub span: Span,
    pub available: bool,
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
    HardwareEventKind {
        Xid = "xid",
        EccCorrected = "ecc_corrected",
        EccUncorrected = "ecc_uncorrected",
        /// The card fell off the bus, or a job was given one that had.
        GpuLost = "gpu_lost",
    }
}

/// A fault of a card or of one MIG instance, at some moment of a span. It belongs to whoever held
/// the device as that span began, since a job's hooks end one span and begin the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardwareEvent {
    pub device: DeviceId,
    pub between: Span,
    pub kind: HardwareEventKind,
    /// The XID's code, or the number of errors.
    pub value: i64,
    /// How often that XID came.
    pub count: u32,
}

/// What slurm.conf and gres.conf say of one node's GPUs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GresConf {
    /// In slurmd's order, unless it detects them.
    pub gpus: Vec<SlurmGpu>,
    pub detect: Option<DetectionOrder>,
    pub shards: GresPool,
    pub mps: GresPool,
}

impl GresConf {
    /// What one shard and one MPS unit are, where that is the same on each GPU that has any.
    pub fn units(&self) -> [Option<Share>; 2] {
        [&self.shards, &self.mps].map(|pool| match pool {
            GresPool::Empty => None,
            GresPool::Spread(total) => Share::WHOLE.part(self.gpus.len() as u64, *total),
            GresPool::ByMinor(counts) => Share::WHOLE.part(
                1,
                *counts
                    .values()
                    .max()
                    .filter(|most| counts.values().all(|count| count == *most))?,
            ),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmGpu {
    pub kind: Option<String>,
    pub minor: Option<Minor>,
    pub instance: Option<MigInstance>,
}

/// The order in which slurmd lists the GPUs that it detects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetectionOrder {
    ByIndex,
    ByMinor,
}

/// A node's shards or MPS units.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum GresPool {
    #[default]
    Empty,
    /// This many, spread over all the GPUs.
    Spread(u64),
    ByMinor(BTreeMap<Minor, u64>),
}
