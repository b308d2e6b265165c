//! Cards that are not one device: partitions, the two dies of an MI250X, and the MI300A.

use super::*;

fn sum(devices: &[Value], key: &str) -> Value {
    json!(devices.iter().map(|device| number(&device[key])).sum::<f64>())
}

fn elapsed_seconds(node: &Node, job: u32) -> f64 {
    number(&node.run_when(job, "its end", |run| run["end"].is_string())["elapsed_seconds"])
}

#[test]
fn the_partitions_of_a_card_add_up_to_one_gpu() {
    let cards = [
        ("partition=cpx table=1.6 shared_id=1", 8),
        ("partition=qpx table=1.9 die_ids=1", 4),
        ("model=mi300a partition=tpx", 3),
        ("model=mi308x partition=cpx table=1.7", 4),
    ];
    std::thread::scope(|threads| {
        for (keys, count) in cards {
            threads.spawn(move || check_partitions(keys, count));
        }
    });
}

fn check_partitions(keys: &str, count: usize) {
    let mut card = format!("gpu 0 power=480 {keys}\n");
    for partition in 0..count {
        card += &format!("part 0 {partition} util={}\n", 10 + 10 * partition);
    }
    let node = Node::amd(&card, FAST);
    let _daemon = node.start();
    gpus_when(&node, "the partitions", |gpus| {
        gpus[0]["mig_instances"][0]["utilization_percent"].is_number()
    });
    let devices = measure(&node, 1, count, 5.0 / count as f64);
    assert!(devices[0]["uuid"].as_str().unwrap().starts_with("GPU-a0d0000000000000-"), "{keys}");
    let elapsed = elapsed_seconds(&node, 1);
    near(&sum(&devices, "gpu_seconds"), elapsed, 0.02);
    near(&sum(&devices, "energy_joules"), 480.0 * elapsed, 0.02 * 480.0 * elapsed);
    for (partition, device) in devices.iter().enumerate() {
        near(&device["utilization_percent"], 10.0 + 10.0 * partition as f64, 0.5);
    }
    assert_balanced(&node.sgpu(&["report", "--since", "yesterday", "--json"]).json());
}

#[test]
fn a_partition_keeps_its_share_when_the_topology_lacks_another() {
    let node = Node::amd("gpu 0 partition=cpx util=50\npart 0 7 hidden=1", FAST);
    let _daemon = node.start();
    let devices = measure(&node, 1, 7, 0.3);
    near(&sum(&devices, "gpu_seconds"), elapsed_seconds(&node, 1) * 7.0 / 8.0, 0.02);
}

#[test]
fn the_energy_of_an_mi250x_is_counted_once() {
    let cards = "gpu 0-3 model=mi250x\ngpu 0 power=300 util=90\ngpu 1 power=100 util=10\n\
        gpu 2-3 power=50";
    let node = Node::amd(cards, FAST);
    let _daemon = start(&node);
    let devices = measure(&node, 1, 4, 5.0);
    for (device, watts) in devices.iter().zip([200.0, 200.0, 50.0, 50.0]) {
        near(&device["power_watts"], watts, 0.02 * watts);
        assert_eq!(device["estimated"], true);
    }
    assert_eq!(whole(&each(&json!(devices), "utilization_percent")), json!([90, 10, 0, 0]));
    let run = node.run_when(1, "its end", |run| run["end"].is_string());
    let joules = 500.0 * number(&run["elapsed_seconds"]);
    near(&run["energy_joules"], joules, 0.02 * joules);
    says(&node.sgpu(&["job", "1"]).ok().out, &["energy is an estimate"]);
}

#[test]
fn an_mi250x_die_without_its_pair_has_no_energy() {
    let node = Node::amd("gpu 0 model=mi250x power=300 util=90", FAST);
    let _daemon = start(&node);
    let device = &measure(&node, 1, 1, 2.0)[0];
    assert_eq!(
        whole(&json!([device["utilization_percent"], device["energy_joules"]])),
        json!([90, null])
    );
    says(&doctor(&node, "driver"), &["the other die of its MI250 module cannot be found"]);
}

#[test]
fn the_memory_of_an_mi300a_is_that_of_its_processes() {
    let pid = std::process::id();
    let node = Node::amd(&format!("gpu 0 model=mi300a\nproc 0 {pid} mem=4000"), FAST);
    let gpu = node.sgpu(&["gpus", "--json"]).json()["gpus"][0].take();
    assert_eq!([&gpu["memory_used_mib"], &gpu["memory_total_mib"]], [4000, 131_072]);
}

#[test]
fn a_change_of_partitions_costs_no_other_card_a_reading() {
    let node = Node::amd("gpu 0-1 util=40 power=300", FAST);
    let _daemon = start(&node);
    node.hook("prolog", 1, "0");
    await_measured(&node, 1, &[1.0]);
    node.script_amd("fault 1 error=ebusy");
    wait_until("the reason", || doctor(&node, "driver").contains("GPU 1: the driver is resetting"));
    node.script_amd("end fault 1\ngpu 1 partition=qpx reset=1");
    gpus_when(&node, "the partitions", |gpus| {
        let is_measured =
            |nth: usize| whole(&gpus[1]["mig_instances"][nth]["utilization_percent"]) == 40;
        (0..4).all(is_measured)
    });
    node.script_amd("gpu 1 partition=spx reset=1");
    gpus_when(&node, "the whole card", |gpus| {
        gpus[1]["mig_instances"] == json!([]) && whole(&gpus[1]["utilization_percent"]) == 40
    });

    let run = node.finish(1, "0");
    near(&run["unmeasured_gpu_seconds"], 0.0, 0.1);
    near(&run["utilization_percent"], 40.0, 0.5);
    assert_balanced(&node.sgpu(&["report", "--since", "yesterday", "--json"]).json());
}

#[test]
fn a_busy_partition_whose_counter_is_stuck_is_never_idle() {
    let node = Node::amd("gpu 0 partition=cpx busy_scale=0\npart 0 0 util=100", "");
    let _daemon = node.start();
    gpus_when(&node, "the partitions", |gpus| gpus[0]["mig_instances"][0].is_object());
    let run = node.hold(1, "0", 1.0);
    assert!(run["zero_gpu_seconds"].as_f64().is_none_or(|seconds| seconds == 0.0), "{run}");
}
