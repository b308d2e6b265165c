//! The rules of the idle policy. [`decide`] alone says whether a job is warned or cancelled, both
//! for the live policy and for a replay. docs/idle.md states the same rules for admins.

mod doubt;
mod evidence;
mod exemptions;
mod power_limits;
mod readings;
mod replay;
mod replay_run;
mod replay_settings;
mod rule;
mod suspects;
#[cfg(test)]
mod tests;

pub use doubt::Doubt;
pub use evidence::*;
pub use exemptions::unmatched_exemptions;
pub use exemptions::{KnownNames, Rules};
pub use power_limits::PowerLimits;
pub use replay_run::{RecordedRun, imported_histories};
pub use replay_settings::{has_no_rule, replay_settings};
pub use rule::{Verdict, decide, next_step};
pub use suspects::{measured_gpus, suspects};

use crate::model::{Millis, Span, Timeline};

/// The spans in which every one of some timelines, of the same steps, is measured at 0%.
pub fn stretches(timelines: &[Timeline]) -> Vec<Span> {
    let Some(first) = timelines.first() else { return Vec::new() };
    let count = first.utilization.len();
    let edge = |step: usize| {
        first.window.start + Millis(first.window.len().0 * step as i64 / count as i64)
    };
    let mut spans: Vec<Span> = Vec::new();
    for step in (0..count)
        .filter(|step| timelines.iter().all(|line| line.utilization.get(*step) == Some(&Some(0.0))))
    {
        match spans.last_mut().filter(|last| last.end == edge(step)) {
            Some(last) => last.end = edge(step + 1),
            None => spans.push(Span::new(edge(step), edge(step + 1))),
        }
    }
    spans
}
