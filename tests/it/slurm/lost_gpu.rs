//! A lost GPU in the views that go by what Slurm says is free.

use serde_json::json;

use super::rig::Rig;
use crate::support::*;

#[test]
fn a_lost_gpu_is_never_free() {
    let rig = Rig::up(&[]);
    let _daemon = rig.daemon("dgx1");
    script_gpus(&rig.run_file("dgx1", "gpus/state"), "fault 3 error=gpu_lost");
    let node = wait_for("the loss", || {
        let queue = rig.sgpu("dgx1", "alice", "-w dgx1 --json").json();
        Some(queue["nodes"][0].clone()).filter(|node| node["map"] == "...L....")
    });
    assert_eq!([&node["gpus_free"], &node["gpus_unavailable"]], [7, 1]);
    says(&rig.sgpu("dgx1", "alice", "").ok().out, &["L lost"]);

    let whole_node = rig.sgpu("dgx1", "alice", "free --gpus 8 --json").json();
    assert_eq!(each(&whole_node["places"], "nodes"), json!([["dgx2"]]));
    let one = rig.sgpu("dgx1", "alice", "free --gpus 1 --json");
    says(&one.err, &["dgx1 has a lost GPU", "--exclude=dgx1"]);
    let places = one.json()["places"].take();
    assert_eq!(
        [each(&places, "gpus_free"), each(&places, "gpus_lost")],
        [json!([8, 7]), json!([0, 1])]
    );
}

#[test]
fn free_warns_of_a_driver_that_does_not_answer_but_not_of_a_missing_daemon() {
    let rig = Rig::up(&[]);
    assert_eq!(rig.sgpu("dgx1", "alice", "free").ok().err, "");

    rig.set_gpus("dgx1", "gpu 0-7\nfault all call=Init delay_ms=600000");
    let _daemon = rig.start_daemon("dgx1");
    let warning = wait_for("the warning", || {
        Some(rig.sgpu("dgx1", "alice", "free").ok().err).filter(|warning| !warning.is_empty())
    });
    says(&warning, &["no GPU readings", "does not answer"]);
}
