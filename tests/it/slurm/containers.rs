//! Containers that jobs start.

use nix::sys::signal::Signal;
use serde_json::json;

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

#[test]
fn a_container_is_its_jobs_and_is_flagged_when_it_strays_or_outlives_it() {
    let (rig, docker) = (Rig::up(&[]), Docker::up());
    let (_collector, [first, _second]) = cluster(&rig, "");
    // Only this node is to see the engine.
    first.stop(Signal::SIGTERM);
    std::os::unix::fs::symlink(docker.socket(), rig.run_file("dgx1", "docker.sock")).unwrap();
    let daemon = rig.daemon("dgx1");
    let start = Docker::run_line("serve", "--gpus device=$SLURM_JOB_GPUS");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", &format!("docker {start}; sleep 600"));
    let keys = "user user_evidence job_id gpu_indexes outlived_job gpus_not_held node";
    let shows = |host: &str, flags: &str, expected: serde_json::Value| {
        wait_until(&expected.to_string(), || {
            let ran = rig.sgpu(host, "bob", &format!("containers {flags} --json"));
            container(&ran.json(), "serve", keys) == expected
        });
    };
    shows("dgx1", "", json!(["alice", "job", job, [0], false, [], "dgx1"]));

    let (state, pid) = (rig.run_file("dgx1", "gpus/state"), docker.pid("serve"));
    script_gpus(&state, &format!("gpu 0 util=90\nproc 0 {pid} mem=9000\nproc 5 {pid} mem=100"));
    shows("head", "-a", json!(["alice", "job", job, [0], false, ["5"], "dgx1"]));
    says(
        &rig.sgpu("dgx1", "bob", "containers").out,
        &["serve uses GPU 5, which job 1 was not given"],
    );
    for view in ["", "history -a", "job 1", "gpus -a"] {
        says(&rig.sgpu("head", "bob", view).ok().out, &["tiny:1"]);
    }

    daemon.stop(Signal::SIGTERM);
    rig.slurm(&format!("scancel {job}"));
    rig.await_state(&job, "CANCELLED");
    let _daemon = rig.daemon("dgx1");
    shows("head", "-a", json!(["alice", "job", job, [0], true, [], "dgx1"]));
    let run = rig.runs_when("head", &job, "the finding", |runs| {
        runs[0]["findings"].to_string().contains("outlived")
    })[0]
        .take();
    assert_eq!(each(&run["findings"], "code"), json!(["gpu_not_held", "container_outlived_job"]));
    assert_eq!([&run["containers"], &run["images"]], [&json!(["serve"]), &json!(["tiny:1"])]);
    let outside = || rig.report("head")["outside_slurm"].take();
    wait_until("its work outside Slurm", || outside()[0]["busy_gpu_seconds"].as_f64() > Some(3.0));
    assert_eq!(outside()[0]["key"], "alice");
    rig.sgpu("head", "root", "admin check").ok();
}
