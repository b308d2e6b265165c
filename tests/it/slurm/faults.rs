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

#[test]
fn a_full_disk_that_later_clears_loses_no_job_and_no_reading() {
    let rig = Rig::up(&[]);
    let on_node = |script: &str| run(&mut rig.command("dgx1", "root", &["sh", "-c", script]));
    on_node("mkdir /run/sgpu-state && mount -t tmpfs -o size=8m,mode=700 small /run/sgpu-state")
        .ok();
    rig.set_gpus("dgx1", "gpu 0-7 util=50");
    rig.configure("dgx1", "[sampling]\ninterval = '1s'\n[slurm]\ninterval = '2s'");
    let daemon = rig.daemon("dgx1");
    let long = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    rig.running("dgx1", &long, 2.0);

    on_node("cat /dev/zero >/run/sgpu-state/filler");
    wait_until("the warning", || daemon.log().contains("cannot write to"));
    says(&rig.sgpu("dgx1", "root", "doctor").out, &["FAULT disk"]);
    let short = rig.submit("bob", "-w dgx1 --gres=gpu:2", "sleep 4");
    rig.await_state(&short, "COMPLETED");
    on_node("rm /run/sgpu-state/filler").ok();

    rig.slurm(&format!("scancel {long}"));
    for job in [&long, &short] {
        let run = rig.ended("dgx1", job);
        assert_eq!(whole(&run["utilization_percent"]), 50);
        near(&run["unmeasured_gpu_seconds"], 0.0, 1.0);
    }
    rig.report("dgx1");
    rig.sgpu("dgx1", "root", "admin check").ok();
}

#[test]
fn a_reboot_ends_the_run_that_it_cut_and_the_requeue_is_another() {
    let rig = Rig::up(&[]);
    let daemon = rig.daemon("dgx1");
    let job = rig.submit(
        "alice",
        "-w dgx1 --gres=gpu:2 --requeue",
        "[ \"$SLURM_RESTART_COUNT\" ] || sleep 600; sleep 2",
    );
    let before = rig.running("dgx1", &job, 6.0);
    daemon.stop(Signal::SIGKILL);
    rig.control("crash", "dgx1");
    let boot = "cat /proc/sys/kernel/random/uuid >/run/boot_id && mount --bind /run/boot_id \
        /proc/sys/kernel/random/boot_id";
    succeed(&mut rig.command("dgx1", "root", &["sh", "-c", boot]));
    let going_down = now();
    rig.slurm("scontrol update node=dgx1 state=down reason=reboot");
    let down = now();
    rig.await_state(&job, "PENDING");

    let _daemon = rig.daemon("dgx1");
    rig.runs_when("dgx1", &job, "the first run's end", |runs| runs[0]["end"].is_string());
    // A node that is back sends the Epilog of the run that it lost. Within 2 s of Slurm's end it
    // would count as being on time, but no machine reboots as fast as that.
    wait_until("the node to have been down", || now() > down + 5.0);
    let mut belated = rig.command("dgx1", "root", &["sgpu", "hook", "epilog"]);
    belated.env("SLURM_JOB_ID", &job).env("SLURM_JOB_GPUS", "0,1").env("SLURM_JOB_USER", "alice");
    succeed(&mut belated);
    rig.control("start", "dgx1");
    wait_until("an idle node", || rig.slurm("sinfo -h -p main -n dgx1 -o %T").trim() == "idle");
    rig.slurm(&format!("scontrol update job {job} StartTime=now"));
    // Slurm's order to kill the first run sometimes reaches the second, so Slurm says how it ended.
    let [state, start, end] = wait_for("the second run's end", || {
        let line = rig.slurm(&format!("squeue -h -t all -j {job} -o %T,%S,%e"));
        let fields: [String; 3] =
            Vec::from_iter(line.trim().split(',').map(str::to_owned)).try_into().ok()?;
        ["COMPLETED", "FAILED", "CANCELLED"].contains(&fields[0].as_str()).then_some(fields)
    });
    let runs = rig.ended_runs("dgx1", &job, 2);
    assert_eq!(each(&runs, "state"), serde_json::json!(["REQUEUED", state]));
    assert_eq!(runs[0]["end_known_by"], "slurm");
    assert!((going_down - 1.0..=down + 1.0).contains(&seconds(&runs[0]["end"])), "{runs}");
    assert!(number(&runs[0]["gpu_seconds"]) >= number(&before["gpu_seconds"]), "{runs}");
    for (edge, by_slurm) in [("start", start), ("end", end)] {
        near(&seconds(&runs[1][edge]).into(), by_slurm.parse().unwrap(), 3.0);
    }
    assert_eq!(each(&runs, "restarts"), serde_json::json!([0, 1]));
    rig.report("dgx1");
    rig.sgpu("dgx1", "root", "admin check").ok();
}

#[test]
fn the_controller_goes_down_and_comes_back_with_job_ids_from_one() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx1", "gpu 0-7 util=50");
    rig.configure("dgx1", "[slurm]\ninterval = '2s'");
    let daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 -J first --gres=gpu:1", "sleep 600");
    let before = rig.running("dgx1", &job, 2.0);
    rig.control("stop", "slurmctld");
    wait_until("the warning", || daemon.log().contains("Slurm cannot be asked"));
    rig.running("dgx1", &job, number(&before["gpu_seconds"]) + 8.0);

    fs::remove_dir_all(rig.path("rig/state")).unwrap();
    fs::create_dir(rig.path("rig/state")).unwrap();
    rig.control("start", "slurmctld");
    rig.runs_when("dgx1", &job, "its end", |runs| runs[0]["end"].is_string());
    // The controller has the old step killed when slurmd registers, and would hit its namesake.
    rig.control("stop", "dgx1");
    rig.control("start", "dgx1");
    let steps = rig.path("rig/dgx1/spool/dgx1_1.*");
    wait_until("no step", || glob::glob(steps.to_str().unwrap()).unwrap().next().is_none());
    // slurmd refuses an id that it has lately revoked.
    rig.control("stop", "dgx1");
    fs::remove_file(rig.path("rig/dgx1/spool/cred_state")).ok();
    rig.control("start", "dgx1");
    assert_eq!(rig.submit("alice", "-w dgx1 -J second --gres=gpu:1", "sleep 3"), job);
    let runs = rig
        .runs_when("dgx1", &job, "both", |runs| runs.len() > 1 && runs[1]["state"] == "COMPLETED");
    assert_eq!(each(&runs, "name"), serde_json::json!(["first", "second"]));
    near(&runs[0]["unmeasured_gpu_seconds"], 0.0, 1.0);
    rig.report("dgx1");
    rig.sgpu("dgx1", "root", "admin check").ok();
}

#[test]
#[ignore = "it takes both cores for minutes, so tests/run gives it a turn of its own"]
fn two_thousand_short_tasks_agree_with_sacct() {
    let rig = Rig::up(&[("RIG_DBD", "1"), ("RIG_CONF", "MaxArraySize=2001\nEpilogMsgTime=1")]);
    let (_collector, daemons) = super::cluster::cluster(&rig, "");
    rig.submit("alice", "--gres=gpu:1 --array=1-2000 -o /dev/null", "true");
    let rows = || rig.slurm("sacct -a -X -D -Pn -s CD -S now-1hour -E now -o JobIDRaw,ElapsedRaw");
    for count in (100..=2000).step_by(100) {
        wait_until("more tasks", || {
            rig.slurm("squeue -h -r -o %i").lines().count() <= 2000 - count
        });
    }
    let rows = wait_for("sacct", || Some(rows()).filter(|rows| rows.lines().count() >= 2000));
    let runs = wait_for("every final state", || {
        let runs = rig.sgpu("head", "root", "history --json -s CD").json()["jobs"].take();
        Some(runs.as_array()?.clone()).filter(|runs| runs.len() >= 2000)
    });
    assert_eq!(
        (runs.len(), rig.sgpu("head", "root", "history -Pn").out.lines().count()),
        (2000, 2000)
    );
    assert!(daemons.iter().all(|daemon| !daemon.log().contains("the collector's. Check NTP")));
    for (id, elapsed) in rows.lines().filter_map(|row| row.split_once('|')) {
        // By raw id, since slurmdbd forgets that a few of them are tasks.
        let run = runs.iter().find(|run| run["raw_id"].as_u64() == id.parse().ok()).expect(id);
        near(&run["gpu_seconds"], elapsed.parse().unwrap(), 2.0);
    }
    rig.report("head");
    rig.sgpu("head", "root", "admin check").ok();
}
