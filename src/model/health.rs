//! What needs attention on a cluster's GPUs and nodes.

use std::fmt;
use std::str::FromStr;

use super::query::Scope;
use super::{GpuIndex, GpuUuid, JobId, Millis, Span, UnixMs, words};

words! {
    /// The kinds of problem.
    ProblemCode {
        GpuLost = "gpu_lost",
        Xid = "xid",
        Ecc = "ecc",
        RowRemap = "row_remap",
        Thermal = "thermal",
        Link = "link",
        FailingJobs = "failing_jobs",
        Slow = "slow",
    }
}

words! {
    /// How bad a problem is. Only a critical one is a reason to drain a node.
    Severity {
        Warning = "warning",
        Critical = "critical",
    }
}

words! {
    /// What an XID means for the card that reported it.
    XidClass {
        /// The program usually caused it.
        Program = "program",
        /// It needs no action, or it only follows another XID.
        Harmless = "harmless",
        /// It is a hardware error that stopped only the program that met it.
        Contained = "contained",
        /// It is an error on a link, and the card may still work.
        Link = "link",
        /// It should be looked at, but it is no reason to drain the node.
        Warning = "warning",
        Reset = "reset",
        Reboot = "reboot",
    }
}

/// Names one problem for as long as it lasts. Admins type it as 12 hexadecimal digits.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct ProblemId(pub i64);

impl ProblemId {
    const DIGITS: usize = 12;

    /// Derives an id from the texts that set a problem apart. Ids are stored, so the hash (FNV-1a)
    /// must never change.
    pub fn of(parts: &[&str]) -> Self {
        let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Self(((hash ^ (hash >> 48)) & 0xffff_ffff_ffff) as i64)
    }
}

impl fmt::Display for ProblemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:01$x}", self.0, Self::DIGITS)
    }
}

impl FromStr for ProblemId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let has_form = text.len() == Self::DIGITS && text.bytes().all(|c| c.is_ascii_hexdigit());
        let number = i64::from_str_radix(text, 16).ok().filter(|_| has_form);
        number
            .map(Self)
            .ok_or("give a problem's id as `sgpu health` shows it, such as 3fa85f64c1d2")
    }
}

/// Something about a GPU or a node that needs an admin's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub id: ProblemId,
    /// A problem that clears and comes back may have a new id, but it keeps this one.
    pub subject: ProblemId,
    pub cluster: String,
    pub node: String,
    /// This is None for a problem of the whole node.
    pub gpu_index: Option<GpuIndex>,
    pub gpu_uuid: Option<GpuUuid>,
    pub code: ProblemCode,
    pub severity: Severity,
    pub since: UnixMs,
    /// How often it has occurred. An acknowledgement covers this many occurrences.
    pub occurrences: i64,
    /// The evidence, as text for people.
    pub message: String,
    /// What to do, as text for people. It ends with `command`, if there is one.
    pub action: String,
    /// The `scontrol` line that drains the node.
    pub command: Option<String>,
    /// This is None if the jobs were not looked up.
    pub jobs: Option<JobsHit>,
}

impl Problem {
    /// Returns what to do, without the command.
    pub fn advice(&self) -> &str {
        self.action.trim_end_matches(self.command.as_deref().unwrap_or_default()).trim_end()
    }
}

/// The runs that a problem has hit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobsHit {
    pub count: u32,
    /// All the GPU time of those runs.
    pub gpu_time: Millis,
    /// The newest of those that the caller may see.
    pub newest: Vec<JobId>,
}

/// The query for what needs attention.
#[derive(Clone, Debug)]
pub struct HealthQuery {
    pub scope: Scope,
    /// Problems are judged as they stood at the window's end, from the evidence in the window.
    pub window: Span,
    /// If set, only this card is looked at, in every node that has had it.
    pub gpu: Option<GpuUuid>,
    pub detail: HealthDetail,
}

words! {
    /// How much a [`HealthQuery`] reads.
    HealthDetail {
        /// Only the open faults of the hardware are read, without the jobs that they hit. This is
        /// cheap enough to ask for every few seconds.
        Hardware = "hardware",
        Problems = "problems",
        ProblemsAndHistory = "problems_and_history",
    }
}

impl HealthQuery {
    pub const DEFAULT_LENGTH: Millis = Millis(28 * Millis::DAY.0);

    /// Asks about all nodes as they are now.
    pub fn at_present(now: UnixMs, detail: HealthDetail) -> Self {
        let window = Span::new(now - Self::DEFAULT_LENGTH, UnixMs::NEVER);
        Self { scope: Scope::default(), window, gpu: None, detail }
    }
}

/// The answer to a [`HealthQuery`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// The worst comes first.
    pub problems: Vec<Problem>,
    /// The problems that have not cleared, and that an admin has acknowledged.
    pub acknowledged: Vec<Problem>,
    /// The number of nodes whose GPUs are being read now.
    pub measured_nodes: u32,
    /// The nodes that may have problems which nothing shows.
    pub unmeasured_nodes: Vec<UnmeasuredNode>,
    /// The nodes whose jobs were too few to be compared with those on other nodes.
    pub uncompared_nodes: Vec<String>,
    /// The oldest entry comes first.
    pub history: Vec<HistoryEntry>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnmeasuredNode {
    pub cluster: String,
    pub node: String,
    /// True if its daemon does not report. Otherwise it reports, but has no readings.
    pub is_silent: bool,
}

/// One thing that happened to a node or a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct HistoryEntry {
    pub cluster: String,
    pub node: String,
    pub gpu_index: Option<GpuIndex>,
    pub gpu_uuid: Option<GpuUuid>,
    /// It ends at `NEVER` while it lasts.
    pub span: Span,
    /// A problem's code, or `drain`, `unavailable` or `in_node`.
    pub event: String,
    pub message: String,
}

/// An admin's request to stop listing some problems.
#[derive(Clone, Debug)]
pub struct AcknowledgeRequest {
    pub ids: Vec<ProblemId>,
    pub note: Option<String>,
    /// The window in which the admin has seen the problems.
    pub window: Span,
}

/// The record that an admin knows of a problem, up to its latest occurrence.
#[derive(Clone, Debug, PartialEq)]
pub struct Acknowledgement {
    pub id: ProblemId,
    pub occurrences: i64,
    pub at: UnixMs,
    pub note: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_read_back_and_nothing_else_is() {
        for id in [ProblemId(7), ProblemId::of(&["a", "b"])] {
            assert_eq!(id.to_string().parse(), Ok(id));
        }
        assert_ne!(ProblemId::of(&["ab", "c"]), ProblemId::of(&["a", "bc"]));
        for text in ["", "7", "gpu01", "-00000000007", "+00000000007", "0000000000007"] {
            assert!(text.parse::<ProblemId>().is_err(), "{text}");
        }
    }
}
