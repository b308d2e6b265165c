//! The last minutes of readings at their full resolution, from which samples are cut. While a
//! reading is here, a sample can still be cut exactly at a start or end that is learnt late.

use std::collections::{BTreeMap, VecDeque};

use super::inventory::Inventory;
use super::tenancy::Tenancy;
use super::totals::HoldSpan;
use crate::model::{
    Device, DeviceId, Mean, Metric, MetricScope, Millis, Peaks, PerMetric, RawJobId, Sample,
    Series, SeriesKey, Span, UnixMs,
};

/// A reading that is older than this no longer counts as the current one.
const MAX_READING_AGE: Millis = Millis::seconds(5);

/// One metric's value over a span.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricReading {
    pub span: Span,
    pub value: f64,
    /// The value is an instant reading, and not a mean over the span.
    pub gauge: bool,
}

/// What one poll found. Its peaks are instant readings, taken at the end of its span.
#[derive(Debug)]
struct DevicePoll {
    span: Span,
    peaks: Peaks,
    tenancy: Tenancy,
}

#[derive(Debug, Default)]
struct DeviceBuffer {
    pieces: PerMetric<VecDeque<MetricReading>>,
    polls: VecDeque<DevicePoll>,
    /// The newest unbroken time at 0%. On a busy device it is an empty span at the last reading.
    zero: Option<Span>,
}

#[derive(Debug)]
pub struct ReadingBuffer {
    devices: BTreeMap<DeviceId, DeviceBuffer>,
    /// The buffer has no readings from before this time.
    start: UnixMs,
    interval: Millis,
    /// The times at which the node may have run a job that has no GPU.
    jobs_without_gpus: VecDeque<Span>,
}

impl ReadingBuffer {
    pub fn new(start: UnixMs, interval: Millis) -> Self {
        Self { devices: BTreeMap::new(), start, interval, jobs_without_gpus: VecDeque::new() }
    }

    /// Returns the start of the part that was new. Time that the device already has is left as it is.
    pub fn add(
        &mut self,
        device: DeviceId,
        metric: Metric,
        mut piece: MetricReading,
    ) -> Option<UnixMs> {
        let buffer = self.devices.entry(device).or_default();
        let pieces = &mut buffer.pieces[metric];
        piece.span.start =
            piece.span.start.max(pieces.back().map_or(self.start, |last| last.span.end));
        if piece.span.is_empty() {
            return None;
        }
        if metric == Metric::Utilization {
            let unbroken = buffer.zero.filter(|zero| piece.span.start - zero.end <= Millis::SECOND);
            let since = if piece.value < 0.5 {
                unbroken.map_or(piece.span.start, |zero| zero.start)
            } else {
                piece.span.end
            };
            buffer.zero = Some(Span::new(since, piece.span.end));
        }
        match pieces.back_mut() {
            Some(last)
                if last.span.end == piece.span.start
                    && (last.value, last.gauge) == (piece.value, piece.gauge) =>
            {
                last.span.end = piece.span.end;
            }
            _ => pieces.push_back(piece),
        }
        Some(piece.span.start)
    }

    /// Returns for how long a device has been at 0%, or None if it has no recent reading.
    pub fn zero_for(&self, device: DeviceId, now: UnixMs) -> Option<Millis> {
        self.devices
            .get(&device)?
            .zero
            .filter(|zero| now - zero.end <= MAX_READING_AGE)
            .map(Span::len)
    }

    /// Returns a metric's newest value in percent, or None if it has no recent reading.
    pub fn latest(&self, device: DeviceId, metric: Metric, now: UnixMs) -> Option<f64> {
        let piece = self.devices.get(&device)?.pieces[metric].back()?;
        if now - piece.span.end > MAX_READING_AGE {
            return None;
        }
        Some(piece.value.round() / 10.0)
    }

    pub fn add_poll(&mut self, device: DeviceId, mut span: Span, peaks: Peaks, tenancy: Tenancy) {
        let buffer = self.devices.entry(device).or_default();
        span.start = span.start.max(buffer.polls.back().map_or(self.start, |last| last.span.end));
        buffer.polls.push_back(DevicePoll { span, peaks, tenancy });
    }

    /// Notes that a scan of the node has found a job that has no GPU. The job may have begun right
    /// after the scan before, and may last until the next.
    pub fn add_job_without_gpus(&mut self, at: UnixMs) {
        self.jobs_without_gpus.push_back(Span::new(at - MAX_READING_AGE, at + MAX_READING_AGE));
    }

    fn mark_job_without_gpus(&self, mut sample: Sample) -> Sample {
        let overlaps = |job: &Span| !job.within(sample.span).is_empty();
        sample.has_job_without_gpus = self.jobs_without_gpus.iter().any(overlaps)
            && Metric::of_scope(MetricScope::Node).any(|metric| sample.means[metric].is_some());
        sample
    }

    /// Returns the latest moment up to `at` where every device's samples are cut.
    pub fn boundary(&self, at: UnixMs) -> UnixMs {
        at.floor(self.interval).max(at.floor(Millis::QUARTER)).max(self.start)
    }

    pub fn start(&self) -> UnixMs {
        self.start
    }

    pub fn forget_before(&mut self, at: UnixMs) {
        let start = self.boundary(at);
        self.start = start;
        self.jobs_without_gpus.retain(|job| job.end > start);
        self.devices.retain(|_, buffer| {
            for pieces in &mut buffer.pieces.0 {
                pieces.retain(|piece| piece.span.end > start);
            }
            buffer.polls.retain(|poll| poll.span.end >= start);
            !buffer.polls.is_empty() || buffer.pieces.0.iter().any(|pieces| !pieces.is_empty())
        });
    }

    /// Makes the samples of a span that starts at a [`Self::boundary`]. They are cut at each
    /// interval, and at the start and end of each hold on their card.
    pub fn cut(&self, span: Span, hold_spans: &[HoldSpan], inventory: &Inventory) -> Series {
        let card_of = |id: DeviceId| inventory.get(id).map(Device::card);
        let mut series = Series::new();
        for (device, buffer) in &self.devices {
            // A hold whose device is still unknown may turn out to be on this card.
            let on_card = hold_spans.iter().filter(|hold_span| {
                hold_span
                    .hold
                    .device
                    .and_then(card_of)
                    .is_none_or(|card| Some(card) == card_of(*device))
            });
            let boundaries =
                on_card.flat_map(|hold_span| [hold_span.span.start, hold_span.span.end]);
            let cuts = span.cut_at(
                boundaries.chain(span.ticks(self.interval)).chain(span.ticks(Millis::QUARTER)),
            );
            let samples = cuts.iter().filter_map(|cut| buffer.sample(*cut));
            series
                .entry((*device).into())
                .or_default()
                .extend(samples.map(|sample| self.mark_job_without_gpus(sample)));

            let device_share = inventory.get(*device).map(|device| device.share);
            let has_part_of_device = |hold_span: &&HoldSpan| {
                hold_span.hold.device == Some(*device) && hold_span.hold.share != device_share
            };
            let mut tenants: BTreeMap<RawJobId, Vec<Span>> = BTreeMap::new();
            for hold_span in hold_spans.iter().filter(has_part_of_device) {
                tenants.entry(hold_span.job).or_default().push(hold_span.span);
            }
            for (job, spans) in tenants {
                let held =
                    cuts.iter().filter(|cut| spans.iter().any(|span| span.contains(cut.start)));
                let key = SeriesKey { device: *device, job: Some(job) };
                series
                    .insert(key, held.filter_map(|cut| buffer.tenant_sample(*cut, job)).collect());
            }
        }
        series
    }
}

impl DeviceBuffer {
    fn sample(&self, span: Span) -> Option<Sample> {
        let mut sample = Sample { span, ..Sample::default() };
        for metric in Metric::ALL {
            let pieces = &self.pieces[*metric];
            let from = pieces.partition_point(|piece| piece.span.end <= span.start);
            fill_metric(
                &mut sample,
                *metric,
                pieces.range(from..).take_while(|piece| piece.span.start < span.end).copied(),
            );
        }
        let polls = self.polls.iter().filter(|poll| span.contains(poll.span.end));
        sample.peaks = polls.fold(Peaks::default(), |peaks, poll| peaks.max(poll.peaks));
        Some(sample).filter(has_readings)
    }

    fn tenant_sample(&self, span: Span, job: RawJobId) -> Option<Sample> {
        let mut sample = Sample { span, ..Sample::default() };
        let pieces = self.polls.iter().filter_map(|poll| {
            Some(MetricReading {
                span: poll.span,
                value: poll.tenancy.utilization(job)?,
                gauge: false,
            })
        });
        fill_metric(&mut sample, Metric::Utilization, pieces);
        let polls = self.polls.iter().filter(|poll| span.contains(poll.span.end));
        sample.peaks.memory = polls.filter_map(|poll| poll.tenancy.memory(job)).max();
        Some(sample).filter(has_readings)
    }
}

fn has_readings(sample: &Sample) -> bool {
    *sample != Sample { span: sample.span, ..Sample::default() }
}

fn fill_metric(sample: &mut Sample, metric: Metric, pieces: impl Iterator<Item = MetricReading>) {
    let mut over = Millis::ZERO;
    let mut sum = 0.0;
    for piece in pieces {
        let time = piece.span.within(sample.span).len();
        over += time;
        sum += piece.value * time.0 as f64;
        if metric == Metric::Utilization {
            if piece.value < 0.5 {
                sample.zero += time;
            }
            if piece.gauge {
                sample.gauge += time;
            }
        } else if metric == Metric::Power && piece.gauge {
            sample.energy_gauge += time;
        }
    }
    sample.means[metric] = if over > Millis::ZERO {
        Some(Mean { over, value: metric.spec().unit.round(sum / over.0 as f64) })
    } else {
        None
    };
}
