//! A collector on the head node, with MUNGE unless a test says otherwise.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use super::rig::{Rig, SLURM_PREFIX};
use crate::support::wire::{claim, request};
use crate::support::*;

/// Starts the collector and both nodes' daemons. `settings` follow those under `[collector]`.
pub fn cluster(rig: &Rig, settings: &str) -> (Service, [Service; 2]) {
    for host in ["head", "dgx1", "dgx2"] {
        rig.configure(
            host,
            &format!(
                "[collector]\nurl = \"http://head:9410\"\n\
                 listen = \"head:9410\"\ninterval = \"2s\"\n{settings}"
            ),
        );
    }
    let collector = Service::start(
        &mut rig.command("head", "root", &["sgpu", "collector"]),
        rig.path("collector.log"),
    );
    wait_until("the collector", || collector.log().contains("answering at"));
    wait_until("its list of nodes", || {
        rig.sgpu("head", "root", "report").err.contains("no daemon has ever reported for dgx[1-2]")
    });
    let daemons = ["dgx1", "dgx2"].map(|node| rig.daemon(node));
    wait_until("both nodes", || {
        rig.sgpu("head", "root", "report --week --json").json()["nodes"] == json!(["dgx1", "dgx2"])
    });
    (collector, daemons)
}

#[test]
fn a_two_node_job_is_one_run_on_the_head_node_even_across_a_partition() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx1", "gpu 0-7 util=80");
    rig.set_gpus("dgx2", "gpu 0-7 util=40");
    let _services = cluster(&rig, "");
    let job = rig.submit("alice", "-N2 --gres=gpu:2 -J wide", "sleep 600");
    rig.runs_when("head", &job, "both nodes", |runs| {
        runs[0]["missing_nodes"] == json!([]) && number(&runs[0]["gpu_seconds"]) > 12.0
    });
    let queue = rig.sgpu("head", "alice", "--json").json();
    near(&queue["jobs"][0]["utilization_now_percent"], 60.0, 10.0);

    rig.slurm("iptables -A INPUT -p tcp --dport 9410 -j DROP");
    rig.slurm(&format!("scancel {job}"));
    let own = ["dgx1", "dgx2"].map(|node| rig.ended(node, &job));
    says(
        &rig.sgpu("dgx1", "alice", "history").ok().err,
        &["only this node's own records", "no answer in time"],
    );
    rig.slurm("iptables -F INPUT");

    rig.runs_when("head", &job, "its end", |runs| {
        runs[0]["state"] == "CANCELLED" && runs[0]["missing_nodes"] == json!([])
    });
    let runs = rig.sgpu("head", "alice", &format!("job {job} --json")).json()["runs"].take();
    assert_eq!(runs.as_array().unwrap().len(), 1);
    assert_eq!(
        [&runs[0]["name"], &runs[0]["gpus"], &runs[0]["nodes"]],
        [&json!("wide"), &json!(4), &json!(["dgx1", "dgx2"])]
    );
    assert_eq!(whole(&each(&runs[0]["devices"], "utilization_percent")), json!([80, 80, 40, 40]));
    for key in ["gpu_seconds", "busy_gpu_seconds", "energy_joules"] {
        near(&runs[0][key], own.iter().map(|run| number(&run[key])).sum(), 0.0001);
    }
    rig.sgpu("head", "root", "admin check").ok();
}

#[test]
fn a_node_whose_state_is_wiped_counts_each_gpu_second_once() {
    let rig = Rig::up(&[]);
    let (_collector, [first, _second]) = cluster(&rig, "");
    let [long, short] = ["gpu:2", "gpu:1"]
        .map(|gres| rig.submit("alice", &format!("-w dgx1 --gres={gres}"), "sleep 600"));
    rig.running("head", &short, 3.0);
    first.stop(Signal::SIGKILL);
    rig.slurm(&format!("scancel {short}"));
    rig.await_state(&short, "CANCELLED");
    fs::remove_dir_all(rig.run_file("dgx1", "sgpu-state")).unwrap();

    let _again = rig.daemon("dgx1");
    let booked = number(&rig.report("head")["total"]["gpu_seconds"]);
    rig.running("head", &long, booked + 4.0);
    rig.slurm(&format!("scancel {long}"));
    let runs = [(&long, 2.0), (&short, 1.0)].map(|(job, gpus)| {
        let run = rig.ended("head", job);
        assert_eq!([&run["state"], &run["gpus"]], [&json!("CANCELLED"), &json!(gpus as u32)]);
        near(&run["gpu_seconds"], gpus * number(&run["elapsed_seconds"]), 0.01);
        run
    });
    let [from, to] = ["start", "end"].map(|edge| runs[0][edge].as_str().unwrap());
    let report =
        rig.sgpu("head", "root", &format!("report -w dgx1 -S {from} -E {to} --json")).json();
    near(&report["total"]["capacity_gpu_seconds"], 8.0 * number(&runs[0]["elapsed_seconds"]), 0.01);
    near(
        &rig.report("head")["total"]["gpu_seconds"],
        runs.iter().map(|run| number(&run["gpu_seconds"])).sum(),
        0.01,
    );
    rig.sgpu("head", "root", "admin check").ok();
}

#[test]
fn idle_nodes_leave_slurm_alone_and_still_learn_of_drains_and_of_jobs_without_hooks() {
    let rig = Rig::up(&[("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")]);
    let (bin, calls) = (rig.path("counted"), rig.path("calls"));
    fs::write(
        rig.path("draft"),
        format!(
            "#!/bin/sh\nuname -n >>{}\nexec {SLURM_PREFIX}/bin/${{0##*/}} \"$@\"\n",
            calls.display()
        ),
    )
    .unwrap();
    for program in ["squeue", "sinfo", "scontrol"] {
        succeed(Command::new("install").arg("-D").arg(rig.path("draft")).arg(bin.join(program)));
    }
    let _services = cluster(&rig, &format!("[slurm]\ninterval = \"1s\"\nbin_dir = {bin:?}"));
    let count = |host: &str| fs::read_to_string(&calls).unwrap().matches(host).count();
    let await_rounds = |rounds: usize| {
        let until = count("head") + 2 * rounds;
        wait_until("the collector's questions", || count("head") >= until);
    };
    await_rounds(4);
    let before = count("dgx");
    await_rounds(5);
    rig.slurm("scontrol update node=dgx2 state=drain reason=test");
    wait_until("the drain", || {
        number(&rig.report("head")["total"]["unavailable_gpu_seconds"]) > 16.0
    });
    assert_eq!(count("dgx"), before);

    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 600");
    assert_eq!(each(&rig.running("head", &job, 2.0)["devices"], "index"), json!([0, 1]));
    rig.slurm(&format!("scancel {job}"));
    assert_eq!(rig.ended("head", &job)["state"], "CANCELLED");
}

#[test]
fn munge_says_who_asks() {
    let rig = Rig::up(&[]);
    let _services = cluster(&rig, "");
    let sign = |user: &str, claim: &str| {
        format!("Munge {}", succeed(&mut rig.command("head", user, &["munge", "-s", claim])).trim())
    };
    let send = |request: &str| {
        succeed(&mut rig.command(
            "head",
            "bob",
            &["bash", "-c", "exec 3<>/dev/tcp/head/9410; printf %s \"$0\" >&3; cat <&3", request],
        ))
    };
    let post = |route: &str, claim: &str, body: &str| {
        request(route, &sign("alice", claim), body.len(), body)
    };
    let (runs, push) = ("/v1/runs", "/v1/push");
    let good = post(runs, &claim(runs, b"{}"), "{}");
    says(&send(&good), &["200 OK"]);
    for (request, words) in [
        (good, ["401", "replay"]),
        (post(runs, &claim(runs, b"{}"), "[]"), ["401", "altered"]),
        (
            post(runs, &claim(runs, b"{}").replacen('{', "{\"user\":0,", 1), "{}"),
            ["401", "only root may ask for another"],
        ),
        (post(push, &claim(push, b""), ""), ["403", "only root may send"]),
    ] {
        says(&send(&request), &words);
    }
    rig.sgpu("head", "alice", "admin retire dgx1").fails(1, &["only root"]);
}

#[test]
fn with_a_key_a_login_host_vouches_and_privacy_holds() {
    let rig = Rig::up(&[("RIG_CONF", "PrivateData=jobs")]);
    write_secret(&rig.path("key"), &"k".repeat(32));
    let settings = format!(
        "key_file = {:?}\n[access]\nadmins = [\"daemon\"]\ncoordinators.speech = [\"alice\"]",
        rig.path("key")
    );
    let _services = cluster(&rig, &settings);
    for (user, account) in [("alice", "vision"), ("bob", "speech"), ("bob", "own")] {
        let job = rig.submit(user, &format!("--gres=gpu:1 -A {account}"), "sleep 1");
        rig.ended("head", &job);
    }
    rig.sgpu("head", "bob", "history")
        .fails(1, &["`systemctl enable --now sgpu`", "need the daemon to sign their requests"]);

    let _login = Service::start(
        &mut rig.command("head", "root", &["sgpu", "daemon"]),
        rig.path("login.log"),
    );
    wait_until("the login host's daemon", || rig.sgpu("head", "bob", "history").code == Some(0));
    fs::create_dir(rig.path("rig/home/daemon")).unwrap();
    for host in ["head", "dgx2"] {
        for (user, ids) in [
            ("bob", json!(["3", "2"])),
            ("alice", json!(["2", "1"])),
            ("daemon", json!(["3", "2", "1"])),
        ] {
            let ran = rig.sgpu(host, user, "history -a --json");
            assert!(!ran.err.contains("NVML") && !ran.err.contains("driver"), "{}", ran.err);
            assert_eq!(each(&ran.json()["jobs"], "job_id"), ids, "{user} on {host}");
        }
    }
    assert_eq!(rig.report("head")["nodes"], json!(["dgx1", "dgx2"]));
}
