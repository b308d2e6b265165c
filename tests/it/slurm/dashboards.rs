//! The dashboard and rules on a real Prometheus, and the web pages in a real browser.

use serde_json::{Value, json};

use super::cluster::cluster;
use super::prometheus::Prometheus;
use super::rig::Rig;
use crate::support::*;

const NVIDIA_WORK: &str = "gpu-work 600 80 20000 tensor=30 graphics=70 mem_util=20 power=420 \
    temp=66 power_violation=50 thermal_violation=20";
const H100_FREE_MIB: f64 = 81_559.0 - 480.0;
const AMD_NAMES_ON_THE_DASHBOARD: [&str; 7] = [
    "amd_gpu_gfx_activity",
    "amd_gpu_umc_activity",
    "amd_gpu_used_vram",
    "amd_gpu_free_vram",
    "amd_gpu_power_usage",
    "amd_gpu_junction_temperature",
    "amd_gpu_ecc_uncorrect_total",
];

fn daemons_with_metrics(rig: &Rig) -> [Service; 2] {
    ["dgx1", "dgx2"].map(|node| {
        rig.configure(
            node,
            &format!("[sampling]\ninterval = '1s'\n[metrics]\nlisten = '{node}:9400'"),
        );
        rig.daemon(node)
    })
}

#[test]
fn every_query_of_the_dashboard_and_the_rules_gives_the_scripted_values() {
    let rig = Rig::up(&[]);
    let _daemons = daemons_with_metrics(&rig);
    rig.submit("alice", "-w dgx1 -A vision --gres=gpu:2", NVIDIA_WORK);
    rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    for _ in 0..2 {
        rig.submit("alice", "-w dgx2 -A vision --gres=shard:1", "sleep 600");
    }
    script_gpus(
        &rig.run_file("dgx2", "gpus/state"),
        "xid 0 79\nxid 0 45\ngpu 1 util=32 ecc_uncorrected=1",
    );

    let prometheus = Prometheus::start(&rig, &[]);
    prometheus.await_panels(|title| match title {
        "GPUs" => 16.0,
        "Allocated" | "GPUs held, by account" => 3.5,
        "Mean utilization" => 12.0,
        "Power" | "Power of each GPU" => 2.0 * 420.0 + 14.0 * 70.0,
        "GPU utilization" => 192.0,
        "Tensor activity" => 0.6,
        // The stand-in gives the GPU of dgx2 as much graphics activity as utilization.
        "Graphics engine activity" => 2.0 * 0.70 + 0.32,
        "Memory copy utilization" => 40.0,
        "Memory used" => 40_000.0,
        "Memory free" => 16.0 * H100_FREE_MIB - 40_000.0,
        "Temperature" => 2.0 * 66.0 + 14.0 * 35.0,
        "Last XID" => 45.0,
        "Time slowed by the power cap" | "GPUs in use outside Slurm" => 1.0,
        "Uncorrected ECC errors" => 1.0,
        "Time slowed by heat" => 0.4,
        "Idle GPUs among those held, by account" => 2.4,
        other => panic!("no value for {other}"),
    });
    for (query, sum) in [
        ("cluster:gpu_count:total", 16.0),
        ("cluster:gpu_count:allocated", 3.5),
        ("cluster:gpu_util:avg", 12.0),
        ("cluster:gpu_power_watts:sum", 1820.0),
        ("namespace:gpu_count:total{namespace='vision'}", 3.0),
        ("namespace:gpu_count:allocated{namespace='vision'}", 2.5),
        ("namespace:gpu_count:allocated{namespace='bob'}", 1.0),
        ("namespace:gpu_util:avg{namespace='vision'}", 160.0 / 3.0),
        ("namespace:gpu_power_watts:sum{namespace='vision'}", 910.0),
        ("sgpu_gpu_held{hpc_job='3,4'}", 1.0),
        ("ALERTS{alertname=~'GpuXid|GpuUncorrectedEcc|GpuUsedOutsideSlurm'}", 3.0),
        ("ALERTS{alertname='GpuXid', xid='79'}", 1.0),
        ("sgpu_part_up", 2.0 * 7.0),
    ] {
        prometheus.await_sum(query, sum);
    }
    prometheus.check_metrics_of("dgx1");
}

#[test]
fn the_dashboard_and_the_rules_count_each_card_of_both_makes_once() {
    let rig = Rig::up_with_amd(&[]);
    rig.set_gpus(
        "dgx2",
        "gpu 0-7\ngpu 2 ecc_uncorrected=2\ngpu 5 partition=dpx\npart 5 1 util=40 mem=1000\n\
         gpu 6-7 model=mi250x",
    );
    let _daemons = daemons_with_metrics(&rig);
    rig.submit("alice", "-w dgx1 -A vision --gres=gpu:2", NVIDIA_WORK);
    let work = "gpu-work 600 60 30000 mem_util=10 power=700 temp=75 power_violation=30 \
        thermal_violation=15";
    rig.submit("alice", "-w dgx2 -A vision --gres=gpu:1", work);
    rig.submit("bob", "-w dgx2 --gres=gpu:1", "sleep 600");
    script_gpus(&rig.run_file("dgx1", "gpus/state"), "xid 7 45");

    // These rules stand for AMD's own exporter, on the same node as sgpu.
    let exporter = AMD_NAMES_ON_THE_DASHBOARD.map(|name| {
        let labels = json!({"hostname": "dgx2", "gpu_id": "0"});
        json!({"record": name, "expr": "vector(500000)", "labels": labels})
    });
    let prometheus = Prometheus::start(&rig, &exporter);
    prometheus.await_sum("amd_gpu_power_usage{Hostname=''}", 500_000.0);

    let watts = 2.0 * 420.0 + 700.0 + 13.0 * 70.0;
    // The busy partition is half of a card.
    let mean_utilization = (2.0 * 80.0 + 60.0 + 40.0 / 2.0) / 16.0;
    prometheus.await_panels(|title| match title {
        "GPUs" => 16.0,
        "Allocated" | "GPUs held, by account" => 4.0,
        "Mean utilization" => mean_utilization,
        "Power" | "Power of each GPU" => watts,
        "GPU utilization" => 2.0 * 80.0 + 60.0 + 40.0,
        "Tensor activity" => 2.0 * 0.30,
        "Graphics engine activity" => 2.0 * 0.70,
        "Memory copy utilization" => 2.0 * 20.0 + 10.0,
        "Memory used" => 71_000.0,
        "Memory free" => 8.0 * H100_FREE_MIB + 6.0 * 196_592.0 + 2.0 * 65_520.0 - 71_000.0,
        "Temperature" => 2.0 * 66.0 + 75.0 + 13.0 * 35.0,
        "Last XID" => 45.0,
        "Uncorrected ECC errors" => 2.0,
        "Time slowed by the power cap" => 2.0 * 0.50 + 0.30,
        "Time slowed by heat" => 2.0 * 0.20 + 0.15,
        "Idle GPUs among those held, by account" => 2.0 * 0.20 + 0.40 + 1.0,
        "GPUs in use outside Slurm" => 0.5,
        other => panic!("no value for {other}"),
    });
    // The alert's own window would take minutes to fill.
    let slowed_by_heat = prometheus.query_of_rule("GpuSlowedByHeat").replace("[5m]", "[15s]");
    for (query, sum) in [
        ("cluster:gpu_count:total", 16.0),
        ("cluster:gpu_count:allocated", 4.0),
        ("cluster:gpu_util:avg", mean_utilization),
        ("cluster:gpu_power_watts:sum", watts),
        ("namespace:gpu_count:total{namespace='vision'}", 3.0),
        ("namespace:gpu_util:avg{namespace='vision'}", (2.0 * 80.0 + 60.0) / 3.0),
        ("namespace:gpu_power_watts:sum{namespace='vision'}", 2.0 * 420.0 + 700.0),
        ("amd_gpu_gfx_activity{job_id='2', job_user='alice', job_partition='main'}", 60.0),
        ("ALERTS{alertname='GpuUncorrectedEcc'}", 1.0),
        ("ALERTS{alertname='GpuUncorrectedEcc', Hostname='dgx2', gpu='2'}", 1.0),
        (&format!("count({slowed_by_heat})"), 3.0),
        ("sgpu_part_up", 2.0 * 7.0),
    ] {
        prometheus.await_sum(query, sum);
    }
    prometheus.check_metrics_of("dgx2");
}

#[test]
fn a_browser_clicks_from_the_cluster_to_a_job_and_finds_its_numbers() {
    let rig = Rig::up(&[]);
    let _services = cluster(&rig, "");
    rig.running(
        "head",
        &rig.submit("alice", "-w dgx2 -J <i>x</i> --gres=gpu:2", "gpu-work 600 64 10240"),
        6.0,
    );
    let web =
        Service::start(&mut rig.command("head", "alice", &["sgpu", "web"]), rig.path("web.log"));
    let (address, token) = crate::web::link(&web);
    let _driver = Service::start(
        &mut rig.command("head", "root", &["chromedriver", "--port=9515"]),
        rig.path("driver.log"),
    );
    let post = |path: &str, body: Value| {
        serde_json::from_str::<Value>(&rig.curl(&[
            &format!("http://127.0.0.1:9515/session{path}"),
            "--data",
            &body.to_string(),
        ]))
        .ok()
        .map(|mut answer| answer["value"].take())
    };
    let profile = format!("--user-data-dir={}", rig.path("browser").display());
    let flags = ["--headless", "--no-sandbox", "--disable-gpu", &profile];
    let options = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}});
    let session = wait_for("the browser", || post("", options.clone()));
    let session_id = session["sessionId"].as_str().unwrap_or_else(|| panic!("{session}"));
    let webdriver = |verb: &str, body: Value| post(&format!("/{session_id}/{verb}"), body).unwrap();
    let text = || {
        webdriver("execute/sync", json!({"script": "return document.body.innerText", "args": []}))
            .as_str()
            .unwrap()
            .to_owned()
    };
    let click = |selector: &str| {
        let element = webdriver("element", json!({"using": "css selector", "value": selector}));
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        webdriver(&format!("element/{id}/click"), json!({}));
    };

    // A page does not wait long for a collector, which can be slow on a busy machine.
    let await_measurements = || {
        wait_until("a page with the collector's answer", || {
            let is_late = text().contains("no answer in time");
            if is_late {
                webdriver("refresh", json!({}));
            }
            !is_late
        });
    };

    webdriver("url", json!({"url": format!("http://{address}/?token={token}")}));
    await_measurements();
    says(&text(), &["14\nfree", "<i>x</i>"]);
    click(".nodes a.held");
    await_measurements();
    says(&text(), &["Job 1 <i>x</i> RUNNING", "10.0G", "Utilization while held"]);
    assert!(
        (58..=64).any(|percent| text().contains(&format!("{percent}% utilized"))),
        "{}",
        text()
    );
    click("td a[href^='/node']");
    await_measurements();
    says(&text(), &["Node dgx2", "64%", "1 alice"]);
}
