//! An imported run has only totals, which are spread evenly over its time.

use crate::model::import::ImportedGpus;
use crate::model::{Integral, Metric, Millis, Share, Span, UnixMs, Usage};

/// Returns the part of some GPUs' time that is in a window. Adjoining windows add up exactly.
pub fn part(gpus: &ImportedGpus, run: Span, window: Span) -> Usage {
    let whole = i128::from(gpus.held.0) * i128::from(gpus.count) * i128::from(gpus.share.0)
        / i128::from(Share::WHOLE.0);
    let busy =
        gpus.utilization_percent.map(|percent| (whole as f64 * percent / 100.0).round() as i128);
    let part_in_window = |total: i128| {
        let running_total = |at: UnixMs| {
            total * i128::from(Span::new(run.start, at.min(run.end)).len().0)
                / i128::from(run.len().0.max(1))
        };
        Millis((running_total(window.end) - running_total(window.start)).max(0) as i64)
    };
    // Busy time and the rest are spread separately, so that rounding cannot make the busy time
    // larger than the allocated time.
    let rest = part_in_window(whole - busy.unwrap_or_default());
    let busy = busy.map(part_in_window);
    let allocated = busy.unwrap_or_default() + rest;
    let mut usage = Usage { allocated, imported: allocated, ..Usage::default() };
    if let Some(busy) = busy {
        usage.metrics[Metric::Utilization] = Integral { over: allocated, amount: busy.0 };
        usage.zero = if gpus.utilization_percent == Some(0.0) { allocated } else { Millis::ZERO };
    }
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_run_add_up_to_it_exactly() {
        let run = Span::new(UnixMs(1000), UnixMs(8001));
        let gpus = ImportedGpus {
            count: 3,
            share: Share(428_571),
            held: run.len(),
            utilization_percent: Some(33.3),
            ..ImportedGpus::default()
        };
        let whole = part(&gpus, run, run);
        assert_eq!((whole.allocated, whole.busy()), (Millis(9001), Millis(2997)));
        let pieces = Span::new(UnixMs(0), UnixMs(9000)).cut_at((0..9000).step_by(37).map(UnixMs));
        assert_eq!(pieces.into_iter().map(|piece| part(&gpus, run, piece)).sum::<Usage>(), whole);
    }
}
