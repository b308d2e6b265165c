//! What needs attention on a cluster's GPUs and nodes.

use super::{GpuIndex, UnixMs, words};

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

/// Something about a GPU or a node that needs an admin's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub cluster: String,
    pub node: String,
    /// This is None for a problem of the whole node.
    pub gpu_index: Option<GpuIndex>,
    pub code: ProblemCode,
    pub severity: Severity,
    pub since: UnixMs,
    /// The evidence, as text for people.
    pub message: String,
    /// What to do, as text for people.
    pub action: String,
}
