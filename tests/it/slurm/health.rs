//! A lost GPU on its way through the manual's script to a drained node, and back.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use super::rig::Rig;
use crate::notify::Receiver;
use crate::support::*;

/// Replaces a program in one step, since slurmd may run it at any moment.
fn install(program: &Path, text: &str) {
    let draft = program.with_extension("draft");
    fs::write(&draft, text).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(draft, program).unwrap();
}

/// Returns the script in docs/health.md, with the rig's programs on its `PATH`.
fn script_from_manual(rig: &Rig) -> String {
    let manual = fs::read_to_string(repo("docs/health.md")).unwrap();
    let script = manual.split("```sh\n").find(|block| block.starts_with("#!")).unwrap();
    let script = script.split("```").next().unwrap();
    let folders = [rig.path(""), rig.path("rig/bin")].map(|folder| folder.display().to_string());
    script.replace("PATH=", &format!("PATH={}:", folders.join(":")))
}

#[test]
fn a_lost_gpu_drains_its_node_through_the_sites_script_and_clears_after_the_repair() {
    let folder = open_folder();
    let program = folder.path().join("sgpu-health-check");
    install(&program, "#!/bin/sh\n");
    let conf = format!("HealthCheckProgram={}\nHealthCheckInterval=2", program.display());
    let rig = Rig::up(&[("RIG_CONF", &conf)]);
    install(&program, &script_from_manual(&rig));
    let receiver = Receiver::new();
    let intervals = "[sampling]\ninterval = '1s'\n[slurm]\ninterval = '1s'";
    rig.configure("dgx1", &format!("{intervals}\n{}", receiver.notify_table()));
    // dgx2 runs the script too, and has no daemon.
    let _daemon = rig.daemon("dgx1");
    let health = || rig.sgpu("dgx1", "root", "health dgx1 --json").json();

    let stop = rig.path("stop");
    let wait_and_fail = format!("until [ -e {} ]; do sleep 0.2; done; exit 1", stop.display());
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", &wait_and_fail);
    rig.running("dgx1", &job, 2.0);
    script_gpus(&rig.run_file("dgx1", "gpus/state"), "fault 3 error=gpu_lost");
    let drained = wait_for("the drain", || {
        Some(rig.slurm("sinfo -h -R -o %N:%E")).filter(|drained| !drained.is_empty())
    });
    let problem =
        wait_for("the problem", || Some(health()["problems"][0].clone()).filter(Value::is_object));
    let reason = format!("sgpu: GPU 3 is lost (problem {})", problem["id"].as_str().unwrap());
    assert_eq!(drained.trim(), format!("dgx1:{reason}"));
    says(receiver.await_events(1)[0]["text"].as_str().unwrap(), &[&reason]);

    fs::write(stop, "").unwrap();
    let finding = rig.ended("dgx1", &job)["findings"][0].take();
    assert_eq!(finding["code"], "node_fault");
    says(&finding.to_string(), &["GPU 3 of dgx1, which the job did not hold, was lost"]);
    wait_until("the drain's record", || health()["history"][1]["event"] == "drain");

    script_gpus(&rig.run_file("dgx1", "gpus/state"), "end fault 3");
    wait_until("the repair", || health()["total"] == 0);
    rig.sgpu("dgx1", "root", "health --check").ok();
    rig.slurm("scontrol update NodeName=dgx1 State=RESUME");
    let history = wait_for("the drain's end", || {
        Some(health()["history"].take()).filter(|history| history[1]["end"].is_string())
    });
    assert_eq!([&history[0]["event"], &history[1]["event"]], [&json!("gpu_lost"), &json!("drain")]);
    says(&history[1].to_string(), &[&reason]);
    assert_eq!(rig.slurm("sinfo -h -R -o %N"), "");

    let events = receiver.await_events(2);
    assert_eq!(each(&events, "event"), json!(["problem", "cleared"]));
    assert_eq!(each(&each(&events, "problem"), "id"), json!([problem["id"], problem["id"]]));
}
