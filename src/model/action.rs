//! The record of what the idle policy did.

use super::{Job, Millis, UnixMs, words};

words! {
    /// What the idle policy did to a job.
    ActionKind {
        Warning = "warning",
        Cancellation = "cancellation",
        /// A warning or a cancellation was due, but sgpu was not sure that the job was idle.
        Spared = "spared",
        /// The job was found hanging with busy GPUs. This never leads to a cancellation, and is
        /// recorded even where the idle policy is off.
        Stall = "stall",
    }
}

/// The database id of a [`PolicyAction`].
#[derive(Clone, Copy, Debug)]
pub struct ActionId(pub i64);

/// One action that the idle policy took, or that it would have taken in a replay.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyAction {
    pub at: UnixMs,
    pub kind: ActionKind,
    pub cluster: String,
    pub job: Job,
    /// All of the job's GPUs had been at 0% since this time. For a stall, it began then.
    pub since: UnixMs,
    /// The readings and the rule on which the action was based, as text for people.
    pub evidence: String,
    /// The time that the rule leaves between a warning and the cancellation.
    pub grace: Option<Millis>,
    /// The code that says why the job was spared. `outcome` gives the same reason as text.
    pub reason: Option<String>,
    /// What came of the action, as text for people.
    pub outcome: Option<String>,
    /// If true, the action was only recorded: no email was sent, and no job was cancelled.
    pub is_dry_run: bool,
    /// Only a replay knows this, and a service of the first release does not give it.
    pub aftermath: Option<Aftermath>,
}

/// What a job really did after the moment at which a replay would have acted on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Aftermath {
    /// The GPU time for which all its GPUs were measured at 0%, until it next worked or ended.
    pub idle_gpu_time: Millis,
    /// This is None if no work was seen, but too much of the later time has no readings.
    pub went_back_to_work: Option<bool>,
}
