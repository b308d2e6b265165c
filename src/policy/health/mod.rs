//! Turns recorded faults into problems, each with its severity and what to do.

pub mod bad_nodes;
pub mod history;
#[cfg(test)]
mod tests;
pub mod wording;
pub mod xids;

use std::cmp::Reverse;

use crate::config::HealthSettings;
use crate::model::fault::{Fault, FaultDoubt, FaultKind};
use crate::model::health::{Problem, ProblemCode, ProblemId, Severity, XidClass};
use crate::model::{Millis, UnixMs};

/// Every card corrects an error now and then. This many are a sign of memory that is wearing out.
const MIN_CORRECTED_ERRORS: i64 = 1000;
pub const DOUBLE_BIT_XID: i64 = 48;
/// The report that an error was contained comes within this time of the error's own.
const MAX_CONTAINMENT_DELAY: Millis = Millis::seconds(15);
/// Slurm shows a reason in one column, and NHC adds words of its own.
const MAX_REASON_CHARS: usize = 200;

/// Judges the faults of one node.
pub struct NodeJudge<'a> {
    pub cluster: &'a str,
    pub node: &'a str,
    /// The faults that are open together. One can change what another means.
    pub faults: &'a [&'a Fault],
    pub settings: &'a HealthSettings,
    pub now: UnixMs,
}

impl NodeJudge<'_> {
    /// Returns None for a fault that needs no attention, such as a program's own XID.
    pub fn problem(&self, fault: &Fault) -> Option<Problem> {
        if !needs_attention(fault, fault.occurrences, self.settings) {
            return None;
        }
        let is_serious = self.is_serious(fault);
        let is_present = fault.is_open() && fault.doubt.is_none();
        let is_critical = is_serious && is_present && !fault.site.is_outside_slurm;
        let mut message = wording::evidence(fault);
        // A window in the past can show a fault that has ended since.
        if let Some(ending) = fault.ending {
            message = format!("{message} {}", wording::ending(ending));
        } else if is_serious && let Some(reason) = wording::why_not_critical(fault) {
            message = format!("{message} {reason}");
        }
        let mut action = wording::advice(fault, self.settings);
        let command = is_critical.then(|| drain_command(self.node, &reason(fault)));
        if let Some(command) = &command {
            action = format!("{action} Drain the node first: {command}");
        }
        Some(Problem {
            id: fault.id,
            subject: self.subject(fault),
            cluster: self.cluster.to_owned(),
            node: self.node.to_owned(),
            gpu_index: fault.site.index,
            gpu_uuid: fault.site.uuid.clone(),
            code: code(fault.kind),
            severity: if is_critical { Severity::Critical } else { Severity::Warning },
            since: fault.span.start,
            occurrences: fault.occurrences,
            message,
            action,
            command,
            jobs: None,
        })
    }

    /// Returns one line for Slurm's `Reason`, if the node has a critical problem that no admin has
    /// acknowledged.
    pub fn drain_reason(&self) -> Option<String> {
        let is_critical = |fault: &&Fault| {
            !is_acknowledged(fault, self.settings)
                && self.problem(fault).is_some_and(|problem| problem.severity == Severity::Critical)
        };
        let mut critical: Vec<&Fault> = self.faults.iter().copied().filter(is_critical).collect();
        critical.sort_by_key(|fault| (fault.kind, fault.site.index));
        let first = reason(critical.first()?);
        Some(match critical.len() - 1 {
            0 => first,
            others => format!("{first}, and {others} more"),
        })
    }

    /// Names one kind of fault of one card or port of this node, whenever it occurs.
    fn subject(&self, fault: &Fault) -> ProblemId {
        let site = &fault.site;
        let uuid = site.uuid.as_ref().map(|uuid| uuid.0.clone());
        let card = uuid.or(site.index.map(|index| index.to_string()));
        let [card, port, xid] = [card, site.port.clone(), fault.xid.map(|code| code.to_string())]
            .map(Option::unwrap_or_default);
        // What an older release recorded stays listed after a later fault like it has cleared.
        let origin = if fault.doubt == Some(FaultDoubt::NotFollowed) { "older" } else { "" };
        ProblemId::of(&[self.cluster, self.node, &card, &port, fault.kind.word(), &xid, origin])
    }

    /// True if the fault keeps its card from running jobs, provided that it is still there.
    fn is_serious(&self, fault: &Fault) -> bool {
        use FaultKind::{Lost, NeedsReboot, NeedsReset, RemapFailed};

        match fault.xid {
            // The driver reports a double-bit error also when it goes on to contain it.
            Some(DOUBLE_BIT_XID) if self.may_be_contained(fault) => false,
            Some(code) => xids::is_critical(code, self.settings),
            None => matches!(fault.kind, Lost | RemapFailed | NeedsReset | NeedsReboot),
        }
    }

    /// True if the card has reported a contained error with the last occurrence of this fault, or
    /// may yet do so.
    fn may_be_contained(&self, fault: &Fault) -> bool {
        if self.now < fault.span.start + MAX_CONTAINMENT_DELAY {
            return true;
        }
        let is_recent = self.now < fault.last_occurred + MAX_CONTAINMENT_DELAY;
        self.faults.iter().any(|other| {
            let class = other.xid.and_then(|code| xids::class(code, self.settings));
            class == Some(XidClass::Contained)
                && other.site.is_same(&fault.site)
                && (is_recent || other.last_occurred + MAX_CONTAINMENT_DELAY >= fault.last_occurred)
        })
    }
}

fn needs_attention(fault: &Fault, occurrences: i64, settings: &HealthSettings) -> bool {
    let minimum = if fault.kind == FaultKind::EccCorrected { MIN_CORRECTED_ERRORS } else { 1 };
    occurrences >= minimum && fault.xid.is_none_or(|code| xids::may_be_hardware(code, settings))
}

/// True if nothing that needs attention has occurred since an admin acknowledged the fault.
pub fn is_acknowledged(fault: &Fault, settings: &HealthSettings) -> bool {
    let since_then = fault.occurrences.saturating_sub(fault.acknowledged);
    fault.acknowledged > 0 && !needs_attention(fault, since_then, settings)
}

fn code(kind: FaultKind) -> ProblemCode {
    use FaultKind::*;

    match kind {
        Lost | Missing | Unreadable => ProblemCode::GpuLost,
        // XID 154 is how the driver announces these three.
        Xid | NeedsReset | NeedsReboot | NeedsDrain => ProblemCode::Xid,
        EccCorrected | EccUncorrected => ProblemCode::Ecc,
        RemapPending | RemapFailed => ProblemCode::RowRemap,
        Slowed => ProblemCode::Thermal,
        NvLinkDown | PcieReplays | InfinibandDown | InfinibandErrors => ProblemCode::Link,
    }
}

fn reason(fault: &Fault) -> String {
    let text = format!("sgpu: {} (problem {})", wording::summary(fault), fault.id);
    text.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS).collect()
}

fn drain_command(node: &str, reason: &str) -> String {
    let [node, reason] = [node, reason].map(|text| shell_words::quote(text).into_owned());
    format!("scontrol update NodeName={node} State=DRAIN Reason={reason}")
}

/// Critical problems come first. Within a severity, those that hit the most GPU time do.
pub fn sort_worst_first(problems: &mut [Problem]) {
    problems.sort_by_cached_key(|problem| {
        let gpu_time = problem.jobs.as_ref().map(|jobs| jobs.gpu_time);
        let place = (problem.node.len(), problem.node.clone(), problem.gpu_index);
        (Reverse((problem.severity, gpu_time)), place, problem.code, problem.since, problem.id)
    });
}
