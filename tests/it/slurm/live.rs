//! The live views.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

fn fields<const N: usize>(object: &Value, keys: [&str; N]) -> Value {
    keys.map(|key| object[key].clone()).into()
}

#[test]
fn the_counts_are_right_with_slurm_alone() {
    for archive in ["", "1"] {
        let rig = Rig::up(&[("RIG_DBD", archive)]);
        let forged = "学習|x\n99|99|RUNNING|gres/gpu=8 \x1b[31m";
        for flags in [
            "-w dgx1 --gpus=2",
            "-w dgx1 -n3 --gpus-per-task=1",
            "-N2 --gres=gpu:h100:1",
            "-w dgx2 --gres=shard:2",
        ] {
            rig.await_state(&rig.submit("alice", flags, "sleep 600"), "RUNNING");
        }
        succeed(&mut rig.command(
            "head",
            "bob",
            &["sbatch", "-w", "dgx1", "-J", forged, "--wrap", "sleep 600"],
        ));
        rig.await_state("5", "RUNNING");
        rig.submit("bob", "-H -w dgx2 --gres=gpu:2 --array=1-40", "true");
        rig.slurm("scontrol update node=dgx2 state=drain reason=test");

        let ran = rig.sgpu("head", "alice", "--json");
        says(&ran.err, &["nothing is measured"]);
        let queue = ran.json();
        assert_eq!(each(&queue["jobs"], "gpus"), json!([2, 3, 2, 0, 0, 2]));
        assert_eq!(
            fields(&queue["jobs"][4], ["name", "utilization_percent"]),
            json!([forged, null])
        );
        let keys = ["gpus_total", "gpus_allocated", "gpus_free", "gpus_unavailable"];
        assert_eq!(fields(&queue["total"], keys), json!([16, 8, 2, 6]));
        assert_eq!(each(&queue["nodes"], "map"), json!(["######..", "#xxxxxsx"]));
        assert_eq!(fields(&queue["total"], ["gpus_pending", "cpus_free"]), json!([80, 58]));
        assert_eq!(each(&queue["users"], "gpus"), json!([7, 0]));

        for (host, flags, ids) in [
            ("dgx1", "", "1 2 3 5"),
            ("dgx2", "", "3 4 6_[1-40]"),
            ("dgx1", "-a --me -t r", "1 2 3 4"),
            ("head", "-j 2,6_7", "2 6_[1-40]"),
            ("head", "-u bob -w dgx1", "5"),
        ] {
            let shown = rig.sgpu(host, "alice", &format!("{flags} -Pn")).ok().out;
            assert_eq!(
                shown
                    .lines()
                    .map(|line| line.split('|').next().unwrap())
                    .collect::<Vec<_>>()
                    .join(" "),
                ids,
                "{host} {flags}"
            );
        }
        let table = succeed(rig.command("head", "alice", &["sgpu"]).env("COLUMNS", "80"));
        assert!(
            table.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 80)
                && !table.contains('\x1b'),
            "{table}"
        );
        says(&table, &["Pending: 40 jobs for 80 GPUs", "2sh h100"]);
        rig.slurm("scontrol update partition=main state=down");
        rig.slurm("scontrol update partition=low state=down");
        assert_eq!(rig.sgpu("head", "alice", "--json").json()["total"]["gpus_free"], 0);
    }
}

#[test]
fn the_daemon_adds_what_it_measures_and_its_absence_holds_up_nothing() {
    let rig = Rig::up(&[]);
    let daemon = rig.daemon("dgx1");
    let jobs = ["gpu-work 600 80 9000", "sleep 600"]
        .map(|script| rig.submit("alice", "-w dgx1 --gres=gpu:2", script));
    let _squatter = Service::start(
        rig.command("dgx1", "bob", &["gpu-work", "600", "30"]).env("GPUS", "7"),
        rig.path("squatter"),
    );
    let queue = wait_for("the map", || {
        Some(rig.sgpu("dgx1", "bob", "--json").json())
            .filter(|queue| queue["nodes"][0]["map"] == "##00...!")
    });
    assert_eq!(
        fields(
            &queue["jobs"][0],
            ["gpu_indexes", "gpu_models", "gpu_memory_mib", "zero_for_seconds"]
        ),
        json!([[0, 1], ["h100"], 9000, 0])
    );
    near(&queue["jobs"][1]["zero_for_seconds"], number(&queue["jobs"][1]["elapsed_seconds"]), 4.0);
    assert_eq!(fields(&queue["total"], ["gpus_free", "gpus_in_other_use"]), json!([4, 1]));

    let owners =
        |gpus: &Value| {
            json!([0, 7].map(|index| fields(
                &gpus["gpus"][index]["processes"][0],
                ["user", "job_id", "name"]
            )))
        };
    let (told, expected) = (
        rig.sgpu("dgx1", "bob", "gpus --json").json(),
        json!([["alice", jobs[0], "gpu-work"], ["bob", null, "gpu-work"]]),
    );
    assert_eq!((owners(&told), &told["gpus"][2]["job_ids"]), (expected.clone(), &json!([jobs[1]])));

    daemon.signal(Signal::SIGSTOP);
    let ran = rig.sgpu("dgx1", "bob", "--json");
    says(&ran.err, &["nothing is measured", "no answer in time"]);
    assert_eq!(each(&ran.json()["jobs"], "utilization_percent"), json!([null, null]));
    let mut direct = rig.command("dgx1", "root", &["sgpu", "gpus", "--json"]);
    assert_eq!(
        owners(
            &run(direct
                .env("LD_LIBRARY_PATH", &*NVML)
                .env("NVML_STANDIN_STATE", "/run/gpus/state"))
            .json()
        ),
        expected
    );
    daemon.signal(Signal::SIGCONT);

    rig.control("stop", "slurmctld");
    let ran = rig.sgpu("dgx1", "bob", "--json");
    says(&ran.err, &["Slurm does not answer"]);
    assert_eq!(each(&ran.json()["jobs"], "job_id"), json!(jobs));
    rig.sgpu("head", "bob", "").fails(1, &["Slurm does not answer"]);
    rig.sgpu("dgx1", "bob", "free -a").fails(1, &["Slurm does not answer"]);
}

#[test]
fn free_gives_flags_that_start_at_once_or_else_a_time() {
    let rig = Rig::up(&[]);
    let free = |flags: &str| rig.sgpu("head", "alice", &format!("free --json {flags}")).json();
    assert_eq!(
        free("--gpus 12")["places"][0]["sbatch"],
        "--partition=main --nodes=2 --gres=gpu:h100:6"
    );
    for flags in [
        "-w dgx1 --gres=gpu:2 -c62 -t 60",
        "-w dgx2 --gres=gpu:3 -t 120",
        "-w dgx2 --gres=shard:1 -t 180",
    ] {
        rig.await_state(&rig.submit("bob", flags, "sleep 600"), "RUNNING");
    }
    for (flags, nodes) in [
        ("", json!([["dgx2"], ["dgx1"]])),
        ("--gpus 5", json!([["dgx1"]])),
        ("--cpus 4", json!([["dgx2"]])),
        ("--model a100", json!([])),
    ] {
        assert_eq!(each(&free(flags)["places"], "nodes"), nodes, "{flags}");
    }
    for (flags, minutes) in [("--gpus 7", 60.0), ("--gpus 16", 180.0), ("--mem 499G", 60.0)] {
        assert!(
            (seconds(&free(flags)["start_by"]) - now() - minutes * 60.0).abs() < 120.0,
            "{flags}"
        );
    }

    rig.slurm(
        "scontrol create reservation ReservationName=class start=now duration=300 \
        nodes=dgx1 users=bob flags=ignore_jobs",
    );
    assert_eq!(each(&free("")["places"], "nodes"), json!([["dgx2"]]));
    says(
        &rig.sgpu("head", "bob", "free --gpus 5").ok().out,
        &["would start now", "--reservation=class"],
    );
    let flags = free("--gpus 4 --cpus 8 --mem 16G")["places"][0]["sbatch"].take();
    rig.await_state(&rig.submit("alice", flags.as_str().unwrap(), "sleep 600"), "RUNNING");
    says(&rig.sgpu("head", "alice", "free").ok().out, &["Your job would have to wait"]);
}

#[test]
fn other_clusters_are_reached_by_ssh_or_by_name_and_one_that_is_down_is_named() {
    let rig = Rig::up(&[("RIG_DBD", "1")]);
    let _daemon = rig.daemon("dgx2");
    rig.set_gpus("dgx2", "gpu 0-7 util=100");
    rig.running("dgx2", &rig.submit("alice", "-w dgx2 --gres=gpu:2", "sleep 600"), 4.0);

    let ssh = rig.path("rig/home/alice/.ssh");
    succeed(&mut rig.command(
        "head",
        "alice",
        &["sh", "-c", "mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519"],
    ));
    succeed(
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(rig.path("host")),
    );
    fs::copy(ssh.join("id_ed25519.pub"), ssh.join("authorized_keys")).unwrap();
    fs::write(
        ssh.join("known_hosts"),
        format!("dgx2 {}", fs::read_to_string(rig.path("host.pub")).unwrap()),
    )
    .unwrap();
    fs::write(ssh.join("config"), "Host lab\n  HostName dgx2\n").unwrap();
    fs::create_dir(rig.run_file("dgx2", "sshd")).unwrap();
    let settings = format!(
        "HostKey {}\nPidFile none\nStrictModes no\nSetEnv SQUEUE_USERS=bob SLURM_CONF={}\n",
        rig.path("host").display(),
        rig.path("rig/slurm.conf").display()
    );
    fs::write(rig.path("sshd_config"), settings).unwrap();
    let sshd = Service::start(
        rig.command("dgx2", "root", &["/usr/sbin/sshd", "-De", "-f"]).arg(rig.path("sshd_config")),
        rig.path("sshd.log"),
    );
    wait_until("sshd", || sshd.log().contains("listening"));

    rig.configure(
        "head",
        &format!(
            "cluster = 'here'\n\
             clusters = [{{name = 'plain', ssh = 'lab'}}, {{name = 'measured', ssh = 'lab', \
             bin_dir = {:?}}}, {{name = 'rig'}}, \
             {{name = 'stranger', ssh = 'dgx1'}}, {{name = 'nowhere'}}]",
            rig.path("")
        ),
    );
    let ran = rig.sgpu("head", "alice", "-a --json");
    says(
        &ran.err,
        &[
            "cluster stranger does not answer",
            "Host key verification failed",
            "cluster nowhere does not answer",
        ],
    );
    let queue = ran.json();
    assert_eq!(each(&queue["jobs"], "cluster"), json!(["here", "plain", "measured", "rig"]));
    assert_eq!(
        whole(&each(&queue["jobs"], "utilization_now_percent")),
        json!([null, null, 100, null])
    );
    assert_eq!(queue["total"]["gpus_free"], 4 * 14);
    says(&rig.sgpu("head", "alice", "free -M rig").ok().out, &["--clusters=rig"]);

    sshd.signal(Signal::SIGSTOP);
    let ran = rig.sgpu("head", "alice", "-a").ok();
    says(&ran.err, &["cluster plain does not answer", "no answer within"]);
    says(&ran.out, &["== here ==", "== rig =="]);
}

#[test]
fn the_graph_opens_with_the_past_follows_a_resize_and_restores_the_terminal() {
    let node = Node::new("gpu 0-15 util=60 mem=2000", "");
    let _daemon = node.start();
    node.hook("prolog", 7, "3");
    node.run_when(7, "a past", |run| number(&run["gpu_seconds"]) > 10.0);
    std::os::unix::fs::symlink(&*SGPU, node.path("gpu-graph")).unwrap();
    let mut command = Command::new(node.path("gpu-graph"));
    command
        .args(["-i", "0.1"])
        .envs(node.command(&[]).get_envs().map(|(name, value)| (name, value.unwrap())));

    let terminal = Terminal::run(&command);
    // Ten of the window's thirty seconds are six cells in each pane.
    assert!(dots(&terminal.shows(&["GPU 15:"])) >= 16 * 5);
    terminal.shows(&["7 alice", "60%", "2000/81559 MiB"]);
    terminal.tmux(&["resize-window", "-x", "160", "-y", "50"]);
    terminal.shows(&["GPU 15: H100 80GB HBM3"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.is_restored();

    let terminal = Terminal::run(&command);
    terminal.shows(&["GPU 15:"]);
    succeed(Command::new("sh").args(["-c", "kill $(cat pid)"]).current_dir(terminal.0.path()));
    terminal.is_restored();
    node.sgpu(&["graph"]).fails(1, &["needs a terminal"]);
}

#[test]
fn the_graph_plots_traffic_on_a_scale_that_fits_it() {
    let node = Node::new("gpu 0-1 pcie_rx=4096\ngpu 1 pcie_rx=512", "node = 'n1'");
    let _daemon = node.start();
    Terminal::run(&node.command(&["graph", "--plot", "pcie"])).shows(&[
        "n1 1:",
        "512M/s",
        "0-4.0G/s over PCIe",
    ]);
    Terminal::run(&node.command(&["graph", "--plot", "infiniband"])).shows(&["not measured"]);
}

#[test]
fn a_login_node_follows_a_job_on_all_its_nodes() {
    let rig = Rig::up(&[]);
    let _services = cluster(&rig, "");
    let job = rig.submit("alice", "-N2 --gres=gpu:2", "srun gpu-work 600 75");
    rig.runs_when("head", &job, "both nodes", |runs| runs[0]["devices"][3].is_object());
    let terminal = Terminal::run(&rig.command("head", "alice", &["sgpu", "graph", "-j", &job]));
    wait_until("four lines", || dots(&terminal.shows(&[])) >= 4);
    let screen = terminal.shows(&["dgx1 0:", "dgx2 1:", "75%", "1 alice", "readings are up to"]);
    assert!(!screen.contains("dgx1 2:"), "{screen}");
    Terminal::run(&rig.command("head", "alice", &["sgpu", "graph", "-w", "dgx2"]))
        .shows(&["dgx2 7:"]);
    assert_eq!(rig.sgpu("head", "bob", "gpus --json").json()["gpus"].as_array().unwrap().len(), 16);
}
