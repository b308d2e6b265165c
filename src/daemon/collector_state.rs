//! What the recording loop knows of the collector, and what that means for polling Slurm.

use crate::accounting::timebase::Timebase;
use crate::model::replication::{Ack, BatchVersion};
use crate::model::{BootMs, Clocks, Millis, UnixMs};

/// A smaller difference between the clocks may be only the time that a batch takes to arrive.
const MIN_REPORTED_SKEW: Millis = Millis::seconds(30);

/// Says what the collector's last answer held of Slurm's list of this node's runs.
#[derive(Clone, Copy, Default, PartialEq)]
enum LastListing {
    #[default]
    NoAnswerYet,
    /// The collector cannot poll this node's Slurm.
    Absent,
    /// An older collector lists only the jobs that are running.
    RunningJobsOnly,
    Full,
}

#[derive(Default)]
pub struct CollectorState {
    /// Why the last batch failed.
    failure: Option<String>,
    listing: LastListing,
    /// The collector's time, by this node's boot clock. A step of this node's wall clock can stop
    /// all further answers, and this still shows how far apart the two clocks are then.
    timebase: Option<Timebase>,
}

impl CollectorState {
    pub fn record_failure(&mut self, reason: String) {
        self.failure = Some(reason);
    }

    pub fn record_ack(&mut self, ack: &Ack, received_at: BootMs) {
        if self.listing == LastListing::NoAnswerYet && ack.version < BatchVersion::CURRENT {
            tracing::warn!(
                "the collector runs an older sgpu, and cannot store this node's newest metrics. \
                 Upgrade the collector, and this node will send them again"
            );
        }
        self.listing = match &ack.listing {
            None => LastListing::Absent,
            Some(listing) if listing.ended.is_none() => LastListing::RunningJobsOnly,
            Some(_) => LastListing::Full,
        };
        self.failure = None;
        self.timebase = Some(Timebase { origin: ack.collector_time - Millis(received_at.0) });
    }

    pub fn omits_ended_jobs(&self) -> bool {
        self.listing == LastListing::RunningJobsOnly
    }

    pub fn has_listing(&self) -> bool {
        self.failure.is_none()
            && matches!(self.listing, LastListing::RunningJobsOnly | LastListing::Full)
    }

    /// Returns true if this node needs no regular polls of Slurm. An idle node does not poll while
    /// the collector is down either, because otherwise all nodes would start to poll at once.
    pub fn watches_slurm(&self, is_idle: bool) -> bool {
        self.has_listing() || (is_idle && self.listing != LastListing::Absent)
    }

    pub fn push_problem(&self) -> Option<String> {
        let reason = self.failure.as_ref()?;
        Some(format!("this node keeps its records until the collector takes them: {reason}"))
    }

    pub fn skew_problem(&self, now: Clocks) -> Option<String> {
        let lead = now.wall - self.timebase?.at(now.boot);
        if lead.abs() <= MIN_REPORTED_SKEW {
            return None;
        }
        Some(format!(
            "the clock of this node is {} the collector's. Check NTP on both",
            lead.to_lead_text()
        ))
    }
}

/// The samples that a node keeps, however old, because the collector lacks them.
#[derive(Debug, PartialEq)]
pub struct Backlog {
    pub keep_from: UnixMs,
    pub problem: Option<String>,
}

impl Backlog {
    /// `days` are the start and the bytes of each day's unsent samples, oldest first.
    pub fn new(unsent_from: UnixMs, days: &[(UnixMs, i64)], max_bytes: i64) -> Self {
        let total: i64 = days.iter().map(|(_, bytes)| bytes).sum();
        // The oldest days are given up until the rest fit.
        let mut keep_from = unsent_from;
        let mut kept_bytes = total;
        for (index, (_, bytes)) in days.iter().enumerate() {
            if kept_bytes <= max_bytes {
                break;
            }
            kept_bytes -= bytes;
            keep_from = days.get(index + 1).map_or(UnixMs::NEVER, |(start, _)| *start);
        }
        let is_nearly_full = total * 5 > max_bytes * 4;
        let problem = is_nearly_full.then(|| {
            format!(
                "the collector lacks {} MiB of samples: past `backlog_mib` ({}) the oldest expire, \
                 though their sums are kept",
                total >> 20,
                max_bytes >> 20
            )
        });
        Self { keep_from, problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clocks_are_compared_as_they_are_now_and_not_as_at_the_last_answer() {
        let timebase = Timebase { origin: UnixMs(1_800_000_000_000) };
        let state = CollectorState { timebase: Some(timebase), ..CollectorState::default() };
        let boot = BootMs(5_000_000);
        for (lead, expected) in
            [(30, None), (600, Some("10 min ahead of")), (-45, Some("45 s behind"))]
        {
            let now = Clocks { wall: timebase.at(boot) + Millis::seconds(lead), boot };
            let expected = expected.map(|words| {
                format!("the clock of this node is {words} the collector's. Check NTP on both")
            });
            assert_eq!(state.skew_problem(now), expected);
        }
    }

    #[test]
    fn a_backlog_is_reported_near_its_limit_and_loses_its_oldest_days_past_it() {
        let days = [10, 20, 30].map(|start| (UnixMs(start), 100));
        for (cap, keep_from, reported) in
            [(400, 5, false), (360, 5, true), (300, 5, true), (299, 20, true), (150, 30, true)]
        {
            let backlog = Backlog::new(UnixMs(5), &days, cap);
            assert_eq!(
                (backlog.keep_from.0, backlog.problem.is_some()),
                (keep_from, reported),
                "{cap}"
            );
        }
    }
}
