//! Checks that this release still reads and writes the messages of the first release.

use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Retirement, routes};
use crate::model::action::PolicyAction;
use crate::model::import::{Import, Imported};
use crate::model::query::*;
use crate::model::replication::{Ack, Batch, BatchVersion, ReplicatedRow};
use crate::model::report::{ReportData, UsageTotals};
use crate::model::*;

fn released_exchanges() -> Vec<Value> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/messages-1");
    let records = std::fs::File::open(format!("{folder}/records.jsonl.gz")).unwrap();
    let mut text = String::new();
    flate2::read::GzDecoder::new(records).read_to_string(&mut text).unwrap();
    for name in ["queries.jsonl", "live.jsonl"] {
        text += &std::fs::read_to_string(format!("{folder}/{name}")).unwrap();
    }
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn released_rows() -> Vec<Value> {
    let exchanges = released_exchanges();
    let rows =
        exchanges.iter().filter_map(|exchange| exchange["request"]["changes"]["rows"].as_array());
    rows.flatten().cloned().collect()
}

/// Objects may have gained fields, and a list of sums may have gained sums.
fn assert_keeps(current: &Value, released: &Value, path: &str) {
    const FIRST_RELEASED_SUMS: usize = 21;
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            for (key, field) in released {
                let path = format!("{path}.{key}");
                assert_keeps(current.get(key).expect(&path), field, &path);
            }
        }
        (Value::Array(current), Value::Array(released))
            if current.len() == released.len()
                || [released.len(), current.len()] == [FIRST_RELEASED_SUMS, Usage::FIELDS] =>
        {
            for (current, released) in current.iter().zip(released) {
                assert_keeps(current, released, path);
            }
        }
        _ => assert_eq!(current, released, "{path}"),
    }
}

fn read<T: DeserializeOwned>(message: &Value) -> serde_json::Result<T> {
    serde_json::from_str(&message.to_string())
}

fn assert_round_trip<T: Serialize + DeserializeOwned>(message: &Value) {
    let written = serde_json::to_string(&read::<T>(message).unwrap()).unwrap();
    assert_keeps(&serde_json::from_str(&written).unwrap(), message, std::any::type_name::<T>());
}

#[test]
fn every_released_message_is_read_and_written_with_all_its_fields() {
    type Check = fn(&Value);
    macro_rules! route {
        ($path:ident, $request:ty, $response:ty) => {
            (
                routes::$path,
                assert_round_trip::<$request> as Check,
                assert_round_trip::<$response> as Check,
            )
        };
    }
    let exchanges = released_exchanges();
    for (path, check_request, check_response) in [
        route!(RUNS, RunFilter, Reply<Vec<Run>>),
        route!(JOB, JobQuery, Reply<Vec<JobRun>>),
        route!(TOTALS, TotalsQuery, Reply<UsageTotals>),
        route!(REPORT, ReportQuery, Reply<ReportData>),
        route!(LIVE, LiveQuery, Reply<Live>),
        route!(GPUS, GpusQuery, Reply<Vec<NodeReport>>),
        route!(CONTAINERS, ContainersQuery, Reply<Vec<(String, Container)>>),
        route!(TIMELINES, TimelineQuery, Reply<Vec<Timeline>>),
        route!(ACTIONS, ActionsQuery, Reply<Vec<PolicyAction>>),
        route!(REPLAY, ReplayQuery, Reply<Vec<PolicyAction>>),
        route!(PUSH, Batch, Ack),
        route!(IMPORT, Vec<Import>, Imported),
        route!(RELEASE, bool, ()),
        route!(RETIRE, Retirement, ()),
    ] {
        let of_route: Vec<&Value> =
            exchanges.iter().filter(|exchange| exchange["route"] == path).collect();
        assert!(!of_route.is_empty(), "{path}");
        for exchange in of_route {
            check_request(&exchange["request"]);
            check_response(&exchange["response"]);
            if path == routes::PUSH {
                assert_round_trip::<NodeStatus>(&exchange["request"]["status"]);
                let batch: Batch = read(&exchange["request"]).unwrap();
                assert_eq!(batch.version, BatchVersion::FIRST);
            }
        }
    }
    released_rows().iter().for_each(assert_round_trip::<ReplicatedRow>);
}

#[test]
fn a_row_with_an_unknown_sum_is_refused_so_that_it_is_kept_whole() {
    let rows = released_rows();
    for pointer in ["/record/booked/0/1", "/quarter/held/0/usage", "/quarter/outside/0/2"] {
        let mut row = rows.iter().find(|row| row.pointer(pointer).is_some()).unwrap().clone();
        let sums = row.pointer_mut(pointer).unwrap().as_array_mut().unwrap();
        sums.resize(Usage::FIELDS + 2, json!(0));
        assert!(read::<ReplicatedRow>(&row).is_ok(), "{pointer}");

        row.pointer_mut(pointer).unwrap()[Usage::FIELDS] = json!(5);
        let error = read::<ReplicatedRow>(&row).unwrap_err();
        assert!(error.to_string().contains("upgrade the collector"), "{pointer}");
    }
}

#[test]
fn a_timeline_may_have_fewer_or_more_metrics_than_this_release_knows() {
    let exchanges = released_exchanges();
    let exchange =
        exchanges.iter().find(|exchange| exchange["route"] == routes::TIMELINES).unwrap();
    let mut message = exchange["response"]["answer"][0].clone();
    let slowdown = |message: &Value| {
        read::<Timeline>(message).unwrap().steps[0].means[Metric::HardwareSlowdown]
    };
    assert_eq!(slowdown(&message), None);

    message["later_metrics"] = json!([vec![12.5; 30]]);
    assert_eq!(slowdown(&message), Some(12.5));
}
