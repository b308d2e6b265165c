//! Jobs on a real Slurm get the utilization, energy and time that they truly had.

use std::ops::Range;

use serde_json::{Value, json};

use super::rig::Rig;
use crate::support::*;

/// The exact mean, over a run, of the stand-in's wave `HIGH:ON,LOW:OFF`.
fn wave_mean(run: &Value, high: (f64, f64), low: (f64, f64)) -> f64 {
    let start = seconds(&run["start"]);
    let end = seconds(&run["end"]);
    wave_integral(start..end, high, low) / (end - start)
}

/// The integral of that wave between two Unix times.
pub fn wave_integral(time: Range<f64>, (high, on): (f64, f64), (low, off): (f64, f64)) -> f64 {
    let integral = |t: f64| {
        let cycles = (t / (on + off)).floor();
        let rest = t % (on + off);
        cycles * (high * on + low * off) + high * rest.min(on) + low * (rest - on).max(0.0)
    };
    integral(time.end) - integral(time.start)
}

#[test]
fn short_jobs_on_a_square_wave_are_measured_at_the_default_interval() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx1", "gpu 0-7 util=100:3,0:4 power=600:3,100:4");
    let _daemon = rig.daemon("dgx1");
    let long = rig.submit("alice", "-w dgx1 --gres=gpu:2 -J long", "sleep 20");
    let short = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 4");

    let run = rig.ended("dgx1", &long);
    near(&run["utilization_percent"], wave_mean(&run, (100.0, 3.0), (0.0, 4.0)), 2.0);
    let joules = wave_mean(&run, (600.0, 3.0), (100.0, 4.0)) * number(&run["gpu_seconds"]);
    near(&run["energy_joules"], joules, joules * 0.02);
    near(&run["unmeasured_gpu_seconds"], 0.0, 0.5);
    let facts = ["name", "user", "state", "cluster", "start_known_by", "end_known_by"];
    assert_eq!(facts.map(|key| &run[key]), ["long", "alice", "COMPLETED", "rig", "hook", "hook"]);

    let run = rig.ended("dgx1", &short);
    near(&run["utilization_percent"], wave_mean(&run, (100.0, 3.0), (0.0, 4.0)), 5.0);
    near(&run["measured_gpu_seconds"], number(&run["gpu_seconds"]), 0.25);
}

#[test]
fn gpu_seconds_agree_with_sacct() {
    let rig = Rig::up(&[("RIG_DBD", "1")]);
    let _daemon = rig.daemon("dgx1");
    let plain = rig.submit("alice", "-w dgx1 --gpus=3", "sleep 6; exit 3");
    let array = rig.submit("bob", "-w dgx1 --gres=gpu:h100:1 --array=1-2", "sleep 3");
    let requeued = rig.submit(
        "bob",
        "-w dgx1 --gres=gpu:2",
        "[ \"$SLURM_RESTART_COUNT\" ] || sleep 600; sleep 3",
    );
    rig.running("dgx1", &requeued, 6.0);
    rig.slurm(&format!("scontrol requeue {requeued}"));
    rig.ended("dgx1", &requeued);
    rig.slurm(&format!("scontrol update job {requeued} StartTime=now"));
    let failed = rig.ended("dgx1", &plain);
    assert_eq!(
        [&failed["state"], &failed["exit_code"], &failed["account"]],
        ["FAILED", "3:0", "vision"]
    );
    rig.ended_runs("dgx1", &array, 2);
    rig.ended_runs("dgx1", &requeued, 2);

    let rows = wait_for("sacct", || {
        let rows = rig.slurm("sacct -a -X -D -Pn -o JobIDRaw,Start,ElapsedRaw,State,AllocTRES");
        (rows.lines().count() == 5 && !rows.contains("RUNNING")).then_some(rows)
    });
    let runs = rig.sgpu("dgx1", "root", "history --json").json()["jobs"].take();
    assert_eq!(runs.as_array().unwrap().len(), 5);
    for row in rows.lines() {
        let [id, start, elapsed, state, tres] = row.split('|').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let [id, start, elapsed] = [id, start, elapsed].map(|text| text.parse::<f64>().unwrap());
        let gpus: f64 = tres
            .split(',')
            .find_map(|item| item.strip_prefix("gres/gpu="))
            .unwrap()
            .parse()
            .unwrap();
        let is_same_run =
            |run: &&Value| run["raw_id"] == id && (seconds(&run["start"]) - start).abs() <= 2.0;
        let run = runs.as_array().unwrap().iter().find(is_same_run).expect(row);
        near(&run["gpu_seconds"], elapsed * gpus, 2.0 * gpus);
        assert_eq!(run["state"], state);
    }
}

#[test]
fn a_held_gpu_with_no_process_reads_zero() {
    for flags in ["Alloc", ""] {
        let rig = Rig::up(&[("RIG_PROLOG_FLAGS", flags)]);
        rig.configure("dgx1", "[slurm]\ninterval = \"2s\"");
        let _daemon = rig.daemon("dgx1");
        succeed(&mut rig.command(
            "head",
            "alice",
            &["salloc", "-w", "dgx1", "--gres=gpu:2", "sleep", "5"],
        ));
        let run = rig.ended("dgx1", "1");
        assert_eq!(whole(&each(&run["devices"], "utilization_percent")), json!([0, 0]), "{flags}");
        assert_eq!(run["zero_gpu_seconds"], run["measured_gpu_seconds"]);
        assert!(number(&run["zero_gpu_seconds"]) > 8.0);
        assert_eq!(run["start_known_by"], if flags.is_empty() { "slurm" } else { "hook" });
    }
}

#[test]
fn processes_cpu_time_and_ram_are_the_jobs_own() {
    // Only one rig at a time can have cgroups, and only on cgroup v1.
    let has_v1 = std::path::Path::new("/sys/fs/cgroup/freezer/tasks").exists();
    for cgroups in ["", if has_v1 { "1" } else { "" }] {
        let rig = Rig::up(&[("RIG_CGROUP", cgroups)]);
        let _daemon = rig.daemon("dgx1");
        let cpu_load = "perl -e '$x = 1 x 1e8; 1 while (times)[0] + (times)[1] < 1; sleep 600' &";
        let job = rig.submit(
            "alice",
            "-w dgx1 --gres=gpu:1",
            &format!("{cpu_load} gpu-work 600 70 9000"),
        );
        let used = |run: &Value| {
            run["cpu_seconds"].as_f64() >= Some(1.0) && run["memory_peak_mib"] == 9000
        };
        let run = &rig.runs_when("dgx1", &job, "its CPU time", |runs| used(&runs[0]))[0];
        near(&run["cpu_seconds"], 1.25, 0.25);
        near(&run["ram_peak_mib"], 160.0, 70.0);
        let process = &run["devices"][0]["processes"][0];
        assert_eq!([&process["name"], &process["raw_id"]], [&json!("gpu-work"), &run["raw_id"]]);
    }
}

#[test]
fn use_outside_slurm_is_counted_once_and_a_foreign_process_is_flagged() {
    let rig = Rig::up(&[]);
    rig.configure("dgx1", "[sampling]\ninterval = \"1s\"");
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "GPUS=6 gpu-work 600 50");
    rig.running("dgx1", &job, 1.0);
    // A stored sample is the mean of a second, so the first or the last one can mix this work
    // with idle time. That costs up to a third of a second of work, which must stay below 3 points.
    succeed(rig.command("dgx1", "bob", &["gpu-work", "12", "80"]).env("GPUS", "0,5"));
    rig.slurm(&format!("scancel {job}"));

    let run = rig.ended("dgx1", &job);
    assert_eq!(each(&run["findings"], "code"), json!(["gpu_not_held", "stranger_on_gpu"]));
    let report = rig.report("dgx1");
    let bobs_use = report["outside_slurm"]
        .as_array()
        .unwrap()
        .iter()
        .find(|group| group["key"] == "bob")
        .unwrap();
    near(&bobs_use["gpu_seconds"], 11.0, 1.5);
    near(&bobs_use["utilization_percent"], 80.0, 3.0);
    assert_eq!(each(&report["groups"], "key"), json!(["alice"]));
}
