//! Hooks that come twice, late or never, and a daemon that dies: each run once, and closed.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use super::rig::Rig;
use crate::support::*;

/// Runs a six-second job with the hook script replaced by `body`, in which `hook` is the real one.
fn run_with_hook(body: &str) -> serde_json::Value {
    let rig = Rig::up(&[]);
    fs::rename(rig.path("sgpu-hook"), rig.path("real")).unwrap();
    let script = format!("#!/bin/sh\nhook() {{ {}; }}\n{body}\n", rig.path("real").display());
    fs::write(rig.path("draft"), script).unwrap();
    succeed(Command::new("install").arg(rig.path("draft")).arg(rig.path("sgpu-hook")));
    rig.set_gpus("dgx1", "gpu 0-7 util=50");
    rig.configure("dgx1", "[slurm]\ninterval = \"2s\"");
    let _daemon = rig.daemon("dgx1");

    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 6");
    rig.ended("dgx1", &job);
    // Once a later job is through, every stray hook has been seen.
    let later = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 5");
    rig.ended("dgx1", &later);
    let run = rig.ended("dgx1", &job);
    assert_eq!(run["state"], "COMPLETED");
    assert_eq!(whole(&run["utilization_percent"]), 50);
    near(&run["gpu_seconds"], 13.0, 4.0);
    rig.report("dgx1");
    run
}

#[test]
fn hooks_that_come_twice() {
    assert_eq!(run_with_hook("hook; hook")["start_known_by"], "hook");
}

#[test]
fn hooks_that_come_late() {
    // Slurm kills what a hook leaves behind in its process group.
    let run = run_with_hook(
        "/usr/bin/setsid -f /bin/sh -c \"/bin/sleep 4; ${0%/*}/real\" >/dev/null 2>&1; /bin/sleep 0.1",
    );
    assert_eq!([&run["start_known_by"], &run["end_known_by"]], ["slurm", "slurm"]);
}

#[test]
fn hooks_that_never_come() {
    let run = run_with_hook("true");
    assert_eq!([&run["start_known_by"], &run["end_known_by"]], ["slurm", "slurm"]);
}

#[test]
fn jobs_that_no_hook_told_of_and_that_are_over_keep_their_gpus() {
    let rig = Rig::up(&[("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")]);
    let nodes = ["dgx1", "dgx2"];
    assert_eq!(nodes.map(|node| rig.daemon(node).stop(Signal::SIGHUP)), [Some(0); 2]);
    let [exclusive, uneven] =
        ["-w dgx1 --exclusive", "-N2 --gpus=9"].map(|flags| rig.submit("alice", flags, "sleep 2"));
    [&exclusive, &uneven].iter().for_each(|job| rig.await_state(job, "COMPLETED"));

    let _daemons = nodes.map(|node| rig.daemon(node));
    let held = |node, job| {
        let run = rig.ended(node, job);
        (number(&run["gpu_seconds"]) / number(&run["elapsed_seconds"])).round()
    };
    assert_eq!(held("dgx1", &exclusive), 8.0);
    assert_eq!(held("dgx1", &uneven) + held("dgx2", &uneven), 9.0);
}

#[test]
fn a_daemon_killed_mid_job_leaves_a_gap_that_is_unmeasured() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx1", "gpu 0-7 util=50");
    let daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    let before = rig.running("dgx1", &job, 3.0);
    daemon.stop(Signal::SIGKILL);

    let killed = now();
    let unseen = rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 4");
    rig.await_state(&unseen, "COMPLETED");
    let gap = now() - killed;
    let _daemon = rig.daemon("dgx1");
    let measured = number(&before["measured_gpu_seconds"]);
    rig.runs_when("dgx1", &job, "more", |runs| {
        number(&runs[0]["measured_gpu_seconds"]) > measured + 1.0
    });
    rig.slurm(&format!("scancel {job}"));

    let run = rig.ended("dgx1", &job);
    assert_eq!(whole(&run["utilization_percent"]), 50);
    near(&run["unmeasured_gpu_seconds"], gap + 1.0, 2.0);
    let run = rig.ended("dgx1", &unseen);
    assert!(run["utilization_percent"].is_null());
    assert_eq!(run["unmeasured_gpu_seconds"], run["gpu_seconds"]);
    assert!(number(&rig.report("dgx1")["total"]["unavailable_gpu_seconds"]) > 6.0 * gap - 6.0);
}

#[test]
fn a_run_whose_node_failed_is_closed_without_an_epilog() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1 --no-requeue", "sleep 600");
    rig.running("dgx1", &job, 2.0);
    rig.control("stop", "dgx1");
    rig.slurm("scontrol update node=dgx1 state=down reason=test");
    let run = rig.ended("dgx1", &job);
    assert_eq!([&run["state"], &run["end_known_by"]], ["NODE_FAIL", "slurm"]);
}
