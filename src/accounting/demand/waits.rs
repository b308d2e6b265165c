//! How long runs waited for their start, by type of GPU, partition and size.

use std::collections::BTreeMap;

use crate::model::demand::{JobSize, RunDemand, SizeWaits, WaitQuantiles};
use crate::model::{Millis, Span};

/// A wait, and the GPU time of the run that followed it.
type WeightedWait = (Millis, Millis);

#[derive(Default)]
struct Group {
    runs: u32,
    gpu_time: Millis,
    unknown: Millis,
    waits: Vec<WeightedWait>,
}

pub struct WaitTally<'a> {
    window: Span,
    /// For each cluster, the spans in which its queue was watched, in order of time.
    watched: &'a BTreeMap<String, Vec<Span>>,
    /// The key is the type, the partition and the size.
    groups: BTreeMap<(Option<String>, Option<String>, JobSize), Group>,
    /// The GPU time for which the runs waited inside the window.
    pub waited: Millis,
    /// The part of that in which the queue was watched.
    pub seen: Millis,
}

impl<'a> WaitTally<'a> {
    pub fn new(window: Span, watched: &'a BTreeMap<String, Vec<Span>>) -> Self {
        Self { window, watched, groups: BTreeMap::new(), waited: Millis::ZERO, seen: Millis::ZERO }
    }

    /// A wait belongs to the window in which its run started, so adjoining windows share none.
    pub fn add(&mut self, run: &RunDemand) {
        if !self.window.contains(run.start) {
            return;
        }
        let mut by_type: BTreeMap<&Option<String>, Millis> = BTreeMap::new();
        for held in run.held.iter().filter(|held| held.in_window > Millis::ZERO) {
            *by_type.entry(&held.kind.gpu_type).or_default() += held.in_window;
        }
        for (gpu_type, gpu_time) in by_type {
            let key = (gpu_type.clone(), run.partition.clone(), size_of(run.gpus));
            let group = self.groups.entry(key).or_default();
            group.runs += 1;
            group.gpu_time += gpu_time;
            match run.queued {
                Some(queued) => group.waits.push((queued.len(), gpu_time)),
                None => group.unknown += gpu_time,
            }
        }
        if let Some(queued) = run.queued {
            self.add_coverage(run, queued.within(self.window));
        }
    }

    fn add_coverage(&mut self, run: &RunDemand, queued: Span) {
        let for_all_gpus = |span: Span| Millis(span.len().0.saturating_mul(run.gpus.max(1).into()));
        self.waited += for_all_gpus(queued);
        let watched = self.watched.get(&run.cluster).map_or(&[][..], Vec::as_slice);
        let first = watched.partition_point(|span| span.end <= queued.start);
        for span in watched[first..].iter().take_while(|span| span.start < queued.end) {
            self.seen += for_all_gpus(span.within(queued));
        }
    }

    pub fn of_type(&self, wanted: &Option<String>) -> Option<WaitQuantiles> {
        let groups = self.groups.iter().filter(|((gpu_type, ..), _)| gpu_type == wanted);
        quantiles(groups.flat_map(|(_, group)| group.waits.iter().copied()).collect())
    }

    pub fn finish(self) -> Vec<SizeWaits> {
        let row = |((gpu_type, partition, size), group): (_, Group)| SizeWaits {
            gpu_type,
            partition,
            size,
            runs: group.runs,
            gpu_time: group.gpu_time,
            unknown: group.unknown,
            waits: quantiles(group.waits),
        };
        self.groups.into_iter().map(row).collect()
    }
}

fn size_of(gpus: u32) -> JobSize {
    match gpus {
        0 => JobSize::Part,
        1 => JobSize::One,
        2 => JobSize::Two,
        3..=4 => JobSize::UpToFour,
        5..=8 => JobSize::UpToEight,
        9..=16 => JobSize::UpToSixteen,
        _ => JobSize::Larger,
    }
}

/// The median is the shortest wait such that half of the GPU time waited no longer.
fn quantiles(mut waits: Vec<WeightedWait>) -> Option<WaitQuantiles> {
    waits.sort_unstable();
    let total: i128 = waits.iter().map(|(_, weight)| i128::from(weight.0)).sum();
    let quantile = |percent: i128| {
        let mut covered = 0;
        let reached = waits.iter().find(|(_, weight)| {
            covered += i128::from(weight.0);
            100 * covered >= percent * total
        });
        reached.map(|(wait, _)| *wait)
    };
    Some(WaitQuantiles { median: quantile(50)?, p90: quantile(90)?, longest: quantile(100)? })
}
