//! `sgpu report --by`, on imported runs and on a file of the first release.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// The clocks in Oslo go forward in the night to 29 March, so job 1 lasts 5 hours. The GPU-hours
/// are 10, 4, 3 and 1.
const DUMP: &str = "JobID|User|Account|Partition|QOS|Start|End|NodeList|AllocTRES
1|ann|vision|main|normal|2026-03-28T22:00:00|2026-03-29T04:00:00|n1|gres/gpu:h100=2,gres/gpu=2
2|bo|vision|main|high|2026-03-31T22:00:00|2026-04-01T02:00:00|n2|gres/gpu:a100=1,gres/gpu=1
3|bo|=speech<i>|low|normal|2026-04-02T10:00:00|2026-04-02T13:00:00|n1|gres/gpu:h100=1,gres/gpu=1
4|cy|physics|low|normal|2026-04-02T10:00:00|2026-04-02T11:00:00|n3|gres/gpu=1
";
const SETTINGS: &str = "billing.currency = 'EUR'
billing.rates = [
    { type = 'h100', per_gpu_hour = 2 },
    { type = 'a100', per_gpu_hour = 1 },
    { qos = 'high', from = '2026-04-01', per_gpu_hour = 10 },
]
report.cost_per_kwh = 0.5";

struct Site(Node);

impl Site {
    fn new(settings: &str) -> Self {
        let node = Node::new("", "");
        let config = format!("timezone = 'Europe/Oslo'\n{settings}");
        fs::write(node.path("site.toml"), config).unwrap();
        Self(node)
    }

    fn with_dump(settings: &str) -> Self {
        let site = Self::new(settings);
        site.import(DUMP);
        site
    }

    fn import(&self, dump: &str) {
        fs::write(self.0.path("dump"), dump).unwrap();
        self.sgpu(&format!("import sacct --cluster rig {}", self.0.path("dump").display())).ok();
    }

    fn sgpu(&self, arguments: &str) -> Ran {
        let mut command = self.0.command(&arguments.split(' ').collect::<Vec<&str>>());
        command.env("SGPU_CONFIG", self.0.path("site.toml"));
        run(command.arg("--db").arg(self.0.path("db")))
    }

    /// Lists the groups as their keys and GPU-hours, such as `vision h100 10`.
    fn groups(&self, by: &str, flags: &str) -> Vec<String> {
        let report = self.sgpu(&format!("report --by {by} {flags} --json")).json();
        let line = |group: &Value| {
            let keys = by.split(',').map(|key| group[key].as_str().unwrap_or("-"));
            let hours = number(&group["gpu_seconds"]) / 3600.0;
            format!("{} {hours}", keys.collect::<Vec<&str>>().join(" "))
        };
        report["groups"].as_array().unwrap().iter().map(line).collect()
    }
}

#[test]
fn groups_follow_their_keys_and_the_local_calendar() {
    let site = Site::with_dump("");
    for (by, flags, expected) in [
        ("type", "-S 2026-03-01", "h100 13; a100 4; - 1"),
        ("account", "--month 2026-03", "vision 12"),
        ("qos,type", "--month 2026-04", "normal h100 3; high a100 2; normal - 1"),
        ("day", "--month 2026-03", "2026-03-28 4; 2026-03-29 6; 2026-03-31 2"),
        ("week", "-S 2026-03-01", "2026-W13 10; 2026-W14 8"),
        ("month,user", "-S 2026-03-01 -p main", "2026-03 ann 10; 2026-03 bo 2; 2026-04 bo 2"),
        ("user,month", "-S 2026-03-01 -q high", "bo 2026-03 2; bo 2026-04 2"),
        ("user", "-S 2026-03-01 --sort gpu-time", "cy 1; bo 7; ann 10"),
        ("node,cluster", "--week 2026-W13", "n1 rig 10"),
        ("partition,type", "-S 2026-03-01 --sort partition,-gpu_seconds --limit 2", {
            "low h100 3; low - 1"
        }),
    ] {
        assert_eq!(site.groups(by, flags).join("; "), expected, "{by} {flags}");
    }
}

#[test]
fn the_costs_of_the_groups_and_of_the_rest_add_up_to_the_total() {
    let site = Site::with_dump(SETTINGS);
    // 13 hours at 2, 2 at 1 and 2 at 10. No rate covers the hour without a type.
    for by in ["account", "user,type", "day", "node", "qos,month"] {
        let report = site
            .sgpu(&format!("report -S 2026-03-01 -E 2026-05-01 --by {by} --limit 1 --json"))
            .json();
        let (first, rest, total) = (&report["groups"][0], &report["rest"], &report["total"]);
        for (field, expected) in
            [("cost", 48.0), ("gpu_seconds", 18.0 * 3600.0), ("unpriced_gpu_seconds", 3600.0)]
        {
            near(&total[field], expected, 1e-6);
            near(&total[field], number(&first[field]) + number(&rest[field]), 1e-6);
        }
    }
    let text = site.sgpu("report -S 2026-03-01 --by account --limit 1").ok().out;
    says(
        &text,
        &["vision", "(2 more)", "(total)", "48.00", "leaves out 1.00h", "Costs are in EUR"],
    );
}

#[test]
fn a_trend_is_drawn_and_names_stay_text() {
    let site = Site::with_dump("");
    let text = site.sgpu("report -S 2026-03-01 --by day,account").ok().out;
    says(&text, &["GPUs held on average", "│", "Each group", "only a part of 2026-04-02"]);

    let file = site.0.path("page.html");
    site.sgpu(&format!("report -S 2026-03-01 --by account,day --html {}", file.display())).ok();
    let page = fs::read_to_string(file).unwrap();
    assert_eq!((page.matches("<svg").count(), page.contains("speech<i>")), (2, false));

    let csv = site.sgpu("report --month 2026-04 --by account,type --csv --limit 1").ok().out;
    let lines: Vec<&str> = csv.lines().collect();
    assert_eq!(lines.len(), 3);
    let starts = ["account,type,gpu_seconds,", "'=speech<i>,h100,10800,", "(2 more),,10800,"];
    assert!(lines.iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{csv}");
}

#[test]
fn sorting_moves_no_column_of_the_csv() {
    let site = Site::with_dump(SETTINGS);
    let [plain, sorted] = ["", " --sort account"]
        .map(|flags| site.sgpu(&format!("report --month 2026-04 --by account --csv{flags}")).ok());
    assert_eq!(plain.out.lines().next(), sorted.out.lines().next());
}

#[test]
fn accounts_roll_up_and_keep_their_own_rates() {
    let site = Site::with_dump("billing.rates = [{ account = 'physics', per_gpu_hour = 3 }]");
    says(
        &site.sgpu("report -S 2026-03-01 --roll-up").ok().err,
        &["which accounts are under which"],
    );
    let links = "INSERT INTO account_parent (cluster, account, parent) VALUES \
        ('rig', 'vision', 'science'), ('rig', 'physics', 'science'), \
        ('rig', 'science', 'root')";
    rusqlite::Connection::open(site.0.path("db")).unwrap().execute(links, []).unwrap();
    assert_eq!(site.groups("account", "-S 2026-03-01 --roll-up"), ["science 15", "=speech<i> 3"]);
    let report = site.sgpu("report -S 2026-03-01 --roll-up --json").json();
    assert_eq!(each(&report["groups"], "cost"), json!([3, null]));
    says(&site.sgpu("report -S 2026-03-01 --roll-up -A science").ok().err, &["add --sub-accounts"]);
    assert_eq!(site.sgpu("history -S 2026-03-01 -A science --sub-accounts").ok().err, "");
}

#[test]
fn a_misspelt_filter_warns_in_every_view_of_the_past() {
    let site = Site::with_dump("");
    for view in ["report", "report --by type", "history", "idle --acts", "health"] {
        let right = format!("{view} -S 2026-03-01 -A vision -u ann -p main -w n1 -M rig");
        let err = site.sgpu(&right).ok().err;
        assert!(!err.contains(" has the "), "{view}: {err}");
        let wrong = format!("{view} -S 2026-03-01 -A visoin -u anne -p mian -w n01 -M rgi");
        let advice =
            ["vision", "ann", "main", "n1", "rig"].map(|name| format!("Did you mean \"{name}\"?"));
        says(&site.sgpu(&wrong).ok().err, &advice.each_ref().map(String::as_str));
    }
    says(&site.sgpu("history -S 2026-03-01 -q hihg").ok().err, &["Did you mean \"high\"?"]);
    says(&site.sgpu("history -S 2026-03-01 -u bo,anne").ok().err, &["Did you mean \"ann\"?"]);
}

#[test]
fn bad_flags_are_refused_with_the_way_out() {
    let site = Site::with_dump("");
    for (flags, words) in [
        ("--by acount", "account"),
        ("--by day,month", "only one of day, week and month"),
        ("--by type --sort cots", "Did you mean \"cost\"?"),
        ("--by type --roll-up", "add account to --by"),
        ("-S 2026-11", "--month 2026-11"),
        ("--month 11", "such as 2026-03"),
        ("--month 2026-11 -E today", "cannot be used with"),
    ] {
        site.sgpu(&format!("report {flags}")).fails(2, &[words]);
    }
}

#[test]
fn a_file_of_the_first_release_has_a_type_only_where_its_imported_runs_tell() {
    let site = Site::new("");
    let packed = fs::File::open(repo("tests/released/format-1/sgpu.db.gz")).unwrap();
    let mut file = fs::File::create(site.0.path("db")).unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(packed), &mut file).unwrap();
    let report = |by: &str| site.sgpu(&format!("report -S 2026-03-01 --by {by} --json")).json();
    let total = report("user")["total"]["gpu_seconds"].clone();
    assert!(number(&total) > 0.0);

    let by_type = report("type,qos");
    assert_eq!(each(&by_type["groups"], "type"), json!([null]));
    assert_eq!(each(&by_type["groups"], "gpu_seconds"), json!([total]));

    site.import(
        "JobID|User|Start|End|NodeList|AllocTRES\n\
         90|ann|2026-03-02T10:00:00|2026-03-02T11:00:00|dgx1|gres/gpu:h100=1,gres/gpu=1\n",
    );
    let by_type = report("type");
    assert_eq!(each(&by_type["groups"], "type"), json!(["h100"]));
    near(&by_type["groups"][0]["gpu_seconds"], number(&total) + 3600.0, 0.001);
    says(&by_type["notes"].to_string(), &["stored without a type"]);
    assert_eq!(report("model")["groups"].as_array().unwrap().len(), 2);
}

#[test]
fn groups_by_node_lose_only_their_cost_when_the_window_is_too_long_to_price() {
    let site = Site::with_dump(SETTINGS);
    let ran = site.sgpu("report -S 2025-01-01 -E 2026-05-01 --by node --sort node --json");
    says(&ran.err, &["the cost by node is left out", "100 days"]);
    let groups = &ran.json()["groups"];
    assert_eq!(each(groups, "node"), json!(["n1", "n2", "n3"]));
    assert_eq!(each(groups, "cost"), json!([null, null, null]));
}
