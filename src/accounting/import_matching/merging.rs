//! Merges what two dumps say of one run. A dump that is older, is cut to a window, or has fewer
//! columns takes nothing away.

use super::MAX_GAP_BETWEEN_WINDOWS;
use crate::model::import::Import;
use crate::model::{Millis, Span, UnixMs};

/// Where the two contradict each other and neither knows more, `latest`, which was imported last,
/// is taken for a correction.
pub fn merge(mut stored: Import, mut latest: Import) -> Import {
    restore_seconds(&mut stored, &latest);
    restore_seconds(&mut latest, &stored);
    let span = merged_span(&stored, &latest);
    let held = span.len() - suspended_within(span, [&stored, &latest]);
    let (mut merged, newer) =
        if progress(&stored) > progress(&latest) { (latest, stored) } else { (stored, latest) };

    if Detail::of(&newer) >= Detail::of(&merged) {
        merged.gpus = newer.gpus;
    }
    for gpus in &mut merged.gpus {
        gpus.held = held;
    }
    if newer.job.slurm_end.is_some() {
        // The run has ended since the older dump, even if the newer one has no state for it.
        merged.job.state = merged.job.state.filter(|state| state.is_final());
    }
    let has_ended = merged.job.slurm_end.or(newer.job.slurm_end).is_some();
    merged.job.merge_from(&newer.job);
    merged.job.raw_id = merged.job.raw_id.max(newer.job.raw_id);
    merged.job.slurm_start = Some(span.start);
    merged.job.slurm_end = has_ended.then_some(span.end);
    Import {
        span,
        cpu_time: newer.cpu_time.or(merged.cpu_time),
        ram_peak: newer.ram_peak.or(merged.ram_peak),
        ..merged
    }
}

/// A spreadsheet may drop the seconds of all times. That moves the start, and must not make the run
/// longer. So if `rounded` is such a copy of `exact`, it gets the exact times.
fn restore_seconds(rounded: &mut Import, exact: &Import) {
    const MINUTE: Millis = Millis::seconds(60);
    let is_copy = rounded.span.start != exact.span.start
        && rounded.span.start == exact.span.start.floor(MINUTE)
        && (rounded.span.end - exact.span.end).abs() < MINUTE;
    let Some(exact_gpus) = exact.gpus.first().filter(|_| is_copy) else { return };
    rounded.span = exact.span;
    rounded.job.submit = exact.job.submit.or(rounded.job.submit);
    rounded.job.eligible = exact.job.eligible.or(rounded.job.eligible);
    for gpus in &mut rounded.gpus {
        gpus.held = exact_gpus.held;
    }
}

/// The time that either dump has the run in, unless one of them is known to be wrong.
fn merged_span(a: &Import, b: &Import) -> Span {
    let (earlier, later) = if a.span.start <= b.span.start { (a, b) } else { (b, a) };
    if later.span.start > earlier.span.end + MAX_GAP_BETWEEN_WINDOWS {
        // The run was in the hour that repeats. A dump that cannot tell takes the first of the two.
        return later.span;
    }
    // Slurm goes on counting for a job whose end it has lost, until an admin corrects that.
    let corrects = |ended: &Import, running: &Import| {
        ended.job.slurm_end.is_some()
            && running.job.slurm_end.is_none()
            && ended.span.start == running.span.start
            && !may_end_at_window(ended.span)
    };
    if corrects(a, b) {
        a.span
    } else if corrects(b, a) {
        b.span
    } else {
        Span::new(earlier.span.start, earlier.span.end.max(later.span.end))
    }
}

/// Nothing marks an End that `sacct -T` has cut, but people end their windows at round times.
fn may_end_at_window(span: Span) -> bool {
    span.end.ceil(Millis::QUARTER) - span.end <= MAX_GAP_BETWEEN_WINDOWS
}

/// The time for which the run is known not to have held its GPUs.
fn suspended_within(span: Span, runs: [&Import; 2]) -> Millis {
    let [a, b] = runs.map(|run| match run.gpus.first() {
        Some(gpus) if run.span.within(span) == run.span => run.span.len() - gpus.held,
        _ => Millis::ZERO,
    });
    let overlap = runs[0].span.within(runs[1].span);
    if overlap.is_empty() { a + b } else { a.max(b) }
}

/// How far a run had come when it was dumped. The greater value belongs to the newer dump.
#[derive(PartialEq, PartialOrd)]
enum Progress {
    RunningUntil(UnixMs),
    Ended,
}

fn progress(run: &Import) -> Progress {
    if run.job.slurm_end.is_some() { Progress::Ended } else { Progress::RunningUntil(run.span.end) }
}

/// How much a dump says of a run's GPUs. The first field counts most.
#[derive(PartialEq, PartialOrd)]
struct Detail {
    has_utilization: bool,
    has_types: bool,
    has_nodes: bool,
}

impl Detail {
    fn of(run: &Import) -> Self {
        Self {
            has_utilization: run.gpus.iter().any(|gpus| gpus.utilization_percent.is_some()),
            has_types: run.gpus.iter().any(|gpus| !gpus.model.is_empty()),
            has_nodes: run.gpus.iter().any(|gpus| !gpus.node.is_empty()),
        }
    }
}
