//! A job's CPU time and peak RAM.

use std::fs;
use std::process::Command;

use super::rig::Rig;
use crate::support::*;

#[test]
fn a_spike_and_the_last_seconds_are_counted_and_an_instant_is_unknown() {
    // A TaskEpilog keeps the slurmstepd alive after its task, however busy this machine is.
    let scripts = open_folder();
    let task_epilog = scripts.path().join("task-epilog");
    fs::write(
        scripts.path().join("draft"),
        "#!/bin/sh\n[ $SLURM_JOB_NAME != last ] || /bin/sleep 1\n",
    )
    .unwrap();
    succeed(Command::new("install").arg(scripts.path().join("draft")).arg(&task_epilog));
    let rig = Rig::up(&[("RIG_CONF", &format!("TaskEpilog={}", task_epilog.display()))]);
    let _daemon = rig.daemon("dgx1");

    // A job is polled each second at first, and every five seconds from its tenth on.
    let wait = "select undef, undef, undef, 0.02 until time > $^T + 11 and time % 5 == 1";
    let spike = "vec($x, 3e8, 8) = 1; undef $x";
    let burn = "$t = (times)[0]; 1 while (times)[0] < $t + 0.5";
    let report = "print((times)[0] + (times)[1])";
    let last = rig.submit(
        "alice",
        "-w dgx1 --gres=gpu:1 -J last -o last.out",
        &format!("perl -e '{spike}; {wait}; {burn}; {report}'"),
    );
    let instants = rig.submit("bob", "-w dgx1 --gres=gpu:1 --array=1-4", "sleep 0.3");

    let run = rig.ended("dgx1", &last);
    let cpu_seconds = fs::read_to_string(rig.path("rig/home/alice/last.out")).unwrap();
    near(&run["cpu_seconds"], cpu_seconds.parse().unwrap(), 0.1);
    near(&run["ram_peak_mib"], 295.0, 15.0);
    for run in rig.ended_runs("dgx1", &instants, 4).as_array().unwrap() {
        // On a slow machine even such a job may last long enough to be measured.
        let was_slow =
            number(&run["elapsed_seconds"]) >= 1.0 && run["ram_peak_mib"].as_i64() > Some(0);
        assert!(
            was_slow || (run["cpu_seconds"].is_null() && run["ram_peak_mib"].is_null()),
            "{run}"
        );
    }
}

/// Stands for a step of the job 770001. Its one process is in the job's cgroup, and eight are not.
const STEP: &str = r#"
    for nth in 1 2 3 4; do sleep 600 & done
    sleep 600 &
    echo $! >"$JOB_CGROUP/cgroup.procs"
    for nth in 1 2 3 4; do sleep 600 & done
    echo ready
    read -r _
    kill $(jobs -p)
    wait
"#;

/// The cgroup is real. Its counters are written by the test, because this machine's cgroups may
/// be of either version, and have limits that a test must stay inside.
#[test]
fn the_cgroups_figures_stand_while_processes_are_outside_it_and_its_peak_shows_a_spike() {
    const JOB: u32 = 770_001;
    let node = Node::new("gpu 0", "");
    let cgroup = format!("slurm_test{}/job_{JOB}", std::process::id());
    let counters = node.path("counters").join(&cgroup);
    fs::create_dir_all(&counters).unwrap();
    let count = |name: &str, text: String| {
        fs::write(counters.join("draft"), text).unwrap();
        fs::rename(counters.join("draft"), counters.join(name)).unwrap();
    };
    count("memory.stat", format!("anon {}\nshmem 0\npgfault 0\n", 157 << 20));
    count("memory.current", format!("{}\n", 257 << 20));
    count("memory.peak", format!("{}\n", 257 << 20));
    count("cpu.stat", "usage_usec 7000000\n".to_owned());

    fs::create_dir(node.path("mount")).unwrap();
    succeed(Command::new("install").arg("/bin/bash").arg(node.path("slurmstepd")));
    let script = format!(
        "mount -t cgroup2 none mount && mkdir -p \"$JOB_CGROUP\" && \
         (exec -a 'slurmstepd: [{JOB}.batch]' ./slurmstepd -c \"$STEP\"); \
         rmdir \"$JOB_CGROUP\" \"${{JOB_CGROUP%/*}}\""
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "bash", "-c", &script]).current_dir(node.path(""));
    command.env("STEP", STEP).env("JOB_CGROUP", format!("mount/{cgroup}"));
    // The step ends, and removes its cgroup, when its input is closed.
    command.stdin(std::process::Stdio::piped()).stdout(fs::File::create(node.path("out")).unwrap());
    let mut step = command.spawn().unwrap();
    wait_until("the step", || fs::read_to_string(node.path("out")).unwrap().contains("ready"));

    let mut command = Command::new("unshare");
    command.args([
        "--mount",
        "sh",
        "-c",
        "mount --bind \"$0\" /sys/fs/cgroup && exec \"$1\" daemon",
    ]);
    command.arg(node.path("counters")).arg(&*SGPU);
    let plain = node.command(&[]);
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let _daemon = Service::start(command.env("PATH", "/usr/bin:/bin"), node.path("log"));
    wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
    node.hook("prolog", JOB, "0");
    let run = node.run_when(JOB, "its RAM", |run| run["ram_peak_mib"].is_number());
    assert_eq!(
        whole(&serde_json::json!([run["ram_peak_mib"], run["cpu_seconds"]])),
        serde_json::json!([157, 7])
    );

    count("memory.stat", format!("anon {}\nshmem 0\npgfault 9000000\n", 157 << 20));
    count("memory.peak", format!("{}\n", 1000 << 20));
    let run = node.run_when(JOB, "the spike", |run| run["ram_peak_mib"] != 157);
    assert_eq!(run["ram_peak_mib"], 900);
    step.wait().unwrap();
}
