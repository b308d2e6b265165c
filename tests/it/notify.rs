//! `[notify]`, with a scripted command and a scripted sendmail.

#[cfg(feature = "rig")]
mod alerts;
#[cfg(feature = "rig")]
mod chat;
mod problems;

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::support::*;

/// The command and the sendmail of a test, with the files to which they write.
pub struct Receiver(tempfile::TempDir);

impl Receiver {
    /// The command notes each attempt, runs the file `behaviour`, and then keeps the event.
    pub fn new() -> Self {
        let receiver = Self(open_folder());
        let folder = receiver.0.path().display();
        receiver.install(
            "command",
            &format!(
                "cd {folder}\nevent=$(cat)\nprintf '%s\\n' \"$event\" >>attempts\n\
                 {{ echo \"arguments: $*\"; env; }} >surroundings\n. ./behaviour\n\
                 printf '%s\\n' \"$event\" >>events"
            ),
        );
        receiver.install("sendmail", &format!("[ \"$1\" = -bp ] || /bin/cat >>{folder}/mails"));
        receiver.behave("");
        receiver
    }

    fn install(&self, name: &str, script: &str) {
        // A program that this process has written could still be open in another test's child.
        fs::write(self.0.path().join("draft"), format!("#!/bin/sh\n{script}\n")).unwrap();
        succeed(Command::new("install").args(["draft", name]).current_dir(self.0.path()));
    }

    fn behave(&self, script: &str) {
        self.install("behaviour", script);
    }

    /// The `[notify]` table, with the shortest times. More of its keys may follow.
    pub fn notify_table(&self) -> String {
        let command = self.0.path().join("command");
        format!(
            "[notify]\ncommand = [{command:?}, 'fixed']\ninterval = '1s'\nclear_after = '2s'\n\
             min_gap = '1s'\n"
        )
    }

    /// The same with mail to two admins.
    fn settings(&self) -> String {
        let sendmail = self.0.path().join("sendmail");
        let table = self.notify_table();
        format!("[mail]\nsendmail = {sendmail:?}\n{table}mail_to = ['a@lab.test', 'b@lab.test']\n")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    fn objects(&self, name: &str) -> Vec<Value> {
        let text = self.read(name);
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The events that the command has accepted, with those of a storm in the storm's place.
    pub fn events(&self) -> Vec<Value> {
        let parts = |event: Value| event["events"].as_array().cloned().unwrap_or(vec![event]);
        self.objects("events").into_iter().flat_map(parts).collect()
    }

    #[track_caller]
    pub fn await_events(&self, count: usize) -> Value {
        wait_until(&format!("{count} events"), || self.events().len() >= count);
        self.events().into()
    }

    fn mails(&self) -> String {
        self.read("mails").replace("=\r\n", "")
    }
}

/// A service's SQLite store, in which a test makes up the actions of the policy.
struct Records(Connection);

impl Records {
    fn of(node: &Node, file: &str) -> Self {
        Self(Connection::open(node.path("state").join(file)).unwrap())
    }

    fn count(&self, rows: &str) -> i64 {
        self.0.query_row(&format!("SELECT COUNT(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
    }

    /// `more` has the fields of the action that differ from the usual ones.
    fn add_action(&self, kind: &str, job: u32, more: Value) {
        let at = (now() * 1000.0) as i64;
        let mut action = json!({
            "at": at, "kind": kind, "cluster": "lab", "since": at - 3_600_000,
            "job": {"raw_id": job, "name": "train", "user": "alice", "gpus": 2},
            "evidence": "GPU 0 of n1 draws 70 W", "outcome": null,
        });
        action.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let sql = "INSERT INTO act (at_ms, kind, cluster, raw_id, slurm_start_ms, content, outcome) \
            VALUES (?, ?, 'lab', ?, 0, ?, ?)";
        self.0
            .execute(sql, (at, kind, job, action.to_string(), action["outcome"].as_str()))
            .unwrap();
    }

    fn await_on(&self, is_on: bool) {
        let rows = "setting WHERE name = 'notify_last_action'";
        wait_until("the switch", || self.count(rows) == i64::from(is_on));
    }

    fn await_all_sent(&self) {
        wait_until("empty queues", || self.count("notify_event") == 0);
    }
}

fn start(node: &Node) -> (Service, Records) {
    let daemon = node.start();
    let records = Records::of(node, "sgpu.db");
    records.await_on(true);
    (daemon, records)
}

fn job_ids(events: &Value) -> Value {
    each(&each(events, "job"), "job_id")
}

#[test]
fn each_action_is_sent_once_and_none_from_the_time_when_notifications_were_off() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", "");
    node.start().stop(Signal::SIGTERM);
    Records::of(&node, "sgpu.db").add_action("warning", 1, json!({}));

    node.configure(&receiver.settings());
    let (daemon, records) = start(&node);
    records.add_action("spared", 2, json!({"outcome": "it has a doubt"}));
    records.add_action("stall", 3, json!({}));
    records.add_action("cancellation", 4, json!({"is_dry_run": true, "outcome": "dry run"}));
    receiver.await_events(2);
    records.await_all_sent();
    daemon.stop(Signal::SIGKILL);

    // This one was stored just before the service stopped.
    records.add_action("warning", 5, json!({}));
    let daemon = node.start();
    receiver.await_events(3);
    records.await_all_sent();
    daemon.stop(Signal::SIGTERM);

    node.configure("");
    let daemon = node.start();
    records.await_on(false);
    records.add_action("stall", 6, json!({}));
    daemon.stop(Signal::SIGTERM);

    node.configure(&format!("{}topics = 'stalled'", receiver.settings()));
    let (_daemon, records) = start(&node);
    records.add_action("warning", 7, json!({}));
    records.add_action("stall", 8, json!({}));
    let events = receiver.await_events(4);
    records.await_all_sent();
    assert_eq!(job_ids(&events), json!(["3", "4", "5", "8"]));
    let kinds = json!(["stalled", "idle_cancellation", "idle_warning", "stalled"]);
    assert_eq!(each(&events, "event"), kinds);
    assert_eq!(events[0]["summary"], "Job 3 (train) of alice on lab seems to hang");
    assert_eq!(events[1]["job"]["dry_run"], true);
    says(events[1]["summary"].as_str().unwrap(), &["would have been cancelled"]);
    for to in ["To: a@lab.test", "To: b@lab.test"] {
        assert_eq!(receiver.mails().matches(to).count(), 4, "{}", receiver.mails());
    }
    says(&receiver.mails(), &["Subject: sgpu: Job 3 (train)", "draws 70 W", "sgpu job 3"]);
}

#[test]
fn a_cancellation_is_sent_with_its_outcome_and_a_withdrawn_one_is_not() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", &receiver.notify_table());
    let (_daemon, records) = start(&node);
    records.0.execute_batch("BEGIN IMMEDIATE").unwrap();
    records.add_action("warning", 1, json!({}));
    records.add_action("cancellation", 2, json!({}));
    records.0.execute_batch("COMMIT").unwrap();
    receiver.await_events(1);

    records.0.execute_batch("DELETE FROM act WHERE raw_id = 2").unwrap();
    records.add_action("cancellation", 3, json!({}));
    records.add_action("cancellation", 4, json!({"outcome": "not confirmed"}));
    let sql = "UPDATE act SET outcome = 'cancelled', letter = 1 WHERE raw_id = 3";
    records.0.execute_batch(sql).unwrap();
    let events = receiver.await_events(3);
    assert_eq!(job_ids(&events), json!(["1", "3", "4"]));
    assert_eq!(events[1]["summary"], "Job 3 (train) of alice on lab was cancelled as idle");
    says(events[2]["summary"].as_str().unwrap(), &["is not confirmed"]);
}

#[test]
fn a_jobs_name_reaches_the_command_only_on_its_input_and_stays_text_in_a_mail() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", &receiver.settings());
    let (_daemon, records) = start(&node);
    let name = "odd \"$(name)\"\r\nBcc: c@lab.test\n\u{1b}[31m";
    records.add_action("stall", 1, json!({"job": {"raw_id": 1, "name": name}}));
    let events = receiver.await_events(1);
    records.await_all_sent();

    assert_eq!(events[0]["job"]["name"], name);
    assert_eq!(events[0]["job"]["user"], Value::Null);
    says(events[0]["summary"].as_str().unwrap(), &[r"\r\nBcc: c@lab.test\n\u{1b}[31m"]);
    let surroundings = receiver.read("surroundings");
    says(&surroundings, &["arguments: fixed\n"]);
    assert!(!surroundings.contains("odd") && !surroundings.contains("SGPU_"), "{surroundings}");
    assert!(!receiver.mails().contains("\nBcc:"), "{}", receiver.mails());
}

#[test]
fn a_storm_is_one_message() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", &receiver.settings());
    let (_daemon, records) = start(&node);
    records.0.execute_batch("BEGIN IMMEDIATE").unwrap();
    for job in 1..=300 {
        records.add_action(if job == 300 { "stall" } else { "warning" }, job, json!({}));
    }
    records.0.execute_batch("COMMIT").unwrap();
    receiver.await_events(300);
    records.await_all_sent();

    let [storm] = &receiver.objects("attempts")[..] else { panic!("there were several messages") };
    assert_eq!(storm["event"], "storm");
    assert_eq!(storm["severity"], "warning");
    assert_eq!(storm["summary"], "1 stalled job, 299 idle warnings");
    says(storm["text"].as_str().unwrap(), &["- Job 300 (train)", "- and 280 more"]);
    assert_eq!(receiver.mails().matches("To: a@lab.test").count(), 1);
}

#[test]
fn a_command_that_fails_or_floods_is_tried_again_until_it_works() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", &format!("{}timeout = '5s'", receiver.notify_table()));
    let (daemon, records) = start(&node);
    receiver.behave("echo 'the chat is down' >&2; exit 3");
    records.add_action("stall", 1, json!({}));
    wait_until("the failure", || daemon.log().contains("(exit status: 3): the chat is down"));
    receiver.behave("yes >&2 & yes");
    wait_until("the timeout", || daemon.log().contains("gave no answer within 5 s"));
    assert!(daemon.log().len() < 10_000);
    daemon.stop(Signal::SIGTERM);

    receiver.behave("");
    node.configure(&receiver.notify_table());
    let _daemon = node.start();
    let events = receiver.await_events(1);
    records.await_all_sent();
    assert_eq!(receiver.events().len(), 1);
    let attempts = receiver.objects("attempts");
    assert!(attempts.len() >= 3 && attempts.iter().all(|attempt| *attempt == events[0]));
}

#[test]
fn a_command_that_hangs_delays_no_mail_no_report_and_no_record() {
    let receiver = Receiver::new();
    let report = "[report]\nschedule = '0 0 * * *'\nmail_to = 'c@lab.test'";
    let settings = format!("timezone = 'UTC'\n{}timeout = '10m'\n{report}", receiver.settings());
    let node = Node::new("gpu 0", &settings);
    let (_daemon, records) = start(&node);
    // It hangs until the test replaces its behaviour, or has ended.
    receiver.behave("while grep -q while behaviour; do sleep 0.2; done");
    records.add_action("stall", 1, json!({}));
    wait_until("the attempt", || !receiver.objects("attempts").is_empty());

    records.add_action("stall", 2, json!({}));
    wait_until("the next mail", || receiver.mails().contains("sgpu job 2"));
    let yesterday = (now() as i64 / 86_400 - 1) * 86_400_000;
    let sql = format!("UPDATE setting SET value = '{yesterday}' WHERE name = 'reported_until_ms'");
    wait_until("the schedule", || records.0.execute(&sql, []).unwrap() == 1);
    wait_until("the report", || receiver.mails().contains("Subject: GPU time"));
    node.hold(7, "0", 1.0);
    assert!(receiver.events().is_empty());

    receiver.behave("");
    assert_eq!(job_ids(&receiver.await_events(2)), json!(["1", "2"]));
    assert_eq!(receiver.objects("attempts").len(), 2);
}

/// The status and the detail of doctor's check of notifications.
fn doctor(node: &Node, flags: &[&str]) -> String {
    let ran = node.sgpu(&[&["doctor", "--json"], flags].concat());
    let answer: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    let mut checks = answer["checks"].as_array().unwrap().iter();
    checks.find(|check| check["check"] == "notify").unwrap().to_string()
}

#[test]
fn the_service_sends_the_test_notification_and_the_doctor_names_what_failed() {
    let receiver = Receiver::new();
    let node = Node::new("gpu 0", "");
    let test = ["--test-notify"];
    says(&doctor(&node, &test), &["\"fault\"", "no daemon"]);
    let daemon = node.start();
    says(&doctor(&node, &[]), &["\"skipped\""]);
    says(&doctor(&node, &test), &["\"fault\"", "nowhere to send"]);
    daemon.stop(Signal::SIGTERM);

    node.configure(&receiver.settings());
    let _daemon = node.start();
    says(&doctor(&node, &[]), &["\"ok\"", "--test-notify"]);
    says(&doctor(&node, &test), &["\"ok\"", "by command and by mail to a@lab.test and by"]);
    assert_eq!(each(&receiver.await_events(1), "event"), json!(["test"]));
    assert_eq!(receiver.mails().matches("Subject: sgpu: Test notification").count(), 2);

    receiver.behave("echo 'no such channel'; exit 1");
    says(&doctor(&node, &test), &["\"fault\"", "the command failed", "no such channel"]);
    succeed(Command::new("chmod").arg("o+w").arg(receiver.0.path().join("command")));
    for flags in [&test[..], &[]] {
        says(&doctor(&node, flags), &["\"fault\"", "another user could change"]);
    }
    assert_eq!(receiver.objects("attempts").len(), 2);
}
