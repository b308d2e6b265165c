//! What the recording knows of the collector, and what follows from that for asking Slurm.

use crate::model::replication::{Ack, BatchVersion, NodeSlurmState};
use crate::model::{Millis, UnixMs};

/// Less is the time that a batch takes.
const NOTABLE_SKEW: Millis = Millis::seconds(30);

#[derive(Default)]
pub struct CollectorState {
    /// Why the last batch failed.
    failure: Option<String>,
    /// The last answer's listing. The outer `None` is for before the first answer.
    listing: Option<Option<NodeSlurmState>>,
    /// How far this node's clock is ahead.
    skew: Millis,
}

impl CollectorState {
    pub fn failed(&mut self, why: String) {
        self.failure = Some(why);
    }

    pub fn answered(&mut self, ack: &Ack, now: UnixMs) {
        if self.listing.is_none() && ack.version < BatchVersion::CURRENT {
            tracing::warn!(
                "the collector runs an older sgpu, and cannot store this node's newest metrics. \
                 Upgrade the collector, and this node will send them again"
            );
        }
        self.listing = Some(ack.listing.clone());
        (self.failure, self.skew) = (None, now - ack.collector_time);
    }

    /// True for an older collector, whose listing has only the jobs that are running.
    pub fn omits_ended_jobs(&self) -> bool {
        matches!(&self.listing, Some(Some(listing)) if listing.ended.is_none())
    }

    pub fn has_listing(&self) -> bool {
        self.failure.is_none() && matches!(self.listing, Some(Some(_)))
    }

    /// An idle node stays quiet while the collector is down too, or all would start asking at once.
    pub fn watches_slurm(&self, is_idle: bool) -> bool {
        self.has_listing() || (is_idle && self.listing != Some(None))
    }

    pub fn unsent(&self) -> Option<String> {
        self.failure
            .as_ref()
            .map(|why| format!("this node keeps its records until the collector takes them: {why}"))
    }

    pub fn skew(&self) -> Option<String> {
        (self.skew.0.abs() > NOTABLE_SKEW.0)
            .then(|| format!("this node's clock is skewed: it is {:+.0} s off the collector's, and so are its records. Check NTP on both", self.skew.as_seconds()))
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
    pub fn new(unsent: UnixMs, days: &[(UnixMs, i64)], cap: i64) -> Self {
        let total: i64 = days.iter().map(|(_, bytes)| bytes).sum();
        let sums = days.iter().rev().scan(0, |sum, (_, bytes)| {
            *sum += bytes;
            Some(*sum)
        });
        let dropped = sums.filter(|newer| *newer > cap).count();
        let keep_from = if dropped == 0 {
            unsent
        } else {
            days.get(dropped).map_or(UnixMs::NEVER, |day| day.0)
        };
        let problem = (total * 5 > cap * 4).then(|| {
            format!(
                "the collector lacks {} MiB of samples: past `backlog_mib` ({}) the oldest expire, though their sums are kept",
                total >> 20,
                cap >> 20
            )
        });
        Self { keep_from, problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_is_reported_before_it_bites_and_then_takes_the_oldest_days() {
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
