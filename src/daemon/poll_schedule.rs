//! Decides when to poll Slurm's controller, which the whole site shares. A node polls soon after a
//! change, once for a burst of changes, with jitter, and less often when the controller is slow or
//! down.

use crate::model::{BootMs, Millis};

const MIN_GAP: Millis = Millis::seconds(2);
const MAX_BACKOFF: Millis = Millis::seconds(30);
/// A delay so long that only a change will cause the next poll.
const INDEFINITELY: Millis = Millis(3650 * Millis::DAY.0);
/// The gap between two polls is at least this many times as long as one call took.
const GAP_FACTOR: i64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PollOutcome {
    Complete,
    /// Slurm has answered, but some run still lacks its name or its final state.
    Incomplete,
    Failed,
}

#[derive(Debug)]
pub struct PollSchedule {
    interval: Millis,
    /// The collector watches Slurm for changes, so this node needs no regular polls.
    is_watched_elsewhere: bool,
    /// This is `None` while a poll is in progress.
    next: Option<BootMs>,
    /// No poll begins before this time, whatever happens.
    earliest: BootMs,
    changed_during_poll: bool,
    /// This delay doubles while polls fail or are incomplete.
    backoff: Millis,
}

impl PollSchedule {
    pub fn new(interval: Millis, now: BootMs) -> Self {
        Self {
            interval,
            is_watched_elsewhere: false,
            next: Some(now),
            earliest: now,
            changed_during_poll: false,
            backoff: MIN_GAP,
        }
    }

    pub fn next(&self) -> Option<BootMs> {
        self.next
    }

    pub fn set_watched_elsewhere(&mut self, is_watched: bool, now: BootMs) {
        if self.is_watched_elsewhere && !is_watched {
            self.poll_no_later_than(now + self.interval);
        }
        self.is_watched_elsewhere = is_watched;
    }

    /// Something has changed on the node.
    pub fn poll_soon(&mut self, now: BootMs) {
        self.poll_no_later_than(now + Millis(fastrand::i64(100..600)));
        self.changed_during_poll = true;
    }

    fn poll_no_later_than(&mut self, at: BootMs) {
        self.next = self.next.map(|next| next.min(at.max(self.earliest)));
    }

    pub fn poll_started(&mut self) {
        self.next = None;
        self.changed_during_poll = false;
    }

    pub fn poll_finished(&mut self, now: BootMs, call_time: Millis, outcome: PollOutcome) {
        let succeeded = outcome != PollOutcome::Failed;
        let is_complete = outcome == PollOutcome::Complete;
        if is_complete || (succeeded && self.changed_during_poll) {
            self.backoff = MIN_GAP;
        }
        let gap = if succeeded {
            Millis(GAP_FACTOR * call_time.0).max(MIN_GAP.min(self.interval))
        } else {
            self.backoff
        };
        let delay = if !is_complete || self.changed_during_poll {
            self.backoff.min(self.interval)
        } else if self.is_watched_elsewhere {
            INDEFINITELY
        } else {
            self.interval
        };
        let with_jitter = Millis(delay.0 * fastrand::i64(85..=115) / 100);
        self.earliest = now + gap.min(MAX_BACKOFF);
        self.next = Some(self.earliest.max(now + with_jitter));
        if !is_complete {
            self.backoff = Millis(2 * self.backoff.0).min(MAX_BACKOFF);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PollOutcome::{Complete, Failed, Incomplete};
    use super::*;

    /// Runs one poll at time 0, and returns the time of the next.
    fn delay_after(schedule: &mut PollSchedule, call_ms: i64, outcome: PollOutcome) -> i64 {
        schedule.poll_started();
        schedule.poll_finished(BootMs(0), Millis(call_ms), outcome);
        schedule.next().unwrap().0
    }

    #[test]
    fn a_slow_or_failing_controller_is_polled_less_often() {
        let mut schedule = PollSchedule::new(Millis::seconds(10), BootMs(0));
        assert!((8500..=11_500).contains(&delay_after(&mut schedule, 20, Complete)));
        schedule.poll_soon(BootMs(0));
        assert_eq!(schedule.next(), Some(BootMs(2000)), "a burst of hooks causes one poll");
        assert!(delay_after(&mut schedule, 20, Incomplete) <= 2300);
        assert_eq!(delay_after(&mut schedule, 2500, Complete), 25_000);
        let delays = [(); 6].map(|()| delay_after(&mut schedule, 20, Failed));
        assert!(delays.is_sorted() && delays[0] <= 2300 && delays[5] == 30_000, "{delays:?}");
        schedule.poll_soon(BootMs(0));
        assert_eq!(schedule.next(), Some(BootMs(30_000)));
    }
}
