//! The dashboard and rules on a real Prometheus, and the web pages in a real browser.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

fn curl(rig: &Rig, arguments: &[&str]) -> String {
    run(rig.command("head", "root", &["curl", "--silent"]).args(arguments)).out
}

#[test]
fn every_query_of_the_dashboard_and_the_rules_gives_the_scripted_values() {
    let rig = Rig::up(&[]);
    let _daemons = ["dgx1", "dgx2"].map(|node| {
        rig.configure(
            node,
            &format!("[sampling]\ninterval = '1s'\n[metrics]\nlisten = '{node}:9400'"),
        );
        rig.daemon(node)
    });
    let work = "gpu-work 600 80 20000 tensor=30 graphics=70 mem_util=20 power=420 temp=66 \
        power_violation=50 thermal_violation=20";
    rig.submit("alice", "-w dgx1 -A vision --gres=gpu:2", work);
    rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    for _ in 0..2 {
        rig.submit("alice", "-w dgx2 -A vision --gres=shard:1", "sleep 600");
    }
    script_gpus(
        &rig.run_file("dgx2", "gpus/state"),
        "xid 0 79\nxid 0 45\ngpu 1 util=32 ecc_uncorrected=1",
    );

    let rules =
        ["sgpu-rules.yml", "sgpu-alerts.yml"].map(|name| repo("deploy/prometheus").join(name));
    succeed(Command::new("promtool").args(["check", "rules"]).args(&rules));
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": rules,
        "scrape_configs": [
            {"job_name": "sgpu", "static_configs": [{"targets": ["dgx1:9400", "dgx2:9400"]}]},
        ],
    });
    fs::write(rig.path("prometheus.yml"), config.to_string()).unwrap();
    let _prometheus = Service::start(
        &mut rig.command(
            "head",
            "root",
            &[
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=tsdb",
                "--web.listen-address=127.0.0.1:9090",
            ],
        ),
        rig.path("prometheus.log"),
    );
    let await_range = |query: &str, min: f64, max: f64| {
        wait_until(&format!("{query} from {min} to {max}"), || {
            let answer = curl(
                &rig,
                &[
                    "http://127.0.0.1:9090/api/v1/query",
                    "--data-urlencode",
                    &format!("query=sum({query})"),
                ],
            );
            let value = serde_json::from_str::<Value>(&answer).ok().and_then(|answer| {
                answer["data"]["result"][0]["value"][1].as_str()?.parse::<f64>().ok()
            });
            value.is_some_and(|value| (min..=max).contains(&value))
        });
    };
    let await_sum = |query: &str, sum: f64| await_range(query, sum * 0.98, sum * 1.02);

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(repo("deploy/grafana/sgpu.json")).unwrap())
            .unwrap();
    for panel in
        dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row")
    {
        let written = panel["targets"][0]["expr"].as_str().unwrap();
        let query = written
            .replace("$Hostname", ".*")
            .replace("$namespace", ".*")
            .replace("$__rate_interval", "15s");
        let sum = match panel["title"].as_str().unwrap() {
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
            "Memory free" => 16.0 * (81_559.0 - 480.0) - 40_000.0,
            "Temperature" => 2.0 * 66.0 + 14.0 * 35.0,
            "Last XID" => 45.0,
            "Time slowed by the power cap" | "GPUs in use outside Slurm" => 1.0,
            "Time slowed by heat" => 0.4,
            "Idle GPUs among those held, by account" => 2.4,
            "Longest held at 0%" => {
                await_range(&query, 2.0, 1000.0);
                continue;
            }
            other => panic!("no value for {other}"),
        };
        await_sum(&query, sum);
    }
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
        await_sum(query, sum);
    }

    fs::write(rig.path("scrape"), curl(&rig, &["http://dgx1:9400/metrics"])).unwrap();
    let checked: Ran = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(fs::File::open(rig.path("scrape")).unwrap())
        .output()
        .unwrap()
        .into();
    let is_dcgms = |line: &str| line.starts_with("DCGM_FI_") || line.contains("camelCase");
    assert!(checked.err.lines().all(is_dcgms), "{}", checked.err);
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
        serde_json::from_str::<Value>(&curl(
            &rig,
            &[&format!("http://127.0.0.1:9515/session{path}"), "--data", &body.to_string()],
        ))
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
