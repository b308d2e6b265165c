//! The JSON form of the query behind `sgpu demand`, and of its answer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::demand::{
    Demand, DemandQuery, Fit, JobSize, Occupancy, QueueCoverage, ReasonWaits, SizeKind, SizeWaits,
    TypeDemand, WaitCause, WaitQuantiles,
};
use crate::model::query::Scope;
use crate::model::waiting::WaitTime;
use crate::model::{Mib, Millis, Share, Span, UnixMs, Usage};

#[derive(Serialize, Deserialize)]
#[serde(remote = "DemandQuery")]
struct DemandQueryV1 {
    window: Span,
    scope: Scope,
    margin_percent: u8,
}
encode!(DemandQuery as DemandQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Demand")]
struct DemandV1 {
    window: Span,
    rounded: bool,
    first_record: Option<UnixMs>,
    types: Vec<TypeDemand>,
    waits: Vec<SizeWaits>,
    reasons: Vec<ReasonWaits>,
    queue: QueueCoverage,
    fits: Vec<Fit>,
}
encode!(Demand as DemandV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TypeDemand")]
struct TypeDemandV1 {
    gpu_type: Option<String>,
    usage: Usage,
    occupancy: Option<Occupancy>,
    waits: Option<WaitQuantiles>,
    fit_unknown: Millis,
}
encode!(TypeDemand as TypeDemandV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Occupancy")]
struct OccupancyV1 {
    observed: Millis,
    full: Millis,
    installed: Millis,
    in_service: Millis,
    held: Millis,
    most_held: Share,
}
encode!(Occupancy as OccupancyV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "WaitQuantiles")]
struct WaitQuantilesV1 {
    median: Millis,
    p90: Millis,
    longest: Millis,
}
encode!(WaitQuantiles as WaitQuantilesV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SizeWaits")]
struct SizeWaitsV1 {
    gpu_type: Option<String>,
    partition: Option<String>,
    size: JobSize,
    runs: u32,
    gpu_time: Millis,
    unknown: Millis,
    waits: Option<WaitQuantiles>,
}
encode!(SizeWaits as SizeWaitsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReasonWaits")]
struct ReasonWaitsV1 {
    gpu_type: Option<String>,
    partitions: Option<String>,
    cause: WaitCause,
    reason: String,
    time: WaitTime,
}
encode!(ReasonWaits as ReasonWaitsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "WaitTime")]
struct WaitTimeV1 {
    job_time: Millis,
    gpu_time: Millis,
}
encode!(WaitTime as WaitTimeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueCoverage")]
struct QueueCoverageV1 {
    watched: BTreeMap<String, Millis>,
    wider_span: Option<Span>,
    waited: Millis,
    seen: Millis,
}
encode!(QueueCoverage as QueueCoverageV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fit")]
struct FitV1 {
    gpu_type: Option<String>,
    card_memory: Mib,
    kind: SizeKind,
    size: String,
    max_memory: Mib,
    max_utilization_percent: f64,
    judged: Millis,
    fits_memory: Millis,
    fits: Millis,
    unused: Millis,
    freed: Option<Millis>,
}
encode!(Fit as FitV1);
