//! The rules of the idle policy. [`decide`] alone says whether a job is warned or cancelled, both
//! for the live policy and for a replay. docs/idle.md states the same rules for admins.

mod doubt;
mod evidence;
mod exemptions;
mod readings;
mod replay;
mod rule;
#[cfg(test)]
mod tests;

pub use doubt::Doubt;
pub use evidence::*;
pub use exemptions::{KnownNames, Rules};
pub use replay::{replay, zero_stretches};
pub use rule::{Verdict, decide, next_step};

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
