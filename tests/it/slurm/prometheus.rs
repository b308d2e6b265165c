//! A real Prometheus on the rig's head node, which scrapes both nodes and has sgpu's rules.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::rig::Rig;
use crate::support::*;

const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus<'a> {
    rig: &'a Rig,
    _server: Service,
}

impl<'a> Prometheus<'a> {
    pub fn start(rig: &'a Rig, more_rules: &[Value]) -> Self {
        let groups = json!({"groups": [{"name": "test", "rules": more_rules}]});
        fs::write(rig.path("more-rules.yml"), groups.to_string()).unwrap();
        let rules = [
            repo("deploy/prometheus/sgpu-rules.yml"),
            repo("deploy/prometheus/sgpu-alerts.yml"),
            rig.path("more-rules.yml"),
        ];
        succeed(Command::new("promtool").args(["check", "rules"]).args(&rules));
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": rules,
            "scrape_configs": [
                {"job_name": "sgpu", "static_configs": [{"targets": ["dgx1:9400", "dgx2:9400"]}]},
            ],
        });
        fs::write(rig.path("prometheus.yml"), config.to_string()).unwrap();
        let mut command = rig.command("head", "root", &["prometheus"]);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
        command.arg(format!("--web.listen-address={ADDRESS}"));
        Self { rig, _server: Service::start(&mut command, rig.path("prometheus.log")) }
    }

    /// Returns null until Prometheus answers.
    fn ask(&self, path: &str, flags: &[&str]) -> Value {
        let url = format!("http://{ADDRESS}/api/v1/{path}");
        serde_json::from_str(&self.rig.curl(&[&[url.as_str()], flags].concat())).unwrap_or_default()
    }

    #[track_caller]
    fn await_range(&self, query: &str, min: f64, max: f64) {
        wait_until(&format!("{query} from {min} to {max}"), || {
            let answer = self.ask("query", &["--data-urlencode", &format!("query=sum({query})")]);
            let sum = answer["data"]["result"][0]["value"][1].as_str();
            sum.and_then(|sum| sum.parse().ok()).is_some_and(|sum| (min..=max).contains(&sum))
        });
    }

    /// Waits until the query's series add up to `sum`, within 2%.
    #[track_caller]
    pub fn await_sum(&self, query: &str, sum: f64) {
        self.await_range(query, sum * 0.98, sum * 1.02);
    }

    /// Runs the query of each panel of the dashboard, for all hosts and accounts. Some job must be
    /// holding an idle GPU.
    #[track_caller]
    pub fn await_panels(&self, sum_by_title: impl Fn(&str) -> f64) {
        let text = fs::read_to_string(repo("deploy/grafana/sgpu.json")).unwrap();
        let dashboard: Value = serde_json::from_str(&text).unwrap();
        let panels = dashboard["panels"].as_array().unwrap();
        for panel in panels.iter().filter(|panel| panel["type"] != "row") {
            let written = panel["targets"][0]["expr"].as_str().unwrap();
            let query = written
                .replace("$Hostname", ".*")
                .replace("$namespace", ".*")
                .replace("$__rate_interval", "15s");
            match panel["title"].as_str().unwrap() {
                "Longest held at 0%" => self.await_range(&query, 2.0, 1000.0),
                title => self.await_sum(&query, sum_by_title(title)),
            }
        }
    }

    pub fn query_of_rule(&self, name: &str) -> String {
        let answer = self.ask("rules", &[]);
        let groups = answer["data"]["groups"].as_array().unwrap();
        let mut rules = groups.iter().flat_map(|group| group["rules"].as_array().unwrap());
        rules.find(|rule| rule["name"] == name).unwrap()["query"].as_str().unwrap().to_owned()
    }

    /// promtool may object only to the names that sgpu takes from dcgm-exporter.
    #[track_caller]
    pub fn check_metrics_of(&self, node: &str) {
        let scrape = self.rig.path("scrape");
        fs::write(&scrape, self.rig.curl(&[&format!("http://{node}:9400/metrics")])).unwrap();
        let checked: Ran = Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(fs::File::open(scrape).unwrap())
            .output()
            .unwrap()
            .into();
        let is_dcgms = |line: &str| line.starts_with("DCGM_FI_") || line.contains("camelCase");
        assert!(checked.err.lines().all(is_dcgms), "{}", checked.err);
    }
}
