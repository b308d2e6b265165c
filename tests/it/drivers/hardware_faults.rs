//! Lost GPUs, XIDs, ECC errors and slowdowns, and which jobs they are given to.

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;
use crate::metrics::{scrape, values};

fn fault_finding(run: &Value) -> String {
    let mut findings = run["findings"].as_array().unwrap().iter();
    findings
        .find(|finding| finding["code"] == "gpu_fault")
        .map(Value::to_string)
        .unwrap_or_default()
}

fn mig_hook(node: &Node, kind: &str, job: u32, slot: u32) {
    let uuid = format!("MIG-00000000-{slot:04x}-5000-8000-000000000000");
    succeed(node.hook_command(kind, job, &slot.to_string()).env("CUDA_VISIBLE_DEVICES", uuid));
}

#[test]
fn a_lost_gpu_is_shown_as_lost_and_its_job_gets_the_xid() {
    let node = Node::new("gpu 0-2 util=50", &format!("{FAST}\n[metrics]\nlisten = '127.0.0.1:0'"));
    let daemon = node.start();
    node.hook("prolog", 1, "1,2");
    await_measured(&node, 1, &[1.0; 2]);
    node.script("xid 2 79\nfault 2 error=gpu_lost\nxid 1 45");
    node.run_when(1, "the loss", |run| fault_finding(run).contains("XID 79, and was lost"));
    let run = node.finish(1, "1,2");
    says(
        &fault_finding(&run),
        &["GPU 2 of", "GPU 1 of", "reported XID 45.", "tell your cluster's admins"],
    );
    assert_eq!(each(&run["devices"][0]["events"], "value"), json!([45]));
    assert_eq!(each(&run["devices"][1]["events"], "kind"), json!(["xid", "gpu_lost"]));
    let page = node.sgpu(&["job", "1"]).ok().out;
    assert_eq!(["lost", "XID 79"].map(|words| page.matches(words).count()), [1, 1], "{page}");

    assert_eq!(
        each(&node.sgpu(&["gpus", "--json"]).json()["gpus"], "lost"),
        json!([false, false, true])
    );
    says(&node.sgpu(&["gpus"]).out, &["LOST"]);
    says(&doctor(&node, "driver"), &["fault", "GPU 2: the driver has lost this GPU"]);
    let text = scrape(&daemon);
    assert_eq!(values(&text, "sgpu_gpu_lost", ""), [0.0, 0.0, 1.0]);
    assert_eq!(values(&text, "DCGM_FI_DEV_XID_ERRORS", ""), [0.0, 45.0, 79.0]);
    let report = node.sgpu(&["report", "--since", "yesterday", "--json"]).json();
    let mut faulty = report["sick_gpus"].as_array().unwrap().clone();
    faulty.sort_by_key(|gpu| gpu["index"].to_string());
    let faulty = json!(faulty);
    assert_eq!(each(&faulty, "index"), json!([1, 2]));
    assert_eq!(each(&faulty, "lost"), json!([false, true]));

    node.hook("prolog", 2, "2");
    node.run_when(2, "the loss", |run| fault_finding(run).contains("was lost"));
    node.finish(2, "2");
    node.script("end fault 2");
    wait_until("its return", || !node.sgpu(&["gpus"]).out.contains("LOST"));
    assert_eq!(fault_finding(&node.hold(3, "2", 1.0)), "");
}

#[test]
fn a_gpu_that_is_gone_after_a_reboot_keeps_its_index() {
    let node = Node::new("gpu 0-2 util=50", &format!("node = 'n1'\n{FAST}"));
    std::fs::write(node.path("gres.conf"), "Name=gpu File=/dev/nvidia[0-2]\n").unwrap();
    let daemon = node.start();
    node.hold(1, "2", 1.0);
    daemon.stop(Signal::SIGTERM);
    node.script("end gpu 2");
    let _daemon = node.start();
    wait_until("the loss", || node.sgpu(&["gpus"]).err.contains("GPU 2 (GPU-00000002"));
    let gpus = node.sgpu(&["gpus", "--json"]).json()["gpus"].take();
    assert_eq!(
        [each(&gpus, "index"), each(&gpus, "lost")],
        [json!([0, 1, 2]), json!([false, false, true])]
    );
    says(&node.sgpu(&["job", "1"]).ok().out, &["n1 2  "]);
}

#[test]
fn a_storm_is_counted_and_hides_no_other_code_and_the_next_job_is_not_blamed() {
    let node = Node::new("gpu 0 util=50", "");
    let _daemon = node.start();
    node.hook("prolog", 1, "0");
    await_measured(&node, 1, &[1.0]);
    node.script("xid 0 45 count=5000\nxid 0 48\ngpu 0 ecc_uncorrected=2");
    node.hook("epilog", 1, "0");
    let next = node.hold(2, "0", 3.0);
    assert_eq!(next["devices"][0]["events"], json!([]));
    let run = node.run_when(1, "every XID", |run| fault_finding(run).contains("XID 48"));
    says(&fault_finding(&run), &["XID 45 (5000 times) and XID 48 and 2 uncorrected ECC errors"]);
}

#[test]
fn a_fault_of_one_mig_instance_is_not_its_neighbours() {
    let node = Node::new("gpu 0\nmig 0 0 graphics=50\nmig 0 1 graphics=50", FAST);
    let _daemon = node.start();
    for (job, slot) in [(1, 0), (2, 1)] {
        mig_hook(&node, "prolog", job, slot);
        await_measured(&node, job, &[0.1]);
    }
    node.script("xid 0 31 slot=1\nmig 0 1 ecc_uncorrected=1\nxid 0 74");
    let second = node.run_when(2, "its faults", |run| run["devices"][0]["events"][2].is_object());
    says(&fault_finding(&second), &["XID 31 and XID 74 and an uncorrected ECC error"]);
    let first =
        node.run_when(1, "the card's fault", |run| run["devices"][0]["events"][0].is_object());
    assert_eq!(each(&first["devices"][0]["events"], "value"), json!([74]));
}

#[test]
fn compute_instances_of_one_gpu_instance_each_have_their_own_memory() {
    let pid = std::process::id();
    let gpus = format!(
        "gpu 0\nmig 0 0 gi=1 ci=0 ci_slices=1 profile=2g.20gb mem_total=19968\nmig 0 1 gi=1 ci=1 ci_slices=1\n\
         proc 0 {pid} slot=1 mem=9000"
    );
    let node = Node::new(&gpus, "[metrics]\nlisten = '127.0.0.1:0'");
    let daemon = node.start();
    let instances = node.sgpu(&["gpus", "--json"]).json()["gpus"][0]["mig_instances"].take();
    assert_eq!(each(&instances, "memory_used_mib"), json!([0, 9000]));
    assert_eq!(values(&scrape(&daemon), "DCGM_FI_DEV_FB_USED", ""), [9000.0]);
}

#[test]
fn heat_hardware_slowdown_and_the_power_cap_are_told_apart() {
    let gpus = "gpu 0-3 util=90 power=690 violation_step_ms=0\ngpu 0 power_violation=50\ngpu 1 thermal_violation=50\n\
        gpu 2 power_brake=50\ngpu 3 power=110 power_limit=350 power_violation=26";
    let node = Node::new(gpus, &format!("{FAST}\n[findings]\nleast_time = '1s'"));
    let _daemon = node.start();
    let indexes = [0, 1, 2, 3];
    for gpu in indexes {
        node.hook("prolog", gpu + 1, &gpu.to_string());
    }
    let causes = ["its power cap", "heat", "a hardware slowdown"];
    for (gpu, cause) in indexes.into_iter().zip(causes.map(Some).into_iter().chain([None])) {
        let run = await_measured(&node, gpu + 1, &[4.0]);
        let keys = [
            "power_throttled_gpu_seconds",
            "thermal_throttled_gpu_seconds",
            "hardware_slowdown_gpu_seconds",
        ];
        let is_slowed = keys.map(|key| number(&run[key]) > 0.0);
        assert_eq!(is_slowed, causes.map(|name| Some(name) == cause), "{run}");
        let findings = run["findings"].to_string();
        assert_eq!(findings.contains("was slowed by"), cause.is_some(), "{findings}");
        says(&findings, &Vec::from_iter(cause));
    }
}

#[test]
fn a_gpu_is_lost_when_only_its_readings_say_so() {
    let node = Node::new("gpu 0-2 util=50", FAST);
    let _daemon = node.start();
    node.script(
        "fault 0 call=UtilizationRates error=reset_required\n\
         fault 1 call=UtilizationRates error=unknown\n\
         fault 1 call=GetMemoryInfo error=unknown\n\
         fault 2 call=UtilizationRates error=unknown",
    );
    wait_until("two lost GPUs", || {
        each(&node.sgpu(&["gpus", "--json"]).json()["gpus"], "lost") == json!([true, true, false])
    });
}

#[test]
fn ecc_errors_and_xids_outlast_the_process_that_reads_the_driver() {
    let node = Node::new(
        "gpu 0-1 util=50",
        &format!("node = 'n1'\n{FAST}\n[metrics]\nlisten = '127.0.0.1:0'"),
    );
    std::fs::write(node.path("gres.conf"), "Name=gpu File=/dev/nvidia[0-1]\n").unwrap();
    let daemon = node.start();
    node.hook("prolog", 1, "0,1");
    await_measured(&node, 1, &[1.0; 2]);
    // GPU 0 cannot be read until the child has been replaced, because GPU 1 is gone.
    node.script("fault 0 error=timeout\ngpu 0 ecc_uncorrected=2\nxid 1 79\nend gpu 1");
    node.run_when(1, "the XID", |run| fault_finding(run).contains("XID 79"));
    node.script("end fault 0");
    node.run_when(1, "both faults", |run| {
        let finding = fault_finding(run);
        finding.contains("2 uncorrected ECC errors") && finding.contains("XID 79, and was lost")
    });
    assert_eq!(values(&scrape(&daemon), "DCGM_FI_DEV_XID_ERRORS", ""), [0.0, 79.0]);
}
