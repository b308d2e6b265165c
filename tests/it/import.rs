//! `sgpu import sacct`, and reports over what it imports.

mod long_lists;

use std::fs;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

pub fn js1(summary: Value) -> String {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    packer.write_all(summary.to_string().as_bytes()).unwrap();
    format!("JS1:{}", BASE64_STANDARD.encode(packer.finish().unwrap()))
}

/// These rows hold 14.5 GPU-hours. Steps, typed entries and jobs that never ran add none, and job 3
/// has a MIG instance that is a seventh of a GPU.
fn dump() -> String {
    let half = js1(json!({"nodes": {"a.example.org": {
        "gpu_utilization": {"0": 80},
        "gpu_used_memory": {"0": 1 << 30, "1": 0},
    }}}));
    let idle = js1(json!({"nodes": {"b": {"gpu_utilization": {"2": 0}}}}));
    format!(
        "JobID|JobName|User|Account|State|Start|End|ElapsedRaw|NodeList|AllocTRES|AdminComment
1|<script>|ann|=1+1|COMPLETED|2026-03-01T23:00:00|2026-03-02T01:00:00|7200|a|\
    cpu=4,gres/gpu:a100=2,gres/gpu=2|{half}
1.batch|batch||=1+1|COMPLETED|2026-03-01T23:00:00|2026-03-02T01:00:00|7200|a|\
    cpu=4,gres/gpu:a100=2,gres/gpu=2|
2|again|bo|lab|REQUEUED|2026-03-02T02:00:00|2026-03-02T03:00:00|3600|b|\
    gres/gpu=1,gres/gpumem=9G|{idle}
2|again|bo|lab|CANCELLED by 0|2026-03-02T04:00:00|2026-03-02T06:00:00|7200|n[1,3]|\
    gres/gpu=3,gres/gpu:a40=2|JS1:Short
3|slice|bo|lab|FAILED|2026-03-02T00:00:00|2026-03-02T03:30:00|12600|b|gres/gpu:1g.10gb=1,gres/gpu=1|
4_1|task|ann|lab|COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|3600|a|gres/gpu=1|
4_2|task|ann|lab|COMPLETED|2026-03-02T10:00:00|2026-03-02T12:00:00|7200|a|gres/gpu=1|
4_[3-9]|task|ann|lab|PENDING|Unknown|Unknown|0|None assigned||
5|cpu|ann|lab|COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|3600|a|cpu=8|
"
    )
}

impl Node {
    fn import(&self, bytes: impl AsRef<[u8]>) -> Ran {
        fs::write(self.path("dump"), bytes).unwrap();
        run(self.command(&["import", "sacct", "--db"]).arg(self.path("db")).arg(self.path("dump")))
    }

    fn read(&self, arguments: &str) -> Ran {
        run(self
            .command(&arguments.split(' ').collect::<Vec<_>>())
            .arg("--db")
            .arg(self.path("db")))
    }
}

#[test]
fn gpu_time_is_counted_once_and_clipped_and_missing_is_not_zero() {
    let node = Node::new("", "[report]\ncost_per_gpu_hour = 2\nco2_kg_per_kwh = 0.3");
    says(&node.import(dump()).ok().out, &["6 new runs"]);
    says(&node.import(dump()).ok().out, &["0 new runs", "6 already imported"]);
    node.read("admin check").ok();

    let report = node.read("report -S 2026-03-01 -E 2026-03-03 --json").json();
    let total = &report["total"];
    near(&total["gpu_seconds"], 14.5 * 3600.0, 0.01);
    assert_eq!(
        [&total["measured_gpu_seconds"], &total["busy_gpu_seconds"], &total["zero_gpu_seconds"]],
        [10_800, 5760, 3600]
    );
    assert!(
        ["capacity_gpu_seconds", "unallocated_gpu_seconds", "energy_joules", "co2_kg"]
            .iter()
            .all(|key| total[key].is_null())
    );
    near(&total["cost"], 29.0, 0.001);
    assert_eq!(each(&report["waste"], "job_id"), json!(["2", "1"]));
    assert_eq!(
        whole(&each(&report["by_model"], "gpu_seconds")),
        json!([21_600, 14_400, 14_400, 1800])
    );
    assert_eq!(each(&report["by_node"], "key"), json!(["a", "n1", "n3", "b"]));

    let day = node.read("report -S 2026-03-02 -E 2026-03-03 --json").json();
    assert_eq!(
        whole(&json!([
            day["total"]["gpu_seconds"],
            day["before"]["total"]["gpu_seconds"],
            day["waste"][1]["idle_gpu_seconds"]
        ])),
        json!([45_000, 7200, 720])
    );
    let minute = node.read("report -S 2026-03-01T23:07:01 -E 2026-03-01T23:08 --json").json();
    assert_eq!(minute["total"]["gpu_seconds"], 118);
    let job = node.read("job 1 --json").json();
    assert_eq!(each(&job["runs"][0]["devices"], "utilization_percent"), json!([80, null]));
    assert_eq!(job["runs"][0]["imported"], true);
    assert_eq!(
        each(&node.read("history -S 2026-01-01 -w n3 --json").json()["jobs"], "state"),
        json!(["CANCELLED"])
    );
}

#[test]
fn a_second_import_with_less_detail_or_other_labels_loses_and_doubles_nothing() {
    let node = Node::new("", "");
    let history = || {
        node.read("history -S 2026-01-01 -o jobid,user,state,gpu_seconds,utilization --csv")
            .ok()
            .out
    };
    node.import(dump()).ok();
    let expected = history();
    for text in [
        "JobID|Start|ElapsedRaw|End|AllocTRES\n\
         1|2026-03-01T23:00:00|7200|2026-03-02T01:00:00|gres/gpu=2\n",
        "JobID|Start|ElapsedRaw|State|AllocTRES\n1|2026-03-01T23:00:00|60|RUNNING|gres/gpu=2\n",
    ] {
        says(&node.import(text).ok().out, &["0 new runs"]);
        assert_eq!(history(), expected, "{text}");
    }
    node.import(dump()).ok();
    node.read(&format!("import sacct --cluster fox {}", node.path("dump").display())).ok();
    assert_eq!(history(), expected);
    node.configure("timezone = 'Asia/Kolkata'");
    says(&node.import(dump()).ok().err, &["6 runs had been imported in another time zone"]);
    assert_eq!(history(), expected);
    node.read("admin check").ok();
}

#[test]
fn a_row_that_is_cut_or_contradicts_itself_is_an_error() {
    for (rows, cause) in [
        ("7|a\n8|b|2026-03-01T10:00:00|2026-03-01T11:00:00|3600", "line 3: it has 5 fields"),
        ("7|a|2026-03-01T10:00:00|2026-03-01T11:00:00|3600|cpu=4,gres/gp", "cut short"),
        ("7|a||2026-03-01T11:00:00|3600|gres/gpu=1", "no Start"),
        (
            "7|a|2026-03-01T10:00:00|2026-03-01T11:00:00|360000|gres/gpu=1",
            "longer than from Start to End",
        ),
        ("7|a|2026-03-01T10:00:00|2025-03-01T11:00:00|60|gres/gpu=1", "ends before"),
        ("7|a|2162-03-01T10:00:00|2162-03-01T11:00:00|60|gres/gpu=1", "future"),
    ] {
        Node::new("", "")
            .import(format!("JobID|JobName|Start|End|ElapsedRaw|AllocTRES\n{rows}"))
            .fails(1, &[cause]);
    }
    Node::new("", "").import(dump().replace('\n', "\r")).fails(1, &["CR alone"]);
}

#[test]
fn the_part_of_a_job_before_a_resize_is_not_running() {
    let header = "JobID|User|State|Start|End|ElapsedRaw|NodeList|AllocTRES\n";
    let earlier = "1|ann|RUNNING|2026-03-02T10:00:00|Unknown|600|n[1-2]|gres/gpu=2\n";
    let later = "1|ann|RESIZING|2026-03-02T10:00:00|2026-03-02T11:00:00|3600|n[1-2]|gres/gpu=2\n\
        1|ann|COMPLETED|2026-03-02T11:00:00|2026-03-02T12:00:00|3600|n1|gres/gpu=1\n";
    for dumps in [&[later][..], &[earlier, later], &[later, earlier]] {
        let node = Node::new("", "");
        for rows in dumps {
            node.import(format!("{header}{rows}")).ok();
        }
        let runs = node.read("job 1 --json").json()["runs"].take();
        assert_eq!(each(&runs, "state"), json!([null, "COMPLETED"]), "{dumps:?}");
        assert_eq!(whole(&each(&runs, "gpu_seconds")), json!([7200, 3600]));
    }
}

#[test]
fn names_are_escaped_in_csv_and_html() {
    let node = Node::new("", "");
    node.import(dump()).ok();
    says(&node.read("report -S 2026-03-01 --by account --csv").ok().out, &["\n'=1+1,"]);
    node.read(&format!("report -S 2026-03-01 --html {}", node.path("page").display())).ok();
    let page = fs::read_to_string(node.path("page")).unwrap();
    says(&page, &["&#60;script&#62;", "<svg"]);
    assert!(!page.contains("<script") && !page.contains("http"));
}

#[test]
fn dumps_as_people_save_them_import_the_same() {
    let runs = |bytes: Vec<u8>| {
        let node = Node::new("", "");
        node.import(bytes).ok();
        node.read("history -S 2026-01-01 --csv").ok().out
    };
    let clean = dump();
    let expected = runs(dump().into());
    let by_field = |separator: &str, change: &dyn Fn(Vec<String>) -> Vec<String>| {
        clean
            .lines()
            .map(|line| change(line.split('|').map(str::to_owned).collect()).join(separator) + "\n")
            .collect::<String>()
    };
    let times = |format: &'static str| {
        let respell = |field: String| {
            field
                .parse::<chrono::NaiveDateTime>()
                .map_or(field, |at| at.and_utc().format(format).to_string())
        };
        by_field("|", &|fields| fields.into_iter().map(respell).collect())
    };
    for (case, text) in [
        (
            "BOM, CRLF, titles, blanks",
            format!("\u{feff}Jobs by JobID, March\r\n\r\n{}", clean.replace('\n', "\r\n\r\n")),
        ),
        ("twice over", clean.repeat(2)),
        ("case", clean.replacen("JobID|JobName|User", "JOBID|jobname|user", 1)),
        ("order", by_field("|", &|fields| fields.into_iter().rev().collect())),
        ("sacct -p", clean.replace('\n', "|\n")),
        ("tabs", clean.replace('|', "\t")),
        ("a long delimiter", clean.replace('|', "^|^")),
        ("bare commas", clean.replace('|', ",")),
        (
            "a spreadsheet's",
            by_field(",", &|fields| fields.iter().map(|field| format!("\"{field}\"")).collect()),
        ),
        ("seconds", times("%s")),
        ("a space", times("%Y-%m-%d %H:%M:%S")),
        ("an offset", times("%Y-%m-%dT%H:%M:%S%z")),
        ("ctime", times("%c")),
    ] {
        assert_eq!(runs(text.into()), expected, "{case}");
    }
    assert_eq!(
        runs(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        expected
    );
    says(&runs(clean.replace("|slice|", "|a|b\nc|").into()), &["a|b\nc"]);
}

#[test]
fn a_bad_row_is_named_and_the_import_can_be_run_again() {
    let node = Node::new("", "");
    let clean = dump();
    node.import("JobID|User|Start|End\n").fails(1, &["line 1", "AllocTRES", "sacct -a"]);
    assert!(!node.path("db").exists());
    let broken =
        clean.replace("2026-03-02T04:00:00", "02/03/2026 04:00").replace("JS1:H4s", "JS1:x");
    node.import(&broken[..broken.find("4_2|").unwrap() + 20]).fails(
        1,
        &["line 2: its JS1", "line 5: start", "day or the month first", "line 8: it has 5 fields"],
    );
    says(&node.import(&clean).ok().out, &["2 new runs", "4 already"]);
    assert_eq!(node.read("report -S 2026-03-01 --json").json()["total"]["busy_gpu_seconds"], 5760);
}

#[test]
fn weeks_add_up_to_their_days_in_a_half_hour_zone_and_across_both_clock_changes() {
    for (zone, first) in [
        ("Australia/Adelaide", "2026-03-23"),
        ("Australia/Adelaide", "2026-09-21"),
        ("Asia/Kolkata", "2026-03-23"),
    ] {
        let node = Node::new("", &format!("timezone = {zone:?}"));
        let first = first.parse::<chrono::NaiveDate>().unwrap();
        let origin = first.and_hms_opt(0, 0, 0).unwrap().and_utc().timestamp() - 86_400;
        let summary = js1(json!({"nodes": {"a": {"gpu_utilization": {"0": 33.3}}}}));
        let row = |id: i64| {
            format!(
                "{id}|u|{}|{}|a|gres/gpu={}|{summary}\n",
                origin + (id - 1) * 100_003,
                origin + id * 100_003,
                if id % 2 == 0 { "1,gres/gpu:3g.40gb=1" } else { "2" }
            )
        };
        node.import(format!(
            "JobID|User|Start|End|NodeList|AllocTRES|AdminComment\n{}",
            (1..=27).map(row).collect::<String>()
        ))
        .ok();
        let millis = |days: u64| {
            let part = |day: u64| {
                let [from, to] = [day, day + days].map(|day| first + chrono::Days::new(day));
                let total =
                    node.read(&format!("report -S {from} -E {to} --json")).json()["total"].take();
                ["gpu_seconds", "busy_gpu_seconds"]
                    .map(|key| (number(&total[key]) * 1000.0).round() as i64)
            };
            (0..28)
                .step_by(days as usize)
                .map(part)
                .fold([0, 0], |sum, part| [sum[0] + part[0], sum[1] + part[1]])
        };
        assert_eq!([millis(1), millis(7)], [millis(28); 2], "{zone}");
    }
}

#[test]
fn every_saved_case_gives_its_total() {
    let folders: Vec<_> = fs::read_dir(repo("tests/cases/sacct")).unwrap().collect();
    assert!(folders.len() >= 7);
    for folder in folders {
        let folder = folder.unwrap().path();
        let expected: Value =
            serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let node = Node::new("", "timezone = 'UTC'");
        let files = expected["import"].as_array().unwrap().iter();
        let imports: Vec<Ran> = files
            .map(|name| node.import(fs::read(folder.join(name.as_str().unwrap())).unwrap()))
            .collect();
        let last = imports.last().unwrap();
        assert_eq!(json!(last.code), expected["exit_code"], "{folder:?}: {}", last.err);
        assert!(expected["stderr_lacks"].as_str().is_none_or(|word| !last.err.contains(word)));
        let total = node.read("history -S 2026-01-01 --json").json()["total"].take();
        near(&total["gpu_seconds"], number(&expected["gpu_seconds"]), 0.01);
        node.read("admin check").ok();
    }
}

#[test]
fn the_real_sacct_s_truncated_dumps_add_up_to_its_whole_one() {
    let history = |dumps: &[&str]| {
        let node = Node::new("", "timezone = 'UTC'");
        for name in dumps {
            let path = repo(&format!("tests/cases/slurm/22.05.8/sacct-{name}.txt"));
            // The import refuses jobs of the future, whatever today's date is.
            node.import(fs::read_to_string(path).unwrap().replace("2026-12", "2025-12")).ok();
        }
        node.read("admin check").ok();
        node.read("history -S 2025-01-01 --sort jobid --csv").ok().out
    };
    let whole = history(&["P"]);
    assert_eq!(whole.lines().count(), 10);
    for dumps in [&["T1", "T3", "T2"][..], &["P", "T2"], &["T3", "T1", "fixed"]] {
        assert_eq!(history(dumps), whole, "{dumps:?}");
    }
}

#[test]
fn a_run_that_is_joined_from_daily_pieces_counts_in_any_part_of_its_first_day() {
    let node = Node::new("", "timezone = 'UTC'");
    for day in 1..5 {
        let times = format!("2026-03-0{day}T00:00:00|2026-03-0{}T00:00:00", day + 1);
        node.import(format!("JobID|State|Start|End|AllocTRES\n5|COMPLETED|{times}|gres/gpu=1\n"))
            .ok();
    }
    let report = node.read("report -S 2026-03-01T01:00 -E 2026-03-01T05:00 --json").json();
    assert_eq!(report["total"]["gpu_seconds"], 4 * 3600);
}
