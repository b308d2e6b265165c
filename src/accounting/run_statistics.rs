//! The figures of a report that come from single runs: waits, peak memory and the most idle runs.
//! Each is gathered one run at a time, so that a year of runs takes little memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::model::report::{MemoryBand, Waits};
use crate::model::{Mib, Millis, RunId};

/// The upper limit of each band. One more band holds the runs above the last limit.
const BAND_LIMITS: [Mib; 5] =
    [Mib(5 << 10), Mib(10 << 10), Mib(20 << 10), Mib(40 << 10), Mib(80 << 10)];

/// How long runs waited in the queue, by partition.
#[derive(Default)]
pub struct WaitTimes {
    by_partition: BTreeMap<Option<String>, Vec<Millis>>,
}

impl WaitTimes {
    pub fn add(&mut self, partition: Option<String>, wait: Millis) {
        self.by_partition.entry(partition).or_default().push(wait.max(Millis::ZERO));
    }

    pub fn quantiles(self) -> Vec<Waits> {
        let summarize = |(partition, mut waits): (Option<String>, Vec<Millis>)| Waits {
            partition,
            runs: waits.len() as u32,
            median: percentile(&mut waits, 50),
            p90: percentile(&mut waits, 90),
            longest: percentile(&mut waits, 100),
        };
        self.by_partition.into_iter().map(summarize).collect()
    }
}

/// Uses the nearest-rank method, so the result is one of the values. There must be at least one.
fn percentile(values: &mut [Millis], percent: usize) -> Millis {
    let rank = (values.len() * percent).div_ceil(100);
    let (_, value, _) = values.select_nth_unstable(rank - 1);
    *value
}

/// Counts runs by the peak memory of their fullest GPU.
#[derive(Default)]
pub struct MemoryHistogram {
    runs: [u32; BAND_LIMITS.len() + 1],
}

impl MemoryHistogram {
    pub fn add(&mut self, peak: Mib) {
        self.runs[BAND_LIMITS.partition_point(|limit| *limit < peak)] += 1;
    }

    /// Returns no bands if no run's memory is known.
    pub fn bands(&self) -> Vec<MemoryBand> {
        let total = self.runs.iter().sum();
        if total == 0 {
            return Vec::new();
        }
        let band = |(index, runs): (usize, &u32)| MemoryBand {
            up_to: BAND_LIMITS.get(index).copied(),
            runs: *runs,
            total_runs: total,
        };
        self.runs.iter().enumerate().map(band).collect()
    }
}

/// Keeps the runs with the most idle time, up to a given number.
pub struct MostIdleRuns {
    max_runs: usize,
    /// The top of the heap is the run to drop next: the least idle, and of those the newest.
    heap: BinaryHeap<(Reverse<Millis>, RunId)>,
}

impl MostIdleRuns {
    pub fn new(max_runs: usize) -> Self {
        Self { max_runs, heap: BinaryHeap::new() }
    }

    pub fn add(&mut self, run: RunId, idle: Millis) {
        let threshold = match self.heap.peek() {
            Some((Reverse(min_idle), _)) if self.heap.len() == self.max_runs => *min_idle,
            _ => Millis::ZERO,
        };
        if idle > threshold {
            self.heap.push((Reverse(idle), run));
        }
        if self.heap.len() > self.max_runs {
            self.heap.pop();
        }
    }

    /// Returns each run with its idle time, the most idle first.
    pub fn into_sorted(self) -> Vec<(RunId, Millis)> {
        self.heap.into_sorted_vec().into_iter().map(|(Reverse(idle), run)| (run, idle)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_waits_that_happened() {
        for (waits, expected) in [
            (vec![7], [7, 7, 7]),
            (vec![9, 1], [1, 9, 9]),
            (vec![-5, 3, -1], [0, 3, 3]),
            ((1..=11).collect(), [6, 10, 11]),
        ] {
            let mut times = WaitTimes::default();
            for wait in &waits {
                times.add(None, Millis(*wait));
            }
            let found = times.quantiles().remove(0);
            assert_eq!([found.median, found.p90, found.longest], expected.map(Millis));
        }
    }

    #[test]
    fn a_band_includes_its_upper_limit() {
        assert_eq!(MemoryHistogram::default().bands(), []);
        for (peak, up_to) in
            [(0, Some(5120)), (5120, Some(5120)), (5121, Some(10_240)), (81_921, None)]
        {
            let mut histogram = MemoryHistogram::default();
            histogram.add(Mib(peak));
            let band = histogram.bands().into_iter().find(|band| band.runs > 0);
            assert_eq!(band, Some(MemoryBand { up_to: up_to.map(Mib), runs: 1, total_runs: 1 }));
        }
    }

    #[test]
    fn the_most_idle_runs_are_kept_and_the_older_wins_a_tie() {
        for (idle_times, expected) in [
            ([1, 3, 2], &[1, 2][..]),
            ([5, 5, 5], &[0, 1]),
            ([5, 5, 6], &[2, 0]),
            ([0, 4, 0], &[1]),
        ] {
            let mut runs = MostIdleRuns::new(2);
            for (idle, id) in idle_times.into_iter().zip(0..) {
                runs.add(RunId(id), Millis(idle));
            }
            let ids: Vec<i64> = runs.into_sorted().into_iter().map(|(id, _)| id.0).collect();
            assert_eq!(ids, expected, "{idle_times:?}");
        }
    }
}
