//! Finds the records of a node that a wrong clock has given the wrong date.

use super::redating::{self, Redating, Shift};
use super::timekeeper::{MAX_SKEW, SAME_TIME};
use crate::model::{Millis, Span, UnixMs};

/// A hook and Slurm's StartTime differ by up to two seconds even when the clocks are right.
const START_TIME_TOLERANCE: Millis = Millis::seconds(5);
/// A first start with a clock that is far behind lasts at most this long, since NTP corrects such a
/// clock within minutes.
const MAX_FALSE_START: Millis = Millis::DAY;
/// A node is rarely down for this long right after its first day.
const MIN_FALSE_GAP: Millis = Millis(30 * Millis::DAY.0);
/// The start of December 2026. No sgpu ran before that.
const FIRST_RELEASE: UnixMs = UnixMs(1_796_083_200_000);

/// A run whose Prolog came on time, so that Slurm's StartTime shows what the time really was.
#[derive(Clone, Copy, Debug)]
pub struct VerifiedStart {
    pub recorded: UnixMs,
    pub slurm: UnixMs,
}

impl VerifiedStart {
    /// Returns how far the recorded time is ahead of Slurm's.
    fn lead(&self) -> Millis {
        self.recorded - self.slurm
    }
}

/// What is known of one node's past. Both lists are oldest first.
pub struct NodeTimeHistory<'a> {
    pub uptime: &'a [Span],
    pub verified_starts: &'a [VerifiedStart],
    /// The end of the node's records under an earlier name, or else `EPOCH`.
    pub floor: UnixMs,
    pub now: UnixMs,
}

/// Records that are dated later than they happened.
#[derive(Debug, PartialEq)]
pub struct DatedAhead {
    /// The time that the clock skipped before them.
    pub gap: Span,
    pub lead: Millis,
    pub redating: Redating,
}

impl NodeTimeHistory<'_> {
    pub fn dated_ahead(&self) -> Option<DatedAhead> {
        let end = self.uptime.iter().map(|span| span.end).max()?;
        let first =
            self.verified_starts.iter().position(|verified_start| verified_start.lead() > MAX_SKEW);
        if let Some(first) = first
            && let Some(found) = self.by_verified_starts(&self.verified_starts[first..])
            && found.redating.instant(end) <= self.now + MAX_SKEW
        {
            return Some(found);
        }
        let lead = end - self.now;
        if lead > MAX_SKEW { self.moved_back(end, lead) } else { None }
    }

    fn moved_back(&self, latest: UnixMs, lead: Millis) -> Option<DatedAhead> {
        let gap = redating::room_to_move_back(self.uptime, latest, self.floor, lead)?;
        let lead = lead.min(gap.len());
        let shift =
            Shift { since: gap.end - MAX_SKEW.min(gap.len() - Millis(1)), by: Millis::ZERO - lead };
        Some(DatedAhead { gap, lead, redating: Redating(vec![shift]) })
    }

    /// Records that were ahead ran at half speed while the node was idle, so each later run is
    /// less far ahead. Runs that do not fit that pattern show a fault of Slurm's clock instead.
    fn by_verified_starts(&self, verified_starts: &[VerifiedStart]) -> Option<DatedAhead> {
        let first = verified_starts.first()?;
        let mut found = self.moved_back(first.recorded, first.lead())?;
        let mut earlier_runs =
            self.verified_starts.iter().filter(|run| run.recorded < first.recorded);
        if earlier_runs.any(|run| run.recorded >= found.gap.end) {
            return None;
        }
        let mut lead = found.lead;
        for verified_start in verified_starts {
            if verified_start.lead() > lead + SAME_TIME {
                // A later jump has a gap of its own, and is found once this one is repaired.
                break;
            }
            if lead > Millis::ZERO && verified_start.lead() < lead - START_TIME_TOLERANCE {
                lead = if verified_start.lead() > START_TIME_TOLERANCE {
                    verified_start.lead()
                } else {
                    Millis::ZERO
                };
                let since = verified_start.recorded - Millis::SECOND;
                found.redating.0.push(Shift { since, by: Millis::ZERO - lead });
            }
        }
        Some(found)
    }

    /// Returns the time between a first start with a clock that was far behind, and the correction
    /// of that clock. The node did not exist then.
    pub fn false_gap(&self) -> Option<Span> {
        let start = self.uptime.first()?.start;
        let next = self.uptime.iter().find(|span| span.start > start + MAX_FALSE_START)?;
        let gap = redating::gap_before(self.uptime, next.start, self.floor);
        // A spare node can really be off for a month after its first day, so a gap alone
        // is no proof.
        let first_run = self.verified_starts.first().filter(|run| run.recorded <= gap.start);
        let was_behind = match first_run {
            Some(run) => run.lead() < Millis::ZERO - MAX_SKEW,
            None => start < FIRST_RELEASE,
        };
        let is_false = self.floor == UnixMs::EPOCH
            && gap.start <= start + MAX_FALSE_START
            && gap.len() >= MIN_FALSE_GAP
            && was_behind;
        if is_false { Some(gap) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MONTH: i64 = 31 * 24 * 60;

    fn minute(minutes: i64) -> UnixMs {
        UnixMs(1_800_000_000_000 + minutes * 60_000)
    }

    /// All times are in minutes. Returns where the end of the records moves to, and whether a gap
    /// is false.
    fn judge(uptime: &[(i64, i64)], runs: &[(i64, i64)], now: i64) -> (Option<UnixMs>, bool) {
        let uptime: Vec<_> =
            uptime.iter().map(|(start, end)| Span::new(minute(*start), minute(*end))).collect();
        let verified_starts: Vec<_> = runs
            .iter()
            .map(|(recorded, slurm)| VerifiedStart {
                recorded: minute(*recorded),
                slurm: minute(*slurm),
            })
            .collect();
        let history = NodeTimeHistory {
            uptime: &uptime,
            verified_starts: &verified_starts,
            floor: UnixMs::EPOCH,
            now: minute(now),
        };
        let end = uptime.last().unwrap().end;
        (
            history.dated_ahead().map(|found| found.redating.instant(end)),
            history.false_gap().is_some(),
        )
    }

    #[test]
    fn only_records_that_another_clock_contradicts_are_misdated() {
        let jumped = [(0, 2000), (2000 + MONTH, 2100 + MONTH)];
        let idle_between = [(2010 + MONTH, 2010), (2050 + MONTH, 2090)];
        assert_eq!(judge(&jumped, &idle_between, 2200), (Some(minute(2140)), false));
        assert_eq!(judge(&jumped, &[], 2150), (Some(minute(2150)), false));
        assert_eq!(judge(&jumped, &[(2010 + MONTH, 2010 + MONTH)], 3 * MONTH), (None, false));
        // The clock was ahead from the start, and real time has caught up since.
        assert_eq!(judge(&[(120, 900)], &[(130, 10)], 900), (Some(minute(780)), false));
        // Slurm's own clock was briefly behind.
        assert_eq!(judge(&[(0, 900)], &[(10, 10), (500, 200), (600, 600)], 900), (None, false));
    }

    #[test]
    fn a_long_gap_after_a_short_first_start_is_false_only_with_evidence() {
        let uptime = [(0, 5), (MONTH, MONTH + 100)];
        assert_eq!(judge(&uptime, &[], 2 * MONTH), (None, false));
        assert_eq!(judge(&[(-12 * MONTH, 5 - 12 * MONTH), (0, 100)], &[], MONTH), (None, true));
        assert_eq!(judge(&uptime, &[(2, MONTH - 3)], 2 * MONTH), (None, true));
        assert_eq!(judge(&uptime, &[(2, 2)], 2 * MONTH), (None, false));
    }
}
