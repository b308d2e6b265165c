//! Each job gets the UUID that Slurm really gave it.

use std::fs;

use serde_json::json;

use super::rig::Rig;
use crate::support::*;

const MINORS: [u32; 8] = [2, 3, 0, 1, 6, 7, 4, 5];

fn uuid(minor: u32) -> String {
    format!("GPU-00000000-0000-0000-0000-00000000000{minor}")
}

fn shuffled_cards() -> String {
    let card = |(index, minor): (usize, &u32)| {
        format!("gpu {index} minor={minor} uuid={} util={minor}0\n", uuid(*minor))
    };
    MINORS.iter().enumerate().map(card).collect()
}

/// Runs a job on each GPU, and checks it against the device file that slurmd's own list names.
fn check_against_slurmd(rig: &Rig, expected: [u32; 8]) {
    let list = run(&mut rig.command("dgx1", "root", &["slurmd", "-G", "-N", "dgx1"])).ok().err;
    let minor = |line: &str| line.split_once("File=/dev/nvidia")?.1[..1].parse::<u32>().ok();
    let minors: Vec<u32> =
        list.lines().filter(|line| line.contains("Name=gpu")).filter_map(minor).collect();
    assert_eq!(minors, expected, "{list}");

    rig.set_gpus("dgx1", &shuffled_cards());
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit(
        "alice",
        "-w dgx1 --gres=gpu:1 --array=0-7 -o %j.out",
        "echo $SLURM_JOB_GPUS; sleep 3",
    );
    for run in rig.ended_runs("dgx1", &job, 8).as_array().unwrap() {
        let told =
            fs::read_to_string(rig.path(&format!("rig/home/alice/{}.out", run["raw_id"]))).unwrap();
        let (minor, device) = (minors[told.trim().parse::<usize>().unwrap()], &run["devices"][0]);
        assert_eq!(device["uuid"], uuid(minor));
        assert_eq!(device["index"], MINORS.iter().position(|each| *each == minor).unwrap());
        assert_eq!(whole(&device["utilization_percent"]), minor * 10);
    }
}

#[test]
fn with_minors_out_of_nvml_order() {
    check_against_slurmd(&Rig::up(&[]), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn with_gres_lines_out_of_minor_order() {
    let gres = "Name=gpu Type=h100 File=/dev/nvidia[0-1,4-7]\nName=gpu Type=h100 File=/dev/nvidia[2-3]\n\
        NodeName=dgx1 Name=mps Count=100 File=/dev/nvidia7\nNodeName=dgx2 Name=shard Count=8 File=/dev/nvidia7";
    check_against_slurmd(&Rig::up(&[("RIG_GRES", gres)]), [0, 1, 4, 5, 6, 7, 2, 3]);
}

#[test]
fn mig_instances_are_told_by_uuid_and_booked_by_their_slices() {
    let instances =
        ["MIG-00000000-0000-0000-0000-0000000000a3", "MIG-00000000-0000-0000-0000-0000000000a1"];
    let detected = format!(
        "h100|64|0-63|(null)|/dev/nvidia0|{}|nvidia_gpu_env\n\
         3g.40gb|64|0-63|(null)|/dev/nvidia4|{}|nvidia_gpu_env\n\
         1g.10gb|64|0-63|(null)|/dev/nvidia5|{}|nvidia_gpu_env\n",
        "(null)", instances[0], instances[1]
    );
    let rig = Rig::up(&[
        ("RIG_NODE_GRES", "gpu:h100:1,gpu:3g.40gb:1,gpu:1g.10gb:1"),
        ("RIG_GRES", "# detected"),
        ("RIG_DETECTED", &detected),
    ]);
    let [big, small] = instances;
    rig.set_gpus(
        "dgx1",
        &format!(
            "gpu 0 util=90\ngpu 1 power=280\n\
            mig 1 0 profile=3g.40gb uuid={big} graphics=60\n\
             mig 1 2 profile=1g.10gb uuid={small} graphics=20"
        ),
    );
    let _daemon = rig.daemon("dgx1");
    let jobs = ["3g.40gb", "1g.10gb", "h100"]
        .map(|kind| rig.submit("alice", &format!("-w dgx1 --gres=gpu:{kind}:1"), "sleep 5"));
    for (job, (uuid, sevenths, utilization)) in
        jobs.iter().zip([(big, 3.0, 60.0), (small, 1.0, 20.0)])
    {
        let run = rig.ended("dgx1", job);
        assert_eq!([&run["devices"][0]["uuid"], &run["gpus"]], [&json!(uuid), &json!(1)]);
        near(&run["gpu_seconds"], number(&run["elapsed_seconds"]) * sevenths / 7.0, 0.01);
        near(&run["utilization_percent"], utilization, 2.0);
        near(&run["energy_joules"], number(&run["gpu_seconds"]) * 280.0, 20.0);
    }
    assert_eq!(whole(&rig.ended("dgx1", &jobs[2])["utilization_percent"]), 90);
    rig.report("dgx1");
}

#[test]
fn an_old_slurms_numbering_is_learnt_from_the_controller_if_squeue_failed_at_the_start() {
    let cards = "gpu 0-2\nmig 0 0 uuid=MIG-a\ngpu 1 uuid=GPU-first\ngpu 2 uuid=GPU-second";
    let node = Node::new(cards, "node = 'n1'");
    fs::write(node.path("slurm.conf"), "ClusterName=lab\nNodeName=n1 Gres=gpu:3\n").unwrap();
    fs::write(node.path("gres.conf"), "AutoDetect=nvml\n").unwrap();
    fs::write(node.path("draft"), "#!/bin/sh\necho 'SLURM_VERSION = 22.05.8'\n").unwrap();
    succeed(
        std::process::Command::new("install").arg(node.path("draft")).arg(node.path("scontrol")),
    );
    let daemon = node.start();
    wait_until("the controller's settings", || daemon.log().contains("PrologFlags"));
    // Before 23.02 the MIG instance is Slurm's GPU 0. Later it comes after the whole cards.
    assert_eq!(node.hold(1, "1", 0.5)["devices"][0]["uuid"], "GPU-first");
}
