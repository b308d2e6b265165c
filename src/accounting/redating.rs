//! Moves what was recorded by a wrong clock to the time at which it happened.

use super::run_evidence::RunEvidence;
use super::timekeeper::SAME_TIME;
use crate::model::{Mean, Millis, Sample, Span, Stamp, UnixMs};

/// From `since` until the next shift, every time moves by `by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shift {
    pub since: UnixMs,
    pub by: Millis,
}

/// Shifts in time order. They never change the order of the times that they move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redating(pub Vec<Shift>);

impl Redating {
    /// Returns the earliest moment that something moves from or to.
    pub fn earliest(&self) -> UnixMs {
        let earliest = |shift: &Shift| shift.since.min(shift.since + shift.by);
        self.0.iter().map(earliest).min().unwrap_or(UnixMs::NEVER)
    }

    /// `EPOCH` and `NEVER` stand for "always" and "not yet", and stay as they are.
    pub fn instant(&self, at: UnixMs) -> UnixMs {
        if at == UnixMs::EPOCH || at == UnixMs::NEVER {
            return at;
        }
        let shift = self.0.iter().rev().find(|shift| shift.since <= at);
        shift.map_or(at, |shift| at + shift.by)
    }

    pub fn span(&self, span: Span) -> Span {
        let start = self.instant(span.start);
        Span::new(start, self.instant(span.end).max(start))
    }

    /// Moves a span in which the daemon ran. The daemon did not run in the time that a shift skips.
    pub fn uptime(&self, span: Span) -> Vec<Span> {
        match self.0[..] {
            [Shift { since, by }]
                if by > Millis::ZERO && span.start < since && since <= span.end =>
            {
                vec![Span::new(span.start, since), Span::new(since + by, span.end + by)]
            }
            _ => vec![self.span(span)],
        }
    }

    /// Moves a sample, and cuts it into pieces if it now crosses a quarter-hour.
    pub fn sample(&self, sample: &Sample) -> Vec<Sample> {
        let start = self.instant(sample.span.start);
        let moved = Span::new(start, start + sample.span.len());
        let piece = |span: Span| {
            // Each piece is a difference of running totals, so the pieces add up to the whole.
            let running_total = |time: Millis, at: UnixMs| time.0 * (at - start).0 / moved.len().0;
            let part = |time: Millis| {
                Millis(running_total(time, span.end) - running_total(time, span.start))
            };
            let mut piece = Sample {
                span,
                zero: part(sample.zero),
                gauge: part(sample.gauge),
                energy_gauge: part(sample.energy_gauge),
                ..*sample
            };
            for mean in &mut piece.means.0 {
                let cut = mean.map(|whole| Mean { over: part(whole.over), ..whole });
                *mean = cut.filter(|mean| mean.over > Millis::ZERO);
            }
            piece
        };
        moved.cut_at(moved.ticks(Millis::QUARTER)).into_iter().map(piece).collect()
    }

    /// Moves a run's times. The readings of the wall clock stay as they are, since Slurm may have
    /// used the same clock.
    pub fn run_evidence(&self, run: &RunEvidence) -> RunEvidence {
        let stamp = |stamp: Stamp| Stamp { at: self.instant(stamp.at), ..stamp };
        RunEvidence {
            first_seen: stamp(run.first_seen),
            prolog: run.prolog.map(stamp),
            epilog: run.epilog.map(stamp),
            gone: run.gone.map(stamp),
            last_listed: self.instant(run.last_listed),
            last_active: self.instant(run.last_active),
            resumed: self.instant(run.resumed),
            ..run.clone()
        }
    }
}

/// Returns the time just before `at` in which the daemon did not run. `floor` is where the records
/// begin.
pub fn gap_before(uptime: &[Span], at: UnixMs, floor: UnixMs) -> Span {
    let earlier = uptime.iter().filter(|span| span.start < at);
    Span::new(earlier.map(|span| span.end.min(at)).max().unwrap_or(floor), at)
}

/// Finds the last gap up to `latest` into which the later records can move back by `distance`. A
/// clock that jumps ahead leaves such a gap.
pub fn room_to_move_back(
    uptime: &[Span],
    latest: UnixMs,
    floor: UnixMs,
    distance: Millis,
) -> Option<Span> {
    let starts = uptime.iter().rev().map(|span| span.start).filter(|start| *start <= latest);
    starts
        .map(|start| gap_before(uptime, start, floor))
        .find(|gap| gap.len() + SAME_TIME >= distance)
}

/// Returns the parts of `spans` outside the whole quarter-hours of `gaps`.
pub fn outside_gaps(mut spans: Vec<Span>, gaps: &[Span]) -> Vec<Span> {
    for gap in gaps {
        let inner = Span::new(gap.start.ceil(Millis::QUARTER), gap.end.floor(Millis::QUARTER));
        if inner.is_empty() {
            continue;
        }
        let before_and_after =
            [Span::new(UnixMs::EPOCH, inner.start), Span::new(inner.end, UnixMs::NEVER)];
        spans =
            spans.iter().flat_map(|span| before_and_after.map(|side| span.within(side))).collect();
        spans.retain(|span| !span.is_empty());
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Metric;

    fn span(start: i64, end: i64) -> Span {
        Span::new(UnixMs(start), UnixMs(end))
    }

    #[test]
    fn a_sample_that_lands_on_a_quarter_hour_is_cut_and_loses_nothing() {
        let mut sample =
            Sample { span: span(10_000, 20_000), zero: Millis(1001), ..Sample::default() };
        sample.means[Metric::Utilization] = Some(Mean { over: Millis(9999), value: 500 });
        let pieces =
            Redating(vec![Shift { since: UnixMs(1), by: Millis(887_000) }]).sample(&sample);
        let found = pieces.iter().map(|piece| {
            (piece.span, piece.zero.0, piece.means[Metric::Utilization].unwrap().over.0)
        });
        assert_eq!(
            found.collect::<Vec<_>>(),
            [(span(897_000, 900_000), 300, 2999), (span(900_000, 907_000), 701, 7000)]
        );
    }

    #[test]
    fn records_move_back_only_into_a_gap() {
        let uptime = [span(500_000, 600_000), span(900_000, 950_000), span(951_000, 990_000)];
        let room =
            |distance| room_to_move_back(&uptime, UnixMs(951_000), UnixMs(0), Millis(distance));
        assert_eq!(room(300_000), Some(span(600_000, 900_000)));
        assert_eq!(room(400_000), Some(span(0, 500_000)));
        assert_eq!(room(600_000), None);
    }
}
