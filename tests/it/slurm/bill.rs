//! A bill against Slurm's own accounting.

use std::collections::BTreeMap;
use std::fs;

use rusqlite::{Connection, OptionalExtension};

use super::rig::Rig;
use crate::support::*;

/// The GPU-seconds of each account, as `sreport` has them.
fn sreport(rig: &Rig) -> BTreeMap<String, f64> {
    // sreport shows nothing of an hour until half of it has passed, so the records are moved back.
    let sql = "UPDATE rig_event_table SET time_start = time_start - 7200; \
        UPDATE rig_job_table SET time_submit = time_submit - 7200, \
        time_eligible = time_eligible - 7200, time_start = time_start - 7200, \
        time_end = time_end - 7200";
    let socket = format!("--socket={}", rig.path("rig/db/socket").display());
    let client = ["mariadb", "--no-defaults", &socket, "slurm_acct_db", "--execute", sql];
    succeed(&mut rig.command("head", "root", &client));
    // It reads sums of whole hours, which slurmdbd makes on request.
    rig.slurm("sacctmgr -i rollup now-4hours now");
    let report = rig.slurm(
        "sreport -nP -t seconds -T gres/gpu cluster AccountUtilizationByUser start=now-4hours \
         end=now format=Account,Login,Used",
    );
    let mut seconds = BTreeMap::new();
    for row in report.lines() {
        // The other rows are the accounts' own totals.
        if let [account, "alice" | "bob", used] = row.split('|').collect::<Vec<_>>()[..] {
            seconds.insert(account.trim().to_owned(), used.parse().unwrap());
        }
    }
    seconds
}

#[test]
fn billed_gpu_hours_agree_with_sreport() {
    let rig = Rig::up(&[("RIG_DBD", "1")]);
    // At this rate a GPU-second costs 1.
    rig.configure("dgx1", "billing.rates = [{ type = 'h100', per_gpu_hour = 3600 }]");
    let _daemon = rig.daemon("dgx1");
    let single = rig.submit("alice", "-w dgx1 --gpus=3", "sleep 8");
    let array = rig.submit("bob", "-w dgx1 --gres=gpu:h100:2 --array=1-2", "sleep 8");
    rig.ended("dgx1", &single);
    rig.ended_runs("dgx1", &array, 2);
    wait_until("slurmdbd", || rig.slurm("sacct -aXnP -o State").matches("COMPLETED").count() == 3);

    let theirs = sreport(&rig);
    let bill = rig.sgpu("dgx1", "root", "bill --since yesterday --items --json").json();
    assert_eq!(each(&bill["accounts"], "account"), serde_json::json!(["speech", "vision"]));
    for (account, gpus) in bill["accounts"].as_array().unwrap().iter().zip([4.0, 3.0]) {
        let seconds = theirs[account["account"].as_str().unwrap()];
        assert!(seconds >= 7.0 * gpus, "{theirs:?}");
        // docs/numbers.md allows 2 s for each GPU.
        near(&account["gpu_hours"], seconds / 3600.0, 2.0 * gpus / 3600.0);
        near(&account["cost"], number(&account["gpu_hours"]) * 3600.0, 0.02);
    }
    let traced = bill["items"].as_array().unwrap().iter().map(|item| number(&item["gpu_hours"]));
    near(&bill["total"]["gpu_hours"], traced.sum(), 1e-5);
}

#[test]
fn a_mailed_bill_names_the_nodes_that_have_never_reported() {
    let rig = Rig::up(&[]);
    rig.configure(
        "head",
        "billing.mail_to = 'finance@lab.test'\nmail.sendmail = '/bin/false'\n\
         report.schedule = 'never'\n[collector]\nurl = 'http://head:9410'\nlisten = 'head:9410'",
    );
    let collector = Service::start(
        &mut rig.command("head", "root", &["sgpu", "collector"]),
        rig.path("collector.log"),
    );
    wait_until("the collector", || collector.log().contains("answering at"));
    let dump = "JobID|User|Account|Start|End|AllocTRES
1|bob|speech|2026-03-01T00:00:00|2026-04-01T00:00:00|gres/gpu=1\n";
    fs::write(rig.path("dump"), dump).unwrap();
    rig.sgpu("head", "root", "import sacct dump").ok();

    // The service seems to have been down since before the end of that month.
    let store = Connection::open(rig.run_file("head", "sgpu-state/collector.db")).unwrap();
    let sql = "UPDATE setting SET value = '2026-03-01' WHERE name = 'next_statement_month'";
    wait_until("the schedule", || store.execute(sql, []).unwrap() == 1);
    let email: Vec<u8> = wait_for("the email", || {
        let sql = "SELECT content FROM outbox ORDER BY id LIMIT 1";
        store.query_row(sql, [], |row| row.get(0)).optional().unwrap()
    });
    let text = String::from_utf8_lossy(&email).replace("=\r\n", "");
    says(&text, &["This bill is incomplete: no daemon has ever reported for dgx[1-2]"]);
}
