//! `sgpu bill` on imported runs, whose cost can be worked out by hand.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const RATES: &str = "timezone = 'Europe/Oslo'
    billing.currency = 'EUR'
    billing.rates = [
        { type = 'a100', per_gpu_hour = 1.005 },
        { type = 'h100', per_gpu_hour = 2 },
        { type = 'h100', from = '2025-11-15', per_gpu_hour = 2.50 },
        { partition = 'low', qos = 'scavenger', per_gpu_hour = 0.10 },
        { account = 'teaching', per_gpu_hour = 0 },
    ]";

/// Job 1 spans the end of October, and job 2 the change of price. Job 7 spans the night in which
/// the clocks go back.
const DUMP: &str = "JobID|JobName|User|Account|Partition|QOS|Start|End|NodeList|AllocTRES
1|a|ann|vision|main|normal|2025-10-31T23:00:00|2025-11-01T01:00:00|a|gres/gpu=1,gres/gpu:a100=1
2|b|ann|vision|main|normal|2025-11-14T22:00:00|2025-11-15T03:00:00|h|gres/gpu=2,gres/gpu:h100=2
3|c|bo|vision|main|normal|2025-11-20T10:00:00|2025-11-20T10:20:00|h|gres/gpu=1,gres/gpu:h100=1
4|<i>|bo|=1+1<b>|low|scavenger|2025-11-20T00:00:00|2025-11-20T10:00:00|h|gres/gpu=1,gres/gpu:h100=1
5|e|cy|teaching|main|normal|2025-11-21T00:00:00|2025-11-21T04:00:00|h|gres/gpu=1,gres/gpu:h100=1
6|f|ann|vision|main|normal|2025-11-22T00:00:00|2025-11-22T07:00:00|v|gres/gpu=1,gres/gpu:v100=1
7|g|ann|vision|main|normal|2025-10-26T01:00:00|2025-10-26T04:00:00|h|gres/gpu=1,gres/gpu:h100=1
8|h|ann|vision|main|normal|2025-12-31T23:00:00|2026-01-01T01:00:00|a|gres/gpu=1,gres/gpu:a100=1
";

fn site(settings: &str) -> Node {
    let node = Node::new("", settings);
    fs::write(node.path("dump"), DUMP).unwrap();
    succeed(node.command(&["import", "sacct", "--db"]).arg(node.path("db")).arg(node.path("dump")));
    node
}

fn bill(node: &Node, flags: &str) -> Ran {
    run(node.command(&["bill", "--db"]).arg(node.path("db")).args(flags.split(' ')))
}

fn fields(rows: &Value, keys: &str) -> Value {
    let of_row = |row: &Value| keys.split(' ').map(|key| row[key].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(of_row).collect()
}

#[test]
fn each_line_has_its_rate_and_usage_without_one_is_unpriced() {
    let node = site(RATES);
    let ran = bill(&node, "--month 2025-11 --items --json");
    says(&ran.err, &["No rate covers 7.00 GPU-hours"]);
    assert_eq!(ran.err.lines().count(), 1, "{}", ran.err);
    let november = ran.json();
    assert_eq!(
        fields(&november["lines"], "account type gpu_hours per_gpu_hour cost"),
        json!([
            ["=1+1<b>", "h100", 10, 0.1, 1],
            ["teaching", "h100", 4, 0, 0],
            ["vision", "a100", 1, 1.005, 1.01],
            ["vision", "h100", 4, 2, 8],
            ["vision", "h100", 6.333333, 2.5, 15.83],
            ["vision", "v100", 7, null, null],
        ])
    );
    assert_eq!(
        november["total"],
        json!({"gpu_hours": 32.333333, "cost": 25.84, "unpriced_gpu_hours": 7})
    );
    assert_eq!(
        [&november["from"], &november["lines"][4]["from"], &november["to"], &november["currency"]],
        [
            "2025-11-01T00:00:00+01:00",
            "2025-11-15T00:00:00+01:00",
            "2025-12-01T00:00:00+01:00",
            "EUR"
        ]
    );
    assert_eq!(
        fields(&november["items"], "line job_id gpu_seconds cost"),
        json!([
            [1, "4", 36_000, 1],
            [2, "5", 14_400, 0],
            [3, "1", 3600, 1.01],
            [4, "2", 14_400, 8],
            [5, "2", 21_600, 15],
            [5, "3", 1200, 0.83],
            [6, "6", 25_200, null],
        ])
    );
    says(
        &bill(&node, "--month 2025-11").ok().out,
        &["2025-11-01 to 14", "Total: 25.84 EUR for 25.33 GPU-hours, and 7.00 GPU-hours unpriced"],
    );

    node.configure("");
    let ran = bill(&node, "--month 2025-11 --json");
    says(&ran.err, &["have no rates", "[[billing.rates]]"]);
    assert_eq!(ran.json()["total"]["cost"], Value::Null);
}

#[test]
fn three_months_add_up_to_their_quarter() {
    let node = site(RATES);
    let cost = |flags: &str| bill(&node, &format!("{flags} --json")).json()["total"]["cost"].take();
    let months = ["10", "11", "12"].map(|month| cost(&format!("--month 2025-{month}")));
    assert_eq!(months, [9.01, 25.84, 1.01]);
    // The three hours on the A100 would cost a cent less if they were rounded together.
    assert_eq!(cost("-S 2025-10-01 -E 2026-01-01"), 35.86);
}

#[test]
fn a_statement_has_one_account_and_names_stay_text() {
    let node = site(&format!("{RATES}\nbilling.issuer = \"R&D\\nOslo\""));
    let csv = bill(&node, "--month 2025-11 --csv").ok().out;
    says(&csv, &["\n'=1+1<b>,h100,10,0.10,1.00,EUR,priced,", "\nvision,v100,7,,,EUR,unpriced,"]);

    let text = bill(&node, "--month 2025-11 --statements").ok().out;
    let sheets: Vec<&str> = text.split('\x0c').collect();
    assert_eq!(sheets.len(), 3);
    says(sheets[2], &["GPU statement for vision, November 2025", "Oslo", "Total: 24.84 EUR"]);
    assert!(!sheets[1].contains("vision") && !sheets[1].contains("unpriced"), "{text}");

    bill(&node, &format!("--month 2025-11 --items --html {}", node.path("page").display())).ok();
    let page = fs::read_to_string(node.path("page")).unwrap();
    assert_eq!(page.matches("<section>").count(), 4);
    assert!(!page.contains("<b>") && !page.contains("<i>") && !page.contains("R&D"), "{page}");
}

#[test]
fn rolling_up_changes_who_pays_and_no_amount() {
    let node = site(RATES);
    says(&bill(&node, "--month 2025-11 --roll-up").ok().err, &["which accounts are under which"]);
    let database = rusqlite::Connection::open(node.path("db")).unwrap();
    for link in [["vision", "science"], ["teaching", "science"], ["science", "root"]] {
        let sql = "INSERT INTO account_parent (cluster, account, parent) \
            SELECT MIN(cluster), ?, ? FROM run";
        database.execute(sql, link).unwrap();
    }
    let rolled = bill(&node, "--month 2025-11 --roll-up --json").json();
    assert_eq!(
        fields(&rolled["accounts"], "account cost"),
        json!([["=1+1<b>", 1], ["science", 24.84]])
    );
    assert_eq!(
        [&rolled["lines"][1]["job_account"], &rolled["lines"][1]["cost"]],
        [&json!("teaching"), &json!(0)]
    );

    let part = bill(&node, "--month 2025-11 --roll-up -A teaching --statements").ok();
    says(&part.out, &["GPU statement for science", "covers only these accounts: teaching"]);
    says(&part.err, &["add --sub-accounts"]);

    node.configure(
        "billing.rates = [{ account = ['science', 'vision'], per_gpu_hour = 0 }]
        billing.accounts.science = 'dean@lab.test'",
    );
    let warnings = bill(&node, "--month 2025-11").ok().err;
    says(&warnings, &["does not reach sub-accounts", "set `roll_up`"]);
    assert!(!warnings.contains("vision"), "{warnings}");
}

#[test]
fn a_bill_without_a_heading_or_a_row_still_says_what_limits_it() {
    let node = site(RATES);
    says(&bill(&node, "--month 2026-02 --csv").ok().err, &["The records end before this period"]);
    says(&bill(&node, "--month 2025-10 -n").ok().err, &["The records begin at 2025-10-26"]);
}

#[test]
fn a_gap_after_the_imports_and_the_file_of_one_node_make_a_bill_incomplete() {
    let node = Node::new("gpu 0", RATES);
    fs::write(node.path("dump"), DUMP).unwrap();
    let daemon = node.start();
    succeed(node.command(&["import", "sacct"]).arg(node.path("dump")));
    let of_month = |month: &str| node.sgpu(&["bill", "--month", month, "--json"]).json();
    assert_eq!(of_month("2025-12")["incomplete"], false);
    let january = of_month("2026-01");
    assert_eq!(january["incomplete"], true);
    says(january["warnings"][0].as_str().unwrap(), &["no records from 2026-01-01 to"]);
    says(
        &node.sgpu(&["report", "--by", "month", "-S", "2025-10-01"]).ok().err,
        &["no records from"],
    );
    daemon.stop(Signal::SIGTERM);

    node.configure("[collector]\nurl = 'http://head.invalid:9410'");
    let ran =
        run(node.command(&["bill", "--month", "2025-12", "--db"]).arg(node.path("state/sgpu.db")));
    says(&ran.ok().out, &["(incomplete)", "only this node's own records"]);
}

#[test]
fn a_misspelt_name_in_a_rate_or_a_filter_is_reported_with_the_nearest() {
    let rule = "type = 'h10', partition = 'mian', qos = 'scavanger', account = 'visoin'";
    let node = site(&format!("billing.rates = [{{ {rule}, per_gpu_hour = 1 }}]"));
    let warnings = bill(&node, "--month 2025-11 -A taeching").ok().err;
    for name in ["h100", "main", "scavenger", "vision", "teaching"] {
        says(&warnings, &[&format!("Did you mean {name:?}?")]);
    }
}
