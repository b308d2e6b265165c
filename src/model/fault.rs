//! A fault of a node's hardware, from its first sign until the node sees that it has gone.
//!
//! Only the node's daemon opens and ends faults. `sgpu health --check` and the collector judge the
//! same records, so they cannot disagree about what is present.

use super::health::ProblemId;
use super::{Device, EpochId, GpuIndex, GpuUuid, Span, UnixMs, Vendor, words};

words! {
    /// The kinds of fault.
    FaultKind {
        /// The driver cannot reach the card, or the card vanished while it was being read.
        Lost = "lost",
        /// Slurm lists the card and the driver does not. It may have been taken out on purpose.
        Missing = "missing",
        /// The driver's calls hang or fail.
        Unreadable = "unreadable",
        Xid = "xid",
        EccCorrected = "ecc_corrected",
        EccUncorrected = "ecc_uncorrected",
        /// Heat or the hardware's own protection has slowed the card.
        Slowed = "slowed",
        RemapPending = "remap_pending",
        RemapFailed = "remap_failed",
        /// The driver asks for a reset of the card.
        NeedsReset = "needs_reset",
        /// The driver asks for a reboot of the node.
        NeedsReboot = "needs_reboot",
        /// The driver asks for a reset once the work on the card has finished.
        NeedsDrain = "needs_drain",
        NvLinkDown = "nvlink_down",
        PcieReplays = "pcie_replays",
        InfinibandDown = "infiniband_down",
        InfinibandErrors = "infiniband_errors",
    }
}

impl FaultKind {
    /// True for the kinds that are single events, which a reset or a reboot puts in the past. The
    /// others are states, and last until a reading shows that they are over.
    pub fn is_event(self) -> bool {
        matches!(self, Self::Xid | Self::EccCorrected | Self::EccUncorrected)
    }

    /// True for the kinds that say that a card gives no readings.
    pub fn is_absence(self) -> bool {
        matches!(self, Self::Lost | Self::Missing | Self::Unreadable)
    }
}

words! {
    /// Why a fault may have been repaired without the daemon seeing it. A fault that is in doubt is
    /// never critical.
    FaultDoubt {
        DaemonRestarted = "daemon_restarted",
        /// An admin has run `sgpu admin release`.
        GpusReleased = "gpus_released",
        /// A release of sgpu that did not follow faults has recorded its events.
        NotFollowed = "not_followed",
    }
}

words! {
    /// How a fault has ended.
    FaultEnding {
        /// The readings are normal again.
        Recovered = "recovered",
        Reset = "reset",
        Reboot = "reboot",
        /// The card has left the node.
        Removed = "removed",
        /// The card was then lost, which is a fault of its own.
        Lost = "lost",
        /// The node was retired, or began a new database.
        RecordsEnded = "records_ended",
    }
}

/// The card or the port that has a fault. The default stands for the whole node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FaultSite {
    /// This is None for a card that was lost before it was ever read.
    pub uuid: Option<GpuUuid>,
    pub index: Option<GpuIndex>,
    pub vendor: Option<Vendor>,
    /// True for a card that Slurm does not give to jobs.
    pub is_outside_slurm: bool,
    /// An InfiniBand port, such as `mlx5_0 port 1`.
    pub port: Option<String>,
}

impl FaultSite {
    /// A card's index can change at boot, so it counts only where there is no UUID.
    pub fn is_same(&self, other: &Self) -> bool {
        self.uuid == other.uuid
            && self.port == other.port
            && (self.uuid.is_some() || self.index == other.index)
    }
}

impl From<&Device> for FaultSite {
    fn from(card: &Device) -> Self {
        Self {
            uuid: card.uuid.clone(),
            index: card.index,
            vendor: card.vendor,
            is_outside_slurm: !card.managed,
            port: None,
        }
    }
}

/// What the card showed while it had the fault. A later reading is compared with this to tell
/// whether the card has been repaired.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RepairWitnesses {
    pub boot_id: String,
    /// The driver's corrected and uncorrected totals, which a reset sets to 0.
    pub ecc_errors: [Option<u64>; 2],
    /// The energy counter, which a reload of the driver sets to 0.
    pub energy_millijoules: Option<u64>,
    /// True if the driver has asked for a reset or a reboot.
    pub has_needed_recovery: bool,
    pub nvlinks_up: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// It stays the same when the node is renamed and when its records are redated.
    pub id: ProblemId,
    pub kind: FaultKind,
    pub xid: Option<i64>,
    pub site: FaultSite,
    /// It ends at `NEVER` while the fault is open.
    pub span: Span,
    pub last_occurred: UnixMs,
    /// The number of XIDs or errors, or of periods of slowdown. A state occurs once.
    pub occurrences: i64,
    /// An admin has acknowledged this many of the occurrences.
    pub acknowledged: i64,
    /// The figures of the latest occurrence, as words within a sentence.
    pub detail: Option<String>,
    pub doubt: Option<FaultDoubt>,
    pub ending: Option<FaultEnding>,
    pub witnesses: RepairWitnesses,
}

impl Fault {
    /// Makes an open fault that has occurred once.
    pub fn new(id: ProblemId, kind: FaultKind, site: FaultSite, since: UnixMs) -> Self {
        Self {
            id,
            kind,
            xid: None,
            site,
            span: Span::new(since, UnixMs::NEVER),
            last_occurred: since,
            occurrences: 1,
            acknowledged: 0,
            detail: None,
            doubt: None,
            ending: None,
            witnesses: RepairWitnesses::default(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.span.end == UnixMs::NEVER
    }

    pub fn end(&mut self, ending: FaultEnding, at: UnixMs) {
        self.span.end = at.max(self.last_occurred);
        self.ending = Some(ending);
    }
}

/// A fault as a store has it.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFault {
    pub epoch: EpochId,
    pub cluster: String,
    pub node: String,
    pub fault: Fault,
}

/// Which of the faults that overlap a window are wanted.
#[derive(Clone, Copy)]
pub enum FaultSelection<'a> {
    All,
    /// Only those that were open at the window's end are wanted, except for these XIDs.
    OpenExcept(&'a [i64]),
}
