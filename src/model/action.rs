//! The record of what the idle policy did.

use super::{Job, Millis, UnixMs, words};

words! {
    ActionKind {
        Warning = "warning",
        Cancellation = "cancellation",
        /// A warning or a cancellation was due, but there was doubt.
        Spared = "spared",
    }
}

/// A stored [`PolicyAction`].
#[derive(Clone, Copy, Debug)]
pub struct ActionId(pub i64);

/// What the idle policy did, or in a replay would have done.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyAction {
    pub at: UnixMs,
    pub kind: ActionKind,
    pub cluster: String,
    pub job: Job,
    /// All its GPUs had been at 0% since then.
    pub since: UnixMs,
    /// The readings and the rule that it rested on.
    pub evidence: String,
    /// The time that the rule leaves between a warning and the cancellation.
    pub grace: Option<Millis>,
    /// The code of the doubt for which the job was spared. The outcome has it in words.
    pub reason: Option<String>,
    pub outcome: Option<String>,
}
