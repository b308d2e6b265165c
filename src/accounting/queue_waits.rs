//! Turns listings of the queue into waiting time.
//!
//! A listing stands for the time since the one before it. So a job's wait is right to within one
//! interval, and the errors of many jobs cancel out. Time with no listing is not watched: nothing is
//! said of it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::sum::ExactGpuTime;
use crate::model::waiting::{WaitKey, WaitTime, WaitingJobs};
use crate::model::{Clocks, Millis, Span};

/// Two listings may always be this far apart, since a slow controller is asked less often.
const USUAL_MAX_GAP: Millis = Millis::seconds(120);
/// A larger difference between the two clocks' steps means that the time was corrected.
const MAX_CLOCK_DRIFT: Millis = Millis::SECOND;
/// While the store cannot be written, older listings than these are dropped.
const MAX_LISTINGS: usize = 360;
/// One sum keeps the owners of this many groups. That bounds what is written to the store.
const MAX_NAMED_GROUPS: usize = 2000;

/// The listings that have not been stored yet.
pub struct UnsavedWaits {
    max_gap: Millis,
    previous: Option<Clocks>,
    /// Each listing with the time that it stands for, oldest first.
    listings: VecDeque<(Span, BTreeMap<WaitKey, WaitingJobs>)>,
}

impl UnsavedWaits {
    /// `interval` is the usual time between two listings.
    pub fn new(interval: Millis) -> Self {
        let max_gap = USUAL_MAX_GAP.max(interval + interval + interval);
        Self { max_gap, previous: None, listings: VecDeque::new() }
    }

    pub fn add(&mut self, at: Clocks, waiting: BTreeMap<WaitKey, WaitingJobs>) {
        let Some(previous) = self.previous.replace(at) else { return };
        let gap = at.boot - previous.boot;
        if (at.wall - previous.wall - gap).abs() > MAX_CLOCK_DRIFT || at.wall < previous.wall {
            // The earlier listings were dated by the wrong time, and could overlap later ones.
            self.clear();
        } else if gap <= self.max_gap {
            self.listings.push_back((Span::new(previous.wall, at.wall), waiting));
        }
        if self.listings.len() > MAX_LISTINGS {
            self.listings.pop_front();
        }
    }

    /// Forgets the listings, once they are stored. The next one follows on without a gap.
    pub fn clear(&mut self) {
        self.listings.clear();
    }

    /// The spans in which the queue was listed without a gap.
    pub fn watched(&self) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for (span, _) in self.listings.iter().filter(|(span, _)| !span.is_empty()) {
            match spans.last_mut() {
                Some(last) if last.end == span.start => last.end = span.end,
                _ => spans.push(*span),
            }
        }
        spans
    }

    /// Sums the waiting inside a span.
    pub fn sums(&self, within: Span) -> BTreeMap<WaitKey, WaitTime> {
        let mut exact: BTreeMap<&WaitKey, (Millis, ExactGpuTime)> = BTreeMap::new();
        for (span, waiting) in &self.listings {
            let time = span.within(within).len();
            for (key, count) in waiting.iter().filter(|_| time > Millis::ZERO) {
                let (job_time, gpu_time) = exact.entry(key).or_default();
                *job_time += Millis(time.0.saturating_mul(count.jobs));
                gpu_time.add(time, count.gpus);
            }
        }
        let mut largest_first: Vec<(&WaitKey, WaitTime)> = exact
            .into_iter()
            .map(|(key, (job_time, gpus))| (key, WaitTime { job_time, gpu_time: gpus.millis() }))
            .collect();
        largest_first.sort_by_key(|(_, time)| Reverse(time.gpu_time));

        let mut sums: BTreeMap<WaitKey, WaitTime> = BTreeMap::new();
        for (rank, (key, time)) in largest_first.into_iter().enumerate() {
            let mut key = key.clone();
            if rank >= MAX_NAMED_GROUPS {
                key = WaitKey { gpu_type: key.gpu_type, reason: key.reason, ..WaitKey::default() };
            }
            *sums.entry(key).or_default() += time;
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{BootMs, Share, Uid, UnixMs};

    /// One job of each of so many users waits for two GPUs.
    fn queue(users: u32) -> BTreeMap<WaitKey, WaitingJobs> {
        let job = WaitingJobs { jobs: 1, gpus: Share(2 * Share::WHOLE.0) };
        (0..users).map(|uid| (WaitKey { uid: Some(Uid(uid)), ..WaitKey::default() }, job)).collect()
    }

    fn clocks(wall: i64, boot: i64) -> Clocks {
        Clocks { wall: UnixMs::from_seconds(wall), boot: BootMs(boot * 1000) }
    }

    fn gpu_seconds(waits: &UnsavedWaits) -> i64 {
        waits.sums(Span::ALWAYS).values().map(|time| time.gpu_time.0 / 1000).sum()
    }

    #[test]
    fn only_the_time_between_two_close_listings_counts() {
        for (case, listings, watched, expected) in [
            ("one listing", &[(100, 0, 1)][..], &[][..], 0),
            ("the job starts", &[(100, 0, 1), (110, 10, 1), (120, 20, 0)], &[(100, 120)], 20),
            (
                "Slurm was down",
                &[(100, 0, 1), (110, 10, 1), (400, 300, 1), (405, 305, 1)],
                &[(100, 110), (400, 405)],
                30,
            ),
            (
                "the clock was set back",
                &[(100, 0, 1), (110, 10, 1), (101, 20, 1), (111, 30, 1)],
                &[(101, 111)],
                20,
            ),
            ("the clock was set forward", &[(100, 0, 1), (160, 10, 1)], &[], 0),
        ] {
            let mut waits = UnsavedWaits::new(Millis::seconds(10));
            for &(wall, boot, users) in listings {
                waits.add(clocks(wall, boot), queue(users));
            }
            let in_seconds = |span: &Span| (span.start.0 / 1000, span.end.0 / 1000);
            assert_eq!(Vec::from_iter(waits.watched().iter().map(in_seconds)), watched, "{case}");
            assert_eq!(gpu_seconds(&waits), expected, "{case}");
        }
    }

    #[test]
    fn a_huge_queue_gives_a_bounded_number_of_sums_and_loses_no_time() {
        let mut waits = UnsavedWaits::new(Millis::seconds(10));
        waits.add(clocks(0, 0), queue(0));
        waits.add(clocks(10, 10), queue(3000));
        assert_eq!(waits.sums(Span::ALWAYS).len(), MAX_NAMED_GROUPS + 1);
        assert_eq!(gpu_seconds(&waits), 3000 * 2 * 10);
    }

    #[test]
    fn listings_that_cannot_be_stored_do_not_pile_up() {
        let mut waits = UnsavedWaits::new(Millis::seconds(10));
        (0..1000).for_each(|second| waits.add(clocks(second, second), queue(1)));
        assert_eq!(waits.watched()[0].len(), Millis::seconds(MAX_LISTINGS as i64));
    }
}
