//! Finds where in a sample a stall began or ended. That sample has both work and waiting, so it is
//! not quiet, but its energy tells how much it has of each.

use super::{MeansInWait, Reading, SPINNING, is_well_under};
use crate::model::{Millis, Span, UnixMs};

/// A GPU's readings next to a wait.
struct Edge<'a> {
    /// The sample that touches the wait.
    mixed: &'a Reading,
    /// The sample beyond it, which shows the power of the work.
    working: &'a Reading,
}

/// Returns the time just before the first quiet sample in which every GPU already waited.
pub(super) fn before(first_quiet: UnixMs, gpus: &[MeansInWait]) -> Option<Span> {
    let waited = time_waited(gpus, |readings| {
        let earlier = readings.partition_point(|reading| reading.span.end <= first_quiet);
        let [working, mixed] = readings[..earlier].last_chunk()?;
        (mixed.span.end == first_quiet).then_some(Edge { mixed, working })
    })?;
    Some(Span::new(first_quiet - waited, first_quiet))
}

/// Returns the time just after the last quiet sample in which every GPU still waited.
pub(super) fn after(quiet_until: UnixMs, gpus: &[MeansInWait]) -> Option<Span> {
    // A sample that is quiet on all GPUs may begin another wait, and must not count twice.
    let moment = Span::new(quiet_until, quiet_until + Millis(1));
    if gpus.iter().all(|each| each.gpu.reading_in(moment).is_none_or(|next| next.is_quiet)) {
        return None;
    }
    let waited = time_waited(gpus, |readings| {
        let earlier = readings.partition_point(|reading| reading.span.start < quiet_until);
        let [mixed, working] = readings[earlier..].first_chunk()?;
        (mixed.span.start == quiet_until).then_some(Edge { mixed, working })
    })?;
    Some(Span::new(quiet_until, quiet_until + waited))
}

/// Returns None unless some GPU drew less in its mixed sample than at work.
fn time_waited(
    gpus: &[MeansInWait],
    edge_of: impl Fn(&[Reading]) -> Option<Edge<'_>>,
) -> Option<Millis> {
    let mut shortest: Option<Millis> = None;
    let mut has_fallen = false;
    for waiting in gpus {
        let Edge { mixed, working } = edge_of(&waiting.gpu.readings)?;
        if waiting.is_mostly_busy() && mixed.utilization < SPINNING {
            return None;
        }
        let mut waited = mixed.span.len();
        if mixed.deciwatts > waiting.deciwatts {
            let fall = working.deciwatts - mixed.deciwatts;
            if fall > 0 {
                has_fallen = true;
                waited = Millis(waited.0 * fall / (working.deciwatts - waiting.deciwatts));
            } else if !mixed.is_quiet || is_well_under(waiting.deciwatts, mixed.deciwatts) {
                return None;
            }
        }
        shortest = Some(shortest.map_or(waited, |shortest| shortest.min(waited)));
    }
    shortest.filter(|waited| has_fallen && *waited > Millis::ZERO)
}
