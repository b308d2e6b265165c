//! Follows one problem from look to look, and says which of its changes are news.

use crate::model::health::{Problem, Severity};
use crate::model::notification::{Look, WatchedProblem};
use crate::model::{Millis, UnixMs};

/// A problem that comes back within this time after it has cleared is flapping.
const FLAP_MEMORY: Millis = Millis::DAY;
/// Each time that a flapping problem comes back, it must stay away this many times longer to clear.
const FLAP_FACTOR: i64 = 4;

/// What one look at the open problems has shown of a problem.
#[derive(Clone, Copy, Debug)]
pub enum Sighting<'a> {
    Listed(&'a Problem),
    /// The problem is listed in the first look since notifications were turned on.
    ListedAtFirstLook(&'a Problem),
    /// The problem is not listed, and its node is in a state to show it.
    Absent,
    /// The problem is not listed, because an admin has acknowledged it.
    Acknowledged,
    /// The problem is not listed, but nothing shows that it has gone.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum News {
    New,
    /// The problem had been announced as cleared not long ago.
    Returned,
    BecameCritical,
    Cleared,
    Acknowledged,
}

/// Returns what to remember of the problem, if anything, and what to announce.
pub fn follow(
    known: Option<&WatchedProblem>,
    look: Look,
    sighting: Sighting,
    clear_after: Millis,
    now: UnixMs,
) -> (Option<WatchedProblem>, Option<News>) {
    let known = known.filter(|known| known.cleared.is_none_or(|at| now - at < FLAP_MEMORY));
    let opened = |problem: &Problem, is_announced, returns| {
        let problem = problem.clone();
        Some(WatchedProblem {
            problem,
            look,
            is_announced,
            absent_since: None,
            cleared: None,
            returns,
        })
    };
    match (known, sighting) {
        (None, Sighting::Absent | Sighting::Acknowledged | Sighting::Unknown) => (None, None),
        (None, Sighting::ListedAtFirstLook(problem)) if problem.severity != Severity::Critical => {
            (opened(problem, false, 0), None)
        }
        (None, Sighting::Listed(problem) | Sighting::ListedAtFirstLook(problem)) => {
            (opened(problem, true, 0), Some(News::New))
        }
        (Some(known), Sighting::Listed(problem) | Sighting::ListedAtFirstLook(problem)) => {
            if known.cleared.is_some() {
                (opened(problem, true, known.returns.saturating_add(1)), Some(News::Returned))
            } else if problem.severity > known.problem.severity {
                (opened(problem, true, known.returns), Some(News::BecameCritical))
            } else {
                (Some(WatchedProblem { look, absent_since: None, ..known.clone() }), None)
            }
        }
        (Some(known), _) if known.cleared.is_some() => (Some(known.clone()), None),
        (Some(known), Sighting::Unknown) => {
            (Some(WatchedProblem { absent_since: None, ..known.clone() }), None)
        }
        (Some(known), Sighting::Absent | Sighting::Acknowledged) => {
            // If the clock has been set back, the wait begins again.
            let since = known.absent_since.map_or(now, |since| since.min(now));
            let absent = WatchedProblem { absent_since: Some(since), ..known.clone() };
            if now - since < time_to_clear(clear_after, known.returns) {
                (Some(absent), None)
            } else if known.is_announced {
                let is_gone = matches!(sighting, Sighting::Absent);
                let news = if is_gone { News::Cleared } else { News::Acknowledged };
                (Some(WatchedProblem { cleared: Some(now), ..absent }), Some(news))
            } else {
                (None, None)
            }
        }
    }
}

/// How long a problem must stay away before it counts as cleared.
pub fn time_to_clear(clear_after: Millis, returns: u32) -> Millis {
    Millis(clear_after.0.saturating_mul(FLAP_FACTOR.saturating_pow(returns))).min(FLAP_MEMORY)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::health::{ProblemCode, ProblemId};

    /// Follows a problem through one look a minute, with `clear_after` at 2 minutes. In `looks`, `w`
    /// and `c` are a warning and a critical problem, in capitals at the first look. `.` is absent,
    /// `a` is acknowledged, and `?` is unknown.
    fn news(looks: &str) -> Vec<(usize, News)> {
        let problem = |severity| Problem {
            id: ProblemId(1),
            subject: ProblemId(2),
            cluster: "lab".into(),
            node: "n1".into(),
            gpu_index: None,
            gpu_uuid: None,
            code: ProblemCode::Ecc,
            severity,
            since: UnixMs::EPOCH,
            message: String::new(),
            action: String::new(),
            occurrences: 1,
            command: None,
            jobs: None,
        };
        let [warning, critical] = [Severity::Warning, Severity::Critical].map(problem);
        let mut known = None;
        let mut all = Vec::new();
        for (minute, look) in looks.chars().enumerate() {
            let sighting = match look {
                'w' => Sighting::Listed(&warning),
                'c' => Sighting::Listed(&critical),
                'W' => Sighting::ListedAtFirstLook(&warning),
                'C' => Sighting::ListedAtFirstLook(&critical),
                '.' => Sighting::Absent,
                'a' => Sighting::Acknowledged,
                _ => Sighting::Unknown,
            };
            let now = UnixMs(1_800_000_000_000) + Millis::seconds(60 * minute as i64);
            let (next, news) =
                follow(known.as_ref(), Look::Frequent, sighting, Millis::seconds(120), now);
            known = next;
            all.extend(news.map(|news| (minute, news)));
        }
        all
    }

    #[test]
    fn each_change_is_announced_once() {
        use News::*;
        for (case, looks, expected) in [
            ("it comes and goes", ".cc.....", &[(1, New), (5, Cleared)][..]),
            ("it is away too briefly", "c..c..c", &[(0, New)]),
            ("its node falls silent", "c?????????c", &[(0, New)]),
            ("silence is not absence", "c..???...", &[(0, New), (8, Cleared)]),
            ("it is acknowledged", "caaaa..", &[(0, New), (3, Acknowledged)]),
            ("it gets worse", "wwccwwcc", &[(0, New), (2, BecameCritical)]),
            ("an old warning", "Www....", &[]),
            ("an old warning that comes back", "W...w", &[(4, New)]),
            ("an old warning gets worse", "Wc...", &[(1, BecameCritical), (4, Cleared)]),
            ("an old critical problem", "Cc...", &[(0, New), (4, Cleared)]),
            (
                "it returns, and takes four times as long to clear",
                "c...c..........",
                &[(0, New), (3, Cleared), (4, Returned), (13, Cleared)],
            ),
        ] {
            assert_eq!(news(looks), expected, "{case}");
        }
    }

    #[test]
    fn a_problem_that_flaps_for_a_week_goes_quiet() {
        for period in [2, 5, 30, 120, 720, 1440] {
            let cycle = format!("c{}", ".".repeat(period - 1));
            let news = news(&cycle.repeat(7 * 1440 / period));
            // The time to clear passes a day after five returns.
            assert!(news.len() <= 1 + 2 * 5, "every {period} minutes: {news:?}");
        }
    }

    #[test]
    fn a_problem_is_new_again_after_a_quiet_day() {
        let news = news(&format!("c{}c...", ".".repeat(1500)));
        assert_eq!(news[2..], [(1501, News::New), (1504, News::Cleared)]);
    }
}
