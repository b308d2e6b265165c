//! What sgpu remembers in order to send each notification once.

use super::action::{ActionId, PolicyAction};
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

/// An action of the policy that notifications have not dealt with yet.
#[derive(Clone, Debug)]
pub struct PendingAction {
    pub id: ActionId,
    pub action: PolicyAction,
    /// True if an email to the job's owner has been queued.
    pub has_email: bool,
}
