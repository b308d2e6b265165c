//! Tests how a service's keys decide its GPUs and its share.

use super::*;

/// Plans one service, `s`, on a host with four GPUs. `VLLM` in its keys stands for that image.
fn planned(keys: &str) -> Ran {
    let file = format!("services:\n  s: {{{}}}", keys.replace("VLLM", VLLM));
    let files = [("compose.yaml", file.as_str()), ("gpu.env", "NVIDIA_VISIBLE_DEVICES=2")];
    compose(&project(&files), "--json --host-gpus 4")
}

#[test]
fn a_server_takes_its_share_of_the_first_gpus_that_it_sees() {
    for (keys, expected) in [
        ("VLLM, gpus: [device_ids: ['3,1']]", "1: s 0.9"),
        ("VLLM, gpus: [{}], command: -pp=2 -dp 2", "0: s 0.9; 1: s 0.9; 2: s 0.9; 3: s 0.9"),
        ("VLLM, gpus: [count: -1], command: --tensor_parallel_size 4 -tp 1", "0: s 0.9"),
        (
            "VLLM, gpus: all, command: --tensor-parallel 2 --gpu-memory-util .3",
            "0: s 0.3; 1: s 0.3",
        ),
        ("VLLM, gpus: all, command: --device cuda", "0: s 0.9"),
        ("VLLM, gpus: all, command: -tp 2 -pp 4 --nnodes 4", "0: s 0.9; 1: s 0.9"),
        (
            "VLLM, gpus: all, command: --data-parallel-size-local 1 --data-parallel-size 8",
            "0: s 0.9",
        ),
        ("VLLM, gpus: [device_ids: ['1:0']]", "1:0: s 0.9"),
        (
            "VLLM, devices: [nvidia.com/gpu=3, nvidia.com/gpu=2], command: -tp 2",
            "2: s 0.9; 3: s 0.9",
        ),
        (
            "VLLM, devices: [nvidia.com/gpu=all], environment: ['CUDA_VISIBLE_DEVICES=3,0']",
            "3: s 0.9",
        ),
        ("VLLM, gpus: all, environment: ['CUDA_VISIBLE_DEVICES=2,9,1']", "2: s 0.9"),
        ("VLLM, gpus: all, environment: [CUDA_VISIBLE_DEVICES=GPU-ab12]", "GPU-ab12: s 0.9"),
        ("VLLM, runtime: nvidia", "0: s 0.9"),
        ("VLLM, runtime: nvidia, env_file: gpu.env", "2: s 0.9"),
        (
            "VLLM, runtime: nvidia, env_file: gpu.env, environment: {NVIDIA_VISIBLE_DEVICES: 1}",
            "1: s 0.9",
        ),
        ("VLLM, gpus: all, command: --device-memory-utilization 5e-1", "0: s 0.5"),
        ("VLLM, gpus: all, deploy: {replicas: '2'}, command: --gpu-memory-utilization 1", "0: s 2"),
        ("image: 'mirror:5000/vllm-openai:v0.33.9-cu129@sha256:00', gpus: all", "0: s 0.92"),
        ("image: 'vllm/vllm-openai:v0.34.0', gpus: all", "0: s 1"),
        ("image: 'vllm/vllm-openai:v0.8.5', gpus: all", "0: s 0.9"),
        ("VLLM, gpus: all, entrypoint: /start, command: --gpu-memory-utilization 0.3", "0: s 0.3"),
        (
            "build: ., gpus: all, command: uv run vllm serve m --gpu-memory-utilization .3",
            "0: s 0.3",
        ),
        (
            "image: x, gpus: all, command: sglang serve --dp-size 2 --mem-fraction-static 0.4",
            "0: s 0.4; 1: s 0.4",
        ),
        ("image: text-generation-inference, gpus: [count: 1]", "0: s 1"),
        (
            "image: text-generation-inference, gpus: all, environment: [NUM_SHARD=2, \
             CUDA_MEMORY_FRACTION=0.1], command: --cuda-memory-fraction 0.2",
            "0: s 0.2; 1: s 0.2",
        ),
        ("VLLM, entrypoint: hf download m", ""),
        ("image: vllm/vllm-openai-cpu, command: vllm serve m", ""),
        ("image: x, privileged: true, environment: [NVIDIA_VISIBLE_DEVICES=all]", ""),
        ("image: x, deploy: {resources: {reservations: {devices: [capabilities: [tpu]]}}}", ""),
    ] {
        let ran = planned(keys);
        assert_eq!(ran.err, "", "{keys}");
        assert_eq!(shares(&ran.json()), expected, "{keys}");
    }
}

#[test]
fn what_is_unknown_gives_a_warning_and_no_number() {
    for (keys, expected, warning) in [
        ("image: trainer, gpus: all", "", "none of vLLM, SGLang and TGI"),
        ("VLLM, gpus: all, command: --config c.yaml", "0: s ?", "--config"),
        (
            "VLLM, gpus: all, command: --config c.yaml --gpu-memory-utilization 0.2",
            "0: s 0.2",
            "--config",
        ),
        ("VLLM, gpus: all, command: --device-ids 2", "", "--device-ids"),
        (
            "VLLM, gpus: all, command: --kv-cache-memory-bytes 1G --gpu-memory-utilization 0.2",
            "0: s ?",
            "--kv-cache",
        ),
        ("VLLM, gpus: [device_ids: ['2']], privileged: true", "0: s 0.9", "sees every GPU"),
        ("VLLM, gpus: [device_ids: ['1'], device_ids: ['2']]", "2: s 0.9", "the last is planned"),
        (
            "VLLM, gpus: [device_ids: ['1'], device_ids: ['2']], command: -tp 2",
            "1: s 0.9; 2: s 0.9",
            "together",
        ),
        ("image: 'vllm/vllm-openai:v0.7.3', gpus: all, scale: 2", "0: s 1.8", "0.7 and 0.8"),
        ("image: 'vllm/vllm-openai:latest', gpus: all", "0: s 1", "newest default"),
        ("image: text-generation-inference, gpus: all", "0: s 1", "--num-shard"),
        ("VLLM, gpus: all, command: --gpu-memory-utilization 100", "0: s 1", "read as 100%"),
        ("VLLM, gpus: all, entrypoint: /start", "", "does not show how"),
        ("VLLM, gpus: all, entrypoint: sh -c 'vllm serve a & vllm serve b'", "", "more than one"),
        (
            "VLLM, gpus: all, entrypoint: sh -c 'vllm serve m $$(cat flags)'",
            "0: s ?",
            "only in the container",
        ),
        (
            "build: ., gpus: all, command: sh -c 'vllm serve m --gpu-memory-utilization $$X'",
            "0: s ?",
            "only in the container",
        ),
        (
            "VLLM, gpus: all, command: m \\ --gpu-memory-utilization 0.2",
            "0: s 0.2",
            "reaches the server",
        ),
        ("VLLM, gpus: [device_ids: [GPU-b, GPU-a]]", "GPU-a: s 0.9", "host's order"),
        ("VLLM, gpus: all, command: [--max-model-len 9]", "0: s 0.9", "one item"),
        ("VLLM, gpus: all, command: bash -c 'vllm serve m'", "0: s 0.9", "not to a shell"),
        (
            "VLLM, gpus: all, entrypoint: sh -c, command: vllm serve --gpu-memory-utilization .3",
            "",
            "does not show how",
        ),
        (
            "VLLM, gpus: all, entrypoint: sh -c 'vllm serve m --enforce-eager $$(cat flags)'",
            "0: s ?",
            "only in the container",
        ),
        ("VLLM, devices: [/dev/nvidia0]", "", "device files"),
    ] {
        let ran = planned(keys);
        says(&ran.err, &["warning: compose.yaml, line 2, service s: ", warning]);
        assert_eq!(shares(&ran.json()), expected, "{keys}");
    }
}

#[test]
fn a_service_that_cannot_start_is_an_error_and_there_are_no_figures() {
    for (keys, cause) in [
        ("VLLM", "given no GPU"),
        ("VLLM, env_file: gpu.env", "given no GPU"),
        ("VLLM, gpus: [count: 0]", "given no GPU"),
        ("VLLM, gpus: [driver: NVIDIA]", "neither nvidia nor cdi"),
        ("VLLM, runtime: nvidia, environment: [NVIDIA_VISIBLE_DEVICES=void]", "given no GPU"),
        ("VLLM, gpus: all, command: -tp 4 -pp 2", "needs 8 GPUs"),
        ("VLLM, gpus: all, environment: [CUDA_VISIBLE_DEVICES=]", "selects no GPU"),
        (
            "VLLM, gpus: all, environment: ['CUDA_VISIBLE_DEVICES=0,7,1'], command: -tp 2",
            "selects 1 of",
        ),
        ("VLLM, gpus: [count: 5]", "the host has 4"),
        ("image: x, gpus: [device_ids: ['4']]", "numbered 0 to 3"),
        ("VLLM, gpus: [device_ids: [$UNSET]]", "UNSET is not set"),
        ("VLLM, gpus: [device_ids: [0]]", "in quotes"),
        ("VLLM, gpus: [{count: 1, device_ids: ['0']}]", "not both"),
        ("VLLM, gpus: all, command: -tp 0", "-tp cannot be \"0\""),
        ("VLLM, gpus: all, command: --gpu-memory-utilization --port 1", "has no value"),
        ("VLLM, gpus: all, command: --gpu-memory-utilization 0", "cannot be \"0\""),
        ("VLLM, gpus: all, command: --gpu-memory-utilization -0.5", "cannot be \"-0.5\""),
        ("VLLM, gpus: all, command: --gpu-memory-utilization 100.1", "such as 0.45"),
        ("VLLM, gpus: all, command: --gpu-memory-utilization nan", "such as 0.45"),
        ("VLLM, gpus: all, command: '--gpu-memory-utilization 0,5'", "cannot be \"0,5\""),
        ("VLLM, gpus: all, command: a \"b", "never closed"),
        ("VLLM, gpus: all, scale: -1", "whole number"),
        ("VLLM, gpus: all, scale: 1, deploy: {replicas: 2}", "keep one"),
        ("VLLM, gpus: all, scale: 2, container_name: c", "container_name"),
        ("gpus: all, command: vllm serve m", "neither `image` nor `build`"),
        ("image: x, env_file: absent.env", "cannot read absent.env"),
    ] {
        let ran = planned(keys);
        ran.fails(1, &["compose.yaml, line 2, service s: ", cause]);
        assert_eq!(ran.out, "", "{keys}");
    }
}

#[test]
fn a_plan_for_another_host_has_amd_gpus_only_where_the_file_numbers_them() {
    let all = "devices: [/dev/kfd, /dev/dri]";
    let plan = |keys: &str| {
        planned(&format!("image: 'vllm/vllm-openai-rocm:v0.15.0', {}", keys.replace("ALL", all)))
    };
    for (keys, expected, warning) in [
        ("ALL, command: m -tp 2", "0: s 0.9; 1: s 0.9", ""),
        ("ALL, environment: [HIP_VISIBLE_DEVICES=2, CUDA_VISIBLE_DEVICES=1]", "2: s 0.9", ""),
        ("ALL, environment: [HIP_VISIBLE_DEVICES=, CUDA_VISIBLE_DEVICES=1]", "1: s 0.9", ""),
        ("ALL, environment: ['ROCR_VISIBLE_DEVICES=1, 3', HIP_VISIBLE_DEVICES=1]", "3: s 0.9", ""),
        (
            "ALL, environment: ['HIP_VISIBLE_DEVICES=1,1,2'], command: -tp 2",
            "1: s 0.9; 2: s 0.9",
            "",
        ),
        ("gpus: [device_ids: ['2']]", "2: s 0.9", ""),
        ("gpus: [{driver: amd, count: 1}]", "0: s 0.9", ""),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=3]", "3: s 0.9", ""),
        (
            "runtime: amd, environment: [AMD_VISIBLE_DEVICES=0xab]",
            "GPU-00000000000000ab: s 0.9",
            "",
        ),
        ("environment: [AMD_VISIBLE_DEVICES=all]", "", ""),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=1-2]", "1: s 0.9", "ROCm's order"),
        ("runtime: amd, environment: [AMD_VISIBLE_DEVICES=3-9]", "3: s 0.9", "AMD GPU 9"),
        ("devices: [/dev/kfd, /dev/dri/renderD128]", "", "on that host"),
        ("devices: [amd.com/gpu=0]", "", "on that host"),
        ("ALL, entrypoint: sh -c 'HIP_VISIBLE_DEVICES=$$(pick) vllm serve m'", "", "only in the"),
    ] {
        let ran = plan(keys);
        says(&ran.err, &[warning]);
        assert_eq!(ran.err.is_empty(), warning.is_empty(), "{keys}: {}", ran.err);
        assert_eq!(shares(&ran.json()), expected, "{keys}");
    }
    for (keys, cause) in [
        ("ALL, command: -tp 8", "needs 8 GPUs"),
        ("ALL, environment: [ROCR_VISIBLE_DEVICES=]", "selects 0 from 4 GPUs"),
        ("ALL, environment: ['ROCR_VISIBLE_DEVICES=1,1,2'], command: -tp 2", "selects 1 from"),
        (
            "ALL, environment: [ROCR_VISIBLE_DEVICES=2, HIP_VISIBLE_DEVICES=2]",
            "one GPU, numbered 0",
        ),
    ] {
        plan(keys).fails(1, &["compose.yaml, line 2, service s: ", cause]);
    }
    let amds_image = "image: 'rocm/vllm:rocm6.4.1_vllm_0.10.1_20250909', command: vllm serve m";
    assert_eq!(shares(&planned(&format!("{amds_image}, {all}")).json()), "0: s 0.9");
    planned("VLLM, devices: [/dev/kfd]").fails(1, &["given no GPU", "render node"]);
}

#[test]
fn the_numbers_of_two_makes_are_not_added_up_for_another_host() {
    let amd = format!("  b: {{{VLLM}, devices: [/dev/kfd, /dev/dri]}}");
    let node = project(&[("compose.yaml", &(servers(&[("a", "0", "0.4")]) + &amd))]);
    let plan = compose(&node, "--json --host-gpus 4").json();
    assert_eq!((shares(&plan).as_str(), &plan["left_out"]), ("0: a 0.4", &json!(["b"])));
}
