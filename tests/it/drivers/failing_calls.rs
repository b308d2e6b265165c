//! A call that hangs, crashes, is missing or gives nonsense costs only its own readings.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::*;

#[test]
fn a_card_that_hangs_in_gpm_costs_the_others_only_gpm() {
    let node = Node::new("gpu 0-2 util=50 power=300 mem=900", FAST);
    let _daemon = node.start();
    node.script("fault 1 call=GpmSampleGet hang=1");
    wait_until("the reason", || {
        doctor(&node, "driver").contains("such a call for GPU 1 does not return")
    });
    node.hook("prolog", 1, "0,2");
    await_measured(&node, 1, &[5.0; 2]);
    for device in node.finish(1, "0,2")["devices"].as_array().unwrap() {
        assert_eq!(
            whole(&json!([
                device["utilization_percent"],
                device["memory_peak_mib"],
                device["sm_percent"]
            ])),
            json!([50, 900, null])
        );
        near(&device["power_watts"], 300.0, 15.0);
    }
}

#[test]
fn mig_instances_are_measured_again_after_another_card_has_hung_in_gpm() {
    let node = Node::new("gpu 0-1 util=50\nmig 0 0 graphics=40", FAST);
    let _daemon = node.start();
    node.script("fault 1 call=GpmSampleGet hang=1");
    wait_until("the workaround", || {
        doctor(&node, "driver")
            .contains("GPU 1: no GPM activity or throttling counters: such a call hung")
    });
    wait_until("both cards", || {
        let ran = node.sgpu(&["gpus", "--json"]);
        let gpus = serde_json::from_str::<Value>(&ran.out).unwrap_or_default()["gpus"].take();
        gpus[0]["mig_instances"][0]["utilization_percent"] == 40
            && gpus[1]["utilization_percent"] == 50
    });
}

#[test]
fn with_gpm_off_it_is_never_called() {
    let node = Node::new("gpu 0-1 util=50 sm=40", "gpu.gpm = false");
    let logged = |words: &[&str]| {
        let mut command = node.command(words);
        command.env("NVML_STANDIN_LOG", node.path("calls"));
        command
    };
    succeed(&mut logged(&["gpus"]));
    let _daemon = Service::start(&mut logged(&["daemon"]), node.path("log"));
    wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
    node.hook("prolog", 1, "0");
    let run = await_measured(&node, 1, &[2.0]);
    assert_eq!(whole(&json!([run["utilization_percent"], run["sm_percent"]])), json!([50, null]));
    let calls = fs::read_to_string(node.path("calls")).unwrap();
    assert!(calls.contains("GetSamples") && !calls.contains("Gpm"));
}

#[test]
fn calls_in_which_the_driver_keeps_crashing_are_turned_off() {
    for (call, words, lost_figure) in [
        ("GpmSampleGet", "no GPM activity: the driver kept crashing", "sm_percent"),
        ("GetMemoryInfo", "no memory figures: the driver kept crashing", "memory_peak_mib"),
    ] {
        let node = Node::new(&format!("gpu 0-1 util=50 sm=40\nfault 1 call={call} crash=1"), FAST);
        let without_daemon = node.sgpu(&["gpus", "--json"]);
        says(&without_daemon.err, &[words]);
        assert_eq!(each(&without_daemon.json()["gpus"], "utilization_percent"), json!([50, 50]));

        let daemon = node.start();
        wait_until(words, || daemon.log().contains(words));
        says(&doctor(&node, "driver"), &["fault", words]);
        node.hook("prolog", 1, "0,1");
        let run = await_measured(&node, 1, &[2.0; 2]);
        assert_eq!(
            whole(&json!([run["utilization_percent"], run[lost_figure]])),
            json!([50, null])
        );
    }
}

#[test]
fn a_driver_that_takes_long_to_start_is_waited_for() {
    let node = Node::new("gpu 0 util=50\nfault all call=Init delay_ms=40000", FAST);
    let daemon = Service::start(&mut node.command(&["daemon"]), node.path("log"));
    wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
    node.hook("prolog", 1, "0");
    wait_until("the reason", || daemon.log().contains("Persistence mode"));
    let run = await_measured(&node, 1, &[1.0]);
    assert_eq!(whole(&run["utilization_percent"]), 50);
    assert!(number(&run["unmeasured_gpu_seconds"]) > 20.0, "{run}");
}

#[test]
fn a_value_out_of_range_or_a_failing_call_is_unknown_and_the_doctor_says_why() {
    let gpus = "gpu 0-3 util=50 mem=900\nfault 0 call=GetTemperature value=-1\nfault 1 call=PowerUsage value=4000000\n\
        fault 2 call=GetMemoryInfo value=-1\nfault 3 call=RunningProcesses error=no_permission";
    let node = Node::new(gpus, FAST);
    let _daemon = node.start();
    let gpus = node.sgpu(&["gpus", "--json"]).json()["gpus"].take();
    for (nth, key) in ["temperature_celsius", "power_watts", "memory_used_mib", "processes"]
        .into_iter()
        .enumerate()
    {
        let is_unknown: Vec<bool> =
            each(&gpus, key).as_array().unwrap().iter().map(Value::is_null).collect();
        assert_eq!(is_unknown, [0, 1, 2, 3].map(|gpu| gpu == nth), "{key}");
    }
    assert_eq!(each(&gpus, "utilization_percent"), json!([50, 50, 50, 50]));
    says(
        &doctor(&node, "driver"),
        &[
            "GPU 0: no temperature: the driver gives a value that is out of range",
            "GPU 1: no power readings",
            "GPU 2: no memory figures",
            "GPU 3: no process list",
        ],
    );
}

#[test]
fn an_old_driver_has_memory_figures_and_a_missing_call_is_named() {
    let node = Node::new(
        "driver version=470.82.01\ngpu 0 arch=ampere gpm=0 util=50 mem=900 mem_reserved=0",
        "",
    );
    let lacking =
        ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetTemperature", "nvmlGpmQueryDeviceSupport"];
    succeed(Command::new(repo("tests/rig/nvml/build")).arg(node.path("old")).args(lacking));
    let ran = run(node.command(&["gpus", "--json"]).env("LD_LIBRARY_PATH", node.path("old")));
    assert_eq!(
        ran.err.trim(),
        "sgpu: warning: GPU 0: no temperature: this driver lacks the call; upgrade the driver"
    );
    let gpu = ran.json()["gpus"][0].take();
    assert_eq!(
        [&gpu["memory_used_mib"], &gpu["memory_total_mib"], &gpu["utilization_percent"]],
        [900, 81559, 50]
    );
}

#[test]
fn power_is_still_measured_after_the_limit_is_raised() {
    let node = Node::new("gpu 0 util=50 power=100 power_limit=150", FAST);
    let _daemon = node.start();
    node.script("gpu 0 power=650 power_limit=700");
    wait_until("the new power", || {
        node.sgpu(&["gpus", "--json"]).json()["gpus"][0]["power_watts"] == 650
    });
    node.hook("prolog", 1, "0");
    await_measured(&node, 1, &[4.0]);
    near(&node.finish(1, "0")["devices"][0]["power_watts"], 650.0, 30.0);
}

#[test]
fn gpm_is_used_once_the_driver_says_that_the_card_has_it() {
    let node = Node::new("gpu 0 util=50 sm=40\nfault 0 call=GpmQuery error=unknown", FAST);
    let _daemon = node.start();
    says(&doctor(&node, "driver"), &["fault", "GPU 0: no GPM activity"]);
    node.script("end fault 0");
    node.hook("prolog", 1, "0");
    node.run_when(1, "its SM activity", |run| {
        run["sm_percent"].as_f64().is_some_and(|percent| percent.round() == 40.0)
    });
}

#[test]
fn a_card_that_is_slow_to_open_is_waited_for_although_another_fails_at_once() {
    let gpus = "gpu 0-1 util=50\nfault 0 error=no_permission\n\
        fault 1 call=GetMinorNumber delay_ms=35000";
    let node = Node::new(gpus, FAST);
    let _daemon = node.start();
    wait_until("the slow card", || {
        let ran = node.sgpu(&["gpus", "--json"]);
        let answer: Value = serde_json::from_str(&ran.out).unwrap_or_default();
        answer["gpus"][0]["utilization_percent"] == 50
    });
}
