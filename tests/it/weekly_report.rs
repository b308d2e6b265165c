//! The default report: what it recommends, what it says things cost, and who is sent it.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::daemon::mail::{DAILY, emails, miss_a_report, node_with_sendmail};
use crate::import::js1;
use crate::support::*;

const HEADER: &str = "JobID|JobName|User|Account|State|Start|End|NodeList|AllocTRES|AdminComment\n";
/// Monday, 2026-03-02, in UTC.
const MONDAY: i64 = 1_772_409_600;
const DAY: i64 = 86_400;

struct Job<'a> {
    user: &'a str,
    account: &'a str,
    gpu_type: &'a str,
    start: i64,
    hours: i64,
    percent: u32,
}

const JOB: Job =
    Job { user: "ann", account: "vision", gpu_type: "a100", start: MONDAY, hours: 10, percent: 90 };

/// Each job has two GPUs.
fn dump(jobs: &[Job]) -> String {
    let mut dump = HEADER.to_owned();
    for (Job { user, account, gpu_type, start, hours, percent }, id) in jobs.iter().zip(1..) {
        let node = format!("n{}", id % 128);
        let summary =
            js1(json!({"nodes": {&node: {"gpu_utilization": {"0": percent, "1": percent}}}}));
        let end = start + 3600 * hours;
        writeln!(
            dump,
            "{id}|<b>job{id}|{user}|{account}|COMPLETED|{start}|{end}|{node}|gres/gpu:{gpu_type}=2|{summary}"
        )
        .unwrap();
    }
    dump
}

/// A host with the jobs in a file whose name needs quotes.
struct Site(Node);

impl Site {
    fn new(jobs: &[Job], settings: &str) -> Self {
        let site = Self(Node::new("", settings));
        fs::write(site.0.path("dump"), dump(jobs)).unwrap();
        site.sgpu(&["import", "sacct", site.0.path("dump").to_str().unwrap()]).ok();
        site
    }

    fn sgpu(&self, arguments: &[&str]) -> Ran {
        run(self.0.command(arguments).arg("--db").arg(self.0.path("last year's.db")))
    }

    fn paste(&self, line: &Value) -> String {
        let sgpu = self.0.command(&[]);
        let variables = sgpu.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let script = format!("sgpu() {{ \"$0\" \"$@\"; }}; {}", line.as_str().unwrap());
        succeed(Command::new("/bin/bash").env_clear().envs(variables).args(["-c", &script, &SGPU]))
    }
}

#[test]
fn the_report_on_1024_gpus_and_500_users_is_short_and_its_json_is_whole() {
    let names: Vec<String> = (0..500).map(|number| format!("u{number}")).collect();
    let job = |week: i64, slot: usize| Job {
        user: &names[slot % 500],
        account: &names[slot % 60],
        start: MONDAY - 7 * DAY * week,
        hours: if slot == 444 { 100 } else { 168 },
        percent: if slot == 444 { 1 } else { 75 + 5 * week as u32 },
        ..JOB
    };
    let jobs: Vec<Job> =
        (0..4).flat_map(|week| (0..512).map(move |slot| job(week, slot))).collect();
    let site = Site::new(&jobs, "[report]\ncost_per_gpu_hour = 2\ncurrency = 'EUR'");

    // The file ends long before last week, so its own last week is shown.
    let ran = site.sgpu(&["report"]).ok();
    says(&ran.err, &["last week of its records"]);
    let lines: Vec<&str> = ran.out.lines().collect();
    assert!(lines.len() <= 80, "{}", ran.out);
    says(
        &lines[..25].join("\n"),
        &[
            "from 2026-03-02 00:00 to 2026-03-09 00:00",
            "2026-02-09",
            "Ask u444 about idle GPUs: 198 GPU-hours, 396 EUR",
        ],
    );
    says(&ran.out, &["(495 more)", "(55 more)"]);
    says(&site.sgpu(&["report", "--full"]).ok().out, &["\nu499 ", "By node"]);
    let report = site.sgpu(&["report", "--json"]).json();
    assert_eq!(report["groups"].as_array().unwrap().len(), 500);
    assert_eq!(report["periods"].as_array().unwrap().len(), 4);

    let empty = site.sgpu(&["report", "--week", "2026-W20"]).ok().out;
    says(&empty, &["from 2026-05-11 00:00 to 2026-05-18 00:00", "no records for this period"]);
    assert!(!empty.contains("0h") && !empty.contains("EUR"), "{empty}");
}

#[test]
fn each_command_can_be_pasted_whatever_the_names_are() {
    let users = ["o'neil $(echo x)", "-dash", "{a;b}~!*"];
    let jobs = users.map(|user| Job { user, account: "a b", percent: 10, ..JOB });
    let site = Site::new(&jobs, "");
    let report = site.sgpu(&["report", "-A", "a b", "-S", "2026-03-02T01:00:30", "--json"]).json();
    let recommendations = report["recommendations"].as_array().unwrap();
    assert_eq!(recommendations.len(), users.len());
    for advice in recommendations {
        let command = json!(format!("{} --json", advice["command"].as_str().unwrap()));
        let evidence: Value = serde_json::from_str(&site.paste(&command)).unwrap();
        assert_eq!(each(&evidence["groups"], "user"), json!([advice["subject"]]));
        assert_eq!(evidence["total"]["idle_gpu_seconds"], advice["gpu_seconds"]);

        let job = &evidence["recommendations"][0];
        says(&site.paste(&job["command"]), &[advice["subject"].as_str().unwrap(), "10% utilized"]);
    }

    let site = Site::new(&[Job { percent: 50, ..JOB }], "");
    let report = site.sgpu(&["report", "-u", "ann", "--json"]).json();
    says(&site.paste(&report["recommendations"][0]["command"]), &["IDLE", "<b>job1", "10.0h"]);
    let text = site.sgpu(&["report"]).ok().out;
    let demand = text.lines().find(|line| line.contains("sgpu demand"));
    says(&site.paste(&json!(demand)), &["a100"]);
}

#[test]
fn costs_follow_the_rates_and_every_table_adds_up_to_the_total() {
    let rates = "billing.rates = [
        { type = 'a100', per_gpu_hour = 1 },
        { type = 'h100', per_gpu_hour = 2 },
        { type = 'h100', from = '2026-03-04', per_gpu_hour = 3 },
        { account = 'teaching', per_gpu_hour = 0.5 },
    ]";
    let jobs = [
        Job { gpu_type: "h100", start: MONDAY + DAY, hours: 48, percent: 50, ..JOB },
        Job { user: "bo", ..JOB },
        Job { user: "bo", account: "teaching", gpu_type: "h100", ..JOB },
        Job { user: "cy", gpu_type: "v100", ..JOB },
        Job { start: MONDAY - DAY, ..JOB },
    ];
    let site = Site::new(&jobs, rates);
    let report = site.sgpu(&["report", "--week", "2026-W10", "--json"]).json();
    let total = 48.0 * 2.0 + 48.0 * 3.0 + 20.0 + 20.0 * 0.5;
    near(&report["total"]["cost"], total, 1e-6);
    let bill = site.sgpu(&["bill", "-S", "2026-03-02", "-E", "2026-03-09", "--json"]).json();
    near(&bill["total"]["cost"], total, 1e-6);
    assert_eq!(report["total"]["unpriced_gpu_seconds"], 20 * 3600);
    assert_eq!(report["before"]["total"]["cost"], 20);
    assert_eq!(each(&report["groups"], "cost"), json!([240, 30, null]));
    for table in ["by_account", "by_partition", "by_model"] {
        let rows = report[table].as_array().unwrap().iter();
        near(&json!(rows.filter_map(|row| row["cost"].as_f64()).sum::<f64>()), total, 1e-6);
    }
    assert_eq!(each(&report["recommendations"], "cost"), json!([120]));
    let text = site.sgpu(&["report", "--week", "2026-W10"]).ok().out.replace('\n', " ");
    says(&text, &["at least 270.00", "leaves out 20.0 GPU-hours"]);
}

#[test]
fn an_account_has_0_in_a_week_that_it_sat_out_and_no_figure_in_a_week_without_records() {
    let weeks_ago = |weeks: i64| Job { start: MONDAY - 7 * DAY * weeks, ..JOB };
    let site = Site::new(&[JOB, Job { account: "other", ..weeks_ago(2) }, weeks_ago(3)], "");
    let report = |week| site.sgpu(&["report", "-A", "vision", "--week", week, "--json"]).json();

    let after_the_gap = report("2026-W10");
    assert_eq!(each(&after_the_gap["periods"], "gpu_seconds"), json!([72_000, 0, 72_000]));
    assert_eq!(after_the_gap["changes"], Value::Null);
    assert_eq!(report("2026-W09")["has_records"], false);
    assert_eq!(report("2026-W08")["has_records"], true);
}

#[test]
fn a_leader_is_sent_only_their_account_and_a_user_only_something_to_act_on() {
    for (mail_users, expected) in [
        (false, &["admin@lab.test", "pi@lab.test"][..]),
        (true, &["admin@lab.test", "ann@lab.test", "pi@lab.test"]),
    ] {
        let node = node_with_sendmail(&format!(
            "domain = 'lab.test'\n{DAILY}\naccounts.vision = 'pi@lab.test'\nmail_users = {mail_users}"
        ));
        let first_day = now() as i64 / DAY;
        miss_a_report(&node);
        // The day may end meanwhile, so each day that can be reported has the same jobs.
        let today = now() as i64 / DAY * DAY;
        let of_day = |start| {
            [
                Job { start, hours: 20, percent: 0, ..JOB },
                Job { start, user: "busy-member", ..JOB },
                Job { start, user: "stranger", account: "other", ..JOB },
            ]
        };
        let days = [today - 2 * DAY, today - DAY, today];
        let has_ended = |job: &Job| job.start + 3600 * job.hours <= now() as i64;
        let jobs: Vec<Job> = days.into_iter().flat_map(of_day).filter(has_ended).collect();
        fs::write(node.path("dump"), dump(&jobs)).unwrap();
        let mut import = node.command(&["import", "sacct", "--db"]);
        succeed(import.arg(node.path("state/sgpu.db")).arg(node.path("dump")));

        let _daemon = node.start();
        let database = rusqlite::Connection::open(node.path("state/sgpu.db")).unwrap();
        wait_until("the emails", || {
            let sql = "SELECT COUNT(*) > 0 AND COUNT(*) = COUNT(sent_ms) FROM outbox";
            database.query_row(sql, [], |row| row.get(0)).unwrap()
        });
        let all = emails(&node);
        let sent: std::collections::BTreeMap<&str, &str> =
            all.split("\r\nTo: ").skip(1).filter_map(|email| email.split_once("\r\n")).collect();
        assert_eq!(sent.keys().copied().collect::<Vec<&str>>(), expected);
        if now() as i64 / DAY == first_day {
            assert_eq!(all.matches("\r\nTo: ").count(), expected.len(), "each gets one email");
        }
        says(sent["admin@lab.test"], &["multipart/alternative", "Ask ann", "stranger"]);
        says(sent["pi@lab.test"], &["Ask ann", "busy-member", "&#60;b&#62;job"]);
        assert!(!sent["pi@lab.test"].contains("stranger"));
        if let Some(own) = sent.get("ann@lab.test") {
            says(own, &["Subject: GPU time of ann", "Look at idle job", "sgpu job "]);
            assert!(!own.contains("busy-member") && !own.contains("stranger"), "{own}");
        }
    }
}
