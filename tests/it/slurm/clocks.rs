//! Slurm's controller as the witness of a node's clock.

use super::rig::Rig;
use crate::support::*;

#[test]
fn a_node_whose_clock_is_wrong_from_the_start_dates_its_jobs_by_slurm() {
    let rig = Rig::up(&[]);
    let began = now();
    let clock = FakeClock::new(rig.path("time"), "-400d");
    let mut command = clock.apply(rig.command("dgx1", "root", &["sgpu", "daemon"]));
    command.env("LD_LIBRARY_PATH", &*NVML).env("NVML_STANDIN_STATE", "/run/gpus/state");
    let _daemon = Service::start(&mut command, rig.path("dgx1.log"));
    wait_until("the daemon", || rig.sgpu("dgx1", "root", "history").code == Some(0));

    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 2");
    let run = rig.ended("dgx1", &job);
    assert!((began..now()).contains(&seconds(&run["start"])), "{run}");
    let report = rig.sgpu("dgx1", "root", "report --since 2020-01-01 --json").json();
    assert!(
        number(&report["total"]["capacity_gpu_seconds"]) <= 8.0 * (now() - began + 1.0),
        "{report}"
    );
    let found =
        rig.sgpu("dgx1", "root", "doctor").out.split_whitespace().collect::<Vec<_>>().join(" ");
    says(&found, &["FAULT clock", "400 days behind", "keeps Slurm's time"]);
}
