//! Books the use of a device that no run holds to the users of its processes.

use std::collections::BTreeSet;

use super::{DeviceOnCard, HeldDevices, HoldSpan, OutsideUser, RunningTotals, model};
use crate::model::{
    Device, Mean, Metric, MetricScope, Millis, RecordedProcess, Sample, Share, Span,
};

/// A driver sample that crosses the start or end of a hold shows a little of the job's work outside
/// the hold.
const BOUNDARY_SPILL: Millis = Millis::SECOND;

impl RunningTotals<'_> {
    /// Adds the use of a device that no run holds, and returns how long it lasted. While some hold
    /// is on an unidentified device, a job's work here probably belongs to that hold.
    pub(super) fn add_outside_use(
        &mut self,
        span: Span,
        gpu: DeviceOnCard,
        share: Share,
        held: &HeldDevices,
    ) -> Millis {
        let DeviceOnCard { device, card } = gpu;
        let is_known_foreign = |process: &RecordedProcess| {
            process.job.is_none() && (process.uid.is_some() || process.name.is_some())
        };
        let users: BTreeSet<OutsideUser> = self
            .node
            .processes
            .iter()
            .filter(|process| process.device == device.id && process.seen.contains(span.start))
            .filter(|process| !held.has_unidentified || is_known_foreign(process))
            .filter(|process| !self.belongs_to_a_hold(process))
            .map(|process| OutsideUser {
                uid: process.uid,
                user: process.user.clone(),
                model: model(card),
            })
            .collect();
        let samples: Vec<&Sample> = self.samples(device.id.into(), span).collect();
        let Some(share_per_user) = share.part(1, users.len() as u64) else {
            if held.has_unidentified {
                return Millis::ZERO;
            }
            let anonymous = OutsideUser { uid: None, user: None, model: model(card) };
            return self.add_unexplained_use(span, device, &samples, share, anonymous);
        };
        for user in users {
            let sum = self.outside.entry(user).or_default();
            sum.allocated.add(span.len(), share_per_user);
            for sample in &samples {
                for metric in
                    Metric::ALL.iter().filter(|metric| metric.spec().scope != MetricScope::Node)
                {
                    sum.add(sample, span, share_per_user, *metric, |value| value);
                }
            }
        }
        span.len()
    }

    /// A poll can list a job's process a moment before its hold begins, or after it has ended.
    fn belongs_to_a_hold(&self, process: &RecordedProcess) -> bool {
        self.node.hold_spans.iter().any(|held| {
            process.job == Some(held.job)
                && held.hold.device == Some(process.device)
                && held.span.start - process.seen.start <= BOUNDARY_SPILL
                && process.seen.end - held.span.end <= BOUNDARY_SPILL
        })
    }

    /// Adds work that no listed process explains, and returns how long it lasted. Its process was
    /// too brief for a poll, or is hidden from sgpu.
    fn add_unexplained_use(
        &mut self,
        span: Span,
        device: &Device,
        samples: &[&Sample],
        share: Share,
        user: OutsideUser,
    ) -> Millis {
        let mut total = Millis::ZERO;
        for sample in samples {
            let Some(mean) = sample.means[Metric::Utilization] else { continue };
            let working = mean.over - sample.zero;
            let touches_sample = |hold_span: &HoldSpan| {
                hold_span.hold.device == Some(device.id)
                    && hold_span.span.start <= sample.span.end
                    && sample.span.start <= hold_span.span.end
            };
            let is_inside_span = sample.span.within(span) == sample.span;
            if working <= Millis::ZERO
                || ((working <= BOUNDARY_SPILL || !is_inside_span)
                    && self.node.hold_spans.iter().any(touches_sample))
            {
                continue;
            }
            let time =
                Millis(working.0 * sample.span.within(span).len().0 / sample.span.len().0.max(1));
            let mut worked = Sample { span: sample.span, ..Sample::default() };
            worked.means[Metric::Utilization] =
                Some(Mean { over: working, value: mean.value * mean.over.0 / working.0 });
            let sum = self.outside.entry(user.clone()).or_default();
            sum.allocated.add(time, share);
            sum.add(&worked, span, share, Metric::Utilization, |value| value);
            total += time;
        }
        total.min(span.len())
    }
}
