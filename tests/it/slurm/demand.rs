//! `sgpu demand` on a queue in which jobs wait.

use serde_json::{Value, json};

use super::rig::Rig;
use crate::support::*;

#[test]
fn a_collector_and_a_lone_daemon_both_record_why_jobs_wait() {
    let rig = Rig::up(&[("RIG_CONF", "PrivateData=jobs")]);
    let running = rig.submit("alice", "-w dgx1 --gres=gpu:h100:8", "sleep 600");
    rig.await_state(&running, "RUNNING");
    let next = rig.submit("alice", "-w dgx1 --gres=gpu:h100:2", "true");
    rig.submit("bob", "--hold --array=1-3 --gres=gpu:4", "true");
    rig.submit("bob", "--hold -J no-gpu", "true");
    wait_until("a reason", || rig.slurm(&format!("squeue -h -j {next} -o %r")) == "Resources\n");

    let interval = "[slurm]\ninterval = \"1s\"";
    let collector = "[collector]\nurl = \"http://head:9410\"\nlisten = \"head:9410\"";
    rig.configure("dgx1", interval);
    rig.configure("head", &format!("{interval}\n{collector}"));
    let began = now();
    let collector = Service::start(
        &mut rig.command("head", "root", &["sgpu", "collector"]),
        rig.path("collector.log"),
    );
    let _daemon = rig.daemon("dgx1");
    wait_until("the collector", || collector.log().contains("answering at"));
    let demand = |host: &str, user: &str, filter: &str| {
        rig.sgpu(host, user, &format!("demand -S yesterday --json {filter}")).json()
    };

    for host in ["head", "dgx1"] {
        let reasons = wait_for("the reasons", || {
            Some(demand(host, "alice", "")["reasons"].take()).filter(Value::is_array)
        });
        let mut rows = reasons.as_array().unwrap().clone();
        rows.sort_by_key(|row| row["cause"].to_string());
        let rows = Value::from(rows);
        assert_eq!(each(&rows, "cause"), json!(["capacity", "user"]), "{host}");
        assert_eq!(each(&rows, "reason"), json!(["Resources", "JobHeldUser"]));
        assert_eq!(rows[0]["type"], "h100");
        let waited = number(&rows[0]["waiting_job_seconds"]);
        assert!(0.0 < waited && waited < now() - began, "{rows}");
        near(&rows[0]["waiting_gpu_seconds"], 2.0 * waited, 0.001);
        near(&rows[1]["waiting_job_seconds"], 3.0 * waited, 0.001);
        near(&rows[1]["waiting_gpu_seconds"], 12.0 * waited, 0.001);

        assert_eq!(demand(host, "alice", "-u bob")["reasons"], json!([]));
        assert_eq!(each(&demand(host, "bob", "--me")["reasons"], "cause"), json!(["user"]));
    }

    rig.running("dgx1", &running, 8.0);
    let h100 = &demand("dgx1", "bob", "")["types"][0];
    assert_eq!([&h100["type"], &h100["peak_allocated_gpus"]], [&json!("h100"), &json!(8)]);
    assert_eq!(h100["full_percent"], 100);
}
