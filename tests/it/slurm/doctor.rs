//! `sgpu doctor` on each kind of host.

use std::fs;
use std::os::unix::net::UnixListener;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::cluster::cluster;
use super::install::program;
use super::rig::Rig;
use crate::support::*;

/// The status and the detail of one check of `doctor --json`.
#[track_caller]
pub fn check(ran: &Ran, name: &str) -> (String, String) {
    let output: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    let checks = output["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["check"] == name).unwrap();
    ["status", "detail"].map(|key| check[key].as_str().unwrap().to_owned()).into()
}

/// Waits until the doctor finds a fault, whose text has these words.
#[track_caller]
fn await_fault(rig: &Rig, host: &str, name: &str, words: &str) {
    wait_until(&format!("a fault in {name}"), || {
        let ran = rig.sgpu(host, "root", "doctor --json");
        let (status, detail) = check(&ran, name);
        ran.code == Some(1) && status == "fault" && detail.contains(words)
    });
}

#[test]
fn the_doctor_names_each_fault_of_a_node() {
    let rig = Rig::up(&[]);
    await_fault(&rig, "dgx1", "daemon", "systemctl enable");
    rig.configure("dgx1", "[slurm]\ninterval = '2s'");
    let daemon = rig.daemon("dgx1");
    let correct_job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "gpu-work 600 50");
    wait_until("proof of the map", || {
        rig.sgpu("dgx1", "alice", "doctor").ok().out.contains("ok    gpu map")
    });
    rig.submit("alice", "-w dgx1 --gres=gpu:1", "GPUS=7 gpu-work 600 50");
    await_fault(&rig, "dgx1", "gpu_map", "job 2 has a process");
    rig.slurm(&format!("scancel {correct_job} 2"));
    rig.await_state(&format!("{correct_job},2"), "CANCELLED");

    script_gpus(&rig.run_file("dgx1", "gpus/state"), "fault 3 hang=1");
    await_fault(&rig, "dgx1", "driver", "GPU 3");
    program(&rig.path("sgpu-hook"), "exit 0\nsgpu hook prolog");
    // These jobs keep running, since without a hook the daemon may miss a short job.
    let unannounced =
        [(); 3].map(|()| rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600")).join(",");
    await_fault(&rig, "dgx1", "hooks_firing", "the Prolog did not report");
    rig.slurm(&format!("scancel {}", unannounced.replace(',', " ")));
    rig.await_state(&unannounced, "CANCELLED");
    program(&rig.path("sgpu-hook"), "true");
    await_fault(&rig, "dgx1", "hooks_wired", "does not call sgpu");
    fs::remove_file(rig.path("sgpu-hook")).unwrap();
    await_fault(&rig, "dgx1", "hooks_wired", "will drain this node");
    let conf = fs::read_to_string(rig.path("rig/slurm.conf")).unwrap();
    fs::write(rig.path("rig/slurm.conf"), conf.replace("PrologFlags=Alloc", "")).unwrap();
    rig.slurm("scontrol reconfigure");
    await_fault(&rig, "dgx1", "prolog_flags", "lacks Alloc");

    daemon.stop(Signal::SIGTERM);
    rig.set_gpus("dgx1", "gpu 0-5");
    let daemon = rig.daemon("dgx1");
    await_fault(&rig, "dgx1", "driver", "are lost: gres.conf lists 8 GPUs, and the driver shows 6");

    daemon.stop(Signal::SIGTERM);
    let _engine = UnixListener::bind(rig.run_file("dgx1", "docker.sock")).unwrap();
    await_fault(&rig, "dgx1", "containers", "restart it");
    fs::remove_file(rig.run_file("dgx1", "docker.sock")).unwrap();
    for (mail, words) in [
        ("smtp = 'smtp://127.0.0.1:2525'", "correct `smtp`"),
        ("sendmail = '/none'", "install a mail agent"),
    ] {
        rig.configure("dgx1", &format!("report.mail_to = 'a@lab.test'\n[mail]\n{mail}"));
        await_fault(&rig, "dgx1", "mail", words);
    }
    rig.control("stop", "slurmctld");
    await_fault(&rig, "dgx1", "slurm", "slurmctld runs");
}

#[test]
fn the_doctor_names_each_fault_of_a_cluster() {
    let rig = Rig::up(&[]);
    let (collector, _daemons) = cluster(&rig, "");
    for host in ["head", "dgx1"] {
        rig.sgpu(host, "alice", "doctor").ok();
    }
    collector.stop(Signal::SIGTERM);
    for host in ["head", "dgx1"] {
        await_fault(&rig, host, "collector", "is not running");
    }
    rig.configure("head", "[collector]\nurl = 'http://head:9410'\nmunge_socket = '/none'");
    await_fault(&rig, "head", "munge", "start munged");
}

#[test]
fn a_daemon_that_is_slow_to_answer_is_no_fault() {
    let rig = Rig::up(&[]);
    let daemon = rig.daemon("dgx1");
    daemon.signal(Signal::SIGSTOP);
    let ran = std::thread::scope(|threads| {
        let doctor = threads.spawn(|| rig.sgpu("dgx1", "alice", "doctor --json"));
        // A live view gives up first.
        says(&rig.sgpu("dgx1", "alice", "").err, &["no answer in time"]);
        says(&rig.sgpu("dgx1", "alice", "").err, &["no answer in time"]);
        daemon.signal(Signal::SIGCONT);
        doctor.join().unwrap()
    });
    assert_eq!(check(&ran, "daemon").0, "ok", "{}", ran.out);
}

#[test]
fn a_node_without_gpus_needs_the_hooks_and_nothing_else() {
    // The head node has no GPU devices.
    let rig = Rig::up(&[("RIG_CONF", "NodeName=head State=FUTURE")]);
    let ran = rig.sgpu("head", "root", "doctor --json").ok();
    let statuses = ["daemon", "driver", "hooks_wired"].map(|name| check(&ran, name).0);
    assert_eq!(statuses, ["skipped", "skipped", "ok"]);

    fs::remove_file(rig.path("sgpu-hook")).unwrap();
    let ran = rig.sgpu("head", "root", "doctor --json");
    ran.fails(1, &["faults in: hooks_wired"]);
    rig.sgpu("head", "root", "doctor").fails(1, &["faults in: hooks wired"]);
    // The script is the site's own, so `sgpu setup` would not bring it back.
    let (_, detail) = check(&ran, "hooks_wired");
    assert!(detail.contains("restore it") && !detail.contains("setup"), "{detail}");
}

#[test]
fn a_login_hosts_daemon_records_nothing_and_has_no_fault() {
    let rig = Rig::up(&[]);
    write_secret(&rig.path("key"), &"k".repeat(32));
    let _services = cluster(&rig, &format!("key_file = {:?}", rig.path("key")));
    await_fault(&rig, "head", "daemon", "systemctl enable");
    let mut daemon = rig.command("head", "root", &["sgpu", "daemon"]);
    let _login = Service::start(&mut daemon, rig.path("login.log"));
    wait_until("the login host's daemon", || rig.sgpu("head", "bob", "history").code == Some(0));
    for user in ["root", "alice"] {
        let ran = rig.sgpu("head", user, "doctor --json").ok();
        assert_eq!(check(&ran, "daemon").0, "ok");
    }
}
