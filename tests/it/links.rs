//! FLOP utilization, traffic, and the state of memory and links.

use crate::metrics::{scrape, values};
use crate::support::*;

const SETTINGS: &str = "sampling.interval = '1s'\nmetrics.listen = '127.0.0.1:0'";

/// Waits until the series of a name have these values, and gives that scrape.
#[track_caller]
fn scrape_when(daemon: &Service, name: &str, expected: &[f64]) -> String {
    wait_for(name, || Some(scrape(daemon)).filter(|text| values(text, name, "") == expected))
}

#[test]
fn the_state_of_memory_and_links_follows_the_driver_and_is_absent_if_unknown() {
    // GPU 0 has a link that is not wired, and some that sleep. GPU 2 has no links and no remapping.
    let gpus = "gpu 0 nvlinks_down=1 nvlinks_asleep=4 pcie_replays=3\n\
        gpu 1 arch=ampere nvlinks=12\ngpu 2 arch=turing nvlinks=0";
    let node = Node::new(gpus, SETTINGS);
    let daemon = node.start();
    let text = scrape_when(&daemon, "sgpu_gpu_nvlinks_up", &[17.0, 12.0]);
    for name in ["nvlinks_down", "row_remap_pending", "row_remap_failed"] {
        assert_eq!(values(&text, &format!("sgpu_gpu_{name}"), ""), [0.0; 2], "{name}");
    }

    node.script(
        "gpu 0 nvlinks_down=3 remap_pending=1 recovery=drain_and_reset pcie_replays=50\n\
         gpu 1 nvlinks_down=1 remap_failed=1 recovery=99",
    );
    let text = scrape_when(&daemon, "sgpu_gpu_nvlinks_down", &[2.0, 1.0]);
    assert_eq!(values(&text, "sgpu_gpu_row_remap_pending", ""), [1.0, 0.0]);
    assert_eq!(values(&text, "sgpu_gpu_row_remap_failed", ""), [0.0, 1.0]);
    assert_eq!(values(&text, "sgpu_gpu_recovery_action", "gpu=\"0\""), [4.0]);
    assert!(values(&text, "sgpu_gpu_recovery_action", "gpu=\"1\"").is_empty());
    assert_eq!(values(&text, "sgpu_gpu_pcie_replays_total", "gpu=\"0\""), [50.0]);

    node.script("gpu 0 nvlinks_down=1\ngpu 1 mig=1");
    scrape_when(&daemon, "sgpu_gpu_nvlinks_down", &[0.0]);
}

#[test]
fn the_state_is_read_soon_after_an_xid() {
    let node = Node::new("gpu 0", "metrics.listen = '127.0.0.1:0'");
    let started = now();
    let daemon = node.start();
    scrape_when(&daemon, "sgpu_gpu_row_remap_pending", &[0.0]);
    node.script("gpu 0 remap_pending=1\nxid 0 63");
    scrape_when(&daemon, "sgpu_gpu_row_remap_pending", &[1.0]);
    assert!(now() - started < 60.0, "this was only the routine reading");
}

#[cfg(feature = "rig")]
#[test]
fn an_infiniband_port_is_down_only_if_it_was_active() {
    let node = Node::new("gpu 0", SETTINGS);
    node.script_infiniband("mlx5_0", &[("counters/symbol_error", "12")]);
    node.script_infiniband("mlx5_1", &[("state", "1: DOWN")]);
    node.script_infiniband("mlx5_2", &[("link_layer", "Ethernet")]);
    let daemon = node.start();
    let text = scrape_when(&daemon, "sgpu_infiniband_port_active", &[1.0, 0.0]);
    assert_eq!(values(&text, "sgpu_infiniband_port_down", ""), [0.0, 0.0]);
    assert_eq!(values(&text, "sgpu_infiniband_symbol_errors_total", "mlx5_0"), [12.0]);

    node.script_infiniband("mlx5_0", &[("state", "1: DOWN"), ("counters/link_downed", "1")]);
    scrape_when(&daemon, "sgpu_infiniband_port_down", &[1.0, 0.0]);
    scrape_when(&daemon, "sgpu_infiniband_link_downed_total", &[1.0]);
}
