//! The last minutes of readings at their full resolution, from which samples are cut. While a
//! reading is here, an edge that is learnt late can still be cut exactly.

use std::collections::{BTreeMap, VecDeque};

use super::inventory::Inventory;
use super::tenancy::Tenancy;
use super::totals::HoldSpan;
use crate::model::{
    Device, DeviceId, Mean, Metric, Millis, Peaks, PerMetric, RawJobId, Sample, Series, SeriesKey,
    Span, UnixMs,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub span: Span,
    pub value: f64,
    pub gauge: bool,
}

#[derive(Debug, Default)]
struct Lane {
    pieces: PerMetric<VecDeque<Piece>>,
    /// Each poll's instant readings, taken at the end of its span.
    polls: VecDeque<(Span, Peaks, Tenancy)>,
    /// The newest unbroken time at 0%. It is empty, at the last reading, on a busy device.
    zero: Option<Span>,
}

#[derive(Debug)]
pub struct ReadingBuffer {
    lanes: BTreeMap<DeviceId, Lane>,
    /// Nothing earlier is held.
    start: UnixMs,
    interval: Millis,
}

impl ReadingBuffer {
    pub fn new(start: UnixMs, interval: Millis) -> Self {
        Self { lanes: BTreeMap::new(), start, interval }
    }

    /// Gives the start of what was new. Time that the device already has is left as it is.
    pub fn add(&mut self, device: DeviceId, metric: Metric, mut piece: Piece) -> Option<UnixMs> {
        let lane = self.lanes.entry(device).or_default();
        let pieces = &mut lane.pieces[metric];
        piece.span.start =
            piece.span.start.max(pieces.back().map_or(self.start, |last| last.span.end));
        if piece.span.is_empty() {
            return None;
        }
        if metric == Metric::Utilization {
            let unbroken = lane.zero.filter(|zero| piece.span.start - zero.end <= Millis::SECOND);
            let since = if piece.value < 0.5 {
                unbroken.map_or(piece.span.start, |zero| zero.start)
            } else {
                piece.span.end
            };
            lane.zero = Some(Span::new(since, piece.span.end));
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

    /// For how long a device has been at 0%. None if it has no recent reading.
    pub fn zero_for(&self, device: DeviceId, now: UnixMs) -> Option<Millis> {
        self.lanes
            .get(&device)?
            .zero
            .filter(|zero| now - zero.end <= Millis::seconds(5))
            .map(Span::len)
    }

    /// A metric's newest value, in percent, unless that is old.
    pub fn latest(&self, device: DeviceId, metric: Metric, now: UnixMs) -> Option<f64> {
        let piece = self.lanes.get(&device)?.pieces[metric].back()?;
        (now - piece.span.end <= Millis::seconds(5)).then(|| piece.value.round() / 10.0)
    }

    pub fn add_poll(&mut self, device: DeviceId, mut span: Span, instant: Peaks, tenancy: Tenancy) {
        let lane = self.lanes.entry(device).or_default();
        span.start = span.start.max(lane.polls.back().map_or(self.start, |last| last.0.end));
        lane.polls.push_back((span, instant, tenancy));
    }

    /// The latest moment up to `at` where every device's samples are cut.
    pub fn boundary(&self, at: UnixMs) -> UnixMs {
        at.floor(self.interval).max(at.floor(Millis::QUARTER)).max(self.start)
    }

    pub fn start(&self) -> UnixMs {
        self.start
    }

    pub fn forget_before(&mut self, at: UnixMs) {
        let start = self.boundary(at);
        self.start = start;
        self.lanes.retain(|_, lane| {
            lane.pieces
                .0
                .iter_mut()
                .for_each(|pieces| pieces.retain(|piece| piece.span.end > start));
            lane.polls.retain(|poll| poll.0.end >= start);
            !lane.polls.is_empty() || lane.pieces.0.iter().any(|pieces| !pieces.is_empty())
        });
    }

    /// Samples for a span that starts at a [`Self::boundary`], cut at each interval and at the
    /// edges of the holds on their card.
    pub fn cut(&self, span: Span, claims: &[HoldSpan], inventory: &Inventory) -> Series {
        let card_of = |id: DeviceId| inventory.get(id).map(Device::card);
        let mut series = Series::new();
        for (device, lane) in &self.lanes {
            // A hold whose device is still unknown may turn out to be here.
            let on_card = claims.iter().filter(|claim| {
                claim
                    .hold
                    .device
                    .and_then(card_of)
                    .is_none_or(|card| Some(card) == card_of(*device))
            });
            let edges = on_card.flat_map(|claim| [claim.span.start, claim.span.end]);
            let cuts = span
                .cut_at(edges.chain(span.ticks(self.interval)).chain(span.ticks(Millis::QUARTER)));
            series
                .entry((*device).into())
                .or_default()
                .extend(cuts.iter().filter_map(|cut| lane.sample(*cut)));

            let whole = inventory.get(*device).map(|device| device.share);
            let shares =
                |claim: &&HoldSpan| claim.hold.device == Some(*device) && claim.hold.share != whole;
            let mut tenants: BTreeMap<RawJobId, Vec<Span>> = BTreeMap::new();
            for claim in claims.iter().filter(shares) {
                tenants.entry(claim.job).or_default().push(claim.span);
            }
            for (job, spans) in tenants {
                let held =
                    cuts.iter().filter(|cut| spans.iter().any(|span| span.contains(cut.start)));
                let key = SeriesKey { device: *device, job: Some(job) };
                series.insert(key, held.filter_map(|cut| lane.tenant_sample(*cut, job)).collect());
            }
        }
        series
    }
}

impl Lane {
    fn sample(&self, span: Span) -> Option<Sample> {
        let mut sample = Sample { span, ..Sample::default() };
        for metric in Metric::ALL {
            let pieces = &self.pieces[*metric];
            let from = pieces.partition_point(|piece| piece.span.end <= span.start);
            fill(
                &mut sample,
                *metric,
                pieces.range(from..).take_while(|piece| piece.span.start < span.end).copied(),
            );
        }
        let polls = self.polls.iter().filter(|poll| span.contains(poll.0.end));
        sample.peaks = polls.fold(Peaks::default(), |peaks, poll| peaks.max(poll.1));
        Some(sample).filter(says_something)
    }

    fn tenant_sample(&self, span: Span, job: RawJobId) -> Option<Sample> {
        let mut sample = Sample { span, ..Sample::default() };
        let pieces = self.polls.iter().filter_map(|(span, _, tenancy)| {
            Some(Piece { span: *span, value: tenancy.utilization(job)?, gauge: false })
        });
        fill(&mut sample, Metric::Utilization, pieces);
        let polls = self.polls.iter().filter(|poll| span.contains(poll.0.end));
        sample.peaks.memory = polls.filter_map(|poll| poll.2.memory(job)).max();
        Some(sample).filter(says_something)
    }
}

fn says_something(sample: &Sample) -> bool {
    *sample != Sample { span: sample.span, ..Sample::default() }
}

fn fill(sample: &mut Sample, metric: Metric, pieces: impl Iterator<Item = Piece>) {
    let (mut over, mut sum) = (Millis::ZERO, 0.0);
    for piece in pieces {
        let time = piece.span.within(sample.span).len();
        over += time;
        sum += piece.value * time.0 as f64;
        if metric == Metric::Utilization {
            sample.zero += if piece.value < 0.5 { time } else { Millis::ZERO };
            sample.gauge += if piece.gauge { time } else { Millis::ZERO };
        } else if metric == Metric::Power && piece.gauge {
            sample.energy_gauge += time;
        }
    }
    sample.means[metric] =
        (over > Millis::ZERO).then(|| Mean { over, value: (sum / over.0 as f64).round() as i64 });
}
