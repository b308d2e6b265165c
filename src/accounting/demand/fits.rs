//! Which GPU time would have fitted a MIG instance or a smaller card.
//!
//! A run fits a size if its fullest GPU needed no more memory than the size has, and its busiest
//! GPU no more of the card's speed, both less a margin. A run is judged by its whole length, and
//! counts with its time inside the window.

use std::collections::BTreeMap;

use super::sizes::{SmallerSize, smaller_than};
use crate::model::demand::{Fit, GpuKind, HeldGpus, RunDemand, SizeKind};
use crate::model::{Mib, Millis, Share};

/// The most that a run needed of any one of its GPUs.
#[derive(Clone, Copy, Default)]
struct Needs {
    memory: Mib,
    utilization_percent: f64,
}

/// The figures for one size, while they are being added up.
struct SizeSums {
    size: SmallerSize,
    judged: Millis,
    fits_memory: Millis,
    fits: Millis,
    unused: Millis,
}

pub struct FitTally {
    /// The part of a size that a run may need, in percent.
    usable_percent: i64,
    /// A GPU must have been measured for this much of its time.
    measured_percent: f64,
    by_kind: BTreeMap<GpuKind, Vec<SizeSums>>,
    unknown: BTreeMap<Option<String>, Millis>,
}

impl FitTally {
    pub fn new(margin_percent: u8, measured_percent: f64) -> Self {
        Self {
            usable_percent: 100 - i64::from(margin_percent),
            measured_percent,
            by_kind: BTreeMap::new(),
            unknown: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, run: &RunDemand) {
        let needs = self.needs(run);
        // A run that has only a part of a card is on a smaller size already.
        let on_whole_cards = run.held.iter().filter(|held| held.share == Some(Share::WHOLE));
        for held in on_whole_cards.filter(|held| held.in_window > Millis::ZERO) {
            match (needs, held.kind.memory) {
                (Some(needs), Some(memory)) => self.add_judged(run, held, needs, memory),
                _ => *self.unknown.entry(held.kind.gpu_type.clone()).or_default() += held.in_window,
            }
        }
    }

    /// Returns None unless each GPU was measured, since any of them could have needed the most.
    fn needs(&self, run: &RunDemand) -> Option<Needs> {
        let mut needs = Needs::default();
        for held in run.held.iter().filter(|held| held.allocated > Millis::ZERO) {
            let measured = held.measured.as_seconds();
            if measured == 0.0
                || 100.0 * measured < self.measured_percent * held.allocated.as_seconds()
            {
                return None;
            }
            needs.memory = needs.memory.max(held.memory_peak?);
            let utilization_percent = 100.0 * held.busy.as_seconds() / measured;
            needs.utilization_percent = needs.utilization_percent.max(utilization_percent);
        }
        Some(needs).filter(|_| !run.lacks_nodes)
    }

    fn add_judged(&mut self, run: &RunDemand, held: &HeldGpus, needs: Needs, card_memory: Mib) {
        let usable_percent = self.usable_percent;
        let all_sums = self.by_kind.entry(GpuKind::clone(&held.kind)).or_insert_with(|| {
            let sizes = smaller_than(&held.kind.model, round_to_gib(card_memory));
            sizes.into_iter().map(SizeSums::new).collect()
        });
        for sums in all_sums {
            sums.judged += held.in_window;
            // MIG instances cannot work together as the GPUs of one job do.
            let is_possible = sums.size.kind == SizeKind::Card || run.gpus <= 1;
            let limit = limit(&sums.size, usable_percent);
            if !is_possible || needs.memory > limit.memory {
                continue;
            }
            sums.fits_memory += held.in_window;
            if needs.utilization_percent <= limit.utilization_percent {
                sums.fits += held.in_window;
            }
            if needs.utilization_percent == 0.0 {
                sums.unused += held.in_window;
            }
        }
    }

    /// The time on whole cards of a type that could not be judged.
    pub fn unknown(&self, gpu_type: &Option<String>) -> Millis {
        self.unknown.get(gpu_type).copied().unwrap_or_default()
    }

    /// Models of one type that have the same memory and the same sizes share their rows.
    pub fn finish(self) -> Vec<Fit> {
        let mut fits = BTreeMap::new();
        for (kind, all_sums) in self.by_kind {
            let Some(card_memory) = kind.memory.map(round_to_gib) else { continue };
            for sums in all_sums {
                let size = &sums.size;
                let limit = limit(size, self.usable_percent);
                let key =
                    (kind.gpu_type.clone(), card_memory, size.kind, size.memory, size.name.clone());
                let fit = fits.entry(key).or_insert_with(|| Fit {
                    gpu_type: kind.gpu_type.clone(),
                    card_memory,
                    kind: size.kind,
                    size: size.name.clone(),
                    max_memory: limit.memory,
                    max_utilization_percent: limit.utilization_percent,
                    judged: Millis::ZERO,
                    fits_memory: Millis::ZERO,
                    fits: Millis::ZERO,
                    unused: Millis::ZERO,
                    freed: None,
                });
                fit.judged += sums.judged;
                fit.fits_memory += sums.fits_memory;
                fit.fits += sums.fits;
                fit.unused += sums.unused;
                let still_needed =
                    |per_card: f64| Millis((fit.fits.0 as f64 / per_card).round() as i64);
                fit.freed = size.per_card.map(|per_card| fit.fits - still_needed(per_card));
            }
        }
        fits.into_values().collect()
    }
}

impl SizeSums {
    fn new(size: SmallerSize) -> Self {
        let zero = Millis::ZERO;
        Self { size, judged: zero, fits_memory: zero, fits: zero, unused: zero }
    }
}

fn limit(size: &SmallerSize, usable_percent: i64) -> Needs {
    Needs {
        memory: Mib(size.memory.0 * usable_percent / 100),
        utilization_percent: size.speed * usable_percent as f64,
    }
}

/// Cards of one model report slightly different amounts, depending on their driver.
fn round_to_gib(memory: Mib) -> Mib {
    Mib((memory.0.saturating_add(512) >> 10) << 10)
}
