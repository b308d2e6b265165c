//! What the services say to systemd, for which the test stands in. `tests/booted` has the real one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use serde_json::json;

use crate::support::*;

/// A host with a config that suits both services.
fn host(settings: &str) -> Node {
    let node = Node::new("gpu 0", "");
    let key = node.path("key");
    write_secret(&key, "0123456789abcdef0123456789abcdef");
    node.configure(&format!("[collector]\nkey_file = {key:?}\n{settings}"));
    node
}

/// Gives the service's command, and the socket on which it reports.
fn supervised(node: &Node, service: &str) -> (Command, UnixDatagram) {
    let path = node.path("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let mut command = node.command(&[service]);
    command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "3000000");
    (command, manager)
}

#[track_caller]
fn wait_for_message(manager: &UnixDatagram, expected: &str) {
    wait_until(expected, || {
        let mut buffer = [0; 256];
        let length = manager.recv(&mut buffer).expect("the service says nothing");
        String::from_utf8_lossy(&buffer[..length]).lines().any(|line| line == expected)
    });
}

#[test]
fn each_service_reports_readiness_feeds_the_watchdog_and_reports_its_stop() {
    for (name, settings) in [("daemon", ""), ("collector", "listen = '127.0.0.1:0'")] {
        let node = host(settings);
        let (mut command, manager) = supervised(&node, name);
        let service = Service::start(&mut command, node.path("log"));
        wait_for_message(&manager, "READY=1");
        says(&service.log(), &["answering at"]);
        assert!(name != "daemon" || UnixStream::connect(node.path("socket")).is_ok());
        for _ in 0..3 {
            wait_for_message(&manager, "WATCHDOG=1");
        }
        service.signal(Signal::SIGTERM);
        wait_for_message(&manager, "STOPPING=1");
    }
}

#[test]
fn the_doctor_waits_for_a_driver_that_is_still_starting() {
    let node = Node::new("gpu 0\nfault all call=Init delay_ms=6000", "node = 'n1'");
    fs::write(node.path("slurm.conf"), "ClusterName=lab\nNodeName=n1 Gres=gpu:1\n").unwrap();
    fs::write(node.path("gres.conf"), "Name=gpu File=/dev/nvidia0\n").unwrap();
    let daemon = Service::start(&mut node.command(&["daemon"]), node.path("log"));
    wait_until("the first poll", || daemon.log().contains("still starting"));
    says(&node.sgpu(&["doctor"]).out, &["ok    daemon", "ok    driver"]);
    let log = daemon.log();
    assert!(!log.lines().any(|line| line.contains("WARN") && line.contains("starting")), "{log}");
}

#[test]
fn only_a_wrong_config_under_systemd_exits_with_78() {
    for (service, settings, cause, code_under_systemd) in [
        ("daemon", "intervall = '5s'", "intervall", 78),
        ("daemon", "[mail]\nfrom = 'no address'", "`from`", 78),
        ("daemon", "url = 'https://127.0.0.1:1'\nca_file = '/no/such/file'", "/no/such/file", 78),
        ("collector", "", "where to listen", 78),
        ("collector", "listen = '9410'", "an address and a port", 78),
        ("collector", "listen = '127.0.0.1:0'\ncert_file = '/cert'", "needs both", 78),
        // A command that some other service runs.
        ("history", "intervall = '5s'", "intervall", 1),
    ] {
        let node = host(settings);
        let (mut command, _manager) = supervised(&node, service);
        run(&mut command).fails(code_under_systemd, &[cause]);
        node.sgpu(&[service]).fails(1, &[cause]);
    }
}

#[test]
fn a_port_that_is_taken_is_no_wrong_config_since_it_may_come_free() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let node = host(&format!("listen = '{}'", taken.local_addr().unwrap()));
    let (mut command, _manager) = supervised(&node, "collector");
    run(&mut command).fails(1, &["cannot listen"]);
}

#[test]
fn lines_for_the_journal_have_a_priority_and_no_timestamp() {
    let node = Node::new("fault all call=Init error=driver_not_loaded", "");
    let log = node.path("log");
    fs::write(&log, "").unwrap();
    let stream = log.metadata().unwrap();
    let log_with = |inode: u64| {
        fs::write(&log, "").unwrap();
        let mut command = node.command(&["daemon"]);
        command.env("JOURNAL_STREAM", format!("{}:{inode}", stream.dev()));
        let daemon = Service::start(&mut command, log.clone());
        wait_for("both lines", || {
            let text = daemon.log();
            (text.contains("recording into") && text.contains("is not loaded")).then_some(text)
        })
    };

    let text = log_with(stream.ino());
    assert!(text.lines().any(|line| line.starts_with("<6>recording into")), "{text}");
    assert!(text.lines().any(|line| line.starts_with("<4>no GPU readings")), "{text}");
    // The variable was inherited, and names another stream.
    says(&log_with(stream.ino() + 1), &["Z  INFO recording into"]);
}

#[test]
fn the_nvml_child_outlives_systemds_signals_and_leaves_when_its_input_closes() {
    let node = Node::new("gpu 0", "");
    let mut command = node.command(&["nvml-reader"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    says(&answers.next().unwrap().unwrap(), &["Opened"]);

    for signal in [Signal::SIGTERM, Signal::SIGABRT] {
        kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
    }
    let mut requests = child.stdin.take().unwrap();
    let plan = json!({"reason": "Routine", "reads_traffic": false, "hardware_interval": 60_000});
    let request = json!({"round": 1, "plan": plan, "disabled_calls": [], "hung_cards": []});
    writeln!(requests, "{request}").unwrap();
    let mut lines = answers.map(Result::unwrap).filter(|line| !line.contains("Hardware"));
    says(&lines.next().expect("a signal ended it"), &["Card"]);
    drop(requests);
    assert!(child.wait().unwrap().success());
}
