//! Applies [`decide`] to a recorded run, at the moments when the live policy would have.

use super::readings::{ROUNDING, measured};
use super::{
    Decision, Doubt, GpuHistory, IdleEvidence, NodeEvidence, OtherWork, Rules, SlurmView, Verdict,
    Warning, decide,
};
use crate::model::action::ActionKind;
use crate::model::{Job, JobState, Millis, Span, UnixMs};

/// A very long stretch is judged less often than once a round.
const MAX_ROUNDS: i64 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Replayed {
    pub kind: ActionKind,
    pub at: UnixMs,
    pub zero_since: UnixMs,
    /// Why it would have been spared.
    pub doubt: Option<Doubt>,
}

/// The spans in which no sample of any of the GPUs has a utilization above 0%, or is missing.
pub fn zero_stretches(gpus: &[GpuHistory]) -> Vec<Span> {
    let of_one = |gpu: &GpuHistory| {
        let mut spans: Vec<Span> = Vec::new();
        for sample in &gpu.samples {
            if sample.zero == Millis::ZERO || sample.zero < measured(sample) {
                continue;
            }
            match spans.last_mut().filter(|last| sample.span.start - last.end <= ROUNDING) {
                Some(last) => last.end = sample.span.end,
                None => spans.push(sample.span),
            }
        }
        spans
    };
    gpus.iter().map(of_one).reduce(|a, b| common_parts(&a, &b)).unwrap_or_default()
}

/// Both lists are in time order.
fn common_parts(a: &[Span], b: &[Span]) -> Vec<Span> {
    let mut parts = Vec::new();
    for span in a {
        let later = &b[b.partition_point(|other| other.end <= span.start)..];
        let overlapping = later.iter().take_while(|other| other.start < span.end);
        parts.extend(overlapping.map(|other| other.within(*span)));
    }
    parts
}

/// The records cannot show what Slurm would have answered or whether mail would have gone. So the
/// job is taken to be running on the recorded GPUs, and each warning to be sent at once.
pub fn replay(
    rules: &Rules,
    job: &Job,
    nodes: &[String],
    gpus: &[GpuHistory],
    other_work: &[OtherWork],
) -> Vec<Replayed> {
    let running = Job { state: Some(JobState::Running), ..job.clone() };
    let mut actions: Vec<Replayed> = Vec::new();
    let mut warned: Option<UnixMs> = None;
    for stretch in zero_stretches(gpus) {
        for at in moments(rules, stretch) {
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
                warning: warned.map(|sent| Warning { age: at - sent, sent_age: Some(at - sent) }),
                slurm: Some(SlurmView {
                    job: Some(running.clone()),
                    state: JobState::Running.word().to_owned(),
                    // A run that is recorded with holds but no GPUs had shards.
                    has_part_of_gpu: job.gpus.is_none_or(|count| count == 0),
                    age: Millis::ZERO,
                }),
                decision: Some(Decision { at, now: at }),
            };
            let action = |kind, doubt| Replayed { kind, at, zero_since: stretch.start, doubt };
            match decide(rules, &evidence) {
                Verdict::Warn => {
                    actions.push(action(ActionKind::Warning, None));
                    warned = Some(at);
                }
                Verdict::Cancel => {
                    actions.push(action(ActionKind::Cancellation, None));
                    return actions;
                }
                Verdict::Spare(doubt) => {
                    let is_repeated = actions.last().is_some_and(|last| {
                        last.zero_since == stretch.start
                            && last.doubt.as_ref().map(Doubt::code) == Some(doubt.code())
                    });
                    if !is_repeated {
                        actions.push(action(ActionKind::Spared, Some(doubt)));
                    }
                }
                Verdict::Leave | Verdict::AskSlurm | Verdict::ReadAgain => {}
            }
        }
    }
    actions
}

/// When each limit is reached, and once a round after the first.
fn moments(rules: &Rules, stretch: Span) -> Vec<UnixMs> {
    let settings = &rules.settings;
    let Some(warn_after) = settings.warn_after else { return Vec::new() };
    let round = settings.interval.max(Millis(stretch.len().0 / MAX_ROUNDS));
    let mut moments: Vec<UnixMs> =
        std::iter::successors(Some(stretch.start + warn_after), |at| Some(*at + round))
            .take_while(|at| *at <= stretch.end)
            .collect();
    let limit = settings.cancel_after.map(|after| stretch.start + after);
    moments.extend(limit.filter(|at| *at <= stretch.end));
    moments.sort_unstable();
    moments.dedup();
    moments
}
