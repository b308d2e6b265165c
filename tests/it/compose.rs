//! Tests `sgpu compose`: the example cases, the output formats, and a host with GPUs.

mod faults;
mod loading;
mod rules;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

type Files<'a> = &'a [(&'a str, &'a str)];

const VLLM: &str = "image: 'vllm/vllm-openai:v0.11.0'";

/// A machine with no GPU, and these files in its folder.
fn project(files: Files) -> Node {
    let node = Node::new("", "");
    write(&node, files, |text| text.into());
    node
}

fn write(node: &Node, files: Files, save: fn(&str) -> Vec<u8>) {
    for (name, text) in files {
        fs::create_dir_all(node.path(name).parent().unwrap()).unwrap();
        fs::write(node.path(name), save(text)).unwrap();
    }
}

fn compose_in(node: &Node, folder: &Path, arguments: &str) -> Ran {
    run(node.command(&["compose"]).args(arguments.split_whitespace()).current_dir(folder))
}

fn compose(node: &Node, arguments: &str) -> Ran {
    compose_in(node, &node.path(""), arguments)
}

/// Writes a file of vLLM services. Each has a name, its GPUs, and its share with any further flags.
fn servers(services: &[(&str, &str, &str)]) -> String {
    let service = |(name, gpus, share): &(&str, &str, &str)| {
        format!(
            "  {name}: {{{VLLM}, gpus: [device_ids: ['{gpus}']], \
             command: --gpu-memory-utilization {share}}}\n"
        )
    };
    format!("services:\n{}", services.iter().map(service).collect::<String>())
}

/// Summarises a plan in one line, such as `0: a 0.5, b 0.2; 1: b 0.2`.
pub fn shares(plan: &Value) -> String {
    let gpu = |gpu: &Value| {
        let share = |service: &Value| {
            let fraction =
                service["fraction"].as_f64().map_or("?".to_owned(), |share| share.to_string());
            format!("{} {fraction}", service["name"].as_str().unwrap())
        };
        let services: Vec<String> = gpu["services"].as_array().unwrap().iter().map(share).collect();
        format!("{}: {}", gpu["id"].as_str().unwrap(), services.join(", "))
    };
    plan["gpus"].as_array().unwrap().iter().map(gpu).collect::<Vec<String>>().join("; ")
}

/// Each case's folder, its flags and its expected answer.
fn cases() -> Vec<(PathBuf, String, Value)> {
    let case = |entry: std::io::Result<fs::DirEntry>| {
        let folder = entry.unwrap().path();
        let expected: Value =
            serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let host = expected["host_gpus"].as_u64().map(|count| format!("--host-gpus {count}"));
        (folder, host.unwrap_or_default(), expected)
    };
    let cases: Vec<_> = fs::read_dir(repo("tests/cases/compose")).unwrap().map(case).collect();
    assert_eq!(cases.len(), 14);
    cases
}

#[test]
fn every_example_case_gives_its_expected_plan() {
    let node = project(&[]);
    for (folder, flags, expected) in cases() {
        let ran = compose_in(&node, &folder, &format!("--json {flags}"));
        if expected["error"].is_string() {
            ran.fails(
                1,
                &["compose.yaml, line 6, service chat:", "selects no GPU", "one GPU, numbered 0"],
            );
            assert_eq!(ran.out, "");
            continue;
        }
        let is_warned = expected["warning"].is_string();
        assert_eq!(ran.err.contains("write 0.85"), is_warned, "{folder:?}: {}", ran.err);
        let plan = ran.json();
        let totals = |plan: &Value| -> Vec<(f64, Value)> {
            let gpus = plan["gpus"].as_array().unwrap().iter();
            gpus.map(|gpu| (number(&gpu["total_fraction"]), gpu["status"].clone())).collect()
        };
        assert_eq!(
            (shares(&plan), totals(&plan)),
            (shares(&expected), totals(&expected)),
            "{folder:?}"
        );

        let is_over = totals(&expected).iter().any(|(_, status)| status == "over");
        let check = compose_in(&node, &folder, &format!("--check {flags}"));
        assert_eq!(check.code, Some((is_over || is_warned).into()), "{folder:?}: {}", check.err);
    }
}

#[test]
fn the_table_has_bars_totals_an_alert_and_a_proposal() {
    let file = servers(&[("chat", "0", "0.7"), ("embed", "0", "0.305"), ("guard", "1", "0.5")]);
    let expected = "\
GPU   TOTAL    LEFT  STATUS
0    100.5%   -0.5%  OVER    ####################!
1       50%     50%  LOW     ##########..........

Services:
GPU  NAME   SERVER  SHARE
0    chat   vLLM      70%
0    embed  vLLM    30.5%
1    guard  vLLM      50%

3 services on 2 GPUs: 1 OVER, 0 HIGH, 0 OK, 1 LOW. Mean promised: 75%

ALERT: GPU 0 is over-allocated by 0.5%.
It all fits if these get other device_ids, and no CUDA_VISIBLE_DEVICES:
  embed: [\"1\"] (now on GPU 0)
";
    assert_eq!(compose(&project(&[("compose.yaml", &file)]), "").ok().out, expected);
}

#[test]
fn a_placement_is_proposed_only_where_it_is_known_to_fit() {
    let over = servers(&[("a", "0", "0.7"), ("b", "0", "0.6"), ("c", "1", "0.5")]);
    let with_trainer = format!("{over}  trainer: {{image: x, gpus: [device_ids: ['2']]}}");
    let pair = servers(&[("a", "0,1", "0.6 -tp 2"), ("b", "1", "0.5"), ("c", "1", "0.5")]);
    let none = json!({"fits": false, "moves": []});
    let moving = |service: &str, from: &[&str], to: &[&str]| {
        let one_move = json!({"service": service, "from": from, "to": to});
        json!({"fits": true, "moves": [one_move]})
    };
    for (file, flags, expected) in [
        (&over, "", none.clone()),
        (&over, "--host-gpus 3", moving("b", &["0"], &["2"])),
        (&with_trainer, "--host-gpus 3", none.clone()),
        (&with_trainer, "--host-gpus 4", moving("b", &["0"], &["3"])),
        (&pair, "--host-gpus 3", moving("a", &["0", "1"], &["0", "2"])),
        (&servers(&[("a", "0", "1")]), "", Value::Null),
    ] {
        let plan = compose(&project(&[("compose.yaml", file)]), &format!("--json {flags}")).json();
        assert_eq!(plan["proposal"], expected, "{flags}\n{file}");
    }
    says(
        &compose(&project(&[("compose.yaml", &over)]), "").out,
        &["No placement fits", "--host-gpus"],
    );
}

#[test]
fn a_gpu_host_resolves_ids_and_shows_what_is_measured() {
    let node = Node::new(
        "gpu 0 mem_total=40960 mem=1000\ngpu 1 uuid=GPU-aaaa1111 mem_total=81920 mem=30000\n\
         gpu 2\nmig 2 0 gi=5 uuid=MIG-bbbb2222 mem_total=10240",
        "",
    );
    let file =
        servers(&[("a", "GPU-aaaa1111", "0.75"), ("b", "1", "0.5"), ("c", "MIG-bbbb2222", "0.5")]);
    write(
        &node,
        &[("compose.yaml", &file), ("far.yaml", &servers(&[("a", "3", "0.5")]))],
        |text| text.into(),
    );
    let check = |plan: Value| {
        assert_eq!(shares(&plan), "1: a 0.75, b 0.5; 2:0: c 0.5");
        assert_eq!(each(&plan["gpus"], "promised_mib"), json!([102_400, 5120]));
        assert_eq!(plan["gpus"][0]["memory_used_mib"], 30000);
        // GPU 0 is too small for either service, and GPU 2 is split into MIG instances.
        assert_eq!((&plan["host_gpus"], &plan["proposal"]["fits"]), (&json!(3), &json!(false)));
    };
    check(compose(&node, "--json").json());
    let table = compose(&node, "").out;
    says(
        &table,
        &[
            "PROMISED",
            "MEASURED",
            "100G",
            "29.3G",
            "80.0G",
            "by 25% (20.0G)",
            "#!",
            "a smaller card",
        ],
    );
    assert!(table.lines().all(|line| line.chars().count() <= 80), "{table}");
    compose(&node, "far.yaml").fails(1, &["service a", "the host has 3 GPUs", "--host-gpus"]);
    let elsewhere = compose(&node, "far.yaml --host-gpus 4 --json").json();
    assert_eq!(each(&elsewhere["gpus"], "memory_used_mib"), json!([null]));

    let _daemon = node.start();
    // This command has no NVML, so its readings can only come from the daemon.
    let plan = wait_for("the daemon's reading", || {
        let mut command = node.command(&["compose", "--json"]);
        command.env_remove("NVML_STANDIN_STATE").env_remove("LD_LIBRARY_PATH");
        Some(run(command.current_dir(node.path(""))).json())
            .filter(|plan| plan["gpus"][0]["memory_used_mib"] == 30000)
    });
    check(plan);
}

#[test]
fn an_unknown_share_is_not_shown_as_zero() {
    let unknown =
        "  s: {image: lmsysorg/sglang, gpus: all, command: python -m sglang.launch_server}";
    let node = project(&[("compose.yaml", &(servers(&[("a", "0", "0.4")]) + unknown))]);
    let plan = compose(&node, "--json").json();
    let fields = ["total_fraction", "remaining_fraction", "status", "known_fraction"];
    assert_eq!(json!(fields.map(|key| &plan["gpus"][0][key])), json!([null, null, null, 0.4]));
    assert_eq!(plan["total"]["mean_fraction"], Value::Null);
    says(&compose(&node, "").out, &[">40%", "########????????????"]);
}

#[test]
fn a_service_name_is_escaped_in_every_format() {
    let node = project(&[("compose.yaml", &servers(&[(r#""=1|\e[2J""#, "0", "50")]))]);
    for (flag, shown) in [
        ("", r"=1|\u{1b}[2J"),
        ("--csv", r"0,'=1|\u{1b}[2J,vLLM,1,0.5,"),
        ("-P", r"0|=1\u{7c}\u{1b}[2J|vLLM|"),
    ] {
        let ran = compose(&node, flag).ok();
        says(&ran.out, &[shown]);
        assert!(!(ran.out + &ran.err).contains('\x1b'));
    }
}
