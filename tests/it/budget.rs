//! `sgpu budget` and `--sub-accounts`, on imported runs.

use std::fs;

use nix::sys::signal::Signal;
use rusqlite::Connection;
use serde_json::json;

use crate::daemon::mail::{emails, node_with_sendmail};
use crate::support::*;

/// On `lab`, `faces` is under `vision`, which is under `science`. On `far`, `faces` is not. Job 1
/// has 48 GPU-hours in February and 240 in March. The records end on 11 March.
const DUMP: &str = "JobID|Cluster|User|Account|Start|End|AllocTRES
1|lab|ann|vision|2026-02-27T00:00:00|2026-03-11T00:00:00|gres/gpu=1
2|lab|bo|faces|2026-03-02T00:00:00|2026-03-02T10:00:00|gres/gpu=2
3|far|bo|faces|2026-03-03T00:00:00|2026-03-03T07:00:00|gres/gpu=1
4|lab|cy|speech|2026-03-04T22:00:00|2026-03-05T03:00:00|gres/gpu=1
";
const TREE: &str = "INSERT INTO account_parent VALUES ('lab', 'science', 'root'), \
    ('lab', 'vision', 'science'), ('lab', 'faces', 'vision'), ('far', 'faces', 'root')";

fn budget(account: &str, gpu_hours: u32, from: &str, until: &str) -> String {
    format!(
        "[[billing.budgets]]\naccount = '{account}'\ngpu_hours = {gpu_hours}\n\
         from = '{from}'\nuntil = '{until}'\n"
    )
}

fn imported(budgets: &[String]) -> impl Fn(&str) -> Ran + use<> {
    let node = Node::new("", &budgets.concat());
    fs::write(node.path("dump"), DUMP).unwrap();
    succeed(node.command(&["import", "sacct", "--db"]).arg(node.path("db")).arg(node.path("dump")));
    Connection::open(node.path("db")).unwrap().execute_batch(TREE).unwrap();
    move |arguments: &str| {
        let words: Vec<&str> = arguments.split(' ').collect();
        run(node.command(&words).arg("--db").arg(node.path("db")))
    }
}

#[test]
fn a_budget_covers_the_sub_accounts_of_each_cluster_within_its_period() {
    let sgpu = imported(&[
        budget("speech", 4, "2026-03-01", "2026-04-01"),
        budget("science", 325, "2026-03-01", "2026-04-01"),
        budget("faces", 1000, "2026-03-01", "2026-03-03"),
        budget("faces", 1000, "2026-03-03", "2026-04-01"),
    ]);
    let ran = sgpu("budget --json");
    assert_eq!(ran.err, "");
    let budgets = &ran.json()["budgets"];
    assert_eq!(each(budgets, "account"), json!(["faces", "faces", "science", "speech"]));
    assert_eq!(each(budgets, "used_gpu_hours"), json!([20, 7, 260, 5]));
    assert_eq!(each(budgets, "left_gpu_hours"), json!([980, 993, 65, -1]));
    assert_eq!(each(budgets, "state"), json!(["ended", "on_track", "running_out", "used_up"]));
    // At 260 GPU-hours in 10 days, 65 last two and a half days.
    assert_eq!(each(budgets, "runs_out"), json!([null, null, "2026-03-13", "2026-03-05"]));

    let earlier = sgpu("budget -A science --sub-accounts -S 2026-03-03 -E 2026-03-04 --json");
    assert_eq!(each(&earlier.json()["budgets"], "used_gpu_hours"), json!([7, 92]));
    says(&sgpu("budget --csv").ok().out, &["speech,2026-03-01,2026-04-01,4,5,-1,2026-03-05,"]);
    says(&sgpu("budget").ok().out, &["as of 2026-03-11 00:00", "RUNS-OUT", "260.00"]);

    for (flags, jobs) in [("", json!(["1"])), (" -M lab --sub-accounts", json!(["2", "1"]))] {
        let history = sgpu(&format!("history -S 2026-01-01 --json -A vision{flags}")).json();
        assert_eq!(each(&history["jobs"], "job_id"), jobs);
    }
}

#[test]
fn an_unknown_account_and_missing_records_are_reported_and_not_shown_as_zero() {
    let sgpu = imported(&[
        budget("sceince", 10, "2026-03-01", "2026-04-01"),
        budget("speech", 10, "2025-01-01", "2026-01-01"),
        budget("vision", 1000, "2026-01-01", "2027-01-01"),
    ]);
    let ran = sgpu("budget --json");
    says(&ran.err, &["\"sceince\"", "Did you mean", "begin at 2026-02-27", "of speech, vision"]);
    let budgets = &ran.json()["budgets"];
    assert_eq!(each(budgets, "used_gpu_hours"), json!([null, null, 308]));
    assert_eq!(each(budgets, "counted_from"), json!([null, null, "2026-02-27T00:00:00+00:00"]));
    says(&sgpu("budget -A visoin").ok().err, &["\"visoin\" has no budget", "vision"]);
}

#[test]
fn owners_are_emailed_once_for_the_highest_threshold_even_across_a_restart() {
    let entry = |account: &str, gpu_hours| budget(account, gpu_hours, "2026-03-01", "9000-01-01");
    let node = node_with_sendmail("[report]\nschedule = 'never'\naccounts.vision = 'pi@lab.test'");
    let add_settings = |text: String| {
        let settings = fs::read_to_string(node.path("sgpu.toml")).unwrap();
        fs::write(node.path("sgpu.toml"), settings + &text).unwrap();
    };
    fs::write(node.path("dump"), DUMP).unwrap();
    let daemon = node.start();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));
    daemon.stop(Signal::SIGTERM);

    add_settings(entry("vision", 250) + &entry("faces", 1000));
    let daemon = node.start();
    let store = Connection::open(node.path("state/sgpu.db")).unwrap();
    let sent = || {
        let sql = "SELECT COUNT(sent_ms) FROM outbox";
        store.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap()
    };
    wait_until("the email", || sent() == 1);
    says(&emails(&node), &["To: pi@lab.test", "has used 90% of its GPU budget", "240.00"]);
    assert!(!daemon.log().contains("slurmdbd"), "{}", daemon.log());
    daemon.stop(Signal::SIGTERM);

    // The email about a second budget shows that the check after the restart is over.
    add_settings(entry("speech", 5) + "mail_to = 'other@lab.test'");
    let _daemon = node.start();
    wait_until("the second email", || sent() >= 2);
    says(&emails(&node), &["To: other@lab.test", "It ran out on 2026-03-05."]);
    let queued = store.query_row("SELECT COUNT(*) FROM outbox", [], |row| row.get::<_, i64>(0));
    assert_eq!(queued.unwrap(), 2);
    says(&node.sgpu(&["budget"]).ok().err, &["no records from 2026-03-11 to"]);
}

#[test]
fn one_node_of_a_cluster_does_not_show_its_part_as_the_whole() {
    let node = Node::new("gpu 0", "");
    node.start().stop(Signal::SIGTERM);
    node.configure("[collector]\nurl = 'http://head.invalid:9410'");
    let ran = run(node.command(&["budget", "--db"]).arg(node.path("state/sgpu.db")));
    ran.fails(1, &["only a part of each account's use"]);
}
