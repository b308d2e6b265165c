//! The alerts about hardware in `deploy/prometheus`, judged by promtool on a daemon's own metrics.

use super::*;
use crate::metrics::{scrape, values};

/// Each series keeps its scraped value for ten minutes. Links are the exception: a daemon looks at
/// them only once a minute, so their faults are written in here.
fn input_series(metrics: &str) -> Vec<Value> {
    let series = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let values = match series.split('{').next().unwrap() {
            "sgpu_gpu_nvlinks_down" if series.contains("gpu=\"5\"") => "2+0x10".to_owned(),
            "sgpu_infiniband_port_down" if series.contains("mlx5_1") => "1+0x10".to_owned(),
            "sgpu_infiniband_link_downed_total" if series.contains("mlx5_2") => "7+1x10".to_owned(),
            // promtool's clock begins in 1970.
            "sgpu_gpu_last_xid_timestamp_seconds" => "0+0x10".to_owned(),
            _ => format!("{value}+0x10"),
        };
        json!({"series": series, "values": values})
    };
    metrics.lines().filter(|line| line.starts_with("sgpu_")).map(series).collect()
}

#[test]
fn each_fault_raises_its_alert_and_a_sound_gpu_raises_none() {
    let gpus = "gpu 0-7\ngpu 1 remap_pending=1\ngpu 2 remap_failed=1\ngpu 3 recovery=reboot\n\
        gpu 4 recovery=drain_and_reset";
    let node = Node::new(gpus, "[metrics]\nlisten = '127.0.0.1:0'");
    for adapter in ["mlx5_0", "mlx5_1", "mlx5_2"] {
        node.script_infiniband(adapter, &[("counters/link_downed", "7")]);
    }
    let daemon = node.start();
    let scrape_with = |name: &str, count: usize| {
        wait_for(name, || {
            Some(scrape(&daemon)).filter(|text| values(text, name, "").len() == count)
        })
    };
    scrape_with("sgpu_gpu_nvlinks_down", 8);
    scrape_with("sgpu_infiniband_port_down", 3);
    node.script("xid 0 31\nxid 0 63\nxid 5 74\nxid 6 119\nxid 7 999");
    let metrics = scrape_with("sgpu_gpu_last_xid_timestamp_seconds", 5);

    let expected = [
        ("GpuRowRemapPending", "warning", "gpu='1'"),
        ("GpuRowRemapFailed", "critical", "gpu='2'"),
        ("GpuNeedsResetOrReboot", "critical", "gpu='3'"),
        ("GpuNeedsDrain", "warning", "gpu='4'"),
        ("GpuNvLinkDown", "warning", "gpu='5'"),
        ("GpuXidWarning", "warning", "gpu='5'"),
        ("GpuXid", "critical", "gpu='6'"),
        ("GpuXidWarning", "warning", "gpu='7'"),
        ("InfinibandPortDown", "warning", "device='mlx5_1'"),
        ("InfinibandLinkFlapping", "warning", "device='mlx5_2'"),
    ];
    let samples = expected.map(|(name, severity, place)| {
        let labels = format!("{{alertname='{name}', severity='{severity}', {place}}}");
        json!({"labels": labels, "value": 1})
    });
    let firing = "ALERTS{alertstate='firing', alertname!='SgpuPartDown'}";
    let query = format!(
        "sum by (alertname, severity, gpu) ({firing} and on (gpu) sgpu_gpu_lost) or \
         sum by (alertname, severity, device) ({firing} unless on (gpu) sgpu_gpu_lost)"
    );
    let test = json!({
        "rule_files": [repo("deploy/prometheus/sgpu-alerts.yml")],
        "tests": [{
            "interval": "1m",
            "input_series": input_series(&metrics),
            "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": samples}],
        }],
    });
    fs::write(node.path("alerts-test.yml"), test.to_string()).unwrap();
    succeed(Command::new("promtool").args(["test", "rules"]).arg(node.path("alerts-test.yml")));
}
