//! FLOP utilization, traffic, and the state of memory and links.

use serde_json::Value;

use crate::metrics::{scrape, values};
use crate::support::wire::get;
use crate::support::*;
use crate::web::link;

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

const TRAFFIC: &str = "nvlink_tx=30000 nvlink_rx=20000 pcie_tx=1000 pcie_rx=5000";

fn job_page(node: &Node, job: u32) -> String {
    let log = node.path(&format!("web-{job}.log"));
    let web = Service::start(&mut node.command(&["web"]), log);
    let (address, token) = link(&web);
    let cookie = format!("Cookie: sgpu{}={token}\r\n", address.split(':').nth(1).unwrap());
    get(&address, &format!("/job?id={job}"), &cookie)
}

/// Checks a figure of each device to 3%.
#[track_caller]
fn assert_devices(run: &Value, key: &str, expected: &[Option<f64>]) {
    let found = each(&run["devices"], key);
    assert_eq!(found.as_array().unwrap().len(), expected.len());
    for (found, expected) in found.as_array().unwrap().iter().zip(expected) {
        match expected {
            Some(expected) => near(found, *expected, 0.03 * expected),
            None => assert!(found.is_null(), "{key} is {found}"),
        }
    }
}

#[test]
fn a_job_has_the_flop_utilization_and_the_traffic_that_its_cards_can_give() {
    // GPU 2 has a clock that only the setting gives, and GPU 3 has none. GPUs 4 and 5 have no GPM.
    let gpus = format!(
        "gpu 0-5 util=90 tensor=50 sm_clock=1464 {TRAFFIC}\ngpu 1 tensor=99 sm_clock=1980\n\
         gpu 2 name=B200\ngpu 3 name=B300\ngpu 4-5 arch=ampere\ngpu 5 pcie_wide=1"
    );
    let node = Node::new(&gpus, &format!("{SETTINGS}\ngpu.tensor_clock_mhz = {{ B200 = 2928 }}"));
    let daemon = node.start();
    let text = wait_for("every card's rates", || {
        Some(scrape(&daemon)).filter(|text| {
            values(text, "sgpu_gpu_pcie_bytes_per_second", "sent").len() == 5
                && values(text, "sgpu_gpu_flop_utilization_ratio", "") == [0.4, 1.0, 0.25]
        })
    });
    for (name, direction, mib) in [("peer", "sent", 30_000.0), ("pcie", "received", 5000.0)] {
        let rates = values(&text, &format!("sgpu_gpu_{name}_bytes_per_second"), direction);
        near(&rates[0].into(), mib * 1024.0 * 1024.0, 1e6);
    }

    let run = node.hold(1, "0,1,2,3,4,5", 6.0 * 12.0);
    let flops = [Some(40.0), Some(100.0), Some(25.0), None, None, None];
    assert_devices(&run, "flop_utilization_percent", &flops);
    assert_devices(&run, "peer_traffic_mib_per_second", &[Some(50_000.0); 6]);
    let mut pcie = [Some(6000.0); 6];
    pcie[4] = None;
    assert_devices(&run, "pcie_traffic_mib_per_second", &pcie);
    let in_all = 50_000.0 * number(&run["gpu_seconds"]);
    near(&run["peer_traffic_mib"], in_all, 0.1 * in_all);
    assert!(run["infiniband_traffic_mib"].is_null() && run["infiniband_errors"].is_null());
    let text = node.sgpu(&["job", "1"]).ok().out;
    says(&text, &["% of the tensor cores' peak", "G/s per GPU with other GPUs", "over PCIe"]);
    assert!(!text.contains("InfiniBand"), "{text}");
    let page = job_page(&node, 1);
    says(&page, &["FLOP utilization", "Traffic with other GPUs", "PCIe traffic"]);
    says(&page, &["Not measured: InfiniBand traffic of the node, InfiniBand errors of the node."]);
}

#[cfg(feature = "rig")]
#[test]
fn amd_cards_give_their_xgmi_traffic_in_every_table_that_has_it() {
    let tables = ["1.4", "1.5", "1.6", "1.7", "1.8", "1.9", "1.3"];
    let mut cards = "gpu 0-6 util=50 xgmi_read=10240000 xgmi_write=20480000".to_owned();
    for (gpu, table) in tables.iter().enumerate() {
        cards += &format!("\ngpu {gpu} table={table}");
    }
    let node = Node::amd(&cards, SETTINGS);
    let _daemon = node.start();
    let run = node.hold(1, "0,1,2,3,4,5,6", 7.0 * 12.0);
    let expected = tables.map(|table| (table != "1.3").then_some(30_000.0));
    assert_devices(&run, "peer_traffic_mib_per_second", &expected);
    assert!(run["pcie_traffic_mib"].is_null() && run["flop_utilization_percent"].is_null());
}

#[cfg(feature = "rig")]
#[test]
fn infiniband_belongs_to_a_job_only_while_it_has_the_node_alone() {
    let node = Node::new("gpu 0-3 util=50", SETTINGS);
    node.script_infiniband("mlx5_0", &[]);
    let daemon = node.start();
    let wait_for_seconds = |job: u32, gpus: f64, more: f64| {
        let seconds = |run: &Value| number(&run["gpu_seconds"]) / gpus;
        let so_far = seconds(&node.run_when(job, "the job", |_| true));
        node.run_when(job, "more time", |run| seconds(run) >= so_far + more);
    };
    let count = |gib: u64, errors: u64| {
        let words = (gib << 28).to_string();
        let errors_text = errors.to_string();
        let files = [("counters/port_xmit_data", &*words), ("counters/symbol_error", &errors_text)];
        node.script_infiniband("mlx5_0", &files);
        scrape_when(&daemon, "sgpu_infiniband_symbol_errors_total", &[errors as f64]);
    };

    // The job does not hold the first card, whose samples have the node's figures.
    node.hook("prolog", 1, "1,2");
    node.run_when(1, "its first sample", |run| run["infiniband_traffic_mib"].is_number());
    wait_for_seconds(1, 2.0, 3.0);
    count(40, 3);
    wait_for_seconds(1, 2.0, 4.0);

    node.hook("prolog", 2, "0");
    wait_for_seconds(2, 1.0, 3.0);
    count(100, 8);
    wait_for_seconds(2, 1.0, 4.0);
    let [neighbour, run] = [node.finish(2, "0"), node.finish(1, "1,2")];

    assert_devices(&run, "infiniband_traffic_mib", &[Some(40.0 * 1024.0), None]);
    assert_eq!(run["infiniband_errors"], 3);
    assert!(neighbour["infiniband_traffic_mib"].is_null(), "{neighbour}");
    says(&node.sgpu(&["job", "1"]).ok().out, &["per node over InfiniBand", "link errors: 3"]);
    let lacks_chart = |job: u32| job_page(&node, job).contains("Not measured: InfiniBand");
    assert_eq!([1, 2].map(lacks_chart), [false, true]);
}
