//! Finds where in a sample a stall began. That sample has both work and waiting, so it is not
//! quiet, but its energy tells how much it has of each.

use super::{Reading, SPINNING, WaitMeans, is_well_under};
use crate::model::{Millis, Span, UnixMs};

/// Returns the time just before the first quiet sample in which every GPU already waited. It is
/// None unless some GPU's power fell within the sample before.
pub(super) fn before(first_quiet: UnixMs, gpus: &[WaitMeans]) -> Option<Span> {
    let mut shortest: Option<Millis> = None;
    let mut has_fallen = false;
    for waiting in gpus {
        let readings = &waiting.gpu.readings;
        let earlier = readings.partition_point(|reading| reading.span.end <= first_quiet);
        let [working, mixed]: &[Reading; 2] = readings[..earlier].last_chunk()?;
        let was_idle = waiting.is_mostly_busy() && mixed.utilization < SPINNING;
        if mixed.span.end != first_quiet || was_idle {
            return None;
        }
        let mut waited = mixed.span.len();
        if mixed.deciwatts > waiting.deciwatts {
            let (fall, full_fall) =
                (working.deciwatts - mixed.deciwatts, working.deciwatts - waiting.deciwatts);
            if fall > 0 {
                has_fallen = true;
                waited = Millis(waited.0 * fall / full_fall);
            } else if !mixed.is_quiet || is_well_under(waiting.deciwatts, mixed.deciwatts) {
                return None;
            }
        }
        shortest = Some(shortest.map_or(waited, |shortest| shortest.min(waited)));
    }
    let span = Span::new(first_quiet - shortest?, first_quiet);
    (has_fallen && !span.is_empty()).then_some(span)
}
