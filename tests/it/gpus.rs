//! `sgpu gpus`, from files and from NVML.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// True if `actual` has all that `expected` has.
fn covers(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => expected
            .iter()
            .all(|(key, value)| actual.get(key).is_some_and(|own| covers(own, value))),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| covers(a, b))
        }
        _ => actual == expected,
    }
}

#[test]
fn saved_output_of_every_generation_is_read_however_it_was_saved() {
    let node = Node::new("", "");
    let files = fs::read_dir(repo("tests/cases/smi")).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.extension().unwrap() != "json").collect();
    assert_eq!(files.len(), 11);
    for file in files {
        let expected: Value =
            serde_json::from_slice(&fs::read(file.with_extension("expected.json")).unwrap())
                .unwrap();
        let text = fs::read_to_string(&file).unwrap();
        let utf16 = "\u{feff}"
            .encode_utf16()
            .chain(text.trim_start_matches('\u{feff}').encode_utf16())
            .flat_map(u16::to_le_bytes)
            .collect();
        let pasted = format!(
            "Here is mine | as asked |\n\n$ nvidia-smi\n    {}\nThanks",
            text.replace('\n', "\r\n\r\n    ")
        );
        for bytes in [text.into_bytes(), utf16, pasted.into_bytes()] {
            fs::write(node.path("saved"), bytes).unwrap();
            let ran =
                node.sgpu(&["gpus", "--json", "--from", node.path("saved").to_str().unwrap()]);
            if expected["error"].is_string() {
                ran.fails(1, &["version mismatch"]);
            } else {
                assert_eq!(
                    ran.err.contains("GPU1"),
                    file.ends_with("r570-one-gpu-lost.txt"),
                    "{}",
                    ran.err
                );
                let actual = ran.json();
                assert!(covers(&actual, &expected), "{}: {actual:#}", file.display());
            }
        }
    }
}

#[test]
fn what_is_no_whole_table_is_never_taken_for_no_gpus() {
    let node = Node::new("", "");
    let read = |text: &str| {
        fs::write(node.path("saved"), text).unwrap();
        let output = node
            .command(&["gpus", "--json", "--from", "-"])
            .stdin(fs::File::open(node.path("saved")).unwrap())
            .output()
            .unwrap();
        Ran::from(output)
    };
    let [table, xml] = ["r535-mig.txt", "r580-schema-v13-mig.xml"]
        .map(|name| fs::read_to_string(repo("tests/cases/smi").join(name)).unwrap());
    read("").fails(1, &["no table"]);
    read("| 1 | 2 | 3 |\n").fails(1, &["no table"]);
    read(&xml[..xml.len() / 2]).fails(1, &["cut short"]);

    let cut = read(&table[..table.find("/usr/bin/julia").unwrap()]);
    says(&cut.err, &["processes is cut short"]);
    assert_eq!(each(&cut.json()["gpus"], "processes"), json!([null, null]));
    let twice = read(&table.repeat(2));
    says(&twice.err, &["2 tables"]);
    assert_eq!(
        each(&twice.json()["gpus"][0]["mig_instances"], "memory_used_mib"),
        json!([17434, 4114])
    );
}

#[test]
fn with_no_daemon_it_reads_nvml_and_a_hung_gpu_hangs_nothing() {
    let pid = std::process::id();
    let node = Node::new(
        &format!(
            "gpu 0 util=70 power=300 temp=60\nproc 0 {pid} mem=4000\ngpu 1-3\n\
             mig 3 0 gi=2 profile=3g.40gb graphics=50\nproc 3 {pid} mem=100 slot=0 type=mps\n\
             fault 1 hang=1\nfault 2 error=gpu_lost"
        ),
        "",
    );
    let ran = node.sgpu(&["gpus", "--json"]);
    says(&ran.err, &["GPU 1: its driver calls do not return", "GPU 2:"]);
    let gpus = ran.json()["gpus"].take();
    let expected = json!([
        {"index": 0, "utilization_percent": 70, "power_watts": 300, "temperature_celsius": 60,
         "fan_percent": null, "memory_used_mib": 4000,
            "processes": [{"pid": pid, "type": "C", "memory_mib": 4000, "job_id": null}]},
        {"index": 2, "lost": true, "utilization_percent": null},
        {"index": 3, "utilization_percent": null, "processes": [{"type": "M+C", "gpu_instance": 2}],
         "mig_instances": [{"gpu_instance": 2}]},
    ]);
    assert!(covers(&gpus, &expected) && gpus[0]["processes"][0]["user"].is_string(), "{gpus:#}");
    assert!(gpus[2]["mig_instances"][0]["utilization_percent"].is_number());

    node.script("fault all call=Init error=driver_not_loaded");
    node.sgpu(&["gpus"]).fails(1, &["driver is not loaded"]);
}
