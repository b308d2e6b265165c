//! The figures of whole cards, and the sources that they come from.

use super::*;

#[test]
fn every_table_version_gives_the_scripted_values() {
    let tables = ["1.3", "1.4", "1.5", "1.6", "1.7", "1.8", "1.9", "1.9w"];
    let mut cards = "gpu 0 model=mi210\n".to_owned();
    for (index, table) in tables.iter().enumerate() {
        cards += &format!(
            "gpu {index} table={table} util={} mem_util={} power={} power_limit=300 temp={} \
             mem={} power_violation=30 thermal_violation=20 hw_slowdown=10\n",
            20 + 10 * index,
            5 + index,
            260 + 5 * index,
            50 + index,
            1000 + index
        );
    }
    let node = Node::amd(&cards, FAST);
    let _daemon = start(&node);
    for (index, device) in measure(&node, 1, tables.len(), 6.0).iter().enumerate() {
        let nth = index as f64;
        near(&device["utilization_percent"], 20.0 + 10.0 * nth, 0.5);
        near(&device["memory_activity_percent"], 5.0 + nth, 0.5);
        near(&device["power_watts"], 260.0 + 5.0 * nth, 4.0);
        near(&device["memory_peak_mib"], 1000.0 + nth, 0.0);
        near(&device["temperature_peak_celsius"], 50.0 + nth, 0.0);
        assert_eq!([&device["vendor"], &device["sm_percent"]], [&json!("amd"), &Value::Null]);

        let seconds = number(&device["gpu_seconds"]);
        near(&device["energy_gauge_gpu_seconds"], 0.0, 0.0);
        // The scale of table 1.3's busy counter is not confirmed.
        let by_gauge = if index == 0 { number(&device["measured_gpu_seconds"]) } else { 0.0 };
        near(&device["gauge_gpu_seconds"], by_gauge, 0.01);
        for (key, part) in [
            ("power_throttled_gpu_seconds", 0.3),
            ("thermal_throttled_gpu_seconds", 0.2),
            ("hardware_slowdown_gpu_seconds", 0.1),
        ] {
            if tables[index] >= "1.6" {
                near(&device[key], part * seconds, 0.3);
            } else {
                assert_eq!(device[key], Value::Null, "{key} of table {}", tables[index]);
            }
        }
    }
}

#[test]
fn a_card_without_counters_is_read_by_its_gauges_and_marked() {
    let node = Node::amd("gpu 0 model=radeon util=70 power=180 fan=55", FAST);
    let _daemon = start(&node);
    let device = &measure(&node, 1, 1, 4.0)[0];
    near(&device["utilization_percent"], 70.0, 0.5);
    near(&device["power_watts"], 180.0, 2.0);
    near(&device["gauge_gpu_seconds"], number(&device["measured_gpu_seconds"]), 0.01);
    let with_energy = number(&device["energy_measured_gpu_seconds"]);
    near(&device["energy_gauge_gpu_seconds"], with_energy, 0.01);
    says(&node.sgpu(&["job", "1"]).ok().out, &["no busy counter", "added up from power readings"]);
    let gpus = node.sgpu(&["gpus", "--json"]).json()["gpus"].take();
    near(&gpus[0]["fan_percent"], 55.0, 1.0);
    assert!(gpus[0]["uuid"].as_str().unwrap().ends_with("-0000:10:00.0"), "{gpus}");
}

#[test]
fn a_wrong_source_is_named_and_replaced_and_bursts_raise_no_alarm() {
    let cards = "gpu 0-2 util=80 power=600\ngpu 0 busy_scale=0\ngpu 1 gauge=5\n\
        gpu 3 util=100:3,0:7 power=600:3,100:7\n\
        gpu 4 util=100:0.03,0:0.07 power=600:0.03,100:0.07\ngpu 5";
    let node = Node::amd(cards, "");
    let daemon = start(&node);
    node.script_amd("gpu 2 energy_stuck=1");
    let verdicts =
        ["GPU 0: the busy counter", "GPU 1: the driver's instant", "GPU 2: the energy counter"];
    wait_until("the verdicts", || {
        let found = doctor(&node, "agreement");
        verdicts.iter().all(|verdict| found.contains(verdict))
    });
    let devices = measure(&node, 1, 3, 5.0);
    let is_marked = |key: &str| -> Vec<bool> {
        devices.iter().map(|device| number(&device[key]) > 4.0).collect()
    };
    assert_eq!(is_marked("gauge_gpu_seconds"), [true, false, false]);
    assert_eq!(is_marked("energy_gauge_gpu_seconds"), [false, false, true]);
    for device in &devices {
        near(&device["utilization_percent"], 80.0, 2.0);
        near(&device["power_watts"], 600.0, 12.0);
    }
    for line in daemon.log().lines() {
        let Some((_, warning)) = line.split_once("WARN GPU ") else { continue };
        assert!(!warning.split(':').next().unwrap().contains(['3', '4', '5']), "{line}");
    }
}

#[test]
fn processes_and_ecc_errors_reach_the_job_that_held_the_card() {
    let node = Node::amd("gpu 0-1 ecc_corrected=7", FAST);
    let _daemon = start(&node);
    node.hook("prolog", 1, "0");
    node.hook("prolog", 2, "1");
    await_measured(&node, 2, &[1.0]);
    let pid = std::process::id();
    node.script_amd(&format!("proc 1 {pid} mem=300 context_mem=200\ngpu 1 ecc_uncorrected=2"));
    let gpus = gpus_when(&node, "the process", |gpus| gpus[1]["processes"][0]["pid"] == pid);
    assert_eq!(each(&gpus[1]["processes"], "memory_mib"), json!([500]));
    assert_eq!(gpus[0]["processes"], json!([]));

    let events = node.finish(2, "1")["devices"][0]["events"].take();
    assert_eq!(each(&events, "kind"), json!(["ecc_uncorrected"]));
    assert_eq!(node.finish(1, "0")["devices"][0]["events"], json!([]));
}

#[test]
fn a_node_with_both_makes_gives_each_job_its_own_card() {
    let node = Node::both_makes("gpu 0-1 util=90", "gpu 0 util=30\ngpu 1 util=60", FAST);
    let slurm_conf = "ClusterName=lab\nNodeName=n1 Gres=gpu:mi300x:2,gpu:h100:2\n";
    std::fs::write(node.path("slurm.conf"), slurm_conf).unwrap();
    let gres_conf = "Name=gpu Type=mi300x File=/dev/dri/renderD[136,128]\n\
        Name=gpu Type=h100 File=/dev/nvidia[0-1]\n";
    std::fs::write(node.path("gres.conf"), gres_conf).unwrap();
    node.configure(&format!("node = 'n1'\n{FAST}"));
    let _daemon = node.start();
    let gpus = gpus_when(&node, "all cards", |gpus| gpus[3]["utilization_percent"].is_number());
    assert_eq!(each(&gpus, "vendor"), json!(["nvidia", "nvidia", "amd", "amd"]));

    let devices = json!(measure(&node, 1, 4, 3.0));
    assert_eq!(each(&devices, "index"), json!([0, 1, 2, 3]));
    assert_eq!(each(&devices, "slurm_index"), json!([2, 3, 1, 0]));
    assert_eq!(whole(&each(&devices, "utilization_percent")), json!([90, 90, 30, 60]));
    assert_balanced(&node.sgpu(&["report", "--since", "yesterday", "--json"]).json());
}
