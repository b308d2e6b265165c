//! `sgpu demand`, on imported and on recorded runs.

use std::fs;

use serde_json::{Value, json};

use crate::import::js1;
use crate::support::*;

const DAY: &str = "-S 2026-03-02 -E 2026-03-03";

/// Job 1 has 2 of its 8 hours in the day, and would fit 1g.10gb. Job 2 needs a whole card, job 3
/// was not measured, and job 4 has no Submit.
fn imported() -> Node {
    let on_80_gib = |percent: u32, gib: u64| {
        js1(json!({"nodes": {"a": {
            "gpu_utilization": {"0": percent},
            "gpu_used_memory": {"0": gib << 30},
            "gpu_total_memory": {"0": 80_u64 << 30},
        }}}))
    };
    let [light, heavy] = [on_80_gib(10, 8), on_80_gib(90, 70)];
    let dump = format!(
        "JobID|User|Partition|State|Submit|Start|End|NodeList|AllocTRES|AdminComment
1|ann|gpu|COMPLETED|2026-03-01T10:00:00|2026-03-01T18:00:00|2026-03-02T02:00:00|a|\
    gres/gpu=1,gres/gpu:h100=1|{light}
2|bo|gpu|COMPLETED|2026-03-02T01:00:00|2026-03-02T04:00:00|2026-03-02T10:00:00|a|\
    gres/gpu=1,gres/gpu:h100=1|{heavy}
3|bo|gpu|COMPLETED|2026-03-02T11:00:00|2026-03-02T11:01:00|2026-03-02T12:01:00|a|\
    gres/gpu=1,gres/gpu:h100=1|
4|ann|=1+1|COMPLETED|Unknown|2026-03-02T11:00:00|2026-03-02T12:00:00|b|gres/gpu=4,gres/gpu:l4=4|
"
    );
    let node = Node::new("", "");
    fs::write(node.path("dump"), dump).unwrap();
    let mut import = node.command(&["import", "sacct", "--db"]);
    succeed(import.arg(node.path("db")).arg(node.path("dump")));
    node
}

fn from_file(node: &Node, arguments: &str) -> Ran {
    let arguments: Vec<&str> = arguments.split(' ').collect();
    run(node.command(&arguments).arg("--db").arg(node.path("db")))
}

#[test]
fn imported_runs_give_waits_and_fits_but_no_fullness_and_no_reasons() {
    let node = imported();
    let demand = from_file(&node, &format!("demand {DAY} --json")).json();
    let report = from_file(&node, &format!("report {DAY} --by type --json")).json();
    let types = &demand["types"];
    for key in ["type", "gpu_seconds", "utilization_percent"] {
        assert_eq!(each(types, key), each(&report["groups"], key), "{key}");
    }
    assert_eq!(each(types, "type"), json!(["h100", "l4"]));
    assert_eq!(each(types, "gpu_seconds"), json!([9 * 3600, 4 * 3600]));
    assert_eq!(each(types, "full_percent"), json!([null, null]));
    assert_eq!(each(types, "median_wait_seconds"), json!([3 * 3600, null]));
    assert_eq!(each(types, "fit_unknown_gpu_seconds"), json!([3600, 4 * 3600]));
    assert_eq!(each(&demand["waits"], "runs"), json!([2, 1]));
    assert_eq!(demand["reasons"], Value::Null);
    assert_eq!(demand["reasons_coverage"]["waiting_seen_percent"], 0);

    let fit = &demand["fits"][0];
    assert_eq!(
        [&fit["size"], &fit["fits_gpu_seconds"], &fit["fits_percent"]],
        [&json!("1g.10gb"), &json!(2 * 3600), &json!(25)]
    );
    let stricter = from_file(&node, &format!("demand {DAY} --margin 21 --json")).json();
    assert_eq!(stricter["fits"][0]["fits_gpu_seconds"], 0);

    says(
        &from_file(&node, &format!("demand {DAY} --table waits --csv")).ok().out,
        &["type,partition,size,runs,", "l4,'=1+1,3-4,1,14400,,,,14400"],
    );
    let text = from_file(&node, "demand --month 2026-03").ok().out.replace('\n', " ");
    says(&text, &["FULL is unknown for the time of imported runs", "reasons are unknown"]);
    says(&text, &["was measured: 93% for h100.", "The records begin at 2026-03-01 18:00."]);
    assert_eq!(types[1]["measured_percent"], 0);
    let default_start = |view: &str| from_file(&node, view).json()["from"].take();
    assert_eq!(default_start("demand --json"), default_start("report --json"));
    says(&from_file(&node, &format!("demand {DAY} -p gup")).ok().err, &["gup", "gpu"]);
    says(&from_file(&node, "demand -S 2020-01-01 -E 2020-02-01").ok().err, &["--since 2026-03-01"]);
}

#[test]
fn wrong_flags_exit_with_2() {
    let node = Node::new("", "");
    for (arguments, word) in [
        (&["demand", "--margin", "95"][..], "from 0 to 90"),
        (&["demand", "--margin", "a fifth"], "such as 20"),
        (&["demand", "--table", "mig"], "fits"),
        (&["demand", "--week", "--month"], "cannot be used with"),
    ] {
        node.sgpu(arguments).fails(2, &[word]);
    }
}
