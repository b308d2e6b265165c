//! What sgpu remembers in order to send each notification once.

use super::action::{ActionId, PolicyAction};
use super::health::Problem;
use super::{UnixMs, words};

words! {
    /// What a site can ask to be notified of.
    Topic {
        Problems = "problems",
        Stalled = "stalled",
        Idle = "idle",
    }
}

/// The name of a place to which notifications go: `command`, or `mail to ADDRESS`. Each has its own
/// queue, so that one that fails holds up no other.
#[derive(Clone, Debug, PartialEq)]
pub struct DestinationName(pub String);

/// The database id of a [`QueuedEvent`]. A later event has a higher id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuedEventId(pub i64);

/// An event that has not reached one destination yet.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuedEvent {
    pub id: QueuedEventId,
    pub posted: UnixMs,
    pub json: String,
}

/// When a destination may be sent its next message.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pace {
    /// The time by which all past messages would have been sent, had each waited for `min_gap`.
    pub spent_until: UnixMs,
    /// A service is sending a message until this time at the latest.
    pub leased_until: UnixMs,
}

words! {
    /// The two ways in which notifications look for problems.
    Look {
        /// It reads the open faults of the hardware.
        Frequent = "frequent",
        /// It finds the rest, which takes four weeks of records: bad and slow nodes, and the faults
        /// of nodes whose release does not follow them.
        Hourly = "hourly",
    }
}

/// A problem that is open, or that has cleared lately.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchedProblem {
    /// The problem as it was when it was last announced, or else when it was first seen.
    pub problem: Problem,
    /// The look that last listed the problem. Only that one can find it absent.
    pub look: Look,
    /// False for a warning that was there before notifications were turned on.
    pub is_announced: bool,
    /// Since this time the node has been reporting, and the problem has not been listed.
    pub absent_since: Option<UnixMs>,
    pub cleared: Option<UnixMs>,
    /// How many times the problem has come back soon after it had cleared.
    pub returns: u32,
}

/// An action of the policy that notifications have not dealt with yet.
#[derive(Clone, Debug)]
pub struct PendingAction {
    pub id: ActionId,
    pub action: PolicyAction,
    /// True if an email to the job's owner has been queued.
    pub has_email: bool,
}
