//! The rules of the idle policy. [`decide`] alone says whether a job is warned or cancelled, both
//! for the live policy and for a replay. docs/idle.md states the same rules for admins.

mod doubt;
mod evidence;
mod exemptions;
mod live_readings;
mod past_actions;
mod power_limits;
mod replay;
mod replay_run;
mod replay_settings;
mod replay_totals;
mod rule;
mod sample_checks;
mod stalls;
mod suspects;
#[cfg(test)]
mod tests;

pub use doubt::Doubt;
pub use evidence::*;
pub use exemptions::{IdleRules, KnownNames, unmatched_exemptions};
pub use live_readings::LiveReadings;
pub use past_actions::{PastActions, was_cancelled_by};
pub use power_limits::PowerLimits;
pub use replay_run::{RecordedRun, imported_histories};
pub use replay_settings::{has_no_rule, replay_settings};
pub use replay_totals::{AffectedJobs, ReplayTotals};
pub use rule::{IdleVerdict, decide, next_action};
pub use stalls::{StallNotice, is_stall_recorded, stall_notice};
pub use suspects::{may_be_due, measured_gpus, suspects};
