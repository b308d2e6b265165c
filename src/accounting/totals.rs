//! The figures of one node for one span, from who held what and what was measured.
//!
//! ```text
//! capacity  = unavailable + unallocated + allocated
//! allocated = busy + idle + unmeasured
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::sum::{Exact, Sum, overlapping};
use crate::model::{
    Capacity, Device, DeviceId, Hold, Mean, Metric, Millis, Peaks, RawJobId, Record, RecordId,
    RecordedProcess, Sample, Series, SeriesKey, Share, SlurmIndex, Span, Uid, UnixMs, Uptime,
    Usage,
};

/// A hold, with the time that its run lasted.
#[derive(Clone, Debug, PartialEq)]
pub struct HoldSpan {
    pub record: RecordId,
    pub slot: u32,
    pub job: RawJobId,
    pub span: Span,
    pub confirmed: UnixMs,
    pub hold: Hold,
}

impl HoldSpan {
    pub fn all_of(record: &Record) -> impl Iterator<Item = Self> {
        record.holds.iter().zip(0..).map(|(hold, slot)| Self {
            record: record.id,
            slot,
            job: record.job.raw_id,
            span: record.span(),
            confirmed: record.confirmed,
            hold: hold.clone(),
        })
    }
}

/// All that is known of a node around some span.
#[derive(Clone, Debug, Default)]
pub struct NodeFacts {
    /// From its first record to its last.
    pub known: Span,
    pub devices: Vec<Device>,
    pub claims: Vec<HoldSpan>,
    pub uptime: Vec<Uptime>,
    pub processes: Vec<RecordedProcess>,
    pub series: Series,
}

/// A card's model; empty if unknown.
pub type ModelName = String;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldKey {
    pub record: RecordId,
    pub slot: u32,
    pub model: ModelName,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OutsideUser {
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub model: ModelName,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTotals {
    pub held: BTreeMap<HoldKey, (Usage, Peaks)>,
    pub capacity: BTreeMap<ModelName, Capacity>,
    pub outside: BTreeMap<OutsideUser, Usage>,
}

/// A ring sample that straddles a hold's edge shows a little of the job's work outside it.
const EDGE_SPILL: Millis = Millis::SECOND;

pub fn book(node: &NodeFacts, span: Span) -> NodeTotals {
    let span = span.within(node.known);
    let claims =
        node.claims.iter().flat_map(|claim| [claim.span.start, claim.span.end, claim.confirmed]);
    let others = (node.devices.iter().map(|device| device.present))
        .chain(node.uptime.iter().map(|uptime| uptime.span))
        .chain(node.processes.iter().map(|process| process.seen))
        .flat_map(|span| [span.start, span.end]);
    let mut sheet = RunningTotals {
        node,
        held: BTreeMap::new(),
        cards: BTreeMap::new(),
        outside: BTreeMap::new(),
    };
    // A sweep, since a quarter-hour can have thousands of short jobs.
    let mut later: Vec<&HoldSpan> = node.claims.iter().collect();
    later.sort_by_key(|claim| claim.span.start);
    let (mut later, mut held) = (later.into_iter().peekable(), Vec::new());
    for segment in span.cut_at(claims.chain(others)) {
        held.extend(std::iter::from_fn(|| {
            later.next_if(|claim| claim.span.start <= segment.start)
        }));
        held.retain(|claim| claim.span.contains(segment.start));
        sheet.enter(segment, &held);
    }
    sheet.close()
}

/// What holds compete for: a device, or Slurm's number for one that is not identified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum DeviceHolder {
    Device(DeviceId),
    Index(SlurmIndex),
    Unnamed(RecordId, u32),
}

struct RunningTotals<'a> {
    node: &'a NodeFacts,
    held: BTreeMap<HoldKey, Sum>,
    /// Each model's total and unavailable time.
    cards: BTreeMap<ModelName, (Exact, Exact)>,
    outside: BTreeMap<OutsideUser, Sum>,
}

fn model(card: &Device) -> ModelName {
    card.model.clone().unwrap_or_default()
}

impl<'a> RunningTotals<'a> {
    fn samples(&self, key: SeriesKey, span: Span) -> impl Iterator<Item = &'a Sample> + use<'a> {
        overlapping(self.node.series.get(&key).map_or(&[], Vec::as_slice), span)
    }

    /// Books a span in which nothing begins or ends.
    fn enter(&mut self, span: Span, claims: &[&HoldSpan]) {
        let (node, at) = (self.node, span.start);
        let cards = node
            .devices
            .iter()
            .filter(|device| device.parent.is_none() && device.present.contains(at));
        let mut free: BTreeMap<DeviceId, (&Device, Share)> =
            cards.map(|card| (card.id, (card, Share::WHOLE))).collect();

        let mut seats: BTreeMap<DeviceHolder, (Option<&Device>, Vec<&HoldSpan>)> = BTreeMap::new();
        for &claim in claims {
            let device = node.devices.iter().find(|device| Some(device.id) == claim.hold.device);
            let device = device.filter(|device| free.contains_key(&device.card()));
            let seat = match (device, claim.hold.grant.index) {
                (Some(device), _) => DeviceHolder::Device(device.id),
                (None, Some(index)) => DeviceHolder::Index(index),
                (None, None) => DeviceHolder::Unnamed(claim.record, claim.slot),
            };
            seats.entry(seat).or_insert((device, Vec::new())).1.push(claim);
        }

        let mut taken: BTreeSet<DeviceId> = BTreeSet::new();
        let mut unplaced = false;
        for (device, claims) in seats.into_values() {
            let card = device.and_then(|device| free.get_mut(&device.card()));
            let room = device
                .zip(card.as_ref())
                .map_or(Share::WHOLE, |(device, card)| device.share.min(card.1));
            let grants = divide(room, claims, at);
            let (Some(device), Some((card, left))) = (device, card) else {
                unplaced = true;
                grants
                    .into_iter()
                    .for_each(|(claim, share)| self.hold_somewhere(span, claim, share, &mut free));
                continue;
            };
            taken.insert(device.id);
            for &(claim, share) in &grants {
                left.0 -= share.0;
                let alone = claim.hold.share.map_or(grants.len() == 1, |own| own == device.share);
                self.hold(span, claim, share, (device, card), alone);
            }
        }

        let available =
            node.uptime.iter().any(|uptime| uptime.available && uptime.span.contains(at));
        for (card, left) in free.into_values() {
            let mut unused = Exact::default();
            unused.add(span.len(), left);
            let mut room = left;
            let parts = node
                .devices
                .iter()
                .filter(|device| device.card() == card.id && device.present.contains(at));
            // A card's own figures stand for it only while it is not split.
            let split = parts.clone().count() > 1;
            for device in parts
                .filter(|device| !taken.contains(&device.id) && device.parent.is_some() == split)
            {
                let share = device.share.min(room);
                room.0 -= share.0;
                unused.add(Millis::ZERO - self.outside(span, device, card, share, unplaced), share);
            }
            let (total, unavailable) = self.cards.entry(model(card)).or_default();
            total.add(span.len(), Share::WHOLE);
            if !(available && card.managed) {
                unavailable.merge(unused);
            }
        }
    }

    fn allocate(
        &mut self,
        span: Span,
        claim: &HoldSpan,
        share: Share,
        model: ModelName,
    ) -> &mut Sum {
        let sum =
            self.held.entry(HoldKey { record: claim.record, slot: claim.slot, model }).or_default();
        sum.allocated.add(span.len(), share);
        if claim.hold.share != Some(Share::WHOLE) {
            sum.estimated.add(span.len(), share);
        }
        sum
    }

    fn hold(
        &mut self,
        span: Span,
        claim: &HoldSpan,
        share: Share,
        (device, card): (&Device, &Device),
        alone: bool,
    ) {
        let own =
            self.samples(SeriesKey { device: device.id, job: (!alone).then_some(claim.job) }, span);
        let of_card = self.samples(card.id.into(), span);
        let sum = self.allocate(span, claim, share, model(card));
        // A hold is never busier than its share.
        let scale = if alone { 1.0 } else { device.share.fraction() / share.fraction() };
        // A peak in a sample that is partly another's may be the other's.
        let peaks = |sample: &Sample| {
            Some(sample.peaks).filter(|_| sample.span.within(claim.span) == sample.span)
        };
        for sample in own {
            for metric in Metric::ALL.iter().filter(|metric| !metric.is_of_card()) {
                sum.add(sample, span, share, *metric, |value| (value * scale).min(1000.0));
            }
            sum.peaks.memory = sum.peaks.memory.max(peaks(sample).and_then(|peaks| peaks.memory));
        }
        for sample in of_card {
            for metric in Metric::ALL.iter().filter(|metric| metric.is_of_card()) {
                sum.add(sample, span, share, *metric, |value| value);
            }
            sum.peaks.temperature =
                sum.peaks.temperature.max(peaks(sample).and_then(|peaks| peaks.temperature));
        }
    }

    /// Books a hold on an unidentified device against whatever is free, as unmeasured.
    fn hold_somewhere(
        &mut self,
        span: Span,
        claim: &HoldSpan,
        mut share: Share,
        free: &mut BTreeMap<DeviceId, (&Device, Share)>,
    ) {
        if free.is_empty() {
            // The hold is the only proof that the node has a GPU.
            self.cards.entry(ModelName::new()).or_default().0.add(span.len(), share);
            self.allocate(span, claim, share, ModelName::new());
        }
        let mut cards: Vec<&mut (&Device, Share)> = free.values_mut().collect();
        cards.sort_by_key(|(card, _)| !card.managed);
        for (card, left) in cards {
            let part = share.min(*left);
            if part > Share::NONE {
                (left.0, share.0) = (left.0 - part.0, share.0 - part.0);
                self.allocate(span, claim, part, model(card));
            }
        }
    }

    /// Books the use of a device that no run holds, and gives how long it lasted. While some
    /// hold is `unplaced`, a job's work here is probably that hold's.
    fn outside(
        &mut self,
        span: Span,
        device: &Device,
        card: &Device,
        share: Share,
        unplaced: bool,
    ) -> Millis {
        let node = self.node;
        let here = node
            .processes
            .iter()
            .filter(|each| each.device == device.id && each.seen.contains(span.start));
        let users: BTreeSet<OutsideUser> = here
            .filter(|process| {
                !unplaced
                    || (process.job.is_none() && (process.uid.is_some() || process.name.is_some()))
            })
            .map(|process| OutsideUser {
                uid: process.uid,
                user: process.user.clone(),
                model: model(card),
            })
            .collect();
        let samples: Vec<&Sample> = self.samples(device.id.into(), span).collect();
        let Some(each) = share.part(1, users.len() as u64) else {
            let anonymous = OutsideUser { uid: None, user: None, model: model(card) };
            return if unplaced {
                Millis::ZERO
            } else {
                self.unseen_use(span, device, &samples, share, anonymous)
            };
        };
        for user in users {
            let sum = self.outside.entry(user).or_default();
            sum.allocated.add(span.len(), each);
            for (sample, metric) in
                samples.iter().flat_map(|sample| Metric::ALL.iter().map(move |m| (sample, m)))
            {
                sum.add(sample, span, each, *metric, |value| value);
            }
        }
        span.len()
    }

    /// Books work that no listed process explains: one too brief for a poll, or hidden from us.
    fn unseen_use(
        &mut self,
        span: Span,
        device: &Device,
        samples: &[&Sample],
        share: Share,
        who: OutsideUser,
    ) -> Millis {
        let mut total = Millis::ZERO;
        for sample in samples {
            let Some(mean) = sample.means[Metric::Utilization] else { continue };
            let working = mean.over - sample.zero;
            let touches = |claim: &HoldSpan| {
                claim.hold.device == Some(device.id)
                    && claim.span.start <= sample.span.end
                    && sample.span.start <= claim.span.end
            };
            let inside = sample.span.within(span) == sample.span;
            if working <= Millis::ZERO
                || ((working <= EDGE_SPILL || !inside) && self.node.claims.iter().any(touches))
            {
                continue;
            }
            let time =
                Millis(working.0 * sample.span.within(span).len().0 / sample.span.len().0.max(1));
            let mut worked = Sample { span: sample.span, ..Sample::default() };
            worked.means[Metric::Utilization] =
                Some(Mean { over: working, value: mean.value * mean.over.0 / working.0 });
            let sum = self.outside.entry(who.clone()).or_default();
            sum.allocated.add(time, share);
            sum.add(&worked, span, share, Metric::Utilization, |value| value);
            total += time;
        }
        total.min(span.len())
    }

    fn close(self) -> NodeTotals {
        let mut page = NodeTotals::default();
        for (model, (total, unavailable)) in self.cards {
            let capacity = Capacity {
                total: total.millis(),
                unavailable: unavailable.millis(),
                outside: Millis::ZERO,
            };
            page.capacity.insert(model, capacity);
        }
        for (who, sum) in
            self.outside.into_iter().filter(|(_, sum)| sum.allocated.millis() > Millis::ZERO)
        {
            page.capacity.entry(who.model.clone()).or_default().outside += sum.allocated.millis();
            page.outside.insert(who, sum.usage());
        }
        page.held =
            self.held.into_iter().map(|(key, sum)| (key, (sum.usage(), sum.peaks))).collect();
        page
    }
}

/// Divides one seat among holds that overlap, so that no time is counted twice. A run that the
/// node has evidence of comes before one that only Slurm's StartTime puts there, and a newer
/// run before an older, whose end was evidently missed. Unknown shares split what is left.
fn divide(mut room: Share, mut claims: Vec<&HoldSpan>, at: UnixMs) -> Vec<(&HoldSpan, Share)> {
    claims.sort_by_key(|claim| {
        Reverse((claim.hold.share.is_some(), claim.confirmed <= at, claim.span.start, claim.record))
    });
    let count = claims.len();
    let grants = claims.into_iter().enumerate().filter_map(|(before, claim)| {
        let share = claim.hold.share.or(room.part(1, (count - before) as u64))?.min(room);
        room.0 -= share.0;
        (share > Share::NONE).then_some((claim, share))
    });
    grants.collect()
}
