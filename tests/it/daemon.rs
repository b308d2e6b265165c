//! The daemon on one machine, with the real NVML code over the stand-in.

#[cfg(feature = "rig")]
mod admins;
#[cfg(feature = "rig")]
mod clocks;
pub mod mail;
#[cfg(feature = "rig")]
mod repair;
mod replay;
mod replay_totals;
pub mod stalled_jobs;
mod statements;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn every_reading_reaches_the_job() {
    let node = Node::new(
        "gpu 0\ngpu 1 util=80 mem_util=30 power=400 power_limit=400 temp=66 mem=5000 graphics=75 sm=60 tensor=20 \
         power_violation=25 thermal_violation=5 violation_step_ms=0",
        "",
    );
    let _daemon = node.start();
    node.hook("prolog", 7, "1");
    node.run_when(7, "a reading", |run| number(&run["gpu_seconds"]) > 2.0);
    node.script("xid 1 79\nxid 0 31\ngpu 1 ecc_corrected=3 ecc_uncorrected=1");
    node.run_when(7, "the faults", |run| run["devices"][0]["events"][2].is_object());
    let run = node.finish(7, "1");

    for (key, expected) in [
        ("utilization_percent", 80.0),
        ("memory_activity_percent", 30.0),
        ("graphics_percent", 75.0),
        ("sm_percent", 60.0),
        ("tensor_percent", 20.0),
        ("power_watts", 400.0),
        ("temperature_peak_celsius", 66.0),
        ("memory_peak_mib", 5000.0),
    ] {
        near(&run[key], expected, expected * 0.04);
    }
    let time = number(&run["gpu_seconds"]);
    near(&run["power_throttled_gpu_seconds"], time * 0.25, time * 0.03);
    near(&run["thermal_throttled_gpu_seconds"], time * 0.05, time * 0.01);
    let mut events = run["devices"][0]["events"].clone();
    events.as_array_mut().unwrap().sort_by_key(|event| event["kind"].to_string());
    assert_eq!(each(&events, "kind"), json!(["ecc_corrected", "ecc_uncorrected", "xid"]));
    assert_eq!(each(&events, "value"), json!([3, 1, 79]));
    says(&node.sgpu(&["job", "7"]).ok().out, &["XID 79", "3 corrected", "its power cap"]);
}

#[test]
fn an_unmeasured_gpu_is_unknown_and_in_no_mean() {
    let node = Node::new(
        "gpu 0 util=60\ngpu 1 util=10\ngpu 2\nfault 1 call=Samples error=not_supported\n\
         fault 1 call=Utilization error=not_supported\ngpu 1 gpm=0",
        "",
    );
    let _daemon = node.start();
    let run = node.hold(7, "0,1,2", 9.0);
    assert_eq!(whole(&each(&run["devices"], "utilization_percent")), json!([60, null, 0]));
    near(&run["utilization_percent"], 30.0, 0.5);
    near(&run["unmeasured_gpu_seconds"], number(&run["gpu_seconds"]) / 3.0, 0.5);
    assert_balanced(&node.sgpu(&["report", "--week", "--json"]).json());
}

#[test]
fn without_a_ring_the_gauge_stands_in_and_says_so() {
    let node = Node::new("gpu 0 util=40\nfault 0 call=Samples error=not_supported", "");
    let _daemon = node.start();
    let run = node.hold(7, "0", 3.0);
    assert_eq!(whole(&run["utilization_percent"]), 40);
    assert_eq!(run["gauge_gpu_seconds"], run["measured_gpu_seconds"]);
}

#[test]
fn with_no_driver_holds_are_recorded_and_readings_start_when_it_comes() {
    let node = Node::new("gpu 0 util=50\nfault all call=Init error=driver_not_loaded", "");
    let _daemon = node.start();
    node.hook("prolog", 7, "0");
    let run = node.run_when(7, "its time", |run| number(&run["gpu_seconds"]) > 1.0);
    assert!(run["utilization_percent"].is_null() && run["energy_joules"].is_null());
    says(&node.sgpu(&["history", "-a"]).ok().err, &["no GPU readings", "driver is not loaded"]);

    node.script("end fault all");
    let run = node.run_when(7, "a reading", |run| !run["utilization_percent"].is_null());
    assert_eq!(whole(&run["utilization_percent"]), 50);
    assert!(number(&run["unmeasured_gpu_seconds"]) > 1.0);
}

#[test]
fn with_no_library_the_reason_is_given() {
    let node = Node::new("", "");
    // An empty file hides a real driver too.
    fs::write(node.path("libnvidia-ml.so.1"), "").unwrap();
    let mut command = node.command(&["daemon"]);
    let daemon = Service::start(command.env("LD_LIBRARY_PATH", node.path("")), node.path("log"));
    wait_until("the reason", || daemon.log().contains("install the NVIDIA driver"));
    assert_eq!(node.hold(7, "0,1", 1.0)["gpus"], 2);
}

#[test]
fn a_signal_ends_it_cleanly_and_the_run_goes_on() {
    let node = Node::new("gpu 0 util=50", "");
    node.hook("prolog", 7, "0");
    for (signal, time) in [(Signal::SIGINT, 2.0), (Signal::SIGTERM, 4.0)] {
        let daemon = node.start();
        node.run_when(7, "its time", |run| number(&run["measured_gpu_seconds"]) > time);
        assert_eq!(daemon.stop(signal), Some(0));
        assert!(!node.path("socket").exists());
        assert!(
            fs::File::open(node.path("gpus.open")).unwrap().try_lock().is_ok(),
            "NVML is still open"
        );
    }
    let file = node.path("state/sgpu.db");
    let stored = node.sgpu(&["history", "--db", file.to_str().unwrap(), "--json"]).json();
    assert_eq!(each(&stored["jobs"], "state"), json!(["RUNNING"]));
    assert!(number(&stored["total"]["measured_gpu_seconds"]) > 4.0);
}

#[test]
fn a_second_daemon_is_refused() {
    let node = Node::new("gpu 0", "");
    let _daemon = node.start();
    node.sgpu(&["daemon"]).fails(1, &["already running", "state"]);
    node.sgpu(&["history"]).ok();
}

#[test]
fn a_file_that_is_not_ours_is_refused_and_untouched() {
    let node = Node::new("gpu 0", "");
    node.start().stop(Signal::SIGTERM);
    let file = node.path("state/sgpu.db");
    let ours = fs::read(&file).unwrap();
    let with =
        |at: usize, number: u32| [&ours[..at], &number.to_be_bytes(), &ours[at + 4..]].concat();
    for (bytes, words) in [
        (with(60, 999), ["format 999", "upgrade sgpu"]),
        (with(68, 0), ["not an sgpu database", "untouched"]),
        (b"my notes\n".to_vec(), ["not an sgpu database", "untouched"]),
    ] {
        fs::write(&file, &bytes).unwrap();
        node.sgpu(&["daemon"]).fails(1, &words);
        node.sgpu(&["history", "--db", file.to_str().unwrap()]).fails(1, &words);
        assert!(fs::read(&file).unwrap() == bytes);
    }
}
