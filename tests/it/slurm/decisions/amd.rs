//! The idle policy on AMD's cards.

use super::sparing::{RULES, assert_spared};
use super::{MAIL, Rig, cluster, start_smtp_server};

#[test]
fn an_idle_job_on_an_amd_card_is_cancelled_only_if_both_sources_say_so() {
    let rig = Rig::up_with_amd(&[]);
    // The first card's counter is stuck, and its work draws no more power than an idle card does.
    let cards = "gpu 0-7\ngpu 0 util=12 busy_scale=0\ngpu 1 model=mi210\ngpu 2 util=0:2,3:0.1";
    rig.set_gpus("dgx2", cards);
    let _smtp = start_smtp_server(&rig);
    let _services = cluster(&rig, &format!("{RULES}\n{MAIL}"));
    let [stuck_counter, no_counter, barely_busy, idle] = [(); 4].map(|()| {
        let job = rig.submit("alice", "-w dgx2 --gres=gpu:1", "sleep 600");
        rig.await_state(&job, "RUNNING");
        job
    });

    rig.await_state(&idle, "CANCELLED");
    let spared = [("instant_readings", &stuck_counter), ("instant_readings", &no_counter)];
    assert_spared(&rig, "head", &spared);
    assert_eq!(rig.slurm(&format!("squeue -h -t all -j {barely_busy} -o %T")).trim(), "RUNNING");
}
