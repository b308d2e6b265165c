//! Decides which job the node's own metrics belong to, such as its InfiniBand traffic.
//!
//! The node's counters cannot tell jobs apart. So a sample of them belongs to a job only if that job
//! had the node alone all through the sample. Any other sample belongs to no job.

use super::sum::overlapping;
use super::totals::HoldSpan;
use crate::model::{Metric, MetricScope, Sample, Series, Share, Span};

/// Returns the samples in `span` whose metrics of the node belong to a hold. Of a job's holds, only
/// the first on a whole card gets them, so that their sum over the job's GPUs counts them once.
/// `all_holds` must have every hold on the node around that span.
pub fn samples_of_hold<'a>(
    own: &HoldSpan,
    all_holds: &[HoldSpan],
    series: &'a Series,
    span: Span,
) -> Vec<&'a Sample> {
    let is_whole_card =
        |held: &HoldSpan| held.hold.device.is_some() && held.hold.share == Some(Share::WHOLE);
    if !is_whole_card(own) {
        return Vec::new();
    }
    // That is a hold of another job, or an earlier hold of this job.
    let is_rival = |other: &HoldSpan| {
        other.record != own.record || (other.slot < own.slot && is_whole_card(other))
    };
    let is_own = |sample: &&Sample| {
        Metric::of_scope(MetricScope::Node).any(|metric| sample.means[metric].is_some())
            && !sample.has_job_without_gpus
            && sample.span.within(own.span) == sample.span
            && !all_holds
                .iter()
                .any(|other| is_rival(other) && !other.span.within(sample.span).is_empty())
    };
    let of_devices = series.iter().filter(|(key, _)| key.job.is_none());
    of_devices.flat_map(|(_, samples)| overlapping(samples, span)).filter(is_own).collect()
}

/// Returns a sample without the node's metrics.
pub fn without_node_metrics(sample: &Sample) -> Sample {
    let mut rest = *sample;
    for metric in Metric::of_scope(MetricScope::Node) {
        rest.means[metric] = None;
    }
    rest
}

/// Returns a sample that has only the node's metrics.
pub fn only_node_metrics(sample: &Sample) -> Sample {
    let mut of_node = Sample { span: sample.span, ..Sample::default() };
    for metric in Metric::of_scope(MetricScope::Node) {
        of_node.means[metric] = sample.means[metric];
    }
    of_node
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DeviceId, Hold, Mean, RawJobId, RecordId, UnixMs};

    fn seconds(start: i64, end: i64) -> Span {
        Span::new(UnixMs::from_seconds(start), UnixMs::from_seconds(end))
    }

    fn hold(job: u32, slot: u32, span: Span) -> HoldSpan {
        let hold = Hold { device: Some(DeviceId(3)), share: Some(Share::WHOLE), ..Hold::default() };
        let record = RecordId(job.into());
        HoldSpan { record, slot, job: RawJobId(job), span, confirmed: span.start, hold }
    }

    #[test]
    fn a_sample_belongs_to_one_hold_of_the_job_that_had_the_node_alone() {
        let sample = |start: i64| {
            let mut sample = Sample { span: seconds(start, start + 10), ..Sample::default() };
            let mean = Mean { over: sample.span.len(), value: 100 };
            sample.means[Metric::InfinibandTraffic] = Some(mean);
            Sample { has_job_without_gpus: start == 50, ..sample }
        };
        let series =
            Series::from([(DeviceId(0).into(), (0..70).step_by(10).map(sample).collect())]);
        let holds =
            [hold(1, 0, seconds(5, 70)), hold(1, 1, seconds(5, 70)), hold(2, 0, seconds(25, 40))];
        let starts = |own: &HoldSpan| -> Vec<i64> {
            let samples = samples_of_hold(own, &holds, &series, Span::ALWAYS);
            samples.iter().map(|sample| sample.span.start.0 / 1000).collect()
        };
        assert_eq!(holds.each_ref().map(starts), [vec![10, 40, 60], vec![], vec![]]);
    }
}
