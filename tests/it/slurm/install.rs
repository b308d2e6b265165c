//! The package, `sgpu setup` and `sgpu doctor`.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

fn program(path: &Path, script: &str) {
    let draft = path.with_extension("draft");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, format!("#!/bin/sh\n{script}\n")).unwrap();
    succeed(Command::new("install").arg(&draft).arg(path));
    fs::remove_file(draft).unwrap();
}

/// A site with hooks of its own and no `sgpu`, until `install` gives the folder of one.
fn set_up_and_remove(install: impl FnOnce(&Path) -> PathBuf, remove: impl FnOnce(&Path)) {
    let site = open_folder();
    let calls = site.path().join("calls");
    for name in ["prolog", "e.d/a", "e.d/b"] {
        program(&site.path().join(name), &format!("echo {name} >>{}", calls.display()));
    }
    let [prolog, epilog] =
        ["prolog", "e.d/*"].map(|name| site.path().join(name).display().to_string());
    let rig =
        Rig::up(&[("RIG_PROLOG", &prolog), ("RIG_EPILOG", &epilog), ("RIG_PROLOG_FLAGS", "")]);
    fs::remove_file(rig.path("sgpu")).unwrap();
    std::os::unix::fs::symlink(install(site.path()).join("sgpu"), rig.path("sgpu")).unwrap();
    let conf = || fs::read_to_string(rig.path("rig/slurm.conf")).unwrap();
    let reconfigure = |prolog: &str| {
        rig.slurm("scontrol reconfigure");
        wait_until("the new config", || rig.slurm("scontrol show config").contains(prolog));
    };
    let run_job = || {
        fs::write(&calls, "").unwrap();
        let job = rig.submit("alice", "-w dgx1 --gres=gpu:2", "gpu-work 4 70");
        rig.await_state(&job, "COMPLETED");
        assert_eq!(fs::read_to_string(&calls).unwrap(), "prolog\ne.d/b\ne.d/a\n");
        assert!(!rig.slurm("sinfo -h -o %T").contains("drain"));
        job
    };

    let before = conf();
    says(
        &rig.sgpu("dgx1", "root", "setup").ok().out,
        &["+ PrologFlags=Alloc", "nvidia0 nvidia1", "sgpu agrees", "--apply"],
    );
    rig.sgpu("dgx1", "alice", "setup --apply").fails(1, &["only root"]);
    assert_eq!(conf(), before);
    rig.sgpu("dgx1", "root", "setup --apply").ok();
    says(&rig.sgpu("dgx1", "root", "setup --apply").ok().out, &["nothing to change"]);
    rig.sgpu("dgx1", "root", "setup --undo --apply").ok();
    assert_eq!(conf(), before);
    rig.sgpu("dgx1", "root", "setup --apply").ok();
    reconfigure("sgpu-prolog");

    let daemon = rig.daemon("dgx1");
    let run = rig.ended("dgx1", &run_job());
    assert_eq!(
        [&run["start_known_by"], &run["end_known_by"], &run["gpus"]],
        [&json!("hook"), &json!("hook"), &json!(2)]
    );
    near(&run["utilization_percent"], 62.0, 9.0);
    rig.sgpu("dgx1", "root", "doctor").ok();
    for alias in ["gpu-graph", "container-inspect"] {
        says(
            &succeed(
                Command::new(rig.path("sgpu").read_link().unwrap().with_file_name(alias))
                    .arg("--help"),
            ),
            &["Usage: sgpu "],
        );
    }

    daemon.stop(Signal::SIGTERM);
    remove(site.path());
    assert!(!rig.path("sgpu").exists());
    run_job();
    assert!(rig.run_file("dgx1", "sgpu-state/sgpu.db").exists());
}

/// `tests/release` gives it the real packages.
#[test]
fn the_deb_runs_the_main_job_and_its_removal_harms_nothing() {
    let dpkg = |site: &Path| {
        let mut command = Command::new("dpkg");
        command
            .arg(format!("--root={}", site.join("root").display()))
            .args(["--force-depends,script-chrootless", "--log=/dev/null"]);
        command
    };
    let install = |site: &Path| {
        let built = std::env::var_os("SGPU_PACKAGES").map_or_else(
            || {
                succeed(Command::new(repo("deploy/package")).arg(site).env("SGPU_BINARY", &*SGPU));
                site.to_owned()
            },
            PathBuf::from,
        );
        let package = |ending: &str| {
            fs::read_dir(&built)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .find(|path| path.extension().is_some_and(|own| own == ending))
                .unwrap()
        };
        let files = [
            "/usr/bin/gpu-graph",
            "/etc/sgpu/sgpu.toml",
            "/usr/share/man/man1/sgpu-history.1.gz",
            "/usr/share/bash-completion/completions/sgpu",
        ];
        says(&succeed(Command::new("rpm").arg("-qlp").arg(package("rpm"))), &files);
        succeed(dpkg(site).arg("--install").arg(package("deb")));
        let root = site.join("root");
        assert!(files.iter().all(|file| root.join(&file[1..]).exists()));

        for name in ["sgpu.service", "sgpu-collector.service"] {
            let unit = fs::read_to_string(root.join("usr/lib/systemd/system").join(name)).unwrap();
            fs::write(
                site.join(name),
                unit.replace("=/usr/", &format!("={}/usr/", root.display())),
            )
            .unwrap();
            assert_eq!(
                run(Command::new("systemd-analyze")
                    .args(["verify", "--man=no"])
                    .arg(site.join(name)))
                .ok()
                .err,
                ""
            );
        }
        // Every setting that the config suggests is one.
        let config = fs::read_to_string(root.join("etc/sgpu/sgpu.toml")).unwrap();
        fs::write(site.join("all.toml"), config.replace("\n# ", "\n## ").replace("\n#", "\n"))
            .unwrap();
        succeed(
            Command::new(root.join("usr/bin/sgpu"))
                .args(["history", "-e", "--config"])
                .arg(site.join("all.toml")),
        );
        root.join("usr/bin")
    };
    set_up_and_remove(install, |site| drop(succeed(dpkg(site).args(["--purge", "sgpu"]))));
}

/// `tests/release` gives it what `cargo install` made from the repository.
#[test]
fn cargos_programs_run_the_main_job() {
    let built = std::env::var_os("SGPU_INSTALLED")
        .map_or(Path::new(&*SGPU).with_file_name(""), PathBuf::from);
    let install = |site: &Path| {
        succeed(
            Command::new("install")
                .arg("-Dt")
                .arg(site.join("bin"))
                .args(["sgpu", "gpu-graph", "container-inspect"].map(|name| built.join(name))),
        );
        site.join("bin")
    };
    set_up_and_remove(install, |site| fs::remove_dir_all(site.join("bin")).unwrap());
}

#[test]
fn where_slurmd_numbers_the_gpus_otherwise_setup_records_its_list() {
    let rig = Rig::up(&[]);
    program(
        &rig.path("slurmd"),
        "for n in 7 6 5 4 3 2 1 0; do echo \"slurmd: Gres Name=gpu Count=1 Index=$n File=/dev/nvidia$n Flags=\" >&2; done",
    );
    says(&rig.sgpu("dgx1", "root", "setup --apply").ok().out, &["will follow slurmd"]);
    let _daemon = rig.daemon("dgx1");
    let device =
        rig.ended("dgx1", &rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 1"))["devices"][0]
            .take();
    assert_eq!([&device["slurm_index"], &device["index"]], [0, 7]);
}

/// Waits until the doctor finds a fault, whose text has these words.
#[track_caller]
fn finds(rig: &Rig, host: &str, name: &str, words: &str) {
    wait_until(&format!("a fault in {name}"), || {
        let ran = rig.sgpu(host, "root", "doctor --json");
        let checks: Value = serde_json::from_str(&ran.out).unwrap();
        let check = checks["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["check"] == name)
            .unwrap();
        ran.code == Some(1)
            && check["status"] == "fault"
            && check["detail"].as_str().unwrap().contains(words)
    });
}

#[test]
fn the_doctor_names_each_fault_of_a_node() {
    let rig = Rig::up(&[]);
    finds(&rig, "dgx1", "daemon", "systemctl enable");
    rig.configure("dgx1", "[slurm]\ninterval = '2s'");
    let daemon = rig.daemon("dgx1");
    let sound = rig.submit("alice", "-w dgx1 --gres=gpu:1", "gpu-work 600 50");
    wait_until("proof of the map", || {
        rig.sgpu("dgx1", "alice", "doctor").ok().out.contains("ok    gpu map")
    });
    rig.submit("alice", "-w dgx1 --gres=gpu:1", "GPUS=7 gpu-work 600 50");
    finds(&rig, "dgx1", "gpu_map", "job 2 has a process");
    rig.slurm(&format!("scancel {sound} 2"));
    rig.await_state(&format!("{sound},2"), "CANCELLED");

    script_gpus(&rig.run_file("dgx1", "gpus/state"), "fault 3 hang=1");
    finds(&rig, "dgx1", "driver", "GPU 3");
    program(&rig.path("sgpu-hook"), "exit 0\nsgpu hook prolog");
    [(); 3].iter().for_each(|()| drop(rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 1")));
    finds(&rig, "dgx1", "hooks_firing", "no Prolog told");
    program(&rig.path("sgpu-hook"), "true");
    finds(&rig, "dgx1", "hooks_wired", "does not call sgpu");
    rig.await_state("5", "COMPLETED");
    fs::remove_file(rig.path("sgpu-hook")).unwrap();
    finds(&rig, "dgx1", "hooks_wired", "will drain this node");
    let conf = fs::read_to_string(rig.path("rig/slurm.conf")).unwrap();
    fs::write(rig.path("rig/slurm.conf"), conf.replace("PrologFlags=Alloc", "")).unwrap();
    rig.slurm("scontrol reconfigure");
    finds(&rig, "dgx1", "prolog_flags", "lacks Alloc");

    daemon.stop(Signal::SIGTERM);
    rig.set_gpus("dgx1", "gpu 0-5");
    let daemon = rig.daemon("dgx1");
    finds(&rig, "dgx1", "driver", "lists 8 GPUs, and the driver shows 6");

    daemon.stop(Signal::SIGTERM);
    let _engine = UnixListener::bind(rig.run_file("dgx1", "docker.sock")).unwrap();
    finds(&rig, "dgx1", "containers", "restart it");
    fs::remove_file(rig.run_file("dgx1", "docker.sock")).unwrap();
    for (mail, words) in [
        ("smtp = 'smtp://127.0.0.1:2525'", "correct `smtp`"),
        ("sendmail = '/none'", "install a mail agent"),
    ] {
        rig.configure("dgx1", &format!("report.mail_to = 'a@lab.test'\n[mail]\n{mail}"));
        finds(&rig, "dgx1", "mail", words);
    }
    rig.control("stop", "slurmctld");
    finds(&rig, "dgx1", "slurm", "slurmctld runs");
}

#[test]
fn the_doctor_names_each_fault_of_a_cluster() {
    let rig = Rig::up(&[]);
    let (collector, _daemons) = cluster(&rig, "");
    ["head", "dgx1"].iter().for_each(|host| drop(rig.sgpu(host, "alice", "doctor").ok()));
    collector.stop(Signal::SIGTERM);
    ["head", "dgx1"].iter().for_each(|host| finds(&rig, host, "collector", "is not running"));
    rig.configure("head", "[collector]\nurl = 'http://head:9410'\nmunge_socket = '/none'");
    finds(&rig, "head", "munge", "start munged");
}
