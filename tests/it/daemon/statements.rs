//! Monthly statements from a lone daemon, and a bill where jobs are private.

use std::fs;

use chrono::{Datelike, Days, Months, NaiveDate};
use nix::sys::signal::Signal;
use rusqlite::{Connection, OptionalExtension};

use super::mail::{emails, node_with_sendmail};
use crate::support::*;

const RATE: &str = "[report]\nschedule = 'never'\ncost_per_gpu_hour = 2";
const RECIPIENTS: &str = "[billing]
    mail_to = 'finance@lab.test'
    accounts = { vision = 'pi@lab.test', Secret = 'misspelt@lab.test' }";
const SETTING: &str = "setting WHERE name = 'next_statement_month'";

fn next_month(database: &Connection) -> Option<NaiveDate> {
    let value = database.query_row(&format!("SELECT value FROM {SETTING}"), [], |row| row.get(0));
    value.optional().unwrap().map(|text: String| text.parse().unwrap())
}

#[test]
fn a_missed_month_is_mailed_once_and_each_account_gets_only_its_own() {
    let node = node_with_sendmail(&format!("{RATE}\n{RECIPIENTS}"));
    let daemon = node.start();
    let database = Connection::open(node.path("state/sgpu.db")).unwrap();
    let this_month = wait_for("the schedule", || next_month(&database));
    assert_eq!(this_month.day(), 1);
    let last_month = this_month - Months::new(1);
    let day = last_month + Days::new(9);
    let dump = format!(
        "JobID|User|Account|Start|End|AllocTRES
1|ann|vision|{day}T00:00:00|{day}T03:00:00|gres/gpu=1
2|bo|secret|{day}T00:00:00|{day}T05:00:00|gres/gpu=1\n"
    );
    fs::write(node.path("dump"), dump).unwrap();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));
    daemon.stop(Signal::SIGTERM);

    // The service seems to have been down since long before the first record.
    let sql = "UPDATE setting SET value = '2001-01-01' WHERE name = 'next_statement_month'";
    database.execute_batch(sql).unwrap();
    let daemon = node.start();
    let month = last_month.format("%B %Y").to_string();
    let of_last_month = || {
        let all = emails(&node);
        let each = all.split("From: sgpu@").filter(|email| email.contains(&month));
        each.map(str::to_owned).collect::<Vec<String>>()
    };
    let count = |rows: &str| -> i64 {
        database.query_row(&format!("SELECT COUNT(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
    };
    wait_until("two emails", || {
        of_last_month().len() == 2 && count("outbox WHERE sent_ms IS NULL") == 0
    });
    assert!(!emails(&node).contains("January 2001"));
    let to = |address: &str| of_last_month().into_iter().find(|email| email.contains(address));
    says(&to("To: finance@").unwrap(), &["Subject: GPU bill", "secret", "Total: 16.00 for 8.00"]);
    says(&to("To: finance@").unwrap(), &["Did you mean \"secret\"?"]);
    assert_eq!(to("To: misspelt@"), None);
    let statement = to("To: pi@").unwrap();
    says(&statement, &["Subject: GPU statement for vision", "Total: 6.00", ".html", ".csv"]);
    assert!(!statement.contains("secret"), "{statement}");
    assert!(next_month(&database) >= Some(this_month));
    daemon.stop(Signal::SIGTERM);

    // Without recipients the schedule is forgotten, so that no backlog is mailed later.
    let settings = fs::read_to_string(node.path("sgpu.toml")).unwrap();
    fs::write(node.path("sgpu.toml"), settings.replace(RECIPIENTS, "")).unwrap();
    let _daemon = node.start();
    wait_until("the end of the schedule", || next_month(&database).is_none());
    assert_eq!(of_last_month().len(), 2);
}

#[cfg(feature = "rig")]
#[test]
fn a_private_bill_has_only_what_the_caller_may_see_and_says_so() {
    use serde_json::json;

    use crate::flood::{BOB, as_bob};

    let access = format!("[access]\ncoordinators.speech = ['{BOB}']");
    let node = Node::new("gpu 0-1", &format!("private_data = true\n{RATE}\n{access}"));
    let _daemon = node.start();
    succeed(node.hook_command("prolog", 2, "1").env("SLURM_JOB_ACCOUNT", "speech"));
    node.hold(1, "0", 1.0);
    let dump = "JobID|User|Account|Start|End|AllocTRES
3|cy|vision|2025-03-01T00:00:00|2025-03-01T03:00:00|gres/gpu=1\n";
    fs::write(node.path("dump"), dump).unwrap();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));

    let question = ["bill", "--since", "2025-01-01", "--items", "--json"];
    assert_eq!(
        each(&node.sgpu(&question).json()["accounts"], "account"),
        json!(["speech", "vision"])
    );
    let ran = as_bob(&node, &question);
    assert!(!ran.out.contains("vision"), "{}", ran.out);
    let bill = ran.json();
    assert_eq!(each(&bill["accounts"], "account"), json!(["speech"]));
    assert_eq!(bill["items"][0]["job_id"], "2");
    says(&bill["warnings"].to_string(), &["only your own jobs"]);
}
