//! Notifications of problems, from faults of the stand-in GPUs.

use super::*;
use crate::collector::Head;
use crate::health::{await_problems, health};

/// Gives each event of a problem as its kind, its GPU and its code.
fn announced(receiver: &Receiver) -> Vec<String> {
    let describe = |event: &Value| {
        let problem = event.get("problem")?;
        let words = format!("{} {} {}", event["event"], problem["gpu_index"], problem["code"]);
        Some(words.replace('"', ""))
    };
    receiver.events().iter().filter_map(describe).collect()
}

#[track_caller]
fn await_announced(receiver: &Receiver, expected: &[&str]) {
    wait_until(&format!("{expected:?}"), || announced(receiver).len() >= expected.len());
    assert_eq!(announced(receiver), expected);
}

/// Returns once the service has looked for problems for longer than `clear_after`, and has sent
/// all that it found. Each action makes a round trip, which takes a look and then 1.5 intervals.
fn let_the_service_look(receiver: &Receiver, records: &Records) {
    for job in 1..=3 {
        let sent = receiver.events().len();
        records.add_action("stall", job, json!({}));
        receiver.await_events(sent + 1);
    }
    records.await_all_sent();
}

#[test]
fn a_problem_stays_open_while_its_node_is_silent_or_the_query_fails() {
    let receiver = Receiver::new();
    let (mut head, collector) = Head::start(&receiver.notify_table());
    let records = Records::of(&head.host, "collector.db");
    let node = head.node("n1");
    let daemon = node.start();
    node.script("fault 1 error=gpu_lost");
    await_announced(&receiver, &["problem 1 gpu_lost"]);
    records.await_all_sent();

    daemon.stop(Signal::SIGTERM);
    collector.stop(Signal::SIGKILL);
    records.0.execute_batch("ALTER TABLE fault RENAME TO hidden").unwrap();
    let collector = head.restart();
    wait_until("the failure", || collector.log().contains("cannot notify of hardware problems"));
    let_the_service_look(&receiver, &records);

    // The collector has lost the fault, as after a restore, and its node cannot correct that.
    records.0.execute_batch("DELETE FROM hidden").unwrap();
    wait_until("the silence", || {
        records.count(&format!("contact WHERE overdue_ms < {}", (now() * 1000.0) as i64)) == 1
    });
    records.0.execute_batch("ALTER TABLE hidden RENAME TO fault").unwrap();
    assert_eq!(health(&head.host)["total"], 0);
    let_the_service_look(&receiver, &records);
    assert_eq!(announced(&receiver), ["problem 1 gpu_lost"]);

    node.script("end fault 1");
    let _daemon = node.start();
    await_announced(&receiver, &["problem 1 gpu_lost", "cleared 1 gpu_lost"]);
}

#[test]
fn old_warnings_are_not_sent_and_an_acknowledged_problem_is_not_called_fixed() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0-2", "node = 'n1'");
    let daemon = node.start();
    node.script("xid 0 94\nfault 1 error=gpu_lost");
    await_problems(&node, &["0 xid warning", "1 gpu_lost critical"]);
    daemon.stop(Signal::SIGTERM);

    node.configure(&format!("node = 'n1'\n{}", receiver.settings()));
    let (_daemon, records) = start(&node);
    await_announced(&receiver, &["problem 1 gpu_lost"]);
    node.script("xid 0 999\nxid 2 31");
    await_announced(&receiver, &["problem 1 gpu_lost", "problem 0 xid"]);
    let events = receiver.events();
    assert_eq!(events[0]["summary"], "Critical: gpu_lost on GPU 1 of n1 (lab)");
    says(events[0]["text"].as_str().unwrap(), &["scontrol update NodeName=n1 State=DRAIN"]);
    says(events[1]["text"].as_str().unwrap(), &["Warning: ", "XID 999 (unknown)"]);

    node.sgpu(&["health", "--ack", events[1]["problem"]["id"].as_str().unwrap()]).ok();
    let cleared = receiver.await_events(3)[2].take();
    assert_eq!(cleared["event"], "cleared");
    assert_eq!(cleared["problem"]["acknowledged"], true);
    assert_eq!(cleared["summary"], "Acknowledged: xid on GPU 0 of n1 (lab)");
    records.await_all_sent();
    assert_eq!(receiver.mails().matches("To: a@lab.test").count(), 3);
}

#[test]
fn a_gpu_that_comes_and_goes_is_announced_once() {
    let receiver = Receiver::new();
    let settings = receiver.notify_table().replace("clear_after = '2s'", "clear_after = '1h'");
    let node = Node::new("gpu 0-1", &settings);
    let (_daemon, records) = start(&node);
    let absent = "notify_problem WHERE absent_since_ms IS NOT NULL";
    for _ in 0..2 {
        node.script("fault 1 error=gpu_lost");
        wait_until("the loss", || records.count("notify_problem") > records.count(absent));
        node.script("end fault 1");
        wait_until("the return", || records.count("notify_problem") == records.count(absent));
    }
    records.await_all_sent();
    assert_eq!(announced(&receiver), ["problem 1 gpu_lost"]);
}

#[cfg(feature = "rig")]
#[test]
fn two_collectors_on_postgresql_send_each_event_once() {
    let server = Postgres::up(&[]);
    let receiver = Receiver::new();
    let settings = format!("database = {:?}\n{}", server.url(), receiver.notify_table());
    let (head, _collector) = Head::start(&settings);
    let _second = Head::start(&settings);
    let node = head.node("n1");
    let _daemon = node.start();
    // While one collector is sending, the other must leave the event alone.
    receiver.behave("sleep 2");
    node.script("fault 1 error=gpu_lost");
    await_announced(&receiver, &["problem 1 gpu_lost"]);
    node.script("end fault 1");
    await_announced(&receiver, &["problem 1 gpu_lost", "cleared 1 gpu_lost"]);
    assert_eq!(receiver.objects("attempts").len(), 2);

    let backup = head.host.path("backup");
    head.host.sgpu(&["admin", "backup", backup.to_str().unwrap()]).ok();
    assert_eq!(Records(Connection::open(backup).unwrap()).count("notify_problem"), 1);
}

/// The hourly look is also done at each start, so a restart stands for an hour.
#[test]
fn bad_and_slow_nodes_are_announced_once_and_only_the_hourly_look_clears_them() {
    let receiver = Receiver::new();
    let node = Node::new("", &receiver.notify_table());
    let (daemon, records) = start(&node);
    let first_look = "setting WHERE name = 'notify_has_looked_hourly'";
    wait_until("the first look", || records.count(first_look) == 1);
    fs::write(node.path("dump"), crate::bad_nodes::dump()).unwrap();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));
    daemon.stop(Signal::SIGTERM);

    let daemon = node.start();
    let events = receiver.await_events(2);
    let mut problems = each(&events, "problem");
    problems.as_array_mut().unwrap().sort_by_key(|problem| problem["node"].to_string());
    assert_eq!(each(&problems, "code"), json!(["failing_jobs", "slow"]));
    assert_eq!(each(&problems, "node"), json!(["n2", "n5"]));
    node.sgpu(&["health", "--ack", problems[0]["id"].as_str().unwrap()]).ok();
    records.await_all_sent();
    daemon.stop(Signal::SIGTERM);

    let daemon = node.start();
    let absent = "notify_problem WHERE absent_since_ms IS NOT NULL";
    wait_until("the next look", || records.count(absent) == 1);
    let_the_service_look(&receiver, &records);
    assert_eq!(announced(&receiver).len(), 2);
    daemon.stop(Signal::SIGTERM);

    let _daemon = node.start();
    wait_until("the clearing", || announced(&receiver).len() > 2);
    records.await_all_sent();
    assert_eq!(announced(&receiver)[2..], ["cleared null failing_jobs"]);
}
