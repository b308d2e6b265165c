//! Computes one node's totals for one span, from who held what and what was measured.
//!
//! ```text
//! capacity  = unavailable + unallocated + allocated
//! allocated = busy + idle + unmeasured
//! ```

mod outside_use;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::gpu_types::only;
use super::node_metrics;
use super::sum::{ExactGpuTime, UsageSum, overlapping};
use crate::model::{
    Capacity, Device, DeviceId, Hold, Metric, MetricScope, MetricUnit, Millis, Peaks, RawJobId,
    Record, RecordId, RecordedProcess, Sample, Series, SeriesKey, Share, SlurmIndex, Span, Uid,
    UnixMs, Uptime, Usage,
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

/// Everything that is known about a node around some span.
#[derive(Clone, Debug, Default)]
pub struct NodeFacts {
    /// The time from the node's first record to its last.
    pub known: Span,
    pub devices: Vec<Device>,
    pub hold_spans: Vec<HoldSpan>,
    pub uptime: Vec<Uptime>,
    pub processes: Vec<RecordedProcess>,
    pub series: Series,
}

impl NodeFacts {
    /// Returns the device of each hold that has been identified, by the hold's record and slot.
    pub fn held_devices(&self) -> BTreeMap<(RecordId, u32), DeviceId> {
        let device = |held: &HoldSpan| Some(((held.record, held.slot), held.hold.device?));
        self.hold_spans.iter().filter_map(device).collect()
    }

    /// Returns the type to which a hold on a device is booked, or an empty string. A hold whose
    /// device is not identified has a type if all the node's GPUs have the same.
    pub fn gpu_type(&self, held: Option<DeviceId>) -> String {
        let may_be_held = |device: &&Device| held.map_or(device.managed, |id| id == device.id);
        let candidates = self.devices.iter().filter(may_be_held);
        let types: BTreeSet<&Option<String>> = candidates.map(|device| &device.gpu_type).collect();
        only(types).cloned().flatten().unwrap_or_default()
    }
}

/// A card's model. It is empty if the model is unknown.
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

#[derive(Clone, Debug, PartialEq)]
pub struct HoldUsage {
    pub usage: Usage,
    pub peaks: Peaks,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTotals {
    pub held: BTreeMap<HoldKey, HoldUsage>,
    pub capacity: BTreeMap<ModelName, Capacity>,
    pub outside: BTreeMap<OutsideUser, Usage>,
}

/// Computes a node's totals for a span. The span is cut into segments in which nothing begins or
/// ends, and the segments are added up.
pub fn compute(node: &NodeFacts, span: Span) -> NodeTotals {
    let span = span.within(node.known);
    let hold_boundaries =
        node.hold_spans.iter().flat_map(|hold| [hold.span.start, hold.span.end, hold.confirmed]);
    let other_boundaries = (node.devices.iter().map(|device| device.present))
        .chain(node.uptime.iter().map(|uptime| uptime.span))
        .chain(node.processes.iter().map(|process| process.seen))
        .flat_map(|span| [span.start, span.end]);
    let mut totals = RunningTotals {
        node,
        held: BTreeMap::new(),
        capacity: BTreeMap::new(),
        outside: BTreeMap::new(),
    };
    // The holds are swept in time order, since a quarter-hour can have thousands of short jobs.
    let mut by_start: Vec<&HoldSpan> = node.hold_spans.iter().collect();
    by_start.sort_by_key(|hold| hold.span.start);
    let mut upcoming = by_start.into_iter().peekable();
    let mut active = Vec::new();
    for segment in span.cut_at(hold_boundaries.chain(other_boundaries)) {
        while let Some(hold) = upcoming.next_if(|hold| hold.span.start <= segment.start) {
            active.push(hold);
        }
        active.retain(|hold| hold.span.contains(segment.start));
        totals.add_segment(segment, &active);
    }
    totals.finish()
}

/// What holds compete for: a device, or Slurm's number for a device that is not identified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum HeldResource {
    Device(DeviceId),
    Index(SlurmIndex),
    /// Not even Slurm's number is known, so the hold with this record and slot competes with none.
    Unnamed(RecordId, u32),
}

/// The holds on one resource.
struct CompetingHolds<'a> {
    device: Option<&'a Device>,
    holds: Vec<&'a HoldSpan>,
}

/// A card, with the share of it that no hold has taken yet.
struct FreeCard<'a> {
    card: &'a Device,
    left: Share,
}

type FreeCards<'a> = BTreeMap<DeviceId, FreeCard<'a>>;

/// A GPU or a MIG instance, with the card that it is on. For a whole GPU the two are the same.
#[derive(Clone, Copy)]
struct DeviceOnCard<'a> {
    device: &'a Device,
    card: &'a Device,
}

/// Whether a hold has its device to itself.
#[derive(Clone, Copy, PartialEq)]
enum DeviceAccess {
    Exclusive,
    Shared,
}

/// Where the holds of one segment are.
#[derive(Default)]
struct HeldDevices {
    identified: BTreeSet<DeviceId>,
    /// Some hold is on a device that is not identified.
    has_unidentified: bool,
}

#[derive(Default)]
struct CapacitySum {
    total: ExactGpuTime,
    unavailable: ExactGpuTime,
}

struct RunningTotals<'a> {
    node: &'a NodeFacts,
    held: BTreeMap<HoldKey, UsageSum>,
    capacity: BTreeMap<ModelName, CapacitySum>,
    outside: BTreeMap<OutsideUser, UsageSum>,
}

fn model(card: &Device) -> ModelName {
    card.model.clone().unwrap_or_default()
}

impl<'a> RunningTotals<'a> {
    fn samples(&self, key: SeriesKey, span: Span) -> impl Iterator<Item = &'a Sample> + use<'a> {
        overlapping(self.node.series.get(&key).map_or(&[], Vec::as_slice), span)
    }

    /// Adds a span in which nothing begins or ends.
    fn add_segment(&mut self, span: Span, holds: &[&'a HoldSpan]) {
        let cards = self
            .node
            .devices
            .iter()
            .filter(|device| device.parent.is_none() && device.present.contains(span.start));
        let mut free: FreeCards =
            cards.map(|card| (card.id, FreeCard { card, left: Share::WHOLE })).collect();
        let held = self.add_holds(span, holds, &mut free);
        for card in free.into_values() {
            self.add_capacity(span, card, &held);
        }
    }

    fn group_by_resource(
        &self,
        holds: &[&'a HoldSpan],
        free: &FreeCards,
    ) -> BTreeMap<HeldResource, CompetingHolds<'a>> {
        let mut groups = BTreeMap::new();
        for &hold_span in holds {
            let device =
                self.node.devices.iter().find(|device| Some(device.id) == hold_span.hold.device);
            let device = device.filter(|device| free.contains_key(&device.card()));
            let resource = match (device, hold_span.hold.grant.index) {
                (Some(device), _) => HeldResource::Device(device.id),
                (None, Some(index)) => HeldResource::Index(index),
                (None, None) => HeldResource::Unnamed(hold_span.record, hold_span.slot),
            };
            let group =
                groups.entry(resource).or_insert(CompetingHolds { device, holds: Vec::new() });
            group.holds.push(hold_span);
        }
        groups
    }

    /// Adds the holds of a segment, and takes their shares out of `free`.
    fn add_holds(
        &mut self,
        span: Span,
        holds: &[&'a HoldSpan],
        free: &mut FreeCards,
    ) -> HeldDevices {
        let mut held = HeldDevices::default();
        for group in self.group_by_resource(holds, free).into_values() {
            if let Some(device) = group.device
                && let Some(FreeCard { card, left }) = free.get_mut(&device.card())
            {
                held.identified.insert(device.id);
                let shares = divide(device.share.min(*left), group.holds, span.start);
                for &(hold_span, share) in &shares {
                    left.0 -= share.0;
                    let is_exclusive = match hold_span.hold.share {
                        Some(known_share) => known_share == device.share,
                        None => shares.len() == 1,
                    };
                    let access =
                        if is_exclusive { DeviceAccess::Exclusive } else { DeviceAccess::Shared };
                    self.add_hold(span, hold_span, share, DeviceOnCard { device, card }, access);
                }
            } else {
                held.has_unidentified = true;
                for (hold_span, share) in divide(Share::WHOLE, group.holds, span.start) {
                    self.add_unidentified_hold(span, hold_span, share, free);
                }
            }
        }
        held
    }

    /// Adds a card's capacity, and any use outside Slurm of the part that is not held.
    fn add_capacity(&mut self, span: Span, free: FreeCard, held: &HeldDevices) {
        let node = self.node;
        let FreeCard { card, mut left } = free;
        let mut unused = ExactGpuTime::default();
        unused.add(span.len(), left);
        let on_card = node
            .devices
            .iter()
            .filter(|device| device.card() == card.id && device.present.contains(span.start));
        // While a card is split, the readings of its MIG instances are used in place of its own.
        let is_split = on_card.clone().count() > 1;
        for device in on_card {
            if held.identified.contains(&device.id) || device.parent.is_some() != is_split {
                continue;
            }
            let share = device.share.min(left);
            left.0 -= share.0;
            let used = self.add_outside_use(span, DeviceOnCard { device, card }, share, held);
            unused.add(Millis::ZERO - used, share);
        }
        let is_node_available =
            node.uptime.iter().any(|uptime| uptime.available && uptime.span.contains(span.start));
        let capacity = self.capacity.entry(model(card)).or_default();
        capacity.total.add(span.len(), Share::WHOLE);
        if !(is_node_available && card.managed) {
            capacity.unavailable.merge(unused);
        }
    }

    fn allocate(
        &mut self,
        span: Span,
        hold_span: &HoldSpan,
        share: Share,
        model: ModelName,
    ) -> &mut UsageSum {
        let sum = self
            .held
            .entry(HoldKey { record: hold_span.record, slot: hold_span.slot, model })
            .or_default();
        sum.allocated.add(span.len(), share);
        if hold_span.hold.share != Some(Share::WHOLE) {
            sum.estimated.add(span.len(), share);
        }
        sum
    }

    fn add_hold(
        &mut self,
        span: Span,
        hold_span: &HoldSpan,
        share: Share,
        gpu: DeviceOnCard,
        access: DeviceAccess,
    ) {
        let DeviceOnCard { device, card } = gpu;
        // On a shared device, only the job's own processes count.
        let job = if access == DeviceAccess::Shared { Some(hold_span.job) } else { None };
        let device_samples = self.samples(SeriesKey { device: device.id, job }, span);
        let card_samples = self.samples(card.id.into(), span);
        let node_samples = node_metrics::samples_of_hold(
            hold_span,
            &self.node.hold_spans,
            &self.node.series,
            span,
        );
        let sum = self.allocate(span, hold_span, share, model(card));
        for sample in node_samples {
            for metric in Metric::of_scope(MetricScope::Node) {
                sum.add(sample, span, share, metric, |value| value);
            }
        }
        // A hold on a part of a card has been marked already.
        if card.has_shared_power && hold_span.hold.share == Some(Share::WHOLE) {
            sum.estimated.add(span.len(), share);
        }
        // A hold is never busier than its share.
        let scale = if access == DeviceAccess::Exclusive {
            1.0
        } else {
            device.share.fraction() / share.fraction()
        };
        // If a sample reaches outside the hold, its peak may belong to another job.
        let peaks = |sample: &Sample| {
            let is_inside_hold = sample.span.within(hold_span.span) == sample.span;
            if is_inside_hold { Some(sample.peaks) } else { None }
        };
        for sample in device_samples {
            for metric in Metric::of_scope(MetricScope::Device) {
                let is_activity = metric.spec().unit == MetricUnit::Activity;
                let max = if is_activity { 1000.0 } else { f64::INFINITY };
                sum.add(sample, span, share, metric, |value| (value * scale).min(max));
            }
            // A part of a card has no power reading of its own, which the rule for stalls needs.
            if share == Share::WHOLE && hold_span.hold.share == Some(share) {
                sum.add_spin(sample, span);
            }
            sum.peaks.memory = sum.peaks.memory.max(peaks(sample).and_then(|peaks| peaks.memory));
        }
        for sample in card_samples {
            for metric in Metric::of_scope(MetricScope::Card) {
                sum.add(sample, span, share, metric, |value| value);
            }
            sum.peaks.temperature =
                sum.peaks.temperature.max(peaks(sample).and_then(|peaks| peaks.temperature));
        }
    }

    /// Adds a hold on an unidentified device as unmeasured time on whichever cards are free.
    fn add_unidentified_hold(
        &mut self,
        span: Span,
        hold_span: &HoldSpan,
        mut share: Share,
        free: &mut FreeCards,
    ) {
        if free.is_empty() {
            // The hold is the only proof that the node has a GPU.
            self.capacity.entry(ModelName::new()).or_default().total.add(span.len(), share);
            self.allocate(span, hold_span, share, ModelName::new());
        }
        let mut cards: Vec<&mut FreeCard> = free.values_mut().collect();
        cards.sort_by_key(|free| !free.card.managed);
        for FreeCard { card, left } in cards {
            let part = share.min(*left);
            if part > Share::NONE {
                left.0 -= part.0;
                share.0 -= part.0;
                self.allocate(span, hold_span, part, model(card));
            }
        }
    }

    fn finish(self) -> NodeTotals {
        let mut totals = NodeTotals::default();
        for (model, sum) in self.capacity {
            let capacity = Capacity {
                total: sum.total.millis(),
                unavailable: sum.unavailable.millis(),
                outside: Millis::ZERO,
            };
            totals.capacity.insert(model, capacity);
        }
        for (user, sum) in
            self.outside.into_iter().filter(|(_, sum)| sum.allocated.millis() > Millis::ZERO)
        {
            totals.capacity.entry(user.model.clone()).or_default().outside +=
                sum.allocated.millis();
            totals.outside.insert(user, sum.usage());
        }
        for (key, sum) in self.held {
            totals.held.insert(key, HoldUsage { usage: sum.usage(), peaks: sum.peaks });
        }
        totals
    }
}

/// Divides one resource among holds that overlap, so that no time is counted twice. A run that the
/// node has evidence of comes before one that only Slurm's StartTime puts there. A newer run comes
/// before an older one, whose end must have been missed. Holds of unknown share split the rest.
fn divide(
    mut free_share: Share,
    mut hold_spans: Vec<&HoldSpan>,
    at: UnixMs,
) -> Vec<(&HoldSpan, Share)> {
    hold_spans.sort_by_key(|hold_span| {
        Reverse((
            hold_span.hold.share.is_some(),
            hold_span.confirmed <= at,
            hold_span.span.start,
            hold_span.record,
        ))
    });
    let count = hold_spans.len();
    let mut shares = Vec::new();
    for (position, hold_span) in hold_spans.into_iter().enumerate() {
        let even_share = free_share.part(1, (count - position) as u64);
        let Some(wanted) = hold_span.hold.share.or(even_share) else { continue };
        let share = wanted.min(free_share);
        free_share.0 -= share.0;
        if share > Share::NONE {
            shares.push((hold_span, share));
        }
    }
    shares
}
