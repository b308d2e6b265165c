//! Sources of readings that are awkward, and sources that are wrong.

use serde_json::json;

use super::*;
use crate::metrics::{scrape, values};

#[test]
fn a_job_is_within_two_points_between_busy_ones_whatever_the_rings_clock() {
    let clocks = "gpu 0-3 util=100 power=650 ring_drift=0\ngpu 0 ring_ahead_ms=7000\ngpu 1 ring_ahead_ms=-40000\n\
        gpu 2 ring_ahead_ms=0 ring_from_boot=1\ngpu 3 ring_ahead_ms=0 ring_drift=10";
    let node = Node::new(clocks, "");
    let _daemon = node.start();
    let gpus = "0,1,2,3";
    node.hook("prolog", 1, gpus);
    await_measured(&node, 1, &[3.0; 4]);
    node.hook("epilog", 1, gpus);
    node.script("gpu 0-3 util=25 power=200");
    node.hook("prolog", 2, gpus);
    // The job lasts this long. A query meanwhile would make the daemon poll more than usual.
    std::thread::sleep(std::time::Duration::from_secs(20));
    node.hook("epilog", 2, gpus);
    node.script("gpu 0-3 util=100 power=650");
    node.hook("prolog", 3, gpus);
    await_measured(&node, 3, &[1.0; 4]);

    let run = node.run_when(2, "its end", |run| run["end"].is_string());
    for device in run["devices"].as_array().unwrap() {
        near(&device["utilization_percent"], 25.0, 2.0);
        near(&device["unmeasured_gpu_seconds"], 0.0, 0.1);
        assert_eq!(device["gauge_gpu_seconds"], 0, "{device}");
    }
}

#[test]
fn a_wrong_source_is_replaced_and_marked_and_bursts_raise_no_alarm() {
    let gpus = "gpu 0-4 util=80 power=400 sm=60\ngpu 0 ring_scale=50\ngpu 1 gpm_scale=1\ngpu 2 energy_stuck=1\n\
        gpu 3 cpu_power=200\ngpu 4 name=\"NVIDIA GH200 480GB\" cpu_power=200\n\
        gpu 5 util=100:3,0:7 power=600:3,100:7\ngpu 6 util=100:0.03,0:0.07 \
        power=600:0.03,100:0.07\ngpu 7";
    let node = Node::new(gpus, "[metrics]\nlisten = '127.0.0.1:0'");
    let daemon = node.start();
    let wrong = |text: &str, source: &str| {
        values(text, "sgpu_gpu_source_wrong", &format!("source=\"{source}\""))
    };
    let only =
        |gpus: &[usize]| (0..8).map(|gpu| f64::from(gpus.contains(&gpu))).collect::<Vec<f64>>();
    let text = wait_for("the verdicts", || {
        let text = scrape(&daemon);
        let is_complete = wrong(&text, "ring") == only(&[0])
            && wrong(&text, "gpm") == only(&[1])
            && wrong(&text, "energy_counter") == only(&[2, 3]);
        is_complete.then_some(text)
    });
    assert_eq!(wrong(&text, "gauge"), only(&[]));
    let of_gpu = |name: &str, gpu: u32| json!(values(&text, name, &format!("gpu=\"{gpu}\""))[0]);
    near(&of_gpu("sgpu_gpu_utilization_difference_percent", 0), -40.0, 4.0);
    near(&of_gpu("sgpu_gpu_energy_agreement_ratio", 3), 1.5, 0.05);
    says(
        &doctor(&node, "agreement"),
        &[
            "fault",
            "GPU 0: the driver's utilization samples",
            "GPU 1: GPM",
            "GPU 2,3: the energy counter",
        ],
    );
    for line in daemon.log().lines() {
        let Some((_, warning)) = line.split_once("WARN GPU ") else { continue };
        let gpus = warning.split(':').next().unwrap();
        assert!(!gpus.contains(['4', '5', '6', '7']), "{line}");
    }

    node.hook("prolog", 1, "0,1,2,3,4");
    await_measured(&node, 1, &[5.0; 5]);
    let devices = node.finish(1, "0,1,2,3,4")["devices"].take();
    let is_marked = |key: &str| {
        each(&devices, key)
            .as_array()
            .unwrap()
            .iter()
            .map(|time| number(time) > 4.0)
            .collect::<Vec<bool>>()
    };
    assert_eq!(is_marked("gauge_gpu_seconds"), [true, false, false, false, false]);
    assert_eq!(is_marked("energy_gauge_gpu_seconds"), [false, false, true, true, true]);
    assert_eq!(whole(&each(&devices, "sm_percent")), json!([60, null, 60, 60, 60]));
    for device in devices.as_array().unwrap() {
        near(&device["utilization_percent"], 80.0, 2.0);
        near(&device["power_watts"], 400.0, 16.0);
    }
    says(&node.sgpu(&["job", "1"]).ok().out, &["missing or wrong", "added up from power readings"]);
}

#[test]
fn the_doctor_says_how_well_a_truthful_driver_agrees() {
    let node = Node::new("gpu 0 util=60 power=400", FAST);
    let _daemon = node.start();
    let found = wait_for("every comparison", || {
        let comparisons = ["of GPM", "of instant readings", "energy counters"];
        Some(doctor(&node, "agreement"))
            .filter(|text| comparisons.iter().all(|comparison| text.contains(comparison)))
    });
    says(&found, &["\"ok\"", "within 0.0 points of instant readings"]);
}

#[test]
fn the_doctor_says_that_gpus_are_guessed_without_gres_conf() {
    let node = Node::new("gpu 0", FAST);
    let _daemon = node.start();
    node.hook("prolog", 1, "0");
    wait_until("the cause", || doctor(&node, "gpu_map").contains("guess which GPUs job 1 holds"));
}
