//! Every kind of job.

use nix::sys::signal::Signal;
use serde_json::json;

use super::rig::Rig;
use crate::support::*;

#[test]
fn an_array_is_one_line_in_a_table_and_a_run_a_task_elsewhere() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    rig.submit("alice", "-w dgx1 -J cpu-only", "true");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1 --array=1-3", "sleep 1");
    rig.ended_runs("dgx1", &job, 3);
    assert_eq!(rig.sgpu("dgx1", "alice", "history -n -o jobid,runs").ok().out, "2_[1-3]  3\n");
    assert_eq!(
        rig.sgpu("dgx1", "alice", "history -Pn -o jobid --sort jobid").ok().out,
        "2_1\n2_2\n2_3\n"
    );
    assert_eq!(rig.ended("dgx1", "2_2")["job_id"], "2_2");

    // Recorded time has Slurm's type from the start, so none of it is inferred.
    let report = rig.sgpu("dgx1", "alice", "report -S yesterday --by type,user --json").json();
    assert_eq!(each(&report["groups"], "key"), json!(["h100,alice"]));
    assert!(!report["notes"].to_string().contains("without a type"), "{report}");
}

#[test]
fn each_component_of_a_heterogeneous_job_is_a_run() {
    let rig = Rig::up(&[]);
    let _first = rig.daemon("dgx1");
    let mut submit = rig.command("head", "alice", &["sbatch", "-w", "dgx1", "--gres=gpu:1", ":"]);
    succeed(submit.args(["-w", "dgx2", "--gres=gpu:3", "--wrap", "sleep 600"]));
    assert_eq!(rig.running("dgx1", "1", 1.0)["job_id"], "1+0");
    // This one is adopted, with no hook to go by.
    wait_until("its Prolog", || {
        std::fs::remove_dir_all(rig.run_file("dgx2", "sgpu-state")).is_ok()
    });
    let _second = rig.daemon("dgx2");
    assert_eq!(each(&rig.running("dgx2", "1+1", 3.0)["devices"], "index"), json!([0, 1, 2]));
}

#[test]
fn a_preempted_job_has_two_runs_and_no_gpu_is_counted_twice() {
    for (archive, state) in [("", "REQUEUED"), ("1", "PREEMPTED")] {
        let rig = Rig::up(&[("RIG_DBD", archive)]);
        let _daemon = rig.daemon("dgx1");
        let low = rig.submit("bob", "-w dgx1 -p low --gres=gpu:8 -J low", "sleep 600");
        rig.running("dgx1", &low, 16.0);
        let high = rig.submit("alice", "-w dgx1 --gres=gpu:8", "sleep 2");
        let high = rig.ended("dgx1", &high);
        rig.slurm(&format!("scontrol update job {low} StartTime=now"));
        rig.runs_when("dgx1", &low, "its second run", |runs| {
            runs.len() == 2 && runs[0]["state"] == state
        });
        rig.slurm(&format!("scancel {low}"));

        let runs = rig.ended_runs("dgx1", &low, 2);
        assert_eq!(each(&runs, "state"), json!([state, "CANCELLED"]));
        assert_eq!(each(&runs, "restarts"), json!([0, 1]));
        assert_eq!(each(&runs, "name"), json!(["low", "low"]));
        assert!(seconds(&runs[0]["end"]) <= seconds(&high["end"]) - 2.0);
        let held = [&runs[0], &runs[1], &high].map(|run| number(&run["gpu_seconds"]));
        near(&rig.report("dgx1")["total"]["gpu_seconds"], held.iter().sum(), 0.01);
    }
}

#[test]
fn an_exclusive_job_holds_every_gpu_though_it_asked_for_none() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --exclusive", "sleep 600");
    assert_eq!(rig.running("dgx1", &job, 8.0)["gpus"], 8);
    let queue = rig.sgpu("dgx1", "alice", "--json").json();
    assert_eq!([&queue["jobs"][0]["gpus"], &queue["total"]["gpus_free"]], [8, 0]);
}

#[test]
fn an_exclusive_job_that_slurm_gave_no_gpu_is_booked_none() {
    // With this flag, only a job that asks for a GPU gets one.
    let gres = "NodeName=dgx[1-2] Name=gpu Type=h100 File=/dev/nvidia[0-7] Flags=explicit";
    let rig = Rig::up_recent(&[("RIG_GRES", gres), ("RIG_NODE_GRES", "gpu:h100:8")]);
    let daemon = rig.daemon("dgx1");
    let running = rig.submit("alice", "-w dgx1 --exclusive", "sleep 600");
    rig.await_state(&running, "RUNNING");
    let shown = rig.sgpu("dgx1", "alice", "--json").json();
    assert!([json!(0), json!(null)].contains(&shown["jobs"][0]["gpus"]), "{shown:#}");
    assert_eq!(shown["total"]["gpus_allocated"], 0);

    // The second job starts and ends while the daemon is away.
    daemon.stop(Signal::SIGTERM);
    rig.slurm(&format!("scancel {running}"));
    rig.await_state(&rig.submit("alice", "-w dgx1 --exclusive", "sleep 2"), "COMPLETED");
    let _daemon = rig.daemon("dgx1");
    let with_gpu = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 1");
    rig.ended("dgx1", &with_gpu);
    assert_eq!(
        rig.sgpu("dgx1", "root", "history -a -Pn -o jobid").ok().out,
        format!("{with_gpu}\n")
    );
}

#[test]
fn forty_tasks_without_gpus_are_booked_none() {
    let rig = Rig::up(&[]);
    rig.configure("dgx1", "[slurm]\ninterval = '1s'");
    let _daemon = rig.daemon("dgx1");
    let array = rig.submit("bob", "-w dgx1 --array=1-40 -o /dev/null", "sleep 600");
    rig.await_state(&array, "RUNNING");
    let queue = rig.sgpu("dgx1", "bob", "--json").json();
    assert_eq!(each(&queue["jobs"], "gpus"), json!(vec![0; 40]));

    // When these have their final state, the daemon has seen the tasks running, and then ended.
    let first = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 2");
    let held = number(&rig.ended("dgx1", &first)["gpu_seconds"]);
    rig.slurm(&format!("scancel {array}"));
    rig.await_state(&array, "CANCELLED");
    let second = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 2");
    let held = held + number(&rig.ended("dgx1", &second)["gpu_seconds"]);
    assert_eq!(rig.sgpu("dgx1", "root", "history -u bob --json").json()["jobs"], json!([]));
    near(&rig.report("dgx1")["total"]["gpu_seconds"], held, 0.01);
}

#[test]
fn shards_and_mps_hold_their_share_and_are_estimated_from_their_processes() {
    let rig = Rig::up(&[]);
    for (node, requests, shares) in
        [("dgx2", ["shard:2", "shard:1"], [0.5, 0.25]), ("dgx1", ["mps:50", "mps:25"], [0.5, 0.25])]
    {
        let _daemon = rig.daemon(node);
        let jobs = [(requests[0], 20), (requests[1], 70)].map(|(gres, used)| {
            rig.submit(
                "alice",
                &format!("-w {node} --gres={gres}"),
                &format!("GPUS=${{SLURM_JOB_GPUS:-7}} gpu-work 8 {used}"),
            )
        });
        // 20% of the card is 40% of half of it, and no hold is busier than its share.
        for (job, (share, utilization)) in jobs.iter().zip(shares.into_iter().zip([40.0, 100.0])) {
            let run = rig.ended(node, job);
            assert_eq!(
                [&run["devices"][0]["share"], &run["gpus"], &run["estimated"]],
                [&json!(share), &json!(0), &json!(true)]
            );
            near(&run["gpu_seconds"], number(&run["elapsed_seconds"]) * share, 0.01);
            near(&run["utilization_percent"], utilization, utilization * 0.2);
        }
        rig.report(node);
    }
}

#[test]
fn a_job_that_began_before_sgpu_was_installed_is_adopted() {
    let rig = Rig::up(&[("RIG_PROLOG", "/bin/true")]);
    rig.set_gpus("dgx1", "gpu 0-7\ngpu 1-2 util=70");
    rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 600");
    wait_until("three seconds of it", || {
        rig.slurm(&format!("squeue -h -j {job} -o %M")).trim() >= "0:04"
    });
    let _daemon = rig.daemon("dgx1");
    rig.runs_when("dgx1", &job, "a reading", |runs| whole(&runs[0]["utilization_percent"]) == 70);
    rig.slurm(&format!("scancel {job}"));

    let run = rig.ended("dgx1", &job);
    assert_eq!(
        [&run["start_known_by"], &run["end_known_by"], &run["state"]],
        ["slurm", "hook", "CANCELLED"]
    );
    assert_eq!(each(&run["devices"], "index"), json!([1, 2]));
    assert!(number(&run["unmeasured_gpu_seconds"]) >= 6.0);
    rig.report("dgx1");
}
