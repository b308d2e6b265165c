//! What the commands print, and their errors for bad input.

use serde_json::json;

use crate::support::*;

#[test]
fn with_no_daemon_commands_say_how_to_start_one() {
    let node = Node::new("", "");
    for command in [&["history"][..], &["job", "1"], &["report"]] {
        node.sgpu(command).fails(1, &["no daemon", "`systemctl enable --now sgpu`"]);
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_file_line_and_fix() {
    for (settings, words) in [
        ("timezon = \"UTC\"", ["line 3", "`timezone`"]),
        ("interval = \"5s\"", ["line 3", "belongs under [sampling]"]),
        ("timezone = \"Oslo\"", ["line 3", "Europe/Oslo"]),
        ("[sampling]\ninterval = 10", ["line 4", "with its unit"]),
        ("[sampling]\ninterval = \"10ms\"", ["line 4", "from \"1s\""]),
    ] {
        let ran = Node::new("", settings).sgpu(&["daemon"]);
        ran.fails(1, &["sgpu.toml"]);
        ran.fails(1, &words);
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    let node = Node::new("", "");
    for (arguments, word) in [
        (&["history", "--since", "soonish"][..], "now-7days"),
        (&["history", "-S", "today", "-E", "yesterday"], "swap"),
        (&["history", "-o", "colour"], "history -e"),
        (&["history", "--state", "happy"], "COMPLETED (CD)"),
        (&["job", "twelve"], "123_4"),
        (&["report", "--week", "2026-W60"], "2026-W09"),
    ] {
        node.sgpu(arguments).fails(2, &[word]);
    }
}

#[test]
fn history_filters_sorts_and_picks_columns() {
    let node = Node::new("gpu 0 util=100\ngpu 1", "");
    let _daemon = node.start();
    node.hold(1, "0", 1.0);
    let mut bobs_prolog = node.hook_command("prolog", 2, "1");
    succeed(
        bobs_prolog
            .env("SLURM_JOB_USER", "bob")
            .env("SLURM_JOB_UID", "61002")
            .env("SLURM_JOB_ACCOUNT", "=1+1\x1b[2J"),
    );
    node.run_when(2, "a reading", |run| !run["utilization_percent"].is_null());

    for (flags, ids) in [
        ("-a", json!(["2", "1"])),
        ("--user alice", json!(["1"])),
        ("-u 61002,nobody", json!(["2"])),
        ("-A vision", json!(["1"])),
        ("-a -p other", json!([])),
        ("-a -s r", json!(["2"])),
        ("-j 1", json!(["1"])),
        ("-X -j 1_[1-2],2", json!(["2"])),
        ("-a --since now+1hour", json!([])),
        ("-a -M lab", json!(["2", "1"])),
        ("-a -w elsewhere[1-2]", json!([])),
        ("-a --until yesterday", json!([])),
        ("-a --sort -util", json!(["1", "2"])),
        ("-a --sort util --limit 1", json!(["2"])),
    ] {
        let arguments: Vec<_> = ["history", "--json"].into_iter().chain(flags.split(' ')).collect();
        assert_eq!(each(&node.sgpu(&arguments).json()["jobs"], "job_id"), ids, "{flags}");
    }
    for (format, expected) in [
        ("--csv", "job_id,account,utilization_percent\n2,'=1+1\\u{1b}[2J,0\n1,vision,100\n"),
        ("-Pn", "2|=1+1\\u{1b}[2J|0\n1|vision|100\n"),
        ("-n", "2  =1+1\\u{1b}[2J    0%\n1  vision         100%\n"),
    ] {
        assert_eq!(
            node.sgpu(&["history", "-a", "-o", "JobID,account,util", format]).ok().out,
            expected
        );
    }

    let report = node.sgpu(&["report", "--week", "--json"]).json();
    assert_balanced(&report);
    assert_eq!(report["groups"].as_array().unwrap().len(), 2);
    says(
        &node.sgpu(&["report", "--week", "--csv", "--by", "model"]).ok().out,
        &["key,gpu_seconds", "H100"],
    );
    says(&node.sgpu(&["job", "1", "--csv"]).ok().out, &["job_id,name,user", "GPU-"]);
    says(&node.sgpu(&["job", "99"]).ok().err, &["no record of job 99"]);
    says(&node.sgpu(&["report"]).ok().err, &["ends before sgpu's first record", "give `--since"]);
}
