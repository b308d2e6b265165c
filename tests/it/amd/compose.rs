//! `sgpu compose` on a host with AMD cards. `compose::rules` has the plans for another host.

use super::device_files::{cdi_spec, sgpu_with_device_files};
use super::*;
use crate::compose::shares;

const ROCM: &str = "image: 'vllm/vllm-openai-rocm:v0.15.0'";
const CUDA: &str = "image: 'vllm/vllm-openai:v0.15.0'";

/// Plans these services, which are named `a`, `b` and so on.
fn plan(node: &Node, services: &[&str], flags: &[&str]) -> Ran {
    let service = |(keys, name): (&&str, char)| {
        format!(
            "  {name}: {{{}}}\n",
            keys.replace("ROCM", ROCM).replace("CUDA,", &format!("{CUDA},"))
        )
    };
    let services: String = services.iter().zip('a'..).map(service).collect();
    std::fs::write(node.path("compose.yaml"), format!("services:\n{services}")).unwrap();
    run(sgpu_with_device_files(node, &["compose"]).args(flags))
}

#[test]
fn a_service_has_the_amd_gpus_that_its_files_names_or_numbers_mean() {
    let node = Node::amd("gpu 0-2\ngpu 1 partition=dpx", FAST);
    cdi_spec(&node, &[("0", &[144]), ("all", &[144, 128])]);
    for (keys, expected, warning) in [
        ("devices: [/dev/kfd, /dev/dri]", "0: a 0.9", ""),
        (
            "devices: ['/dev/kfd:/dev/kfd', '/dev/dri/renderD137:/dev/dri/renderD137']",
            "1:1: a 0.9",
            "",
        ),
        ("devices: [/dev/kfd, source: '/dev/dri/by-path/pci-0000:10:00.0-render']", "0: a 0.9", ""),
        ("devices: [amd.com/gpu=0]", "2: a 0.9", ""),
        ("devices: [amd.com/gpu=all], command: -tp 2", "0: a 0.9; 2: a 0.9", ""),
        ("gpus: [{driver: cdi, device_ids: [amd.com/gpu=0]}]", "2: a 0.9", ""),
        ("gpus: [count: 1]", "2: a 0.9", ""),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=3]", "2: a 0.9", ""),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=0xa0d0000000000002]", "2: a 0.9", ""),
        ("devices: [/dev/kfd, /dev/dri], environment: [HIP_VISIBLE_DEVICES=2]", "1:1: a 0.9", ""),
        (
            "devices: [/dev/kfd, /dev/dri], environment: [ROCR_VISIBLE_DEVICES=GPU-a0d0000000000002]",
            "2: a 0.9",
            "",
        ),
        ("privileged: true", "0: a 0.9", "sees every GPU"),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=3-4]", "2: a 0.9", "AMD GPU 4"),
        (
            "devices: [/dev/kfd, /dev/dri], environment: [HIP_VISIBLE_DEVICES=GPU-a0d1]",
            "",
            "any partition",
        ),
        ("devices: [amd.com/gpu=1]", "", "no CDI spec"),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=0xabc]", "", "no whole card"),
    ] {
        let ran = plan(&node, &[&format!("ROCM, {keys}")], &["--json"]);
        says(&ran.err, &[warning]);
        assert_eq!(ran.err.is_empty(), warning.is_empty(), "{keys}: {}", ran.err);
        assert_no_word_of_nvidia(&format!("{}{}", ran.out, ran.err));
        assert_eq!(shares(&ran.json()), expected, "{keys}");
    }
    for (keys, cause) in [
        ("ROCM", "given no GPU"),
        ("CUDA, devices: [/dev/dri]", "given no GPU"),
        ("ROCM, devices: [/dev/kfd, /dev/dri/renderD130]", "renderD130"),
        ("ROCM, gpus: [driver: other]", "neither amd nor cdi"),
        ("CUDA, gpus: [driver: nvidia]", "only AMD's"),
        ("CUDA, runtime: nvidia", "only AMD's"),
    ] {
        let ran = plan(&node, &[keys], &[]);
        ran.fails(1, &["service a", cause]);
        assert_no_word_of_nvidia(&ran.err);
    }
}

/// The stand-in's topology is in the order of its script, and here the bus is not.
#[test]
fn a_server_takes_the_first_gpu_in_rocms_order() {
    let node = Node::amd("gpu 0 pci=0000:30:00.0\ngpu 1 pci=0000:20:00.0", FAST);
    let services = [
        "ROCM, devices: [/dev/kfd, /dev/dri]",
        "ROCM, runtime: amd, environment: [AMD_VISIBLE_DEVICES=0]",
    ];
    assert_eq!(shares(&plan(&node, &services, &["--json"]).json()), "0: b 0.9; 1: a 0.9");
}

#[test]
fn a_move_names_a_render_node_and_never_a_partition() {
    let over = ["ROCM, devices: [/dev/kfd, /dev/dri]"; 2];
    let table = plan(&Node::amd("gpu 0-1", FAST), &over, &[]).ok().out;
    says(&table, &["MEASURED", "b: GPU 1 as /dev/dri/renderD136 (now on GPU 0)"]);
    let split = plan(&Node::amd("gpu 0-1\ngpu 1 partition=dpx", FAST), &over, &[]).ok().out;
    says(&split, &["No placement fits", "a partition"]);
    assert_no_word_of_nvidia(&(table + &split));
}

#[test]
fn with_both_makes_each_service_stays_on_its_own() {
    let node = Node::both_makes("gpu 0", "gpu 0-1", FAST);
    let nvidia = "CUDA, gpus: all";
    let amd = "ROCM, runtime: amd, environment: [AMD_VISIBLE_DEVICES=0]";
    let answer = plan(&node, &[nvidia, amd, amd], &["--json"]).json();
    assert_eq!(shares(&answer), "0: a 0.9; 1: b 0.9, c 0.9");
    assert_eq!(answer["proposal"]["moves"], json!([{"service": "c", "from": ["1"], "to": ["2"]}]));
    assert_eq!(plan(&node, &[nvidia, nvidia], &["--json"]).json()["proposal"]["fits"], false);
    for (keys, cause) in [
        ("CUDA, gpus: all, command: -tp 2", "has one GPU"),
        ("CUDA, gpus: [count: 2]", "the host has 1 (without AMD's)"),
        ("CUDA, gpus: [device_ids: ['1']]", "one GPU, numbered 0 (without AMD's)"),
    ] {
        plan(&node, &[keys], &[]).fails(1, &[cause]);
    }
}
