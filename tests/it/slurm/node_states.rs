//! What the live views and `free` make of nodes that are not simply idle or busy.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::install::program;
use super::rig::Rig;
use crate::support::*;

const POWER_SAVING: &str =
    "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=3600\nSuspendTimeout=1";

/// The first node of each place that `free` offers.
fn offered(free: &Value) -> Vec<&str> {
    let places = free["places"].as_array().unwrap();
    places.iter().map(|place| place["nodes"][0].as_str().unwrap()).collect()
}

/// Has `sed` edit what the real sinfo prints.
fn edit_sinfo(rig: &Rig, script: &str) {
    let real = rig.path("rig/bin/sinfo");
    program(&rig.path("sinfo"), &format!("{} \"$@\" | sed -E '{script}'", real.display()));
}

#[test]
fn free_knows_who_may_share_a_node() {
    let rig = Rig::up(&[("RIG_CONF", "PrivateData=jobs")]);
    let free = |user, flags| rig.sgpu("head", user, &format!("free --json {flags}")).json();
    let owner = rig.submit("bob", "-w dgx1 --gres=gpu:1 --exclusive=user -t 60", "sleep 600");
    rig.await_state(&owner, "RUNNING");
    assert_eq!(offered(&free("alice", "")), ["dgx2"]);
    assert_eq!(offered(&free("bob", "")), ["dgx1", "dgx2"]);

    rig.slurm("scontrol create reservation ReservationName=two start=now duration=300 nodes=dgx2 corecnt=2 users=bob");
    wait_until("the reservation", || rig.slurm("sinfo -h -n dgx2 -o %T").contains("reserved"));
    let node = rig.sgpu("head", "alice", "-w dgx2 --json").json()["nodes"][0].take();
    assert_eq!([&node["gpus_free"], &node["cpus_free"]], [8, 62]);
    let beside = free("alice", "--gpus 8 --cpus 62");
    assert_eq!(beside["starts_now"], true, "{beside:#}");
    assert_eq!(beside["places"][0]["cpus_free"], 62);
    assert_eq!(free("alice", "--gpus 8 --cpus 63")["starts_now"], false);
    // Two cores are too few for this request, so bob is not sent into his reservation.
    let flags = &beside["places"][0]["sbatch"];
    assert_eq!(&free("bob", "--gpus 8 --cpus 62")["places"][0]["sbatch"], flags);
    rig.await_state(&rig.submit("alice", flags.as_str().unwrap(), "sleep 600"), "RUNNING");
}

#[test]
fn a_node_has_no_free_gpu_unless_its_state_and_its_use_are_known() {
    let rig = Rig::up(&[]);
    for (state, warning) in [
        ("idle+blocked", ""),
        ("idle+powering_down", ""),
        ("idle+napping", "does not know the node state `napping`"),
    ] {
        edit_sinfo(&rig, &format!("/^dgx1/s/idle/{state}/"));
        let queue = rig.sgpu("head", "alice", "--json");
        let free = rig.sgpu("head", "alice", "free --json");
        for ran in [&queue, &free] {
            assert_eq!(ran.err.matches("node state").count(), usize::from(!warning.is_empty()));
            says(&ran.err, &[warning]);
        }
        assert_eq!(each(&queue.json()["nodes"], "gpus_free"), json!([0, 8]), "{state}");
        assert_eq!(offered(&free.json()), ["dgx2"], "{state}");
    }

    edit_sinfo(&rig, "/^dgx1/s/gpu:h100:0[^~]*/(null)/");
    let queue = rig.sgpu("head", "alice", "--json");
    says(&queue.err, &["does not say which GPUs of dgx1 are in use"]);
    let nodes = queue.json()["nodes"].take();
    assert_eq!(each(&nodes, "gpus_total"), json!([8, 8]));
    assert_eq!(each(&nodes, "gpus_allocated"), json!([null, 0]));
    assert_eq!(each(&nodes, "gpus_free"), json!([null, 8]));
    assert_eq!(offered(&rig.sgpu("head", "alice", "free --json").json()), ["dgx2"]);
}

#[test]
fn in_a_federation_held_gpus_are_not_free() {
    let rig = Rig::up(&[("RIG_DBD", "1"), ("RIG_CONF", "FederationParameters=fed_display")]);
    rig.slurm("sacctmgr -i add federation labs clusters=rig");
    wait_until("the federation", || rig.slurm("scontrol show federation").contains("labs"));
    rig.await_state(&rig.submit("alice", "-w dgx1 --gres=gpu:8", "sleep 600"), "RUNNING");
    let queue = rig.sgpu("head", "alice", "--json").json();
    assert_eq!(each(&queue["nodes"], "gpus_free"), json!([0, 8]));
    assert_eq!(offered(&rig.sgpu("head", "alice", "free --json").json()), ["dgx2"]);
}

#[test]
fn a_node_that_is_powered_down_is_not_missed_and_is_offered_last() {
    // Slurm 22.05 would not list a powered-down cloud node.
    let rig = Rig::up_recent(&[("RIG_CONF", POWER_SAVING)]);
    // It is added late, since the rig waits for all of its nodes to be up.
    let conf = fs::read_to_string(rig.path("rig/slurm.conf")).unwrap();
    let cloud = "NodeName=cloud1 State=CLOUD Gres=gpu:h100:4";
    fs::write(rig.path("rig/slurm.conf"), format!("{conf}{cloud}\n")).unwrap();
    rig.slurm("scontrol reconfigure");
    wait_until("the cloud node", || rig.slurm("sinfo -hN -p main -o %T") == "idle~\nidle\nidle\n");
    // It waits for a list of nodes that never reported, which cloud1 must not be on.
    let (_collector, daemons) = cluster(&rig, "");
    let warnings = || rig.sgpu("head", "alice", "history").ok().err;
    assert!(!warnings().contains("cloud1"));
    let free = rig.sgpu("head", "alice", "free --json").json();
    assert_eq!(offered(&free), ["dgx1", "dgx2", "cloud1"]);
    assert_eq!(each(&free["places"], "needs_boot"), json!([false, false, true]));

    rig.running(
        "head",
        &rig.submit("alice", "-w dgx1 --gres=gpu:1 --no-requeue", "sleep 600"),
        1.0,
    );
    for daemon in daemons {
        daemon.stop(Signal::SIGTERM);
    }
    wait_until("both to be missed", || {
        warnings().contains("records from dgx[1-2] have not reached")
    });
    rig.sgpu("head", "root", "doctor").fails(1, &["collector"]);
    // The end of dgx1's job never reached the collector, so only dgx2 is excused.
    rig.slurm("scontrol update node=dgx1 state=power_down_force reason=test");
    wait_until("dgx1 to be off", || rig.slurm("sinfo -h -n dgx1 -o %T").contains(['~', '%']));
    rig.slurm("scontrol update node=dgx2 state=power_down");
    wait_until("dgx2 to be excused", || !warnings().contains("dgx[1-2]"));
    let lacking = rig.sgpu("head", "alice", "--json").json()["lacking_nodes"].take();
    assert_eq!(each(&lacking, "name"), json!(["dgx1"]));

    let _dgx1 = rig.daemon("dgx1");
    wait_until("dgx1's records", || !warnings().contains("have not reached"));
    rig.sgpu("head", "root", "doctor").ok();
}

#[test]
fn a_count_that_squeue_hides_comes_from_the_nodes_or_is_unknown() {
    let cases = ["gpus-per-socket", "ntasks-per-gpu"].map(|name| {
        let text = fs::read_to_string(repo(&format!("tests/cases/requests/{name}.json"))).unwrap();
        serde_json::from_str::<Value>(&text).unwrap()
    });
    let rig = Rig::up(&[("RIG_GRES", cases[0]["rig_gres"].as_str().unwrap())]);
    let queue = || rig.sgpu("head", "alice", "-a --json").json();
    let start = |flags: &str| {
        let job = rig.submit("alice", flags, "sleep 600");
        rig.await_state(&job, "RUNNING");
        job
    };
    for case in &cases {
        let job = start(case["sbatch"].as_str().unwrap());
        assert_eq!(each(&queue()["jobs"], "gpus"), json!([case["gpus"]]), "{}", case["sbatch"]);
        rig.slurm(&format!("scancel {job}"));
        rig.await_state(&job, "CANCELLED");
    }

    // Nothing tells which of the first two holds the GPUs.
    for flags in ["-wdgx1 --ntasks-per-gpu=2 -n4", "-wdgx1 -n4", "-wdgx2 -n4"] {
        start(flags);
    }
    rig.submit("alice", "-H --gpus-per-socket=2 --sockets-per-node=1 -n64", "true");
    let queue = queue();
    assert_eq!(each(&queue["jobs"], "gpus"), json!([null, null, 0, null]));
    assert_eq!([&queue["users"][0]["gpus"], &queue["total"]["gpus_pending"]], [&Value::Null; 2]);
    assert_eq!(queue["total"]["gpus_allocated"], 2);
}
