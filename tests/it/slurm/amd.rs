//! A cluster on a real Slurm, in which dgx1 has NVIDIA's cards and dgx2 has AMD's.

use std::fs;

use serde_json::{Value, json};

use super::cluster::cluster;
use super::doctor::check;
use super::measuring::wave_integral;
use super::rig::Rig;
use crate::support::*;

/// Reads the busy counter of dgx2's second card from its table, of version 1.8.
fn busy_counter(rig: &Rig) -> u32 {
    let table = "/sys/bus/pci/devices/0000:14:00.0/gpu_metrics";
    let od = ["od", "-An", "-tu4", "-j76", "-N4", table];
    succeed(&mut rig.command("dgx2", "root", &od)).trim().parse().unwrap()
}

#[test]
fn a_bursty_job_is_exact_while_its_counter_wraps_and_its_gauge_lies() {
    let rig = Rig::up_with_amd(&[]);
    rig.set_gpus("dgx1", "gpu 0-7 util=80 power=500");
    rig.set_gpus("dgx2", "gpu 0-7\ngpu 0 util=100 power=700\ngpu 1 gauge=100 busy_wraps_in=4");
    let _services = cluster(&rig, "");
    let on_nvidia = rig.submit("bob", "-w dgx1 --gres=gpu:2", "sleep 10");
    let on_first_card = rig.submit("bob", "-w dgx2 --gres=gpu:1", "sleep 20");
    rig.await_state(&on_first_card, "RUNNING");
    let counter_before = busy_counter(&rig);
    let work = "gpu-work 20 100:3,0:4 2000 power=600:3,70:4";
    let bursty = rig.submit("alice", "--gres=gpu:mi300x:1", work);

    let run = rig.ended("head", &bursty);
    assert!(busy_counter(&rig) < counter_before, "the counter has not wrapped");
    let timeline = fs::read_to_string(rig.run_file("dgx2", "gpus/state")).unwrap();
    let edges: Vec<f64> =
        timeline.lines().filter_map(|line| line.strip_prefix("at ")?.parse().ok()).collect();
    let busy_seconds = wave_integral(edges[0]..edges[1], (1.0, 3.0), (0.0, 4.0));
    let elapsed = number(&run["gpu_seconds"]);
    let joules = 70.0 * elapsed + 530.0 * busy_seconds;
    near(&run["utilization_percent"], 100.0 * busy_seconds / elapsed, 2.0);
    near(&run["energy_joules"], joules, 0.02 * joules);
    near(&run["unmeasured_gpu_seconds"], 0.0, 0.5);
    let facts = ["index", "vendor", "mapped_by", "memory_peak_mib"];
    let facts: Value = facts.iter().map(|key| run["devices"][0][key].clone()).collect();
    assert_eq!(facts, json!([1, "amd", "gres.conf", 2000]));

    let others = [on_nvidia, on_first_card].map(|job| rig.ended("head", &job));
    assert_eq!(whole(&each(&json!(others), "utilization_percent")), json!([80, 100]));
    let total = rig.report("head")["total"].take();
    for key in ["gpu_seconds", "busy_gpu_seconds"] {
        let of_jobs = others.iter().chain([&run]).map(|run| number(&run[key])).sum();
        near(&total[key], of_jobs, 0.01);
    }
}

#[test]
fn every_view_works_on_an_amd_node_and_none_speaks_of_nvidia() {
    let rig = Rig::up_with_amd(&[]);
    // The daemon could not hold the rig's own /dev/kfd open, since no driver answers it.
    succeed(&mut rig.command("dgx2", "root", &["sh", "-c", "rm /dev/kfd && touch /dev/kfd"]));
    rig.configure("dgx2", "[findings]\nleast_time = '3s'");
    let daemon = rig.daemon("dgx2");
    let work = "GPUS=5 gpu-work 600 90 & gpu-work 600 15 3000";
    let job = rig.submit("alice", "-w dgx2 --gres=gpu:1", work);
    rig.runs_when("dgx2", &job, "its findings", |runs| {
        each(&runs[0]["findings"], "code")
            == json!(["low_utilization", "smaller_gpu", "gpu_not_held"])
    });

    for (command, words) in [
        ("-a -w dgx2", "mi300x"),
        ("free --gpus 2 --model mi300x", "dgx2"),
        ("gpus", "MI300X"),
        (&format!("job {job}"), "ROCR_VISIBLE_DEVICES"),
        ("history", "alice"),
        ("report --since yesterday", "alice"),
        ("doctor", "the daemon reads 8 GPUs"),
        ("setup", "sgpu agrees"),
    ] {
        let ran = rig.sgpu("dgx2", "root", command);
        says(&ran.out, &[words]);
        assert_no_word_of_nvidia(&format!("{}{}", ran.out, ran.err));
    }
    let web =
        Service::start(&mut rig.command("dgx2", "root", &["sgpu", "web"]), rig.path("web.log"));
    let (address, token) = crate::web::link(&web);
    let link = format!("http://{address}/?token={token}");
    let page = succeed(&mut rig.command("dgx2", "root", &["curl", "-sfL", "-b", "", &link]));
    says(&page, &["dgx2", "alice"]);
    assert_no_word_of_nvidia(&page);
    assert_no_word_of_nvidia(&daemon.log());
    let holders = run(&mut rig.command("dgx2", "root", &["sh", "-c", "ls -l /proc/*/fd"])).out;
    assert!(holders.contains("sgpu.db") && !holders.contains("/dev/kfd"));
}

/// Four cards whose minors have gaps, and whose orders by address, number and minor all differ.
const SHUFFLED_CARDS: &str = "gpu 0-3 model=mi210\n\
    gpu 0 card=3 render=137 util=10\ngpu 1 card=2 render=150 util=20\n\
    gpu 2 card=1 render=128 util=30\ngpu 3 card=4 render=131 util=40";
const MINORS: [u32; 4] = [137, 150, 128, 131];

/// Returns the position, by PCI address, of each GPU in slurmd's own list.
fn slurmds_order(rig: &Rig) -> Vec<usize> {
    let list = run(&mut rig.command("dgx2", "root", &["slurmd", "-G", "-N", "dgx2"])).ok().err;
    let position = |line: &str| {
        let minor: u32 = line.split_once("File=/dev/dri/renderD")?.1[..3].parse().ok()?;
        MINORS.iter().position(|each| *each == minor)
    };
    let order: Vec<usize> =
        list.lines().filter(|line| line.contains("Gres Name=gpu")).filter_map(position).collect();
    assert_eq!(order.len(), MINORS.len(), "{list}");
    order
}

/// Runs a job on all four GPUs, and gives its devices in Slurm's order.
fn devices_of_a_job(rig: &Rig) -> Value {
    let job = rig.submit("alice", "-w dgx2 --gres=gpu:4", "sleep 3");
    let mut devices = rig.ended("dgx2", &job)["devices"].take();
    devices.as_array_mut().unwrap().sort_by_key(|device| device["slurm_index"].as_u64());
    devices
}

#[test]
fn render_nodes_in_gres_conf_give_the_right_cards() {
    let gres = "NodeName=dgx1 Name=gpu Type=h100 File=/dev/nvidia[0-7]\n\
        NodeName=dgx2 Name=gpu File=/dev/dri/renderD[131,150]\n\
        NodeName=dgx2 Name=gpu File=/dev/dri/renderD[128,137]";
    let rig = Rig::up_with_amd(&[
        ("RIG_GRES", gres),
        ("RIG_NODE_GRES", "gpu:h100:8"),
        ("RIG_NODE2_GRES", "gpu:4"),
        ("RIG_AMD_CARDS", SHUFFLED_CARDS),
    ]);
    let _daemon = rig.daemon("dgx2");
    let devices = devices_of_a_job(&rig);
    let order = slurmds_order(&rig);
    assert_eq!(each(&devices, "index"), json!(order));
    let utilization: Vec<usize> = order.iter().map(|position| 10 + 10 * position).collect();
    assert_eq!(whole(&each(&devices, "utilization_percent")), json!(utilization));
}

#[test]
fn the_order_of_amds_own_library_is_assumed_until_setup_has_learnt_it() {
    let gres =
        "NodeName=dgx1 Name=gpu Type=h100 File=/dev/nvidia[0-7]\nNodeName=dgx2 AutoDetect=rsmi";
    let rig = Rig::up_installed(&[
        ("RIG_AMD", AMD.to_str().unwrap()),
        ("RIG_GRES", gres),
        ("RIG_NODE_GRES", "gpu:h100:8"),
        ("RIG_NODE2_GRES", "gpu:4"),
        ("RIG_AMD_CARDS", SHUFFLED_CARDS),
    ]);
    let order = slurmds_order(&rig);
    let _daemon = rig.daemon("dgx2");
    // The second and the last card have the same place by address and by number.
    let devices = devices_of_a_job(&rig);
    assert_eq!(
        each(&devices, "mapped_by"),
        json!(["assumed", "gres.conf", "assumed", "gres.conf"])
    );
    assert_eq!([&devices[1]["index"], &devices[3]["index"]], [order[1], order[3]]);
    let running = rig.submit("alice", "-w dgx2 --gres=gpu:1", "sleep 600");
    wait_until("the doctor's advice", || {
        let (_, detail) = check(&rig.sgpu("dgx2", "root", "doctor --json"), "gpu_map");
        detail.contains("To learn that order, run `sgpu setup --apply`")
    });
    rig.slurm(&format!("scancel {running}"));

    says(&rig.sgpu("dgx2", "root", "setup --apply").ok().out, &["sgpu will do the same"]);
    let devices = devices_of_a_job(&rig);
    assert_eq!(each(&devices, "mapped_by"), json!(vec!["gres.conf"; 4]));
    assert_eq!(each(&devices, "index"), json!(order));
}
