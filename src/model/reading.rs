//! What one poll of one card gives, in no vendor's terms.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::hardware::Traffic;
use super::{
    Agreement, BootMs, CardNumber, GpuIndex, GpuUuid, HardwareEventKind, Metric, Mib, MigInstance,
    Minor, Peaks, Pid, Share, UnixMs, Vendor,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardReading {
    /// When the card was read before, and now.
    pub since: BootMs,
    pub at: BootMs,
    pub index: GpuIndex,
    pub vendor: Vendor,
    pub minor: Option<Minor>,
    pub card_number: Option<CardNumber>,
    /// True if the power sensor also covers another GPU or a CPU.
    pub has_shared_power: bool,
    pub card: DeviceReading,
    pub gauges: Gauges,
    pub details: CardDetails,
    pub has_gpm: bool,
    /// Present in MIG mode, if the layout could be read.
    pub instances: Option<Vec<DeviceReading>>,
    /// The ECC errors between `since` and `at`: of the card or of an instance, their kind and number.
    pub errors: Vec<(GpuUuid, HardwareEventKind, i64)>,
}

/// Whether a round of readings has every card that the driver knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CardsRead {
    All,
    /// All cards of this make, which is the only one that Slurm can give out.
    AllOf(Vendor),
    OnlySome,
}

/// One XID code, however often it came between two polls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Xid {
    pub card: GpuUuid,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    pub code: i64,
    pub count: u32,
    pub after: BootMs,
    pub before: BootMs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceReading {
    pub identity: DeviceIdentity,
    pub means: Vec<IntervalMean>,
    pub instant: Peaks,
    pub memory_free: Option<Mib>,
    /// It is one of the compute instances into which a GPU instance is split.
    pub is_part_of_instance: bool,
    /// What all of those use together.
    pub shared_memory_used: Option<Mib>,
    pub processes: Option<Vec<GpuProcess>>,
    /// Each active process's part of the device since the last poll, in thousandths.
    pub process_use: Option<Vec<(Pid, f64)>>,
}

impl DeviceReading {
    pub fn empty(identity: DeviceIdentity) -> Self {
        Self {
            identity,
            means: Vec::new(),
            instant: Peaks::default(),
            memory_free: None,
            is_part_of_instance: false,
            shared_memory_used: None,
            processes: None,
            process_use: None,
        }
    }

    /// Returns the memory of all processes, unless that of any is unknown.
    pub fn process_memory(&self) -> Option<Mib> {
        let processes = self.processes.as_ref()?;
        processes.iter().map(|process| Some(process.memory?.0)).sum::<Option<i64>>().map(Mib)
    }

    /// Sets the memory that is in use, and takes all the rest as free.
    pub fn set_memory_used(&mut self, used: Option<Mib>) {
        self.instant.memory = used;
        self.memory_free =
            self.identity.memory.zip(used).map(|(total, used)| Mib((total.0 - used.0).max(0)));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceIdentity {
    pub uuid: GpuUuid,
    pub model: Option<String>,
    pub memory: Option<Mib>,
    pub instance: Option<MigInstance>,
    /// An AMD partition has a device file of its own.
    pub own_minor: Option<Minor>,
    pub share: Share,
}

/// A metric's mean between two moments, in the metric's unit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IntervalMean {
    pub metric: Metric,
    pub from: BootMs,
    pub to: BootMs,
    pub value: f64,
    /// It is not from the metric's best source, which was missing or wrong.
    pub gauge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: Pid,
    pub memory: Option<Mib>,
    pub kind: ProcessKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessKind {
    Compute,
    Mps,
    Graphics,
    Both,
}

impl ProcessKind {
    pub fn letters(self) -> &'static str {
        match self {
            Self::Compute => "C",
            Self::Mps => "M+C",
            Self::Graphics => "G",
            Self::Both => "C+G",
        }
    }
}

/// What only the metrics say of a card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardDetails {
    pub pci_bus_id: Option<String>,
    pub driver: Option<String>,
    pub sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub energy_millijoules: Option<u64>,
    /// By the power cap, and by heat.
    pub throttled_nanoseconds: [Option<u64>; 2],
    /// Corrected, and uncorrected.
    pub ecc_errors: [Option<u64>; 2],
    /// 0 if there has been none since the card was opened.
    pub last_xid: Option<i64>,
    /// When each code was last reported.
    pub xids: BTreeMap<i64, UnixMs>,
    /// How often each code has come since the daemon started.
    pub xid_counts: BTreeMap<i64, u64>,
    pub agreement: Agreement,
    /// The traffic with other GPUs, over NVLink or xGMI.
    pub peer_traffic: Option<Traffic>,
    pub pcie_traffic: Option<Traffic>,
}

impl CardDetails {
    /// Adds up the time in which the card was slowed, for a driver that gives no such total. A
    /// total stays unknown until a mean has been measured for it.
    pub fn add_throttled_time(&mut self, means: &[IntervalMean]) {
        let causes = [Metric::PowerThrottle, Metric::ThermalThrottle];
        for (total, cause) in self.throttled_nanoseconds.iter_mut().zip(causes) {
            for mean in means.iter().filter(|mean| mean.metric == cause) {
                let seconds = (mean.to - mean.from).as_seconds() * mean.value / 1000.0;
                *total = Some(total.unwrap_or(0).saturating_add((seconds * 1e9) as u64));
            }
        }
    }
}

/// A card's instant readings, which are shown and never added to the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gauges {
    pub utilization_percent: Option<f64>,
    pub fan_percent: Option<f64>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
}
