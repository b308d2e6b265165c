//! Slurm's settings and its nodes' states.

use serde_json::json;

use super::rig::Rig;
use crate::support::*;

#[test]
fn the_queue_joins_slurm_with_the_readings() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    rig.set_gpus("dgx1", "gpu 0-7 util=75");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:3 -c 4 --mem=8G -J train", "sleep 600");
    rig.submit("bob", "-w dgx1 --gres=gpu:8", "true");
    rig.running("dgx1", &job, 6.0);

    let queue = rig.sgpu("dgx1", "bob", "--json").json();
    assert_eq!(each(&queue["jobs"], "state"), json!(["RUNNING", "PENDING"]));
    assert_eq!(["gpus", "cpus", "memory_mib"].map(|key| &queue["jobs"][0][key]), [3, 4, 8192]);
    near(&queue["jobs"][0]["utilization_percent"], 75.0, 5.0);
    assert_eq!(
        ["gpus_total", "gpus_free", "cpus_free"].map(|key| &queue["total"][key]),
        [8, 5, 60]
    );
    assert_eq!(rig.sgpu("dgx1", "bob", "-a --json").json()["total"]["gpus_free"], 13);
    says(
        &rig.sgpu("dgx1", "bob", "").ok().out,
        &["train", "Pending: 1 job", "Available resources:"],
    );
    says(&rig.sgpu("dgx1", "bob", "--csv").ok().out, &["job_id,", ",train,alice,"]);
    assert_eq!(
        each(&rig.sgpu("dgx1", "bob", "history --user alice --json").json()["jobs"], "name"),
        json!(["train"])
    );
}

#[test]
fn private_data_hides_others_jobs_and_keeps_the_totals() {
    let rig = Rig::up(&[("RIG_CONF", "PrivateData=jobs")]);
    let _daemon = rig.daemon("dgx1");
    let jobs = ["alice", "bob"]
        .map(|user| rig.submit(user, &format!("-w dgx1 --gres=gpu:1 -J of-{user}"), "sleep 2"));
    jobs.iter().for_each(|job| drop(rig.ended("dgx1", job)));

    for question in
        ["history -a", "history -u alice", "job 1", "report --week", "report --week -u alice", ""]
    {
        for format in ["", "--json", "--csv"] {
            let ran = rig.sgpu("dgx1", "bob", &format!("{question} {format}")).ok();
            // A title may repeat the question.
            assert!(
                !ran.out.replace("time of alice", "").contains("alice"),
                "{question} {format}: {}",
                ran.out
            );
        }
    }
    rig.running("dgx1", &rig.submit("alice", "-w dgx1 --gres=gpu:1", "gpu-work 600 50"), 2.0);
    says(&rig.sgpu("dgx1", "bob", "").out, &["hides other users' jobs"]);
    let gpus = rig.sgpu("dgx1", "bob", "gpus").ok().out;
    assert!(
        gpus.contains("(private)") && !gpus.contains("alice") && !gpus.contains("gpu-work"),
        "{gpus}"
    );
    rig.slurm("scancel 3");
    rig.ended("dgx1", "3");
    says(&rig.sgpu("dgx1", "bob", "history -a").err, &["private"]);
    let seen = rig.sgpu("dgx1", "bob", "report --week --json").json();
    assert_eq!(seen["total"]["gpu_seconds"], rig.report("dgx1")["total"]["gpu_seconds"]);
    says(&each(&seen["groups"], "key").to_string(), &["bob", "(others)"]);
    assert_ne!(run(&mut rig.command("dgx1", "bob", &["ls", "/run/sgpu-state"])).code, Some(0));
}

#[test]
fn on_a_drained_node_held_gpus_are_allocated_and_the_rest_unavailable() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 600");
    rig.running("dgx1", &job, 2.0);
    rig.slurm("scontrol update node=dgx1 state=drain reason=test");
    wait_until("the drain", || {
        number(&rig.report("dgx1")["total"]["unavailable_gpu_seconds"]) > 18.0
    });

    let [first, second] = [0.0, 4.0].map(|more| {
        let held = number(&rig.report("dgx1")["total"]["gpu_seconds"]);
        rig.running("dgx1", &job, held + more);
        rig.report("dgx1")["total"].take()
    });
    let grown = |key: &str| number(&second[key]) - number(&first[key]);
    assert!((grown("unavailable_gpu_seconds") - 3.0 * grown("gpu_seconds")).abs() < 0.01);
    assert!(grown("unallocated_gpu_seconds").abs() < 0.01);
}
