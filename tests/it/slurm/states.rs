//! States and ids that only some versions of Slurm have, or that none has yet.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::rig::{Rig, SLURM_PREFIX};
use crate::support::*;

/// From now on, squeue's output passes through this sed script.
fn rewrite_squeue(rig: &Rig, script: &str) {
    fs::write(rig.path("draft"), script).unwrap();
    fs::rename(rig.path("draft"), rig.path("squeue.sed")).unwrap();
    if rig.path("squeue").exists() {
        return;
    }
    let wrapper = format!(
        "#!/bin/bash\nset -o pipefail\n{SLURM_PREFIX}/bin/squeue \"$@\" | sed -f {}\n",
        rig.path("squeue.sed").display()
    );
    fs::write(rig.path("draft"), wrapper).unwrap();
    succeed(Command::new("install").arg(rig.path("draft")).arg(rig.path("squeue")));
}

#[test]
fn neither_expediting_nor_an_unknown_state_keeps_a_run_open() {
    let rig = Rig::up(&[("RIG_EPILOG", "/bin/true")]);
    rig.configure("dgx1", "[slurm]\ninterval = '1s'");
    rewrite_squeue(&rig, "s/PENDING/EXPEDITING/\ns/CANCELLED/HIBERNATING/");
    let daemon = rig.daemon("dgx1");
    let [requeued, cancelled] =
        [(); 2].map(|()| rig.submit("alice", "-w dgx1 --gres=gpu:1 --requeue", "sleep 600"));
    rig.running("dgx1", &requeued, 1.0);
    rig.running("dgx1", &cancelled, 1.0);

    rig.slurm(&format!("scontrol requeue {requeued}"));
    rig.slurm(&format!("scancel {cancelled}"));
    assert_eq!(rig.ended("dgx1", &requeued)["state"], "REQUEUED");
    let runs = rig.runs_when("dgx1", &cancelled, "its end", |runs| runs[0]["end"].is_string());
    assert_eq!([&runs[0]["state"], &runs[0]["end_known_by"]], [&json!(null), &json!("last_seen")]);

    // By the time that a later job has its name, the daemon has met the state again.
    rig.running("dgx1", &rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600"), 2.0);
    assert_eq!(daemon.log().matches("HIBERNATING").count(), 1);
    assert!(!daemon.log().contains("EXPEDITING"));

    rewrite_squeue(&rig, "");
    assert_eq!(rig.ended("dgx1", &cancelled)["state"], "CANCELLED");
    rig.report("dgx1");
}

#[test]
fn the_queue_is_filtered_by_every_state_that_squeue_takes() {
    let rig = Rig::up(&[]);
    let jobs = [(); 3].map(|()| rig.submit("alice", "--gres=gpu:1", "sleep 600"));
    rig.await_state(&jobs.join(","), "RUNNING");
    rewrite_squeue(&rig, "/^1~/s/RUNNING/CONFIGURING/\n/^2~/s/RUNNING/STOPPED/");
    for (states, ids) in [
        ("CF", json!(["1"])),
        ("configuring,st", json!(["1", "2"])),
        ("R", json!(["2", "3"])),
        ("RH,SE,expediting", json!([])),
    ] {
        let queue = rig.sgpu("head", "alice", &format!("-t {states} --json")).json();
        assert_eq!(each(&queue["jobs"], "job_id"), ids, "{states}");
    }
}

#[test]
fn a_job_can_be_named_by_its_sluid() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    let [other, job] = [(); 2].map(|()| rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600"));
    rig.running("dgx1", &other, 1.0);
    rig.running("dgx1", &job, 1.0);
    let mut sluid = rig.slurm(&format!("squeue -h -j {job} -O Sluid:")).trim().to_owned();
    if sluid.is_empty() {
        // This Slurm has no SLUIDs, so a wrapper answers that one question as 26.05 does.
        sluid = "sES5MART5YDH00".to_owned();
        let wrapper = format!(
            "#!/bin/bash\n[[ $* == *--jobs={sluid}* ]] || exec {SLURM_PREFIX}/bin/squeue \"$@\"\n\
             token=${{*: -1}}; token=${{token##*:}}; echo \"{job}${{token}}{sluid}$token\"\n"
        );
        fs::write(rig.path("draft"), wrapper).unwrap();
        succeed(Command::new("install").arg(rig.path("draft")).arg(rig.path("squeue")));
    }
    for (command, list) in [("job", "runs"), ("history -j", "jobs"), ("-j", "jobs")] {
        let answer = rig.sgpu("dgx1", "alice", &format!("{command} {sluid} --json")).json();
        assert_eq!(each(&answer[list], "job_id"), json!([job]), "{command}");
    }
    rig.sgpu("dgx1", "alice", "job s0000000000001").fails(1, &["SLUID", "the job's id"]);
}

#[test]
fn a_process_is_given_to_the_job_whose_sluid_names_its_cgroup() {
    // With no Prolog, the SLUID can come only from squeue.
    let rig = Rig::up(&[("RIG_PROLOG", "/bin/true")]);
    rig.configure("dgx1", "[slurm]\ninterval = '1s'");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    rig.await_state(&job, "RUNNING");
    let mut sluid = rig.slurm(&format!("squeue -h -j {job} -O Sluid:")).trim().to_owned();
    if sluid.is_empty() {
        // This Slurm leaves the field empty. It comes just before the job's TRES.
        sluid = "sES5MART5YDH00".to_owned();
        rewrite_squeue(&rig, &format!("s/~[0-9a-f]*~cpu=/{sluid}&/"));
    }
    let _daemon = rig.daemon("dgx1");
    rig.running("dgx1", &job, 1.0);

    // The process descends from no slurmstepd, and its cgroup is that of Slurm 26.05.
    let cgroup = format!("0::/system.slice/slurmstepd.scope/{sluid}/step_0/user/task_0\n");
    fs::write(rig.run_file("dgx1", "cgroup"), cgroup).unwrap();
    let script = "mount --bind /run/cgroup /proc/$$/cgroup && exec gpu-work 600 50";
    let mut work = rig.command("dgx1", "root", &["sh", "-c", script]);
    let _work = Service::start(work.env("GPUS", "0"), rig.path("work.log"));
    let process = wait_for("the process", || {
        let gpus = rig.sgpu("dgx1", "root", "gpus --json").json();
        Some(gpus["gpus"][0]["processes"][0].clone()).filter(|process| process["name"].is_string())
    });
    assert_eq!(process["job_id"], job);
}
