//! A card that cannot be read costs only its own readings, and sgpu disturbs no card.

use std::fs;

use super::*;

#[test]
fn a_table_that_cannot_be_used_leaves_the_gauges() {
    let cards =
        "gpu 0-3 util=60 power=400\ngpu 1 table=short\ngpu 2 table=unknown\ngpu 3 table=ones";
    let node = Node::amd(cards, FAST);
    let _daemon = start(&node);
    for (index, device) in measure(&node, 1, 4, 3.0).iter().enumerate() {
        near(&device["utilization_percent"], 60.0, 0.5);
        near(&device["power_watts"], 400.0, 8.0);
        let marks = ["gauge_gpu_seconds", "energy_gauge_gpu_seconds"];
        assert_eq!(marks.map(|key| number(&device[key]) > 2.0), [index > 0; 2], "{device}");
    }
    says(&doctor(&node, "driver"), &["GPU 1: its figures", "cut short", "GPU 2: its", "1.99"]);
}

#[test]
fn a_reset_and_a_hang_are_unmeasured_and_cost_the_other_card_nothing() {
    let node = Node::amd("gpu 0-2 util=50 power=300", FAST);
    let _daemon = start(&node);
    node.hook("prolog", 1, "0,1,2");
    await_measured(&node, 1, &[1.0; 3]);
    node.script_amd("fault 1 error=ebusy\nfault 2 call=gpu_metrics hang=1");
    wait_until("both reasons", || {
        let found = doctor(&node, "driver");
        found.contains("GPU 1: the driver is resetting")
            && found.contains("GPU 2: its driver calls")
    });
    node.script_amd("end fault 1\nend fault 2\ngpu 1 reset=1");
    let before = await_measured(&node, 1, &[1.0; 3])["devices"].take();
    let wanted = [0, 1, 2].map(|index| number(&before[index]["measured_gpu_seconds"]) + 3.0);
    await_measured(&node, 1, &wanted);

    let devices = node.finish(1, "0,1,2")["devices"].take();
    for device in devices.as_array().unwrap() {
        near(&device["utilization_percent"], 50.0, 0.5);
        near(&device["power_watts"], 300.0, 6.0);
    }
    near(&devices[0]["unmeasured_gpu_seconds"], 0.0, 0.1);
    assert!(number(&devices[1]["unmeasured_gpu_seconds"]) > 1.0, "{devices}");
}

#[test]
fn a_card_that_leaves_the_bus_is_lost_and_the_next_keeps_its_index() {
    let node = Node::amd("gpu 0-2 util=50", FAST);
    let _daemon = start(&node);
    node.hook("prolog", 1, "1");
    await_measured(&node, 1, &[1.0]);
    node.script_amd("end gpu 1");
    let gpus = gpus_when(&node, "the loss", |gpus| gpus[1]["lost"] == true);
    assert_eq!(each(&gpus, "index"), json!([0, 1, 2]));
    assert_eq!(whole(&each(&gpus, "utilization_percent")), json!([50, null, 50]));
    assert_eq!(each(&node.finish(1, "1")["devices"][0]["events"], "kind"), json!(["gpu_lost"]));
    for words in [&["job", "1"][..], &["doctor"], &["gpus"]] {
        let ran = node.sgpu(words);
        assert_no_word_of_nvidia(&format!("{}{}", ran.out, ran.err));
    }
}

#[test]
fn a_sleeping_card_is_idle_and_is_never_woken() {
    let node = Node::amd("gpu 0 model=radeon util=70\ngpu 1 model=radeon suspended=1", FAST);
    let logged = |words: &[&str]| {
        let mut command = node.command(words);
        command.env("AMD_STANDIN_LOG", node.path("reads"));
        command
    };
    succeed(&mut logged(&["gpus"]));
    let _daemon = Service::start(&mut logged(&["daemon"]), node.path("log"));
    wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
    let devices = json!(measure(&node, 1, 2, 3.0));
    assert_eq!(whole(&each(&devices, "utilization_percent")), json!([70, 0]));
    assert_eq!(devices[1]["energy_joules"], Value::Null);

    let reads = fs::read_to_string(node.path("reads")).unwrap();
    assert!(reads.contains("gpu_busy_percent"));
    let harmful = |line: &&str| line.starts_with("WAKE") || line.contains("pcie_bw");
    assert_eq!(reads.lines().find(harmful), None);
}

#[test]
fn memory_that_cannot_be_read_is_unknown() {
    let pid = std::process::id();
    let cards = format!(
        "gpu 0 model=mi300a\nproc 0 {pid} mem=4000\nfault 0 call=vram_ error=eio\n\
         gpu 1 mem=500\nfault 1 call=mem_info_vram_used error=enoent\n\
         gpu 2 model=mi300a\nproc 2 {pid} mem=300"
    );
    let gpus = Node::amd(&cards, FAST).sgpu(&["gpus", "--json"]).json()["gpus"].take();
    assert_eq!(each(&gpus, "memory_used_mib"), json!([null, null, 300]));
    assert_eq!(gpus[0]["processes"], Value::Null);
}

#[test]
fn a_driver_that_is_loaded_late_is_found() {
    let node = Node::amd("driver loaded=0\ngpu 0-1 util=30", FAST);
    let daemon = node.start();
    wait_until("the reason", || doctor(&node, "driver").contains("check that it is loaded"));
    node.script_amd("driver loaded=1");
    gpus_when(&node, "the cards", |gpus| whole(&gpus[1]["utilization_percent"]) == 30);
    assert_no_word_of_nvidia(&daemon.log());
}

#[test]
fn a_broken_nvml_costs_the_amd_cards_neither_their_readings_nor_their_indexes() {
    let node = Node::both_makes("gpu 0\nfault all call=Init error=unknown", "gpu 0 util=30", FAST);
    let _daemon = node.start();
    let gpus =
        gpus_when(&node, "the AMD card", |gpus| whole(&gpus[0]["utilization_percent"]) == 30);
    assert_eq!(each(&gpus, "index"), json!([1]));
    // With no gres.conf, Slurm's first GPU may well be the card that cannot be read.
    assert_eq!(node.hold(1, "0", 1.0)["utilization_percent"], Value::Null);
}

#[test]
fn a_cpus_own_graphics_changes_nothing_on_a_node_with_nvidias_cards() {
    for driver in ["loaded=0", "loaded=1"] {
        let node = Node::both_makes("gpu 0-1", &format!("driver {driver}\ngpu 0 model=apu"), FAST);
        let ran = node.sgpu(&["gpus", "--json"]);
        assert_eq!(ran.err, "");
        assert_eq!(each(&ran.json()["gpus"], "vendor"), json!(["nvidia", "nvidia"]));
    }
}

#[test]
fn a_broken_driver_of_a_make_that_slurm_does_not_use_changes_no_figure() {
    let nvidia = "gpu 0\nfault all call=Init error=unknown";
    let node =
        Node::both_makes(nvidia, "gpu 0 partition=qpx util=30", &format!("node = 'n1'\n{FAST}"));
    fs::write(node.path("slurm.conf"), "ClusterName=lab\nNodeName=n1 Gres=gpu:4\n").unwrap();
    fs::write(node.path("gres.conf"), "AutoDetect=rsmi\n").unwrap();
    let began = now();
    let _daemon = node.start();
    gpus_when(&node, "the partitions", |gpus| gpus[0]["mig_instances"][0].is_object());
    let run = node.hold(1, "2", 1.0);
    near(&run["gpu_seconds"], number(&run["elapsed_seconds"]) / 4.0, 0.01);
    near(&run["utilization_percent"], 30.0, 0.5);
    let total = node.sgpu(&["report", "--since", "yesterday", "--json"]).json()["total"].take();
    assert!(number(&total["capacity_gpu_seconds"]) <= now() - began, "{total}");
}
