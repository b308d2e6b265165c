//! The JSON form of the query behind a bill.

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::bill::{BillQuery, BillableGroup, BillableUsage, BilledRun};
use crate::model::breakdown::{BreakdownQuery, Labels};
use crate::model::{JobId, Millis, RunId, Span, UnixMs};

#[derive(Serialize, Deserialize)]
#[serde(remote = "BillQuery")]
struct BillQueryV1 {
    usage: BreakdownQuery,
    with_runs: bool,
}
encode!(BillQuery as BillQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BillableUsage")]
struct BillableUsageV1 {
    window: Span,
    rounded: bool,
    groups: Vec<BillableGroup>,
    has_inferred_types: bool,
    is_private: bool,
    first_record: Option<UnixMs>,
}
encode!(BillableUsage as BillableUsageV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BillableGroup")]
struct BillableGroupV1 {
    period: Span,
    labels: Labels,
    payer: Option<String>,
    gpu_time: Millis,
    runs: Vec<(BilledRun, Millis)>,
}
encode!(BillableGroup as BillableGroupV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BilledRun")]
struct BilledRunV1 {
    id: RunId,
    job_id: JobId,
    cluster: String,
    name: Option<String>,
    user: Option<String>,
    partition: Option<String>,
    qos: Option<String>,
    start: UnixMs,
    end: Option<UnixMs>,
}
encode!(BilledRun as BilledRunV1);
