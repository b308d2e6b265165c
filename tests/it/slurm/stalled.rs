//! Jobs that hang while their GPUs read as busy.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

const INTERVAL: f64 = 2.0;
const SETTINGS: &str = "[sampling]\ninterval = \"2s\"\n[findings]\nstalled = \"8s\"";
const WORK: &str = "util=98 mem_util=40 power=500";
const SPIN: &str = "util=100 mem_util=0 power=110";
const IDLE: &str = "util=0 mem_util=0 power=70";

/// Changes a node's GPUs from now on, and returns the time of that change.
fn script(rig: &Rig, node: &str, lines: &str) -> f64 {
    let state = rig.run_file(node, "gpus/state");
    script_gpus(&state, lines);
    let timeline = fs::read_to_string(state).unwrap();
    timeline.lines().rev().find_map(|line| line.strip_prefix("at ")?.parse().ok()).unwrap()
}

fn finding(run: &Value) -> Option<&str> {
    let findings = run["findings"].as_array().unwrap();
    findings.iter().find(|finding| finding["code"] == "stalled")?["message"].as_str()
}

fn await_stalled_time(rig: &Rig, host: &str, job: &str, gpu_seconds: f64) -> Value {
    let has_it = |runs: &[Value]| runs[0]["stalled_gpu_seconds"].as_f64() >= Some(gpu_seconds);
    rig.runs_when(host, job, "stalled time", has_it)[0].take()
}

#[test]
fn a_job_that_hangs_is_found_and_those_that_compute_or_pause_are_not() {
    let rig = Rig::up(&[]);
    rig.configure("dgx1", SETTINGS);
    rig.set_gpus("dgx1", &format!("gpu 0-7 {WORK}"));
    let _daemon = rig.daemon("dgx1");
    // Slurm gives out the GPUs in order, so these jobs get 0-1, 2-3, 4-5 and 6-7.
    let jobs = ["hung", "compute", "checkpoint", "barrier"].map(|name| {
        let job = rig.submit("alice", &format!("-w dgx1 --gres=gpu:2 -J {name}"), "sleep 600");
        rig.await_state(&job, "RUNNING");
        job
    });
    let [hung, others @ ..] = &jobs;
    let worked = rig.running("dgx1", &others[2], 8.0);
    assert_eq!(each(&worked["devices"], "index"), json!([6, 7]));

    // The last job waits for a checkpoint in a barrier, for 5 s in every 8.
    let changes = format!(
        "gpu 0-1 {SPIN}\ngpu 2-3 util=100 mem_util=0 power=480\ngpu 4-5 {IDLE}\n\
         gpu 6-7 util=100 mem_util=0:5,40:3 power=110:5,500:3"
    );
    let began = script(&rig, "dgx1", &changes);
    await_stalled_time(&rig, "dgx1", hung, 20.0);
    // A live view waits for under a second, so on a loaded machine it may have to be asked again.
    let queue = wait_for("the queue with its stalls", || {
        let queue: Value = serde_json::from_str(&rig.sgpu("dgx1", "alice", "--json").out).ok()?;
        queue["jobs"][0]["stalled_for_seconds"].is_number().then_some(queue)
    });
    let marks = each(&queue["jobs"], "stalled_for_seconds");
    assert!(number(&marks[0]) >= 10.0 && (1..4).all(|job| marks[job] == 0.0), "{marks}");
    wait_until("the column", || rig.sgpu("dgx1", "alice", "").out.contains("STALLED"));

    rig.slurm(&format!("scancel {}", jobs.join(" ")));
    let run = rig.ended("dgx1", hung);
    let hung_for = seconds(&run["end"]) - began;
    near(&run["stalled_gpu_seconds"], 2.0 * hung_for, 2.0 * INTERVAL);
    near(&json!(seconds(&run["stalls"][0]["start"])), began, INTERVAL);
    assert!(number(&run["stalled_gpu_seconds"]) < number(&run["busy_gpu_seconds"]));
    says(finding(&run).unwrap(), &["was stalled for", "to a flat 11"]);
    // The first quiet sample can have some work in it. Power is flat within 15%, so that sample has
    // at most 130 W, and it is one of at least four.
    near(&run["stalls"][0]["power_watts"], 110.0, 5.0);
    for job in others {
        let other = rig.ended("dgx1", job);
        assert_eq!((finding(&other), number(&other["stalled_gpu_seconds"])), (None, 0.0));
    }

    let stalled = number(&run["stalled_gpu_seconds"]);
    near(&rig.report("dgx1")["total"]["stalled_gpu_seconds"], stalled, 0.01);
    says(&rig.sgpu("dgx1", "alice", "report --since yesterday").ok().out, &["Stalled", "STALLED"]);
    says(&rig.sgpu("dgx1", "alice", "history").ok().out, &["STALLED"]);
}

#[test]
fn a_hang_across_makes_and_nodes_names_its_suspect_and_survives_a_restart() {
    let rig = Rig::up_with_amd(&[]);
    for node in ["dgx1", "dgx2"] {
        rig.set_gpus(node, &format!("gpu 0-7 {WORK}"));
    }
    // A gap as long as `stalled` ends a stall, and a restart can take seconds on a loaded machine.
    let (_collector, [nvidia, _amd]) = cluster(&rig, &SETTINGS.replace("8s", "20s"));
    let job = rig.submit("alice", "-N2 --gres=gpu:2", "sleep 600");
    rig.runs_when("head", &job, "work on both nodes", |runs| {
        runs[0]["missing_nodes"] == json!([]) && number(&runs[0]["gpu_seconds"]) > 24.0
    });
    script(&rig, "dgx1", &format!("gpu 0-1 {SPIN}"));
    let began = script(&rig, "dgx2", &format!("gpu 0 {SPIN}\ngpu 1 {IDLE}"));
    let before = await_stalled_time(&rig, "head", &job, 20.0);
    says(finding(&before).unwrap(), &["has been stalled", "GPU 1 of dgx2 differed"]);

    nvidia.stop(Signal::SIGTERM);
    let _nvidia = rig.daemon("dgx1");
    let restarted = now();
    let run = await_stalled_time(&rig, "head", &job, 3.0 * (restarted - began + INTERVAL));
    assert_eq!(run["stalls"].as_array().unwrap().len(), 1, "{run}");
    near(&json!(seconds(&run["stalls"][0]["start"])), began, 2.0 * INTERVAL);
    let own = rig.sgpu("dgx1", "root", "history --json --db /run/sgpu-state/sgpu.db").json();
    assert_eq!(own["jobs"][0]["stalled_gpu_seconds"], Value::Null, "one node cannot judge it");
}
