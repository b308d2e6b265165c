//! A bill for a time from which a node's records are missing.

use std::fs;

use nix::sys::signal::Signal;

use super::Head;
use crate::support::*;

#[test]
fn every_format_of_an_incomplete_bill_says_so_at_the_top() {
    let (head, _collector) = Head::start("");
    let node = head.node("n1");
    let daemon = node.start();
    node.hold(1, "0", 1.0);
    daemon.stop(Signal::SIGKILL);
    let bill = |flags: &[&str]| {
        head.host.sgpu(&[&["bill", "--since", "yesterday"], flags].concat()).ok().out
    };
    wait_until("the silence", || bill(&[]).contains("incomplete"));

    let warning = "This bill is incomplete: records from n1";
    let formats: [&[&str]; 7] = [
        &[],
        &["--statements"],
        &["--json"],
        &["--csv"],
        &["-P"],
        &["--csv", "--items"],
        &["--csv", "--account", "without_usage"],
    ];
    for flags in formats {
        says(&bill(flags).lines().take(4).collect::<String>(), &[warning]);
    }
    bill(&["--html", head.host.path("page").to_str().unwrap()]);
    let page = fs::read_to_string(head.host.path("page")).unwrap();
    says(page.split("<table>").next().unwrap(), &["(incomplete)</h1>", warning]);

    let earlier = head.host.sgpu(&["bill", "--month", "2025-01", "--json"]).json();
    assert_eq!(earlier["incomplete"], false);

    // The warning of rows that are set aside is the bill's own, so it also comes from a file.
    let file = head.host.path("state/collector.db");
    let sql = "INSERT INTO rejected (stream, seen_ms, reason, content) VALUES (1, 0, 'x', '')";
    rusqlite::Connection::open(&file).unwrap().execute(sql, []).unwrap();
    let ran = run(head.host.command(&["bill", "--month", "2025-01", "--db"]).arg(file));
    says(&ran.ok().out, &["This bill is incomplete: the collector has set aside 1"]);
}
