//! Applies [`decide`] to a recorded run, at the moments when the live policy would have.

use super::sample_checks::{ROUNDING_TOLERANCE, measured};
use super::{
    Decision, Doubt, GpuHistory, IdleEvidence, IdleRules, IdleVerdict, LastWarning, NodeEvidence,
    OtherWork, SlurmView, decide,
};
use crate::model::action::ActionKind;
use crate::model::{Job, JobState, Millis, Span, UnixMs};

/// One idle stretch is judged about this many times at most, so a very long one is judged less
/// often than once a round.
const MAX_ROUNDS: i64 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct ReplayedAction {
    pub kind: ActionKind,
    pub at: UnixMs,
    pub zero_since: UnixMs,
    /// The reason for which the job would have been spared.
    pub doubt: Option<Doubt>,
}

/// Returns the spans in which every GPU was measured at 0%, with no sample missing.
pub fn zero_stretches(gpus: &[GpuHistory]) -> Vec<Span> {
    let zero_spans_of = |gpu: &GpuHistory| {
        let mut spans: Vec<Span> = Vec::new();
        for sample in &gpu.samples {
            if sample.zero == Millis::ZERO || sample.zero < measured(sample) {
                continue;
            }
            match spans.last_mut().filter(|last| sample.span.start - last.end <= ROUNDING_TOLERANCE)
            {
                Some(last) => last.end = sample.span.end,
                None => spans.push(sample.span),
            }
        }
        spans
    };
    gpus.iter().map(zero_spans_of).reduce(|a, b| intersect(&a, &b)).unwrap_or_default()
}

/// Returns the time that is in both lists. Each list must be in time order.
fn intersect(a: &[Span], b: &[Span]) -> Vec<Span> {
    let mut parts = Vec::new();
    for span in a {
        let later = &b[b.partition_point(|other| other.end <= span.start)..];
        let overlapping = later.iter().take_while(|other| other.start < span.end);
        parts.extend(overlapping.map(|other| other.within(*span)));
    }
    parts
}

/// The records cannot show what Slurm would have answered or whether an email would have been
/// sent. So a replay assumes that the job is running on the recorded GPUs, and that each warning is
/// sent at once.
pub fn replay(
    rules: &IdleRules,
    job: &Job,
    nodes: &[String],
    gpus: &[GpuHistory],
    other_work: &[OtherWork],
) -> Vec<ReplayedAction> {
    let running = Job { state: Some(JobState::Running), ..job.clone() };
    let mut actions: Vec<ReplayedAction> = Vec::new();
    let mut warned: Option<UnixMs> = None;
    for stretch in zero_stretches(gpus) {
        for at in decision_times(rules, stretch) {
            let node = |name: &String| NodeEvidence {
                name: name.clone(),
                read_until: Some(at),
                processes_listed: Some(Span::new(stretch.start, at)),
            };
            let evidence = IdleEvidence {
                job,
                nodes: nodes.iter().map(node).collect(),
                gpus,
                other_work,
                zero_since: stretch.start,
                at,
                until: at,
                warning: warned
                    .map(|sent| LastWarning { age: at - sent, sent_age: Some(at - sent) }),
                slurm: Some(SlurmView {
                    job: Some(running.clone()),
                    state: JobState::Running.word().to_owned(),
                    // A run that is recorded with holds but no GPUs had shards.
                    has_part_of_gpu: job.gpus.is_none_or(|count| count == 0),
                    age: Millis::ZERO,
                }),
                decision: Some(Decision { at, now: at }),
            };
            let action =
                |kind, doubt| ReplayedAction { kind, at, zero_since: stretch.start, doubt };
            match decide(rules, &evidence) {
                IdleVerdict::Warn => {
                    actions.push(action(ActionKind::Warning, None));
                    warned = Some(at);
                }
                IdleVerdict::Cancel => {
                    actions.push(action(ActionKind::Cancellation, None));
                    return actions;
                }
                IdleVerdict::Spare(doubt) => {
                    let is_repeated = actions.last().is_some_and(|last| {
                        last.zero_since == stretch.start
                            && last.doubt.as_ref().map(Doubt::code) == Some(doubt.code())
                    });
                    if !is_repeated {
                        actions.push(action(ActionKind::Spared, Some(doubt)));
                    }
                }
                IdleVerdict::Leave | IdleVerdict::AskSlurm | IdleVerdict::ReadAgain => {}
            }
        }
    }
    actions
}

/// Returns the times when `warn_after` and `cancel_after` are reached, and one time for each round
/// after `warn_after`.
fn decision_times(rules: &IdleRules, stretch: Span) -> Vec<UnixMs> {
    let settings = &rules.settings;
    let Some(warn_after) = settings.warn_after else { return Vec::new() };
    let round = settings.interval.max(Millis(stretch.len().0 / MAX_ROUNDS));
    let mut decision_times: Vec<UnixMs> =
        std::iter::successors(Some(stretch.start + warn_after), |at| Some(*at + round))
            .take_while(|at| *at <= stretch.end)
            .collect();
    if let Some(cancel_after) = settings.cancel_after
        && stretch.start + cancel_after <= stretch.end
    {
        decision_times.push(stretch.start + cancel_after);
    }
    decision_times.sort_unstable();
    decision_times.dedup();
    decision_times
}
