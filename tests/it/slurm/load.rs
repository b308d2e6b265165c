//! What the daemons cost Slurm's controller, by its own count of the calls that it serves.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::json;

use super::cluster::cluster;
use super::rig::{Rig, SLURM_PREFIX};
use crate::support::*;

const LISTINGS: [&str; 2] = ["REQUEST_JOB_INFO", "REQUEST_NODE_INFO"];

/// The calls of each kind since the last `sdiag --reset`.
fn calls(rig: &Rig) -> BTreeMap<String, u32> {
    let count = |line: &str| {
        let kind = line.split_whitespace().next().filter(|word| word.starts_with("REQUEST_"))?;
        let count = line.split_once("count:")?.1.split_whitespace().next()?.parse().ok()?;
        Some((kind.to_owned(), count))
    };
    rig.slurm("sdiag").lines().filter_map(count).collect()
}

fn assert_nothing_was_listed(calls: &BTreeMap<String, u32>) {
    let listings = LISTINGS.map(|kind| calls.get(kind).copied().unwrap_or(0));
    assert_eq!(listings, [0, 0], "{calls:#?}");
}

/// Starts a cluster whose collector can be kept from asking Slurm, so that sdiag counts only the
/// nodes' calls. While the file `quiet` exists, the collector's commands fail, and so it keeps its
/// last listing. Each failure leaves a line in that file.
fn cluster_with_a_quiet_switch(rig: &Rig) -> (Service, [Service; 2]) {
    let quiet = rig.path("quiet");
    let wrapper = format!(
        "#!/bin/sh\nif [ -e {0} ] && [ \"$(uname -n)\" = head ]; then echo >>{0}; exit 1; fi\n\
         exec {SLURM_PREFIX}/bin/${{0##*/}} \"$@\"\n",
        quiet.display()
    );
    fs::write(rig.path("draft"), wrapper).unwrap();
    let bin = rig.path("wrapped");
    for program in ["squeue", "sinfo", "scontrol"] {
        succeed(Command::new("install").arg("-D").arg(rig.path("draft")).arg(bin.join(program)));
    }
    cluster(rig, &format!("[slurm]\ninterval = '2s'\nbin_dir = {bin:?}"))
}

fn count_only_the_nodes(rig: &Rig) {
    fs::write(rig.path("quiet"), "").unwrap();
    wait_until("a quiet collector", || !fs::read(rig.path("quiet")).unwrap().is_empty());
    rig.slurm("sdiag --reset");
}

#[test]
fn with_a_collector_twenty_jobs_add_no_listing_of_all_jobs_or_all_nodes() {
    let rig = Rig::up(&[]);
    let _services = cluster_with_a_quiet_switch(&rig);
    count_only_the_nodes(&rig);

    let mut jobs = vec![rig.submit("bob", "-N2 --exclusive", "sleep 1")];
    jobs.extend((1..20).map(|_| rig.submit("alice", "--gres=gpu:1", "sleep 1")));
    for job in &jobs {
        assert_eq!(rig.ended("head", job)["state"], "COMPLETED");
    }
    let calls = calls(&rig);
    assert_nothing_was_listed(&calls);
    assert!(calls["REQUEST_JOB_INFO_SINGLE"] >= 20, "{calls:#?}");
}

#[test]
fn with_a_collector_a_job_that_had_no_hooks_is_found_even_after_its_end() {
    let rig = Rig::up(&[("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")]);
    let (_collector, [first, _second]) = cluster(&rig, "[slurm]\ninterval = '1s'");
    first.stop(nix::sys::signal::Signal::SIGTERM);
    let jobs = ["--gres=gpu:3", "--exclusive"]
        .map(|flags| rig.submit("alice", &format!("-w dgx1 {flags}"), "sleep 2"));
    rig.await_state(&jobs.join(","), "COMPLETED");

    let _again = rig.daemon("dgx1");
    for (job, gpus) in jobs.iter().zip([3.0, 8.0]) {
        let run = rig.ended("head", job);
        near(&run["gpu_seconds"], gpus * number(&run["elapsed_seconds"]), 0.01);
    }
}

#[test]
fn a_node_whose_collector_cannot_ask_slurm_finds_jobs_by_their_processes() {
    // Before 23.02, scontrol cannot say which GPUs a job has without loading every node.
    let rig = Rig::up_recent(&[("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")]);
    let collector = "[collector]\nurl = 'http://head:9410'\nlisten = 'head:9410'\ninterval = '2s'";
    rig.configure("head", &format!("{collector}\n[slurm]\nbin_dir = '/nonexistent'"));
    rig.configure("dgx1", &format!("{collector}\n[slurm]\ninterval = '1s'"));
    let collector = Service::start(
        &mut rig.command("head", "root", &["sgpu", "collector"]),
        rig.path("collector.log"),
    );
    wait_until("the collector", || collector.log().contains("answering at"));
    rig.slurm("sdiag --reset");
    let _daemon = rig.daemon("dgx1");

    rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 600");
    assert_eq!(each(&rig.running("head", &job, 2.0)["devices"], "index"), json!([1, 2]));
    rig.slurm(&format!("scancel {job}"));
    assert_eq!(rig.ended("head", &job)["state"], "CANCELLED");
    assert_nothing_was_listed(&calls(&rig));
}
