//! The same jobs in each of sacct's formats, and what each format can leave in doubt.

use super::*;
use crate::fuzz::cases;
use crate::model::{JobState, Mib, Millis, RawJobId};

#[derive(Default)]
struct Outcome {
    runs: Vec<Import>,
    /// The errors of rows, and then the warnings.
    messages: String,
}

fn try_read(dump: impl AsRef<[u8]>) -> Result<Outcome> {
    let mut reader = DumpReader::new(Zone::named("Europe/Oslo").unwrap(), SlurmConf::default());
    let mut outcome = Outcome::default();
    reader.read(dump.as_ref(), |place, row| {
        match row {
            DumpRow::Run(run) => outcome.runs.push(run.import),
            DumpRow::Bad(reason) => outcome.messages += &format!("{place}: {reason}\n"),
            _ => {}
        }
        Ok(())
    })?;
    outcome.messages += &reader.warnings().join("\n");
    Ok(outcome)
}

fn read(dump: impl AsRef<[u8]>) -> Outcome {
    try_read(dump).unwrap()
}

fn case(path: &str) -> String {
    String::from_utf8(cases(path).remove(0)).unwrap()
}

#[test]
fn the_real_sacct_gives_the_same_runs_in_its_three_formats() {
    let runs = |name: &str| {
        let mut reader = DumpReader::new(Zone::named("UTC").unwrap(), SlurmConf::default());
        let mut runs = Vec::new();
        let dump = case(&format!("slurm/22.05.8/{name}"));
        let keep_run = |_, row| {
            if let DumpRow::Run(run) = row {
                runs.push(run.import);
            }
            Ok(())
        };
        reader.read(dump.as_bytes(), keep_run).unwrap();
        runs.sort_by_key(|run| run.job.raw_id);
        runs
    };
    let mut expected = runs("sacct-P.txt");
    assert_eq!(expected.len(), 9);
    // A limit of a year is wider than its column.
    let mut with_cut_limits = expected.clone();
    for run in &mut with_cut_limits {
        run.job.time_limit.take_if(|limit| *limit > Millis::DAY);
    }
    assert_eq!(runs("sacct-fixed.txt"), with_cut_limits);
    // This release's JSON gives job 2, which exited with 3, the code 0.
    for run in expected.iter_mut().filter(|run| run.job.state != Some(JobState::Completed)) {
        run.job.exit_code = None;
    }
    assert_eq!(runs("sacct.json"), expected);
}

#[test]
fn later_json_has_lists_of_states_and_numbers_in_objects() {
    let Outcome { runs, messages } = read(case("sacct/json-24.11/jobs.json"));
    assert_eq!(messages, "");
    let facts = runs.iter().map(|Import { job, .. }| {
        (job.shown_id().to_string(), job.state, job.exit_code.as_deref(), job.time_limit)
    });
    assert_eq!(
        facts.collect::<Vec<_>>(),
        [
            ("61".to_owned(), Some(JobState::Failed), Some("3:0"), Some(Millis::HOUR)),
            ("62".to_owned(), Some(JobState::Requeued), Some("0:0"), Some(Millis::HOUR)),
            ("70_0".to_owned(), Some(JobState::Cancelled), Some("0:9"), None),
        ]
    );
    assert_eq!((runs[0].job.memory, runs[0].gpus[0].model.as_str()), (Some(Mib(16384)), "a100"));
}

#[test]
fn json_may_follow_a_prompt_or_another_dump_and_says_why_it_is_refused() {
    let dump = case("sacct/json-22.05/jobs.json");
    let list = serde_json::from_str::<serde_json::Value>(&dump).unwrap()["jobs"].to_string();
    for (text, runs) in [
        (format!("[ana@login ~]$ sacct --json\n{dump}"), 1),
        (dump.repeat(2), 2),
        (list.replace(":61,", ":61.0,"), 1),
    ] {
        assert_eq!(read(text).runs.len(), runs);
    }
    for (text, cause) in [
        (&dump[..dump.len() / 2], "cut short"),
        (r#"{"jobs": [], "errors": [{"error": "Connection refused"}]}"#, "Connection refused"),
        (r#"{"nodes": []}"#, "no list of \"jobs\""),
        (r#"{"jobs": [7]}"#, "expected a job"),
    ] {
        let error = try_read(text).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let from_squeue = read(r#"{"jobs": [{"job_id": 7, "start_time": 1770710400}]}"#).messages;
    assert!(from_squeue.starts_with("entry 1 of \"jobs\": it lacks time.start"), "{from_squeue}");
}

/// Prints rows as sacct does without `-P`.
fn fixed_width(rows: &[[&str; 6]]) -> String {
    const WIDTHS: [usize; 6] = [8, 8, 7, 10, 12, 20];
    let header = ["JobID", "JobIDRaw", "JobName", "State", "NodeList", "AllocTRES"];
    let line = |times: &str, values: [&str; 6]| {
        let field = |(value, width): (&str, usize)| match value.get(..width - 1) {
            Some(start) if value.len() > width => format!("{start}+ "),
            _ => format!("{value:>width$} "),
        };
        format!("{times} {}\n", values.into_iter().zip(WIDTHS).map(field).collect::<String>())
    };
    let dashes = WIDTHS.map(|width| "-".repeat(width));
    line("     Start        End", header)
        + &line("---------- ----------", dashes.each_ref().map(String::as_str))
        + &rows.iter().map(|row| line("1770710400 1770710460", *row)).collect::<String>()
}

#[test]
fn a_cut_value_is_never_taken_as_whole() {
    let Outcome { runs, messages } = read(fixed_width(&[
        ["123456_78", "123470", "long name", "OUT_OF_MEMORY", "gpu[001-004,7]", "gres/gpu=5"],
        ["123456_78.batch", "123470.batch", "batch", "FAILED", "gpu001", "gres/gpu=1"],
        ["123456_[79-99]", "123456", "", "PENDING", "", ""],
        ["5", "5", "a\nb", "CANCELLED by 0", "gpu001", "gres/gpu=1"],
        ["6", "6", "c", "FAILED", "gpu001", "cpu=128,gres/gpu=16,mem=1G"],
        ["7", "7", "d", "FAILED", "gpu001", "billing=1234567890,gres/gpu=1"],
        ["123456789", "123456789", "e", "FAILED", "gpu001", "gres/gpu=1"],
    ]));
    let [Import { job: first, .. }, Import { job: second, .. }] = &runs[..] else {
        panic!("{messages}")
    };
    assert_eq!((first.id, first.raw_id), (None, RawJobId(123_470)));
    assert_eq!((&first.name, &first.nodes), (&None, &None));
    assert_eq!(
        (first.state, second.state),
        (Some(JobState::OutOfMemory), Some(JobState::Cancelled))
    );
    assert_eq!(second.name.as_deref(), Some("a\nb"));
    for expected in [
        "line 8: its AllocTRES, cpu=128,gres/gpu=16+, is cut short",
        "line 9: its AllocTRES",
        "line 10: its id, 1234567+, is cut short",
        "JobName is cut short in 1 of the runs",
        "NodeList%200",
    ] {
        assert!(messages.contains(expected), "{expected}: {messages}");
    }
    assert_eq!(messages.lines().count(), 6, "{messages}");
}

#[test]
fn fixed_widths_survive_an_editor_but_not_a_cut_file() {
    let dump = fixed_width(&[["1", "1", "a", "FAILED", "n1", "gres/gpu=16"], ["2"; 6]]);
    let dump = dump.replace("                   2 \n", "                     \n");
    let trimmed: String = dump.lines().map(|line| line.trim_end().to_owned() + "\r\n").collect();
    for text in [&dump, &trimmed, &dump.repeat(2)] {
        let outcome = read(text);
        assert_eq!((outcome.runs[0].job.gpus, outcome.messages.as_str()), (Some(16), ""));
        let outcome = read(&text[..text.find("=16").unwrap() + 2]);
        assert!(outcome.runs.is_empty() && outcome.messages.contains("does not line up"));
    }
}

#[test]
fn a_time_in_the_repeated_hour_is_told_by_the_rest_of_its_row() {
    // In Oslo, 02:00 to 03:00 on this day is first 00:00 to 01:00 UTC, and then the hour after it.
    let midnight = UnixMs::from_seconds(1_792_886_400);
    for (submit, start, end, elapsed, minutes, warns) in [
        ("01:00", "02:30", "03:30", "3600", [90, 150], false),
        ("01:00", "02:30", "03:30", "7200", [30, 150], false),
        ("01:00", "01:30", "02:30", "7200", [-30, 90], false),
        ("01:00", "02:50", "02:10", "1200", [50, 70], false),
        ("01:00", "02:50", "02:10", "", [50, 70], false),
        ("02:40", "02:30", "03:30", "", [90, 150], false),
        ("01:00", "02:30", "03:30", "", [90, 150], true),
    ] {
        let [submit, start, end] = [submit, start, end].map(|time| format!("2026-10-25T{time}:00"));
        let row = format!("1|{submit}|{start}|{end}|{elapsed}|gres/gpu=1");
        let outcome = read(format!("JobID|Submit|Start|End|ElapsedRaw|AllocTRES\n{row}"));
        let [start, end] = minutes.map(|minutes| midnight + Millis::seconds(60 * minutes));
        let run = &outcome.runs[0];
        assert_eq!((run.span, run.gpus[0].held), (Span::new(start, end), end - start), "{row}");
        assert_eq!(outcome.messages.contains("hour that repeats"), warns, "{row}");
    }
}

#[test]
fn a_dump_with_no_runs_names_the_cause() {
    let causes = ["sacct -X", "decimals", "AccountingStorageTRES"];
    for (rows, expected) in [
        (&["9.extern|gres/gpu=1", "9.0|gres/gpu=1"][..], [true, false, false]),
        (&["101.0|gres/gpu=1", "102.0|cpu=1"], [true, true, false]),
        (&["101.0|gres/gpu=1", "4_1|gres/gpu=1"], [true, true, false]),
        (&["9.0|gres/gpu=1", "9|gres/gpu=1"], [false; 3]),
        (&["9|cpu=1", "9.0|cpu=1"], [false, false, true]),
        (&["9|cpu=1", "10|billing=1+"], [false; 3]),
        (&["9|cpu=1", "10|gres/shard=1"], [false; 3]),
        (&["9_[1-4]|"], [false; 3]),
    ] {
        let lines: String = rows.iter().map(|row| format!("{row}|1770710400|60\n")).collect();
        let messages = read(format!("JobID|AllocTRES|Start|ElapsedRaw\n{lines}")).messages;
        assert_eq!(causes.map(|cause| messages.contains(cause)), expected, "{rows:?}: {messages}");
    }
}
