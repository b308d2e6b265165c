//! Sums of GPU time, and the data of a report.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::encode;
use crate::model::breakdown::BreakdownRow;
use crate::model::health::Problem;
use crate::model::query::GroupBy;
use crate::model::report::{
    BillableTime, Chart, ChartUsage, FaultyGpu, Group, GroupKey, MemoryBand, Overview, ReportData,
    UsageTotals, Waits,
};
use crate::model::{
    Capacity, Device, DeviceId, JobId, Mib, Millis, RawJobId, Run, SeriesKey, Span, UnixMs, Usage,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReportData")]
struct ReportDataV1 {
    #[serde(rename = "books")]
    totals: UsageTotals,
    before: Option<UsageTotals>,
    #[serde(rename = "splits")]
    other_groupings: Vec<(GroupBy, Vec<Group>)>,
    #[serde(rename = "waste")]
    most_idle_runs: Vec<Run>,
    waits: Vec<Waits>,
    memory: Vec<MemoryBand>,
    #[serde(rename = "sick")]
    faulty_gpus: Vec<FaultyGpu>,
    chart: Option<Chart>,
    #[serde(default)]
    overview: Option<Overview>,
    #[serde(default)]
    billable: Option<BillableTime>,
}
encode!(ReportData as ReportDataV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Overview")]
struct OverviewV1 {
    earlier: Vec<UsageTotals>,
    accounts_before: Option<Vec<Group>>,
    problems: Vec<Problem>,
    unavailable_by_node: Vec<(String, Millis)>,
    unrecorded: Vec<Span>,
}
encode!(Overview as OverviewV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BillableTime")]
struct BillableTimeV1 {
    periods: Vec<Vec<BreakdownRow>>,
    by_node: Option<Vec<BreakdownRow>>,
}
encode!(BillableTime as BillableTimeV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Waits")]
struct WaitsV1 {
    partition: Option<String>,
    runs: u32,
    median: Millis,
    #[serde(rename = "ninth_decile")]
    p90: Millis,
    longest: Millis,
}
encode!(Waits as WaitsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "MemoryBand")]
struct MemoryBandV1 {
    up_to: Option<Mib>,
    runs: u32,
    #[serde(rename = "of")]
    total_runs: u32,
}
encode!(MemoryBand as MemoryBandV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "FaultyGpu")]
struct FaultyGpuV1 {
    node: String,
    device: Device,
    xids: Vec<u32>,
    ecc_corrected: i64,
    ecc_uncorrected: i64,
    #[serde(default)]
    was_lost: bool,
    jobs: Vec<JobId>,
}
encode!(FaultyGpu as FaultyGpuV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Chart")]
struct ChartV1 {
    steps: Vec<(Span, ChartUsage)>,
    map: Vec<(String, Vec<ChartUsage>)>,
}
encode!(Chart as ChartV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ChartUsage")]
struct ChartUsageV1 {
    allocated: Millis,
    measured: Millis,
    busy: Millis,
}
encode!(ChartUsage as ChartUsageV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "GroupKey")]
enum GroupKeyV1 {
    Named(String),
    Unknown,
    Others,
}
encode!(GroupKey as GroupKeyV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Group")]
struct GroupV1 {
    key: GroupKey,
    usage: Usage,
}
encode!(Group as GroupV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "UsageTotals")]
struct UsageTotalsV1 {
    window: Span,
    rounded: bool,
    usage: Usage,
    capacity: Option<Capacity>,
    groups: Vec<Group>,
    outside: Vec<Group>,
    nodes: Vec<String>,
    first_record: Option<UnixMs>,
}
encode!(UsageTotals as UsageTotalsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Capacity")]
struct CapacityV1 {
    total: Millis,
    unavailable: Millis,
    outside: Millis,
}
encode!(Capacity as CapacityV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SeriesKey")]
struct SeriesKeyV1 {
    device: DeviceId,
    job: Option<RawJobId>,
}
encode!(SeriesKey as SeriesKeyV1);

/// A list of numbers, in the order of [`Usage::sums_mut`]. A later release may lengthen it.
struct UsageV1;
encode!(Usage as UsageV1);

impl UsageV1 {
    fn serialize<S: Serializer>(usage: &Usage, out: S) -> Result<S::Ok, S::Error> {
        Vec::from(*usage).serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Usage, D::Error> {
        Vec::<i64>::deserialize(input).map(Usage::from)
    }
}
