//! Checks that one GPU's samples cover the idle time without a gap, and show no work.

use super::{Doubt, GpuHistory, gpu_name};
use crate::config::Idle;
use crate::model::{Metric, Millis, Sample, Span, UnixMs};

/// Converting between clocks can leave this much of a sample unmeasured. The driver takes a
/// reading about every 200 ms, so no reading is missing.
pub(super) const ROUNDING_TOLERANCE: Millis = Millis(50);
/// A GPU whose power limit is unknown counts as idle only up to this power draw.
const MAX_IDLE_WATTS: f64 = 200.0;

/// A GPU that reports these metrics must keep doing so, since a metric that has stopped does not
/// confirm that the GPU is idle.
const CORROBORATING_METRICS: [Metric; 2] = [Metric::Sm, Metric::Power];
/// Those metrics may be missing for this long. They come from counters, so they are missing for
/// one poll after a start, and from the last poll until the next.
const MAX_UNCORROBORATED: Millis = Millis::seconds(15);

/// A doubt, and the last moment at which its cause is known to have begun or lasted.
pub(super) struct Objection {
    pub doubt: Doubt,
    pub at: UnixMs,
}

pub(super) fn measured(sample: &Sample) -> Millis {
    sample.means[Metric::Utilization].map_or(Millis::ZERO, |mean| mean.over)
}

/// Returns the newest objection. The samples must cover `window`. Later samples are also checked
/// for work, up to `until`.
pub(super) fn last_objection(
    gpu: &GpuHistory,
    window: Span,
    until: UnixMs,
    settings: &Idle,
) -> Option<Objection> {
    let Some(device) = &gpu.device else {
        return Some(Objection { doubt: Doubt::UnknownGpus, at: UnixMs::NEVER });
    };
    let name = || gpu_name(&gpu.node, device);
    let gap = |at: UnixMs| Some(Objection { doubt: Doubt::Gap { gpu: name() }, at });
    let max_watts = gpu
        .power_limit_watts
        .map_or(MAX_IDLE_WATTS, |limit| limit * settings.max_idle_power_percent / 100.0);

    let first = gpu.samples.partition_point(|sample| sample.span.end <= window.start);
    let end = gpu.samples.partition_point(|sample| sample.span.start < until);
    let samples = gpu.samples.get(first..end).unwrap_or_default();
    let is_reported =
        |metric: &Metric| samples.iter().any(|sample| sample.means[*metric].is_some());
    let corroborating: Vec<Metric> =
        CORROBORATING_METRICS.into_iter().filter(is_reported).collect();
    let mut uncorroborated = Millis::ZERO;
    let mut covered_from = window.end;
    for sample in samples.iter().rev() {
        if corroborating.iter().any(|metric| sample.means[*metric].is_none()) {
            uncorroborated += sample.span.len();
        }
        if uncorroborated > MAX_UNCORROBORATED {
            return gap(sample.span.start);
        }
        if covered_from - sample.span.end > ROUNDING_TOLERANCE {
            return gap(covered_from);
        }
        if let Some(doubt) = sign_of_work(sample, max_watts, name) {
            return Some(Objection { doubt, at: sample.span.start });
        }
        // The end of the newest sample may not have been read yet.
        let must_be_measured = Span::new(sample.span.start, sample.span.end.min(window.end)).len();
        if must_be_measured - measured(sample) > ROUNDING_TOLERANCE {
            return gap(sample.span.start);
        }
        covered_from = covered_from.min(sample.span.start);
    }
    if covered_from - window.start > ROUNDING_TOLERANCE { gap(covered_from) } else { None }
}

/// A metric that can show work.
struct Signal {
    name: &'static str,
    /// The lowest mean that shows work, in thousandths.
    min_value: i64,
}

/// Every metric is named here, so that nobody can add one without deciding if it shows work.
fn signal(metric: Metric) -> Option<Signal> {
    match metric {
        Metric::Sm => Some(Signal { name: "SM activity", min_value: 1 }),
        Metric::Tensor => Some(Signal { name: "tensor activity", min_value: 1 }),
        Metric::Graphics => Some(Signal { name: "graphics engine activity", min_value: 1 }),
        Metric::MemoryActivity => Some(Signal { name: "memory activity", min_value: 10 }),
        // These two have rules of their own.
        Metric::Utilization | Metric::Power => None,
        Metric::PowerThrottle | Metric::ThermalThrottle | Metric::HardwareSlowdown => None,
        // These add nothing to tensor activity and memory activity.
        Metric::Flops | Metric::PeerTraffic | Metric::PcieTraffic => None,
        // These are the node's, and say nothing of one GPU.
        Metric::InfinibandTraffic | Metric::InfinibandErrors => None,
    }
}

/// An instant reading counts as a sign of work, because it says nothing of the time before it.
fn sign_of_work(sample: &Sample, max_watts: f64, name: impl Fn() -> String) -> Option<Doubt> {
    let mean = |metric: Metric| sample.means[metric].map(|mean| mean.value);
    let activity = |signal: &'static str, thousandths: i64| {
        Some(Doubt::Activity { gpu: name(), signal, percent: thousandths as f64 / 10.0 })
    };
    if sample.gauge > Millis::ZERO {
        return Some(Doubt::InstantReadings { gpu: name() });
    }
    if sample.zero < measured(sample) {
        return activity("utilization", mean(Metric::Utilization)?);
    }
    for &metric in Metric::ALL {
        if let Some(signal) = signal(metric)
            && let Some(value) = mean(metric).filter(|value| *value >= signal.min_value)
        {
            return activity(signal.name, value);
        }
    }
    let watts = mean(Metric::Power)? as f64 / 10.0;
    if watts > max_watts { Some(Doubt::Power { gpu: name(), watts, max_watts }) } else { None }
}
