//! `sgpu containers` on AMD cards, with real engines.

use super::device_files::{cdi_spec, sgpu_with_device_files};
use super::*;

/// The second card is in two partitions, whose render nodes are 136 and 137.
const CARDS: &str = "gpu 0-2\ngpu 1 partition=dpx\ngpu 2 util=70";
const KEYS: &str = "gpu_names gpu_names_used gpu_memory_mib";

#[test]
fn docker_containers_have_their_amd_gpus() {
    let node = Node::amd(CARDS, FAST);
    let docker = Docker::up_with_amd_devices();
    cdi_spec(&node, &[("0", &[144])]);
    let expected = [
        ("all", "--device /dev/kfd --device /dev/dri", json!(["0", "1.0", "1.1", "2"])),
        ("part", "--device /dev/kfd --device /dev/dri/renderD137", json!(["1.1"])),
        ("kfd", "--device /dev/kfd", json!([])),
        ("video", "--device /dev/dri", json!([])),
        ("range", "--runtime amd -e AMD_VISIBLE_DEVICES=2-3", json!(["1.1", "2"])),
        ("id", "--runtime amd -e AMD_VISIBLE_DEVICES=0xa0d0000000000002", json!(["2"])),
        ("runc", "-e AMD_VISIBLE_DEVICES=all", json!([])),
        ("spec", "--gpus 1", json!(["2"])),
        ("unknown", "--gpus device=1", Value::Null),
    ];
    for (name, flags, _) in &expected {
        docker.run(name, flags);
    }
    let [all, part] = ["all", "part"].map(|name| docker.pid(name));
    node.script_amd(&format!("proc 2 {all} mem=700\nproc 1 {part} slot=1 mem=300"));

    let sgpu = |arguments: &[&str]| {
        let mut command = sgpu_with_device_files(&node, arguments);
        command.env("DOCKER_HOST", docker.host());
        command
    };
    let check = |listing: &Value| {
        for (name, _, gpus) in &expected {
            assert_eq!(container(listing, name, "gpu_names"), json!([gpus]), "{name}");
        }
        assert_eq!(container(listing, "part", KEYS), json!([["1.1"], ["1.1"], 300]));
        assert_eq!(container(listing, "all", "gpu_names_used gpu_memory_mib"), json!([["2"], 700]));
    };
    check(&run(&mut sgpu(&["containers", "--json"])).json());
    let table = run(&mut sgpu(&["containers"])).ok();
    assert_no_word_of_nvidia(&(table.out + &table.err));

    let _daemon = Service::start(&mut sgpu(&["daemon"]), node.path("log"));
    check(&wait_for("the daemon's containers", || {
        let ran = run(node.command(&["containers", "--json"]).env("DOCKER_HOST", ""));
        let listing: Value = serde_json::from_str(&ran.out).ok()?;
        let has_all = listing["containers"].is_array()
            && container(&listing, "all", "gpu_memory_mib") == json!([700]);
        has_all.then_some(listing)
    }));
}

#[test]
fn with_both_makes_a_container_has_only_the_make_that_it_asks_for() {
    let node = Node::both_makes("gpu 0-1", "gpu 0-1", FAST);
    let docker = Docker::up_with_amd_devices();
    let expected = [
        ("flag", "--gpus all", json!([0, 1])),
        ("nvidia", "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all", json!([0, 1])),
        ("amd", "--runtime amd -e AMD_VISIBLE_DEVICES=1", json!([3])),
        ("files", "--device /dev/kfd --device /dev/dri", json!([2, 3])),
        ("both", "--gpus 1 --device /dev/kfd --device /dev/dri/renderD128", json!([0, 2])),
    ];
    for (name, flags, _) in &expected {
        docker.run(name, flags);
    }
    let listing =
        run(node.command(&["containers", "--json"]).env("DOCKER_HOST", docker.host())).json();
    for (name, _, gpus) in expected {
        assert_eq!(container(&listing, name, "gpu_indexes"), json!([gpus]), "{name}");
    }
}

/// Root's Podman lists a container's device files. A rootless Podman has them only in its command.
#[test]
fn podman_containers_have_their_amd_gpus() {
    for uid in [0, 65_534] {
        let node = Node::amd(CARDS, FAST);
        let podman = Podman::with_amd_devices(&node, uid);
        podman.run("one", "--device /dev/kfd --device /dev/dri/renderD144");
        podman.run("all", "--device /dev/kfd --device /dev/dri");
        node.script_amd(&format!("proc 2 {} mem=700", podman.pid("one")));
        let listing = podman.listing(&node);
        assert_eq!(container(&listing, "one", KEYS), json!([["2"], ["2"], 700]), "{uid}");
        assert_eq!(container(&listing, "all", KEYS), json!([["0", "1.0", "1.1", "2"], [], 0]));
    }
}
