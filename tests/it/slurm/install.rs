//! The main job, from the package or from cargo to its removal.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use super::rig::Rig;
use crate::support::*;

/// Writes a shell script. It appears whole, since Slurm may run it at any moment.
pub fn program(path: &Path, script: &str) {
    let draft = path.with_extension("draft");
    let whole = path.with_extension("whole");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, format!("#!/bin/sh\n{script}\n")).unwrap();
    succeed(Command::new("install").arg(&draft).arg(&whole));
    fs::rename(whole, path).unwrap();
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
        &[
            "+ PrologFlags=Alloc\n",
            "nvidia0 nvidia1",
            "sgpu agrees",
            "Save slurmd's GPU",
            "--apply",
        ],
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
        "for n in 7 6 5 4 3 2 1 0; do echo \"slurmd: Gres Name=gpu Count=1 Index=$n \
         File=/dev/nvidia$n Flags=\" >&2; done",
    );
    says(&rig.sgpu("dgx1", "root", "setup --apply").ok().out, &["will follow slurmd"]);
    let _daemon = rig.daemon("dgx1");
    let device =
        rig.ended("dgx1", &rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 1"))["devices"][0]
            .take();
    assert_eq!([&device["slurm_index"], &device["index"]], [0, 7]);
}
