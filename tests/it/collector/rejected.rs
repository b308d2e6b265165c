//! `sgpu admin rejected`, beside a collector that runs.

use super::*;

/// `run_sql` changes the collector's store from outside. `refuse` makes it refuse the rows of the
/// ledger, and `accept` undoes that.
fn list_retry_and_delete(head: &Head, run_sql: impl Fn(&str), refuse: &str, accept: &str) {
    let rejected = |words: &[&str]| head.host.sgpu(&[&["admin", "rejected"], words].concat());
    let ids = || each(&rejected(&["--json"]).json()["rejected"], "id");
    says(&rejected(&[]).ok().out, &["No rows are set aside."]);

    run_sql(refuse);
    let node = head.node("n1");
    let daemon = node.start();
    node.hook("prolog", 1, "0");
    wait_until("some time", || {
        node.own(&["job", "1"])["runs"][0]["gpu_seconds"].as_f64() > Some(1.0)
    });
    node.hook("epilog", 1, "0");
    head.host.run_when(1, "its end", |run| run["end"].is_string());
    daemon.stop(Signal::SIGTERM);

    let totals = || head.host.sgpu(&["report", "--since", "yesterday", "--json"]);
    says(&totals().err, &["set aside", "sgpu admin rejected"]);
    assert_eq!(number(&totals().json()["total"]["gpu_seconds"]), 0.0);
    let bill = head.host.sgpu(&["bill", "--since", "yesterday"]).ok();
    says(&bill.out, &["This bill is incomplete: the collector has set aside"]);
    assert_eq!(bill.err.matches("set aside").count(), 1, "{}", bill.err);
    says(&head.host.sgpu(&["doctor"]).out, &["FAULT collector", "sgpu admin rejected"]);
    says(&rejected(&[]).ok().out, &["REASON", "n1", "quarter"]);
    says(&rejected(&["--csv"]).ok().out, &["id,time,cluster,node,kind,raw_id,reason\n", "closed"]);
    rejected(&["retry", "--all"]).fails(1, &["could not be stored"]);
    says(&rejected(&["--csv"]).ok().out, &["closed"]);

    run_sql(accept);
    says(&rejected(&["retry", "--all"]).ok().out, &["is stored"]);
    assert_eq!(ids(), json!([]));
    assert_eq!(
        totals().json()["total"]["gpu_seconds"],
        node.own(&["job", "1"])["runs"][0]["gpu_seconds"]
    );
    assert!(!totals().err.contains("set aside"));

    run_sql(
        "INSERT INTO rejected (id, stream, seen_ms, reason, content) \
         VALUES (901, 1, 0, '=1+1\u{1b}[31m', '{}'), (902, 1, 0, 'x', '['), (903, 1, 0, 'x', '')",
    );
    assert!(!rejected(&[]).ok().out.contains('\u{1b}'));
    rejected(&["delete"]).fails(2, &["--all"]);
    rejected(&["delete", "901", "--all"]).fails(2, &["cannot be used with"]);
    rejected(&["delete", "901", "77"]).fails(1, &["77", "nothing was changed"]);
    rejected(&["delete", "902"]).ok();
    assert_eq!(ids(), json!([901, 903]));
    says(&rejected(&["delete", "--all"]).ok().out, &["Deleted 2 rows."]);

    let _daemon = node.start();
    node.hold(2, "0", 1.0);
    head.agrees_with(&[&node], 2);
    node.sgpu(&["admin", "rejected"]).fails(1, &["collector's host"]);
}

#[test]
fn on_sqlite() {
    let (head, _collector) = Head::start("");
    let run_sql = |sql: &str| {
        let store = rusqlite::Connection::open(head.host.path("state/collector.db")).unwrap();
        store.execute_batch(sql).unwrap();
    };
    let refuse =
        "CREATE TRIGGER closed BEFORE INSERT ON usage BEGIN SELECT RAISE(ABORT, 'closed'); END";
    list_retry_and_delete(&head, run_sql, refuse, "DROP TRIGGER closed");
}

#[cfg(feature = "rig")]
#[test]
fn on_postgresql() {
    let server = Postgres::up(&[]);
    let (head, _collector) = Head::start(&format!("database = {:?}", server.url()));
    let run_sql = |sql: &str| {
        succeed(std::process::Command::new("psql").args([&server.url(), "--command", sql]));
    };
    let refuse = "ALTER TABLE usage ADD CONSTRAINT closed CHECK (false)";
    list_retry_and_delete(&head, run_sql, refuse, "ALTER TABLE usage DROP CONSTRAINT closed");
}
