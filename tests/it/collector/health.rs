//! The collector lists what its nodes find, and passes acknowledgements back to them.

use super::*;
use crate::health::{await_problems, drain_reason, health};

fn acknowledge_only_problem(on: &Node, problems: &Value) {
    on.sgpu(&["health", "--ack", problems[0]["id"].as_str().unwrap()]).ok();
}

fn follow_a_card(settings: &str) {
    let (mut head, collector) = Head::start(settings);
    let [a, b] = ["n1", "n2"].map(|name| head.node(name));
    let uuid = "GPU-11111111-2222-3333-4444-555555555555";
    a.script(&format!("gpu 1 uuid={uuid}"));
    let [first_daemon, second_daemon] = [a.start(), b.start()];
    a.hook("prolog", 1, "1");
    head.host.run_when(1, "its time", |run| number(&run["gpu_seconds"]) >= 2.0);
    a.script("xid 1 119");
    let problems = await_problems(&head.host, &["1 xid critical"]);
    assert_eq!(problems[0]["job_ids"], json!(["1"]));
    assert_eq!([&a, &b].map(|node| drain_reason(node).is_some()), [true, false]);
    acknowledge_only_problem(&head.host, &problems);
    await_problems(&head.host, &[]);
    wait_until("the node to hear of it", || drain_reason(&a).is_none());

    // On the node itself, an acknowledgement needs no collector.
    collector.stop(Signal::SIGKILL);
    a.script("xid 1 119");
    let problems = await_problems(&a, &["1 xid critical"]);
    acknowledge_only_problem(&a, &problems);
    assert_eq!(drain_reason(&a), None);
    a.sgpu(&["health", "--ack", problems[0]["id"].as_str().unwrap(), "--note", "ticket 7"])
        .fails(1, &["the note was not saved"]);
    let _collector = head.restart();
    wait_until("the collector to hear of it", || {
        health(&head.host)["acknowledged"][0]["occurrences"] == 2
    });

    a.script("gpu 1 uuid=GPU-99999999-2222-3333-4444-555555555555");
    second_daemon.stop(Signal::SIGTERM);
    b.script(&format!("gpu 0 uuid={uuid}"));
    let _daemon = b.start();
    let history = wait_for("the card's move", || {
        let history = head.host.sgpu(&["health", uuid, "--json"]).json()["history"].take();
        (history[1]["end"].is_string() && history[2].is_object()).then_some(history)
    });
    assert_eq!(each(&history, "node"), json!(["n1", "n1", "n2"]));
    assert_eq!(each(&history, "event"), json!(["in_node", "xid", "in_node"]));

    first_daemon.stop(Signal::SIGKILL);
    wait_until("the silence", || health(&head.host)["unmeasured_nodes"][0]["silent"] == true);
    let page = head.host.sgpu(&["health"]).ok().out.replace('\n', " ");
    says(&page, &["on the 1 node whose", "state of n1 is unknown"]);
}

#[test]
fn a_problem_is_acknowledged_from_either_side_and_follows_its_card() {
    follow_a_card("");
}

#[cfg(feature = "rig")]
#[test]
fn problems_are_kept_in_postgres_too() {
    let server = Postgres::up(&[]);
    follow_a_card(&format!("database = {:?}", server.url()));
}
