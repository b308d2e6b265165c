//! Turns the replay of one recorded run into the actions that `sgpu idle --replay` lists.

use super::replay::{replay, zero_stretches};
use super::{GpuHistory, IdleRules, OtherWork};
use crate::model::action::{Aftermath, PolicyAction};
use crate::model::{HoldDetail, Mean, Metric, Millis, Run, Sample, Span, UnixMs};

/// A job is known to have stayed idle only if at most this much of its later time has no readings,
/// and at most a tenth of it.
const MAX_UNMEASURED: Millis = Millis::seconds(300);

/// A run with the readings of its GPUs.
pub struct RecordedRun<'a> {
    pub run: &'a Run,
    pub nodes: Vec<String>,
    pub gpus: Vec<GpuHistory>,
}

impl RecordedRun<'_> {
    /// Returns the span from the first to the last stretch in which all the GPUs were at 0% for at
    /// least `min_length`.
    pub fn idle_span(&self, min_length: Millis) -> Option<Span> {
        let mut stretches = zero_stretches(&self.gpus);
        stretches.retain(|stretch| stretch.len() >= min_length);
        Some(Span::new(stretches.first()?.start, stretches.last()?.end))
    }

    /// Returns what the policy would have done. Each action's outcome says what the job did next.
    /// In `whole_gpus`, a MIG instance or a shard counts as its share of a GPU.
    pub fn actions(
        &self,
        rules: &IdleRules,
        other_work: &[OtherWork],
        whole_gpus: f64,
    ) -> Vec<PolicyAction> {
        let run = self.run;
        let end = run.start.at + run.elapsed;
        let mut actions = Vec::new();
        for action in replay(rules, &run.job, &self.nodes, &self.gpus, other_work) {
            let aftermath = self.aftermath(action.at, whole_gpus);
            let outcome = match &action.doubt {
                Some(doubt) => doubt.to_string(),
                None => format!(
                    "it held its GPUs for {} more, and {}",
                    (end - action.at).to_text(),
                    match aftermath.went_back_to_work {
                        Some(true) => "worked again",
                        Some(false) => "stayed idle",
                        None => "was not measured for all of that time",
                    }
                ),
            };
            actions.push(PolicyAction {
                at: action.at,
                kind: action.kind,
                cluster: run.cluster.clone(),
                job: run.job.clone(),
                since: action.zero_since,
                evidence: format!(
                    "all its GPUs at 0% for {}",
                    (action.at - action.zero_since).to_text()
                ),
                grace: rules.settings.grace(),
                reason: action.doubt.map(|doubt| doubt.code().to_owned()),
                outcome: Some(outcome),
                is_dry_run: false,
                aftermath: Some(aftermath),
            });
        }
        actions
    }

    fn aftermath(&self, at: UnixMs, whole_gpus: f64) -> Aftermath {
        let next_work = self.next_work(at);
        let end = self.run.start.at + self.run.elapsed;
        let until_work = Span::new(at, next_work.unwrap_or(end).min(end));
        // Time without readings may have been work, so it does not count as idle.
        let stretches = zero_stretches(&self.gpus);
        let idle: i64 = stretches.iter().map(|stretch| stretch.within(until_work).len().0).sum();
        let unmeasured = until_work.len() - Millis(idle);
        let is_measured = unmeasured <= MAX_UNMEASURED.min(Millis(until_work.len().0 / 10));
        let went_back_to_work = match next_work {
            Some(_) => Some(true),
            None if is_measured => Some(false),
            None => None,
        };
        Aftermath {
            idle_gpu_time: Millis((idle as f64 * whole_gpus).round() as i64),
            went_back_to_work,
        }
    }

    /// The start of the first sample that ends after a moment, and in which a GPU was above 0%.
    fn next_work(&self, after: UnixMs) -> Option<UnixMs> {
        let has_work = |sample: &&Sample| {
            sample.span.end > after
                && sample.means[Metric::Utilization].is_some_and(|mean| sample.zero < mean.over)
        };
        let first_of_each = self.gpus.iter().filter_map(|gpu| gpu.samples.iter().find(has_work));
        first_of_each.map(|sample| sample.span.start).min()
    }
}

/// An import has one mean for the whole run, so it has a history only if that mean is 0%.
pub fn imported_histories(run: &Run, holds: Vec<HoldDetail>) -> Vec<GpuHistory> {
    if run.usage.zero != run.usage.imported {
        return Vec::new();
    }
    let span = Span::new(run.start.at, run.start.at + run.elapsed);
    let mut sample = Sample { span, zero: span.len(), ..Sample::default() };
    sample.means[Metric::Utilization] = Some(Mean { over: span.len(), value: 0 });
    let history = |hold: HoldDetail| GpuHistory {
        node: hold.node,
        device: hold.device,
        power_limit_watts: None,
        samples: vec![sample],
    };
    holds.into_iter().map(history).collect()
}
