//! When a destination gets its next message, and how many of the waiting events are in it.

use crate::config::Notify;
use crate::model::notification::Pace;
use crate::model::{Millis, UnixMs};

/// A destination that has had no message for a while can be sent this many at once.
const BURST: i64 = 5;
/// Events wait for the rest of a storm for at most this many intervals.
const MAX_GATHERING_INTERVALS: i64 = 6;

/// The events that wait for one destination.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub events: usize,
    pub oldest: UnixMs,
    pub newest: UnixMs,
    /// True if the last message to this destination failed.
    pub has_failed: bool,
}

/// A message that may be sent now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turn {
    /// The message has this many of the oldest events: one, or all of them.
    pub events: usize,
    /// The destination's pace, with this message counted.
    pub pace: Pace,
}

/// Returns None if no message may be sent yet. `lease` is the longest that sending can take.
///
/// A stored time that lies further ahead than these rules can put it comes from a clock that has
/// been set back since. It holds up no message.
pub fn next_turn(
    settings: &Notify,
    backlog: Backlog,
    pace: Pace,
    lease: Millis,
    now: UnixMs,
) -> Option<Turn> {
    let is_leased = now < pace.leased_until && pace.leased_until <= now + lease + lease;
    if is_leased || is_gathering(settings.interval, backlog, now) {
        return None;
    }
    let gap = settings.min_gap;
    let debt = (pace.spent_until - now).max(Millis::ZERO);
    let debt = if debt.0 > (BURST + 1) * gap.0 { Millis::ZERO } else { debt };
    let allowed = usize::try_from((BURST * gap.0 - debt.0) / gap.0).ok().filter(|n| *n > 0)?;
    // After a failure all events go together, so that one which is always refused when it is
    // alone cannot hold up those behind it.
    let goes_singly = backlog.events <= allowed && !backlog.has_failed;
    Some(Turn {
        events: if goes_singly { 1 } else { backlog.events },
        pace: Pace { spent_until: now + debt + gap, leased_until: now + lease },
    })
}

/// True until a look for events has found nothing new, since the nodes of a storm do not all
/// report at the same moment.
fn is_gathering(interval: Millis, backlog: Backlog, now: UnixMs) -> bool {
    (0..interval.0 * 3 / 2).contains(&(now - backlog.newest).0)
        && (now - backlog.oldest).0 < interval.0 * MAX_GATHERING_INTERVALS
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: UnixMs = UnixMs(1_800_000_000_000);
    const LEASE: Millis = Millis::seconds(60);

    fn at(second: i64) -> UnixMs {
        START + Millis::seconds(second)
    }

    /// Posts an event at each of these seconds, and gives the second and the size of each message.
    fn messages(posted: &[i64]) -> Vec<(i64, usize)> {
        let mut sent = Vec::new();
        let mut pace = Pace::default();
        let mut rest = posted;
        for second in 0..7200 {
            while let waiting @ [oldest, ..] = &rest[..rest.partition_point(|at| *at <= second)] {
                let backlog = Backlog {
                    events: waiting.len(),
                    oldest: at(*oldest),
                    newest: at(*waiting.last().unwrap()),
                    has_failed: false,
                };
                let Some(turn) = next_turn(&Notify::default(), backlog, pace, LEASE, at(second))
                else {
                    break;
                };
                pace = Pace { leased_until: UnixMs::EPOCH, ..turn.pace };
                sent.push((second, turn.events));
                rest = &rest[turn.events..];
            }
        }
        sent
    }

    #[test]
    fn a_few_events_go_one_by_one_and_a_storm_goes_as_one_message() {
        assert_eq!(messages(&[0]), [(15, 1)]);
        assert_eq!(messages(&[0; 5]), [(15, 1); 5]);
        assert_eq!(messages(&[0; 6]), [(15, 6)]);
        let nodes_that_report_in_turn = [[0; 3], [10; 3], [20; 3], [30; 3]].concat();
        assert_eq!(messages(&nodes_that_report_in_turn), [(45, 12)]);
    }

    #[test]
    fn events_that_never_stop_are_all_sent_at_the_limited_rate() {
        for step in [1, 10, 20, 100] {
            let posted: Vec<i64> = (0..3600).step_by(step).collect();
            let sent = messages(&posted);
            assert_eq!(sent.iter().map(|(_, events)| events).sum::<usize>(), posted.len());
            assert!(sent.iter().filter(|(second, _)| *second < 3600).count() <= 5 + 30, "{step}");
            assert!(sent[0].0 <= 60, "{step}");
            assert!(sent.windows(2).all(|pair| pair[1].0 - pair[0].0 <= 120), "{step}");
        }
    }

    #[test]
    fn a_lease_a_failure_and_a_clock_that_was_set_back() {
        let backlog = Backlog { events: 2, oldest: at(-60), newest: at(-60), has_failed: false };
        let future = Backlog { oldest: at(86_400), newest: at(86_400), ..backlog };
        let pace = |spent, leased| Pace { spent_until: at(spent), leased_until: at(leased) };
        for (case, backlog, pace, expected) in [
            ("another service is sending", backlog, pace(0, 30), None),
            ("its lease has run out", backlog, pace(0, 0), Some(1)),
            ("a failure", Backlog { has_failed: true, ..backlog }, pace(0, 0), Some(2)),
            ("the burst is spent", backlog, pace(600, 0), None),
            ("one message is left", backlog, pace(480, 0), Some(2)),
            ("the clock was set back", future, pace(86_400, 86_400), Some(1)),
        ] {
            let turn = next_turn(&Notify::default(), backlog, pace, LEASE, START);
            assert_eq!(turn.map(|turn| turn.events), expected, "{case}");
        }
    }
}
