//! Tests which AMD GPUs a container's settings give it.

use super::*;

/// The second card is in two partitions, and the render nodes are not in the cards' order.
fn amd_cards(first_index: u32) -> Vec<GpuStatus> {
    let card = |nth: u32, minor: u32| GpuStatus {
        index: GpuIndex(first_index + nth),
        vendor: Some(Vendor::Amd),
        minor: Some(Minor(minor)),
        uuid: Some(GpuUuid(format!("GPU-0a0000000000000{nth}"))),
        processes: Some(vec![]),
        ..GpuStatus::default()
    };
    let partition = |gpu: u32| GpuStatus {
        instance: Some(MigInstance { gpu, compute: 0 }),
        uuid: Some(GpuUuid(format!("GPU-0a00000000000001-dpx{gpu}"))),
        ..card(1, 128 + gpu)
    };
    let split = GpuStatus { instances: vec![partition(0), partition(1)], ..card(1, 128) };
    vec![card(0, 144), split, card(2, 136)]
}

/// The spec is from before the last boot, so its number 0 is not the first card.
fn aliases() -> AmdDeviceAliases {
    let aliases = json!({
        "amd.com/gpu=0": ["/dev/dri/card2", "/dev/dri/renderD136", "/dev/kfd"],
        "amd.com/gpu=all": ["/dev/dri/renderD136", "/dev/dri/renderD144", "/dev/kfd"],
        "/dev/dri/by-path/pci-0000:10:00.0-render": ["/dev/dri/renderD144"],
    });
    serde_json::from_value(aliases).unwrap()
}

/// Reads a container's settings from words: `--gpus=N` is a count, `DRIVER:IDS` is a request,
/// `NAME=VALUE` is a variable, a path is a device, and any other word is the runtime.
fn container(words: &str) -> (Value, Value) {
    let (mut devices, mut requests, mut variables) = (Vec::new(), Vec::new(), Vec::new());
    let mut runtime = "runc";
    for word in words.split(' ') {
        if word.starts_with('/') {
            devices.push(json!({"PathOnHost": word}));
        } else if let Some(count) = word.strip_prefix("--gpus=") {
            requests.push(json!({"Count": count.parse::<i64>().unwrap()}));
        } else if word.starts_with(char::is_uppercase) {
            variables.push(word);
        } else if let Some((driver, id)) = word.split_once(':') {
            requests.push(json!({"Driver": driver, "DeviceIDs": [id]}));
        } else {
            runtime = word;
        }
    }
    let host = json!({"Runtime": runtime, "Devices": devices, "DeviceRequests": requests});
    (host, json!({"Env": variables}))
}

/// Gives the labels of the container's GPUs, or `?` if they are unknown.
fn given((host, config): (Value, Value), cards: &[GpuStatus]) -> String {
    labels(list(found_with(host, config, &aliases()), cards, &[]).given).unwrap_or("?".to_owned())
}

#[test]
fn every_way_to_be_given_an_amd_gpu() {
    for (words, expected) in [
        ("/dev/kfd", ""),
        ("/dev/dri", ""),
        ("/dev/dri/renderD144", ""),
        ("/dev/kfd /dev/dri/card1", ""),
        ("/dev/kfd /dev/dri", "0 1.0 1.1 2"),
        ("/dev/dri/ /dev/kfd", "0 1.0 1.1 2"),
        ("/dev/kfd /dev/dri/renderD128 /dev/dri/renderD136", "1.0 2"),
        ("/dev/kfd /dev/dri/renderD130", ""),
        ("/dev/kfd /dev/dri/by-path/pci-0000:10:00.0-render", "0"),
        ("/dev/kfd /dev/dri/a-link-that-is-gone", "?"),
        ("cdi:amd.com/gpu=0", "2"),
        ("cdi:amd.com/gpu=all", "0 2"),
        ("cdi:amd.com/gpu=0 /dev/dri/renderD129", "1.1 2"),
        ("cdi:amd.com/gpu=1", "?"),
        ("AMD_VISIBLE_DEVICES=all", ""),
        ("amd", ""),
        ("amd AMD_VISIBLE_DEVICES=none /dev/dri", ""),
        ("amd AMD_VISIBLE_DEVICES=ALL", "0 1.0 1.1 2"),
        ("amd AMD_VISIBLE_DEVICES=3,0", "0 2"),
        ("amd AMD_VISIBLE_DEVICES=2-4000000000", "1.1 2"),
        ("amd AMD_VISIBLE_DEVICES=all,3-1,x,9,1", "1.0"),
        ("amd AMD_VISIBLE_DEVICES=0XA00000000000002,a00000000000000", "0 2"),
        ("amd AMD_VISIBLE_DEVICES=0x0a00000000000002", ""),
        ("amd AMD_VISIBLE_DEVICES=0xa00000000000001", "?"),
        ("amd AMD_VISIBLE_DEVICES=all DOCKER_RESOURCE_AMD_GPU=3", "2"),
        ("amd AMD_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=7", "0"),
        ("--gpus=-1", "0 2"),
        ("--gpus=1", "2"),
        ("--gpus=0", ""),
        ("--gpus=2", "?"),
        ("amd --gpus=2 AMD_VISIBLE_DEVICES=all", "0 1.0"),
        ("amd amd:3", "2"),
        ("nvidia:0", ""),
    ] {
        assert_eq!(given(container(words), &amd_cards(0)), expected, "{words}");
    }
}

#[test]
fn podmans_flags_give_amd_gpus() {
    for (flags, expected) in [
        ("--device /dev/kfd:/dev/kfd --device=/dev/dri/renderD129:rw", "1.1"),
        ("--device amd.com/gpu=0", "2"),
        ("--gpus all", "0 2"),
    ] {
        let config = json!({"CreateCommand": flags.split(' ').collect::<Vec<&str>>()});
        assert_eq!(given((json!({}), config), &amd_cards(0)), expected, "{flags}");
    }
}

#[test]
fn with_both_makes_each_request_counts_only_its_own() {
    let both = [cards(), amd_cards(4)].concat();
    for (words, expected) in [
        ("--gpus=-1", "0 1 2 3"),
        ("--gpus=6", "0 1 2 3"),
        ("nvidia NVIDIA_VISIBLE_DEVICES=all", "0 1 2 3"),
        ("nvidia NVIDIA_VISIBLE_DEVICES=1,4,5:0", "1"),
        ("cdi:nvidia.com/gpu=all", "0 1 2 3"),
        ("/dev/kfd /dev/dri", "4 5.0 5.1 6"),
        ("amd AMD_VISIBLE_DEVICES=0,2", "4 5.1"),
        ("amd AMD_VISIBLE_DEVICES=0 --gpus=1", "0 4"),
    ] {
        assert_eq!(given(container(words), &both), expected, "{words}");
    }
    assert_eq!(given((json!({"Privileged": true}), json!({})), &both), "0 1 2 3 4 5.0 5.1 6");
}

#[test]
fn a_card_that_cannot_be_read_makes_the_numbers_after_it_unknown() {
    let mut missing = amd_cards(0);
    missing.remove(1);
    let mut lost = amd_cards(0);
    lost[1] = GpuStatus { is_lost: true, minor: None, instances: vec![], ..lost[1].clone() };
    for (words, expected) in [
        ("amd AMD_VISIBLE_DEVICES=0", "0"),
        ("amd AMD_VISIBLE_DEVICES=1", "?"),
        ("/dev/kfd /dev/dri/renderD136", "2"),
        ("/dev/kfd /dev/dri/renderD128", "?"),
    ] {
        for cards in [&missing, &lost] {
            assert_eq!(given(container(words), cards), expected, "{words}");
        }
    }
    assert_eq!(given(container("--gpus=1"), &amd_cards(2)), "?");
    for cards in [Vec::new(), cards()] {
        assert_eq!(given(container("/dev/kfd /dev/dri"), &cards), "?");
        assert_eq!(given(container("amd:all"), &cards), "?");
    }
}
