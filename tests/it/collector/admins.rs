//! What admins do to a cluster: read and delete the collector's store, clone and rename nodes, and
//! set clocks wrong.

use std::process::Command;

use super::*;

fn gpu_seconds_by_node(head: &Head) -> Value {
    let report =
        head.host.sgpu(&["report", "--since", "yesterday", "--by", "node", "--json"]).json();
    assert_balanced(&report);
    let groups = report["groups"].as_array().unwrap().iter();
    groups.map(|group| (group["key"].as_str().unwrap(), group["gpu_seconds"].clone())).collect()
}

fn await_end(head: &Head, job: u32, own: &Value) {
    head.host.run_when(job, "its figures", |run| {
        run["end"].is_string() && run["gpu_seconds"] == own["gpu_seconds"]
    });
}

fn rename(node: &Node, from: &str, to: &str) {
    let settings = fs::read_to_string(node.path("sgpu.toml")).unwrap();
    fs::write(node.path("sgpu.toml"), settings.replace(&format!("{from:?}"), &format!("{to:?}")))
        .unwrap();
}

#[test]
fn an_outside_reader_and_a_deleted_folder_cost_the_collector_nothing() {
    let (mut head, collector) = Head::start("");
    let node = head.node("n1");
    let daemon = node.start();
    await_end(&head, 1, &node.hold(1, "0", 0.5));
    let file = head.host.path("state/collector.db");
    succeed(Command::new("sqlite3").arg(&file).arg("SELECT 1 FROM run"));
    await_end(&head, 2, &node.hold(2, "0", 0.5));
    // The node must not be there to send it all again.
    daemon.stop(Signal::SIGTERM);
    assert_eq!(succeed(Command::new("sqlite3").arg(&file).arg("SELECT COUNT(*) FROM run")), "2\n");

    fs::rename(head.host.path("state"), head.host.path("deleted")).unwrap();
    fs::remove_dir_all(head.host.path("deleted")).unwrap();
    wait_until("the restart", || collector.log().matches("answering at").count() == 2);
    collector.stop(Signal::SIGKILL);
    let _collector = head.restart();
    assert_eq!(
        each(&head.host.sgpu(&["history", "-a", "--json"]).json()["jobs"], "job_id"),
        json!(["2", "1"])
    );
}

#[test]
fn a_cloned_disk_counts_no_past_twice() {
    let (head, _collector) = Head::start("");
    let original = head.node("n1");
    let daemon = original.start();
    let first = original.hold(1, "0", 1.0);
    daemon.stop(Signal::SIGTERM);
    // A hook that waits in the image's spool is the original's too.
    succeed(original.hook_command("prolog", 9, "1").env("SLURMD_NODENAME", "n1"));

    let clone = head.node("n2");
    fs::write(clone.path("gpus"), "gpu 0 util=50 uuid=GPU-clone0\ngpu 1 util=50 uuid=GPU-clone1\n")
        .unwrap();
    succeed(Command::new("cp").arg("-a").arg(original.path("state")).arg(clone.path("state")));
    let _daemon = clone.start();
    let second = clone.hold(2, "0", 0.5);
    await_end(&head, 2, &second);
    assert_eq!(
        gpu_seconds_by_node(&head),
        json!({"n1": first["gpu_seconds"], "n2": second["gpu_seconds"]})
    );

    let found = clone.sgpu(&["history"]).ok().err;
    says(&found, &["this machine, n2", "another machine, n1", "Move that file away"]);
    let kept = found.split_once("set aside as ").unwrap().1.split(',').next().unwrap();
    says(&clone.sgpu(&["job", "1", "--db", kept]).ok().out, &["alice"]);
}

#[test]
fn a_renamed_node_sends_its_unsent_past_under_the_old_name() {
    let (mut head, collector) = Head::start("");
    let node = head.node("n1");
    let began = now();
    let daemon = node.start();
    let first = node.hold(1, "0", 1.0);
    await_end(&head, 1, &first);
    collector.stop(Signal::SIGTERM);
    let unsent = node.hold(2, "0", 0.5);
    daemon.stop(Signal::SIGTERM);

    rename(&node, "n1", "n2");
    let _collector = head.restart();
    let _daemon = node.start();
    let third = node.hold(3, "0", 0.5);
    await_end(&head, 3, &third);
    let by_node = gpu_seconds_by_node(&head);
    near(&by_node["n1"], number(&first["gpu_seconds"]) + number(&unsent["gpu_seconds"]), 0.001);
    assert_eq!(by_node["n2"], third["gpu_seconds"]);
    head.agrees_with(&[&node], 3);
    let report = head.host.sgpu(&["report", "--since", "yesterday", "--json"]).json();
    assert!(number(&report["total"]["capacity_gpu_seconds"]) <= 2.0 * (now() - began), "{report}");
}

#[test]
fn a_collectors_wrong_clock_deletes_nothing_and_sends_no_report() {
    let (head, collector) = Head::start("[report]\nschedule = '0 0 * * *'");
    let node = head.node("n1");
    let _daemon = node.start();
    await_end(&head, 1, &node.hold(1, "0", 1.0));
    collector.stop(Signal::SIGTERM);

    // It starts wrong, and is corrected. Then it steps while it runs.
    let clock = FakeClock::new(head.host.path("time"), "+800d");
    let collector =
        Service::start(&mut clock.apply(head.host.command(&["collector"])), head.host.path("log"));
    let ask =
        || run(&mut clock.apply(head.host.command(&["report", "--since", "2020-01-01", "--json"])));
    wait_until("the doubt", || ask().err.contains("has jumped by 800 days"));
    assert!(number(&ask().json()["total"]["capacity_gpu_seconds"]) < 3600.0);
    clock.set("+0");
    wait_until("the all-clear", || {
        let ran = ask();
        ran.code == Some(0) && !ran.err.contains("jumped") && !ran.err.contains("clock")
    });
    clock.set("+800d");
    wait_until("the complaint", || {
        let found = run(&mut clock.apply(head.host.command(&["doctor", "--json"]))).out;
        found.contains("the clock of the collector has stepped")
    });
    clock.set("+0");

    node.hold(2, "0", 1.0);
    head.agrees_with(&[&node], 2);
    says(&head.host.sgpu(&["job", "1"]).ok().out, &["▄"]);
    // A day may really have ended meanwhile, and its report has three files.
    assert!(
        fs::read_dir(head.host.path("state/reports")).map_or(0, Iterator::count) <= 3,
        "{}",
        collector.log()
    );
}
