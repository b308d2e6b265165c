//! The rules of the idle policy.

use crate::config::Idle;
use crate::model::{ActKind, Job, JobId, Millis, Span, State, Timeline, UnixMs};

/// A warning is not repeated within this, though the job has worked in between.
const WARNING_LASTS: Millis = Millis::DAY;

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

/// What is not known of a job cannot show that it is not exempt. `exempt_nodes` are names.
pub fn is_exempt(rules: &Idle, job: &Job, nodes: &[String], exempt_nodes: &[String]) -> bool {
    let among = |list: &[String], name: &Option<String>| {
        name.as_ref().map_or(!list.is_empty(), |name| list.contains(name))
    };
    among(&rules.exempt_users, &job.user)
        || job.uid.is_some_and(|uid| rules.exempt_users.contains(&uid.to_string()))
        || among(&rules.exempt_accounts, &job.account)
        || among(&rules.exempt_qos, &job.qos)
        || among(&rules.exempt_partitions, &job.partition)
        || nodes.iter().any(|node| exempt_nodes.contains(node))
}

/// What is due for a run that has been at 0% since a moment. `warned` is when it last had a
/// warning, and when that was mailed.
pub fn due(
    rules: &Idle,
    job: &Job,
    since: UnixMs,
    warned: Option<(UnixMs, Option<UnixMs>)>,
    now: UnixMs,
) -> Option<ActKind> {
    let warn_after = rules
        .warn_after
        .filter(|after| now - since >= *after && job.state == Some(State::Running))?;
    let Some((_, mailed)) = warned.filter(|(at, _)| *at >= since.min(now - WARNING_LASTS)) else {
        return Some(ActKind::Warning);
    };
    let cancel_after = rules.cancel_after?;
    // Cancelling one component may end the others, whose GPUs are not in this evidence.
    let is_part = matches!(job.id, Some(JobId::Component(..)));
    (now - since >= cancel_after && now - mailed? >= cancel_after - warn_after && !is_part)
        .then_some(ActKind::Cancellation)
}

/// The acts that these stretches would have brought, each with its time and its stretch's start.
pub fn replay(rules: &Idle, job: &Job, stretches: &[Span]) -> Vec<(ActKind, UnixMs, UnixMs)> {
    let (job, mut acts, mut warned) =
        (Job { state: Some(State::Running), ..job.clone() }, Vec::new(), None);
    for stretch in stretches {
        let moments = [rules.warn_after, rules.cancel_after]
            .into_iter()
            .flatten()
            .map(|after| stretch.start + after);
        for at in moments.filter(|at| *at <= stretch.end) {
            let Some(kind) = due(rules, &job, stretch.start, warned, at) else { continue };
            acts.push((kind, at, stretch.start));
            if kind == ActKind::Cancellation {
                return acts;
            }
            warned = Some((at, Some(at)));
        }
    }
    acts
}
