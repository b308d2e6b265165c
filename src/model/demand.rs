//! The facts for buying GPUs or splitting them, and the records from which they are made.
//!
//! A `gpu_type` is the type in Slurm's GRES, as in a breakdown. It is None if it is unknown.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::query::Scope;
use super::waiting::{WaitKey, WaitTime};
use super::{EpochId, Mib, Millis, Share, Span, UnixMs, Usage, words};

/// The query for a [`Demand`].
#[derive(Clone, Debug, PartialEq)]
pub struct DemandQuery {
    pub window: Span,
    pub scope: Scope,
    /// The part of a smaller size's memory and speed that a run must leave unused to fit it.
    pub margin_percent: u8,
}

impl DemandQuery {
    pub const MAX_MARGIN_PERCENT: u8 = 90;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// The window of the query, cut off at the present, and wider if it was rounded.
    pub window: Span,
    pub rounded: bool,
    pub first_record: Option<UnixMs>,
    /// The type with the most GPU time comes first.
    pub types: Vec<TypeDemand>,
    pub waits: Vec<SizeWaits>,
    pub reasons: Vec<ReasonWaits>,
    pub queue: QueueCoverage,
    pub fits: Vec<Fit>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TypeDemand {
    pub gpu_type: Option<String>,
    pub usage: Usage,
    /// It is None if the type's capacity is unknown for the whole window.
    pub occupancy: Option<Occupancy>,
    pub waits: Option<WaitQuantiles>,
    /// The time on whole cards of which it is unknown whether it would have fitted a smaller size.
    pub fit_unknown: Millis,
}

/// How much of one type was held, in the time in which that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Occupancy {
    /// The time in which the capacity is known and some GPU was in service. It is not GPU time.
    pub observed: Millis,
    /// The part of that time in which the type was full.
    pub full: Millis,
    /// The GPU time that existed in the observed time.
    pub installed: Millis,
    /// The part of it that jobs held or could have been given.
    pub in_service: Millis,
    pub held: Millis,
    pub most_held: Share,
}

impl Occupancy {
    /// A type is full while jobs hold at least this much of its GPUs that are in service.
    pub const FULL_PERCENT: i64 = 95;
}

/// The waits of some runs, each of which counts by its GPU time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WaitQuantiles {
    pub median: Millis,
    pub p90: Millis,
    pub longest: Millis,
}

words! {
    /// The number of GPUs that a run has, as Slurm counts them.
    JobSize {
        /// The run has shards or MPS.
        Part = "<1",
        One = "1",
        Two = "2",
        UpToFour = "3-4",
        UpToEight = "5-8",
        UpToSixteen = "9-16",
        Larger = "17+",
    }
}

/// The runs of one type, partition and size that started in the window.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeWaits {
    pub gpu_type: Option<String>,
    pub partition: Option<String>,
    pub size: JobSize,
    pub runs: u32,
    pub gpu_time: Millis,
    /// The part of the GPU time that is of runs whose wait is unknown.
    pub unknown: Millis,
    pub waits: Option<WaitQuantiles>,
}

words! {
    /// What Slurm's reasons mean to someone who decides whether to buy GPUs.
    WaitCause {
        /// Other jobs had the GPUs, or the CPUs and memory beside them, or were ahead in the queue.
        Capacity = "capacity",
        /// The nodes were down, drained or reserved.
        Unavailable = "unavailable",
        /// A limit of a QOS, an association or a partition held the job back.
        Limit = "limit",
        /// The user chose to wait, with a hold, a dependency, a begin time or an array's limit.
        User = "user",
        /// An admin held the job, or it could not run as it was submitted.
        Blocked = "blocked",
        Other = "other",
    }
}

/// The waiting for one type in one partition, with one of Slurm's reasons.
#[derive(Clone, Debug, PartialEq)]
pub struct ReasonWaits {
    /// It is None if the jobs would have taken any of several types.
    pub gpu_type: Option<String>,
    pub partitions: Option<String>,
    pub cause: WaitCause,
    pub reason: String,
    pub time: WaitTime,
}

/// How much of the waiting the reasons cover.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueCoverage {
    /// For each cluster, how long its queue was watched inside the window.
    pub watched: BTreeMap<String, Millis>,
    /// The reasons are stored by day. If that brings in time outside the window, this is their span.
    pub wider_span: Option<Span>,
    /// The GPU time for which the runs that started in the window had waited in it.
    pub waited: Millis,
    /// The part of that in which the queue was watched.
    pub seen: Millis,
}

words! {
    SizeKind {
        Mig = "mig",
        Card = "card",
    }
}

/// The GPU time on one kind of card that would have fitted one smaller size.
#[derive(Clone, Debug, PartialEq)]
pub struct Fit {
    pub gpu_type: Option<String>,
    /// The memory of the cards that the runs had, rounded to whole GiB.
    pub card_memory: Mib,
    pub kind: SizeKind,
    /// A MIG profile such as `1g.10gb`, or a card's memory such as `24gb`.
    pub size: String,
    pub max_memory: Mib,
    pub max_utilization_percent: f64,
    /// The time of all measured runs on these cards, whether or not they fit.
    pub judged: Millis,
    pub fits_memory: Millis,
    /// The time that fits by memory and by utilization.
    pub fits: Millis,
    /// The part of that in which the runs never used their GPUs.
    pub unused: Millis,
    /// For MIG, the time of whole cards that would have been left over.
    pub freed: Option<Millis>,
}

/// What some GPUs are.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuKind {
    pub gpu_type: Option<String>,
    /// The driver's name for the card, or Slurm's type for an imported one.
    pub model: String,
    pub memory: Option<Mib>,
}

/// Where a run's GPUs were.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// A daemon recorded the run on this node, and could tell the type of its GPU.
    Node(EpochId),
    /// The node has several types, and it is unknown which of them the run had.
    SomewhereOn(EpochId),
    Imported,
}

/// One GPU of a run, or several imported ones that are alike.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldGpus {
    pub kind: Rc<GpuKind>,
    pub placement: Placement,
    pub span: Span,
    /// The part of a card that each of them is. It is None for shards of an unknown size.
    pub share: Option<Share>,
    /// Their GPU time inside the window. It is 0 on a node that the query leaves out.
    pub in_window: Millis,
    /// This and the following figures are of the whole run.
    pub allocated: Millis,
    pub measured: Millis,
    pub busy: Millis,
    pub memory_peak: Option<Mib>,
}

/// One run, with nothing that says whose it was.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunDemand {
    pub cluster: String,
    pub partition: Option<String>,
    pub start: UnixMs,
    /// From when Slurm could have started the run until it did.
    pub queued: Option<Span>,
    /// Slurm's count, in which a MIG instance is one GPU and a shard is none.
    pub gpus: u32,
    pub held: Vec<HeldGpus>,
    /// True if some of the run's nodes have no record of it.
    pub lacks_nodes: bool,
}

/// The GPUs that Slurm could give out on one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSupply {
    pub epoch: EpochId,
    /// The time that the node's records cover.
    pub known: Span,
    /// The spans in which Slurm could start jobs on the node.
    pub available: Vec<Span>,
    pub gpus: Vec<SuppliedGpu>,
}

/// A MIG instance, or a card for as long as it was not split.
#[derive(Clone, Debug, PartialEq)]
pub struct SuppliedGpu {
    pub gpu_type: Option<String>,
    pub share: Share,
    pub span: Span,
}

/// The stored waits of some whole days.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredWaits {
    /// For each cluster, the spans of those days in which its queue was watched, in order of time.
    pub watched: BTreeMap<String, Vec<Span>>,
    /// Each row begins with its cluster.
    pub rows: Vec<(String, WaitKey, WaitTime)>,
}
