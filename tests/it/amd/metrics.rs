//! `/metrics`, the job map and `sgpu stream`, on a node with AMD cards or with both makes.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::metrics::{scrape, values};
use crate::support::*;

const METRICS: &str = "[sampling]\ninterval = '1s'\n[metrics]\nlisten = '127.0.0.1:0'";

fn scrape_when(daemon: &Service, what: &str, test: impl Fn(&str) -> bool) -> String {
    wait_for(what, || Some(scrape(daemon)).filter(|text| test(text)))
}

fn are_near(values: &[f64], expected: &[f64], tolerance: f64) -> bool {
    values.len() == expected.len()
        && values.iter().zip(expected).all(|(value, wanted)| (value - wanted).abs() <= tolerance)
}

fn stream_once(node: &Node) -> Value {
    let ran = node.sgpu(&["stream", "--count", "1"]).ok();
    assert_no_word_of_nvidia(&ran.err);
    ran.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

#[test]
fn amd_cards_have_the_names_of_amds_exporter_and_what_is_unknown_is_absent() {
    let node = Node::amd(
        "gpu 0 util=60 mem_util=25 mem=3000 power=400 temp=70 ecc_corrected=3 ecc_uncorrected=1\n\
         gpu 1 partition=dpx power=300\npart 1 1 util=80 mem=500\nproc 1 1 slot=1 mem=700\n\
         gpu 2 model=radeon power=20\ngpu 3 model=radeon suspended=1",
        &format!("private_data = false\n{METRICS}"),
    );
    let daemon = node.start();
    node.hook("prolog", 7, "0");
    let text = scrape_when(&daemon, "the job and the counters' means", |text| {
        let job = r#"job_id="7",job_user="alice",job_partition="main""#;
        are_near(&values(text, "amd_gpu_gfx_activity", ""), &[60.0, 0.0, 80.0, 0.0, 0.0], 1.0)
            && are_near(&values(text, "amd_gpu_umc_activity", job), &[25.0], 1.0)
    });

    assert_no_word_of_nvidia(&text);
    assert!(!text.contains("DCGM"), "{text}");
    says(&text, &[r#"hostname=""#, r#"cluster_name="lab""#, r#"hpc_job="7",namespace="vision""#]);
    for (name, label, expected) in [
        // The partitioned card counts once, and the power of the sleeping one is unknown.
        ("amd_gpu_power_usage", "", &[400.0, 300.0, 20.0][..]),
        ("amd_gpu_junction_temperature", "", &[70.0, 35.0, 35.0]),
        ("amd_gpu_used_vram", r#"gpu_id="0""#, &[3000.0]),
        ("amd_gpu_free_vram", r#"gpu_id="0""#, &[196_592.0 - 3000.0]),
        ("amd_gpu_total_vram", r#"gpu_id="1""#, &[196_592.0 / 2.0; 2]),
        ("amd_gpu_used_vram", r#"gpu_partition_id="1",gpu_compute_partition_type="dpx""#, &[700.0]),
        ("amd_gpu_umc_activity", r#"gpu_id="1""#, &[]),
        ("amd_gpu_gfx_activity", "pod=", &[]),
        // A Radeon has no error counts, and no counters for energy or throttling.
        ("amd_gpu_ecc_correct_total", "", &[3.0, 0.0]),
        ("amd_gpu_ecc_uncorrect_total", "", &[1.0, 0.0]),
        ("amd_gpu_energy_consumed", r#"gpu_id="2""#, &[]),
        ("sgpu_gpu_throttled_seconds_total", r#"cause="heat""#, &[0.0, 0.0]),
        ("sgpu_gpu_share", "", &[1.0, 0.5, 0.5, 1.0, 1.0]),
        ("sgpu_gpu_held", "", &[1.0, 0.0, 0.0, 0.0, 0.0]),
        ("sgpu_gpus", "", &[4.0]),
    ] {
        assert_eq!(values(&text, name, label), expected, "{name} {label}\n{text}");
    }

    // The counter grows by 400 J each second, which shows that its unit is the microjoule.
    let joules = |text: &str| values(text, "amd_gpu_energy_consumed", r#"gpu_id="0""#)[0] / 1e6;
    let (started, before) = (now(), joules(&scrape(&daemon)));
    let later = scrape_when(&daemon, "10 s of energy", |text| joules(text) - before >= 4000.0);
    let watts = (joules(&later) - before) / (now() - started);
    assert!((200.0..800.0).contains(&watts), "{watts}");
}

#[test]
fn private_jobs_are_not_named_by_amds_labels_either() {
    let node = Node::amd("gpu 0", &format!("private_data = true\n{METRICS}"));
    let daemon = node.start();
    node.hook("prolog", 7, "0");
    let text = scrape_when(&daemon, "the job", |text| values(text, "sgpu_gpu_held", "") == [1.0]);
    for word in ["job_id", "job_user", "job_partition", "hpc_job", "namespace", "alice"] {
        assert!(!text.contains(word), "{word} is in:\n{text}");
    }
}

#[test]
fn the_metrics_show_how_well_an_amd_cards_sources_agree() {
    let node = Node::amd("gpu 0-3 util=100 power=600\ngpu 1 gauge=20\ngpu 2 busy_scale=0", METRICS);
    let daemon = node.start();
    // A counter that has always been 0 counts as missing, so this one stops after it has grown.
    node.script_amd("gpu 3 energy_stuck=1");
    let wrong = |text: &str, source: &str| {
        values(text, "sgpu_gpu_source_wrong", &format!("source=\"{source}\""))
    };
    let text = scrape_when(&daemon, "the verdicts", |text| {
        let differences =
            values(text, "sgpu_gpu_utilization_difference_percent", r#"witness="gauge""#);
        wrong(text, "gauge") == [0.0, 1.0, 0.0, 0.0]
            && wrong(text, "busy_counter") == [0.0, 0.0, 1.0, 0.0]
            && wrong(text, "energy_counter") == [0.0, 0.0, 0.0, 1.0]
            && are_near(&differences, &[0.0, 80.0, 0.0], 3.0)
            && are_near(
                &values(text, "sgpu_gpu_energy_agreement_ratio", r#"gpu="0""#),
                &[1.0],
                0.05,
            )
    });
    assert!(wrong(&text, "ring").is_empty() && wrong(&text, "gpm").is_empty(), "{text}");
}

/// Installs a `dcgmi` that notes how it was called, and gives activity to the card `GPU-aa`.
fn install_dcgmi(node: &Node) {
    let script = "#!/bin/sh\necho \"$*\" >>\"$0.calls\"\n\
        while echo 'GPU 0  0.900  0.600  0.300  0.100  GPU-aa'; do /bin/sleep 1; done\n";
    fs::write(node.path("draft"), script).unwrap();
    succeed(Command::new("install").arg(node.path("draft")).arg(node.path("dcgmi")));
}

#[test]
fn on_a_node_with_both_makes_dcgm_is_only_about_the_nvidia_cards() {
    let node = Node::both_makes(
        "gpu 0 uuid=GPU-aa arch=ampere gpm=0 power=100",
        "gpu 0-1 power=300\ngpu 1 partition=dpx",
        "",
    );
    install_dcgmi(&node);
    node.configure(&format!(
        "private_data = false\n[dcgm]\nhost = 'localhost'\n\
         [slurm]\ngpu_map = ['/dev/nvidia0', '/dev/dri/renderD128']\n{METRICS}\njob_map_dir = {:?}",
        node.path("map")
    ));
    let daemon = node.start();
    node.hook("prolog", 7, "0,1");
    let text = scrape_when(&daemon, "the job and DCGM's figures", |text| {
        values(text, "sgpu_gpu_held", "") == [1.0, 1.0, 0.0, 0.0]
            && values(text, "DCGM_FI_PROF_SM_ACTIVE", "") == [0.6]
    });
    assert_eq!(values(&text, "DCGM_FI_DEV_POWER_USAGE", ""), [100.0]);
    assert_eq!(values(&text, "amd_gpu_power_usage", ""), [300.0; 2]);
    assert_eq!(values(&text, "sgpu_gpu_source_wrong", "source=\"ring\""), [0.0]);
    assert_eq!(values(&text, "sgpu_gpu_source_wrong", "source=\"busy_counter\""), [0.0; 2]);

    wait_until("the map", || node.path("map/0").exists());
    assert!(!node.path("map/1").exists());
    // The partitions are no reason to look for MIG instances.
    assert_eq!(
        fs::read_to_string(node.path("dcgmi.calls")).unwrap(),
        "dmon -e 1001,1002,1004,1005,54 -d 1000 --host localhost\n"
    );
}

#[test]
fn a_node_with_only_amd_cards_ignores_the_clusters_dcgm_setting() {
    let node = Node::amd("gpu 0 util=50", "[dcgm]\nhost = 'localhost'");
    install_dcgmi(&node);
    let daemon = node.start();
    node.hold(1, "0", 2.0);
    assert!(!node.path("dcgmi.calls").exists());
    assert!(!daemon.log().contains("DCGM"), "{}", daemon.log());
}

#[test]
fn the_stream_has_the_same_fields_for_amd_cards_with_or_without_a_daemon() {
    let node = Node::amd("gpu 0 util=70 power=250 mem=3000 temp=61", "private_data = false");
    let alone = stream_once(&node);
    assert_no_word_of_nvidia(&alone.to_string());
    let _daemon = node.start();
    node.hook("prolog", 5, "0");
    let with_job =
        wait_for("the job", || Some(stream_once(&node)).filter(|lines| lines[0]["job_id"] == "5"));
    for lines in [alone, with_job] {
        near(&lines[0]["gpu_utilization"], 70.0, 1.0);
        for (key, expected) in [
            ("vendor", json!("amd")),
            ("power_usage", json!(250.0)),
            ("fb_used", json!(3000)),
            ("gpu_temp", json!(61)),
            ("xid_errors", Value::Null),
            ("sm_active", Value::Null),
        ] {
            assert_eq!(each(&lines, key), json!([expected]), "{key}");
        }
    }
    let help = node.sgpu(&["stream", "--help"]).ok().out;
    assert!(!help.contains("DCGM"), "{help}");
}

#[test]
fn the_stream_lists_both_makes_and_each_partition() {
    let node = Node::both_makes(
        "gpu 0 util=30 power=100",
        "gpu 0 partition=dpx power=300\npart 0 1 util=80",
        "",
    );
    let lines = stream_once(&node);
    for (key, expected) in [
        ("vendor", json!(["nvidia", "amd", "amd", "amd"])),
        ("gpu", json!([0, 1, 1, 1])),
        ("gpu_instance", json!([null, null, 0, 1])),
        ("power_usage", json!([100.0, 300.0, null, null])),
    ] {
        assert_eq!(each(&lines, key), expected, "{key}");
    }
    assert!(lines[1]["gpu_utilization"].is_null());
    for (line, percent) in [(0, 30.0), (2, 0.0), (3, 80.0)] {
        near(&lines[line]["gpu_utilization"], percent, 2.0);
    }
}
