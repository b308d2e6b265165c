//! A stalled job under an idle policy that cancels.

use serde_json::json;

use super::{MAIL, Rig, cluster, emails, start_smtp_server};
use crate::daemon::stalled_jobs::{HANG, SETTINGS, WORK};
use crate::support::*;

#[test]
fn a_stalled_job_is_not_cancelled_and_gets_a_warning_of_its_own_once_it_is_idle() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx1", &format!("gpu 0-7 {WORK}"));
    let _smtp = start_smtp_server(&rig);
    let rules =
        "[idle]\nwarn_after = '2s'\ncancel_after = '5s'\ninterval = '1s'\nwarn_stalled = true";
    let _services = cluster(&rig, &format!("{SETTINGS}\n{rules}\n{MAIL}"));
    let actions = || rig.sgpu("head", "root", "idle --acts --json").json()["acts"].take();
    let script = |line: &str| script_gpus(&rig.run_file("dgx1", "gpus/state"), line);
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "sleep 600");
    rig.running("head", &job, 6.0);

    // One rank has died, and the other waits for it.
    script(&format!("gpu 0 {HANG}\ngpu 1 util=0 mem_util=0 power=70"));
    wait_until("the owner's mail", || actions()[0]["outcome"] == "mailed alice@lab.test");
    let stalled = wait_for("a stall of twice `cancel_after`", || {
        let view = Some(rig.sgpu("head", "alice", "idle --json")).filter(|ran| ran.code == Some(0));
        let stalled = view?.json()["stalled_jobs"][0].clone();
        (stalled["stalled_for_seconds"].as_f64() >= Some(10.0)).then_some(stalled)
    });
    assert_eq!(
        json!([stalled["job_id"], stalled["suspect_node"], stalled["suspect_gpu_index"]]),
        json!([job, "dgx1", 1])
    );
    assert_eq!(each(&actions(), "act"), json!(["stall"]));
    assert_eq!(rig.slurm(&format!("squeue -h -j {job} -o %T")).trim(), "RUNNING");
    assert_eq!(super::dry_run::actions_for_released_client(&rig), json!([]));

    script("gpu 0-7 util=0 mem_util=0 power=70");
    wait_until("the cancellation", || {
        actions()[2]["outcome"] == "cancelled; mailed alice@lab.test"
    });
    let all = actions();
    assert_eq!(each(&all, "act"), json!(["stall", "warning", "cancellation"]));
    assert!(seconds(&all[2]["time"]) - seconds(&all[1]["time"]) >= 3.0, "{all}");
    assert_eq!(emails(&rig).iter().filter(|mail| mail.ends_with("seems to hang")).count(), 1);
}
