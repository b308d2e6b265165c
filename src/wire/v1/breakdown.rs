//! GPU time by group and period, and the names that the records have.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::accounts::AccountDepth;
use crate::model::breakdown::{Breakdown, BreakdownQuery, BreakdownRow, Dimension, Labels, Period};
use crate::model::names::{NamesQuery, RecordedNames};
use crate::model::query::Scope;
use crate::model::report::GroupKey;
use crate::model::{Capacity, Millis, Span, UnixMs, Usage};

#[derive(Serialize, Deserialize)]
#[serde(remote = "BreakdownQuery", default = "BreakdownQuery::default")]
struct BreakdownQueryV1 {
    window: Span,
    scope: Scope,
    qos: Vec<String>,
    by: Vec<Dimension>,
    cuts: Vec<UnixMs>,
    roll_up: Option<AccountDepth>,
}
encode!(BreakdownQuery as BreakdownQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Breakdown")]
struct BreakdownV1 {
    window: Span,
    rounded: bool,
    periods: Vec<Period>,
    rows: Vec<BreakdownRow>,
    inferred_type: Millis,
    first_record: Option<UnixMs>,
}
encode!(Breakdown as BreakdownV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Period")]
struct PeriodV1 {
    span: Span,
    capacity: Option<Capacity>,
}
encode!(Period as PeriodV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BreakdownRow")]
struct BreakdownRowV1 {
    period: Span,
    labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rolled_up_account: Option<String>,
    usage: Usage,
}
encode!(BreakdownRow as BreakdownRowV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Labels", default = "Labels::default")]
struct LabelsV1 {
    #[serde(skip_serializing_if = "is_unknown")]
    user: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    account: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    partition: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    qos: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    gpu_type: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    model: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    node: GroupKey,
    #[serde(skip_serializing_if = "is_unknown")]
    cluster: GroupKey,
}
encode!(Labels as LabelsV1);

fn is_unknown(key: &GroupKey) -> bool {
    *key == GroupKey::Unknown
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "NamesQuery", default = "NamesQuery::default")]
struct NamesQueryV1 {
    nodes: Vec<String>,
    qos: Vec<String>,
}
encode!(NamesQuery as NamesQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RecordedNames")]
struct RecordedNamesV1 {
    users: BTreeSet<String>,
    uids: BTreeSet<String>,
    accounts: BTreeSet<String>,
    parents_without_jobs: BTreeSet<String>,
    qos: BTreeSet<String>,
    partitions: BTreeSet<String>,
    types: BTreeSet<String>,
    nodes: BTreeSet<String>,
    clusters: BTreeSet<String>,
    is_private: bool,
}
encode!(RecordedNames as RecordedNamesV1);
