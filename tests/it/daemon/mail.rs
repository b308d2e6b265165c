//! Scheduled reports and test mail from a lone daemon, through a scripted sendmail or SMTP server.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;

use nix::sys::signal::Signal;
use rusqlite::Connection;

use crate::support::*;

/// A node whose sendmail appends each mail to `emails`, and lists the file `queue` as its queue.
pub fn node_with_sendmail(settings: &str) -> Node {
    let node = Node::new("gpu 0", "");
    let [emails, queue, sendmail] = ["mails", "queue", "sendmail"].map(|name| node.path(name));
    let script = format!(
        "#!/bin/sh\nif [ \"$1\" = -bp ]; then /bin/cat {queue:?}; else /bin/cat >>{emails:?}; fi\n"
    );
    fs::write(node.path("draft"), script).unwrap();
    succeed(Command::new("install").arg(node.path("draft")).arg(&sendmail));
    fs::write(queue, "").unwrap();
    node.configure(&format!("timezone = 'UTC'\n[mail]\nsendmail = {sendmail:?}\n{settings}"));
    node
}

pub fn emails(node: &Node) -> String {
    let text = fs::read_to_string(node.path("mails")).unwrap_or_default();
    text.replace("=\r\n", "")
}

fn database(node: &Node) -> Connection {
    Connection::open(node.path("state/sgpu.db")).unwrap()
}

fn count(database: &Connection, rows: &str) -> i64 {
    database.query_row(&format!("SELECT COUNT(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
}

/// Runs the daemon once, and leaves it stopped with today's daily report still to be made.
pub fn miss_a_report(node: &Node) {
    let daemon = node.start();
    wait_until("the schedule", || {
        let database = database(node);
        count(&database, "setting WHERE name = 'reported_until_ms'") == 1
    });
    daemon.stop(Signal::SIGTERM);
    let yesterday = (now() as i64 / 86_400 - 1) * 86_400_000;
    let sql = format!("UPDATE setting SET value = '{yesterday}' WHERE name = 'reported_until_ms'");
    database(node).execute_batch(&sql).unwrap();
}

pub const DAILY: &str = "[report]\nschedule = '0 0 * * *'\nmail_to = 'admin@lab.test'";

#[test]
fn a_report_that_cannot_be_saved_is_mailed_at_once_and_saved_later() {
    let folder = open_folder();
    let reports = folder.path().join("blocked/reports");
    fs::write(folder.path().join("blocked"), "a file, where a folder is needed").unwrap();
    let node = node_with_sendmail(&format!("{DAILY}\nfolder = {reports:?}"));
    miss_a_report(&node);

    let daemon = node.start();
    wait_until("the mail", || emails(&node).contains("This report is not saved yet"));
    says(&daemon.log(), &["cannot save the scheduled report", "Not a directory"]);
    fs::remove_file(folder.path().join("blocked")).unwrap();
    let saved = || glob::glob(&format!("{}/gpu-*", reports.display())).unwrap().count();
    wait_until("its three files", || saved() == 3);
    assert_eq!(emails(&node).matches("Subject: GPU time").count(), 1);
}

#[test]
fn a_mail_counts_as_sent_only_once_it_has_left_the_local_queue() {
    let node = node_with_sendmail(DAILY);
    fs::write(node.path("queue"), "2m 612 1vYx2a <sgpu@localhost>\n  admin@lab.test\n").unwrap();
    miss_a_report(&node);

    let _daemon = node.start();
    let database = database(&node);
    wait_until("an attempt", || count(&database, "outbox WHERE failure > '' OR sent_ms > 0") == 1);
    assert_eq!(count(&database, "outbox WHERE sent_ms > 0"), 0);
    fs::write(node.path("queue"), "").unwrap();
    wait_until("the sending", || count(&database, "outbox WHERE sent_ms > 0") == 1);
    assert_eq!(emails(&node).matches("Subject: GPU time").count(), 1);
}

#[test]
fn the_scheduler_recovers_from_a_failure_at_its_start() {
    let node = node_with_sendmail(DAILY);
    node.start().stop(Signal::SIGTERM);
    let refuse = "DELETE FROM setting WHERE name = 'report_schedule';
        CREATE TRIGGER refuse BEFORE INSERT ON setting WHEN new.name = 'report_schedule'
        BEGIN SELECT RAISE(ABORT, 'a passing fault'); END";
    database(&node).execute_batch(refuse).unwrap();

    let daemon = node.start();
    wait_until("the failure", || daemon.log().contains("a passing fault"));
    let database = database(&node);
    database.execute_batch("DROP TRIGGER refuse").unwrap();
    wait_until("the schedule", || count(&database, "setting WHERE name = 'report_schedule'") == 1);
}

/// The status and the detail of doctor's check of mail.
fn mail_check(node: &Node, flags: &[&str]) -> String {
    let ran = node.sgpu(&[&["doctor", "--json"], flags].concat());
    let answer: serde_json::Value = serde_json::from_str(&ran.out).expect(&ran.err);
    let check = answer["checks"].as_array().unwrap().iter().find(|check| check["check"] == "mail");
    check.unwrap().to_string()
}

#[test]
fn the_service_sends_the_test_mail_and_the_doctor_says_what_is_known() {
    let node = node_with_sendmail("");
    let test_mail = ["--test-mail", "carol@lab.test"];
    says(&mail_check(&node, &test_mail), &["\"fault\"", "no daemon"]);
    node.sgpu(&["doctor", "--test-mail", "carol"]).fails(2, &["--test-mail"]);

    let _daemon = node.start();
    let known = ["\"ok\"", "has left the mail queue", "cannot see whether it arrives"];
    says(&mail_check(&node, &test_mail), &known);
    says(&emails(&node), &["To: carol@lab.test", "Subject: sgpu test mail from"]);
    fs::remove_file(node.path("queue")).unwrap();
    says(&mail_check(&node, &test_mail), &["\"ok\"", "cannot list its queue"]);
    fs::remove_file(node.path("sendmail")).unwrap();
    says(
        &mail_check(&node, &test_mail),
        &["\"fault\"", "was not accepted", "Install a mail agent, or set `smtp`"],
    );
}

#[test]
fn a_mail_server_that_is_down_is_named_and_the_cause_is_given_once() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let node = Node::new("gpu 0", &format!("{DAILY}\n[mail]\nsmtp = 'smtp://{closed}'"));
    let _daemon = node.start();
    for flags in [&[][..], &["--test-mail", "carol@lab.test"]] {
        let check = mail_check(&node, flags);
        says(
            &check,
            &["\"fault\"", &format!("mail server smtp://{closed}"), "`smtp` under [mail]"],
        );
        assert_eq!(check.matches("Connection refused").count(), 1, "{check}");
    }
}

#[test]
fn a_password_is_not_sent_to_a_mail_server_that_has_no_tls() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let (sender, received) = mpsc::channel();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            client.write_all(b"220 mail\r\n").unwrap();
            for line in BufReader::new(client.try_clone().unwrap()).lines().map_while(Result::ok) {
                let answer =
                    if line.starts_with("EHLO") { "250-mail\r\n250 AUTH PLAIN" } else { "250 ok" };
                sender.send(line).unwrap();
                let _ = write!(client, "{answer}\r\n");
            }
        }
    });
    let node = Node::new("gpu 0", "");
    let password = node.path("password");
    write_secret(&password, "a password that is long enough");
    for option in ["", "?tls=opportunistic"] {
        node.configure(&format!(
            "{DAILY}\n[mail]\nsmtp = 'smtp://{address}{option}'\n\
             user = 'sgpu'\npassword_file = {password:?}"
        ));
        let check = mail_check(&node, &[]);
        let lines: Vec<String> = received.try_iter().collect();
        assert!(lines[0].starts_with("EHLO"), "{lines:?}");
        assert!(lines.iter().all(|line| !line.starts_with("AUTH")), "{lines:?}");
        says(&check, &["\"fault\"", "offers no STARTTLS"]);
    }
}
