//! `sgpu setup` at sites that differ, and the doctor's advice on it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

use super::doctor::check;
use super::install::program;
use super::rig::{Rig, SLURM_PREFIX};
use crate::support::*;

const CONFIGLESS: (&str, &str) = ("RIG_CONF", "SlurmctldParameters=enable_configless");
const SITES_HOOKS: [(&str, &str); 2] = [("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")];

fn conf(rig: &Rig) -> String {
    fs::read_to_string(rig.path("rig/slurm.conf")).unwrap()
}

/// Reconfigures, and waits until the first Prolog in force has this name.
fn reconfigure(rig: &Rig, first_prolog: &str) {
    rig.slurm("scontrol reconfigure");
    wait_until("the new config", || {
        let config = rig.slurm("scontrol show config");
        let is_prolog = |line: &&str| line.starts_with("Prolog ") || line.starts_with("Prolog[");
        config.lines().find(is_prolog).unwrap().ends_with(first_prolog)
    });
}

/// Returns the status and the advice of the doctor's `hooks_wired` check.
fn wiring(rig: &Rig) -> (String, String) {
    check(&rig.sgpu("dgx1", "root", "doctor --json"), "hooks_wired")
}

/// Makes a command on dgx1 that is not told where slurm.conf is.
fn without_conf(rig: &Rig, line: &str) -> Command {
    let mut command = rig.command("dgx1", "root", &line.split(' ').collect::<Vec<_>>());
    command.env_remove("SLURM_CONF");
    command
}

/// Restarts dgx1's slurmd so that it gets its config from the controller.
fn make_configless(rig: &Rig) -> Service {
    rig.control("stop", "dgx1");
    // Until it has the config, an unpacked slurmd looks for its plugins where the machine's are.
    let plugins = format!(
        "[ ! -d {SLURM_PREFIX}/plugins ] || mount --bind {SLURM_PREFIX}/plugins /usr/lib/*/slurm-wlm"
    );
    succeed(&mut rig.command("dgx1", "root", &["sh", "-c", &plugins]));
    let mut slurmd = without_conf(rig, "slurmd -D -N dgx1 --conf-server head");
    let slurmd = Service::start(&mut slurmd, rig.path("configless.log"));
    wait_until("slurmd to register", || slurmd.log().contains("slurmd started on"));
    slurmd
}

#[test]
fn where_every_prolog_line_runs_the_line_of_sgpu_comes_first() {
    let rig = Rig::up_recent(&SITES_HOOKS);
    let before = conf(&rig);
    says(&wiring(&rig).1, &["does not call sgpu", "`sgpu setup --apply`"]);
    rig.sgpu("dgx1", "root", "setup --apply").ok();
    let (_, advice) = wiring(&rig);
    assert!(advice.contains("scontrol reconfigure") && !advice.contains("sgpu setup"), "{advice}");

    // This is how the first release left it.
    let block: String = conf(&rig).replace(&before, "");
    fs::write(rig.path("rig/slurm.conf"), format!("{before}{block}")).unwrap();
    rig.slurm("scontrol reconfigure");
    wait_until("the doctor to see the order", || wiring(&rig).1.contains("runs after /bin/true"));
    says(&wiring(&rig).1, &["`sgpu setup --apply`"]);
    says(&rig.sgpu("dgx1", "root", "setup --apply").ok().out, &["+ Prolog=", "- Prolog="]);
    reconfigure(&rig, "/sgpu-prolog");
    assert_eq!(wiring(&rig).0, "ok");

    rig.sgpu("dgx1", "root", "setup --undo --apply").ok();
    assert_eq!(conf(&rig), before);
}

#[test]
fn setup_repairs_a_script_that_cannot_be_run() {
    let rig = Rig::up(&SITES_HOOKS);
    rig.sgpu("dgx1", "root", "setup --apply").ok();
    reconfigure(&rig, "/sgpu-prolog");
    fs::set_permissions(rig.path("rig/sgpu-epilog"), fs::Permissions::from_mode(0o644)).unwrap();
    says(&wiring(&rig).1, &["will drain this node", "`sgpu setup --apply`"]);
    says(&rig.sgpu("dgx1", "root", "setup --apply").ok().out, &["sgpu-epilog executable"]);
    assert_eq!(wiring(&rig).0, "ok");
}

#[test]
fn a_configless_controller_ships_the_scripts_once_every_slurmd_can_take_them() {
    let rig = Rig::up_recent(&[CONFIGLESS, SITES_HOOKS[0], SITES_HOOKS[1]]);
    let _slurmd = make_configless(&rig);
    let cached = || fs::read_to_string(rig.path("rig/dgx1/spool/conf-cache/slurm.conf")).unwrap();
    let before = cached();
    let on_node = run(&mut without_conf(&rig, "sgpu setup --apply")).ok();
    says(&on_node.err, &["run `sgpu setup` on the controller"]);
    run(&mut without_conf(&rig, "sgpu setup --undo --apply")).fails(1, &["undo it there"]);
    assert_eq!(cached(), before);

    rig.sgpu("head", "root", "setup --apply").ok();
    says(&conf(&rig), &["\nProlog=sgpu-prolog\nEpilog=sgpu-epilog\n"]);
    reconfigure(&rig, " sgpu-prolog");
    wait_until("the shipped scripts", || {
        check(&run(&mut without_conf(&rig, "sgpu doctor --json")), "hooks_wired").0 == "ok"
    });
    assert!(!run(&mut without_conf(&rig, "sgpu setup")).ok().err.contains("controller"));

    // The scripts reach a node a moment before its slurmd has restarted to use them.
    wait_until("slurmd to restart", || {
        let log = fs::read_to_string(rig.path("rig/log/dgx1.log")).unwrap();
        log.matches("slurmd started on").count() >= 3
    });
    let _daemon = rig.daemon("dgx1");
    let job = rig.ended("dgx1", &rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 1"));
    assert_eq!([&job["start_known_by"], &job["end_known_by"]], ["hook"; 2]);
    assert!(!rig.slurm("sinfo -h -o %T").contains("drain"));

    // Absolute paths would now drain dgx1, so setup must not write them while slurmctld is down.
    rig.control("stop", "slurmctld");
    says(&rig.sgpu("head", "root", "setup").ok().out, &["nothing to change"]);
}

#[test]
fn scripts_keep_their_whole_path_while_a_slurmd_may_be_too_old() {
    let rig = Rig::up_recent(&[CONFIGLESS, SITES_HOOKS[0], SITES_HOOKS[1]]);
    // From 25.05 a controller accepts no such slurmd, so the test fakes an older controller.
    for (client, edit) in [
        ("sinfo", "/^dgx2/s/[0-9]+[.][0-9]+[.]/23.02./"),
        ("scontrol", "/^SLURM_VERSION/s/=.*/= 24.11.5/"),
    ] {
        let real = rig.path("rig/bin").join(client);
        program(&rig.path(client), &format!("{} \"$@\" | sed -E '{edit}'", real.display()));
    }
    let ran = rig.sgpu("head", "root", "setup --apply").ok();
    says(&ran.err, &["the slurmd of dgx2 is older than 23.11"]);
    says(&ran.out, &["Copy sgpu-prolog and sgpu-epilog"]);
    says(&conf(&rig), &[&format!("\nProlog={}\n", rig.path("rig/sgpu-prolog").display())]);
}

#[test]
fn a_configless_node_of_an_old_slurm_is_told_to_copy_a_script_that_it_lacks() {
    let rig = Rig::up(&[CONFIGLESS, SITES_HOOKS[0], SITES_HOOKS[1]]);
    let real = rig.path("rig/bin/squeue");
    let version = format!("{} \"$@\" | sed -E 's/^(slurm[^ ]*) .*/\\1 23.02.7/'", real.display());
    program(&rig.path("squeue"), &version);
    says(&rig.sgpu("head", "root", "setup --apply").ok().err, &["only from 23.11 on"]);
    reconfigure(&rig, "/sgpu-prolog");
    let _slurmd = make_configless(&rig);
    assert!(!run(&mut without_conf(&rig, "sgpu setup")).ok().err.contains("controller"));

    fs::remove_file(rig.path("rig/sgpu-epilog")).unwrap();
    let words = ["will drain this node", "sgpu-epilog from the controller"];
    says(&run(&mut without_conf(&rig, "sgpu setup")).ok().err, &words);
    says(&check(&run(&mut without_conf(&rig, "sgpu doctor --json")), "hooks_wired").1, &words);
}

/// Runs setup with a slurm.conf and no cluster. Returns the text that the file then has.
fn set_up_with(text: &str, path: &str) -> (Ran, String) {
    let node = Node::new("gpu 0-1", "");
    fs::write(node.path("slurm.conf"), text).unwrap();
    // Setup refuses to run from a folder that others may own, as a checkout can be.
    succeed(Command::new("install").arg(&*SGPU).arg(node.path("sgpu")));
    let mut setup = Command::new(node.path("sgpu"));
    setup.envs(node.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    setup.env("SLURM_CONF", node.path("slurm.conf")).env("PATH", path).args(["setup", "--apply"]);
    let ran = run(&mut setup);
    assert!(!node.path("sgpu-prolog").exists());
    (ran, fs::read_to_string(node.path("slurm.conf")).unwrap())
}

#[test]
fn a_relative_prolog_that_would_have_to_be_chained_is_refused() {
    let before = "ClusterName=lab\nSlurmctldHost=localhost\nProlog=site-prolog\n";
    let folder = open_folder();
    program(&folder.path().join("squeue"), "echo slurm 23.11.4");
    let (ran, after) = set_up_with(before, folder.path().to_str().unwrap());
    ran.fails(1, &["Prolog has a relative path", "give its whole path"]);
    assert_eq!(after, before);
}

#[test]
fn a_program_in_a_folder_that_anyone_can_write_to_is_not_wired() {
    let rig = Rig::up(&SITES_HOOKS);
    let before = conf(&rig);
    succeed(Command::new("install").arg("-Dt").arg(rig.path("open")).arg(&*SGPU));
    fs::set_permissions(rig.path("open"), fs::Permissions::from_mode(0o1777)).unwrap();
    let mut setup = rig.command("head", "root", &["open/sgpu", "setup", "--apply"]);
    run(&mut setup).fails(1, &["others can change", "/usr/local/bin"]);
    assert_eq!(conf(&rig), before);
}

#[test]
fn setup_passes_on_what_squeue_said() {
    let case = repo("tests/cases/requests/setup-with-removed-key");
    let read = |name| fs::read_to_string(case.join(name)).unwrap();
    let expected: Value = serde_json::from_str(&read("expected.json")).unwrap();
    let (ran, after) = set_up_with(&read("slurm.conf"), "/usr/bin:/bin");
    ran.fails(1, &[expected["stderr_has"].as_str().unwrap()]);
    assert!(!ran.err.contains("bin_dir"), "{}", ran.err);
    assert_eq!(after, read("slurm.conf"));
    set_up_with(&read("slurm.conf"), "/none").0.fails(1, &["cannot run squeue", "bin_dir"]);
}

#[test]
fn setup_passes_on_what_slurmd_said() {
    let rig = Rig::up(&[]);
    for status in [0, 1] {
        let script = format!("echo 'slurmd: error: cannot stat /dev/nvidia3' >&2; exit {status}");
        program(&rig.path("slurmd"), &script);
        let warning = rig.sgpu("dgx1", "root", "setup").ok().err;
        says(&warning, &["not checked", "cannot stat /dev/nvidia3"]);
    }
}
