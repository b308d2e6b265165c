//! No hook may fail, stall or drain a node.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::*;

/// The deadline is the promise under test, not a measure of speed.
#[track_caller]
pub fn harmless(case: &str, command: &mut Command) {
    let started = Instant::now();
    let ran = run(command);
    assert_eq!(ran.code, Some(0), "{case}: {}", ran.err);
    assert!(started.elapsed() < Duration::from_secs(1), "{case} took {:?}", started.elapsed());
}

fn spooled(node: &Node) -> usize {
    fs::read_dir(node.path("state/spool")).map_or(0, Iterator::count)
}

/// The script, as Slurm calls it: with no PATH.
fn script(node: &Node) -> Command {
    symlink(repo("slurm/sgpu-hook"), node.path("sgpu-hook")).ok();
    let mut command = Command::new(node.path("sgpu-hook"));
    command.env_clear().env("SGPU_CONFIG", node.path("sgpu.toml"));
    command.env("SLURM_SCRIPT_CONTEXT", "prolog_slurmd").env("SLURM_JOB_ID", "7");
    command
}

#[test]
fn with_no_daemon_the_hooks_wait_for_one() {
    let node = Node::new("gpu 0-1", "");
    harmless("prolog", &mut node.hook_command("prolog", 7, "1"));
    harmless("epilog", &mut node.hook_command("epilog", 7, "1"));
    assert_eq!(spooled(&node), 2);

    let _daemon = node.start();
    let run = node.run_when(7, "its end", |run| !run["end"].is_null());
    assert_eq!(
        [&run["user"], &run["start_known_by"], &run["end_known_by"]],
        ["alice", "hook", "hook"]
    );
    assert!(run["utilization_percent"].is_null());
    wait_until("an empty spool", || spooled(&node) == 0);
}

/// Stands for the hooks of a long time without a daemon.
fn fill_spool(node: &Node, files: usize) {
    fs::create_dir_all(node.path("state/spool")).unwrap();
    for nth in 0..files {
        fs::write(node.path(&format!("state/spool/{nth}.earlier")), "").unwrap();
    }
}

fn hook_without_gpus(node: &Node, job: u32) -> Command {
    let mut command = node.hook_command("prolog", job, "");
    command.env_remove("SLURM_JOB_GPUS").env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[test]
fn a_node_without_gpus_or_a_daemon_keeps_only_a_few_hooks() {
    let node = Node::new("", "");
    fill_spool(&node, 95);
    for job in 1..=20 {
        assert_eq!(run(&mut hook_without_gpus(&node, job)).ok().err, "");
    }
    assert_eq!(spooled(&node), 100);
}

#[test]
fn a_long_spool_keeps_gpu_hooks_only_for_a_daemon_that_has_run_here() {
    let node = Node::new("gpu 0", "");
    fill_spool(&node, 10_000);
    says(&run(&mut node.hook_command("prolog", 6, "0")).ok().err, &["no daemon has ever run"]);
    assert_eq!(spooled(&node), 10_000);

    node.start().stop(nix::sys::signal::Signal::SIGTERM);
    node.hook("prolog", 7, "0");
    succeed(&mut hook_without_gpus(&node, 8));
    node.hook("epilog", 7, "0");
    assert_eq!(spooled(&node), 10_002);
    let _daemon = node.start();
    let run = node.run_when(7, "its end", |run| !run["end"].is_null());
    assert_eq!([&run["start_known_by"], &run["end_known_by"]], ["hook", "hook"]);
}

#[cfg(feature = "rig")]
#[test]
fn a_long_spool_leaves_the_last_of_the_disk_to_the_jobs() {
    let node = Node::new("", "");
    fs::create_dir(node.path("state")).unwrap();
    let script = "mount -t tmpfs -o nr_inodes=10100 none \"$0\" && cd \"$0\" && mkdir spool && \
        touch sgpu.db && seq -f spool/%g 10000 | xargs touch && \"$1\" hook prolog && ls spool | wc -l";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(node.path("state")).arg(&*SGPU);
    command.env("SGPU_CONFIG", node.path("sgpu.toml"));
    let ran = run(command.env("SLURM_JOB_ID", "7").env("SLURM_JOB_GPUS", "0")).ok();
    assert_eq!(ran.out.trim(), "10000");
    says(&ran.err, &["nearly full"]);
}

#[test]
fn a_slip_elsewhere_in_the_config_loses_no_hook() {
    let node = Node::new("", "intervall = = 3");
    harmless("broken config", &mut node.hook_command("prolog", 7, "0"));
    assert_eq!(spooled(&node), 1);
}

#[test]
fn a_config_that_blocks_stalls_nothing() {
    let node = Node::new("", "");
    fs::remove_file(node.path("sgpu.toml")).unwrap();
    nix::unistd::mkfifo(&node.path("sgpu.toml"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    harmless("a pipe that nobody writes to", &mut node.hook_command("prolog", 7, "0"));
}

#[test]
fn nonsense_is_ignored() {
    let node = Node::new("", "");
    for arguments in [
        &["hook"][..],
        &["hook", "--wrong"],
        &["hook", "prolog", "epilog", "-x"],
        &["hook", "", "--config"],
    ] {
        harmless(&arguments.join(" "), &mut node.command(arguments));
    }
    let long = "9,".repeat(50_000);
    for value in [b"".as_slice(), b"-1", b"abc\xff\n", b"99999999999999999999", long.as_bytes()] {
        for name in ["SLURM_JOB_ID", "SLURM_JOB_GPUS", "SLURM_JOB_UID", "SLURM_JOB_START_TIME"] {
            harmless(name, node.hook_command("prolog", 7, "0").env(name, OsStr::from_bytes(value)));
        }
    }
    let _daemon = node.start();
    node.hold(8, "0", 0.0);
}

#[test]
fn a_state_folder_that_cannot_be_made_fails_nothing() {
    let node = Node::new("", "");
    fs::write(node.path("state"), "a file").unwrap();
    harmless("a file in its place", &mut node.hook_command("prolog", 7, "0"));
}

#[test]
fn the_script_finds_the_binary_beside_itself() {
    let node = Node::new("", "");
    symlink(&*SGPU, node.path("sgpu")).unwrap();
    harmless("a working binary", &mut script(&node));
    assert_eq!(spooled(&node), 1);
}

#[test]
fn the_script_survives_any_binary() {
    let node = Node::new("", "");
    harmless("no binary", &mut script(&node));
    for body in ["exit 1", "kill -SEGV $$", "trap '' TERM; sleep 30"] {
        fs::write(node.path("sgpu"), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(node.path("sgpu"), fs::Permissions::from_mode(0o755)).unwrap();
        harmless(body, &mut script(&node));
    }
    fs::copy(node.path("sgpu"), node.path("timeout")).unwrap();
    harmless("nothing in its folder is looked at before the deadline", &mut script(&node));
}

#[cfg(feature = "rig")]
#[test]
fn a_full_or_read_only_disk_fails_nothing() {
    for (case, prepare) in [
        ("full", "mount -t tmpfs -o size=4k none \"$0\" && head -c 4096 /dev/zero >\"$0/ballast\""),
        ("read-only", "mount -t tmpfs -o ro none \"$0\""),
    ] {
        let node = Node::new("", "");
        fs::create_dir(node.path("state")).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &format!("{prepare} && exec \"$1\" hook prolog")]);
        command.arg(node.path("state")).arg(&*SGPU);
        command.env("SGPU_CONFIG", node.path("sgpu.toml")).env("SLURM_JOB_ID", "7");
        harmless(case, &mut command);
        says(&run(&mut command).err, &["cannot write"]);
    }
}
